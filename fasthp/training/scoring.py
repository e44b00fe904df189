"""Errors of a model on a map."""

from collections.abc import Iterable

import torch

from fasthp.models.model import Model
from fasthp.progress import Progress
from fasthp.training.tiles import Tiles


def squared_errors(model: Model, parts: Iterable[Tiles], bar: Progress | None = None) -> torch.Tensor:
    """Return [2, columns]: the summed squared error in normalised units, and the number of valid pixels."""
    totals = torch.zeros((2, model.network.outputs), dtype=torch.float64, device=model.device)
    for tiles in parts:
        for points, values in tiles.batches(model):
            valid = values == values
            totals[0] += model.predict(points).sub_(values).where(valid, 0.0).square_().sum(1)
            totals[1] += valid.sum(1)
            if bar is not None:
                bar.advance(points.size)
    return totals
