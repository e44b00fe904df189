"""Benchmarks of a model's operations, each beside its baselines."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import healpy
import torch

from fasthp import fit_field
from fasthp.field import Field
from fasthp.io.meaning import Meaning
from fasthp.kernels.operands import Directions, Samples
from fasthp.models.file import Contents
from fasthp.models.grid_modules import HealpixGrid
from fasthp.models.model import Keyframe, Predictor
from fasthp.ops.spline import Spline
from perf.baselines import PaperRecipe, TorchDecoder, TunedTorch, mlp_alone
from perf.harness import measure, measure_replayed
from perf.workbench import PRESETS, Workbench

LARGE_BATCH = 1 << 22


def machine(bench: Workbench) -> None:
    """The ceilings: `per_second` is operations for the products, and bytes read plus written for the copy."""
    side = min(8192 if bench.on_gpu else 2048, 4 * bench.nside)
    for dtype in torch.float32, torch.bfloat16:
        a, b = torch.randn(2, side, side, device=bench.device).to(dtype)
        bench.record("machine", f"matrix product, {dtype}", measure(partial(torch.mm, a, b), bench.device), 2 * side**3)
    source, target = torch.randn(2, 2 * bench.npix, device=bench.device)
    bench.record("machine", "copy", measure(lambda: target.copy_(source), bench.device), 2 * source.nbytes)


def lookup(bench: Workbench) -> None:
    step = bench.step("pyramid")
    model, n = step.model, step.sampler.batch_size
    tiles = model.pyramid.samples(step.sampler.batch().pixels)
    directions = bench.directions(n)
    kinds: dict[str, Samples] = {"tiles": tiles, "random directions": directions}
    for name, points in kinds.items():
        bench.record("lookup", f"forward, {name}", measure_replayed(partial(model.encode, points), bench.device), n)
        scatter = partial(model.backend.scatter, step.grid.gradients, model.pyramid.stencils, points)
        timing = measure_replayed(partial(scatter, *model.encode(points), step.grid.touched), bench.device)
        bench.record("lookup", f"backward, {name}", timing, n)
    for name, options in {"": {}, ", sparse": {"sparse": True}, ", smooth": {"smooth": True}}.items():
        grid = HealpixGrid(bench.nside // 2, **options).to(bench.device)
        cotangent = torch.randn(n, grid.out_features, device=bench.device)
        timing = measure(partial(_both_ways, grid, directions, cotangent), bench.device)
        bench.record("lookup", f"HealpixGrid under autograd, both ways{name}", timing, n)


def _both_ways(grid: HealpixGrid, directions: Directions, cotangent: torch.Tensor) -> None:
    torch.autograd.grad(grid(*directions), grid.table, cotangent)


def _steps(bench: Workbench) -> Iterator[tuple[str, Any]]:
    """Yield each preset at its own batch size and, on a GPU, the paper's at a large one too."""
    for preset in PRESETS:
        yield preset, bench.step(preset)
    if bench.on_gpu and bench.npix > LARGE_BATCH:
        yield "paper, large batch", bench.step("paper", batch_size=LARGE_BATCH)


def _time_step(bench: Workbench, case: str, step: Any) -> None:
    timing, n = measure(partial(step, 1.0), bench.device, warmups=3), step.sampler.batch_size
    bench.record("training", f"{case}: fasthp", timing, n, batch=n)


def training(bench: Workbench) -> None:
    """The whole step, optimiser included."""
    for case, step in _steps(bench):
        _time_step(bench, case, step)


def deterministic(bench: Workbench) -> None:
    for preset in PRESETS:
        _time_step(bench, f"{preset}, deterministic", bench.step(preset, deterministic=True))


def plain_torch(bench: Workbench) -> None:
    """The same models and batches as in `training`."""
    for preset, step in _steps(bench):
        torch.cuda.empty_cache()
        baseline: Any = TorchDecoder if preset == "default" else TunedTorch
        plain = baseline(step.model.architecture, step.sampler)
        timing = measure(plain.step, bench.device, rounds=3, warmups=3)
        bench.record(
            "training", f"{preset}: plain PyTorch", timing, step.sampler.batch_size, batch=step.sampler.batch_size
        )


def mlp(bench: Workbench) -> None:
    """The network alone, in plain PyTorch. A CPU does best on batches that fit its cache, so several are tried."""
    for preset in PRESETS:
        step = bench.step(preset)
        for n in {step.sampler.batch_size} | (set() if bench.on_gpu else {1 << 11, 1 << 13}):
            torch.compiler.reset()  # it compiles one function for only eight shapes
            work = mlp_alone(step.model.architecture, n, bench.device)
            bench.record("training", f"{preset}: MLP alone", measure_replayed(work, bench.device), n, batch=n)


def paper_recipe(bench: Workbench) -> None:
    n, architecture = min(1 << 18, bench.npix), bench.architecture("paper")
    recipe = PaperRecipe(architecture, bench.nside, bench.feed.store.values.flatten()[: bench.npix], n)
    bench.record("training", "the paper's recipe", measure(recipe.step, bench.device, rounds=3, warmups=1), n, batch=n)


def inference(bench: Workbench) -> None:
    """The main job's model and that on the map's own grid. Points are on the device, unless a case says otherwise."""
    survey, n = bench.survey, min(bench.npix, 1 << 25 if bench.on_gpu else 1 << 21)
    theta, phi = bench.directions(n)
    angles = [angle[: 1 << 22].cpu().numpy() for angle in (theta, phi)]
    predictor = Predictor([Keyframe(bench.model(), survey.normalisation)])
    fields = {
        "half as fine": Field(
            Contents(bench.source.info, predictor, [survey.coverage], "float32", {}, [Meaning()], {})
        ),
        "own grid": fit_field(bench.path, device=bench.device),
    }
    for name, field in fields.items():
        bench.record("sample", name, measure(partial(field.sample, theta=theta, phi=phi), bench.device), n)
        timing = measure(partial(field.sample, theta=angles[0], phi=angles[1]), bench.device)
        bench.record("sample", f"{name}, NumPy in and out", timing, len(angles[0]))
        for nest in True, False:
            timing = measure(partial(field.render_tensor, nest=nest), bench.device, rounds=3, warmups=1 + bench.on_gpu)
            bench.record("render", f"{name}, {'NESTED' if nest else 'RING'}", timing, bench.npix)
    model = fields["own grid"].model
    prepare = partial(Spline, model.architecture.pyramids["grid"], model.tensors()["grid"])
    bench.record(
        "sample", "own grid, before the first point", measure(prepare, bench.device, rounds=3, warmups=1), bench.npix
    )
    ring_map = fields["own grid"].render(nest=False)
    timing = measure(lambda: healpy.get_interp_val(ring_map, *angles), bench.device, rounds=3)
    bench.record("sample", "healpy.get_interp_val", timing, len(angles[0]))
