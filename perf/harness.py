"""Timing, and results files that name the hardware, the versions and the commit."""

import json
import os
import platform
import statistics
import subprocess
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fasthp.ops.backend import describe_device
from fasthp.ops.graph import Replay

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = "torch", "triton", "numba", "numpy", "healpy", "astropy", "zarr"
SHORTEST_ROUND = 0.03  # seconds: quick work is repeated until a round is this long


class Timing(NamedTuple):
    """Seconds a call."""

    median: float
    fastest: float
    slowest: float


def clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def measure(work: Callable[[], object], device: torch.device, *, rounds: int = 5, warmups: int = 2) -> Timing:
    def timed(calls: int) -> float:
        began = clock(device)
        for _ in range(calls):
            work()
        return (clock(device) - began) / calls

    fastest = min(timed(1) for _ in range(warmups))
    return spread([timed(int(SHORTEST_ROUND / fastest) + 1) for _ in range(rounds)])


def measure_replayed(work: Callable[[], object], device: torch.device) -> Timing:
    """As `measure`, in a CUDA graph on a GPU, so that Python's launch cost is left out."""
    replay = Replay(device)
    return measure(lambda: replay(work), device, warmups=3)


def spread(seconds: list[float]) -> Timing:
    return Timing(statistics.median(seconds), min(seconds), max(seconds))


class Results:
    """Rows of figures. The file is rewritten after each, so that a failure loses none."""

    def __init__(self, path: Path | None, device: torch.device) -> None:
        self._path = path
        self._record: dict[str, Any] = {"environment": environment(device), "rows": []}

    def add(self, benchmark: str, case: str, timing: Timing | None = None, items: float = 0, **figures: Any) -> None:
        """`items` counts what one call handles: samples, pixels, bytes or operations."""
        row = {"benchmark": benchmark, "case": case, **figures}
        text = [
            f"{key} {value:.4g}" if isinstance(value, float) else f"{key} {value}" for key, value in figures.items()
        ]
        if timing is not None:
            row |= {name: float(f"{seconds:.4g}") for name, seconds in timing._asdict().items()}
            text.insert(0, f"{timing.median * 1e3:.4g} ms ({timing.fastest * 1e3:.4g} to {timing.slowest * 1e3:.4g})")
            if items:
                row["per_second"] = float(f"{items / timing.median:.4g}")
                text.insert(0, f"{row['per_second'] / 1e6:,.3f} M/s")
        print(f"{benchmark}: {case}: {', '.join(text)[:200]}", flush=True)
        self._record["rows"].append(row)
        if self._path is not None:
            rows = ",\n".join(f"  {json.dumps(row)}" for row in self._record["rows"])
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_text(
                f'{{"environment": {json.dumps(self._record["environment"])},\n "rows": [\n{rows}\n]}}\n'
            )


def environment(device: torch.device) -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    models = [line for line in cpuinfo.read_text().splitlines() if "model name" in line] if cpuinfo.exists() else []
    installed = {
        package.metadata["Name"].lower(): package.version for package in reversed(list(metadata.distributions()))
    }
    return {
        "device": describe_device(device),
        "cpu": models[0].partition(": ")[2] if models else platform.processor(),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        **{name: installed.get(name) for name in PACKAGES},
        "commit": os.environ.get("FASTHP_COMMIT") or _commit(),
        "date": time.strftime("%Y-%m-%d"),
    }


def _commit() -> str:
    described = subprocess.run("git describe --always --dirty", shell=True, cwd=ROOT, capture_output=True, text=True)
    return described.stdout.strip() or "unknown"
