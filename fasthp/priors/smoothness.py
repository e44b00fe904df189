"""The smoothness prior, and the smoothest values that agree with the data."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fasthp.kernels.operands import RingGraph
from fasthp.ops.backend import backend_for
from fasthp.sphere.grids import Rings

TOLERANCE = 1e-3  # of the first residual
STEPS_BETWEEN_WAITS = 50  # on a GPU, where a test for convergence makes the host wait
KNEE, WILD = 4.0, 5.0  # in median deviations, where taming sets in; in knees, the distance that calls for it
OVERSHOOT = 2.0
TYPICAL_EIGENVALUE = 3.5  # of the Laplacian

Operator = Callable[[Tensor], Tensor]
Tick = Callable[[], None]  # called often during long work, which it may end by raising


class Prior(NamedTuple):
    """The roughness of x is x . L (L + tension)^(order - 1) x, for the Laplacian L.

    Order 1 is a membrane and 2 a thin plate. Beyond 1 / sqrt(tension) cells every order acts as a membrane,
    which cannot overshoot.
    """

    order: int = 2
    noise: float = 0.0  # the weight of the roughness beside that of a known value; 0 passes through the data
    tension: float = 0.2
    zonal: float = 0.0  # how much smoother a map is from west to east, as one with the Galaxy on its equator is


class Taming(NamedTuple):
    """A change of variable that is linear among a field's usual values, and logarithmic far beyond them.

    A prior on it digs no moat beside a bright source, and its solver does not stop while the faint rest is unsolved.
    """

    centre: Tensor
    knee: Tensor
    low: Tensor
    high: Tensor

    @staticmethod
    def of(values: Tensor, known: Tensor) -> "Taming | None":
        """Return None for a field that has no such values."""
        given = values[known]
        some = given[:: len(given) // 500_000 + 1]
        centre = some.median()
        distances = (some - centre).abs()
        knee = KNEE * distances.where(distances > 0, math.nan).nanmedian()
        taming = Taming(centre, knee, *given.aminmax())
        return taming if taming.has_sources(1) or taming.has_sources(-1) else None

    def has_sources(self, sign: int) -> bool:
        return bool((self.high - self.centre if sign > 0 else self.centre - self.low) > WILD * self.knee)

    def apply(self, values: Tensor) -> Tensor:
        return ((values.double() - self.centre) / self.knee).asinh_().float()

    def undo(self, values: Tensor) -> Tensor:
        """The way back would magnify an overshoot, so none goes far beyond the field's extremes."""
        low, high = (self.centre + OVERSHOOT * (extreme - self.centre) for extreme in (self.low, self.high))
        return values.double().sinh_().mul_(self.knee).add_(self.centre).clamp_(low, high).float()


class Smoother:
    """Solves on the cells of one grid. Values are float32 [cells], and a solver starts from those it is given."""

    def __init__(self, rings: Rings, device: torch.device, tick: Tick = lambda: None) -> None:
        self.rings, self.tick = rings, tick
        self._graph, self._backend = cache(partial(ring_graph, rings, device)), backend_for(device)

    def laplacian(self, values: Tensor, tension: float = 0.0, zonal: float = 0.0) -> Tensor:
        out = values.new_empty(values.shape)
        self._backend.laplacian(self._graph(zonal), values.contiguous(), out, tension)
        return out

    def roughness(self, values: Tensor, prior: Prior) -> Tensor:
        """Return half the gradient of the roughness."""
        self.tick()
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
    """The scalars stay on the device. Once it has converged, or only rounding is left, its steps have no length."""
    values, direction = start.clone(), torch.zeros_like(start)
    previous, going = start.new_ones(()), start.new_ones((), dtype=torch.bool)
    for step in range(steps):
        descent = residual if preconditioner is None else residual * preconditioner
        size = residual @ descent
        if step == 0:
            enough = TOLERANCE**2 * size
        going = going & (size > enough)
        if (not start.is_cuda or (step and step % STEPS_BETWEEN_WAITS == 0)) and not going:
            break
        torch.addcmul(descent, direction, (size / previous).where(going, 0.0), out=direction)
        change, previous = curvature(direction), size
        bend = direction @ change
        going = going & (bend > 0)
        length = (size / bend).where(going, 0.0)
        values.addcmul_(direction, length)
        residual.addcmul_(change, length, value=-1)
    return values


def ring_graph(rings: Rings, device: torch.device, zonal: float = 0.0) -> RingGraph:
    """Weights are of the order of 1 at any resolution. `zonal` adds to those along the rings, at the others' cost."""
    along, between = _lattice_weights(rings) if rings.count[0] == 1 else _healpix_weights(rings)
    layout = np.stack([rings.start, rings.count, rings.shifted, rings.first, rings.stored], 1)
    nothing = [[0, 1, 0, 0, 0]]
    weights = np.pad(np.stack([along + zonal, np.append(between, 0)], 1) / (1 + zonal / 2), ((1, 1), (0, 0)))
    kept = np.convolve(np.pad(rings.stored, 1), np.ones(3), "same") > 0  # one empty ring is enough to part two others
    return RingGraph(
        torch.tensor(np.concatenate([nothing, layout, nothing])[kept], dtype=torch.int64, device=device),
        torch.tensor(weights[kept], dtype=torch.float32, device=device),
        int(rings.stored.max()),
    )


def _lattice_weights(rings: Rings) -> tuple[np.ndarray, np.ndarray]:
    """Rows and columns count as equally far apart.

    True distances were no more accurate on weather and relief, and the solver then needs several times the steps.
    """
    return np.ones(len(rings.count)), np.minimum(rings.count[1:], rings.count[:-1])


def _healpix_weights(rings: Rings) -> tuple[np.ndarray, np.ndarray]:
    """Finite volumes. The flow to a staggered ring also carries part of that along the ring, which is taken off."""
    edges = np.concatenate([[0], (rings.theta[1:] + rings.theta[:-1]) / 2, [math.pi]])
    between = 2 * math.pi * np.sin(edges[1:-1]) / np.diff(rings.theta)
    carried = np.pad(between * np.where(np.diff(rings.count) == 0, 1 / 8, 1 / 12), 1)
    along = np.diff(edges) * rings.count / (2 * math.pi * np.sin(rings.theta))
    return np.maximum(along - (carried[1:] + carried[:-1]) / rings.count, 0), between
