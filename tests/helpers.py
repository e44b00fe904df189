"""What several test modules share."""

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
