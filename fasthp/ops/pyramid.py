"""The tables through which the kernels see a pyramid of grids and the pixels of a map."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from fasthp.kernels.operands import FRACTION_BITS, Pixels, Stencils
from fasthp.sphere.rings import Rings, healpix_rings


class Pyramid:
    """Grids from coarse to fine, whose cells are the rows of one table, each grid ring by ring."""

    def __init__(self, levels: Sequence[Rings], device: torch.device) -> None:
        self.device = device
        self.offsets = [0, *accumulate(rings.cells for rings in levels)]
        self._edges = np.unique(np.concatenate([[0, np.pi], *(rings.theta for rings in levels)]))
        entries = [_entries(rings, offset, self._edges) for rings, offset in zip(levels, self.offsets, strict=False)]
        self.stencils = Stencils(
            torch.from_numpy(np.stack(entries)).to(device),
            torch.from_numpy(self._edges).to(device),
            tuple(int(rings.count.sum()) for rings in levels),
            any((rings.stored < rings.count).any() for rings in levels),
        )
        self._map_rings: dict[int, Tensor] = {}

    @property
    def rows(self) -> int:
        return self.offsets[-1]

    @property
    def levels(self) -> int:
        return len(self.offsets) - 1

    def pixels(self, nside: int, tiles: Tensor, tile_size: int, *, nest: bool, stride: float = 1.0) -> Pixels:
        """Describe tiles of a HEALPix map. They are in increasing order, about `stride` tiles apart."""
        if nside not in self._map_rings:
            self._map_rings[nside] = torch.from_numpy(_map_rings(healpix_rings(nside), self._edges)).to(self.device)
        # A large tile is a run of its own, however far away the next one is.
        coverage = (1.0 if tile_size >= 64 else stride) / (12 * nside**2)
        order = nside.bit_length() - 1 if nest else -1
        return Pixels(tiles, tile_size, self._map_rings[nside], order, coverage)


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


def _map_rings(rings: Rings, edges: np.ndarray) -> np.ndarray:
    """Return `Pixels.rings`."""
    band = np.searchsorted(edges, rings.theta, side="right") - 1
    position = (rings.theta - edges[band]) / np.diff(edges)[band]
    latitude = (band << FRACTION_BITS) + (position * 2**FRACTION_BITS).astype(np.int64)
    # Rounded up, so that a pixel at a cell's centre falls in that cell, with a weight of exactly 1.
    half_cell = -(-(1 << 61) // rings.count)
    return np.stack([2 * rings.start - rings.shifted, latitude, half_cell])
