"""One map, shared among the processes of torch.distributed.

Each rank trains on its own part of the sphere. In a step the ranks sum the gradients of the network and
of the coarsest grids, whose size is fixed. A finer cell is read by one rank alone unless it lies on a
border; border cells are averaged after each round, and all cells are gathered at the end.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from fasthp.io.source import BLOCK_TILES, Source
from fasthp.kernels.operands import AdamState
from fasthp.models.pyramid import TableModel
from fasthp.ops.geometry import Pixels
from fasthp.sphere.grids import TILE

SHARED_ROWS = 1 << 12  # the levels up to Nside 16; within the rows that the optimiser always visits


class Share(Source):
    """One rank's run of a map's tiles. All are equally long, so the last may overlap the one before."""

    def __init__(self, source: Source, rank: int, ranks: int) -> None:
        total = len(source.tiles)
        unit = BLOCK_TILES if total >= 8 * ranks * BLOCK_TILES else 1  # whole chunks are quicker to read
        length = -(-total // (ranks * unit)) * unit
        self._source, self._first = source, min(rank * length, total - length)
        self.info, self.tiles = source.info, source.tiles[self._first : self._first + length]

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._source.read(self._first + start, self._first + stop)

    def read_into(self, start: int, stop: int, out: np.ndarray) -> None:
        self._source.read_into(self._first + start, self._first + stop, out)


class Ranks:
    def __init__(self, model: TableModel, share: Source) -> None:
        """Work out how much of each cell's weight comes from this rank's pixels."""
        weights = model.table.new_zeros((len(model.table), 1), dtype=model.backend.ordered_dtype)
        for tiles in torch.tensor(share.tiles, device=model.device).split(model.backend.batch_size // TILE):
            samples = model.pyramid.samples(Pixels(share.info.grid, tiles, TILE))
            model.backend.scatter(
                weights, model.pyramid.stencils, samples, None, model.table.new_ones((1, samples.size))
            )
        own, self.size = weights.float(), dist.get_world_size()
        total = self.sum(own.clone())
        self._parts = torch.where(total > 0, own / total, float(dist.get_rank() == 0))
        self._border = self.sum((own > 0).int()).flatten().gt(1).nonzero().flatten()

    @staticmethod
    def sum(tensor: Tensor) -> Tensor:
        dist.all_reduce(tensor)
        return tensor

    def largest(self, numbers: Sequence[int]) -> list[int]:
        tensor = torch.tensor(numbers, dtype=torch.int64, device=self._parts.device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def share_gradients(self, grid: AdamState, network: AdamState) -> None:
        self.sum(grid.gradients[:SHARED_ROWS])
        self.sum(network.gradients)

    def average_borders(self, table: Tensor) -> None:
        table[self._border] = self.sum(table[self._border] * self._parts[self._border])

    def gathered(self, table: Tensor) -> Tensor:
        """Return a copy in which every row comes from the rank that trains it. The borders must agree already."""
        merged = self.sum(table * (self._parts == 1))
        merged[self._border] = table[self._border]
        return merged
