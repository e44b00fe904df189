"""The levels of a pyramid, from coarse to fine, in either family of grids."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import pairwise
from numbers import Real
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fasthp.errors import InputError, require_choice, require_integer
from fasthp.sphere.grids import (
    MAX_NSIDE,
    MAX_SIDE,
    TURN,
    Curvilinear,
    Grid,
    Gridded,
    Healpix,
    LatLon,
    Reduced,
    Region,
    Rings,
    healpix_rings,
    healpix_window,
    is_power_of_two,
)
from fasthp.sphere.records import lengthened, packed_counts, shortened_rings, unpacked_counts

MAX_LEVELS = 40
FINEST = slice(-1, None)  # of the levels
BASE_ROWS = 17  # of the coarsest equirectangular level: 16 steps from pole to pole
MARGIN = 4  # rows and columns kept on each side of a regional grid


class LongitudeSpan(NamedTuple):
    """Where a pyramid's turn of longitude lies, in degrees: it starts at `west`, and `span` fills it.

    A regional pyramid is closed into a turn by `margin`, which belongs half to its east and half to its west.
    """

    west: float = 0.0
    span: float = 360.0
    margin: float = 0.0


@dataclass(frozen=True)
class HealpixLevels:
    nsides: tuple[int, ...]
    regions: tuple[Region, ...] = ()  # the grids store only these parts of the sphere

    name: ClassVar[str] = "healpix"
    frame: ClassVar[LongitudeSpan] = LongitudeSpan()
    chart: ClassVar[None] = None

    def __post_init__(self) -> None:
        require_integer("the number of levels", len(self.nsides), 1, MAX_LEVELS)
        for nside in self.nsides:
            require_integer("the grid's Nside", nside, 1, MAX_NSIDE)
        for number in (number for region in self.regions for number in region):
            require_integer("a bound of the region", number, 0, TURN)

    def __len__(self) -> int:
        return len(self.nsides)

    @property
    def spacing(self) -> float:
        """Between the cells of the finest level, in radians."""
        return math.sqrt(math.pi / 3) / self.nsides[-1]

    @cached_property
    def rings(self) -> list[Rings]:
        return [healpix_window(nside, *self.regions) if self.regions else healpix_rings(nside) for nside in self.nsides]

    def only(self, levels: slice) -> "HealpixLevels":
        return HealpixLevels(self.nsides[levels], self.regions)

    def finer(self, factor: int, *, means: bool = True) -> "HealpixLevels":
        """Return one level whose cells divide those of the finest: HEALPix pixels are always means."""
        return HealpixLevels((self.nsides[-1] * factor,), self.regions)

    def __str__(self) -> str:
        ends = " to ".join(dict.fromkeys(map(str, (self.nsides[0], self.nsides[-1]))))
        return f"HEALPix, Nside {ends}" + ", on part of the sphere" * bool(self.regions)


@dataclass(frozen=True)
class EquirectLevels:
    """Each level has rows spread evenly along `lats`, and one cell at each pole."""

    lats: tuple[float, ...]  # the first and the last row; where the spacing is uneven, those between too
    frame: LongitudeSpan
    shapes: tuple[tuple[int, int], ...]  # rows and columns
    centred: bool = False  # whether the columns are half a cell east of the frame's
    thinned: bool = False  # whether rows have fewer cells towards the poles, which keeps their areas equal
    counts: tuple[int, ...] = ()  # of a reduced grid's rings, to which rows that are not thinned are in proportion
    chart: Curvilinear | None = None  # a grid on whose `lattice` the rows and columns lie, and not on the sphere

    name: ClassVar[str] = "equirect"

    def __post_init__(self) -> None:
        require_integer("the number of levels", len(self.shapes), 1, MAX_LEVELS)
        for rows, columns in self.shapes:
            require_integer("the grid's rows", rows, 2, MAX_SIDE)
            require_integer("the grid's columns", columns, 2, MAX_SIDE)
        falling = len(self.lats) > 1 and all(north > south for north, south in pairwise(self.lats))
        if not (falling and self.lats[0] <= 90 and self.lats[-1] >= -90):
            raise InputError("a grid's latitudes must fall, from at most 90 to at least -90")
        if not (math.isfinite(self.frame.west) and 0 <= self.frame.margin < self.frame.span <= 360):
            raise InputError("a grid's longitudes must span more than 0 and at most 360 degrees")
        if min(self.counts, default=1) < 1:
            raise InputError("a grid's rings must each have a cell")
        if self.thinned:
            object.__setattr__(self, "counts", ())

    @staticmethod
    def whole_sphere(rows: int) -> "EquirectLevels":
        """Return one level of square cells, with `rows` from pole to pole."""
        return EquirectLevels((90.0, -90.0), LongitudeSpan(), ((rows, 2 * (rows - 1)),))

    @staticmethod
    @lru_cache(maxsize=16)
    def matching(grid: LatLon | Reduced | Curvilinear) -> "EquirectLevels":
        """Return one level that has a cell at each pixel of `grid`, and a margin where that is regional."""
        if isinstance(grid, Curvilinear):
            return replace(EquirectLevels.matching(grid.lattice), chart=grid)
        if isinstance(grid, Reduced):
            full = EquirectLevels.matching(grid.full)
            own = np.interp(-full.row_lats(full.shapes[0][0]), np.negative(grid.lats), grid.counts)
            return replace(full, counts=tuple(own.round().astype(int).tolist()))
        lats, beyond = np.array(grid.lats), np.arange(1, MARGIN + 1)
        north = (lats[0] + beyond * (lats[0] - lats[1]))[::-1] if grid.row_edges[0] > 0 else lats[:0]
        south = lats[-1] + beyond * (lats[-1] - lats[-2]) if grid.row_edges[-1] < math.pi else lats[:0]
        lats = np.concatenate([north[north < 90], lats, south[south > -90]])
        even = np.abs(lats - np.linspace(lats[0], lats[-1], len(lats))).max() < 1e-4 * (lats[0] - lats[1])
        count = grid.period or grid.count + 2 * MARGIN
        frame = LongitudeSpan(grid.west)
        if not grid.period:
            count = max(grid.count, min(count, int(360 / grid.step)))
            frame = LongitudeSpan(grid.west, min(count * grid.step, 360), (count - grid.count + 1) * grid.step)
        return EquirectLevels(tuple((lats[[0, -1]] if even else lats).tolist()), frame, ((len(lats), count),))

    def __len__(self) -> int:
        return len(self.shapes)

    @property
    def spacing(self) -> float:
        rows, columns = self.shapes[-1]
        if self.chart:
            return self.chart.spacing * self.frame.span / columns / self.chart.lattice.step
        return math.radians(max((self.lats[0] - self.lats[-1]) / (rows - 1), self.frame.span / columns))

    def row_lats(self, rows: int) -> np.ndarray:
        return np.interp(np.linspace(0, 1, rows), np.linspace(0, 1, len(self.lats)), self.lats)

    @cached_property
    def rings(self) -> list[Rings]:
        return [self._level(*shape) for shape in self.shapes]

    def only(self, levels: slice) -> "EquirectLevels":
        return self.with_shapes(self.shapes[levels])

    def with_shapes(self, shapes: tuple[tuple[int, int], ...]) -> "EquirectLevels":
        return replace(self, shapes=shapes)

    def finer(self, factor: int, *, means: bool = False) -> "EquirectLevels":
        """Return one level `factor` times as fine as the finest: through its cells, or with `means` dividing them."""
        rows, columns = self.shapes[-1]
        if not means:
            return self.with_shapes((((rows - 1) * factor + 1, columns * factor),))
        lats = self.row_lats(rows)
        beyond = np.concatenate([[2 * lats[0] - lats[1]], lats, [2 * lats[-1] - lats[-2]]])
        lats = np.interp((np.arange(rows * factor) + 0.5) / factor + 0.5, np.arange(rows + 2), beyond)
        kept = np.abs(lats) < 90
        counts = tuple(np.repeat(self.counts, factor)[kept].tolist()) if self.counts else ()
        lats, shapes = lats[kept], ((int(kept.sum()), columns * factor),)
        return replace(
            self, lats=tuple(lats.tolist()), shapes=shapes, centred=factor % 2 == 0, thinned=False, counts=counts
        )

    def _level(self, rows: int, columns: int) -> Rings:
        theta, counts = np.radians(90 - self.row_lats(rows)), self.counts or (1,)
        off_poles = (theta > 1e-9) & (theta < math.pi - 1e-9)
        own = np.interp(np.linspace(0, 1, rows), np.linspace(0, 1, len(counts)), counts) / max(counts)
        widths = np.sin(theta) / np.sin(theta[off_poles]).max(initial=1e-9) if self.thinned else own
        theta = np.concatenate([[0], theta[off_poles], [math.pi]])
        # The offset keeps a whole number whole, however the sine was rounded.
        inner = np.ceil(columns * widths[off_poles] - 1e-6).clip(min=min(columns, 4, *self.counts))
        count = np.array([1, *inner, 1], np.int64)
        return Rings(theta, count, (count > 1) * np.int64(self.centred), np.zeros_like(count), count)

    def __str__(self) -> str:
        ends = " to ".join(dict.fromkeys("{} x {}".format(*self.shapes[end]) for end in (0, -1)))
        rows = " with thinned rows" if self.thinned else " with reduced rows" * bool(self.counts)
        return f"along the map's own rows and columns, {ends}" if self.chart else f"equirectangular{rows}, {ends}"


Levels = HealpixLevels | EquirectLevels


def matches(levels: Levels, grid: Grid) -> bool:
    """Whether the finest cells are the map's pixels."""
    if isinstance(levels, HealpixLevels):
        return isinstance(grid, Healpix) and levels.nsides[-1] == grid.nside
    return isinstance(grid, LatLon | Reduced | Curvilinear) and levels.only(FINEST) == EquirectLevels.matching(grid)


def pixel_rings(levels: Levels, grid: Gridded) -> tuple[np.ndarray, np.ndarray]:
    """Return a map's rings as the levels see them: their edges' colatitudes, and their pixels in a whole turn."""
    if isinstance(grid, Curvilinear) and levels.chart:
        grid = grid.lattice
    if isinstance(grid, LatLon):
        return grid.row_edges, np.full(len(grid.lats), levels.frame.span / grid.step)
    if isinstance(grid, Reduced):
        return grid.row_edges, np.diff(grid.starts)
    rings = healpix_rings(min(max(round(math.sqrt(math.pi / 3) / grid.spacing), 1), MAX_NSIDE))
    return np.concatenate([[0], (rings.theta[1:] + rings.theta[:-1]) / 2, [math.pi]]), rings.count


def check_growth(growth: object) -> None:
    if not (isinstance(growth, Real) and 1.1 <= float(growth) <= 16):
        raise InputError(f"the growth must be from 1.1 to 16, not {growth!r}")


def nside_ladder(finest: int, growth: float = 2) -> tuple[int, ...]:
    """Return each Nside from 1 to `finest`, about `growth` times the one before."""
    steps = round(math.log(finest, growth))
    return tuple(sorted({1, *(max(round(finest / growth**step), 1) for step in range(steps + 1))}))


def shape_ladder(finest: tuple[int, int], growth: float = 1.5) -> tuple[tuple[int, int], ...]:
    """Return the shapes from BASE_ROWS rows to `finest`, in equal ratios of at most `growth`."""
    rows, columns = finest
    ratio = max(rows - 1, columns / 2) / (BASE_ROWS - 1)
    steps = max(math.ceil(math.log(ratio, growth) - 1e-9), 0)
    return tuple(dict.fromkeys([*(_scaled(finest, ratio ** (-step / steps)) for step in range(steps, 0, -1)), finest]))


def pyramid_above(finest: Levels, growth: float | None) -> Levels:
    if isinstance(finest, HealpixLevels):
        return HealpixLevels(nside_ladder(finest.nsides[0], growth or 2), finest.regions)
    return finest.with_shapes(shape_ladder(finest.shapes[0], growth or 1.5))


def one_level_of(levels: Levels, coarseness: float) -> Levels:
    """Return one level that is about `coarseness` times as coarse as the finest."""
    if isinstance(levels, HealpixLevels):
        return HealpixLevels((max(round(levels.nsides[-1] / coarseness), 1),), levels.regions)
    return levels.with_shapes((_scaled(levels.shapes[-1], 1 / coarseness),))


def _scaled(shape: tuple[int, int], scale: float) -> tuple[int, int]:
    return shape if scale == 1 else (max(round((shape[0] - 1) * scale), 2) + 1, max(round(shape[1] * scale), 2))


def keep_finest(levels: Levels, count: int | None) -> Levels:
    if count is None:
        return levels
    require_integer("the number of levels", count, 1, len(levels))
    return levels.only(slice(-count, None))


def count_cells(levels: Levels) -> int:
    return sum(rings.cells for rings in levels.rings)


def levels_to_json(levels: Levels) -> dict[str, Any]:
    if isinstance(levels, EquirectLevels):
        record = {name: getattr(levels, name) for name in ("frame", "shapes", "centred", "thinned")}
        reduced = {"counts": packed_counts(levels.counts)} if levels.counts else {}
        return record | {"lats": shortened_rings(levels.lats)} | reduced | ({"chart": True} if levels.chart else {})
    finest, count = levels.nsides[-1], len(levels)
    doubling = is_power_of_two(finest) and levels.nsides == nside_ladder(finest)[-count:]
    return ({"nside": finest, "levels": count} if doubling else {"nsides": levels.nsides}) | {"regions": levels.regions}


def with_chart(record: Any, grid: Grid) -> Any:
    """Return a file's record with the map's grid in each of its levels that lie on its chart, as reading them needs."""
    if not (isinstance(record, dict) and isinstance(grid, Curvilinear)):
        return record
    return {name: grid if name == "chart" else with_chart(value, grid) for name, value in record.items()}


def levels_from_json(record: dict[str, Any]) -> Levels:
    if "shapes" in record:
        shapes = tuple((rows, columns) for rows, columns in record["shapes"])
        lats, frame = lengthened(record["lats"]), LongitudeSpan(*map(float, record["frame"]))
        counts, chart = unpacked_counts(record["counts"]) if "counts" in record else (), record.get("chart")
        if not isinstance(chart, Curvilinear | None):
            raise InputError("its levels lie on a curvilinear grid, and its map does not")
        return EquirectLevels(lats, frame, shapes, bool(record["centred"]), bool(record["thinned"]), counts, chart)
    boxes = record["regions"] if "regions" in record else [record["region"]] * (record["region"] is not None)
    regions = tuple(Region(*box) for box in boxes)
    if "nsides" in record:
        return HealpixLevels(tuple(record["nsides"]), regions)
    require_choice("Nside", record["nside"], nside_ladder(MAX_NSIDE))
    return keep_finest(HealpixLevels(nside_ladder(record["nside"]), regions), record["levels"])
