"""The one type behind which every map is read, whatever holds it, and all that is known of a map beside its values.

A map is a sequence of tiles: runs of TILE consecutive pixels in its grid's storage order.
Tile `t` holds the pixels from `t * TILE`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache
from itertools import pairwise, product
from typing import Any, NamedTuple, Self

import numpy as np

from fasthp.errors import InputError, require_choice
from fasthp.sphere.grids import (
    MAX_NSIDE,
    MAX_SIDE,
    TILE,
    Curvilinear,
    Grid,
    Healpix,
    LatLon,
    Reduced,
    Scattered,
    is_power_of_two,
    tile_count,
)
from fasthp.sphere.records import evenly_spaced as evenly_spaced
from fasthp.sphere.records import grid_from_json, grid_to_json, lengthened, shortened

BLOCK_TILES = 1024  # 4^9 pixels: the unit of reading, and one Zarr chunk
UNSEEN = -1.6375e30  # HEALPix's mark for a missing pixel


MAX_PIXELS = 1 << 30  # of one map
MAX_POINTS = 50_000_000
MAX_STEPS = 1_000_000
MAX_COLUMNS = 4096  # fields, with each level or member counted as one
SPACINGS = ("linear", "log", "power", "none")
Cards = dict[str, str | int | float | bool]


@dataclass(frozen=True)
class Column:
    name: str
    unit: str = ""  # as the input gives it; empty if it gives none
    dtype: str = "float32"  # the input's own, in native byte order
    places: tuple[int | None, ...] = ()  # along each of the map's axes, or None where its variable lacks one
    title: str = ""  # its own name in a FITS table, where `name` is that of several columns along an axis

    @property
    def float_dtype(self) -> np.dtype:
        """float32 if that holds the column exactly, else float64."""
        return np.result_type(np.float32, self.dtype)


@dataclass(frozen=True)
class Times:
    """The steps of a series, as the numbers that CF's `units` and `calendar` give meaning to."""

    values: tuple[float, ...]  # rising
    units: str = ""  # such as "hours since 1900-01-01"; empty for a bare index
    calendar: str = "standard"


@dataclass(frozen=True)
class Axis:
    """A dimension beside time and space, such as pressure, depth, frequency or an ensemble's members."""

    name: str
    values: tuple[float, ...] | tuple[str, ...]  # distinct, in the input's order
    unit: str = ""
    # A field is smooth in the value ("linear") or its logarithm ("log"), or is a power law of it. "none" never blends.
    spacing: str = "linear"

    def label(self, place: int) -> str:
        value = self.values[place]
        return f"{self.name}={value if isinstance(value, str) else format(value, 'g')}"


class Variable(NamedTuple):
    """Columns of one name, which follow each other and run through its axes in C order."""

    name: str
    columns: range
    axes: tuple[int, ...]  # which of the map's it has


@dataclass(frozen=True)
class MapInfo:
    grid: Grid
    columns: tuple[Column, ...]
    partial: bool = False  # a HEALPix input lists its pixels, so outputs do too
    cards: Cards = field(default_factory=dict)  # descriptive FITS cards, such as COORDSYS
    times: Times | None = None
    # As JSON, the rest of an input that xarray read: dimensions, coordinates and attributes. Only fasthp.io
    # looks inside. A writer uses as much of it as still fits `grid`, `columns` and `times`.
    dataset: dict[str, Any] = field(default_factory=dict)
    axes: tuple[Axis, ...] = ()  # at most one of which blends: the third axis

    @property
    def variables(self) -> list[Variable]:
        variables: list[Variable] = []
        first = 0
        while first < len(self.columns):
            column = self.columns[first]
            axes = tuple(axis for axis, place in enumerate(column.places) if place is not None)
            count = math.prod(len(self.axes[axis].values) for axis in axes)
            variables.append(Variable(column.name, range(first, first + count), axes))
            first += count
        return variables

    @property
    def labels(self) -> list[str]:
        """A name for each column that tells it from the others of its variable, such as `t level=850`."""
        return [
            column.title
            or " ".join([column.name, *(self.axes[a].label(p) for a, p in enumerate(column.places) if p is not None)])
            for column in self.columns
        ]

    @property
    def npix(self) -> int:
        return self.grid.size

    @property
    def steps(self) -> int:
        return 1 if self.times is None else len(self.times.values)

    @property
    def healpix(self) -> Healpix:
        if not isinstance(self.grid, Healpix):
            raise InputError(f"this needs a HEALPix map, not one of {self.grid}")
        return self.grid

    @property
    def nside(self) -> int:
        return self.healpix.nside

    @property
    def nest(self) -> bool:
        return self.healpix.nest

    @property
    def stored_nest(self) -> bool:
        """Whether the storage order is NESTED."""
        return self.healpix.stored_nest

    @property
    def read_dtype(self) -> np.dtype:
        """The dtype that `Source.read` returns."""
        return np.result_type(*(column.float_dtype for column in self.columns))

    def without_times(self) -> Self:
        return replace(self, times=None)

    def to_json(self) -> dict[str, Any]:
        grid = asdict(self.healpix) if isinstance(self.grid, Healpix | Scattered) else grid_to_json(self.grid)
        times = self.times and vars(self.times) | {"values": shortened(self.times.values)}
        optional: dict[str, Any] = {"times": times, "dataset": self.dataset}
        optional["axes"] = [asdict(axis) | {"values": list(axis.values)} for axis in self.axes]
        columns = [self._variable_record(variable) for variable in self.variables]
        rest = {"columns": columns, "partial": self.partial, "cards": self.cards}
        return grid | rest | {key: value for key, value in optional.items() if value}

    def _variable_record(self, variable: Variable) -> dict[str, Any]:
        first, titles = self.columns[variable.columns[0]], [self.columns[place].title for place in variable.columns]
        along = {"axes": list(variable.axes), "titles": titles if first.title else []}
        return {"name": first.name, "unit": first.unit, "dtype": first.dtype} | {k: v for k, v in along.items() if v}

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        """Undo `to_json`, raising InputError for anything that it could not have written."""
        try:
            axes = tuple(_parse_axis(**axis) for axis in record.get("axes", ()))
            columns = tuple(column for entry in record["columns"] for column in _parse_variable(axes, **entry))
            grid = Healpix(record["nside"], record["nest"]) if "nside" in record else grid_from_json(record)
            times = _parse_times(**record["times"]) if "times" in record else None
            info = cls(grid, columns, record["partial"], record["cards"], times, record.get("dataset", {}), axes)
            well_formed = _is_well_formed(info) and record.keys() == info.to_json().keys()
        except (ArithmeticError, AttributeError, KeyError, SyntaxError, TypeError, ValueError) as error:
            raise InputError(f"the map's description is malformed ({type(error).__name__}: {error})") from error
        if not well_formed:
            raise InputError("the map's description is malformed (an entry is unknown or has the wrong type)")
        check_grid(info.grid)
        return info


def along_axes(column: Column, axes: Sequence[Axis], own: Collection[int]) -> list[Column]:
    """Return the columns of a variable that has the `own` ones of a map's axes."""
    check_columns(math.prod(len(axes[axis].values) for axis in own))
    places = [range(len(axis.values)) if number in own else [None] for number, axis in enumerate(axes)]
    return [replace(column, places=tuple(place)) for place in product(*places)]


def _parse_times(values: Any, units: str, calendar: str) -> Times:
    values = lengthened(values)
    if not values or not all(map(math.isfinite, values)) or not all(a < b for a, b in pairwise(values)):
        raise ValueError("its times do not rise")
    return Times(values, str(units), str(calendar))


def _parse_axis(name: str, values: list[Any], unit: str, spacing: str) -> Axis:
    require_choice("spacing", spacing, SPACINGS)
    named = spacing == "none" and all(isinstance(value, str) for value in values)
    numbers = () if named else tuple(map(float, values))
    least = 0 if spacing in ("log", "power") else -math.inf
    if not 0 < len(values) == len(set(values)) or not all(least < number < math.inf for number in numbers):
        raise ValueError("an axis has impossible values")
    return Axis(str(name), numbers or tuple(values), str(unit), spacing)


def _parse_variable(
    known: Sequence[Axis], name: str, unit: str, dtype: str, axes: Sequence[int] = (), titles: Sequence[str] = ()
) -> list[Column]:
    columns = along_axes(Column(name, unit, dtype), known, axes)
    return [replace(c, title=title) for c, title in zip(columns, titles, strict=True)] if titles else columns


def _is_well_formed(info: MapInfo) -> bool:
    return (
        (type(info.partial), type(info.cards), type(info.dataset)) == (bool, dict, dict)
        and (not isinstance(info.grid, Healpix) or (type(info.nside), type(info.nest)) == (int, bool))
        and all(isinstance(key, str) and isinstance(value, str | int | float) for key, value in info.cards.items())
        and all(isinstance(text, str) for c in info.columns for text in (c.name, c.unit, c.dtype, c.title))
        and sum(axis.spacing != "none" for axis in info.axes) <= 1
        and all(is_numeric(np.dtype(column.dtype)) for column in info.columns)
        and 0 < len(info.columns) <= MAX_COLUMNS
    )


def is_numeric(dtype: np.dtype) -> bool:
    """Whether a map can have values of this type."""
    return dtype.kind in "biuf" and dtype.itemsize <= 8


def check_nside(nside: int, *, nest: bool) -> None:
    if not 1 <= nside <= MAX_NSIDE:
        raise InputError(f"Nside {nside} is impossible here: it must be from 1 to {MAX_NSIDE}")
    if nest and not is_power_of_two(nside):
        raise InputError(f"Nside {nside} is impossible in NESTED ordering, which needs a power of two")


def check_sides(rows: int, columns: int) -> None:
    if not 2 <= min(rows, columns) <= max(rows, columns) <= MAX_SIDE:
        raise InputError(f"a grid of {rows} x {columns} is impossible here: each side must be from 2 to {MAX_SIDE:,}")
    if rows * columns > MAX_PIXELS:
        raise InputError(f"a grid of {rows} x {columns} is past the limit of {MAX_PIXELS:,} pixels")


def check_points(count: int) -> None:
    if count > MAX_POINTS:
        raise InputError(f"{count:,} points are past the limit of {MAX_POINTS:,}: split them, or put them on a grid")


def check_columns(count: int) -> None:
    if count > MAX_COLUMNS:
        raise InputError(f"{count:,} fields and levels are past the limit of {MAX_COLUMNS:,}: use fewer at a time")


def check_grid(grid: Grid) -> None:
    """Refuse a grid that is impossible, or past the limits."""
    if isinstance(grid, Healpix):
        check_nside(grid.nside, nest=grid.nest)
    if isinstance(grid, LatLon):
        check_sides(*grid.shape)
        falling = all(north > south for north, south in pairwise(grid.lats))
        if not (falling and grid.lats[0] <= 90 and grid.lats[-1] >= -90):
            raise InputError("latitudes must be distinct and in order, between -90 and 90")
        if not (math.isfinite(grid.west) and 1e-9 < grid.step <= 180):
            raise InputError("longitudes must be finite and distinct, and at most 180 degrees apart")
    if isinstance(grid, Reduced):
        check_grid(grid.full)
    if isinstance(grid, Curvilinear):
        check_sides(*grid.shape)
    if isinstance(grid, Scattered):
        check_points(grid.size)


def ordering_name(nest: bool) -> str:
    return "NESTED" if nest else "RING"


def all_tiles(npix: int) -> np.ndarray:
    """Return the `tiles` of a full-sky map."""
    return np.arange(tile_count(npix), dtype=np.int64)


def tile_pixels(tiles: np.ndarray) -> np.ndarray:
    """Return the pixels [tiles * TILE] of `tiles`. Those of a map's last tile may run past its end."""
    return (tiles[:, None] * TILE + np.arange(TILE)).ravel()


class Extension(NamedTuple):
    """Another HDU of a FITS file, such as a beam or a table of bands, as its bytes."""

    number: int  # in the file, where the map has the first one that is free; 0 is the primary HDU
    name: str
    keyword: str  # of the map's card that names it, if there is one
    read: Callable[[], Iterator[bytes]]


class Source(ABC):
    """A map that is read in pieces, from any thread."""

    info: MapInfo
    tiles: np.ndarray  # [tiles] int64, increasing: the tiles that the map lists any pixel of
    notes: tuple[str, ...] = ()  # what the user should be told of how the map is read
    extensions: tuple[Extension, ...] = ()  # which only compression and the FITS writer keep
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

    def along_rings(self) -> "Source | None":
        """Return a whole HEALPix map with its pixels numbered in RING order, if it is as quick to read that way."""
        return None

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


class Stacked(Source):
    """The steps of a series as one long map, each in whole tiles."""

    def __init__(self, series: Source) -> None:
        self.info, self._count, self._at = series.info, len(series.tiles), lru_cache(maxsize=16)(series.at)
        in_a_step = tile_count(self.info.npix)
        if in_a_step * TILE * self.info.steps >= 2**31:
            raise InputError("a model that takes the time as an input is limited to 2^31 values a field")
        self.tiles = (in_a_step * np.arange(self.info.steps)[:, None] + series.tiles).ravel()

    def read(self, start: int, stop: int) -> np.ndarray:
        firsts = range(start - start % self._count, stop, self._count)
        parts = [self._at(at // self._count).read(max(start - at, 0), min(stop - at, self._count)) for at in firsts]
        return np.concatenate(parts, 1)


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
