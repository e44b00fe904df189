"""Filling a gap with the mean of the known values around it."""

from collections.abc import Callable

import numpy as np
import torch

from fasthp.io.source import BLOCK_TILES
from fasthp.sphere.grids import TILE, Curvilinear, Grid, Gridded, Healpix, Reduced, Scattered
from fasthp.sphere.pixels import unit_vectors

BLOCK = BLOCK_TILES * TILE
NEAREST_POINTS = 8
_WEIGHTS = np.array([1.0, 0.3] * 4)[:, None]  # neighbours are listed across an edge and a corner in turn
_ROW_STEPS = np.array([0, 1, 1, 1, 0, -1, -1, -1])[:, None]
_COLUMN_STEPS = np.roll(_ROW_STEPS, 2)


def neighbour_mean(grid: Grid, values: np.ndarray, *, depth: int | None = None) -> np.ndarray:
    """Return `values` [..., pixels] as float64, with each NaN replaced by the mean of its known neighbours.

    A hole is filled from its rim inwards, to at most `depth` pixels. Scattered points take the mean of the nearest
    known ones, weighted by inverse squared distance.
    """
    filled = np.array(values, np.float64, order="C")
    for column in filled.reshape(-1, grid.size):
        missing = np.flatnonzero(np.isnan(column))
        if not 0 < len(missing) < grid.size:
            continue
        if isinstance(grid, Scattered):
            column[missing] = mean_of_nearest(grid, column, missing)
        else:
            _fill_inwards(grid, column, missing, grid.size if depth is None else depth)
    return filled


def mean_around(grid: Gridded, pixels: np.ndarray, known: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Return the mean [..., n] of the neighbours of `pixels` [n], or NaN where none is known.

    `known` gives the values [..., 8, n] of pixels [8, n], or NaN.
    """
    around = neighbours(grid, pixels)
    return _weighted_mean(known(around.clip(0)), _WEIGHTS * (around >= 0))


def mean_of_nearest(grid: Scattered, values: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Estimate `points` from the nearest points at which `values` [grid.size] is known. With none, return NaN."""
    from scipy.spatial import KDTree

    known = np.flatnonzero(~np.isnan(values))
    if not known.size:
        return np.full(points.shape, np.nan)
    vectors = unit_vectors(torch.tensor(grid.theta), torch.tensor(grid.phi)).numpy()
    ranks = np.arange(min(NEAREST_POINTS, len(known))) + 1
    distances, nearest = KDTree(vectors[known]).query(vectors[points], ranks)
    return _weighted_mean(values[known[nearest.T]], distances.T.clip(1e-12) ** -2)


def neighbours(grid: Gridded, pixels: np.ndarray) -> np.ndarray:
    """Return the pixels [8, n] around `pixels` [n], and -1 where there is none."""
    if isinstance(grid, Healpix):
        import healpy

        return healpy.get_all_neighbours(grid.nside, pixels, nest=grid.stored_nest)
    if isinstance(grid, Reduced):
        ring, counts = grid.rings_of(pixels), np.diff(grid.starts)
        rows = (ring + _ROW_STEPS).clip(0, len(counts) - 1)
        columns = np.rint((pixels - grid.starts[ring]) / counts[ring] * counts[rows]).astype(int) + _COLUMN_STEPS
        return np.where(rows == ring + _ROW_STEPS, grid.starts[rows] + columns % counts[rows], -1)
    if isinstance(grid, Curvilinear):
        grid = grid.lattice
    rows, columns = pixels // grid.count + _ROW_STEPS, pixels % grid.count + _COLUMN_STEPS
    if grid.period:
        columns %= grid.period
    inside = (rows >= 0) & (rows < len(grid.lats)) & (columns >= 0) & (columns < grid.count)
    return np.where(inside, rows * grid.count + columns, -1)


def _weighted_mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Average over the last axis but one, leaving out NaN."""
    weights = weights * ~np.isnan(values)
    with np.errstate(invalid="ignore"):
        return (np.nan_to_num(values) * (weights / weights.sum(-2, keepdims=True))).sum(-2)


def _fill_inwards(grid: Gridded, values: np.ndarray, rim: np.ndarray, depth: int) -> None:
    for _ in range(depth):
        pieces = np.split(rim, range(BLOCK, len(rim), BLOCK))
        means = np.concatenate([mean_around(grid, piece, values.take) for piece in pieces])
        values[rim] = means
        beyond = (neighbours(grid, piece[~np.isnan(values[piece])]) for piece in pieces)
        rim = np.unique(np.concatenate([around[(around >= 0) & np.isnan(values[around])] for around in beyond]))
        if not rim.size:
            return
