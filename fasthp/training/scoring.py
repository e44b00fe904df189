"""Errors of a model on a map."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from fasthp.models.base import BaseModel
from fasthp.ops.places import Places
from fasthp.progress import Progress
from fasthp.training.tiles import Tiles

ToColumns = Callable[[Tensor, Places], Tensor]  # from the errors of a model's outputs to those of a map's columns


def squared_errors(
    model: BaseModel, parts: Iterable[Tiles], bar: Progress | None = None, to_columns: ToColumns | None = None
) -> Tensor:
    """Return [2, columns]: area times squared error, in normalised units, and area, summed over the valid pixels."""
    totals = torch.zeros((2, model.network.outputs), dtype=torch.float64, device=model.device)
    for tiles in parts:
        for places, time, values in tiles.batches():
            errors = model.predict(places, time, detail=False).sub_(values)
            if to_columns is not None:
                errors = to_columns(errors, places)
                totals = totals[:, : len(errors)]
            valid, areas = (values == values)[: len(errors)], places.areas()
            squares = errors.where(valid, 0.0).square_()
            totals[0] += (squares if areas is None else squares.mul_(areas)).sum(1)
            totals[1] += (valid if areas is None else valid * areas).sum(1)
            if bar is not None:
                bar.advance(places.size)
    return totals
