"""The trend of a field: the detail that its guides tell of. Any method can then fit what the trend leaves.

It is the sum, over a relation's features, of a coefficient times the feature. Where a coefficient differs from its
usual value, that difference counts only the feature less its local mean. Coefficients and means are known at the
samples, and smooth between them. A trend is believed only as far as it helps to predict hidden samples.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fasthp.kernels.operands import Directions
from fasthp.ops.backend import backend_for
from fasthp.ops.direct_grid import DirectGrid
from fasthp.ops.geometry import pyramid_of, select
from fasthp.ops.spline import Spline
from fasthp.priors.gaps import FEW_DEEP, FEWEST_TRIALS, RIM, fill_gaps
from fasthp.priors.relation import NEIGHBOURS, Relation, Samples, certainty
from fasthp.priors.smoothness import Prior, Smoother, Tick
from fasthp.sphere.levels import Levels, one_level_of, pyramid_above
from fasthp.sphere.pixels import unit_vectors

HIDDEN_SHARE = 0.25  # of the samples, which the relation is never trained to predict
REACH = 3  # cells: a gap takes coefficients from the samples so near, and they read those so near again
MOST_JUDGED = 100_000  # samples; a larger map is learnt from and judged on patches
PATCH_SIDE = 48  # in cells
DAMPING = 1.0  # in samples: keeps a cell that few of them reach near the coarser levels
TRUSTS = 11  # that are tried, from 0 to 1
TIE = 0.01  # the largest of those that do about as well wins: hiding samples makes a trend worse than it will be


class Verdict(NamedTuple):
    trust: float = 0.0  # the share of the trend that is used
    errors: float = 1.0  # the mean size of the misses at hidden samples, as a share of that with no guide


def judge(truth: Tensor, unguided: Tensor, guided: Tensor) -> Verdict:
    """All are [n], at hidden samples."""
    misses, changes = (unguided - truth).double(), (guided - unguided).double()
    trusts = torch.linspace(0, 1, TRUSTS, dtype=torch.float64, device=truth.device)
    totals = torch.stack([(misses + trust * changes).abs().sum() for trust in trusts])
    best = trusts.where(totals <= (1 + TIE) * totals.min(), 0.0).max()
    trust = best * certainty(misses, misses + best * changes)
    errors = (misses + trust * changes).abs().sum() / misses.abs().sum()
    return Verdict(*torch.stack([trust, errors.nan_to_num(1.0)]).tolist())


def hidden_samples(count: int, device: torch.device) -> Tensor:
    """Return which of so many cells or points are hidden: the same ones in every step of a series."""
    return torch.from_numpy(np.random.default_rng(2).random(count, np.float32) < HIDDEN_SHARE).to(device)


def in_patches(points: Directions, spacing: float, samples: int) -> Tensor:
    """Return which points lie in patches, all over the sphere, that hold about MOST_JUDGED of so many `samples`."""
    x, y, z = (unit_vectors(*points) / (PATCH_SIDE * spacing)).floor().long().unbind(1)
    return (x * 73_856_093 ^ y * 19_349_663 ^ z * 83_492_791) % 1_000_003 < 1_000_003 * MOST_JUDGED / samples


class Trends:
    """Of one field on one level, whose `guides` are [guides, cells]. A value is `scale` in the relation's unit."""

    def __init__(self, relation: Relation, scale: float, level: Levels, guides: Tensor, tick: Tick) -> None:
        self._relation, self._scale, self._level, self._guides, self._tick = relation, scale, level, guides, tick
        self._pyramid, self._size = pyramid_of(level, guides.device), backend_for(guides.device).batch_size // 4
        self._smoother = Smoother(level.rings[0], guides.device, tick)

    def of_points(self, points: Directions, values: Tensor, guides: Tensor, spacing: float) -> Tensor:
        """Return the trend [cells] of finite `values` [n] at any places, which have about this `spacing`."""
        found = self._coefficients(points, values, guides, np.arange(len(values)))
        return self._between(points, found, one_level_of(self._level, max(spacing / self._level.spacing / 2, 1)))

    def in_gaps(self, values: Tensor, known: Tensor, wanted: Tensor) -> Tensor:
        """Return a trend [cells] of the `known` cells, which is at its best in and around those that are `wanted`."""
        near = self._widened(wanted, REACH)
        cells = (self._widened(near, REACH) & known).nonzero()[:, 0]
        if len(cells) < NEIGHBOURS or not wanted.any():
            return torch.zeros_like(values)
        points, chosen = self._pyramid.centres(0, cells), near[cells].nonzero()[:, 0]
        found = self._coefficients(points, values[cells], self._guides[:, cells], chosen.cpu().numpy())
        return self._between(select(points, chosen), found, self._level)

    def on_finer(self, values: Tensor, known: Tensor, fine: Levels, guides: Tensor) -> Tensor:
        """Return the trend of the `known` cells on a finer level, which has these `guides`."""
        cells = known.nonzero()[:, 0]
        points, rings = self._pyramid.centres(0, cells), fine.rings[0]
        found = self._coefficients(points, values[cells], self._guides[:, cells], np.arange(len(cells)))
        trend = values.new_zeros(rings.cells)
        for feature, pair in enumerate(found.unbind(1)):
            table = _local_means(self._level, points, pair).at_cells(self._level.rings[0])
            table[:, cells] = pair
            spline, usual = Spline(self._level, table.T), _usual(pair[0])
            for out, part, run in zip(
                trend.split(self._size), guides.T.split(self._size), spline.cells(rings, self._size), strict=True
            ):
                self._tick()
                coefficient, mean = spline.at(run)[:, : len(out)]
                out.addcmul_(coefficient, self._relation.features(part)[:, feature] - mean).addcmul_(usual, mean)
        return trend

    def trial(self, values: Tensor, known: Tensor, chosen: dict[str, Prior], *, holes: bool) -> Verdict:
        """Hide single cells, or with `holes` copies of any deep gaps, and fill them with and without the trend."""
        hidden = self._copied_holes(known) if holes else None
        if hidden is None:
            hidden = known & hidden_samples(len(known), known.device)
            if (count := int(known.sum())) > MOST_JUDGED:
                runs = torch.arange(len(known), device=known.device).split(self._size)
                centres = (self._pyramid.centres(0, run) for run in runs)
                hidden &= torch.cat([in_patches(points, self._level.spacing, count) for points in centres])
        given = known & ~hidden

        def filled(values: Tensor) -> Tensor:
            return fill_gaps(self._level, values.where(given, 0.0), given, chosen, self._tick)

        trend = self.in_gaps(values, given, hidden)
        return judge(values[hidden], filled(values)[hidden], (filled(values - trend) + trend)[hidden])

    def _copied_holes(self, known: Tensor) -> Tensor | None:
        copies = known & ~known.roll(len(known) * 3 // 11)
        counts = [(~self._widened(known, RIM)).sum(), (~known).sum(), copies.sum(), (known & ~copies).sum()]
        deep, gaps, hidden, left = torch.stack(counts).tolist()
        return copies if deep > FEW_DEEP * gaps and hidden >= FEWEST_TRIALS and left > hidden / 4 else None

    def _widened(self, cells: Tensor, steps: int) -> Tensor:
        for _ in range(steps):
            cells = cells | (self._smoother.laplacian(cells.float()) < 0)
        return cells

    def _coefficients(self, points: Directions, values: Tensor, guides: Tensor, chosen: np.ndarray) -> Tensor:
        return self._relation.coefficients(Samples(points, values, guides), chosen, self._tick, self._scale)

    def _between(self, points: Directions, found: Tensor, resolved: Levels) -> Tensor:
        """The coefficients and the means are smoother than the `resolved` level."""
        smooth, usual = _local_means(resolved, points, found.flatten(0, 1)), _usual(found[0])[:, None]
        runs = zip(
            smooth.pyramid.cells(self._level.rings[0], self._size), self._guides.T.split(self._size), strict=True
        )
        pieces = []
        for run, guides in runs:
            self._tick()
            coefficients, means = smooth.at(run)[:, : len(guides)].unflatten(0, (2, -1))
            pieces.append((coefficients * (self._relation.features(guides).T - means) + usual * means).sum(0))
        return torch.cat(pieces)


def _usual(coefficients: Tensor) -> Tensor:
    """Return the median along the last axis, or nearly 0 where the coefficients vary by as much."""
    median = coefficients.median(-1).values
    return (median / (1 + 4 * coefficients.var(-1, correction=0) / median.square())).nan_to_num(0.0)


def _local_means(level: Levels, points: Directions, values: Tensor) -> DirectGrid:
    """Return levels coarser than `level`, whose sum is near the finite `values` [k, n] and smooth across any void.

    Each holds local means of what the coarser ones leave, and the first also the overall mean.
    """
    levels = pyramid_above(level, None)
    levels = levels.only(slice(max(len(levels) - 1, 1)))
    means, overall = DirectGrid(levels, len(values), values.device), values.mean(1)
    residuals, tables = values - overall[:, None], means.table.split([rings.cells for rings in levels.rings])
    for index, table in enumerate(tables):
        grid = DirectGrid(levels.only(slice(index, index + 1)), len(values), values.device)
        totals = grid.spread(points, residuals) / (grid.spread(points, torch.ones_like(values[:1])) + DAMPING)
        table.copy_(grid.table.copy_(totals.T))
        residuals -= grid(points)
    tables[0].add_(overall)
    return means
