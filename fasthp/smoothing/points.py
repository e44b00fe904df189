"""The smoothest grid that is close to scattered points."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from fasthp.kernels.operands import Directions
from fasthp.models.direct import DirectGrid
from fasthp.smoothing.prior import Prior, Smoother
from fasthp.smoothing.selection import FEWEST_TRIALS, HIDDEN_SHARE, descend
from fasthp.sphere.levels import Levels

NOISES = (3000.0, 300.0, 30.0, 3.0, 0.3, 0.03)  # each solve starts from the last, and smooth ones converge first
TENSION = 0.01  # points are several cells apart
THROUGH_THE_POINTS = Prior(2, NOISES[-1], TENSION)
STEPS = 300


class PointFit:
    def __init__(self, level: Levels, points: Directions, targets: Tensor) -> None:
        """`level` has one grid. `targets` is [n], and NaN at points that do not count."""
        self._grid, self._smoother = DirectGrid(level, 1, targets.device), Smoother(level.rings[0], targets.device)
        self._points, self._targets = points, targets

    def choose_prior(self) -> Prior:
        hidden = torch.from_numpy(np.random.default_rng(0).random(len(self._targets)) < HIDDEN_SHARE)
        hidden = hidden.to(self._targets.device) & ~self._targets.isnan()
        if int(hidden.sum()) < FEWEST_TRIALS:
            return THROUGH_THE_POINTS
        start = self._targets.new_zeros(len(self._grid.table))

        @cache
        def error(prior: Prior) -> float:
            start.copy_(self.solve(start, prior, hidden))
            return float((self._read(start) - self._targets)[hidden].norm())

        best = descend([Prior(2, noise, TENSION) for noise in NOISES], error)
        return min(best, best._replace(order=3), key=error)

    def solve(self, start: Tensor, prior: Prior, hidden: Tensor | None = None) -> Tensor:
        used = ~self._targets.isnan() if hidden is None else ~self._targets.isnan() & ~hidden
        weights = used / prior.noise
        pull = self._spread(weights * (self._targets.nan_to_num() - self._read(start)))
        return self._smoother.balanced(
            start, lambda cells: self._spread(weights * self._read(cells)), pull, self._spread(weights), prior, STEPS
        )

    def _read(self, cells: Tensor) -> Tensor:
        self._grid.table[:, 0] = cells
        return self._grid(self._points)[0]

    def _spread(self, values: Tensor) -> Tensor:
        return self._grid.spread(self._points, values[None])[0]
