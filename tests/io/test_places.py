"""Values lie where a dataset says that they do, and are written back there."""

from dataclasses import replace

import netCDF4
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

from fasthp.errors import InputError
from fasthp.io.cf.axes import degrees_per
from fasthp.io.cf.xarray_writer import to_dataset
from fasthp.io.inputs import open_data, open_map
from fasthp.io.source import read_whole
from fasthp.io.writers import write_map
from fasthp.sphere.grids import Curvilinear, Healpix, LatLon, Reduced, Scattered
from fasthp.sphere.records import outlined
from tests.native_grids import degrees, from_plane, octahedral, smooth, unrotated

NORTH, EAST = {"units": "degrees_north"}, {"units": "degrees_east"}
Y, X = np.arange(-4.0, 5), np.arange(-6.0, 5)
POLE = {
    "grid_mapping_name": "rotated_latitude_longitude",
    "grid_north_pole_latitude": 39.25,
    "grid_north_pole_longitude": -162.0,
}
STEREOGRAPHIC = {
    "grid_mapping_name": "polar_stereographic",
    "straight_vertical_longitude_from_pole": -90.0,
    "latitude_of_projection_origin": 90.0,
    "scale_factor_at_projection_origin": 1.0,
    "earth_radius": 6e6,
}
ROTATED = unrotated(Y[:, None], X)


def plain(lats=10 * Y, lons=30 * X, stated=None):
    stated = stated or {"lat": ("lat", lats, NORTH), "lon": ("lon", lons, EAST)}
    return xr.Dataset({"t": (("lat", "lon"), smooth(lats[:, None], lons))}, stated)


def meshed(dims=("y", "x"), places=ROTATED):
    return xr.Dataset({"t": (dims, smooth(*places))}, {"lat": (dims, places[0], NORTH), "lon": (dims, places[1], EAST)})


def mapped(mapping, places, y, x):
    coords = {"crs": ((), 0, mapping), y[0]: y, x[0]: x}
    return xr.Dataset({"t": ((y[0], x[0]), smooth(*places), {"grid_mapping": "crs"})}, coords)


def rotated(y="rlat", x="rlon", **attributes):
    return mapped(POLE, ROTATED, (y, Y, attributes), (x, X, attributes))


def stereographic(unit, metres, mapping=STEREOGRAPHIC):
    y, x = ((n, 2e5 * a / metres, {"units": unit, "standard_name": f"projection_{n}_coordinate"}) for n, a in AXES)
    return mapped(mapping, from_plane(2e5 * (X + 1j * Y[:, None]) / 12e6), y, x)


def reduced(west=0):
    lats, lons = degrees(octahedral(4))
    return meshed(("values",), (lats, (lons - west + 1e-9) % 360 + west - 1e-9))


def with_gap():
    dataset = meshed(places=np.array(ROTATED))
    dataset.lat.values[0, 0] = dataset.t.values[0, 0] = np.nan
    return dataset


AXES = ("y", Y), ("x", X)
FORMS = {
    "radians": (
        plain(stated={n: (n, np.radians(a), {"units": "Radians"}) for n, a in (("lat", 10 * Y), ("lon", 30 * X))}),
        LatLon,
    ),
    "west": (plain(stated={"lat": 10 * Y, "lon": ("lon", -30 * X, {"units": "degrees_west"})}), LatLon),
    "raster": (
        mapped({"grid_mapping_name": "latitude_longitude"}, (Y[:, None], X), ("y", Y), ("x", X)),
        LatLon,
    ),
    "across Greenwich": (plain(lons=np.sort(5 * X % 360)), LatLon),
    "across the date line": (plain(lons=np.sort(5 * X % 360) - 180), LatLon),
    "2-D": (meshed(), Curvilinear),
    "2-D, x first": (meshed().transpose(), Curvilinear),
    "2-D, with a gap": (with_gap(), Curvilinear),
    "2-D, beside nominal axes": (meshed().assign_coords(y=("y", Y, NORTH), x=("x", X, EAST)), Curvilinear),
    "rotated": (rotated(), Curvilinear),
    "rotated, named as true axes": (rotated("lat", "lon", units="degrees"), Curvilinear),
    "rotated, with true places": (rotated().assign_coords(meshed(("rlat", "rlon")).coords), Curvilinear),
    "projected": (stereographic("m", 1), Curvilinear),
    "projected, in km": (stereographic("km", 1000), Curvilinear),
    "reduced": (reduced(), Reduced),
    "reduced, from -180": (reduced(-180), Reduced),
}


def assert_placed(source):
    values = read_whole(source.at(0))[0]
    assert np.isnan(values).sum() <= 1
    assert np.nanmax(np.abs(values - smooth(*degrees(source.info.grid)))) < 1e-5


@pytest.mark.parametrize(("dataset", "kind"), FORMS.values(), ids=FORMS)
def test_values_are_placed_and_come_back_on_their_own_grid(tmp_path, dataset, kind):
    dataset.to_netcdf(tmp_path / "in.nc")
    source = open_map(tmp_path / "in.nc")
    assert isinstance(source.info.grid, kind)
    assert_placed(source)
    write_map(source, tmp_path / "out.nc")
    with netCDF4.Dataset(tmp_path / "in.nc") as before, netCDF4.Dataset(tmp_path / "out.nc") as after:
        assert after.variables.keys() == before.variables.keys()
        for name, variable in before.variables.items():
            assert (after[name].dimensions, after[name].dtype) == (variable.dimensions, variable.dtype)
            assert_allclose(np.ma.filled(after[name][:], np.nan), np.ma.filled(variable[:], np.nan), atol=1e-9)
    assert_placed(open_map(tmp_path / "out.nc"))


def test_the_outline_of_a_grid_keeps_its_names_and_its_pole():
    y, x = (np.arange(count) / 4 for count in (30, 40))
    dataset = mapped(POLE, unrotated(y[:, None], x), ("rlat", y), ("rlon", x))
    source = open_data(dataset)
    source.info = replace(source.info, grid=outlined(source.info.grid))
    assert source.info.grid.outline
    xr.testing.assert_identical(to_dataset(source), dataset)


def test_stations_are_points():
    lats, lons = np.random.default_rng(0).uniform(-80, 80, (2, 48))
    lats[0] = np.nan
    source = open_data(meshed(("station",), (lats, lons)))
    assert isinstance(source.info.grid, Scattered) and source.info.npix == 47
    assert_placed(source)


def staggered():
    other = meshed(places=unrotated(Y[:, None], X + 0.5)).rename(t="u", lat="ulat", lon="ulon")
    return other.merge(meshed()).reset_coords()


def test_each_variable_lies_at_the_coordinates_that_it_names():
    dataset = staggered()
    with pytest.raises(InputError, match="name one pair in its attribute `coordinates`"):
        open_data(dataset, field="t")
    dataset.t.attrs["coordinates"], dataset.u.attrs["coordinates"] = "lon lat", "ulon ulat"
    for name in "tu":
        assert_placed(open_data(dataset, field=name))
    with pytest.raises(InputError, match="differ in their grids"):
        open_data(dataset, field="all")


def test_each_variable_has_the_healpix_ordering_that_it_names():
    crs = {order: ((), 0, {"healpix_nside": 1, "healpix_order": order}) for order in ("nest", "ring")}
    variables = {f"t_{order}": ("cell", np.arange(12.0), {"grid_mapping": order}) for order in crs}
    dataset = xr.Dataset(variables | {"t": ("cell", np.arange(12.0))}, crs)
    assert [open_data(dataset, field=name).info.grid for name in variables] == [Healpix(1, True), Healpix(1, False)]
    with pytest.raises(InputError, match="nest and ring"):
        open_data(dataset, field="t")


def test_wrf_repeats_its_coordinates_at_each_time():
    dataset = meshed(("south_north", "west_east")).reset_coords().expand_dims(Time=3).copy(deep=True)
    dataset = dataset.rename(lat="XLAT", lon="XLONG")
    dataset.t.attrs["coordinates"] = "XLONG XLAT XTIME"
    dataset["XTIME"] = "Time", [0, 60, 120], {"units": "minutes since 2020-01-01 00:00:00"}
    source = open_data(dataset)
    assert source.info.times.values == (0, 60, 120)
    assert_placed(source)
    assert_array_equal(to_dataset(source).XLAT, ROTATED[0])
    dataset.XLAT[2] += 1  # a nest that follows a storm
    with pytest.raises(InputError, match="XLAT changes with time"):
        open_data(dataset)
    assert_array_equal(open_data(dataset, select={"Time": 2}).info.grid.lats, ROTATED[0] + 1)


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (stereographic("m", 1).drop_vars("crs"), "no `grid_mapping` variable"),
        (stereographic("m", 1, {"grid_mapping_name": "cubed_sphere"}), "cubed_sphere grid of crs cannot be placed"),
        (stereographic("furlongs", 201), "polar_stereographic grid of crs cannot be placed"),
        (rotated("lat", "lon").t.drop_vars("crs").assign_attrs(grid_mapping="rotated_pole"), "gives no pole"),
        (rotated("lat", "lon").assign_coords(lat=("lat", Y, NORTH)), "said to be a true latitude"),
    ],
)
def test_a_grid_that_cannot_be_placed_is_refused_by_name(dataset, message):
    with pytest.raises(InputError, match=message):
        open_data(dataset)


@pytest.mark.parametrize(("step", "wrf"), [(1, False), (-1, False), (1, True)])
def test_winds_along_a_projection_point_east_and_north(step, wrf):
    dataset = stereographic("m", 1).isel(x=slice(7, None))
    east = 1j * np.exp(1j * np.angle(X[7:] + 1j * Y[:, None]))  # on the plane
    for name, axis, values in ("U10", "x", east.real), ("V10", "y", east.imag):
        stated = {"MemoryOrder": "XY "} if wrf else {"standard_name": f"{axis}_wind"}
        dataset[name] = dataset.t.copy(data=values).assign_attrs(stated)
    source = open_data(dataset.isel(x=slice(None, None, step)), field=["U10", "V10"])
    assert_allclose(read_whole(source).T, [[1, 0]] * east.size, atol=1e-3)
    assert to_dataset(source).V10.standard_name == "northward_wind"


@pytest.mark.parametrize(
    ("units", "expected"),
    [(["rad", "Radians"], 180 / np.pi), (["W", "degrees_west", "deg S", "°W"], -1), (["", "deg", "N", "degrees"], 1)],
)
def test_degrees_per_unit(units, expected):
    assert {degrees_per(unit) for unit in units} == {expected}
