"""The dimensions of a map besides space: one may be time, and each other is an axis or has one value selected."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from fasthp.errors import InputError
from fasthp.io.cf.axes import axis_values
from fasthp.io.cf.space import is_axis, is_dated, states
from fasthp.io.cf.variables import Array, Dataset, Picks, along, exact_values, floats, text
from fasthp.io.source import MAX_STEPS, Axis, Times, check_columns, is_numeric
from fasthp.io.table import Choices, spacing_of
from fasthp.io.times import find_steps, format_time, has_dates, parse_times, stated_times

_TIME_ALIASES = ("valid_time", "time")
_MOST_LISTED = 40


@dataclass(frozen=True)
class TimeAxis:
    dim: str
    coordinate: str
    times: Times
    places: np.ndarray  # of each step along the dimension


@dataclass(frozen=True)
class Selection:
    picks: Picks  # the dimensions that have one place taken
    time: TimeAxis | None
    axes: tuple[Axis, ...]  # the others, each named as its dimension is


def select(dataset: Dataset, sizes: Mapping[str, int], choices: Choices) -> Selection:
    for dim, size in sizes.items():
        if not 1 <= size <= MAX_STEPS:
            raise InputError(f"the dimension {dim} has {size:,} entries, and must have from 1 to {MAX_STEPS:,}")
    timed = [dim for dim in sizes if is_axis(dataset, dim, "T")]
    timed.sort(key=lambda dim: (sizes[dim] == 1, not is_dated(along(dataset, dim))))
    picks: dict[str, slice] = {}
    for name, value in choices.select.items():
        if np.asarray(value).ndim:
            raise InputError(f"select takes one value of {name}, not several")
        named = [dim for dim in sizes if dim == name] or [dim for dim in sizes if dim.casefold() == name.casefold()]
        if named := named or timed * (name.casefold() in _TIME_ALIASES):
            picks[named[0]] = _pick(dataset, named[0], value, picks)
        elif not (choices.lenient or _is_scalar_coordinate(dataset, name, value)):
            raise InputError(f"there is no dimension {name!r} to select from; the map has {', '.join(sizes) or 'none'}")
    left = [dim for dim, size in sizes.items() if size > 1 and dim not in picks]
    time = next((dim for dim in timed if dim in left), None)
    whole = [] if choices.first_of_each else [dim for dim in left if dim != time]
    picks |= {dim: slice(0, 1) for dim in sizes if dim not in (time, *whole, *picks)}
    axes = [_axis(dataset, dim) for dim in whole]
    third = max((axis for axis in axes if axis.spacing != "none"), key=lambda axis: len(axis.values), default=None)
    axes = [axis if axis is third else replace(axis, spacing="none") for axis in axes]
    return Selection(picks, None if time is None else _time_axis(dataset, time, picks), tuple(axes))


def list_values(dataset: Dataset, dim: str) -> str:
    return _listed(_labels(dataset, dim), along(dataset, dim))


def _axis(dataset: Dataset, dim: str) -> Axis:
    check_columns(dataset.sizes[dim])
    own, labels = along(dataset, dim), _labels(dataset, dim)
    values, unit = axis_values(labels), text(own, "units")
    if not is_numeric(labels.dtype) or not np.allclose(values, labels):
        return Axis(dim, values, spacing="none")
    vertical = "linear" if states(own, "Z") or states(own, "vertical") or text(own, "positive") else "none"
    spacing = spacing_of(text(own, "standard_name") or dim, unit) or spacing_of(dim) or vertical
    return Axis(dim, values, unit, "linear" if spacing != "none" and min(values) <= 0 else spacing)


def _listed(labels: np.ndarray, coordinate: "Array | None") -> str:
    """Return the values as `--select` takes them, or the ends of a long list of them."""
    if len(labels) > _MOST_LISTED:
        return f"{_listed(labels[:4], coordinate)}, ..., {_listed(labels[-2:], coordinate)}"
    if labels.dtype.kind != "U" and has_dates(times := _times(coordinate, labels)):
        return ", ".join(format_time(value, times) for value in times.values)
    return ", ".join(str(label).removesuffix(".0") for label in labels)


def _labels(dataset: Dataset, dim: str) -> np.ndarray:
    own = along(dataset, dim)
    return np.arange(dataset.sizes[dim]) if own is None else exact_values(own)


def _is_scalar_coordinate(dataset: Dataset, name: str, value: object) -> bool:
    """Whether the value is already selected, as GRIB files and xarray leave it."""
    for alias in _TIME_ALIASES if name == "time" else [name]:
        if alias in dataset.variables and not (scalar := dataset[alias]).dims:
            if len(_matches(labels := exact_values(scalar).ravel(), scalar, value)):
                return True
            if alias == name:
                raise InputError(f"{name} has no value {value}; its only value is {_listed(labels, scalar)}")
    return False


def _pick(dataset: Dataset, dim: str, value: object, picks: Picks) -> slice:
    matches = _matches(_labels(dataset, dim), along(dataset, dim), value)
    if not len(matches) and is_axis(dataset, dim, "T") and has_dates((axis := _time_axis(dataset, dim, picks)).times):
        matches = axis.places[find_steps(value, axis.times)]
    if not len(matches):
        raise InputError(f"{dim} has no value {value}; its values are {list_values(dataset, dim)}")
    if len(matches) > 1:
        raise InputError(f"{dim} has the value {value} {len(matches)} times: keep one of them")
    return slice(int(matches[0]), int(matches[0]) + 1)


def _matches(labels: np.ndarray, coordinate: "Array | None", value: object) -> np.ndarray:
    if labels.dtype.kind == "U":
        return np.flatnonzero(labels == str(value).strip())
    # A number is in the coordinate's own unit, and is rounded as the labels are.
    for times in Times(tuple(labels.tolist())), _times(coordinate, labels):
        with suppress(InputError):
            held = np.array(times.values, labels.dtype if labels.dtype.kind == "f" else np.float64)
            return np.flatnonzero(np.isclose(held, parse_times(value, times).astype(held.dtype), 1e-12, 0))
    return np.empty(0, int)


def _time_axis(dataset: Dataset, dim: str, picks: Picks) -> TimeAxis:
    # A forecast's steps are durations, and another coordinate has their dates.
    along_it = [c for c in dataset.coords.values() if dim in c.dims and set(c.dims) <= {dim, *picks}]
    usable = [c for c in along_it if is_numeric(c.dtype) and (c.name == dim or is_dated(c))]
    chosen = max(usable, key=lambda c: (is_dated(c), c.name == dim, states(c, "T")), default=None)
    times = _times(chosen, np.arange(dataset.sizes[dim]) if chosen is None else floats(chosen, picks).ravel())
    values = np.array(times.values)
    places = np.argsort(values)
    if not (np.isfinite(values).all() and np.diff(values[places]).all()):
        raise InputError(f"{dim} has missing or repeated times: keep one step for each time")
    name = dim if chosen is None else str(chosen.name)
    return TimeAxis(dim, name, replace(times, values=tuple(values[places].tolist())), places)


def _times(coordinate: "Array | None", values: np.ndarray) -> Times:
    return stated_times(values, text(coordinate, "units"), text(coordinate, "calendar"))
