"""Every choice about a fit, made once: its method, its model, and how much of the map it holds at a time."""

import math
import os
import resource
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np
import psutil
import torch
import torch.distributed as dist

from fasthp.errors import InputError, parse_size
from fasthp.evaluation.holdout import Holdout
from fasthp.fitting.decoding import FEWEST_PIXELS_A_CELL, DecoderMethod
from fasthp.fitting.direct import DirectMethod
from fasthp.fitting.exact import ExactMethod
from fasthp.fitting.feed import BLOCKS_A_READ
from fasthp.fitting.methods import FLOAT, LearnedMethod, Method
from fasthp.fitting.networks import CoordinateMethod
from fasthp.fitting.points import PointsMethod
from fasthp.fitting.settings import GRID_MODELS, Settings, field_grid, finest_level, output_grid, pixels_a_cell
from fasthp.fitting.verbatim import Fenced, keep_classes, keep_zeros_and_outliers
from fasthp.io.files import format_size
from fasthp.io.meaning import Meaning, stated_meanings
from fasthp.io.source import BLOCK_TILES, MapInfo, Source, Stacked, require_values
from fasthp.kernels.operands import MAX_OUTPUTS
from fasthp.models.coverage import Verbatim, count_run_ends
from fasthp.models.file import bytes_beside_tensors, verbatim_bytes
from fasthp.models.pairs import Pair, embedded, usable_pairs
from fasthp.models.shelf import LOADED
from fasthp.ops.backend import backend_for, resolve_device
from fasthp.priors.motion import motion_level
from fasthp.sphere.grids import TILE, Healpix, Scattered, tile_count
from fasthp.sphere.levels import matches

if TYPE_CHECKING:
    from fasthp.fitting.denoising import Denoised
    from fasthp.fitting.guides import Guides
    from fasthp.fitting.initial import Initial

MAX_FIELDS = 256  # each of which may have levels
SIZE_STEPS, SIZE_STEP = 2000, 1.0025  # in coarseness: each makes a model about 0.5% smaller
BLOCK = BLOCK_TILES * TILE
WINDOW_BLOCKS = 32  # 8 M pixels from all over the sphere: enough to shuffle, and quick to arrive
FEWEST_WINDOW_BLOCKS = 4
MOST_THREADS = 8  # more only wait for the interpreter
RUNTIME = 300_000_000  # bytes: compilers, libraries loaded later, and what the allocator holds back
READING = 20_000_000  # the buffer of a thread that reads a file
GLANCES, GLANCED_TILES = 32, 64  # pieces of a map from which its kind of value is judged
SURVEYING = 48  # for each value of a piece
SCORING, SCORED_VALUES = 96, 1 << 21  # for each value, and the most at a time


class Design(NamedTuple):
    method: Method
    precision: str
    models: int  # one, or one for each step

    @property
    def stored_bytes(self) -> int:
        """Of the file's tensors, masks aside."""
        return self.models * self.method.architecture.stored_bytes(self.precision) + self.motion_bytes

    @property
    def motion_bytes(self) -> int:
        if self.models == 1:
            return 0
        shape = self.method.architecture
        levels = shape.pyramids["grid"]
        background = shape.outputs * (levels.rings[-1].cells if shape.stores_background else 1)
        cells = motion_level(levels, shape.most_motion_cells).rings[0].cells
        return FLOAT * (background + 3 * (self.models - 1) * cells)


@dataclass(frozen=True)
class Plan:
    given: Settings  # as the user wrote them
    method: Method
    precision: str
    models: int
    source: Source
    denoised: "Denoised | None"  # the same, if it has variances
    outputs: Source  # what the model is fitted to: that, with each pair as a vector in space
    pairs: Sequence[Pair]
    meanings: Sequence[Meaning]  # as far as they are known before the survey
    verbatim: Mapping[int, Verbatim]  # by column
    info: MapInfo  # the field's
    initial: "Initial | None"  # the model that training starts from
    windows: int  # while training; 1 keeps the map on the device
    pass_windows: int  # of a pass that only reads the map, such as scoring
    shelved: bool  # whether the finished models of a series wait in a file
    threads: int
    rank: int
    ranks: int

    @property
    def settings(self) -> Settings:
        return self.method.settings

    def map(self, step: int) -> Source:
        """Return the map that this model is fitted to."""
        return _map_of(self.outputs, self.models, step)

    def holdout(self, step: int) -> Holdout:
        return _holdout(self.given, self.source.info, step)

    @property
    def output_meanings(self) -> list[Meaning | None]:
        """A vector's components have none."""
        paired = {member for pair in self.pairs for member in pair[:2]}
        own = [None if place in paired else meaning for place, meaning in enumerate(self.meanings)]
        return own + [None] * len(self.pairs)

    @property
    def lossless(self) -> bool:
        """Whether the field gives back every pixel that it is fitted to."""
        return _is_lossless(self.method, self.precision) and self.denoised is None


def make_plan(
    source: Source, given: Settings, *, shared: bool = False, fewest_windows: int = 1, guides: "Guides | None" = None
) -> Plan:
    """A fit that cannot work is refused here, before anything large exists.

    A `shared` fit is one of all the ranks of torch.distributed, which must all make this call.
    """
    device, initial = resolve_device(given.device), None
    if given.init is not None:
        from fasthp.fitting.initial import Initial

        initial = Initial(given.init, device)
        given = initial.inherited(given)
    settings = given.resolved(source.info.grid)
    settings = guides.suited(settings) if guides else settings
    if (count := len(source.info.variables)) > MAX_FIELDS:
        raise InputError(f"{count:,} fields are past the limit of {MAX_FIELDS} for one model: choose with --field")
    require_values(source)
    glances, holdouts = _glances(source), partial(_holdout, settings, source.info)
    meanings = _meanings(source, settings, glances)
    sharing = None if initial and initial.method else _sharing(source, settings, meanings)
    spare = 0 if sharing else _spare_outputs(source, settings)
    pairs = usable_pairs(source, meanings, spare) if len(meanings) > 1 or meanings[0].kind == "angle" else []
    denoised = _denoised(source, settings, meanings, pairs)
    outputs = _with_vectors(denoised or source, pairs)
    if initial:
        initial.check(outputs)
        initial = initial if initial.method else None
    design = _initial_design(initial, outputs, settings) if initial else choose_design(outputs, settings, device)

    verbatim: dict[int, Verbatim] = {}
    if not (denoised or _is_lossless(design.method, design.precision) or isinstance(source.info.grid, Scattered)):
        verbatim, fences = keep_zeros_and_outliers(source, meanings, glances, holdouts, settings.max_size)
        outputs = _with_vectors(Fenced(source, fences), pairs) if fences else outputs
    classes = _classes(source, design, meanings)
    if settings.max_size is not None:
        budget = _budget(source, design, meanings, verbatim | classes) - (denoised.stored_bytes if denoised else 0)
        if initial is None:
            design = choose_design(outputs, settings, device, budget, sharing)
        elif design.stored_bytes > budget:
            raise InputError("the model of --init is larger than --max-size: raise that, or lower --precision")
        classes = _classes(source, design, meanings)  # scattered points may have another grid now
    if guides:
        from fasthp.fitting.guided import guided

        design = design._replace(method=guided(design.method, guides, outputs, holdouts))
    return Plan(
        given,
        *design,
        source=source,
        denoised=denoised,
        outputs=outputs,
        pairs=pairs,
        meanings=meanings,
        verbatim={column: kept for column, kept in (verbatim | classes).items() if len(kept.values)},
        info=_field_info(source, design),
        initial=initial,
        **_running(outputs, design, shared, fewest_windows),
    )


def _running(outputs: Source, design: Design, shared: bool, fewest_windows: int) -> dict[str, Any]:
    """Return the plan's entries on ranks, threads and streaming."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if shared else (0, 1)
    if ranks > 1 and not (design.method.shareable and outputs.info.steps == 1):
        raise InputError("ranks can share only a grid model of a single map: run this fit without torchrun")
    first, threads = _map_of(outputs, design.models, 0), reading_threads()
    shelved = design.models > 1 and bool(design.method.settings.stream)
    try:
        windows, pass_windows = _plan_windows(first, design, threads, ranks, shelved)
    except InputError:
        if shelved or design.models <= LOADED:
            raise
        shelved = True
        windows, pass_windows = _plan_windows(first, design, threads, ranks, shelved)
    windows = max(windows, fewest_windows)
    if ranks > 1:  # they may have different amounts of memory, but must take the same steps
        most = torch.tensor([windows, pass_windows], device=design.method.device)
        dist.all_reduce(most, dist.ReduceOp.MAX)
        windows, pass_windows = most.tolist()
    streaming = {"windows": windows, "pass_windows": pass_windows, "shelved": shelved}
    return streaming | {"threads": threads, "rank": rank, "ranks": ranks}


def _denoised(
    source: Source, settings: Settings, meanings: Sequence[Meaning], pairs: Sequence[Pair]
) -> "Denoised | None":
    """Scattered points are weighted by their own method."""
    if settings.variance is None:
        return None
    if isinstance(source.info.grid, Scattered):
        if _methods_for(source, settings) != [PointsMethod]:
            raise InputError("--variance weights scattered points only in the default model")
        return None
    from fasthp.fitting.denoising import Denoised

    holdouts, device = partial(_holdout, settings, source.info), resolve_device(settings.device)
    compact = settings.max_size is not None or _methods_for(source, settings)[0] is not ExactMethod
    return Denoised(source, settings.variance, meanings, pairs, holdouts, device, compact)


def _with_vectors(source: Source, pairs: Sequence[Pair]) -> Source:
    return embedded(source, pairs) if pairs else source


def choose_design(
    source: Source,
    settings: Settings,
    device: torch.device,
    budget: int | None = None,
    method: type[Method] | None = None,
) -> Design:
    """For resolved settings. `budget` is the most that `Design.stored_bytes` may be. `method` overrides the usual."""

    def design(precision: str, coarseness: float = 1.0) -> Design:
        shape = designs(coarseness)
        return Design(
            kind(shape, settings, source.info.grid, device), precision, 1 if shape.timed else source.info.steps
        )

    for kind in [method] if method else _methods_for(source, settings):
        designs = kind.designs(source, settings, budget)
        for precision in [settings.precision] if settings.precision else kind.precisions(settings):
            if design(precision).stored_bytes <= (math.inf if budget is None else budget):
                return design(precision)
    assert budget is not None
    steps = range(SIZE_STEPS)
    step = bisect_left(steps, True, key=lambda step: design(precision, SIZE_STEP**step).stored_bytes <= budget)
    smallest = design(precision, SIZE_STEP**step)
    if smallest.stored_bytes > budget:
        excess = format_size(smallest.stored_bytes - budget)
        raise InputError(f"the smallest model with these settings is {excess} too large: raise --max-size")
    return smallest


def _initial_design(initial: "Initial", source: Source, settings: Settings) -> Design:
    assert initial.method is not None and settings.precision is not None
    method = initial.method(initial.shape, settings, source.info.grid, resolve_device(settings.device))
    return Design(method, settings.precision, 1 if initial.shape.timed else source.info.steps)


def _methods_for(source: Source, settings: Settings) -> list[type[Method]]:
    """Return the method, and then the one that --max-size may have to turn to."""
    grid = source.info.grid
    if settings.model not in GRID_MODELS:
        return [CoordinateMethod]
    if settings.preset == "paper" or (settings.features or math.inf) < len(source.info.columns):
        return [LearnedMethod]
    if settings.upsample > 1:
        return [ExactMethod]
    if isinstance(grid, Scattered):
        return [PointsMethod]
    finest = finest_level(source, settings)
    coarser: list[type[Method]] = [] if settings.nside_grid or settings.grid_rows else [DecoderMethod]
    if matches(finest, grid):
        return [ExactMethod, *coarser]
    return [DecoderMethod] if pixels_a_cell(finest, grid) >= FEWEST_PIXELS_A_CELL else [DirectMethod, *coarser]


def _sharing(source: Source, settings: Settings, meanings: Sequence[Meaning]) -> type[Method] | None:
    """Return the method for many channels under a size limit, if it suits them."""
    if settings.max_size is None:
        return None
    from fasthp.fitting.sharing import SharedMethod

    return SharedMethod if SharedMethod.suits(source, settings, meanings) else None


def _spare_outputs(source: Source, settings: Settings) -> float:
    """Return how many outputs a model can have beside the map's columns."""
    count = len(source.info.columns)
    if _methods_for(source, settings)[0] not in (CoordinateMethod, LearnedMethod, DirectMethod):
        return math.inf
    if count > MAX_OUTPUTS:
        raise InputError(
            f"this model holds at most {MAX_OUTPUTS} fields or levels, not {count}: choose fewer with --field and"
            " --select, or use the map's own grid or a coarser one, with no --preset or other --model"
        )
    return MAX_OUTPUTS - count


def scored_pixels(columns: int) -> int:
    return max(SCORED_VALUES // columns // TILE, 1) * TILE


def reading_threads() -> int:
    return min(torch.get_num_threads(), MOST_THREADS)


def _map_of(source: Source, models: int, step: int) -> Source:
    return Stacked(source) if models < source.info.steps else source.at(step)


def _field_info(source: Source, design: Design) -> MapInfo:
    """A field does not keep scattered points: it gets a grid around them."""
    info, method = source.info, design.method
    if not isinstance(info.grid, Healpix | Scattered):
        return replace(info, grid=field_grid(info.grid, method.settings))
    if not isinstance(info.grid, Scattered):
        return info
    levels = method.architecture.pyramids["grid"] if method.settings.model in GRID_MODELS else None
    return replace(info, grid=output_grid(info.grid, levels))


def _holdout(settings: Settings, info: MapInfo, step: int) -> Holdout:
    return Holdout(settings.holdout, settings.seed, step * tile_count(info.npix) * TILE)


def _is_lossless(method: Method, precision: str) -> bool:
    return method.exact and precision == "float32" and method.settings.max_size is None


def _glances(source: Source) -> list[np.ndarray]:
    """Return each column's valid values in a few places that are spread over the map and its steps."""
    blocks, parts = source.blocks(), []
    places = np.unique(np.linspace(0, source.info.steps * len(blocks) - 1, GLANCES).round().astype(int)).tolist()
    for step, block in (divmod(place, len(blocks)) for place in places):
        start, stop = blocks[block]
        values = source.at(step).read(start, stop if len(places) < GLANCES else min(start + GLANCED_TILES, stop))
        parts.append(values[:, :, ::7])
    return [values[~np.isnan(values)] for values in np.concatenate(parts, 1)]


def _meanings(source: Source, settings: Settings, glances: Sequence[np.ndarray]) -> list[Meaning]:
    """Return each column's meaning, as far as the plan needs it."""
    meanings = stated_meanings(source.info, extensive=settings.extensive)
    binary = []
    for column, (meaning, values) in enumerate(zip(meanings, glances, strict=True)):
        if meaning.kind == "angle":
            meanings[column] = meaning.seen(-meaning.turn / 2 if (values < 0).any() else 0.0, 0.0)
        elif meaning.kind == "continuous" and np.isin(values, (0, 1)).all():
            binary.append(column)
    for variable in source.info.variables:  # one level of cloud cover may be all 0 or 1, and is no mask
        if set(variable.columns) <= set(binary) and _is_binary(source, variable.columns):
            for column in variable.columns:
                meanings[column] = meanings[column].seen(0.0, 1.0, binary=True)
    return meanings


def _is_binary(source: Source, columns: range) -> bool:
    seen: set[float] = set()
    for values in (step.read(*block)[columns] for step in source.steps() for block in step.blocks()):
        if not (np.isin(values, (0, 1)) | np.isnan(values)).all():
            return False
        seen |= {value for value in (0, 1) if (values == value).any()}
    return len(seen) == 2


def _classes(source: Source, design: Design, meanings: Sequence[Meaning]) -> dict[int, Verbatim]:
    holdouts, grid = partial(_holdout, design.method.settings, source.info), _field_info(source, design).grid
    columns = (column for column, meaning in enumerate(meanings) if meaning.kind == "class")
    return {column: keep_classes(source, column, holdouts, grid) for column in columns}


def _budget(source: Source, largest: Design, meanings: Sequence[Meaning], verbatim: Mapping[int, Verbatim]) -> int:
    """Return what --max-size leaves for the model's own tensors."""
    size = parse_size(largest.method.settings.max_size or 0) - verbatim_bytes(verbatim.values(), source.info)
    info = _field_info(source, largest)
    run_ends = (
        sum(map(count_run_ends, source.steps()))
        if not isinstance(source.info.grid, Scattered)
        else 2 * len(info.columns)
    )
    masks = 1 if info.axes and _has_no_gaps(source) else info.steps * len(info.columns)
    return size - bytes_beside_tensors(info, largest.method.architecture, meanings, masks, run_ends)


def _has_no_gaps(source: Source) -> bool:
    valid = sum(np.isfinite(step.read(*block)).sum() for step in source.steps() for block in step.blocks())
    return valid == source.info.steps * len(source.info.columns) * source.info.npix


def _plan_windows(source: Source, design: Design, threads: int, ranks: int, shelved: bool) -> tuple[int, int]:
    """Plan for a process that holds at most --max-memory on the host, or by default what is free."""
    settings, device = design.method.settings, design.method.device
    shape, on_gpu = design.method.architecture, device.type == "cuda"
    pixels, model = len(source.tiles) * TILE, FLOAT * shape.parameters
    pixel = shape.outputs * source.info.read_dtype.itemsize
    on_device = _device_bytes(design, pixels, shelved) + (2 * model if ranks > 1 else 0)
    buffers = threads * (READING + 4 * min(BLOCKS_A_READ * BLOCK, pixels) * pixel)
    on_host = RUNTIME + source.held_bytes + buffers + (3 * model if on_gpu else 0)  # a file is made on the host

    gpu_free = 0.9 * _free_gpu_memory(device) if on_gpu else 0  # first, because starting CUDA takes host memory
    in_use = psutil.Process().memory_info().rss
    host_free = (_free_memory() if settings.max_memory is None else parse_size(settings.max_memory) - in_use) - on_host
    feeds = min(ranks, 2)  # a rank reads its share beside the whole map
    free = ((gpu_free if on_gpu else host_free) - on_device) / feeds
    share = -(-pixels // ranks)
    least = pixel * min(share, 2 * FEWEST_WINDOW_BLOCKS * BLOCK)
    if on_gpu and free < least:
        needed = format_size(on_device + feeds * least)
        raise InputError(f"this fit needs {needed} of free GPU memory: choose a coarser grid or lower --batch-size")
    if host_free < 0 or free < least:
        _refuse(in_use + on_host + (0 if on_gpu else on_device + feeds * least), design, source.held_bytes > model)

    # A power of two, so that a few megabytes more or less seldom change the fit.
    blocks = max(1, min(WINDOW_BLOCKS, int(free // (2 * pixel * BLOCK))))
    window = BLOCK << blocks.bit_length() - 1
    resident = pixel * share <= free and not settings.stream
    return 1 if resident else max(2, math.ceil(share / window)), math.ceil(pixels / window)


def _device_bytes(design: Design, pixels: int, shelved: bool) -> int:
    """Return the most that a fit holds on its device beside the map."""
    method = design.method
    shape, device = method.architecture, method.device
    surveying = SURVEYING * min(shape.outputs * pixels, backend_for(device).batch_size)
    batch = min(pixels, shape.batch_size(device))
    scoring = shape.bytes_a_point * batch + SCORING * shape.outputs * min(batch, scored_pixels(shape.outputs))
    other_steps = 2 * (LOADED if shelved else design.models - 1) * FLOAT * shape.parameters
    other_steps += 2 * design.motion_bytes
    working = method.working_bytes(pixels)
    return other_steps + max(working + surveying, FLOAT * shape.parameters + scoring)


def _refuse(needed: int, design: Design, held_whole: bool) -> NoReturn:
    settings = design.method.settings
    remedy = "it is more than is free" if settings.max_memory is None else "raise --max-memory"
    if design.models > 1:
        other = "fit fewer steps"
    else:
        other = "lower --upsample" if settings.upsample > 1 else "lower --nside-grid or --grid-rows"
    hint = ", or convert the input to Zarr, which streams" * held_whole
    raise InputError(f"this fit needs {math.ceil(needed / 1e6)} MB of memory: {remedy}; or {other}{hint}")


def _free_gpu_memory(device: torch.device) -> int:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def _free_memory() -> int:
    """This process's share of what the machine, and the container or job if there is one, has left."""
    free = psutil.virtual_memory().available
    membership = Path("/proc/self/cgroup")
    group = Path(membership.read_text().partition("0::/")[2].strip()) if membership.exists() else Path()
    for folder in (Path("/sys/fs/cgroup", part) for part in (group, *group.parents)):
        if (folder / "memory.max").exists() and (most := (folder / "memory.max").read_text().strip()).isdigit():
            counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            free = min(free, int(most) - int(counts["anon"]))
    free //= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if (
        addresses := resource.getrlimit(resource.RLIMIT_AS)[0]
    ) != resource.RLIM_INFINITY:  # ulimit -v, for each process
        free = min(free, addresses - psutil.Process().memory_info().vms)
    return int(0.9 * free)
