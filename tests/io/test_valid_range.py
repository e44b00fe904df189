"""Declared valid ranges and default fills, against netCDF4."""

import netCDF4
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

from fasthp.io.inputs import open_data, open_map
from fasthp.io.meaning import stated_meanings
from fasthp.io.source import MapInfo, read_whole
from fasthp.io.table import Choices
from fasthp.io.writers import write_map
from fasthp.io.zarr.conversion import convert

PACKED = {"scale_factor": np.float32(0.1), "add_offset": np.float32(273.15)}
STORED = np.arange(-24, 24).reshape(4, 12)


def save(path, dtype, attributes):
    with netCDF4.Dataset(path, "w") as file:
        for name, values in ("lat", [60, 20, -20, -60]), ("lon", np.arange(0, 360, 30)):
            file.createDimension(name, len(values))
            file.createVariable(name, "f4", (name,))[:] = values
        file["lon"].valid_range = np.float32([-180, 180])
        variable = file.createVariable("t", dtype, ("lat", "lon"))
        variable[:] = STORED
        variable.setncatts(attributes)
    with netCDF4.Dataset(path) as file:
        return file["t"][:].astype(float).filled(np.nan).ravel()


@pytest.mark.filterwarnings("ignore:.*not used since")
@pytest.mark.parametrize(
    ("dtype", "attributes", "declared"),
    [
        ("f4", {"valid_range": np.float32([-3, 7])}, [-3, 7]),
        ("f8", {"valid_min": 0}, [0, None]),
        ("i2", {"valid_max": np.int16(5)}, [None, 5]),
        ("i4", {"valid_min": -2, "valid_max": 9, "missing_value": np.int32(3)}, [-2, 9]),
        ("f4", {"valid_range": [0.0, 4.0], "valid_max": 2.0}, [0, 4]),
        ("i2", {"valid_range": np.int16([-7, 13]), **PACKED}, [272.45, 274.45]),
        ("i2", {"valid_min": np.int16(2), "scale_factor": -0.5}, [None, -1]),
        ("i1", {"valid_range": np.int8([1, -6]), "_Unsigned": "true"}, [1, 250]),
        ("i2", {"valid_range": np.float32([185.16, 331.16]), **PACKED}, None),
        ("f4", {"valid_min": "none"}, None),
        ("f4", {}, None),
    ],
)
def test_values_are_missing_as_netcdf4_has_them(dtype, attributes, declared, tmp_path):
    expected = save(tmp_path / "a.nc", dtype, attributes)
    assert np.isnan(expected).any() == bool(declared)
    xr.load_dataset(tmp_path / "a.nc", decode_cf=False).to_zarr(tmp_path / "a.zarr", consolidated=False)
    for data in tmp_path / "a.nc", tmp_path / "a.zarr", xr.load_dataset(tmp_path / "a.nc"):
        source = open_data(data)
        assert_allclose(read_whole(source)[0], expected, rtol=1e-6)
        info = MapInfo.from_json(source.info.to_json())
        assert info.dataset.get("ranges") == (declared and {"t": pytest.approx(declared)})
    assert stated_meanings(info)[0].high == pytest.approx((declared or [None])[-1] or np.inf)
    write_map(open_map(tmp_path / "a.nc"), tmp_path / "b.nc")
    with netCDF4.Dataset(tmp_path / "b.nc") as file:
        assert_array_equal(np.ma.getmaskarray(file["t"][:]).ravel(), np.isnan(expected))


@pytest.mark.parametrize("fill", [None, False, 7])
@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8"])
def test_default_fills_are_missing_as_netcdf4_has_them(dtype, fill, tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createDimension("cell", 12)
        variable = file.createVariable("t", dtype, ("cell",), fill_value=fill)
        variable[:] = np.array([netCDF4.default_fillvals[dtype], *range(11)], dtype)
    write_map(open_map(tmp_path / "a.nc", ordering="nested"), tmp_path / "b.nc")
    with netCDF4.Dataset(tmp_path / "a.nc") as before, netCDF4.Dataset(tmp_path / "b.nc") as after:
        expected = before["t"][:].tolist()
        expected[0] = None if dtype[0] == "f" else expected[0]  # 9.97e36 is no value, whatever else is declared
        assert after["t"][:].tolist() == expected


def test_a_packed_range_is_not_applied_to_what_was_computed_from_the_values(tmp_path):
    save(tmp_path / "a.nc", "i2", {"valid_range": np.int16([-30, 30]), **PACKED})
    with xr.set_options(keep_attrs=True):
        warmer = xr.load_dataarray(tmp_path / "a.nc") + 1
    assert_array_equal(read_whole(open_data(warmer))[0], warmer.values.ravel())


def test_the_converter_marks_invalid_integers(tmp_path):
    stored = STORED.ravel().astype("i2")
    xr.Dataset({"n": ("cell", stored, {"valid_min": np.int16(0)})}).to_netcdf(tmp_path / "a.nc")
    convert(tmp_path / "a.nc", tmp_path / "a.zarr", Choices(ordering="nested"), verify=True)
    assert_array_equal(xr.load_dataset(tmp_path / "a.zarr").n, np.where(stored < 0, np.nan, stored))
