"""The CDF 9/7 wavelet transform on any table of rings, by lifting, on the host.

A split halves the rings, or the cells of each ring. Each half is interpolated at the other's cells, so the transform
can be undone on any grid, and is nearly orthogonal where the grid is regular. A coefficient takes its cell's place.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from fasthp.sphere.levels import HealpixLevels, Levels

# For each of two rounds: the multiple of their neighbours' mean that the odd cells gain, and then the even ones.
LIFTS = ((-3.172268684, -0.105960237), (1.765822152, 0.887013704))
EVEN_GAIN, ODD_GAIN = 0.812893066, 0.615087052  # a constant keeps its value, and either half the norm of its area
FEWEST_RINGS = 4  # are not split again


class Split(NamedTuple):
    even: np.ndarray  # cells
    odd: np.ndarray
    at_odd: csr_array  # interpolates from the even cells
    at_even: csr_array


class Wavelets:
    """Coefficients are scaled so that their sum of squares is about that of the values, weighted by `areas`."""

    def __init__(self, level: Levels) -> None:
        rings = level.rings[0]
        self.ring = ring = np.repeat(np.arange(len(rings.theta)), rings.stored)
        half_cells = 2 * (np.arange(rings.cells) - rings.start[ring] + rings.first[ring]) + rings.shifted[ring]
        self._turn = half_cells % (2 * rings.count[ring]) / (2 * rings.count[ring])
        self.areas = _areas(level, ring)  # [cells], with a mean of 1
        self.bands: list[np.ndarray] = []  # the cells of each, from fine to coarse, by ring and longitude
        self._splits: list[Split] = []
        coarse = np.lexsort((self._turn, ring))
        if isinstance(level, HealpixLevels):  # its rings are twice as close as their cells
            coarse, between = self._split_rings(coarse)
            self.bands.append(between)
        while len(np.unique(ring[coarse])) > FEWEST_RINGS:
            coarse, between = self._split_rings(coarse)
            coarse, beside = self._split_cells(coarse)
            self.bands += [*self._split_cells(between), beside]
        self.bands = [band for band in (*self.bands, coarse) if len(band)]
        reach = self.areas.copy()  # the area that each coefficient stands for
        for even, odd, at_odd, _ in self._splits:
            reach[even] += at_odd.T @ reach[odd]
            reach[odd] *= 2
        self._norms = np.sqrt(reach)[:, None]

    def analyse(self, values: np.ndarray) -> np.ndarray:
        """From values to coefficients, both [cells, columns] in float32."""
        table = values.astype(np.float32, order="C")
        for split in self._splits:
            even, odd = table[split.even], table[split.odd]
            for to_odd, to_even in LIFTS:
                odd += to_odd * split.at_odd @ even
                even += to_even * split.at_even @ odd
            table[split.even], table[split.odd] = even * EVEN_GAIN, odd * ODD_GAIN
        return np.multiply(table, self._norms, out=table)

    def synthesise(self, coefficients: np.ndarray) -> np.ndarray:
        """Undo `analyse`."""
        table = np.divide(coefficients, self._norms, dtype=np.float32, order="C")
        for split in reversed(self._splits):
            even, odd = table[split.even] / EVEN_GAIN, table[split.odd] / ODD_GAIN
            for to_odd, to_even in reversed(LIFTS):
                even -= to_even * split.at_even @ odd
                odd -= to_odd * split.at_odd @ even
            table[split.even], table[split.odd] = even, odd
        return table

    def ranks(self, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Count, from 0, each cell's ring among those of `cells`, and its place among those of that ring."""
        _, first, rank = np.unique(self.ring[cells], return_index=True, return_inverse=True)
        return rank, np.arange(len(cells)) - first[rank]

    def across(self, sources: np.ndarray, targets: np.ndarray) -> csr_array:
        """Return [targets, sources]: the mean of the nearest rings to the north and the south, interpolated."""
        rings, own = np.unique(self.ring[sources]), self.ring[targets]
        north, south = np.searchsorted(rings, own) - 1, np.searchsorted(rings, own, "right")
        one, other = (self._along(sources, targets, rings.take(side, mode="clip")) for side in (north, south))
        return 0.5 * (one + other)

    def _along(self, sources: np.ndarray, targets: np.ndarray, rings: np.ndarray) -> csr_array:
        """Return [targets, sources]: linear interpolation on these `rings`, at the targets' longitudes."""
        ring, turn, wanted = self.ring[sources], self._turn[sources], self._turn[targets]
        first, stop = np.searchsorted(ring, rings), np.searchsorted(ring, rings, "right")
        after = np.searchsorted(ring + turn / 2, rings + wanted / 2, "right")
        west, east = np.where(after > first, after, stop) - 1, np.where(after < stop, after, first)
        behind, ahead = (wanted - turn[west]) % 1, (turn[east] - wanted) % 1
        share = (behind / np.maximum(behind + ahead, 1e-12)).astype(np.float32)
        weights, columns = np.stack([1 - share, share], 1).ravel(), np.stack([west, east], 1).ravel()
        starts = np.arange(0, len(weights) + 1, 2, dtype=np.int32)
        return csr_array((weights, columns.astype(np.int32), starts), shape=(len(targets), len(sources)))

    def _split_rings(self, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        is_odd = self.ranks(cells)[0] % 2 == 1
        even, odd = cells[~is_odd], cells[is_odd]
        self._splits.append(Split(even, odd, self.across(even, odd), self.across(odd, even)))
        return even, odd

    def _split_cells(self, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A cell that is alone on its ring stays as it is, among the even ones."""
        rank, place = self.ranks(cells)
        is_odd = place % 2 == 1
        even, odd = cells[~is_odd & (np.bincount(rank)[rank] > 1)], cells[is_odd]
        at_odd, at_even = self._along(even, odd, self.ring[odd]), self._along(odd, even, self.ring[even])
        self._splits.append(Split(even, odd, at_odd, at_even))
        return cells[~is_odd], odd


@lru_cache(maxsize=1)  # the steps of a series share them
def wavelets_of(level: Levels) -> Wavelets:
    return Wavelets(level)


def _areas(level: Levels, ring: np.ndarray) -> np.ndarray:
    if isinstance(level, HealpixLevels):
        return np.ones(len(ring), np.float32)
    rings = level.rings[0]
    gaps = np.diff(rings.theta, prepend=-math.inf, append=math.inf)
    heights = np.minimum(np.minimum(gaps[:-1], gaps[1:]), level.spacing)  # a regional grid's poles are far away
    areas = (np.maximum(np.sin(rings.theta), heights / 8) * heights / rings.count)[ring]
    return (areas / areas.mean()).astype(np.float32)
