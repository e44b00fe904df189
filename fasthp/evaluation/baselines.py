"""Classical interpolation to another grid, or to other times.

Values are [..., pixels] in storage order, and results are float64. NaN is missing, and is never blended in: a target
pixel is NaN just where its centre lies in a missing pixel, or outside the grid.
"""

import math
from collections.abc import Callable

import numpy as np
import torch

from fasthp.errors import InputError
from fasthp.evaluation.neighbours import BLOCK
from fasthp.evaluation.neighbours import neighbour_mean as neighbour_mean
from fasthp.sphere.chart import chart_of
from fasthp.sphere.grids import Curvilinear, Grid, Gridded, Healpix, LatLon, Reduced, Scattered
from fasthp.sphere.pixels import containing, unit_vectors

Interpolator = Callable[[np.ndarray], np.ndarray]  # from pixels of the target grid to values
Surface = Callable[[np.ndarray, np.ndarray], np.ndarray]  # from colatitudes and longitudes
_REACH = 16  # pixels, past which a value has next to no effect on an interpolant


def bilinear(grid: Gridded, values: np.ndarray, target_grid: Grid) -> np.ndarray:
    """Interpolate between the four pixels around each target, as `healpy.get_interp_val` does on HEALPix."""
    if not isinstance(grid, Healpix):
        return _regrid(grid, values, target_grid, lambda column: _spline(grid, column, target_grid, 1))
    import healpy

    def interpolant(column: np.ndarray) -> Interpolator:
        return lambda pixels: healpy.get_interp_val(column, *target_grid.centres(pixels), nest=grid.stored_nest)

    return _regrid(grid, values, target_grid, interpolant)


def cubic(grid: Gridded, values: np.ndarray, target_grid: Grid) -> np.ndarray:
    """Interpolate by a bicubic spline, which on a global grid goes round in longitude and across the poles."""
    if isinstance(grid, Healpix | Scattered):
        raise InputError(f"a cubic spline needs a latitude-longitude grid or another with rows, not one of {grid}")
    return _regrid(grid, values, target_grid, lambda column: _spline(grid, column, target_grid, 3))


def harmonic(grid: Healpix, values: np.ndarray, target_grid: Healpix, *, lmax: int | None = None) -> np.ndarray:
    """Interpolate by spherical harmonics up to `lmax`, by default healpy's 3 Nside - 1.

    Pixels are means on both grids. On a map with much power at its pixel scale, 3.25 Nside is up to a fifth better.
    """
    if not (isinstance(grid, Healpix) and isinstance(target_grid, Healpix)):
        raise InputError(f"harmonic interpolation goes from HEALPix to HEALPix, not from {grid} to {target_grid}")
    import healpy

    lmax = 3 * min(grid.nside, target_grid.nside) - 1 if lmax is None else lmax
    window = _pixel_window(target_grid.nside, lmax) / _pixel_window(grid.nside, lmax)

    def interpolant(column: np.ndarray) -> Interpolator:
        rings = healpy.reorder(column, n2r=True) if grid.stored_nest else column
        coefficients = healpy.almxfl(healpy.map2alm(rings, lmax, iter=3), window)
        rings = healpy.alm2map(coefficients, target_grid.nside)
        return (healpy.reorder(rings, r2n=True) if target_grid.stored_nest else rings).take

    return _regrid(grid, values, target_grid, interpolant)


def linear_in_time(times: np.ndarray, values: np.ndarray, new_times: np.ndarray) -> np.ndarray:
    """Interpolate `values` [times, ...] at rising `times` to [new_times, ...].

    Each pixel goes straight between the nearest steps that know it, and keeps its value beyond the first and last.
    """
    times, last = np.asarray(times, np.float64), len(times) - 1
    rows = np.asarray(values).reshape(len(times), -1)
    steps, known, pixels = np.arange(len(times), dtype=np.int32)[:, None], ~np.isnan(rows), np.arange(rows.shape[1])
    known_before = np.maximum.accumulate(np.where(known, steps, -1))
    known_after = np.minimum.accumulate(np.where(known, steps, last + 1)[::-1])[::-1]
    result = np.empty((len(new_times), len(pixels)))
    for row, time in zip(result, new_times, strict=True):
        before = known_before[max(np.searchsorted(times, time, "right") - 1, 0)]
        after = known_after[min(np.searchsorted(times, time), last)]
        before, after = np.where(before < 0, after, before).clip(0, last), np.where(after > last, before, after)
        share = ((time - times[before]) / np.where(after > before, times[after] - times[before], np.inf)).clip(0, 1)
        row[:] = (1 - share) * rows[before, pixels] + share * rows[after, pixels]
    return result.reshape(len(new_times), *np.shape(values)[1:])


def _regrid(
    grid: Gridded, values: np.ndarray, target: Grid, interpolant: Callable[[np.ndarray], Interpolator]
) -> np.ndarray:
    """Give `interpolant` each column with no gaps and a size of about 1, and blank the gaps again in its answer."""
    if np.shape(values)[-1] != grid.size:
        raise InputError(f"a map of {grid} has {grid.size:,} values, not {np.shape(values)[-1]:,}")
    columns = np.reshape(values, (-1, grid.size))
    result = np.full((len(columns), target.size), np.nan)
    for column, out in zip(columns, result, strict=True):
        known = np.append(~np.isnan(column), False)  # the last entry answers for -1, which is outside the grid
        if not known.any():
            continue
        mean = np.nanmean(column, dtype=np.float64)
        filled = np.nan_to_num(neighbour_mean(grid, column, depth=_REACH) - mean)
        scale = np.abs(filled).max() or 1.0
        evaluate = interpolant(filled / scale)
        for start in range(0, target.size, BLOCK):
            pixels = np.arange(start, min(start + BLOCK, target.size))
            pixels = pixels[known[containing(grid, *map(torch.from_numpy, target.centres(pixels))).numpy()]]
            if pixels.size:
                out[pixels] = mean + scale * evaluate(pixels)
    return result.reshape(*np.shape(values)[:-1], target.size)


def _spline(grid: LatLon | Reduced | Curvilinear, values: np.ndarray, target: Grid, degree: int) -> Interpolator:
    if isinstance(grid, Curvilinear):
        chart, surface = chart_of(grid, torch.device("cpu")), _on_lattice(grid.lattice, values, degree)

        def evaluate(pixels: np.ndarray) -> np.ndarray:
            vectors = unit_vectors(*map(torch.from_numpy, target.centres(pixels))).T
            return surface(*(angle.numpy() for angle in chart.on_lattice(chart.locate(vectors).indices)))

        return evaluate
    surface = _on_rings(grid, values, degree) if isinstance(grid, Reduced) else _on_lattice(grid, values, degree)
    return lambda pixels: surface(*target.centres(pixels))


def _on_rings(grid: Reduced, values: np.ndarray, degree: int) -> Surface:
    """Along each of the nearest rings, and then by a polynomial through those, as forecast models do."""
    from scipy.ndimage import map_coordinates

    rings, width = np.split(values, grid.starts[1:-1]), min(degree + 1, len(grid.lats))

    def evaluate(theta: np.ndarray, phi: np.ndarray) -> np.ndarray:
        first = (np.searchsorted(grid.theta, theta) - width // 2).clip(0, len(rings) - width)
        theta, result = theta.clip(grid.theta[0], grid.theta[-1]), np.zeros(len(theta))
        for start in np.unique(first):
            here, used = np.flatnonzero(first == start), range(start, start + width)
            for ring in used:
                others = grid.theta[[other for other in used if other != ring], None]
                weights = ((theta[here] - others) / (grid.theta[ring] - others)).prod(0)
                cells = phi[here] / (2 * math.pi) % 1 * len(rings[ring])
                result[here] += weights * map_coordinates(rings[ring], [cells], order=degree, mode="grid-wrap")
        return result

    return evaluate


def _on_lattice(grid: LatLon, values: np.ndarray, degree: int) -> Surface:
    from scipy.interpolate import RectBivariateSpline

    theta, rows, columns = grid.theta, values.reshape(grid.shape), np.arange(grid.count)
    middle = (grid.period or grid.count - 1) / 2
    if grid.period:
        theta, rows = _across_the_poles(grid, rows[:, : grid.period])
        columns = np.arange(-_REACH, grid.period + _REACH)
        rows = rows[:, columns % grid.period]
    spline = RectBivariateSpline(theta, columns, rows, kx=min(degree, len(theta) - 1), ky=min(degree, len(columns) - 1))

    def evaluate(at_theta: np.ndarray, at_phi: np.ndarray) -> np.ndarray:
        east_of_middle = (np.degrees(at_phi) - grid.west - middle * grid.step + 180) % 360 - 180
        return spline.ev(at_theta, middle + east_of_middle / grid.step)

    return evaluate


def _across_the_poles(grid: LatLon, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Continue each meridian with the opposite one, beyond each pole that the grid reaches."""
    theta, period = grid.theta, rows.shape[1]
    turns = period // 2, (period + 1) // 2  # with an odd period, the opposite meridian lies between two columns
    opposite = (np.roll(rows, turns[0], 1) + np.roll(rows, turns[1], 1)) / 2
    north = np.flatnonzero((theta > 1e-6) & (grid.row_edges[0] == 0))[:_REACH][::-1]
    south = np.flatnonzero((theta < math.pi - 1e-6) & (grid.row_edges[-1] == math.pi))[::-1][:_REACH]
    extended = np.concatenate([-theta[north], theta, 2 * math.pi - theta[south]])
    return extended, np.concatenate([opposite[north], rows, opposite[south]])


def _pixel_window(nside: int, lmax: int) -> np.ndarray:
    """Return the window of a disc with a square pixel's second moment. healpy's own tables need a download."""
    from scipy.special import j1

    phase = (np.arange(lmax + 1) + 0.5) * math.sqrt(math.pi) / (3 * nside)
    return 2 * j1(phase) / phase
