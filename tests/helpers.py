"""What several test modules share."""

from functools import cache

import numpy as np

from fasthp.io.ordering import nest_to_ring, pieces
from fasthp.io.source import Source, check_nside


def to_array(source: Source, *, nest: bool) -> np.ndarray:
    """Return the whole map as a full-sky array [columns, npix], NaN where missing."""
    info = source.info
    check_nside(info.nside, nest=nest)
    whole = np.full((len(info.columns), info.npix), np.nan, info.read_dtype)

    for pixels, values in pieces(source):
        if nest != info.stored_nest:
            pixels = nest_to_ring(info.nside, pixels)
        for row, column in zip(whole, values, strict=True):
            row[pixels] = column

    return whole


def rms(values):
    return np.sqrt(np.nanmean(np.square(values, dtype="f8")))


@cache
def planck_like(nside):
    """Return a RING map that is about as rough between its pixels as Planck's, and its harmonics."""
    import healpy

    degree = np.arange(2 * nside - 2)
    scale = degree / nside
    np.random.seed(0)
    alm = healpy.synalm(
        (degree > 1) * (np.exp(-3 * scale**2) / (scale + 0.05) ** 2 + 0.05 * np.clip((2 - scale) / 0.3, 0, 1) ** 2)
    )
    return healpy.alm2map(alm, nside), alm


def between_pixels(alm, nside):
    """Return directions that lie anywhere among a map's pixels, and the exact values there."""
    import healpy

    other = round(0.9 * nside) | 1
    return healpy.pix2ang(other, np.arange(12 * other**2)), healpy.alm2map(alm, other)
