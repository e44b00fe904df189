"""Compile the kernels for a card that need not be present, and print what each one uses."""

import argparse
import json
import re
import subprocess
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
    Adam,
    AdamState,
    Directions,
    Gradients,
    Loss,
    Network,
    SplineRings,
)
from fasthp.ops.backend import triton_backend
from fasthp.ops.geometry import Pixels, Pyramid
from fasthp.priors.smoothness import ring_graph
from fasthp.sphere.grids import Healpix, healpix_rings

DEFAULT, PYRAMID, PAPER = Network(12, 64, 2, 1), Network(22, 64, 2, 1), Network(22, 256, 4, 1)
LARGEST = [
    Network(63, 64, 2, 16),
    Network(224, 256, 3, 16),
    Network(31, 256, 3, 16),
]  # of the narrow and of the wide kernels
N = 1 << 20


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


def launch_grid_kernels(width: int, *, every_variant: bool) -> None:
    backend, pyramid = triton_backend(), Pyramid([healpix_rings(1)], torch.device("cpu"))
    table, touched = torch.empty(16, width), torch.empty(2, dtype=torch.int8)
    features, sums, tiles = torch.empty(width, N).half(), torch.empty(1, N), torch.zeros(N // 256, dtype=torch.int64)
    stencils, nested = pyramid.stencils, pyramid.samples(Pixels(Healpix(64), tiles, 256))
    backend.lookup(table, stencils, nested, features, sums)
    backend.scatter(table, stencils, nested, features, sums, touched)
    backend.adam(AdamState(table, table, table, None, touched), Adam(1), sums)
    if not every_variant:
        return
    directions = Directions(*torch.empty(2, N, dtype=torch.float64))
    for points in directions, pyramid.samples(Pixels(Healpix(48), tiles, 256)):
        backend.lookup(table, stencils._replace(windowed=True), points, features.float())
        backend.scatter(table, stencils._replace(windowed=True), points, features.float())
    for mode in ALONG_THETA, ALONG_PHI:
        backend.lookup(table, stencils, directions, features.float(), mode=mode)
    backend.corners(stencils, directions)
    backend.laplacian(ring_graph(healpix_rings(1), torch.device("cpu")), sums, sums, 0.2)
    backend.lookup(table, stencils, nested, None, sums)
    backend.scatter(table.long(), stencils, nested, None, sums)
    backend.adam(AdamState(table, table.long(), table, table, touched), Adam(1), sums)
    backend.adam(AdamState(table, table, table, table, None), Adam(1), sums)


def launch_decoder_kernels(fields: int, features: int, *, every_variant: bool) -> None:
    backend, pyramid = triton_backend(), Pyramid([healpix_rings(1)], torch.device("cpu"))
    table, touched = torch.empty(16, fields * features), torch.empty(2, dtype=torch.int8)
    tiles, rings = (
        torch.zeros(N // 256, dtype=torch.int64),
        SplineRings(torch.empty(7, 4, dtype=torch.int32), pyramid.stencils.edges),
    )
    kinds = [pyramid.samples(Pixels(Healpix(64), tiles, 256))]
    if every_variant:
        kinds += [pyramid.samples(Pixels(Healpix(48), tiles, 256)), Directions(*torch.empty(2, N, dtype=torch.float64))]
        backend.spline(torch.empty(fields, 14, 4), rings, kinds[1], PIXEL)
    for samples in kinds:
        backend.spline(torch.empty(fields, 14, 4), rings, samples, None)
        corners = backend.gather_corners(table, pyramid.stencils, samples, fields)
    for gradients in (table, table.long())[: 1 + every_variant]:
        state = AdamState(table, gradients, table, None, touched)
        backend.scatter_corners(state, corners, corners.sums, Gradients(corners.sums, corners.inputs, table), table)


def launch_network_kernels(network: Network, n: int = N, *, weighted: bool = False, skip: bool = True) -> None:
    weights, features = torch.empty(network.offsets[-1]), torch.empty(network.inputs, n).half()
    sums = torch.empty(network.outputs, n)
    triton_backend().forward(network, weights, features, sums if skip else None)
    triton_backend().step(
        network, weights, features, sums if skip else None, Loss(sums, sums[0]) if weighted else Loss(sums)
    )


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--capability", type=int, choices=[80, 86, 89, 90], default=90)
    parser.add_argument("--all", action="store_true", help="every variant and the largest shapes, beside the defaults")
    arguments = parser.parse_args()
    with compiling_for(arguments.capability) as compiled:
        launch_grid_kernels(2, every_variant=arguments.all)
        launch_decoder_kernels(1, 2, every_variant=arguments.all)
        launch_network_kernels(DEFAULT, weighted=True, skip=False)
        for network in PYRAMID, PAPER:
            launch_network_kernels(network)
        if arguments.all:
            for width in 1, 3, 19:
                launch_grid_kernels(width, every_variant=False)
            launch_decoder_kernels(4, 3, every_variant=False)
            for network in PYRAMID, PAPER:
                launch_network_kernels(network, 1)  # Triton makes a constant of an argument that is 1
            for network in LARGEST:
                launch_network_kernels(network, weighted=True)
    for kernel in compiled:
        print(json.dumps(resources(kernel)))


if __name__ == "__main__":
    main()
