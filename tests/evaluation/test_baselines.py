"""The classical methods and the metrics, against healpy, closed forms and figures measured on real maps."""

import healpy as hp
import numpy as np
import pytest
import torch
import xarray as xr

from fasthp.evaluation.baselines import bilinear, cubic, harmonic, linear_in_time, neighbour_mean
from fasthp.evaluation.holdout import Holdout, neighbour_mean_errors
from fasthp.evaluation.metrics import Errors, measure, measure_on
from fasthp.io.source import Column, HeldMap, MapInfo
from fasthp.models.model import Normalisation
from fasthp.sphere.grids import Healpix, LatLon, Scattered

GLOBE = LatLon.cell_centred(45, 90)
REGION = LatLon.cell_centred(20, 30, (-15, 15, 40, 60))
POINTS = Scattered(*hp.vec2ang(np.random.default_rng(0).normal(size=(5000, 3))))


def smooth(grid):
    x, y, z = hp.ang2vec(*grid.centres(np.arange(grid.size))).T
    return x + 2 * y * z + z**3


def test_neighbour_mean_weighs_edges_above_corners_and_wraps():
    values = np.random.default_rng(0).normal(size=GLOBE.shape)
    values[5, 0] = values[4, 0] = np.nan
    edges, corners = values[[5, 5, 6], [1, -1, 0]], values[[4, 4, 6, 6], [1, -1, 1, -1]]
    filled = neighbour_mean(GLOBE, values.ravel()).reshape(GLOBE.shape)
    assert filled[5, 0] == pytest.approx((edges.sum() + 0.3 * corners.sum()) / 4.2)
    assert np.array_equal(filled[6:], values[6:]) and np.isnan(values[5, 0])


@pytest.mark.parametrize("grid", [Healpix(16), Healpix(12, nest=False), GLOBE, REGION, POINTS], ids=str)
def test_neighbour_mean_fills_whole_holes_within_the_known_range(grid):
    truth = smooth(grid)
    values = np.stack([np.where(truth > np.median(truth), np.nan, truth), truth * np.nan])
    filled, empty = neighbour_mean(grid, values)
    assert truth.min() <= filled.min() and filled.max() <= np.median(truth) and np.isnan(empty).all()


@pytest.mark.parametrize("grid", [Healpix(16), LatLon.cell_centred(400, 800), REGION, POINTS], ids=str)
def test_streamed_errors_are_those_of_the_filled_map(grid):
    holdout, truth = Holdout(0.05, 1), smooth(grid)
    hidden = holdout.hides(torch.arange(grid.size)).numpy()
    filled = neighbour_mean(grid, np.where(hidden, np.nan, truth))
    areas = np.sin(grid.centres(np.flatnonzero(hidden))[0]) if isinstance(grid, LatLon) else None
    source = HeldMap(MapInfo(grid, (Column("T", dtype="float64"),)), truth[None])
    total, area = neighbour_mean_errors(source, holdout, Normalisation((0.0,), (2.0,)), 2)[:, 0]
    assert 4 * total / area == pytest.approx(np.average((filled - truth)[hidden] ** 2, weights=areas), rel=1e-2)
    assert np.sqrt(4 * total / area) < 0.1 * truth.std()


def test_bilinear_on_healpix_is_healpys(sky):
    expected = hp.get_interp_val(sky, *POINTS.centres(np.arange(POINTS.size)), nest=True)
    assert bilinear(Healpix(32), sky, POINTS) == pytest.approx(expected, abs=1e-6 * float(sky.std()))


@pytest.mark.parametrize(
    ("method", "grid", "target", "bound"),
    [
        (bilinear, GLOBE, Healpix(32), 5e-3),
        (cubic, GLOBE, Healpix(64), 1e-5),
        (cubic, LatLon(tuple(np.linspace(90, -90, 46)), -180.0, 4.0, 91), POINTS, 1e-5),
        (cubic, REGION, LatLon.cell_centred(7, 9, (346, 374, 41, 59)), 1e-7),
        (harmonic, Healpix(16), Healpix(24, nest=False), 3e-2),
    ],
)
@pytest.mark.parametrize("unit", [1e-43, 1e200])
def test_smooth_fields_come_back_in_any_unit(method, grid, target, bound, unit):
    assert np.abs(method(grid, unit * smooth(grid), target) / unit - smooth(target)).max() < bound


@pytest.mark.parametrize("method", [bilinear, harmonic])
def test_gaps_stay_gaps_and_are_not_blended_in(method):
    values = np.where(smooth(Healpix(8)) > 0.5, np.nan, 7.0)
    assert method(Healpix(8), values, Healpix(16)) == pytest.approx(values.repeat(4), nan_ok=True)


def test_outside_a_region_is_missing():
    lon, lat = hp.pix2ang(32, np.arange(12288), nest=True, lonlat=True)
    outside = np.maximum(np.abs((lon + 180) % 360 - 180) - 15, np.abs(lat - 50) - 10)
    missing = np.isnan(cubic(REGION, smooth(REGION), Healpix(32)))
    assert missing[outside > 0.1].all() and not missing[outside < 0].any()


def test_linear_in_time_skips_missing_steps():
    rng = np.random.default_rng(0)
    times, new_times = np.array([0.0, 7, 15, 22, 30]), np.array([-1, 0, 3, 7, 20, 30, 40])
    values = np.where(rng.random((5, 200)) < 0.5, np.nan, rng.normal(size=(5, 200)))
    for result, pixel in zip(linear_in_time(times, values, new_times).T, values.T, strict=True):
        known = ~np.isnan(pixel)
        expected = np.interp(new_times, times[known], pixel[known]) if known.any() else new_times * np.nan
        assert result == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize("unit", [1e-43, 1e-200, 1.0, 1e200])
def test_metrics_of_pieces_add_up_in_any_unit(unit):
    truth, error, areas = np.random.default_rng(0).random((3, 1000)) - [[0], [0.4], [0]]
    pieces = np.split(np.stack([truth * unit, (truth + error) * unit, areas]), [10, 10, 700], 1)
    errors = sum((measure(*piece) for piece in pieces), Errors()) + measure([np.nan, 1], [1, np.nan])
    rmse = np.sqrt(np.average(error**2, weights=areas))
    std = np.sqrt(np.cov(truth, aweights=areas, ddof=0))
    expected = rmse, np.average(abs(error), weights=areas), np.average(error, weights=areas), abs(error).max(), std
    assert np.array([errors.rmse, errors.mae, errors.bias, errors.max_error, errors.std]) / unit == pytest.approx(
        expected
    )
    assert (errors.pixels, errors.psnr) == (1000, pytest.approx(20 * np.log10(np.ptp(truth) / rmse)))


@pytest.mark.parametrize(
    ("name", "figures"),
    [("planck_smica_nside128", (14.9, 11.8, 32.2)), ("planck_857ghz_nside128", (None, 2.30, 8.46))],
)
def test_real_skies_give_the_known_figures_or_better(data_dir, name, figures):
    grid, truth = Healpix(128), hp.read_map(data_dir / "healpix" / f"{name}.fits", nest=True)
    if figures[0]:  # on the dust map, the figure turns on which bright pixels are hidden
        hidden = Holdout(0.2, 0).hides(torch.arange(grid.size)).numpy()
        filled = neighbour_mean(grid, np.where(hidden, np.nan, truth))
        assert measure(truth[hidden], filled[hidden]).rmse == pytest.approx(figures[0], rel=0.02)
    for factor, figure in zip((2, 4), figures[1:], strict=True):
        coarse = Healpix(128 // factor), truth.reshape(-1, factor**2).mean(1)
        best = min(measure(truth, method(*coarse, grid)).rmse for method in (bilinear, harmonic))
        assert 0.85 * figure < best < 1.01 * figure


@pytest.mark.parametrize(("factor", "figure"), [(2, 3.51), (4, 9.97)])
def test_real_geopotential_gives_the_known_figures(data_dir, factor, figure):
    truth = xr.load_dataarray(data_dir / "latlon" / "ecmwf_z500_0p5.nc")
    fine, coarse = (LatLon(tuple(truth.latitude.values[::k]), 0.0, 0.5 * k, 720 // k) for k in (1, factor))
    result = cubic(coarse, truth.values[::factor, ::factor].ravel(), fine)
    assert measure_on(fine, truth.values.ravel(), result).rmse == pytest.approx(figure, rel=0.01)
