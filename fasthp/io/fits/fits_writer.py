"""Writing a map as a HEALPix FITS table, one pixel a row."""

import gzip
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import IO

import numpy as np
from astropy.io import fits

from fasthp.errors import InputError
from fasthp.io.files import with_history
from fasthp.io.fits.axis_cards import MAX_AXES, axis_cards, column_titles
from fasthp.io.fits.hdus import BLOCK_BYTES, COMMENTARY_KEYS, INDEX_NAMES, MAX_FIELDS, descriptive
from fasthp.io.ordering import blocks_with_progress, nest_to_ring
from fasthp.io.source import UNSEEN, MapInfo, Source, ordering_name
from fasthp.io.storage import Storage, plan_storage, stored_rows, unique_names

_FORMATS = {"b1": "L", "u1": "B", "i2": "I", "i4": "J", "i8": "K", "f4": "E", "f8": "D"}
_OFFSET_TYPES = {"i1": "u1", "u2": "i2", "u4": "i4", "u8": "i8"}  # FITS stores these in the other half of the range
_LONGEST_TEXT = 68  # of a column's name or unit, which readers expect on one card

Rows = tuple[np.ndarray, list[np.ndarray]]  # pixels, and each column's values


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
    for what, listed, most in (("columns", source.info.columns, MAX_FIELDS), ("axes", source.info.axes, MAX_AXES)):
        if len(listed) > most:
            raise InputError(f"a FITS table holds at most {most} {what}, not {len(listed):,}: write .nc or .zarr")
    source = source.at(0)
    info, storages = source.info, plan_storage(source)
    along_rings = source.along_rings() if info.nest != info.stored_nest else None
    stored = stored_rows(along_rings or source, storages, blocks_with_progress(source, "writing", shown=progress))
    storages = [Storage(np.dtype(np.int32))] * info.partial + storages
    row_type = np.dtype([(f"f{place}", f">{_stored_type(storage.dtype)}") for place, storage in enumerate(storages)])
    own = min(set(range(1, len(source.extensions) + 2)) - {extension.number for extension in source.extensions})
    if not any(extension.number == 0 for extension in source.extensions):
        stream.write(fits.PrimaryHDU().header.tostring().encode("ascii"))
    stream.writelines(part for extension in source.extensions if extension.number < own for part in extension.read())
    header_start = stream.tell()
    stream.write(_header(source, storages, rows=0))
    start, rows = stream.tell(), 0
    for pixels, values in stored if along_rings else _in_output_order(info, stored):
        records = _records(row_type, [pixels.astype(np.int32), *values] if info.partial else values)
        places = np.arange(rows, rows + len(pixels)) if info.partial else pixels
        for first, last in pairwise(_run_bounds(places)):
            stream.seek(start + int(places[first]) * row_type.itemsize)
            stream.write(records[first:last].data)
        rows += len(pixels)
    stream.seek(start + rows * row_type.itemsize)
    stream.write(bytes(-stream.tell() % BLOCK_BYTES))
    stream.writelines(part for extension in source.extensions if extension.number > own for part in extension.read())
    stream.seek(header_start)
    stream.write(_header(source, storages, rows))  # a partial map's length is known only now


def _run_bounds(places: np.ndarray) -> list[int]:
    """Cut rising places into consecutive runs. A NESTED block has one on each ring that it crosses."""
    if len(places) and places[-1] - places[0] == len(places) - 1:
        return [0, len(places)]
    return [*np.flatnonzero(np.diff(places, prepend=-2) != 1).tolist(), len(places)]


def _in_output_order(info: MapInfo, parts: Iterable[Rows]) -> Iterator[Rows]:
    if info.nest == info.stored_nest:
        yield from parts
        return
    if info.partial:  # its rows have no fixed places, so all are sorted together
        listed, columns = zip(*parts, strict=True)
        parts = [(np.concatenate(listed), [np.concatenate(column) for column in zip(*columns, strict=True)])]
    for nested, values in parts:
        pixels = nest_to_ring(info.nside, nested)
        order = np.argsort(pixels)
        yield pixels[order], [column[order] for column in values]


def _stored_type(dtype: np.dtype) -> str:
    return "u1" if dtype.kind == "b" else _OFFSET_TYPES.get(dtype.str[1:], dtype.str[1:])


def _offset(dtype: np.dtype) -> int:
    return 0 if dtype.str[1:] not in _OFFSET_TYPES else -128 if dtype.kind == "i" else 1 << (8 * dtype.itemsize - 1)


def _records(row_type: np.dtype, columns: Sequence[np.ndarray]) -> np.ndarray:
    records = np.empty(len(columns[0]), row_type)
    for place, column in enumerate(columns):
        if column.dtype.kind == "f":
            column = np.where(np.isnan(column), UNSEEN, column)
        elif column.dtype.kind == "b":
            column = np.where(column, ord("T"), ord("F"))
        elif offset := _offset(column.dtype):
            column = (column ^ column.dtype.type(offset)).view(_stored_type(column.dtype))
        records[f"f{place}"] = column
    return records


def _column_cards(number: int, name: str, unit: str, storage: Storage) -> dict[str, object]:
    dtype, offset = storage.dtype, _offset(storage.dtype)
    cards = {
        "TTYPE": name,
        "TFORM": _FORMATS[_OFFSET_TYPES.get(dtype.str[1:], dtype.str[1:])],
        "TUNIT": _on_one_card(unit) or None,
        "TZERO": offset or None,
        "TNULL": None if storage.sentinel is None else storage.sentinel - offset,
    }
    return {f"{key}{number}": value for key, value in cards.items() if value is not None}


def _on_one_card(text: str, room: int = _LONGEST_TEXT) -> str:
    text = _ascii(text)[:room]
    while len(text) + text.count("'") > room:  # a quote is written twice
        text = text[:-1]
    return text


def _header(source: Source, storages: Sequence[Storage], rows: int) -> bytes:
    info = source.info
    names = [_on_one_card(title, _LONGEST_TEXT - 4).strip() or "_" for title in column_titles(info)]
    names = ["PIXEL"] * info.partial + unique_names(names, INDEX_NAMES)
    units = [""] * info.partial + [column.unit for column in info.columns]
    header = fits.BinTableHDU().header
    header.update(NAXIS1=sum(storage.dtype.itemsize for storage in storages), NAXIS2=rows, TFIELDS=len(names))
    for number, column in enumerate(zip(names, units, storages, strict=True), 1):
        header.update(_column_cards(number, *column))
    cards = with_history(descriptive(info.cards), "HISTORY")
    # The input's OBJECT, the name of what was observed, wins over healpy's.
    header.update({key: value for key, value in _layout_cards(info).items() if key not in cards})
    pointers = {extension.keyword: extension.name for extension in source.extensions if extension.keyword}
    for key, value in (axis_cards(info, 1 + info.partial) | pointers).items():
        header.append(_exact_card(key, value))
    with warnings.catch_warnings(action="ignore"):  # about the digits of a number that a long keyword crowds out
        for key, value in cards.items():
            header.extend(_cards(key, value), strip=False, end=True)
        return header.tostring().encode("ascii")


def _exact_card(key: str, value: str | float) -> fits.Card:
    """astropy would cut a number to 20 characters."""
    if isinstance(value, str):
        return fits.Card(key, _ascii(value))
    return fits.Card.fromstring(f"{key:8}= {float(value)!r:>20}".upper())


def _cards(key: str, value: str | float) -> list[fits.Card]:
    """Return an entry as cards. One that no card can hold becomes a comment."""
    if key in COMMENTARY_KEYS:
        return [fits.Card(key, _ascii(line)) for line in str(value).split("\n")]
    keyword = key if re.fullmatch(r"[A-Z0-9_-]{1,8}", key) else f"HIERARCH {_ascii(key)}"
    with suppress(ValueError, fits.VerifyError):
        card = fits.Card(keyword, _ascii(value) if isinstance(value, str) else value)
        if len(card.image) % 80 == 0 and fits.Card.fromstring(card.image).rawkeyword == _ascii(key):
            return [card]
    return _cards("COMMENT", f"{key}: {value}")


def _layout_cards(info: MapInfo) -> dict[str, object]:
    cards = {"PIXTYPE": "HEALPIX", "ORDERING": ordering_name(info.nest), "NSIDE": info.nside, "BAD_DATA": UNSEEN}
    if info.partial:
        return cards | {"INDXSCHM": "EXPLICIT", "OBJECT": "PARTIAL"}
    return cards | {"INDXSCHM": "IMPLICIT", "OBJECT": "FULLSKY", "FIRSTPIX": 0, "LASTPIX": info.npix - 1}


def _ascii(text: str) -> str:
    """Escape the characters that a FITS header cannot hold."""
    return "".join(letter if " " <= letter <= "~" else letter.encode("unicode_escape").decode() for letter in text)
