"""Grids that are read with no network."""

import torch
from torch import Tensor

from fasthp.kernels.operands import FIXED_POINT_UNIT, Directions
from fasthp.ops.backend import backend_for, large_zeros, running_on
from fasthp.ops.places import Where
from fasthp.ops.pyramid import pyramid_of
from fasthp.sphere.levels import Levels


def wants_gradient(where: Where) -> bool:
    return isinstance(where, Directions) and torch.is_grad_enabled() and any(angle.requires_grad for angle in where)


class DirectGrid:
    """The sum of a pyramid's levels. `table` is [cells, outputs]."""

    def __init__(self, levels: Levels, outputs: int, device: torch.device) -> None:
        self.levels, self.outputs, self.device = levels, outputs, device
        self.backend, self.pyramid = backend_for(device), pyramid_of(levels, device)
        self.table = large_zeros((self.pyramid.rows, outputs), torch.float32, device)

    def __call__(self, where: Where) -> Tensor:
        """Return [outputs, n]."""
        points = self.pyramid.points(where)
        if isinstance(points, Directions) and wants_gradient(points):
            from fasthp.ops.autograd import interpolate

            return interpolate(self.table, self.pyramid.stencils, *points).unflatten(0, (-1, self.outputs)).sum(0)
        sums = self.table.new_empty((self.outputs, points.size))
        with running_on(self.device):
            self.backend.lookup(self.table, self.pyramid.stencils, points, None, sums)
        return sums

    def spread(self, where: Where, values: Tensor) -> Tensor:
        """Return the lookup's transpose [k, cells] of `values` [k, n], with the same bits in every run."""
        cells = values.new_zeros((self.pyramid.rows, len(values)), dtype=self.backend.ordered_dtype)
        scale = 1.0 if cells.is_floating_point() else values.abs().max().clamp(min=1e-30)  # to suit fixed point
        self.backend.scatter(
            cells, self.pyramid.stencils, self.pyramid.points(where), None, values.contiguous() / scale
        )
        return (cells if cells.is_floating_point() else cells * (scale * FIXED_POINT_UNIT)).T.contiguous()
