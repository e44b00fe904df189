"""One pass over a map, on the device, that learns all that must be known before a fit."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fasthp.errors import InputError
from fasthp.io.source import TILE
from fasthp.models.architecture import Architecture
from fasthp.models.coverage import Coverage, find_toggles, join_toggles
from fasthp.models.network_architecture import AnyArchitecture
from fasthp.models.normalisation import Normalisation
from fasthp.progress import Progress
from fasthp.sphere.grids import Grid, Healpix
from fasthp.sphere.levels import HealpixLevels
from fasthp.training.feed import Feed
from fasthp.training.holdout import Holdout
from fasthp.training.tiles import Tiles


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


def overview_factor(grid: Grid, architecture: AnyArchitecture) -> int:
    """Return how many pixels make one of the overview: a map of means, as fine as the grid, for the pyramid start."""
    levels = architecture.pyramids.get("grid")
    if levels is None or (isinstance(architecture, Architecture) and not architecture.skip):
        return TILE  # nothing reads it
    if architecture.timed or not (isinstance(grid, Healpix) and grid.stored_nest):
        return 1
    side = int(1.001 * levels.spacing / HealpixLevels((grid.nside,)).spacing)
    return min(1 << max(side.bit_length() - 1, 0), grid.nside, math.isqrt(TILE)) ** 2


def survey(
    feed: Feed, holdout: Holdout, factor: int, bar: Progress, *, may_be_empty: bool = False
) -> tuple[Survey, Tiles]:
    """Go through round -1, blanking held-out pixels. Return the survey and the normalised overview."""
    store, info = feed.store, feed.info
    means = store.values.new_empty((len(store.values), len(feed.tile_ids), TILE // factor))
    toggles: list[list[Tensor]] = [[] for _ in info.columns]
    figures, checksum = [], store.ids.new_zeros(())
    for visit in range(-feed.windows, 0):
        for piece in store.part(*feed.visit(visit, bar)).pieces():
            for found, valid in zip(toggles, piece.values == piece.values, strict=True):
                found.append(find_toggles(piece.ids, valid))
            checksum += _checksum(piece)
            extremes = _extremes(piece.values)
            holdout.keep(piece, hidden=False)
            trained = _extremes(piece.values) if holdout.share else extremes
            moments, means[:, torch.searchsorted(feed.tile_ids, piece.ids)] = _moments(piece.values, trained, factor)
            figures.append(torch.cat([extremes, trained[:1], moments]))
    columns = torch.stack(figures).permute(2, 1, 0).cpu().numpy()
    lows, highs = (tuple(bound.tolist()) for bound in (columns[:, 0].min(1), columns[:, 1].max(1)))
    counts, centres, scales = zip(*map(_combine, columns[:, 3:]), strict=True)
    for column, low, high, count in zip(info.columns, lows, highs, counts, strict=True):
        if not (count or may_be_empty):
            raise InputError(f"every pixel of {column.name} is missing, masked or held out: there is nothing to fit")
        if count and not math.isfinite(high - low):
            raise InputError(f"the values of {column.name} span more than float64 holds")
    normalisation, grid = Normalisation(centres, scales), info.grid
    coarser = Healpix(max(grid.nside // math.isqrt(factor), 1)) if isinstance(grid, Healpix) else grid
    overview = Tiles(feed.tile_ids, means, coarser, store.times)
    for piece in overview.pieces():
        normalisation.apply(piece.values)
    coverage = Coverage(info, tuple(map(join_toggles, toggles)))
    never_negative = tuple((columns[:, 2].min(1) >= 0).tolist())
    return Survey(coverage, lows, highs, int(checksum), counts, normalisation, never_negative), overview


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


def _combine(pieces: np.ndarray) -> tuple[int, float, float]:
    """From one column's moments, [3, pieces], return its count, mean and standard deviation."""
    count, mean, deviation = pieces[:, pieces[0] > 0]
    if not len(count):
        return 0, 0.0, 0.0
    share = count / count.sum()
    centre = float(mean[0] + share @ (mean - mean[0]))
    spread = np.hypot(deviation, mean - centre)
    largest = float(spread.max())
    return int(count.sum()), centre, largest * math.sqrt(share @ (spread / (largest or 1.0)) ** 2)
