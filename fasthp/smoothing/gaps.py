"""Filling the cells of a model's finest grid that no pixel reaches."""

import torch
from torch import Tensor

from fasthp.smoothing.prior import Prior, Smoother

RIM = 2  # cells of a gap, from its edge, that the chosen prior fills
# A high order carries slopes far into a large hole, so there one prior serves all maps.
DEEP = Prior(2, tension=0.1)
DEEP_STEPS, RIM_STEPS = 100, 60


def fill_gaps(smoother: Smoother, values: Tensor, known: Tensor, prior: Prior) -> Tensor:
    """Return `values` with the other cells filled. Deep in a hole they stay within the range of the known ones."""
    near = known
    for _ in range(RIM):
        near = near | (smoother.laplacian(near.float()) < 0)
    if not near.all():
        low, high = values[known].aminmax()
        values = smoother.fill(values, ~known, DEEP, DEEP_STEPS)
        values = torch.where(near, values, values.clamp(low, high))
    return smoother.fill(values, near & ~known, prior, RIM_STEPS)
