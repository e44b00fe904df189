"""What needs the harmonics of a map of the whole sphere. Maps are [components, cells] of a level, on the host."""

import math

import ducc0
import healpy
import numpy as np
import torch
from scipy.fft import dct, idct
from scipy.ndimage import gaussian_filter1d

from fasthp.priors.covariance import Spectrum
from fasthp.priors.smoothness import Smoother, Tick, conjugate_gradients
from fasthp.sphere.levels import HealpixLevels, Levels

FEWEST_MODES = 300  # that a measured C_l is the mean of
STEEPEST = 6.0  # the slope of a spectrum that whitening undoes
LEAST_OVERLAP = 0.2  # of a mask with itself, below which its correlation function is too small to divide by
BOUND = 2.0  # a measured spectrum is within this factor of what the filled map's allows

# Powers are in units of that of white noise which is as rough as the field. Seams have about 0.05.
STEEP, RESOLVED = 1.0, 0.58  # they matter if the spectrum is below this power at this share of the band limit
FLOOR = 3e-3  # the least power that is told from none: a lower one converges slowly, a higher one takes true power
SEAM_STEPS, SEAM_BUDGET = 24, 40_000  # at most; and times the band limit, since a step costs its cube

ROUNDS, STEPS = 3, 3  # of the removal of leaked B; each round measures anew how much of it is left
TAPER = 6  # steps of diffusion, by which a change fades towards a gap's rim
FIRST_BAND, BAND_RATIO = 24, 1.3  # the multipoles over which E and B are compared
SAMPLED = 7  # one cell in so many
UNEVEN = 3.0  # mean over median of Q^2 + U^2, 1.44 if Gaussian: beyond it the spectra are a bright region's alone
LEAST_CONTRAST, MOST_CONTRAST = 2.5, 100.0  # between EE and BB


def covers_sphere(level: Levels) -> bool:
    if isinstance(level, HealpixLevels):
        return not level.regions
    at_poles = math.radians(90 - min(level.lats[0], -level.lats[-1])) < 1.5 * level.spacing
    return at_poles and level.frame.span == 360 and not (level.frame.margin or level.chart)


def band_limit(level: Levels) -> int:
    """Return the last multipole that a level's cells can tell from the others."""
    if isinstance(level, HealpixLevels):
        return 3 * level.nsides[-1] - 1
    return max(round(math.pi / level.spacing) - 1, 2)


class Harmonics:
    """Transforms between maps, of spin 0 or with a southward and an eastward component, and a_lm or E and B."""

    def __init__(self, level: Levels, spin: int, lmax: int) -> None:
        rings = level.rings[-1]
        self._options = {
            "theta": rings.theta,
            "nphi": rings.count.astype(np.uint64),
            "phi0": math.pi * rings.shifted / rings.count,
            "ringstart": rings.start.astype(np.uint64),
            "lmax": lmax,
            "spin": spin,
            "nthreads": torch.get_num_threads(),
        }
        self.lmax, self.cells = lmax, rings.cells
        self.degrees = np.concatenate([np.arange(order, lmax + 1, dtype=np.int32) for order in range(lmax + 1)])
        self.areas: np.ndarray  # of the cells, or one for all
        if isinstance(level, HealpixLevels):
            self.areas = np.array([4 * math.pi / rings.cells], np.float32)
        else:
            edges = np.concatenate([[0], (rings.theta[1:] + rings.theta[:-1]) / 2, [math.pi]])
            self.areas = (-math.tau * np.diff(np.cos(edges)) / rings.count).astype(np.float32).repeat(rings.count)

    def analyse(self, maps: np.ndarray) -> np.ndarray:
        """Return the transpose of `synthesise`, weighted to be nearly its inverse."""
        return ducc0.sht.adjoint_synthesis(map=np.multiply(maps, self.areas, dtype=np.float32), **self._options)

    def synthesise(self, modes: np.ndarray) -> np.ndarray:
        return ducc0.sht.synthesis(alm=modes.astype(np.complex64, copy=False), **self._options)

    def filtered(self, modes: np.ndarray, factors: np.ndarray) -> np.ndarray:
        return modes * factors.astype(np.float32)[..., self.degrees]

    def powers(self, modes: np.ndarray) -> np.ndarray:
        return np.stack([healpy.alm2cl(row.astype(np.complex128)) for row in modes])


def smoothed(powers: np.ndarray, modes: float = FEWEST_MODES) -> np.ndarray:
    """Return spectra as running means over about so many modes, and over a few multipoles at least."""
    degrees = np.arange(powers.shape[1])
    flattening = (degrees + 1.0) ** 2
    # In this variable the modes are evenly spread at first, and the multipoles later.
    widths = np.minimum(modes / (2 * degrees + 1.0), degrees / 2 + 1).clip(min=4)
    place = np.cumsum(1 / widths)
    even = np.arange(place[0], place[-1] + 0.02, 0.02)
    rows = (gaussian_filter1d(np.interp(even, place, row), 0.4 / 0.02, mode="reflect") for row in powers * flattening)
    return np.stack([np.interp(place, even, row) for row in rows]) / flattening


def measure_powers(level: HealpixLevels, filled: np.ndarray, known: np.ndarray, spin: int) -> np.ndarray:
    """Return the spectra [components, 3 Nside] of a map whose gaps are filled smoothly.

    It is roughly whitened before its gaps are cut out again, because a mask hardly biases a flat spectrum.
    """
    harmonics, degrees = Harmonics(level, spin, band_limit(level)), np.arange(band_limit(level) + 1)
    modes = harmonics.analyse(filled)
    modes += harmonics.analyse(filled - harmonics.synthesise(modes))  # or large scales would leak into the smallest
    rough = smoothed(harmonics.powers(modes))
    if known.all():
        return rough
    # Past a band limit there is only what the filling made, which must not be raised to the level of the rest.
    steepest = (degrees + 1.0) ** STEEPEST
    usual = np.maximum.accumulate(rough * steepest, axis=1) / steepest + 1e-12 * rough.max() + 1e-30
    white = harmonics.synthesise(harmonics.filtered(modes, usual**-0.5))
    white *= known
    powers = usual * smoothed(_decoupled(level, harmonics.powers(harmonics.analyse(white)), known))
    return powers.clip(rough / BOUND, BOUND * rough / known.mean())


def _decoupled(level: Levels, powers: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Undo a mask's blur along l, by dividing the map's correlation function by the mask's, as PolSpice does."""
    count = powers.shape[1]
    scalar, degrees = Harmonics(level, 0, count - 1), np.arange(count)
    of_mask = scalar.powers(scalar.analyse(known[None]))[0] * (2 * degrees + 1) / (4 * math.pi)
    overlaps = np.polynomial.legendre.legval(np.cos(math.pi * degrees / count), of_mask)
    overlaps[0] = known.mean()
    return idct(dct(powers) / np.maximum(overlaps, LEAST_OVERLAP * known.mean()))


def simulate(level: Levels, spectrum: Spectrum, random: np.random.Generator) -> np.ndarray:
    """Return a Gaussian map that has this spectrum."""
    harmonics = Harmonics(level, spectrum.spin, spectrum.powers.shape[1] - 1)
    modes = random.standard_normal((len(spectrum.powers), 2 * len(harmonics.degrees)), np.float32).view(np.complex64)
    modes[:, : harmonics.lmax + 1] = math.sqrt(2) * modes[:, : harmonics.lmax + 1].real  # those with m = 0
    maps = harmonics.synthesise(harmonics.filtered(modes, np.sqrt(spectrum.powers / 2)))
    maps += math.sqrt(spectrum.white) * random.standard_normal(maps.shape, np.float32)
    return maps


def without_leakage(level: Levels, filled: np.ndarray, gaps: np.ndarray, tick: Tick) -> np.ndarray:
    """Return Q and U at the cells `gaps`, such that B is as small beside E as it is in the data, or E beside B.

    A local fill leaves the ambiguous modes to chance. The change d minimises |d|^2 + (EE / BB - 1) |B|^2, band by band.
    """
    squares = np.square(np.delete(filled[:, ::SAMPLED], gaps[gaps % SAMPLED == 0] // SAMPLED, 1), dtype=float).sum(0)
    if not (len(squares) and 0 < squares.mean() < UNEVEN * np.median(squares)):
        return filled[:, gaps].astype(np.float64)
    unit = math.sqrt(squares.mean())
    harmonics, filled = Harmonics(level, 2, band_limit(level)), (filled / unit).astype(np.float32, copy=False)
    stiffness, start = 1 / _taper(level, gaps), filled[:, gaps]
    for _ in range(ROUNDS):
        modes = harmonics.analyse(filled)
        weights = _contrasts(harmonics.powers(modes))
        if not weights.any():
            break
        pull = harmonics.synthesise(harmonics.filtered(modes, weights))[:, gaps] + stiffness * (filled[:, gaps] - start)
        # The cost of a transform is the cube of its last multipole, and beyond this one noise makes E and B alike.
        harmonics = Harmonics(level, 2, max(int(np.flatnonzero(weights.any(0))[-1]), 2))
        filled[:, gaps] -= _newton_step(harmonics, weights, gaps, pull, stiffness, STEPS, tick)
    return unit * filled[:, gaps].astype(np.float64)


def without_seams(
    level: Levels, filled: np.ndarray, gaps: np.ndarray, spectrum: Spectrum, roughness: float, tick: Tick
) -> np.ndarray:
    """Return the values at the cells `gaps`, rid of the power that a steep `spectrum` lacks and blocks' edges add.

    `roughness` is half the mean squared difference across a cell. These are steps towards the exact mean.
    """
    area, lmax = level.spacing**2, band_limit(level)
    powers = np.pad(spectrum.powers, ((0, 0), (0, lmax + 1)))[:, : lmax + 1]
    powers = (powers / area + spectrum.white) / roughness
    if powers[0, round(RESOLVED * lmax)] > STEEP:
        return filled[:, gaps]
    harmonics, weights = Harmonics(level, spectrum.spin, lmax), FLOOR / (powers + FLOOR)
    pull = harmonics.synthesise(harmonics.filtered(harmonics.analyse(filled), weights))[:, gaps]
    steps = min(SEAM_STEPS, SEAM_BUDGET // lmax)
    return filled[:, gaps] - _newton_step(harmonics, weights, gaps, pull, None, steps, tick)


def _newton_step(
    harmonics: Harmonics,
    weights: np.ndarray,
    gaps: np.ndarray,
    pull: np.ndarray,
    stiffness: np.ndarray | None,
    steps: int,
    tick: Tick,
) -> np.ndarray:
    """Return the d [components, gaps] that has about this `pull`: itself filtered by `weights`, plus `stiffness` d."""
    areas = np.broadcast_to(harmonics.areas / harmonics.areas.max(), harmonics.cells)[gaps]
    maps = np.zeros((len(pull), harmonics.cells), np.float32)

    def flat(values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.broadcast_to(values, pull.shape).astype(np.float32).ravel())

    def curvature(direction: torch.Tensor) -> torch.Tensor:
        tick()
        maps[:, gaps] = change = direction.view(pull.shape).numpy()
        found = harmonics.synthesise(harmonics.filtered(harmonics.analyse(maps), weights))[:, gaps]
        return flat(areas * (found if stiffness is None else found + stiffness * change))

    scaling = flat(1 / (areas if stiffness is None else areas * stiffness))
    step = conjugate_gradients(curvature, torch.zeros(pull.size), flat(areas * pull), scaling, steps)
    return step.view(pull.shape).numpy()


def _taper(level: Levels, gaps: np.ndarray) -> np.ndarray:
    """Return weights that rise from a gap's rim to 1, so that a change leaves no step there."""
    smoother = Smoother(level.rings[-1], torch.device("cpu"))
    inside = torch.zeros(level.rings[-1].cells).index_fill_(0, torch.from_numpy(gaps), 1.0)
    weights = inside
    for _ in range(TAPER):
        weights = (weights - smoother.laplacian(weights) / 8) * inside
    return weights[gaps].square_().clamp_(min=1e-4).numpy()


def _contrasts(powers: np.ndarray) -> np.ndarray:
    """Return about BB / EE - 1 and EE / BB - 1 for each l, or 0 where that is not well above chance."""
    degrees = np.arange(powers.shape[1])
    bands = (np.log(np.maximum(degrees, 1) / FIRST_BAND) / math.log(BAND_RATIO) + 1).clip(min=0).astype(np.int64)
    shares = powers / (smoothed(powers).sum(0) + 1e-30) * (2 * degrees + 1)
    sums = np.stack([np.bincount(bands, row) for row in shares])
    contrasts = (sums[::-1] / (sums + 1e-30) - LEAST_CONTRAST).clip(0, MOST_CONTRAST)
    middles = np.bincount(bands, degrees) / np.bincount(bands)
    return np.stack([np.interp(degrees, middles, row) for row in contrasts])
