"""What every stored map shares: columns of coded numbers in a table, and the user's choice among them."""

import math
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from fasthp.errors import InputError
from fasthp.io.ordering import nest_to_ring, ring_to_nest
from fasthp.io.source import UNSEEN, MapInfo, Source, all_tiles, ordering_name
from fasthp.sphere.grids import TILE

# healpy's tolerance, which also catches a float32 UNSEEN that was widened to float64.
_UNSEEN_LOW, _UNSEEN_HIGH = UNSEEN * (1 + 1e-5), UNSEEN * (1 - 1e-5)
_IS_NESTED = {"ring": False, "nest": True, "nested": True}
ANY_NUMBER = (-math.inf, math.inf)
_SPACINGS = (  # the first that has an axis's unit or its name is its own
    ("none", None, r"(.*_)?(members?(_id)?|ens(emble)?|reali[sz]ation)|number"),
    ("log", r"[hkd]?pa|[md]?bars?|mb|(milli|deci)bars?|atm", r"(?!.*(hybrid|sigma)).*pressure.*|plev.*|isobaric.*"),
    ("power", r"[kmgt]?hz|[kmgt]?ev|[nuµ]m|microns?|angstroms?", r".*(frequency|energy|wave(length|number)).*|freq|nu"),
    ("linear", r"[ck]?m|\w*met(er|re)s?", r".*(depth|height|altitude|lev|sigma|hybrid|layer|bottom_top).*|z|theta"),
)


@dataclass(frozen=True)
class Coding:
    """A value is `stored * scale + offset`, and is missing where the stored number is in `fills` or not `valid`."""

    stored: np.dtype
    fills: tuple[float, ...] = ()
    scale: float = 1
    offset: float = 0
    logical: bool = False  # FITS stores truth as the letters T and F
    valid: tuple[float, float] = ANY_NUMBER  # the least and the greatest stored number

    @cached_property
    def dtype(self) -> np.dtype:
        """The type of the values."""
        if self.logical:
            return np.dtype(bool)
        if self._flips_sign:
            return np.dtype(f"{'u' if self.stored.kind == 'i' else 'i'}{self.stored.itemsize}")
        return np.dtype(np.float64) if self._packed else self.stored.newbyteorder("=")

    @cached_property
    def sentinels(self) -> tuple[int, ...]:
        """The integers that mean missing in the result of `exact`."""
        return tuple(int(fill) + int(self.offset) for fill in self._fills) if self.dtype.kind in "iu" else ()

    @property
    def valid_values(self) -> tuple[float, float]:
        """`valid`, unpacked."""
        low, high = sorted(float(limit) * self.scale + self.offset for limit in self.valid)
        return low, high

    def is_plain(self, dtype: np.dtype) -> bool:
        """Whether the stored numbers are the values, of this float type, but for `blank_unusable`."""
        return self.dtype == dtype and not self._packed and not self._fills and self.valid == ANY_NUMBER

    def exact(self, stored: np.ndarray) -> np.ndarray:
        """Return the values as a new array of `dtype`. Missing floats are NaN; integers keep their sentinels."""
        if self.logical:
            return stored == ord("T")
        if self.valid != ANY_NUMBER and (invalid := (stored < self.valid[0]) | (stored > self.valid[1])).any():
            stored = np.where(invalid, self.stored.type(np.nan if self.stored.kind == "f" else self._fills[0]), stored)
        values = stored.astype(self.dtype)
        if self._flips_sign:
            values ^= self.dtype.type(self.offset)
        elif self._packed:
            values = values * self.scale + self.offset
        if self.dtype.kind == "f":
            for fill in self._fills:
                values[stored == fill] = np.nan
            blank_unusable(values)
        return values

    def floats(self, stored: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """Return the values as a new array of `dtype`, NaN where missing."""
        exact = self.exact(stored)
        values = exact.astype(dtype, copy=False)
        for mark in self._marks:
            values[exact == mark] = np.nan
        return values

    def masked(self, stored: np.ndarray) -> np.ndarray:
        """As `exact`, but integers with gaps come as a masked array."""
        exact = self.exact(stored)
        if self._marks and (missing := np.isin(exact, np.array(self._marks, exact.dtype))).any():
            return np.ma.MaskedArray(exact, missing)
        return exact

    @cached_property
    def _marks(self) -> tuple[int, ...]:
        wide = self.dtype.kind == "i" and self.dtype.itemsize >= 4
        return self.sentinels + ((np.iinfo(self.dtype).min,) if wide else ())  # what a cast makes of UNSEEN

    @cached_property
    def _packed(self) -> bool:
        return (self.scale, self.offset) != (1, 0)

    @cached_property
    def _flips_sign(self) -> bool:
        """Whether the offset is FITS's way to store unsigned integers, or signed bytes."""
        half_range = 1 << (8 * self.stored.itemsize - 1)
        return (self.stored.kind, self.scale, self.offset) in (("i", 1, half_range), ("u", 1, -half_range))

    @cached_property
    def _fills(self) -> tuple[float, ...]:
        """The fills that the stored type can hold, less those which `blank_unusable` finds anyway."""
        if self.stored.kind in "iu":
            limits = np.iinfo(self.stored)
            held = [int(fill) for fill in self.fills if limits.min <= fill <= limits.max and fill == int(fill)]
            invalid = [end for end in (limits.min, limits.max) if not self.valid[0] <= end <= self.valid[1]]
            return tuple(held or invalid[:1])  # an invalid integer needs a mark too
        largest = float(np.finfo(self.stored).max) if self.stored.kind == "f" else -1
        return tuple(fill for fill in self.fills if abs(fill) <= largest and (self._packed or fill != UNSEEN))


def blank_unusable(values: np.ndarray) -> None:
    """Turn UNSEEN and infinities into NaN, in place."""
    # Most blocks hold neither, and two reductions cost much less than the comparisons.
    if float(np.fmin.reduce(values)) > _UNSEEN_HIGH and float(np.fmax.reduce(values)) < np.inf:
        return
    unusable = np.isinf(values)
    if values.itemsize > 2:  # float16 cannot hold UNSEEN
        unusable |= (values >= _UNSEEN_LOW) & (values <= _UNSEEN_HIGH)
    values[unusable] = np.nan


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


class UnknownOrderingError(InputError):
    """Neither the input nor the user gives the ordering."""


@dataclass(frozen=True)
class Choices:
    fields: Sequence[str | int] = ()
    all_fields: bool = False
    hdu: int | None = None
    ordering: str | None = None
    multiorder_nside: int | None = None
    select: Mapping[str, object] = field(default_factory=dict)
    lenient: bool = False  # pass over choices that do not apply, as those of a map may not to its mask
    first_of_each: bool = False  # take the first value of an extra dimension that is not selected
    axis: Mapping[str, Sequence[object]] = field(default_factory=dict)  # the values of an axis that columns lie along

    def columns(self, names: Sequence[str]) -> list[int]:
        """Return the places in `names` of the chosen columns."""
        if not self.fields:
            return list(range(len(names))) if self.all_fields else [0]
        places = [_require_column(names, chosen) for chosen in self.fields]
        for place in places:
            if places.count(place) > 1:
                raise InputError(f"the column {names[place]} is chosen twice")
        return places

    def without_ordering(self, nest: bool) -> "Choices":
        """Drop the flag that a converted file needed: its store, in another order, does not contradict it."""
        return replace(self, ordering=None) if self.ordering == ordering_name(nest).lower() else self

    def require_no_selection(self) -> None:
        if self.select and not self.lenient:
            raise InputError("the map has no extra dimension: leave out --select")

    def nest(self, stated: str | None) -> bool:
        """Return whether the input is NESTED, given the ordering that it states, if any."""
        orderings = [_is_nested(ordering) for ordering in (stated, self.ordering) if ordering]
        if not orderings:
            raise UnknownOrderingError("the map does not state its ordering: pass --ordering ring or --ordering nested")
        if orderings[0] != orderings[-1]:
            raise InputError(f"the map states {ordering_name(orderings[0])} ordering: leave out --ordering")
        return orderings[0]


def find_column(names: Sequence[str], field: str | int) -> int | None:
    """Return the place of a column given by its exact name, its name in any letter case, or its index."""
    text = str(field).strip()
    if isinstance(field, str):
        folded = [name.casefold() for name in names]
        for candidates, wanted in ((list(names), field), (list(names), text), (folded, text.casefold())):
            if wanted in candidates:
                return candidates.index(wanted)
    return int(text) if text.isdecimal() and int(text) < len(names) else None


def list_columns(names: Sequence[str]) -> str:
    return ", ".join(f"{name} ({place})" for place, name in enumerate(names))


def spacing_of(name: str, unit: str = "") -> str | None:
    """Return the `Axis.spacing` that suits positive values of this name and unit, if either is known."""
    for spacing, units, names in _SPACINGS:
        if (units and re.fullmatch(units, unit, re.I)) or re.fullmatch(names, name, re.I):
            return spacing
    return None


def nside_of(npix: int) -> int | None:
    """Return the Nside of a full sky of `npix` pixels, if there is one."""
    nside = math.isqrt(npix // 12)
    return nside if npix and 12 * nside**2 == npix else None


def whole_number(value: object, name: str) -> int:
    """Return a number from an input's metadata, where it may be text."""
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not number.is_integer():
        raise InputError(f"{name} is {value!r}, which is not a whole number")
    return int(number)


def _require_column(names: Sequence[str], field: str | int) -> int:
    place = find_column(names, field)
    if place is None:
        raise InputError(f"there is no column {field!r}; the columns are {list_columns(names)}")
    return place


def _is_nested(ordering: str) -> bool:
    nest = _IS_NESTED.get(ordering.strip().lower())
    if nest is None:
        raise InputError(f"the ordering {ordering!r} is neither ring nor nested")
    return nest


class StoredMap(ABC):
    """A map in a file, as far as the metadata tells. Each format has one subclass."""

    kind: str  # of the file, in words
    number: int | None = None  # the HDU of a FITS file, or the part of a GRIB file that has several
    number_name = "part"
    first_is_default = False  # or else several columns need a choice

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
