"""What needs the harmonics of a whole HEALPix map. Maps are [components, pixels] in RING order, on the host."""

import math

import ducc0
import healpy
import numpy as np
import torch
from scipy.fft import dct, idct
from scipy.ndimage import gaussian_filter1d

from fasthp.priors.covariance import Spectrum

FEWEST_MODES = 300  # that a measured C_l is the mean of
STEEPEST = 6.0  # the slope of a spectrum that whitening undoes
LEAST_OVERLAP = 0.2  # of a mask with itself, below which its correlation function is too small to divide by
BOUND = 2.0  # a measured spectrum is within this factor of what the filled map's allows


class Harmonics:
    """Transforms between maps, of spin 0 or with a southward and an eastward component, and a_lm or E and B."""

    def __init__(self, nside: int, spin: int, lmax: int) -> None:
        rings = ducc0.healpix.Healpix_Base(nside, "RING").sht_info()
        self._options = rings | {"lmax": lmax, "spin": spin, "nthreads": torch.get_num_threads()}
        self.lmax, self.pixel_area = lmax, math.pi / 3 / nside**2
        self.degrees = np.concatenate([np.arange(order, lmax + 1, dtype=np.int32) for order in range(lmax + 1)])

    def analyse(self, maps: np.ndarray) -> np.ndarray:
        """Return the transpose of `synthesise`, scaled to be nearly its inverse."""
        return ducc0.sht.adjoint_synthesis(map=maps.astype(np.float32, copy=False), **self._options) * self.pixel_area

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


def measure_powers(filled: np.ndarray, known: np.ndarray, spin: int) -> np.ndarray:
    """Return the spectra [components, 3 Nside] of a map whose gaps are filled smoothly.

    It is roughly whitened before its gaps are cut out again, because a mask hardly biases a flat spectrum.
    """
    nside = healpy.npix2nside(len(known))
    harmonics, degrees = Harmonics(nside, spin, 3 * nside - 1), np.arange(3 * nside)
    modes = harmonics.analyse(filled)
    modes += harmonics.analyse(filled - harmonics.synthesise(modes))  # or large scales would leak into the smallest
    rough = smoothed(harmonics.powers(modes))
    if known.all():
        return rough
    # Past a band limit there is only what the filling made, which must not be raised to the level of the rest.
    steepest = (degrees + 1.0) ** STEEPEST
    level = np.maximum.accumulate(rough * steepest, axis=1) / steepest + 1e-12 * rough.max() + 1e-30
    white = harmonics.synthesise(harmonics.filtered(modes, level**-0.5))
    white *= known
    powers = level * smoothed(_decoupled(harmonics.powers(harmonics.analyse(white)), known))
    return powers.clip(rough / BOUND, BOUND * rough / known.mean())


def _decoupled(powers: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Undo a mask's blur along l, by dividing the map's correlation function by the mask's, as PolSpice does."""
    count = powers.shape[1]
    scalar, degrees = Harmonics(count // 3, 0, count - 1), np.arange(count)
    of_mask = scalar.powers(scalar.analyse(known[None]))[0] * (2 * degrees + 1) / (4 * math.pi)
    overlaps = np.polynomial.legendre.legval(np.cos(math.pi * degrees / count), of_mask)
    overlaps[0] = known.mean()
    return idct(dct(powers) / np.maximum(overlaps, LEAST_OVERLAP * known.mean()))


def simulate(spectrum: Spectrum, nside: int, random: np.random.Generator) -> np.ndarray:
    """Return a Gaussian map that has this spectrum."""
    harmonics = Harmonics(nside, spectrum.spin, spectrum.powers.shape[1] - 1)
    modes = random.standard_normal((len(spectrum.powers), 2 * len(harmonics.degrees)), np.float32).view(np.complex64)
    modes[:, : harmonics.lmax + 1] = math.sqrt(2) * modes[:, : harmonics.lmax + 1].real  # those with m = 0
    maps = harmonics.synthesise(harmonics.filtered(modes, np.sqrt(spectrum.powers / 2)))
    maps += math.sqrt(spectrum.white) * random.standard_normal(maps.shape, np.float32)
    return maps
