"""Random draws of a field where it has no data or noisy data, and the standard error of its smooth estimate there."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fasthp.errors import InputError
from fasthp.ops.geometry import pyramid_of
from fasthp.priors import harmonics
from fasthp.priors.covariance import Covariance, Spectrum
from fasthp.priors.kriging import BLOCK_ORDERS, Amplitude, Data, descend, krige
from fasthp.priors.noise import pooled
from fasthp.priors.sites import Nearest, Sites, order_of
from fasthp.priors.smoothness import Smoother, Tick
from fasthp.priors.spectrum import complete_spectrum, estimate_amplitude, estimate_spectrum, last_multipole
from fasthp.sphere.levels import HealpixLevels, Levels

ALL_HEEDED = 1 << 20  # known cells; of more, only those near a gap, some patches and a sparse sample are heeded
RIM, PATCHES, SPARSE = 8, 400, 1 / 128  # in steps between neighbours; a count; a share
AMPLITUDES = 1 << 14  # places at which the local amplitude is measured, at most
OCTAVES = (0, 2, 4)  # above the cells' spacing, at which it is measured
FEWEST_SPARSE, MOST_RAISED = 500, 2.0  # the sites that such a scale needs; a factor on the amplitude among the cells
LEAST_COVER = 0.3  # of the sphere, for its harmonics to tell the spectrum
SKEWED, WILD = 0.5, 30.0  # the skewness of a field to take the logarithm of; the kurtosis of one with sources
OVERSHOOT = 2.0  # of the largest value, in a field with sources
TREND_DEGREE, TREND_SHARE = 6, 0.5  # a polynomial in latitude is the mean if it explains so much of the variance
MISMATCH = 300.0  # in variance, between a map and a spectrum that cannot be its own
ERROR_BINS, ERROR_BIN, OUTLYING = 12, 200, 2.5  # at most so many bins, of at least so many cells; in standard errors
NODES = 7  # of the quadrature that takes an error back through a change of variable

Reader = Callable[[Tensor], Tensor]  # from cells [n] to a field's smooth estimate [components, n] in float64


class Cells(NamedTuple):
    """Some cells of a level, in the order of their sites."""

    numbers: Tensor
    sites: Sites

    @staticmethod
    def of(level: Levels, chosen: Tensor, spacing: float) -> "Cells":
        index = chosen.nonzero()[:, 0]
        theta, phi = (angle.cpu().numpy() for angle in pyramid_of(level, chosen.device).centres(-1, index))
        sites, places = Sites.at(theta, phi, spacing)
        return Cells(index[torch.from_numpy(places).to(index.device)], sites)


class Spread(NamedTuple):
    """What is not known of a field."""

    cells: Tensor  # [n]: where anything is not
    draw: Tensor | None  # [components, n]
    errors: Tensor | None  # [components, n]
    deviation: float  # of the field: the error far from all data


class _Variable(NamedTuple):
    """A change of variable after which a field is nearly Gaussian, with a mean of 0 and a variance of 1."""

    forward: Callable[[Tensor], Tensor]
    back: Callable[[Tensor], Tensor]
    trend: np.polynomial.Legendre  # of the sine of the latitude
    scale: float

    @property
    def plain(self) -> bool:
        return self.forward is _same and self.trend.degree() == 0

    def apply(self, values: Tensor, sites: Sites) -> Tensor:
        """From [components, n] to [n, components]."""
        return (self.forward(values) - self._mean(sites, values)).T / self.scale

    def undo(self, values: Tensor, sites: Sites) -> Tensor:
        return self.back(values.T * self.scale + self._mean(sites, values))

    def _mean(self, sites: Sites, like: Tensor) -> Tensor:
        return torch.from_numpy(self.trend(sites.vectors[:, 2])).to(like.device)


def _same(values: Tensor) -> Tensor:
    return values


def _moment(values: Tensor, power: int) -> float:
    return float(((values - values.mean()) / values.std()).pow(power).mean().nan_to_num())


def _straightening(values: Tensor) -> tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]:
    """Return a logarithm for a positive field with a long tail, and for any other with sources an inverse sinh."""
    low, high = (float(bound) for bound in values.aminmax())
    if low >= 0 and (skewness := _moment(values, 3)) > SKEWED:
        knee = 0.0 if low > 0 else float(values[values > 0].median())
        if abs(_moment((values + knee).log(), 3)) < 0.7 * skewness:
            return lambda x: (x.clamp(min=low / 2) + knee).log(), lambda y: (y.exp() - knee).clamp(0, OVERSHOOT * high)
    centre = float(values.median())
    knee = 4 * float((values - centre).abs().median())
    if _moment(values, 4) < WILD or not knee:
        return _same, _same
    bounds = [centre + OVERSHOOT * (bound - centre) for bound in (low, high)]
    return lambda x: ((x - centre) / knee).asinh(), lambda y: (y.sinh() * knee + centre).clamp(*bounds)


def _choose_variable(values: Tensor, sites: Sites, around: Cells, read: Reader, *, plain: bool) -> _Variable:
    """The trend is fitted to the filled field at the cells `around`, so that it is tame where there are no data."""
    forward, back = (_same, _same) if plain or len(values) > 1 else _straightening(values)
    straight = forward(values)
    mean = np.polynomial.Legendre([float(straight.mean()) if len(values) == 1 else 0.0])
    variable = _Variable(forward, back, mean, 1.0)
    heights, variance = around.sites.vectors[:, 2], float(variable.apply(values, sites).square().mean())
    if not plain and len(values) == 1 and len(np.unique(heights.round(9))) > 4 * TREND_DEGREE:
        trend = np.polynomial.Legendre.fit(heights, forward(read(around.numbers))[0].cpu().numpy(), TREND_DEGREE)
        left = float(variable._replace(trend=trend).apply(values, sites).square().mean())
        if left < (1 - TREND_SHARE) * variance:
            variable, variance = variable._replace(trend=trend), max(left, 1e-12 * variance)
    return variable._replace(scale=math.sqrt(variance))


class Gaps:
    """The gaps of one mask on a level whose cells are about `spacing` apart."""

    def __init__(self, level: Levels, known: Tensor, spacing: float, tick: Tick) -> None:
        self.level, self.known, self.spacing, self.tick = level, known, spacing, tick
        self.gaps, self.heeded = (Cells.of(level, chosen, spacing) for chosen in (~known, self._heeded()))
        self._sample = Cells.of(level, _chance(known, min(20_000 / len(known), 1), 1), spacing)

    def _heeded(self) -> Tensor:
        known = self.known
        if known.sum() <= ALL_HEEDED:
            return known
        smoother = Smoother(self.level.rings[0], known.device)
        near = ~known | _chance(known, PATCHES / len(known), 2)
        for _ in range(RIM):
            self.tick()
            near |= smoother.laplacian(near.float()) < 0
        return known & (near | _chance(known, SPARSE, 3))

    def spread(
        self, read: Reader, spin: int, given: np.ndarray | None, random: np.random.Generator | None, *, errors: bool
    ) -> Spread:
        """Return a draw if there is a `random`. `given` are the field's spectra [components, lmax + 1], if known."""
        (cells, sites), (gaps, targets), tick = self.heeded, self.gaps, self.tick
        values, smooth = read(cells), read(gaps)
        if not (values != values[:, :1]).any():
            return Spread(gaps, smooth, torch.zeros_like(smooth), 0.0)
        variable = _choose_variable(values, sites, self._sample, read, plain=given is not None)
        usual = variable.apply(values, sites)
        data = Data(sites, usual[..., None], torch.zeros_like(usual))
        whole = partial(self._whole, read, variable)
        spectrum, simulated = self._spectrum(data, whole, variable, spin, given)
        covariance = Covariance.of(spectrum, self.spacing, usual.device)
        sizes = self._local_sizes(covariance, data)
        draw = deviations = None
        if random is not None and simulated:
            draw = variable.undo(self._corrected_sky(covariance, spectrum, whole(), sizes, random), targets)
        elif random is not None:
            both = data._replace(values=torch.stack([usual, torch.zeros_like(usual)], 2))
            mean, scatter = descend(covariance, both, targets, None, tick, _normal(random, targets, usual)).unbind(2)
            draw = variable.undo(mean + sizes * scatter, targets)
        if errors:
            mean, variances = krige(covariance, data, targets, None, tick)
            if variable.back is _same:
                misses = (variable.apply(smooth, targets) - mean[..., 0]) / sizes
                quads = targets.quads(max(order_of(self.spacing) - BLOCK_ORDERS, 0))
                deviations = (sizes * _with_misses(variances, misses, quads)).T * variable.scale
            else:
                deviations = _taken_back(variable, smooth, mean[..., 0], sizes * variances.sqrt(), targets)
        return Spread(gaps, draw, deviations, float(values.std()))

    def _local_sizes(self, covariance: Covariance, data: Data) -> Tensor:
        """Return the amplitude [gaps, 1], or 1 if it is even, at the scale of each cell's distance from the data.

        Mountains make a map rough from cell to cell, and say little of how it differs across a wide gap.
        """
        targets, finest = self.gaps.sites, order_of(self.spacing)
        if (finest_amplitude := estimate_amplitude(covariance, data, AMPLITUDES, self.tick)) is None:
            return data.noise.new_ones(())
        amplitudes: list[Amplitude | None] = [finest_amplitude]
        for octaves in OCTAVES[1:]:
            sparse = data.among(data.sites.ranks <= max(finest - octaves, 0))
            enough = len(sparse.sites) >= FEWEST_SPARSE
            amplitudes.append(
                estimate_amplitude(covariance, sparse, AMPLITUDES, self.tick) if enough else amplitudes[-1]
            )
        depths = Nearest(data.sites.vectors, np.arange(len(data.sites)), 1).distances(targets.vectors)
        depths, logs = np.log2(np.maximum(depths / self.spacing, 1)), np.zeros(len(targets))
        for amplitude, hat in zip(amplitudes, np.eye(len(OCTAVES)), strict=True):
            used = np.flatnonzero(shares := np.interp(depths, OCTAVES, hat))
            if amplitude is not None and len(used):
                logs[used] += shares[used] * np.log(amplitude(targets.vectors[used]))
        # Sparse data reach far, and would carry a bright region's amplitude into a faint one.
        sizes = np.minimum(np.exp(logs), MOST_RAISED * finest_amplitude(targets.vectors))
        return torch.from_numpy(sizes).to(data.noise)[:, None]

    def _corrected_sky(
        self, covariance: Covariance, spectrum: Spectrum, whole: Tensor, sizes: Tensor, random: np.random.Generator
    ) -> Tensor:
        """Return a draw [gaps, components]: a simulated sky, plus the best fill of its difference from the data."""
        other = torch.from_numpy(harmonics.simulate(self.level, spectrum, random)).to(whole.device)
        hidden = other[:, self.gaps.numbers].T
        if not sizes.dim():
            return hidden + self._best_fills(covariance, spectrum, whole.sub_(other)[None])[0]
        mean, told = self._best_fills(covariance, None, torch.stack([whole, other]))
        return mean + sizes * (hidden - told)

    def _best_fills(self, covariance: Covariance, spectrum: Spectrum | None, skies: Tensor) -> list[Tensor]:
        """Return [gaps, components] for each of the `skies` [components, cells]. A `spectrum` must hold everywhere."""
        values, gaps = skies[..., self.heeded.numbers].permute(2, 1, 0).double(), self.gaps.numbers.cpu().numpy()
        data, fills = Data(self.heeded.sites, values, torch.zeros_like(values[..., 0])), []
        for sky, inside in zip(
            skies, descend(covariance, data, self.gaps.sites, None, self.tick).unbind(2), strict=True
        ):
            filled = sky.cpu().numpy()
            filled[:, gaps] = inside.T.cpu().numpy()
            if covariance.spin == 2:  # blocks cannot see the largest scales, at which E would turn into B
                filled[:, gaps] = harmonics.without_leakage(self.level, filled, gaps, self.tick)
            if spectrum is not None:
                roughness = float(covariance.across_a_cell)
                filled[:, gaps] = harmonics.without_seams(self.level, filled, gaps, spectrum, roughness, self.tick)
            fills.append(torch.from_numpy(filled[:, gaps]).to(inside).T)
        return fills

    def _whole(self, read: Reader, variable: _Variable) -> Tensor:
        """Return every cell [components, cells] in a plain `variable`."""
        every = torch.arange(len(self.known), device=self.known.device).split(ALL_HEEDED)
        return torch.cat([((read(part) - variable.trend.coef[0]) / variable.scale).float() for part in every], 1)

    def _spectrum(
        self, data: Data, whole: Callable[[], Tensor], variable: _Variable, spin: int, given: np.ndarray | None
    ) -> tuple[Spectrum, bool]:
        """Return it in the `variable`, and whether to simulate a whole sky from it."""
        level, everywhere = self.level, harmonics.covers_sphere(self.level)
        sky = level if isinstance(level, HealpixLevels) and everywhere and level.nsides[-1] > 2 else None
        if given is not None:
            count = last_multipole(self.spacing) if sky is None else harmonics.band_limit(sky) + 1
            powers = given[:, :count] / variable.scale**2
            _check_match(powers, data, spin, self.spacing, self.tick)
        elif sky is not None and variable.plain and self.known.float().mean() >= LEAST_COVER:
            powers = harmonics.measure_powers(sky, whole().cpu().numpy(), self.known.cpu().numpy(), spin)
        else:
            return estimate_spectrum(data, spin, self.spacing, self.tick), everywhere and spin == 2
        return complete_spectrum(data, powers, spin, self.spacing, self.tick), everywhere


def _check_match(powers: np.ndarray, data: Data, spin: int, spacing: float, tick: Tick) -> None:
    """Refuse a spectrum in another unit. Neighbours are compared, since a region does not show the large scales."""
    covariance = Covariance.of(Spectrum(powers, 0.0, spin), spacing, data.values.device)
    vectors = torch.from_numpy(data.sites.vectors[:: len(data.sites) // 20_000 + 1]).to(data.values.device)
    values = data.values[:: len(data.sites) // 20_000 + 1]
    shared = covariance(vectors[1:, None], vectors[:-1, None]).diagonal(0, 1, 2)
    ratio = float(values.diff(dim=0).square().mean() / (2 * (covariance.variance - shared).mean()))
    if not 1 / MISMATCH < ratio < MISMATCH:
        raise InputError(f"it has {ratio:.3g} times the power that --spectrum gives: are both in one unit?")


def noisy_spread(
    cells: Cells,
    noise: Tensor,
    spectrum: Spectrum,
    amplitude: Amplitude | None,
    pooling: int,
    spacing: float,
    random: np.random.Generator | None,
    tick: Tick,
    *,
    errors: bool,
) -> tuple[Tensor | None, Tensor | None]:
    """Return a draw of a Wiener filter's error, and that error's size, each [components, cells].

    `noise` [cells, components] is infinite in a gap. Neither result depends on the data.
    """
    covariance, known = Covariance.of(spectrum, spacing, noise.device), noise.isfinite().all(1)
    data = Data(cells.sites[known.cpu().numpy()], torch.zeros_like(noise[known])[..., None], noise[known])
    data, sizes = pooled(data, pooling), _sizes(amplitude, cells.sites, noise) * (noise > 0)
    scatter = deviations = None
    if random is not None:
        innovations = _normal(random, cells.sites, noise)
        scatter = (sizes * descend(covariance, data, cells.sites, amplitude, tick, innovations)[..., 0]).T
    if errors:
        variances = torch.empty_like(noise)
        for chosen, dense in (known, True), (~known, False):
            if len(targets := cells.sites[chosen.cpu().numpy()]):
                variances[chosen] = krige(covariance, data, targets, amplitude, tick, dense=dense)[1]
        deviations = (sizes * variances.sqrt()).T
    return scatter, deviations


def _chance(like: Tensor, share: float, seed: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(seed).random(len(like), np.float32) < share).to(like.device)


def _normal(random: np.random.Generator, sites: Sites, like: Tensor) -> Tensor:
    return torch.from_numpy(random.standard_normal((len(sites), like.shape[1]))).to(like.device)


def _sizes(amplitude: Amplitude | None, sites: Sites, like: Tensor) -> Tensor:
    return like.new_ones((1, 1)) if amplitude is None else torch.from_numpy(amplitude(sites.vectors)).to(like)[:, None]


def _with_misses(variances: Tensor, misses: Tensor, quads: np.ndarray) -> Tensor:
    """Return the standard errors [n, components] of an estimate that `misses` the best one, which has these variances.

    A cell is charged the mean miss of those that are about as uncertain: less if the misses in its quad are far
    smaller, and more if its own is far larger.
    """
    keys, squares = variances.mean(1).cpu().numpy(), misses.square().mean(1).cpu().numpy()
    bins = np.array_split(np.argsort(keys), min(len(keys) // ERROR_BIN + 1, ERROR_BINS))
    knots, means = ([part[chosen].mean() for chosen in bins] for part in (keys, squares))
    quad = np.cumsum(np.diff(quads, prepend=quads[0]) > 0)
    nearby = (np.bincount(quad, squares) / np.bincount(quad))[quad]
    usual = np.minimum(np.interp(keys, [0, *knots], [0, *means]), OUTLYING**2 * nearby)
    return torch.maximum((variances + torch.from_numpy(usual).to(variances)[:, None]).sqrt(), misses.abs() / OUTLYING)


def _taken_back(variable: _Variable, estimate: Tensor, means: Tensor, widths: Tensor, sites: Sites) -> Tensor:
    """Return the root mean square error of an `estimate`, in its unit, if the field is normal in the `variable`."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(NODES)
    squares = torch.zeros_like(estimate)
    for node, weight in zip(nodes.tolist(), (weights / weights.sum()).tolist(), strict=True):
        squares += weight * (variable.undo(means + node * widths, sites) - estimate).square()
    return squares.sqrt()
