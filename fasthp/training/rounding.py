"""Rounding a trained model to the precision in which it is stored."""

from fasthp.models.base import BaseModel
from fasthp.models.model import Model
from fasthp.models.precision import pack, unpack
from fasthp.smoothing.cells import cell_values, set_cell_values


def round_model(model: BaseModel, precision: str) -> None:
    """The finest grid, whose values are the smallest, first takes up what the rounding of all else has changed."""
    if precision == "float32":
        return
    if isinstance(model, Model) and model.architecture.skip:
        wanted, finest = cell_values(model), model.grid[model.pyramid.offsets[-2] :]
        exact = finest[:, : model.outputs].clone()
        _round(model, precision)
        finest[:, : model.outputs] = exact
        set_cell_values(model, wanted, cell_values(model))
    _round(model, precision)


def _round(model: BaseModel, precision: str) -> None:
    model.load(unpack(pack(model.tensors(), model.architecture, precision), model.architecture))
