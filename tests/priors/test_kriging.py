"""Covariances against healpy's harmonics, and blocks against one dense solve."""

import healpy as hp
import numpy as np
import pytest
import torch

from fasthp.priors.covariance import Covariance, Spectrum
from fasthp.priors.kriging import Data, descend, krige
from fasthp.priors.sites import Sites
from perf.skies import covariance_matrix
from tests.helpers import rms

CPU = torch.device("cpu")


@pytest.mark.parametrize("spin", [0, 1, 2])
def test_a_covariance_is_the_sum_over_its_modes(spin):
    nside, lmax = 2, 5
    powers = np.random.default_rng(spin).random((2 if spin else 1, lmax + 1)) * (np.arange(lmax + 1) >= spin)
    degrees, orders = hp.Alm.getlm(lmax)
    maps = []
    for row, mode, phase in np.ndindex(len(powers), len(degrees), 2):
        modes = np.zeros((len(powers), len(degrees)), complex)
        modes[row, mode] = np.sqrt(powers[row, degrees[mode]]) * (1j**phase * 0.5**0.5 if orders[mode] else 1 - phase)
        maps.append(np.ravel(hp.alm2map_spin(modes, nside, spin, lmax) if spin else hp.alm2map(modes[0], nside)))
    vectors = torch.tensor(np.stack(hp.pix2vec(nside, np.arange(48)), 1))[None]
    found = Covariance.of(Spectrum(powers, 0.0, spin), 0.5, CPU)(vectors, vectors)[0]
    expected, apart = np.transpose(maps) @ maps, np.tile(vectors[0] @ vectors[0].T > -0.99, (len(powers),) * 2)
    np.testing.assert_allclose(found.numpy()[apart], expected[apart], atol=1e-4)
    np.testing.assert_allclose(found, expected, atol=0.01)  # the table ends at the antipode


def test_blocks_come_near_to_one_dense_solve():
    nside, white, random = 8, 1e-3, np.random.default_rng(0)
    powers, spacing = (np.arange(20) + 2.0) ** -3, hp.nside2resol(nside)
    sites, pixels = Sites.at(*hp.pix2ang(nside, np.arange(768)), spacing)
    whole, gap = covariance_matrix(powers, white, nside, pixels, pixels), np.abs(sites.vectors[:, 0]) < 0.25
    values = np.linalg.cholesky(whole) @ random.standard_normal(768)
    weights = np.linalg.solve(whole[~gap][:, ~gap], whole[~gap][:, gap])
    mean, variance = values[~gap] @ weights, np.diag(whole[gap][:, gap] - whole[gap][:, ~gap] @ weights)

    given = torch.tensor(values[~gap])[:, None]
    problem = Covariance.of(Spectrum(powers[None], white), spacing, CPU), Data(sites[~gap], given[..., None], 0 * given)
    means, variances = krige(*problem, sites[gap], None, lambda: None)
    np.testing.assert_allclose(variances[:, 0], variance, rtol=0.08)
    for found in means, descend(*problem, sites[gap], None, lambda: None):
        assert rms((found[:, 0, 0].numpy() - mean) / np.sqrt(variance)) < 0.25
