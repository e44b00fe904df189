"""A .fhz file as a map: its header and the limits on that, and its pieces, decoded a few at a time."""

import threading
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from fasthp.codec.envelope import MAGIC, Container, whole_numbers
from fasthp.codec.placement import Piece, Placement, cut, place_on_grid
from fasthp.codec.request import ABSOLUTE, KINDS, LOCAL, LOCAL_SHARE, RELATIVE
from fasthp.errors import InputError
from fasthp.io.files import format_size, naming
from fasthp.io.source import Column, MapInfo, Series, Source, tile_pixels
from fasthp.io.times import describe_times
from fasthp.sphere.grids import TILE, Scattered, tile_count

MAX_VALUES = 1 << 36  # in all fields and steps
MAX_PIECE_VALUES = 1 << 28  # of all fields in one piece, which are in memory together
MAX_STREAMS = 1 << 20  # steps times pieces times fields


class Header(NamedTuple):
    info: MapInfo
    tiles: np.ndarray
    bounds: list[float | None]  # of each field: 0 if it is exact, and None if only its size was set
    kind: str = ABSOLUTE  # of those bounds

    def sections(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the metadata and the index."""
        breaks = np.flatnonzero(np.diff(self.tiles) > 1)
        edges = np.sort(np.concatenate([self.tiles[[0, *breaks + 1]], self.tiles[[*breaks, -1]] + 1]))
        index = {"bounds": self.bounds, "tiles": np.diff(edges, prepend=0).tolist()}
        return self.info.to_json(), index | ({} if self.kind == ABSOLUTE else {"kind": self.kind})

    @classmethod
    def of(cls, container: Container) -> Self:
        metadata, index = container.metadata, container.index
        info, bounds = MapInfo.from_json(metadata), index.get("bounds")
        tiles = _parse_tiles(index.get("tiles"), info)
        if not (isinstance(bounds, list) and all(bound is None or type(bound) is float for bound in bounds)):
            raise InputError("the index is malformed")
        if (kind := index.get("kind", ABSOLUTE)) not in KINDS:
            raise InputError("the index names an unknown kind of bound")
        if len(bounds) != len(info.columns) or len(container) != 2 * count_streams(info, tiles):
            raise InputError("the header declares more or less than the file holds")
        return cls(info, tiles, bounds, kind)


def count_streams(info: MapInfo, tiles: np.ndarray) -> int:
    """Return how many pieces of fields there are, or raise InputError past the limits."""
    if isinstance(info.grid, Scattered):
        raise InputError("scattered points cannot be compressed: only HEALPix and latitude-longitude maps can")
    pieces, fields = cut(tiles), len(info.columns)
    widest = max(stop - start for start, stop in pieces) * TILE
    if fields * widest > MAX_PIECE_VALUES:
        raise InputError(f"{fields:,} fields are past the limit of {MAX_PIECE_VALUES // widest} for a map of this size")
    if (values := info.steps * fields * len(tiles) * TILE) > MAX_VALUES:
        raise InputError(f"{values:,} values are past the limit of {MAX_VALUES:,} in one file")
    if (streams := info.steps * fields * len(pieces)) > MAX_STREAMS:
        raise InputError(f"{streams:,} pieces of fields are past the limit of {MAX_STREAMS:,} in one file")
    return streams


def _parse_tiles(runs: Any, info: MapInfo) -> np.ndarray:
    count = tile_count(info.npix)
    lengths = whole_numbers(runs, count + 1)
    listed = lengths[1::2].sum()
    if lengths.sum() > count or not listed or not (info.partial or listed == count):
        raise InputError("the index lists pixels that are not the map's")
    return np.flatnonzero(np.repeat(np.arange(len(lengths)) % 2 == 1, lengths))


def describe_field(column: Column, bound: float | None, kind: str) -> str:
    if not bound:
        promise = "no bound on the error" if bound is None else "exact"
    elif kind == RELATIVE:
        promise = f"within {bound:.10g} of each value's own size"
    else:
        promise = f"within {bound:.10g} {column.unit}".rstrip()
        promise += f" and {LOCAL_SHARE:.0%} of the local spread" * (kind == LOCAL)
    return printable(f"{column.name} ({column.dtype}): {promise}")


def printable(text: str) -> str:
    return text if text.isprintable() else repr(text)[1:-1]


def is_compressed(path: str | Path) -> bool:
    """Whether `path` is meant as a .fhz file, by its name or its first bytes."""
    return Path(path).is_file() and (Path(path).suffix.lower() == ".fhz" or _read(path, 0, len(MAGIC)) == MAGIC)


def open_compressed(path: str | Path) -> Source:
    """Open a .fhz file. A step's checksums are verified when it is opened, and it is decoded as it is read."""
    container, header = open_container(path)
    open_step = partial(_CompressedMap, path, container, header)
    return open_step(0) if header.info.times is None else Series(header.info, header.tiles, open_step)


def open_container(path: str | Path) -> tuple[Container, Header]:
    with naming(path):
        container = Container(partial(_read, path), Path(path).stat().st_size)
        return container, Header.of(container)


def describe(path: str | Path) -> list[str]:
    """Return the lines that tell what a .fhz file holds, once all its checksums are verified."""
    container, (info, tiles, bounds, kind) = open_container(path)
    with naming(path):
        container.verify(range(len(container)))
    size, pixels = Path(path).stat().st_size, min(len(tiles) * TILE, info.npix)
    rate = "" if info.partial else f", {8 * size / (pixels * info.steps * len(bounds)):.3g} bits a pixel"
    times = [] if info.times is None else [printable(f"  time: {describe_times(info.times)}")]
    return [
        f"{path}: compressed map (.fhz version {container.version}), {format_size(size)}{rate}",
        f"map: {info.grid}{', partial' * info.partial}",
        *times,
        *(f"  {describe_field(column, bound, kind)}" for column, bound in zip(info.columns, bounds, strict=True)),
    ]


def _read(path: str | Path, offset: int, count: int) -> bytes:
    with Path(path).open("rb") as file:
        file.seek(offset)
        return file.read(count)


class _CompressedMap(Source):
    def __init__(self, path: str | Path, container: Container, header: Header, step: int) -> None:
        self.info, self.tiles = header.info.without_times(), header.tiles
        self._path, self._container, self._cuts = path, container, cut(header.tiles)
        count = 2 * len(self._cuts) * len(self.info.columns)
        self._entries = range(len(container))[step * count : (step + 1) * count]
        self._held: dict[int, list[Piece]] = {}
        self._decoding = threading.Lock()
        with naming(path):
            container.verify(self._entries)

    def read(self, start: int, stop: int) -> np.ndarray:
        values = np.full((len(self.info.columns), (stop - start) * TILE), np.nan, self.info.read_dtype)
        for row, (column, valid) in zip(values, self._span(start, stop), strict=False):
            np.copyto(row[: len(column)], column, casting="unsafe", where=valid)
        return values.reshape(len(values), -1, TILE)

    def read_exact(self, start: int, stop: int) -> tuple[np.ndarray, list[np.ndarray]]:
        spans = self._span(start, stop)
        listed = np.any([valid for _, valid in spans], axis=0) if self.info.partial else slice(None)
        pixels = tile_pixels(self.tiles[start:stop])[: len(spans[0][0])]
        return pixels[listed], [_with_gaps(column[listed], valid[listed]) for column, valid in spans]

    def _span(self, start: int, stop: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return each field's values in `tiles[start:stop]`, and which are valid."""
        parts = [([np.zeros(0, column.dtype)], [np.zeros(0, bool)]) for column in self.info.columns]
        for number, (first, end) in enumerate(self._cuts):
            if first < stop and start < end:
                within = slice(max(start - first, 0) * TILE, (stop - first) * TILE)
                for (values, valid), piece in zip(parts, self._fields(number), strict=True):
                    values.append(piece.values[within])
                    valid.append(piece.valid[within])
        return [(np.concatenate(values), np.concatenate(valid)) for values, valid in parts]

    def _fields(self, number: int) -> list[Piece]:
        """Return the fields of one piece. The next pieces are decoded with it, where threads would be idle."""
        from fasthp.codec.placement import THREADS, in_threads  # Numba is slow to import, and `describe` needs none

        with self._decoding, naming(self._path):
            if number not in self._held:
                self._held, fields = {}, len(self.info.columns)
                numbers = range(number, min(number + max(THREADS // fields, 1), len(self._cuts)))
                placements = {n: place_on_grid(self.info.grid, self.tiles[slice(*self._cuts[n])]) for n in numbers}
                jobs = (partial(self._decode, placements[n], n, field) for n in numbers for field in range(fields))
                decoded = list(in_threads(jobs))
                self._held = {n: decoded[(n - number) * fields :][:fields] for n in numbers}
            return self._held[number]

    def _decode(self, placement: Placement, number: int, field: int) -> Piece:
        from fasthp.codec.values import decode_piece

        first = 2 * (number * len(self.info.columns) + field)
        blobs = map(self._container.blob, self._entries[first : first + 2])
        return decode_piece(placement, np.dtype(self.info.columns[field].dtype), *blobs)


def _with_gaps(values: np.ndarray, valid: np.ndarray) -> np.ndarray:
    if valid.all():
        return values
    return np.where(valid, values, np.nan) if values.dtype.kind == "f" else np.ma.MaskedArray(values, ~valid)
