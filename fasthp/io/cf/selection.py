"""The dimensions of a map besides space: one may be time, and each other is an axis or has one value selected."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from fasthp.errors import InputError
from fasthp.io.cf.axes import is_time
from fasthp.io.cf.variables import Group, Picks, Variable
from fasthp.io.source import MAX_STEPS, Axis, Times, is_numeric
from fasthp.io.table import Choices, spacing_of
from fasthp.io.times import find_steps, format_time, has_dates, parse_times

_TIME_ALIASES = ("valid_time", "time")
_MOST_LISTED = 40


@dataclass(frozen=True)
class TimeAxis:
    dim: str
    coordinate: str
    times: Times
    places: np.ndarray  # of each step along the dimension


def select(group: Group, sizes: Mapping[str, int], choices: Choices) -> tuple[Picks, TimeAxis | None, tuple[Axis, ...]]:
    """Return the dimensions that have one place taken, the time axis, if any is left, and the other axes."""
    for dim, size in sizes.items():
        if not 1 <= size <= MAX_STEPS:
            raise InputError(f"the dimension {dim} has {size:,} entries, and must have from 1 to {MAX_STEPS:,}")
    picks: dict[str, slice] = {}
    for name, value in choices.select.items():
        if np.asarray(value).ndim:
            raise InputError(f"select takes one value of {name}, not several")
        if found := _find_dimension(group, sizes, name):
            picks[found] = _pick(group, found, sizes[found], value, picks)
        elif not (choices.lenient or _is_scalar_coordinate(group, name, value)):
            raise InputError(f"there is no dimension {name!r} to select from; the map has {', '.join(sizes) or 'none'}")
    left = [dim for dim, size in sizes.items() if size > 1 and dim not in picks]
    time = next((dim for dim in left if is_time(dim, group)), None)
    whole = [] if choices.first_of_each else [dim for dim in left if dim != time]
    picks |= {dim: slice(0, 1) for dim in sizes if dim not in (time, *whole, *picks)}
    axes = [_axis(group, dim, sizes[dim]) for dim in whole]
    third = max((axis for axis in axes if axis.spacing != "none"), key=lambda axis: len(axis.values), default=None)
    axes = [axis if axis is third else replace(axis, spacing="none") for axis in axes]
    return picks, None if time is None else _time_axis(group, time, sizes[time], picks), tuple(axes)


def axis_values(labels: np.ndarray) -> tuple:
    """Return a coordinate as an axis has it. A float32 of 0.1 is 0.1, and places stand in for labels that repeat."""
    numeric = is_numeric(labels.dtype)
    values = tuple(float(str(label + 0)) if numeric else str(label) for label in labels)
    usable = len(set(values)) == len(values) and (not numeric or np.isfinite(labels).all())
    return values if usable else tuple(map(float, range(len(labels))))


def _axis(group: Group, dim: str, size: int) -> Axis:
    own, labels = _own_coordinate(group, dim), _labels(group, dim, size)
    values = axis_values(labels)
    if not is_numeric(labels.dtype) or not np.allclose(values, labels) or is_time(dim, group):
        return Axis(dim, values, spacing="none")
    unit, name, axis, positive = (own.text(k) if own else "" for k in ("units", "standard_name", "axis", "positive"))
    spacing = spacing_of(name, unit) or spacing_of(dim) or ("linear" if axis == "Z" or positive else "none")
    return Axis(dim, values, unit, "linear" if spacing != "none" and min(values) <= 0 else spacing)


def list_values(group: Group, dim: str, size: int) -> str:
    return _listed(_labels(group, dim, size), _own_coordinate(group, dim))


def _listed(labels: np.ndarray, coordinate: Variable | None) -> str:
    """Return the values as `--select` takes them, or the ends of a long list of them."""
    if len(labels) > _MOST_LISTED:
        return f"{_listed(labels[:4], coordinate)}, ..., {_listed(labels[-2:], coordinate)}"
    times = _times(coordinate, ())
    dated = has_dates(times) and labels.dtype.kind != "U"
    return ", ".join(format_time(label, times) if dated else str(label).removesuffix(".0") for label in labels)


def _own_coordinate(group: Group, dim: str) -> Variable | None:
    own = group.variables.get(dim)
    return own if own is not None and own.dims == (dim,) else None


def _labels(group: Group, dim: str, size: int) -> np.ndarray:
    own = _own_coordinate(group, dim)
    return np.arange(size) if own is None else exact_values(own)


def exact_values(coordinate: Variable, picks: Picks | None = None) -> np.ndarray:
    """Return a coordinate's unpacked numbers in their own type, or else its texts."""
    stored = coordinate.read(picks)
    if is_numeric(stored.dtype):
        return coordinate.coding.exact(stored.ravel()).reshape(stored.shape) if stored.size else stored
    texts = [value.decode(errors="replace") if isinstance(value, bytes) else str(value) for value in stored.flat]
    return np.array(texts, str).reshape(stored.shape)


def _find_dimension(group: Group, sizes: Mapping[str, int], name: str) -> str | None:
    named = [dim for dim in sizes if dim == name] or [dim for dim in sizes if dim.casefold() == name.casefold()]
    if not named and name.casefold() in _TIME_ALIASES:
        named = [dim for dim in sizes if is_time(dim, group)]
    return named[0] if named else None


def _is_scalar_coordinate(group: Group, name: str, value: object) -> bool:
    """Whether the value is already selected, as GRIB files and xarray leave it."""
    for alias in _TIME_ALIASES if name == "time" else [name]:
        scalar = group.variables.get(alias)
        if scalar is not None and not scalar.dims:
            if len(_matches(labels := exact_values(scalar).ravel(), _times(scalar, (0,)), value)):
                return True
            if alias == name:
                raise InputError(f"{name} has no value {value}; its only value is {_listed(labels, scalar)}")
    return False


def _pick(group: Group, dim: str, size: int, value: object, picks: Picks) -> slice:
    matches = _matches(_labels(group, dim, size), _times(_own_coordinate(group, dim), (0,)), value)
    if not len(matches) and is_time(dim, group) and has_dates((axis := _time_axis(group, dim, size, picks)).times):
        matches = axis.places[find_steps(value, axis.times)]
    if not len(matches):
        raise InputError(f"{dim} has no value {value}; its values are {list_values(group, dim, size)}")
    return slice(int(matches[0]), int(matches[0]) + 1)


def _matches(labels: np.ndarray, times: Times, value: object) -> np.ndarray:
    if labels.dtype.kind == "U":
        return np.flatnonzero(labels == str(value).strip())
    with suppress(InputError):  # a number is rounded as the labels are
        wanted = parse_times(value, times).astype(labels.dtype if labels.dtype.kind == "f" else np.float64)
        return np.flatnonzero(np.isclose(labels, wanted, 1e-12, 0))
    return np.empty(0, int)


def _time_axis(group: Group, dim: str, size: int, picks: Picks) -> TimeAxis:
    # A forecast's steps are durations, and another coordinate has their dates.
    own = _own_coordinate(group, dim)
    along = [c for c in group.coordinates.values() if dim in c.dims and set(c.dims) <= {dim, *picks}]
    dated = [c for c in (own, *along) if c is not None and " since " in c.text("units")]
    chosen = next((c for c in (*dated, own) if c is not None and is_numeric(c.dtype)), None)
    values = np.arange(size, dtype=float) if chosen is None else chosen.floats(picks).ravel()
    places = np.argsort(values)
    if not (np.isfinite(values).all() and np.diff(values[places]).all()):
        raise InputError(f"{dim} has missing or repeated times: keep one step for each time")
    return TimeAxis(dim, dim if chosen is None else chosen.name, _times(chosen, tuple(values[places].tolist())), places)


def _times(coordinate: Variable | None, values: tuple[float, ...]) -> Times:
    if coordinate is None:
        return Times(values)
    return Times(values, coordinate.text("units"), coordinate.text("calendar") or "standard")
