"""Levels, steps and fields are predicted from each other, and a file comes back whole, on its own grid."""

import numpy as np
import pytest
import xarray as xr
from astropy.io import fits

from fasthp import InputError, compress, compress_map, decompress, decompress_map
from fasthp.codec import placement
from fasthp.codec.reader import describe, open_compressed
from fasthp.codec.request import Request
from fasthp.codec.writer import compress_source
from fasthp.io.source import read_whole
from tests import native_grids
from tests.codec.test_codec import assert_within, on_grid, round_trip, smooth
from tests.codec.test_damage import forge, parts

LEVELS = xr.DataArray([1000.0, 850, 500], dims="level", attrs={"units": "hPa"})


def alike(count, random, shape=(40, 48)):
    """Return planes that share their noise, which nothing in one plane predicts."""
    noise = random.standard_normal(shape)
    return np.stack([smooth(random, noise.shape) + (1 + 0.1 * number) * noise for number in range(count)])


def cube(random):
    """Return two variables at 2 times and 3 levels, whose gaps grow from level to level."""
    ground = smooth(random, (40, 48))
    levels = [
        on_grid(np.where(ground > 1.5 - place, np.nan, steps))
        for place, steps in enumerate(alike(6, random).reshape(3, 2, 40, 48))
    ]
    t = xr.concat(levels, LEVELS).transpose("time", "level", ...)
    return xr.Dataset({"t": t, "u": (-30 * t).astype("f4"), "height": on_grid(ground)})


@pytest.mark.parametrize("dimension", ["time", "level", "member", "field"])
def test_planes_that_are_alike_cost_less_together(dimension, tmp_path):
    values = alike(3, np.random.default_rng(0), (90, 120))
    data = on_grid(values).rename(time=dimension)
    data = data if dimension == "time" else data.assign_coords({dimension: [1000, 850, 500]})
    data = data.to_dataset("field").rename({1000: "a", 850: "b", 500: "c"}) if dimension == "field" else data
    result, decoded = round_trip(data, tmp_path, max_error=0.02, effort=1)
    assert_within(decoded.to_dataarray().values.reshape(values.shape), values, 0.02)
    alone = round_trip(on_grid(values[0]), tmp_path, max_error=0.02, effort=1)[0]
    assert result.size - result.metadata_size < 0.8 * 3 * (alone.size - alone.metadata_size)


def test_a_cube_comes_back_the_same_on_any_number_of_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(placement, "PIECE_TILES", 5)
    data, bounds, files = cube(np.random.default_rng(0)), {"u": 0.5, "t": 0.01, "height": 0}, []
    for count in (1, 3):
        monkeypatch.setattr(placement, "THREADS", count)
        _, decoded = round_trip(data, tmp_path, max_error=bounds, effort=1)
        files.append((tmp_path / "map.fhz").read_bytes())
    assert files[0] == files[1] and "3 x level" in describe(tmp_path / "map.fhz")[3]
    xr.testing.assert_identical(decoded.copy(data={name: data[name].values for name in data}), data)
    for name, bound in bounds.items():
        assert_within(decoded[name].values, data[name].values, bound)
    last = decompress_map(tmp_path / "map.fhz", time="2020-01-01T06:00")
    xr.testing.assert_equal(last.u, decoded.u.isel(time=[1]))


def test_a_series_meets_its_size_with_less_error_than_its_steps_alone(tmp_path):
    values = alike(3, np.random.default_rng(0), (60, 80))
    result, together = round_trip(on_grid(values), tmp_path, bpp=4, effort=1)
    alone = round_trip(on_grid(values[2]), tmp_path, bpp=4.5, effort=1)[1]
    assert 3.85 < result.bits_per_pixel <= 4 and np.std(together.t[2] - values[2]) < np.std(alone.t - values[2])


@pytest.mark.parametrize(
    "change", [{"links": [[1], [1], [1]]}, {"links": [[0], [1], [2]]}, {"links": [[0], [1]]}, {"run": 99}, {"run": 0}]
)
def test_impossible_links_are_refused(change, tmp_path):
    compress_map(on_grid(alike(3, np.random.default_rng(0), (8, 8))), tmp_path / "map.fhz", effort=1)
    metadata, index, blobs = parts((tmp_path / "map.fhz").read_bytes())
    (tmp_path / "map.fhz").write_bytes(forge(metadata, index | change, blobs))
    with pytest.raises(InputError, match="index"):
        open_compressed(tmp_path / "map.fhz")


@pytest.mark.parametrize("grid", [native_grids.octahedral(24), native_grids.rotated(), native_grids.tripolar()])
def test_a_native_grid_comes_back_as_it_was(grid, tmp_path):
    lat, lon = native_grids.degrees(grid)
    values = np.where(np.abs(lat - 45) < 3, np.nan, native_grids.smooth(lat, lon)).astype("f4")
    result = compress_source(native_grids.held(grid, t=values), tmp_path / "map.fhz", Request(0.01, effort=1))
    assert result.size - result.metadata_size < values.nbytes / 6
    assert_within(read_whole(open_compressed(tmp_path / "map.fhz"))[0], values, 0.01)
    decompress.main([str(tmp_path / "map.fhz"), "-o", str(tmp_path / "out.nc")])
    written = xr.load_dataset(tmp_path / "out.nc").t
    assert_within(written.values.ravel(), values, 0.01)
    np.testing.assert_allclose(written.cf["latitude"].values.ravel(), lat, atol=1e-5)


def table(nside, **columns):
    hdu = fits.BinTableHDU(np.rec.fromarrays(list(columns.values()), names=list(columns)))
    hdu.header.update(PIXTYPE="HEALPIX", NSIDE=nside, ORDERING="NESTED")
    return hdu


@pytest.fixture
def extended(tmp_path, monkeypatch):
    """A FITS file with an image, a table before its map, a second map, and a table with a heap."""
    monkeypatch.chdir(tmp_path)
    wave = np.sin(np.arange(768) / 9)
    bands = fits.BinTableHDU(np.rec.fromarrays([[1.0, 2.0]], names="E_MIN"), name="BANDS")
    ragged = fits.BinTableHDU.from_columns([fits.Column("BEAM", "PE()", array=[[1], [2, 3]])], name="BEAM")
    hdus = [fits.PrimaryHDU(np.eye(3)), bands, table(8, F23=wave, F41=2 * wave), table(4, Q=wave[:192]), ragged]
    hdus[2].header["BANDSHDU"] = "BANDS"
    fits.HDUList(hdus).writeto("in.fits")
    return wave


@pytest.mark.parametrize(("flags", "kept"), [("--field all", [0, 1, 2, 3, 4]), ("--hdu 3", [0, 1, 3, 4])])
def test_other_extensions_are_kept_exactly(flags, kept, extended, capsys):
    compress.main(["in.fits", "-o", "map.fhz", "--max-error", "0.01", *flags.split()])
    decompress.main(["map.fhz", "-o", "out.fits"])
    assert "also kept, exactly: HDU 0" in capsys.readouterr().out
    with fits.open("in.fits") as before, fits.open("out.fits") as after:
        for place, (old, new) in enumerate(zip([before[number] for number in kept], after, strict=True)):
            if place == 2:
                assert_within(new.data.field(0), old.data.field(0), 0.01)
                assert new.header.get("BANDSHDU") == old.header.get("BANDSHDU")
            else:
                assert fits.HDUDiff(old, new).identical
    decompress.main(["map.fhz", "-o", "out.nc"])
    assert "left out, as only FITS holds them: HDU 0, HDU 1 (BANDS)" in capsys.readouterr().out


def test_columns_along_an_axis_keep_their_names(extended):
    compress_map("in.fits", "map.fhz", axis={"frequency": [23, 41]}, max_error=0.01)
    assert decompress_map("map.fhz").F.frequency.values.tolist() == [23, 41]
    decompress.main(["map.fhz", "-o", "out.fits"])
    assert_within(fits.getdata("out.fits", 2)["F41"].astype("f8"), 2 * extended, 0.01)


def test_a_truncated_extension_is_refused(extended, tmp_path):
    (tmp_path / "in.fits").write_bytes((tmp_path / "in.fits").read_bytes()[:-2870])
    with pytest.raises(InputError, match="HDU 4 of the FITS file is truncated"):
        compress_map("in.fits", "map.fhz")
    assert not (tmp_path / "map.fhz").exists()
