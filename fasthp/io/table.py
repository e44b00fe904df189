"""A map whose values are the columns of a table: what FITS files, Zarr stores and arrays share."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from fasthp.errors import InputError
from fasthp.io.choices import Choices
from fasthp.io.coding import Coding, blank_unusable
from fasthp.io.map_info import MapInfo
from fasthp.io.ordering import nest_to_ring, ring_to_nest
from fasthp.io.source import TILE, Source, all_tiles


class Table(ABC):
    """Columns of `length` stored numbers each, in the input's own order. Reading is thread-safe."""

    held_bytes = 0

    def __init__(self, length: int) -> None:
        self.length = length
        self._whole: list[np.ndarray] = []
        self._loading = threading.Lock()

    @abstractmethod
    def span(self, start: int, stop: int) -> list[np.ndarray]:
        """Return the entries from `start` to `stop` of each column. The caller does not change them."""

    def span_into(self, start: int, stop: int, outs: Sequence[np.ndarray]) -> None:
        for out, column in zip(outs, self.span(start, stop), strict=True):
            out[:] = column

    def take(self, entries: np.ndarray) -> list[np.ndarray]:
        """Return scattered entries of each column. The first call loads the columns whole."""
        with self._loading:
            self._whole = self._whole or self.span(0, self.length)
        return [column[entries] for column in self._whole]


class ArrayTable(Table):
    def __init__(self, columns: Sequence[np.ndarray]) -> None:
        super().__init__(len(columns[0]))
        self._columns = columns

    def span(self, start: int, stop: int) -> list[np.ndarray]:
        return [column[start:stop] for column in self._columns]


class TableMap(Source):
    """A table's entries as pixels: entry `i` is pixel `pixels[i]`, or else `i`, in the ordering that `nest` gives."""

    def __init__(
        self, info: MapInfo, table: Table, codings: Sequence[Coding], *, nest: bool, pixels: np.ndarray | None = None
    ) -> None:
        self.info, self.codings, self._table, self._dtype = info, codings, table, info.read_dtype
        self._reordered = not nest and info.stored_nest
        self._pixels: np.ndarray | None = None  # increasing, in storage order
        self._entries: np.ndarray | None = None  # the entry of each of those, unless the table is sorted
        self.listed_count = info.npix if pixels is None else len(pixels)
        if pixels is None:
            self.tiles = all_tiles(info.npix)
        else:
            self._pixels, self._entries = self._sort(pixels)
            tiles = self._pixels // TILE
            self.tiles = tiles[np.diff(tiles, prepend=-1) > 0]
        self.held_bytes = table.held_bytes
        if self._entries is not None or (pixels is None and self._reordered):
            self.held_bytes += table.length * len(codings) * self._dtype.itemsize

    def read(self, start: int, stop: int) -> np.ndarray:
        tiles = self.tiles[start:stop]
        shape = (len(self.codings), len(tiles), TILE)
        if not len(tiles):
            return np.empty(shape, self._dtype)
        first, last = self._positions(tiles)
        stored = zip(self.codings, self._stored(first, last), strict=True)
        columns = [coding.floats(column, self._dtype) for coding, column in stored]
        if last - first == len(tiles) * TILE:
            return (columns[0] if len(columns) == 1 else np.stack(columns)).reshape(shape)
        pixels = self._listed(first, last)
        values = np.full(shape, np.nan, self._dtype)
        values[:, np.searchsorted(tiles, pixels // TILE), pixels % TILE] = columns
        return values

    def read_into(self, start: int, stop: int, out: np.ndarray) -> None:
        in_place = self._pixels is None and not self._reordered and stop * TILE <= self.info.npix
        if not (in_place and all(coding.is_plain(out.dtype) for coding in self.codings)):
            return super().read_into(start, stop, out)
        columns = [column.reshape(-1) for column in out]
        self._table.span_into(start * TILE, stop * TILE, columns)
        for column in columns:
            blank_unusable(column)

    def read_exact(self, start: int, stop: int) -> tuple[np.ndarray, list[np.ndarray]]:
        first, last = self._positions(self.tiles[start:stop])
        stored = zip(self.codings, self._stored(first, last), strict=True)
        return self._listed(first, last), [coding.masked(column) for coding, column in stored]

    def _sort(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        if not len(pixels):
            raise InputError("the map lists no pixels")
        if not (pixels.min() >= 0 and pixels.max() < self.info.npix and (pixels == pixels.round()).all()):
            raise InputError(f"the pixel index holds numbers that are no pixels of Nside {self.info.nside}")
        pixels = pixels.astype(np.int64)
        if self._reordered:
            pixels = ring_to_nest(self.info.nside, pixels)
        if (pixels[1:] > pixels[:-1]).all():
            return pixels, None
        entries = np.argsort(pixels)
        pixels = pixels[entries]
        if (pixels[1:] == pixels[:-1]).any():
            raise InputError("the pixel index lists a pixel more than once: keep one row a pixel")
        return pixels, entries

    def _positions(self, tiles: np.ndarray) -> tuple[int, int]:
        """Return where `tiles` begin and end among the listed pixels."""
        bounds = int(tiles[0]) * TILE, min((int(tiles[-1]) + 1) * TILE, self.info.npix)
        first, last = bounds if self._pixels is None else np.searchsorted(self._pixels, bounds).tolist()
        return first, last

    def _listed(self, first: int, last: int) -> np.ndarray:
        return np.arange(first, last) if self._pixels is None else self._pixels[first:last]

    def _stored(self, first: int, last: int) -> list[np.ndarray]:
        if self._entries is not None:
            return self._table.take(self._entries[first:last])
        if self._pixels is None and self._reordered:
            return self._table.take(nest_to_ring(self.info.nside, np.arange(first, last)))
        return self._table.span(first, last)


class StoredMap(ABC):
    """A map in a file, as far as the metadata tells. Each format has one subclass."""

    kind: str  # of the file, in words
    number: int | None = None  # the HDU of a FITS file, or the part of a GRIB file that has several
    number_name = "part"
    first_is_default = False  # or else several columns need a choice
    ordering: str | None  # as the file states it

    @abstractmethod
    def names(self) -> list[str]:
        """Return the names of the columns that can be chosen."""

    def parts(self) -> list[list[str]]:
        """Return the names in sets that have the same dimensions, those with the most first."""
        return [self.names()]

    def extra_dimensions(self, name: str) -> list[str]:
        """Return a line on each dimension of a column that is neither space nor the time of a series."""
        return []

    @abstractmethod
    def open(self, choices: Choices) -> Source: ...
