"""Brings a map to the device, whole or a window at a time, while the device works.

Background threads decode blocks into their own pinned buffers and copy them on a side stream,
into the half of the device's store that is not being trained on.
"""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import astuple, dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fasthp.errors import InputError
from fasthp.evaluation.holdout import Holdout
from fasthp.io.meaning import Meaning
from fasthp.io.source import BLOCK_TILES, Source
from fasthp.models.coverage import Coverage, find_runs, join_runs
from fasthp.models.model import Normalisation, scale_times
from fasthp.ops.backend import backend_for, phase
from fasthp.ops.geometry import Pixels
from fasthp.sphere.grids import TILE, Grid, Healpix, tile_count

# Where windows are large enough to stay mixed. Fewer, longer calls leave the interpreter free for the training thread.
BLOCKS_A_READ = 4
Advance = Callable[[int], None]  # hears of so many more pixels


class Batch(NamedTuple):
    pixels: Pixels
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

    def pieces(self, pixels: int | None = None) -> Iterator["Tiles"]:
        """Yield views of so many pixels, by default a number that suits the device."""
        pixels = pixels or backend_for(self.ids.device).batch_size // len(self.values)
        count = max(pixels // self.values.shape[2], 1)
        return (self.part(start, start + count) for start in range(0, len(self.ids), count))

    def batches(self, size: int) -> Iterator[Batch]:
        """Yield every pixel in order."""
        for piece in self.pieces(size):
            yield self.batch(piece.ids, piece.values.shape[2], piece.values.flatten(1).float())

    def batch(self, ids: Tensor, size: int, values: Tensor, stride: float = 1.0) -> Batch:
        """Describe tiles of `size` pixels."""
        if self.times is None:
            return Batch(Pixels(self.grid, ids, size, stride), None, values)
        in_a_step = tile_count(self.grid.size) * TILE // size
        time = self.times[ids // in_a_step, None].expand(-1, size).flatten()
        return Batch(Pixels(self.grid, ids % in_a_step, size, stride), time, values)


class Slots(NamedTuple):
    """A range of the feed's store."""

    start: int
    stop: int


class _Load(NamedTuple):
    slots: Slots
    blocks: list[Future[None]]


class Feed:
    """Deals a map's blocks at random to `windows` windows in each round. With one window, the map is loaded once.

    A window's index counts through the rounds, from round -1: round * windows + its place in the round.
    """

    def __init__(self, source: Source, device: torch.device, *, windows: int, threads: int, seed: int) -> None:
        self.info, self._source, self._seed = source.info, source, seed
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

    def window(self, index: int, *, prefetch: bool = True) -> Slots:
        """Wait for a window. The last one is given up, and with `prefetch` the next starts to load in its place."""
        if self._streams and self.windows > 1 and index not in self._loads:  # its half may still be in use
            self._streams[index % 2].wait_stream(torch.cuda.current_stream())
        load = self._start(index)
        if self._streams:  # the next copies wait for the work that still reads the last window
            self._streams[(index + 1) % 2].wait_stream(torch.cuda.current_stream())
        if prefetch:
            self.prefetch(index + 1)
        with phase("waiting for data"):
            for block in load.blocks:
                block.result()
        return load.slots

    @property
    def pixels(self) -> int:
        """In a round, padding included."""
        return len(self.tile_ids) * TILE

    def prefetch(self, index: int) -> None:
        self._start(index)

    def arrives(self, index: int, seconds: float) -> bool:
        return not wait(self._start(index).blocks, seconds).not_done

    def _start(self, index: int) -> _Load:
        index = index if self.windows > 1 else 0
        if index not in self._loads:
            for earlier in [other for other in self._loads if other % 2 == index % 2]:
                wait(self._loads.pop(earlier).blocks)
            order = np.random.default_rng([self._seed, index // self.windows + 1]).permutation(len(self._blocks))
            blocks = [self._blocks[block] for block in np.sort(order[index % self.windows :: self.windows])]
            slots = np.cumsum([index % 2 * self.capacity, *(stop - start for start, stop in blocks)]).tolist()
            torch.cat([self.tile_ids[start:stop] for start, stop in blocks], out=self.store.ids[slots[0] : slots[-1]])
            copies = [self._pool.submit(self._copy, block, slot) for block, slot in zip(blocks, slots, strict=False)]
            self._loads[index] = _Load(Slots(slots[0], slots[-1]), copies)
        return self._loads[index]

    def _copy(self, block: tuple[int, int], slot: int) -> None:
        start, stop = block
        target = self.store.values[:, slot : slot + stop - start]
        if not self._streams:
            self._source.read_into(start, stop, target.numpy())
            return
        torch.cuda.set_stream(self._streams[slot // self.capacity])  # for this thread alone
        if not hasattr(self._buffers, "pinned"):
            self._buffers.pinned = torch.empty((len(target), self._length, TILE), dtype=target.dtype, pin_memory=True)
        pinned = self._buffers.pinned[:, : stop - start]
        self._source.read_into(start, stop, pinned.numpy())
        for column, staged in zip(target, pinned, strict=True):
            column.copy_(staged)  # returns when the copy is done, so the buffer is free again


class NormalisedFeed:
    """A feed's windows as a model sees them: normalised, and with only the pixels to train on."""

    def __init__(self, feed: Feed, normalisation: Normalisation, holdout: Holdout) -> None:
        self.feed, self.normalisation, self.holdout = feed, normalisation, holdout
        self._prepared: deque[Slots] = deque(maxlen=2)  # the feed gives a new one each time that it loads a window
        self.next_round = 0  # the index of the window that begins it

    def window(self, index: int, *, prefetch: bool = True) -> Slots:
        slots = self.feed.window(index, prefetch=prefetch)
        if not any(slots is prepared for prepared in self._prepared):
            self._prepared.append(slots)
            for piece in self.feed.store.part(*slots).pieces():
                if self.holdout.share:
                    self.holdout.keep(piece.ids, piece.values)
                self.normalisation.apply(piece.values)
        if self.feed.windows > 1:
            self.next_round = (index // self.feed.windows + 1) * self.feed.windows
        return slots

    def parts(self) -> Iterator[Tiles]:
        """Yield the whole map, in the next round's windows."""
        first = self.next_round
        return (self.feed.store.part(*self.window(first + place)) for place in range(self.feed.windows))


class Statistics(NamedTuple):
    """Of the pixels of one column that are trained on."""

    pixels: int
    low: float
    high: float
    mean: float
    deviation: float

    @property
    def offset(self) -> float:
        """A number near the values that float32 takes from each without rounding, or else zero."""
        narrow = 0 < self.high / 2 <= self.low or self.high <= self.low / 2 < 0
        return self.low if narrow else 0.0

    @property
    def binary_scale(self) -> float:
        """A power of two near the deviation."""
        return self.deviation and 2.0 ** math.floor(math.log2(self.deviation))

    @staticmethod
    def of_pieces(
        low: np.ndarray, high: np.ndarray, count: np.ndarray, mean: np.ndarray, deviation: np.ndarray
    ) -> "Statistics":
        count, mean, deviation = (part[count > 0] for part in (count, mean, deviation))
        if not len(count):
            return Statistics(0, math.inf, -math.inf, 0.0, 0.0)
        share = count / count.sum()
        centre = float(mean[0] + share @ (mean - mean[0]))
        spread = np.hypot(deviation, mean - centre)
        largest = float(spread.max())
        whole = largest * math.sqrt(share @ (spread / (largest or 1.0)) ** 2)
        return Statistics(int(count.sum()), float(low.min()), float(high.max()), centre, whole)


@dataclass(frozen=True)
class Survey:
    coverage: Coverage  # of all valid pixels, as is the checksum
    checksum: int
    columns: Sequence[Statistics]
    normalisation: Normalisation

    @property
    def counts(self) -> list[int]:
        return [column.pixels for column in self.columns]

    def bounds(self, meanings: Sequence[Meaning | None]) -> list[tuple[float, float]]:
        """Return each output's range in normalised units. One with no meaning of its own has none."""
        bounds = []
        for meaning, column, mean, scale in zip(meanings, self.columns, *astuple(self.normalisation), strict=True):
            seen = meaning.seen(column.low, column.high) if meaning and scale else Meaning()
            bounds.append(((seen.low - mean) / (scale or 1), (seen.high - mean) / (scale or 1)))
        return bounds


def survey_map(
    feed: Feed,
    holdout: Holdout,
    factor: int,
    normalise: Callable[[Sequence[Statistics]], Normalisation],
    advance: Advance,
) -> tuple[Survey, Tiles]:
    """Go through round -1. Return the survey, and the overview: the normalised means of groups of `factor` pixels."""
    store, info = feed.store, feed.info
    means = store.values.new_empty((len(store.values), len(feed.tile_ids), TILE // factor))
    runs: list[list[Tensor]] = [[] for _ in info.columns]
    figures, checksum = [], store.ids.new_zeros(())
    for index in range(-feed.windows, 0):
        for piece in store.part(*feed.window(index)).pieces():
            for found, valid in zip(runs, piece.values == piece.values, strict=True):
                found.append(find_runs(piece.ids, valid))
            checksum += _checksum(piece)
            if holdout.share:
                holdout.keep(piece.ids, piece.values)
            extremes = _extremes(piece.values)
            moments, means[:, torch.searchsorted(feed.tile_ids, piece.ids)] = _moments(piece.values, extremes, factor)
            figures.append(torch.cat([extremes, moments]))
            advance(len(piece.ids) * TILE)

    with np.errstate(invalid="ignore"):
        columns = [Statistics.of_pieces(*column) for column in torch.stack(figures).permute(2, 1, 0).cpu().numpy()]
    for column, measured in zip(info.columns, columns, strict=True):
        if measured.pixels and not math.isfinite(measured.high - measured.low):
            raise InputError(f"the values of {column.name} span more than float64 holds")
    survey = Survey(Coverage(info, tuple(map(join_runs, runs))), int(checksum), columns, normalise(columns))

    grid = info.grid
    coarser = Healpix(max(grid.nside // math.isqrt(factor), 1)) if isinstance(grid, Healpix) else grid
    overview = Tiles(feed.tile_ids, means, coarser, store.times)
    for piece in overview.pieces():
        survey.normalisation.apply(piece.values)
    return survey, overview


def _checksum(tiles: Tiles) -> Tensor:
    """A sum of the values' bits, weighted by their places, that wraps around and so has no order."""
    words = tiles.values.nan_to_num(0.0).view(torch.int32)
    places = torch.arange(1, 2 * words[:, 0].numel(), 2, dtype=torch.int32, device=words.device)
    return ((words * places.view(len(words), 1, -1)).sum(2, dtype=torch.int32) * (2 * tiles.ids + 1)).sum()


def _extremes(values: Tensor) -> Tensor:
    """Return [2, columns] in float64: the smallest and largest value, infinite if there is none."""
    low, high = values.nan_to_num(math.inf).amin((1, 2)), values.nan_to_num(-math.inf).amax((1, 2))
    return torch.stack([low, high]).double()


def _moments(values: Tensor, extremes: Tensor, factor: int) -> tuple[Tensor, Tensor]:
    """Return the count, mean and deviation, [3, columns], and the means of groups of `factor` pixels."""
    low, high = extremes[..., None, None]
    span = torch.where(high > low, high - low, 1.0)
    unit = (values - low).div_(span).nan_to_num_(0.0)  # from 0 to 1, so that squares are safe in any unit
    sums, counts = _sum_groups(unit, factor), _sum_groups((values == values).short(), factor)
    count = counts.sum((1, 2), keepdim=True)
    mean, mean_square = sums.sum((1, 2), keepdim=True) / count, unit.square().sum((1, 2), keepdim=True) / count
    moments = count, low + span * mean, span * (mean_square - mean**2).clamp(min=0).sqrt()
    return torch.stack(moments).flatten(1), (sums / counts * span + low).to(values.dtype)


def _sum_groups(values: Tensor, factor: int) -> Tensor:
    for _ in range(factor.bit_length() - 1):  # several times faster than summing along a short axis
        values = values[..., ::2] + values[..., 1::2]
    return values
