"""Opening a map, whatever holds it. Each format's libraries are imported only when it is met."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from fasthp.errors import InputError
from fasthp.io.choices import Choices, UnknownOrderingError, find_column, list_columns, nside_of
from fasthp.io.coding import Coding
from fasthp.io.locations import is_url
from fasthp.io.map_info import Column, MapInfo, check_nside, is_numeric
from fasthp.io.masks import MaskedMap
from fasthp.io.ordering import ordering_name
from fasthp.io.outputs import is_zarr_store
from fasthp.io.source import Source
from fasthp.io.table import ArrayTable, StoredMap, TableMap
from fasthp.sphere.grids import Healpix


def open_map(
    path: str | Path,
    *,
    fields: Sequence[str | int] | None = None,
    all_fields: bool = False,
    hdu: int | None = None,
    ordering: str | None = None,
    mask: str | Path | Source | None = None,
    multiorder_nside: int | None = None,
) -> Source:
    """Open a HEALPix map in a FITS file or a Zarr store.

    `fields` are names in any letter case or indices from 0; the default is the first column, or every
    column with `all_fields`. `ordering` is "ring" or "nested", for an input that does not say. `mask` is
    a column of the input, the path of another map, or a Source. `multiorder_nside` is the Nside at which
    a multi-order map is read.
    """
    fields = (fields,) if isinstance(fields, str | int) else tuple(() if fields is None else fields)
    choices = Choices(fields, all_fields, hdu, ordering, multiorder_nside)
    with _naming(path):
        stored = _choose_map(path, hdu)
        source = stored.open(choices)
    if mask is None:
        return source
    return MaskedMap(source, mask if isinstance(mask, Source) else _open_mask(mask, stored, choices))


def open_unmasked(path: str | Path, choices: Choices) -> TableMap:
    """Open a map so that its exact stored values can be read too."""
    with _naming(path):
        return _choose_map(path, choices.hdu).open(choices)


def array_map(values: ArrayLike, *, nest: bool, mask: ArrayLike | Source | None = None) -> Source:
    """Wrap an array [npix] or [columns, npix], which is never changed.

    Masked entries, UNSEEN, NaN and infinities are missing. An array `mask` has the same ordering, at any Nside.
    """
    rows = _as_rows(values)
    nside = nside_of(rows.shape[1])
    if nside is None:
        raise InputError(f"a map has the shape [12 Nside^2] or [columns, 12 Nside^2], not {list(np.shape(values))}")
    check_nside(nside, nest=nest)
    names = ["MAP"] if len(rows) == 1 else [f"MAP{place}" for place in range(len(rows))]
    info = MapInfo(Healpix(nside, bool(nest)), tuple(Column(name, dtype=rows.dtype.name) for name in names))
    plain = np.ma.filled(rows.astype(info.read_dtype), np.nan) if np.ma.is_masked(rows) else np.asarray(rows)
    source = TableMap(info, ArrayTable(list(plain)), [Coding(plain.dtype)] * len(rows), nest=nest)
    if mask is None:
        return source
    with _naming("mask"):
        return MaskedMap(source, mask if isinstance(mask, Source) else array_map(mask, nest=nest))


def describe(path: str | Path) -> list[str]:
    """Return the lines that tell what a map file holds."""
    with _naming(path):
        first, *others = _find_maps(path)
        lines = _describe_map(first)
    for other in others:
        try:
            lines += _describe_map(other)
        except InputError as error:  # the first map is still of use
            lines.append(f"HDU {other.number}: not readable as a map: {error}")
    kind = "Zarr store" if first.number is None else "FITS file"
    size = "" if is_url(path) else f", {format_size(size_on_disk(path))}"
    return [f"{path}: HEALPix {kind}{size}", *lines]


def size_on_disk(path: str | Path) -> int:
    """Return the bytes in a file, or in all the files of a store."""
    return sum(file.stat().st_size for file in (Path(path), *Path(path).rglob("*")) if file.is_file())


def format_size(size: int) -> str:
    scale, unit = (1e9, "GB") if size >= 1e9 else (1e6, "MB") if size >= 1e6 else (1e3, "kB")
    return f"{size / scale:.1f} {unit}"


@contextmanager
def _naming(subject: str | Path) -> Iterator[None]:
    """Put `subject` in front of the errors raised inside, and keep them to one line."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{subject}: {' '.join(str(error).split())}") from error.__cause__
    except OSError as error:
        raise InputError(f"{subject}: {error.strerror or error}") from error


def _find_maps(path: str | Path) -> Sequence[StoredMap]:
    if not is_url(path) and not Path(path).is_dir():
        from fasthp.io.fits_reader import find_maps

        return find_maps(Path(path))
    if not is_url(path) and not is_zarr_store(Path(path)):
        raise InputError("this folder is not a Zarr store, or its conversion did not finish")
    from fasthp.io.zarr_reader import ZarrMap

    return [ZarrMap(str(path))]


def _choose_map(path: str | Path, hdu: int | None) -> StoredMap:
    maps = _find_maps(path)
    for stored in maps:
        if hdu in (None, stored.number):
            return stored
    if maps[0].number is None:
        raise InputError("a Zarr store has no HDUs: leave out --hdu")
    numbers = ", ".join(str(stored.number) for stored in maps)
    raise InputError(f"HDU {hdu} is not a HEALPix map; the HDUs with maps are: {numbers}")


def _open_mask(mask: str | Path, stored: StoredMap, choices: Choices) -> Source:
    names = stored.names()
    if isinstance(mask, str) and find_column(names, mask) is not None:
        return stored.open(replace(choices, fields=[mask]))
    if not is_url(mask) and not Path(mask).exists():
        raise InputError(f"the mask {str(mask)!r} is neither a file nor one of the columns {list_columns(names)}")
    try:
        return open_unmasked(mask, Choices())
    except UnknownOrderingError:
        raise InputError(
            f"the mask {mask} does not state its ordering: run `fasthp convert --ordering` on it"
        ) from None


def _as_rows(values: ArrayLike) -> np.ma.MaskedArray:
    try:
        array: np.ma.MaskedArray = np.ma.asarray(values)
    except ValueError as error:
        raise InputError("the columns of a map must all have the same length") from error
    if not is_numeric(array.dtype):
        raise InputError(f"a map holds real numbers of at most 64 bits, not {array.dtype}")
    if array.ndim not in (1, 2) or not array.size:
        raise InputError(f"a map has the shape [npix] or [columns, npix], not {list(array.shape)}")
    return array if array.ndim == 2 else array[None]


def _describe_map(stored: StoredMap) -> list[str]:
    # Any ordering will do to learn the rest of a map that states none.
    source = stored.open(Choices(all_fields=True, ordering=None if stored.ordering else "ring"))
    info = source.info
    facts = [
        f"Nside {info.nside}",
        ordering_name(info.nest) if stored.ordering else "ordering not stated",
        f"frame {info.cards.get('COORDSYS', 'not stated')}",
        f"{source.listed_count:,} of {info.npix:,} pixels" if info.partial else f"{info.npix:,} pixels",
    ]
    width = max(len(column.name) for column in info.columns)
    columns = [f"  {place:>2}  {c.name:<{width}}  {c.dtype:<7}  {c.unit}" for place, c in enumerate(info.columns)]
    title = "map" if stored.number is None else f"HDU {stored.number}"
    return [f"{title}: {', '.join(facts)}", *(f"  {note}" for note in source.notes), *map(str.rstrip, columns)]
