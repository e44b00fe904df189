"""Every launched configuration compiles for real cards, and fits them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

KERNELS = {"laplacian", "lookup", "corners", "scatter", "narrow", "forward", "head", "backward", "touched", "dense"}
KERNELS |= {"spline", "gather_corners", "scatter_corners"}


@pytest.mark.parametrize(("capability", "kilobytes"), [(80, 163), (89, 99), (90, 227)])
def test_kernels_fit_the_cards_shared_memory(capability, kilobytes):
    pytest.importorskip("triton")
    done = subprocess.run(
        [sys.executable, "-m", "perf.compile_report", "--all", f"--capability={capability}"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    assert {kernel["kernel"].removesuffix("_kernel") for kernel in kernels} == KERNELS
    assert [kernel for kernel in kernels if kernel["shared"] > 1024 * kilobytes] == []
    if capability == 90:
        decoding = [kernel for kernel in kernels if "corners" in kernel["kernel"] or "spline" in kernel["kernel"]]
        narrow_forward, narrow_step, *_ = (kernel for kernel in kernels if kernel["kernel"] == "narrow_kernel")
        assert [kernel for kernel in (*decoding, narrow_forward, narrow_step) if kernel["spilled"]] == []
        assert all(kernel["wgmma"] for kernel in kernels if kernel["kernel"] == "narrow_kernel")
        assert next(kernel for kernel in kernels if kernel["kernel"] == "scatter_kernel")["vector_atomics"]
