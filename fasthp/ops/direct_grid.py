"""Grids that are read with no network."""

import torch
from torch import Tensor

from fasthp.kernels.operands import FIXED_POINT_UNIT, Directions
from fasthp.ops.backend import backend_for, large_zeros, running_on
from fasthp.ops.geometry import Points, pyramid_of, wants_gradient
from fasthp.sphere.levels import Levels


class DirectGrid:
    """The sum of a pyramid's levels. `table` is [cells, outputs]."""

    def __init__(self, levels: Levels, outputs: int, device: torch.device) -> None:
        self.levels, self.outputs, self.device = levels, outputs, device
        self.backend, self.pyramid = backend_for(device), pyramid_of(levels, device)
        self.table = large_zeros((self.pyramid.rows, outputs), torch.float32, device)

    def __call__(self, points: Points) -> Tensor:
        """Return [outputs, n]."""
        samples = self.pyramid.samples(points)
        if isinstance(samples, Directions) and wants_gradient(samples):
            from fasthp.ops.autograd import interpolate

            return interpolate(self.table, self.pyramid.stencils, *samples).unflatten(0, (-1, self.outputs)).sum(0)
        sums = self.table.new_empty((self.outputs, samples.size))
        with running_on(self.device):
            self.backend.lookup(self.table, self.pyramid.stencils, samples, None, sums)
        return sums

    def spread(self, points: Points, values: Tensor) -> Tensor:
        """Return the lookup's transpose [k, cells] of `values` [k, n], with the same bits in every run."""
        cells = values.new_zeros((self.pyramid.rows, len(values)), dtype=self.backend.ordered_dtype)
        scale = 1.0 if cells.is_floating_point() else values.abs().max().clamp(min=1e-30)  # to suit fixed point
        self.backend.scatter(
            cells, self.pyramid.stencils, self.pyramid.samples(points), None, values.contiguous() / scale
        )
        return (cells if cells.is_floating_point() else cells * (scale * FIXED_POINT_UNIT)).T.contiguous()
