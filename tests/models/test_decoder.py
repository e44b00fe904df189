"""The default model on a grid coarser than the data."""

import subprocess
import sys

import healpy as hp
import numpy as np
import pytest
import xarray as xr

from fasthp import fit_field, load_field
from tests.helpers import between_pixels, planck_like, rms


def test_the_main_job_on_the_simulated_sky(data_dir, tmp_path, device):
    script, path = data_dir.parent / "simulate_planck.py", tmp_path / "planck.fits"
    if not script.exists():
        pytest.skip("the simulator is not beside FASTHP_DATA")
    subprocess.run([sys.executable, script, path, "--nside", "128"], check=True)
    sky = hp.read_map(path, dtype=np.float64)
    (theta, phi), truth = between_pixels(hp.map2alm(sky, lmax=256), 128)
    fit_field(path, nside_grid=64, device=device).save(tmp_path / "model")
    field = load_field(tmp_path / "model", device)
    error = rms(field.render(nest=False) - sky)
    assert error < 3.5e-6 and rms(field.sample(theta=theta, phi=phi) - truth) < 3e-6
    assert (tmp_path / "model").stat().st_size < 0.2 * 4 * len(sky)
    assert (
        error
        < 1.05 * fit_field(path, nside_grid=64, precision="float32", device=device).summary.fields["I_STOKES"].rmse
    )
    assert (
        fit_field(path, nside_grid=64, holdout=0.2, epochs=8, device=device).summary.fields["I_STOKES"].holdout_rmse
        < 5e-6
    )
    field.model.weights.zero_()
    assert rms(field.render(nest=False) - sky) > 2 * error


@pytest.mark.parametrize(
    ("name", "settings", "limit"),
    [
        ("healpix/planck_857ghz_nside128.fits", {"nside_grid": 64}, 0.6 * 1.973),  # the errors of version 0.2.0
        ("latlon/era5_t850_0p25.nc", {"grid_rows": 361, "epochs": 10}, 0.6 * 0.1098),
        ("latlon/etopo5_to_1080x2160.nc", {"max_size": 333_492}, 75),
    ],
    ids=["dust", "t850", "relief"],
)
def test_real_maps(data_dir, tmp_path, name, settings, limit):
    field = fit_field(data_dir / name, **settings)
    field.save(tmp_path / "model")
    (score,) = field.summary.fields.values()
    assert score.rmse < limit and (tmp_path / "model").stat().st_size <= settings.get("max_size", np.inf)


@pytest.mark.parametrize("settings", [{}, {"features": 3, "width": 40, "depth": 3}, {"precision": "int5"}], ids=str)
def test_it_beats_healpy_on_the_whole_map_between_pixels(device, settings):
    sky, alm = planck_like(32)
    (theta, phi), truth = between_pixels(alm, 32)
    found = fit_field(sky, nest=False, nside_grid=16, device=device, **settings).sample(theta=theta, phi=phi)
    assert rms(found - truth) < rms(hp.get_interp_val(sky, theta, phi) - truth)


def test_a_faint_region_is_as_good_as_it_is_without_a_bright_one(device):
    sky, z = planck_like(32)[0], hp.pix2vec(32, np.arange(12 * 32**2))[2]
    plain, beside_bright = (
        rms(
            (fit_field(sky * np.where(z > 0.3, gain, 1), nest=False, nside_grid=16, device=device).render() - sky)[
                z < -0.3
            ]
        )
        for gain in (1, 1e4)
    )
    assert beside_bright < 1.3 * plain


def test_hidden_pixels_and_the_rim_of_a_mask(device):
    sky, z = planck_like(32)[0], hp.pix2vec(32, np.arange(12 * 32**2))[2]
    whole = fit_field(sky, nest=False, nside_grid=16, device=device).summary.fields["MAP"].rmse
    field = fit_field(sky, nest=False, nside_grid=16, mask=np.abs(z) > 0.2, holdout=0.2, device=device)
    score = field.summary.fields["MAP"]
    assert score.rmse < 1.2 * whole and score.holdout_rmse < 0.6 * score.baseline_rmse
    assert np.abs(field.render(fill_gaps=True)).max() < 1.2 * np.abs(sky).max()


@pytest.mark.parametrize("grid", [{"grid_rows": 30}, {"grid_rows": 9}, {"nside_grid": 8}, {"max_size": "9KB"}], ids=str)
@pytest.mark.parametrize("lats", [np.arange(-88.5, 90, 3), np.linspace(20, 50, 60)], ids=["cells", "regional"])
def test_rough_and_flat_maps_are_stable(grid, lats):
    rng = np.random.default_rng(0)
    showers = rng.lognormal(0, 2, (60, 120)) * (rng.random((60, 120)) < 0.3) * (np.arange(120) > 40)
    data = xr.DataArray(showers, {"lat": lats, "lon": 7 + np.arange(120) * abs(lats[1] - lats[0])}, name="rain")
    field = fit_field(data, device="cpu", **grid)
    assert field.summary.fields["rain"].rmse < 1.02 * float(data.weighted(np.cos(np.radians(data.lat))).std())
    assert np.abs(field.render(nside=32, fill_gaps=True)).max() < 2 * showers.max()


@pytest.mark.parametrize("bits", range(2, 9))
def test_each_bit_halves_the_rounding_error_however_faint_a_region_is(bits, tmp_path):
    z = hp.pix2vec(32, np.arange(12 * 32**2))[2]
    sky = np.random.default_rng(0).standard_normal(len(z)) * np.where(z > 0.5, 1000, 1)
    field = fit_field(sky, nest=False, precision=f"int{bits}")
    field.save(tmp_path / "model")
    np.testing.assert_array_equal(load_field(tmp_path / "model").render(), field.render())
    assert rms((field.render() - sky)[z < -0.3]) < 1.8 / 2**bits
    assert (tmp_path / "model").stat().st_size < len(sky) * (bits + 0.9) / 8 + 2000
