"""The tables through which the kernels see a pyramid of grids and the pixels of a map."""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from fasthp.kernels.operands import FRACTION_BITS, Directions, Pixels, Points, Stencils
from fasthp.ops.places import Places, Where, directions
from fasthp.sphere.grids import Grid, Healpix, LatLon
from fasthp.sphere.levels import Frame, Levels
from fasthp.sphere.rings import Rings, healpix_rings

PLAIN_FRAME = Frame()


class Pyramid:
    """Grids from coarse to fine, whose cells are the rows of one table, each grid ring by ring."""

    def __init__(self, levels: Sequence[Rings], device: torch.device, frame: Frame = PLAIN_FRAME) -> None:
        self.device, self.rings, self.frame = device, levels, frame
        self.offsets = [0, *accumulate(rings.cells for rings in levels)]
        self._edges = np.unique(np.concatenate([[0, np.pi], *(rings.theta for rings in levels)]))
        entries = [_entries(rings, offset, self._edges) for rings, offset in zip(levels, self.offsets, strict=False)]
        self.stencils = Stencils(
            torch.from_numpy(np.stack(entries)).to(device),
            torch.from_numpy(self._edges).to(device),
            tuple(int(rings.count.sum()) for rings in levels),
            any((rings.stored < rings.count).any() for rings in levels),
        )
        self._map_rings: dict[Grid, Tensor | None] = {}

    @property
    def rows(self) -> int:
        return self.offsets[-1]

    @property
    def levels(self) -> int:
        return len(self.offsets) - 1

    def points(self, where: Where) -> Points:
        """Describe places to the kernels: as pixels of rings where that is possible, because it is quicker."""
        if isinstance(where, Directions) or (rings := self._rings_of(where.grid)) is None:
            theta, phi = directions(where)
            return Directions(theta.contiguous(), self.turned(phi).contiguous())
        # A large tile is a run of its own, however far away the next one is.
        coverage = (1.0 if where.tile_size >= 64 else where.stride) / where.grid.size
        if isinstance(where.grid, LatLon):  # a run along one row meets more cells than a square does
            coverage *= 4
        order = where.grid.nside.bit_length() - 1 if where.nested and isinstance(where.grid, Healpix) else -1
        return Pixels(where.tiles, where.tile_size, rings, order, coverage)

    def pixels(self, nside: int, tiles: Tensor, tile_size: int, *, nest: bool, stride: float = 1.0) -> Points:
        """As `points`, for tiles of a HEALPix map."""
        return self.points(Places(Healpix(nside), tiles, tile_size, stride, not nest))

    def turned(self, phi: Tensor) -> Tensor:
        """Return longitudes in the pyramid's own frame."""
        if self.frame == PLAIN_FRAME:
            return phi
        west, span, margin = map(math.radians, self.frame)
        if not margin:
            return phi - west
        outside = math.pi - span / 2
        inside = (torch.remainder(phi - west + margin / 2 + outside, 2 * math.pi) - outside).clamp(0, span)
        return (inside - margin / 2) * (2 * math.pi / span)

    def centres(self, level: int, cells: Tensor) -> Directions:
        """Return the directions of one level's `cells`, on the sphere and not in the frame."""
        rings = self.rings[level]
        columns = rings.start, rings.first + rings.shifted / 2, rings.count, rings.theta
        first_cell, first, count, theta = (torch.tensor(column, device=self.device) for column in columns)
        ring = torch.searchsorted(first_cell, cells, right=True) - 1
        west, span, margin = map(math.radians, self.frame)
        east = (cells - first_cell[ring] + first[ring]) / count[ring] * span
        return Directions(theta[ring], west + east.where(east <= span - margin / 2, east - span))

    def _rings_of(self, grid: Grid) -> Tensor | None:
        if grid not in self._map_rings:
            table = self._ring_table(grid)
            self._map_rings[grid] = None if table is None else torch.from_numpy(table).to(self.device)
        return self._map_rings[grid]

    def _ring_table(self, grid: Grid) -> np.ndarray | None:
        """Return `Pixels.rings`, if the grid's rings start where the frame does.

        Half cells are rounded up, so that a pixel at a cell's centre falls in that cell with a weight of exactly 1.
        """
        west, span, margin = self.frame
        if isinstance(grid, Healpix) and self.frame == PLAIN_FRAME:
            rings = healpix_rings(grid.nside)
            return _ring_table(rings.theta, 2 * rings.start - rings.shifted, -(-(1 << 61) // rings.count), self._edges)
        if (
            not isinstance(grid, LatLon)
            or grid.west != west
            or (margin and grid.step * (grid.count - 1) > span - margin / 2)
        ):
            return None
        half_cell = math.ceil(Fraction(grid.step / span).limit_denominator(1 << 30) * (1 << 61))
        rows = np.arange(len(grid.lats))
        return _ring_table(grid.theta, 2 * grid.count * rows, np.full_like(rows, half_cell), self._edges)


@lru_cache(maxsize=8)  # the steps of a series share one
def pyramid_of(levels: Levels, device: torch.device) -> Pyramid:
    return Pyramid(levels.rings, device, levels.frame)


def _entries(rings: Rings, offset: int, edges: np.ndarray) -> np.ndarray:
    """Return one level of `Stencils.entries`, [bands, 2, 4]."""
    theta = np.concatenate([[0], rings.theta, [np.pi]])
    above = np.searchsorted(theta, edges[:-1], side="right") - 1
    gap = theta[above + 1] - theta[above]
    line = np.stack([(edges[:-1] - theta[above]) / gap, np.diff(edges) / gap], axis=1).astype(np.float32)

    wanted = np.stack([above - 1, above], axis=1)
    ring = np.clip(wanted, 0, len(rings.theta) - 1)
    count = rings.count[ring]
    phase = 2 * rings.first[ring] + rings.shifted[ring]
    # Beyond the outermost ring, the pole is the mean of its four cells: the stand-in adds the far two.
    phase = np.where(ring == wanted, phase, -(phase + count))
    sizes = count + (rings.stored[ring] << 16)
    return np.stack([offset + rings.start[ring], sizes, phase, line.view(np.int32)], axis=2).astype(np.int32)


def _ring_table(theta: np.ndarray, origins: np.ndarray, half_cells: np.ndarray, edges: np.ndarray) -> np.ndarray:
    band = (np.searchsorted(edges, theta, side="right") - 1).clip(max=len(edges) - 2)
    position = (theta - edges[band]) / np.diff(edges)[band]
    latitude = (band << FRACTION_BITS) + (position * 2**FRACTION_BITS).astype(np.int64).clip(max=2**FRACTION_BITS - 1)
    return np.stack([origins, latitude, half_cells])
