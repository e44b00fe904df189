"""The part of the sphere that a partial map covers, so that its grids need store no more."""

import math

import numpy as np

from fasthp.io.source import Source
from fasthp.sphere.grids import Healpix, LatLon
from fasthp.sphere.rings import TURN, Region, healpix_rings

TILE_SIDE = 16
BOX_NSIDE = 2048  # whose rings bound a regional latitude-longitude map


def find_region(source: Source) -> Region | None:
    """Return a box around the map, or None if it is no partial map or the box would save little."""
    grid = source.info.grid
    if isinstance(grid, LatLon) and not grid.period:
        return _region(
            BOX_NSIDE, grid.row_edges, np.append(grid.phi, grid.phi[[0, -1]] + np.radians([-1, 1]) * grid.step)
        )
    if not (isinstance(grid, Healpix) and source.info.partial and grid.stored_nest):
        return None
    nside = grid.nside // TILE_SIDE  # at which a NESTED tile is one pixel
    return _region(nside, *Healpix(nside).centres(source.tiles)) if 0 < len(source.tiles) < 6 * nside**2 else None


def longitude_span(phi: np.ndarray) -> tuple[float, float]:
    """Return the start and the length, in turns, of the shortest arc that holds all the longitudes."""
    turns = np.unique(phi / (2 * math.pi) % 1)
    gaps = np.diff(turns, append=turns[0] + 1)
    return float(turns[(gaps.argmax() + 1) % len(turns)]), float(1 - gaps.max())


def _region(nside: int, theta: np.ndarray, phi: np.ndarray) -> Region:
    rings, (west, width) = healpix_rings(nside), longitude_span(phi)
    north, south = (int(np.abs(rings.theta - bound).argmin()) + 1 for bound in (theta.min(), theta.max()))
    reach = 1 / rings.count[[north - 1, south - 1]].min()  # a pixel lies within one cell's longitude of its centre
    west, width = west - reach, width + 2 * reach
    return Region(nside, north - 1, south + 1, math.floor(west * TURN) % TURN, min(math.ceil(width * TURN) + 1, TURN))
