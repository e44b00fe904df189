"""Levels, frequencies and members, against closed forms and SciPy."""

import healpy as hp
import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from astropy.io import fits

from fasthp import InputError, fit_field, load_field
from fasthp.__main__ import main
from perf import levels

LAT, LON = np.linspace(90, -90, 13), np.arange(0, 360, 15.0)
PRESSURES = np.array([1000.0, 925, 850, 700, 500, 300, 200, 100, 50])
PATTERN = xr.DataArray(
    np.cos(np.radians(LAT))[:, None] * np.sin(np.radians(LON)), {"lat": LAT, "lon": LON}, ("lat", "lon")
)


def along(name, values, **attributes):
    return xr.DataArray(values, {name: (name, values, attributes)}, name)


def profile(level):
    return 200 + 10 * np.log(level) * (2 + PATTERN)


@pytest.fixture(scope="module")
def atmosphere():
    level = along("level", PRESSURES, units="hPa")
    data = xr.Dataset({"t": profile(level), "q": np.sin(np.log(level)) + PATTERN, "sp": 3 + PATTERN})
    data["t"][0, 4:7, 2:5] = np.nan  # a mountain
    return data, fit_field(data, field="all", device="cpu")


def test_levels_come_back_whole_with_their_own_gaps(atmosphere, tmp_path):
    data, field = atmosphere
    field.save(tmp_path / "model")
    back = load_field(tmp_path / "model").to_xarray()
    xr.testing.assert_allclose(back, data)
    cubes = field.render()
    assert cubes.shape == (3, 9, 13, 24) and list(field.summary.fields) == ["t", "q", "sp"]
    np.testing.assert_allclose(cubes[2], np.broadcast_to(data.sp, (9, 13, 24)))


def test_pressure_is_continuous_in_its_logarithm(atmosphere):
    data, field = atmosphere
    t, q, sp = field.render(select={"level": 725})
    np.testing.assert_allclose(t, profile(725), rtol=1e-6)
    np.testing.assert_allclose(sp, data.sp)
    linear = np.interp(np.log(725), np.log(PRESSURES[::-1]), np.sin(np.log(PRESSURES[::-1])))
    assert np.abs(q - PATTERN - np.sin(np.log(725))).max() < 0.2 * abs(linear - np.sin(np.log(725)))
    low, high = field.render(select={"level": [950, 900]})[0]
    assert np.array_equal(np.isnan(low), data.t[0].isnull()) and np.isfinite(high).all()
    assert np.isnan(field.render(select={"level": 1010})[0]).all()
    np.testing.assert_allclose(field.render(select={"level": 10}, fill_gaps=True)[0], data.t[-1], rtol=1e-6)


def test_a_level_broadcasts_like_a_coordinate(atmosphere):
    field, level = atmosphere[1], np.array([[725.0], [60.0], [np.nan]])
    values = field.sample(lon=[90, 270], lat=30, at={"level": level})
    np.testing.assert_allclose(values[0], 200 + 10 * np.log(level) * (2 + np.array([1, -1]) * 0.75**0.5), rtol=1e-6)
    assert field.sample(lon=[90, 270], lat=30).shape == (3, 9, 2)
    lon = torch.tensor([180.0], dtype=torch.float64, requires_grad=True)
    field.sample(lon=lon, lat=torch.zeros(1), at={"level": 725})[0].backward()
    assert lon.grad.item() == pytest.approx(-10 * np.log(725) * np.pi / 180, rel=0.03)
    with pytest.raises(InputError, match="has level"):
        field.sample(lon=0, lat=0, at={"depth": 3})


def test_commands_take_levels(atmosphere, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    atmosphere[1].save("model")
    main(["render", "model", "-o", "out.nc", "--select", "level=725,60"])
    found = xr.load_dataset("out.nc")
    xr.testing.assert_allclose(found.t, profile(along("level", [725.0, 60.0])))
    assert found.level.units == "hPa" and "level" not in found.sp.dims
    with pytest.raises(SystemExit):
        main(["render", "model", "-o", "deep.nc", "--select", "level=2000"])
    for header, row, column, level in ("Level (hPa)", "725", "t", 725), ("name", "a", "t level=850", 850):
        (tmp_path / "in.csv").write_text(f"lon,lat,{header}\n90,0,{row}\n")
        main(["query", "model", "--points", "in.csv", "-o", "out.csv", "--overwrite"])
        assert pd.read_csv("out.csv")[[column, "sp"]].values[0] == pytest.approx([200 + 30 * np.log(level), 4])


def test_members_times_and_levels_together():
    level, member = along("level", PRESSURES[:4], units="hPa"), along("member", [3, 7])
    data = (along("time", [0.0, 6.0], units="hours since 2000-01-01") * 0 + member * profile(level)).rename("t")
    field = fit_field(data, device="cpu")
    np.testing.assert_allclose(field.render(), data, rtol=1e-6)
    found = field.sample(lon=90, lat=0, time=3, at={"member": [7, 3], "level": 800})
    np.testing.assert_allclose(found, np.array([7, 3]) * (200 + 30 * np.log(800)), rtol=1e-3)
    with pytest.raises(InputError, match="never blended"):
        field.render(select={"member": 5})


@pytest.mark.parametrize(
    ("attributes", "column", "expected"),
    [
        ({"flag_values": [1, 2, 3]}, [1, 1, 3, 2, 2], 1),
        ({"standard_name": "wind_from_direction", "units": "degree"}, [340, 350, 10, 20, 30], 355),
        ({}, [5, 0, 0, 9, 9], 0),
        ({}, [1, 2, 3, 1e9, 5], pytest.approx(2.25, abs=0.5)),
    ],
)
def test_what_values_mean_holds_between_levels(attributes, column, expected):
    depth = along("depth", np.arange(5.0), units="m")
    data = (depth.copy(data=np.array(column, float)) + 0 * PATTERN).drop_attrs(deep=False).assign_attrs(attributes)
    assert fit_field(data, device="cpu").sample(lon=15, lat=15, at={"depth": 1.25}).round(3) == expected


def test_fits_columns_follow_a_power_law_along_frequency(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    amplitude, index = np.random.default_rng(0).uniform([[1], [-3.2]], [[9], [2]], (2, 48))
    names = [f"B{frequency}" for frequency in (23, 41, 61, 94)]
    hp.write_map(
        "sky.fits", [amplitude * float(name[1:]) ** index for name in names], column_names=names, dtype=np.float64
    )
    main(["fit", "sky.fits", "--axis", "frequency=23,41,61,94"])
    main(["render", "sky.safetensors", "-o", "all.fits"])
    main(["render", "sky.safetensors", "-o", "ka.fits", "--select", "frequency=33"])
    assert fits.getdata("all.fits").names == names
    np.testing.assert_allclose(hp.read_map("ka.fits"), amplitude * 33**index, rtol=1e-4)
    with pytest.raises(InputError, match="2 values for the 4 columns"):
        fit_field("sky.fits", axis={"frequency": [1, 2]})


@pytest.mark.parametrize("settings", [{}, {"nside_grid": 2, "epochs": 1}])
def test_more_fields_than_a_kernel_takes_at_once(settings):
    gains = np.arange(1.0, 21)[:, None]
    maps = gains * (2 + hp.pix2vec(4, np.arange(192))[2])
    found = fit_field(maps, nest=False, device="cpu", **settings).render()
    np.testing.assert_allclose(found, maps, rtol=0.1 if settings else 1e-6)
    with pytest.raises(InputError, match="limit of 256"):
        fit_field(np.ones((257, 12)), nest=False)
    with pytest.raises(InputError, match="at most 16"):
        fit_field(maps, nest=False, model="siren")


def test_hidden_levels_and_bands_beat_their_rivals(data_dir):
    assert levels.hidden_levels(data_dir, "cpu", ["t"], thinning=4)["t"]["share"] < 0.8
    assert levels.hidden_band(data_dir, "cpu")["share"] < 1
