"""The one pass over an input and a result, in memory that does not grow with the maps."""

import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fasthp.evaluation.neighbours import BLOCK
from fasthp.evaluation.report.pairing import Pair
from fasthp.evaluation.report.tally import BANDS, Tally
from fasthp.evaluation.report.window import Window
from fasthp.io.source import TILE, Source, tile_pixels
from fasthp.progress import Progress
from fasthp.sphere.grids import Grid

MOST_DRAWN = 12  # fields; each adds a megabyte or two to the page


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
            truth, result = values.T.astype(np.float64)
            known = ~np.isnan(truth + result)
            if known.any():
                yield pixels[known], truth[known], (result - truth)[known]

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
    kept: Sequence[KeptStep]  # for the first MOST_DRAWN of them
    read_seconds: float  # spent on reading, decoding or evaluating the result


def compare(pair: Pair, shown_step: int, window: Window, files: ExitStack, *, progress: bool) -> Comparison:
    """The temporary files of the result's `kept` last as long as `files`."""
    info, seconds = pair.truth.info, 0.0
    dtype = np.result_type(info.read_dtype, pair.result.info.read_dtype)
    tallies = [Tally(info.steps) for _ in info.columns]
    kept = [KeptStep(info.grid, pair.truth.at(shown_step).tiles, dtype, files) for _ in info.columns[:MOST_DRAWN]]
    with Progress("comparing", info.steps * len(pair.truth.tiles) * TILE, shown=progress) as bar:
        for step, truth in enumerate(pair.truth.steps()):
            result = _TileReader(pair.result, step)
            for start, stop in truth.blocks():
                tiles = truth.tiles[start:stop]
                truths = truth.read(start, stop).reshape(len(tallies), -1)
                results = result.read(tiles)[list(pair.columns)]
                pixels = tile_pixels(tiles).clip(max=info.npix - 1)
                areas, bands = info.grid.areas(pixels), window.bands(info.grid.centres(pixels)[0], BANDS)
                for column, tally in enumerate(tallies):
                    tally.add(step, truths[column], results[column], areas, bands)
                    if step == shown_step and column < len(kept):
                        kept[column].append(truths[column], results[column])
                bar.advance(len(pixels))
            seconds += result.seconds
    return Comparison(tallies, kept, seconds)


class _TileReader:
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
