"""Batches, as a pure function of the seed and the step.

A window is cut into as many equal runs as a batch has tiles, and a batch takes one tile from each run.
Every tile is equally likely, a pass takes each once, and a batch comes out sorted, which the kernels like.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fasthp.io.source import TILE
from fasthp.training.feed import Window
from fasthp.training.tiles import Batch, Tiles


class Sampler:
    """Draws from a feed's store. Its tensors stay in place, so that a CUDA graph can replay `draw`."""

    def __init__(self, store: Tiles, capacity: int, tile: int, batch_size: int) -> None:
        """`capacity` is the largest window, in the store's tiles. `tile` and `batch_size` count pixels."""
        self.store, self.tile = store, min(tile, 1 << batch_size.bit_length() - 1)
        self._split = TILE // self.tile
        count = min(batch_size // self.tile, capacity * self._split)
        self.steps = -(-capacity * self._split // count)  # in a pass
        self.batch_size = count * self.tile
        self._runs = torch.arange(count + 1, device=store.ids.device)
        self._edges, self._places, self._shifts = (
            self._runs.new_zeros(size, dtype=torch.int32) for size in (count + 1, count, len(store.ids))
        )
        # Each run is walked from a random place, in strides that reach every tile and keep neighbours apart.
        self._stride = next(k for k in itertools.count(int(0.38 * self.steps) + 1) if math.gcd(k, self.steps) == 1)

    def shuffle(self, window: Window, key: Sequence[int], done: int = 0) -> None:
        """Begin the pass over `window` that `key` seeds, after its first `done` steps. Past its end it repeats."""
        start, stop, device = window.start * self._split, window.stop * self._split, self._runs.device
        self._edges.copy_(start + self._runs * (stop - start) // len(self._places))
        if self._split > 1:  # from a place in the store to a place in the map
            self._shifts.copy_((self.store.ids - torch.arange(len(self._shifts), device=device)) * self._split)
        generator = torch.Generator(device).manual_seed(int(np.random.default_rng(key).integers(2**63)))
        self._places.random_(self.steps, generator=generator).add_(done * self._stride % self.steps)

    def draw(self) -> tuple[Tensor, Tensor]:
        """Return the next batch: its tile numbers, in tiles of `self.tile` pixels, and its targets [columns, n]."""
        ids, values = self.store.ids, self.store.values
        slots = self._edges[:-1] + self._places.add_(self._stride).remainder_(self.steps)
        slots = slots.where(slots < self._edges[1:], len(ids) * self._split - 1)  # a run that is short gets padding
        tiles = ids[slots] if self._split == 1 else (self._shifts[slots // self._split] + slots).long()
        return tiles, values.view(len(values), -1, self.tile)[:, slots].flatten(1).float()

    def batch(self) -> Batch:
        """As `draw`, in the form that a model takes."""
        tiles, targets = self.draw()
        return self.store.batch(tiles, self.tile, targets, self.steps)
