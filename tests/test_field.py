"""Fitting, sampling, rendering and the model file, from Python."""

import json

import healpy as hp
import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from fasthp import InputError, fit_field, load_field
from fasthp.evaluation.holdout import Holdout
from fasthp.models.file import checksum


def rmse(found, expected):
    return np.sqrt(np.nanmean((np.float64(found) - expected) ** 2))


@pytest.fixture(scope="module")
def gappy(sky):
    values = sky.copy()
    values[1000:3000], values[5000:9000:7] = hp.UNSEEN, np.nan
    return np.where(np.abs(values) < 1e9, values, np.nan), fit_field(
        values, nest=True, nside_grid=np.int64(16), device="cpu"
    )


def test_error_is_that_of_least_squares_and_is_reported_truly(sky, device):
    pixels, weights = hp.get_interp_weights(8, *hp.pix2ang(32, np.arange(len(sky)), nest=True))
    design = np.zeros((len(sky), 768))
    np.add.at(design, (np.arange(len(sky)), pixels), weights)
    best = rmse(design @ np.linalg.solve(design.T @ design, design.T @ sky), sky)
    field = fit_field(sky, nest=True, nside_grid=8, device=device)
    error, score = rmse(field.render(), sky), field.summary.fields["MAP"]
    assert error < 1.03 * best
    assert score.rmse == pytest.approx(error, rel=1e-3)
    assert score.psnr == pytest.approx(20 * np.log10(np.ptp(sky) / error), abs=0.01)
    assert field.summary.backend == {"cpu": "numba", "cuda": "triton"}[device]


@pytest.mark.parametrize("nside", [1, 2, 12, 32])
def test_default_fit_gives_back_a_ring_map(nside, device):
    values = np.random.default_rng(0).standard_normal(12 * nside**2)
    rendered = fit_field(values, nest=False, device=device).render()
    assert rendered.dtype == np.float64
    assert rmse(rendered, values) < (0.25 if nside == 12 else 1e-3)  # no level has the pixels of Nside 12


@pytest.mark.parametrize(("scale", "offset"), [(1e-7, 0), (1e9, 0), (1e-250, 0), (1e200, 0), (1e-3, 1e9)])
def test_fit_does_not_depend_on_the_unit(sky, scale, offset):
    plain, scaled = (
        fit_field(np.float64(sky) * s + o, nest=True, nside_grid=16, device="cpu") for s, o in ((1, 0), (scale, offset))
    )
    assert rmse((scaled.render() - offset) / scale, sky) == pytest.approx(rmse(plain.render(), sky), rel=0.02)


def test_constants_denormals_and_bright_sources(sky, device):
    assert (fit_field(np.full(768, 1e-43, "f4"), nest=True, device=device).render() == np.float32(1e-43)).all()
    for values in sky * np.float32(1e-43), np.where(np.arange(len(sky)) % 4001, sky, 1e9):
        assert rmse(fit_field(values, nest=True, device=device).render(), values) < 0.01 * np.float64(values).std()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"features": 3, "levels": 3, "width": 40, "depth": 3},
        {"features": 1, "epochs": 12},
        {"preset": "paper", "epochs": 3},
    ],
    ids=["default", "odd shapes", "fewer features than columns", "paper"],
)
def test_several_columns_with_their_own_units_and_gaps(sky, device, settings):
    values = np.stack([sky, 1e-6 * sky[::-1] + 1])
    values[1, :500] = np.nan
    rendered = fit_field(values, nest=True, nside_grid=16, device=device, **settings).render()
    np.testing.assert_array_equal(np.isnan(rendered), np.isnan(values))
    for found, expected in zip(rendered, values, strict=True):
        assert rmse(found, expected) < (0.6 if settings.get("features") == 1 else 0.25) * np.nanstd(expected)


def test_held_out_pixels_never_reach_the_model(sky, device):
    hidden = Holdout(0.2, 5).hides(torch.arange(len(sky))).numpy()
    assert hidden.mean() == pytest.approx(0.2, abs=0.01)
    settings = {"nest": True, "nside_grid": 16, "holdout": 0.2, "seed": 5, "deterministic": True, "device": device}
    field, spoiled = (fit_field(values, **settings) for values in (sky, np.where(hidden, np.float32(1e6), sky)))
    np.testing.assert_array_equal(field.render(), spoiled.render())
    score = field.summary.fields["MAP"]
    assert score.holdout_rmse == pytest.approx(rmse(field.render()[hidden], sky[hidden]), rel=1e-3)
    assert score.rmse == pytest.approx(rmse(field.render()[~hidden], sky[~hidden]), rel=1e-3)

    around = hp.get_all_neighbours(32, np.flatnonzero(hidden), nest=True)
    weights = np.array([1, 0.3] * 4)[:, None] * (around >= 0) * ~hidden[around]
    assert score.baseline_rmse == pytest.approx(
        rmse((weights * sky[around]).sum(0) / weights.sum(0), sky[hidden]), 1e-4
    )


def test_gaps_stay_missing_unless_filled(gappy, device):
    values, field = gappy[0], gappy[1].to(device)
    for nside, nest in (32, True), (32, False), (64, True), (24, False):
        theta, phi = hp.pix2ang(nside, np.arange(12 * nside**2), nest=nest)
        rendered, sampled = field.render(nside, nest=nest, pixels="points"), field.sample(theta=theta, phi=phi)
        assert np.nanmax(np.abs(rendered - sampled)) < 0.02
        assert nside == 24 or np.array_equal(np.isnan(rendered), np.isnan(sampled))
        agree = np.isnan(rendered) == np.isnan(values[hp.ang2pix(32, theta, phi, nest=True)])
        assert agree.all() or (nside == 24 and agree.mean() > 0.97)  # those centres lie on pixel edges
    filled = field.render(fill_gaps=True)
    assert np.abs(filled).max() < 1.2 * np.nanmax(np.abs(values))
    np.testing.assert_allclose(filled, gappy[1].render(fill_gaps=True), atol=0.02)


def test_a_mask_hides_its_pixels(sky):
    mask = np.arange(768) % 5 > 0
    field = fit_field(sky, nest=True, mask=mask, nside_grid=8)
    np.testing.assert_array_equal(np.isnan(field.render()), np.repeat(~mask, 16))
    assert field.summary.fields["MAP"].missing_pixels == 16 * (~mask).sum()


def test_an_array_masks_a_file_in_the_files_ordering(sky, tmp_path):
    hp.write_map(tmp_path / "ring.fits", sky, dtype=np.float32)
    mask = np.arange(len(sky)) > 999
    np.testing.assert_array_equal(np.isnan(fit_field(tmp_path / "ring.fits", mask=mask).render()), ~mask)


def test_sample_takes_coordinates_in_every_form(gappy, device):
    field = gappy[1].to(device)
    expected = field.sample(theta=np.radians(120), phi=np.radians(200), fill_gaps=True)
    assert isinstance(expected, np.float32)
    found = field.sample(lon=[[200], [-160], [920], [np.nan]], lat=[-30, -30], fill_gaps=True)
    np.testing.assert_allclose(found, [[expected] * 2] * 3 + [[np.nan] * 2], rtol=1e-5)
    assert np.ptp(field.sample(lon=np.arange(360)[::-1], lat=90, fill_gaps=True)) < 1e-4
    assert field.sample(lon=[], lat=[]).shape == (0,)
    assert np.isfinite(field.sample(theta=np.float32(np.pi), phi=-1e-20))
    for wrong in {"lon": 0, "lat": 91}, {"lon": 0}, {"lon": 0, "theta": 1}, {"lon": "east", "lat": 0}:
        with pytest.raises(InputError):
            field.sample(**wrong)


def test_sample_is_differentiable_in_the_coordinates(gappy, device):
    field = gappy[1].to(device)
    lon, lat = (torch.rand(200, dtype=torch.float64, device=device).mul(80).requires_grad_() for _ in range(2))
    values = field.sample(lon=lon, lat=lat, fill_gaps=True)
    torch.testing.assert_close(
        values, field.sample(lon=lon.detach(), lat=lat.detach(), fill_gaps=True), atol=0.02, rtol=0
    )
    for slope, (dx, dy) in zip(torch.autograd.grad(values.sum(), [lon, lat]), np.eye(2) * 0.01, strict=True):
        ahead, behind = (field.sample(lon=lon + s * dx, lat=lat + s * dy, fill_gaps=True) for s in (1, -1))
        assert ((ahead - behind) / 0.02 - slope).abs().median() < 0.01 * slope.abs().median()


def test_a_partial_map_has_a_small_model(tmp_path, device):
    for centre in (359, 20), (10, 89.5):
        pixels = np.sort(hp.query_disc(1024, hp.ang2vec(*centre, lonlat=True), 0.03, nest=True))
        values = np.full(12 * 1024**2, hp.UNSEEN, "f4")
        values[pixels] = np.random.default_rng(0).standard_normal(len(pixels))
        hp.write_map(tmp_path / "patch.fits", values, nest=True, partial=True, overwrite=True, dtype="f4")
        fit_field(tmp_path / "patch.fits", device=device).save(tmp_path / "model")
        assert (tmp_path / "model").stat().st_size < 1e6
        theta, phi = hp.pix2ang(1024, np.r_[pixels, pixels[-1] + 10**6], nest=True)
        found = load_field(tmp_path / "model", device).sample(theta=theta, phi=phi)
        np.testing.assert_allclose(found, np.r_[values[pixels], np.nan], atol=1e-3)


def test_the_file_gives_back_the_field(gappy, tmp_path):
    gappy[1].save(tmp_path / "model")
    loaded = load_field(tmp_path / "model", "cpu")
    np.testing.assert_array_equal(loaded.render(), gappy[1].render())
    assert loaded.info == gappy[1].info and loaded.training["nside_grid"] == 16


def test_a_model_that_is_not_finite_is_never_saved(gappy, tmp_path):
    field = fit_field(gappy[0], nest=True, device="cpu")
    field.save(tmp_path / "model")
    before = (tmp_path / "model").read_bytes()
    field.model.tensors()["grid"][7, 0] = np.nan
    with pytest.raises(InputError, match="not finite"):
        field.save(tmp_path / "model")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_a_damaged_file_is_an_error_and_never_a_crash(gappy, tmp_path):
    good, bad = tmp_path / "good", tmp_path / "bad"
    gappy[1].save(good)
    with safe_open(good, "pt") as file:
        text = file.metadata()["fasthp"]
    changes = [("format_version", None, 4), ("architecture", "nsides", [8192]), ("architecture", "width", "64")]
    changes += [("architecture", "regions", [[0, 1, 2, 3, 4]]), ("normalisation", "means", []), ("map", "nside", 2)]
    changes += [(key, None, value) for key in ("architecture", "map", "normalisation") for value in (None, 3, [], {})]
    for key, inner, value in changes:
        record = json.loads(text)
        record[key] = record[key] | {inner: value} if inner else value
        record["checksum"] = checksum(load_file(good), record)
        save_file(load_file(good), bad, {"fasthp": json.dumps(record)})
        with pytest.raises(InputError):
            load_field(bad)
    whole = good.read_bytes()
    zeroed, retyped = whole[:-9000] + bytes(4096) + whole[-4904:], whole.replace(b"MAP", b"MOP")
    for content in b"", whole[:-5], b"\xff" * 100, zeroed, retyped:
        bad.write_bytes(content)
        with pytest.raises(InputError):
            load_field(bad)


@pytest.mark.parametrize(
    "wrong",
    [
        {"nest": None},
        {"nside_grid": 48},
        {"nside_grid": 16384},
        {"features": 17},
        {"levels": 9, "nside_grid": 16},
        {"width": 0},
        {"holdout": 1.0},
        {"lr": -1},
        {"preset": "other"},
        {"device": "tpu"},
        {"device": "cuda:99"},
        {"max_memory": "lots"},
        {"max_memory": "1MB"},
        {"mask": np.zeros(12)},
    ],
    ids=str,
)
def test_bad_settings_are_refused(sky, wrong):
    with pytest.raises(InputError):
        fit_field(sky, **{"nest": True} | wrong)
