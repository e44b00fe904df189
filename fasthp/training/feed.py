"""Brings a map to the device, whole or a window at a time, while the device works.

Background threads decode blocks into their own pinned buffers and copy them on a side stream,
into the half of the device's store that is not being trained on.
"""

import math
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch

from fasthp.io.source import BLOCK_TILES, TILE, Source
from fasthp.models.predictor import scale_times
from fasthp.progress import Progress
from fasthp.training.phases import phase
from fasthp.training.tiles import Tiles

# Where windows are large enough to stay mixed. Fewer, longer calls leave the interpreter free for the training thread.
BLOCKS_A_READ = 4


class Window(NamedTuple):
    """A range of the feed's store."""

    start: int
    stop: int


@dataclass
class _Load:
    window: Window
    blocks: list[Future[int]]
    prepared: bool = False


class Feed:
    """Deals a map's blocks at random to `windows` windows in each round. With one window, the map is loaded once.

    Visits count through the rounds: round * windows + window, from round -1.
    """

    def __init__(self, source: Source, device: torch.device, *, windows: int, threads: int, seed: int) -> None:
        self.info, self._source, self._seed = source.info, source, seed
        self.prepare: Callable[[Tiles], None] | None = None  # changes each window in place, once, after it arrives
        count, longest = len(source.tiles), BLOCKS_A_READ * BLOCK_TILES
        self._length = longest if count >= 8 * windows * longest else BLOCK_TILES
        self._blocks = [(start, min(start + self._length, count)) for start in range(0, count, self._length)]
        self.windows = min(windows, len(self._blocks))
        self.capacity = min(-(-len(self._blocks) // self.windows) * self._length, count)
        self.tile_ids = torch.tensor(source.tiles, device=device)
        slots, dtype = self.capacity * min(self.windows, 2) + 1, getattr(torch, self.info.read_dtype.name)
        values = torch.empty((len(self.info.columns), slots, TILE), dtype=dtype, device=device)
        values[:, -1] = math.nan  # the last tile pads batches
        steps = self.info.times and self.info.times.values
        times = scale_times(torch.tensor(steps, dtype=torch.float64, device=device), steps) if steps else None
        self.store = Tiles(self.tile_ids.new_zeros(slots), values, self.info.grid, times)
        self._streams = [torch.cuda.Stream(device) for _ in range(2)] if device.type == "cuda" else []  # one a half
        for stream in self._streams:  # the store's memory may have had another use a moment ago
            stream.wait_stream(torch.cuda.current_stream())
        self._pool, self._buffers = ThreadPoolExecutor(threads, "fasthp-feed"), threading.local()
        self._loads: dict[int, _Load] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def visit(self, visit: int, bar: Progress | None = None, *, prefetch: bool = True) -> Window:
        """Wait for a window. The last one is given up, and with `prefetch` the next starts to load in its place."""
        load = self._start(visit)
        if self._streams:  # the next copies wait for the work that still reads the last window
            self._streams[(visit + 1) % 2].wait_stream(torch.cuda.current_stream())
        if prefetch:
            self.prefetch(visit + 1)
        with phase("waiting for data"):
            for block in load.blocks:
                pixels = block.result()
                if bar is not None:
                    bar.advance(pixels)
        if self.prepare is not None and not load.prepared:
            for piece in self.store.part(*load.window).pieces():
                self.prepare(piece)
            load.prepared = True
        return load.window

    def prefetch(self, visit: int) -> None:
        self._start(visit)

    def arrives(self, visit: int, seconds: float) -> bool:
        return not wait(self._start(visit).blocks, seconds).not_done

    def _start(self, visit: int) -> _Load:
        visit = visit if self.windows > 1 else 0
        if visit not in self._loads:
            for earlier in [other for other in self._loads if other % 2 == visit % 2]:
                wait(self._loads.pop(earlier).blocks)
            order = np.random.default_rng([self._seed, visit // self.windows + 1]).permutation(len(self._blocks))
            blocks = [self._blocks[index] for index in np.sort(order[visit % self.windows :: self.windows])]
            slots = np.cumsum([visit % 2 * self.capacity, *(stop - start for start, stop in blocks)]).tolist()
            torch.cat([self.tile_ids[start:stop] for start, stop in blocks], out=self.store.ids[slots[0] : slots[-1]])
            copies = [self._pool.submit(self._copy, block, slot) for block, slot in zip(blocks, slots, strict=False)]
            self._loads[visit] = _Load(Window(slots[0], slots[-1]), copies)
        return self._loads[visit]

    def _copy(self, block: tuple[int, int], slot: int) -> int:
        start, stop = block
        target = self.store.values[:, slot : slot + stop - start]
        if not self._streams:
            self._source.read_into(start, stop, target.numpy())
            return (stop - start) * TILE
        torch.cuda.set_stream(self._streams[slot // self.capacity])  # for this thread alone
        if not hasattr(self._buffers, "pinned"):
            self._buffers.pinned = torch.empty((len(target), self._length, TILE), dtype=target.dtype, pin_memory=True)
        pinned = self._buffers.pinned[:, : stop - start]
        self._source.read_into(start, stop, pinned.numpy())
        for column, staged in zip(target, pinned, strict=True):
            column.copy_(staged)  # returns when the copy is done, so the buffer is free again
        return (stop - start) * TILE
