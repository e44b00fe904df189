"""Normalised map values on the device."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from fasthp.kernels.operands import Pixels
from fasthp.models.model import Model


class Tiles(NamedTuple):
    """Tile i holds the pixels from `ids[i] * size` of a map at `nside`."""

    ids: Tensor  # [tiles] int64
    values: Tensor  # [columns, tiles, size] float32, NaN where missing
    nside: int
    nest: bool

    def part(self, start: int, stop: int) -> "Tiles":
        return self._replace(ids=self.ids[start:stop], values=self.values[:, start:stop])

    def batches(self, model: Model) -> Iterator[tuple[Pixels, Tensor]]:
        """Yield every pixel in order, with its values [columns, n]."""
        size = self.values.shape[2]
        count = model.backend.batch_size // size
        for ids, values in zip(self.ids.split(count), self.values.split(count, 1), strict=True):
            yield model.pyramid.pixels(self.nside, ids, size, nest=self.nest), values.flatten(1)
