"""Simulated skies, their mask, and exact answers about them, from healpy and SciPy alone."""

import math
import os
from dataclasses import replace
from pathlib import Path

import healpy
import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from fasthp.io.arrays import array_map
from fasthp.io.source import Column, Source

PLANCK_NSIDE, PLANCK_LMAX, PLANCK_BEAM = 2048, 4000, math.radians(5 / 60)
NOISE = 17.0  # uK, in the temperature's band-limited noise
CUT, HOLES, RADII = 0.2, 300, (0.5, 2.0)  # a share of the sky; a count at Nside 128 and more; degrees


def planck_spectra(nside: int) -> np.ndarray:
    """Return TT and EE in uK^2 with all angles stretched, so that pixels differ as they do in Planck's maps.

    Without FASTHP_DATA they are a smooth likeness, with no acoustic peaks.
    """
    stretch = PLANCK_NSIDE // nside
    degrees = np.arange(0, PLANCK_LMAX + 1, stretch)
    if "FASTHP_DATA" in os.environ:
        spectra = healpy.read_cl(Path(os.environ["FASTHP_DATA"], "planck2018_lcdm_cl_v3.fits"))[:2, degrees]
    else:
        spectra = np.outer([2e4, 2e2], (degrees > 0) * np.exp(-((degrees / 1300) ** 2)) / (degrees + 20.0) ** 2)
    spectra = spectra * (healpy.gauss_beam(PLANCK_BEAM, PLANCK_LMAX)[degrees] * stretch) ** 2
    noise = np.clip((PLANCK_LMAX - degrees) / 600, 0, 1) ** 2
    spectra[0] += noise * NOISE**2 * 4 * math.pi / (noise * (2 * np.arange(len(noise)) + 1)).sum()
    return spectra


def temperature(spectrum: np.ndarray, nside: int, seed: int) -> np.ndarray:
    np.random.seed(seed)
    return healpy.synfast(spectrum, nside, lmax=len(spectrum) - 1)


def polarisation(e_spectrum: np.ndarray, b_spectrum: np.ndarray, nside: int, seed: int) -> np.ndarray:
    """Return Q and U."""
    np.random.seed(seed)
    e_modes, b_modes = healpy.synalm(e_spectrum), healpy.synalm(b_spectrum)
    return healpy.alm2map([0 * e_modes, e_modes, b_modes], nside)[1:]


def galactic_mask(nside: int) -> np.ndarray:
    """Return which RING pixels are kept. A coarse map has fewer and wider holes, so that each still has pixels."""
    random, widening = np.random.default_rng(0), max(128 / nside, 1)
    kept = np.ones(12 * nside**2, bool)
    kept[healpy.query_strip(nside, math.acos(CUT), math.acos(-CUT))] = False
    for _ in range(round(HOLES / widening**2)):
        centre = healpy.ang2vec(math.acos(random.choice([-1, 1]) * random.uniform(CUT, 1)), random.uniform(0, math.tau))
        kept[healpy.query_disc(nside, centre, widening * math.radians(random.uniform(*RADII)))] = False
    return kept


def as_map(values: np.ndarray, *names: str) -> Source:
    source = array_map(values.astype(np.float32), nest=False)
    source.info = replace(source.info, columns=tuple(Column(name, "uK") for name in names))
    return source


def diffusive_fill(values: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """Return what Planck's diffusive inpainting converges to: each missing pixel is the mean of its neighbours."""
    gaps = np.flatnonzero(~kept)
    around = healpy.get_all_neighbours(healpy.get_nside(values), gaps)

    def sums(whole: np.ndarray) -> np.ndarray:
        return np.where(around >= 0, whole[around], 0).sum(0)

    def curvature(inside: np.ndarray) -> np.ndarray:
        whole = np.zeros(len(kept))
        whole[gaps] = inside
        return (around >= 0).sum(0) * inside - sums(whole)

    filled = np.where(kept, values, 0.0)
    filled[gaps] = cg(LinearOperator((len(gaps),) * 2, curvature, dtype=float), sums(filled), rtol=1e-6)[0]
    return filled


def wiener_filter(values: np.ndarray, variances: np.ndarray, spectrum: np.ndarray) -> np.ndarray:
    """Return the best estimate of a sky whose spectrum is known, by conjugate gradients in harmonic space."""
    nside, lmax = healpy.get_nside(values), len(spectrum) - 1
    degrees, orders = healpy.Alm.getlm(lmax)
    twice = np.where(orders > 0, math.sqrt(2), 1)  # a mode with m > 0 stands for its conjugate too
    sizes, area = np.sqrt(spectrum)[degrees], healpy.nside2pixarea(nside)

    def to_map(modes: np.ndarray) -> np.ndarray:
        return healpy.alm2map(modes.view(complex) * sizes / twice, nside)

    def transposed(whole: np.ndarray) -> np.ndarray:
        return (healpy.map2alm(whole, lmax, iter=0) * sizes * twice / area).view(float)

    shape = (2 * len(degrees),) * 2
    curvature = LinearOperator(shape, lambda modes: modes + transposed(to_map(modes) / variances), dtype=float)
    diagonal = (1 + sizes**2 * np.mean(1 / variances) / area).repeat(2)
    scaling = LinearOperator(shape, lambda modes: modes / diagonal, dtype=float)
    return to_map(cg(curvature, transposed(values / variances), rtol=1e-5, M=scaling)[0])


def covariance_matrix(
    spectrum: np.ndarray, white: float, nside: int, rows: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """Return the covariance between two sets of RING pixels, each of which also has noise of the variance `white`."""
    one, other = (np.stack(healpy.pix2vec(nside, pixels), 1) for pixels in (rows, columns))
    angles, matrix = np.linspace(0, math.pi, 2000 * len(spectrum)), one @ other.T
    table = np.polynomial.legendre.legval(np.cos(angles), spectrum * (2 * np.arange(len(spectrum)) + 1) / (4 * math.pi))
    for row, pixel in zip(matrix, rows, strict=True):
        row[:] = np.interp(np.arccos(row.clip(-1, 1)), angles, table) + white * (columns == pixel)
    return matrix


def band_powers(powers: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return the mean over the modes from each edge up to the next."""
    modes = 2 * np.arange(edges[-1]) + 1
    return np.add.reduceat(powers[..., : edges[-1]] * modes, edges[:-1], -1) / np.add.reduceat(modes, edges[:-1])
