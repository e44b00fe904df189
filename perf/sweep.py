"""On a GPU, time each Triton kernel under other launch settings. The best go into kernels/tuning.py."""

import argparse
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from triton.runtime.errors import OutOfResources

from fasthp.kernels import tuning
from fasthp.kernels.operands import Loss
from fasthp.kernels.tuning import Launch
from fasthp.priors.smoothness import ring_graph
from fasthp.sphere.grids import healpix_rings
from perf.harness import measure_replayed
from perf.workbench import Workbench, add_common_arguments

WIDE_HEAD = [
    Launch(64, 4, 2, chunk=64),
    Launch(64, 4, 3, chunk=32),
    Launch(64, 4, 4, chunk=32),
    Launch(128, 8, 4, chunk=64),
    Launch(128, 8, 5, chunk=32),
]
WIDE_BACKWARD = [Launch(64, 8, 4, chunk=128), Launch(32, 8, 6, chunk=128), Launch(32, 4, 3, 2, chunk=64)]
NARROW_STEP = [
    Launch(64, 4, waves=2),
    Launch(32, 4, waves=2, by_units=True),
    Launch(64, 4, waves=2, by_units=True),
    Launch(64, 4, waves=4),
    Launch(128, 8),
]
DECODER_KERNELS = "spline", "gather_corners", "scatter_corners"
CANDIDATES: dict[str, list[Any]] = {
    "lookup": [Launch(256, 4)],
    "scatter": [Launch(block, 1, chunk=group) for block, group in ((64, 2), (64, 4), (128, 8), (128, 16), (256, 8))],
    "merged": [0.04, 0.15, 2.5],
    "grouped": [0.3, 1.2, 18.0],
    **{name: [Launch(64, 2), Launch(256, 4), Launch(256, 8)] for name in DECODER_KERNELS},
    "laplacian": [Launch(128, 4), Launch(512, 4), Launch(1024, 8)],
    "adam_touched": [Launch(1024, 4)],
    "narrow_forward": [Launch(128, 8, waves=2), Launch(64, 4, waves=4, by_units=True)],
    "narrow_step": NARROW_STEP,
    "wide_forward_first": [Launch(64, 8, 2, chunk=256), Launch(64, 16, 3, chunk=256), Launch(64, 8, 3, chunk=128)],
    "wide_forward": [Launch(64, 8, 3, chunk=128), Launch(32, 8, 5, chunk=256)],
    "wide_head": WIDE_HEAD,
    **dict.fromkeys(("wide_backward", "wide_backward_first"), WIDE_BACKWARD),
}


def decoder_workloads(bench: Workbench) -> dict[str, Callable[[], object]]:
    """Each of its kernels is timed within the whole step."""
    step = bench.step()
    work = dict.fromkeys((*DECODER_KERNELS, "narrow_step"), step.differentiate)
    return work | {"adam_touched": lambda: [task() for task in (step.differentiate, step.update)]}


def sampling_workloads(bench: Workbench) -> dict[str, Callable[[], object]]:
    """Both default models at random directions, and the prior's operator."""
    model, teacher, rings = bench.model(), bench.aids.teacher, healpix_rings(bench.nside)
    points, graph = bench.directions(min(bench.npix, model.batch_size)), ring_graph(rings, bench.device)
    values, out = torch.randn(2, rings.cells, device=bench.device)
    work: dict[str, Callable[[], object]] = {"spline": lambda: teacher.at(points)}
    work |= dict.fromkeys(("gather_corners", "narrow_forward"), lambda: model.predict(points))
    return work | {"laplacian": lambda: model.backend.laplacian(graph, values, out, 0.2)}


def workloads(bench: Workbench, preset: str) -> dict[str, Callable[[], object]]:
    """Return the work that each setting affects, on one batch of this preset or on random directions."""
    if preset in ("default", "sampling"):
        return decoder_workloads(bench) if preset == "default" else sampling_workloads(bench)
    step = bench.step("paper" if preset == "paper" else "pyramid")
    model, sampler, grid = step.model, step.sampler, step.grid
    backend = model.backend
    pixels, _, targets = sampler.batch()
    points: Any = model.pyramid.samples(pixels)
    points = bench.directions(points.size) if preset == "directions" else points
    features, sums = model.encode(points)

    def scatter() -> None:
        backend.scatter(grid.gradients, model.pyramid.stencils, points, features, sums, grid.touched)

    def network_step() -> None:
        backend.step(model.network, model.weights, features, sums, Loss(targets))

    work: dict[str, Callable[[], object]] = {"lookup": lambda: model.encode(points), "scatter": scatter}
    if preset == "directions":
        return work
    work |= {"merged": scatter, "grouped": scatter, "adam_touched": lambda: [task() for task in (scatter, step.update)]}
    if preset == "paper":
        return work | {name: network_step for name in CANDIDATES if name.startswith("wide")}
    return work | {
        "narrow_forward": lambda: backend.forward(model.network, model.weights, features, sums),
        "narrow_step": network_step,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CANDIDATES, default=list(CANDIDATES))
    parser.add_argument("--nside", type=int, default=2048)
    parser.add_argument("--most", type=int, help="candidates to try for each setting")
    add_common_arguments(parser)
    arguments = parser.parse_args()
    (bench,) = Workbench.from_arguments(arguments, [arguments.nside])
    for preset in "default", "sampling", "pyramid", "paper", "directions":
        for setting, work in workloads(bench, preset).items():
            if setting not in arguments.only:
                continue
            table: dict[str, Any] = (
                tuning.MERGE_LIMITS if setting in tuning.MERGE_LIMITS else tuning.launches(bench.device)
            )
            for candidate in [*dict.fromkeys([table[setting], *CANDIDATES[setting]])][: arguments.most]:
                case = f"{setting}, {preset}, {tuple(candidate) if isinstance(candidate, Launch) else candidate}"
                try:
                    with mock.patch.dict(table, {setting: candidate}):
                        bench.results.add("sweep", case, measure_replayed(work, bench.device))
                except OutOfResources as error:
                    bench.results.add("sweep", case, error=str(error))


if __name__ == "__main__":
    main()
