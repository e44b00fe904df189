"""A field among pandas, xarray, pyplot and pickle, and as the start of another fit."""

import copy
import pickle

import healpy as hp
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib import pyplot

from fasthp import InputError, fit_field
from fasthp.cli.fit import main as fit_command
from fasthp.field import load_field
from tests.fitting.test_pinned import healpix, latlon, waves


@pytest.fixture(scope="module")
def series():
    return fit_field(latlon(3).assign_attrs(units="K"))


@pytest.fixture(scope="module")
def coarse():
    return fit_field(healpix(32), nest=True, nside_grid=16, epochs=6, deterministic=True)


def test_a_field_says_what_it_is(series):
    assert all(part in repr(series) for part in ("fasthp.Field", "37 x 72", "3 steps", "unit K"))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda field: pickle.loads(pickle.dumps(field))])
def test_a_copy_gives_the_same_values(series, coarse, duplicate):
    for field, options in (series, {"time": 4}), (coarse, {}):
        other = duplicate(field)
        np.testing.assert_array_equal(other.render(8, **options), field.render(8, **options))
        assert other.summary == field.summary and other.model is not field.model


def test_data_arrays_broadcast_by_name(series):
    truth = latlon(3)
    found = series.sample(time=truth.time, lat=truth.lat[1:-1], lon=truth.lon)
    assert (found.name, found.units) == ("t", "K")
    xr.testing.assert_allclose(found.transpose(*truth.dims), truth[:, 1:-1], atol=1e-4)

    lon, lat = (xr.DataArray(values, {"city": ["a", "b"]}) for values in ([10, 20], [5, 50]))
    cities = series.sample(lon=lon, lat=lat, time=6)
    assert cities.sel(city="b").lat == 50
    assert cities.sel(city="b") == pytest.approx(float(truth.sel(lon=20, lat=50, time=6)), abs=1e-4)
    with pytest.raises(InputError, match="labels"):
        series.sample(lon=lon, lat=lat[::-1], time=6)


def test_variables_and_levels_are_named_too():
    cube = latlon() * xr.DataArray([1.0, 2.0], {"depth": [0.0, 10.0]})
    field = fit_field(xr.Dataset({"a": cube, "b": -cube}), field="all")
    found = field.sample(lon=xr.DataArray([10, 20], dims="n"), lat=30)
    assert found.dims == ("variable", "depth", "n")
    np.testing.assert_allclose(found.sel(variable="b", depth=10), -2 * latlon().sel(lon=[10, 20], lat=30), atol=1e-4)
    assert field.sample(lon=10, lat=30, at={"depth": xr.DataArray([2, 5], dims="z")}).dims == ("variable", "z")


def test_render_takes_another_maps_grid_and_times(series):
    like = latlon(3)[1:, ::-3, ::4]
    np.testing.assert_allclose(series.render(like=like, pixels="points"), like, atol=1e-4)
    assert series.to_xarray(like=like).t.lat.equals(like.lat)
    with pytest.raises(InputError, match="only one"):
        series.render(8, like=like)


def test_plot_draws_the_map(series):
    axes = series.plot(time=6)
    assert axes.figure is pyplot.gcf()
    assert axes.images[0].get_array().max() == pytest.approx(float(latlon(3)[1].max()), abs=1e-3)
    pyplot.close(axes.figure)


def test_a_data_frame_reads_like_its_csv_file(tmp_path):
    lon, lat = np.random.default_rng(0).uniform((0, 20), (40, 50), (200, 2)).T
    values = pd.array(waves(np.radians(90 - lat), np.radians(lon)), "Float64")
    values[3] = pd.NA
    frame = pd.DataFrame({"station": "x", "Longitude": lon, "Latitude": lat, "t": values})
    frame.to_csv(tmp_path / "points.csv", index=False)
    wanted = fit_field(tmp_path / "points.csv").sample(lon=lon, lat=lat)
    np.testing.assert_allclose(fit_field(frame).sample(lon=lon, lat=lat), wanted, atol=1e-4)
    indexed = frame.set_index(["Latitude", "Longitude"]).t
    np.testing.assert_allclose(fit_field(indexed).sample(lon=lon, lat=lat), wanted, atol=1e-4)
    for bad, words in (frame.drop(columns="Latitude"), "lon and lat"), (frame.assign(Latitude=95), "row 0"):
        with pytest.raises(InputError, match=words):
            fit_field(bad)


def test_a_fit_goes_on_from_a_model(coarse, tmp_path):
    hp.write_map(tmp_path / "sky.fits", healpix(32), nest=True, dtype="f4")
    coarse.save(tmp_path / "first")
    flags = [str(tmp_path / "sky.fits"), "--epochs=1", "--deterministic"]
    fit_command([*flags, f"--init={tmp_path / 'first'}", f"--output={tmp_path / 'more'}"])
    fresh = fit_field(healpix(32), nest=True, nside_grid=16, epochs=1)
    more, scratch = (np.std(field.render() - healpix(32)) for field in (load_field(tmp_path / "more"), fresh))
    assert more < 0.5 * scratch


def test_a_start_in_another_unit_is_as_good(coarse):
    before = coarse.render()
    same, scaled = (fit_field(unit * healpix(32), nest=True, init=coarse, epochs=1) for unit in (1, 1e-6))
    assert np.std(1e6 * scaled.render() - healpix(32)) < 1.2 * np.std(same.render() - healpix(32))
    np.testing.assert_array_equal(coarse.render(), before)


@pytest.mark.parametrize(
    ("data", "options", "words"),
    [
        (healpix(32), {"nest": True, "width": 8}, "leave out --width"),
        (np.stack([healpix(32)] * 2), {"nest": True}, "same fields"),
        (latlon(), {}, "other pixels"),
        (healpix(32), {"nest": True, "max_size": "4KB"}, "larger than --max-size"),
    ],
)
def test_a_start_that_does_not_suit_is_refused(coarse, data, options, words):
    with pytest.raises(InputError, match=words):
        fit_field(data, init=coarse, **options)
