"""All that the report counts of one field's errors, gathered piece by piece in one pass."""

import math
from typing import Any

import numpy as np

from fasthp.errors import InputError
from fasthp.evaluation.metrics import Errors, measure

BANDS = 60  # of latitude
_FINE_BINS = 1 << 16  # on each side of zero: enough to show the bulk beside an outlier thousands of times larger
_SHOWN_BINS = 50  # at most, on each side of zero
_SHOWN_RMSES = 8


class Tally:
    """Sums are in units of `_bound`, a power of two above every error so far, so the range need not be known."""

    def __init__(self, steps: int) -> None:
        self.by_step = [Errors()] * steps
        self.known = 0  # values of the input, whether the result has them or not
        self._bound = 0.0
        self._bins = np.zeros(2 * _FINE_BINS)
        self._bands = np.zeros((3, BANDS))  # area, and its products with the error and the squared error

    @property
    def errors(self) -> Errors:
        return sum(self.by_step, Errors())

    def add(self, step: int, truth: np.ndarray, result: np.ndarray, areas: np.ndarray, bands: np.ndarray) -> None:
        errors = measure(truth, result, areas)
        self.by_step[step] += errors
        self.known += int(np.count_nonzero(~np.isnan(truth)))
        if not errors.pixels:
            return
        if errors.max_error > 1e307:
            raise InputError("the maps differ by more than float64 can add up: is a fill value not marked as missing?")
        while errors.max_error >= self._bound and errors.max_error:
            self._widen(errors.max_error)
        scaled = np.subtract(result, truth, dtype=np.float64) / (self._bound or 1.0)
        known = ~np.isnan(scaled)
        scaled, areas, bands = scaled[known], areas[known], bands[known]
        self._bins += np.bincount(np.floor(scaled * _FINE_BINS).astype(np.int64) + _FINE_BINS, areas, 2 * _FINE_BINS)
        self._bands += [np.bincount(bands, weights, BANDS) for weights in (areas, areas * scaled, areas * scaled**2)]

    def histogram(self) -> dict[str, Any] | None:
        """Return the share of the area in each bin of error, and that beyond the bins. Without errors, return None."""
        errors = self.errors
        if not self._bound:
            return None
        reach = int(min(errors.max_error, _SHOWN_RMSES * errors.rmse) / self._bound * _FINE_BINS) + 1
        width = -(-reach // _SHOWN_BINS)
        count = -(-reach // width)
        edges = np.arange(-count, count + 1) * width
        below = np.append(0, np.cumsum(self._bins))[(edges + _FINE_BINS).clip(0, 2 * _FINE_BINS)]
        beyond = self._bins[: max(edges[0] + _FINE_BINS, 0)].sum() + self._bins[edges[-1] + _FINE_BINS :].sum()
        shares = np.diff(below) / errors.area
        return {"edges": edges / _FINE_BINS * self._bound, "shares": shares, "beyond": beyond / errors.area}

    def by_latitude(self, south: float, north: float) -> dict[str, np.ndarray]:
        used = self._bands[0] > 0
        area, first, second = self._bands[:, used]
        middles = south + (np.arange(BANDS) + 0.5) * (north - south) / BANDS
        bound = self._bound
        return {"latitude": middles[used], "rmse": bound * np.sqrt(second / area), "bias": bound * (first / area)}

    def _widen(self, error: float) -> None:
        if not self._bound:
            self._bound = math.ldexp(1.0, math.frexp(error)[1])
            return
        self._bound *= 2
        self._bins = np.pad(self._bins[::2] + self._bins[1::2], _FINE_BINS // 2)
        self._bands /= [[1], [2], [4]]
