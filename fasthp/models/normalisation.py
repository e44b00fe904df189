"""The change between a map's own unit and the model's."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Normalisation:
    """A value is `mean + scale * output`, for each column. A constant column has a scale of 0."""

    means: tuple[float, ...]
    scales: tuple[float, ...]

    def apply(self, values: np.ndarray, out: np.ndarray) -> None:
        """Write normalised `values` [columns, ...] to `out`, through float64, which holds any unit."""
        for column, target, mean, scale in zip(values, out, self.means, self.scales, strict=True):
            np.divide(np.subtract(column, mean, dtype=np.float64), scale or 1.0, out=target, casting="same_kind")

    def undo(self, outputs: Tensor) -> Tensor:
        """Return `outputs` [columns, n] in the map's unit, as float64."""
        columns = zip(outputs.double(), self.means, self.scales, strict=True)
        return torch.stack([column * scale + mean for column, mean, scale in columns])
