"""What a user can choose about a fit, and the grids that the data decide on where the user has not."""

import json
import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from fasthp.errors import InputError, parse_size, require_choice, require_integer, require_positive
from fasthp.io.source import Source
from fasthp.io.targets import bounding_window
from fasthp.models import PRECISIONS
from fasthp.sphere.grids import (
    MAX_NSIDE,
    MAX_SIDE,
    TILE_SIDE,
    TURN,
    Curvilinear,
    Grid,
    Gridded,
    Healpix,
    LatLon,
    Reduced,
    Region,
    Scattered,
    healpix_rings,
    is_power_of_two,
)
from fasthp.sphere.levels import (
    EquirectLevels,
    HealpixLevels,
    Levels,
    check_growth,
    count_cells,
    matches,
    one_level_of,
)
from fasthp.sphere.mesh import longitude_span
from fasthp.sphere.records import grid_to_json, outlined

GRID_MODELS = ("healpix", "equirect")
MODELS = (*GRID_MODELS, "hashgrid", "fourier", "positional", "harmonics", "siren", "wire", "mlp")
MAX_BATCH = 1 << 24
MAX_UPSAMPLE = 16

_FOURIER = {"model": "fourier", "steps": 4000, "batch_size": 32768}
PRESETS: dict[str, dict[str, Any]] = {
    "paper": {"width": 256, "depth": 4},
    "fourier-small": _FOURIER | {"frequencies": 20, "sigma": 3.0, "width": 64, "depth": 3},
    "fourier": _FOURIER,
    "fourier-large": _FOURIER | {"frequencies": 256, "sigma": 10.0, "width": 256, "depth": 5},
    "fourier-context": _FOURIER | {"context": 91},
}
# The settings that only some models take.
_TAKERS = {
    "nside_grid": ("healpix",),
    "grid_rows": ("equirect",),
    **dict.fromkeys(("levels", "features", "growth"), (*GRID_MODELS, "hashgrid")),
    "frequencies": ("fourier", "positional", "harmonics"),
    "sigma": ("fourier",),
    "coordinates": ("fourier", "positional", "siren", "wire", "mlp"),
    **dict.fromkeys(("activation", "context", "steps"), MODELS[len(GRID_MODELS) :]),
}
MOST_DEFAULT_CELLS = 12 * 2048**2  # of a grid that is not the map's own
REGIONAL_DEGREES = 90  # scattered points within so many, each way, get a grid of their own
CELLS_A_POINT, FEWEST_POINT_CELLS, MOST_POINT_CELLS = 12, 1 << 14, 1 << 22
POINTS_ROWS = 361  # of the grid on which a network that was fitted to points is rendered
COORDINATES_SHARE = 0.05
APART = 4  # tiles between two bands of latitude that get a box each
BOX_NSIDE = 2048  # whose rings bound a regional latitude-longitude map


@dataclass(frozen=True)
class Settings:
    """The flags of `fasthp fit`. None means that the preset or the data decide."""

    model: str | None = None
    preset: str | None = None
    nside_grid: int | None = None
    grid_rows: int | None = None
    upsample: int = 1
    pixels: str | None = None
    extensive: bool = False
    guide: Any = ()  # maps that help to upsample and to fill, as paths, arrays or Sources; one needs no tuple
    variance: Any = None  # of each pixel's noise: a field's name, a path, an array or a Source
    init: Any = None  # the model to start from: a path or a Field
    levels: int | None = None
    growth: float | None = None
    features: int | None = None
    width: int | None = None
    depth: int | None = None
    activation: str | None = None
    frequencies: int | None = None
    sigma: float | None = None
    coordinates: str | None = None
    context: int | None = None
    precision: str | None = None
    max_size: int | str | None = None
    holdout: float = 0.0
    epochs: int | None = None
    steps: int | None = None
    lr: float | None = None
    batch_size: int | None = None
    seed: int = 0
    deterministic: bool = False
    device: Any = None
    max_memory: int | str | None = None
    stream: bool = False

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, np.generic):  # JSON, and so the model file, takes only Python's own numbers
                object.__setattr__(self, name, value.item())
        guides = () if self.guide is None else self.guide if isinstance(self.guide, list | tuple) else (self.guide,)
        object.__setattr__(self, "guide", tuple(guides))
        for name, choices in (
            ("model", MODELS),
            ("preset", tuple(PRESETS)),
            ("precision", PRECISIONS),
            ("pixels", ("points", "means")),
        ):
            if getattr(self, name) is not None:
                require_choice(name, getattr(self, name), choices)
        if not isinstance(self.holdout, Real) or not 0 <= self.holdout < 1:
            raise InputError(f"the held-out share must be at least 0 and below 1, not {self.holdout!r}")
        if self.lr is not None:
            require_positive("the learning rate", self.lr)
        if self.growth is not None:
            check_growth(self.growth)
        counts = {"epochs": 10**6, "steps": 10**9, "batch_size": MAX_BATCH, "levels": 40, "features": 16}
        for name, most in (counts | {"width": 1024, "depth": 16, "upsample": MAX_UPSAMPLE}).items():
            if getattr(self, name) is not None:
                require_integer(flag(name), getattr(self, name), 1, most)
        require_integer("the seed", self.seed, 0, 2**32 - 1)
        for size in self.max_size, self.max_memory:
            if size is not None:
                parse_size(size)

    def to_json(self) -> dict[str, Any]:
        """Return those that a model depends on: not where it was fitted, nor where other maps came from."""
        left_out = "device", "max_memory", "stream", "guide", "variance", "init"
        others = {"guide": len(self.guide), "variance": self.variance is not None, "init": self.init is not None}
        own = {name: value for name, value in vars(self).items() if name not in left_out}
        return own | {name: value for name, value in others.items() if value}

    def resolved(self, grid: Grid) -> "Settings":
        """Return these settings with the model named, and the preset's values where the user gave none."""
        preset = PRESETS.get(self.preset or "", {})
        asked = "healpix" if self.nside_grid is not None else "equirect" if self.grid_rows is not None else None
        model = self.model or preset.get("model") or asked or _matching_model(grid)
        if self.preset and model not in ([preset["model"]] if "model" in preset else GRID_MODELS):
            raise InputError(f"--preset {self.preset} does not go with --model {model}: leave one out")
        for name, takers in _TAKERS.items():
            if getattr(self, name) not in (None, "relu") and model not in takers:
                raise InputError(f"{flag(name)} is for --model {', '.join(takers)}, not {model}")
        unset = {name: value for name, value in preset.items() if getattr(self, name) is None}
        return replace(replace(self, **unset), model=model)


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _matching_model(grid: Grid) -> str:
    if isinstance(grid, Scattered):
        return "equirect" if _box(grid) else "healpix"
    return "healpix" if isinstance(grid, Healpix) else "equirect"


def finest_level(source: Source, settings: Settings) -> Levels:
    """Return one level: what the user asked for, or else one as fine as the data, which can hold point sources."""
    grid = source.info.grid
    level: Levels
    if settings.model == "healpix":
        nside = grid.nside if isinstance(grid, Healpix) else math.ceil(math.sqrt(math.pi / 3) / spacing(grid))
        if settings.nside_grid is not None:
            require_integer("the grid's Nside", settings.nside_grid, 1, MAX_NSIDE)
            if not is_power_of_two(settings.nside_grid) and settings.nside_grid != nside * settings.upsample:
                raise InputError(f"the grid's Nside must be a power of two, not {settings.nside_grid}")
            return HealpixLevels((settings.nside_grid,), find_regions(source))
        level = HealpixLevels((min(nside, MAX_NSIDE),), find_regions(source))
    else:
        lattice = _box(grid) if isinstance(grid, Scattered) else None if isinstance(grid, Healpix) else grid
        rows = min(math.ceil(math.pi / spacing(grid)) + 1, MAX_SIDE // 2)
        level = EquirectLevels.matching(lattice) if lattice else EquirectLevels.whole_sphere(rows)
        if settings.grid_rows is not None:
            require_integer("the grid's rows", settings.grid_rows, 3, MAX_SIDE // 2)
            return one_level_of(level, (level.shapes[0][0] - 1) / (settings.grid_rows - 1))
    excess = level.rings[0].cells / MOST_DEFAULT_CELLS
    return one_level_of(level, math.sqrt(excess)) if excess > 1 and not matches(level, grid) else level


def pixels_are_means(grid: Grid, settings: Settings) -> bool:
    return grid.means if settings.pixels is None else settings.pixels == "means"


def field_grid(grid: LatLon | Reduced | Curvilinear, settings: Settings) -> Gridded:
    """Return the map's grid as its field keeps it. Exact coordinates get at most a small share of a size limit."""
    grid = replace(grid, means=pixels_are_means(grid, settings))
    if not isinstance(grid, Curvilinear) or settings.max_size is None:
        return grid
    small = len(json.dumps(grid_to_json(grid))) <= COORDINATES_SHARE * parse_size(settings.max_size)
    return grid if small else outlined(grid)


def pixels_a_cell(level: Levels, grid: Gridded) -> float:
    """Return about how many of the map's pixels the finest grid has one cell for."""
    if not isinstance(grid, Healpix) and isinstance(level, EquirectLevels):
        return count_cells(EquirectLevels.matching(grid)) / level.rings[-1].cells
    return (level.spacing / spacing(grid)) ** 2


def spacing(grid: Grid) -> float:
    """Return the distance between neighbouring pixels in radians, or for points that between the cells they need."""
    return math.sqrt(4 * math.pi / _point_cells(grid)) if isinstance(grid, Scattered) else grid.spacing


def output_grid(grid: Scattered, levels: Levels | None) -> Healpix | LatLon:
    """Return the grid on which a field that was fitted to points is rendered by default."""
    levels = levels or EquirectLevels.whole_sphere(POINTS_ROWS)
    if isinstance(levels, HealpixLevels):
        return Healpix(levels.nsides[-1], nest=False)
    if not (box := _box(grid)):
        return LatLon.cell_centred(levels.shapes[-1][0] - 1, levels.shapes[-1][1])
    finer = max(EquirectLevels.matching(box).spacing / levels.spacing, 1)
    return LatLon.cell_centred(round(finer * len(box.lats)), round(finer * box.count), bounding_window(box))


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


def find_regions(source: Source) -> tuple[Region, ...]:
    """Return a box around each band of latitude that the map has pixels in, or none if they would save little."""
    grid = source.info.grid
    if isinstance(grid, LatLon) and not grid.period:
        beyond = grid.phi[[0, -1]] + np.radians([-1, 1]) * grid.step
        return (_region(BOX_NSIDE, grid.row_edges, np.append(grid.phi, beyond)),)
    if isinstance(grid, Curvilinear):
        west, east, south, north = np.radians(bounding_window(grid))
        box = _region(BOX_NSIDE, math.pi / 2 - np.array([north, south]), np.linspace(west, east, 360))
        return (box,) if east - west < 6 else ()
    if not (isinstance(grid, Healpix) and source.info.partial and grid.stored_nest):
        return ()
    tiles = Healpix(grid.nside // TILE_SIDE)  # at which a NESTED tile is one pixel
    if not 0 < len(source.tiles) < tiles.size // 2:
        return ()
    theta, phi = tiles.centres(source.tiles)
    order = np.argsort(theta)
    bands = np.split(order, 1 + np.flatnonzero(np.diff(theta[order]) > APART * tiles.spacing))
    return tuple(_region(tiles.nside, theta[band], phi[band]) for band in bands)


def _region(nside: int, theta: np.ndarray, phi: np.ndarray) -> Region:
    rings, (west, width) = healpix_rings(nside), longitude_span(phi)
    north, south = (int(np.abs(rings.theta - bound).argmin()) + 1 for bound in (theta.min(), theta.max()))
    reach = 1 / rings.count[[north - 1, south - 1]].min()  # a pixel lies within one cell's longitude of its centre
    west, width = west - reach, width + 2 * reach
    return Region(nside, north - 1, south + 1, math.floor(west * TURN) % TURN, min(math.ceil(width * TURN) + 1, TURN))
