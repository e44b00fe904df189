"""GRIB files, against ecCodes and cfgrib."""

from itertools import product

import healpy as hp
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

from fasthp.errors import InputError
from fasthp.io.cf.xarray_writer import to_dataset
from fasthp.io.inputs import describe, open_data, open_map
from fasthp.io.source import read_whole
from fasthp.io.writers import write_map
from fasthp.sphere.grids import Curvilinear, Healpix, LatLon, Reduced
from tests.native_grids import degrees

eccodes = pytest.importorskip("eccodes")

RAIN = {"productDefinitionTemplateNumber": 8, "shortName": "tp", "stepType": "accum"}
MEMBER = {"productDefinitionTemplateNumber": 1}
LAMBERT = {
    **{"gridDefinitionTemplateNumber": 30, "shapeOfTheEarth": 6, "Nx": 9, "Ny": 6, "jScansPositively": 1},
    **{"latitudeOfFirstGridPointInDegrees": 30, "longitudeOfFirstGridPointInDegrees": 240},
    **{"DxInMetres": 200_000, "DyInMetres": 200_000, "LoVInDegrees": 262.5},
    **dict.fromkeys(("LaDInDegrees", "Latin1InDegrees", "Latin2InDegrees"), 38.5),
}


def regular(backwards=0, upwards=0, **keys):
    lats, lons = [60, -60][:: -1 if upwards else 1], [330, 60][:: -1 if backwards else 1]
    return keys | {
        **{"Ni": 4, "Nj": 5, "iDirectionIncrementInDegrees": 30, "jDirectionIncrementInDegrees": 30},
        **{"iScansNegatively": backwards, "jScansPositively": upwards},
        **{"latitudeOfFirstGridPointInDegrees": lats[0], "latitudeOfLastGridPointInDegrees": lats[1]},
        **{"longitudeOfFirstGridPointInDegrees": lons[0], "longitudeOfLastGridPointInDegrees": lons[1]},
    }


def add(path, values=None, sample="regular_ll_sfc_grib2", **keys):
    """Append a message, by default of numbered values. Return the latitudes, longitudes and values of ecCodes."""
    handle = eccodes.codes_grib_new_from_samples(sample)
    for key, value in (keys | {"bitsPerValue": 24}).items():
        eccodes.codes_set(handle, key, value)
    rows, columns = (keys.get(f"N{a}", keys.get(f"N{b}", 0)) for a, b in ("jy", "ix"))
    count = rows * columns or 12 * keys.get("Nside", 0) ** 2 or eccodes.codes_get(handle, "numberOfPoints")
    eccodes.codes_set_values(handle, np.arange(float(count)) if values is None else np.zeros(count) + values)
    with path.open("ab") as file:
        eccodes.codes_write(handle, file)
    placed = eccodes.codes_get_array(handle, "latLonValues").reshape(-1, 3).T
    eccodes.codes_release(handle)
    return placed


def assert_placed(source, lats, lons, values, column=0):
    """Each value of ecCodes is that of the pixel at its place."""
    ours, theirs = (hp.ang2vec(lon, lat, lonlat=True) for lat, lon in (degrees(source.info.grid), (lats, lons)))
    nearest = (theirs @ ours.T).argmax(1)
    assert_allclose(ours[nearest], theirs, atol=1e-5)
    assert_allclose(read_whole(source)[column, nearest], values, atol=1e-3)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "in.grib"


@pytest.mark.parametrize("edition", [1, 2])
@pytest.mark.parametrize(("backwards", "upwards", "by_column"), list(product((0, 1), repeat=3)))
def test_scanning_modes(path, edition, backwards, upwards, by_column):
    keys = regular(backwards, upwards, jPointsAreConsecutive=by_column)
    placed = add(path, sample=f"regular_ll_sfc_grib{edition}", **keys)
    source = open_map(path)
    assert isinstance(source.info.grid, LatLon)
    assert_placed(source, *placed)


def test_rows_that_alternate(path):
    add(path, **regular(alternativeRowScanning=1))
    expected = np.arange(20).reshape(5, 4)
    expected[1::2] = expected[1::2, ::-1]
    assert_array_equal(read_whole(open_map(path))[0], expected.ravel())


def test_one_grid_in_two_scanning_modes(path):
    first, second = add(path, **regular(shortName="2t")), add(path, **regular(1, 1, shortName="msl"))
    source = open_map(path, fields="all")
    assert_placed(source, *first)
    assert_placed(source, *second, column=1)


@pytest.mark.parametrize(
    ("sample", "keys", "kind"),
    [
        ("reduced_gg_pl_32_grib2", {}, Reduced),
        ("regular_gg_sfc_grib2", {}, LatLon),
        ("rotated_ll_sfc_grib2", regular(latitudeOfSouthernPoleInDegrees=-40), Curvilinear),
        ("rotated_ll_sfc_grib2", regular(1, 1, latitudeOfSouthernPoleInDegrees=-40), Curvilinear),
        ("GRIB2", LAMBERT, Curvilinear),
        ("GRIB2", LAMBERT | {"jScansPositively": 0}, Curvilinear),
        ("GRIB2", LAMBERT | {"iScansNegatively": 1}, Curvilinear),
        ("GRIB2", LAMBERT | {"jPointsAreConsecutive": 1}, Curvilinear),
        ("polar_stereographic_sfc_grib2", {"DxInMetres": 50_000, "DyInMetres": 50_000}, Curvilinear),
    ],
)
def test_grids_are_where_eccodes_puts_them_and_come_back(path, tmp_path, sample, keys, kind):
    placed = add(path, sample=sample, **keys)
    source = open_map(path)
    assert isinstance(source.info.grid, kind)
    assert_placed(source, *placed[:, :: 1 + placed.shape[1] // 100])
    write_map(source, tmp_path / "out.nc")
    again = open_map(tmp_path / "out.nc")
    assert again.info.grid == source.info.grid
    assert_array_equal(read_whole(again), read_whole(source))


@pytest.mark.parametrize("ordering", ["ring", "nested"])
def test_healpix(path, ordering):
    keys = {"gridType": "healpix", "Nside": 2, "orderingConvention": ordering}
    placed = add(path, sample="GRIB2", **keys, longitudeOfFirstGridPointInDegrees=45)
    assert open_map(path).info.grid == Healpix(2, ordering == "nested")
    assert_placed(open_map(path), *placed)


def test_a_bitmap_marks_gaps_and_9999_is_a_value(path):
    add(path, np.r_[-1, 9999, np.zeros(18)], **regular(), bitmapPresent=1, missingValue=-1)
    assert_array_equal(read_whole(open_map(path))[0, :3], [np.nan, 9999, 0])


@pytest.mark.parametrize(
    "messages",
    [
        [RAIN | {"stepRange": "0-5"}, RAIN | {"stepRange": "4-5"}, RAIN | {"stepRange": "3-5"}],
        [{"parameterCategory": 19, "parameterNumber": number} for number in (250, 251)],
        [{"shortName": "t", "typeOfLevel": kind, "level": 50} for kind in ("isobaricInhPa", "hybrid")],
        [{"shortName": "2t"}] * 2,
        [MEMBER | {"number": number, "step": step} for number in (0, 1) for step in (0, 6)],
        [{"dataDate": date, "step": step} for date in (20240101, 20240102) for step in (0, 24)],
        [{"dataDate": date, "step": step} for date in (20240101, 20240102) for step in (6, 12)],
        [{"shortName": "2t", "step": 0}, {"shortName": "2t", "step": 6}, RAIN | {"stepRange": "0-6"}],
        [{"stepUnits": "m", "step": step} for step in (15, 30)],
    ],
)
def test_no_message_is_dropped(path, messages):
    for number, keys in enumerate(messages):
        add(path, number, **regular(**keys))
    maps = to_dataset(open_map(path, fields="all")).data_vars.values()
    values = np.concatenate([variable.values[..., 0, 0].ravel() for variable in maps])
    assert sorted(values[np.isfinite(values)]) == list(range(len(messages)))


def test_levels_members_and_steps_are_those_of_cfgrib(path):
    for value, (step, number, level) in enumerate(product((6, 0), (1, 2), (500, 850))):
        add(path, value, "regular_ll_pl_grib2", **regular(**MEMBER, step=step, number=number, level=level))
    source = open_map(path)
    assert [(axis.name, axis.spacing) for axis in source.info.axes] == [("number", "none"), ("isobaricInhPa", "log")]
    ours, theirs = to_dataset(source), xr.load_dataset(path, indexpath="", decode_timedelta=True)
    xr.testing.assert_equal(ours.transpose(*theirs.t.dims), theirs)
    assert "isobaricInhPa: 850, 500" in "".join(describe(path))
    chosen = {"isobaricInhPa": 850, "number": 2, "time": str(theirs.valid_time.values[1])}
    assert_array_equal(read_whole(open_map(path, select=chosen)), 3)
    assert list(path.parent.iterdir()) == [path]


def test_each_grid_is_a_part(path):
    add(path, 1, **regular(shortName="2t"))
    add(path, 2, shortName="msl")
    assert_array_equal(read_whole(open_map(path, fields="msl")), 2)
    with pytest.raises(InputError, match="1 has t2m; 2 has msl"):
        open_map(path)


@pytest.mark.parametrize("scanning", [{}, {"jScansPositively": 0}, {"iScansNegatively": 1}])
def test_winds_along_a_lambert_grid_point_east_and_north(path, tmp_path, scanning):
    grid = LAMBERT | scanning | {"uvRelativeToGrid": 1}
    _, lons, numbers = add(tmp_path / "places.grib", **grid)
    turn = np.radians(np.sin(np.radians(38.5)) * (lons[np.argsort(numbers)] - 262.5))
    add(path, 10 * np.cos(turn), **grid, shortName="u")
    alone = to_dataset(open_map(path)).u
    assert (alone.standard_name, alone.GRIB_uvRelativeToGrid) == ("x_wind", 1)
    add(path, 10 * np.sin(turn), **grid, shortName="v")
    assert_allclose(read_whole(open_map(path, fields="v")), 0, atol=0.01)
    both = to_dataset(open_map(path, fields="all"))
    assert (both.u.standard_name, both.u.GRIB_uvRelativeToGrid) == ("eastward_wind", 0)
    assert_allclose(read_whole(open_data(both, field="all")).T, [[10, 0]] * 54, atol=0.01)


def test_what_cfgrib_misplaces_is_refused(path):
    add(path, **regular(jPointsAreConsecutive=1))
    with pytest.raises(InputError, match="give the GRIB file itself"):
        open_data(xr.load_dataset(path, indexpath="", decode_timedelta=True))


def test_spectral_and_truncated_files_are_refused(path):
    handle = eccodes.codes_grib_new_from_samples("sh_pl_grib2")
    path.write_bytes(eccodes.codes_get_message(handle))
    eccodes.codes_release(handle)
    with pytest.raises(InputError, match="spherical harmonics"):
        open_map(path)
    add(path, **regular())
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match="truncated"):
        open_map(path)


@pytest.mark.parametrize(("name", "count"), [("ecmwf_tigge_reduced_gaussian.grib", 9), ("ecmwf_z500_0p5.grib", 1)])
def test_real_files_open_whole(data_dir, name, count):
    dataset = to_dataset(open_map(data_dir / "latlon" / name, fields="all"))
    assert len(dataset.data_vars) == count
    with (data_dir / "latlon" / name).open("rb") as file:
        for variable in dataset.data_vars.values():
            handle = eccodes.codes_grib_new_from_file(file)
            eccodes.codes_set(handle, "missingValue", 1e30)
            assert variable.units == eccodes.codes_get(handle, "units")
            assert_allclose(variable.fillna(1e30).values.ravel(), eccodes.codes_get_values(handle), rtol=1e-7)
            places = [eccodes.codes_get_array(handle, key) for key in ("latitudes", "longitudes")]
            eccodes.codes_release(handle)
    assert_allclose(
        [own.values.ravel() for own in xr.broadcast(dataset.latitude, dataset.longitude)], places, atol=1e-6
    )
