"""The spread of a map's values in patches of about 15 degrees, which sets the default bound."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fasthp.codec.arithmetic import Array
from fasthp.codec.placement import Piece, Placement

_CELLS = 4  # along a patch: patches overlap, and start at every cell
_SPARSE = 0.25  # the share of values that are not zero
_EIGHTHS = np.linspace(0, 1, 9)
_PER_QUARTER = 3  # a little over the interquartile range of a bell curve, in widths of its densest quarter


def cell_sides(placement: Placement) -> tuple[int, int]:
    """Return the rows and columns of a cell, whose pixels share a bound."""
    rows, columns = (math.ceil(side / _CELLS) for side in _patch_sides(placement))
    return rows, columns


def local_spreads(piece: Piece) -> Array:
    """Return for each cell the least spread of any patch that holds it, or infinity if they hold only zeros."""
    cell = cell_sides(piece.placement)
    patch = [max(round(side / sites), 1) for side, sites in zip(_patch_sides(piece.placement), cell, strict=True)]
    # A patch may hang half over an edge, as one does that goes on in another plane.
    overhang = [cells // 2 for cells in patch]
    planes = _padded(_planes(piece, piece.values), cell, overhang)
    spreads, nonzero, share = _spreads(planes, np.multiply(patch, cell).tolist(), cell)
    # The densest quarter stays narrow where an interquartile range spans a step, or many decades.
    with np.errstate(over="ignore", invalid="ignore"):
        quarters = _PER_QUARTER * (nonzero[..., 2:] - nonzero[..., :-2])
    spreads = np.fmin(spreads, quarters.min(-1, where=quarters > 0, initial=np.inf))
    # Shifted a little, such a patch may hold one value that is not zero, or mostly one value: it has no spread.
    spreads[((share > 0) & (share < _SPARSE)) | (nonzero[..., 3:] == nonzero[..., :-3]).any(-1)] = 0
    rims = [(0, 0), *((cells - 1 - over,) * 2 for cells, over in zip(patch, overhang, strict=True))]
    return sliding_window_view(np.pad(spreads, rims, constant_values=np.inf), patch, (1, 2)).min((-2, -1))


def worst_patch(piece: Piece, decoded: Array) -> float:
    """Return the largest RMSE of a patch over its interquartile range, among patches that have such a range."""
    patch = _patch_sides(piece.placement)
    spreads, *_ = _spreads(_padded(_planes(piece, piece.values), patch), patch, patch)
    with np.errstate(all="ignore"):
        errors = _padded(_planes(piece, decoded.astype(np.float64) - piece.values), patch)
        errors = errors.reshape(len(errors), -1, patch[0], spreads.shape[2], patch[1]) / spreads[:, :, None, :, None]
        counts = np.isfinite(errors).sum((2, 4))
        ratios = np.sqrt(np.nansum(errors * errors, (2, 4)) / counts)
    # A sliver at an edge is no patch.
    return float(ratios.max(where=np.isfinite(ratios) & (4 * counts > counts.max()), initial=0))


def _patch_sides(placement: Placement) -> list[int]:
    return [min(max(side, 2), sites) for side, sites in zip(placement.patch, placement.shape[1:], strict=True)]


def _planes(piece: Piece, values: Array) -> Array:
    planes = piece.placement.spread(values.astype(np.result_type(np.float32, values.dtype)))
    planes[~piece.placement.spread(piece.valid)] = np.nan
    return planes


def _padded(planes: Array, cell: Sequence[int], overhang: Sequence[int] = (0, 0)) -> Array:
    """Return whole cells, with `overhang` empty ones on each side."""
    axes = zip(planes.shape[1:], cell, overhang, strict=True)
    rims = [(over * side, over * side + -sites % side) for sites, side, over in axes]
    return np.pad(planes, [(0, 0), *rims], constant_values=np.nan)


def _spreads(planes: Array, patch: Sequence[int], stride: Sequence[int]) -> tuple[Array, Array, Array]:
    """Return each patch's interquartile range, and the octiles and the share of its nonzero values.

    Where most values are zero, the range is that of the others.
    """
    counts, octiles = _octiles(planes, patch, stride)
    others, nonzero = counts, octiles
    if (planes == 0).any():
        others, nonzero = _octiles(np.where(planes == 0, np.nan, planes), patch, stride)
    chosen = np.where((2 * others < counts)[..., None], nonzero, octiles)
    with np.errstate(over="ignore"):
        return chosen[..., 6] - chosen[..., 2], nonzero, others / np.maximum(counts, 1)


def _octiles(planes: Array, patch: Sequence[int], stride: Sequence[int]) -> tuple[Array, Array]:
    """Return the count of values in each patch, and their octiles: NaN if there are none."""
    patches = sliding_window_view(planes, patch, (1, 2))[:, :: stride[0], :: stride[1]]
    counts, octiles = np.zeros(patches.shape[:3], np.int64), np.zeros((*patches.shape[:3], len(_EIGHTHS)))
    for row in range(patches.shape[1]):  # one at a time, as all would take 16 times the piece's memory
        ordered = np.sort(patches[:, row].reshape(len(planes), patches.shape[2], -1))
        counts[:, row] = (~np.isnan(ordered)).sum(-1)
        places = np.maximum(counts[:, row, :, None] - 1, 0) * _EIGHTHS
        below, above = (np.take_along_axis(ordered, near(places).astype(int), -1) for near in (np.floor, np.ceil))
        octiles[:, row] = np.where(below == above, below, below * (1 - places % 1) + above * (places % 1))
    return counts, octiles
