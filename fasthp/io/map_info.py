"""All that is known of a map except its values."""

import math
from dataclasses import asdict, dataclass, field, fields, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np

from fasthp.errors import InputError, require_integer
from fasthp.sphere.grids import MAX_NSIDE, MAX_SIDE, Grid, Healpix, LatLon, Scattered
from fasthp.sphere.rings import is_power_of_two

MAX_PIXELS = 1 << 30  # of one map
MAX_POINTS = 50_000_000
MAX_STEPS = 1_000_000
MAX_COLUMNS = 998  # FITS has room for 999, and one may be the pixel index

Cards = dict[str, str | int | float | bool]


@dataclass(frozen=True)
class Column:
    name: str
    unit: str = ""  # as the input gives it; empty if it gives none
    dtype: str = "float32"  # the input's own, in native byte order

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
class MapInfo:
    grid: Grid
    columns: tuple[Column, ...]
    partial: bool = False  # a HEALPix input lists its pixels, so outputs do too
    cards: Cards = field(default_factory=dict)  # descriptive FITS cards, such as COORDSYS
    times: Times | None = None
    # As JSON, the rest of an input that xarray read: dimensions, coordinates and attributes. Only fasthp.io
    # looks inside. A writer uses as much of it as still fits `grid`, `columns` and `times`.
    dataset: dict[str, Any] = field(default_factory=dict)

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
        grid = {"latlon": _shortened(self.grid, "lats")} if isinstance(self.grid, LatLon) else asdict(self.healpix)
        optional = {"times": self.times and _shortened(self.times, "values"), "dataset": self.dataset}
        rest = {"columns": [asdict(column) for column in self.columns], "partial": self.partial, "cards": self.cards}
        return grid | rest | {key: value for key, value in optional.items() if value}

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        """Undo `to_json`, raising InputError for anything that it could not have written."""
        try:
            columns = tuple(Column(**column) for column in record["columns"])
            grid = _parse_latlon(**record["latlon"]) if "latlon" in record else Healpix(record["nside"], record["nest"])
            times = _parse_times(**record["times"]) if "times" in record else None
            info = cls(grid, columns, record["partial"], record["cards"], times, record.get("dataset", {}))
            well_formed = _is_well_formed(info) and record.keys() == info.to_json().keys()
        except (ArithmeticError, KeyError, SyntaxError, TypeError, ValueError) as error:
            raise InputError(f"the map's description is malformed ({type(error).__name__}: {error})") from error
        if not well_formed:
            raise InputError("the map's description is malformed (an entry is unknown or has the wrong type)")
        check_grid(info.grid)
        return info


def evenly_spaced(first: float, last: float, count: int) -> np.ndarray:
    """As `linspace`, by a formula that stored files can rely on."""
    values = first + np.arange(count) * ((last - first) / (count - 1))
    values[-1] = last
    return values


def _shortened(axis: LatLon | Times, key: str) -> dict[str, Any]:
    """Return the fields, with evenly spaced numbers as their ends and their count: a list can outweigh a model."""
    record = {entry.name: getattr(axis, entry.name) for entry in fields(axis)}
    values = record[key]
    even = len(values) > 2 and np.array_equal(values, evenly_spaced(values[0], values[-1], len(values)))
    return record | {key: {"first": values[0], "last": values[-1], "count": len(values)} if even else list(values)}


def _lengthened(values: Any) -> tuple[float, ...]:
    if not isinstance(values, dict):
        return tuple(map(float, values))
    require_integer("the length of an axis", values["count"], 2, MAX_STEPS)
    with np.errstate(all="ignore"):
        return tuple(evenly_spaced(float(values["first"]), float(values["last"]), values["count"]).tolist())


def _parse_latlon(lats: Any, west: float, step: float, count: int, means: bool) -> LatLon:
    return LatLon(_lengthened(lats), float(west), float(step), int(count), bool(means))


def _parse_times(values: Any, units: str, calendar: str) -> Times:
    values = _lengthened(values)
    if not values or not all(map(math.isfinite, values)) or not all(a < b for a, b in pairwise(values)):
        raise ValueError("its times do not rise")
    return Times(values, str(units), str(calendar))


def _is_well_formed(info: MapInfo) -> bool:
    return (
        (type(info.partial), type(info.cards), type(info.dataset)) == (bool, dict, dict)
        and (not isinstance(info.grid, Healpix) or (type(info.nside), type(info.nest)) == (int, bool))
        and all(isinstance(key, str) and isinstance(value, str | int | float) for key, value in info.cards.items())
        and all(isinstance(text, str) for column in info.columns for text in asdict(column).values())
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
        raise InputError(f"{count:,} columns are past the limit of {MAX_COLUMNS}: use fewer at a time")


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
    if isinstance(grid, Scattered):
        check_points(grid.size)
