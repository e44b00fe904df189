"""Scattered points on a grid: kriging in overlapping patches, each as large as its nearest points allow.

The variogram is Hardy's multiquadric, which is smooth within its core and linear beyond. Its core and its noise are
those with which points are best predicted from their neighbours.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor
from torch.nn import functional

from fasthp.kernels.operands import Directions
from fasthp.ops.geometry import pyramid_of
from fasthp.priors.smoothness import Tick
from fasthp.sphere.grids import Rings
from fasthp.sphere.levels import FINEST, Levels
from fasthp.sphere.pixels import unit_vectors

NEIGHBOURS = 36  # of a patch
SUPPORT = 0.75  # the share of the distance to the farthest of those within which a patch is used
LEAST_RADIUS, MOST_RADIUS = 0.7, 3.0  # of a patch, in the distance between the centres that are tried with it
COVERED = 0.1  # the weight from which a cell needs no more patches
ONE_SIDED, CLEAR = 0.6, 0.25  # in a void, the neighbours' mean and the nearest lie beyond these shares of it
MERGED, MERGED_IN_VOIDS = 0.35, 0.3  # points so close become one: in cells, and in the distance between centres
CORES = (0.0, 0.1, 0.2, 0.3, 0.45, 0.7, 1.0, 1.5, 2.5, 4.0, 8.0, 16.0)  # in usual distances between points
NOISES = (1e-9, 1e-7, 1e-5, 1e-4, 1e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)  # in the variogram at that distance
NOISY = 10.0  # from which a patch has too few points to average, so that they are merged first
TRIALS, JUDGED = 384, 12  # patches, and the inner points of each, which are left out in turn
FEWEST_JUDGED = 12  # points; with fewer, the choice would be chance
CENTRES_AT_ONCE = 20_000
PATCHES_A_BATCH = 256  # whose matrices stay in the processor's cache
EXACT = 1e4  # the most that a point counts, in usual points


class Variogram(NamedTuple):
    core: float
    noise: float  # of a point of weight 1


class _Sites:
    """Points on the host, merged so that a cube of this `side` holds at most one."""

    def __init__(self, vectors: np.ndarray, values: np.ndarray, weights: np.ndarray, side: float) -> None:
        keys = np.zeros(len(values), np.int64)
        for axis in vectors.T:
            keys = keys << 21 | ((axis - axis.min()) / side).astype(np.int64)
        _, cubes = np.unique(keys, return_inverse=True)
        self.side, self.weights = side, np.bincount(cubes, weights)
        *means, self.values = (np.bincount(cubes, weights * row) / self.weights for row in (*vectors.T, values))
        self.vectors = np.stack(means, 1)
        self._tree = KDTree(self.vectors, balanced_tree=False, compact_nodes=False)

    def __len__(self) -> int:
        return len(self.values)

    def merged(self, side: float) -> "_Sites":
        return _Sites(self.vectors, self.values, self.weights, side)

    def nearest(self, centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return distances and indices [centres, neighbours], the nearest first."""
        return self._tree.query(centres, range(1, min(NEIGHBOURS, len(self)) + 1), workers=torch.get_num_threads())

    def system(self, nearest: np.ndarray, variogram: Variogram) -> tuple[Tensor, Tensor]:
        """Return the matrices and the right sides of ordinary kriging. The last unknown is a constant."""
        offsets = torch.from_numpy(self.vectors[nearest] - self.vectors[nearest[:, :1]])
        lengths, count = offsets.square().sum(2), nearest.shape[1]
        squares = lengths[:, None] + (lengths[..., None] + variogram.core**2)
        squares.baddbmm_(offsets, offsets.mT, alpha=-2)
        matrices = squares.new_ones((len(nearest), count + 1, count + 1))
        torch.sub(squares.abs_().sqrt_(), variogram.core, out=matrices[:, :-1, :-1])
        matrices.diagonal(dim1=1, dim2=2).copy_(_padded(-variogram.noise / self.weights[nearest]))
        return matrices, _padded(self.values[nearest])


def fit_to_points(
    level: Levels, points: Directions, targets: Tensor, tick: Tick, weights: Tensor | None = None
) -> Tensor:
    """Return the values of the level's cells. `targets` is [n], and NaN at points that do not count.

    Only the ratios of the `weights` [n], such as inverse variances, matter.
    """
    level, shares = level.only(FINEST), _shares(targets, weights)
    used, count = shares > 0, level.rings[0].cells
    if not used.any():
        return targets.new_zeros(count)
    vectors, values, shares_on_host = (
        part[used].double().cpu().numpy() for part in (unit_vectors(*points), targets, shares)
    )
    pyramid, cells = pyramid_of(level, torch.device("cpu")), np.empty((count, 3))
    for run in torch.arange(count).split(1 << 16):
        cells[run[0] : run[-1] + 1] = unit_vectors(*pyramid.centres(0, run))
    spacing = float(np.median(np.linalg.norm(np.diff(cells[count // 2 :][:64], axis=0), axis=1)))
    side = spacing * (MERGED if len(targets) < count else 1)  # more points would need a patch for every cell
    sites, variogram = _choose(_Sites(vectors, values, shares_on_host, side), tick)
    return torch.from_numpy(_blended(level.rings[0], cells, spacing, sites, variogram, tick)).to(targets)


def _choose(sites: _Sites, tick: Tick) -> tuple[_Sites, Variogram]:
    """Return the variogram that best predicts each point from the others, and the points for it."""
    centres = np.random.default_rng(0).permutation(len(sites))[:TRIALS]
    distances, nearest = sites.nearest(sites.vectors[centres])
    usual = float(np.median(distances[:, -1])) * math.sqrt(math.pi / nearest.shape[1]) or sites.side
    unit = float(np.median(sites.weights[centres]))

    def variogram(core: int, noise: int) -> Variogram:
        size = usual * (math.hypot(1, CORES[core]) - CORES[core])
        return Variogram(CORES[core] * usual, NOISES[noise] * unit * size)

    @cache
    def error(core: int, noise: int) -> float:
        tick()
        matrices, values = sites.system(nearest, variogram(core, noise))
        inner = torch.linalg.solve_ex(matrices, torch.eye(values.shape[1])[None, :, :JUDGED].to(values)).result
        misses = (values[..., None] * inner).sum(1) / inner.diagonal(dim1=1, dim2=2)
        shares = torch.from_numpy(sites.weights[nearest[:, :JUDGED]] / unit).clamp(max=1)
        return float((misses.square() * shares).sum().nan_to_num(math.inf))

    best = CORES.index(0.45), NOISES.index(1e-3)
    if len(sites) > FEWEST_JUDGED:
        best = _downhill(error, best, (len(CORES), len(NOISES)))
    if NOISES[best[1]] >= NOISY and len(sites) > 4 * NEIGHBOURS:
        return _choose(sites.merged(2 * max(usual, sites.side)), tick)
    return sites, variogram(*best)


def _downhill(error: Callable[[int, int], float], start: tuple[int, int], shape: tuple[int, int]) -> tuple[int, int]:
    """Return a place in a table of this `shape` from which no step lowers the error."""
    best, previous = start, None
    while best != previous:
        previous = best
        for down, right in (1, 0), (-1, 0), (0, 1), (0, -1):
            while True:
                row, column = best[0] + down, best[1] + right
                if not (0 <= row < shape[0] and 0 <= column < shape[1] and error(row, column) < error(*best)):
                    break
                best = row, column
    return best


def _blended(
    rings: Rings, cells: np.ndarray, spacing: float, sites: _Sites, variogram: Variogram, tick: Tick
) -> np.ndarray:
    """Centres are tried ever closer together, wherever the larger patches have left cells uncovered."""
    from fasthp.ops.cpu.patches import blend

    sums = np.zeros((2, len(cells)))

    def add(sites: _Sites, centres: np.ndarray, radii: np.ndarray, nearest: np.ndarray) -> None:
        parts = []
        for start in range(0, len(centres), PATCHES_A_BATCH):
            tick()
            parts.append(torch.linalg.solve_ex(*sites.system(nearest[start : start + PATCHES_A_BATCH], variogram))[0])
        solved, values = torch.cat(parts).nan_to_num_(0, 0, 0).numpy(), sites.values[nearest]
        low, high = values.min(1), values.max(1)
        limits = np.stack([solved[:, -1], low - (high - low) / 2, high + (high - low) / 2], 1)
        terms = np.concatenate([sites.vectors[nearest].transpose(0, 2, 1), solved[:, None, :-1]], 1)
        blend(cells, centres, radii, np.ascontiguousarray(terms), limits, variogram.core, sums)

    for stride, chosen in _lattices(rings):
        for some in np.array_split(chosen[sums[1, chosen] < COVERED], len(chosen) // CENTRES_AT_ONCE + 1):
            if not len(some):
                continue
            centres, apart = cells[some], stride * spacing
            distances, nearest = sites.nearest(centres)
            farthest = distances[:, -1] if len(sites) > NEIGHBOURS else np.full(len(some), math.inf)
            offsets = np.linalg.norm(sites.vectors[nearest].mean(1) - centres, axis=1)
            void = (offsets > ONE_SIDED * farthest) & (distances[:, 0] > CLEAR * farthest)
            radii = np.where(void, distances[:, 0], SUPPORT * farthest).clip(spacing, MOST_RADIUS * apart)
            large = radii >= LEAST_RADIUS * apart
            if (among := large & ~void).any():
                add(sites, centres[among], radii[among], nearest[among])
            if (among := large & void).any():  # the nearest points lie on one shore, and merged ones reach the others
                sparse = sites.merged(max(MERGED_IN_VOIDS * apart, sites.side))
                add(sparse, centres[among], radii[among], sparse.nearest(centres[among])[1])
    return sums[0] / sums[1]


def _lattices(rings: Rings) -> Iterator[tuple[int, np.ndarray]]:
    """Yield ever more of the cells, each set with how many cells lie between its members. The last has all."""
    strides = {round(2 ** (half / 2)) for half in range(max(rings.cells.bit_length() - 4, 1))}
    for stride in sorted(strides, reverse=True):
        rows = range(min(stride, len(rings.stored)) // 2, len(rings.stored), stride)
        runs = [np.arange(index % 2 * stride // 2, rings.stored[row], stride) for index, row in enumerate(rows)]
        yield stride, np.concatenate([start + run for start, run in zip(rings.start[rows], runs, strict=True)])


def _padded(rows: np.ndarray) -> Tensor:
    return functional.pad(torch.from_numpy(rows), (0, 1))


def _shares(targets: Tensor, weights: Tensor | None) -> Tensor:
    """Return weights that are 1 at a usual point, and 0 at those that do not count."""
    if weights is None:
        return (~targets.isnan()).float()
    weights = weights.where(~targets.isnan() & (weights > 0), torch.nan)
    usual = weights.nan_to_num(torch.nan, torch.nan).nanmedian().nan_to_num(1.0)
    return (weights / usual).clamp(max=EXACT).nan_to_num(0.0).float()
