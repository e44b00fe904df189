"""The box of longitude and latitude that holds a map's pixels."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from fasthp.io.ordering import pieces
from fasthp.io.source import Source
from fasthp.sphere.grids import Angles, Healpix, LatLon


@dataclass(frozen=True)
class Window:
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
    def middle(self) -> tuple[float, float]:
        return (self.west + self.east) / 2, (self.south + self.north) / 2

    @property
    def aspect(self) -> float:
        """Width over height, as measured on the sphere through the middle."""
        return (self.east - self.west) * math.cos(math.radians(self.middle[1])) / (self.north - self.south)

    def bands(self, theta: np.ndarray, count: int) -> np.ndarray:
        """Return which of `count` equal bands, from the south, holds each colatitude."""
        places = (90 - self.south - np.degrees(theta)) * (count / (self.north - self.south))
        return places.astype(np.int64).clip(0, count - 1)


def find_window(source: Source) -> Window:
    """Return the whole sphere, unless the pixels of one map lie in a box of under half of it."""
    grid = source.info.grid
    if isinstance(grid, LatLon):
        north, south = 90 - np.degrees(grid.row_edges[[0, -1]])
        west, pixel = (grid.west - grid.step / 2 + 180) % 360 - 180, max(grid.step, (north - south) / len(grid.lats))
        window = Window(pixel, west, west + min(grid.step * grid.count, 360), south, north)
    elif isinstance(grid, Healpix):
        window = Window(math.degrees(grid.spacing))
        if source.info.partial:
            window = _around((grid.centres(pixels) for pixels, _ in pieces(source) if pixels.size), window.pixel)
    else:
        bare = _around([(grid.theta, grid.phi)], 1e-4)
        window = _around([(grid.theta, grid.phi)], math.degrees(math.sqrt(4 * math.pi * bare.share / grid.size)))
    return window if window.share < 0.5 else Window(window.pixel)


def _around(directions: Iterable[Angles], pixel: float) -> Window:
    """Return the box around directions, with a margin of one pixel."""
    low, high = np.full(3, np.inf), np.full(3, -np.inf)
    for theta, phi in directions:
        lon = np.degrees(phi)
        # A box may lie across longitude 0 or across 180, so both ways of numbering are tried.
        places = np.stack([(lon + 180) % 360 - 180, lon % 360, 90 - np.degrees(theta)])
        low, high = np.minimum(low, places.min(1)), np.maximum(high, places.max(1))
    if np.isinf(low).any():
        return Window(pixel)
    way = int(high[1] - low[1] < high[0] - low[0] - 1e-6)
    south, north = max(low[2] - pixel, -90), min(high[2] + pixel, 90)
    margin = pixel / math.cos(math.radians(max(-south, north)))
    if high[way] - low[way] + 2 * margin >= 360:
        return Window(pixel, south=south, north=north)
    return Window(pixel, low[way] - margin, high[way] + margin, south, north)
