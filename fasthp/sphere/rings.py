"""Grids as tables of iso-latitude rings."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

Integers = TypeVar("Integers", np.ndarray, "Tensor")


@dataclass(frozen=True)
class Rings:
    """The rings of one grid, from north to south. Every array is [rings]."""

    theta: np.ndarray  # colatitude in radians
    count: np.ndarray  # cells around the whole ring
    shifted: np.ndarray  # 1 where cell 0 is half a cell east of longitude 0, else 0
    first: np.ndarray  # the first cell that is stored
    stored: np.ndarray  # how many are stored, going east

    @property
    def start(self) -> np.ndarray:
        """The index of each ring's first stored cell."""
        return np.cumsum(self.stored) - self.stored

    @property
    def cells(self) -> int:
        return int(self.stored.sum())


class Region(NamedTuple):
    """A box of latitude and longitude, in whole numbers so that every machine cuts the same cells."""

    nside: int  # north and south count the rings of this Nside, from 1
    north: int
    south: int
    west: int  # in 1 / TURN of a turn
    width: int


TURN = 1 << 20
MARGIN = 3  # cells and rings kept around a region, so that its stencils are whole


def is_power_of_two(number: int) -> bool:
    return number > 0 and number & (number - 1) == 0


def even_bits(value: Integers) -> Integers:
    """Move bit 2i of a 32-bit number to bit i: one coordinate of a NESTED pixel within its face."""
    value = value & 0x55555555
    for shift, mask in ((1, 0x33333333), (2, 0x0F0F0F0F), (4, 0x00FF00FF), (8, 0xFFFF)):
        value = (value | (value >> shift)) & mask
    return value


def healpix_rings(nside: int) -> Rings:
    ring = np.arange(1, 4 * nside)
    from_pole = np.minimum(ring, 4 * nside - ring)
    in_cap = from_pole < nside
    # Through the half angle, because 1 - cos(theta) loses digits near a pole.
    theta = np.where(
        in_cap,
        2 * np.arcsin(from_pole / nside / np.sqrt(6)),
        np.arccos(np.minimum((2 - from_pole / nside) * (2 / 3), 1)),
    )
    count = 4 * np.minimum(from_pole, nside)
    shifted = (in_cap | ((ring - nside) % 2 == 0)).astype(np.int64)
    return Rings(np.where(ring > 2 * nside, np.pi - theta, theta), count, shifted, np.zeros_like(count), count)


def healpix_window(nside: int, region: Region) -> Rings:
    """Return HEALPix rings that store only the cells in and around `region`."""
    rings = healpix_rings(nside)
    ring = np.arange(1, 4 * nside)
    north, south = region.north * nside // region.nside, region.south * nside // region.nside
    first = region.west * rings.count // TURN - MARGIN
    stored = np.minimum(region.width * rings.count // TURN + 2 * MARGIN + 2, rings.count)
    return replace(
        rings,
        first=np.where(stored < rings.count, first % rings.count, 0),
        stored=np.where((ring >= north - MARGIN) & (ring <= south + MARGIN), stored, 0),
    )
