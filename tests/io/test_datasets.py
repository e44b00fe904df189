"""Reading NetCDF, Zarr, GRIB and xarray objects. What is written from them is in test_layouts.py."""

import gc
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import healpy as hp
import netCDF4
import numpy as np
import pytest
import torch
import xarray as xr
import zarr
from numpy.testing import assert_allclose, assert_array_equal

from fasthp import convert
from fasthp.errors import InputError
from fasthp.io.cf import step_tables
from fasthp.io.cf.output_axes import in_user_order
from fasthp.io.inputs import describe, open_data, open_grid, open_map
from fasthp.io.source import Axis, MapInfo, Times, read_whole
from fasthp.io.writers import write_map
from tests.helpers import to_array

LATS, LONS = np.arange(90, -91, -15.0), np.arange(0, 360, 15.0)
GAUSSIAN = np.degrees(np.arcsin(np.polynomial.legendre.leggauss(16)[0]))
HOURS = {"units": "hours since 2020-01-01"}
NEST = {"crs": ("crs", [np.nan], {"healpix_nside": 4, "healpix_order": "nest"})}


def field(lat, lon):
    return np.sin(np.radians(lat)) + np.cos(np.radians(lat)) * np.cos(np.radians(lon - 40))


def globe(lats=LATS, lons=LONS, **extra):
    """A field that rises by 10 along the first extra dimension, and by 100 along the second."""
    dataset = xr.Dataset(coords={"lat": lats, "lon": lons} | extra)
    values = field(dataset.lat.astype(float), dataset.lon.astype(float)).drop_attrs()
    for power, dim in enumerate(extra, 1):
        values = values + xr.DataArray(10**power * np.arange(dataset.sizes[dim]), dims=dim)
    return dataset.assign(t=values.transpose(*extra, "lat", "lon").variable)


def save(dataset, folder, suffix=".nc", **options):
    path = folder / f"in{suffix}"
    dataset.to_zarr(path, consolidated=False, **options) if suffix == ".zarr" else dataset.to_netcdf(path, **options)
    return path


def offset(source):
    """Return what was added to the field, after checking that each value is in its place."""
    theta, phi = source.info.grid.centres(np.arange(source.info.npix))
    added = read_whole(source)[0] - field(90 - np.degrees(theta), np.degrees(phi))
    assert_allclose(added, round(added[0]), atol=1e-5)
    return round(added[0])


def offsets(source):
    return [offset(step) for step in source.steps()]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("lats", "lons", "period"),
    [
        (LATS, LONS, 24),
        (LATS[::-1], LONS - 180, 24),
        (LATS[1:] + 7.5, LONS[::-1] + 20, 24),
        (GAUSSIAN, np.roll(LONS, 12), 24),
        (LATS.astype("f4"), np.linspace(20, 380, 28).astype("f4"), 27),
        (LATS[2:5].astype("i2"), np.array([330, 345, 0, 15], "i2"), None),
    ],
)
def test_any_axes_give_the_same_field_and_come_back(tmp_path, lats, lons, period, transposed):
    dataset = globe(lats, lons).transpose(*["lat", "lon"][:: -1 if transposed else 1])
    source = open_map(save(dataset, tmp_path))
    grid = source.info.grid
    assert (offset(source), grid.shape, grid.period, grid.means) == (0, (len(lats), len(lons)), period, False)
    assert (np.diff(grid.lats) < 0).all() and grid.step > 0
    assert_array_equal(in_user_order(source.info, read_whole(source))[0], dataset.t)
    assert MapInfo.from_json(json.loads(json.dumps(source.info.to_json()))) == source.info
    write_map(source, tmp_path / "out.nc")
    written = xr.load_dataset(tmp_path / "out.nc")
    xr.testing.assert_identical(written, dataset)
    assert (written.lat.dtype, written.lon.dtype) == (lats.dtype, lons.dtype)


@pytest.mark.parametrize(
    "attributes",
    [
        [{"units": "degrees_north"}, {"units": "degrees_east"}],
        [{"units": "degree_N"}, {"units": "degreesE"}],
        [{"standard_name": "latitude"}, {"standard_name": "longitude"}],
    ],
)
def test_axes_known_only_by_their_attributes(tmp_path, attributes):
    dataset = globe().rename(lat="B", lon="A")
    dataset.B.attrs, dataset.A.attrs = attributes
    assert offset(open_map(save(dataset, tmp_path, format="NETCDF3_CLASSIC"))) == 0


def test_longitudes_rounded_to_two_decimals_still_wrap():
    assert open_data(globe(LATS[:2], (np.arange(4320) / 12).round(2))).info.grid.step == 1 / 12


@pytest.mark.parametrize(
    ("methods", "means"),
    [("area: mean", True), ("time: max lat: lon: mean", True), ("time: mean (comment: area: mean)", False)],
)
def test_cell_means(methods, means):
    assert open_data(globe().t.assign_attrs(cell_methods=methods)).info.grid.means == means


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
@pytest.mark.parametrize(
    ("dtype", "gap", "attributes", "scale"),
    [
        ("i2", -32767, {"_FillValue": -32767, "scale_factor": -0.5}, -0.5),
        ("f4", 1e20, {"missing_value": 1e20}, 1),
        ("f8", 1e20, {"missing_value": np.float32(1e20)}, 1),
        ("f4", -1e34, {"_FillValue": -1e34}, 1),
        ("f4", -999, {"missing_value": "-999"}, 1),
        ("f4", 9.969209968386869e36, {}, 1),
        ("i1", -1, {"_FillValue": -1, "_Unsigned": "true"}, 1),
    ],
)
def test_packing_and_fill_values(tmp_path, suffix, dtype, gap, attributes, scale):
    stored = np.array([[0, 1, 2], [3, 4, gap]], dtype)
    dataset = xr.Dataset(
        {"t": (("lat", "lon"), stored, attributes | {"valid_range": [0, 4]})}, {"lat": [9, 0], "lon": [0, 1, 2]}
    )
    path = save(dataset, tmp_path, suffix, encoding={} if "_FillValue" in attributes else {"t": {"_FillValue": None}})
    expected = scale * np.array([0, 1, 2, 3, 4, np.nan])
    assert_array_equal(read_whole(open_map(path))[0], expected)
    write_map(open_map(path), tmp_path / "out.nc")
    written = xr.load_dataset(tmp_path / "out.nc").t
    assert_array_equal(written.values.ravel(), expected)
    assert not {"scale_factor", "add_offset", "valid_range", "missing_value"} & {*written.attrs, *written.encoding}


def test_a_file_is_closed_with_its_map(tmp_path):
    gc.disable()
    try:
        for hours in (6, 12):
            assert offsets(open_map(save(globe(time=[0, hours]), tmp_path))) == [0, 10]
    finally:
        gc.enable()


def test_a_zarr_fill_value_of_zero_is_a_value(tmp_path):
    path = save(globe() * 0, tmp_path, ".zarr", zarr_format=2, encoding={"t": {"_FillValue": 0.0}})
    assert_array_equal(read_whole(open_map(path)), 0)


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
@pytest.mark.parametrize(
    ("name", "values", "attributes"),
    [
        ("time", [0, 7, 15], HOURS),
        ("valid_time", [15.5, 7, 0], HOURS),
        ("time_index", [7, 0, 15], {}),
        ("L", [15, 45, 59], {"units": "days since 2001-1-1", "calendar": "360_day"}),
        ("TIME", [366, 1096.485, 1826.97], {"units": "hour since 0000-01-01 00:00:00"}),
    ],
)
def test_series_are_read_in_order_and_written_back(tmp_path, suffix, name, values, attributes):
    dataset = globe(**{name: (name, values, attributes), "level": [850]})
    source = open_map(save(dataset, tmp_path, suffix))
    assert source.info.times == Times(tuple(sorted(values)), **attributes)
    assert offsets(source) == (10 * np.argsort(values)).tolist()
    assert source.at(1).info == source.info.without_times()
    write_map(source, tmp_path / f"out{suffix}")
    xr.testing.assert_identical(xr.load_dataset(tmp_path / f"out{suffix}", decode_times=False), dataset)


@pytest.mark.parametrize(
    ("units", "calendar", "values", "dates", "days"),
    [
        ("months since 1960-01-01", "", [0, 1, 2], ["1960-01-01", "1960-03-01"], [31, 29]),
        ("months since 1960-01-01", "360", [0.5, 1.5, 2.5], ["1960-01-16", "1960-03-16"], [30, 30]),
        ("years since 1999-7-1", "", [0, 1, 2], ["1999-07-01", "2001-07-01"], [366, 365]),
        ("day as %Y%m%d.%f", "", [20230131.5, 20230201, 20230301], ["2023-01-31T12", "2023-03-01"], [0.5, 28]),
        ("month as %Y%m.%f", "", [202312, 202401, 202403], ["2023-12-01", "2024-03-01"], [31, 60]),
        ("Hours after 1-JAN-1900", "no_leap", [0, 24, 72], ["1900-01-01", "1900-01-04"], [1, 2]),
        ("weeks since 2020-01-01T02:00+02:00", "", [0, 1, 3], ["2020-01-01", "2020-01-22"], [7, 14]),
        ("d since 1-1-1 0:0:0", "noleap", [0, 1, 365], ["0001-01-01", "0002-01-01"], [1, 364]),
    ],
)
def test_spellings_of_time_are_dates_at_their_real_intervals(tmp_path, units, calendar, values, dates, days):
    dataset = globe(time=("time", values, {"units": units} | ({"calendar": calendar} if calendar else {})))
    source = open_data(dataset)
    times = source.info.times
    steps = netCDF4.num2date(times.values, times.units, times.calendar)
    assert [step.total_seconds() / 86400 for step in np.diff(steps)] == days
    assert [offset(open_data(dataset, select={"time": date})) for date in dates] == [0, 20]
    write_map(source, tmp_path / "out.nc")
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "out.nc", decode_times=False), dataset)


def test_time_with_no_coordinate():
    source = open_data(globe(time=[5, 6]).drop_vars("time"))
    assert (source.info.times, offsets(source)) == (Times((0, 1)), [0, 10])


def test_forecast_steps_take_their_dates_from_valid_time():
    dataset = globe(step=np.array([0, 6], "m8[h]")).assign_coords(time=np.datetime64("2020-01-01"))
    dataset = dataset.assign_coords(valid_time=dataset.time + dataset.step)
    assert "since 2020-01-01" in open_data(dataset).info.times.units
    assert offset(open_data(dataset, select={"time": "2020-01-01T06"})) == 10


@pytest.fixture
def levels(tmp_path):
    dataset = globe(time=("time", [0, 6, 12], HOURS), level=np.array([0.1, 850], "f4"), member=["a", "b"])
    return save(dataset.assign(u=-dataset.t, land=(globe().t > 0).astype("i1")), tmp_path)


@pytest.mark.parametrize("time", ["2020-01-01T06:00", "2020-01-01 06", "6", 6, np.datetime64("2020-01-01T06")])
def test_selected_values_are_written_back(levels, tmp_path, time):
    source = open_map(levels, fields="T", select={"time": time, "LEVEL": "0.1", "member": "b"})
    assert (source.info.times, offset(source)) == (None, 1010)
    write_map(source, tmp_path / "out.nc")
    expected = xr.load_dataset(levels)[["t"]].isel(time=[1], level=[0], member=[1])
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "out.nc"), expected)


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({}, r"--field from t \(0\), u \(1\), land \(2\)"),
        ({"fields": "t", "select": {"level": 500}}, "level has no value 500; its values are 0.1, 850"),
        ({"fields": "t", "select": {"time": "2020-01-01T05"}}, "the nearest is 2020-01-01T06:00"),
        ({"fields": "t", "select": {"depth": 1}}, "no dimension 'depth'.*time, level, member"),
        ({"fields": "t", "select": {"level": [1, 2]}}, "one value"),
        ({"fields": "land", "ordering": "ring"}, "leave out --ordering"),
    ],
)
def test_a_missing_choice_lists_what_exists(levels, choices, message):
    with pytest.raises(InputError, match=message):
        open_map(levels, **choices)


def test_describe_and_open_grid_need_no_choice(levels):
    text = "\n".join(describe(levels))
    for fact in ("13 x 24", "3 steps from 2020-01-01T00:00 to 2020-01-01T12:00", "level: 0.1, 850", "2  land  int8"):
        assert fact in text
    assert (open_grid(levels).grid.shape, open_grid(levels).steps) == ((13, 24), 3)


def test_a_variable_without_time_goes_with_those_that_have_it(levels, tmp_path):
    write_map(open_map(levels, all_fields=True, select={"level": 850, "member": "a"}), tmp_path / "out.zarr")
    expected = xr.load_dataset(levels).isel(level=[1], member=[0])
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "out.zarr"), expected)


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
def test_levels_and_members_are_kept_whole(levels, tmp_path, suffix):
    source = open_map(levels, all_fields=True)
    assert source.info.axes == (Axis("level", (0.1, 850), "", "linear"), Axis("member", ("a", "b"), "", "none"))
    assert source.info.labels[3:5] == ["t level=850 member=b", "u level=0.1 member=a"]
    assert_array_equal(read_whole(source.at(2))[:4], xr.load_dataset(levels).t[2].values.reshape(4, -1))
    write_map(source, tmp_path / f"out{suffix}")
    xr.testing.assert_identical(xr.load_dataset(tmp_path / f"out{suffix}"), xr.load_dataset(levels))


@pytest.mark.parametrize("held", [0, 6000, 1 << 20])
def test_threads_read_chunked_steps_or_bands(tmp_path, monkeypatch, held):
    monkeypatch.setattr(step_tables, "HELD_BYTES", held)
    dataset = globe(LATS[::-1], time=range(7)).transpose("lon", "time", "lat")
    source = open_map(save(dataset, tmp_path, encoding={"t": {"zlib": True, "chunksizes": (5, 3, 4)}}))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(offset, [*source.steps()] * 5)) == list(range(0, 70, 10)) * 5
    assert_array_equal(source.at(4).read(1, 2)[0, 0, :56], read_whole(source.at(4))[0, 256:])


@pytest.mark.parametrize("held", [600, 6000, 1 << 20])
@pytest.mark.parametrize("chunks", [(1, 2, 13, 24), (1, 1, 2, 24), (3, 1, 5, 24), (4, 2, 13, 7), (1, 2, 13, 7)])
def test_a_pass_reads_each_dask_chunk_once(monkeypatch, held, chunks):
    monkeypatch.setattr(step_tables, "HELD_BYTES", held)
    array, reads = globe(LATS[::-1], time=range(4), level=[1, 2]).t, []
    lazy = array.chunk(dict(zip(array.dims, chunks, strict=True))).data
    counted = lazy.map_blocks(lambda block, block_id: reads.append(block_id) or block, meta=array.values)
    source = open_data(array.copy(data=counted))
    assert not reads
    for step, expected in zip(source.steps(), array.values, strict=True):
        tiles = np.concatenate([step.read(tile, tile + 1) for tile in range(len(step.tiles))], 1)
        assert_array_equal(tiles.reshape(2, -1)[:, : step.info.npix], expected[:, ::-1].reshape(2, -1))
    assert sorted(reads) == list(np.ndindex(lazy.numblocks))


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
def test_healpix_series_of_a_climate_model(tmp_path, suffix):
    values = field(*hp.pix2ang(4, np.arange(192), nest=True, lonlat=True)[::-1])
    values = values + 10 * np.arange(12)[:, None, None] + 1000 * np.arange(48)[:, None]
    variables = {"ta": (("time", "level", "cell"), values), "height": ("level", np.ones(48))}
    dataset = xr.Dataset(variables, NEST | {"time": ("time", range(12), HOURS)})
    source = open_map(save(dataset, tmp_path, suffix), select={"level": 2})
    assert (source.info.nside, offsets(source)) == (4, list(range(2000, 2120, 10)))
    write_map(source, tmp_path / f"out{suffix}")
    expected = dataset[["ta", "crs"]].isel(level=[2])
    xr.testing.assert_identical(xr.load_dataset(tmp_path / f"out{suffix}", decode_times=False), expected)


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (globe(lons=[0, 10, 30, 40]), "not evenly spaced"),
        (globe(lats=[0, 10, 5]), "distinct and in order"),
        (globe(lats=[0, 100]), "between -90 and 90"),
        (globe(lats=[0, np.nan]), "missing"),
        (globe(lats=[0]), "1 x 24 is impossible"),
        (globe(time=[1, 1]), "repeated times"),
        (globe(time=[]), "0 entries"),
        (globe().rename(lat="rlat", lon="rlon"), "no variable with latitudes and longitudes"),
    ],
)
def test_grids_that_are_refused(dataset, message):
    with pytest.raises(InputError, match=message):
        open_data(dataset)


@pytest.mark.parametrize("form", ["NETCDF3_CLASSIC", "NETCDF3_64BIT", "NETCDF3_64BIT_DATA", "NETCDF4"])
@pytest.mark.parametrize("unlimited", [[], ["time"]])
def test_truncated_netcdf(tmp_path, form, unlimited):
    path = tmp_path / "in.nc"
    with netCDF4.Dataset(path, "w", format=form) as file:
        for dim, size in {"time": 3, "lat": 2, "lon": 2}.items():
            file.createDimension(dim, None if dim in unlimited else size)
            file.createVariable(dim, "f4", dim)[:] = range(size)
        file.createVariable("t", "f4", ("time", "lat", "lon"))[:] = np.ones((3, 2, 2))
    assert_array_equal(read_whole(open_map(path).at(2)), 1)
    whole = path.read_bytes()
    for length in (20, len(whole) - 30, len(whole) - 4):
        (tmp_path / f"{length}.nc").write_bytes(whole[:length])
        with pytest.raises(InputError, match="truncated"):
            open_map(tmp_path / f"{length}.nc")


@pytest.mark.parametrize(
    "sizes",
    [
        {"lat": 60000, "lon": 60000},
        {"lat": 2, "lon": 2**40},
        {"time": 2**40, "lat": 2, "lon": 2},
        {"cell": 12 * 4**20},
    ],
)
def test_sizes_past_the_limits_are_refused_unread(tmp_path, sizes):
    group = zarr.open_group(tmp_path / "in.zarr", mode="w")
    with netCDF4.Dataset(tmp_path / "in.nc", "w") as file:
        for dim, size in sizes.items():
            file.createDimension(dim, size)
        for name, dims in ({dim: [dim] for dim in sizes} | {"t": list(sizes)}).items():
            file.createVariable(name, "i8", dims, chunksizes=[2] * len(dims))
            shape, chunks = [sizes[dim] for dim in dims], [2] * len(dims)
            group.create_array(name, shape=shape, chunks=chunks, dtype="i8", dimension_names=dims)
    for name in ("in.nc", "in.zarr"):
        with pytest.raises(InputError, match=r"past the limit|must be from|must have from"):
            open_map(tmp_path / name, ordering="nested" if "cell" in sizes else None)


def test_groups_are_refused_by_name(tmp_path):
    with pytest.raises(InputError, match=r"in groups \(Grid\)"):
        open_map(save(globe(), tmp_path, group="Grid"))


def test_arrays_tensors_and_xarray_objects(levels):
    values = np.arange(48.0)
    assert_array_equal(to_array(open_data(torch.tensor(values, requires_grad=True), nest=False), nest=False)[0], values)
    assert_array_equal(to_array(open_data(xr.DataArray(values), nest=True), nest=True)[0], values)
    with xr.open_dataset(levels) as dataset:
        assert offsets(open_data(dataset.t.sel(level=850, member="a"), select={"level": 850})) == [100, 110, 120]
        with pytest.raises(InputError, match="its only value is 850"):
            open_data(dataset.t.sel(level=850, member="a"), select={"level": 500})
    with pytest.raises(InputError, match="nest=True"):
        open_data(values)


def test_convert_says_what_it_cannot_convert(tmp_path, capsys):
    series = xr.Dataset({"t": (("time", "cell"), np.arange(384.0).reshape(2, 192))}, NEST)
    for dataset, cause in ((globe(), "13 x 24 latitude-longitude"), (series, "--select time=")):
        arguments = [str(save(dataset, tmp_path)), str(tmp_path / "out.zarr")]
        with pytest.raises(SystemExit):
            convert.main(arguments)
        assert cause in capsys.readouterr().err
        (tmp_path / "in.nc").rename(tmp_path / "old.nc")
    convert.main([str(tmp_path / "old.nc"), arguments[1], "--select", "time=1", "--verify"])
    assert_array_equal(read_whole(open_map(tmp_path / "out.zarr"))[0], series.t[1])


def test_zarr_fits_and_dates_need_neither_xarray_nor_pandas(tmp_path, pytestconfig):
    code = (
        "import sys; from fasthp.io.inputs import *; from fasthp.io.writers import write_map\n"
        "s = array_map([1] * 12, nest=True)\n"
        "for path in sys.argv[1:]: write_map(s, path); open_map(path).read(0, 1); describe(path)\n"
        "from fasthp.io.times import *; parse_times('2020-01-02T06', Times((0,), 'days since 2020-01-01'))\n"
        "assert not {'xarray', 'cf_xarray', 'pyproj', 'pandas', 'netCDF4', 'torch'} & set(sys.modules)"
    )
    paths = [tmp_path / "a.fits", tmp_path / "a.zarr"]
    subprocess.run([sys.executable, "-c", code, *paths], check=True, cwd=pytestconfig.rootpath)


@pytest.mark.filterwarnings("ignore")
def test_real_files_come_back_whole(data_dir, tmp_path):
    for number, path in enumerate(sorted((data_dir / "latlon").iterdir())):
        if path.suffix == ".grib":  # see test_grib.py
            continue
        assert "latitude-longitude" in describe(path)[1]
        write_map(open_map(path, all_fields=True), tmp_path / f"{number}.nc")
        dates = {"decode_times": path.name != "coads_monthly.nc"}  # xarray refuses its year 0
        xr.testing.assert_identical(xr.load_dataset(tmp_path / f"{number}.nc", **dates), xr.load_dataset(path, **dates))
