"""The kernels compile for real cards, and fit them. `python -m perf.compile_report` tries every card and shape."""

import json
import os
import subprocess
import sys

import pytest

KERNELS = {"laplacian", "lookup", "corners", "scatter", "narrow", "forward", "head", "backward", "touched", "dense"}
KERNELS |= {"spline", "gather_corners", "scatter_corners"}


def compiled(root, capability, *groups):
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "perf.compile_report", f"--capability={capability}", "--only", *groups]
    done = subprocess.run(command, cwd=root, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr  # also if a kernel needs more shared memory than the card has
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_every_kernel_compiles_for_an_h100_and_the_usual_ones_do_not_spill(pytestconfig):
    kernels = compiled(pytestconfig.rootpath, 90, "default_step", "sample", "preparing", "pyramids", "variants")
    assert {kernel["kernel"].removesuffix("_kernel") for kernel in kernels} == KERNELS
    assert [kernel for kernel in kernels if kernel["group"] in ("default_step", "sample") and kernel["spilled"]] == []
    assert all(kernel["wgmma"] for kernel in kernels if kernel["kernel"] == "narrow_kernel")
    scatters = [kernel for kernel in kernels if "scatter" in kernel["kernel"]]
    assert all(kernel["vector_atomics"] for kernel in scatters if kernel["group"] in ("default_step", "pyramids"))


def test_on_other_cards_the_largest_networks_fit_and_the_default_step_does_not_spill(pytestconfig):
    kernels = compiled(pytestconfig.rootpath, 89, "default_step", "largest")
    assert 0 < max(kernel["shared"] for kernel in kernels) <= 99 << 10
    assert [kernel for kernel in kernels if kernel["group"] == "default_step" and kernel["spilled"]] == []
