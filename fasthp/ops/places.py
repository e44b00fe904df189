"""Where a model is read: at the pixels of a map, or at any directions."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fasthp.kernels.operands import Directions
from fasthp.sphere.grids import Grid, Healpix, LatLon
from fasthp.sphere.healpix import nested_to_ring
from fasthp.sphere.rings import healpix_rings


class Places(NamedTuple):
    """The centres of the pixels `tiles[i] * tile_size + j`. Those past the end of the map repeat some other."""

    grid: Grid
    tiles: Tensor  # [tiles] int64, increasing
    tile_size: int  # a power of two
    stride: float = 1.0  # a hint for speed: about how many tiles apart they are
    ring_order: bool = False  # number a HEALPix map's pixels along its rings, whatever its storage order

    @property
    def size(self) -> int:
        return len(self.tiles) * self.tile_size

    @property
    def nested(self) -> bool:
        return isinstance(self.grid, Healpix) and self.grid.stored_nest and not self.ring_order

    def pixels(self) -> Tensor:
        inside = torch.arange(self.tile_size, device=self.tiles.device)
        return (self.tiles[:, None] * self.tile_size + inside).flatten().clamp_(max=self.grid.size - 1)

    def areas(self) -> Tensor | None:
        """Return the pixels' relative areas in float32, or None where they are equal."""
        if not isinstance(self.grid, LatLon):
            return None
        return _tables(self.grid, self.tiles.device)[2][self.pixels().int() // self.grid.count]


Where = Places | Directions


def directions(where: Where) -> Directions:
    if isinstance(where, Directions):
        return where
    grid, pixels = where.grid, where.pixels()
    theta, *others = _tables(grid, pixels.device)
    if isinstance(grid, LatLon):
        return Directions(theta[pixels // grid.count], others[0][pixels % grid.count])
    if not isinstance(grid, Healpix):
        return Directions(theta[pixels], others[0][pixels])
    start, shifted, half_cell = others
    if where.nested:
        ring, half_cells = nested_to_ring(grid.nside, pixels)
    else:
        ring = torch.searchsorted(start, pixels, right=True) - 1
        half_cells = 2 * (pixels - start[ring]) + shifted[ring]
    return Directions(theta[ring], half_cells * half_cell[ring])


def select(where: Where, chosen: Tensor) -> Directions:
    theta, phi = directions(where)
    return Directions(theta[chosen], phi[chosen])


@lru_cache(maxsize=16)  # a CUDA graph cannot copy them from the host
def _tables(grid: Grid, device: torch.device) -> list[Tensor]:
    if isinstance(grid, Healpix):
        rings = healpix_rings(grid.nside)
        columns = [rings.theta, rings.start, rings.shifted, math.pi / rings.count]
    else:
        columns = [grid.theta, grid.phi, *([grid.row_areas.astype(np.float32)] if isinstance(grid, LatLon) else [])]
    return [torch.tensor(column, device=device) for column in columns]
