"""Realisations, standard errors and variances, as a user meets them."""

import ducc0
import healpy as hp
import numpy as np
import pytest
import xarray as xr
from astropy.io import fits

from fasthp import InputError, fit_field, load_field
from fasthp.__main__ import main
from fasthp.fitting.fit import fit_source
from fasthp.fitting.settings import Settings
from perf import skies
from tests.helpers import rms

SPECTRUM = 1e3 / (np.arange(17) + 2.0) ** 2
SKY, KEPT = skies.temperature(SPECTRUM, 8, 0).astype("f4"), skies.galactic_mask(8)
MASKED = np.where(KEPT, SKY, np.nan)


def fit(data, **settings):
    return fit_field(data, **({"nest": False} if isinstance(data, np.ndarray) else {}), device="cpu", **settings)


@pytest.fixture(scope="module")
def masked():
    return fit(MASKED)


def test_a_seed_gives_one_draw_that_keeps_the_data(masked):
    first, errors = masked.render(fill_gaps=True, realisation=1, errors=True)
    again, other = (masked.render(fill_gaps=True, realisation=seed) for seed in (1, 2))
    assert np.array_equal(first, again) and (first != other)[~KEPT].all()
    assert np.array_equal(first[KEPT], SKY[KEPT]) and not errors[KEPT].any() and (errors[~KEPT] > 0).all()


def test_a_realisations_file_says_that_it_is_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hp.write_map("sky.fits", np.where(KEPT, SKY, hp.UNSEEN), column_names=["T"], column_units="uK", dtype="f4")
    hp.write_cl("cl.fits", SPECTRUM)
    main(["fit", "sky.fits"])
    for name in "drawn.fits", "drawn.nc":
        main(f"render sky.safetensors -o {name} --fill-gaps --realisation 7 --errors --spectrum cl.fits".split())
    header = fits.getheader("drawn.fits", 1)
    assert "realisation" in header["REALISAT"] and header["REALSEED"] == 7
    assert (header["TTYPE2"], header["TUNIT2"]) == ("T_STD", "uK")
    assert "realisation" in str(xr.load_dataset("drawn.nc").attrs)


def test_a_positive_field_stays_positive_and_its_draw_follows_the_local_amplitude():
    heights = hp.pix2vec(16, np.arange(3072))[2]
    ripples, kept = skies.temperature((np.arange(40) + 2.0) ** -2, 16, 0), np.arange(3072) % 64 > 7
    for values in np.exp(3 * heights + ripples), ripples * np.where(heights > 0, 10, 1):
        field = fit(np.where(kept, values, np.nan))
        draw, errors = field.render(fill_gaps=True, realisation=0, errors=True)
        assert draw.min() > 0 or values.min() < 0
        bright, faint = ~kept & (heights > 0.75), ~kept & (heights < -0.75)
        assert all(rms(part[bright]) > 5 * rms(part[faint]) for part in (draw - values, errors))
        assert 0.4 < rms((field.render(fill_gaps=True) - values)[faint]) / rms(errors[faint]) < 2


def test_a_regional_series_has_draws_and_errors_for_each_step():
    lat, lon = np.linspace(60, 20, 15), np.linspace(0, 57, 20)
    places = np.meshgrid(lon, lat)
    truth = hp.get_interp_val(skies.temperature((np.arange(64) + 2.0) ** -3, 32, 0), *places, lonlat=True)
    truth, hole = np.stack([truth, 10 * truth]), np.hypot(places[0] - 30, places[1] - 40) < 12
    time = np.array(["2000-01-01", "2000-01-02"], "M8[ns]")
    given = xr.DataArray(np.where(hole, np.nan, truth), {"time": time, "lat": lat, "lon": lon}, name="t")
    drawn = fit(given).to_xarray(fill_gaps=True, realisation=0, errors=True)
    errors = drawn.t_STD.values[:, hole]
    np.testing.assert_allclose(drawn.t.values[:, ~hole], truth[:, ~hole], atol=1e-4)
    np.testing.assert_allclose(errors[1], 10 * errors[0], rtol=0.02)
    assert 0.7 < rms((drawn.t.values - truth)[:, hole] / errors) < 2.2 and "realisation" in drawn.attrs


def test_pure_e_on_a_lattice_stays_e_and_its_draw_stays_tame():
    """Such a smooth field would let a solve magnify what blocks disagree on."""
    lat, lon, options = np.linspace(90, -90, 33), np.arange(64) * 360 / 64, {"spin": 2, "lmax": 24, "geometry": "CC"}
    np.random.seed(0)
    modes = hp.synalm((np.arange(25) > 1) * hp.gauss_beam(0.2, 24) ** 2)
    truth = ducc0.sht.synthesis_2d(alm=np.stack([modes, 0 * modes]), ntheta=33, nphi=64, **options)
    kept = (np.abs(lat[:, None] - 20 * np.sin(np.radians(lon))) > 12) & (lon < 360)
    columns = {name: (("lat", "lon"), np.where(kept, row, np.nan)) for name, row in zip("QU", truth, strict=True)}
    field = fit(xr.Dataset(columns, {"lat": lat, "lon": lon}), field=["Q", "U"])

    def b_modes(maps):
        return rms(np.abs(ducc0.sht.analysis_2d(map=maps.astype("f8"), **options)[1]))

    for filled in field.render(fill_gaps=True), field.render(fill_gaps=True, realisation=0):
        assert b_modes(filled) < 0.2 * b_modes(truth * kept) and np.abs(filled).max() < 1.5 * np.abs(truth).max()


def test_a_bright_region_does_not_reach_faint_gaps_through_e_and_b():
    heights = hp.pix2vec(16, np.arange(3072))[2]
    stokes, kept = np.stack([np.exp(-40 * heights**2) + 0.01, 0 * heights]), np.ones(3072, bool)
    kept[hp.query_disc(16, [0.6, 0, 0.8], 0.2)] = kept[hp.query_disc(16, [1, 0, 0], 0.3)] = False
    field = fit_source(skies.as_map(np.where(kept, stokes, np.nan), "Q", "U"), Settings(device="cpu"))
    assert np.abs(field.render(fill_gaps=True) - stokes)[:, heights > 0.5].max() < 0.003


def test_each_pixel_counts_by_its_inverse_variance(tmp_path):
    variances = np.resize([0, 25, 25, 1e8, np.inf], len(SKY))
    noisy = SKY + np.sqrt(variances.clip(max=1e10)) * np.random.default_rng(0).standard_normal(len(SKY))
    field = fit(noisy, variance=variances)
    field.save(tmp_path / "model")
    estimate, errors = load_field(tmp_path / "model", "cpu").render(fill_gaps=True, errors=True)
    np.testing.assert_allclose(estimate[::5], SKY[::5], atol=1e-4)
    assert not errors[::5].any() and np.isnan(field.render()[4::5]).all()
    assert rms((estimate - SKY)[1::5]) < 4.5 and rms((estimate - SKY)[3::5]) < 0.3 * SKY.std()
    assert 0.7 < rms((estimate - SKY)[variances > 0] / errors[variances > 0]) < 1.2
    (score,) = field.summary.fields.values()
    assert score.chi_square == pytest.approx(score.expected_chi_square, rel=0.2)
    assert 0.6 < rms((field.render(fill_gaps=True, realisation=0) - estimate)[1::5] / errors[1::5]) < 1.3


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"realisation": -1}, "seed"),
        ({"spectrum": SPECTRUM}, "give one of them"),
        ({"errors": True, "spectrum": 1e-12 * SPECTRUM}, "one unit"),
        ({"errors": True, "spectrum": -SPECTRUM}, "not negative"),
        ({"errors": True, "spectrum": "absent.fits"}, "no such file"),
        ({"errors": True, "spectrum": __file__}, "not a table"),
    ],
)
def test_bad_requests_are_refused(masked, options, reason):
    with pytest.raises(InputError, match=reason):
        masked.render(fill_gaps=True, **options)


def test_bad_maps_are_refused():
    with pytest.raises(InputError, match="negative"):
        fit(SKY, variance=-np.ones(len(SKY)))
    with pytest.raises(InputError, match="too few"):
        fit(np.where(np.arange(len(SKY)) < 5, SKY, np.nan)).render(errors=True)
