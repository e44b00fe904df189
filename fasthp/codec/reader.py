"""A .fhz file as a map: its header and the limits on that, and its pieces, decoded a few at a time."""

import threading
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from fasthp.codec.envelope import Container, whole_numbers
from fasthp.codec.extensions import describe_extensions, open_extensions
from fasthp.codec.links import Links, Run
from fasthp.codec.placement import PIECE_TILES, Piece, Placement, cut, place_on_grid
from fasthp.codec.request import ABSOLUTE, KINDS, LOCAL, LOCAL_SHARE, RELATIVE
from fasthp.errors import InputError
from fasthp.io.files import FHZ_MAGIC, format_size, naming
from fasthp.io.source import Extension, MapInfo, Series, Source, tile_pixels
from fasthp.io.times import describe_times
from fasthp.sphere.grids import TILE, Scattered, tile_count

if TYPE_CHECKING:
    from fasthp.codec.references import Earlier, Trace

MAX_VALUES = 1 << 36  # in all fields and steps
MAX_PIECE_VALUES = 1 << 28  # of all fields in one piece, which are in memory together
MAX_STREAMS = 1 << 20  # steps times pieces times fields


class Header(NamedTuple):
    info: MapInfo
    tiles: np.ndarray
    bounds: list[float | None]  # of each column: 0 if it is exact, and None if only its size was set
    kind: str = ABSOLUTE  # of those bounds
    links: Links = Links()
    extensions: tuple[Extension, ...] = ()

    def sections(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the metadata and the index."""
        breaks = np.flatnonzero(np.diff(self.tiles) > 1)
        edges = np.sort(np.concatenate([self.tiles[[0, *breaks + 1]], self.tiles[[*breaks, -1]] + 1]))
        index = {"bounds": self.bounds, "tiles": np.diff(edges, prepend=0).tolist()} | self.links.to_json()
        return self.info.to_json(), index | ({} if self.kind == ABSOLUTE else {"kind": self.kind})

    @classmethod
    def of(cls, path: str | Path, container: Container) -> Self:
        metadata, index = container.metadata, container.index
        info, bounds = MapInfo.from_json(metadata), index.get("bounds")
        tiles = _parse_tiles(index.get("tiles"), info)
        if not (isinstance(bounds, list) and all(bound is None or type(bound) is float for bound in bounds)):
            raise InputError("the index is malformed")
        if (kind := index.get("kind", ABSOLUTE)) not in KINDS:
            raise InputError("the index names an unknown kind of bound")
        extensions, entries = open_extensions(path, container)
        if len(bounds) != len(info.columns) or entries != 2 * count_streams(info, tiles):
            raise InputError("the header declares more or less than the file holds")
        return cls(info, tiles, bounds, kind, Links.from_json(index, info, tiles), extensions)


def count_streams(info: MapInfo, tiles: np.ndarray) -> int:
    """Return how many pieces of fields there are, or raise InputError past the limits."""
    if isinstance(info.grid, Scattered):
        raise InputError("scattered points cannot be compressed: only maps on a grid can")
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


def describe_fields(info: MapInfo, bounds: Sequence[float | None], kind: str) -> list[str]:
    """Return a line for each variable, with the promise for all its levels."""
    lines = []
    for variable in info.variables:
        column, own = info.columns[variable.columns[0]], [bounds[place] for place in variable.columns]
        along = "".join(f", {len(info.axes[axis].values)} x {info.axes[axis].name}" for axis in variable.axes)
        lines.append(printable(f"{column.name} ({column.dtype}{along}): {_promise(own, column.unit, kind)}"))
    return lines


def _promise(bounds: Sequence[float | None], unit: str, kind: str) -> str:
    if None in bounds:
        return "no bound on the error"
    if not (lossy := sorted(set(filter(None, bounds)))):
        return "exact"
    span = f"{lossy[0]:.10g}" + f" to {lossy[-1]:.10g}" * (len(lossy) > 1)
    if kind == RELATIVE:
        return f"within {span} of each value's own size"
    return f"within {span} {unit}".rstrip() + f" and {LOCAL_SHARE:.0%} of the local spread" * (kind == LOCAL)


def printable(text: str) -> str:
    return text if text.isprintable() else repr(text)[1:-1]


def is_compressed(path: str | Path) -> bool:
    """Whether `path` is meant as a .fhz file, by its name or its first bytes."""
    return Path(path).is_file() and (Path(path).suffix.lower() == ".fhz" or _read(path, 0, len(FHZ_MAGIC)) == FHZ_MAGIC)


def open_compressed(path: str | Path) -> Source:
    """Open a .fhz file. A step's checksums are verified when it is opened, and it is decoded as it is read."""
    file = _CompressedFile(path)
    header, open_step = file.header, partial(_CompressedMap, file)
    return open_step(0) if header.info.times is None else Series(header.info, header.tiles, open_step)


def open_container(path: str | Path) -> tuple[Container, Header]:
    with naming(path):
        container = Container(partial(_read, path), Path(path).stat().st_size)
        return container, Header.of(path, container)


def describe(path: str | Path) -> list[str]:
    """Return the lines that tell what a .fhz file holds, once all its checksums are verified."""
    container, (info, tiles, bounds, kind, _, extensions) = open_container(path)
    with naming(path):
        container.verify(range(len(container)))
    size, pixels = Path(path).stat().st_size, min(len(tiles) * TILE, info.npix)
    rate = "" if info.partial else f", {8 * size / (pixels * info.steps * len(bounds)):.3g} bits a pixel"
    times = [] if info.times is None else [printable(f"  time: {describe_times(info.times)}")]
    return [
        f"{path}: compressed map (.fhz version {container.version}), {format_size(size)}{rate}",
        f"map: {info.grid}{', partial' * info.partial}",
        *times,
        *(f"  {line}" for line in describe_fields(info, bounds, kind)),
        *[f"also, exactly: {describe_extensions(extensions)}"] * bool(extensions),
    ]


def _read(path: str | Path, offset: int, count: int) -> bytes:
    with Path(path).open("rb") as file:
        file.seek(offset)
        return file.read(count)


class _CompressedFile:
    """The steps of a run share their decoded pieces, until another run is read."""

    def __init__(self, path: str | Path) -> None:
        self.path, (self.container, self.header) = path, open_container(path)
        self.cuts, self.fields = cut(self.header.tiles), len(self.header.info.columns)
        self._verified: set[int] = set()
        self._decoding = threading.Lock()
        self._first, self._runs = 0, dict[int, _DecodedRun]()

    def verify(self, step: int) -> None:
        """Check the checksums of all that a step is decoded from."""
        count = 2 * len(self.cuts) * self.fields
        with naming(self.path):
            for earlier in range(step - step % self.header.links.steps, step + 1):
                if earlier not in self._verified:
                    self.container.verify(range(earlier * count, (earlier + 1) * count))
                    self._verified.add(earlier)

    def decode(self, step: int, numbers: range) -> list[list[Piece]]:
        """Return the fields of some pieces of a step."""
        from fasthp.codec.placement import THREADS, in_threads

        links, first = self.header.links, step - step % self.header.links.steps
        count, stop = min(links.steps, self.header.info.steps - first) * self.fields, (step - first + 1) * self.fields
        with self._decoding, naming(self.path):
            runs, self._runs = self._runs if first == self._first else {}, {}  # an error leaves nothing half done
            # Steps that are read in turn are decoded ahead, as one field's step can be worked on beside another's next.
            held = min(len(runs[number].pieces) if number in runs else 0 for number in numbers)
            ahead = min(stop + 2 * (THREADS - 1) * self.fields, count) if 0 < held < stop else stop
            depths, jobs = links.depths(ahead), []
            for number in numbers:
                if number not in runs:
                    tiles = self.header.tiles[slice(*self.cuts[number])]
                    runs[number] = _DecodedRun(place_on_grid(self.header.info.grid, tiles), Run(links, count), {})
                jobs += [(depths[plane], number, plane) for plane in range(len(runs[number].pieces), ahead)]
            jobs.sort()
            made = (runs[n].run.job(p, partial(self._decode, runs[n].placement, first, n, p)) for _, n, p in jobs)
            for (_, number, plane), piece in zip(jobs, in_threads(made), strict=True):
                runs[number].pieces[plane] = piece
            self._first, self._runs = first, runs if links.steps > 1 else {}
            return [[runs[number].pieces[plane] for plane in range(stop - self.fields, stop)] for number in numbers]

    def _decode(
        self, placement: Placement, first: int, number: int, plane: int, earlier: "Earlier"
    ) -> tuple[Piece, "Trace"]:
        from fasthp.codec.values import decode_piece  # Numba is slow to import, and `describe` needs none

        step, field = divmod(plane, self.fields)
        entry = 2 * (((first + step) * len(self.cuts) + number) * self.fields + field)
        dtype = np.dtype(self.header.info.columns[field].dtype)
        return decode_piece(placement, dtype, self.container.blob(entry), self.container.blob(entry + 1), earlier)


class _DecodedRun(NamedTuple):
    placement: Placement
    run: Run
    pieces: dict[int, Piece]  # by plane: all those of its first steps


class _CompressedMap(Source):
    def __init__(self, file: _CompressedFile, step: int) -> None:
        self.info, self.tiles = file.header.info.without_times(), file.header.tiles
        self.extensions = file.header.extensions
        self._file, self._step, self._cuts = file, step, file.cuts
        self._held: dict[int, list[Piece]] = {}
        self._decoding = threading.Lock()
        file.verify(step)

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
        from fasthp.codec.placement import THREADS

        with self._decoding:
            if number not in self._held:
                self._held, abreast = {}, 1 if self._file.header.links.planes else self._file.fields
                ahead = min(THREADS // abreast, MAX_PIECE_VALUES // (self._file.fields * PIECE_TILES * TILE))
                numbers = range(number, min(number + max(ahead, 1), len(self._cuts)))
                self._held = dict(zip(numbers, self._file.decode(self._step, numbers), strict=True))
            return self._held[number]


def _with_gaps(values: np.ndarray, valid: np.ndarray) -> np.ndarray:
    if valid.all():
        return values
    return np.where(valid, values, np.nan) if values.dtype.kind == "f" else np.ma.MaskedArray(values, ~valid)
