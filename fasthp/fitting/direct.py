"""The direct method: one feature of every level goes straight to each output.

Those features are started by least squares, level by level, and a prior sets the cells that no pixel reaches.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fasthp.errors import InputError
from fasthp.fitting.feed import Batch, NormalisedFeed, Tiles
from fasthp.fitting.methods import FLOAT, ChosenPriors, Designs, MapFit, PyramidMethod, pyramid_designs
from fasthp.fitting.observers import Monitor
from fasthp.fitting.recipe import Recipe
from fasthp.fitting.settings import Settings, finest_level, matches, spacing
from fasthp.fitting.survey import Advance, Survey
from fasthp.io.source import Source
from fasthp.kernels.operands import FIXED_POINT_UNIT, MAX_FEATURES, Adam, Directions, Samples
from fasthp.models.pyramid import PyramidModel
from fasthp.ops.backend import backend_for, large_zeros
from fasthp.ops.direct_grid import DirectGrid
from fasthp.ops.geometry import directions
from fasthp.priors.gaps import choose_prior, fill_gaps
from fasthp.priors.scattered import fit_to_points
from fasthp.priors.smoothness import Smoother
from fasthp.priors.upsampling import Subdivision, between_points
from fasthp.sphere.grids import TILE, Healpix, Scattered
from fasthp.sphere.levels import EquirectLevels, Levels

# A sweep with factor f removes the part of the error whose eigenvalue is 1 / f. Those of bilinear
# interpolation run from 1 down to 1/9, and are all 1 where the grid's cells are the map's pixels.
# Larger factors fit the known pixels a little better and the hidden ones worse.
THOROUGH = (1.0, 1.5, 2.2)
QUICK = (1.0,)
SMALLEST_WEIGHT = 1e-6
REACHED = 1e-2  # a weight from which a cell counts as known
FINEST = slice(-1, None)
SOLVER_VECTORS = 12  # of the finest grid's size, while a prior is solved for


class DirectMethod(PyramidMethod):
    @classmethod
    def designs(cls, source: Source, settings: Settings, budget: int | None) -> Designs:
        info, (finest, detail) = source.info, _finest_and_detail(source, settings)
        # A feature that only the network reads is of no use where the grid holds every pixel anyway.
        spare = not (budget is not None or info.steps > 1 or matches(finest, info.grid))
        features = settings.features or min(len(info.columns) + spare, MAX_FEATURES)
        return pyramid_designs(source, settings, budget, finest, features=features, skip=True, detail=detail)

    @property
    def trains(self) -> bool:
        """Where the cells are the map's pixels, the start is exact."""
        return not matches(self.architecture.levels, self.grid)

    @property
    def overview_factor(self) -> int:
        return self.overview_factor_for(self.architecture.levels)

    def recipe(self, pixels: int) -> Recipe:
        # After the start the problem is nearly quadratic, and a tile brings most of a cell's pixels at once.
        # So the grid needs no momentum, and an epsilon of a typical gradient keeps the few pixels
        # that a tile gives to the cells on its border from moving them as far.
        rate = self.settings.lr or 0.007
        grid, network = Adam(rate, 0.0, 0.9, 1.0), Adam(rate, 0.9, 0.99)
        batch_size = self.batch_size(pixels, 1 << 20 if self.device.type == "cuda" else 1 << 17)
        return Recipe(TILE, batch_size, grid, network, relative=True, repeats=4 if self.settings.epochs else 2)

    def working_bytes(self, pixels: int) -> int:
        shape = self.architecture
        fixed_point = self.settings.deterministic and self.device.type == "cuda"
        overview = pixels // self.overview_factor
        starting = FLOAT * shape.outputs * (3 * (1 + fixed_point) * shape.rows + overview)
        # Beside the solver's vectors: the values before and after, their difference, and which are known.
        smoothing = (shape.detail or shape.levels).rings[-1].cells * (FLOAT * SOLVER_VECTORS + 13 * shape.outputs)
        if shape.detail:  # each fine cell's parent is found through directions in float64
            smoothing += 160 * min(shape.detail.rings[0].cells, backend_for(self.device).batch_size)
        training = super().working_bytes(pixels) if self.trains else 0
        return max(training, FLOAT * shape.parameters + max(starting, smoothing))

    def start(self, fit: MapFit[PyramidModel], overview: Tiles, data: NormalisedFeed, monitor: Monitor) -> None:
        levels, deterministic = self.architecture.levels, self.settings.deterministic
        for level in range(len(levels) - 1):
            # What a coarse level leaves, the next takes up: only those near the data's resolution need care.
            near = 0.501 < levels.only(slice(level, level + 1)).spacing / spacing(overview.grid) < 2.001
            LevelFit(fit.model, level, deterministic, monitor.advance).sweep(overview, THOROUGH if near else QUICK)
        finest = LevelFit(fit.model, len(levels) - 1, deterministic, monitor.advance)
        for tiles in data.parts():
            finest.sweep(tiles, THOROUGH if self.trains else QUICK)

    def smooth(self, fit: MapFit[PyramidModel], data: NormalisedFeed, priors: ChosenPriors, monitor: Monitor) -> None:
        model, floors = fit.model, fit.survey.floors
        if isinstance(self.grid, Scattered):
            return self._fit_points(model, data, floors, monitor)
        if self._reaches_every_cell(fit.survey) or (known := self._known_cells(model, data, monitor)).all():
            return
        monitor.advance(note="solving for the cells between the data")
        smoother, current = Smoother(model.pyramid.rings[-1], self.device, monitor.advance), model.cell_values()
        values = current.clone()
        for column, has_data, floor, chosen in zip(values, known, floors, priors, strict=True):
            if has_data.any() and not has_data.all():
                column.copy_(column.where(has_data, fill_gaps(smoother, column, has_data, chosen).clamp_(min=floor)))
        model.set_cell_values(values, current)

    def upsample(self, fit: MapFit[PyramidModel], data: NormalisedFeed, priors: ChosenPriors, monitor: Monitor) -> None:
        """The finest cells are the map's pixels: their means, or else points."""
        model, coarse = fit.model, self.architecture.levels.only(FINEST)
        if model.detail is None:
            return
        monitor.advance(note="solving for the finer grid")
        fine, known = model.detail.levels, self._known_cells(model, data, monitor)
        smoother = Smoother(coarse.rings[0], self.device, monitor.advance)
        subdivision = Subdivision(coarse, fine, self.device, monitor.advance) if self.grid.means else None
        for output, (column, start) in enumerate(zip(model.cell_values(), model.cell_values(fine), strict=True)):
            chosen, floor = priors[output], fit.survey.floors[output]
            if "upsampling" not in chosen:
                chosen["upsampling"] = choose_prior(smoother, column, known[output], noisy=False)
            if subdivision is not None:
                values = subdivision.solve(start, column, chosen["upsampling"], floor)
            else:
                assert isinstance(coarse, EquirectLevels) and isinstance(fine, EquirectLevels)
                values = between_points(coarse, fine, column, chosen["upsampling"]).clamp_(min=floor)
            model.detail.table[:, output] = values - start

    def round(self, model: PyramidModel, precision: str) -> None:
        """The finest grid, whose values are the smallest, first takes up what the rounding of all else has changed."""
        wanted, direct = model.cell_values(), model.finest[:, : model.outputs]
        exact = direct.clone()
        super().round(model, precision)
        direct.copy_(exact)
        model.set_cell_values(wanted, model.cell_values())
        super().round(model, precision)

    def _reaches_every_cell(self, survey: Survey) -> bool:
        """Whether that is certain without looking."""
        if not isinstance(self.grid, Healpix) or min(survey.counts) < self.grid.size:
            return False
        levels = self.architecture.levels
        return matches(levels, self.grid) or levels.spacing >= 1.1 * self.grid.spacing

    def _known_cells(self, model: PyramidModel, data: NormalisedFeed, monitor: Monitor) -> Tensor:
        """Return which cells of the finest level the valid pixels reach, [outputs, cells]."""
        finest = LevelFit(model, model.pyramid.levels - 1, self.settings.deterministic, monitor.advance)
        for tiles in data.parts():
            finest.weigh(tiles)
        return (finest.weights[finest.rows] > REACHED / finest.unit).T.contiguous()

    def _fit_points(self, model: PyramidModel, data: NormalisedFeed, floors: Sequence[float], monitor: Monitor) -> None:
        monitor.advance(note="solving for the cells between the points")
        batches = (batch for part in data.parts() for batch in part.batches(model.batch_size))
        pieces = [(*directions(batch.pixels), batch.values.clone()) for batch in batches]
        theta, phi, targets = (torch.cat(column, -1) for column in zip(*pieces, strict=True))
        values = [
            fit_to_points(self.architecture.levels, Directions(theta, phi), row, monitor.advance).clamp_(min=floor)
            for row, floor in zip(targets, floors, strict=True)
        ]
        model.set_cell_values(torch.stack(values), model.cell_values())


class LevelFit:
    """Fits one level to what the coarser ones leave, on one or several parts of a map in turn.

    A sweep adds to each cell the interpolation-weighted mean of the residual around it (a Jacobi step).
    """

    def __init__(self, model: PyramidModel | DirectGrid, level: int, deterministic: bool, advance: Advance) -> None:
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

    @property
    def unit(self) -> float:
        return 1.0 if self._dtype.is_floating_point else FIXED_POINT_UNIT

    def _batches(self, tiles: Tiles) -> Iterator[Batch]:
        for batch in tiles.batches(self._model.backend.batch_size):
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


def _finest_and_detail(source: Source, settings: Settings) -> tuple[Levels, Levels | None]:
    if settings.upsample == 1:
        return finest_level(source, settings), None
    grid, finest = source.info.grid, finest_level(source, replace(settings, nside_grid=None, grid_rows=None))
    if not matches(finest, grid):
        raise InputError(
            f"--upsample needs a map on a grid and the model that matches it, not {settings.model} on {grid}"
        )
    detail = finest.finer(settings.upsample, means=grid.means)
    asked = settings.nside_grid or settings.grid_rows
    if asked and not math.isclose(finest_level(source, settings).spacing, detail.spacing, rel_tol=0.02):
        raise InputError(
            f"--upsample {settings.upsample} sets the finest grid itself, and not to {asked}: leave that out"
        )
    return finest, detail
