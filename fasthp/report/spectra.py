"""Angular power spectra of an input, its result and their difference, under the one mask of what both know."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from ducc0.healpix import Healpix_Base
from ducc0.sht import adjoint_synthesis

from fasthp.evaluation.baselines import cubic
from fasthp.evaluation.metrics import Errors
from fasthp.report.comparison import KeptStep
from fasthp.report.regions import ring_pixels
from fasthp.sphere.grids import Grid, Healpix, LatLon, Reduced

TOLERANCE = 0.01
FIRST_MULTIPOLE = 2
_ROUNDING = 1e-26  # of the variance: a multipole that is empty by symmetry has this much power from rounding
_MOST_NSIDE = 2048  # finer maps are averaged down, as a transform's time goes with the cube of Nside
_MOST_SPLINE_PIXELS = 1 << 24


def has_spectrum(grid: Grid) -> bool:
    """Regional grids and scattered points have none. A global grid may stop short of a pole, as ocean grids do."""
    if isinstance(grid, LatLon):
        return grid.period is not None and grid.lats[0] - grid.lats[-1] > 90 and _resolution(grid)[1] >= FIRST_MULTIPOLE
    return isinstance(grid, Healpix) or (isinstance(grid, Reduced) and has_spectrum(grid.full))


def spectra(step: KeptStep, errors: Errors) -> dict[str, Any] | None:
    """Return the pseudo-spectra by multipole from 0, or None if there are none. `errors` are those of the step.

    Each map loses its mean, is zero outside the mask, and has its power divided by the share of the sphere inside.
    """
    if not has_spectrum(step.grid) or not errors.pixels or not errors.std:
        return None
    nside, lmax = _resolution(step.grid)

    def transform(which: int, mean: float) -> tuple[np.ndarray, float]:
        rings, known = _rings(step, which, mean, errors.std, nside)
        return _analyse(rings[None], known, lmax)[0], np.count_nonzero(known) / len(known)

    # The error is transformed in the result's place: it may be too small to survive a difference of transforms.
    truth, share = transform(0, errors.mean)
    error = transform(1, errors.bias)[0] if errors.rmse else None
    return _powers(truth, error, nside, share, errors.std) if share else None


def polarised_spectra(steps: Sequence[KeptStep], errors: Sequence[Errors], *, iau: bool) -> dict[str, Any] | None:
    """As `spectra`, for Q and U: EE and BB, where both are known. They keep their means, which are no monopole."""
    scale = max(math.hypot(each.mean, each.std) for each in errors)
    if not (has_spectrum(steps[0].grid) and all(each.pixels for each in errors) and scale):
        return None
    nside, lmax = _resolution(steps[0].grid)

    def transform(which: int) -> tuple[np.ndarray, float]:
        (q, has_q), (u, has_u) = (_rings(step, which, 0.0, scale, nside) for step in steps)
        known = has_q & has_u
        maps = np.stack([q, np.negative(u, out=u) if iau else u])
        maps *= known
        return _analyse(maps, known, lmax), np.count_nonzero(known) / len(known)

    truths, share = transform(0)
    wrongs = transform(1)[0] if any(each.rmse for each in errors) else (None, None)
    modes = zip(("EE", "BB"), truths, wrongs, strict=True)
    return {name: _powers(truth, error, nside, share, scale) for name, truth, error in modes} if share else None


def _analyse(maps: np.ndarray, known: np.ndarray, lmax: int) -> np.ndarray:
    """Return a_lm over a pixel's area: of one RING map, or E and B of two. Unknown rings cost nothing."""
    rings = Healpix_Base(math.isqrt(len(known) // 12), "RING").sht_info()
    used = np.logical_or.reduceat(known, rings["ringstart"].astype(np.int64))
    used[0] |= not used.any()
    rings = {name: values[used] for name, values in rings.items()}
    return adjoint_synthesis(map=maps, **rings, lmax=lmax, spin=2 * (len(maps) - 1), nthreads=torch.get_num_threads())


def _cross_power(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return C_l from a_lm in healpy's order, in which each m above 0 also stands for its negative."""
    count = math.isqrt(2 * len(one))
    sums, ends = np.zeros(2 * count), np.cumsum(np.arange(count, 0, -1))
    for m, end in enumerate(ends.tolist()):
        own = slice(end - count + m, end)
        sums[2 * m :] += one[own].view(float) * other[own].view(float)
    return (2 * (sums[::2] + sums[1::2]) - one[:count].real * other[:count].real) / (2 * np.arange(count) + 1)


def _powers(truth: np.ndarray, error: np.ndarray | None, nside: int, share: float, scale: float) -> dict[str, Any]:
    """From the coefficients, in units of `scale`, of maps that are known on this `share` of the sphere."""
    squared_area = Healpix(nside).mean_area ** 2
    original = squared_area * _cross_power(truth, truth)
    wrong = cross = np.zeros_like(original)
    if error is not None:
        wrong, cross = (squared_area * _cross_power(error, other) for other in (error, truth))
    excess = 2 * cross + wrong
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio = 1 + np.where(np.abs(excess) < _ROUNDING, 0, excess / original)
    exponent = 0 if 1e-100 < scale < 1e100 else round(math.log10(scale))  # squares must stay in range
    factor = (scale / 10.0**exponent) ** 2 / share
    return {
        "right_to_multipole": highest_right(ratio),
        "lmax": len(ratio) - 1,
        "sky_fraction": share,
        "unit_exponent": exponent,
        "original": original * factor,
        "result": (original + excess).clip(0) * factor,
        "error": wrong * factor,
        "ratio": ratio,
    }


def highest_right(ratio: np.ndarray) -> int | None:
    """Return the multipole up to which every one from the first is right to TOLERANCE, or None if the first is not."""
    right = np.append(np.abs(ratio[FIRST_MULTIPOLE:] - 1) <= TOLERANCE, False)
    return FIRST_MULTIPOLE + int(right.argmin()) - 1 if right[0] else None


def _resolution(grid: Grid) -> tuple[int, int]:
    """Return the Nside of the transform and its highest multipole."""
    if isinstance(grid, Reduced):
        return _resolution(grid.full)
    if isinstance(grid, LatLon):
        resolved = round(180 / max(grid.step, (grid.lats[0] - grid.lats[-1]) / (len(grid.lats) - 1))) - 1
        if grid.size <= _MOST_SPLINE_PIXELS:
            return resolved // 2 + 1, resolved
        nside = min(resolved // 5 + 1, _MOST_NSIDE)  # coarse enough for every pixel to hold a cell's centre
    else:
        assert isinstance(grid, Healpix)
        nside = grid.nside if grid.nside <= _MOST_NSIDE else min(grid.nside // 2, _MOST_NSIDE)
    return nside, 3 * nside - 1


def _rings(step: KeptStep, which: int, mean: float, scale: float, nside: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the truth (0) or the error (1) as a RING map that is zero where it is unknown, and where it is known."""
    grid = step.grid
    pieces = ((pixels, (values[which] - mean) / scale) for pixels, *values in step.pieces())
    regular = grid.full if isinstance(grid, Reduced) else grid
    if isinstance(regular, LatLon) and regular.size <= _MOST_SPLINE_PIXELS:
        cells = np.full(grid.size, np.nan)
        for pixels, values in pieces:
            cells[pixels] = values
        if isinstance(grid, Reduced):
            cells = np.concatenate([_lengthened(ring, regular.count) for ring in np.split(cells, grid.starts[1:-1])])
        rings = _ring_map(cubic(regular, cells, Healpix(nside, nest=False)), nside)
        known = ~np.isnan(rings)
        rings[~known] = 0
        return rings, known
    rings = np.zeros(12 * nside**2)
    if isinstance(grid, Healpix) and grid.nside == nside:
        known, nested = np.zeros(grid.size, bool), grid.stored_nest and Healpix_Base(nside, "NEST")
        for pixels, values in pieces:
            places = nested.nest2ring(pixels) if nested else pixels
            rings[places], known[places] = values, True
        return rings, known
    counts = np.zeros(len(rings), np.uint16)
    for pixels, values in pieces:
        places = ring_pixels(nside, *grid.centres(pixels))
        np.add.at(rings, places, values)
        np.add.at(counts, places, np.uint16(1))
    known = counts > 0
    return np.divide(rings, counts, out=rings, where=known), known


def _lengthened(ring: np.ndarray, count: int) -> np.ndarray:
    """Return a ring at `count` even longitudes: by its Fourier series, or if it has gaps, by the nearest points."""
    from scipy.signal import resample

    nearest = np.rint(np.arange(count) * len(ring) / count).astype(int) % len(ring)
    return ring[nearest] if np.isnan(ring).any() else resample(ring, count)


def _ring_map(stored: np.ndarray, nside: int) -> np.ndarray:
    return (
        stored[Healpix_Base(nside, "NEST").ring2nest(np.arange(len(stored)))] if Healpix(nside).stored_nest else stored
    )
