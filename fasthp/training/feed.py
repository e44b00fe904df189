"""Brings a map to the device, whole or a window at a time, while the device works.

Background threads decode blocks into their own pinned buffers and copy them on a side stream,
into the half of the device's store that is not being trained on.
"""

import math
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple, Self

import numpy as np
import torch

from fasthp.io.source import BLOCK_TILES, TILE, Source
from fasthp.models.normalisation import Normalisation
from fasthp.training.phases import phase
from fasthp.training.tiles import Tiles


class Window(NamedTuple):
    """A range of the feed's store."""

    start: int
    stop: int


class Feed:
    """Splits a map's blocks into `windows` random sets in each round. With one window, the map is loaded once."""

    def __init__(
        self,
        source: Source,
        normalisation: Normalisation,
        device: torch.device,
        *,
        windows: int,
        threads: int,
        seed: int,
    ) -> None:
        self._source, self._normalisation, self._seed = source, normalisation, seed
        self._blocks = source.blocks()
        self.windows = min(windows, len(self._blocks))
        self.capacity = min(-(-len(self._blocks) // self.windows) * BLOCK_TILES, len(source.tiles))
        slots, columns = self.capacity * min(self.windows, 2) + 1, len(source.info.columns)
        ids = torch.zeros(slots, dtype=torch.int64, device=device)
        self.store = Tiles(
            ids, ids.new_empty((columns, slots, TILE), dtype=torch.float32), source.info.nside, source.info.stored_nest
        )
        self.store.values[:, -1] = math.nan  # the last tile pads batches
        self._tile_ids = torch.tensor(source.tiles, device=device)
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._pool, self._buffers = ThreadPoolExecutor(threads, "fasthp-feed"), threading.local()
        self._loads: dict[int, tuple[Window, list[Future[None]]]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def prefetch(self, visit: int) -> None:
        """Start to load the window of this visit. Visits count through the rounds: round * windows + window."""
        visit = visit if self.windows > 1 else 0
        if visit in self._loads:
            return
        for earlier in [other for other in self._loads if other % 2 == visit % 2]:
            wait(self._loads.pop(earlier)[1])
        order = np.random.default_rng([self._seed, visit // self.windows]).permutation(len(self._blocks))
        blocks = [self._blocks[index] for index in np.sort(order[visit % self.windows :: self.windows])]
        slots = np.cumsum([visit % 2 * self.capacity, *(stop - start for start, stop in blocks)]).tolist()
        torch.cat([self._tile_ids[start:stop] for start, stop in blocks], out=self.store.ids[slots[0] : slots[-1]])
        if self._stream is not None:  # steps that still read this half come first
            self._stream.wait_stream(torch.cuda.current_stream())
        loads = [self._pool.submit(self._load, *block, slot) for block, slot in zip(blocks, slots, strict=False)]
        self._loads[visit] = Window(slots[0], slots[-1]), loads

    def visit(self, visit: int) -> Window:
        """Wait for a window, and start to load the next in place of the last."""
        self.prefetch(visit)
        window, loads = self._loads[visit if self.windows > 1 else 0]
        self.prefetch(visit + 1)
        with phase("waiting for data"):
            for load in loads:
                load.result()
        return window

    def has_arrived(self, visit: int) -> bool:
        return all(load.done() for load in self._loads[visit][1])

    def _load(self, start: int, stop: int, slot: int) -> None:
        values, target = self._source.read(start, stop), self.store.values[:, slot : slot + stop - start]
        if self._stream is None:
            self._normalisation.apply(values, target.numpy())
            return
        if not hasattr(self._buffers, "pinned"):
            torch.cuda.set_stream(self._stream)  # for this thread alone
            self._buffers.pinned = torch.empty((len(values), BLOCK_TILES, TILE), dtype=torch.float32, pin_memory=True)
        pinned = self._buffers.pinned[:, : stop - start]
        self._normalisation.apply(values, pinned.numpy())
        for column, staged in zip(target, pinned, strict=True):
            column.copy_(staged, non_blocking=True)
        copied = torch.cuda.Event(blocking=True)  # sleeps, leaving the core to the other threads
        copied.record(self._stream)
        copied.synchronize()
