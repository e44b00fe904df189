"""The one pass over an input and a result, in memory that does not grow with the maps."""

import math
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fasthp.errors import InputError
from fasthp.evaluation.metrics import Errors, measure
from fasthp.evaluation.neighbours import BLOCK
from fasthp.io.source import MapInfo, Source, tile_pixels
from fasthp.progress import Progress
from fasthp.report.pairing import Pairing
from fasthp.report.regions import Groups, Regions, regions_at, where_known
from fasthp.report.views import Extent
from fasthp.sphere.grids import TILE, Grid

BANDS = 60  # of latitude
_FINE_BINS = 1 << 16  # on each side of zero: enough to show the bulk beside an outlier thousands of times larger
_SHOWN_BINS = 50  # at most, on each side of zero
_SHOWN_RMSES = 8
MOST_DRAWN = 12  # fields; each adds a megabyte or two to the page


class Tally:
    """Sums are in units of `_bound`, a power of two above every error so far, so the range need not be known."""

    def __init__(self, steps: int, fields: int = 1) -> None:
        self.by_step = [Errors()] * steps
        self.known = 0  # values of the input, whether the result has them or not
        self.regions = Regions(fields)
        self._bound = 0.0
        self._bins = np.zeros(2 * _FINE_BINS)
        self._bands = np.zeros((3, BANDS))  # area, and its products with the error and the squared error

    @property
    def errors(self) -> Errors:
        return sum(self.by_step, Errors())

    def add(self, step: int, truth: np.ndarray, result: np.ndarray, areas: np.ndarray, bands: np.ndarray) -> None:
        errors = measure(truth, result, areas)
        self.by_step[step] += errors
        self.known += int(np.count_nonzero(~np.isnan(truth)))
        if not errors.pixels:
            return
        if errors.max_error > 1e307:
            raise InputError("the maps differ by more than float64 can add up: is a fill value not marked as missing?")
        while errors.max_error >= self._bound and errors.max_error:
            self._widen(errors.max_error)
        scaled = np.subtract(result, truth, dtype=np.float64) / (self._bound or 1.0)
        scaled, areas, bands = where_known(scaled, areas, bands)
        self._bins += np.bincount(np.floor(scaled * _FINE_BINS).astype(np.int64) + _FINE_BINS, areas, 2 * _FINE_BINS)
        groups, weighted = Groups(bands, BANDS), areas * scaled
        self._bands += [groups.sums(weights) for weights in (areas, weighted, weighted * scaled)]

    def histogram(self) -> dict[str, Any] | None:
        """Return the share of the area in each bin of error, and that beyond the bins. Without errors, return None."""
        errors = self.errors
        if not self._bound:
            return None
        reach = int(min(errors.max_error, _SHOWN_RMSES * errors.rmse) / self._bound * _FINE_BINS) + 1
        width = -(-reach // _SHOWN_BINS)
        count = -(-reach // width)
        edges = np.arange(-count, count + 1) * width
        below = np.append(0, np.cumsum(self._bins))[(edges + _FINE_BINS).clip(0, 2 * _FINE_BINS)]
        beyond = self._bins[: max(edges[0] + _FINE_BINS, 0)].sum() + self._bins[edges[-1] + _FINE_BINS :].sum()
        shares = np.diff(below) / errors.area
        return {"edges": edges / _FINE_BINS * self._bound, "shares": shares, "beyond": beyond / errors.area}

    def by_latitude(self, south: float, north: float) -> dict[str, np.ndarray]:
        used = self._bands[0] > 0
        area, first, second = self._bands[:, used]
        middles = south + (np.arange(BANDS) + 0.5) * (north - south) / BANDS
        bound = self._bound
        return {"latitude": middles[used], "rmse": bound * np.sqrt(second / area), "bias": bound * (first / area)}

    def _widen(self, error: float) -> None:
        if not self._bound:
            self._bound = math.ldexp(1.0, math.frexp(error)[1])
            return
        self._bound *= 2
        self._bins = np.pad(self._bins[::2] + self._bins[1::2], _FINE_BINS // 2)
        self._bands /= [[1], [2], [4]]


class KeptStep:
    """One field of the step that is drawn, from both maps. It waits in a temporary file, as a map may be large."""

    def __init__(self, grid: Grid, tiles: np.ndarray, dtype: np.dtype, files: ExitStack) -> None:
        self.grid, self._tiles, self._dtype = grid, tiles, dtype
        self._file = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115

    def append(self, truth: np.ndarray, result: np.ndarray) -> None:
        self._file.write(np.stack([truth, result], 1).astype(self._dtype, copy=False).data)

    def pieces(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield pixels that both maps know, with the truth and the error there in float64."""
        for start, values in self._blocks():
            pixels = tile_pixels(self._tiles[start // TILE : (start + BLOCK) // TILE])
            truth, result = values.T.astype(np.float64, "C")
            errors, truth, pixels = where_known(result - truth, truth, pixels)
            if len(pixels):
                yield pixels, truth, errors

    def at(self, pixels: np.ndarray) -> np.ndarray:
        """Return the truth, the result and the error [3, ...] at `pixels`, where -1 is no pixel."""
        tile = np.searchsorted(self._tiles, pixels // TILE).clip(max=len(self._tiles) - 1)
        places = np.where(self._tiles[tile] == pixels // TILE, tile * TILE + pixels % TILE, -1).ravel()
        order = np.argsort(places)
        places, found = places[order], np.full((pixels.size, 2), np.nan)
        for start, values in self._blocks():
            first, last = np.searchsorted(places, (start, start + BLOCK))
            found[order[first:last]] = values[places[first:last] - start]
        truth, result = found.T.reshape(2, *pixels.shape)
        return np.stack([truth, result, result - truth])

    @cached_property
    def worst(self) -> int | None:
        """The pixel with the largest error."""
        peaks = ((abs(errors).max(), int(pixels[abs(errors).argmax()])) for pixels, _, errors in self.pieces())
        return max(peaks, default=(0, None))[1]

    def _blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        self._file.seek(0)
        for start in range(0, len(self._tiles) * TILE, BLOCK):
            yield start, np.frombuffer(self._file.read(2 * BLOCK * self._dtype.itemsize), self._dtype).reshape(-1, 2)


@dataclass(frozen=True)
class Comparison:
    tallies: Sequence[Tally]  # one for each field
    kept: Mapping[int, KeptStep]  # for those that are drawn
    read_seconds: float  # spent on reading, decoding or evaluating the result


def drawn_columns(info: MapInfo) -> list[int]:
    """Return all columns or, of too many, as many of each variable as there is room for, spread along its axes."""
    if len(info.columns) <= MOST_DRAWN:
        return list(range(len(info.columns)))
    variables = info.variables[:MOST_DRAWN]
    each = MOST_DRAWN // len(variables)
    return sorted({own[int((part + 0.5) * len(own) / each)] for _, own, _ in variables for part in range(each)})


def compare(pair: Pairing, shown_step: int, window: Extent, files: ExitStack, *, progress: bool) -> Comparison:
    """The temporary files of the result's `kept` last as long as `files`."""
    info, seconds = pair.truth.info, 0.0
    dtype = np.result_type(info.read_dtype, pair.result.info.read_dtype)
    tallies = [Tally(info.steps, len(info.columns)) for _ in info.columns]
    shown_tiles = pair.truth.at(shown_step).tiles
    kept = {column: KeptStep(info.grid, shown_tiles, dtype, files) for column in drawn_columns(info)}

    def count(step: int, truths: np.ndarray, results: np.ndarray, places: Sequence[np.ndarray]) -> None:
        areas, bands, regions = places
        for column, tally in enumerate(tallies):
            tally.add(step, truths[column], results[column], areas, bands)
            tally.regions.add(truths[column], results[column], areas, regions)
            if step == shown_step and column in kept:
                kept[column].append(truths[column], results[column])

    bar = Progress("comparing", info.steps * len(pair.truth.tiles) * TILE, shown=progress)
    with bar, ThreadPoolExecutor(1) as counter:  # one block is counted while the next is read
        counting = counter.submit(lambda: None)
        for step, truth in enumerate(pair.truth.steps()):
            result = TileReader(pair.result, step)
            for start, stop in truth.blocks():
                tiles = truth.tiles[start:stop]
                truths = truth.read(start, stop).reshape(len(tallies), -1)
                results = result.read(tiles)[list(pair.columns)]
                pixels = tile_pixels(tiles).clip(max=info.npix - 1)
                theta, phi = info.grid.centres(pixels)
                places = info.grid.areas(pixels), window.bands(theta, BANDS), regions_at(theta, phi)
                counting.result()
                counting = counter.submit(count, step, truths, results, places)
                bar.advance(len(pixels))
            seconds += result.seconds
        counting.result()
    return Comparison(tallies, kept, seconds)


class TileReader:
    """Reads one step at another map's tiles, which rise from call to call. Each block is read at most once."""

    def __init__(self, source: Source, step: int) -> None:
        started = time.perf_counter()
        self._source = source.at(step)
        self._blocks = self._source.blocks()
        self._starts = np.array([start for start, _ in self._blocks])
        self._held: dict[int, np.ndarray] = {}
        self.seconds = time.perf_counter() - started

    def read(self, tiles: np.ndarray) -> np.ndarray:
        """Return [columns, pixels], NaN in tiles that the map does not list."""
        info, own = self._source.info, self._source.tiles
        values = np.full((len(info.columns), len(tiles), TILE), np.nan, info.read_dtype)
        listed = np.flatnonzero(np.isin(tiles, own[slice(*np.searchsorted(own, (tiles[0], tiles[-1] + 1)))]))
        places = np.searchsorted(own, tiles[listed])
        blocks = np.searchsorted(self._starts, places, "right") - 1
        for block in np.unique(blocks):
            inside = blocks == block
            values[:, listed[inside]] = self._block(block)[:, places[inside] - self._starts[block]]
        return values.reshape(len(values), -1)

    def _block(self, index: int) -> np.ndarray:
        if index not in self._held:
            started = time.perf_counter()
            self._held = {index: self._source.read(*self._blocks[index])}
            self.seconds += time.perf_counter() - started
        return self._held[index]
