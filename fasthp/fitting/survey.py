"""One pass over a map, on the device, that learns all that must be known before a fit."""

import math
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fasthp.errors import InputError
from fasthp.evaluation.holdout import Holdout
from fasthp.fitting.feed import Feed, Tiles
from fasthp.io.meaning import Meaning
from fasthp.models.coverage import Coverage, find_runs, join_runs
from fasthp.models.model import Normalisation
from fasthp.sphere.grids import TILE, Healpix

Advance = Callable[[int], None]  # hears of so many more pixels


class Statistics(NamedTuple):
    """Of the pixels of one column that are trained on."""

    pixels: int
    low: float
    high: float
    mean: float
    deviation: float

    @property
    def offset(self) -> float:
        """A number near the values that float32 takes from each without rounding, or else zero."""
        narrow = 0 < self.high / 2 <= self.low or self.high <= self.low / 2 < 0
        return self.low if narrow else 0.0

    @property
    def binary_scale(self) -> float:
        """A power of two near the deviation."""
        return self.deviation and 2.0 ** math.floor(math.log2(self.deviation))

    @staticmethod
    def of_pieces(
        low: np.ndarray, high: np.ndarray, count: np.ndarray, mean: np.ndarray, deviation: np.ndarray
    ) -> "Statistics":
        count, mean, deviation = (part[count > 0] for part in (count, mean, deviation))
        if not len(count):
            return Statistics(0, math.inf, -math.inf, 0.0, 0.0)
        share = count / count.sum()
        centre = float(mean[0] + share @ (mean - mean[0]))
        spread = np.hypot(deviation, mean - centre)
        largest = float(spread.max())
        whole = largest * math.sqrt(share @ (spread / (largest or 1.0)) ** 2)
        return Statistics(int(count.sum()), float(low.min()), float(high.max()), centre, whole)


@dataclass(frozen=True)
class Survey:
    coverage: Coverage  # of all valid pixels, as is the checksum
    checksum: int
    columns: Sequence[Statistics]
    normalisation: Normalisation

    @property
    def counts(self) -> list[int]:
        return [column.pixels for column in self.columns]

    def bounds(self, meanings: Sequence[Meaning | None]) -> list[tuple[float, float]]:
        """Return each output's range in normalised units. One with no meaning of its own has none."""
        bounds = []
        for meaning, column, mean, scale in zip(meanings, self.columns, *astuple(self.normalisation), strict=True):
            seen = meaning.seen(column.low, column.high) if meaning and scale else Meaning()
            bounds.append(((seen.low - mean) / (scale or 1), (seen.high - mean) / (scale or 1)))
        return bounds


def survey_map(
    feed: Feed,
    holdout: Holdout,
    factor: int,
    normalise: Callable[[Sequence[Statistics]], Normalisation],
    advance: Advance,
) -> tuple[Survey, Tiles]:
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
            if holdout.share:
                holdout.keep(piece.ids, piece.values)
            extremes = _extremes(piece.values)
            moments, means[:, torch.searchsorted(feed.tile_ids, piece.ids)] = _moments(piece.values, extremes, factor)
            figures.append(torch.cat([extremes, moments]))
            advance(len(piece.ids) * TILE)

    with np.errstate(invalid="ignore"):
        columns = [Statistics.of_pieces(*column) for column in torch.stack(figures).permute(2, 1, 0).cpu().numpy()]
    for column, measured in zip(info.columns, columns, strict=True):
        if measured.pixels and not math.isfinite(measured.high - measured.low):
            raise InputError(f"the values of {column.name} span more than float64 holds")
    survey = Survey(Coverage(info, tuple(map(join_runs, runs))), int(checksum), columns, normalise(columns))

    grid = info.grid
    coarser = Healpix(max(grid.nside // math.isqrt(factor), 1)) if isinstance(grid, Healpix) else grid
    overview = Tiles(feed.tile_ids, means, coarser, store.times)
    for piece in overview.pieces():
        survey.normalisation.apply(piece.values)
    return survey, overview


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
