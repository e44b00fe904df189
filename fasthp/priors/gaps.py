"""Filling the cells that no pixel reaches, with the prior that best predicts known cells which are hidden from it."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from fasthp.ops.direct_grid import DirectGrid
from fasthp.priors.smoothness import Prior, Smoother, Taming, Tick
from fasthp.sphere.grids import Rings
from fasthp.sphere.levels import Levels, one_level_of

ORDERS = (1, 2, 3, 4)
ZONALS = (0.0, 0.4, 1.5, 5.0)
NOISES = (0.3, 1.0, 3.0, 10.0, 30.0, 100.0)
# A higher order would carry slopes far into a large hole.
DEEP_PRIORS = [Prior(1), Prior(2, tension=1.0), Prior(2, tension=0.1), Prior(2, tension=0.01)]
DEEP_ZONALS, DEEP_GAIN = (0.0, 2.0, 8.0, 30.0), 0.05  # a few large holes are a small sample, so a bias must clearly pay
FOLDS = 8  # each hides its own share of the cells
FEWEST_TRIALS = 30  # hidden cells; with fewer, the choice would be chance
WHOLE_GRID = 200_000  # cells; a larger grid is judged on patches
PATCHES, PATCH_SIDE = 12, 128
BORDER = 4  # cells of a patch that feel its edge, and are not scored
DEEP_STEPS, RIM_STEPS = 100, 50
RIM = 2  # cells of a gap, from its edge, that count as near the data
REACH = 0.9  # the weight, in finer cells, from which a coarser cell counts as known
MOST_COARSE_STEPS = 200
EMPTY_STRETCH = math.log(16)  # of tamed values, which parts outliers from the rest
FEW_GAPS = 2  # such as a grid's two poles, which are not worth choosing a prior for
FEW_DEEP = 0.01  # of the gaps


def choose_prior(smoother: Smoother, values: Tensor, known: Tensor, taming: Taming | None, *, noisy: bool) -> Prior:
    """Return the best prior for single cells; without `noisy`, the best that passes through the data."""

    def scattered(known: Tensor) -> list[Tensor]:
        """A small map has more folds, or else a few bright sources would decide."""
        fold = torch.from_numpy(np.random.default_rng(1).integers(FOLDS, size=len(known))).to(known.device)
        return [fold == index for index in range(min(max(WHOLE_GRID // len(known), 1), FOLDS))]

    error = _trial(smoother, values, known, scattered, RIM_STEPS, taming)
    if error is None:
        return Prior()
    best = descend([Prior(order) for order in ORDERS], error)
    best = descend([best._replace(zonal=zonal) for zonal in ZONALS], error)
    if noisy:  # noise makes a smooth signal look rough, so the next order gets a chance too
        orders = [order for order in (best.order, best.order + 1) if 1 < order <= ORDERS[-1]]
        ladders = ([best._replace(order=order, noise=noise) for noise in NOISES] for order in orders)
        best = min(best, *(descend(ladder, error) for ladder in ladders), key=error)
    return best


def choose_deep_prior(smoother: Smoother, values: Tensor, known: Tensor, taming: Taming | None) -> Prior:
    """Return the best prior for holes like the map's own, which are copied to other places for the trial."""
    error = _trial(smoother, values, known, lambda known: [~known.roll(len(known) * 3 // 11)], DEEP_STEPS, taming)
    if error is None:
        return DEEP_PRIORS[1]
    zonal_membrane = descend([Prior(1, zonal=zonal) for zonal in DEEP_ZONALS], error, DEEP_GAIN)
    return min(descend(DEEP_PRIORS, error), zonal_membrane, key=error)


def _trial(
    whole: Smoother,
    values: Tensor,
    known: Tensor,
    folds: Callable[[Tensor], list[Tensor]],
    steps: int,
    taming: Taming | None,
) -> Callable[[Prior], float] | None:
    """Return the function that scores a prior, or None if too few cells can be hidden.

    `values` have been through the `taming`, and misses are measured as they were before it.
    """
    rings, scored = whole.rings, known
    if rings.cells > WHOLE_GRID:
        rings, cells, inside = _patches(rings, known.cpu().numpy(), np.random.default_rng(0))
        values, known = values[cells], known[cells]
        scored = known & torch.from_numpy(inside).to(known.device)
    if taming is not None:  # the misses beside an outlier would decide alone
        sizes = values.abs().where(known, 0.0).sort().values
        usual = values.abs() <= sizes[:-1].where(sizes.diff() > EMPTY_STRETCH, math.inf).min()
        values, known, scored = values.where(usual, 0.0), known & usual, scored & usual
    smoother, hiddens = Smoother(rings, values.device, whole.tick), [scored & fold for fold in folds(known)]
    if min(int(sum(hidden.sum() for hidden in hiddens)), int((known & ~hiddens[0]).sum())) < FEWEST_TRIALS:
        return None
    starts = [smoother.fill(values.masked_fill(hidden, 0), hidden | ~known, Prior(1), steps) for hidden in hiddens]

    def untamed(found: Tensor) -> Tensor:
        return found if taming is None else taming.undo(found)

    @cache
    def error(prior: Prior) -> float:
        misses = [
            (untamed(smoother.fill(start, hidden | ~known, prior, steps)) - untamed(values))
            .where(hidden, 0.0)
            .double()
            .square()
            .sum()
            for start, hidden in zip(starts, hiddens, strict=True)
        ]
        return float(torch.stack(misses).sum())

    return error


def descend(priors: list[Prior], error: Callable[[Prior], float], gain: float = 0.0) -> Prior:
    """Go along `priors` for as long as the error falls by more than this share."""
    best = priors[0]
    for prior in priors[1:]:
        if not error(prior) < (1 - gain) * error(best):
            break
        best = prior
    return best


def _patches(rings: Rings, known: np.ndarray, random: np.random.Generator) -> tuple[Rings, np.ndarray, np.ndarray]:
    """Return a grid of square patches around known cells, its cells in `rings`, and which are far from an edge."""
    start, candidates = rings.start, np.flatnonzero(known[::7]) * 7
    offset, stored, inner = np.zeros((3, len(start)), np.int64)
    for part in filter(len, np.array_split(candidates, PATCHES)):
        cell = random.choice(part)
        ring = np.searchsorted(start, cell, "right") - 1
        turns = (rings.first[ring] + cell - start[ring]) / rings.count[ring]
        near = np.arange(max(ring - PATCH_SIDE // 2, 0), min(ring + PATCH_SIDE // 2, len(start)))
        near = near[near > np.flatnonzero(stored).max(initial=-2) + 1]  # an empty ring parts two patches
        count, room = rings.count[near], rings.stored[near]
        west = ((turns * count).astype(np.int64) - rings.first[near]) % count - PATCH_SIDE // 2
        stored[near] = np.minimum(room, PATCH_SIDE)
        offset[near] = np.where(room < count, west.clip(0, room - stored[near]), west % count)
        inner[near[BORDER:-BORDER]] = 1
    patches = replace(rings, first=(rings.first + offset) % rings.count, stored=stored)
    ring = np.repeat(np.arange(len(start)), stored)
    place = np.arange(len(ring)) - patches.start[ring]
    inside = (inner[ring] > 0) & (place >= BORDER) & (place < stored[ring] - BORDER)
    return patches, start[ring] + (offset[ring] + place) % rings.count[ring], inside


def fill_gaps(level: Levels, values: Tensor, known: Tensor, chosen: dict[str, Prior], tick: Tick) -> Tensor:
    """Return `values` [cells] with the other cells filled. Deep in a hole they stay within the range of the known ones.

    Priors that are not yet among the `chosen` are added to them, so that the steps of a series share them.
    """
    taming = Taming.of(values, known)
    if taming is None:
        return _filled(level, values, known, chosen, tick, None)
    filled = _filled(level, taming.apply(values), known, chosen, tick, taming)
    return taming.undo(filled)


def _filled(
    level: Levels, values: Tensor, known: Tensor, chosen: dict[str, Prior], tick: Tick, taming: Taming | None
) -> Tensor:
    smoother, gaps, near = Smoother(level.rings[0], values.device, tick), int((~known).sum()), known
    low, high = values[known].aminmax()
    values = values.where(known, values[known].mean())
    if gaps <= FEW_GAPS:
        return smoother.fill(values, ~known, Prior(), RIM_STEPS)
    if "rim" not in chosen:
        chosen["rim"] = choose_prior(smoother, values, known, taming, noisy=True)
    for _ in range(RIM):
        near = near | (smoother.laplacian(near.float()) < 0)
    deep = int((~near).sum())
    if deep > FEW_DEEP * gaps and "deep" not in chosen:
        chosen["deep"] = choose_deep_prior(smoother, values, known, taming)
    prior = chosen.get("deep", Prior())
    values = first_guess(level, values, known, prior.zonal, tick)
    if deep:
        values = smoother.fill(values, ~known, prior, DEEP_STEPS)
        values = torch.where(near, values, values.clamp(low, high))
    return smoother.fill(values, near & ~known, chosen["rim"], RIM_STEPS)


def first_guess(
    level: Levels, values: Tensor, known: Tensor, zonal: float, tick: Tick, steps: int = DEEP_STEPS
) -> Tensor:
    """Return `values` [cells] with the other cells taken from a membrane that is solved on the next coarser grid.

    The solver crosses about a cell a step. Started so, level by level, it converges in a void of any size.
    """
    weights, coarse = known.float(), one_level_of(level, 2)
    totals = values.where(known, 0.0)
    if coarse.rings[0].cells > 0.9 * level.rings[0].cells:
        return values.where(known, totals.sum() / weights.sum())
    grid = DirectGrid(coarse, 1, values.device)
    totals, weights = grid.spread_cells(level.rings[0], torch.stack([totals, weights]))
    means, reached = totals / weights.clamp(min=1e-9), weights >= weights.max().clamp(max=REACH)
    if not reached.all():
        steps = min(2 * steps, MOST_COARSE_STEPS)  # they cost a quarter as much
        means = first_guess(coarse, means, reached, zonal, tick, steps)
        means = Smoother(coarse.rings[0], values.device, tick).fill(means, ~reached, Prior(1, zonal=zonal), steps)
    grid.table[:, 0] = means
    return values.where(known, grid.at_cells(level.rings[0])[0])
