"""Many channels under a size limit share their features."""

from dataclasses import replace

import healpy as hp
import numpy as np
import pytest
import torch
import xarray as xr

from fasthp import InputError, fit_field, load_field
from fasthp.fitting.plan import make_plan
from fasthp.fitting.settings import Settings
from fasthp.io.inputs import open_data
from fasthp.models import coded
from fasthp.models.file import checksum, read_tensors, write_tensors
from fasthp.models.shared import SharedModel
from fasthp.ops.wavelets import Wavelets
from fasthp.sphere.grids import TURN, LatLon, Region
from fasthp.sphere.levels import EquirectLevels, HealpixLevels

LEVELS = {
    "healpix": HealpixLevels((12,)),
    "window": HealpixLevels((32,), (Region(32, 20, 60, TURN - TURN // 8, TURN // 4),)),
    "lattice": EquirectLevels.whole_sphere(31),
    "thinned": replace(EquirectLevels.whole_sphere(38), thinned=True),
    "regional": EquirectLevels.matching(LatLon.cell_centred(23, 35, (-10, 25, 40, 63))),
}
HEIGHTS = np.linspace(0, 1, 12)


def layers(theta, phi, hours=0.0):
    """Return [heights, *points]: three smooth patterns, mixed in shares that change with height."""
    x, y, z = np.sin(theta) * np.cos(phi + hours / 90), np.sin(theta) * np.sin(phi + hours / 90), np.cos(theta)
    patterns = np.stack([np.sin(5 * x + 3 * z), np.cos(7 * y * z + 2 * x), np.sin(6 * x * y + 4 * z)])
    return np.tensordot(np.cos(np.outer(HEIGHTS, [1, 3, 5])) + 0.1, patterns, 1)


def cube(lats=None, lons=None, hours=0.0):
    lats, lons = np.linspace(90, -90, 37) if lats is None else lats, np.arange(0, 360, 5.0) if lons is None else lons
    values = layers(*np.radians(np.meshgrid(90 - lats, lons, indexing="ij")), hours)
    height = xr.DataArray(HEIGHTS, dims="height", attrs={"units": "m", "positive": "up"})
    return xr.DataArray(values, {"height": height, "lat": lats, "lon": lons}, ["height", "lat", "lon"], "t")


def sky(nside=16):
    return layers(*hp.pix2ang(nside, np.arange(12 * nside**2), nest=True))


def saved(folder, data, size, **settings):
    """Return the field as its file gives it back."""
    order = {"nest": True} if isinstance(data, np.ndarray) else {}
    field, path = fit_field(data, max_size=size, device="cpu", **order, **settings), folder / "model"
    field.save(path)
    assert isinstance(field.model, SharedModel) and path.stat().st_size <= size
    loaded = load_field(path, "cpu")
    np.testing.assert_array_equal(loaded.render(), field.render())
    return loaded


def rms(errors):
    return np.sqrt(np.nanmean(np.square(errors)))


@pytest.mark.parametrize("level", LEVELS.values(), ids=LEVELS)
def test_wavelets_are_undone_and_nearly_orthogonal(level):
    wavelets, noise = Wavelets(level), np.random.default_rng(0).normal(size=(level.rings[0].cells, 3))
    assert sorted(np.concatenate(wavelets.bands)) == list(range(len(noise)))
    values = wavelets.synthesise(noise)
    np.testing.assert_allclose(wavelets.analyse(values), noise, atol=1e-4)
    assert (wavelets.areas @ values**2).sum() == pytest.approx((noise**2).sum(), rel=0.2)
    details = np.delete(wavelets.analyse(np.ones_like(noise)), wavelets.bands[-1], 0)
    assert np.abs(details).max() < 1e-3


def test_the_stream_gives_back_any_codes_and_is_near_their_entropy():
    wavelets, random = Wavelets(LEVELS["lattice"]), np.random.default_rng(0)
    features = np.rint(random.laplace(size=(len(wavelets.areas), 6)) * [1e7, 0, 3, 3, 3, 0.1])
    others = [random.integers(-(1 << 30), 1 << 30, shape) for shape in [(6, 6), (8, 6), (3, 6), (5,), (6,)]]
    codes = coded.Codes(*(part.astype(np.int32) for part in (features, *others)))
    stream = coded.encode(codes, wavelets)
    decoded = coded.decode(np.pad(stream, (0, 9)), [part.shape for part in codes], wavelets)
    for found, given in zip(decoded, codes, strict=True):
        np.testing.assert_array_equal(found, given)
    even = np.rint(random.laplace(size=features.shape) * 3).astype(np.int32)
    length = len(coded.encode(coded.Codes(even, *map(np.zeros_like, codes[1:])), wavelets))
    assert 32 * length < 1.05 * even.size * np.log2(2 * np.e * 3)


def test_a_sky_is_right_at_its_pixels_and_between_them_and_the_same_in_every_run(tmp_path):
    field = saved(tmp_path, sky(), 12_000, deterministic=True)
    assert rms(field.render() - sky()) < 2e-3
    theta, phi = (torch.tensor(angles, requires_grad=True) for angles in hp.pix2ang(7, np.arange(12 * 7**2)))
    values, angles = field.sample(theta=theta, phi=phi), (theta.detach().numpy(), phi.detach().numpy())
    assert rms(values.detach().numpy() - layers(*angles)) < 0.01
    slope = (layers(angles[0] + 1e-6, angles[1]) - layers(*angles))[0] / 1e-6
    assert rms(torch.autograd.grad(values[0].sum(), theta)[0].numpy() - slope) < 0.1 * rms(slope)
    first = (tmp_path / "model").read_bytes()
    saved(tmp_path, sky(), 12_000, deterministic=True)
    assert (tmp_path / "model").read_bytes() == first


def test_gaps_may_differ_by_level_and_channels_may_be_constant(tmp_path):
    data = cube(np.linspace(70, 20, 31), np.linspace(-30, 40, 43))
    data = data.where(np.sin(data.lon / 9) * np.cos(data.lat / 7) < 0.9 - data.height)
    data[3] = 2.5
    found = saved(tmp_path, data, 22_000).render()
    np.testing.assert_array_equal(np.isnan(found), np.isnan(data))
    assert rms(found - data.values) < 2e-3 and (found[3] == 2.5).all()


@pytest.mark.parametrize("lats", [np.linspace(90, -90, 37), np.linspace(87.5, -87.5, 36)], ids=["poles", "no poles"])
def test_a_wind_blows_across_the_poles(tmp_path, lats):
    def wind(lon, lat, height):  # a turn about the x axis
        return np.sin(np.radians(lat)) * np.cos(np.radians(lon)) * (1 + height), -np.sin(np.radians(lon)) * (1 + height)

    frame = cube(lats)[::4]
    u, v = (xr.zeros_like(frame) + part for part in wind(frame.lon, frame.lat, frame.height))
    field = saved(tmp_path, xr.Dataset({"u": u, "v": v}), 9000, field=["u", "v"])
    lon, lat = (part.ravel() for part in np.meshgrid(np.arange(3, 360, 17.0), [90, 89, 86, 83, -88.5, -90]))
    found = field.sample(lon=lon, lat=lat, at={"height": 0.0})
    np.testing.assert_allclose(found, wind(lon, lat, 0.0), atol=0.02)


def test_a_series_has_a_model_for_each_step(tmp_path):
    hours = xr.DataArray([0.0, 3.0, 6.0], dims="time", name="time")
    data = xr.concat([cube(hours=hour)[::2] for hour in hours.values], hours)
    field = saved(tmp_path, data, 20_000)
    assert rms(field.render() - data.values) < 0.01
    assert rms(field.render(time=1.5) - cube(hours=1.5)[::2].values) < 0.02


def test_a_small_size_takes_a_coarser_grid(tmp_path):
    field = saved(tmp_path, sky(64)[::3], 5000)
    assert field.model.architecture.level.nsides[0] < 64
    assert rms(field.render() - sky(64)[::3]) < 0.03
    with pytest.raises(InputError, match="raise --max-size"):
        fit_field(sky(), nest=True, max_size=2000)


def test_bright_sources_do_not_erase_the_faint_sky(tmp_path):
    data = np.exp(3 * sky()[::2])
    found = saved(tmp_path, data, 11_000).render()
    faint = data < np.median(data, axis=1, keepdims=True)
    assert rms((found - data)[faint]) < 0.2 * data[faint].std()
    assert rms(found - data) < 0.02 * data.std() and found.min() >= 0
    assert (found.max(1) < 1.02 * data.max(1)).all()


def test_the_network_is_kept_where_it_learns_what_no_matrix_can(tmp_path):
    noise = np.random.default_rng(0).normal(size=12 * 32**2)
    data = np.stack([noise, noise, noise, np.abs(noise)]) + 0.02 * sky(32)[::3]
    field = saved(tmp_path, data, 8000)
    error = rms(field.render() - data)
    field.model.weights.zero_()
    assert error < 0.97 * rms(field.render() - data)


@pytest.mark.parametrize(
    ("data", "settings"),
    [
        (sky()[:1], {}),
        (sky(), {"max_size": "100KB"}),
        (sky(), {"nside_grid": 8}),
        (sky(), {"precision": "int4"}),
        (sky(), {"max_size": None}),
    ],
    ids=["one channel", "room for float16", "a given grid", "a given precision", "no limit"],
)
def test_other_maps_keep_their_methods(data, settings):
    plan = make_plan(open_data(data, nest=True), Settings(**{"max_size": "25KB"} | settings))
    assert type(plan.method).__name__ in ("DecoderMethod", "ExactMethod")


def test_a_stored_model_gives_back_its_map_and_a_malformed_one_is_refused(pytestconfig, tmp_path):
    path = pytestconfig.rootpath / "tests/stored/model_v3_shared.safetensors"
    data = np.vstack([sky(8)[:9:3], np.exp(4 * sky(8)[9])])
    assert rms((load_field(path, "cpu").render() - data) / data.std(1, keepdims=True)) < 0.01
    tensors, record = read_tensors(path, "model")
    record["architecture"] |= {"nside": 8192}
    write_tensors(tensors, record | {"checksum": checksum(tensors, record)}, tmp_path / "model")
    with pytest.raises(InputError, match="damaged model: cells times features"):
        load_field(tmp_path / "model", "cpu")


def test_the_manuals_example(pytestconfig, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec((pytestconfig.rootpath / "docs/channels.md").read_text().split("```")[1].removeprefix("python"), names)
    assert isinstance(names["field"].model, SharedModel)


def test_weather_on_levels_beats_principal_components_in_zfp(data_dir, tmp_path):
    from perf.channels import Channels, components_in_zfp

    data = xr.load_dataset(data_dir / "latlon/ecmwf_tuv_37levels.nc").isel(level=slice(20, 25))
    channels, size = Channels(open_data(data, field="all")), int(0.9 / 8 * 15 * 121 * 240)
    found = saved(tmp_path, data, size, field="all").render().reshape(channels.values.shape)
    assert channels.errors(found)["error"] < channels.errors(components_in_zfp(channels, size))["error"] * 0.8
