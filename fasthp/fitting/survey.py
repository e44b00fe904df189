"""Passes that measure a map on the device: all that must be known before a fit, and a model's errors."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fasthp.errors import InputError
from fasthp.evaluation.holdout import Holdout
from fasthp.fitting.feed import Feed, Tiles
from fasthp.models.coverage import Coverage, find_runs, join_runs
from fasthp.models.model import Model, Normalisation
from fasthp.ops.geometry import Pixels
from fasthp.sphere.grids import TILE, Healpix

Advance = Callable[[int], None]  # hears of so many more pixels
ToColumns = Callable[[Tensor, Pixels], Tensor]  # from the errors of a model's outputs to those of a map's columns


@dataclass(frozen=True)
class Survey:
    coverage: Coverage  # of all valid pixels, as are the extremes and the checksum
    lows: tuple[float, ...]
    highs: tuple[float, ...]
    checksum: int
    counts: tuple[int, ...]  # of the pixels that are trained on, as is all that follows
    normalisation: Normalisation
    never_negative: tuple[bool, ...]

    @property
    def floors(self) -> list[float]:
        """Zero in normalised units for each column that is never negative, and no bound for the others."""
        columns = zip(self.never_negative, self.normalisation.means, self.normalisation.scales, strict=True)
        return [-mean / scale if bounded and scale else -math.inf for bounded, mean, scale in columns]


class _Statistics(NamedTuple):
    """Of one column, in each piece of a map. All but the first two are of the pixels that are trained on."""

    low: np.ndarray
    high: np.ndarray
    trained_low: np.ndarray
    pixels: np.ndarray
    mean: np.ndarray
    deviation: np.ndarray

    def combined(self) -> tuple[int, float, float]:
        """Return the whole column's count, mean and standard deviation."""
        count, mean, deviation = (part[self.pixels > 0] for part in (self.pixels, self.mean, self.deviation))
        if not len(count):
            return 0, 0.0, 0.0
        share = count / count.sum()
        centre = float(mean[0] + share @ (mean - mean[0]))
        spread = np.hypot(deviation, mean - centre)
        largest = float(spread.max())
        return int(count.sum()), centre, largest * math.sqrt(share @ (spread / (largest or 1.0)) ** 2)


def survey_map(feed: Feed, holdout: Holdout, factor: int, advance: Advance) -> tuple[Survey, Tiles]:
    """Go through round -1. Return the survey, and the overview: the normalised means of groups of `factor` pixels."""
    store, info = feed.store, feed.info
    means = store.values.new_empty((len(store.values), len(feed.tile_ids), TILE // factor))
    runs: list[list[Tensor]] = [[] for _ in info.columns]
    figures, checksum = [], store.ids.new_zeros(())
    for index in range(-feed.windows, 0):
        for piece in store.part(*feed.window(index)).pieces():
            for found, valid in zip(runs, piece.values == piece.values, strict=True):
                found.append(find_runs(piece.ids, valid))
            checksum += _checksum(piece)
            trained = extremes = _extremes(piece.values)
            if holdout.share:
                holdout.keep(piece.ids, piece.values, hidden=False)
                trained = _extremes(piece.values)
            moments, means[:, torch.searchsorted(feed.tile_ids, piece.ids)] = _moments(piece.values, trained, factor)
            figures.append(torch.cat([extremes, trained[:1], moments]))
            advance(len(piece.ids) * TILE)

    columns = [_Statistics(*column) for column in torch.stack(figures).permute(2, 1, 0).cpu().numpy()]
    lows = tuple(float(column.low.min()) for column in columns)
    highs = tuple(float(column.high.max()) for column in columns)
    counts, centres, scales = zip(*(column.combined() for column in columns), strict=True)
    for column, low, high, count in zip(info.columns, lows, highs, counts, strict=True):
        if count and not math.isfinite(high - low):
            raise InputError(f"the values of {column.name} span more than float64 holds")
    never_negative = tuple(bool(column.trained_low.min() >= 0) for column in columns)
    coverage = Coverage(info, tuple(map(join_runs, runs)))
    survey = Survey(coverage, lows, highs, int(checksum), counts, Normalisation(centres, scales), never_negative)

    grid = info.grid
    coarser = Healpix(max(grid.nside // math.isqrt(factor), 1)) if isinstance(grid, Healpix) else grid
    overview = Tiles(feed.tile_ids, means, coarser, store.times)
    for piece in overview.pieces():
        survey.normalisation.apply(piece.values)
    return survey, overview


def squared_errors(
    model: Model, parts: Iterable[Tiles], advance: Advance = lambda _: None, to_columns: ToColumns | None = None
) -> Tensor:
    """Return [2, columns]: area times squared error, in normalised units, and area, summed over the valid pixels."""
    totals = torch.zeros((2, model.outputs), dtype=torch.float64, device=model.device)
    for tiles in parts:
        for pixels, time, values in tiles.batches(model.batch_size):
            errors = model.predict(pixels, time, detail=False).sub_(values)
            if to_columns is not None:
                errors = to_columns(errors, pixels)
                totals = totals[:, : len(errors)]
            valid, areas = (values == values)[: len(errors)], pixels.areas()
            squares = errors.where(valid, 0.0).square_()
            totals[0] += (squares if areas is None else squares.mul_(areas)).sum(1)
            totals[1] += (valid if areas is None else valid * areas).sum(1)
            advance(pixels.size)
    return totals


def _checksum(tiles: Tiles) -> Tensor:
    """A sum of the values' bits, weighted by their places, that wraps around and so has no order."""
    words = tiles.values.nan_to_num(0.0).view(torch.int32)
    places = torch.arange(1, 2 * words[:, 0].numel(), 2, dtype=torch.int32, device=words.device)
    return ((words * places.view(len(words), 1, -1)).sum(2, dtype=torch.int32) * (2 * tiles.ids + 1)).sum()


def _extremes(values: Tensor) -> Tensor:
    """Return [2, columns] in float64: the smallest and largest value, infinite if there is none."""
    low, high = values.nan_to_num(math.inf).amin((1, 2)), values.nan_to_num(-math.inf).amax((1, 2))
    return torch.stack([low, high]).double()


def _moments(values: Tensor, extremes: Tensor, factor: int) -> tuple[Tensor, Tensor]:
    """Return the count, mean and deviation, [3, columns], and the means of groups of `factor` pixels."""
    low, high = extremes[..., None, None]
    span = torch.where(high > low, high - low, 1.0)
    unit = (values - low).div_(span).nan_to_num_(0.0)  # from 0 to 1, so that squares are safe in any unit
    sums, counts = _sum_groups(unit, factor), _sum_groups((values == values).short(), factor)
    count = counts.sum((1, 2), keepdim=True)
    mean, mean_square = sums.sum((1, 2), keepdim=True) / count, unit.square().sum((1, 2), keepdim=True) / count
    moments = count, low + span * mean, span * (mean_square - mean**2).clamp(min=0).sqrt()
    return torch.stack(moments).flatten(1), (sums / counts * span + low).to(values.dtype)


def _sum_groups(values: Tensor, factor: int) -> Tensor:
    for _ in range(factor.bit_length() - 1):  # several times faster than summing along a short axis
        values = values[..., ::2] + values[..., 1::2]
    return values
