"""Where a model is read, and the tables through which the kernels see those points and a pyramid of grids."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.autograd import forward_ad

from fasthp.errors import InputError
from fasthp.kernels.operands import FRACTION_BITS, LONGITUDE_BITS, Directions, RingPixels, Samples, Stencils
from fasthp.sphere.chart import chart_of
from fasthp.sphere.grids import (
    TILE,
    Curvilinear,
    Grid,
    Healpix,
    LatLon,
    Reduced,
    Rings,
    Scattered,
    healpix_rings,
    same_pixels,
    tile_count,
)
from fasthp.sphere.levels import HealpixLevels, Levels, LongitudeSpan
from fasthp.sphere.pixels import angles_of, nested_to_ring, unit_vectors

TOLERANCE = 1e-5  # float32's pi is above pi
WHOLE_TURN = LongitudeSpan()


def as_angles(first: ArrayLike | Tensor, second: ArrayLike | Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return two coordinates as float64 tensors of one shape, keeping them differentiable."""
    try:
        one, other = torch.broadcast_tensors(_as_float64(first, device), _as_float64(second, device))
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"coordinates must be arrays of numbers whose shapes broadcast: {error}") from None
    return one, other


def _as_float64(values: ArrayLike | Tensor, device: torch.device) -> Tensor:
    if not isinstance(values, Tensor):
        plain = np.ma.filled(np.ma.asarray(values, dtype=np.float64), np.nan)
        values = torch.from_numpy(np.require(plain, requirements=("C", "W", "E")))
    return values.to(device, torch.float64)


def check_colatitude(theta: Tensor) -> None:
    if theta.is_cuda and torch.cuda.is_current_stream_capturing():
        return  # a CUDA graph cannot wait for the answer; the kernels clamp
    theta = torch.func.debug_unwrap(theta)  # under vmap, the whole batch
    if ((theta < -TOLERANCE) | (theta > math.pi + TOLERANCE)).any():
        raise InputError("a coordinate lies beyond a pole: theta runs from 0 to pi, and latitude from -90 to 90")


class Pixels(NamedTuple):
    """The centres of the pixels `tiles[i] * tile_size + j`. Those past the end of the map repeat some other."""

    grid: Grid
    tiles: Tensor  # [tiles] int64, increasing
    tile_size: int  # a power of two
    stride: float = 1.0  # a hint for speed: about how many tiles apart they are
    ring_order: bool = False  # number a HEALPix map's pixels along its rings, whatever its storage order

    @property
    def size(self) -> int:
        return len(self.tiles) * self.tile_size

    @property
    def nested(self) -> bool:
        return isinstance(self.grid, Healpix) and self.grid.stored_nest and not self.ring_order

    def numbers(self) -> Tensor:
        return self._listed().clamp_(max=self.grid.size - 1)

    def within(self) -> Tensor:
        """Return which are not past the end of the map."""
        return self._listed() < self.grid.size

    def _listed(self) -> Tensor:
        return (self.tiles[:, None] * self.tile_size + torch.arange(self.tile_size, device=self.tiles.device)).flatten()

    def areas(self) -> Tensor | None:
        """Return the pixels' relative areas in float32, or None where they are equal."""
        if isinstance(self.grid, Healpix | Scattered):
            return None
        return _tables(self.grid, self.tiles.device).areas[self.rows()]

    def rows(self) -> Tensor:
        """Return the ring of each pixel that is numbered along rings. Off a grid of rings, each is its own."""
        if isinstance(self.grid, LatLon):
            return self.numbers().int() // self.grid.count
        starts = _tables(self.grid, self.tiles.device).starts
        return torch.searchsorted(starts, self.numbers(), right=True) - 1 if len(starts) else self.numbers()


class Charted(Directions):
    """Cells of levels that lie on a chart, which know their places on it: those in its margin have no other."""

    chart: Curvilinear
    on_lattice: Directions


Points = Pixels | Directions


def directions(points: Points) -> Directions:
    if isinstance(points, Directions):
        return points
    grid, tables = points.grid, _tables(points.grid, points.tiles.device)
    if isinstance(grid, Healpix) and points.nested:
        ring, half_cells = nested_to_ring(grid.nside, points.numbers())
        return Directions(tables.theta[ring], half_cells * tables.phi[ring])
    ring = points.rows()
    if isinstance(grid, Healpix | Reduced):
        half_cells = 2 * (points.numbers() - tables.starts[ring]) + tables.shifted[ring]
        return Directions(tables.theta[ring], half_cells * tables.phi[ring])
    return Directions(
        tables.theta[ring], tables.phi[points.numbers() % grid.count if isinstance(grid, LatLon) else ring]
    )


def last_not_above(ascending: Tensor, values: Tensor) -> Tensor:
    values = values.detach().clone(memory_format=torch.contiguous_format)  # under vmap, `contiguous` does nothing
    return torch.searchsorted(ascending, values, right=True) - 1


def transforming() -> bool:
    """Whether torch.func or forward-mode differentiation is at work. Neither can see into a kernel."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


@contextmanager
def outside_transforms() -> Iterator[None]:
    """Make plain tensors, which kernels can take, even under torch.func."""
    with torch._C._DisableFuncTorch():
        yield


def wants_gradient(points: Directions, *parameters: Tensor) -> bool:
    return transforming() or (torch.is_grad_enabled() and any(one.requires_grad for one in (*points, *parameters)))


def select(points: Points, chosen: Tensor) -> Directions:
    theta, phi = directions(points)
    return Directions(theta[chosen], phi[chosen])


class _Tables(NamedTuple):
    """With an entry for each ring, or off a grid of rings for each pixel. Those of no use to a grid are empty."""

    theta: Tensor
    phi: Tensor  # of each column or pixel; where rings differ in length, half of each one's step
    areas: Tensor
    starts: Tensor
    shifted: Tensor


@lru_cache(maxsize=16)  # a CUDA graph cannot copy them from the host
def _tables(grid: Grid, device: torch.device) -> _Tables:
    none = np.zeros(0)
    if isinstance(grid, Healpix):
        rings = healpix_rings(grid.nside)
        columns = [rings.theta, math.pi / rings.count, none, rings.start, rings.shifted]
    elif isinstance(grid, Reduced):
        columns = [grid.theta, math.pi / np.diff(grid.starts), grid.row_areas, grid.starts, 0 * grid.starts]
    elif isinstance(grid, LatLon):
        columns = [grid.theta, grid.phi, grid.row_areas, none, none]
    else:
        pixels = np.arange(grid.size)
        columns = [*grid.centres(pixels), none if isinstance(grid, Scattered) else grid.areas(pixels), none, none]
    tables = _Tables(*(torch.tensor(column, device=device) for column in columns))
    return tables._replace(areas=tables.areas.float())


class Bands:
    """The sphere, cut at the colatitudes `edges`, with longitudes in `frame`: how the kernels locate a point.

    With a `chart`, that sphere is the one on which its lattice lies.
    """

    def __init__(
        self, edges: np.ndarray, device: torch.device, frame: LongitudeSpan, chart: Curvilinear | None = None
    ) -> None:
        self.edges, self.device, self.frame, self.chart = edges, device, frame, chart
        self._map_rings: dict[Grid, Tensor | None] = {}

    def samples(self, points: Points) -> Samples:
        """Describe points to the kernels: as pixels of rings where that is possible, because it is quicker."""
        if isinstance(points, Directions) or (rings := self._rings_of(points.grid)) is None:
            return self.in_frame(directions(points))
        # A large tile is a run of its own, however far away the next one is.
        coverage = (1.0 if points.tile_size >= 64 else points.stride) / points.grid.size
        if not isinstance(points.grid, Healpix):  # a run along one row meets more cells than a square does
            coverage *= 4
        order = points.grid.nside.bit_length() - 1 if points.nested and isinstance(points.grid, Healpix) else -1
        return RingPixels(points.tiles, points.tile_size, rings, order, coverage)

    def in_frame(self, points: Directions) -> Directions:
        """Return the colatitudes and longitudes among the rings, of directions on the sphere."""
        theta, phi = points
        if isinstance(points, Charted) and points.chart == self.chart:
            theta, phi = points.on_lattice
        elif self.chart:
            chart = chart_of(self.chart, self.device)
            theta, phi = chart.on_lattice(chart.locate(unit_vectors(theta, phi).T).indices)
        return Directions(theta.contiguous(), self.turned(phi).contiguous())

    def turned(self, phi: Tensor) -> Tensor:
        """Return longitudes in the pyramid's own frame."""
        if self.frame == WHOLE_TURN:
            return phi
        west, span, margin = map(math.radians, self.frame)
        if not margin:
            return phi - west
        outside = math.pi - span / 2
        inside = (torch.remainder(phi - west + margin / 2 + outside, 2 * math.pi) - outside).clamp(0, span)
        return (inside - margin / 2) * (2 * math.pi / span)

    def cells(self, rings: Rings, size: int) -> Iterator[RingPixels]:
        """Yield the centres of a grid in the same frame, `size` at a time. The last run may reach past them."""
        first = -(-((2 * rings.first + rings.shifted) << LONGITUDE_BITS - 1) // rings.count)
        table = self._on_device(rings.theta, 2 * rings.start, -(-(1 << 61) // rings.count), first)
        for tiles in torch.arange(tile_count(rings.cells), device=self.device).split(size // TILE):
            yield RingPixels(tiles, TILE, table, -1, 4 / int(rings.count.sum()))

    def ring_table(self, grid: Grid, shifts: np.ndarray | None = None) -> Tensor | None:
        """Return `RingPixels.rings`, if the grid's rings keep their shape in the frame.

        `shifts` [2, rings] move each ring south and east, in steps of its pixels. Half cells are rounded up,
        so that a pixel at a cell's centre falls in that cell with a weight of exactly 1.
        """
        west, span, margin = self.frame
        if self.chart:
            if not same_pixels(grid, self.chart):
                return None
            grid = self.chart.lattice
        if isinstance(grid, Healpix) and self.frame == WHOLE_TURN:
            rings = healpix_rings(grid.nside)
            theta, origins, half_cells = (
                self._snapped(rings.theta, 1e-9),
                2 * rings.start - rings.shifted,
                -(-(1 << 61) // rings.count),
            )
            turns = np.zeros(len(theta))
        elif isinstance(grid, Reduced) and self.frame == WHOLE_TURN:
            theta, origins = self._snapped(grid.theta, 2e-4), 2 * grid.starts[:-1]
            half_cells, turns = -(-(1 << 61) // np.diff(grid.starts)), np.zeros(len(theta))
        elif isinstance(grid, LatLon) and not (
            margin and (grid.west != west or grid.step * (grid.count - 1) > span - margin / 2)
        ):
            theta, origins = self._snapped(grid.theta, 2e-4), 2 * grid.count * np.arange(len(grid.lats))
            half_cell = math.ceil(Fraction(grid.step / span).limit_denominator(1 << 30) * (1 << 61))
            half_cells, turns = np.full_like(origins, half_cell), np.full(len(theta), (grid.west - west) / span % 1)
        else:
            return None
        if shifts is not None:
            beyond = np.concatenate([[2 * theta[0] - theta[1]], theta, [2 * theta[-1] - theta[-2]]])
            theta = np.interp(np.arange(len(theta)) + 1 + shifts[0], np.arange(len(beyond)), beyond).clip(0, math.pi)
            turns = turns + shifts[1] * half_cells * 2.0**-61
        off_poles = (theta > 0) & (theta < math.pi)  # a pole has one longitude
        east = np.ceil(turns * 2.0**LONGITUDE_BITS).astype(np.int64)
        return self._on_device(theta, origins, half_cells * off_poles, east * off_poles)

    def _snapped(self, theta: np.ndarray, slack: float) -> np.ndarray:
        """Put rings on the edges that they miss by rounding, as rows do that a file gives in float32."""
        nearest = self.edges[np.searchsorted((self.edges[1:] + self.edges[:-1]) / 2, theta)]
        return np.where(np.abs(nearest - theta) < slack * (theta[1] - theta[0]), nearest, theta)

    def _rings_of(self, grid: Grid) -> Tensor | None:
        if grid not in self._map_rings:
            self._map_rings[grid] = self.ring_table(grid)
        return self._map_rings[grid]

    def _on_device(self, theta: np.ndarray, origins: np.ndarray, half_cells: np.ndarray, east: np.ndarray) -> Tensor:
        band = (np.searchsorted(self.edges, theta, side="right") - 1).clip(max=len(self.edges) - 2)
        position = (theta - self.edges[band]) / np.diff(self.edges)[band]
        fraction = (position * 2**FRACTION_BITS).astype(np.int64).clip(max=2**FRACTION_BITS - 1)
        table = np.stack([origins, (band << FRACTION_BITS) + fraction, half_cells, east])
        return torch.from_numpy(table).to(self.device)


class Pyramid(Bands):
    """Grids from coarse to fine, whose cells are the rows of one table, each grid ring by ring."""

    def __init__(
        self,
        levels: Sequence[Rings],
        device: torch.device,
        frame: LongitudeSpan = WHOLE_TURN,
        chart: Curvilinear | None = None,
    ) -> None:
        edges = np.unique(np.concatenate([[0, np.pi], *(rings.theta for rings in levels)]))
        super().__init__(edges, device, frame, chart)
        self.rings = levels
        self.offsets = [0, *accumulate(rings.cells for rings in levels)]
        entries = [_entries(rings, offset, self.edges) for rings, offset in zip(levels, self.offsets, strict=False)]
        self.stencils = Stencils(
            torch.from_numpy(np.stack(entries)).to(device),
            torch.from_numpy(self.edges).to(device),
            tuple(int(rings.count.sum()) for rings in levels),
            any((rings.stored < rings.count).any() for rings in levels),
        )

    @property
    def rows(self) -> int:
        return self.offsets[-1]

    @property
    def levels(self) -> int:
        return len(self.offsets) - 1

    def centres(self, level: int, cells: Tensor) -> Directions:
        """Return the directions of one level's `cells`, on the sphere and not in the frame."""
        rings = self.rings[level]
        columns = rings.start, rings.first + rings.shifted / 2, rings.count, rings.theta
        first_cell, first, count, theta = (torch.tensor(column, device=self.device) for column in columns)
        ring = torch.searchsorted(first_cell, cells, right=True) - 1
        west, span, margin = map(math.radians, self.frame)
        east = (cells - first_cell[ring] + first[ring]) / count[ring] * span
        among_rings = Directions(theta[ring], west + east.where(east <= span - margin / 2, east - span))
        if not self.chart:
            return among_rings
        chart = chart_of(self.chart, self.device)
        centres = Charted(*angles_of(chart.surface(chart.from_lattice(*among_rings))[0]))
        centres.chart, centres.on_lattice = self.chart, among_rings
        return centres


@lru_cache(maxsize=8)  # the steps of a series share one
def pyramid_of(levels: Levels, device: torch.device) -> Pyramid:
    return Pyramid(levels.rings, device, levels.frame, levels.chart)


def runs_of_cells(levels: Levels, size: int, device: torch.device) -> Iterator[Points]:
    """Yield the centres of the finest cells, `size` at a time. The last run may reach past them."""
    count = levels.rings[-1].cells
    for start in range(0, count, size):
        stop = min(start + size, count)
        if isinstance(levels, HealpixLevels) and not levels.regions:
            tiles = torch.arange(start // TILE, tile_count(stop), device=device)
            yield Pixels(Healpix(levels.nsides[-1]), tiles, TILE, ring_order=True)
        else:
            yield pyramid_of(levels, device).centres(-1, torch.arange(start, stop, device=device))


def _entries(rings: Rings, offset: int, edges: np.ndarray) -> np.ndarray:
    """Return one level of `Stencils.entries`, [bands, 2, 4]."""
    theta = np.concatenate([[0], rings.theta, [np.pi]])
    above = np.searchsorted(theta, edges[:-1], side="right") - 1
    gap = theta[above + 1] - theta[above]
    line = np.stack([(edges[:-1] - theta[above]) / gap, np.diff(edges) / gap], axis=1).astype(np.float32)

    wanted = np.stack([above - 1, above], axis=1)
    ring = np.clip(wanted, 0, len(rings.theta) - 1)
    count = rings.count[ring]
    phase = 2 * rings.first[ring] + rings.shifted[ring]
    # Beyond the outermost ring, the pole is the mean of its four cells: the stand-in adds the far two.
    phase = np.where(ring == wanted, phase, -(phase + count))
    sizes = count + (rings.stored[ring] << 16)
    return np.stack([offset + rings.start[ring], sizes, phase, line.view(np.int32)], axis=2).astype(np.int32)


def moved(points: Directions, shift: Tensor) -> Directions:
    """Return the directions of the unit vectors plus `shift` [3, n]."""
    return Directions(*angles_of(unit_vectors(*points).T + shift))
