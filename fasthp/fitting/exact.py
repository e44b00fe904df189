"""The method for a map's own grid: each pixel goes to its cell, and a prior sets the other cells and any finer grid."""

import math
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from fasthp.errors import InputError
from fasthp.fitting.feed import NormalisedFeed, Tiles
from fasthp.fitting.methods import (
    FLOAT,
    QUICK,
    ChosenPriors,
    Designs,
    LevelFit,
    MapFit,
    Method,
    fill_cells,
    pixels_a_batch,
    smoothing_bytes,
)
from fasthp.fitting.observers import Monitor
from fasthp.fitting.settings import Settings, finest_level, pixels_are_means
from fasthp.io.meaning import accumulations, stated_meanings
from fasthp.io.source import Source
from fasthp.models import PRECISIONS
from fasthp.models.interpolant import Interpolant, InterpolantArchitecture
from fasthp.ops.backend import add_at, backend_for
from fasthp.ops.geometry import Pixels
from fasthp.ops.spline import Spline
from fasthp.priors.gaps import choose_prior
from fasthp.priors.smoothness import Smoother, Taming
from fasthp.priors.upsampling import Subdivision, between_points
from fasthp.sphere.grids import TILE, Healpix
from fasthp.sphere.levels import EquirectLevels, HealpixLevels, Levels, count_cells, matches

FEWEST_BITS = 5  # under a size limit; with fewer, a coarser grid and a network do better
FINDING_PARENTS = 160  # bytes for each fine cell of a batch, in float64 directions


class ExactMethod(Method[Interpolant]):
    architecture: InterpolantArchitecture

    shareable, local, exact = True, True, True

    @classmethod
    def designs(cls, source: Source, settings: Settings, budget: int | None) -> Designs:
        level, detail = _level_and_detail(source, settings)
        meanings = stated_meanings(source.info)
        linear = tuple(accumulations(meanings))
        return lambda _: InterpolantArchitecture(level=level, detail=detail, linear=linear, outputs=len(meanings))

    @classmethod
    def precisions(cls, settings: Settings) -> Sequence[str]:
        fixed = settings.nside_grid or settings.grid_rows or settings.upsample > 1
        return PRECISIONS if fixed else PRECISIONS[: PRECISIONS.index(f"int{FEWEST_BITS}") + 1]

    def working_bytes(self, pixels: int) -> int:
        shape = self.architecture
        finest = shape.detail or shape.level
        parents = FINDING_PARENTS * min(count_cells(finest), backend_for(self.device).batch_size) * bool(shape.detail)
        return FLOAT * shape.parameters + smoothing_bytes(finest, shape.outputs) + parents

    def start(self, fit: MapFit[Interpolant], overview: Tiles, data: NormalisedFeed, monitor: Monitor) -> None:
        self.place(fit, data, monitor)

    def place(self, fit: MapFit[Interpolant], data: NormalisedFeed, monitor: Monitor) -> None:
        grid, sweeps = fit.model.grids["grid"], None
        for tiles in data.parts():
            if grid.cells_of(Pixels(tiles.grid, tiles.ids[:1], TILE)) is None:
                sweeps = sweeps or LevelFit(grid, 0, self.settings.deterministic, monitor.advance)
                sweeps.sweep(tiles, QUICK)
                continue
            for pixels, _, values in tiles.batches(pixels_a_batch(grid.backend.batch_size, grid.outputs)):
                cells = grid.cells_of(pixels)
                assert cells is not None
                for column, row in zip(grid.table.T, values.nan_to_num(0.0), strict=True):
                    add_at(column, cells, row)  # so that the padding of the last tile changes nothing
                monitor.advance(pixels.size)

    def smooth(self, fit: MapFit[Interpolant], data: NormalisedFeed, priors: ChosenPriors, monitor: Monitor) -> None:
        level, table = self.architecture.level, fit.model.grids["grid"].table
        if isinstance(self.grid, Healpix) and min(fit.survey.counts) == self.grid.size:
            return
        if not (known := self._known(fit, data, monitor)).all():
            table.copy_(fill_cells(level, table.T, known, fit, priors, monitor).T)

    def upsample(self, fit: MapFit[Interpolant], data: NormalisedFeed, priors: ChosenPriors, monitor: Monitor) -> None:
        model, coarse, fine = fit.model, self.architecture.level, self.architecture.detail
        if fine is None:
            return
        monitor.advance(note="solving for the finer grid")
        table, means = model.grids["detail"].table, pixels_are_means(self.grid, self.settings)
        if not means and (isinstance(coarse, HealpixLevels) or coarse.counts):
            spline, size = Spline(coarse, model.grids["grid"].table), model.batch_size
            for out, cells in zip(table.split(size), spline.cells(fine.rings[0], size), strict=True):
                out.copy_(spline.at(cells).T[: len(out)])
            return
        smoother, known = Smoother(coarse.rings[0], self.device, monitor.advance), self._known(fit, data, monitor)
        subdivision = Subdivision(coarse, fine, self.device, monitor.advance) if means else None
        for output, (column, start) in enumerate(zip(model.cell_values(), model.cell_values(fine), strict=True)):
            chosen, bounds = priors[output], fit.bounds[output]
            taming = Taming.of(column, known[output]) if known[output].any() else None
            tamed = column if taming is None else taming.apply(column)
            if "upsampling" not in chosen:
                chosen["upsampling"] = choose_prior(smoother, tamed, known[output], taming, noisy=False)
            if subdivision is not None:
                table[:, output] = subdivision.solve(start, column, chosen["upsampling"], bounds, taming)
            else:
                assert isinstance(coarse, EquirectLevels) and isinstance(fine, EquirectLevels)
                values = between_points(coarse, fine, tamed, chosen["upsampling"])
                table[:, output] = (values if taming is None else taming.undo(values)).clamp_(*bounds)

    def _known(self, fit: MapFit[Interpolant], data: NormalisedFeed, monitor: Monitor) -> Tensor:
        cells = LevelFit(fit.model.grids["grid"], 0, self.settings.deterministic, monitor.advance)
        for tiles in data.parts():
            cells.weigh(tiles)
        return cells.known()


def _level_and_detail(source: Source, settings: Settings) -> tuple[Levels, Levels | None]:
    if settings.upsample == 1:
        return finest_level(source, settings), None
    grid, finest = source.info.grid, finest_level(source, replace(settings, nside_grid=None, grid_rows=None))
    if not matches(finest, grid):
        raise InputError(
            f"--upsample needs a map on a grid and the model that matches it, not {settings.model} on {grid}"
        )
    detail = finest.finer(settings.upsample, means=pixels_are_means(grid, settings))
    asked = settings.nside_grid or settings.grid_rows
    if asked and not math.isclose(finest_level(source, settings).spacing, detail.spacing, rel_tol=0.02):
        raise InputError(
            f"--upsample {settings.upsample} sets the finest grid itself, and not to {asked}: leave that out"
        )
    return finest, detail
