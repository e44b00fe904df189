"""The dimensions of a map besides space: one may be time, and one value is selected of each other."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from fasthp.errors import InputError
from fasthp.io.axes import is_time
from fasthp.io.choices import Choices
from fasthp.io.map_info import MAX_STEPS, Times, is_numeric
from fasthp.io.times import find_steps, format_time, has_dates
from fasthp.io.variables import Group, Picks, Variable


@dataclass(frozen=True)
class TimeAxis:
    dim: str
    coordinate: str
    times: Times
    places: np.ndarray  # of each step along the dimension


def select(group: Group, sizes: Mapping[str, int], choices: Choices) -> tuple[Picks, TimeAxis | None]:
    """Return the one place taken along each of these dimensions but time, and the time axis, if any is left."""
    for dim, size in sizes.items():
        if not 1 <= size <= MAX_STEPS:
            raise InputError(f"the dimension {dim} has {size:,} entries, and must have from 1 to {MAX_STEPS:,}")
    picks: dict[str, slice] = {}
    for name, value in choices.select.items():
        if found := _find_dimension(group, sizes, name):
            picks[found] = _pick(group, found, sizes[found], value, picks)
        elif not (choices.lenient or _is_scalar_coordinate(group, name, value)):
            raise InputError(f"there is no dimension {name!r} to select from; the map has {', '.join(sizes) or 'none'}")
    left = [dim for dim, size in sizes.items() if size > 1 and dim not in picks]
    time = next((dim for dim in left if is_time(dim, group)), None)
    if (open_dims := [dim for dim in left if dim != time]) and not choices.first_of_each:
        listed = "; ".join(f"--select {dim}=VALUE, from {list_values(group, dim, sizes[dim])}" for dim in open_dims)
        raise InputError(f"the map has an extra dimension: choose with {listed}")
    picks |= {dim: slice(0, 1) for dim in sizes if dim != time and dim not in picks}
    return picks, None if time is None else _time_axis(group, time, sizes[time], picks)


def list_values(group: Group, dim: str, size: int) -> str:
    """Return the values along a dimension, or the ends of a long list of them."""
    own, labels = _own_coordinate(group, dim), _labels(group, dim, size)
    shown = labels if size <= 40 else np.concatenate([labels[:4], labels[-2:]])
    times = _times(own, ())
    texts = [format_time(label, times) if has_dates(times) else str(label).removesuffix(".0") for label in shown]
    return ", ".join(texts if size <= 40 else [*texts[:4], "...", *texts[4:]])


def _own_coordinate(group: Group, dim: str) -> Variable | None:
    own = group.variables.get(dim)
    return own if own is not None and own.dims == (dim,) else None


def _labels(group: Group, dim: str, size: int) -> np.ndarray:
    own = _own_coordinate(group, dim)
    if own is None:
        return np.arange(size)
    return own.coding.exact(own.read()) if is_numeric(own.dtype) else as_text(own.read())


def as_text(values: np.ndarray) -> np.ndarray:
    texts = [value.decode(errors="replace") if isinstance(value, bytes) else str(value) for value in values.flat]
    return np.array(texts, str).reshape(values.shape)


def _find_dimension(group: Group, sizes: Mapping[str, int], name: str) -> str | None:
    named = [dim for dim in sizes if dim == name] or [dim for dim in sizes if dim.casefold() == name.casefold()]
    if not named and name.casefold() == "time":
        named = [dim for dim in sizes if is_time(dim, group)]
    return named[0] if named else None


def _is_scalar_coordinate(group: Group, name: str, value: object) -> bool:
    """Whether the value is already selected, as GRIB files and xarray leave it."""
    scalar = group.variables.get(name)
    if scalar is None or scalar.dims or not is_numeric(scalar.dtype):
        return False
    return bool(find_steps(value, _times(scalar, (float(scalar.floats()),))))


def _pick(group: Group, dim: str, size: int, value: object, picks: Picks) -> slice:
    labels = _labels(group, dim, size)
    if is_time(dim, group) and labels.dtype.kind != "U" and has_dates(_times(_own_coordinate(group, dim), ())):
        axis = _time_axis(group, dim, size, picks)
        matches = axis.places[find_steps(value, axis.times)]
    else:
        matches = np.flatnonzero(labels.astype(str) == str(value).strip())
        if labels.dtype.kind != "U":
            with suppress(ValueError):  # a list rounds what the user copies from it
                matches = np.flatnonzero(np.isclose(labels, float(str(value)), 1e-7 * (labels.dtype.kind == "f"), 0))
    if not len(matches):
        raise InputError(f"{dim} has no value {value}; its values are {list_values(group, dim, size)}")
    return slice(int(matches[0]), int(matches[0]) + 1)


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
