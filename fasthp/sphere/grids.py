"""Where a map's pixels lie, and grids as tables of iso-latitude rings.

Pixels are numbered in each grid's *storage order*.
"""

import hashlib
import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from fasthp.errors import InputError
from fasthp.sphere.gaussian import MAX_RINGS, gaussian_rings, is_gaussian
from fasthp.sphere.mesh import PAD, Mesh

if TYPE_CHECKING:
    from torch import Tensor


Angles = tuple[np.ndarray, np.ndarray]  # colatitude and longitude in radians
MAX_NSIDE = 8192
MAX_SIDE = 65_535  # rows or columns of a latitude-longitude grid, be it a map's or a level's
MAX_NODES = 20_000_000  # of a curvilinear grid, whose coordinates a file holds in its header
CHART_DEGREES = 10  # so few that a chart's cells are nearly square
SLACK = 0.01  # of a step: coordinates are often stored in float32
Integers = TypeVar("Integers", np.ndarray, "Tensor")
TURN = 1 << 20
REGION_MARGIN = 3  # cells and rings kept around a region, so that its stencils are whole
TILE = 256  # consecutive pixels, in storage order, that are read and drawn together
TILE_SIDE = 16  # of a NESTED one, which is a square


@dataclass(frozen=True)
class Healpix:
    """Stored in NESTED order where Nside is a power of two, and otherwise in RING order."""

    nside: int
    nest: bool = True  # the ordering that the user's file has, and that outputs get

    means = True  # a value stands for its pixel's mean
    whole_sphere = True

    @property
    def size(self) -> int:
        return 12 * self.nside**2

    @property
    def mean_area(self) -> float:
        """Of a pixel, in steradians."""
        return 4 * math.pi / self.size

    @property
    def spacing(self) -> float:
        """About the distance between neighbouring pixels, in radians."""
        return math.sqrt(self.mean_area)

    @property
    def stored_nest(self) -> bool:
        return is_power_of_two(self.nside)

    def centres(self, pixels: np.ndarray) -> Angles:
        from ducc0.healpix import Healpix_Base  # healpy is slow to import

        angles = Healpix_Base(self.nside, "NEST" if self.stored_nest else "RING").pix2ang(np.asarray(pixels, np.int64))
        return angles[..., 0], angles[..., 1]

    def areas(self, pixels: np.ndarray) -> np.ndarray:
        """Return the pixels' areas, relative to their mean over the grid."""
        return np.ones(pixels.shape)

    def __str__(self) -> str:
        return f"Nside {self.nside}"


@dataclass(frozen=True)
class LatLon:
    """Stored row by row from the north, each row going east. Columns past a whole turn repeat the first ones."""

    lats: tuple[float, ...]  # degrees, falling; at least two, in any spacing
    west: float  # the first column's longitude in degrees
    step: float  # degrees between columns; exactly 360 / period if the grid wraps
    count: int  # columns; at least two
    means: bool = False  # whether a value is its cell's mean, rather than that at a point

    @staticmethod
    def cell_centred(
        rows: int, columns: int, window: tuple[float, float, float, float] = (0, 360, -90, 90)
    ) -> "LatLon":
        """Cut `window` (west, east, south, north) into equal cells."""
        west, east, south, north = window
        step = (east - west) / columns
        lats = north - (np.arange(rows) + 0.5) * (north - south) / rows
        return LatLon(tuple(lats.tolist()), west + step / 2, step, columns)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.lats), self.count

    @property
    def size(self) -> int:
        return len(self.lats) * self.count

    @property
    def period(self) -> int | None:
        """The columns in one turn, or None for a grid that does not go round."""
        turn = 360 / self.step
        return round(turn) if abs(turn - round(turn)) < SLACK and self.count >= round(turn) else None

    @cached_property
    def theta(self) -> np.ndarray:
        return np.radians(90 - np.array(self.lats)).clip(0, math.pi)

    @cached_property
    def phi(self) -> np.ndarray:
        return np.radians(self.west + self.step * np.arange(self.count))

    @cached_property
    def row_edges(self) -> np.ndarray:
        """The colatitudes between the rows, [rows + 1]. A row within one step of a pole reaches it."""
        theta, (first, last) = self.theta, np.diff(self.theta)[[0, -1]]
        north = 0.0 if theta[0] < first * (1 + SLACK) else theta[0] - first / 2
        south = math.pi if math.pi - theta[-1] < last * (1 + SLACK) else theta[-1] + last / 2
        return np.concatenate([[north], (theta[1:] + theta[:-1]) / 2, [south]])

    @property
    def whole_sphere(self) -> bool:
        return bool(self.period and np.ptp(self.row_edges) == math.pi)

    @property
    def mean_area(self) -> float:
        return math.radians(self.step) * float(-np.diff(np.cos(self.row_edges)).mean())

    @property
    def spacing(self) -> float:
        return min(float(np.median(np.diff(self.theta))), math.radians(self.step))

    @cached_property
    def row_areas(self) -> np.ndarray:
        areas = -np.diff(np.cos(self.row_edges))
        return areas / areas.mean()

    def centres(self, pixels: np.ndarray) -> Angles:
        return self.theta[pixels // self.count], self.phi[pixels % self.count]

    def areas(self, pixels: np.ndarray) -> np.ndarray:
        return self.row_areas[pixels // self.count]

    def __str__(self) -> str:
        return f"{len(self.lats)} x {self.count} latitude-longitude"


@dataclass(frozen=True, eq=False)
class Scattered:
    """Points in the input's own order, which count equally."""

    theta: np.ndarray  # [points] float64, finite
    phi: np.ndarray

    means = False
    whole_sphere = True  # they set no bounds

    @property
    def size(self) -> int:
        return len(self.theta)

    @property
    def mean_area(self) -> float:
        return 4 * math.pi / self.size

    def centres(self, pixels: np.ndarray) -> Angles:
        return self.theta[pixels], self.phi[pixels]

    def areas(self, pixels: np.ndarray) -> np.ndarray:
        return np.ones(pixels.shape)

    def __str__(self) -> str:
        return f"{self.size:,} points"


@dataclass(frozen=True)
class Reduced:
    """A reduced Gaussian grid. Stored ring by ring from the north, each going east around the globe from 0."""

    lats: tuple[float, ...]  # degrees, falling; those that are Gaussian but for rounding are made so
    counts: tuple[int, ...]  # points on each ring
    means: bool = False

    def __post_init__(self) -> None:
        if not (2 <= len(self.lats) == len(self.counts) <= MAX_RINGS and 0 < min(self.counts) <= max(self.counts) > 1):
            raise InputError(f"a reduced grid needs from 2 to {MAX_RINGS:,} rings, with a point or more on each")
        if is_gaussian(self.lats):
            object.__setattr__(self, "lats", gaussian_rings(len(self.lats))[0])

    @cached_property
    def full(self) -> LatLon:
        """The grid whose every ring is as long as the longest."""
        return LatLon(self.lats, 0.0, 360 / max(self.counts), max(self.counts))

    @cached_property
    def starts(self) -> np.ndarray:
        """The first pixel of each ring, and lastly the size."""
        return np.cumsum([0, *self.counts])

    @property
    def size(self) -> int:
        return int(self.starts[-1])

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.size,)

    @property
    def theta(self) -> np.ndarray:
        return self.full.theta

    @property
    def spacing(self) -> float:
        return self.full.spacing

    @property
    def whole_sphere(self) -> bool:
        return self.full.whole_sphere

    @cached_property
    def row_edges(self) -> np.ndarray:
        """As a `LatLon`'s, but Gaussian rings have the areas of Gauss's weights."""
        return gaussian_rings(len(self.lats))[1] if is_gaussian(self.lats) else self.full.row_edges

    @property
    def mean_area(self) -> float:
        return 2 * math.pi * float(np.ptp(np.cos(self.row_edges))) / self.size

    @cached_property
    def row_areas(self) -> np.ndarray:
        return -2 * math.pi * np.diff(np.cos(self.row_edges)) / self.counts / self.mean_area

    def rings_of(self, pixels: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, pixels, "right") - 1

    def centres(self, pixels: np.ndarray) -> Angles:
        ring = self.rings_of(pixels)
        return self.theta[ring], (pixels - self.starts[ring]) * (2 * math.pi / np.diff(self.starts))[ring]

    def areas(self, pixels: np.ndarray) -> np.ndarray:
        return self.row_areas[self.rings_of(pixels)]

    def __str__(self) -> str:
        return f"{self.size:,} points on {len(self.lats)} reduced rings"


@dataclass(frozen=True, eq=False)
class Curvilinear:
    """Rows and columns that follow no meridian, such as a rotated or a projected grid. Stored in the input's order."""

    lats: np.ndarray  # [rows, columns] degrees, float32 or float64, NaN where the input gives no place
    lons: np.ndarray
    means: bool = False
    outline: dict[str, Any] | None = None  # if its coordinates were interpolated, the short record that gives them

    whole_sphere = False

    def __post_init__(self) -> None:
        if self.lats.shape != self.lons.shape or self.lats.ndim != 2 or self.size > MAX_NODES:
            raise InputError(f"a curvilinear grid has at most {MAX_NODES:,} latitudes and longitudes, of one 2-D shape")
        if (np.abs(self.lats) > 90.001).any() or np.isinf(self.lons).any() or np.isnan(self.lats + self.lons).all():
            raise InputError("a curvilinear grid needs latitudes between -90 and 90, and finite longitudes")
        for name in "lats", "lons":
            given = getattr(self, name)
            object.__setattr__(self, name, np.ascontiguousarray(given, np.result_type(np.float32, given.dtype.name)))

    @cached_property
    def _digest(self) -> bytes:
        return hashlib.sha1(repr(self.shape).encode() + self.lats.tobytes() + self.lons.tobytes()).digest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Curvilinear) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    @property
    def size(self) -> int:
        return self.lats.size

    @property
    def shape(self) -> tuple[int, ...]:
        return self.lats.shape

    @property
    def mesh(self) -> Mesh:
        return _mesh(self)

    @property
    def spacing(self) -> float:
        return math.sqrt(self.mean_area)

    @cached_property
    def lattice(self) -> LatLon:
        """Its chart: a narrow grid at the equator with the same rows and columns, on which models hold the field."""
        (rows, columns), step = self.shape, CHART_DEGREES / max(self.shape)
        lats = tuple((step * ((rows - 1) / 2 - np.arange(rows))).tolist())
        return LatLon(lats, 0.0, 360 / self.mesh.period if self.mesh.period else step, columns)

    @cached_property
    def mean_area(self) -> float:
        return float(self.mesh.areas[self.mesh.placed].mean())

    def centres(self, pixels: np.ndarray) -> Angles:
        """A pixel that has no place gets one beside its neighbours."""
        x, y, z = np.moveaxis(self.mesh.nodes[pixels // self.shape[1] + PAD, pixels % self.shape[1] + PAD], -1, 0)
        own = self.mesh.placed.ravel()[pixels]  # at a pole, only the input knows the longitude
        phi = np.where(own, np.radians(self.lons.ravel()[pixels], dtype=np.float64), np.arctan2(y, x))
        return np.arctan2(np.hypot(x, y), z), phi

    def areas(self, pixels: np.ndarray) -> np.ndarray:
        return (self.mesh.areas.ravel()[pixels] / self.mean_area).clip(min=1e-6)

    def __str__(self) -> str:
        return "{} x {} curvilinear".format(*self.shape)


@lru_cache(maxsize=4)  # equal grids share one
def _mesh(grid: Curvilinear) -> Mesh:
    return Mesh(grid.lats, grid.lons)


Gridded = Healpix | LatLon | Reduced | Curvilinear
Grid = Gridded | Scattered


def same_pixels(one: Grid, other: Grid) -> bool:
    """Whether two grids store the same places in the same order."""
    if isinstance(one, Healpix) and isinstance(other, Healpix):
        return one.nside == other.nside
    if isinstance(one, LatLon) and isinstance(other, LatLon) and one.shape == other.shape:
        turned = np.abs((one.phi - other.phi + math.pi) % (2 * math.pi) - math.pi).max()
        moved = np.abs(one.theta - other.theta).max()
        return bool(turned < SLACK * math.radians(one.step) and moved < SLACK * np.diff(one.theta).min())
    if isinstance(one, Reduced) and isinstance(other, Reduced):
        return one.counts == other.counts and same_pixels(one.full, other.full)
    if isinstance(one, Curvilinear) and isinstance(other, Curvilinear) and one.shape == other.shape:
        return one == other or one.mesh.agrees_with(other.mesh, SLACK * one.spacing)
    if isinstance(one, Scattered) and isinstance(other, Scattered):
        return np.array_equal(one.theta, other.theta) and np.array_equal(one.phi, other.phi)
    return False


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


def tile_count(npix: int) -> int:
    """Return how many tiles hold the first `npix` pixels."""
    return -(-npix // TILE)


def healpix_window(nside: int, *regions: Region) -> Rings:
    """Return HEALPix rings that store only the cells in and around `regions`, or all where two of those meet."""
    rings, ring = healpix_rings(nside), np.arange(1, 4 * nside)
    first, stored = np.zeros((2, len(ring)), np.int64)
    for region in regions:
        north, south = region.north * nside // region.nside, region.south * nside // region.nside
        inside = (ring >= north - REGION_MARGIN) & (ring <= south + REGION_MARGIN)
        width = np.where(stored > 0, rings.count, region.width * rings.count // TURN + 2 * REGION_MARGIN + 2)
        stored = np.where(inside, np.minimum(width, rings.count), stored)
        first = np.where(inside, (region.west * rings.count // TURN - REGION_MARGIN) % rings.count, first)
    return replace(rings, first=np.where(stored < rings.count, first, 0), stored=stored)
