"""The one type behind which every map is read, whatever holds it.

A map is a sequence of tiles: runs of TILE consecutive pixels in *storage order*, which is NESTED
where Nside is a power of two and RING otherwise. Tile `t` holds the pixels from `t * TILE`.
"""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import numpy as np

from fasthp.errors import InputError
from fasthp.sphere.rings import is_power_of_two

TILE = 256
BLOCK_TILES = 1024  # 4^9 pixels: the unit of reading, and one Zarr chunk
MAX_NSIDE = 8192
UNSEEN = -1.6375e30  # HEALPix's mark for a missing pixel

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
class MapInfo:
    """All that is known of a map except its values."""

    nside: int
    nest: bool  # the ordering that the user's file has, and that outputs get
    columns: tuple[Column, ...]
    partial: bool = False  # the input lists its pixels, so outputs do too
    cards: Cards = field(default_factory=dict)  # descriptive ones, such as COORDSYS

    @property
    def npix(self) -> int:
        return 12 * self.nside**2

    @property
    def stored_nest(self) -> bool:
        """Whether the storage order is NESTED."""
        return is_power_of_two(self.nside)

    @property
    def read_dtype(self) -> np.dtype:
        """The dtype that `Source.read` returns."""
        return np.result_type(*(column.float_dtype for column in self.columns))

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"columns": [asdict(column) for column in self.columns]}

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        """Undo `to_json`, raising InputError for anything that it could not have written."""
        try:
            info = replace(cls(**record), columns=tuple(Column(**column) for column in record["columns"]))
            well_formed = _is_well_formed(info)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"the map's description is malformed ({type(error).__name__}: {error})") from error
        if not well_formed:
            raise InputError("the map's description is malformed (an entry has the wrong type)")
        check_nside(info.nside, nest=info.nest)
        return info


def _is_well_formed(info: MapInfo) -> bool:
    return (
        (type(info.nside), type(info.nest), type(info.partial), type(info.cards)) == (int, bool, bool, dict)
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


def all_tiles(npix: int) -> np.ndarray:
    """Return the `tiles` of a full-sky map."""
    return np.arange(-(-npix // TILE), dtype=np.int64)


def tile_pixels(tiles: np.ndarray) -> np.ndarray:
    """Return the pixels [tiles * TILE] of `tiles`. Those of a map's last tile may run past its end."""
    return (tiles[:, None] * TILE + np.arange(TILE)).ravel()


class Source(ABC):
    """A map that is read in pieces, from any thread."""

    info: MapInfo
    tiles: np.ndarray  # [tiles] int64, increasing: the tiles that the map lists any pixel of
    notes: tuple[str, ...] = ()  # what the user should be told of how the map is read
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


def require_values(source: Source) -> None:
    """Refuse a map with no valid pixel. Reading stops at the first block that has one."""
    if all(np.isnan(source.read(start, stop)).all() for start, stop in source.blocks()):
        raise InputError("every pixel of the map is missing or masked: check the column and the mask")
