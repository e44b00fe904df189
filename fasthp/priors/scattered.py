"""The smoothest grid that is close to scattered points."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from fasthp.kernels.operands import Directions
from fasthp.ops.direct_grid import DirectGrid
from fasthp.priors.gaps import FEWEST_TRIALS, FOLDS, descend
from fasthp.priors.smoothness import Prior, Smoother, Tick
from fasthp.sphere.levels import FINEST, Levels, pyramid_above

NOISES = (1e5, 1e4, 1e3, 100.0, 10.0, 1.0, 0.1)
TENSION = 0.01  # points are several cells apart
STEPS = 200
EXACT = 1e4  # the most that a point counts, in usual points
DAMPING = 1.0  # in points: keeps a cell of the start that few points reach near the coarser levels


def fit_to_points(
    level: Levels,
    points: Directions,
    targets: Tensor,
    tick: Tick,
    weights: Tensor | None = None,
    prior: Prior | None = None,
) -> Tensor:
    """Return the values of the level's cells. `targets` is [n], and NaN at points that do not count.

    Only the ratios of the `weights` [n], such as inverse variances, matter.
    """
    prior = prior or choose_point_prior(level, points, targets, tick, weights)
    return _PointFit(level, points, targets, _shares(targets, weights), tick).solve(prior)


def choose_point_prior(
    level: Levels, points: Directions, targets: Tensor, tick: Tick, weights: Tensor | None = None
) -> Prior:
    """Return the prior that best predicts points which are hidden from it."""
    hidden = torch.from_numpy(np.random.default_rng(0).integers(FOLDS, size=len(targets)) == 0).to(targets.device)
    hidden &= ~targets.isnan()
    if int(hidden.sum()) < FEWEST_TRIALS:
        return Prior(2, 1.0, TENSION)
    shares = _shares(targets, weights)
    trial = _PointFit(level, points, targets, shares.masked_fill(hidden, 0.0), tick)

    @cache
    def error(prior: Prior) -> float:
        return float(
            ((trial.read(trial.solve(prior)) - targets) * shares.clamp(max=1).sqrt()).where(hidden, 0.0).norm()
        )

    return descend([Prior(2, noise, TENSION) for noise in NOISES], error)


def local_means(level: Levels, points: Directions, values: Tensor, weights: Tensor) -> DirectGrid:
    """Return levels coarser than `level`, whose sum is near the finite `values` [k, n] and smooth across any void.

    Each holds local means of what the coarser ones leave.
    """
    levels = pyramid_above(level.only(FINEST), None)
    levels = levels.only(slice(max(len(levels) - 1, 1)))
    means, residuals = DirectGrid(levels, len(values), values.device), values.clone()
    for index, table in enumerate(means.table.split([rings.cells for rings in levels.rings])):
        grid = DirectGrid(levels.only(slice(index, index + 1)), len(values), values.device)
        totals = grid.spread(points, residuals * weights) / (grid.spread(points, weights[None]) + DAMPING)
        table.copy_(grid.table.copy_(totals.T))
        residuals -= grid(points)
    return means


def _shares(targets: Tensor, weights: Tensor | None) -> Tensor:
    """Return weights that are 1 at a usual point, and 0 at those that do not count."""
    if weights is None:
        return (~targets.isnan()).float()
    weights = weights.where(~targets.isnan() & (weights > 0), torch.nan)
    usual = weights.nan_to_num(torch.nan, torch.nan).nanmedian().nan_to_num(1.0)
    return (weights / usual).clamp(max=EXACT).nan_to_num(0.0).float()


class _PointFit:
    def __init__(self, level: Levels, points: Directions, targets: Tensor, shares: Tensor, tick: Tick) -> None:
        self._grid = DirectGrid(level.only(FINEST), 1, targets.device)
        self._smoother = Smoother(level.rings[-1], targets.device, tick)
        self._points, self._shares, self._targets = points, shares, targets.nan_to_num()
        # The solver is slow to cross a void.
        self._start = local_means(level, points, self._targets[None], shares).at_cells(level.rings[-1])[0]

    def solve(self, prior: Prior) -> Tensor:
        weights = self._shares / prior.noise
        pull = self._spread(weights * (self._targets - self.read(self._start)))
        return self._smoother.balanced(
            self._start,
            lambda cells: self._spread(weights * self.read(cells)),
            pull,
            self._spread(weights),
            prior,
            STEPS,
        )

    def read(self, cells: Tensor) -> Tensor:
        self._grid.table[:, 0] = cells
        return self._grid(self._points)[0]

    def _spread(self, values: Tensor) -> Tensor:
        return self._grid.spread(self._points, values[None])[0]
