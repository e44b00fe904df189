"""Places on the sphere in an order that suits any grid: thinned to coarser lattices, cut into blocks, and searched.

Everything rests on NESTED pixel numbers. A *quad* of order k is a HEALPix pixel of Nside 2^k.
"""

import math
from collections.abc import Sequence
from copy import copy
from functools import cached_property

import healpy
import numpy as np
import torch
from scipy.spatial import KDTree

DEEPEST = 29  # the order of the keys
ROUGHLY = 0.05  # the share by which a distance may be too long, which makes it far quicker to find
OFF_POLE = 1e-3  # of the spacing: a pole's pixels keep their longitudes, and with them their axes


def quad_side(order: int) -> float:
    return math.sqrt(math.pi / 3) / 2**order


def order_of(spacing: float) -> int:
    """Return the first order whose quads are no larger than a grid's cells."""
    return max(math.ceil(math.log2(quad_side(0) / spacing) - 1e-6), 0)


class Sites:
    """Unit vectors [n, 3] in the order of their rising keys [n]."""

    def __init__(self, vectors: np.ndarray, keys: np.ndarray) -> None:
        self.vectors, self.keys = vectors, keys

    @staticmethod
    def sorting(vectors: np.ndarray) -> "tuple[Sites, np.ndarray]":
        """Return the sites, and where each was among the `vectors`."""
        keys = healpy.vec2pix(1 << DEEPEST, *vectors.T, nest=True)
        places = np.argsort(keys, kind="stable")
        return Sites(vectors[places], keys[places]), places

    @staticmethod
    def at(theta: np.ndarray, phi: np.ndarray, spacing: float) -> "tuple[Sites, np.ndarray]":
        """As `sorting`, for cells of a grid with this `spacing`."""
        return Sites.sorting(healpy.ang2vec(theta.clip(OFF_POLE * spacing, math.pi - OFF_POLE * spacing), phi))

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, chosen: np.ndarray) -> "Sites":
        return Sites(self.vectors[chosen], self.keys[chosen])

    def quads(self, order: int) -> np.ndarray:
        return self.keys >> 2 * (DEEPEST - order)

    @cached_property
    def ranks(self) -> np.ndarray:
        """The coarsest order at which each site is its quad's first. Those up to a rank are spread evenly."""
        differing = self.keys ^ np.roll(self.keys, 1)
        ranks = (DEEPEST + 1 - np.searchsorted(4 ** np.arange(DEEPEST + 1), differing, "right")).astype(np.int8)
        ranks[:1] = 0
        return ranks


class Blocks:
    """The targets, in the largest quads that hold at most `most` of them, and at most as many `others`."""

    def __init__(self, targets: Sites, others: np.ndarray, most: int, coarsest: int) -> None:
        """`others` are rising keys. No quad is of an order below `coarsest`."""
        parts, left = [], np.arange(len(targets))
        order = max(coarsest, 0)
        while len(left):
            shift = 2 * (DEEPEST - order)
            quads = targets.keys[left] >> shift
            firsts = np.flatnonzero(np.diff(quads, prepend=-1))
            quads, counts = quads[firsts], np.diff(firsts, append=len(left))
            crowds = np.searchsorted(others, quads + 1 << shift) - np.searchsorted(others, quads << shift)
            small = (np.maximum(counts, crowds) <= most) | (order == DEEPEST)
            # Quads that touch differ in their place in a square of four, or across a polar meridian in their face.
            faces = quads >> 2 * order
            colours = (quads & 3) + 4 * (faces & 1) * (faces // 4 != 1)
            parts.append(np.stack([left[firsts], counts, colours])[:, small])
            left, order = left[np.repeat(~small, counts)], order + 1
        table = np.concatenate(parts, 1)
        # Blocks of one size follow each other, so that a batch has little padding.
        self.starts, self.counts, self.colours = table[:, np.lexsort((table[0], -table[1]))]
        by_start = np.argsort(self.starts)
        self.centres = np.empty((len(by_start), 3))
        self.centres[by_start] = np.add.reduceat(targets.vectors, self.starts[by_start])
        self.centres /= self.counts[:, None]

    def members(self, chosen: np.ndarray) -> np.ndarray:
        """Return the targets [blocks, most] of the chosen blocks, padded with -1."""
        within, counts = np.arange(self.counts[chosen].max()), self.counts[chosen, None]
        return np.where(within < counts, self.starts[chosen, None] + within, -1)


class Nearest:
    """Finds so many of the `chosen` vectors around any place."""

    def __init__(self, vectors: np.ndarray, chosen: np.ndarray, count: int) -> None:
        self._chosen, self.count = chosen, min(count, len(chosen))
        self._tree = KDTree(vectors[chosen], leafsize=32, balanced_tree=False)

    def __call__(self, places: np.ndarray) -> np.ndarray:
        """Return their indices [places, count], the nearest first."""
        if not self.count:
            return np.zeros((len(places), 0), np.int64)
        found = self._tree.query(places, self.count, workers=torch.get_num_threads())[1]
        return self._chosen[found.reshape(len(places), -1)]

    def fewer(self, count: int) -> "Nearest":
        other = copy(self)
        other.count = min(count, self.count)
        return other

    def distances(self, places: np.ndarray) -> np.ndarray:
        """Return the chord from each place to the nearest."""
        return self._tree.query(places, eps=ROUGHLY, workers=torch.get_num_threads())[0]

    def within(self, places: np.ndarray, distance: float) -> np.ndarray:
        """Return whether any lies so near to each place."""
        return np.isfinite(self._tree.query(places, distance_upper_bound=distance, workers=torch.get_num_threads())[0])


def neighbours(finders: Sequence[Nearest], places: np.ndarray) -> np.ndarray:
    """Return what any of the finders finds, once each, [places, most] and padded with -1."""
    found = -np.sort(-np.concatenate([finder(places) for finder in finders], 1))
    found[:, 1:][found[:, 1:] == found[:, :-1]] = -1
    found = -np.sort(-found)
    return found[:, : (found >= 0).sum(1).max()]
