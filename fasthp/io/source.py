"""The one type behind which every map is read, whatever holds it.

A map is a sequence of tiles: runs of TILE consecutive pixels in *storage order*, which is NESTED
where Nside is a power of two and RING otherwise. Tile `t` holds the pixels from `t * TILE`.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np

TILE = 256
BLOCK_TILES = 1024  # 4^9 pixels: the unit of reading, and one Zarr chunk
MAX_NSIDE = 8192


@dataclass(frozen=True)
class Column:
    name: str
    unit: str = ""  # as the input gives it; empty if it gives none
    dtype: str = "float32"  # the input's own, in native byte order


@dataclass(frozen=True)
class MapInfo:
    """All that is known of a map except its values."""

    nside: int
    nest: bool  # the ordering that the user's file has, and that outputs get
    columns: tuple[Column, ...]
    partial: bool = False  # the input lists its pixels, so outputs do too
    cards: dict[str, str | int | float | bool] = field(default_factory=dict)  # descriptive ones, such as COORDSYS

    @property
    def npix(self) -> int:
        return 12 * self.nside**2

    @property
    def stored_nest(self) -> bool:
        """Whether the storage order is NESTED."""
        return self.nside & (self.nside - 1) == 0


class Source(ABC):
    """A map that is read in pieces, from any thread."""

    info: MapInfo
    tiles: np.ndarray  # [tiles] int64, increasing: the tiles that the map lists any pixel of

    @abstractmethod
    def read(self, start: int, stop: int) -> np.ndarray:
        """Return the values of `tiles[start:stop]` as a new array [columns, stop - start, TILE].

        The dtype is float32 where that holds every column exactly, else float64. A pixel that is
        missing, masked, not listed or past the end of the map is NaN; all others are finite.
        """

    def blocks(self) -> list[tuple[int, int]]:
        """Return the (start, stop) pairs that cover the map in pieces which are efficient to read."""
        count = len(self.tiles)
        return [(start, min(start + BLOCK_TILES, count)) for start in range(0, count, BLOCK_TILES)]
