"""The default model on a map's own grid, between its pixels."""

import healpy as hp
import numpy as np
import pytest
import torch
import xarray as xr
from scipy.ndimage import map_coordinates

from fasthp import InputError, fit_field, load_field
from tests.helpers import between_pixels, planck_like, rms


def on_lattice(image):
    rows, columns = image.shape
    return xr.DataArray(image, {"lat": np.linspace(90, -90, rows), "lon": np.arange(columns) * 360 / columns}, name="v")


def random_directions(count):
    z, turns = np.random.default_rng(0).random((2, count))
    return np.arccos(2 * z - 1), 2 * np.pi * turns


def test_it_has_a_tenth_of_healpys_error_and_the_size_of_its_data(device, tmp_path):
    sky, alm = planck_like(64)
    fit_field(sky.astype("f4"), nest=False, device=device).save(tmp_path / "model")
    field, ((theta, phi), truth) = load_field(tmp_path / "model", device), between_pixels(alm, 64)
    assert rms(field.sample(theta=theta, phi=phi) - truth) < 0.1 * rms(hp.get_interp_val(sky, theta, phi) - truth)
    theta, phi = hp.pix2ang(64, np.arange(len(sky)))
    np.testing.assert_allclose(field.sample(theta=theta, phi=phi), sky, atol=3e-6 * sky.std())
    assert (tmp_path / "model").stat().st_size < 1.02 * 4 * len(sky)


def test_smica_has_a_fifth_of_healpys_error(data_dir):
    path = data_dir / "healpix/planck_smica_nside128.fits"
    sky = hp.read_map(path, dtype=np.float64)
    (theta, phi), truth = between_pixels(hp.map2alm(sky), 128)
    assert rms(fit_field(path).sample(theta=theta, phi=phi) - truth) < 0.2 * rms(
        hp.get_interp_val(sky, theta, phi) - truth
    )


def test_gradients_are_right_and_continuous(device):
    sky, alm = planck_like(64)
    field, (_, *truth) = fit_field(sky, nest=False, device=device), hp.alm2map_der1(alm, 57)

    def gradients(theta, phi):
        angles = [torch.tensor(angle, requires_grad=True) for angle in (theta, phi)]
        south, east = torch.autograd.grad(field.sample(theta=angles[0], phi=angles[1]).sum(), angles)
        return np.stack([south, east.numpy() / np.sin(theta)])

    assert rms(gradients(*hp.pix2ang(57, np.arange(12 * 57**2))) - truth) < 0.05 * rms(truth)
    theta, phi = hp.pix2ang(64, np.arange(40, len(sky) - 40, 7))  # every edge of a cell runs through these
    assert np.abs(gradients(theta + 1e-8, phi + 1e-8) - gradients(theta - 1e-8, phi - 1e-8)).max() < 0.04 * rms(truth)


@pytest.mark.parametrize("feature", ["source", "edge", "gap"])
def test_it_does_not_ring(feature, device):
    x, _, z = hp.pix2vec(32, np.arange(12 * 32**2))
    bright = np.arange(len(x)) % 997 == 5 if feature == "source" else x + 0.3 * z > 0.2
    sky = 1 + 0.1 * z + np.where(bright, np.nan if feature == "gap" else 1e4, 0)
    theta, phi = random_directions(200_000)
    found = fit_field(sky, nest=False, device=device).sample(theta=theta, phi=phi)
    faint = ~bright[hp.get_interp_weights(32, theta, phi)[0]].any(0)
    assert np.abs(found - 1 - 0.1 * np.cos(theta))[faint].max() < 0.1  # 1e-5 of the feature
    assert np.nanmin(sky) - 1e-3 < np.nanmin(found) and np.nanmax(found) < np.nanmax(sky) + 1e-2


def share_of_bilinears_error(image, factor):
    """Give it every so many points, and score on all."""
    image = image[: (len(image) - 1) // factor * factor + 1]
    coarse, (rows, columns) = image[::factor, ::factor], np.indices(image.shape) / factor
    found = fit_field(on_lattice(coarse)).render(shape=image.shape)
    bilinear = map_coordinates(coarse, [rows, columns], order=1, mode="grid-wrap")
    return rms((found - image)[2 * factor : -2 * factor]) / rms((bilinear - image)[2 * factor : -2 * factor])


@pytest.mark.parametrize("factor", [2, 3, 4])
def test_white_noise_is_no_worse_than_bilinear(factor):
    assert share_of_bilinears_error(np.random.default_rng(0).standard_normal((181, 360)), factor) < 1


@pytest.mark.filterwarnings("ignore:Object at")
@pytest.mark.parametrize("factor", [2, 3, 4])
def test_relief_and_rain_are_no_worse_than_bilinear(data_dir, factor):
    (relief,) = xr.load_dataset(data_dir / "latlon/etopo5_to_1080x2160.nc").data_vars.values()
    rain = xr.open_zarr(data_dir / "latlon/era5_surface_24steps_1deg.zarr", consolidated=False).tp[1::3]
    assert share_of_bilinears_error(relief.values, factor) < 1
    assert np.mean([share_of_bilinears_error(step, factor) for step in rain.values]) < 1


def test_pixels_says_what_upsampling_keeps():
    sky, alm = planck_like(16)
    means, points = (fit_field(sky, nest=False, upsample=3, pixels=kind).render(48) for kind in ("means", "points"))
    np.testing.assert_allclose(
        np.bincount(hp.ang2pix(16, *hp.pix2ang(48, np.arange(len(means)))), means) / 9, sky, atol=1e-3
    )
    np.testing.assert_allclose(points[hp.ang2pix(48, *hp.pix2ang(16, np.arange(len(sky))))], sky, atol=1e-3)
    assert rms(points - hp.alm2map(alm, 48)) < 0.5 * rms(means - hp.alm2map(alm, 48))

    axes = {"lat": np.arange(-85, 90, 10.0), "lon": np.arange(5, 360, 10.0)}
    cells = xr.DataArray(np.random.default_rng(0).random((18, 36)), axes, name="v")
    field = fit_field(cells, upsample=2, pixels="means")
    np.testing.assert_allclose(field.render(shape=(36, 72)).reshape(18, 2, 36, 2).mean((1, 3)), cells, atol=1e-4)
    xr.testing.assert_allclose(field.to_xarray()["v"], cells, atol=1e-5)
    with pytest.raises(InputError, match="points, means"):
        fit_field(cells, pixels="cells")
