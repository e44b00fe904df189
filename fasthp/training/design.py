"""From a map and the user's settings to the shape of a model."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any, NamedTuple

from fasthp.errors import InputError, require_integer
from fasthp.io.inputs import format_size
from fasthp.io.source import Source
from fasthp.kernels.operands import MAX_FEATURES, MAX_OUTPUTS
from fasthp.models.architecture import PRECISIONS, Architecture
from fasthp.models.network_architecture import ENCODINGS, AnyArchitecture, NetworkArchitecture
from fasthp.models.precision import stored_bytes
from fasthp.smoothing.motion import motion_level
from fasthp.sphere.grids import MAX_SIDE
from fasthp.sphere.levels import EquirectLevels, Levels, keep_finest, one_level_of
from fasthp.training.resolution import finest_level, matches, pyramid_above, spacing
from fasthp.training.settings import GRID_MODELS, FitSettings

SMALL_GROWTH = 6  # under a size limit, so that the coarser levels take little of it
SIZE_STEPS = 2000  # each makes a model about 0.5% smaller
HASH_BASE = 8


class Design(NamedTuple):
    architecture: AnyArchitecture  # of each key; `detail` is added after training
    precision: str = "float32"
    detail: Levels | None = None
    keys: int = 1

    @property
    def stored_bytes(self) -> int:
        """Of the file's tensors, masks aside."""
        shape, motion = self.architecture, 0
        if isinstance(shape, Architecture):
            shape = replace(shape, detail=self.detail)
            if self.keys > 1:
                background = shape.outputs * shape.levels.rings[-1].cells
                motion = 4 * (background + 3 * (self.keys - 1) * motion_level(shape.levels).rings[0].cells)
        return self.keys * stored_bytes(shape, self.precision) + motion


def choose_design(source: Source, settings: FitSettings, room: int | None = None) -> Design:
    """For resolved settings. `room` is the most that `Design.stored_bytes` may be."""
    require_integer("the number of fields", len(source.info.columns), 1, MAX_OUTPUTS)
    if settings.model not in GRID_MODELS:
        designs = _network_designs(source, settings)
    else:
        designs = _grid_designs(source, settings, room)
    if room is None:
        return designs(settings.precision or "float32", 1.0)
    for precision in [settings.precision] if settings.precision else PRECISIONS:
        if designs(precision, 1.0).stored_bytes <= room:
            return designs(precision, 1.0)
    step = bisect_left(range(SIZE_STEPS), True, key=lambda step: designs(precision, 1.0025**step).stored_bytes <= room)
    design = designs(precision, 1.0025**step)
    if design.stored_bytes > room:
        excess = format_size(design.stored_bytes - room)
        raise InputError(f"the smallest model with these settings is {excess} too large: raise --max-size")
    return design


Designs = Callable[[str, float], Design]  # from a precision, and how many times coarser or narrower to be


def _grid_designs(source: Source, settings: FitSettings, room: int | None) -> Designs:
    info, paper, small = source.info, settings.preset == "paper", room is not None
    outputs = len(info.columns)
    skip = not paper and (settings.features or outputs) >= outputs
    finest, detail = _finest_and_detail(source, settings) if skip else (finest_level(source, settings), None)
    fixed = settings.nside_grid or settings.grid_rows or detail
    # A feature that only the network reads is of no use where the grid holds every pixel anyway.
    spare = paper or not (small or info.steps > 1 or matches(finest, info.grid))
    features = settings.features or min(outputs + spare, MAX_FEATURES)
    width = 64 if room is None else min(max(math.isqrt(max(room, 0) // info.steps // 300), 4), 64)

    def design(precision: str, coarseness: float) -> Design:
        level = finest if fixed else one_level_of(finest, coarseness)
        if isinstance(level, EquirectLevels) and level != finest:
            level = replace(level, thinned=True)
        levels = pyramid_above(level, settings.growth or (SMALL_GROWTH if small else None))
        if settings.levels:  # a size limit may leave fewer
            levels = keep_finest(levels, min(settings.levels, len(levels)) if small else settings.levels)
        timed = info.steps > 1 and not skip
        shape = Architecture(levels, features, settings.width or width, settings.depth or 2, outputs, skip, timed)
        return Design(shape, precision, detail, 1 if timed else info.steps)

    return design


def _finest_and_detail(source: Source, settings: FitSettings) -> tuple[Levels, Levels | None]:
    if settings.upsample == 1:
        return finest_level(source, settings), None
    grid, finest = source.info.grid, finest_level(source, replace(settings, nside_grid=None, grid_rows=None))
    if not matches(finest, grid):
        raise InputError(
            f"--upsample needs a map on a grid and the model that matches it, not {settings.model} on {grid}"
        )
    detail = finest.finer(settings.upsample, means=grid.means)
    asked = settings.nside_grid or settings.grid_rows
    if asked and not math.isclose(finest_level(source, settings).spacing, detail.spacing, rel_tol=0.02):
        raise InputError(
            f"--upsample {settings.upsample} sets the finest grid itself, and not to {asked}: leave that out"
        )
    return finest, detail


def _network_designs(source: Source, settings: FitSettings) -> Designs:
    kind, info = ENCODINGS[settings.model or ""], source.info
    given: dict[str, Any] = {field.name: getattr(settings, field.name, None) for field in fields(kind)}
    context = None
    if settings.context is not None:
        require_integer("the rows of the context grid", settings.context, 3, MAX_SIDE // 2)
        context = EquirectLevels.whole_sphere(settings.context)

    def design(precision: str, coarseness: float) -> Design:
        chosen = given | (_hash_settings(source, settings, coarseness) if kind.name == "hashgrid" else {})
        encoding = kind(**{name: value for name, value in chosen.items() if value is not None})
        width = settings.width or max(round(kind.width / (1 if encoding.parameters else coarseness)), 1)
        activation, depth = settings.activation or kind.activation, settings.depth or kind.depth
        shape = NetworkArchitecture(encoding, width, depth, activation, len(info.columns), info.steps > 1, context)
        return Design(shape, precision)

    return design


def _hash_settings(source: Source, settings: FitSettings, coarseness: float) -> dict[str, Any]:
    """The finest cells are as large as the map's pixels, and a level has a row for every eighth of those."""
    finest = min(max(2 / spacing(source.info.grid), HASH_BASE), 1 << 16)
    growth = settings.growth or 1.6
    levels = settings.levels or round(math.log(finest / HASH_BASE, growth)) + 1
    resolutions = tuple(max(round(finest / growth**step), 1) for step in reversed(range(levels)))
    rows = min(max(source.info.npix // 8, 1 << 10), 1 << 19)
    return {"resolutions": resolutions, "rows": max(round(rows / coarseness**2), 1)}
