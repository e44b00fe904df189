"""The pyramid start: least squares, level by level, on the features that skip the network.

A sweep adds to each cell the interpolation-weighted mean of the residual around it (a Jacobi step).
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from fasthp.kernels.operands import FIXED_POINT_UNIT, Points
from fasthp.models.direct import DirectGrid
from fasthp.models.model import Model
from fasthp.models.network_model import NetworkModel
from fasthp.ops.backend import large_zeros
from fasthp.training.resolution import spacing
from fasthp.training.tiles import Tiles

# A sweep with factor f removes the part of the error whose eigenvalue is 1 / f. Those of bilinear
# interpolation run from 1 down to 1/9, and are all 1 where the grid's cells are the map's pixels.
# Larger factors fit the known pixels a little better and the hidden ones worse.
THOROUGH = (1.0, 1.5, 2.2)
QUICK = (1.0,)
SMALLEST_WEIGHT = 1e-6
REACHED = 1e-2  # a weight from which a cell counts as known


def start_coarse_levels(model: Model, overview: Tiles, *, deterministic: bool) -> None:
    levels = model.architecture.levels
    for level in range(len(levels) - 1):
        # What a coarse level leaves, the next takes up: only those near the data's resolution need care.
        near = 0.501 < levels.only(slice(level, level + 1)).spacing / spacing(overview.grid) < 2.001
        LevelFit(model, level, deterministic=deterministic).sweep(overview, THOROUGH if near else QUICK)


def start_context(model: NetworkModel, overview: Tiles, *, deterministic: bool) -> None:
    if model.context is not None:
        LevelFit(model.context, 0, deterministic=deterministic).sweep(overview, 2 * THOROUGH)


def cells_with_data(model: Model, parts: Iterable[Tiles], *, deterministic: bool) -> Tensor:
    """Return which cells of the finest level the valid pixels reach, [outputs, cells]."""
    finest = LevelFit(model, model.pyramid.levels - 1, deterministic=deterministic)
    for tiles in parts:
        finest.weigh(tiles)
    return (finest.weights[finest.rows] > REACHED / finest.unit).T.contiguous()


class LevelFit:
    """Fits one level to what the coarser ones leave, on one or several parts of a map in turn."""

    def __init__(self, model: Model | DirectGrid, level: int, *, deterministic: bool) -> None:
        self._model, self._level = model, level
        self.rows = slice(*model.pyramid.offsets[level : level + 2])
        self._dtype = model.backend.ordered_dtype if deterministic else torch.float32
        # Kept between parts, so that a cell on a border heeds the pixels of both sides.
        self.weights = self._zeros()

    def weigh(self, tiles: Tiles) -> None:
        for places, _, values in tiles.batches():
            self._scatter(self.weights, self._model.pyramid.points(places), (values == values).float().contiguous())

    def sweep(self, tiles: Tiles, factors: Sequence[float]) -> None:
        model = self._model
        self.weigh(tiles)
        divisor = self.weights[self.rows].float().clamp(min=SMALLEST_WEIGHT / self.unit)
        totals = self._zeros()
        for factor in factors:
            for places, _, values in tiles.batches():
                points = model.pyramid.points(places)
                self._scatter(totals, points, self._residuals(points, values).nan_to_num_(0.0))
            features = model.table[self.rows, : model.outputs]
            features.addcdiv_(totals[self.rows].float(), divisor, value=factor)
            totals[self.rows] = 0

    @property
    def unit(self) -> float:
        return 1.0 if self._dtype.is_floating_point else FIXED_POINT_UNIT

    def _scatter(self, table: Tensor, points: Points, values: Tensor) -> None:
        own = self._model.pyramid.stencils.levels(self._level, self._level + 1)
        self._model.backend.scatter(table, own, points, None, values)

    def _residuals(self, points: Points, values: Tensor) -> Tensor:
        model, sums = self._model, values.new_empty(values.shape)
        model.backend.lookup(model.table, model.pyramid.stencils.levels(0, self._level + 1), points, None, sums)
        return torch.sub(values, sums, out=sums)

    def _zeros(self) -> Tensor:
        return large_zeros((self.rows.stop, self._model.outputs), self._dtype, self._model.device)
