"""One training step: lookup, network, scatter and the optimisers."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from fasthp.kernels.operands import PAGE_BITS, Adam, AdamState, Loss
from fasthp.models.base import BaseModel
from fasthp.models.model import Model
from fasthp.ops.backend import large_zeros
from fasthp.training.graph import Replay
from fasthp.training.phases import phase
from fasthp.training.ranks import Ranks
from fasthp.training.recipe import Recipe
from fasthp.training.sampler import Sampler


class BaseStep(ABC):
    """Holds the optimisers' state, and takes steps on the sampler's batches."""

    def __init__(self, model: BaseModel, recipe: Recipe, sampler: Sampler) -> None:
        self.model, self.recipe, self.sampler = model, recipe, sampler
        self.start_error = 1.0  # the unit of the rates and of the loss's scale; fixed from the first step on
        self.network = _state(model.weights, recipe.network, None, None)
        self._clock = model.weights.new_zeros(2)  # the factor of the rates, and the steps so far
        self._rate: float | None = None
        self._squared_error = model.weights.new_zeros((), dtype=torch.float64)

    def __call__(self, rate: float) -> None:
        """Take a step on the sampler's next batch, with the recipe's rates times `rate`."""
        if rate != self._rate:
            self._rate = rate
            self._clock[0].fill_(rate * self.start_error)
        self._run()

    @abstractmethod
    def _run(self) -> None: ...

    @abstractmethod
    def grid_tensors(self) -> dict[str, Tensor]:
        """The state that has a row for each cell."""

    def update(self) -> None:
        self._clock[1].add_(1)
        self.model.backend.adam(self.network, self.recipe.network, self._clock)

    def take_squared_error(self) -> Tensor:
        """Return the summed squared error of the batches since the last call."""
        total = self._squared_error / self._scale**2
        self._squared_error.zero_()
        return total

    def tensors(self) -> dict[str, Tensor]:
        counters = {"clock": self._clock, "squared_error": self._squared_error}
        return self.grid_tensors() | _lasting("network", self.network) | counters

    @property
    def _scale(self) -> float:
        return self.recipe.loss_scale / self.start_error


class Step(BaseStep):
    """For a grid model, on the fused kernels."""

    model: Model

    def __init__(
        self, model: Model, recipe: Recipe, sampler: Sampler, *, deterministic: bool = False, ranks: Ranks | None = None
    ) -> None:
        super().__init__(model, recipe, sampler)
        touched = model.table.new_zeros(len(model.table) >> PAGE_BITS, dtype=torch.int8)
        self.grid = _state(model.table, recipe.grid, model.backend.ordered_dtype if deterministic else None, touched)
        self._replays, self._ranks = (Replay(model.device), Replay(model.device)), ranks

    def _run(self) -> None:
        if self._ranks is None:
            self._replays[0](lambda: [work() for work in (self.differentiate, self.update)])
        else:
            self._replays[0](self.differentiate)
            self._ranks.share_gradients(self.grid, self.network)
            self._replays[1](self.update)

    def differentiate(self) -> None:
        model = self.model
        with phase("batch"):
            places, time, targets = self.sampler.batch()
            points, areas = model.pyramid.points(places), places.areas()
        with phase("lookup"):
            features, sums = model.encode(points, time)
        with phase("network"):
            loss = Loss(targets, areas, scale=self._scale)
            gradients = model.backend.step(model.network, model.weights, features, sums, loss)
        with phase("scatter"):
            cotangents = gradients.features, None if sums is None else gradients.outputs
            model.backend.scatter(self.grid.gradients, model.pyramid.stencils, points, *cotangents, self.grid.touched)
        self.network.gradients.copy_(gradients.weights)
        errors = gradients.outputs if areas is None else gradients.outputs * areas.rsqrt()
        self._squared_error += torch.linalg.vector_norm(errors).square()

    def update(self) -> None:
        with phase("optimiser"):
            super().update()
            self.model.backend.adam(self.grid, self.recipe.grid, self._clock)

    def grid_tensors(self) -> dict[str, Tensor]:
        return _lasting("grid", self.grid)


def _state(values: Tensor, adam: Adam, gradient_dtype: torch.dtype | None, touched: Tensor | None) -> AdamState:
    def zeros(dtype: torch.dtype | None = None) -> Tensor:
        return large_zeros(values.shape, dtype or values.dtype, values.device)

    return AdamState(values, zeros(gradient_dtype), zeros(), zeros() if adam.beta1 else None, touched)


def _lasting(name: str, state: AdamState) -> dict[str, Tensor]:
    """Gradients are left out: between steps they are zero."""
    parts = {"values": state.values, "squares": state.squares, "means": state.means}
    return {f"{name}.{part}": tensor for part, tensor in parts.items() if tensor is not None}
