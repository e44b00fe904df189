"""Area-weighted errors. Nothing is squared in the map's own unit, which may be 1e-43 or 1e200."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from fasthp.sphere.grids import Grid
from fasthp.summary import psnr


@dataclass(frozen=True)
class Errors:
    """Of result minus truth, on the pixels that both know. The errors of two pieces add up to those of the whole."""

    pixels: int = 0
    area: float = 0.0
    rmse: float = math.nan
    mae: float = math.nan
    bias: float = math.nan
    max_error: float = math.nan
    # Of the truth on the same pixels:
    mean: float = math.nan
    std: float = math.nan
    low: float = math.nan
    high: float = math.nan

    @property
    def psnr(self) -> float | None:
        """In dB, over the truth's range; None where it is infinite or undefined."""
        return psnr(self.high - self.low, self.rmse) if self.pixels else None

    def __add__(self, other: "Errors") -> "Errors":
        if not (self.pixels and other.pixels):
            return self if self.pixels else other
        area = self.area + other.area
        ours, theirs = self.area / area, other.area / area
        apart = other.mean - self.mean
        return Errors(
            self.pixels + other.pixels,
            area,
            math.hypot(self.rmse * ours**0.5, other.rmse * theirs**0.5),
            self.mae * ours + other.mae * theirs,
            self.bias * ours + other.bias * theirs,
            max(self.max_error, other.max_error),
            self.mean + apart * theirs,
            math.hypot(self.std * ours**0.5, other.std * theirs**0.5, apart * (ours * theirs) ** 0.5),
            min(self.low, other.low),
            max(self.high, other.high),
        )


def measure(truth: ArrayLike, result: ArrayLike, areas: ArrayLike = 1.0) -> Errors:
    """Compare two arrays, in which NaN is missing. The three arguments broadcast together."""
    truth, result, areas = np.broadcast_arrays(*(np.asarray(array, np.float64) for array in (truth, result, areas)))
    errors = result - truth
    known = ~np.isnan(errors)
    if not known.any():
        return Errors()
    whole = known.all()  # which spares three copies
    errors, truth, areas = (array.ravel() if whole else array[known] for array in (errors, truth, areas))
    area = float(areas.sum())
    shares, sizes = areas / area, np.abs(errors)
    largest, low, high = float(sizes.max()), float(truth.min()), float(truth.max())
    mean = low + _weighted(truth - low, shares)  # exact for a constant map
    rmse, std = _rms(errors, largest, shares), _rms(truth - mean, high - low, shares)
    size, bias = _weighted(sizes, shares), _weighted(errors, shares)
    return Errors(len(errors), area, rmse, size, bias, largest, mean, std, low, high)


def measure_on(grid: Grid, truth: ArrayLike, result: ArrayLike) -> Errors:
    """Compare two maps [..., pixels] in the storage order of `grid`, each pixel counting by its area."""
    return measure(truth, result, grid.areas(np.arange(grid.size)))


def _rms(values: np.ndarray, bound: float, shares: np.ndarray) -> float:
    return bound * math.sqrt(_weighted(np.square(values / bound), shares)) if bound else 0.0


def _weighted(values: np.ndarray, shares: np.ndarray) -> float:
    """Not by BLAS, whose threads would go on spinning beside those of a fit."""
    return float(np.einsum("i,i", values, shares))
