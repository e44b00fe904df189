"""The finest grid that suits a map, and the pyramid above it."""

import math

import numpy as np

from fasthp.errors import InputError, require_integer
from fasthp.io.source import Source
from fasthp.sphere.grids import MAX_NSIDE, MAX_SIDE, Grid, Healpix, LatLon, Scattered
from fasthp.sphere.levels import (
    EquirectLevels,
    HealpixLevels,
    Levels,
    nside_ladder,
    one_level_of,
    shape_ladder,
)
from fasthp.sphere.rings import is_power_of_two
from fasthp.training.region import find_region, longitude_span
from fasthp.training.settings import FitSettings

MOST_DEFAULT_CELLS = 12 * 2048**2  # 537 MB of float32, with the coarser levels
REGIONAL_DEGREES = 90  # scattered points within so many, each way, get a grid of their own
CELLS_A_POINT, FEWEST_POINT_CELLS, MOST_POINT_CELLS = 12, 1 << 14, 1 << 22


def matching_model(grid: Grid) -> str:
    if isinstance(grid, Scattered):
        return "equirect" if _box(grid) else "healpix"
    return "healpix" if isinstance(grid, Healpix) else "equirect"


def finest_level(source: Source, settings: FitSettings) -> Levels:
    """Return one level: what the user asked for, or else one as fine as the data, which can hold point sources."""
    grid = source.info.grid
    level: Levels
    if settings.model == "healpix":
        nside = grid.nside if isinstance(grid, Healpix) else math.ceil(math.sqrt(math.pi / 3) / spacing(grid))
        if settings.nside_grid is not None:
            require_integer("the grid's Nside", settings.nside_grid, 1, MAX_NSIDE)
            if not is_power_of_two(settings.nside_grid) and settings.nside_grid != nside * settings.upsample:
                raise InputError(f"the grid's Nside must be a power of two, not {settings.nside_grid}")
            return HealpixLevels((settings.nside_grid,), find_region(source))
        level = HealpixLevels((min(nside, MAX_NSIDE),), find_region(source))
    else:
        lattice = grid if isinstance(grid, LatLon) else _box(grid) if isinstance(grid, Scattered) else None
        rows = min(math.ceil(math.pi / spacing(grid)) + 1, MAX_SIDE // 2)
        level = EquirectLevels.matching(lattice) if lattice else EquirectLevels.whole_sphere(rows)
        if settings.grid_rows is not None:
            require_integer("the grid's rows", settings.grid_rows, 3, MAX_SIDE // 2)
            return one_level_of(level, (level.shapes[0][0] - 1) / (settings.grid_rows - 1))
    excess = level.rings[0].cells / MOST_DEFAULT_CELLS
    return one_level_of(level, math.sqrt(excess)) if excess > 1 and settings.upsample == 1 else level


def pyramid_above(finest: Levels, growth: float | None) -> Levels:
    if isinstance(finest, HealpixLevels):
        return HealpixLevels(nside_ladder(finest.nsides[0], growth or 2), finest.region)
    return finest.with_shapes(shape_ladder(finest.shapes[0], growth or 1.5))


def matches(levels: Levels, grid: Grid) -> bool:
    """Whether the finest cells are the map's pixels."""
    if isinstance(levels, HealpixLevels):
        return isinstance(grid, Healpix) and levels.nsides[-1] == grid.nside
    return isinstance(grid, LatLon) and levels.only(slice(-1, None)) == EquirectLevels.matching(grid)


def spacing(grid: Grid) -> float:
    """Return the distance between neighbouring pixels in radians, or for points that between the cells they need."""
    if isinstance(grid, Healpix):
        return grid.spacing
    if isinstance(grid, LatLon):
        return min(float(np.median(np.diff(grid.theta))), math.radians(grid.step))
    return math.sqrt(4 * math.pi / _point_cells(grid))


def output_grid(grid: Scattered, levels: Levels) -> Healpix | LatLon:
    """Return the grid on which a field that was fitted to points is rendered by default."""
    if isinstance(levels, HealpixLevels):
        return Healpix(levels.nsides[-1], nest=False)
    return _box(grid) or LatLon.cell_centred(levels.shapes[-1][0] - 1, levels.shapes[-1][1])


def _point_cells(grid: Scattered) -> int:
    return min(max(CELLS_A_POINT * grid.size, FEWEST_POINT_CELLS), MOST_POINT_CELLS)


def _box(grid: Scattered) -> LatLon | None:
    """Return a grid of square cells around the points, unless they are far apart or near a pole."""
    west, width = (360 * turns for turns in longitude_span(grid.phi))
    north, south = 90 - np.degrees([grid.theta.min(), grid.theta.max()])
    margin = max(0.05 * max(width, north - south), 1e-4)
    west, width, north, south = west - margin, width + 2 * margin, float(north + margin), float(south - margin)
    if max(width, north - south) > REGIONAL_DEGREES or max(north, -south) > 85:
        return None
    aspect = width * math.cos(math.radians(north + south) / 2) / (north - south)
    rows, columns = (max(round(math.sqrt(_point_cells(grid) * ratio)), 8) for ratio in (1 / aspect, aspect))
    return LatLon.cell_centred(rows, columns, (west, west + width, south, north))
