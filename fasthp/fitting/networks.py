"""The coordinate method: a network on an encoding of the place, trained by autograd for a number of steps."""

import math
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from fasthp.errors import require_integer
from fasthp.fitting.feed import NormalisedFeed, Tiles
from fasthp.fitting.methods import FLOAT, THOROUGH, Designs, LevelFit, MapFit, TrainingMethod, time_inputs
from fasthp.fitting.observers import Monitor
from fasthp.fitting.ranks import Ranks
from fasthp.fitting.recipe import Recipe
from fasthp.fitting.settings import Settings, spacing
from fasthp.fitting.step import Sampler, Step
from fasthp.io.source import Source
from fasthp.kernels.operands import Adam
from fasthp.models.coordinate import ENCODINGS, VALUES_A_PIECE, CoordinateArchitecture, CoordinateModel
from fasthp.models.model import Architecture
from fasthp.ops.cpu.wide import TRAINING_DTYPE
from fasthp.sphere.grids import MAX_SIDE, TILE
from fasthp.sphere.levels import EquirectLevels

BATCH, STEPS = 8192, 1500
HASH_BASE = 8  # cells along the side of the coarsest cube


class CoordinateMethod(TrainingMethod[CoordinateModel]):
    architecture: CoordinateArchitecture

    @classmethod
    def designs(cls, source: Source, settings: Settings, budget: int | None) -> Designs:
        kind = ENCODINGS[settings.model or ""]
        given: dict[str, Any] = {entry.name: getattr(settings, entry.name, None) for entry in fields(kind)}
        context = None
        if settings.context is not None:
            require_integer("the rows of the context grid", settings.context, 3, MAX_SIDE // 2)
            context = EquirectLevels.whole_sphere(settings.context)

        def design(coarseness: float) -> Architecture:
            chosen = given | (_hash_settings(source, settings, coarseness) if kind.name == "hashgrid" else {})
            encoding = kind(**{name: value for name, value in chosen.items() if value is not None})
            return CoordinateArchitecture(
                encoding=encoding,
                width=settings.width or max(round(kind.width / (1 if encoding.parameters else coarseness)), 1),
                depth=settings.depth or kind.depth,
                activation=settings.activation or kind.activation,
                outputs=len(source.info.columns),
                context=context,
                **time_inputs(source),
            )

        return design

    @property
    def overview_factor(self) -> int:
        context = self.architecture.context
        return self.overview_factor_for(context) if context else TILE

    def recipe(self, pixels: int) -> Recipe:
        """Their error never stops falling, so they get a budget."""
        adam = Adam(self.settings.lr or self.architecture.encoding.rate, 0.9, 0.99)
        return Recipe(1, self.batch_size(pixels, BATCH), adam, adam, steps=self.settings.steps or STEPS)

    def step(self, fit: MapFit[CoordinateModel], data: NormalisedFeed, recipe: Recipe, ranks: Ranks | None) -> Step:
        sampler = Sampler(data.feed.store, data.feed.capacity, recipe.tile, recipe.batch_size)
        return AutogradStep(fit.model, recipe, sampler)

    def working_bytes(self, pixels: int) -> int:
        shape = self.architecture
        batch = min(self.recipe(pixels).batch_size, pixels)
        layer = min(batch * shape.widest, VALUES_A_PIECE[self.device.type])
        # Autograd keeps up to four tensors of each layer. A weight has two gradients and the optimiser's state.
        training = 6 * shape.parameters + 4 * (shape.depth + 2) * layer
        return FLOAT * (training + shape.outputs * pixels // self.overview_factor) + batch * shape.bytes_a_point

    def start(self, fit: MapFit[CoordinateModel], overview: Tiles, data: NormalisedFeed, monitor: Monitor) -> None:
        if fit.model.context is not None:
            LevelFit(fit.model.context, 0, self.settings.deterministic, monitor.advance).sweep(overview, 2 * THOROUGH)


class AutogradStep(Step):
    model: CoordinateModel

    def __init__(self, model: CoordinateModel, recipe: Recipe, sampler: Sampler) -> None:
        super().__init__(model, recipe, sampler)
        quick = torch.bfloat16 if model.device.type == "cuda" else TRAINING_DTYPE
        # Bare coordinates, unlike waves of them, need more digits than bfloat16 has.
        self._dtype = torch.float32 if model.activation.periodic or model.architecture.name != "fourier" else quick

    def _run(self) -> None:
        model = self.model
        pixels, time, targets = self.sampler.batch()
        if model.context is not None:
            targets = targets - model.context(pixels)
        areas = pixels.areas()
        weights = (targets == targets) * (1.0 if areas is None else areas)
        pieces = (tensor.split(model.piece_size, 1) for tensor in (targets.nan_to_num(), weights))
        leaf = model.weights.detach().requires_grad_()
        for (points, moments), wanted, weight in zip(model.pieces(pixels, time), *pieces, strict=True):
            with torch.enable_grad():
                loss = (weight * (model.apply(leaf, points, moments, self._dtype) - wanted).square()).sum()
                self.network.gradients.add_(torch.autograd.grad(loss, leaf)[0])
            self._squared_error += loss.detach()
        self.update()

    def grid_tensors(self) -> dict[str, Tensor]:
        return {} if self.model.context is None else {"grid.values": self.model.context.table}


def _hash_settings(source: Source, settings: Settings, coarseness: float) -> dict[str, Any]:
    """The finest cells are as large as the map's pixels, and a level has a row for every eighth of those."""
    finest = min(max(2 / spacing(source.info.grid), HASH_BASE), 1 << 16)
    growth = settings.growth or 1.6
    levels = settings.levels or round(math.log(finest / HASH_BASE, growth)) + 1
    resolutions = tuple(max(round(finest / growth**step), 1) for step in reversed(range(levels)))
    rows = min(max(source.info.npix // 8, 1 << 10), 1 << 19)
    return {"resolutions": resolutions, "rows": max(round(rows / coarseness**2), 1)}
