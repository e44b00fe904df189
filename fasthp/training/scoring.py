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
    totals = []
    for tiles in parts:
        for places, time, values in tiles.batches():
            errors = model.predict(places, time, detail=False).sub_(values)
            if to_columns is not None:
                errors = to_columns(errors, places)
            valid, areas = (values == values)[: len(errors)], places.areas()
            squares = errors.where(valid, 0.0).square_()
            sums = (
                (squares.sum(1), valid.sum(1))
                if areas is None
                else (squares @ areas.to(squares), (valid * areas).sum(1))
            )
            totals.append(torch.stack([total.double() for total in sums]))
            if bar is not None:
                bar.advance(places.size)
    return torch.stack(totals).sum(0)
