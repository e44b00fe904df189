"""The bytes of a FITS file. astropy parses the headers; the rows are read by position, from any thread."""

import gzip
import math
import mmap
import os
import re
import tempfile
import threading
import warnings
import weakref
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from astropy.io import fits

from fasthp.errors import InputError
from fasthp.io.source import Cards, Column
from fasthp.io.table import Coding, Table

SLAB_BYTES = 16 << 20  # the most that one thread reads at once
HELD_BYTES = 512 << 20  # columns that need reordering are held in memory up to this size
MAX_UNPACKED_BYTES = 32 << 30  # ten float32 columns at Nside 8192 take 30 GiB
BLOCK_BYTES = 2880
MAX_FIELDS = 998  # a table has at most 999 columns, and one may list the pixels
_MOST_HEADER_BYTES = 16 << 20  # in all

_per_thread = threading.local()
COMMENTARY_KEYS = ("COMMENT", "HISTORY")  # each is kept as one text, with a line for each card
INDEX_NAMES = ("PIXEL", "PIX", "UNIQ")
_LAYOUT_KEY = re.compile(
    r"|SIMPLE|EXTEND|XTENSION|BITPIX|NAXIS\d*|PCOUNT|GCOUNT|TFIELDS|THEAP|CHECKSUM|DATASUM|CONTINUE|END"
    r"|T(TYPE|FORM|UNIT|NULL|SCAL|ZERO|DISP|DIM|BCOL|COMM|UCD|[DL]MIN|[DL]MAX)\d+|BANDSHDU"
    r"|AX(NAM|UNI|SPC)\d|TVAR\d+|TAX\d_\d+"
    r"|PIXTYPE|ORDERING|NSIDE|ORDER|NPIX|OBS_NPIX|FIRSTPIX|LASTPIX|INDXSCHM|GRAIN|BAD_DATA|MOC|MOCORDER"
)


@dataclass(frozen=True)
class FitsColumn:
    """A numeric column, with `repeat` numbers that start `offset` bytes into each row."""

    column: Column
    coding: Coding
    offset: int
    repeat: int
    number: int  # in its table, from 1


@dataclass(frozen=True)
class Hdu:
    number: int
    cards: Cards
    header_start: int  # in bytes
    start: int  # of the data
    size: int  # of the data, without their padding
    columns: tuple[FitsColumn, ...]  # none unless it is a binary table

    @property
    def rows(self) -> int:
        return int(self.cards["NAXIS2"])

    @property
    def row_bytes(self) -> int:
        return int(self.cards["NAXIS1"])


class FitsFile:
    def __init__(self, path: Path) -> None:
        with _open_plain(path) as stream:
            self.descriptor = os.dup(stream.fileno())
        weakref.finalize(self, os.close, self.descriptor)
        self.size = os.fstat(self.descriptor).st_size
        if os.pread(self.descriptor, 6, 0) != b"SIMPLE":
            raise InputError("this gzip file holds no FITS file: unpack it first")
        with os.fdopen(os.dup(self.descriptor), "rb") as stream:
            self.hdus = _parse_headers(stream)

    def read_hdu(self, hdu: Hdu) -> Iterator[bytes]:
        """Yield the header, and then the data with their padding, in parts of whole blocks."""
        if self.size < hdu.start + hdu.size:
            raise InputError(f"HDU {hdu.number} of the FITS file is truncated: get the file again")
        most = SLAB_BYTES // BLOCK_BYTES * BLOCK_BYTES
        for start, stop in ((hdu.header_start, hdu.start), (hdu.start, hdu.start + hdu.size + -hdu.size % BLOCK_BYTES)):
            for at in range(start, stop, most):
                count = min(most, stop - at)
                yield os.pread(self.descriptor, count, at).ljust(count, b"\0")  # some files end unpadded


class FitsTable(Table):
    """Columns of one binary table, all with the same `repeat`."""

    def __init__(self, file: FitsFile, hdu: Hdu, columns: Sequence[FitsColumn]) -> None:
        self._file, self._hdu, self._columns, self._repeat = file, hdu, columns, columns[0].repeat
        super().__init__(hdu.rows * self._repeat)

    def span(self, start: int, stop: int) -> list[np.ndarray]:
        slab_rows = SLAB_BYTES // self._hdu.row_bytes
        if not slab_rows:  # some files hold a whole map in one row
            return self._take_mapped(np.arange(start, stop))
        first_row, end_row = start // self._repeat, -(-stop // self._repeat)
        results = [
            np.empty((end_row - first_row, self._repeat), column.coding.stored.newbyteorder("="))
            for column in self._columns
        ]
        for row in range(first_row, end_row, slab_rows):
            count = min(slab_rows, end_row - row)
            for result, view in zip(results, self._read_rows(row, count), strict=True):
                result[row - first_row :][:count] = view
        return [result.ravel()[start % self._repeat :][: stop - start] for result in results]

    def take(self, entries: np.ndarray) -> list[np.ndarray]:
        size = self.length * sum(column.coding.stored.itemsize for column in self._columns)
        return super().take(entries) if size <= HELD_BYTES else self._take_mapped(entries)

    def _take_mapped(self, entries: np.ndarray) -> list[np.ndarray]:
        # The memory map lasts for this call only, so the pages that it touches do not stay resident.
        mapped = mmap.mmap(self._file.descriptor, self._file.size, access=mmap.ACCESS_READ)
        places = np.divmod(entries, self._repeat)
        return [view[places] for view in self._views(mapped, self._hdu.start, self._hdu.rows)]

    def _read_rows(self, first: int, count: int) -> list[np.ndarray]:
        """Return views [count, repeat] of a buffer that this thread's next call reuses."""
        if not hasattr(_per_thread, "slab"):
            _per_thread.slab = np.empty(SLAB_BYTES, np.uint8)
        slab = _per_thread.slab[: count * self._hdu.row_bytes]
        if os.preadv(self._file.descriptor, [slab], self._hdu.start + first * self._hdu.row_bytes) != len(slab):
            raise InputError("the FITS file was truncated while it was being read")
        return self._views(slab, 0, count)

    def _views(self, buffer: Any, start: int, rows: int) -> list[np.ndarray]:
        return [
            np.ndarray(
                (rows, self._repeat),
                column.coding.stored,
                buffer,
                start + column.offset,
                strides=(self._hdu.row_bytes, column.coding.stored.itemsize),
            )
            for column in self._columns
        ]


def _open_plain(path: Path) -> IO[bytes]:
    """Open the file, or a nameless unpacked copy of it, as gzip cannot be read by position."""
    with path.open("rb") as stream:
        if stream.read(2) != b"\x1f\x8b":
            return path.open("rb")
    copy = tempfile.TemporaryFile()  # noqa: SIM115 (the caller closes it)
    try:
        with gzip.open(path) as packed:
            _unpack(packed, copy)
    except InputError:
        copy.close()
        raise
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        copy.close()
        raise InputError(f"the gzip file is truncated or damaged ({error}): get it again") from error
    copy.seek(0)
    return copy


def _unpack(packed: gzip.GzipFile, copy: IO[bytes]) -> None:
    """Unpack only what the headers account for, so that a small file cannot fill the disk unannounced."""
    room = _MOST_HEADER_BYTES
    while header := _next_header(packed, room):
        copy.write(header)
        room, size = room - len(header), _data_size(header)
        if copy.tell() + size > MAX_UNPACKED_BYTES:
            raise InputError(f"the file unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 30} GiB: gunzip it")
        while size > 0 and (data := packed.read(min(size, 1 << 20))):
            size -= copy.write(data)
    packed.read(1 << 20)  # to reach the checksum, past any stray bytes


def _next_header(packed: gzip.GzipFile, room: int) -> bytes:
    header = bytearray()
    while len(header) < room and (block := packed.read(BLOCK_BYTES)):
        header += block
        if not header.startswith((b"SIMPLE", b"XTENSION")):
            return b""
        if any(block.startswith(b"END     ", start) for start in range(0, BLOCK_BYTES, 80)):
            break
    return bytes(header)


def _data_size(header: bytes) -> int:
    with warnings.catch_warnings(action="ignore"):
        try:
            return int(fits.Header.fromstring(header).data_size_padded)
        except Exception:  # `_parse_headers` will name the damage
            return 0


def _parse_headers(stream: IO[bytes]) -> list[Hdu]:
    hdus: list[Hdu] = []
    with warnings.catch_warnings(action="ignore"):  # real files break the standard in many harmless ways
        try:
            with fits.open(stream, memmap=False, disable_image_compression=True) as opened:
                for hdu in opened:
                    if hdu.size < 0:  # astropy would step backwards, and read the same headers for ever
                        raise ValueError("it gives a negative size")
                    cards = _readable_cards(hdu.header)
                    columns = _numeric_columns(hdu, cards) if isinstance(hdu, fits.BinTableHDU) else ()
                    places = hdu.fileinfo()
                    hdus.append(Hdu(len(hdus), cards, places["hdrLoc"], places["datLoc"], hdu.size, columns))
        except Exception as error:  # astropy raises many types for a damaged header
            if not any(hdu.columns for hdu in hdus):  # after a table it is only stray bytes
                raise InputError(f"a FITS header is truncated or damaged ({error}): get the file again") from error
    return hdus


def _readable_cards(header: fits.Header) -> Cards:
    cards: Cards = {}
    for card in header.cards:
        card.verify("silentfix+ignore")
        if isinstance(card.value, str | int | float):
            cards.setdefault(card.keyword, card.value)
    for key in cards.keys() & COMMENTARY_KEYS:
        cards[key] = "\n".join(map(str, header[key]))
    return cards


def _numeric_columns(hdu: fits.BinTableHDU, cards: Cards) -> tuple[FitsColumn, ...]:
    if cards.get("ZIMAGE") or cards.get("ZTABLE"):  # tile compression: the rows are not values
        return ()
    columns, offset = [], 0
    for place, column in enumerate(hdu.columns):
        if column.format.format in "LBIJKED" and column.format.repeat:
            coding = _coding(column, cards)
            name, unit = (column.name or "").strip() or f"COLUMN{place}", str(cards.get(f"TUNIT{place + 1}", ""))
            described = Column(name, unit, coding.dtype.name)
            columns.append(FitsColumn(described, coding, offset, column.format.repeat, place + 1))
        offset += column.dtype.itemsize
    if offset > int(cards["NAXIS1"]):
        raise ValueError("the columns are wider than a row")
    return tuple(columns)


def _coding(column: fits.Column, cards: Cards) -> Coding:
    return Coding(
        column.dtype.base.newbyteorder(">"),
        fills=tuple(fill for fill in (column.null, cards.get("BAD_DATA")) if isinstance(fill, int | float)),
        scale=column.bscale or 1,
        offset=column.bzero or 0,
        logical=column.format.format == "L",
    )


def descriptive(cards: Cards) -> Cards:
    """Return the cards that stay true when the map is written in another layout."""
    return {key: value for key, value in cards.items() if _is_descriptive(key.strip().upper(), value)}


def _is_descriptive(key: str, value: str | float) -> bool:
    if key == "OBJECT":  # healpy keeps the layout here, others the name of what was observed
        return value not in ("FULLSKY", "PARTIAL")
    writable = "=" not in key and (isinstance(value, str | int) or math.isfinite(value))
    return writable and not _LAYOUT_KEY.fullmatch(key)
