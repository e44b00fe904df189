"""The one type behind which every map is read, whatever holds it.

A map is a sequence of tiles: runs of TILE consecutive pixels in its grid's storage order.
Tile `t` holds the pixels from `t * TILE`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from fasthp.errors import InputError
from fasthp.io.map_info import MapInfo

TILE = 256
BLOCK_TILES = 1024  # 4^9 pixels: the unit of reading, and one Zarr chunk
UNSEEN = -1.6375e30  # HEALPix's mark for a missing pixel


def tile_count(npix: int) -> int:
    """Return how many tiles hold the first `npix` pixels."""
    return -(-npix // TILE)


def all_tiles(npix: int) -> np.ndarray:
    """Return the `tiles` of a full-sky map."""
    return np.arange(tile_count(npix), dtype=np.int64)


def tile_pixels(tiles: np.ndarray) -> np.ndarray:
    """Return the pixels [tiles * TILE] of `tiles`. Those of a map's last tile may run past its end."""
    return (tiles[:, None] * TILE + np.arange(TILE)).ravel()


class Source(ABC):
    """A map that is read in pieces, from any thread."""

    info: MapInfo
    tiles: np.ndarray  # [tiles] int64, increasing: the tiles that the map lists any pixel of
    notes: tuple[str, ...] = ()  # what the user should be told of how the map is read
    held_bytes = 0  # the memory that reading takes for good, where a map cannot be read in pieces

    @abstractmethod
    def read(self, start: int, stop: int) -> np.ndarray:
        """Return the values of `tiles[start:stop]` as a new array [columns, stop - start, TILE].

        The dtype is float32 where that holds every column exactly, else float64. A pixel that is
        missing, masked, not listed or past the end of the map is NaN; all others are finite.
        """

    def read_into(self, start: int, stop: int, out: np.ndarray) -> None:
        """As `read`, into an array whose columns are contiguous. New memory costs more than decoding does."""
        out[:] = self.read(start, stop)

    def blocks(self) -> list[tuple[int, int]]:
        """Return the (start, stop) pairs that cover the map in pieces which are efficient to read."""
        count = len(self.tiles)
        return [(start, min(start + BLOCK_TILES, count)) for start in range(0, count, BLOCK_TILES)]

    def read_pixels(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the pixels [n] of `tiles[start:stop]` that an output lists, and their values [columns, n].

        That is all of them for a full-sky map, and for a partial one those with a value in any column.
        """
        pixels = tile_pixels(self.tiles[start:stop])
        values = self.read(start, stop).reshape(len(self.info.columns), -1)
        if self.info.partial:
            listed = ~np.isnan(values).all(axis=0)
            return pixels[listed], values[:, listed]
        count = np.searchsorted(pixels, self.info.npix)
        return pixels[:count], values[:, :count]

    def read_exact(self, start: int, stop: int) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return the listed pixels [n] of `tiles[start:stop]`, and each column's values [n] in its own dtype.

        Missing floats are NaN. Integers or truth values with gaps come as a masked array. A source that has
        integers past 2^53 overrides this, as `read` rounds them.
        """
        pixels, values = self.read_pixels(start, stop)
        return pixels, [_as_dtype(row, np.dtype(c.dtype)) for row, c in zip(values, self.info.columns, strict=True)]

    def at(self, step: int) -> "Source":
        """Return the map of one time step. A map with no times has one step: itself."""
        return self

    def steps(self) -> Iterator["Source"]:
        return map(self.at, range(self.info.steps))


def _as_dtype(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "f":
        return values.astype(dtype, copy=False)
    missing = np.isnan(values)
    whole = np.rint(np.where(missing, 0, values)).astype(dtype)
    return np.ma.MaskedArray(whole, missing) if missing.any() else whole


class Series(Source):
    """Maps on one grid at `info.times`. Each is opened when `at` asks for it, and has `info.without_times()`."""

    def __init__(self, info: MapInfo, tiles: np.ndarray, open_step: Callable[[int], Source]) -> None:
        self.info, self.tiles, self._open_step = info, tiles, open_step

    def at(self, step: int) -> Source:
        return self._open_step(step)

    def read(self, start: int, stop: int) -> np.ndarray:
        raise TypeError("a series is read a step at a time, through `at`")


def at_steps(source: Source, steps: Sequence[int]) -> Source:
    """Return the series of the chosen steps. A map with no times stays as it is."""
    times = source.info.times
    if times is None:
        return source
    info = replace(source.info, times=replace(times, values=tuple(times.values[step] for step in steps)))
    return Series(info, source.tiles, lambda place: source.at(steps[place]))


class HeldMap(Source):
    """Values [columns, pixels] in storage order, finite or NaN, that are in memory."""

    def __init__(self, info: MapInfo, values: np.ndarray) -> None:
        self.info, self.tiles, self._values = info, all_tiles(info.npix), values

    def read(self, start: int, stop: int) -> np.ndarray:
        held = self._values[:, start * TILE : stop * TILE]
        values = np.full((len(held), (stop - start) * TILE), np.nan, self.info.read_dtype)
        values[:, : held.shape[1]] = held
        return values.reshape(len(held), -1, TILE)


def read_whole(source: Source) -> np.ndarray:
    """Return every pixel of one map in storage order, [columns, npix], NaN where missing."""
    whole = np.full((len(source.info.columns), tile_count(source.info.npix), TILE), np.nan, source.info.read_dtype)
    for start, stop in source.blocks():
        whole[:, source.tiles[start:stop]] = source.read(start, stop)
    return whole.reshape(len(whole), -1)[:, : source.info.npix]


def require_values(source: Source) -> None:
    """Refuse a map with no valid pixel. Reading stops at the first block that has one."""
    if all(np.isnan(step.read(*block)).all() for step in source.steps() for block in step.blocks()):
        raise InputError("every pixel of the map is missing or masked: check the column and the mask")
