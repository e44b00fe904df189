"""HEALPix maps in FITS binary tables, flat or multi-order."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from fasthp.errors import InputError
from fasthp.io.fits.axis_cards import choose, list_values, read_axes
from fasthp.io.fits.hdus import INDEX_NAMES, FitsColumn, FitsFile, FitsTable, Hdu, descriptive
from fasthp.io.meaning import KINDS, Meaning, stated_meanings
from fasthp.io.source import Axis, Cards, Column, Extension, MapInfo, check_nside
from fasthp.io.table import ArrayTable, Choices, Coding, StoredMap, TableMap, find_column, nside_of, whole_number
from fasthp.sphere.grids import Healpix

_INHERITED_CARDS = ("NSIDE", "ORDERING", "POLCCONV")  # some files give them in the primary header only
DEFAULT_MAX_NSIDE = 512
_FIRST_UNIQ = 4 ** np.arange(1, 32)  # of each order from 0 to 30: uniq = 4^(order + 1) + pixel


class FitsMap(StoredMap):
    """The map in one HDU, as far as its header tells."""

    kind, number_name, first_is_default = "HEALPix FITS file", "HDU", True

    def __init__(self, file: FitsFile, hdu: Hdu, maps: Sequence[Hdu]) -> None:
        self._file, self._hdu, self.number = file, hdu, hdu.number
        self._maps = {each.number for each in maps}
        primary = file.hdus[0].cards
        self._cards = hdu.cards | {key: primary[key] for key in _INHERITED_CARDS if key in primary.keys() - hdu.cards}
        self._cards |= _frame_card(hdu.cards, primary)
        self.ordering = self._text("ORDERING") or None

    def names(self) -> list[str]:
        if self._along_axes is not None:
            return [variable.name for variable in self._along_axes.variables]
        return [column.column.name for column in self._map_columns(self._index_column())]

    def extra_dimensions(self, name: str) -> list[str]:
        return [f"{axis.name}: {list_values(axis)}" for axis in (self._along_axes.axes if self._along_axes else ())]

    def open(self, choices: Choices) -> TableMap:
        source = self._open(choices)
        source.extensions = self._extensions(set() if choices.hdu is None else self._maps - {self.number})
        return source

    def _extensions(self, left_out: set[int]) -> tuple[Extension, ...]:
        """Return the other HDUs. Whoever chooses one map by its HDU leaves out the other maps, and nothing else."""
        extensions = []
        for number, hdu in enumerate(hdu for hdu in self._file.hdus if hdu.number not in left_out):
            if hdu is not self._hdu and (number or _says_something(hdu)):
                name = str(hdu.cards.get("EXTNAME", "")).strip()
                keyword = "BANDSHDU" if name and name.upper() == self._text("BANDSHDU") else ""
                extensions.append(Extension(number, name, keyword, partial(self._file.read_hdu, hdu)))
        return tuple(extensions)

    def _open(self, choices: Choices) -> TableMap:
        self._check_complete()
        index = self._index_column()
        chosen, axes = self._choose(self._map_columns(index), choices)
        pixels = None if index is None else index.coding.exact(self._whole([index])[0])
        if pixels is not None and self.ordering == "NUNIQ":
            choices.nest("nested")
            return self._flatten(chosen, pixels, choices.multiorder_nside)
        if choices.multiorder_nside is not None:
            raise InputError("an Nside can be chosen only for a multi-order map, and this one is flat")
        nside, nest = self._nside(index), choices.nest(self.ordering)
        check_nside(nside, nest=nest)
        columns = tuple(column.column for column in chosen)
        info = MapInfo(Healpix(nside, nest), columns, index is not None, descriptive(self._cards), axes=axes)
        table = FitsTable(self._file, self._hdu, chosen)
        return TableMap(info, table, [column.coding for column in chosen], nest=nest, pixels=pixels)

    @cached_property
    def _along_axes(self) -> MapInfo | None:
        flat = "AXNAM1" not in self._cards or self.ordering == "NUNIQ"
        return None if flat else read_axes(self._cards, self._map_columns(self._index_column()))

    def _choose(self, columns: list[FitsColumn], choices: Choices) -> tuple[list[FitsColumn], tuple[Axis, ...]]:
        """Where the table has axes, a field is a whole variable, unless it is the name of one of its columns."""
        titles, info = [column.column.name for column in columns], self._along_axes
        others = [field for field in choices.fields if find_column(self.names(), field) is None]
        if info is None or (others and all(find_column(titles, field) is not None for field in others)):
            choices.require_no_selection()
            return [columns[place] for place in choices.columns(titles)], ()
        places, chosen, axes = choose(info, choices)
        return [replace(columns[place], column=column) for place, column in zip(places, chosen, strict=True)], axes

    def _text(self, key: str) -> str:
        return str(self._cards.get(key, "")).strip().upper()

    def _whole(self, columns: Sequence[FitsColumn]) -> list[np.ndarray]:
        table = FitsTable(self._file, self._hdu, columns)
        return table.span(0, table.length)

    def _check_complete(self) -> None:
        needed = self._hdu.start + self._hdu.rows * self._hdu.row_bytes
        if self._file.size < needed:
            raise InputError(f"the file is truncated, with {self._file.size:,} of {needed:,} bytes: get it again")
        if not self._hdu.rows:
            raise InputError(f"the table in HDU {self.number} is empty")

    def _index_column(self) -> FitsColumn | None:
        scheme = self._text("INDXSCHM")
        if scheme in ("SPARSE", "LOCAL"):
            raise InputError(f"INDXSCHM='{scheme}' is not supported: save the map as IMPLICIT or EXPLICIT")
        for column in self._hdu.columns:
            if column.column.name.upper() in INDEX_NAMES and column.coding.dtype.kind in "iu":
                return column
        explicit = scheme == "EXPLICIT" or (not scheme and self._text("OBJECT") == "PARTIAL")
        return self._hdu.columns[0] if explicit or self.ordering == "NUNIQ" else None

    def _nside(self, index: FitsColumn | None) -> int:
        if "NSIDE" in self._cards:
            nside = whole_number(self._cards["NSIDE"], "NSIDE")
            check_nside(nside, nest=False)
            return nside
        if index is None and (counted := _counted_nside(self._hdu)):
            return counted
        raise InputError("the header has no NSIDE card, and the table is not a full sky: add the card")

    def _map_columns(self, index: FitsColumn | None) -> list[FitsColumn]:
        """Return the columns that have one number for each pixel."""
        if index is not None:
            columns = [column for column in self._hdu.columns if column is not index and column.repeat == index.repeat]
            if not columns:
                raise InputError(f"the table has the pixel index {index.column.name} but no column of values")
            return columns
        nside, rows = self._nside(None), self._hdu.rows
        npix, count = 12 * nside**2, rows * self._hdu.columns[0].repeat
        # The last row may be padded, but not so far that the table is a full sky of another Nside.
        columns = [c for c in self._hdu.columns if rows == -(-npix // c.repeat)]
        columns = [c for c in columns if c.repeat == columns[0].repeat and nside_of(rows * c.repeat) in (None, nside)]
        if not columns:
            cause = "the map is truncated or its NSIDE is wrong" if count < npix else "its NSIDE is wrong"
            raise InputError(f"the table has {count:,} pixels but Nside {nside} needs {npix:,}: {cause}")
        return columns

    def _flatten(self, chosen: Sequence[FitsColumn], uniq: np.ndarray, nside: int | None) -> TableMap:
        orders, pixels = split_uniq(uniq)
        finest = 1 << int(orders.max())
        nside = min(finest, DEFAULT_MAX_NSIDE) if nside is None else nside
        check_nside(nside, nest=True)
        meanings = stated_meanings(MapInfo(Healpix(nside), tuple(c.column for c in chosen)))
        flat, notes = [], [f"multi-order map with cells down to Nside {finest}, read flat at Nside {nside}"]
        for column, meaning, stored in zip(chosen, meanings, self._whole(chosen), strict=True):
            values = column.coding.floats(stored, column.column.float_dtype)
            kind = _kind(column.column, meaning, values)
            flat.append(flatten(orders, pixels, values, nside, kind).astype(values.dtype, copy=False))
            notes += [f"{column.column.name} is flattened as {KINDS[kind]}"] * (kind != "continuous")
        columns = tuple(replace(c.column, dtype=values.dtype.name) for c, values in zip(chosen, flat, strict=True))
        info = MapInfo(Healpix(nside), columns, cards=descriptive(self._cards))
        source = TableMap(info, ArrayTable(flat), [Coding(values.dtype) for values in flat], nest=True)
        source.notes = tuple(notes)
        return source


def find_maps(path: Path) -> list[FitsMap]:
    """Return the file's maps: the tables that have HEALPix cards or, if none does, the length of a full sky."""
    file = FitsFile(path)
    if any(str(hdu.cards.get("PIXTYPE")).strip().upper() == "HEALSPARSE" for hdu in file.hdus):
        raise InputError("HealSparse files are not supported: save it with HealSparseMap.write(path, format='healpix')")
    tables = [hdu for hdu in file.hdus if hdu.columns]
    declared = [hdu for hdu in tables if hdu.cards.keys() & {"PIXTYPE", "ORDERING", "NSIDE"}]
    hdus = declared or [hdu for hdu in tables if _counted_nside(hdu) or "NSIDE" in file.hdus[0].cards]
    if hdus:
        return [FitsMap(file, hdu, hdus) for hdu in hdus]
    if any("TFIELDS" in hdu.cards and "ZIMAGE" not in hdu.cards for hdu in file.hdus):
        raise InputError("this FITS file has no HEALPix map: a binary table with an NSIDE card or 12 Nside^2 values")
    if any(hdu.cards.get("NAXIS") for hdu in file.hdus):
        raise InputError("this FITS file holds an image, not a HEALPix table: try reproject.reproject_to_healpix")
    raise InputError("this FITS file holds no table: it is truncated, or is not a HEALPix map")


def _says_something(primary: Hdu) -> bool:
    """Whether it holds more than CFITSIO puts in every file."""
    cards = descriptive(primary.cards)
    comment = str(cards.pop("COMMENT", "")).strip()
    standard = comment.startswith("FITS (Flexible Image") and comment.count("\n") == 1
    return bool(primary.size or cards or (comment and not standard))


def _frame_card(own: Cards, primary: Cards) -> Cards:
    """Return COORDSYS, which some files call COORD, or give in the primary header only."""
    stated = [cards[key] for cards in (own, primary) for key in ("COORDSYS", "COORD") if key in cards]
    known = [frame for frame in stated if str(frame).strip().upper() not in ("", "UNKNOWN")]
    return {"COORDSYS": (known or stated)[0]} if stated else {}


def _counted_nside(hdu: Hdu) -> int | None:
    return nside_of(hdu.rows * hdu.columns[0].repeat)


def split_uniq(uniq: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each cell's order, and its NESTED pixel at that order."""
    if uniq.dtype.kind not in "iu" or not len(uniq) or uniq.min() < 4:
        raise InputError("the UNIQ column does not hold multi-order cell numbers")
    uniq = uniq.astype(np.int64)
    orders = np.searchsorted(_FIRST_UNIQ, uniq, side="right") - 1
    return orders, uniq - _FIRST_UNIQ[orders]


def _kind(column: Column, stated: Meaning, values: np.ndarray) -> str:
    """Return how a multi-order column is flattened. FITS has no card for it, so its type counts too."""
    unit = column.unit.strip().lower()
    if stated.kind != "continuous":
        return stated.kind
    is_label = np.dtype(column.dtype).kind in "iu" or np.isin(values[~np.isnan(values)], (0, 1)).all()
    return "class" if is_label and not unit else "continuous"


def flatten(orders: np.ndarray, pixels: np.ndarray, values: np.ndarray, nside: int, kind: str) -> np.ndarray:
    """Return a full-sky NESTED map, from the cells that have a value in each pixel.

    That is their mean by area, or for totals the sum of their parts inside it, or the class with the most area.
    """
    flat_order = nside.bit_length() - 1
    known = ~np.isnan(values)
    orders, pixels, values = orders[known], pixels[known], values[known]
    if kind == "class" and len(values):
        orders, pixels, values = _commonest(orders, pixels, values, flat_order)
    total, area = np.zeros((2, 12 * nside**2))
    for order in np.unique(orders).tolist():
        chosen = orders == order
        finer_by = max(order - flat_order, 0)
        children = 4 ** max(flat_order - order, 0)
        rows, share = pixels[chosen] >> 2 * finer_by, 0.25**finer_by
        weight = 1 / children if kind == "total" else share
        np.add.at(total.reshape(-1, children), rows, values[chosen, None].astype(np.float64) * weight)
        np.add.at(area.reshape(-1, children), rows, share)
    with np.errstate(invalid="ignore"):  # 0 / 0 is the NaN of a pixel with no value
        return np.divide(total, area > 0 if kind == "total" else area, out=total)


def _commonest(
    orders: np.ndarray, pixels: np.ndarray, values: np.ndarray, flat_order: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return cells no finer than `flat_order`, each with the class that has the most area in it."""
    finer_by = (orders - flat_order).clip(0)
    uniq = _FIRST_UNIQ[orders - finer_by] + (pixels >> 2 * finer_by)
    classes, labels = np.unique(values, return_inverse=True)
    pairs, pair_of_cell = np.unique(uniq * len(classes) + labels, return_inverse=True)
    largest_first = pairs[np.argsort(-np.bincount(pair_of_cell, 0.25**finer_by), kind="stable")]
    cells, winners = np.unique(largest_first // len(classes), return_index=True)
    return (*split_uniq(cells), classes[largest_first[winners] % len(classes)])
