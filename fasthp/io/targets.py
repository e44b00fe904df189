"""The grid that a user asks a field to be rendered on."""

import math
from collections.abc import Sequence

import numpy as np

from fasthp.errors import InputError, require_integer
from fasthp.io.source import check_grid
from fasthp.sphere.grids import (
    MAX_NSIDE,
    MAX_SIDE,
    Curvilinear,
    Grid,
    Gridded,
    Healpix,
    LatLon,
    Reduced,
    Scattered,
    is_power_of_two,
)

Window = Sequence[float]  # west, east, south and north, in degrees


def target_grid(
    own: Grid,
    nside: int | None,
    nest: bool | None = None,
    shape: Sequence[int] | None = None,
    window: Window | None = None,
) -> Gridded:
    """Return the field's `own` grid, or another that keeps of it what the user does not say."""
    assert not isinstance(own, Scattered)
    grid: Gridded = own
    if shape is not None or window is not None:
        if nside is not None or nest is not None:
            raise InputError("choose a HEALPix grid or a latitude-longitude one, not both")
        grid = _latlon(own, shape, None if window is None else _checked(window))
    elif nside is not None or isinstance(own, Healpix):
        nside = own.nside if nside is None and isinstance(own, Healpix) else nside
        require_integer("Nside", nside, 1, MAX_NSIDE)
        assert nside is not None
        usual = own.nest and is_power_of_two(nside) if isinstance(own, Healpix) else False
        grid = Healpix(int(nside), usual if nest is None else bool(nest))
    elif nest is not None:
        raise InputError("an ordering is for HEALPix maps: give an Nside too")
    check_grid(grid)
    return grid


def _checked(window: Window) -> tuple[float, float, float, float]:
    if len(window) != 4 or not np.isfinite(window).all():
        raise InputError("a window is four numbers: west, east, south and north")
    west, east, first, second = map(float, window)
    east += 360 * (east < west)
    if not (0 < east - west <= 360 and -90 <= min(first, second) < max(first, second) <= 90):
        raise InputError("a window needs two longitudes at most 360 degrees apart, then two latitudes from -90 to 90")
    return west, east, min(first, second), max(first, second)


def _latlon(own: Gridded, shape: Sequence[int] | None, window: tuple[float, ...] | None) -> LatLon:
    if shape is None:
        assert window is not None
        return _cut(own, *window)
    if len(shape) != 2:
        raise InputError("a shape is two numbers: rows and columns")
    rows, columns = shape
    for side in shape:
        require_integer("a side of the shape", side, 2, MAX_SIDE)
    if window is not None or not isinstance(own, LatLon):
        west, east, south, north = window or bounding_window(own)
        return LatLon.cell_centred(rows, columns, (west, east, south, north))
    return _resized(own, int(rows), int(columns))


def bounding_window(grid: Gridded) -> tuple[float, float, float, float]:
    """Return a window that holds all of the grid's pixels."""
    if isinstance(grid, Healpix):
        return 0, 360, -90, 90
    if isinstance(grid, Curvilinear):
        return grid.mesh.window
    north, south = (90 - np.degrees(grid.row_edges[[0, -1]])).tolist()
    if isinstance(grid, Reduced):
        return 0, 360, south, north
    return grid.west - grid.step / 2, grid.west + grid.step * (grid.count - 0.5), south, north


def _resized(own: LatLon, rows: int, columns: int) -> LatLon:
    """Keep the extent: the outer points of a grid of points, and the outer edges of one of cells."""
    north, south = 90 - np.degrees(own.row_edges[[0, -1]])
    half_row = (own.lats[0] - own.lats[1]) / 2
    in_cells = own.means or abs(90 - own.lats[0] - half_row) < 0.1 * half_row
    span = 360 if own.period else own.step * (own.count - (not in_cells))
    if in_cells:
        west = own.west - own.step / 2
        return LatLon.cell_centred(rows, columns, (west, west + span, max(float(south), -90), min(float(north), 90)))
    lats = tuple(np.linspace(own.lats[0], own.lats[-1], rows).tolist())
    return LatLon(lats, own.west, span / (columns - (not own.period)), columns)


def _cut(own: Gridded, west: float, east: float, south: float, north: float) -> LatLon:
    """Return the points of a latitude-longitude grid that lie in the window, or cells as large as another's pixels."""
    if not isinstance(own, LatLon):
        side = math.degrees(own.spacing)
        rows, columns = (max(math.ceil(extent / side), 2) for extent in (north - south, east - west))
        return LatLon.cell_centred(rows, columns, (west, east, south, north))
    lats = tuple(lat for lat in own.lats if south - 1e-6 <= lat <= north + 1e-6)
    origin = own.west + 360 * round((west - own.west) / 360)
    first = origin + own.step * math.ceil((west - origin) / own.step - 1e-3)
    count = min(math.floor((east - first) / own.step + 1e-3) + 1, own.period or MAX_SIDE)
    if min(len(lats), count) < 2:
        raise InputError("the window holds fewer than 2 x 2 of the map's points: give a shape too")
    return LatLon(lats, first, own.step, count, own.means)
