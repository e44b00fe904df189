"""The grids and axes that the values of coordinates make."""

import math
import re
from typing import Any

import numpy as np

from fasthp.errors import InputError
from fasthp.io.source import check_grid, check_points, is_numeric
from fasthp.sphere.grids import MAX_RINGS, LatLon, Reduced, Scattered
from fasthp.sphere.records import evenly_spaced

Order = tuple[slice, slice | np.ndarray]  # takes a file's [latitudes, longitudes] to storage order

_ROUNDING = 0.1  # of a step: some files give longitudes to two decimals


def degrees_per(unit: str) -> float:
    """Return the degrees north or east in one unit of a latitude or longitude."""
    unit = unit.strip().lower()
    if unit.startswith("rad"):
        return 180 / math.pi
    way = re.sub(r"^(deg(ree)?s?|°)?[ _]?", "", unit)
    return -1.0 if way in ("w", "west", "s", "south") else 1.0


def latlon_grid(lats: np.ndarray, lons: np.ndarray, *, means: bool = False) -> tuple[LatLon, Order]:
    """Return the grid of these axes, in degrees. Spacing that is even but for rounding is made exactly even."""
    if not (np.isfinite(lats).all() and np.isfinite(lons).all()):
        raise InputError("some latitudes or longitudes are missing")
    rows, (lons, columns) = slice(None, None, -1 if lats[0] < lats[-1] else 1), _eastwards(lons.astype(np.float64))
    lats = lats.astype(np.float64)[rows]
    lats = np.where(np.abs(lats) < 90.001, lats.clip(-90, 90), lats)
    even = evenly_spaced(lats[0], lats[-1], len(lats))
    if np.abs(lats - even).max() < 1e-3 * (even[0] - even[1]):
        lats = even
    step = float(lons[-1] - lons[0]) / (len(lons) - 1)
    if np.abs(lons - evenly_spaced(lons[0], lons[-1], len(lons))).max() > _ROUNDING * step:
        raise InputError("the longitudes are not evenly spaced: regrid the file, or save its points as CSV")
    if step and abs(360 / step - round(360 / step)) < _ROUNDING and len(lons) >= round(360 / step):
        step = 360 / round(360 / step)
    grid = LatLon(tuple(lats.tolist()), float(lons[0]), step, len(lons), means)
    check_grid(grid)
    return grid, (rows, columns)


def _eastwards(lons: np.ndarray) -> tuple[np.ndarray, slice | np.ndarray]:
    """Return rising longitudes, and their places. A region across the end of their range may come in two halves."""
    lons = np.unwrap(lons, period=360)
    columns = slice(None, None, -1 if min(np.diff(lons), key=abs) < 0 else 1)
    steps = np.diff(lons[columns]) % 360
    if steps.max() <= 1.5 * steps.min():
        return lons[columns], columns
    places = np.roll(np.arange(len(lons))[columns], -1 - steps.argmax())
    return np.unwrap(lons[places], period=360), places


def undone(order: Order) -> Order:
    """Return the order that takes storage order to the file's."""
    rows, columns = order
    return rows, columns if isinstance(columns, slice) else np.argsort(columns)


def reduced_grid(lats: np.ndarray, lons: np.ndarray, *, means: bool = False) -> Reduced | None:
    """Return the grid of points that go round the whole globe, ring by ring from the north, if they do."""
    starts = np.flatnonzero(np.diff(lats, prepend=np.inf))
    counts = np.diff(starts, append=len(lats))
    if not (4 <= len(starts) <= MAX_RINGS and (np.diff(lats[starts]) < 0).all() and np.abs(lats).max() <= 90):
        return None
    if counts.max() < 4:
        return None
    grid = Reduced(tuple(lats[starts].tolist()), tuple(counts.tolist()), means)
    moved = (lons - reduced_degrees(grid)[1] + 180) % 360 - 180
    return grid if np.abs(moved).max() < _ROUNDING * grid.full.step and grid.whole_sphere else None


def reduced_degrees(grid: Reduced) -> tuple[np.ndarray, np.ndarray]:
    """Return the latitude and the longitude of each point."""
    lats, starts, counts = (np.repeat(each, grid.counts) for each in (grid.lats, grid.starts[:-1], grid.counts))
    return lats, (np.arange(grid.size) - starts) * 360 / counts


def scattered_grid(lats: np.ndarray, lons: np.ndarray) -> tuple[Scattered, np.ndarray]:
    """Return the points that have both coordinates, in degrees, and their places among all."""
    check_points(len(lats))
    known = np.flatnonzero(np.isfinite(lats) & np.isfinite(lons))
    if not len(known):
        raise InputError("no point has both a longitude and a latitude")
    lats, lons = (np.asarray(each[known], np.float64) for each in (lats, lons))
    if (farthest := np.abs(lats).max()) > 90.001:
        raise InputError(f"a latitude of {farthest:g} is not between -90 and 90: are longitude and latitude swapped?")
    return Scattered(np.radians(90 - lats).clip(0, math.pi), np.radians(lons % 360)), known


def axis_values(labels: np.ndarray) -> tuple[Any, ...]:
    """Return a coordinate as an axis has it. A float32 of 0.1 is 0.1, and places stand in for labels that repeat."""
    numeric = is_numeric(labels.dtype)
    values = tuple(float(str(label + 0)) if numeric else str(label) for label in labels)
    usable = len(set(values)) == len(values) and (not numeric or np.isfinite(labels).all())
    return values if usable else tuple(map(float, range(len(labels))))
