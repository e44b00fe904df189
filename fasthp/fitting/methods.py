"""How each kind of model is shaped, started, trained and finished. `Fit` knows no more of it than `Method` tells."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from fasthp.fitting.feed import Advance, Batch, NormalisedFeed, Statistics, Survey, Tiles
from fasthp.fitting.observers import Monitor
from fasthp.fitting.ranks import Ranks
from fasthp.fitting.recipe import Position, Recipe
from fasthp.fitting.settings import Settings, finest_level
from fasthp.fitting.step import PyramidStep, Sampler, Step
from fasthp.io.source import Source
from fasthp.kernels.operands import FIXED_POINT_UNIT, MAX_FEATURES, Adam, Samples
from fasthp.models import PRECISIONS
from fasthp.models.model import Architecture, Model, Normalisation, time_waves_for
from fasthp.models.pairs import Pair
from fasthp.models.pyramid import PyramidArchitecture, PyramidModel, TableModel
from fasthp.ops.backend import large_zeros
from fasthp.ops.direct_grid import DirectGrid
from fasthp.priors.gaps import FEW_GAPS, fill_gaps
from fasthp.priors.smoothness import Prior
from fasthp.sphere.grids import TILE, Grid, Healpix
from fasthp.sphere.levels import FINEST, EquirectLevels, Levels, keep_finest, one_level_of, pyramid_above

STEPS_A_PASS = 48  # at least, so that the network of a small map has steps to learn in
SMALLEST_BATCH = 256
FEW_OUTPUTS = 4  # with more, a batch has fewer pixels
SMALL_GROWTH = 6  # under a size limit, so that the coarser levels take little of it
FLOAT = 4  # bytes
SOLVER_VECTORS = 12  # of a grid's size, while a prior is solved for

Built = TypeVar("Built", bound=Model)
Designs = Callable[[float], Architecture]  # from how many times coarser, or narrower, to be
ChosenPriors = list[dict[str, Prior]]  # for each output, by their use; the steps of a series share them
# A sweep with factor f removes the part of the error whose eigenvalue is 1 / f. Those of bilinear
# interpolation run from 1 down to 1/9, and are all 1 where the grid's cells are the map's pixels.
# Larger factors fit the known pixels a little better and the hidden ones worse.
THOROUGH = (1.0, 1.5, 2.2)
QUICK = (1.0,)
SMALLEST_WEIGHT = 1e-6
REACHED = 1e-2  # a weight from which a cell counts as known


@dataclass
class MapFit(Generic[Built]):
    """One model on its way to fitting one map."""

    model: Built
    survey: Survey
    bounds: Sequence[tuple[float, float]]  # of each output, in normalised units
    read_seconds: float = 0.0
    position: Position = field(default_factory=Position)
    finished: list[str] = field(default_factory=list)  # stages
    seconds: float = 0.0  # in those
    aids: Any = None  # what its method needs beside the model, until that is finished
    step: int = 0  # of a series
    pairs: Sequence[Pair] = ()  # among its columns


@dataclass(frozen=True)
class Method(ABC, Generic[Built]):
    architecture: Any
    settings: Settings
    grid: Grid  # the map's
    device: torch.device

    shareable: ClassVar[bool] = False  # among ranks
    local: ClassVar[bool] = False  # whether it treats values of any size alike, so that they need not be centred
    exact: ClassVar[bool] = False  # whether in float32 it gives back its pixels

    @classmethod
    @abstractmethod
    def designs(cls, source: Source, settings: Settings, budget: int | None) -> Designs:
        """`budget` is the bytes that --max-size leaves for the tensors."""

    @classmethod
    def precisions(cls, settings: Settings) -> Sequence[str]:
        """Return its default, and then those that --max-size may take before it makes the model coarser."""
        return PRECISIONS[:3]

    @abstractmethod
    def working_bytes(self, pixels: int) -> int:
        """Return the most that any of its stages holds on the device, the model included and the map not."""

    def lines(self) -> list[str]:
        """Return what the summary says of its work."""
        return []

    def normalisation(self, columns: Sequence[Statistics]) -> Normalisation:
        """In float32, taking a bright map's mean from its faint pixels would erase them."""
        means = (column.offset if self.local else column.mean for column in columns)
        scales = (column.binary_scale if self.exact else column.deviation for column in columns)
        return Normalisation(tuple(means), tuple(scales))

    @property
    def overview_factor(self) -> int:
        """How many pixels make one of the overview, the map of means that `start` is given."""
        return TILE

    def prepare(self, fit: MapFit[Built], data: NormalisedFeed, priors: ChosenPriors, monitor: Monitor) -> None:
        """Make `fit.aids`. A checkpoint leaves them out, so a resumed fit does this again."""

    def start(self, fit: MapFit[Built], overview: Tiles, data: NormalisedFeed, monitor: Monitor) -> None:
        """Bring the model near its map, before any training."""

    def smooth(self, fit: MapFit[Built], data: NormalisedFeed, priors: ChosenPriors, monitor: Monitor) -> None:
        """Give the model values where it saw no data. It may change only after the last event."""

    def upsample(self, fit: MapFit[Built], data: NormalisedFeed, priors: ChosenPriors, monitor: Monitor) -> None:
        """Give the model values between its pixels."""

    def round(self, fit: MapFit[Built], data: NormalisedFeed, precision: str, monitor: Monitor) -> None:
        """Leave the model as its file will hold it."""
        fit.model.unpack(fit.model.pack(precision), precision)


class TrainingMethod(Method[Built]):
    """A method whose start leaves something to learn."""

    @abstractmethod
    def recipe(self, pixels: int) -> Recipe:
        """For a map of this many pixels."""

    @abstractmethod
    def step(self, fit: MapFit[Built], data: NormalisedFeed, recipe: Recipe, ranks: Ranks | None) -> Step: ...

    def largest_batch(self, on_cpu: int) -> int:
        return 1 << 20 if self.device.type == "cuda" else on_cpu

    def batch_size(self, pixels: int, largest: int) -> int:
        suited = 1 << max(pixels // STEPS_A_PASS, SMALLEST_BATCH).bit_length() - 1
        return self.settings.batch_size or min(suited, largest)

    def overview_factor_for(self, levels: Levels) -> int:
        """Return the factor that makes the overview as fine as `levels`."""
        if self.architecture.timed or not (isinstance(self.grid, Healpix) and self.grid.stored_nest):
            return 1
        side = int(1.001 * levels.spacing / self.grid.spacing)
        return min(1 << max(side.bit_length() - 1, 0), self.grid.nside, math.isqrt(TILE)) ** 2


class PyramidMethod(TrainingMethod[PyramidModel]):
    """What the models on the fused kernels share."""

    architecture: PyramidArchitecture

    shareable = True

    def step(self, fit: MapFit[PyramidModel], data: NormalisedFeed, recipe: Recipe, ranks: Ranks | None) -> Step:
        sampler = Sampler(data.feed.store, data.feed.capacity, recipe.tile, recipe.batch_size)
        return PyramidStep(fit.model, recipe, sampler, deterministic=self.settings.deterministic, ranks=ranks)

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
        batch_size = self.batch_size(pixels, self.largest_batch(1 << 18))
        return Recipe(1, batch_size, adam, adam, loss_scale=64.0, stalls=3)


def pixels_a_batch(most: int, outputs: int) -> int:
    """Return `most`, or with many outputs a smaller power of two, which keeps the number of values in bounds."""
    return max(most >> ((outputs - 1) // FEW_OUTPUTS).bit_length(), min(most, TILE))


def pyramid_designs(source: Source, settings: Settings, budget: int | None, finest: Levels, **shape: Any) -> Designs:
    """`shape` holds what the method itself sets of the architecture."""
    shape |= network_sizes(source, settings, budget)
    growth = None if budget is None else SMALL_GROWTH
    return lambda coarseness: PyramidArchitecture(levels=chosen_levels(settings, finest, coarseness, growth), **shape)


def network_sizes(source: Source, settings: Settings, budget: int | None) -> dict[str, Any]:
    # Under a size limit, the network has one weight for about every 300 bytes.
    width = 64 if budget is None else min(max(math.isqrt(max(budget, 0) // source.info.steps // 300), 4), 64)
    return {"width": settings.width or width, "depth": settings.depth or 2, "outputs": len(source.info.columns)}


def chosen_levels(settings: Settings, finest: Levels, coarseness: float, growth: float | None) -> Levels:
    """Return the pyramid above `finest` or, if the user left the grid open, above one so many times as coarse."""
    level = finest if settings.nside_grid or settings.grid_rows else one_level_of(finest, coarseness)
    if isinstance(level, EquirectLevels) and level != finest:
        level = replace(level, thinned=True)
    levels = pyramid_above(level, settings.growth or growth)
    # A size limit may leave fewer levels than were asked for.
    count = settings.levels and min(settings.levels, len(levels)) if settings.max_size else settings.levels
    return keep_finest(levels, count)


def time_inputs(source: Source) -> dict[str, Any]:
    """Return the settings of an architecture that is one model of a whole series."""
    times = source.info.times
    return {"timed": True, "time_waves": time_waves_for(times.values)} if times and source.info.steps > 1 else {}


class LevelFit:
    """Fits one level to what the coarser ones leave, on one or several parts of a map in turn.

    A sweep adds to each cell the interpolation-weighted mean of the residual around it (a Jacobi step).
    """

    def __init__(self, model: TableModel | DirectGrid, level: int, deterministic: bool, advance: Advance) -> None:
        self._model, self._level, self._advance = model, level, advance
        self.rows = slice(*model.pyramid.offsets[level : level + 2])
        self._dtype = model.backend.ordered_dtype if deterministic else torch.float32
        # Kept between parts, so that a cell on a border heeds the pixels of both sides.
        self.weights = self._zeros()

    def weigh(self, tiles: Tiles) -> None:
        for pixels, _, values in self._batches(tiles):
            self._scatter(self.weights, self._model.pyramid.samples(pixels), (values == values).float().contiguous())

    def sweep(self, tiles: Tiles, factors: Sequence[float]) -> None:
        model = self._model
        self.weigh(tiles)
        divisor = self.weights[self.rows].float().clamp(min=SMALLEST_WEIGHT / self.unit)
        totals = self._zeros()
        for factor in factors:
            for pixels, _, values in self._batches(tiles):
                samples = model.pyramid.samples(pixels)
                self._scatter(totals, samples, self._residuals(samples, values).nan_to_num_(0.0))
            features = model.table[self.rows, : model.outputs]
            features.addcdiv_(totals[self.rows].float(), divisor, value=factor)
            totals[self.rows] = 0

    def known(self) -> Tensor:
        """Return which cells the valid pixels reach, [outputs, cells]."""
        return (self.weights[self.rows] > REACHED / self.unit).T.contiguous()

    @property
    def unit(self) -> float:
        return 1.0 if self._dtype.is_floating_point else FIXED_POINT_UNIT

    def _batches(self, tiles: Tiles) -> Iterator[Batch]:
        for batch in tiles.batches(pixels_a_batch(self._model.backend.batch_size, self._model.outputs)):
            yield batch
            self._advance(batch.pixels.size)

    def _scatter(self, table: Tensor, samples: Samples, values: Tensor) -> None:
        own = self._model.pyramid.stencils.levels(self._level, self._level + 1)
        self._model.backend.scatter(table, own, samples, None, values)

    def _residuals(self, samples: Samples, values: Tensor) -> Tensor:
        model, sums = self._model, values.new_empty(values.shape)
        model.backend.lookup(model.table, model.pyramid.stencils.levels(0, self._level + 1), samples, None, sums)
        return torch.sub(values, sums, out=sums)

    def _zeros(self) -> Tensor:
        return large_zeros((self.rows.stop, self._model.outputs), self._dtype, self._model.device)


def fill_cells(
    level: Levels, values: Tensor, known: Tensor, fit: MapFit, priors: ChosenPriors, monitor: Monitor
) -> Tensor:
    """Return `values` [outputs, cells] with the smoothest choice for the cells that are not `known`."""
    monitor.advance(note="solving for the cells between the data")
    filled = values.clone(memory_format=torch.contiguous_format)
    for column, has_data, bounds, chosen in zip(filled, known, fit.bounds, priors, strict=True):
        if has_data.any() and not has_data.all():
            smoothest = fill_gaps(level.only(FINEST), column, has_data, chosen, monitor.advance)
            column.copy_(column.where(has_data, smoothest.clamp_(*bounds)))
    if fit.pairs:
        _separate_e_and_b(level.only(FINEST), filled, known, fit, monitor)
    return filled


def _separate_e_and_b(level: Levels, filled: Tensor, known: Tensor, fit: MapFit, monitor: Monitor) -> None:
    from fasthp.models.quantities import Components, Quantity
    from fasthp.priors.harmonics import covers_sphere, without_leakage

    columns = len(filled) - len(fit.pairs)
    for quantity in Quantity.all_of(columns, fit.pairs):
        if quantity.spin != 2 or not covers_sphere(level):
            continue
        gaps = (~known[quantity.columns[0]]).nonzero()[:, 0]
        if FEW_GAPS < len(gaps) < known.shape[1]:
            stokes = Components(quantity, columns, level, filled.T, fit.survey.normalisation)
            whole = stokes.read(torch.arange(known.shape[1], device=known.device)).cpu().numpy()
            found = without_leakage(level, whole, gaps.cpu().numpy(), monitor.advance)
            stokes.write(gaps, torch.from_numpy(found).to(known.device))


def smoothing_bytes(level: Levels, outputs: int) -> int:
    """Beside the solver's vectors: the values before and after, their difference, and which are known."""
    return level.rings[-1].cells * (FLOAT * SOLVER_VECTORS + 13 * outputs)
