"""The change between a map's own unit and the model's."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Normalisation:
    """A value is `mean + scale * output`, for each column. A constant column has a scale of 0."""

    means: tuple[float, ...]
    scales: tuple[float, ...]

    def apply(self, values: Tensor) -> None:
        """Normalise `values` [columns, ...] in place, through float64, which holds any unit."""
        for column, mean, scale in zip(values, self.means, self.scales, strict=True):
            column.copy_(column.double().sub_(mean).div_(scale or 1.0))

    def undo(self, outputs: Tensor) -> Tensor:
        """Return `outputs` [columns, n] in the map's unit, as float64."""
        columns = zip(outputs.double(), self.means, self.scales, strict=True)
        return torch.stack([column * scale + mean for column, mean, scale in columns])
