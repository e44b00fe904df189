"""One pass over a map, on the device, that learns all that must be known before a fit."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fasthp.errors import InputError
from fasthp.io.map_info import MapInfo
from fasthp.io.source import TILE
from fasthp.models.architecture import Architecture
from fasthp.models.coverage import Coverage, find_toggles, join_toggles
from fasthp.models.normalisation import Normalisation
from fasthp.progress import Progress
from fasthp.training.feed import Feed
from fasthp.training.holdout import Holdout
from fasthp.training.tiles import Tiles


@dataclass(frozen=True)
class Survey:
    coverage: Coverage  # of all valid pixels, as are the spans and the checksum
    spans: tuple[float, ...]  # largest minus smallest value of each column, for the PSNR
    checksum: int
    counts: tuple[int, ...]  # of the pixels that are trained on, as is the normalisation
    normalisation: Normalisation


def overview_factor(info: MapInfo, architecture: Architecture) -> int:
    """Return how many pixels make one of the overview: a map of means, as fine as the grid, for the pyramid start."""
    if not architecture.skip:
        return TILE
    return min(max(info.nside // architecture.nside, 1) ** 2, TILE) if info.stored_nest else 1


def survey(feed: Feed, holdout: Holdout, factor: int, bar: Progress) -> tuple[Survey, Tiles]:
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
            figures.append(torch.cat([extremes, moments]))
    columns = torch.stack(figures).permute(2, 1, 0).cpu().numpy()
    spans, counts, centres, scales = zip(*map(_combine, (c.name for c in info.columns), columns), strict=True)
    normalisation = Normalisation(centres, scales)
    overview = Tiles(feed.tile_ids, means, info.nside // math.isqrt(factor), info.stored_nest)
    for piece in overview.pieces():
        normalisation.apply(piece.values)
    coverage = Coverage(info, tuple(map(join_toggles, toggles)))
    return Survey(coverage, spans, int(checksum), counts, normalisation), overview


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


def _combine(name: str, pieces: np.ndarray) -> tuple[float, int, float, float]:
    """From one column's figures, [5, pieces], return its span, count, mean and standard deviation."""
    span = float(pieces[1].max()) - float(pieces[0].min())
    count, mean, deviation = pieces[2:, pieces[2] > 0]
    if not len(count):
        raise InputError(f"every pixel of {name} is missing, masked or held out: there is nothing to fit")
    if not math.isfinite(span):
        raise InputError(f"the values of {name} span more than float64 holds")
    share = count / count.sum()
    centre = float(mean[0] + share @ (mean - mean[0]))
    spread = np.hypot(deviation, mean - centre)
    largest = float(spread.max())
    return span, int(count.sum()), centre, largest * math.sqrt(share @ (spread / (largest or 1.0)) ** 2)
