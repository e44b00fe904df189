"""A Gaussian field given data: its mean, its variance and draws of it, from small dense solves on blocks of places.

Each block heeds the nearest data, and ever sparser data from further away. No grid is assumed.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fasthp.priors.covariance import Covariance, factorise
from fasthp.priors.sites import DEEPEST, Blocks, Nearest, Sites, neighbours, order_of, quad_side
from fasthp.priors.smoothness import Tick

BLOCK, BLOCK_ORDERS = 64, 3  # the most targets in a block, which is then 8 cells a side
NEAR, FINER, FAR = 160, 48, 16  # neighbours: at the targets' own spacing, at a finer one, and at each coarser one
PAIR_SHARE = 0.7  # of those, for a pair, whose matrices are twice as wide
CLEARANCE = 4.0  # in a level's spacings: a target nearer to the data waits for a finer level, which sees them all
REMOTE = 24.0  # in a level's spacings: so far from the data the mean is smooth, and a few neighbours give it
QUERIED = 1 << 13  # blocks whose neighbours are found at once
# A target that is set is taken to have this share of the difference across a cell as noise. Blocks disagree a little,
# and for a smooth field a solve would magnify that without bound.
DOUBT = 3e-4
UNHEEDED = 1e12  # the noise of padding, in variances of the field

Amplitude = Callable[[np.ndarray], np.ndarray]  # the field's local size [n] at vectors [n, 3], as a factor


class Data(NamedTuple):
    sites: Sites
    values: Tensor  # [sites, components, maps] float64: several maps can share the work
    noise: Tensor  # [sites, components] float64: variances

    def among(self, chosen: np.ndarray) -> "Data":
        kept = torch.from_numpy(np.flatnonzero(chosen)).to(self.values.device)
        return Data(self.sites[chosen], self.values[kept], self.noise[kept])


class _Batch(NamedTuple):
    """Blocks, with targets and neighbours in the rows and columns of their matrices."""

    members: Tensor  # [blocks, most targets], padded with -1
    vectors: Tensor  # [blocks, most targets, 3]
    means: Tensor  # [blocks, components * most targets, maps]
    explained: Tensor  # [blocks, rows, components * most targets]: its Gram matrix is what the data tell


def krige(
    covariance: Covariance, data: Data, targets: Sites, amplitude: Amplitude | None, tick: Tick, *, dense: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the means [targets, components, maps], and their variances [targets, components] before the amplitude.

    `dense` says that the targets lie among the data, so that the nearest of those tell all.
    """
    order, sites = order_of(covariance.spacing), data.sites
    finders = [_finder(covariance, sites.vectors, np.arange(len(sites)), NEAR)]
    for rank in range(order - (1 if not dense else 2), -1, -1 if not dense else -2):
        finders.append(_finder(covariance, sites.vectors, np.flatnonzero(sites.ranks <= rank), FAR))
    blocks = Blocks(targets, sites.keys, BLOCK, order - BLOCK_ORDERS)
    means = data.values.new_zeros((len(targets) + 1, *data.values.shape[1:]))
    variances = data.values.new_zeros(means.shape[:2])
    known = _Known(sites.vectors, data.values, data.noise)
    for batch in known.solve(covariance, finders, targets, blocks, np.arange(len(blocks.counts)), amplitude, tick):
        means[batch.members] = _by_place(batch.means, covariance)
        variances[batch.members] = _by_place(covariance.variance - batch.explained.square().sum(1), covariance)
    return means[:-1], variances[:-1].clamp_(min=0)


def descend(
    covariance: Covariance,
    data: Data,
    targets: Sites,
    amplitude: Amplitude | None,
    tick: Tick,
    innovations: Tensor | None = None,
) -> Tensor:
    """Return [targets, components, maps], set from coarse to fine: each level is then data for the next.

    The result is the mean. With `innovations` [targets, components], standard normal numbers, its last map is a draw.
    """
    count, sites = len(data.sites), data.sites
    known = _Known(
        np.concatenate([sites.vectors, targets.vectors]),
        torch.cat([data.values, data.values.new_zeros((len(targets) + 1, *data.values.shape[1:]))]),
        torch.cat([data.noise, (DOUBT * covariance.across_a_cell).expand(len(targets), covariance.components)]),
    )
    finest, nearest_data = order_of(covariance.spacing), _finder(covariance, sites.vectors, np.arange(count), 2 * FINER)
    levels = _levels(nearest_data, targets, finest)
    ranks = np.concatenate([sites.ranks, np.full(len(targets), DEEPEST + 9, np.int8)])  # until a target is set
    for level in np.unique(levels).tolist():
        own = np.flatnonzero(levels == level)
        some, crowd = targets[own], sites.keys[sites.ranks <= level]
        blocks = Blocks(some, crowd, BLOCK, level - BLOCK_ORDERS)
        places = torch.from_numpy(np.append(own, len(targets))).to(covariance.device)
        beside = [_finder(covariance, known.vectors, np.flatnonzero(ranks == level + 1), FINER)]
        beside += [_finder(covariance, known.vectors, np.flatnonzero(ranks <= level - up), FAR) for up in (2, 4)]
        beside += [nearest_data] * (level < finest)
        # Blocks that touch are drawn one after the other. Their means need not wait.
        colours = blocks.colours * (innovations is not None)
        remote = np.zeros(len(colours), bool)
        if innovations is None:
            remote = ~nearest_data.within(blocks.centres, REMOTE * quad_side(level))
        for colour in np.unique(colours):
            near = _finder(covariance, known.vectors, np.flatnonzero(ranks <= level), NEAR * 3 // 4)
            chosen = np.flatnonzero(colours == colour)
            batches = chain(
                known.solve(covariance, [near, *beside], some, blocks, chosen[~remote[chosen]], amplitude, tick),
                known.solve(covariance, [near.fewer(FINER)], some, blocks, chosen[remote[chosen]], amplitude, tick),
            )
            for batch in batches:
                members = places[batch.members]
                if innovations is not None:
                    batch.means[..., -1:] += _scatter(
                        covariance, batch, innovations[members.clamp(max=len(targets) - 1)]
                    )
                known.values[count + members] = _by_place(batch.means, covariance)
            done = blocks.members(chosen)
            ranks[count + own[done[done >= 0]]] = level
    return known.values[count:-1]


def _levels(data: Nearest, targets: Sites, finest: int) -> np.ndarray:
    """Return the order at which each target is set."""
    levels = targets.ranks.copy()
    for level in range(finest):
        own = np.flatnonzero(levels == level)
        levels[own[data.within(targets.vectors[own], CLEARANCE * quad_side(level))]] += 1
    return levels


def _finder(covariance: Covariance, vectors: np.ndarray, chosen: np.ndarray, count: int) -> Nearest:
    return Nearest(vectors, chosen, round(count * (PAIR_SHARE if covariance.spin else 1)))


def _scatter(covariance: Covariance, batch: _Batch, innovations: Tensor) -> Tensor:
    """Return a draw of what the neighbours leave open."""
    left = torch.baddbmm(covariance(batch.vectors, batch.vectors), batch.explained.mT, batch.explained, alpha=-1)
    real = (batch.members >= 0).repeat(1, covariance.components)
    left *= real[:, None] & real[..., None]
    return factorise(left, covariance.jitter) @ by_row(innovations)[..., None]


def by_row(values: Tensor) -> Tensor:
    """From [blocks, places, components, ...] to the rows of their matrices."""
    return values.transpose(1, 2).flatten(1, 2)


def _by_place(values: Tensor, covariance: Covariance) -> Tensor:
    return values.unflatten(1, (covariance.components, -1)).transpose(1, 2)


class _Known(NamedTuple):
    vectors: np.ndarray
    values: Tensor
    noise: Tensor

    def solve(
        self,
        covariance: Covariance,
        finders: Sequence[Nearest],
        targets: Sites,
        blocks: Blocks,
        chosen: np.ndarray,
        amplitude: Amplitude | None,
        tick: Tick,
    ) -> Iterator[_Batch]:
        def on_device(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(covariance.device)

        for start in range(0, len(chosen), QUERIED):
            some = chosen[start : start + QUERIED]
            found = neighbours(finders, blocks.centres[some])
            # Where the field is larger, the same noise matters less.
            scales = np.ones(len(some)) if amplitude is None else amplitude(blocks.centres[some]) ** -2.0
            size = covariance.batch(found.shape[1], found.shape[1] + BLOCK)
            for first in range(0, len(some), size):
                tick()
                part = slice(first, first + size)
                around, members = found[part], blocks.members(some[part])
                around = around[:, : (around >= 0).sum(1).max()]
                given, wanted = on_device(self.vectors[around]), on_device(targets.vectors[members])
                index = on_device(around)
                noise = self.noise[index] * on_device(scales[part])[:, None, None]
                matrices = covariance(given, given)
                matrices.diagonal(0, 1, 2).add_(
                    by_row(noise.where(index[..., None] >= 0, UNHEEDED * covariance.variance))
                )
                sides = torch.cat([covariance(given, wanted), by_row(self.values[index])], 2)
                solved = torch.linalg.solve_triangular(factorise(matrices, covariance.jitter), sides, upper=False)
                explained, whitened = solved.tensor_split([covariance.components * members.shape[1]], 2)
                yield _Batch(on_device(members), wanted, explained.mT @ whitened, explained)
