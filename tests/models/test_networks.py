"""The coordinate networks, and models of a given precision or size."""

import json
import random
from pathlib import Path

import healpy as hp
import numpy as np
import pytest
import torch
import xarray as xr
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from scipy.special import sph_harm_y
from scipy.stats import kstest

from fasthp import InputError, fit_field, load_field
from fasthp.fitting.settings import MODELS
from fasthp.models.encodings import Harmonics, standard_normals
from fasthp.models.file import checksum
from fasthp.models.model import scale_times, time_waves_for
from fasthp.models.pyramid import PyramidArchitecture
from fasthp.sphere.levels import HealpixLevels
from tests.fitting.test_latlon import make_map

STORED = Path(__file__).parents[1] / "stored"
DAMAGED = "v1", "v2_series", "v2_upsampled", "v2_fourier", "v2_hashgrid", "v2_timed", "v3_decoder", "v3_series"


@pytest.fixture(scope="module")
def z500(data_dir):
    with xr.open_dataset(data_dir / "latlon/ecmwf_z500_0p5.nc") as data:
        return data.z[::6, ::6].load()


@pytest.mark.parametrize("model", MODELS)
def test_every_model_learns_real_weather_and_survives_its_file(z500, model, device, tmp_path):
    field = fit_field(z500, model=model, device=device, **({} if model in MODELS[:2] else {"steps": 250}))
    assert field.summary.fields["z"].rmse < 0.1 * float(z500.std())
    field.save(tmp_path / "model")
    np.testing.assert_array_equal(load_field(tmp_path / "model", device).render(nside=4), field.render(nside=4))


@pytest.mark.parametrize(
    ("preset", "weights"), [("fourier", 82_561), ("fourier-small", 11_009), ("fourier-large", 394_753)]
)
def test_presets_have_the_published_sizes(preset, weights):
    assert fit_field(np.arange(12.0), nest=True, preset=preset, steps=1).summary.parameters == weights


def test_fourier_frequencies_are_normal_and_never_change():
    assert kstest(standard_normals(1, 5000), "norm").pvalue > 0.01
    assert standard_normals(0, 3) == [0.102783203125, 0.7933502197265625, 0.7969512939453125]


def test_harmonics_are_scipys():
    theta, phi = torch.rand(2, 50, dtype=torch.float64) * 3.14
    expected = []
    for degree in range(12):
        orders = np.arange(degree + 1)[:, None]
        terms = (
            sph_harm_y(degree, orders, theta.numpy(), phi.numpy())
            * (-1.0) ** orders
            * np.sqrt(4 * np.pi * (1 + (orders > 0)))
        )
        expected += [terms.real, terms.imag[1:]]
    np.testing.assert_allclose(Harmonics(12)(theta, phi, theta).T, np.concatenate(expected), atol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "mlp", "coordinates": "lonlat", "activation": "gelu", "width": 24, "depth": 2},
        {"preset": "fourier-context", "context": 19, "batch_size": 512, "sigma": 1, "frequencies": 16, "width": 24},
        {"model": "hashgrid", "levels": 3, "features": 3, "growth": 2},
    ],
    ids=lambda settings: next(iter(settings.values())),
)
def test_networks_take_their_flags_and_are_differentiable(settings):
    values = hp.pix2vec(8, np.arange(768))[2] + np.array([[0], [3]])
    field = fit_field(values, nest=False, steps=300, device="cpu", **settings)
    assert np.std(field.render() - values) < 0.05
    lat = torch.linspace(-50, 50, 40, dtype=torch.float64, requires_grad=True)
    (slope,) = torch.autograd.grad(field.sample(lon=10.0, lat=lat)[0].sum(), lat)
    assert float(slope.mean()) == pytest.approx(np.sin(np.radians(50)) / 50, rel=0.2)


@pytest.mark.parametrize(("precision", "share", "error"), [("float16", 0.55, 1e-3), ("int8", 0.3, 0.02)])
def test_fewer_bits_give_a_smaller_file_and_the_reported_error(sky, tmp_path, precision, share, error):
    exact, small = (fit_field(sky, nest=True, device="cpu", width=8, precision=p) for p in (None, precision))
    exact.save(tmp_path / "exact")
    small.save(tmp_path / "small")
    assert (tmp_path / "small").stat().st_size < share * (tmp_path / "exact").stat().st_size
    rendered = load_field(tmp_path / "small", "cpu").render()
    np.testing.assert_array_equal(rendered, small.render())
    assert small.summary.fields["MAP"].rmse == pytest.approx(np.std(rendered - sky), rel=0.02)
    assert np.std(rendered - sky) < error * sky.std()


@pytest.mark.parametrize(
    ("data", "settings"),
    [
        (make_map(), {"max_size": "8KB"}),
        (make_map().where(lambda t: t % 1 < 0.9), {"max_size": 14000, "model": "healpix"}),
        (make_map(hours=[0, 6, 12]), {"max_size": "40KB"}),
        (make_map(), {"max_size": "20KB", "model": "fourier", "steps": 100, "sigma": 1}),
        (make_map(), {"max_size": "20KB", "model": "hashgrid", "steps": 100}),
    ],
    ids=["equirect", "gaps", "series", "fourier", "hashgrid"],
)
def test_a_model_fills_its_size_and_no_more(data, settings, tmp_path):
    field = fit_field(data, device="cpu", **settings)
    field.save(tmp_path / "model")
    limit = int(str(settings["max_size"]).replace("KB", "000"))
    assert 0.75 * limit < (tmp_path / "model").stat().st_size <= limit
    assert field.summary.fields["t"].rmse < 0.25 * float(data.std())


@pytest.mark.parametrize(
    "wrong",
    [
        {"max_size": "1KB"},
        {"max_size": "9KB", "nside_grid": 64},
        {"sigma": 3},
        {"model": "siren", "nside_grid": 4},
        {"model": "siren", "preset": "fourier"},
        {"model": "fourier", "sigma": 0},
        {"model": "mlp", "activation": "step"},
        {"precision": "int1"},
        {"precision": "int4", "model": "siren", "context": 9},
        {"growth": 1},
    ],
    ids=str,
)
def test_bad_settings_are_refused(sky, wrong):
    with pytest.raises(InputError):
        fit_field(sky, nest=True, **wrong)


def places_in(record):
    for key, value in record.items() if isinstance(record, dict) else list(enumerate(record))[:4]:
        yield record, key
        if isinstance(value, dict | list):
            yield from places_in(value)


@pytest.mark.parametrize("path", [STORED / f"model_{name}.safetensors" for name in DAMAGED], ids=lambda path: path.stem)
def test_any_damage_gives_an_error_or_a_working_field(path, tmp_path):
    with safe_open(path, "pt") as file:
        text = file.metadata()["fasthp"]
    rng, bad, refused = random.Random(0), tmp_path / "bad", 0
    wrongs = [None, True, -1, 0, 3, 2**31, 10**400, 1e300, float("nan"), 0.5, "", "x", [], [0], [[]], {}]
    for _ in range(300):
        record, tensors = json.loads(text), load_file(path)
        if rng.random() < 0.8:
            holder, key = rng.choice(list(places_in(record)))
            holder[key] = rng.choice(wrongs)
        else:
            name = rng.choice(sorted(tensors))
            tensors[name] = rng.choice([lambda t: t[:-1], lambda t: t.double(), lambda t: t * np.nan, lambda t: -t])(
                tensors[name]
            )
        record |= {"checksum": checksum(tensors, record)} if "checksum" in record else {}
        save_file(tensors, bad, {"fasthp": json.dumps(record)})
        try:
            field = load_field(bad, "cpu")
            time = field.info.times and np.mean(field.info.times.values)
            assert field.sample(lon=[0, 90], lat=[90, 10], time=time).shape[-1] == 2
        except InputError:
            refused += 1
    assert refused > 100


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("hours", [np.arange(200), np.arange(8760), np.r_[0, 9000:9100], np.arange(10**6)], ids=len)
def test_a_network_in_16_bits_can_tell_every_step_from_the_next(hours, dtype):
    waves, levels = time_waves_for(hours.tolist()), HealpixLevels((1,))
    shape = PyramidArchitecture(
        levels=levels, features=1, width=4, depth=1, outputs=1, skip=False, timed=True, time_waves=waves
    )
    inputs = shape.encode_time(scale_times(torch.tensor(hours, dtype=torch.float64), hours.tolist())).to(dtype)
    assert inputs.float().unique(dim=1).shape[1] == len(hours) and (waves == 0) == (len(hours) == 200)


def test_a_long_series_keeps_its_short_cycle(tmp_path):
    hours = np.arange(1500)
    data = make_map(np.array([30.0, -30]), np.arange(0, 360, 90.0), hours) * 0
    data = data + xr.DataArray(np.sin(hours * np.pi / 48), dims="time", name="t")
    fit_field(data, preset="paper", width=64, depth=2, epochs=12, device="cpu").save(tmp_path / "model")
    assert np.std(load_field(tmp_path / "model").render(time=data.time.values[::7]) - data.values[::7]) < 0.35
