"""The app only calls the library: its fits, figures and frames are the library's."""

import shlex

import healpy as hp
import numpy as np
import pytest
import xarray as xr

from fasthp import compress_map, fit_field, load_field
from fasthp.__main__ import main
from tests.app.conftest import write_small_sky
from tests.report.test_report import rms, weather

LON, LAT = np.random.default_rng(0).uniform([-180, -80], [180, 80], (200, 2)).astype("f4").astype("f8").T


def test_a_watched_fit_equals_the_commands_and_the_pythons(app, folder, sky):
    write_small_sky("a sky.fits")
    app.do("open", file="a sky.fits", mask="cut")
    form = {"nside_grid": 8, "epochs": 5, "holdout": 0.1, "seed": 3}
    plan = app.ask("plan", form=form)["reply"]
    app.do("start", form=form)
    run = app.finished()["shown"]
    app.do("export", kind="result", name="app.safetensors", run=run["number"])
    own = load_field("app.safetensors", "cpu")
    assert plan["parameters"] == own.parameters and plan["bytes"] == pytest.approx(run["size"], abs=1500)
    assert run["rmse"] == pytest.approx(rms(own.render() - sky), rel=1e-4)

    main([*shlex.split(run["command"])[1:], "--device", "cpu"])
    np.testing.assert_array_equal(load_field(run["file_name"], "cpu").render(), own.render())
    names = {}
    exec(run["python"].replace("seed=", "device='cpu', seed="), names)
    np.testing.assert_array_equal(names["field"].render(), own.render())
    (score,) = names["field"].summary.fields.values()
    assert (run["latest"]["held_out"], run["latest"]["baseline"]) == pytest.approx(
        (score.holdout_rmse, score.baseline_rmse), rel=1e-3
    )

    pixels = hp.ang2pix(32, LON, LAT, nest=True, lonlat=True)
    np.testing.assert_allclose(app.frame(LON, LAT, "Error"), (own.render() - sky)[pixels], atol=1e-3)
    np.testing.assert_allclose(app.frame(LON, LAT, "Result", size=5), own.render()[pixels], atol=1e-3)
    for fill in False, True:
        between = own.sample(lon=LON, lat=LAT, fill_gaps=fill)
        np.testing.assert_allclose(app.frame(LON, LAT, "Result", fill=fill), between, atol=1e-3)
        assert np.isnan(between).any() != fill

    saved = app.ask("export", kind="result", name="small.safetensors", run=run["number"], precision="int4")["reply"]
    small = load_field("small.safetensors", "cpu")
    assert small.contents.precision == "int4" and saved["rmse"] == pytest.approx(rms(small.render() - sky), rel=1e-4)


def test_a_series_with_levels_shows_each_map_and_the_model_between(app):
    data = weather()[["t"]].isel(time=[0, 1])
    data.to_netcdf("in.nc")
    about = app.do("open", file="in.nc")["map"]
    assert (about["steps"], [axis["count"] for axis in about["axes"]]) == (2, [2])
    nearest = data.t.sel(lon=xr.DataArray(LON / 2), lat=xr.DataArray(LAT), method="nearest")
    np.testing.assert_allclose(app.frame(LON / 2, LAT, "Original", step=1, places=[1]), nearest[1, 1], rtol=1e-6)
    app.do("start", form={})
    app.do("export", kind="result", name="m.safetensors", run=app.finished()["shown"]["number"])
    expected = load_field("m.safetensors", "cpu").sample(lon=LON, lat=LAT, time="2024-02-28T06", at={"level": 675})
    np.testing.assert_allclose(app.frame(LON, LAT, "Result", step=0.5, places=[0.5]), expected, rtol=1e-6)
    assert app.do("open", file="in.nc", select={"level": "850"})["map"]["axes"] == []
    np.testing.assert_allclose(app.frame(LON / 2, LAT, "Original"), nearest[0, 1], rtol=1e-6)


def test_points_native_grids_models_and_compressed_files_open(app, sky):
    np.savetxt("points.csv", np.c_[LON, LAT, LAT / 2], delimiter=",", header="lon,lat,v", comments="")
    app.do("open", file="points.csv")
    np.testing.assert_allclose(app.frame(LON, LAT, "Original"), LAT / 2)

    row, column = np.mgrid[:20, :30].astype(float)
    lon, lat = column + row / 3, 30 + row - column / 5
    coordinates = {
        "lon": (("y", "x"), lon, {"units": "degrees_east"}),
        "lat": (("y", "x"), lat, {"units": "degrees_north"}),
    }
    xr.Dataset({"v": (("y", "x"), 30 * row + column)}, coordinates).to_netcdf("curved.nc")
    about = app.do("open", file="curved.nc")["map"]
    assert not about["box"]["whole"] and app.do("plan", form=about["defaults"])
    np.testing.assert_array_equal(app.frame(lon.ravel(), lat.ravel(), "Original"), np.arange(600))
    assert np.isnan(app.frame([100], [0], "Original"))

    field = fit_field(sky, nest=True, device="cpu")
    field.save("m.safetensors")
    assert app.do("open", file="m.safetensors")["map"]["kind"] == "model"
    np.testing.assert_allclose(app.frame(LON, LAT, "Result"), field.sample(lon=LON, lat=LAT), atol=1e-3)

    write_small_sky("sky.fits")
    compress_map("sky.fits", "sky.fhz", field="T", max_error=1)
    assert app.do("open", file="sky.fhz")["map"]["kind"] == "compressed file"
    truth = sky[hp.ang2pix(32, LON, LAT, nest=True, lonlat=True)]
    np.testing.assert_allclose(app.frame(LON, LAT, "Result"), truth, atol=1.001)
    assert "needs an original" in app.ask("start", form={})["error"]
