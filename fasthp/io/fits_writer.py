"""Writing a map as a HEALPix FITS table, one pixel a row."""

import gzip
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import IO

import numpy as np
from astropy.io import fits

from fasthp.io.cards import descriptive
from fasthp.io.map_info import MapInfo
from fasthp.io.ordering import Piece, nest_to_ring, ordering_name, pieces
from fasthp.io.source import UNSEEN, Source

_FITS_BLOCK_BYTES = 2880
_FORMATS = {"i4": "J", "f4": "E", "f8": "D"}


def write_fits(source: Source, path: Path, *, progress: bool) -> None:
    with path.open("wb") as stream:
        _write_file(source, stream, progress)


def write_gzipped_fits(source: Source, path: Path, *, progress: bool) -> None:
    # The header is finished last, and a gzip stream cannot go back to it.
    with tempfile.TemporaryFile(dir=path.parent) as plain, path.open("wb") as stream:
        _write_file(source, plain, progress)
        plain.seek(0)
        with gzip.GzipFile("", "wb", compresslevel=1, fileobj=stream) as packed:
            shutil.copyfileobj(plain, packed, 1 << 20)


def _write_file(source: Source, stream: IO[bytes], progress: bool) -> None:
    info = source.info
    row_type = _row_type(info)
    stream.write(_headers(info, row_type, rows=0))
    start, rows = stream.tell(), 0
    for pixels, values in _in_output_order(info, pieces(source, progress=progress)):
        records = _records(row_type, pixels if info.partial else None, values)
        places = np.arange(rows, rows + len(pixels)) if info.partial else pixels
        # A NESTED block falls into one run on each ring that it crosses.
        bounds = [*np.flatnonzero(np.diff(places, prepend=-2) != 1).tolist(), len(places)]
        for first, last in pairwise(bounds):
            stream.seek(start + int(places[first]) * row_type.itemsize)
            stream.write(records[first:last].data)
        rows += len(pixels)
    stream.seek(start + rows * row_type.itemsize)
    stream.write(bytes(-stream.tell() % _FITS_BLOCK_BYTES))
    stream.seek(0)
    stream.write(_headers(info, row_type, rows))  # a partial map's length is known only now


def _in_output_order(info: MapInfo, parts: Iterable[Piece]) -> Iterator[Piece]:
    if info.nest == info.stored_nest:
        yield from parts
        return
    if info.partial:  # its rows have no fixed places, so all are sorted together
        listed, columns = zip(*parts, strict=True)
        parts = [(np.concatenate(listed), np.concatenate(columns, axis=1))]
    for nested, values in parts:
        pixels = nest_to_ring(info.nside, nested)
        order = np.argsort(pixels)
        yield pixels[order], values[:, order]


def _row_type(info: MapInfo) -> np.dtype:
    types = [np.dtype(np.int32)] * info.partial + [column.float_dtype for column in info.columns]
    return np.dtype([(f"f{place}", dtype.newbyteorder(">")) for place, dtype in enumerate(types)])


def _records(row_type: np.dtype, pixels: np.ndarray | None, values: np.ndarray) -> np.ndarray:
    records = np.empty(values.shape[1], row_type)
    columns = [np.where(np.isnan(column), UNSEEN, column) for column in values]
    for place, column in enumerate(columns if pixels is None else [pixels, *columns]):
        records[f"f{place}"] = column
    return records


def _headers(info: MapInfo, row_type: np.dtype, rows: int) -> bytes:
    labels = [("PIXEL", "")] * info.partial + [(column.name, column.unit) for column in info.columns]
    header = fits.BinTableHDU().header
    header.update(NAXIS1=row_type.itemsize, NAXIS2=rows, TFIELDS=len(labels))
    for number, (name, unit) in enumerate(labels, 1):
        header[f"TTYPE{number}"] = _ascii(name)
        header[f"TFORM{number}"] = _FORMATS[row_type[number - 1].str[1:]]
        if unit:
            header[f"TUNIT{number}"] = _ascii(unit)
    header.update(_layout_cards(info))
    for key, value in descriptive(info.cards).items():
        keyword = key if re.fullmatch(r"[A-Z0-9_-]{1,8}", key) else f"HIERARCH {_ascii(key)}"
        header[keyword] = _ascii(value) if isinstance(value, str) else value
    with warnings.catch_warnings(action="ignore"):  # about the digits of a number that a long keyword crowds out
        return (fits.PrimaryHDU().header.tostring() + header.tostring()).encode("ascii")


def _layout_cards(info: MapInfo) -> dict[str, object]:
    cards = {"PIXTYPE": "HEALPIX", "ORDERING": ordering_name(info.nest), "NSIDE": info.nside, "BAD_DATA": UNSEEN}
    if info.partial:
        return cards | {"INDXSCHM": "EXPLICIT", "OBJECT": "PARTIAL"}
    return cards | {"INDXSCHM": "IMPLICIT", "OBJECT": "FULLSKY", "FIRSTPIX": 0, "LASTPIX": info.npix - 1}


def _ascii(text: str) -> str:
    """Escape the characters that a FITS header cannot hold."""
    return "".join(letter if " " <= letter <= "~" else letter.encode("unicode_escape").decode() for letter in text)
