"""The method for a grid coarser than the data, whose network decodes the four cells around a point.

Where a cell has few pixels, a network could match those and be wrong between them. So the map's own interpolant is
made first, as a teacher, and each pass asks it about other points.
"""

import itertools
import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fasthp.fitting.exact import ExactMethod
from fasthp.fitting.feed import NormalisedFeed, Slots, Tiles
from fasthp.fitting.methods import (
    FLOAT,
    QUICK,
    ChosenPriors,
    Designs,
    LevelFit,
    MapFit,
    TrainingMethod,
    chosen_levels,
    fill_cells,
    network_sizes,
    pixels_a_batch,
    smoothing_bytes,
)
from fasthp.fitting.observers import Monitor
from fasthp.fitting.ranks import Ranks
from fasthp.fitting.recipe import Recipe
from fasthp.fitting.settings import Settings, finest_level, pixels_a_cell
from fasthp.fitting.step import FusedStep, Sampler
from fasthp.io.source import Source
from fasthp.kernels.operands import Adam, Loss, RingPixels
from fasthp.models.decoder import FEATURES, PRETRAINED_WIDTHS, Decoder, DecoderArchitecture
from fasthp.models.interpolant import InterpolantArchitecture
from fasthp.models.model import Architecture
from fasthp.models.quantised import LocalScales
from fasthp.ops.backend import phase
from fasthp.ops.direct_grid import DirectGrid
from fasthp.ops.geometry import Bands, runs_of_cells
from fasthp.ops.spline import Spline
from fasthp.priors.gaps import first_guess
from fasthp.sphere.grids import TILE, Curvilinear, Grid, Healpix, Scattered
from fasthp.sphere.levels import EquirectLevels, HealpixLevels, Levels, pixel_rings

EPOCHS = 12
SMALL_MAP = 1 << 20  # pixels: such a map gets twice the passes, which cost little and let its network adapt
GROWTH = 4  # of the levels that predict the stored grid
FEWEST_PIXELS_A_CELL = 1.3  # on a finer grid, the start of the direct method leaves little to learn
MOST_TAUGHT_PIXELS_A_CELL = 9.0
SIZED_PIXELS_A_CELL = 2.9  # under a size limit, where an exact model does not fit
SIZED_BITS = 4  # under a size limit, the grid gets coarser rather than its numbers shorter than this
NETWORK_RATE = 2e-3
GRID_RATE = 1.3  # of a Jacobi step
JITTER = 0.65  # the share of a pixel's side over which its samples are spread
EVEN_STRIDES = 1.324717957 ** np.array([[-1], [-2]])  # by the plastic number, so that few passes cover a pixel evenly
LOSS_SCALE = 64.0  # suits float16, and fixed point
WEIGHTS = 0.25, 16.0  # the network heeds a sample in proportion to its scale, within these multiples of the mean
LARGEST_TARGET = 8.0  # in local scales: a step in a flat region must not wreck the network
DESCENT = 2.0**40  # an epsilon beside which Adam's denominator is nothing, so that a step follows the local error
RETRAINED_BITS = 6  # and fewer; with more, rounding costs too little
ROUNDING_RATE = 0.5  # of the rates, meanwhile
SHARES = 4  # of the values, which are rounded in turn while the others make up for them


class Aids(NamedTuple):
    teacher: Spline | None
    gains: Tensor  # [rows, columns]: about one over the samples of a pass for each value; zero holds it fixed


class DecoderMethod(TrainingMethod[Decoder]):
    architecture: DecoderArchitecture

    shareable, local = True, True

    @classmethod
    def designs(cls, source: Source, settings: Settings, budget: int | None) -> Designs:
        finest, sizes, grid = finest_level(source, settings), network_sizes(source, settings, budget), source.info.grid
        assert not isinstance(grid, Scattered)
        features = -(-(settings.features or 0) // sizes["outputs"]) or FEATURES
        if not settings.width:
            sizes["width"] = next(
                (width for width in PRETRAINED_WIDTHS if width <= sizes["width"]), PRETRAINED_WIDTHS[-1]
            )
        least = 1.0
        if budget is not None:
            halved = pixels_a_cell(chosen_levels(settings, finest, 2, GROWTH), grid)
            least = max(2 * math.sqrt(SIZED_PIXELS_A_CELL / halved), 1.0)

        def design(coarseness: float) -> Architecture:
            levels = chosen_levels(settings, finest, least * coarseness, GROWTH)
            return DecoderArchitecture(levels=levels, features=features, **sizes)

        return design

    @classmethod
    def precisions(cls, settings: Settings) -> Sequence[str]:
        fewest = 2 if settings.nside_grid or settings.grid_rows else SIZED_BITS
        return [f"int{bits}" for bits in range(8, fewest - 1, -1)]

    @property
    def _own_grid(self) -> ExactMethod | None:
        """The method that makes the teacher, if one is needed."""
        shape, grid = self.architecture, self.grid
        assert not isinstance(grid, Scattered)
        if pixels_a_cell(shape.levels, grid) > MOST_TAUGHT_PIXELS_A_CELL:
            return None
        if isinstance(grid, Curvilinear) and not shape.levels.chart:  # its rows are no rings, for a pass to move
            return None
        regions = shape.levels.regions if isinstance(shape.levels, HealpixLevels) else ()
        level = HealpixLevels((grid.nside,), regions) if isinstance(grid, Healpix) else EquirectLevels.matching(grid)
        return ExactMethod(
            InterpolantArchitecture(level=level, outputs=shape.outputs), self.settings, grid, self.device
        )

    def recipe(self, pixels: int) -> Recipe:
        grid = Adam(GRID_RATE * DESCENT / LOSS_SCALE, 0.0, 0.9, DESCENT)
        network = Adam(self.settings.lr or NETWORK_RATE, 0.9, 0.99)
        batch_size = self.batch_size(pixels, pixels_a_batch(self.largest_batch(1 << 17), self.architecture.outputs))
        epochs = EPOCHS * (2 if self.grid.size < SMALL_MAP else 1)
        return Recipe(TILE, batch_size, grid, network, loss_scale=LOSS_SCALE, epochs=epochs)

    def step(self, fit: MapFit[Decoder], data: NormalisedFeed, recipe: Recipe, ranks: Ranks | None) -> "DecoderStep":
        sampler = Sampler(data.feed.store, data.feed.capacity, recipe.tile, recipe.batch_size)
        step = DecoderStep(fit.model, recipe, sampler, fit.aids, deterministic=self.settings.deterministic, ranks=ranks)
        if fit.aids.teacher is not None:  # it has a value at every pixel
            step.targets_a_pass = data.feed.pixels * fit.model.outputs * (ranks.size if ranks else 1)
        return step

    def working_bytes(self, pixels: int) -> int:
        shape, own, on_gpu = self.architecture, self._own_grid, self.device.type == "cuda"
        teacher = 0 if own is None else 4 * FLOAT * own.architecture.parameters
        preparing = 0 if own is None else max(own.working_bytes(pixels), teacher + teacher // 4)
        batch = min(self.recipe(pixels).batch_size, pixels) * (1 + on_gpu) * 3 * shape.bytes_a_point
        # Beside the table: gains, gradients, the optimiser's squares, and while rounding four more.
        tables = (7 + (self.settings.deterministic and on_gpu)) * FLOAT * shape.parameters
        training = teacher + batch + max(tables, smoothing_bytes(shape.levels, shape.outputs) * (own is None))
        return FLOAT * shape.parameters + max(preparing, training)

    def prepare(self, fit: MapFit[Decoder], data: NormalisedFeed, priors: ChosenPriors, monitor: Monitor) -> None:
        model, own, teacher = fit.model, self._own_grid, None
        if own is not None:
            exact = MapFit(own.architecture.build(self.device), fit.survey, fit.bounds, step=fit.step, pairs=fit.pairs)
            own.place(exact, data, monitor)
            own.smooth(exact, data, priors, monitor)
            teacher = Spline(own.architecture.level, exact.model.tensors()["grid"])
            del exact
        level, gains = self.architecture.pyramids["grid"], torch.zeros_like(model.table)
        of_rings = torch.tensor(
            1 / _samples_a_cell(level, self.grid).clip(min=1), dtype=torch.float32, device=self.device
        )
        stored = torch.from_numpy(level.rings[0].stored).to(self.device)
        gains[: len(model.grid)] = of_rings.repeat_interleave(stored, output_size=len(model.grid))[:, None]
        fit.aids = Aids(teacher, gains)

    def start(self, fit: MapFit[Decoder], overview: Tiles, data: NormalisedFeed, monitor: Monitor) -> None:
        """Set each field's first feature to about its value."""
        model, teacher, grid = fit.model, fit.aids.teacher, self._values()
        if teacher is not None:
            for out, run in zip(
                model.values.split(model.batch_size),
                runs_of_cells(grid.levels, model.batch_size, self.device),
                strict=True,
            ):
                out.copy_(teacher(run).T[: len(out)])
            return
        cells = LevelFit(grid, 0, self.settings.deterministic, monitor.advance)
        for tiles in data.parts():
            cells.sweep(tiles, QUICK)
        for first, means, known in zip(model.values.T, grid.table.T, cells.known(), strict=True):
            first.copy_(first_guess(grid.levels, means, known, 0.0, monitor.advance) if known.any() else means)

    def smooth(self, fit: MapFit[Decoder], data: NormalisedFeed, priors: ChosenPriors, monitor: Monitor) -> None:
        """A teacher has filled the gaps already."""
        if fit.aids.teacher is not None or (
            isinstance(self.grid, Healpix) and min(fit.survey.counts) == self.grid.size
        ):
            return
        grid = self._values()
        cells = LevelFit(grid, 0, self.settings.deterministic, monitor.advance)
        for tiles in data.parts():
            cells.weigh(tiles)
        if not (known := cells.known()).all():
            fit.model.values.copy_(fill_cells(grid.levels, fit.model.values.T, known, fit, priors, monitor).T)

    def round(self, fit: MapFit[Decoder], data: NormalisedFeed, precision: str, monitor: Monitor) -> None:
        """With few bits, round a share of the values at a time, and let a pass move the others to make up for it."""
        packing = self.architecture.packings(precision)["grid"]
        if not isinstance(packing, LocalScales) or packing.bits > RETRAINED_BITS or monitor.stopped:
            return super().round(fit, data, precision, monitor)
        model, gains = self.architecture.build(self.device).load(fit.model.tensors()), fit.aids.gains.clone()
        lattice, features = packing.lattice(model.grid), self.architecture.features
        trial = replace(fit, model=model, aids=fit.aids._replace(gains=gains))
        recipe, feed = self.recipe(data.feed.windows * data.feed.capacity * TILE), data.feed
        with closing(self.step(trial, data, recipe, None)) as step:
            for turn, (feature, share) in enumerate(itertools.product(range(features), range(SHARES))):
                part = slice(share, len(model.grid), SHARES), slice(feature, None, features)
                model.table[part], gains[part] = lattice.nearest(model.grid)[part], 0
                first = data.next_round
                for index in range(first, first + feed.windows):
                    step.begin(data.window(index), [self.settings.seed, index, turn, SHARES], 0)
                    for _ in range(step.sampler.steps):
                        step(ROUNDING_RATE)
                        monitor.advance(step.sampler.batch_size)
        packed = {f"grid{part}": tensor for part, tensor in lattice.pack(model.grid).items()}
        fit.model.unpack(packed | {"network": model.weights.half()}, precision)

    def _values(self) -> DirectGrid:
        return DirectGrid(self.architecture.pyramids["grid"], self.architecture.outputs, self.device)


class DecoderStep(FusedStep):
    model: Decoder

    def __init__(self, model: Decoder, recipe: Recipe, sampler: Sampler, aids: Aids, **options: Any) -> None:
        super().__init__(model, recipe, sampler, **options)
        self.teacher, self._gains = aids
        # Where this pass has put each ring of pixels, as the model and as the teacher locate it.
        self._locators: list[Bands] = [] if self.teacher is None else [model.pyramid, self.teacher]
        self._rings = [self._ring_table(bands, None) for bands in self._locators]

    def begin(self, slots: Slots, key: Sequence[int], done: int) -> None:
        super().begin(slots, key, done)
        seed, *counters = key
        for rings, bands in zip(self._rings, self._locators, strict=True):
            offsets = np.random.default_rng(seed).random((2, rings.shape[1])) + sum(counters) * EVEN_STRIDES
            rings.copy_(self._ring_table(bands, (offsets % 1 - 0.5) * JITTER))

    def differentiate(self) -> None:
        model = self.model
        with phase("batch"):
            pixels, _, targets = self.sampler.batch()
            samples, areas = model.pyramid.samples(pixels), pixels.areas()
            if self.teacher is not None and isinstance(samples, RingPixels):
                samples, for_teacher = (samples._replace(rings=rings) for rings in self._rings)
                targets = self.teacher.at(for_teacher).view(model.outputs, -1, self.sampler.tile)
                targets = targets.where(self.sampler.drawn[:, None], math.nan).flatten(1)
        with phase("lookup"):
            corners = model.corners(samples)
        with phase("network"):
            wanted = targets.sub_(corners.sums).div_(corners.scales).clamp_(-LARGEST_TARGET, LARGEST_TARGET)
            weights = (corners.scales / corners.scales.mean(1, keepdim=True)).clamp_(*WEIGHTS)
            loss = Loss(wanted.view(1, -1), weights.view(-1), self._scale)
            gradients = model.backend.step(model.network, model.weights, corners.inputs, None, loss)
        with phase("scatter"):
            errors = gradients.outputs.view_as(wanted) / weights
            outputs = torch.add(wanted, errors, alpha=1 / self._scale)
            unweighted = corners._replace(scales=corners.scales / weights)
            model.backend.scatter_corners(self.grid, unweighted, outputs, gradients, self._gains)
        self.network.gradients.copy_(gradients.weights)
        errors *= corners.scales if areas is None else corners.scales * areas.sqrt()
        self._squared_error += torch.linalg.vector_norm(errors).square()

    def _ring_table(self, bands: Bands, shifts: np.ndarray | None) -> Tensor:
        table = bands.ring_table(self.sampler.store.grid, shifts)
        assert table is not None
        return table


def _samples_a_cell(level: Levels, grid: Grid) -> np.ndarray:
    """Return, for each ring of the level, a quarter of the samples of a pass that read one of its cells."""
    assert not isinstance(grid, Scattered)
    edges, counts = pixel_rings(level, grid)
    rings = level.rings[0]
    north_of = np.interp([0, *rings.theta, math.pi], edges, [0, *np.cumsum(counts)])
    samples = (north_of[2:] - north_of[:-2]) / (2 * rings.count)
    samples[[0, 1, -2, -1]] *= 2  # samples crowd at the ends, and a pole's stand-in reads its ring twice
    return samples
