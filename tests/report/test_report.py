"""A report's figures, against NumPy, healpy and xarray, for each kind of input and result."""

import json
import re

import healpy as hp
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from astropy.io import fits
from scipy.stats import iqr

from fasthp import InputError, fit_field, write_report
from fasthp.cli.compress import main as compress
from fasthp.cli.report import main
from fasthp.report import comparison, regions, spectra, writing
from fasthp.report.comparison import Tally

NOISE = np.random.default_rng(0).normal(size=12 * 32**2)


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def figures_of(monkeypatch):
    """Skips the drawing, which takes most of the time."""
    monkeypatch.setattr(writing, "render_page", lambda *_: "")
    return lambda *maps, **keywords: write_report(*maps, "r.html", overwrite=True, **keywords)


def rms(values):
    return np.sqrt(np.nanmean(np.square(values, dtype=float)))


def weather(levels=(500, 850)):
    """Two variables on 4 steps, with latitudes rising."""
    lat, lon = np.linspace(-90, 90, 37), np.arange(-180, 180, 5.0)
    axes = {"time": pd.date_range("2024-02-28", periods=4, freq="12h"), "level": list(levels), "lat": lat, "lon": lon}
    step, level, lat, lon = np.meshgrid(np.arange(4), levels, np.radians(lat), np.radians(lon), indexing="ij")
    wave = level / 10 + np.cos(lat) ** 3 * np.cos(3 * lon + step / 5) + np.sin(lat) * step
    return xr.Dataset({"t": (list(axes), wave, {"units": "K"}), "q": (list(axes), wave**2)}, axes)


def test_the_command_gives_numpys_errors_and_healpys_spectra_under_a_mask(sky, tmp_path, capsys):
    truth = hp.reorder(sky, n2r=True).astype(float)
    result, kept = truth + 0.05 * truth.std() * (NOISE + 0.2), np.abs(hp.pix2vec(32, np.arange(len(sky)))[2]) > 0.3
    hp.write_map("in.fits", [truth, kept], column_names=["T", "MASK"], column_units=["uK", ""], dtype=float)
    hp.write_map("out.fits", hp.reorder(result, r2n=True), nest=True, column_names=["t"])
    main(["in.fits", "out.fits", "-o", "r.html", "--json", "r.json", "--mask", "MASK"])
    report = json.loads((tmp_path / "r.json").read_text())
    embedded = re.search('id="figures">(.*?)</script>', (tmp_path / "r.html").read_text())[1]
    assert json.loads(embedded) == report and list(report["fields"]) == ["T"]
    field, errors = report["fields"]["T"], (result - truth)[kept]
    expected = rms(errors), abs(errors).mean(), errors.mean(), abs(errors).max(), kept.sum(), (~kept).sum()
    assert [field[k] for k in ("rmse", "mae", "bias", "max_error", "pixels", "missing_in_input")] == pytest.approx(
        expected
    )
    assert field["psnr"] == pytest.approx(20 * np.log10(np.ptp(truth[kept]) / rms(errors)))
    assert f"T: RMSE {rms(errors):.4g} uK" in capsys.readouterr().out
    power = [hp.anafast((m - m[kept].mean()) * kept, iter=0)[2:] / kept.mean() for m in (truth, result)]
    assert [field["spectrum"][name][2:] for name in ("original", "result")] == [pytest.approx(p) for p in power]
    assert field["spectrum"]["right_to_multipole"] == 1 + np.flatnonzero(abs(power[1] / power[0] - 1) > 0.01)[0] > 2


@pytest.mark.parametrize("convention", ["COSMO", "IAU"])
def test_a_pair_gets_healpys_ee_and_bb_on_the_rings_that_it_covers(sky, figures_of, convention):
    kept = hp.pix2vec(32, np.arange(len(sky)))[2] > 0.3
    truth = np.stack([sky, np.roll(sky, 999)]).astype(float)
    result = truth + np.stack([NOISE, NOISE[::-1]])
    for name, (q, u) in ("in.fits", truth), ("out.fits", result):
        maps = np.where(kept, [q, -u if convention == "IAU" else u], hp.UNSEEN)
        hp.write_map(name, maps, column_names=["Q", "U"], extra_header=[("POLCCONV", convention)], dtype=float)
    (pair,) = figures_of("in.fits", "out.fits")["pairs"]
    for name, maps in ("original", truth), ("result", result), ("error", result - truth):
        _, ee, bb, *_ = hp.anafast([0 * sky, *maps * kept], iter=0)[:, 2:] / kept.mean()
        assert pair["EE"][name][2:] == pytest.approx(ee) and pair["BB"][name][2:] == pytest.approx(bb)


def test_levels_are_matched_by_value(figures_of):
    truth = weather((300, 500, 850)).t
    result = (truth + truth.level / 1000).isel(level=[2, 1, 0]).rename("t")
    profile = figures_of(truth, result)["by_axis"]["t"]
    assert profile["values"] == [300, 500, 850] and profile["bias"] == pytest.approx([0.3, 0.5, 0.85])


def test_a_model_is_compared_with_a_column_between_its_own(sky, figures_of):
    hp.write_map("in.fits", [sky, 2 * sky + 1, 3 * sky], column_names=list("ABC"))
    field = fit_field("in.fits", field=["A", "C"], axis={"depth": [1, 3]}, device="cpu")
    report = figures_of("in.fits", field, field=list("ABC"), axis={"depth": [1, 2, 3]})
    assert [each["bias"] for each in report["fields"].values()] == pytest.approx([0, -1, 0], abs=1e-3)
    assert not report["notes"]


def test_a_ruined_faint_region_is_named_and_the_spectrum_not_praised(sky, tmp_path, capsys):
    truth = sky.astype(float).reshape(192, -1)
    truth[100] *= 1e-200
    result = truth.copy()
    result[100] = 0
    for name, values in ("in.fits", truth), ("out.fits", result):
        hp.write_map(name, values.ravel(), nest=True, dtype=float)
    main(["in.fits", "out.fits", "-o", "r.html", "--json", "r.json"])
    (field,) = json.loads((tmp_path / "r.json").read_text())["fields"].values()
    (lon, lat), worst = hp.pix2ang(4, 100, nest=True, lonlat=True), field["worst_region"]
    ratio = rms(sky.reshape(192, -1)[100]) / iqr(sky.reshape(192, -1)[100])
    assert (worst["longitude"], worst["latitude"], worst["relative_rmse"]) == pytest.approx((lon, lat, ratio), 1e-5)
    said, page = capsys.readouterr().out, (tmp_path / "r.html").read_text()
    assert f"{100 * ratio:.4g}% of its own spread (at lon {lon:.0f}, lat {lat:.0f})" in said
    assert "right to 1%" not in said and not field["exact"] and field["spectrum"]["hides_worst_region"]
    assert f"<b>{ratio:.4g}</b> at lon {lon:.0f}°" in page and "not in the worst region" in page


@pytest.mark.parametrize("dry", [0, 0.4, 0.9])
def test_a_regions_spread_is_robust_in_bounded_memory(dry, monkeypatch):
    monkeypatch.setattr(regions, "_COUNT", 2)
    rng, tally = np.random.default_rng(0), regions.Regions()
    truth = rng.exponential(size=(20, 5000)) * np.linspace(1, 3, 20)[:, None] * (rng.random((20, 5000)) > dry)
    truth[3, 3] = 1e9
    for piece in truth:
        tally.add(piece, piece + 0.25, np.ones(5000), np.ones(5000, int))
    assert sum(part.size for part in tally._sample) < truth.size / 4
    worst = tally.worst()
    assert worst["rmse"] == pytest.approx(0.25)
    assert worst["spread"] == pytest.approx(iqr(truth[truth > 0] if dry > 0.5 else truth), rel=0.08)


def test_an_exact_result_has_no_psnr(sky, figures_of):
    truth = sky.astype(float) / 3
    rounded = figures_of(truth, truth.astype("f4"), nest=True)["fields"]["MAP"]
    assert rounded["rmse"] > 0 and rounded["exact"] and rounded["psnr"] is None
    drowned = figures_of(truth + 1e9, (truth + 1e9).astype("f4"), nest=True)["fields"]["MAP"]
    assert not drowned["exact"] and drowned["psnr"] < 30 and not drowned["spectrum"]["hides_worst_region"]


def test_the_tally_is_exact_as_its_range_grows():
    rng, tally = np.random.default_rng(0), Tally(1)
    errors = rng.normal(size=(5, 2000)) * [[0], [1e-3], [1], [0.1], [3]]
    errors[4, 0], areas, bands = 500, rng.random((5, 2000)), rng.integers(60, size=(5, 2000))
    for piece in zip(np.zeros_like(errors), errors, areas, bands, strict=True):
        tally.add(0, *piece)
    histogram = tally.histogram()
    assert histogram["shares"] == pytest.approx(
        np.histogram(errors, histogram["edges"], weights=areas)[0] / areas.sum()
    )
    assert histogram["beyond"] == pytest.approx(areas[4, 0] / areas.sum())
    expected = [np.sqrt(np.average(errors[bands == band] ** 2, weights=areas[bands == band])) for band in range(60)]
    assert tally.by_latitude(-90, 90)["rmse"] == pytest.approx(expected)


@pytest.mark.parametrize("unit", [1e-43, 1e200])
def test_the_figures_do_not_depend_on_the_unit(sky, unit):
    maps = np.stack([sky, sky + sky.std() * NOISE / 20])
    plain = write_report(*maps, "plain.html", nest=True)["fields"]["MAP"]
    scaled = write_report(*maps * unit, "scaled.html", nest=True)["fields"]["MAP"]
    assert (scaled["rmse"] / unit, scaled["psnr"]) == pytest.approx((plain["rmse"], plain["psnr"]))
    assert scaled["spectrum"]["ratio"][2:] == pytest.approx(plain["spectrum"]["ratio"][2:])
    factor = (10.0 ** scaled["spectrum"]["unit_exponent"] / unit) ** 2
    assert scaled["spectrum"]["error"][50] * factor == pytest.approx(plain["spectrum"]["error"][50])


def test_constant_exact_and_empty_fields_make_a_page(sky):
    truth = np.stack([sky * 0 + 3, sky * 0, sky, sky * np.nan])
    result = truth + np.array([[0], [1], [0], [0]])
    same, shifted, exact, empty = write_report(truth, result, "r.html", nest=True)["fields"].values()
    assert (same["rmse"], same["psnr"], same["spectrum"], same["histogram"]) == (0, None, None, None)
    assert shifted["bias"] == pytest.approx(1) and exact["spectrum"]["right_to_multipole"] == 95
    assert (empty["pixels"], empty["rmse"]) == (0, None)


def test_partial_maps_meet_on_the_pixels_that_both_list():
    truth = np.full(12 * 256**2, hp.UNSEEN)
    truth[::1500], truth[262000:263000] = 1.0, 2.0
    result = np.where(truth == hp.UNSEEN, truth, truth + 0.5)
    result[262100:262900], result[5000:6000] = hp.UNSEEN, 9.0
    for name, values in ("in.fits", truth), ("out.fits", result):
        hp.write_map(name, values, nest=True, partial=True)
    report = write_report("in.fits", "out.fits", "r.html")
    (field,) = report["fields"].values()
    assert (field["rmse"], field["missing_in_result"]) == (pytest.approx(0.5), 800) and "800" in report["notes"][0]


def test_a_series_is_weighted_by_area_and_compared_at_shared_times():
    truth = weather().t.sel(level=850)
    result = (truth + np.sin(np.radians(truth.lat)) * xr.DataArray([1, 2, 3, 4], dims="time")).isel(time=[1, 3])
    result.rename("t").to_netcdf("out.nc", encoding={"time": {"units": "minutes since 2000-01-01"}})
    weather().to_netcdf("in.nc")
    report = write_report("in.nc", "out.nc", "r.html", time="2024-02-29T12:00")
    field = report["fields"]["t"]
    assert field["by_time"]["label"] == ["2024-02-28T12:00", report["shown_time"]] and "2 of" in report["notes"][0]
    assert field["by_time"]["rmse"] == pytest.approx(np.array([2, 4]) / 3**0.5, rel=1e-3)  # sin^2 has a mean of 1/3
    assert field["rmse"] == pytest.approx((10 / 3) ** 0.5, rel=1e-3)
    bands = field["by_latitude"]
    assert bands["bias"] == pytest.approx(3 * np.sin(np.radians(bands["latitude"])), abs=0.1)
    # cos^3(lat) cos(3 lon) has l = 3 and a mean square of 8/35; the error of the last step has l = 1.
    assert field["spectrum"]["original"][3] == pytest.approx(4 * np.pi * 8 / 35 / 7, rel=5e-3)
    assert field["spectrum"]["error"][1] == pytest.approx(4 * np.pi * 16 / 3 / 3, rel=5e-3)


def test_maps_past_the_limits_have_the_spectra_of_their_means(sky, figures_of, monkeypatch):
    monkeypatch.setattr(spectra, "_MOST_NSIDE", 8)
    monkeypatch.setattr(spectra, "_MOST_SPLINE_PIXELS", 100)
    means = hp.ud_grade(sky.astype(float), 8, order_in="NESTED", order_out="RING")
    spectrum = figures_of(sky, sky, nest=True)["fields"]["MAP"]["spectrum"]
    assert spectrum["original"][2:] == pytest.approx(hp.anafast(means - means.mean(), iter=0)[2:])
    wave = weather().t[0, 0]
    spectrum = figures_of(wave, wave)["fields"]["t"]["spectrum"]
    assert (spectrum["original"][3], spectrum["sky_fraction"]) == pytest.approx((4 * np.pi * 8 / 35 / 7, 1), rel=0.1)


def test_fields_past_the_limit_are_still_in_the_table(sky, figures_of, monkeypatch):
    monkeypatch.setattr(comparison, "MOST_DRAWN", 1)
    first, second = figures_of(np.stack([sky, sky]), np.stack([sky, 2 * sky]), nest=True)["fields"].values()
    assert first["spectrum"] and not second["spectrum"] and second["rmse"] == pytest.approx(rms(sky))


def test_a_model_is_scored_on_a_finer_grid_and_in_its_gaps(sky, figures_of):
    coarse = sky.reshape(-1, 4).mean(1)
    coarse[:100] = np.nan
    field = fit_field(coarse, nest=True, device="cpu", epochs=2)
    for fill_gaps in False, True:
        figures = figures_of(sky, field, nest=True, fill_gaps=fill_gaps)["fields"]["MAP"]
        assert figures["rmse"] == pytest.approx(rms(field.render(32, fill_gaps=fill_gaps) - sky), rel=1e-4)
        assert figures["missing_in_result"] == (0 if fill_gaps else 400)


def test_a_model_brings_its_own_hdu_and_fields(sky, tmp_path):
    tables = []
    for values in sky, sky.reshape(-1, 4).mean(1):
        tables.append(fits.BinTableHDU.from_columns([fits.Column(name, "E", array=values) for name in "AB"]))
        tables[-1].header.update(PIXTYPE="HEALPIX", ORDERING="NESTED", NSIDE=hp.get_nside(values))
    fits.HDUList([fits.PrimaryHDU(), *tables]).writeto("in.fits")
    field = fit_field("in.fits", hdu=2, field="B", device="cpu", nside_grid=8, epochs=2)
    field.save("m.safetensors")
    report = write_report("in.fits", "m.safetensors", "r.html")
    assert list(report["fields"]) == ["B"] and report["input"]["grid"] == "Nside 16"
    assert report["fields"]["B"]["rmse"] == pytest.approx(rms(field.render() - values), rel=1e-3)
    size = (tmp_path / "m.safetensors").stat().st_size
    assert report["result"]["bits_per_value"] == pytest.approx(8 * size / len(values))
    assert report["result"]["pass_errors"] and "Training curve" in (tmp_path / "r.html").read_text()


def test_a_model_is_evaluated_at_the_times_of_the_input(figures_of):
    weather().to_netcdf("in.nc")
    field = fit_field(weather().isel(time=[0, 3]), field="t", select={"level": 850}, device="cpu", epochs=2)
    by_time = figures_of("in.nc", field)["fields"]["t"]["by_time"]["rmse"]
    assert len(by_time) == 4 and max(by_time) < 0.1
    one_step = figures_of("in.nc", field, select={"time": "2024-02-29"})["fields"]["t"]
    assert one_step["rmse"] == pytest.approx(by_time[2])


def test_a_compressed_file_brings_its_own_selection(figures_of):
    weather().to_netcdf("in.nc")
    choices = ["--field", "q", "--select", "level=850", "--select", "time=2024-02-29"]
    compress(["in.nc", "-o", "c.fhz", "--max-error", "2", *choices])
    report = figures_of("in.nc", "c.fhz")
    assert report["result"]["kind"] == "compressed file" and list(report["fields"]) == ["q"]
    assert 0.5 < report["fields"]["q"]["max_error"] <= 2 and report["fields"]["q"]["pixels"] == 37 * 72


def test_points_and_regions_have_no_spectra():
    region = weather().t[0, 0].sel(lat=slice(20, 60), lon=slice(-30, 40))
    for name, values in ("in.csv", region), ("out.csv", region + 0.25):
        values.reset_coords(drop=True).to_dataframe().to_csv(name)
    for truth, result in (region, region + 0.25), ("in.csv", "out.csv"):
        field = write_report(truth, result, "r.html", overwrite=True)["fields"]["t"]
        assert (field["rmse"], field["pixels"], field["spectrum"]) == (pytest.approx(0.25), region.size, None)
        assert 17 < field["by_latitude"]["latitude"][0] < 21


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in.fits coarse.fits -o r.html", "Nside 32 and the result on Nside 16"),
        ("in.fits ecliptic.fits -o r.html", "ecliptic"),
        ("in.fits empty.fits -o r.html", "no value where the input has one"),
        ("in.fits absent.fits -o r.html", "absent.fits"),
        ("absent.fits in.fits -o r.html", "absent.fits"),
        ("in.fits in.fits -o r.html --field X", "no column 'X'"),
        ("in.fits coarse.fits -o r.html --field B", "the result has no field B"),
        ("in.fits in.fits -o r.html --time 3", "not a series"),
        ("in.fits in.fits -o r.html --fill-gaps", "only a model"),
        ("in.fits in.fits -o r.pdf", ".html"),
        ("in.fits in.fits -o r.html --json r.html", "different names"),
        ("in.fits in.fits -o r.html --json in.fits --overwrite", "would change the input"),
        ("in.fits in.fits -o r.html --json coarse.fits", "--overwrite"),
    ],
)
def test_mistakes_get_one_line_and_write_nothing(sky, tmp_path, capsys, arguments, message):
    hp.write_map("in.fits", [sky, sky], coord="G", column_names=["A", "B"])
    hp.write_map("coarse.fits", sky[:3072], column_names=["A"])
    hp.write_map("ecliptic.fits", sky, coord="E")
    hp.write_map("empty.fits", sky * np.nan)
    capsys.readouterr()
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and len(list(tmp_path.iterdir())) == 4


def test_other_names_units_and_levels_are_pointed_out(figures_of):
    truth, result = weather().t[0].sel(level=500), weather().q[0].sel(level=850).assign_attrs(units="C")
    names, units, levels = figures_of(truth, result)["notes"]
    assert "result's q" in names and "in C" in units and "level=850" in levels


def test_a_single_map_is_not_compared_with_a_whole_series():
    series = weather().t.sel(level=850)
    with pytest.raises(InputError, match="--select time"):
        write_report(series, series.mean("time"), "r.html")
