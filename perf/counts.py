"""Count, without a GPU, the bytes and atomics that a training step spends on a sample. Nothing is timed.

The kernels run in Triton's interpreter, on a few tiles of a batch: set TRITON_INTERPRET=1.
"""

import argparse
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

from fasthp.fitting.decoding import Aids, DecoderMethod, DecoderStep
from fasthp.fitting.direct import DirectMethod
from fasthp.fitting.feed import Slots, Tiles
from fasthp.fitting.settings import Settings
from fasthp.fitting.step import FusedStep, PyramidStep, Sampler
from fasthp.kernels import operands, tuning
from fasthp.models.decoder import DecoderArchitecture
from fasthp.models.pyramid import PyramidArchitecture
from fasthp.ops.backend import triton_backend
from fasthp.ops.spline import Spline
from fasthp.sphere.grids import TILE, Healpix
from fasthp.sphere.levels import HealpixLevels, nside_ladder

CPU = torch.device("cpu")
SECTOR = 32  # bytes: the least that a GPU moves
# With one multiprocessor, the network's programs then have as many samples each as on an H100. The number is prime,
# which tells tensors that grow with the batch from those that do not.
TILES = 31
Counts = dict[str, Counter[str]]  # by kernel


class TorchCounter(TorchDispatchMode):
    """Counts the operands and results of the torch operations between the kernels."""

    def __init__(self, counts: Counter[str], samples: int) -> None:
        super().__init__()
        self.counts, self.samples, self.paused = counts, samples, False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        if not (self.paused or operator.is_view or "empty" in operator.name()):
            tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, torch.Tensor)]
            moved = sum(tensor.nbytes for tensor in tensors if tensor.numel() % self.samples == 0)
            self.counts.update(launches=1, asked=moved, distinct=moved)
        return result


@contextmanager
def counting(samples: int) -> Iterator[Counts]:
    """`asked` is the bytes that threads load and store, and `distinct` those of the sectors that a launch touches."""
    counts: Counts = defaultdict(Counter)
    current: Counter[str] = Counter()
    sectors: dict[str, list[np.ndarray]] = defaultdict(list)
    between, launch = TorchCounter(counts["torch"], samples), GridExecutor.__call__

    def counted(name: str, pointer: int, mask: int) -> Callable[..., Any]:
        original = getattr(InterpreterBuilder, name)

        def access(builder: Any, *arguments: Any, **options: Any) -> Any:
            pointers = arguments[pointer]
            live = np.broadcast_to(arguments[mask].data, pointers.data.shape).astype(bool)
            current["asked"] += int(live.sum()) * pointers.get_element_ty().primitive_bitwidth // 8
            current["atomics"] += int(live.any(-1).sum()) if "atomic" in name else 0  # a row's features go as one
            sectors[name].append(pointers.data[live] // SECTOR)
            return original(builder, *arguments, **options)

        return access

    def counted_launch(executor: Any, *arguments: Any, **options: Any) -> None:
        between.paused = True
        launch(executor, *arguments, **options)
        between.paused = False
        distinct = sum(len(np.unique(np.concatenate(touched))) for touched in sectors.values())
        counts[executor.fn.__name__].update(current, launches=1, distinct=SECTOR * distinct)
        current.clear()
        sectors.clear()

    places = {"create_masked_load": (0, 1), "create_masked_store": (0, 2), "create_atomic_rmw": (1, 3)}
    with ExitStack() as stack:
        for name, place in places.items():
            stack.enter_context(mock.patch.object(InterpreterBuilder, name, counted(name, *place)))
        stack.enter_context(mock.patch.object(GridExecutor, "__call__", counted_launch))
        stack.enter_context(mock.patch.object(tuning, "card", return_value=tuning.Card(90, 1)))
        stack.enter_context(between)
        yield counts


def make_step(name: str, nside: int, tiles: int) -> FusedStep:
    """Return the main job's step, or that of version 0.1.0's pyramid, on tiles from all over the map."""
    grid = Healpix(nside)
    sizes: dict[str, Any] = {"features": 2, "width": 64, "depth": 2, "outputs": 1}
    ids = torch.randperm(grid.size // TILE, generator=torch.Generator().manual_seed(0))[: tiles + 1]
    sampler = Sampler(Tiles(ids, torch.randn(1, tiles + 1, TILE), grid), tiles, TILE, tiles * TILE)
    levels, settings = HealpixLevels(nside_ladder(nside // 2)), Settings()
    step: Any
    if name == "pyramid":
        pyramid = PyramidArchitecture(levels=levels, skip=True, **sizes)
        step = PyramidStep(pyramid.build(CPU), DirectMethod(pyramid, settings, grid, CPU).recipe(grid.size), sampler)
    else:
        decoder = DecoderArchitecture(levels=levels, **sizes)
        teacher = Spline(HealpixLevels((nside,)), torch.zeros(1, 1).expand(grid.size, 1), linear=[0])
        model, teacher.backend = decoder.build(CPU), triton_backend()
        recipe = DecoderMethod(decoder, settings, grid, CPU).recipe(grid.size)
        step = DecoderStep(model, recipe, sampler, Aids(teacher, torch.ones_like(model.table)))
    step.model.backend = triton_backend()
    step.model.weights.uniform_(-0.1, 0.1)
    step.model.table.uniform_(-0.1, 0.1)
    step.begin(Slots(0, tiles), [0], 0)
    return step


def count(name: str, nside: int, tiles: int = TILES) -> Counts:
    """The optimiser is counted from the pages that the scatter marks: it reads and writes three tables of them."""
    step = make_step(name, nside, tiles)
    with counting(tiles * TILE) as counts:
        step.differentiate()
    assert step.grid.touched is not None
    moved = 6 * int(step.grid.touched.count_nonzero()) * step.grid.values[: 1 << operands.PAGE_BITS].nbytes
    counts["optimiser"].update(launches=2, asked=moved, distinct=moved)
    counts["all"] = sum(counts.values(), Counter())
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nside", type=int, default=2048, help="of the map; the grid is half as fine")
    nside = parser.parse_args().nside
    print("| model | kernel | launches | bytes asked for | distinct bytes | atomics |\n|---|---|--:|--:|--:|--:|")
    for name in "default", "pyramid":
        for kernel, counts in count(name, nside).items():
            asked, distinct, atomics = (counts[key] / (TILES * TILE) for key in ("asked", "distinct", "atomics"))
            print(f"| {name} | {kernel} | {counts['launches']} | {asked:.0f} | {distinct:.0f} | {atomics:.1f} |")


if __name__ == "__main__":
    main()
