"""What a viewer needs of a map: the box that holds it, the pixel at each place, and the scales of its colours."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from ducc0.healpix import ang2vec

from fasthp.io.ordering import pieces
from fasthp.io.shading import colour_scale, shows_sky
from fasthp.io.source import Source
from fasthp.sphere.grids import Angles, Healpix, LatLon, Scattered
from fasthp.sphere.pixels import containing


@dataclass(frozen=True)
class Extent:
    """In degrees. `pixel` is about the side of one pixel of the map."""

    pixel: float
    west: float = -180.0
    east: float = 180.0
    south: float = -90.0
    north: float = 90.0

    @property
    def share(self) -> float:
        """Of the sphere's area."""
        return (self.east - self.west) / 720 * (math.sin(math.radians(self.north)) - math.sin(math.radians(self.south)))

    @property
    def aspect(self) -> float:
        """Width over height, as measured on the sphere through the middle."""
        middle = math.radians(self.south + self.north) / 2
        return (self.east - self.west) * math.cos(middle) / (self.north - self.south)

    def bands(self, theta: np.ndarray, count: int) -> np.ndarray:
        """Return which of `count` equal bands, from the south, holds each colatitude."""
        places = (90 - self.south - np.degrees(theta)) * (count / (self.north - self.south))
        return places.astype(np.int64).clip(0, count - 1)


def find_extent(source: Source) -> Extent:
    """Return the whole sphere, unless the pixels of one map lie in a box of under half of it."""
    grid = source.info.grid
    if isinstance(grid, LatLon):
        north, south = 90 - np.degrees(grid.row_edges[[0, -1]])
        west, pixel = (grid.west - grid.step / 2 + 180) % 360 - 180, max(grid.step, (north - south) / len(grid.lats))
        window = Extent(pixel, west, west + min(grid.step * grid.count, 360), south, north)
    elif isinstance(grid, Healpix):
        window = Extent(math.degrees(grid.spacing))
        if source.info.partial:
            window = _around((grid.centres(pixels) for pixels, _ in pieces(source) if pixels.size), window.pixel)
    else:
        places = [grid.centres(np.arange(grid.size))]
        window = _around(places, math.degrees(math.sqrt(4 * math.pi * _around(places, 1e-4).share / grid.size)))
    return window if window.share < 0.5 else Extent(window.pixel)


def _around(directions: Iterable[Angles], pixel: float) -> Extent:
    """Return the box around directions, with a margin of one pixel."""
    low, high = np.full(3, np.inf), np.full(3, -np.inf)
    for theta, phi in directions:
        lon = np.degrees(phi)
        # A box may lie across longitude 0 or across 180, so both ways of numbering are tried.
        places = np.stack([(lon + 180) % 360 - 180, lon % 360, 90 - np.degrees(theta)])
        low, high = np.minimum(low, places.min(1)), np.maximum(high, places.max(1))
    if np.isinf(low).any():
        return Extent(pixel)
    way = int(high[1] - low[1] < high[0] - low[0] - 1e-6)
    south, north = max(low[2] - pixel, -90), min(high[2] + pixel, 90)
    margin = pixel / math.cos(math.radians(max(-south, north)))
    if high[way] - low[way] + 2 * margin >= 360:
        return Extent(pixel, south=south, north=north)
    return Extent(pixel, low[way] - margin, high[way] + margin, south, north)


class Locator:
    """Finds the pixels of one map."""

    def __init__(self, source: Source) -> None:
        self.grid, self.window = source.info.grid, find_extent(source)
        self.box = vars(self.window) | {"whole": self.window.share == 1, "sky": shows_sky(source.info)}  # a viewer's

    def pixels_at(self, lon: np.ndarray, lat: np.ndarray, dot: float) -> np.ndarray:
        """Return the pixels that hold these places, or -1. A scattered point holds a few dots, of `dot` degrees."""
        theta, phi = np.radians(90 - lat).clip(0, math.pi), np.radians(lon)
        if not isinstance(self.grid, Scattered):
            return containing(self.grid, torch.from_numpy(theta), torch.from_numpy(phi)).numpy()
        reach = math.radians(np.clip(1.5 * self.window.pixel, 1.5 * dot, 5 * dot))
        nearest = self._tree.query(ang2vec(np.stack([theta, phi], -1)), distance_upper_bound=reach)[1]
        return np.where(nearest < self.grid.size, nearest, -1)

    @cached_property
    def _tree(self) -> Any:
        from scipy.spatial import KDTree

        return KDTree(ang2vec(np.stack(self.grid.centres(np.arange(self.grid.size)), -1)))


def colour_scales(originals: np.ndarray, reach: float, unit: str) -> dict[str, dict[str, Any]]:
    """Return a viewer's scale for each layer. The original and the result share one, and errors go up to `reach`."""
    palette, low, high = colour_scale(originals)
    shared, reach = {"palette": palette, "low": low, "high": high, "unit": unit}, reach or high - low
    errors = {"palette": "PRGn", "low": -reach, "high": reach, "unit": unit}
    return {"Original": shared, "Result": shared, "Error": errors}
