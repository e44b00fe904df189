"""Which pixel of a map each dot of a picture, and each corner of the globe's mesh, shows."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import healpy
import numpy as np
import torch

from fasthp.evaluation.report.window import Window
from fasthp.sphere.grids import Grid, Scattered
from fasthp.sphere.pixels import containing

WIDTH, HEIGHT = 840, 420  # dots of a picture
_TALLEST = 700  # for a region
CLOSE_UP_PIXELS = 120  # across
_MESH_ROWS = 90, 270  # the fewest and the most


@dataclass(frozen=True)
class View:
    """Rows go up and columns to the right."""

    pixels: np.ndarray  # [rows, columns], and -1 where the map has none
    outline: np.ndarray | None = None  # [rows, columns]: which dots are on the sphere, if not all are
    extent: tuple[float, float, float, float] | None = None  # left, right, south, north, if it has axes in degrees


@dataclass(frozen=True)
class Views:
    grid: Grid
    window: Window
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
