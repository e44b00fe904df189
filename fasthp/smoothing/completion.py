"""After training: give a model the smoothest values where it saw no data."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fasthp.kernels.operands import Directions
from fasthp.models.direct import DirectGrid
from fasthp.models.model import Model
from fasthp.smoothing.cells import cell_values, set_cell_values
from fasthp.smoothing.gaps import fill_gaps
from fasthp.smoothing.points import PointFit
from fasthp.smoothing.prior import Prior, Smoother
from fasthp.smoothing.selection import choose_prior
from fasthp.smoothing.steering import steered
from fasthp.smoothing.subdivision import Subdivision
from fasthp.sphere.levels import EquirectLevels, Levels

FEW_GAPS = 2  # such as a grid's two poles, which are not worth choosing a prior for
FINEST = slice(-1, None)


class Completion:
    """Chooses each output's prior once, so that the steps of a series share them."""

    def __init__(self) -> None:
        self.priors: dict[tuple[int, bool], Prior] = {}  # by output, and whether it allows for noise

    def fill(self, model: Model, known: Tensor, floors: Sequence[float]) -> None:
        """Fill the finest cells that are not `known` [outputs, cells], with nothing below each output's floor."""
        smoother, current = Smoother(model.pyramid.rings[-1], model.device), cell_values(model)
        values = current.clone()
        for output, (column, has_data, floor) in enumerate(zip(values, known, floors, strict=True)):
            gaps = int((~has_data).sum())
            if 0 < gaps < len(column):
                prior = self._prior(model, output, column, has_data, noisy=True) if gaps > FEW_GAPS else Prior()
                column.copy_(column.where(has_data, fill_gaps(smoother, column, has_data, prior).clamp_(min=floor)))
        set_cell_values(model, values, current)

    def fit_points(self, model: Model, points: Directions, targets: Tensor, floors: Sequence[float]) -> None:
        """Fit the finest grid to `targets` [outputs, n], which are NaN where missing."""
        current = cell_values(model)
        values = current.clone()
        for column, wanted, floor in zip(values, targets, floors, strict=True):
            fit = PointFit(model.architecture.levels.only(FINEST), points, wanted)
            column.copy_(fit.solve(column, fit.choose_prior()).clamp_(min=floor))
        set_cell_values(model, values, current)

    def upsample(self, model: Model, fine: Levels, known: Tensor, floors: Sequence[float], *, means: bool) -> None:
        """Add the grid `fine`. The model's finest cells are the map's pixels: their `means`, or else points."""
        coarse = model.architecture.levels.only(FINEST)
        subdivision = Subdivision(coarse, fine, model.device) if means else None
        detail = DirectGrid(fine, model.outputs, model.device)
        for output, (column, start) in enumerate(zip(cell_values(model), cell_values(model, fine), strict=True)):
            prior = self._prior(model, output, column, known[output], noisy=False)
            if subdivision is not None:
                values = subdivision.solve(start, column, prior, floors[output])
            else:
                assert isinstance(coarse, EquirectLevels) and isinstance(fine, EquirectLevels)
                values = _between_points(coarse, fine, column, prior).clamp_(min=floors[output])
            detail.table[:, output] = values - start
        model.architecture, model.detail = replace(model.architecture, detail=fine), detail

    def _prior(self, model: Model, output: int, values: Tensor, known: Tensor, *, noisy: bool) -> Prior:
        if (output, noisy) not in self.priors:
            self.priors[output, noisy] = choose_prior(model.pyramid.rings[-1], values, known, noisy=noisy)
        return self.priors[output, noisy]


def _between_points(coarse: EquirectLevels, fine: EquirectLevels, cells: Tensor, prior: Prior) -> Tensor:
    """A level's cells are a pole, the rows between and a pole. A row that lies at a pole is that one cell."""
    (rows, columns), inner = coarse.shapes[0], cells[1:-1].view(-1, coarse.shapes[0][1])
    north, south = (bool(abs(lat) > 90 - 1e-8) for lat in (coarse.lats[0], coarse.lats[-1]))
    image = torch.cat([cells[:1].expand(int(north), columns), inner, cells[-1:].expand(int(south), columns)])
    assert len(image) == rows
    image = steered(image, fine.shapes[0][1] // columns, prior, poles=(north, south))
    return torch.cat([cells[:1], image[int(north) : len(image) - south].flatten(), cells[-1:]])
