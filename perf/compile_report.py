"""Compile the kernels for a card that need not be present, and print what each one uses."""

import argparse
import itertools
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from fasthp.kernels import tuning
from fasthp.kernels.operands import (
    ALONG_PHI,
    ALONG_THETA,
    PIXEL,
    VALUE,
    Adam,
    AdamState,
    Directions,
    Gradients,
    Loss,
    Network,
    Samples,
    SplineRings,
)
from fasthp.ops.backend import triton_backend
from fasthp.ops.geometry import Pixels, Pyramid
from fasthp.priors.smoothness import ring_graph
from fasthp.sphere.grids import Healpix, healpix_rings

DECODER, PYRAMID, PAPER = Network(12, 64, 2, 1), Network(22, 64, 2, 1), Network(22, 256, 4, 1)
LARGEST = Network(63, 64, 2, 16), Network(224, 256, 3, 16), Network(31, 256, 3, 16)  # narrow, wide, and wide but fused
N = 1 << 20
# The most that a program may use, by compute capability, from NVIDIA's CUDA programming guide.
SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 120: 99 << 10}


@contextmanager
def compiling_for(capability: int) -> Iterator[list[Any]]:
    """Make every launch compile its kernel and stop there. Yields the list of what was compiled."""
    driver = mock.Mock(**{"get_current_device.return_value": capability})
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(driver)
    compiled: list[Any] = []
    launch = JITFunction.run

    def compile_only(kernel: Any, *arguments: Any, warmup: bool, **options: Any) -> None:
        binary = launch(kernel, *arguments, warmup=True, **options)
        if binary not in compiled:
            compiled.append(binary)

    with (
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.object(tuning, "card", return_value=tuning.Card(capability, 132)),
    ):
        yield compiled


def one_level() -> Pyramid:
    return Pyramid([healpix_rings(1)], torch.device("cpu"))


def pixels(nside: int) -> Samples:
    """Tiles of a NESTED map if `nside` is a power of two, and else of a map whose pixels run along its rings."""
    return one_level().samples(Pixels(Healpix(nside), torch.zeros(N // 256, dtype=torch.int64), 256))


def directions() -> Directions:
    return Directions(*torch.empty(2, N, dtype=torch.float64))


def grid_state(width: int, gradients: torch.dtype = torch.float32) -> AdamState:
    table = torch.empty(16, width)
    return AdamState(table, table.to(gradients), table, None, torch.empty(2, dtype=torch.int8))


def launch_spline(samples: Samples, column: int | None = None) -> None:
    rings = SplineRings(torch.empty(7, 4, dtype=torch.int32), one_level().stencils.edges)
    triton_backend().spline(torch.empty(1, 14, 4), rings, samples, column)


def launch_corners(state: AdamState, samples: Samples, fields: int = 1) -> None:
    corners = triton_backend().gather_corners(state.values, one_level().stencils, samples, fields)
    gradients = Gradients(corners.sums, corners.inputs, state.values)
    triton_backend().scatter_corners(state, corners, corners.sums, gradients, state.values)


def launch_levels(state: AdamState, samples: Samples) -> None:
    backend, stencils, sums = triton_backend(), one_level().stencils, torch.empty(1, N)
    features = torch.empty(state.values.shape[1], N, dtype=torch.float16)
    backend.lookup(state.values, stencils, samples, features, sums)
    backend.scatter(state.gradients, stencils, samples, features, sums, state.touched)
    backend.adam(state, Adam(1), sums)


def launch_forward(network: Network, n: int = N, *, skip: bool = False) -> None:
    weights, features = torch.empty(network.offsets[-1]), torch.empty(network.inputs, n, dtype=torch.float16)
    triton_backend().forward(network, weights, features, torch.empty(network.outputs, n) if skip else None)


def launch_step(network: Network, n: int = N, *, weighted: bool = False, skip: bool = False) -> None:
    weights, features = torch.empty(network.offsets[-1]), torch.empty(network.inputs, n, dtype=torch.float16)
    sums = torch.empty(network.outputs, n)
    triton_backend().step(network, weights, features, sums if skip else None, Loss(sums, sums[0] if weighted else None))


def default_step() -> None:
    state = grid_state(2)
    launch_spline(pixels(64))
    launch_corners(state, pixels(64))
    launch_step(DECODER, weighted=True)
    for optimised in state, state._replace(means=state.values, touched=None):
        triton_backend().adam(optimised, Adam(1), state.values)


def sample() -> None:
    """Triton compiles again for a number of points that 16 does not divide, and for one point."""
    launch_spline(directions())
    triton_backend().gather_corners(grid_state(2).values, one_level().stencils, directions(), 1)
    for n in N, N + 1, 1:
        launch_forward(DECODER, n)


def preparing() -> None:
    """The spline's coefficients, the prior, and the least squares of a direct grid."""
    backend, state, stencils, sums = triton_backend(), grid_state(1), one_level().stencils, torch.empty(1, N)
    launch_spline(pixels(48), PIXEL)
    backend.laplacian(ring_graph(healpix_rings(1), torch.device("cpu")), sums, sums, 0.2)
    backend.lookup(state.values, stencils, pixels(64), None, sums)
    backend.scatter(state.gradients, stencils, pixels(64), None, sums)
    backend.corners(stencils, directions())


def pyramids() -> None:
    launch_levels(grid_state(2), pixels(64))
    for network, skip in (PYRAMID, True), (PAPER, False):
        launch_forward(network, skip=skip)
        launch_step(network, skip=skip)


def largest() -> None:
    """These need the most shared memory."""
    for network in LARGEST:
        launch_step(network, weighted=True, skip=True)


def variants() -> None:
    """Rows of pixels, part of the sphere, slopes and fixed point."""
    backend, state, windowed = (
        triton_backend(),
        grid_state(2, torch.int64),
        one_level().stencils._replace(windowed=True),
    )
    launch_spline(pixels(48))
    launch_corners(state, pixels(48))
    launch_levels(state._replace(means=state.values), pixels(48))
    backend.gather_corners(state.values, windowed, directions(), 1)
    backend.scatter(state.values, windowed, directions(), torch.empty(2, N))
    for mode in VALUE, ALONG_THETA, ALONG_PHI:
        backend.lookup(state.values, windowed, directions(), torch.empty(2, N), mode=mode)


def shapes() -> None:
    """Other numbers of features, fields, units and samples."""
    for width in 1, 3, 19:
        launch_levels(grid_state(width), pixels(64))
    for fields, features in (1, 1), (4, 3), (1, 16):
        launch_corners(grid_state(fields * features), pixels(64), fields)
    for network in *(DECODER._replace(width=width) for width in (8, 16, 32)), DECODER._replace(inputs=16):
        launch_forward(network)
        launch_step(network, weighted=True)
    for network in PYRAMID, PAPER:
        launch_forward(network, 1, skip=True)
        launch_step(network, 1, skip=True)
    for network in LARGEST:
        launch_forward(network, skip=True)


GROUPS = {group.__name__: group for group in (default_step, sample, preparing, pyramids, largest, variants, shapes)}


def resources(kernel: Any) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    counts, ptx = dict(re.findall(r"(REG|STACK):(\d+)", usage)), kernel.asm["ptx"]
    return {
        "kernel": kernel.name,
        "warps": kernel.metadata.num_warps,
        "registers": int(counts["REG"]),
        "spilled": int(counts["STACK"]),
        "shared": kernel.metadata.shared,
        "wgmma": ptx.count("wgmma.mma_async"),
        "mma": ptx.count("mma.sync"),
        "vector_loads": len(re.findall(r"ld\.global\S*\.v[248]|cp\.async\.c", ptx)),
        "vector_atomics": len(re.findall(r"(?:atom|red)\.global\S*\.v[248]", ptx)),
    }


def report(capability: int, group: str) -> list[dict[str, Any]]:
    with compiling_for(capability) as compiled:
        GROUPS[group]()
    rows: list[dict[str, Any]] = [
        {"card": f"sm_{capability}", "group": group} | resources(kernel) for kernel in compiled
    ]
    return [row | {"fits": row["shared"] <= SHARED_BYTES[capability]} for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--capability", type=int, nargs="+", choices=SHARED_BYTES, default=[80, 89, 90, 120])
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
    arguments, fits = parser.parse_args(), True
    for capability, group in itertools.product(arguments.capability, arguments.only):
        for row in report(capability, group):
            print(json.dumps(row), flush=True)
            fits &= row["fits"]
    sys.exit(0 if fits else "some kernels need more shared memory than their card has")


if __name__ == "__main__":
    main()
