"""Default fits against the classical methods, on data that they never saw."""

import healpy as hp
import numpy as np
import pytest
import xarray as xr
from scipy.ndimage import map_coordinates

from fasthp import InputError, fit_field, load_field
from fasthp.cli.demo import simulate_sky
from perf.accuracy import Case, open_case
from tests.helpers import rms


def write_iqu(path, maps, **cards):
    names = ["I_STOKES", "Q_STOKES", "U_STOKES"]
    hp.write_map(path, maps, column_names=names, dtype=np.float32, extra_header=list(cards.items()), overwrite=True)


@pytest.mark.parametrize(("nside", "noise", "limit"), [(32, 0, 0.3), (32, 40, 1), (256, 0, 0.3)])
def test_hidden_pixels_beat_the_neighbour_mean(nside, noise, limit, device):
    sky = simulate_sky(nside, 0) + noise * np.random.default_rng(0).standard_normal(12 * nside**2)
    score = fit_field(sky, nest=True, holdout=0.2, device=device).summary.fields["MAP"]
    assert score.holdout_rmse < limit * score.baseline_rmse and score.rmse < 1e-3


@pytest.mark.parametrize(("nside", "factor"), [(32, 2), (16, 4), (12, 3)])
def test_upsampling_keeps_the_means_and_beats_bilinear(nside, factor, device, tmp_path):
    fine = nside * factor
    theta, phi = hp.pix2ang(fine, np.arange(12 * fine**2))
    truth = hp.alm2map(hp.map2alm(hp.reorder(simulate_sky(16, 0), n2r=True)), fine)
    parents = hp.ang2pix(nside, theta, phi)
    coarse = np.bincount(parents, truth) / factor**2
    fit_field(coarse, nest=False, upsample=factor, device=device).save(tmp_path / "model")
    field = load_field(tmp_path / "model", device)
    found = field.render(fine)
    assert rms(found - truth) < 0.4 * rms(hp.get_interp_val(coarse, theta, phi) - truth)
    np.testing.assert_allclose(np.bincount(parents, found) / factor**2, coarse, atol=2e-3)
    np.testing.assert_allclose(field.render(), coarse, atol=2e-3)


def test_latlon_cells_are_means_only_where_the_file_says_so():
    lat, lon = np.arange(-89, 90, 2.0), np.arange(1, 360, 2.0)
    truth = np.cos(np.radians(lat))[:, None] ** 2 * np.sin(np.radians(12 * lon + 9 * lat[:, None]))
    coarse = xr.DataArray(truth, {"lat": lat, "lon": lon}, name="v").coarsen(lat=2, lon=2).mean()
    as_means = fit_field(coarse.assign_attrs(cell_methods="area: mean"), upsample=2).render(shape=truth.shape)
    as_points = fit_field(coarse, upsample=2)
    np.testing.assert_allclose(as_means.reshape(45, 2, 90, 2).mean((1, 3)), coarse, atol=1e-4)
    np.testing.assert_allclose(
        as_points.sample(lon=coarse.lon.values, lat=coarse.lat.values[:, None]), coarse, atol=1e-4
    )
    assert rms(as_means - truth) < 0.3 * rms(as_points.render(shape=truth.shape) - truth)


@pytest.mark.parametrize("kind", ["smooth", "front"])
def test_latlon_points_beat_a_cubic_spline(kind):
    lat, lon = np.linspace(90, -90, 181), np.arange(360.0)
    y, x = np.radians(lat)[:, None], np.radians(lon)
    truth = np.cos(y) ** 4 * np.sin(14 * x + 11 * y) if kind == "smooth" else np.tanh(25 * (y - 0.5 * np.sin(3 * x)))
    coarse = xr.DataArray(truth, {"lat": lat, "lon": lon}, name="v")[::2, ::2]
    rows, columns = np.mgrid[:181, :360] / 2
    spline = map_coordinates(np.pad(coarse, ((0, 0), (20, 20)), "wrap"), [rows, columns + 20], order=3, mode="mirror")
    assert rms(fit_field(coarse, upsample=2).render(shape=truth.shape) - truth) < rms(spline - truth)


def test_large_holes_stay_sane_and_positive_maps_positive(sky, device):
    hole = np.abs(hp.pix2vec(32, np.arange(len(sky)), nest=True)[2]) < 0.35
    filled = fit_field(np.where(hole, np.nan, sky), nest=True, device=device).render(fill_gaps=True)
    np.testing.assert_allclose(filled[~hole], sky[~hole], atol=1e-3)
    assert rms((filled - sky)[hole]) < rms(sky[hole] - sky[~hole].mean())
    sources = np.exp(sky / 30.0)
    for settings in {"holdout": 0.3}, {"upsample": 2}:
        field = fit_field(sources, nest=True, device=device, **settings)
        assert field.render(32 * settings.get("upsample", 1)).min() > -1e-5 * sources.std()


@pytest.mark.parametrize("convention", ["COSMO", "IAU"])
def test_q_and_u_are_as_good_as_t_at_the_poles_and_gain_no_b(tmp_path, convention):
    np.random.seed(0)
    ell, sign = np.arange(49), [[1], [1], [-1 if convention == "IAU" else 1]]
    e_modes = hp.synalm((ell > 1) / (ell + 3.0) ** 3)
    coarse, truth = (hp.alm2map([e_modes, e_modes, 0 * e_modes], nside) for nside in (32, 128))
    write_iqu(tmp_path / "iqu.fits", coarse * sign, POLCCONV=convention)
    field = fit_field(tmp_path / "iqu.fits", field=[0, 1, 2], device="cpu")
    np.testing.assert_allclose(field.render() * sign, coarse, atol=1e-5)
    errors = field.render(128) * sign - truth
    errors /= truth.std(1, keepdims=True)
    polar = np.abs(hp.pix2vec(128, np.arange(12 * 128**2))[2]) > np.cos(np.radians(10))
    assert rms(errors[1:, polar]) < min(rms(errors[0, polar]), 0.005)
    b_map = hp.alm2map(hp.map2alm(field.render(128) * sign, lmax=48)[2], 128)
    assert rms(b_map[polar]) < 0.02 * rms(truth[1:])


def test_winds_cross_the_pole_even_where_its_row_is_constant():
    lat, lon = np.linspace(90, -90, 37), np.arange(0, 360, 5.0)

    def winds(lat, lon):  # a rigid turn about an axis in the equator
        return np.stack(
            np.broadcast_arrays(np.sin(np.radians(lat)) * np.cos(np.radians(lon)), -np.sin(np.radians(lon)))
        )

    u, v = winds(lat[:, None], lon)
    u[0], v[0] = 0.1, 0.2
    data = xr.Dataset({"u10": (("lat", "lon"), u), "v10": (("lat", "lon"), v)}, {"lat": lat, "lon": lon})
    field = fit_field(data, field=["u10", "v10"], grid_rows=25, device="cpu")
    near = np.array([[90], [89], [-89], [-90]])
    np.testing.assert_allclose(field.sample(lon=lon, lat=near), winds(near, lon), atol=0.02)
    errors, areas = (field.render() - [u, v]) ** 2, -np.diff(np.sin(np.radians(np.r_[90, lat[1:] + 2.5, -90])))
    expected = np.sqrt(np.average(errors.mean(2), 1, areas))
    np.testing.assert_allclose([score.rmse for score in field.summary.fields.values()], expected, rtol=0.2)


def test_a_pair_with_different_gaps_loses_no_pixel(tmp_path):
    maps = np.random.default_rng(0).standard_normal((3, 768))
    maps[1, :100] = np.nan
    write_iqu(tmp_path / "iqu.fits", maps)
    np.testing.assert_allclose(fit_field(tmp_path / "iqu.fits", field=[0, 1, 2]).render(), maps, atol=1e-4)


def test_upsampling_needs_a_matching_grid(sky):
    for wrong in {"model": "equirect"}, {"nside_grid": 32}, {"upsample": 0}:
        with pytest.raises(InputError):
            fit_field(sky, nest=True, **{"upsample": 2} | wrong)


@pytest.mark.parametrize(
    ("name", "limits"),
    [
        ("SMICA", {"hidden": 0.6, "x2": 0.87, "x4": 0.95}),
        ("dust", {"hidden": 0.6, "x2": 0.87, "x4": 0.95}),
        ("z500", {"x2": 1, "x4": 1}),
        ("pressure", {"time": 0.9}),
    ],
)
def test_real_maps(data_dir, name, limits):
    case: Case = open_case(name, data_dir)
    for task, limit in limits.items():
        trial = case.trial(task)
        assert trial.score(trial.fit()) < limit * min(trial.classical().values())
