"""What values mean is honoured by fit, sample, render and query: ranges, zeros, totals, classes and angles."""

import json
from pathlib import Path

import healpy as hp
import numpy as np
import pandas as pd
import pytest
import xarray as xr

from fasthp import fit_field, load_field
from fasthp.__main__ import main
from fasthp.fitting.fit import fit_source
from fasthp.fitting.settings import Settings
from fasthp.io.inputs import open_map
from fasthp.io.source import read_whole
from tests.helpers import planck_like, rms

LAT, LON = np.linspace(90, -90, 31), np.arange(0, 360, 6.0)
MODELS = [{}, {"upsample": 2}, {"grid_rows": 16, "epochs": 3}, {"model": "siren", "steps": 20, "width": 16}]


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def series(values, **attributes):
    axes = {"time": pd.date_range("2024-01-01", periods=len(values), freq="6h"), "lat": LAT, "lon": LON}
    return xr.DataArray(values, axes, name="v", attrs=attributes)


def showers(seed, steps=3):
    """Rain that drifts east, and is exactly zero in most places."""
    lat, lon, rng = np.radians(LAT)[:, None], np.radians(LON), np.random.default_rng(seed)
    waves = np.stack([np.sin(5 * (lon - 0.1 * step)) * np.cos(7 * lat) for step in range(steps)])
    return (np.maximum(waves - 0.3, 0) * rng.gamma(2, 1, waves.shape)).astype("f4")


def saved(data, **settings):
    fit_field(data, **settings).save("model")
    return load_field("model")


def everywhere(field):
    """Return its values at random places and times, and on finer and coarser grids, gaps filled."""
    rng, times = np.random.default_rng(1), field.info.times.values
    lon, lat, time = rng.uniform((0, -90, times[0]), (360, 90, times[-1]), (5000, 3)).T
    grids = [{}, {"shape": (61, 120)}, {"nside": 2}]
    renderings = [field.render(time=(times[0] + times[1]) / 2, fill_gaps=True, **grid).ravel() for grid in grids]
    return np.concatenate([field.sample(lon=lon, lat=lat, time=time, fill_gaps=True), *renderings])


@pytest.mark.parametrize("settings", MODELS, ids=str)
@pytest.mark.parametrize(
    ("make", "attributes", "low", "high"),
    [
        (lambda rain: rain, {"units": "mm"}, 0, np.inf),
        (lambda rain: np.minimum(100 * rain, 100), {"units": "%"}, 0, 100),
        (lambda rain: np.tanh(3 * rain) * 0.999, {"standard_name": "cloud_area_fraction"}, 0, 1),
        (lambda rain: rain**3 + 1e-4, {}, 1e-5, np.inf),
        (lambda rain: np.clip(9 * rain - 2, -2, 3), {"valid_range": np.array([-2, 3], "f4")}, -2, 3),
    ],
    ids=["rain", "percentage", "fraction", "variance", "declared"],
)
def test_a_range_is_never_left(make, attributes, low, high, settings):
    data = series(make(showers(0)), **attributes)
    data[:, 10:16, 20:30] = np.nan
    values = everywhere(saved(data, **settings))
    assert low <= values.min() and values.max() <= high


@pytest.mark.parametrize("settings", [*MODELS, {"max_size": "30KB"}, {"precision": "int8"}], ids=str)
@pytest.mark.parametrize("signs", [1, 2])
def test_exact_zeros_stay_zero(settings, signs):
    data = series(showers(1) * np.where(180 * signs - 180 > LON, -1, 1).astype("f4"))
    np.testing.assert_array_equal(saved(data, **settings).render()[data == 0], 0)


@pytest.mark.parametrize(
    "values",
    [
        np.where(np.arange(3072) == 1543, 1e20, 3 + np.sin(np.arange(3072) / 50)).astype("f4"),
        np.where(np.arange(3072) < 500, -9999, 1e-3 * np.sin(np.arange(3072))).astype("f4"),
        10.0 ** np.linspace(-200, 100, 3072),
        np.random.default_rng(0).integers(2**40, size=3072),
        np.random.default_rng(0).poisson(3, 3072).astype("i4"),
    ],
    ids=["outlier", "sentinel", "decades", "large whole numbers", "counts"],
)
def test_the_default_fit_gives_back_every_pixel(values):
    field = saved(values, nest=False)
    np.testing.assert_allclose(field.render(), values, rtol=0 if values.dtype.kind == "i" else 1e-5, atol=0)


def test_a_poles_row_that_varies_comes_back_but_the_pole_has_one_value():
    wind = series(np.float32(-10 * np.sin(np.radians(LON)) + 0 * LAT[:, None])[None])[0]
    field = saved(wind)
    np.testing.assert_allclose(field.render().squeeze(), wind, atol=1e-5)
    assert np.ptp(field.sample(lon=LON, lat=90)) < 1e-9


@pytest.mark.parametrize("settings", [{}, {"nside_grid": 16}, {"upsample": 2}, {"holdout": 0.2}], ids=str)
def test_an_outlier_leaves_the_rest_as_it_would_be(settings):
    sky = planck_like(32)[0].astype("f4")
    far = hp.rotator.angdist(hp.pix2ang(64, np.arange(12 * 64**2)), hp.pix2ang(32, 5000)) > 0.5
    truth = fit_field(sky, nest=False).render(64) if settings else hp.alm2map(planck_like(32)[1], 64)
    plain, spoiled = (
        rms((fit_field(values, nest=False, **settings).render(64) - truth)[far])
        for values in (sky, np.where(np.arange(len(sky)) == 5000, np.float32(1e12), sky))
    )
    assert spoiled < 1.5 * plain


def test_a_small_model_keeps_a_sentinel_apart_from_the_sea():
    sea = series(np.float32(280 + 20 * np.outer(np.cos(np.radians(LAT)), np.sin(np.radians(LON))))[None])[0]
    land = (abs(sea.lat) < 20) & (sea.lon < 100)
    found = saved(sea.where(~land, -9999), grid_rows=16).render().squeeze()
    assert (found[land] == -9999).all() and rms((found - sea).where(~land)) < 0.5


def test_upsampling_digs_no_moat_around_a_source():
    theta, phi = hp.pix2ang(16, np.arange(3072), nest=True)
    sky = 10 + np.cos(theta) + 0.3 * np.sin(theta) * np.sin(3 * phi) + 1e4 * (np.arange(3072) % 701 == 300)
    fine = fit_field(sky, nest=True, upsample=4).render(64).reshape(-1, 16)
    np.testing.assert_allclose(fine.mean(1), sky, rtol=1e-4)
    assert fine.min() > 0.8 * sky.min()


@pytest.mark.parametrize("settings", [{}, {"upsample": 2}], ids=str)
@pytest.mark.parametrize(
    "grid", [{"nside": 64}, {"nside": 4}, {"nside": 12}, {"shape": (19, 40)}, {"shape": (200, 300)}], ids=str
)
def test_totals_keep_their_sum_on_any_grid(settings, grid):
    probability = np.exp(30 * hp.pix2vec(16, np.arange(3072))[0]) * (np.arange(3072) % 11 > 0)
    hp.write_map("prob.fits", probability / probability.sum(), column_units="pix-1", dtype=np.float64)
    rendered = saved("prob.fits", **settings).render(**grid)
    assert rendered.sum() == pytest.approx(1, rel=1e-6) and rendered.min() >= 0
    if grid == {"nside": 4}:
        np.testing.assert_allclose(
            rendered, hp.ud_grade(probability / probability.sum(), 4, power=-2), rtol=1e-4, atol=1e-12
        )


def test_counts_on_a_lattice_are_blended_as_densities():
    lat = np.arange(-87, 90, 6.0)
    counts = xr.DataArray(np.outer(np.cos(np.radians(lat)), np.ones(60)), {"lat": lat, "lon": LON}, name="n")
    for data, settings in (counts, {"extensive": True}), (counts.assign_attrs(cell_methods="area: sum"), {}):
        np.testing.assert_allclose(saved(data, **settings).render(nside=2), float(counts.sum()) / 48, rtol=0.01)


def test_a_coarser_rendering_holds_means_unless_points_are_asked_for():
    sky = np.random.default_rng(0).standard_normal(12 * 16**2)
    sky[:37] = hp.UNSEEN
    hp.write_map("sky.fits", sky, dtype=np.float64)
    field = saved("sky.fits")
    for nside in 1, 8:
        main(f"render model -o coarse.fits --nside {nside} --overwrite".split())
        np.testing.assert_allclose(hp.read_map("coarse.fits"), hp.ud_grade(sky, nside), atol=1e-6)
    main(["render", "model", "-o", "points.fits", "--nside", "4", "--pixels", "points", "--fill-gaps"])
    theta, phi = hp.pix2ang(4, np.arange(192))
    np.testing.assert_allclose(
        hp.read_map("points.fits"), field.sample(theta=theta, phi=phi, fill_gaps=True), atol=1e-5
    )

    axes = {"lat": np.arange(-87, 90, 6.0), "lon": LON + 3}
    cells = xr.DataArray(np.random.default_rng(0).random((30, 60)), axes, name="v")
    area = np.cos(np.radians(cells.lat)) + 0 * cells
    expected = (cells * area).coarsen(lat=3, lon=2).sum() / area.coarsen(lat=3, lon=2).sum()
    np.testing.assert_allclose(fit_field(cells).render(shape=(10, 30)), expected, atol=1e-5)


@pytest.mark.parametrize("settings", MODELS, ids=str)
@pytest.mark.parametrize("classes", [[13, 17, 40], [0, 1]], ids=["flags", "mask"])
def test_classes_are_never_blended(settings, classes):
    values = np.array(classes, "f4")[np.minimum(np.ceil(showers(2)), len(classes) - 1).astype(int)]
    data = series(values, **({"flag_values": np.array([13, 15, 17, 40], "f4")} if len(classes) > 2 else {}))
    data[:, 10:16, 20:30] = np.nan
    field = saved(data, **settings)
    np.testing.assert_array_equal(field.render(), data)
    assert set(everywhere(field)) == set(classes)


@pytest.mark.parametrize(("unit", "turn", "start"), [("degree", 360, 0), ("degrees", 360, -180), ("rad", 2 * np.pi, 0)])
def test_angles_are_blended_the_short_way_round(unit, turn, start):
    swing = turn * 0.03 * np.sin(np.radians(6 * LON)) * np.cos(np.radians(LAT))[:, None]
    data = series(
        np.stack([swing - turn / 40, swing + turn / 40]) % turn + start, units=unit, standard_name="wind_from_direction"
    )
    field = saved(data)
    np.testing.assert_allclose(field.render(), data, atol=1e-5 * turn)
    values = everywhere(field) - start
    assert ((values >= 0) & (values <= turn) & (np.minimum(values, turn - values) < 0.07 * turn)).all()


def test_an_accumulation_never_falls():
    data = series(showers(3, 4).cumsum(0), GRIB_stepType="accum")
    field = saved(data)
    hours = pd.date_range("2024-01-01", periods=19, freq="h")
    for grid in {}, {"shape": (77, 130)}:
        assert np.diff(field.render(time=hours, **grid), axis=0).min() > -1e-5


def test_stations_are_not_overshot():
    rng = np.random.default_rng(0)
    lon, lat = rng.uniform((0, 30), (30, 50), (300, 2)).T
    table = pd.DataFrame(
        {"lon": lon, "lat": lat, "t": np.where(lon < 15, 270, 300) + lat / 10, "kind": 1.0 * (lat > 40)}
    )
    table.to_csv("stations.csv", index=False)
    t, kind = saved("stations.csv", field=["t", "kind"]).render()
    assert table.t.min() <= t.min() and t.max() <= table.t.max() and set(kind.ravel()) == {0, 1}


def test_a_fit_says_what_it_did(capsys):
    sky = planck_like(16)[0]
    faint = hp.pix2vec(16, np.arange(3072))[2] < -0.5
    columns = [np.where(faint, 1e-3 * np.random.default_rng(0).standard_normal(3072), sky), sky, sky[::-1], sky > 0]
    hp.write_map("sky.fits", columns, column_names=["I_STOKES", "Q_STOKES", "U_STOKES", "TMASK"], dtype=np.float32)
    main(["fit", "sky.fits", "--field", "0", "1", "2", "--nside-grid=8", "--json=run.json"])
    said, worst = (
        capsys.readouterr().out,
        json.loads(Path("run.json").read_text())["fields"]["I_STOKES"]["worst_region"],
    )
    assert "Q_STOKES and U_STOKES: a vector" in said and "I_STOKES: continuous values" in said and "TMASK" in said
    found, truth = (
        hp.reorder(m, r2n=True).reshape(192, 16) for m in (load_field("sky.safetensors").render()[0], columns[0])
    )
    shares = np.sqrt(((found - truth) ** 2).mean(1)) / truth.std(1)
    assert worst["share"] == pytest.approx(shares.max(), rel=1e-3) and "of a region's own spread" in said
    assert hp.ang2pix(4, worst["lon"], worst["lat"], nest=True, lonlat=True) == shares.argmax()

    main(["fit", "sky.fits", "--overwrite"])
    main(["render", "sky.safetensors", "-o", "filled.fits", "--fill-gaps"])
    said = capsys.readouterr().out
    assert "PSNR" not in said and "had no gaps" in said


@pytest.mark.filterwarnings("ignore:Object at")
@pytest.mark.parametrize(
    "name", ["healpix/gw_bayestar.multiorder.fits", "healpix/pysm_dust_353ghz_iqu_nside64.fits", "latlon/etopo20.nc"]
)
def test_real_maps_come_back_to_five_digits(data_dir, name):
    source = open_map(data_dir / name, all_fields=True, **({"multiorder_nside": 128} if "multiorder" in name else {}))
    truth = read_whole(source)
    found = read_whole(fit_source(source, Settings()).as_source())
    sizes = np.hypot(*truth[1:]) if "iqu" in name else 0
    np.testing.assert_array_equal(np.isnan(found), np.isnan(truth))
    assert not (np.abs(found - truth) > 1e-5 * np.maximum(np.abs(truth), sizes)).any()
