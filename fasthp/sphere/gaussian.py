"""Gaussian latitudes: the zeros of a Legendre polynomial."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

MAX_RINGS = 16_000
ROUNDING = 2e-5  # degrees: more than float32 is off by


@lru_cache(maxsize=8)
def gaussian_rings(count: int) -> tuple[tuple[float, ...], np.ndarray]:
    """Return the falling latitudes in degrees, and the colatitudes [count + 1] that give each ring Gauss's weight."""
    from scipy.special import roots_legendre

    sines, weights = roots_legendre(count)
    return tuple(np.degrees(np.arcsin(sines[::-1])).tolist()), np.arccos([1, *(1 - np.cumsum(weights[:-1])), -1])


def is_gaussian(lats: Sequence[float], slack: float = ROUNDING) -> bool:
    # The first zero, to within a few percent, spares most other grids the search for all.
    likely = len(lats) <= MAX_RINGS and abs((90 - lats[0]) * (len(lats) + 0.5) - 137.8) < 3
    return likely and bool(np.abs(np.subtract(lats, gaussian_rings(len(lats))[0])).max() <= slack)
