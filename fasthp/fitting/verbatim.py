"""The pixels that a field keeps as they are, because a model would blend them: classes, zeros and outliers."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from fasthp.errors import parse_size
from fasthp.evaluation.holdout import Holdout
from fasthp.io.meaning import Meaning
from fasthp.io.source import Source, tile_pixels
from fasthp.models.coverage import Verbatim
from fasthp.models.file import verbatim_bytes
from fasthp.sphere.grids import Angles, Grid, Scattered
from fasthp.sphere.pixels import unit_vectors

EMPTY_OCTAVES = 4
MANY_ZEROS = 0.02  # of the values; fewer are not worth their bytes in a model that is not exact anyway
MOST_NEIGHBOURS = 2_000_000  # known pixels among which a gap's nearest class is sought


class Fence(NamedTuple):
    """A column's outliers lie further than `reach` from `centre`."""

    centre: float
    reach: float

    def beyond(self, values: np.ndarray) -> np.ndarray:
        return np.abs(values - self.centre) > self.reach


def find_fences(source: Source, glances: Sequence[np.ndarray]) -> dict[int, Fence]:
    """Return, by column, where an empty stretch of many octaves parts the usual values from others.

    `glances` are some valid values of each column. Bright sources that shade into the rest are no outliers.
    """
    usual = {column: _usual(values) for column, values in enumerate(glances) if len(values)}
    octaves: dict[int, set[int]] = {column: set() for column, fence in usual.items() if fence.reach}
    for values in (step.read(*block) for step in source.steps() for block in step.blocks()):
        for column, found in octaves.items():
            (centre, reach), row = usual[column], values[column].ravel()
            if usual[column].beyond(np.array([np.fmin.reduce(row), np.fmax.reduce(row)])).any():
                distances = np.abs(row[usual[column].beyond(row)].astype(np.float64) - centre)
                found.update(np.unique(np.log2(distances / reach).astype(np.int64)).tolist())
    fences = {}
    for column, found in octaves.items():
        gaps = [lower for lower, upper in pairwise([-1, *sorted(found)]) if upper - lower > EMPTY_OCTAVES]
        if gaps:
            fences[column] = usual[column]._replace(reach=usual[column].reach * 2.0 ** (gaps[0] + 2))
    return fences


def _usual(values: np.ndarray) -> Fence:
    centre = float(np.median(values))
    distances = np.abs(values.astype(np.float64) - centre)
    return Fence(centre, 8 * float(np.median(distances)))


class Fenced(Source):
    """A map or a series with usual values in the place of its outliers."""

    def __init__(self, source: Source, fences: Mapping[int, Fence]) -> None:
        self.info, self.tiles, self.held_bytes = source.info, source.tiles, source.held_bytes
        self._source, self._fences = source, fences

    def at(self, step: int) -> Source:
        return Fenced(self._source.at(step), self._fences)

    def read(self, start: int, stop: int) -> np.ndarray:
        values = self._source.read(start, stop)
        for column, fence in self._fences.items():
            values[column, fence.beyond(values[column])] = fence.centre
        return values


def keep_zeros_and_outliers(
    source: Source,
    meanings: Sequence[Meaning],
    glances: Sequence[np.ndarray],
    holdouts: Callable[[int], Holdout],
    max_size: int | str | None,
) -> tuple[dict[int, Verbatim], dict[int, Fence]]:
    """Return them by column, for a model that is not exact, and the fences that keep the outliers from it."""
    fences = find_fences(source, glances)
    verbatim: dict[int, Verbatim] = {}
    # The rest of a field must not give way to them altogether.
    budget = math.inf if max_size is None else parse_size(max_size) / 2 / len(meanings)
    for column, (meaning, values) in enumerate(zip(meanings, glances, strict=True)):
        zeros = bool((values == 0).sum() > MANY_ZEROS * len(values))
        if meaning.kind not in ("class", "angle") and (zeros or column in fences):
            kept = _keep_values(source, column, holdouts, zeros=zeros, fence=fences.get(column))
            verbatim |= {column: kept} if verbatim_bytes([kept], source.info) < budget else {}
    return verbatim, {column: fence for column, fence in fences.items() if column in verbatim}


def _keep_values(
    source: Source, column: int, holdouts: Callable[[int], Holdout], *, zeros: bool, fence: Fence | None
) -> Verbatim:
    """Return the column's zeros, its outliers, or both."""
    parts = []
    for step, each in enumerate(source.steps()):
        for block in each.blocks():
            pixels, values = _trained(each, block, column, holdouts(step))
            kept = ((values == 0) & zeros) | (fence is not None and fence.beyond(values))
            parts.append(Verbatim.of(step * source.info.npix + pixels[kept], values[kept]))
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
