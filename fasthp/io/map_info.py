"""All that is known of a map except its values."""

import math
from dataclasses import asdict, dataclass, field, replace
from itertools import pairwise
from typing import Any, Self

import numpy as np

from fasthp.errors import InputError
from fasthp.sphere.grids import Grid, Healpix, LatLon
from fasthp.sphere.rings import is_power_of_two

MAX_NSIDE = 8192
MAX_PIXELS = 1 << 30  # of one map
MAX_SIDE = 65_535  # rows or columns of a latitude-longitude grid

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
        grid = {"latlon": asdict(self.grid)} if isinstance(self.grid, LatLon) else asdict(self.healpix)
        optional = {"times": self.times and asdict(self.times), "dataset": self.dataset}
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


def _parse_latlon(lats: list[float], west: float, step: float, count: int, means: bool) -> LatLon:
    return LatLon(tuple(map(float, lats)), float(west), float(step), int(count), bool(means))


def _parse_times(values: list[float], units: str, calendar: str) -> Times:
    if not values or not all(map(math.isfinite, values)) or not all(a < b for a, b in pairwise(values)):
        raise ValueError("its times do not rise")
    return Times(tuple(values), str(units), str(calendar))


def _is_well_formed(info: MapInfo) -> bool:
    return (
        (type(info.partial), type(info.cards), type(info.dataset)) == (bool, dict, dict)
        and (not isinstance(info.grid, Healpix) or (type(info.nside), type(info.nest)) == (int, bool))
        and all(isinstance(key, str) and isinstance(value, str | int | float) for key, value in info.cards.items())
        and all(isinstance(text, str) for column in info.columns for text in asdict(column).values())
        and all(is_numeric(np.dtype(column.dtype)) for column in info.columns)
        and len(info.columns) > 0
    )


def is_numeric(dtype: np.dtype) -> bool:
    """Whether a map can have values of this type."""
    return dtype.kind in "biuf" and dtype.itemsize <= 8


def check_nside(nside: int, *, nest: bool) -> None:
    if not 1 <= nside <= MAX_NSIDE:
        raise InputError(f"Nside {nside} is impossible here: it must be from 1 to {MAX_NSIDE}")
    if nest and not is_power_of_two(nside):
        raise InputError(f"Nside {nside} is impossible in NESTED ordering, which needs a power of two")


def check_grid(grid: Grid) -> None:
    """Refuse a grid that is impossible, or past the limits."""
    if isinstance(grid, Healpix):
        check_nside(grid.nside, nest=grid.nest)
    if isinstance(grid, LatLon):
        if not all(2 <= side <= MAX_SIDE for side in grid.shape):
            raise InputError(f"a grid of {grid} is impossible here: each side must be from 2 to {MAX_SIDE:,}")
        falling = all(north > south for north, south in pairwise(grid.lats))
        if not (falling and grid.lats[0] <= 90 and grid.lats[-1] >= -90):
            raise InputError("latitudes must be distinct and in order, between -90 and 90")
        if not (math.isfinite(grid.west) and 1e-9 < grid.step <= 180):
            raise InputError("longitudes must be finite and distinct, and at most 180 degrees apart")
    if grid.size > MAX_PIXELS:
        raise InputError(f"a map of {grid} is past the limit of {MAX_PIXELS:,} pixels")
