"""The part of the sphere that a partial map covers, so that its grids need store no more."""

import math

import numpy as np

from fasthp.io.source import Source
from fasthp.sphere.rings import TURN, Region, healpix_rings

TILE_SIDE = 16


def find_region(source: Source) -> Region | None:
    """Return a box around the map's tiles, or None if it is no partial map or the box would save little."""
    nside = source.info.nside // TILE_SIDE  # at which a NESTED tile is one pixel
    if not (source.info.partial and source.info.stored_nest and nside and 0 < len(source.tiles) < 6 * nside**2):
        return None
    import healpy

    theta, phi = healpy.pix2ang(nside, source.tiles, nest=True)
    rings = healpix_rings(nside)
    north, south = (int(np.abs(rings.theta - bound).argmin()) + 1 for bound in (theta.min(), theta.max()))
    turns = np.unique(phi) / (2 * math.pi)
    gaps = np.diff(turns, append=turns[0] + 1)
    reach = 1 / rings.count[[north - 1, south - 1]].min()  # a pixel lies within one cell's longitude of its centre
    west, width = turns[(gaps.argmax() + 1) % len(turns)] - reach, 1 - gaps.max() + 2 * reach
    return Region(nside, north - 1, south + 1, math.floor(west * TURN) % TURN, min(math.ceil(width * TURN) + 1, TURN))
