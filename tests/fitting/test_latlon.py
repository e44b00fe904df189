"""Fitting latitude-longitude maps, series and points, from Python and from the commands."""

import json
from pathlib import Path

import healpy as hp
import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr

from fasthp import EquirectGrid, InputError, fit_field, load_field
from fasthp.__main__ import main


def weather(lat, lon, hours=0):
    """Waves that drift east by half a degree an hour, on a north-south slope."""
    lat, lon = np.radians(lat), np.radians(lon - 0.5 * hours)
    return 280 + 10 * np.sin(lat) + np.cos(lat) ** 2 * (3 * np.sin(9 * lon + 4 * lat) + 2 * np.cos(13 * lon - 7 * lat))


def make_map(lats=None, lons=None, hours=None):
    coordinates = {
        "lat": np.linspace(90, -90, 61) if lats is None else lats,
        "lon": np.arange(0, 360, 3.0) if lons is None else lons,
    }
    lat, lon = (xr.DataArray(values, {name: values}) for name, values in coordinates.items())
    if hours is None:
        return weather(lat, lon).rename("t").assign_attrs(units="K")
    dates = np.datetime64("2020-01-01") + np.array(hours).astype("m8[h]")
    values = weather(lat, lon, xr.DataArray(hours, {"time": dates.astype("M8[ns]")}))
    return values.transpose("time", ...).rename("t").assign_attrs(units="K")


def run(command):
    main(command.split())


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def series():
    data = make_map(hours=[0, 12, 24, 38, 48, 60]).copy()
    data[3, 10:14, 20:24] = np.nan
    return data, fit_field(data, device="cpu")


@pytest.mark.parametrize(
    "data",
    [
        make_map(),
        make_map(np.arange(-88.5, 90, 3), np.arange(-178.5, 180, 3)).T,
        make_map(np.degrees(np.arcsin(np.polynomial.legendre.leggauss(48)[0])), np.arange(20, 381, 4.0)),
        make_map(np.linspace(30, 60, 41), np.linspace(-20, 35, 51)),
    ],
    ids=["poles", "rising, transposed", "Gaussian, wrap column", "regional"],
)
def test_a_map_comes_back_on_its_own_coordinates(data, device):
    field = fit_field(data, device=device)
    np.testing.assert_allclose(field.render(), data, atol=1e-3)
    xr.testing.assert_allclose(field.to_xarray()["t"], data, atol=1e-3)
    lat, lon = np.random.default_rng(0).uniform((31, -19), (59, 34), (200, 2)).T
    np.testing.assert_allclose(field.sample(lon=lon, lat=lat), weather(lat, lon), atol=0.35)


def test_continuous_at_the_seam_and_single_valued_at_the_poles():
    data = make_map(np.arange(-88.5, 90, 3), np.arange(1.5, 360, 3))
    noisy = data + np.random.default_rng(0).standard_normal(data.shape)
    for settings in {}, {"grid_rows": 100}, {"upsample": 2}, {"preset": "paper", "epochs": 1}:
        field = fit_field(noisy, device="cpu", **settings)
        for seam in 0, 1.5:
            west, east = (field.sample(lon=seam + side, lat=np.arange(-89, 90)) for side in (-1e-7, 1e-7))
            np.testing.assert_allclose(west, east, atol=1e-3)
        assert np.ptp(field.sample(lon=np.arange(360), lat=[[90], [-90]]), axis=1).max() < 1e-4


@pytest.mark.parametrize("settings", [{"grid_rows": 25}, {"max_size": "9KB"}], ids=str)
def test_a_decoder_steps_by_about_its_error_at_the_seam_and_has_one_value_at_a_pole(settings):
    field = fit_field(make_map(np.arange(-88.5, 90, 3), np.arange(1.5, 360, 3)), device="cpu", **settings)
    west, east = (field.sample(lon=1.5 + side, lat=np.arange(-89, 90)) for side in (-1e-7, 1e-7))
    assert np.std(west - east) < 3 * field.summary.fields["t"].rmse
    assert np.ptp(field.sample(lon=np.arange(360), lat=[[90], [-90]]), axis=1).max() < 1e-4


def test_errors_are_weighted_by_area():
    data = make_map(np.arange(-88.5, 90, 3))
    data += np.random.default_rng(0).standard_normal(data.shape) * np.abs(data.lat.values[:, None]) / 30
    field = fit_field(data, grid_rows=15, device="cpu")
    weighted = float(((field.render() - data) ** 2).weighted(np.cos(np.radians(data.lat))).mean()) ** 0.5
    assert field.summary.fields["t"].rmse == pytest.approx(weighted, rel=1e-3)
    assert field.summary.pass_errors[-1] * float(data.std()) == pytest.approx(weighted, rel=0.1)


def test_a_regional_map_does_not_wrap_and_is_missing_outside():
    data = make_map(np.linspace(30, 60, 31), np.linspace(-20, 35, 56))
    data = data + 10 * data.lon
    for model in "equirect", "healpix":
        field = fit_field(data, model=model, device="cpu")
        assert np.isnan(field.sample(lon=[-21, 36, 180, 0, 0], lat=[45, 45, 45, 29, 61])).all()
        edges = field.sample(lon=[-20.3, 35.3], lat=45)
        np.testing.assert_allclose(edges, data.sel(lat=45, lon=[-20, 35]), atol=6)
        assert np.isfinite(field.render(nside=4, fill_gaps=True)).all()
        assert field.parameters < 30_000


def test_any_grid_model_fits_any_map_and_renders_to_any_grid():
    theta, phi = hp.pix2ang(32, np.arange(12 * 32**2))
    sky, data = weather(90 - np.degrees(theta), np.degrees(phi)), make_map()
    for model in "healpix", "equirect":
        assert np.std(fit_field(data, model=model, device="cpu").render(nside=32) - sky) < 0.15
        field = fit_field(sky, nest=False, model=model, device="cpu")
        expected = make_map(np.arange(85, -90, -10), np.arange(5, 360, 10))
        np.testing.assert_allclose(field.render(shape=(18, 36), pixels="points"), expected, atol=0.4)


def test_a_series_gives_back_its_steps_and_follows_the_motion_between(series, device):
    data, field = series[0], series[1].to(device)
    np.testing.assert_allclose(field.render(), data, atol=1e-3)
    truth = make_map(hours=[6, 18, 54])
    found, linear = field.render(time=truth.time.values), data.interp(time=truth.time)
    assert np.std(found - truth.values) < 0.35 * np.nanstd(linear - truth)


def test_sample_takes_times_in_every_form(series):
    data, field = series
    point = {"lon": 30.0, "lat": 12.0}
    expected = float(data.sel(point)[1])
    for time in (
        "2020-01-01T12:00",
        np.datetime64("2020-01-01T12"),
        pd.Timestamp("2020-01-01 12:00"),
        field.info.times.values[1],
    ):
        assert field.sample(**point, time=time) == pytest.approx(expected, abs=1e-3)
    times = [["2020-01-01T12"], ["2020-01-02T07"], ["2020-01-03T00"], ["2021-01-01"]]
    known = ~np.isnan(field.sample(lon=[30, 63], lat=[12, 57], time=times))
    assert known.tolist() == [[True, True], [True, False], [True, True], [False, False]]
    assert field.sample(**point, time="2021-01-01", fill_gaps=True) == pytest.approx(
        float(data.sel(point)[-1]), abs=1e-3
    )
    lon = torch.tensor([31.0, 100.0], dtype=torch.float64, requires_grad=True)
    (slope,) = torch.autograd.grad(field.sample(lon=lon, lat=13.0, time="2020-01-01T05").sum(), lon)
    ahead, behind = (field.sample(lon=lon.detach() + step, lat=13.0, time="2020-01-01T05") for step in (0.02, -0.02))
    torch.testing.assert_close(slope, (ahead - behind) / 0.04, atol=0.01, rtol=0.02)
    with pytest.raises(InputError, match="time="):
        field.sample(**point)
    with pytest.raises(InputError, match="takes no time"):
        fit_field(data[0], device="cpu").sample(**point, time=0)


@pytest.mark.parametrize(
    "settings",
    [{"preset": "paper", "width": 32, "depth": 2, "epochs": 12}, {"model": "hashgrid", "steps": 200}],
    ids=str,
)
def test_other_models_take_the_time_as_an_input(settings):
    data = make_map(np.linspace(90, -90, 19), np.arange(0, 360, 10.0), hours=[0, 1, 3])
    data = data + xr.DataArray([0, 5, -5], dims="time", name="t")
    data[1, :5] = np.nan
    field = fit_field(data, holdout=0.1, device="cpu", **settings)
    field.save("model")
    rendered = load_field("model").render()
    np.testing.assert_array_equal(np.isnan(rendered), np.isnan(data))
    assert np.nanstd(rendered - data.values) < 2 and field.summary.fields["t"].baseline_rmse > 0


def test_steps_and_fields_that_are_wholly_missing():
    data = make_map(np.linspace(90, -90, 19), np.arange(0, 360, 10.0), hours=[0, 1, 2, 3])
    both = xr.Dataset({"t": data.copy(), "rain": data.copy() - 250})
    both["rain"][:2], both["t"][1] = np.nan, np.nan
    fit_field(both, field=["t", "rain"], device="cpu").save("model")
    field = load_field("model")
    np.testing.assert_allclose(field.render(), both.to_array(), atol=1e-3)
    filled = field.render(fill_gaps=True)
    np.testing.assert_allclose(filled[0, 1], data[1], atol=0.5)
    assert abs(filled[1, 0].mean() - 30) < 1


def test_the_commands_keep_a_series_and_its_metadata(series, capsys):
    data = series[0].isel(lat=slice(None, None, -1)).astype("f4")
    data.to_dataset().assign_attrs(title="waves").to_netcdf("in.nc")
    make_map(np.linspace(-60, 60, 9), np.arange(-180, 180, 20.0), hours=[6, 12, 99]).rename(
        lat="y", lon="x"
    ).assign_coords(
        y=lambda d: d.y.assign_attrs(units="degrees_north"), x=lambda d: d.x.assign_attrs(units="degrees_east")
    ).to_netcdf("like.nc")
    run("fit in.nc --json summary.json")
    run("render in.safetensors -o same.nc")
    with xr.open_dataset("same.nc") as same, Path("summary.json").open() as summary:
        xr.testing.assert_allclose(same.t, data, atol=1e-3)
        assert (same.title, same.t.units, json.load(summary)["encoding"]) == ("waves", "K", "equirect")
    run("render in.safetensors -o like.zarr --like like.nc --pixels points")
    with xr.open_dataset("like.nc") as like, xr.open_zarr("like.zarr") as found:
        xr.testing.assert_allclose(found.t[:2], like.t[:2], atol=0.5)
        assert found.t[2].isnull().all() and found.title == "waves"
    run("render in.safetensors -o box.nc --window -9 9 30 42 --time 2020-01-02")
    with xr.open_dataset("box.nc") as box:
        box = box.t.squeeze().sortby("lat")
        np.testing.assert_allclose(box, data[2].sel(lat=slice(30, 42), lon=box.lon % 360), atol=1e-3)
        assert box.shape == (5, 7)
    run("render in.safetensors -o sky.fits --nside 8 --time 2020-01-01 --pixels points")
    np.testing.assert_allclose(
        hp.read_map("sky.fits"), weather(*hp.pix2ang(8, np.arange(768), lonlat=True)[::-1]), atol=0.5
    )
    run("info in.safetensors")
    assert "larger than its data" in capsys.readouterr().out

    pd.DataFrame({"name": ["007", "b"], "Lon": [30, 63], "lat": [12, 57], "time": "2020-01-02T14:00"}).to_csv(
        "in.csv", index=False
    )
    run("query in.safetensors --points in.csv -o out.csv")
    table = pd.read_csv("out.csv", dtype={"name": str})
    assert table.name[0] == "007" and np.isnan(table.t[1])
    assert table.t[0] == pytest.approx(weather(12, 30, 38), abs=1e-3)
    for wrong in "-o x.nc --time 1999-01-01", "-o x.fits", "-o x.nc --window 0 1 0 1", "-o x.nc --shape 1 5":
        with pytest.raises(SystemExit, match="2"):
            run(f"render in.safetensors {wrong}")


@pytest.mark.parametrize(("box", "noise"), [((0, 360, -1, 1), 0), ((-20, 25, 0.5, 0.8), 0), ((-20, 25, 0.5, 0.8), 1)])
def test_scattered_points_beat_their_neighbours(box, noise):
    rng = np.random.default_rng(0)
    count = 6000 if box[1] == 360 else 1500
    lon, lat = rng.uniform(*box[:2], count), np.degrees(np.arcsin(rng.uniform(*box[2:], count)))
    pd.DataFrame({"lon": lon, "lat": lat, "t": weather(lat, lon) + noise * rng.standard_normal(count)}).to_csv(
        "in.csv", index=False
    )
    field = fit_field("in.csv", holdout=0.2, device="cpu")
    score = field.summary.fields["t"]
    assert score.holdout_rmse < (1 if noise else 0.5) * score.baseline_rmse
    field.save("model")
    assert np.std(load_field("model").sample(lon=lon, lat=lat) - weather(lat, lon)) < (0.45 if noise else 0.15)
    assert np.isfinite(field.render()).all()


def test_equirect_grid_learns_in_a_users_model():
    grid, head = EquirectGrid(37, features=2), torch.nn.Linear(6, 1)
    assert grid.out_features == 6 and len(EquirectGrid(37, levels=1).table) == 35 * 72 + 2
    optimiser = torch.optim.Adam([*grid.parameters(), *head.parameters()], lr=0.03)
    for _ in range(100):
        theta, phi = torch.rand(2, 4096) * torch.tensor([[np.pi], [2 * np.pi]])
        loss = (head(grid(theta, phi))[:, 0] - theta.sin() * (3 * phi).cos()).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    assert loss < 0.002
