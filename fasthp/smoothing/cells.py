"""A model's values at the cells of one grid."""

import torch
from torch import Tensor

from fasthp.io.source import TILE, tile_count
from fasthp.models.model import Model
from fasthp.ops.places import Places, Where
from fasthp.ops.pyramid import pyramid_of
from fasthp.sphere.grids import Healpix
from fasthp.sphere.levels import HealpixLevels, Levels


def cell_values(model: Model, levels: Levels | None = None) -> Tensor:
    """Return the outputs [outputs, cells] at the finest cells of `levels`, by default the model's own."""
    levels = model.architecture.levels if levels is None else levels
    count, size = levels.rings[-1].cells, model.backend.batch_size
    values = model.table.new_empty((model.outputs, count))
    for start, out in zip(range(0, count, size), values.split(size, 1), strict=True):
        out.copy_(model.predict(_run_of_cells(levels, start, start + out.shape[1], model.device))[:, : out.shape[1]])
    return values


def set_cell_values(model: Model, values: Tensor, current: Tensor) -> None:
    """Change the finest level's direct features so that `cell_values` goes from `current` to `values`."""
    direct = model.grid[model.pyramid.offsets[-2] :, : model.outputs]
    direct += (values - current).T
    # The network reads those features too, so its share has moved a little.
    for cells in (values != current).any(0).nonzero()[:, 0].split(model.backend.batch_size):
        direct[cells] += (values[:, cells] - model.predict(model.pyramid.centres(-1, cells))).T


def _run_of_cells(levels: Levels, start: int, stop: int, device: torch.device) -> Where:
    if isinstance(levels, HealpixLevels) and levels.region is None:
        tiles = torch.arange(start // TILE, tile_count(stop), device=device)
        return Places(Healpix(levels.nsides[-1]), tiles, TILE, ring_order=True)
    return pyramid_of(levels, device).centres(-1, torch.arange(start, stop, device=device))
