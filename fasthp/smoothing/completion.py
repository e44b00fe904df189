"""After training: give a model the smoothest values where it saw no data."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fasthp.kernels.operands import Directions
from fasthp.models.direct import DirectGrid
from fasthp.models.model import Model
from fasthp.smoothing.cells import cell_values, set_cell_values
from fasthp.smoothing.gaps import GapFiller
from fasthp.smoothing.points import fit_to_points
from fasthp.smoothing.prior import Prior, Smoother
from fasthp.smoothing.selection import choose_prior
from fasthp.smoothing.steering import steered
from fasthp.smoothing.subdivision import Subdivision
from fasthp.sphere.levels import EquirectLevels, Levels

FINEST = slice(-1, None)


class Completion:
    """Chooses each output's priors once, so that the steps of a series share them."""

    def __init__(self) -> None:
        self._fillers: dict[int, GapFiller] = defaultdict(GapFiller)
        self._upsampling: dict[int, Prior] = {}

    def fill(self, model: Model, known: Tensor, floors: Sequence[float]) -> None:
        """Fill the finest cells that are not `known` [outputs, cells], with nothing below each output's floor."""
        smoother, current = Smoother(model.pyramid.rings[-1], model.device), cell_values(model)
        values = current.clone()
        for output, (column, has_data, floor) in enumerate(zip(values, known, floors, strict=True)):
            if has_data.any() and not has_data.all():
                column.copy_(
                    column.where(has_data, self._fillers[output](smoother, column, has_data).clamp_(min=floor))
                )
        set_cell_values(model, values, current)

    def fit_points(self, model: Model, points: Directions, targets: Tensor, floors: Sequence[float]) -> None:
        """Fit the finest grid to `targets` [outputs, n], which are NaN where missing."""
        columns = zip(targets, floors, strict=True)
        values = [fit_to_points(model.architecture.levels, points, row).clamp_(min=floor) for row, floor in columns]
        set_cell_values(model, torch.stack(values), cell_values(model))

    def upsample(self, model: Model, fine: Levels, known: Tensor, floors: Sequence[float], *, means: bool) -> None:
        """Add the grid `fine`. The model's finest cells are the map's pixels: their `means`, or else points."""
        coarse = model.architecture.levels.only(FINEST)
        subdivision = Subdivision(coarse, fine, model.device) if means else None
        detail = DirectGrid(fine, model.outputs, model.device)
        for output, (column, start) in enumerate(zip(cell_values(model), cell_values(model, fine), strict=True)):
            if output not in self._upsampling:
                self._upsampling[output] = choose_prior(coarse.rings[0], column, known[output], noisy=False)
            prior = self._upsampling[output]
            if subdivision is not None:
                values = subdivision.solve(start, column, prior, floors[output])
            else:
                assert isinstance(coarse, EquirectLevels) and isinstance(fine, EquirectLevels)
                values = _between_points(coarse, fine, column, prior).clamp_(min=floors[output])
            detail.table[:, output] = values - start
        model.architecture, model.detail = replace(model.architecture, detail=fine), detail


def _between_points(coarse: EquirectLevels, fine: EquirectLevels, cells: Tensor, prior: Prior) -> Tensor:
    """A level's cells are a pole, the rows between and a pole. A row that lies at a pole is that one cell."""
    (rows, columns), inner = coarse.shapes[0], cells[1:-1].view(-1, coarse.shapes[0][1])
    north, south = (bool(abs(lat) > 90 - 1e-8) for lat in (coarse.lats[0], coarse.lats[-1]))
    image = torch.cat([cells[:1].expand(int(north), columns), inner, cells[-1:].expand(int(south), columns)])
    assert len(image) == rows
    image = steered(image, fine.shapes[0][1] // columns, prior, poles=(north, south))
    return torch.cat([cells[:1], image[int(north) : len(image) - south].flatten(), cells[-1:]])
