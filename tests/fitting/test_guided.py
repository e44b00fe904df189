"""Fits with guides, on simulated maps whose truth is known."""

from functools import cache

import healpy as hp
import numpy as np
import pandas as pd
import pytest
import xarray as xr

from fasthp import InputError, fit_field, load_field
from fasthp.__main__ import main
from fasthp.priors import gaps, relation
from fasthp.priors.smoothness import Prior
from perf.guided_picture import island
from perf.scattered import waves

FINE = island(41, 49)
COARSE, HEIGHT = FINE.t[::4, ::4], FINE.orography
NOISE = HEIGHT.copy(data=np.random.default_rng(0).standard_normal(HEIGHT.shape))
TIMES = pd.date_range("2024-01-01", periods=3, freq="6h", name="time")


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(relation, "STEPS", 8)
    monkeypatch.setattr(gaps, "choose_prior", lambda *_, **__: Prior())


def misses(field, truth=FINE.t, **when):
    return field.sample(lon=FINE.lon.values, lat=FINE.lat.values[:, None], fill_gaps=True, **when) - truth.values


def upsampled(guide=None):
    return misses(fit_field(COARSE, upsample=4, guide=guide, device="cpu"))


unguided = cache(upsampled)


def test_the_command_upsamples_with_a_guide_that_the_model_no_longer_needs(tmp_path, capsys):
    COARSE.to_netcdf("coarse.nc")
    FINE.assign(noise=NOISE).to_netcdf("ground.nc")
    guides = "ground.nc:noise", "ground.nc:orography"
    main(["fit", "coarse.nc", "--upsample=4", "--guide", *guides, "-o", "model", "--device=cpu"])
    assert "guides for upsampling: errors" in capsys.readouterr().out
    (tmp_path / "ground.nc").unlink()
    errors = misses(load_field("model"))
    assert errors.std() < 0.1 * unguided().std() and np.abs(errors[::4, ::4]).max() < 1e-3


@pytest.mark.parametrize("guide", [NOISE, 0 * HEIGHT, HEIGHT[::4, ::4], HEIGHT.assign_coords(lon=HEIGHT.lon + 99)])
def test_a_useless_guide_changes_nothing(guide):
    np.testing.assert_allclose(upsampled(guide), unguided(), atol=1e-3)


def test_a_guide_in_any_unit_helps_where_it_has_values_and_does_no_harm_elsewhere():
    errors = upsampled(1e30 * HEIGHT[::-1, :33].T)
    assert errors[:, :28].std() < 0.3 * unguided()[:, :28].std()
    assert errors[:, 33:].std() < 1.1 * unguided()[:, 33:].std()


def test_means_are_kept_and_a_positive_sky_stays_positive():
    places = np.transpose(hp.pix2vec(16, np.arange(3072), nest=True))
    dust = np.exp(waves(30)(places))
    sky = dust * (2 + places[:, 2])
    means = sky.reshape(-1, 4).mean(1)
    guided, plain = (fit_field(means, nest=True, upsample=2, guide=g, device="cpu").render(16) for g in (dust, None))
    assert np.std(guided - sky) < 0.2 * np.std(plain - sky) and guided.min() > 0
    np.testing.assert_allclose(guided.reshape(-1, 4).mean(1), means, rtol=1e-4)


@pytest.mark.parametrize("kind", ["gap", "stations"])
def test_a_guide_helps_between_the_data(kind):
    if kind == "gap":
        data = FINE.t.where((abs(FINE.lat - 45) > 1.2) | (abs(FINE.lon - 6) > 1.5))
    else:
        data = FINE.t.stack(n=("lat", "lon")).reset_index("n")[np.random.default_rng(0).permutation(FINE.t.size)[:200]]
    guided, plain = (misses(fit_field(data, guide=guide, device="cpu")).std() for guide in (HEIGHT, None))
    assert guided < 0.25 * plain


def test_each_step_of_a_series_reads_the_guide_at_its_own_time():
    guide = xr.concat([HEIGHT.copy(data=np.flip(HEIGHT.values, axes)) for axes in ((), 0, 1)], TIMES)
    truth = (290 - 0.006 * guide[1:]).rename("t")
    field = fit_field(truth[:, ::4, ::4], upsample=4, guide=guide, device="cpu")
    for time in TIMES[1:]:
        assert misses(field, truth.sel(time=time), time=time).std() < 0.05 * unguided().std()


@pytest.mark.parametrize(
    ("data", "settings", "words"),
    [
        (COARSE, {"guide": [HEIGHT] * 9}, "past the limit of 8"),
        (COARSE, {"guide": HEIGHT.values}, "pass an xarray.DataArray"),
        (COARSE, {"guide": HEIGHT * np.nan}, "a guide: every pixel"),
        (COARSE, {"guide": "absent.nc"}, "a guide: absent.nc"),
        (COARSE, {"guide": HEIGHT.expand_dims(time=TIMES)}, "the map has none"),
        (COARSE.expand_dims(time=TIMES), {"guide": HEIGHT.expand_dims(time=TIMES[:2])}, "do not span"),
        (COARSE, {"guide": HEIGHT, "model": "siren"}, "needs the default model"),
    ],
)
def test_bad_guides_are_refused(data, settings, words):
    with pytest.raises(InputError, match=words):
        fit_field(data, device="cpu", **settings)


def test_a_guide_in_another_frame_is_refused():
    for frame in "GC":
        hp.write_map(f"{frame}.fits", np.arange(768.0), coord=frame, dtype="f4")
    with pytest.raises(InputError, match="rotate a guide"):
        fit_field("G.fits", upsample=2, guide="C.fits")
