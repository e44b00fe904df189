"""Which dimensions of a variable are space and time, and the grids that latitudes and longitudes make."""

import math
import re
from dataclasses import dataclass, field

import numpy as np

from fasthp.errors import InputError
from fasthp.io.cf.variables import Group, Variable
from fasthp.io.source import check_grid, check_points, evenly_spaced, is_numeric
from fasthp.sphere.grids import LatLon, Scattered

Flips = tuple[slice, slice]  # take [latitudes, longitudes] to storage order, and back

_UNITS = {"latitude": r"degrees?[ _]?n(orth)?", "longitude": r"degrees?[ _]?e(ast)?"}
_NAMES = {"latitude": r"(nav_|c|x)?lat(itude)?s?", "longitude": r"(nav_|c|x)?lon(g|gitude)?s?"}
_TIME_NAME = r".*time.*|t|date|step|hour|day|dayofyear|month|year"
_ROUNDING = 0.1  # of a step: some files give longitudes to two decimals


@dataclass(frozen=True)
class Space:
    """The dimensions over which a variable is a map. With no latitude and longitude, it is one of HEALPix cells."""

    sizes: dict[str, int]  # in storage order
    lat: Variable | None = field(default=None, compare=False)
    lon: Variable | None = field(default=None, compare=False)

    @property
    def size(self) -> int:
        return math.prod(self.sizes.values())

    @property
    def is_grid(self) -> bool:
        """Whether latitude and longitude each have a dimension of their own."""
        return self.lat is not None and len(self.lat.dims) == 1 and len(self.sizes) == 2


def role(variable: Variable) -> str | None:
    """Return "latitude" or "longitude" for a variable that is one."""
    if not is_numeric(variable.dtype) or variable.text("standard_name").startswith(("grid_", "projection_")):
        return None
    for name, units in _UNITS.items():
        stated = variable.text("standard_name") == name or re.fullmatch(units, variable.text("units"), re.I)
        if stated or (re.fullmatch(_NAMES[name], variable.name, re.I) and not variable.text("grid_mapping")):
            return name
    return None


def find_space(variable: Variable, places: list[Variable]) -> Space | None:
    """Return where a variable lies, by those of `places`, the file's latitudes and longitudes, that it spans."""
    spanned = [place for place in places if place.dims and place.sizes.items() <= variable.sizes.items()]
    spanned.sort(key=lambda place: (len(place.dims), place.name not in variable.dims))
    lat, lon = (next((place for place in spanned if role(place) == name), None) for name in _UNITS)
    if lat is None or lon is None or not (lat.dims == lon.dims or len(lat.dims) == len(lon.dims) == 1):
        return None
    return Space(lat.sizes | lon.sizes, lat, lon)


def degrees(variable: Variable) -> np.ndarray:
    values = variable.floats()
    return np.degrees(values) if variable.text("units").startswith("rad") else values


def latlon_grid(lats: np.ndarray, lons: np.ndarray, *, means: bool = False) -> tuple[LatLon, Flips]:
    """Return the grid of these axes, in degrees. Spacing that is even but for rounding is made exactly even."""
    if not (np.isfinite(lats).all() and np.isfinite(lons).all()):
        raise InputError("some latitudes or longitudes are missing")
    lons = np.unwrap(lons, period=360)
    flips = slice(None, None, -1 if lats[0] < lats[-1] else 1), slice(None, None, -1 if lons[0] > lons[-1] else 1)
    lats, lons = lats[flips[0]], lons[flips[1]]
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
    return grid, flips


def scattered_grid(lats: np.ndarray, lons: np.ndarray) -> tuple[Scattered, np.ndarray]:
    """Return the points that have both coordinates, in degrees, and their places among all."""
    check_points(len(lats))
    known = np.flatnonzero(np.isfinite(lats) & np.isfinite(lons))
    if not len(known):
        raise InputError("no point has both a longitude and a latitude")
    if (farthest := np.abs(lats[known]).max()) > 90.001:
        raise InputError(f"a latitude of {farthest:g} is not between -90 and 90: are longitude and latitude swapped?")
    return Scattered(np.radians(90 - lats[known]).clip(0, math.pi), np.radians(lons[known] % 360)), known


def holds_means(variable: Variable, space: Space) -> bool:
    """Whether CF's `cell_methods` says that a value is a mean over its cell's area."""
    spatial = {"area", "lat", "lon", "latitude", "longitude", *space.sizes}
    methods = re.findall(r"((?:\w+:\s*)+)(\w+)", re.sub(r"\(.*?\)", "", variable.text("cell_methods")))
    return any(method == "mean" and spatial & set(re.findall(r"\w+", names)) for names, method in methods)


def is_time(dim: str, group: Group) -> bool:
    own = group.variables.get(dim)
    stated = own is not None and (" since " in own.text("units") or own.text("axis") == "T")
    return stated or re.fullmatch(_TIME_NAME, dim, re.I) is not None
