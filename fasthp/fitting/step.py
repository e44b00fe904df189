"""One training step: a batch, lookup, network, scatter and the optimisers."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fasthp.fitting.feed import Batch, Slots, Tiles
from fasthp.fitting.ranks import Ranks
from fasthp.fitting.recipe import Recipe
from fasthp.kernels.operands import PAGE_BITS, Adam, AdamState, Loss
from fasthp.models.model import NetworkModel
from fasthp.models.pyramid import PyramidModel, TableModel
from fasthp.ops.backend import large_zeros, phase
from fasthp.ops.graph import Replay
from fasthp.sphere.grids import TILE


class Sampler:
    """Draws batches from a feed's store, as a pure function of the seed and the step.

    A window is cut into as many equal runs as a batch has tiles, and a batch takes one tile from each run.
    Every tile is equally likely, a pass takes each once, and a batch comes out sorted, which the kernels like.
    Its tensors stay in place, so that a CUDA graph can replay `draw`.
    """

    def __init__(self, store: Tiles, capacity: int, tile: int, batch_size: int) -> None:
        """`capacity` is the largest window, in the store's tiles. `tile` and `batch_size` count pixels."""
        self.store, self.tile = store, min(tile, 1 << batch_size.bit_length() - 1)
        self._split = TILE // self.tile
        count = min(batch_size // self.tile, capacity * self._split)
        self.steps = -(-capacity * self._split // count)  # in a pass
        self.batch_size = count * self.tile
        self._runs = torch.arange(count + 1, device=store.ids.device)
        self._edges, self._offsets, self._shifts = (
            self._runs.new_zeros(size, dtype=torch.int32) for size in (count + 1, count, len(store.ids))
        )
        # Each run is walked from a random place, in strides that reach every tile and keep neighbours apart.
        self._stride = next(k for k in itertools.count(int(0.38 * self.steps) + 1) if math.gcd(k, self.steps) == 1)

    def shuffle(self, window: Slots, key: Sequence[int], done: int = 0) -> None:
        """Begin the pass over `window` that `key` seeds, after its first `done` steps. Past its end it repeats."""
        start, stop, device = window.start * self._split, window.stop * self._split, self._runs.device
        self._edges.copy_(start + self._runs * (stop - start) // len(self._offsets))
        if self._split > 1:  # from a place in the store to a place in the map
            self._shifts.copy_((self.store.ids - torch.arange(len(self._shifts), device=device)) * self._split)
        generator = torch.Generator(device).manual_seed(int(np.random.default_rng(key).integers(2**63)))
        self._offsets.random_(self.steps, generator=generator).add_(done * self._stride % self.steps)

    def draw(self) -> tuple[Tensor, Tensor]:
        """Return the next batch: its tile numbers, in tiles of `self.tile` pixels, and its targets [columns, n]."""
        ids, values = self.store.ids, self.store.values
        slots = self._edges[:-1] + self._offsets.add_(self._stride).remainder_(self.steps)
        self.drawn = slots < self._edges[1:]  # which of the batch's tiles are no padding
        slots = slots.where(self.drawn, len(ids) * self._split - 1)  # a run that is short gets padding
        tiles = ids[slots] if self._split == 1 else (self._shifts[slots // self._split] + slots).long()
        return tiles, values.view(len(values), -1, self.tile)[:, slots].flatten(1).float()

    def batch(self) -> Batch:
        """As `draw`, in the form that a model takes."""
        tiles, targets = self.draw()
        return self.store.batch(tiles, self.tile, targets, self.steps)


class Step(ABC):
    """Holds the optimisers' state, and takes steps on the sampler's batches."""

    def __init__(self, model: NetworkModel, recipe: Recipe, sampler: Sampler) -> None:
        self.model, self.recipe, self.sampler = model, recipe, sampler
        self.targets_a_pass: int | None = None  # if they are not the valid pixels
        self.start_error = 1.0  # the unit of the rates and of the loss's scale; fixed from the first step on
        self.network = _state(model.weights, recipe.network, None, None)
        self._clock = model.weights.new_zeros(2)  # the factor of the rates, and the steps so far
        self._replays = Replay(model.device), Replay(model.device)
        self._rate: float | None = None
        self._squared_error = model.weights.new_zeros((), dtype=torch.float64)

    def begin(self, slots: Slots, key: Sequence[int], done: int) -> None:
        """Begin a pass, as `Sampler.shuffle` does."""
        self.sampler.shuffle(slots, key, done)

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

    def close(self) -> None:
        """Free what outlives its tensors."""
        for replay in self._replays:
            replay.close()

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


class FusedStep(Step):
    """For a grid model, on the fused kernels."""

    model: TableModel

    def __init__(
        self,
        model: TableModel,
        recipe: Recipe,
        sampler: Sampler,
        *,
        deterministic: bool = False,
        ranks: Ranks | None = None,
    ) -> None:
        super().__init__(model, recipe, sampler)
        touched = model.table.new_zeros(len(model.table) >> PAGE_BITS, dtype=torch.int8)
        self.grid = _state(model.table, recipe.grid, model.backend.ordered_dtype if deterministic else None, touched)
        self._ranks = ranks

    def _run(self) -> None:
        if self._ranks is None:
            self._replays[0](lambda: [work() for work in (self.differentiate, self.update)])
        else:
            self._replays[0](self.differentiate)
            self._ranks.share_gradients(self.grid, self.network)
            self._replays[1](self.update)

    @abstractmethod
    def differentiate(self) -> None:
        """Draw a batch, and add up its gradients."""

    def update(self) -> None:
        with phase("optimiser"):
            super().update()
            self.model.backend.adam(self.grid, self.recipe.grid, self._clock)

    def grid_tensors(self) -> dict[str, Tensor]:
        return _lasting("grid", self.grid)


class PyramidStep(FusedStep):
    model: PyramidModel

    def differentiate(self) -> None:
        model = self.model
        with phase("batch"):
            pixels, time, targets = self.sampler.batch()
            samples, areas = model.pyramid.samples(pixels), pixels.areas()
        with phase("lookup"):
            features, sums = model.encode(samples, time)
        with phase("network"):
            loss = Loss(targets, areas, scale=self._scale)
            gradients = model.backend.step(model.network, model.weights, features, sums, loss)
        with phase("scatter"):
            cotangents = gradients.features, None if sums is None else gradients.outputs
            model.backend.scatter(self.grid.gradients, model.pyramid.stencils, samples, *cotangents, self.grid.touched)
        self.network.gradients.copy_(gradients.weights)
        errors = gradients.outputs if areas is None else gradients.outputs * areas.rsqrt()
        self._squared_error += torch.linalg.vector_norm(errors).square()


def _state(values: Tensor, adam: Adam, gradient_dtype: torch.dtype | None, touched: Tensor | None) -> AdamState:
    def zeros(dtype: torch.dtype | None = None) -> Tensor:
        return large_zeros(values.shape, dtype or values.dtype, values.device)

    return AdamState(values, zeros(gradient_dtype), zeros(), zeros() if adam.beta1 else None, touched)


def _lasting(name: str, state: AdamState) -> dict[str, Tensor]:
    """Gradients are left out: between steps they are zero."""
    parts = {"values": state.values, "squares": state.squares, "means": state.means}
    return {f"{name}.{part}": tensor for part, tensor in parts.items() if tensor is not None}
