"""Filling the cells of a model's finest grid that no pixel reaches."""

import torch
from torch import Tensor

from fasthp.smoothing.prior import Prior, Smoother
from fasthp.smoothing.selection import DEEP_STEPS, RIM_STEPS, choose_deep_prior, choose_prior

RIM = 2  # cells of a gap, from its edge, that count as near the data
FEW_GAPS = 2  # such as a grid's two poles, which are not worth choosing a prior for
FEW_DEEP = 0.01  # of the gaps


class GapFiller:
    """Chooses its priors on the first map that needs them, so that the steps of a series share them."""

    def __init__(self) -> None:
        self._rim: Prior | None = None
        self._deep: Prior | None = None

    def __call__(self, smoother: Smoother, values: Tensor, known: Tensor) -> Tensor:
        """Return `values` with the other cells filled. Deep in a hole they stay within the range of the known ones."""
        gaps, near = int((~known).sum()), known
        if gaps <= FEW_GAPS:
            return smoother.fill(values, ~known, Prior(), RIM_STEPS)
        self._rim = self._rim or choose_prior(smoother.rings, values, known, noisy=True)
        for _ in range(RIM):
            near = near | (smoother.laplacian(near.float()) < 0)
        if deep := int((~near).sum()):
            if deep > FEW_DEEP * gaps:
                self._deep = self._deep or choose_deep_prior(smoother.rings, values, known)
            low, high = values[known].aminmax()
            values = smoother.fill(values, ~known, self._deep or Prior(), DEEP_STEPS)
            values = torch.where(near, values, values.clamp(low, high))
        return smoother.fill(values, near & ~known, self._rim, RIM_STEPS)
