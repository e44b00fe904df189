"""The direct method, for grids finer than the data: a feature of every level goes to each output.

Those features are started by least squares, level by level, and a prior sets the cells that no pixel reaches.
"""

from fasthp.fitting.feed import NormalisedFeed, Tiles
from fasthp.fitting.methods import (
    FLOAT,
    QUICK,
    THOROUGH,
    ChosenPriors,
    Designs,
    LevelFit,
    MapFit,
    PyramidMethod,
    fill_cells,
    pyramid_designs,
    smoothing_bytes,
)
from fasthp.fitting.observers import Monitor
from fasthp.fitting.recipe import Recipe
from fasthp.fitting.settings import Settings, finest_level, spacing
from fasthp.io.source import Source
from fasthp.kernels.operands import MAX_FEATURES, Adam
from fasthp.models.pyramid import PyramidModel
from fasthp.sphere.grids import TILE


class DirectMethod(PyramidMethod):
    @classmethod
    def designs(cls, source: Source, settings: Settings, budget: int | None) -> Designs:
        spare = budget is None and source.info.steps == 1  # a feature that only the network reads
        features = settings.features or min(len(source.info.columns) + spare, MAX_FEATURES)
        return pyramid_designs(source, settings, budget, finest_level(source, settings), features=features, skip=True)

    @property
    def overview_factor(self) -> int:
        return self.overview_factor_for(self.architecture.levels)

    def recipe(self, pixels: int) -> Recipe:
        # After the start the problem is nearly quadratic, and a tile brings most of a cell's pixels at once.
        # So the grid needs no momentum, and an epsilon of a typical gradient keeps the few pixels
        # that a tile gives to the cells on its border from moving them as far.
        rate = self.settings.lr or 0.007
        grid, network = Adam(rate, 0.0, 0.9, 1.0), Adam(rate, 0.9, 0.99)
        batch_size = self.batch_size(pixels, self.largest_batch(1 << 17))
        return Recipe(TILE, batch_size, grid, network, relative=True, repeats=4 if self.settings.epochs else 2)

    def working_bytes(self, pixels: int) -> int:
        shape = self.architecture
        fixed_point = self.settings.deterministic and self.device.type == "cuda"
        overview = pixels // self.overview_factor
        starting = FLOAT * shape.outputs * (3 * (1 + fixed_point) * shape.rows + overview)
        smoothing = smoothing_bytes(shape.levels, shape.outputs)
        return max(super().working_bytes(pixels), FLOAT * shape.parameters + max(starting, smoothing))

    def start(self, fit: MapFit[PyramidModel], overview: Tiles, data: NormalisedFeed, monitor: Monitor) -> None:
        levels, deterministic = self.architecture.levels, self.settings.deterministic
        for level in range(len(levels) - 1):
            # What a coarse level leaves, the next takes up: only those near the data's resolution need care.
            near = 0.501 < levels.only(slice(level, level + 1)).spacing / spacing(overview.grid) < 2.001
            LevelFit(fit.model, level, deterministic, monitor.advance).sweep(overview, THOROUGH if near else QUICK)
        finest = LevelFit(fit.model, len(levels) - 1, deterministic, monitor.advance)
        for tiles in data.parts():
            finest.sweep(tiles, THOROUGH)

    def smooth(self, fit: MapFit[PyramidModel], data: NormalisedFeed, priors: ChosenPriors, monitor: Monitor) -> None:
        model = fit.model
        finest = LevelFit(model, model.pyramid.levels - 1, self.settings.deterministic, monitor.advance)
        for tiles in data.parts():
            finest.weigh(tiles)
        if not (known := finest.known()).all():
            current = model.cell_values()
            model.set_cell_values(fill_cells(self.architecture.levels, current, known, fit, priors, monitor), current)

    def round(self, fit: MapFit[PyramidModel], data: NormalisedFeed, precision: str, monitor: Monitor) -> None:
        """The finest grid, whose values are the smallest, first takes up what the rounding of all else has changed."""
        model = fit.model
        wanted, direct = model.cell_values(), model.finest[:, : model.outputs]
        exact = direct.clone()
        model.load(model.unpack(model.pack(precision), precision).tensors())
        direct.copy_(exact)
        model.set_cell_values(wanted, model.cell_values())
        super().round(fit, data, precision, monitor)
