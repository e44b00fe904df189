"""The method for many channels under a size limit. It puts them on one grid, and `Rounding` finds what they share."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fasthp.errors import parse_size
from fasthp.fitting.components import Rounding, choose_knee
from fasthp.fitting.feed import NormalisedFeed, Tiles
from fasthp.fitting.methods import FLOAT, QUICK, THOROUGH, Designs, LevelFit, MapFit, Method
from fasthp.fitting.observers import Monitor
from fasthp.fitting.settings import GRID_MODELS, Settings, finest_level
from fasthp.io.meaning import Meaning
from fasthp.io.source import Source
from fasthp.models.model import Architecture
from fasthp.models.pairs import find_pairs
from fasthp.models.shared import (
    CODED,
    MOST_VALUES,
    POLE_UNIT,
    SPINS,
    VALUES_A_WORD,
    WAVES,
    SharedArchitecture,
    SharedModel,
    companded,
    knees_of,
    pole_waves,
    values_of,
)
from fasthp.ops.geometry import Pixels, directions
from fasthp.priors.gaps import first_guess
from fasthp.sphere.grids import TILE, Scattered
from fasthp.sphere.levels import count_cells, matches, one_level_of

FEWEST_CHANNELS = 2
MOST_BITS = 16  # a value: from there on, float16 fits
SHAPING = "preset", "nside_grid", "grid_rows", "levels", "growth", "features", "width", "depth", "precision"
FEWEST_WORDS = 64, 8  # of a stream, and for each channel: enough for the waves at the poles, if all else is zero
CELLS_A_WORD = 32  # at most: with fewer bits, a finer grid would hold nothing
COARSER = 1.1  # from one grid that is tried to the next
TABLES, OPERATORS = 10, 600  # while rounding: copies of the grid, and bytes a cell for the transform and the contexts
READ = 8  # features that the network reads
DEPTH, WIDTHS, WEIGHTS_A_WORD = 2, (8, 64), 0.012  # of the network


class SharedMethod(Method[SharedModel]):
    """It takes a pair as two channels, since a third would cost half as many bits again."""

    architecture: SharedArchitecture

    shareable = True

    @staticmethod
    def suits(source: Source, settings: Settings, meanings: Sequence[Meaning]) -> bool:
        """For resolved settings with a size limit."""
        info, channels = source.info, len(meanings)
        if settings.model not in GRID_MODELS or settings.upsample > 1 or any(vars(settings)[name] for name in SHAPING):
            return False
        if channels < FEWEST_CHANNELS or isinstance(info.grid, Scattered) or "angle" in {m.kind for m in meanings}:
            return False
        finest, bits = finest_level(source, settings), 8 * parse_size(settings.max_size or 0) / info.steps
        values = count_cells(finest) * channels
        # Past its limit, its grid would be coarser than the size allows the decoder's to be.
        return matches(finest, info.grid) and bits < MOST_BITS * values and min(values, 2 * bits) <= MOST_VALUES

    @classmethod
    def designs(cls, source: Source, settings: Settings, budget: int | None) -> Designs:
        assert budget is not None
        finest, outputs = finest_level(source, settings), len(source.info.columns)
        available = budget // source.info.steps // FLOAT - (2 + DEPTH)  # beside the units
        fewest = FEWEST_WORDS[0] + FEWEST_WORDS[1] * outputs

        def design(coarseness: float) -> Architecture:
            words, level, factor = max(int(available / coarseness), fewest), finest, 1.0
            while count_cells(level) > min(CELLS_A_WORD * words, min(VALUES_A_WORD * words, MOST_VALUES) / outputs):
                factor *= COARSER
                level = one_level_of(finest, factor)
            width = int(np.clip(WEIGHTS_A_WORD * words / (outputs + WIDTHS[1] / 2), *WIDTHS))
            return SharedArchitecture(
                level=level, read=min(READ, outputs), words=words, width=width, depth=DEPTH, outputs=outputs
            )

        return design

    @classmethod
    def precisions(cls, settings: Settings) -> Sequence[str]:
        return [CODED]

    def working_bytes(self, pixels: int) -> int:
        """On a GPU, most of it is in fact the host's."""
        return count_cells(self.architecture.level) * (TABLES * FLOAT * self.architecture.outputs + OPERATORS)

    def start(self, fit: MapFit[SharedModel], overview: Tiles, data: NormalisedFeed, monitor: Monitor) -> None:
        """Put each channel, less its waves at the poles, on a feature of its own."""
        model, paired = fit.model, self._paired(data)
        if paired.any():
            model.poles.copy_(self._poles(data) * torch.from_numpy(paired).to(self.device))
        cells = LevelFit(model.grid, 0, self.settings.deterministic, monitor.advance)
        for tiles in data.parts():
            # In place, because the later stages only ask which pixels have values.
            for piece in tiles.pieces() if paired.any() else ():
                waves = pole_waves(directions(Pixels(piece.grid, piece.ids, TILE)))
                piece.values.sub_((model.poles.T @ waves).view(piece.values.shape))
            cells.sweep(tiles, QUICK if matches(self.architecture.level, self.grid) else THOROUGH[:2])

    def round(self, fit: MapFit[SharedModel], data: NormalisedFeed, precision: str, monitor: Monitor) -> None:
        model, shape = fit.model, self.architecture
        cells = LevelFit(model.grid, 0, self.settings.deterministic, monitor.advance)
        for tiles in data.parts():
            cells.weigh(tiles)
        known, values = cells.known(), model.grid.table.T
        given, bits = known.cpu().numpy(), 32 * shape.words / sum(fit.survey.counts, 1)
        knees = np.hstack([choose_knee(row[kept], bits) for row, kept in zip(values.cpu().numpy(), given, strict=True)])
        values = companded(values, knees_of(knees).to(self.device)).contiguous()
        for column, has_data, count in zip(values, known, known.sum(1).tolist(), strict=True):
            if 0 < count < len(column):
                column.copy_(first_guess(shape.level, column, has_data, 0.0, monitor.advance))
        poles = (model.poles / POLE_UNIT).int().cpu().numpy()
        best = Rounding(shape, values.T.cpu().numpy(), given.T, poles, knees, monitor).best(self.settings)
        model.load(values_of(best.codes, best.units, shape))
        stream = np.pad(best.stream, (0, shape.words - len(best.stream))).view(np.int32)
        model.packed = {"stream": torch.from_numpy(stream), "units": torch.tensor(best.units, dtype=torch.float32)}

    @staticmethod
    def _paired(data: NormalisedFeed) -> np.ndarray:
        """Return which waves each output has, [WAVES, outputs]."""
        info = data.feed.info
        paired = np.zeros((2, len(SPINS), 2, len(info.columns)), bool)
        for first, second, kind in find_pairs(info):
            paired[:, int(kind != "wind"), :, [first, second]] = True
        return paired.reshape(WAVES, -1)

    def _poles(self, data: NormalisedFeed) -> Tensor:
        """Return each output's waves, [WAVES, outputs], by least squares on the pixels nearest to the poles."""
        shape = self.architecture
        products, squares = torch.zeros((2, WAVES, shape.outputs), dtype=torch.float32, device=self.device)
        for tiles in data.parts():
            for pixels, _, values in tiles.batches(shape.batch_size(self.device)):
                place = directions(pixels)
                waves, distances = pole_waves(place), place.theta.sin().float() / shape.level.spacing
                weighted = waves * (-8 * distances.square()).exp() * (distances < 2)
                products += weighted @ values.nan_to_num(0.0).T
                squares += (weighted * waves) @ (values == values).float().T
        return (products / (squares + 1e-6) / POLE_UNIT).round() * POLE_UNIT
