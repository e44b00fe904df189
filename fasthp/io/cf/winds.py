"""Winds and currents that a file gives along the axes of a curvilinear grid, turned to point east and north."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fasthp.io.cf.variables import VALID_KEYS, Array, text
from fasthp.io.source import MapInfo, Source, tile_pixels
from fasthp.sphere.grids import TILE, Curvilinear

_ALONG_GRID = r"(x|y|grid_eastward|grid_northward)_wind|.*_([xy])_(velocity|stress)"
_SWAPS = str.maketrans("uvxyUVXY", "vuyxVUYX")


def partner_names(name: str) -> set[str]:
    """Return what the other component of a vector may be called."""
    return {name[:at] + letter.translate(_SWAPS) + name[at + 1 :] for at, letter in enumerate(name)} - {name}


def component(variable: Array) -> int | None:
    """Return 0 or 1 for a variable that is said to point along the grid's x or y."""
    if match := re.fullmatch(_ALONG_GRID, text(variable, "standard_name")):
        return int((match[1] or match[2]) in ("y", "grid_northward"))
    if text(variable, "GRIB_uvRelativeToGrid") == "1":
        match = re.search(r"\b([uv])\b", text(variable, "GRIB_name"), re.I)
    elif "MemoryOrder" in variable.attrs and "standard_name" not in variable.attrs:  # as WRF writes them
        match = re.fullmatch(r"([UV])10", str(variable.name))
    return match and "uv".index(match[1].lower())


def find_vectors(chosen: Sequence[Array], others: Sequence[Array]) -> list[tuple[Array, Array]]:
    """Return the x and y components, among `others`, of each vector that has one among `chosen`."""
    xs, ys = ([variable for variable in others if component(variable) == which] for which in (0, 1))
    names = {variable.name for variable in chosen}
    pairs = [(x, y) for x in xs for y in ys if y.name in partner_names(str(x.name)) and x.dims == y.dims]
    return [(x, y) for x, y in pairs if {x.name, y.name} & names]


def turned_attributes(variable: Array) -> Array:
    """Return a component with the attributes that it has once it is turned."""
    way = ("eastward", "northward")[component(variable) or 0]
    name = text(variable, "standard_name") or "x_wind" * ("MemoryOrder" in variable.attrs)
    name = re.sub(r"^(x|y|grid_\w+ward)_wind$", f"{way}_wind", name)
    name = re.sub(r"(.*)_[xy]_velocity", rf"{way}_\1_velocity", re.sub(r"_[xy]_stress", f"_{way}_stress", name))
    turned = variable.copy(deep=False)
    turned.attrs = {key: value for key, value in variable.attrs.items() if key not in VALID_KEYS}
    turned.attrs |= {"standard_name": name} if name else {}
    turned.attrs |= {"GRIB_uvRelativeToGrid": 0} if "GRIB_uvRelativeToGrid" in turned.attrs else {}
    return turned


def x_bearings(grid: Curvilinear) -> np.ndarray:
    """Return the direction in which each pixel's row runs, as the angle from east towards north."""
    theta, phi = (angle.reshape(grid.shape) for angle in grid.centres(np.arange(grid.size)))
    points = np.stack([np.sin(theta) * np.cos(phi), np.sin(theta) * np.sin(phi), np.cos(theta)])
    x, y, z = np.gradient(points, axis=2, edge_order=2 if grid.shape[1] > 2 else 1)
    east = y * np.cos(phi) - x * np.sin(phi)
    north = z * np.sin(theta) - np.cos(theta) * (x * np.cos(phi) + y * np.sin(phi))
    return np.arctan2(north, east).ravel()


class Turned(Source):
    """The first columns of a map, once its vectors are turned. The further ones are partners that were not chosen."""

    def __init__(self, source: Source, info: MapInfo, vectors: Sequence[tuple[range, range]], x: np.ndarray) -> None:
        self.info, self.tiles, self.held_bytes = info, source.tiles, source.held_bytes
        self._source, self._vectors, self._bearings = source, vectors, x

    def read(self, start: int, stop: int) -> np.ndarray:
        values = self._source.read(start, stop)
        bearings = self._bearings.take(tile_pixels(self.tiles[start:stop]), mode="clip").reshape(-1, TILE)
        cos, sin = np.cos(bearings), np.sin(bearings)
        for xs, ys in self._vectors:
            values[xs], values[ys] = values[xs] * cos - values[ys] * sin, values[xs] * sin + values[ys] * cos
        return values[: len(self.info.columns)].astype(self.info.read_dtype, copy=False)


def as_floats(info: MapInfo, names: Sequence[str]) -> MapInfo:
    """Return `info` with the columns of these names as floats."""
    columns = (replace(c, dtype=c.float_dtype.name) if c.name in names else c for c in info.columns)
    return replace(info, columns=tuple(columns))
