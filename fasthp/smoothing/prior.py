"""The smoothness prior, and the smoothest values that agree with the data."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from fasthp.ops.backend import backend_for
from fasthp.ops.ring_graph import ring_graph
from fasthp.sphere.rings import Rings

TOLERANCE = 1e-3  # of the first residual
TYPICAL_EIGENVALUE = 3.5  # of the Laplacian

Operator = Callable[[Tensor], Tensor]


class Prior(NamedTuple):
    """The roughness of x is x . L (L + tension)^(order - 1) x, for the Laplacian L.

    Order 1 is a membrane and 2 a thin plate. Beyond 1 / sqrt(tension) cells every order acts as a membrane,
    which cannot overshoot.
    """

    order: int = 2
    noise: float = 0.0  # the weight of the roughness beside that of a known value; 0 passes through the data
    tension: float = 0.2
    zonal: float = 0.0  # how much smoother a map is from west to east, as one with the Galaxy on its equator is


class Smoother:
    """Solves on the cells of one grid. Values are float32 [cells], and a solver starts from those it is given."""

    def __init__(self, rings: Rings, device: torch.device) -> None:
        self.rings, self._graph, self._backend = rings, cache(partial(ring_graph, rings, device)), backend_for(device)

    def laplacian(self, values: Tensor, tension: float = 0.0, zonal: float = 0.0) -> Tensor:
        out = values.new_empty(values.shape)
        self._backend.laplacian(self._graph(zonal), values.contiguous(), out, tension)
        return out

    def roughness(self, values: Tensor, prior: Prior) -> Tensor:
        """Return half the gradient of the roughness."""
        values = self.laplacian(values, 0.0, prior.zonal)
        for _ in range(prior.order - 1):
            values = self.laplacian(values, prior.tension, prior.zonal)
        return values

    def fill(self, values: Tensor, free: Tensor, prior: Prior, steps: int) -> Tensor:
        """Return `values` with the smoothest choice for the `free` cells."""
        if not prior.noise:
            return self.constrained(values, free.float().mul, prior, steps)
        stiffness = (~free).float().div_(prior.noise)
        denoised = self.balanced(values, stiffness.mul, torch.zeros_like(values), stiffness, prior, steps)
        return denoised.where(free, values)

    def constrained(self, values: Tensor, project: Operator, prior: Prior, steps: int) -> Tensor:
        """Return the smoothest values that differ from these by something that `project` leaves as it is."""

        def curvature(direction: Tensor) -> Tensor:
            return project(self.roughness(direction, prior))

        return conjugate_gradients(curvature, values, curvature(values).neg_(), None, steps)

    def balanced(
        self, values: Tensor, curvature: Operator, pull: Tensor, diagonal: Tensor, prior: Prior, steps: int
    ) -> Tensor:
        """Minimise roughness plus a misfit with this `curvature`, roughly `diagonal`, that falls along `pull`."""
        scale = (TYPICAL_EIGENVALUE + prior.tension) ** -prior.order

        def total(direction: Tensor) -> Tensor:
            return curvature(direction).add_(self.roughness(direction, prior), alpha=scale)

        residual = pull.sub_(self.roughness(values, prior), alpha=scale)
        return conjugate_gradients(total, values, residual, 1 / (1 + diagonal), steps)


def conjugate_gradients(
    curvature: Operator, start: Tensor, residual: Tensor, preconditioner: Tensor | None, steps: int
) -> Tensor:
    values, direction, first, previous = start.clone(), torch.zeros_like(start), 0.0, 1.0
    for _ in range(steps):
        descent = residual if preconditioner is None else residual * preconditioner
        size = float(residual @ descent)
        first = first or size
        if size <= TOLERANCE**2 * first:
            break
        torch.add(descent, direction, alpha=size / previous, out=direction)
        change, previous = curvature(direction), size
        bend = float(direction @ change)
        if not bend > 0:  # only rounding is left
            break
        values.add_(direction, alpha=size / bend)
        residual.sub_(change, alpha=size / bend)
    return values
