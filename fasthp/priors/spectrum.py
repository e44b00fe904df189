"""The power spectrum of a field with gaps and noise, and how its amplitude varies from place to place.

Both maximise the likelihood of small groups of the data, at every spacing. No mask couples one scale to another there.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fasthp.errors import InputError
from fasthp.priors.covariance import Covariance, Spectrum, correlations, factorise
from fasthp.priors.kriging import Amplitude, Data, by_row
from fasthp.priors.sites import DEEPEST, Nearest, order_of
from fasthp.priors.smoothness import Tick

GROUP = 64  # values
GROUPS, FEWEST_GROUPS = 128, 16  # at the finest spacing; each coarser one has half as many, down to these
ROUNDS, SIZING_ROUNDS, LONGEST_STEP = 20, 2, 30.0  # the first rounds only size the whole; a step is a factor
HIGHEST = 2 * math.pi  # the last multipole times the spacing: twice the highest that the grid resolves
MOST_MULTIPOLES = 200_000
BANDS_AN_OCTAVE = 1.2
FINE_FROM, FINE_BANDS, FINE_RATIO = 1.0, 8, 1.26  # narrower bands begin at this multipole times the spacing
SLOPE, FIRST_WHITE = 3.0, 1e-3  # of the spectrum that a fit starts from; a share of the difference across a cell
SCALE_TRUST = 2.0  # in values: what speaks for a group's amplitude being the usual one
TESTED = 1000  # groups, to tell whether the amplitude varies
UNEVEN, OUTLYING = 2.0, 12.0  # the deviation and the largest of their standard scores, if it does
SCALE_ROUNDS = 4
BLENDED = 6  # groups, whose amplitudes give that of a place
PART = 1 << 18  # places that are blended at once
TINY = 1e-30


class _Groups(NamedTuple):
    vectors: Tensor  # [groups, places, 3]
    values: Tensor  # [groups, rows, 1]
    noise: Tensor  # [groups, rows]

    @staticmethod
    def of(data: Data, members: np.ndarray) -> "_Groups":
        vectors, index = (torch.from_numpy(a).to(data.values.device) for a in (data.sites.vectors[members], members))
        return _Groups(vectors, by_row(data.values[index][..., :1]), by_row(data.noise[index]))

    def scores(self, signal: Tensor, jitter: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
        """Return two matrices, whose products with a part of the `signal` are its power as seen and as expected.

        Each group's signal is taken to have `scales` times that variance.
        """
        total = signal + torch.diag_embed(self.noise / scales[:, None])
        inverse = torch.cholesky_inverse(factorise(total, jitter))
        weights = inverse @ self.values / scales.sqrt()[:, None, None]
        return weights * weights.mT, inverse


def _better_scales(scales: Tensor, signal: Tensor, scores: tuple[Tensor, Tensor]) -> Tensor:
    seen, expected = ((signal * score).sum((1, 2)).clamp(min=0) for score in scores)
    return (scales * seen + SCALE_TRUST * scales.clamp(max=1)) / (expected + SCALE_TRUST)


def check_spacing(spacing: float) -> None:
    if last_multipole(spacing) > MOST_MULTIPOLES:
        finest = math.degrees(HIGHEST / MOST_MULTIPOLES)
        raise InputError(f"--variance, --realisation and --errors need pixels of at least {finest:.4f} degrees")


def last_multipole(spacing: float) -> int:
    return math.ceil(HIGHEST / spacing)


def estimate_spectrum(data: Data, spin: int, spacing: float, tick: Tick) -> Spectrum:
    """Fit a smooth spectrum. Data without noise may have white power too."""
    bands, tables = _power_law_bands(spin, spacing)
    bands, tables = (np.stack([part] * data.values.shape[1]) for part in (bands, tables))
    return _fit_bands(data, bands, tables, spin, spacing, tick, first_fixed=False)


def complete_spectrum(data: Data, powers: np.ndarray, spin: int, spacing: float, tick: Tick) -> Spectrum:
    """Fit only a floor to `powers` [components, lmax + 1]: flat up to their band limit, or white.

    A solve would magnify any power of the data that the spectrum denies.
    """
    inside = (np.arange(powers.shape[1]) <= np.flatnonzero(powers.any(0)).max(initial=0)) * np.ones_like(powers)
    least = np.where(powers > 0, powers, powers.max(1, keepdims=True)).min(1, keepdims=True)
    bands = np.stack([(powers - least).clip(min=0), inside * np.maximum(least, 1e-6 * least.max())], 1)
    tables = np.stack([correlations(rows, spin, spacing) for rows in bands])
    return _fit_bands(data, bands, tables, spin, spacing, tick, first_fixed=True)


def _fit_bands(
    data: Data, bands: np.ndarray, tables: np.ndarray, spin: int, spacing: float, tick: Tick, *, first_fixed: bool
) -> Spectrum:
    """Size the `bands` [components, bands, lmax + 1], whose correlations are the `tables`, and the white power."""
    components, device = data.values.shape[1], data.values.device
    basis = torch.from_numpy(tables).to(device)

    def covariance_of(sizes: Tensor) -> Covariance:
        tables = sizes[:-1].view(components, 1, 1, -1) @ basis
        return Covariance(tables[:, :, 0].transpose(0, 1), sizes[-1], spin, spacing)

    members, levels = _sample_groups(data, spacing, 1 if first_fixed else DEEPEST)
    groups, scales = _Groups.of(data, members), basis.new_ones(len(members))
    same_level = torch.from_numpy(levels == levels[:, None]).to(device).double()
    sizes = torch.cat([basis.new_ones(bands[..., 0].size), basis.new_zeros(1)])  # of each band, and the white power
    sizes[-1] = FIRST_WHITE * covariance_of(sizes).across_a_cell * (data.noise.min() == 0)
    for turn in range(ROUNDS // 2 if first_fixed else ROUNDS):
        tick()
        with torch.enable_grad():
            leaf = sizes.clone().requires_grad_()
            covariance = covariance_of(leaf)
            signal = covariance(groups.vectors, groups.vectors)
            scores = groups.scores(signal.detach(), covariance.jitter, scales)
            slopes = [torch.autograd.grad((signal * score).sum(), leaf, retain_graph=True)[0] for score in scores]
        seen, expected = ((sizes * slope).clamp(min=0) for slope in slopes)
        factors = ((seen + TINY) / (expected + TINY)).clamp(1 / LONGEST_STEP, LONGEST_STEP)
        if first_fixed:
            factors[: -1 : bands.shape[1]] = 1
        elif turn < SIZING_ROUNDS:
            factors = (seen.sum() / expected.sum()).clamp(LONGEST_STEP**-4, LONGEST_STEP**4)
        else:  # a bright group must not count for more than a faint one
            logs = _better_scales(scales, signal.detach(), scores).log()
            scales = (logs - same_level @ logs / same_level.sum(1)).exp()
        sizes *= factors
    found = sizes.float().cpu().numpy().astype(np.float64)  # without the bits that differ between runs on a GPU
    return Spectrum((bands * found[:-1].reshape(components, -1, 1)).sum(1), float(found[-1]), spin)


def _hats(lmax: int, spacing: float) -> np.ndarray:
    """Return overlapping bands [bands, lmax + 1] that add up to one."""
    turn = max(FINE_FROM / spacing, 2)
    coarse = np.geomspace(1, turn, math.ceil(BANDS_AN_OCTAVE * math.log2(turn)), endpoint=False)
    knots = np.log(np.concatenate([coarse, turn * FINE_RATIO ** np.arange(FINE_BANDS)]))
    where = np.log(np.arange(lmax + 1).clip(min=1))
    hats = np.stack([np.interp(where, knots, row) for row in np.eye(len(knots))])
    return hats[hats.any(1)]


@lru_cache(maxsize=3)
def _power_law_bands(spin: int, spacing: float) -> tuple[np.ndarray, np.ndarray]:
    lmax = last_multipole(spacing)
    bands = _hats(lmax, spacing) * (np.arange(lmax + 1) + 1.0) ** -SLOPE
    return bands, correlations(bands, spin, spacing)


def _group_size(data: Data) -> int:
    return min(GROUP // data.values.shape[1], len(data.sites))


def _sample_groups(data: Data, spacing: float, most_levels: int) -> tuple[np.ndarray, np.ndarray]:
    """Return groups of neighbours [groups, places] among ever sparser sites, and the order of each group's spacing."""
    sites, size, finest = data.sites, _group_size(data), order_of(spacing)
    members, levels, wanted = [], [], GROUPS
    for level in range(finest, -1, -1):
        chosen = np.flatnonzero((sites.ranks <= level) | (level == finest))
        centres = np.flatnonzero((sites.ranks <= level) & (sites.ranks >= level - 1))
        if level == finest and not len(centres):
            centres = chosen
        if len(chosen) < size or not len(centres):
            continue
        count = min(wanted, len(chosen) // size)
        centres = centres[((np.arange(count) + 0.5) * len(centres) / count).astype(np.int64)]
        members.append(Nearest(sites.vectors, chosen, size)(sites.vectors[centres]))
        levels.append(np.full(count, level))
        wanted = max(wanted // 2, FEWEST_GROUPS)
    return np.concatenate(members[:most_levels]), np.concatenate(levels[:most_levels])


def estimate_amplitude(covariance: Covariance, data: Data, most_groups: int, tick: Tick) -> Amplitude | None:
    """Return the field's local size as a factor on the `covariance`'s, or None if chance explains how it varies."""
    sites, size = data.sites, _group_size(data)
    centres = sites.vectors[:: max(size * 3 // 4, len(sites) // most_groups, 1)]
    finder = Nearest(sites.vectors, np.arange(len(sites)), size)

    def batches(centres: np.ndarray) -> Iterator[tuple[_Groups, Tensor]]:
        for start in range(0, len(centres), count := covariance.batch(size, size)):
            tick()
            groups = _Groups.of(data, finder(centres[start : start + count]))
            yield groups, covariance(groups.vectors, groups.vectors)

    def standard_scores(groups: _Groups, signal: Tensor) -> Tensor:
        seen, inverse = groups.scores(signal, covariance.jitter, signal.new_ones(len(signal)))
        shares = inverse @ signal
        return (signal * (seen - inverse)).sum((1, 2)) / (2 * (shares * shares.mT).sum((1, 2)) + 1).sqrt()

    def fitted_scales(groups: _Groups, signal: Tensor) -> Tensor:
        scales = signal.new_ones(len(signal))
        for _ in range(SCALE_ROUNDS):
            scales = _better_scales(scales, signal, groups.scores(signal, covariance.jitter, scales))
        return scales

    scores = torch.cat([standard_scores(*batch) for batch in batches(centres[:: len(centres) // TESTED + 1])])
    if not (scores.std(correction=0) > UNEVEN or scores.max() > OUTLYING):
        return None
    return blended(centres, torch.cat([fitted_scales(*batch) for batch in batches(centres)]).cpu().numpy())


def blended(centres: np.ndarray, variances: np.ndarray) -> Amplitude:
    """Return a continuous amplitude, from its squares at some places."""
    finder = Nearest(centres, np.arange(len(centres)), BLENDED + 1)

    def amplitude(places: np.ndarray) -> np.ndarray:
        found = finder(places)
        squares = np.square(centres[found] - places[:, None]).sum(2)
        weights = np.square(1 - squares / (squares[:, -1:] + TINY)) + TINY
        return np.sqrt((weights * variances[found]).sum(1) / weights.sum(1))

    return lambda places: np.concatenate([amplitude(part) for part in np.array_split(places, len(places) // PART + 1)])
