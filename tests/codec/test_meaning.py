"""Compression keeps faint regions beside bright ones, and keeps what a field's values mean."""

import healpy as hp
import numpy as np
import pytest
import xarray as xr
import zarr

from fasthp import InputError, compress, compress_map
from fasthp.codec.reader import describe
from fasthp.codec.zarr_codecs import FhzCodec, FhzCompressor
from tests.codec.test_codec import assert_within, awkward_field, on_grid, round_trip, smooth

SHAPE = 96, 192  # a patch of 15 degrees is 8 by 8
AIMS = [{}, {"max_error": 0.7}, {"max_relative_error": 0.2}, {"bpp": 5}]


def worst_ratio(values, decoded):
    """Return the largest RMSE over the interquartile range, of patches [patches, pixels]."""
    values, ratios = values.astype("f8"), [0.0]
    for truth, errors in zip(values, decoded - values, strict=True):
        if errors.any():
            spread = np.subtract(*np.percentile(truth[truth != 0] if np.mean(truth == 0) > 0.5 else truth, [75, 25]))
            ratios.append(np.sqrt(np.mean((errors / spread) ** 2)))
    return max(ratios)


def boxes(values, row, column):
    return values[row:, column:][:88, :184].reshape(11, 8, 23, 8).swapaxes(1, 2).reshape(-1, 64)


HARD = {
    "outliers": lambda field, other: np.where(other > 2.9, 1e9 * other, field),
    "sentinel": lambda field, other: np.where(other > 0.5, -9999, 280 + field),
    "two sentinels": lambda field, other: np.where(other > 1, 1e20, np.where(other < -1, -9999, field)),
    "step": lambda field, other: field + 1e5 * (other > 0),
    "decades": lambda field, _: np.exp(4 * field),
    "rain": lambda field, _: np.maximum(field - 0.3, 0) ** 2,
    "masked": lambda field, other: field * (other > 0),
}


@pytest.mark.parametrize("name", HARD)
def test_by_default_a_patch_anywhere_is_within_2_percent_of_its_spread(name, tmp_path):
    random = np.random.default_rng(0)
    values = HARD[name](smooth(random, SHAPE), smooth(random, SHAPE)).astype("f4")
    result, decoded = round_trip(on_grid(values), tmp_path, effort=1)
    for corner in [(0, 0), (3, 5), (7, 1)]:
        assert worst_ratio(boxes(values, *corner), boxes(decoded.t.values, *corner)) <= 0.02
    aligned = (array.reshape(12, 8, 24, 8).swapaxes(1, 2).reshape(-1, 64) for array in (values, decoded.t.values))
    assert result.worst_patches[0] == pytest.approx(worst_ratio(*aligned), rel=0.01)
    assert result.bits_per_pixel < 20


def test_the_real_faint_sky_survives_the_default(data_dir, tmp_path):
    dust = hp.read_map(data_dir / "healpix/planck_857ghz_nside128.fits", nest=True).astype("f4")
    result, decoded = round_trip(dust, tmp_path, nest=True, effort=1)
    assert worst_ratio(dust.reshape(192, -1), decoded.MAP.values.reshape(192, -1)) <= 0.02
    assert result.bits_per_pixel < 4


@pytest.mark.parametrize("mark", [-9999, 1e20])
def test_a_sentinel_is_exact_and_takes_no_accuracy_from_a_size(mark, tmp_path):
    values, errors = 280 + smooth(np.random.default_rng(0), (48, 96)).astype("f4"), []
    for gap in (np.nan, mark):
        marked = values.copy()
        marked[:9] = gap
        decoded = round_trip(on_grid(marked), tmp_path, bpp=3, effort=1)[1].t.values
        np.testing.assert_array_equal(decoded[:9], marked[:9])
        errors.append(np.std(decoded[9:] - values[9:]))
    assert errors[1] < 1.2 * errors[0]


def test_a_relative_bound_holds_on_awkward_fields(tmp_path):
    random = np.random.default_rng(4)
    for _ in range(30):
        values, share = awkward_field(random)[0], 10 ** random.uniform(-9, -0.01)
        codec = FhzCompressor(max_relative_error=share)
        stored = round_trip(on_grid(values), tmp_path, max_relative_error=share, effort=1)[1].t.values
        for decoded in (stored, codec.decode(codec.encode(values))):
            assert_within(decoded, values, np.inf)
            assert not (np.abs(decoded.astype(np.longdouble) - values) > share * np.abs(values.astype("g"))).any()


def test_a_relative_bound_is_used_and_named(tmp_path, capsys):
    values = np.exp(9 * np.sin(3 * hp.pix2vec(16, np.arange(3072), nest=True)[0]))
    hp.write_map(tmp_path / "in.fits", values, nest=True, dtype="f8")
    compress.main([str(tmp_path / "in.fits"), "-o", str(tmp_path / "map.fhz"), "--max-relative-error", "0.01"])
    for said in (capsys.readouterr().out, describe(tmp_path / "map.fhz")[-1]):
        assert "within 0.01 of each value's own size" in said
    assert (tmp_path / "map.fhz").stat().st_size < values.size
    with pytest.raises(InputError, match="only one of"):
        compress_map(values, tmp_path / "other.fhz", nest=True, max_error=1, max_relative_error=0.1)


def meaningful_fields():
    random = np.random.default_rng(0)
    field, other = smooth(random, (40, 60)), smooth(random, (40, 60))
    fields = {
        "cloud": np.clip(50 + 60 * field, 0, 100),
        "variance": np.exp(4 * field),
        "masked": field * (other > 0),
        "counts": np.rint(30 * np.exp(field)),
    }
    return {name: values.astype("f4") for name, values in fields.items()}


def assert_meaning_kept(values, decoded):
    assert values.min() <= decoded.min() and decoded.max() <= values.max()
    assert (decoded[values == 0] == 0).all()
    assert (decoded % 1 == 0).all() or (values % 1 != 0).any()


@pytest.mark.parametrize("aim", AIMS)
def test_ranges_zeros_whole_numbers_and_classes_are_kept(aim, tmp_path):
    data = xr.Dataset({name: on_grid(values) for name, values in meaningful_fields().items()})
    data["soil"] = (data.cloud // 20).assign_attrs(flag_values=list(range(6)))
    _, decoded = round_trip(data, tmp_path, effort=1, lossy_integers=True, **aim)
    for name in data:
        assert_meaning_kept(data[name].values, decoded[name].values)
    assert (decoded.soil == data.soil).all() and (decoded.cloud != data.cloud).any()


def test_whole_floats_are_exact_by_default(tmp_path):
    counts = 1000 * meaningful_fields()["counts"] + 1
    np.testing.assert_array_equal(round_trip(on_grid(counts), tmp_path)[1].t, counts)


@pytest.mark.parametrize("write_once", [False, True])
@pytest.mark.parametrize("bound", [{"max_error": 0.7}, {"max_error": 6.3}, {"max_relative_error": 0.2}])
def test_the_zarr_codec_keeps_ranges_zeros_and_whole_numbers(bound, write_once):
    codec = FhzCompressor(**bound, write_once=write_once)
    for values in meaningful_fields().values():
        assert_meaning_kept(values, codec.decode(codec.encode(values)))


@pytest.mark.parametrize("aim", AIMS)
def test_an_accumulation_never_falls(aim, tmp_path):
    rain = 1 + np.maximum(smooth(np.random.default_rng(0), (5, 30, 60)), 0).cumsum(0) * 9
    rain += 0.3 * smooth(np.random.default_rng(1), (30, 60))
    result, decoded = round_trip(on_grid(rain).assign_attrs(cell_methods="time: sum"), tmp_path, effort=1, **aim)
    assert (np.diff(decoded.t, axis=0) >= 0).all() and bool((decoded.t != rain).any()) == bool(aim)
    assert (np.abs(decoded.t - rain) <= (0.2 * np.abs(rain) if "max_relative_error" in aim else 0.7)).all()
    assert result.bits_per_pixel <= aim.get("bpp", 64)


@pytest.mark.parametrize("seed", range(8))
def test_writing_a_chunk_in_parts_keeps_the_bound(seed):
    random = np.random.default_rng(seed)
    values = (smooth(random, (6, 10, 12)) * 10 ** random.uniform(-1, 2) + random.choice([0, 300])).astype("f4")
    values[:2] = np.rint(values[:2])
    bound, relative, axis = 10 ** random.uniform(-4, 1), seed % 4 > 1, seed % 3
    settings = {"max_relative_error": bound / 20} if relative else {"max_error": bound}
    versions = [
        {"serializer": FhzCodec(**settings), "compressors": None},
        {"compressors": FhzCompressor(**settings), "zarr_format": 2},
    ]
    layout = {"shape": values.shape, "chunks": values.shape, "fill_value": random.choice([0, np.nan])}
    array = zarr.create_array({}, dtype="f4", **layout, **versions[seed % 2])
    for place in range(values.shape[axis]):
        where = (slice(None),) * axis + (place,)
        array[where] = values[where]
    assert (np.abs(array[:] - values.astype("f8")) <= (bound / 20 * np.abs(values) if relative else bound)).all()
