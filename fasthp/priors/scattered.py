"""The smoothest grid that is close to scattered points."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from fasthp.kernels.operands import Directions
from fasthp.ops.direct_grid import DirectGrid
from fasthp.priors.gaps import FEWEST_TRIALS, FOLDS, descend
from fasthp.priors.smoothness import Prior, Smoother, Tick
from fasthp.sphere.levels import Levels

NOISES = (1e5, 1e4, 1e3, 100.0, 10.0, 1.0, 0.1)
TENSION = 0.01  # points are several cells apart
STEPS = 200
DAMPING = 1.0  # in points: keeps a cell of the start that few points reach near the coarser levels


def fit_to_points(levels: Levels, points: Directions, targets: Tensor, tick: Tick) -> Tensor:
    """Return the values of the finest cells. `targets` is [n], and NaN at points that do not count."""
    hidden = torch.from_numpy(np.random.default_rng(0).integers(FOLDS, size=len(targets)) == 0).to(targets.device)
    hidden &= ~targets.isnan()
    prior = Prior(2, 1.0, TENSION)
    if int(hidden.sum()) >= FEWEST_TRIALS:
        trial = _PointFit(levels, points, targets.masked_fill(hidden, np.nan), tick)

        @cache
        def error(prior: Prior) -> float:
            return float((trial.read(trial.solve(prior)) - targets).where(hidden, 0.0).norm())

        prior = descend([Prior(2, noise, TENSION) for noise in NOISES], error)
    return _PointFit(levels, points, targets, tick).solve(prior)


class _PointFit:
    def __init__(self, levels: Levels, points: Directions, targets: Tensor, tick: Tick) -> None:
        self._grid = DirectGrid(levels.only(slice(-1, None)), 1, targets.device)
        self._smoother = Smoother(levels.rings[-1], targets.device, tick)
        self._points, self._used, self._targets = points, (~targets.isnan()).float(), targets.nan_to_num()
        self._start = self._coarse_fit(levels)

    def solve(self, prior: Prior) -> Tensor:
        weights = self._used / prior.noise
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

    def _coarse_fit(self, levels: Levels) -> Tensor:
        """The solver is slow to cross a void, so it starts from local means of what each coarser level leaves."""
        device, residual = self._targets.device, self._targets.clone()
        centres = self._grid.pyramid.centres(0, torch.arange(len(self._grid.table), device=device))
        values = residual.new_zeros(centres.size)
        for level in range(len(levels) - 1):
            grid = DirectGrid(levels.only(slice(level, level + 1)), 1, device)
            totals, weights = grid.spread(self._points, torch.stack([residual * self._used, self._used]))
            grid.table[:, 0] = totals / (weights + DAMPING)
            residual -= grid(self._points)[0]
            values += grid(centres)[0]
        return values
