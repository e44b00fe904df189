"""Native grids from closed forms, in degrees."""

import numpy as np
import xarray as xr

from fasthp.io.source import Column, HeldMap, MapInfo
from fasthp.sphere.grids import Curvilinear, Reduced


def octahedral(n):
    """ECMWF's O`n`."""
    counts = [20 + 4 * ring for ring in range(n)]
    lats = np.degrees(np.arcsin(np.polynomial.legendre.leggauss(2 * n)[0][::-1]))
    return Reduced(tuple(lats.tolist()), (*counts, *counts[::-1]))


def unrotated(rlat, rlon, pole_lat=39.25, pole_lon=-162.0):
    """CF's rotated_latitude_longitude, by default with the pole of EURO-CORDEX."""
    rlat, rlon, pole = np.radians(rlat), np.radians(rlon), np.radians(pole_lat)
    x, y, z = np.cos(rlat) * np.cos(rlon), np.cos(rlat) * np.sin(rlon), np.sin(rlat)
    lat = np.arcsin(np.cos(pole) * x + np.sin(pole) * z)
    lon = np.degrees(np.arctan2(y, np.sin(pole) * x - np.cos(pole) * z)) + pole_lon
    return np.degrees(lat), lon % 360 - 180


def rotated(rows=36, columns=40, step=1.0):
    rlat, rlon = (step * (np.arange(count) - (count - 1) / 2) for count in (rows, columns))
    return Curvilinear(*unrotated(rlat[:, None], rlon))


def rotated_dataset():
    """As CORDEX files are, but with no latitudes and longitudes, and with a lake."""
    rlat, rlon = np.arange(-12.0, 12), np.arange(-15.0, 15)
    values = smooth(*unrotated(rlat[:, None], rlon)).astype("f4")
    values[8:12, 10:13] = np.nan
    pole = {"grid_north_pole_latitude": 39.25, "grid_north_pole_longitude": -162.0}
    variables = {
        "t": (("rlat", "rlon"), values, {"grid_mapping": "pole"}),
        "pole": ((), 0, pole | {"grid_mapping_name": "rotated_latitude_longitude"}),
    }
    axes = {"rlat": (rlat, "grid_latitude"), "rlon": (rlon, "grid_longitude")}
    return xr.Dataset(variables, {name: (name, at, {"standard_name": kind}) for name, (at, kind) in axes.items()})


def from_plane(point):
    """The inverse of the north polar stereographic projection, whose equator is the unit circle."""
    return 90 - 2 * np.degrees(np.arctan(abs(point))), np.degrees(np.angle(point))


def stereographic(side=41):
    """With a node on the pole."""
    axis = np.linspace(-0.3, 0.3, side)
    return Curvilinear(*from_plane(axis + 1j * axis[:, None]))


def tripolar(columns=72, repeated=0):
    """Murray's (1996): regular from 75 S to 60 N, and bipolar beyond. The last row faces itself across the pole."""
    lon = (np.arange(columns + repeated) + 0.5 - repeated // 2) * 360 / columns
    lat = np.arange(-72.5, 60, 5)[:, None]
    along = np.log(np.abs(np.tan(np.radians(lon) / 2)))
    across = (np.arange(6)[:, None] + 0.5) / 6 - 1
    cap = np.tan(np.radians(15)) * -np.tanh((along + 0.5j * np.pi * across * np.sign(np.sin(np.radians(lon)))) / 2)
    parts = zip(np.broadcast_arrays(lat, lon), from_plane(cap), strict=True)
    return Curvilinear(*(np.concatenate(part) for part in parts))


def smooth(lat, lon):
    lat, lon = np.radians(lat), np.radians(lon)
    x, y, z = np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)
    return np.sin(3 * x + 2 * z) + np.cos(4 * y - z)


def degrees(grid):
    theta, phi = grid.centres(np.arange(grid.size))
    return 90 - np.degrees(theta), np.degrees(phi)


def held(grid, **columns):
    info = MapInfo(grid, tuple(Column(name, dtype=values.dtype.name) for name, values in columns.items()))
    return HeldMap(info, np.stack([values.ravel() for values in columns.values()]))


def labelled(grid):
    """The smooth field, with the latitudes and longitudes that a file would give."""
    lat, lon = (angle.reshape(grid.shape) for angle in degrees(grid))
    dims = ("y", "x")[-lat.ndim :]
    return xr.DataArray(smooth(lat, lon).astype("f4"), {"lat": (dims, lat), "lon": (dims, lon)}, dims, "t")
