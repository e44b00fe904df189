"""Map values on the device."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from fasthp.io.source import TILE, tile_count
from fasthp.ops.backend import backend_for
from fasthp.ops.places import Places
from fasthp.sphere.grids import Grid


class Batch(NamedTuple):
    places: Places
    time: Tensor | None  # [n], as a timed model reads it
    values: Tensor  # [columns, n] float32


class Tiles(NamedTuple):
    """Tile i holds the pixels from `ids[i] * size` of a map on `grid`, or of its steps in turn, each in whole tiles."""

    ids: Tensor  # [tiles] int64
    values: Tensor  # [columns, tiles, size], float32 or float64, NaN where missing
    grid: Grid
    times: Tensor | None = None  # [steps]

    def part(self, start: int, stop: int) -> "Tiles":
        return self._replace(ids=self.ids[start:stop], values=self.values[:, start:stop])

    def pieces(self) -> Iterator["Tiles"]:
        """Yield views of a size that suits the device."""
        count = backend_for(self.ids.device).batch_size // self.values.shape[2]
        return (self.part(start, start + count) for start in range(0, len(self.ids), count))

    def batches(self) -> Iterator[Batch]:
        """Yield every pixel in order."""
        for piece in self.pieces():
            yield self.batch(piece.ids, piece.values.shape[2], piece.values.flatten(1).float())

    def batch(self, ids: Tensor, size: int, values: Tensor, stride: float = 1.0) -> Batch:
        """Describe tiles of `size` pixels."""
        if self.times is None:
            return Batch(Places(self.grid, ids, size, stride), None, values)
        in_a_step = tile_count(self.grid.size) * TILE // size
        time = self.times[ids // in_a_step, None].expand(-1, size).flatten()
        return Batch(Places(self.grid, ids % in_a_step, size, stride), time, values)
