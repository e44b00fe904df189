"""What the writers make of types, names, other grids and other times."""

import copy
import gzip
from dataclasses import replace

import healpy as hp
import numpy as np
import pytest
import xarray as xr
import xdggs
from astropy.io import fits
from matplotlib.image import imread
from numpy.testing import assert_array_equal

from fasthp.errors import InputError
from fasthp.io.arrays import array_map
from fasthp.io.cf.output_axes import on_axes_of
from fasthp.io.cf.xarray_writer import to_dataset
from fasthp.io.fits import hdus as fits_hdus
from fasthp.io.inputs import open_data, open_map
from fasthp.io.source import Axis, Column, HeldMap, MapInfo, Series, Times, all_tiles, along_axes, read_whole
from fasthp.io.writers import check_format, write_map
from fasthp.sphere.grids import Healpix, LatLon, Scattered
from tests.helpers import to_array

DAYS = "days since 2001-01-01"


@pytest.fixture
def climate():
    coords = {
        "time": ("time", np.array([15, 45, 75], "i4"), {"units": DAYS, "calendar": "360_day", "bounds": "time_bnds"}),
        "plev": ("plev", [85000.0], {"units": "Pa"}),
        "y": ("y", np.array([-45, 45], "f4"), {"units": "degrees_north", "bounds": "y_bnds"}),
        "x": ("x", [-120, 0, 120], {"units": "degrees_east"}),
        "expver": ("time", ["0001", "0001", "0005"]),
    }
    attributes = {"units": "K", "flags": np.array([1, 2], "i1"), "GRIB_Nx": 3, "grid_mapping": "crs"}
    variables = {
        "ta": (("time", "plev", "y", "x"), np.arange(18, dtype="f4").reshape(3, 1, 2, 3), attributes),
        "time_bnds": (("time", "nv"), [[0, 30], [30, 60], [60, 90]]),
        "y_bnds": (("y", "nv"), [[-90, 0], [0, 90]]),
        "crs": ((), 0, {"grid_mapping_name": "latitude_longitude"}),
    }
    return xr.Dataset(variables, coords, {"title": "温度 <b>", "version": np.float32(1.1), "limit": np.inf})


def counting(info, **changes):
    """Return a map or series whose values count the pixels in storage order, plus 1000 a step."""
    info = replace(info, **changes)

    def step(number):
        return HeldMap(info.without_times(), np.arange(info.npix)[None] + 1000.0 * number)

    return step(0) if info.times is None else Series(info, all_tiles(info.npix), step)


def written(source, folder, suffix=".nc"):
    write_map(source, folder / f"out{suffix}")
    return xr.load_dataset(folder / f"out{suffix}", decode_times=False)


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
def test_bounds_labels_and_attributes_come_back(climate, tmp_path, suffix):
    copied = written(open_data(climate), tmp_path, suffix)
    xr.testing.assert_equal(copied, climate.set_coords("crs"))
    assert copied.attrs == climate.attrs and copied.time.attrs == climate.time.attrs
    assert_array_equal(copied.ta.attrs["flags"], np.array([1, 2], "i1"), strict=suffix == ".nc")


def test_to_dataset_is_what_xarray_reads_from_the_file(climate, tmp_path):
    write_map(open_data(climate), tmp_path / "out.nc")
    xr.testing.assert_identical(to_dataset(open_data(climate)), xr.load_dataset(tmp_path / "out.nc"))
    decoded = xr.decode_cf(climate).ta
    xr.testing.assert_equal(to_dataset(open_data(decoded)).ta, decoded)
    climate.time.attrs = {"units": "months since 0000-01-01"}
    assert_array_equal(to_dataset(open_data(climate, field="ta")).time, [15, 45, 75])


def test_another_grid_gets_plain_coordinates_and_keeps_the_rest(climate, tmp_path):
    info = open_data(climate).info
    other = written(counting(info, grid=LatLon.cell_centred(2, 4)), tmp_path)
    assert other.ta.dims == ("time", "plev", "lat", "lon") and other.attrs == climate.attrs
    assert (other.lat.values.tolist(), other.lon.values.tolist()) == ([-45, 45], [45, 135, 225, 315])
    assert_array_equal(other.ta[1, 0], 1000 + np.arange(8).reshape(2, 4)[::-1])
    assert set(other.ta.attrs) == {"units", "flags"} and "y_bnds" not in other and "time_bnds" in other


def test_the_coordinates_of_another_file(climate, tmp_path):
    like = open_data(climate).info
    plain = MapInfo(like.grid, (Column("T"),))
    other = written(counting(on_axes_of(plain, like)), tmp_path)
    assert_array_equal(other["T"], [[3, 4, 5], [0, 1, 2]])
    xr.testing.assert_identical(other.y_bnds.drop_vars("crs"), climate.y_bnds)
    assert other["T"].grid_mapping == "crs"


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
@pytest.mark.parametrize("nest", [True, False])
def test_a_series_on_healpix_cells(climate, tmp_path, suffix, nest):
    source = counting(open_data(climate).info, grid=Healpix(2, nest))
    other = written(source, tmp_path, suffix)
    assert_array_equal(other.ta[2, 0], 2000 + (np.arange(48) if nest else hp.ring2nest(2, np.arange(48))))
    assert xdggs.decode(other).dggs.grid_info.indexing_scheme == ("nested" if nest else "ring")
    again = open_map(tmp_path / f"out{suffix}")
    assert (again.info.grid, again.info.times) == (source.info.grid, source.info.times)


@pytest.mark.parametrize("values", [(85000.0,), (72500.0, 60000.0)])
@pytest.mark.parametrize("recorded", [False, True])
def test_other_levels_and_further_variables(climate, tmp_path, values, recorded):
    info = open_data(climate.reindex(plev=[85000.0, 50000.0]).assign_coords(layer=("plev", [1, 2]))).info
    axes = (Axis("plev", values, "Pa", "log"),)
    columns = [*along_axes(Column("ta"), axes, [0]), *along_axes(Column("ta_STD"), axes, [0])]
    columns += along_axes(Column("ps"), axes, [])
    info = MapInfo(info.grid, tuple(columns), dataset=info.dataset if recorded else {}, axes=axes)
    other = written(HeldMap(info, np.arange(len(columns))[:, None] + np.zeros(6)), tmp_path)
    assert (other.plev.values.tolist(), other.plev.units, other.ps.ndim) == (list(values), "Pa", 2)
    assert_array_equal(other.ta_STD[:, 0, 0], len(values) + np.arange(len(values)))
    assert ("layer" in other.coords) == (recorded and len(values) == 1)


def test_other_times(climate, tmp_path):
    info = open_data(climate).info
    some = written(counting(info, times=replace(info.times, values=(45, 75))), tmp_path)
    xr.testing.assert_identical(some.time_bnds.drop_vars("crs"), climate.time_bnds[1:])
    new = written(counting(info, times=replace(info.times, values=(20.5,))), tmp_path)
    assert new.time.values.tolist() == [20.5] and not {"time_bnds", "expver"} & set(new.variables)
    assert (new.time.units, new.time.calendar, new.ta.dims) == (DAYS, "360_day", climate.ta.dims)
    assert written(open_data(climate).at(1), tmp_path).ta.dims == ("plev", "y", "x")
    single = open_data(climate, select={"time": 15}).info
    assert written(counting(single, times=Times((1, 2))), tmp_path).ta.shape == (2, 1, 2, 3)


@pytest.mark.parametrize("partial", [False, True])
@pytest.mark.parametrize(("nside", "nest"), [(2, True), (256, True), (4, False), (3, False)])
def test_a_fits_map_in_netcdf(tmp_path, nside, nest, partial):
    values = np.arange(12.0 * nside**2)
    values[::3] = np.nan
    source = array_map(values, nest=nest)
    source.info = replace(source.info, partial=partial, cards={"COORDSYS": "G", "FREQ": 143})
    dataset = written(source, tmp_path)
    assert_array_equal(dataset.MAP, values[~np.isnan(values)] if partial else values)
    assert_array_equal(dataset.cell, dataset.MAP if partial else np.arange(len(values)))
    again = open_map(tmp_path / "out.nc")
    assert replace(again.info, dataset={}) == source.info
    assert_array_equal(to_array(again, nest=nest)[0], values)


@pytest.mark.parametrize("scheme", ["ring", "nested"])
def test_a_partial_store_keeps_its_own_cells(tmp_path, scheme):
    grid = {"grid_name": "healpix", "level": 5, "indexing_scheme": scheme}
    dataset = xr.Dataset({"t": ("cells", [1, np.nan, 3])}, {"cell_ids": ("cells", np.array([9000, 7, 12], "u8"), grid)})
    xr.testing.assert_identical(written(open_data(dataset), tmp_path, ".zarr"), dataset)


@pytest.mark.parametrize("suffix", [".fits", ".zarr", ".nc"])
@pytest.mark.parametrize("masked", [False, True])
def test_integers_and_truth_values_come_back_exactly(tmp_path, suffix, masked):
    kept, count = np.arange(768) % 3 > 0, np.arange(768)
    columns = {"b1": count % 2 == 0, "f4": count.astype("f4"), "i1": count.astype("i1"), "u1": count.astype("u1")}
    for name in ("i2", "u2", "i4", "u4", "i8", "u8"):
        columns[name] = np.iinfo(name).max - count.astype(name)
    dataset = xr.Dataset({name: ("cell", values) for name, values in columns.items()})
    source = open_data(dataset, nest=True, all_fields=True, mask=kept if masked else None)
    if suffix == ".zarr":
        (source.info.dataset).clear()  # for the converter's layout
    write_map(source, tmp_path / f"out{suffix}")
    _, back = open_map(tmp_path / f"out{suffix}", all_fields=True).read_exact(0, 3)
    widened = {"b1": "u1", "i1": "i2", "u1": "i2"} if masked else {}  # no number is left to mark a gap
    for (name, values), column in zip(columns.items(), back, strict=True):
        assert column.dtype == widened.get(name, name)
        expected = np.ma.masked_where(~kept & masked, values)
        assert np.ma.masked_invalid(column).tolist() == expected.tolist()
    if suffix == ".fits" and not masked:
        for name, values in columns.items():
            assert fits.getdata(tmp_path / "out.fits")[name].tolist() == values.tolist()


def test_a_source_of_floats_with_an_integer_column(tmp_path):
    info = MapInfo(LatLon.cell_centred(2, 2), (Column("n", "", "int16"),))
    for suffix in (".nc", ".zarr"):
        dataset = written(HeldMap(info, np.array([[-32768, 0, np.nan, 7]], "f4")), tmp_path, suffix)
        assert dataset.n.encoding["dtype"] == "i2"
        assert_array_equal(dataset.n, [[-32768, 0], [np.nan, 7]])


@pytest.mark.parametrize("suffix", [".nc", ".zarr", ".fits"])
@pytest.mark.parametrize("dataset", [False, True])
def test_names_stay_text(tmp_path, suffix, dataset):
    names = ["../up", "a/b", "cell", "PIXEL", ".zarray", "zarr.json", "x\1\ny ", "'" * 300, "-温", "__x", "T", "t"]
    info = open_data(xr.DataArray(np.ones(12)), nest=True).info if dataset else MapInfo(Healpix(1), ())
    info = replace(info, columns=tuple(Column(name, "it's\nEND " * 20, "int32") for name in names))
    values = np.arange(12.0 * len(names)).reshape(-1, 12)
    write_map(HeldMap(info, values), tmp_path / f"out{suffix}")
    assert [path.name for path in tmp_path.iterdir()] == [f"out{suffix}"]
    again = open_map(tmp_path / f"out{suffix}", **({"all_fields": True} if suffix == ".fits" else {"fields": names}))
    assert_array_equal(read_whole(again), values)
    assert suffix == ".fits" or again.info.columns == info.columns


def test_attributes_that_netcdf_cannot_hold_become_text(climate, tmp_path):
    climate.attrs = {"nested": {"a": [1]}, "yes": True, "none": None, "a/b": ["x", "y"], "NAME": "n", "big": 10**30}
    expected = {
        "nested": '{"a": [1]}',
        "yes": "true",
        "none": "null",
        "a_b": ["x", "y"],
        "NAME_": "n",
        "big": str(10**30),
    }
    assert written(open_data(climate), tmp_path).attrs == expected
    assert written(open_data(climate), tmp_path, ".zarr").attrs == climate.attrs


def test_comment_and_history_cards_travel(tmp_path):
    hp.write_map(tmp_path / "in.fits", np.ones(12), extra_header=[("HISTORY", "made"), ("COMMENT", "it's")], dtype="f4")
    with fits.open(tmp_path / "in.fits", mode="update") as opened:
        opened[1].header.add_history("END")
    write_map(open_map(tmp_path / "in.fits"), tmp_path / "out.fits")
    header = fits.getheader(tmp_path / "out.fits", 1)
    assert (list(header["HISTORY"]), list(header["COMMENT"])) == (["made", "END"], ["it's"])


def test_gzip_is_unpacked_only_as_far_as_its_headers_promise(tmp_path):
    write_map(array_map(np.arange(12.0), nest=True), tmp_path / "in.fits")
    plain, path = (tmp_path / "in.fits").read_bytes(), tmp_path / "in.fits.gz"
    path.write_bytes(gzip.compress(plain) + gzip.compress(bytes(1 << 20)) * 1000)
    assert fits_hdus.FitsFile(path).size == len(plain)
    assert_array_equal(read_whole(open_map(path))[0], range(12))
    path.write_bytes(gzip.compress(plain.replace(b"NAXIS2  = %20d" % 12, b"NAXIS2  = %20d" % 9e9)))
    with pytest.raises(InputError, match="limit of 32 GiB"):
        open_map(path)


def test_what_a_format_cannot_hold_is_refused_first(climate):
    info = open_data(climate).info
    for name, held, message in (
        ("out.fits", info, "not one of 2 x 3 latitude-longitude"),
        ("out.fits.gz", replace(info, grid=Healpix(1)), "not 3 steps"),
        ("out.png", replace(info, grid=Scattered(np.ones(2), np.ones(2))), "not 2 points"),
    ):
        with pytest.raises(InputError, match=f"{message}.*\\.nc or \\.zarr"):
            check_format(name, held)
    assert check_format("out.fits", replace(info, grid=Healpix(1), times=Times((1,)))) == ".fits"


def test_a_damaged_description_is_an_error_and_never_a_crash(climate, tmp_path):
    info, random, refused = open_data(climate).info, np.random.default_rng(0), 0
    for _ in range(300):
        dataset = entry = copy.deepcopy(info.dataset)
        while True:
            key = random.choice(list(entry)) if isinstance(entry, dict) else random.integers(len(entry))
            if not (entry[key] and isinstance(entry[key], dict | list)) or random.random() < 0.2:
                break
            entry = entry[key]
        entry[key] = [None, -1, 2**70, "", "x", "time", [], {}, [2**40], ["x", "x"]][random.integers(10)]
        try:
            write_map(counting(info, dataset=dataset), tmp_path / "out.nc")
        except InputError:
            refused += 1
    assert 100 < refused < 300


@pytest.mark.parametrize("grid", [LatLon.cell_centred(18, 36, (-180, 180, -90, 90)), Healpix(8)])
def test_pictures_of_the_earth_have_east_to_the_right(climate, tmp_path, grid):
    theta, phi = grid.centres(np.arange(grid.size))
    values = np.where(theta > np.pi / 2, np.nan, np.sign(np.sin(phi)))
    write_map(HeldMap(replace(open_data(climate).info, grid=grid, times=None), values[None]), tmp_path / "one.png")
    image = imread(tmp_path / "one.png")[..., :3]
    row = image[int(0.3 * len(image))]
    assert (row[int(0.3 * len(row))].argmax(), row[int(0.7 * len(row))].argmax()) == (2, 0)  # blue, then red


def test_a_picture_of_a_series_shows_a_few_steps(climate, tmp_path):
    source, opened = counting(open_data(climate).info, times=Times(tuple(range(100)), DAYS)), []
    at, source.at = source.at, lambda step: opened.append(step) or at(step)
    write_map(source, tmp_path / "steps.png")
    assert opened == [0, 33, 66, 99] and imread(tmp_path / "steps.png").std() > 0


def test_a_partial_map_of_truth_values_needs_no_mark_for_gaps(tmp_path):
    info = MapInfo(Healpix(1), (Column("ok", "", "bool"),), partial=True)
    dataset = written(HeldMap(info, np.array([[1, np.nan, 0] * 4], "f4")), tmp_path)
    assert_array_equal(dataset.ok, np.array([True, False] * 4), strict=True)


def test_real_healpix_files_come_back_in_every_format(data_dir, tmp_path):
    for path in (data_dir / "healpix").iterdir():
        if "10rows" in path.name or "bayestar" in path.name or "2048" in path.name:
            continue  # one is truncated, and the others are slow
        source = open_map(path, all_fields=True, ordering="nested" if path.suffix == ".nc" else None)
        for suffix in (".fits", ".nc", ".zarr"):
            write_map(source, tmp_path / f"{path.stem}{suffix}")
            again = open_map(tmp_path / f"{path.stem}{suffix}", all_fields=True)
            assert replace(again.info, dataset={}) == replace(source.info, dataset={})
            assert_array_equal(read_whole(again), read_whole(source))
