"""Maps come back from .fhz files within their bound, or at their size, with their masks and metadata."""

import healpy as hp
import numpy as np
import pytest
import xarray as xr
from astropy.io import fits
from scipy import ndimage

from fasthp import InputError, __version__, compress, compress_map, decompress, decompress_map
from fasthp.codec import encoder
from fasthp.codec import placement as layout
from fasthp.codec.reader import describe, is_compressed, open_compressed
from fasthp.codec.sizing import StepSearch
from fasthp.io.inputs import open_map
from fasthp.io.source import read_whole, tile_pixels
from fasthp.sphere.grids import Healpix


def smooth(random, shape):
    field = ndimage.gaussian_filter(random.standard_normal(shape), 3, mode="wrap")
    return field / field.std()


def on_grid(values, name="t"):
    *steps, rows, columns = values.shape
    coords = {"time": np.datetime64("2020-01-01", "ns") + np.arange(sum(steps)) * np.timedelta64(6, "h")}
    coords = (coords if steps else {}) | {"lat": np.linspace(-90, 90, rows), "lon": np.arange(columns) * 360 / columns}
    return xr.DataArray(values, coords, name=name, attrs={"units": "K", "long_name": "a <b>field</b>"})


def round_trip(data, tmp_path, **options):
    result = compress_map(data, tmp_path / "map.fhz", overwrite=True, **options)
    assert result.size == (tmp_path / "map.fhz").stat().st_size
    return result, decompress_map(tmp_path / "map.fhz")


def assert_within(decoded, values, bound):
    assert decoded.dtype == values.dtype and np.array_equal(np.isnan(decoded), np.isnan(values))
    assert np.nanmax(np.abs(decoded.astype(np.longdouble) - values)) <= bound


def awkward_field(random):
    """Return a field with some of: spikes, noise, plateaus, an offset, gaps, one sign and an extreme unit."""
    shape = random.integers(2, 70, 2)
    values = smooth(random, shape) + random.choice([0, 0.01, 3]) * random.standard_normal(shape)
    values = random.choice([np.positive, np.exp, np.rint, lambda v: np.maximum(v, 0.5), np.ones_like])(values)
    values += random.choice([0, 0, 300, -1e7])
    values[random.random(shape) < random.choice([0, 0.01])] *= 10 ** random.uniform(1, 14)
    gaps = [random.random(shape) < 0.3, random.random(shape) < 0.97, smooth(random, shape) > 0, np.zeros(shape, bool)]
    values.flat[1:][gaps[random.integers(4)].flat[1:]] = np.nan
    dtype, units = (np.float32, [1e-42, 1e-20, 1, 1e6]) if random.random() < 0.5 else (np.float64, [1e-315, 1, 1e280])
    unit = random.choice(units)
    return (values * unit).astype(dtype), float(unit * 10 ** random.uniform(-9, 2))


@pytest.mark.parametrize("seed", range(4))
def test_the_bound_holds_on_awkward_fields(seed, tmp_path):
    random = np.random.default_rng(seed)
    for _ in range(25):
        values, bound = awkward_field(random)
        decoded = round_trip(on_grid(values), tmp_path, max_error=bound, effort=1)[1].t.values
        assert_within(decoded, values, bound)
        assert np.nanmin(decoded) >= 0 or np.nanmin(values) < 0


def test_awkward_fields_keep_their_size_or_their_default_bound(tmp_path):
    random = np.random.default_rng(9)
    for _ in range(20):
        values, _ = awkward_field(random)
        result, decoded = round_trip(on_grid(values), tmp_path)
        assert_within(decoded.t.values, values, result.bounds[0])
        if values.size > 1500:
            result, decoded = round_trip(on_grid(values), tmp_path, bpp=6)
            assert result.size <= 6 * values.size / 8 and np.array_equal(np.isfinite(decoded.t), np.isfinite(values))
            assert decoded.t.min() >= 0 or np.nanmin(values) < 0


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_largest_floats_stay_finite_and_zero_is_lossless(dtype, tmp_path):
    values = np.finfo(dtype).max * np.clip(smooth(np.random.default_rng(0), 768), -1, 1).astype(dtype)
    for bound in (0, float(np.finfo(dtype).max) / 50):
        compress_map(values, tmp_path / "map.fhz", nest=True, max_error=bound, overwrite=True)
        assert_within(open_compressed(tmp_path / "map.fhz").read_exact(0, 3)[1][0], values, bound)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"])
def test_integers_are_exact_unless_asked(dtype, tmp_path):
    random = np.random.default_rng(0)
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min + 1, np.iinfo(dtype).max)
    counts = (40 + 12 * smooth(random, (40, 50))).clip(0, high).astype(dtype)
    counts[3, 4], counts[20, 20] = low, high
    for values in (counts, random.integers(low, high, (40, 50), dtype, endpoint=True)):
        decoded = round_trip(on_grid(values), tmp_path, max_error=3.5)[1].t.values
        assert decoded.dtype == dtype and np.array_equal(decoded, values)
        decoded = round_trip(on_grid(values), tmp_path, max_error=3.5, lossy_integers=True)[1].t.values
        assert decoded.dtype == dtype and np.abs(decoded.astype(object) - values.astype(object)).max() <= 3


@pytest.mark.parametrize(("nside", "nest"), [(1, True), (2, False), (16, True), (16, False), (3, False), (20, False)])
def test_a_fits_table_comes_back_as_healpy_reads_it(nside, nest, tmp_path, capsys):
    x, y, z = hp.pix2vec(nside, np.arange(12 * nside**2), nest)
    columns = [np.where(z > 0.6, hp.UNSEEN, np.sin(5 * x)).astype("f4"), 1e-5 * y, (z > 0).astype("f4"), 99 * x]
    names, units, dtypes = ["I", "Q", "MASK", "HITS"], ["K", "uK", "", ""], ["f4", "f8", "f4", "i4"]
    hp.write_map(tmp_path / "in.fits", columns, nest, dtypes, False, "G", column_names=names, column_units=units)
    compress.main([str(tmp_path / "in.fits"), "-o", str(tmp_path / "map.fhz")])
    decompress.main([str(tmp_path / "map.fhz"), "-o", str(tmp_path / "out.fits")])
    said = capsys.readouterr().out
    assert "MASK (float32): exact" in said and "HITS (int32): exact" in said
    with fits.open(tmp_path / "in.fits") as before, fits.open(tmp_path / "out.fits") as after:
        assert all(before[1].header[key] == after[1].header[key] for key in ("ORDERING", "COORDSYS", "TUNIT2"))
        for name, share in zip(names, [0.01, 0.01, 0, 0], strict=True):
            values, decoded = (np.where(v == hp.UNSEEN, np.nan, v) for v in (f[1].data[name] for f in (before, after)))
            assert_within(decoded, values.ravel(), share * np.nanstd(values))
            assert before[1].data[name].dtype == after[1].data[name].dtype
    assert 0.0099 < float(said.split("Q (float64): within ")[1].split()[0]) / np.std(columns[1]) <= 0.01


def test_a_partial_map_costs_what_its_pixels_do(tmp_path):
    random = np.random.default_rng(0)
    disc = hp.query_disc(8192, [1, 1, 0.1], 0.004, nest=True)
    pixels = np.union1d(disc, random.integers(12 * 8192**2, size=20))
    values = np.sin(300 * hp.pix2vec(8192, pixels, nest=True)[0]).astype("f4")
    table = fits.BinTableHDU(np.rec.fromarrays([pixels, values], names="PIXEL,T"))
    table.header.update(PIXTYPE="HEALPIX", NSIDE=8192, ORDERING="NESTED", INDXSCHM="EXPLICIT")
    table.writeto(tmp_path / "in.fits")
    assert compress_map(tmp_path / "in.fits", tmp_path / "map.fhz", max_error=0.01).size < values.nbytes / 3
    decompress.main([str(tmp_path / "map.fhz"), "-o", str(tmp_path / "out.fits")])
    decoded = fits.getdata(tmp_path / "out.fits")
    assert np.array_equal(decoded["PIXEL"], pixels) and np.abs(decoded["T"] - values).max() <= 0.01


@pytest.mark.parametrize("nside", [16, 512, 4096])
def test_pixels_that_touch_in_a_plane_touch_on_the_sky(nside):
    tiles = np.arange(min(12 * nside**2 // 256, 12288))
    placement = layout.place_on_grid(Healpix(nside), tiles)
    planes = placement.spread(np.arange(len(placement.places)))[:, :1024:7]
    assert (
        hp.get_all_neighbours(nside, planes[..., :-1].ravel()[::5], nest=True)[4] == planes[..., 1:].ravel()[::5]
    ).all()


def test_a_partial_sky_lies_where_healpy_has_it_in_its_face():
    tiles = np.array([70, 71, 76, 77])
    x, y, _ = hp.pix2xyf(1024, tile_pixels(tiles), nest=True)
    shape, places, *_ = layout.place_on_grid(Healpix(1024), tiles)
    assert shape == (1, np.ptp(y) + 1, np.ptp(x) + 1)
    assert np.array_equal(places, (y - y.min()) * shape[2] + x - x.min())


def test_a_series_keeps_its_coordinates_and_a_run_of_steps_decodes_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("fasthp.codec.links.MAX_RUN_STEPS", 2)
    random = np.random.default_rng(0)
    values = np.where(smooth(random, (30, 40)) > 1, np.nan, smooth(random, (4, 30, 40)))
    values[2] = np.nan
    data = xr.merge([on_grid(values.astype("f4")), on_grid(100 * values, "p")]).transpose("time", "lon", "lat")
    _, decoded = round_trip(data, tmp_path, max_error=[0.001, 1])
    xr.testing.assert_identical(decoded.copy(data={name: data[name].values for name in data}), data)
    assert_within(decoded.t.values, data.t.values, 0.001)
    assert_within(decoded.p.values, data.p.values, 1)
    assert np.abs(decoded.p - data.p).max() > 0.5 and "4 steps" in describe(tmp_path / "map.fhz")[2]

    damaged = bytearray((tmp_path / "map.fhz").read_bytes())
    damaged[400] ^= 1  # in the first step's values
    (tmp_path / "map.fhz").write_bytes(damaged)
    decompress.main([str(tmp_path / "map.fhz"), "-o", str(tmp_path / "last.nc"), "--time", "2020-01-01T18:00"])
    last = decoded.isel(time=[3]).assign_attrs(history=f"fasthp {__version__} decompress")
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "last.nc"), last)
    with pytest.raises(InputError, match="checksum"):
        decompress_map(tmp_path / "map.fhz")
    with pytest.raises(InputError, match="no step at"):
        decompress_map(tmp_path / "map.fhz", time="2021-01-01")


@pytest.mark.parametrize("options", [{"max_error": 0.01}, {"bpp": 2.5}])
def test_many_pieces_give_the_same_file_on_any_number_of_threads(options, tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "PIECE_TILES", 7)
    values, files = smooth(np.random.default_rng(0), (60, 110)), []
    for count in (1, 3):
        monkeypatch.setattr(layout, "THREADS", count)
        assert_within(
            round_trip(on_grid(values), tmp_path, **options)[1].t.values, values, options.get("max_error", 0.5)
        )
        files.append((tmp_path / "map.fhz").read_bytes())
    source = open_compressed(tmp_path / "map.fhz")
    assert files[0] == files[1] and np.array_equal(source.read(5, 16).ravel(), read_whole(source)[0, 1280:4096])


def test_a_size_is_met_from_below_and_more_bits_give_less_error(sky, tmp_path):
    columns, errors = np.stack([sky, 1e6 * sky[::-1], sky > 0]), []
    for bpp, effort in ((0.7, 2), (2, 1), (4, 2)):
        result, decoded = round_trip(columns, tmp_path, nest=True, bpp=bpp, effort=effort)
        assert 0.96 * bpp < 8 * result.size / columns.size <= bpp and np.array_equal(decoded.MAP2, columns[2])
        errors.append([np.std(decoded.MAP0.values - sky), np.std(decoded.MAP1.values - columns[1]) / 1e6])
    assert (np.diff(errors, axis=0) < 0).all() and np.allclose(*np.transpose(errors), rtol=0.2)


def test_dry_regions_stay_dry(tmp_path):
    rain = np.maximum(smooth(np.random.default_rng(0), (90, 120)) - 1, 0) ** 2
    decoded = round_trip(on_grid(rain), tmp_path, max_error=0.02)[1].t.values
    assert (decoded[rain == 0] == 0).all() and abs(decoded.sum() / rain.sum() - 1) < 0.01


def test_exact_zeros_among_coarsely_stored_drizzle_cost_no_mask(tmp_path):
    random = np.random.default_rng(0)
    rain = np.exp(2 * smooth(random, (90, 120))) * 0.01 * random.exponential(size=(90, 120)) // 0.002 * 0.002
    result, decoded = round_trip(on_grid(rain), tmp_path, max_error=0.1, effort=1)
    assert_within(decoded.t.values, rain, 0.1)
    assert (decoded.t.values[rain == 0] == 0).all() and 8 * (result.size - result.metadata_size) < rain.size


def test_more_effort_gives_no_larger_a_file(tmp_path):
    data = on_grid(np.exp(smooth(np.random.default_rng(0), (60, 90))))
    sizes = [round_trip(data, tmp_path, effort=effort)[0].size for effort in (1, 2, 3)]
    assert sizes[0] >= sizes[1] >= sizes[2]


@pytest.mark.parametrize(("loss", "thinning"), [(0.01, 4), (0.015, 3), (0.025, 2), (0.05, 1)])
def test_learning_is_thinned_only_where_that_costs_little(loss, thinning):
    def trial(tuning):
        return encoder.Trial(1000 * (1 + loss * (tuning.thinning > 1)), b"", min(tuning.thinning, 3))

    assert encoder._descend(trial, paced=True).thinning == thinning


def test_the_encoder_checks_what_the_decoder_gives(sky, tmp_path, monkeypatch):
    monkeypatch.setattr("fasthp.codec.values.code_pyramid", lambda _, valid, *rest: np.zeros(valid.shape))
    with pytest.raises(RuntimeError, match="break the error bound"):
        compress_map(sky, tmp_path / "map.fhz", nest=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max-error -1", "zero or more"),
        ("--max-error nan", "finite"),
        ("--max-error 1,2", "2 bounds for 1 fields"),
        ("--max-error 1 --bpp 1", "not allowed with"),
        ("--max-relative-error 1", "below 1"),
        ("--max-relative-error 0.1 --max-error 1", "not allowed with"),
        ("--bpp 0", "above 0"),
        ("--bpp 0.001", "too few for the metadata"),
        ("-o in.fits --overwrite", "would change the input"),
    ],
)
def test_a_bad_request_gets_one_line_and_no_file(flags, message, sky, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    hp.write_map("in.fits", sky, nest=True, dtype="f4")
    with pytest.raises(SystemExit, match="2"):
        compress.main(["in.fits", "-o", "map.fhz", *flags.split()])
    said = capsys.readouterr().err
    assert message in said and said.count("\n") == 1
    assert [path.name for path in tmp_path.iterdir()] == ["in.fits"] and not is_compressed("in.fits")


# Half of the better of SZ3 and SPERR at 1% of the range, which `python -m perf.compression` measures.
@pytest.mark.parametrize(
    ("name", "most"), [("latlon/ecmwf_z500_0p5.nc", 3865 / 2), ("healpix/planck_857ghz_nside128.fits", 3250 / 2)]
)
def test_real_fields_take_half_of_what_the_peers_need(name, most, data_dir, tmp_path):
    values = read_whole(open_map(data_dir / name))
    result = compress_map(data_dir / name, tmp_path / "map.fhz", max_error=0.01 * float(np.ptp(values)), effort=1)
    assert result.size - result.metadata_size < most
    assert_within(read_whole(open_compressed(tmp_path / "map.fhz")), values, 0.01 * float(np.ptp(values)))


@pytest.mark.parametrize(
    "name",
    [
        "healpix/gadf_hpx_ccube_explicit.fits",
        "healpix/gaiadr3_counts_nside64.fits",
        "healpix/wmap_W_iqu_nside32_masked.fits",
        "healpix/wmap_mask_nside32.fits",
        "latlon/cmip3_sst_landmask_360day.nc",
    ],
)
def test_real_files_come_back_with_their_masks_and_metadata(name, data_dir, tmp_path):
    output = tmp_path / name.partition("/")[2]
    bounds = compress_map(data_dir / name, tmp_path / "map.fhz").bounds
    decompress.main([str(tmp_path / "map.fhz"), "-o", str(output)])
    before, after = (open_map(path, all_fields=True) for path in (data_dir / name, output))
    records = before.info.to_json(), after.info.to_json()
    for record in records:
        record["cards"].pop("HISTORY", None)
        record.get("dataset", {}).get("attributes", {}).pop("history", None)
    assert records[0] == records[1]
    for one, other in zip(before.steps(), after.steps(), strict=True):
        for values, decoded, bound in zip(read_whole(one), read_whole(other), bounds, strict=True):
            assert_within(decoded, values, bound)


def test_the_search_for_a_size_ends_near_it_on_rough_curves():
    random = np.random.default_rng(0)
    for _ in range(200):
        power, allowed = random.uniform(0.5, 2.5), 10 ** random.uniform(3, 6)
        search, sizes = StepSearch(10 ** random.uniform(-2, 2), 1e-9, 1e9, 0.01), []
        while not search.done:
            sizes.append(int(20 + 2e5 * np.log2(1 + search.step**-power) * random.normal(1, 0.005)))
            search.record(sizes[-1], allowed)
        assert len(sizes) <= 14 and max(size for size in sizes if size <= allowed) > 0.98 * allowed
