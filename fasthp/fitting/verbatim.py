"""The pixels that a field keeps as they are, because a model would blend them: classes, and exact zeros."""

from collections.abc import Callable

import numpy as np
import torch

from fasthp.evaluation.holdout import Holdout
from fasthp.io.source import Source, tile_pixels
from fasthp.models.coverage import Verbatim
from fasthp.sphere.grids import Angles, Grid, Scattered
from fasthp.sphere.pixels import unit_vectors

MOST_NEIGHBOURS = 2_000_000  # known pixels among which a gap's nearest class is sought


def keep_zeros(source: Source, column: int, holdouts: Callable[[int], Holdout]) -> Verbatim:
    parts = []
    for step, each in enumerate(source.steps()):
        for block in each.blocks():
            pixels, values = _trained(each, block, column, holdouts(step))
            parts.append(Verbatim.of(step * source.info.npix + pixels[values == 0], values[values == 0]))
    return Verbatim.joined(parts)


def keep_classes(source: Source, column: int, holdouts: Callable[[int], Holdout], grid: Grid) -> Verbatim:
    """Return a class for each pixel of the field's `grid` that its map lists: its own, or the nearest that is known."""
    parts, own = [], source.info.grid
    for step, each in enumerate(source.steps()):
        blocks = [_trained(each, block, column, holdouts(step)) for block in each.blocks()]
        pixels, values = (np.concatenate(part) for part in zip(*blocks, strict=True))
        known = ~np.isnan(values)
        if isinstance(own, Scattered):
            wanted, classes = np.arange(grid.size), np.full(grid.size, np.nan)
        else:
            wanted, classes = pixels, values
        if known.any() and np.isnan(classes).any():
            given = np.flatnonzero(known)[:: known.sum() // MOST_NEIGHBOURS + 1]
            nearest = _nearest(own.centres(pixels[given]), grid.centres(wanted[np.isnan(classes)]))
            classes[np.isnan(classes)] = values[given[nearest]]
        parts.append(Verbatim.of(step * grid.size + wanted[~np.isnan(classes)], classes[~np.isnan(classes)]))
    return Verbatim.joined(parts)


def _trained(source: Source, block: tuple[int, int], column: int, holdout: Holdout) -> tuple[np.ndarray, np.ndarray]:
    pixels, values = tile_pixels(source.tiles[slice(*block)]), source.read(*block)[column].ravel()
    if holdout.share:
        values[holdout.hides(torch.from_numpy(pixels)).numpy()] = np.nan
    return pixels[pixels < source.info.npix], values[pixels < source.info.npix]


def _nearest(known: Angles, wanted: Angles) -> np.ndarray:
    from scipy.spatial import KDTree

    given, asked = (unit_vectors(*map(torch.from_numpy, angles)).numpy() for angles in (known, wanted))
    return KDTree(given).query(asked)[1]
