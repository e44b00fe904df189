"""Map values on the device."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from fasthp.kernels.operands import Pixels
from fasthp.models.model import Model
from fasthp.ops.backend import backend_for


class Tiles(NamedTuple):
    """Tile i holds the pixels from `ids[i] * size` of a map at `nside`."""

    ids: Tensor  # [tiles] int64
    values: Tensor  # [columns, tiles, size], float32 or float64, NaN where missing
    nside: int
    nest: bool

    def part(self, start: int, stop: int) -> "Tiles":
        return self._replace(ids=self.ids[start:stop], values=self.values[:, start:stop])

    def pieces(self) -> Iterator["Tiles"]:
        """Yield views of a size that suits the device."""
        count = backend_for(self.ids.device).batch_size // self.values.shape[2]
        return (self.part(start, start + count) for start in range(0, len(self.ids), count))

    def batches(self, model: Model) -> Iterator[tuple[Pixels, Tensor]]:
        """Yield every pixel in order, with its values [columns, n] as float32."""
        for ids, values, nside, nest in self.pieces():
            yield model.pyramid.pixels(nside, ids, values.shape[2], nest=nest), values.flatten(1).float()
