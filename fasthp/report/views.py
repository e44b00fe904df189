"""The box that holds a map, and which pixel each dot of a picture, and each corner of the globe's mesh, shows."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import healpy
import numpy as np
import torch

from fasthp.io.ordering import pieces
from fasthp.io.source import Source
from fasthp.sphere.grids import Angles, Grid, Healpix, LatLon, Scattered
from fasthp.sphere.pixels import containing

WIDTH, HEIGHT = 840, 420  # dots of a picture
_TALLEST = 700  # for a region
CLOSE_UP_PIXELS = 120  # across
_MESH_ROWS = 90, 270  # the fewest and the most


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
        bare = _around([(grid.theta, grid.phi)], 1e-4)
        window = _around([(grid.theta, grid.phi)], math.degrees(math.sqrt(4 * math.pi * bare.share / grid.size)))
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


@dataclass(frozen=True)
class View:
    """Rows go up and columns to the right."""

    pixels: np.ndarray  # [rows, columns], and -1 where the map has none
    outline: np.ndarray | None = None  # [rows, columns]: which dots are on the sphere, if not all are
    extent: tuple[float, float, float, float] | None = None  # left, right, south, north, if it has axes in degrees


@dataclass(frozen=True)
class Views:
    grid: Grid
    window: Extent
    sky: bool  # seen from inside, with east to the left

    @property
    def east(self) -> int:
        """The sign of eastward, going right."""
        return -1 if self.sky else 1

    @property
    def hides_pixels(self) -> bool:
        """Whether the overview is too coarse to make out single pixels."""
        return (self.window.north - self.window.south) / self.window.pixel > HEIGHT * 2 / 3

    @cached_property
    def overview(self) -> View:
        box = self.window
        if box.share == 1:
            x, y = np.meshgrid(_middles(-2, 2, WIDTH), _middles(-1, 1, HEIGHT))
            inside = x**2 / 4 + y**2 < 1
            lon, lat = healpy.projector.MollweideProj(flipconv="geo").xy2ang(x[inside], y[inside], lonlat=True)
            pixels = np.full(x.shape, -1)
            pixels[inside] = self.pixels_at(self.east * lon, lat)
            return View(pixels, outline=inside)
        left, right = (box.west, box.east)[:: self.east]
        columns = round(min(_TALLEST * max(box.aspect, 0.25), WIDTH))
        rows = round(min(WIDTH / min(box.aspect, 8), _TALLEST))
        lon, lat = np.meshgrid(_middles(left, right, columns), _middles(box.south, box.north, rows))
        return View(self.pixels_at(lon, lat), extent=(left, right, box.south, box.north))

    def close_up(self, lon: float, lat: float) -> View:
        """Look straight down on one place, with north up."""
        reach = math.tan(math.radians(CLOSE_UP_PIXELS * self.window.pixel / 2))
        x, y = np.meshgrid(_middles(-reach, reach, WIDTH), _middles(-reach / 2, reach / 2, HEIGHT))
        up = math.radians(lat)
        outward, z = math.cos(up) - y * math.sin(up), math.sin(up) + y * math.cos(up)
        eastward = np.degrees(np.arctan2(self.east * x, outward))
        return View(self.pixels_at(lon + eastward, np.degrees(np.arctan2(z, np.hypot(x, outward)))))

    @cached_property
    def mesh(self) -> tuple[np.ndarray, np.ndarray]:
        """The longitudes and latitudes [rows, columns] of the globe's corners."""
        box = self.window
        rows = int(np.clip(2 * (box.north - box.south) / box.pixel, *_MESH_ROWS))
        columns = int(rows * np.clip(box.aspect, 0.5, 2))
        lon, lat = np.meshgrid(np.linspace(box.west, box.east, columns), np.linspace(box.south, box.north, rows))
        return lon, lat

    def pixels_at(self, lon: np.ndarray, lat: np.ndarray) -> np.ndarray:
        """Return the pixels that hold these places, or the scattered points that are close to them, or -1."""
        theta, phi = np.radians(90 - lat).clip(0, math.pi), np.radians(lon)
        if not isinstance(self.grid, Scattered):
            return containing(self.grid, torch.from_numpy(theta), torch.from_numpy(phi)).numpy()
        dot = (self.window.north - self.window.south) / HEIGHT
        reach = math.radians(np.clip(1.5 * self.window.pixel, 1.5 * dot, 8 * dot))
        nearest = self._tree.query(healpy.ang2vec(theta.ravel(), phi.ravel()), distance_upper_bound=reach)[1]
        return np.where(nearest < self.grid.size, nearest, -1).reshape(lon.shape)

    @cached_property
    def _tree(self) -> Any:
        from scipy.spatial import KDTree

        return KDTree(healpy.ang2vec(*self.grid.centres(np.arange(self.grid.size))))


def _middles(first: float, last: float, count: int) -> np.ndarray:
    return first + (np.arange(count) + 0.5) * (last - first) / count
