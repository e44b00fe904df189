"""Reduced and curvilinear grids from end to end, against closed forms, Gauss's quadrature, ecCodes and netCDF4."""

from dataclasses import replace
from functools import cache

import healpy as hp
import netCDF4
import numpy as np
import pytest
import torch
import xarray as xr

from fasthp import InputError, fit_field, load_field
from fasthp.__main__ import main
from fasthp.fitting.fit import fit_source
from fasthp.fitting.settings import Settings
from fasthp.io.masks import apply_mask
from fasthp.io.picture import draw_map
from fasthp.io.source import MapInfo, Series, Times, read_whole
from fasthp.sphere.grids import Curvilinear, Healpix, LatLon, Reduced
from tests.helpers import rms
from tests.native_grids import (
    degrees,
    held,
    octahedral,
    rotated,
    rotated_dataset,
    smooth,
    stereographic,
    tripolar,
    unrotated,
)
from tests.test_docs import run_examples

GRIDS = {
    "octahedral": octahedral(16),
    "rotated": rotated(),
    "stereographic": stereographic(),
    "tripolar": tripolar(repeated=2),
}
RANDOM = np.random.default_rng(0)
LAT, LON = np.degrees(np.arcsin(RANDOM.uniform(0.5, 1, 3000))), RANDOM.uniform(-180, 180, 3000)


def sampled(grid, east=0.0):
    lat, lon = degrees(grid)
    return smooth(lat, lon - east).astype("f4")


def fit(source, **settings):
    return fit_source(source, Settings(device="cpu", **settings))


@cache
def fitted(name):
    return fit(held(GRIDS[name], t=sampled(GRIDS[name])))


def reloaded(field, folder):
    field.save(folder / "model")
    return load_field(folder / "model", "cpu")


def in_lake(lat, lon):
    return (np.abs(lat - 55) < 5) & (np.abs((lon + 180) % 360 - 200) < 10)


@pytest.mark.parametrize("name", GRIDS)
def test_a_saved_field_is_exact_at_its_points_and_smooth_between(name, tmp_path):
    grid, field = GRIDS[name], reloaded(fitted(name), tmp_path)
    (lat, lon), values = degrees(grid), sampled(grid)
    assert field.info.grid == grid
    np.testing.assert_array_equal(field.render(), values.reshape(grid.shape))
    np.testing.assert_allclose(field.sample(lon=lon.astype("f4"), lat=lat.astype("f4")), values, atol=2e-6)
    errors = field.sample(lon=LON, lat=LAT) - smooth(LAT, LON)
    assert np.isfinite(errors).sum() > 300 and rms(errors) < 0.003 and np.nanmax(np.abs(errors)) < 0.04


def test_a_regional_field_ends_half_a_cell_beyond_its_outer_points():
    rlat, rlon = RANDOM.uniform(-25, 25, (2, 4000))
    beyond = np.maximum(np.abs(rlat) - 18, np.abs(rlon) - 20)
    lat, lon = unrotated(rlat, rlon)
    values, field = fitted("rotated").sample(lon=lon, lat=lat), fitted("rotated")
    assert np.isfinite(values[beyond < 0]).all() and np.isnan(values[beyond > 0.03]).all()
    assert np.isnan(field.sample(lon=[151, -162, 18], lat=[-34, -50.75, -90])).all()
    filled = field.sample(lon=[151, 18], lat=[-34, -90], fill_gaps=True)
    assert (filled >= np.nanmin(values) - 0.05).all() and (filled <= np.nanmax(values) + 0.05).all()


@pytest.mark.parametrize("made_up", [np.nan, 0.0, -1.0])
def test_a_block_that_an_ocean_model_left_out_lies_outside(made_up):
    grid = GRIDS["rotated"]
    lats, lons, values = grid.lats.copy(), grid.lons.copy(), sampled(grid).reshape(grid.shape)
    lats[10:20, 10:20], lons[10:20, 10:20], values[10:20, 10:20] = made_up, made_up, np.nan
    field = fit(held(Curvilinear(lats, lons), t=values))
    np.testing.assert_allclose(field.sample(lon=grid.lons, lat=grid.lats), values, atol=2e-6)
    assert np.isnan(field.sample(lon=[0, -1], lat=[0, -1])).all()


def test_levels_and_winds_keep_their_grid():
    data = rotated_dataset()
    levels = xr.DataArray([1000.0, 500], dims="level", attrs={"units": "hPa"})
    wind = (data.t * levels / 100).assign_coords(level=levels).assign_attrs(grid_mapping="pole")
    data = data.assign(u=wind.assign_attrs(standard_name="eastward_wind"))
    data = data.assign(v=wind.copy(data=5 - wind.values).assign_attrs(standard_name="northward_wind"))
    field = fit_field(data, field=["u", "v"], device="cpu")
    back, (lat, lon) = field.to_xarray(), unrotated(-5.5, 3.5)
    for name in "uv":
        np.testing.assert_allclose(back[name].transpose(*wind.dims), data[name], atol=1e-4)
    u = 5 * smooth(lat, lon)
    assert field.sample(lon=lon, lat=lat, at={"level": 500}) == pytest.approx([u, 5 - u], abs=0.01)


@pytest.mark.parametrize("name", ["stereographic", "tripolar"])
def test_a_pole_and_a_fold_leave_no_seam(name):
    lon, lat = np.meshgrid(np.arange(0, 360, 7.5), np.linspace(66, 90, 49))
    np.testing.assert_allclose(fitted(name).sample(lon=lon, lat=lat), smooth(lat, lon), atol=0.02)


@pytest.mark.parametrize("name", ["octahedral", "rotated"])
def test_slopes_are_those_of_the_closed_form(name):
    lat, lon = unrotated(*RANDOM.uniform(-14, 14, (2, 50)))
    places = torch.tensor(np.stack([lat, lon]), requires_grad=True)
    (slopes,) = torch.autograd.grad(fitted(name).sample(lat=places[0], lon=places[1]).sum(), places)
    expected = (np.stack([smooth(lat + 1e-6, lon), smooth(lat, lon + 1e-6)]) - smooth(lat, lon)) / 1e-6
    assert rms(slopes.numpy() - expected) < 0.05 * rms(expected)


@pytest.mark.parametrize("name", ["octahedral", "rotated"])
def test_a_mask_on_another_grid_hides_points_and_the_gap_can_be_filled(name):
    grid, masks = GRIDS[name], LatLon.cell_centred(180, 360)
    source = apply_mask(held(grid, t=sampled(grid)), held(masks, sea=1.0 - in_lake(*degrees(masks))))
    field, (lat, lon) = fit(source, holdout=0.1), degrees(grid)
    missing = np.isnan(field.render().ravel())
    assert missing[in_lake(lat, lon)].all() and missing.sum() < 3 * in_lake(lat, lon).sum()
    assert np.isnan(field.sample(lon=20, lat=55))
    assert field.sample(lon=20, lat=55, fill_gaps=True) == pytest.approx(smooth(55, 20), abs=0.03)
    score = field.summary.fields["t"]
    assert score.holdout_rmse < 0.5 * score.baseline_rmse


def test_a_curvilinear_mask_hides_all_that_lies_outside_it():
    sky = held(Healpix(16), t=np.ones(3072))
    kept = np.isfinite(read_whole(apply_mask(sky, held(GRIDS["rotated"], sea=np.ones((36, 40))))))
    assert kept.mean() == pytest.approx(np.sin(np.radians(18)) * 40 / 360, rel=0.05)


@pytest.mark.parametrize("name", ["octahedral", "rotated"])
@pytest.mark.parametrize(
    ("settings", "most"),
    [({"upsample": 2}, 0.003), ({"upsample": 2, "pixels": "means"}, 0.008), ({"grid_rows": 20, "epochs": 1}, 0.04)],
    ids=str,
)
def test_finer_and_coarser_models(name, settings, most, tmp_path):
    field = reloaded(fit(held(GRIDS[name], t=sampled(GRIDS[name])), **settings), tmp_path)
    values = field.sample(lon=LON, lat=LAT)
    assert rms(values - smooth(LAT, LON)) < most
    np.testing.assert_array_equal(np.isnan(values), np.isnan(fitted(name).sample(lon=LON, lat=LAT)))


@pytest.mark.parametrize("name", ["octahedral", "rotated"])
def test_a_series_follows_its_motion(name, tmp_path):
    steps = [held(GRIDS[name], t=sampled(GRIDS[name], 8 * step)) for step in range(2)]
    series = Series(replace(steps[0].info, times=Times((0.0, 1.0))), steps[0].tiles, steps.__getitem__)
    field = reloaded(fit(series), tmp_path)
    np.testing.assert_array_equal(field.render(time=1).ravel(), sampled(GRIDS[name], 8))
    assert rms(field.sample(lon=LON, lat=LAT, time=0.5) - smooth(LAT, LON - 4)) < 0.02


def test_a_size_limit_holds_where_the_coordinates_alone_would_pass_it(tmp_path):
    grid = rotated(90, 100, 0.4)
    field = reloaded(fit(held(grid, t=sampled(grid)), max_size="20KB"), tmp_path)
    assert (tmp_path / "model").stat().st_size <= 20_000
    assert np.abs(field.info.grid.lats - grid.lats).max() < 0.004
    np.testing.assert_allclose(field.render().ravel(), sampled(grid), atol=0.003)


def gauss_mean(counts, values):
    return np.repeat(np.polynomial.legendre.leggauss(len(counts))[1] / counts / 2, counts) @ values


def regular_mean(values):
    return -np.diff(np.cos(np.linspace(0, np.pi, len(values) + 1))) / 2 @ values.mean(1, dtype="f8")


def test_rain_keeps_its_total_and_its_sign_on_coarser_grids():
    grid = GRIDS["octahedral"]
    rain = (np.maximum(sampled(grid), 0) * RANDOM.exponential(size=grid.size) ** 3).astype("f4")
    field, total = fit(held(grid, tp=rain)), gauss_mean(grid.counts, rain)
    sky, regular = field.render(4), field.render(shape=(9, 20))
    assert [sky.mean(dtype="f8"), regular_mean(regular)] == pytest.approx([total] * 2, rel=1e-6)
    assert min(sky.min(), regular.min()) == 0


@pytest.mark.parametrize("name", ["octahedral", "rotated"])
def test_counts_keep_their_sum(name):
    counts = RANDOM.poisson(3, GRIDS[name].size).astype("f4")
    field = fit(held(GRIDS[name], n=counts), extensive=True)
    assert np.nansum(field.render(8), dtype="f8") == pytest.approx(counts.sum(), rel=1e-6)


def test_the_tigge_rain_is_where_eccodes_puts_it_and_keeps_its_total(data_dir):
    import eccodes

    path = data_dir / "latlon/ecmwf_tigge_reduced_gaussian.grib"
    with eccodes.FileReader(str(path)) as messages:
        message = next(message for message in messages if message["shortName"] == "tp")
        rain, lat, lon, counts = (message.get_array(key) for key in ("values", "latitudes", "longitudes", "pl"))
    field = fit_field(path, field="tp", device="cpu")
    np.testing.assert_allclose(field.render().ravel(), rain, rtol=1e-7, atol=1e-12)
    np.testing.assert_allclose(field.sample(lon=lon, lat=lat).ravel(), rain, atol=1e-3)
    means = field.render(32).mean(dtype="f8"), regular_mean(field.render(shape=(90, 180)).squeeze())
    assert means == pytest.approx([gauss_mean(counts, rain)] * 2, rel=1e-7)


@pytest.mark.parametrize("name", GRIDS)
def test_a_sky_is_rendered_on_a_native_grid(name):
    lon, lat = hp.pix2ang(32, np.arange(12288), nest=True, lonlat=True)
    field = fit(held(Healpix(32), t=smooth(lat, lon)))
    for pixels, most in ("points", 0.003), ("means", 0.05):
        np.testing.assert_allclose(read_whole(field.on(GRIDS[name], pixels=pixels))[0], sampled(GRIDS[name]), atol=most)


def test_a_rotated_file_comes_back_on_its_own_grid(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rotated_dataset().to_netcdf("in.nc")
    main(["fit", "in.nc", "-o", "model", "--device", "cpu"])
    main(["render", "model", "-o", "out.nc", "--device", "cpu"])
    with netCDF4.Dataset("in.nc") as given, netCDF4.Dataset("out.nc") as back:
        assert back["t"].dimensions == ("rlat", "rlon") and back["t"].grid_mapping == "pole"
        assert back["pole"].grid_north_pole_latitude == 39.25
        for name in "t", "rlat", "rlon":
            np.testing.assert_array_equal(back[name][:].filled(np.nan), given[name][:].filled(np.nan))


@pytest.mark.parametrize("name", ["octahedral", "rotated"])
def test_a_picture_shows_each_value_in_its_place(name):
    (image,) = draw_map(fitted(name).as_source()).axes[0].images
    dots, (west, east, south, north) = image.get_array()[::10, ::10], image.get_extent()
    lon, lat = np.meshgrid(np.linspace(west, east, dots.shape[1], False), np.linspace(north, south, len(dots), False))
    assert np.abs(dots - smooth(lat, lon)).mean() < 0.1 and dots.mask.any() == (name == "rotated")


def test_the_manuals_example(pytestconfig):
    names = run_examples(pytestconfig.rootpath / "docs/native-grids.md")
    assert names["berlin"] == pytest.approx(279, abs=1e-3) and np.isnan(names["sydney"])


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_coordinates_are_stored_bit_for_bit(dtype):
    lats, lons = (part.astype(dtype) for part in (GRIDS["stereographic"].lats, GRIDS["stereographic"].lons))
    lats[:5, :7] = lons[:5, :7] = np.nan
    grid = MapInfo.from_json(held(Curvilinear(lats, lons), t=lats).info.to_json()).grid
    assert (grid.lats.tobytes(), grid.lons.tobytes()) == (lats.tobytes(), lons.tobytes())


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Reduced((45.0, -45.0), (8, 0)), "a point or more"),
        (lambda: Curvilinear(np.full((3, 3), 95.0), np.zeros((3, 3))), "between -90 and 90"),
        (lambda: Curvilinear(np.zeros((3, 3)), np.zeros((3, 4))), "one 2-D shape"),
        (lambda: Curvilinear(np.zeros((3, 3)), np.zeros((3, 3))).mesh, "span no area"),
    ],
)
def test_impossible_grids_are_refused(make, words):
    with pytest.raises(InputError, match=words):
        make()
