"""How a map is shown, in a picture or on a page: which way round, and in which colours. It needs no matplotlib."""

import numpy as np

from fasthp.io.source import MapInfo
from fasthp.sphere.grids import Healpix

_LIMIT_PERCENTILES = (1, 99)


def shows_sky(info: MapInfo) -> bool:
    """Whether a map is of the sky, going by where it came from."""
    return bool(info.cards) or (isinstance(info.grid, Healpix) and not info.dataset)


def colour_scale(values: np.ndarray) -> tuple[str, float, float]:
    """Return a colour map and its limits. A field that swings evenly about zero reads best on one centred there."""
    low, high = _colour_limits(values)
    centred = low < 0 < high and max(-low, high) < 2 * min(-low, high)
    return ("RdBu_r", min(low, -high), max(-low, high)) if centred else ("viridis", low, high)


def _colour_limits(values: np.ndarray) -> tuple[float, float]:
    """Return limits that a few bright sources do not stretch."""
    known = values[~np.isnan(values)]
    if not known.size:
        return 0.0, 1.0
    low, high = np.percentile(known, _LIMIT_PERCENTILES)
    if low == high:  # nearly all of the map is one value, so the rest is what there is to see
        low, high = known.min(), known.max()
    margin = 0 if low < high else abs(low) / 10 or 1
    return float(low - margin), float(high + margin)
