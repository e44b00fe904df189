"""Whether a fit can hold its map whole, and if not, how much of it at a time."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from fasthp.errors import InputError
from fasthp.io.inputs import format_size
from fasthp.io.source import BLOCK_TILES, TILE, Source
from fasthp.models.architecture import Architecture
from fasthp.models.network_architecture import AnyArchitecture, count_parameters
from fasthp.models.network_model import VALUES_A_PIECE
from fasthp.training.design import Design
from fasthp.training.feed import BLOCKS_A_READ
from fasthp.training.options import RunOptions
from fasthp.training.recipe import largest_batch
from fasthp.training.settings import FitSettings
from fasthp.training.survey import overview_factor

BLOCK = BLOCK_TILES * TILE
WINDOW_BLOCKS = 32  # 8 M pixels from all over the sphere: enough to shuffle, and quick to arrive
FEWEST_WINDOW_BLOCKS = 4
MOST_THREADS = 8  # more only wait for the interpreter
RUNTIME = 300_000_000  # compilers, libraries loaded later, and what the allocator holds back
READING = 20_000_000  # the buffer of a thread that reads a file


@dataclass(frozen=True)
class MemoryPlan:
    windows: int  # 1 keeps the map on the device
    windows_of_a_pass: int  # that only reads the map, such as scoring on held-out pixels
    threads: int


def reading_threads() -> int:
    return min(torch.get_num_threads(), MOST_THREADS)


def plan_memory(source: Source, design: Design, settings: FitSettings, options: RunOptions, ranks: int) -> MemoryPlan:
    """Plan for a process that holds at most `options.max_memory` bytes on the host, or by default what is free.

    A fit that cannot work is refused here, before anything large exists.
    """
    architecture, device, limit = design.architecture, options.device, options.max_memory
    columns, pixels, on_gpu = architecture.outputs, len(source.tiles) * TILE, device.type == "cuda"
    stored, table = columns * source.info.read_dtype.itemsize, 4 * count_parameters(architecture)
    threads = reading_threads()
    overview = pixels // overview_factor(source.info.grid, architecture)
    on_device = _training_bytes(architecture, settings, device, pixels) + (2 * table if ranks > 1 else 0)
    rows = architecture.shapes.get("grid", (0,))[0]
    on_device = max(on_device, table + 12 * columns * rows + stored * overview, table + _smoothing_bytes(design))
    on_device += 2 * (design.keys - 1) * design._replace(precision="float32", keys=1).stored_bytes
    on_host = (
        RUNTIME + source.held_bytes + threads * (READING + 4 * BLOCKS_A_READ * BLOCK * stored) + 3 * table * on_gpu
    )

    gpu_room = 0.9 * _free_gpu_memory(device) if on_gpu else 0  # first, because starting CUDA takes host memory
    in_use = psutil.Process().memory_info().rss
    host_room = (_free_memory() if limit is None else limit - in_use) - on_host
    room = (gpu_room if on_gpu else host_room) - on_device
    share = -(-pixels // ranks)
    whole, block = stored * share, stored * BLOCK
    least = min(whole, 2 * FEWEST_WINDOW_BLOCKS * block)
    if on_gpu and room < least:
        needed = format_size(on_device + least)
        raise InputError(f"this fit needs {needed} of free GPU memory: choose a coarser grid or lower --batch-size")
    if host_room < 0 or room < least:
        needed = f"{math.ceil((in_use + on_host + (0 if on_gpu else on_device + least)) / 1e6)} MB"
        remedy = "it is more than is free" if limit is None else "raise --max-memory"
        grid = (
            "fit fewer steps"
            if design.keys > 1
            else "lower --upsample"
            if design.detail
            else "lower --nside-grid or --grid-rows"
        )
        hint = ", or convert the input to Zarr, which streams" if source.held_bytes > table else ""
        raise InputError(f"this fit needs {needed} of memory: {remedy}; or {grid}{hint}")

    # A power of two, so that a few megabytes more or less seldom change the fit.
    window = BLOCK << max(1, min(WINDOW_BLOCKS, int(room // (2 * block)))).bit_length() - 1
    windows = 1 if whole <= room and not options.stream else max(2, math.ceil(share / window))
    return MemoryPlan(windows, math.ceil(pixels / window), threads)


def _smoothing_bytes(design: Design) -> int:
    """The solver's vectors, and the values before and after, on the finest grid."""
    architecture = design.architecture
    if not (isinstance(architecture, Architecture) and architecture.skip):
        return 0
    return (design.detail or architecture.levels).rings[-1].cells * (36 + 13 * architecture.outputs)


def _training_bytes(architecture: AnyArchitecture, settings: FitSettings, device: torch.device, pixels: int) -> int:
    """The table with its gradients and the optimiser's state, the start's sums, and a batch's buffers."""
    on_gpu, network = device.type == "cuda", architecture.network
    if not isinstance(architecture, Architecture):
        return 24 * count_parameters(architecture) + 16 * (network.depth + 2) * VALUES_A_PIECE[device.type]
    tables = (3 if architecture.skip else 4) + (settings.deterministic and on_gpu)
    start = 3 * architecture.outputs * architecture.skip * (2 if settings.deterministic and on_gpu else 1)
    sample = 8 * network.inputs + 16 * network.outputs + 48
    if on_gpu and not network.narrow:
        sample += 4 * network.depth * max(32, 1 << (network.width - 1).bit_length())
    batch = min(settings.batch_size or largest_batch(architecture, device), pixels)
    # On a GPU, the first step's buffers stay in torch's cache beside those of the CUDA graph.
    return 4 * architecture.rows * (tables * architecture.features + start) + batch * sample * (1 + on_gpu)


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
    return int(0.9 * free) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
