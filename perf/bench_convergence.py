"""Errors: of whole fits, and against training time."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from fasthp import fit_field
from fasthp.fitting.fit import fit_source
from fasthp.fitting.observers import Event
from fasthp.ops.geometry import Pixels
from perf.baselines import PaperRecipe, TinyCudaNN, TunedTorch
from perf.bench_model import LARGE_BATCH
from perf.harness import clock, measure
from perf.workbench import Workbench

SCORED_PIXELS = 1 << 17
SPACING = 1.25  # between the times of two scores


class TimeIsUp(Exception):
    pass


class Curve:
    """Called after each step, it scores the model at geometrically spaced times."""

    def __init__(self, bench: Workbench, predict: Callable[[Tensor], Tensor]) -> None:
        self._bench, self._predict, self._began = bench, predict, clock(bench.device)
        self._budget = (3.0 if bench.on_gpu else 100.0) * (bench.nside / 2048) ** 2
        self.points: list[tuple[float, float]] = []

    def __call__(self, *, final: bool = False) -> None:
        bench = self._bench
        elapsed = clock(bench.device) - self._began
        if final or not self.points or elapsed > min(SPACING * self.points[-1][0], self._budget):
            generator = torch.Generator(bench.device).manual_seed(0)
            pixels = torch.randint(bench.npix, (SCORED_PIXELS,), generator=generator, device=bench.device)
            with torch.no_grad():
                errors = self._predict(pixels) - bench.feed.store.values.flatten()[pixels]
            rmse = float(errors.square().nanmean().sqrt()) * bench.survey.normalisation.scales[0]
            self.points.append((float(f"{elapsed:.4g}"), float(f"{rmse:.4g}")))
            self._began = clock(bench.device) - elapsed
        if elapsed > self._budget and not final:
            raise TimeIsUp

    def record(self, case: str) -> None:
        unit = self._bench.source.info.columns[0].unit
        self._bench.record("convergence", case, last=self.points[-1], unit=unit, curve=self.points)


def convergence(bench: Workbench) -> None:
    """Reading the map and scoring are not timed."""
    for preset in "default", "paper":
        bench.step(preset)(1.0)  # compiles the kernels
        if preset == "default":
            _fit(bench, preset)
        _fit(bench, preset).record(f"fasthp, {preset}")
    # Plain PyTorch learns fastest from random pixels, with the narrow network.
    plain = TunedTorch(bench.architecture("pyramid"), bench.step("paper").sampler)
    for _ in range(2):  # compiling and capturing are not timed
        plain.step()
    _train(Curve(bench, plain), plain.step).record("plain PyTorch")
    values = bench.feed.store.values.flatten()[: bench.npix]
    recipe = PaperRecipe(bench.model("paper").architecture, bench.nside, values, min(1 << 18, bench.npix))
    _train(Curve(bench, recipe), recipe.step).record("the paper's recipe")


def tiny_cuda_nn(bench: Workbench) -> None:
    """Its rate on the pyramid's batches, and its error against time on random pixels, from which it learns fastest."""
    _fit(bench, "default")  # compiles the kernels
    own = _fit(bench, "default")
    own.record("fasthp, default")
    for name, jit in {"tiny-cuda-nn": False, "tiny-cuda-nn with JIT": True}.items():
        peer = TinyCudaNN(bench.architecture("pyramid"), bench.step("pyramid").sampler, jit=jit)
        n = peer.sampler.batch_size
        for case, work in {name: peer.step, f"{name}, no optimiser": peer.differentiate}.items():
            bench.record("training", f"pyramid: {case}", measure(work, bench.device), n, batch=n)
        peer = TinyCudaNN(bench.architecture("pyramid"), bench.step("paper").sampler, jit=jit)
        peer.step()
        curve = _train(Curve(bench, peer), peer.step)
        curve.record(name)
        seconds, lowest = min(curve.points, key=lambda point: point[1])
        own_seconds = next((elapsed for elapsed, error in own.points if error <= lowest), None)
        bench.record("same error", name, rmse=lowest, seconds=seconds, fasthp_seconds=own_seconds)


def accuracy(bench: Workbench) -> None:
    """Whole fits, with and without held-out pixels, and on a GPU the paper's model at both timed batch sizes."""
    cases: dict[str, dict[str, Any]] = {"default": {}, "default, 20% held out": {"holdout": 0.2}}
    for size in (1 << 20, LARGE_BATCH) if bench.on_gpu else ():
        cases[f"paper, 10 epochs, batch {size}"] = {"preset": "paper", "epochs": 10, "batch_size": size}
    for case, settings in cases.items():
        summary = fit_field(bench.path, nside_grid=bench.nside // 2, device=bench.device, **settings).summary
        assert summary is not None
        (score,) = summary.fields.values()
        errors = {name: getattr(score, name) for name in ("rmse", "holdout_rmse", "baseline_rmse", "unit")}
        bench.record("accuracy", case, **errors)


def _fit(bench: Workbench, preset: str) -> Curve:
    curves: list[Curve] = []

    def score(event: Event) -> None:
        def predict(pixels: Tensor) -> Tensor:
            return event.snapshot().model.predict(Pixels(bench.source.info.grid, pixels, 1))[0]

        if event.stage != "reading" and not curves:
            curves.append(Curve(bench, predict))
        if event.stage == "training":
            curves[0]()
        elif event.stage == "scoring":
            curves[0](final=True)
            raise TimeIsUp

    with suppress(TimeIsUp):
        fit_source(bench.source, bench.settings(preset, device=bench.device), callback=score)
    return curves[0]


def _train(curve: Curve, step: Callable[[], None]) -> Curve:
    with suppress(TimeIsUp):
        while True:
            step()
            curve()
    return curve
