"""How each kind of model is shaped, started, trained and finished. `Fit` knows no more of it than `Method` tells."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from fasthp.fitting.feed import NormalisedFeed, Tiles
from fasthp.fitting.observers import Monitor
from fasthp.fitting.ranks import Ranks
from fasthp.fitting.recipe import Position, Recipe
from fasthp.fitting.settings import Settings, finest_level, pyramid_above
from fasthp.fitting.step import FusedStep, Sampler, Step
from fasthp.fitting.survey import Survey
from fasthp.io.source import Source
from fasthp.kernels.operands import MAX_FEATURES, Adam
from fasthp.models.file import pack, unpack
from fasthp.models.model import Architecture, Model, time_waves_for
from fasthp.models.pyramid import PyramidArchitecture, PyramidModel
from fasthp.priors.smoothness import Prior
from fasthp.sphere.grids import TILE, Grid, Healpix
from fasthp.sphere.levels import EquirectLevels, Levels, keep_finest, one_level_of

STEPS_A_PASS = 48  # at least, so that the network of a small map has steps to learn in
SMALLEST_BATCH = 256
SMALL_GROWTH = 6  # under a size limit, so that the coarser levels take little of it
FLOAT = 4  # bytes

Built = TypeVar("Built", bound=Model)
Designs = Callable[[float], Architecture]  # from how many times coarser, or narrower, to be
ChosenPriors = list[dict[str, Prior]]  # for each output, by their use; the steps of a series share them


@dataclass
class MapFit(Generic[Built]):
    """One model on its way to fitting one map."""

    model: Built
    survey: Survey
    read_seconds: float
    position: Position = field(default_factory=Position)
    finished: list[str] = field(default_factory=list)  # stages
    seconds: float = 0.0  # in those
    trained: Tensor | None = None  # the errors, as `squared_errors` gives them
    hidden: Tensor | None = None


@dataclass(frozen=True)
class Method(ABC, Generic[Built]):
    architecture: Any
    settings: Settings
    grid: Grid  # the map's
    device: torch.device

    shareable: ClassVar[bool] = False  # among ranks

    @classmethod
    @abstractmethod
    def designs(cls, source: Source, settings: Settings, budget: int | None) -> Designs:
        """`budget` is the bytes that --max-size leaves for the tensors."""

    @abstractmethod
    def recipe(self, pixels: int) -> Recipe:
        """For a map of this many pixels."""

    @abstractmethod
    def step(self, fit: MapFit[Built], data: NormalisedFeed, recipe: Recipe, ranks: Ranks | None) -> Step: ...

    @abstractmethod
    def working_bytes(self, pixels: int) -> int:
        """Return the most that any of its stages holds on the device, the model included and the map not."""

    @property
    def trains(self) -> bool:
        return True

    @property
    def overview_factor(self) -> int:
        """How many pixels make one of the overview, the map of means that `start` is given."""
        return TILE

    def start(self, fit: MapFit[Built], overview: Tiles, data: NormalisedFeed, monitor: Monitor) -> None:
        """Bring the model near its map, before any training."""

    def smooth(self, fit: MapFit[Built], data: NormalisedFeed, priors: ChosenPriors, monitor: Monitor) -> None:
        """Give the model values where it saw no data. It may change only after the last event."""

    def upsample(self, fit: MapFit[Built], data: NormalisedFeed, priors: ChosenPriors, monitor: Monitor) -> None:
        """Give the model values between its pixels."""

    def round(self, model: Built, precision: str) -> None:
        """Leave the model as its file will hold it."""
        model.load(unpack(pack(model.tensors(), self.architecture, precision), self.architecture))

    def batch_size(self, pixels: int, largest: int) -> int:
        suited = 1 << max(pixels // STEPS_A_PASS, SMALLEST_BATCH).bit_length() - 1
        return self.settings.batch_size or min(suited, largest)

    def overview_factor_for(self, levels: Levels) -> int:
        """Return the factor that makes the overview as fine as `levels`."""
        if self.architecture.timed or not (isinstance(self.grid, Healpix) and self.grid.stored_nest):
            return 1
        side = int(1.001 * levels.spacing / self.grid.spacing)
        return min(1 << max(side.bit_length() - 1, 0), self.grid.nside, math.isqrt(TILE)) ** 2


class PyramidMethod(Method[PyramidModel]):
    """What the models on the fused kernels share."""

    architecture: PyramidArchitecture

    shareable = True

    def step(self, fit: MapFit[PyramidModel], data: NormalisedFeed, recipe: Recipe, ranks: Ranks | None) -> Step:
        sampler = Sampler(data.feed.store, data.feed.capacity, recipe.tile, recipe.batch_size)
        return FusedStep(fit.model, recipe, sampler, deterministic=self.settings.deterministic, ranks=ranks)

    def working_bytes(self, pixels: int) -> int:
        shape, recipe, on_gpu = self.architecture, self.recipe(pixels), self.device.type == "cuda"
        # The gradients, the optimiser's squares, perhaps its means, and gradients in fixed point are twice as long.
        tables = 2 + bool(recipe.grid.beta1) + (self.settings.deterministic and on_gpu)
        network = shape.network
        sample = 48 + 2 * FLOAT * network.inputs + 4 * FLOAT * network.outputs
        if on_gpu and not network.narrow:
            sample += FLOAT * network.depth * max(32, 1 << (network.width - 1).bit_length())
        # On a GPU, the first step's buffers stay in torch's cache beside those of the CUDA graph.
        batches = min(recipe.batch_size, pixels) * sample * (1 + on_gpu)
        return FLOAT * (shape.parameters + tables * shape.rows * shape.features) + batches


class LearnedMethod(PyramidMethod):
    """The HNeR-S paper's: random features, which only the network reads, trained with AdamW on single pixels."""

    @classmethod
    def designs(cls, source: Source, settings: Settings, budget: int | None) -> Designs:
        finest, outputs = finest_level(source, settings), len(source.info.columns)
        features = settings.features or min(outputs + 1, MAX_FEATURES)
        return pyramid_designs(source, settings, budget, finest, features=features, skip=False, **time_inputs(source))

    def recipe(self, pixels: int) -> Recipe:
        adam = Adam(self.settings.lr or 3e-3, 0.9, 0.99, decay=0.01)
        batch_size = self.batch_size(pixels, 1 << 20 if self.device.type == "cuda" else 1 << 18)
        return Recipe(1, batch_size, adam, adam, loss_scale=64.0, stalls=3)


def pyramid_designs(source: Source, settings: Settings, budget: int | None, finest: Levels, **shape: Any) -> Designs:
    """`shape` holds what the method itself sets of the architecture."""
    fixed, small = settings.nside_grid or settings.grid_rows or shape.get("detail"), budget is not None
    # Under a size limit, the network's weights take about 1/300 of it for each byte that one of them has.
    width = 64 if budget is None else min(max(math.isqrt(max(budget, 0) // source.info.steps // 300), 4), 64)
    shape |= {"width": settings.width or width, "depth": settings.depth or 2, "outputs": len(source.info.columns)}

    def design(coarseness: float) -> Architecture:
        level = finest if fixed else one_level_of(finest, coarseness)
        if isinstance(level, EquirectLevels) and level != finest:
            level = replace(level, thinned=True)
        levels = pyramid_above(level, settings.growth or (SMALL_GROWTH if small else None))
        if settings.levels:  # a size limit may leave fewer
            levels = keep_finest(levels, min(settings.levels, len(levels)) if small else settings.levels)
        return PyramidArchitecture(levels=levels, **shape)

    return design


def time_inputs(source: Source) -> dict[str, Any]:
    """Return the settings of an architecture that is one model of a whole series."""
    times = source.info.times
    return {"timed": True, "time_waves": time_waves_for(times.values)} if times and source.info.steps > 1 else {}
