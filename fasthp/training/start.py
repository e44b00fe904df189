"""The pyramid start: least squares, level by level, on the features that skip the network.

A sweep adds to each cell the interpolation-weighted mean of the residual around it (a Jacobi step).
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fasthp.kernels.operands import FIXED_POINT_UNIT, Pixels
from fasthp.models.model import Model
from fasthp.ops.backend import large_zeros
from fasthp.training.tiles import Tiles

# A sweep with factor f removes the part of the error whose eigenvalue is 1 / f. Those of bilinear
# interpolation run from 1 down to 1/9, and are all 1 where the grid's cells are the map's pixels.
# Larger factors fit the known pixels a little better and the hidden ones worse.
THOROUGH = (1.0, 1.5, 2.2)
QUICK = (1.0,)
SMALLEST_WEIGHT = 1e-6


def start_coarse_levels(model: Model, overview: Tiles, *, deterministic: bool) -> None:
    for level, nside in enumerate(model.architecture.nsides[:-1]):
        # What a coarse level leaves, the next takes up: only those near the data's resolution need care.
        near = overview.nside <= 2 * nside < 4 * overview.nside
        LevelFit(model, level, deterministic=deterministic).sweep(overview, THOROUGH if near else QUICK)


class LevelFit:
    """Fits one level to what the coarser ones leave, on one or several parts of a map in turn."""

    def __init__(self, model: Model, level: int, *, deterministic: bool) -> None:
        self._model, self._level = model, level
        self._rows = slice(*model.pyramid.offsets[level : level + 2])
        self._dtype = model.backend.ordered_dtype if deterministic else torch.float32
        # Kept between parts, so that a cell on a border heeds the pixels of both sides.
        self.weights = self._zeros()

    def sweep(self, tiles: Tiles, factors: Sequence[float]) -> None:
        model, own = self._model, self._model.pyramid.stencils.levels(self._level, self._level + 1)
        for points, values in tiles.batches(model):
            model.backend.scatter(self.weights, own, points, None, (values == values).float().contiguous())
        divisor = self.weights[self._rows].float().clamp(min=SMALLEST_WEIGHT / self._unit)
        totals = self._zeros()
        for factor in factors:
            for points, values in tiles.batches(model):
                model.backend.scatter(totals, own, points, None, self._residuals(points, values).nan_to_num_(0.0))
            features = model.table[self._rows, : model.network.outputs]
            features.addcdiv_(totals[self._rows].float(), divisor, value=factor)
            totals[self._rows] = 0

    @property
    def _unit(self) -> float:
        return 1.0 if self._dtype.is_floating_point else FIXED_POINT_UNIT

    def _residuals(self, points: Pixels, values: Tensor) -> Tensor:
        model, sums = self._model, values.new_empty(values.shape)
        model.backend.lookup(model.table, model.pyramid.stencils.levels(0, self._level + 1), points, None, sums)
        return torch.sub(values, sums, out=sums)

    def _zeros(self) -> Tensor:
        return large_zeros((self._rows.stop, self._model.network.outputs), self._dtype, self._model.device)
