"""Cutting a map into pieces that are coded apart and side by side, and laying a piece's pixels out as planes."""

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice, pairwise
from typing import NamedTuple, TypeVar

import numba
import numpy as np

from fasthp.io.source import tile_pixels
from fasthp.sphere.grids import TILE, Curvilinear, Grid, Healpix, LatLon, Reduced, even_bits, healpix_rings

Array = np.ndarray
SIDE = 2048
PIECE_TILES = SIDE * SIDE // TILE
_TILE_SIDE = math.isqrt(TILE)
Shape = tuple[int, int, int]  # planes, rows and columns
Position = tuple[Array, Array, Array]  # plane, row and column
Result = TypeVar("Result")
THREADS: int = min(numba.config.NUMBA_NUM_THREADS, 8)  # each holds a piece's working arrays


class Placement(NamedTuple):
    shape: Shape
    places: Array  # [pixels]: where each pixel lies in the flattened planes
    north: int = 0  # the latitudes of the top and the bottom, where rows differ in area
    south: int = 0
    patch: tuple[int, int] = (SIDE, SIDE)  # the rows and columns that span about 15 degrees

    def spread(self, values: Array) -> Array:
        """Return planes that hold `values` [pixels], and zero elsewhere."""
        planes = np.zeros(math.prod(self.shape), values.dtype)
        planes[self.places] = values
        return planes.reshape(self.shape)

    def gather(self, planes: Array) -> Array:
        return planes.ravel()[self.places]


class Piece(NamedTuple):
    placement: Placement
    values: Array  # [pixels], in the field's own dtype
    valid: Array


def cut(tiles: Array) -> list[tuple[int, int]]:
    """Return the (start, stop) in `tiles` of each piece."""
    edges = np.searchsorted(tiles, np.arange(0, tiles.max(initial=0) + PIECE_TILES + 1, PIECE_TILES))
    return list(pairwise(np.unique(edges).tolist()))


def place_on_grid(grid: Grid, tiles: Array) -> Placement:
    if isinstance(grid, LatLon):
        first, last = (min(int(pixel), grid.size - 1) // grid.count for pixel in tile_pixels(tiles[[0, -1]])[[0, -1]])
        placement = place_in_rows(tiles, grid.size, grid.count)
        patch = round(15 * (len(grid.lats) - 1) / (grid.lats[0] - grid.lats[-1])), round(15 / grid.step)
        return placement._replace(north=round(grid.lats[first]), south=round(grid.lats[last]), patch=patch)
    if isinstance(grid, Reduced):
        patch = round(15 * (len(grid.lats) - 1) / (grid.lats[0] - grid.lats[-1])), round(max(grid.counts) / 24)
        return _place(tiles, grid.size, partial(_in_sectors, grid))._replace(patch=patch)
    if isinstance(grid, Curvilinear):
        side = round(math.radians(15) / max(grid.spacing, 1e-9))
        return place_in_rows(tiles, grid.size, grid.shape[1])._replace(patch=(side, side))
    assert isinstance(grid, Healpix)
    nside = grid.nside
    if not grid.stored_nest:
        return _place(tiles, grid.size, partial(_in_rings, nside))._replace(patch=(nside // 3, nside // 6))
    position = partial(_in_strips if nside <= 512 else in_squares, min(nside, SIDE))
    placement = _place_squares(tiles, position) if nside >= _TILE_SIDE else _place(tiles, grid.size, position)
    return placement._replace(patch=(nside // 4, nside // 4))


def place_nested(tiles: Array, size: int) -> Placement:
    return _place(tiles, size, partial(in_squares, SIDE))


def _place(tiles: Array, size: int, position: Callable[[Array], Position]) -> Placement:
    """Place the pixels of `tiles` below `size` in the smallest box."""
    pixels = tile_pixels(tiles)
    shape, (planes, rows, columns) = _box(position(pixels[: np.searchsorted(pixels, size)].astype(np.int32)))
    return _unless_sparse(shape, (planes * shape[1] + rows).astype(np.intp) * shape[2] + columns)


def _place_squares(tiles: Array, position: Callable[[Array], Position]) -> Placement:
    """As `_place`, but sooner, where each tile is a square."""
    (count, height, width), (planes, rows, columns) = _box(position(tiles * TILE))
    height, width = height + _TILE_SIDE - 1, width + _TILE_SIDE - 1
    _, down, right = in_squares(_TILE_SIDE, np.arange(TILE))
    corners = (planes * height + rows) * width + columns
    return _unless_sparse((count, height, width), (corners[:, None] + (down * width + right)).ravel())


def place_in_rows(tiles: Array, size: int, width: int) -> Placement:
    """For consecutive tiles."""
    start, stop = int(tiles[0]) * TILE, min((int(tiles[-1]) + 1) * TILE, size)
    top, bottom = start // width, (stop - 1) // width
    if top == bottom:
        return Placement((1, 1, stop - start), np.arange(stop - start))
    return _unless_sparse((1, bottom - top + 1, width), np.arange(start - top * width, stop - top * width))


def _box(position: Position) -> tuple[Shape, Position]:
    planes, rows, columns = (axis - axis.min() for axis in position)
    return (int(planes.max()) + 1, int(rows.max()) + 1, int(columns.max()) + 1), (planes, rows, columns)


def _unless_sparse(shape: Shape, places: Array) -> Placement:
    """In a box that is nearly empty, each tile gets a plane of its own."""
    if math.prod(shape) <= 8 * len(places):
        return Placement(shape, places)
    planes, rows, columns = in_squares(_TILE_SIDE, np.arange(len(places)))
    return Placement((int(planes[-1]) + 1, _TILE_SIDE, _TILE_SIDE), planes * TILE + rows * _TILE_SIDE + columns)


def in_squares(side: int, pixels: Array) -> Position:
    """Undo the interleaving of bits of the NESTED ordering."""
    within = pixels & (side * side - 1)
    return pixels // (side * side), even_bits(within >> 1), even_bits(within)


def _in_strips(nside: int, pixels: Array) -> Position:
    """Join each equatorial face with those to its south-west and north-east, so that fewer edges cut the sky."""
    faces, rows, columns = in_squares(nside, pixels)
    band = faces >> 2
    return (faces + (band >> 1)) & 3, rows, (2 - band) * nside + columns


def _in_rings(nside: int, pixels: Array) -> Position:
    """Give each ring a row, in which each quarter of the ring starts at a multiple of Nside."""
    rings = healpix_rings(nside)
    rows = np.searchsorted(rings.start, pixels, side="right") - 1
    quarters, along = np.divmod(pixels - rings.start[rows], rings.count[rows] // 4)
    return np.zeros_like(pixels), rows, quarters * nside + along


def _in_sectors(grid: Reduced, pixels: Array) -> Position:
    """Give each ring a row, and centre each sector of it in columns of its own, so that a column follows a meridian.

    Where rings grow evenly, as octahedral ones do, two sectors make a regular lattice.
    Where they jump, more sectors keep them in step.
    """
    sectors = 2 if np.abs(np.diff(grid.counts)).max() <= 4 else 8
    width, rows = -(-max(grid.counts) // sectors), grid.rings_of(pixels)
    along, count = pixels - grid.starts[rows], np.diff(grid.starts)[rows]
    sector = along * sectors // count
    first, end = -(-sector * count // sectors), -(-(sector + 1) * count // sectors)
    return np.zeros_like(pixels), rows, sector * width + (width - end + first) // 2 + along - first


def in_threads(jobs: Iterable[Callable[[], Result]]) -> Iterator[Result]:
    """Yield the jobs' results in order. Only a few jobs are made ahead."""
    pool, waiting = ThreadPoolExecutor(THREADS), iter(jobs)
    try:
        running = [pool.submit(job) for job in islice(waiting, THREADS + 1)]
        while running:
            yield running.pop(0).result()
            running += map(pool.submit, islice(waiting, 1))
    finally:
        pool.shutdown(cancel_futures=True)
