"""Deep gaps, and patches of a fine sky."""

import healpy as hp
import numpy as np
import pytest
import torch
import xarray as xr
from scipy.spatial import KDTree

from fasthp import fit_field
from fasthp.priors.gaps import DEEP_STEPS, first_guess
from fasthp.priors.smoothness import Prior, Smoother
from fasthp.sphere.levels import EquirectLevels
from tests.helpers import rms


def test_the_solver_converges_in_a_void_of_half_the_sphere():
    """Its answer is known: values that are linear in the row, and a wave that dies away, are harmonic on a lattice."""
    level, (rows, columns) = EquirectLevels.whole_sphere(401), np.indices((399, 800))
    decay = np.arccosh(2 - np.cos(2 * np.pi / 800))
    image = rows / 300 + np.cos(2 * np.pi * columns / 800) * np.exp(-decay * rows)
    truth = torch.tensor(np.r_[0, image.ravel(), 0], dtype=torch.float32)
    known = torch.tensor(np.r_[True, ((rows < 30) | (rows > 350)).ravel(), True])
    start = first_guess(level, truth.where(known, 0.0), known, 0.0, lambda: None)
    solved = Smoother(level.rings[0], truth.device).fill(start, ~known, Prior(1), DEEP_STEPS)
    assert (solved - truth).abs().max() < 0.01


def test_the_filled_sea_is_nearer_to_levitus_than_the_nearest_neighbour(data_dir):
    sst = xr.load_dataset(data_dir / "latlon/coads_monthly.nc", decode_times=False).SST
    filled = fit_field(data_dir / "latlon/coads_monthly.nc", field="SST").render(fill_gaps=True)
    lon, lat = np.meshgrid(sst.COADSX, sst.COADSY)
    places, nearest = hp.ang2vec(lon.ravel(), lat.ravel(), lonlat=True), []
    for month in sst.values.reshape(12, -1):
        known = ~np.isnan(month)
        nearest.append(month[known][KDTree(places[known]).query(places)[1]])
    surface = xr.load_dataset(data_dir / "latlon/levitus_ocean_20depths.nc", decode_times=False).TEMP[0]
    truth = surface.interp(dict(zip(surface.dims, (sst.COADSY.values, sst.COADSX.values), strict=True))).values
    truth[~sst.isnull().any("TIME").values] = np.nan
    weights = np.sqrt(np.cos(np.radians(lat)))
    errors = [rms((np.mean(months, 0).reshape(truth.shape) - truth) * weights) for months in (filled, nearest)]
    assert errors[0] < errors[1] and filled[6, sst.COADSY.values < -70].max() < 5


@pytest.mark.parametrize("centres", [[(30, 50), (200, -50)], [(30, 5), (200, 5)]], ids=["apart", "on the same rings"])
def test_patches_of_a_fine_sky_keep_their_grid_in_little_memory(centres, tmp_path):
    from astropy.io import fits

    discs = [hp.query_disc(8192, hp.ang2vec(*centre, lonlat=True), np.radians(0.1), nest=True) for centre in centres]
    pixels = np.sort(np.concatenate(discs))
    values = np.random.default_rng(0).standard_normal(len(pixels), "f4")
    table = fits.BinTableHDU.from_columns(
        [fits.Column("PIXEL", "K", array=pixels), fits.Column("T", "E", array=values)]
    )
    table.header.update(PIXTYPE="HEALPIX", ORDERING="NESTED", NSIDE=8192, INDXSCHM="EXPLICIT")
    table.writeto(tmp_path / "patches.fits")
    field = fit_field(tmp_path / "patches.fits")
    theta, phi = hp.pix2ang(8192, pixels, nest=True)
    np.testing.assert_allclose(field.sample(theta=theta, phi=phi), values, atol=1e-4)
    assert field.summary.nside_grid == 8192 and field.parameters < 3e6
