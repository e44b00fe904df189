"""Benchmarks of reading, converting and streaming, and of whole commands. Files are in the page cache."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import healpy
import torch

from fasthp import fit_field
from fasthp.__main__ import COMMANDS
from fasthp.io.inputs import open_map
from fasthp.io.source import read_whole
from fasthp.io.table import Choices
from fasthp.io.zarr.conversion import convert
from perf.harness import ROOT, measure, spread
from perf.workbench import Workbench, zarr_store

TOY_NSIDE = 16  # such a run only checks the benchmark, and need not wait for compilers
# A fresh process reads its own peak: a child's rusage would count the memory of the benchmark that forked it.
MEASURED_COMMAND = """
import json, pathlib, sys
from fasthp.__main__ import main
main(sys.argv[1:])
status, torch = pathlib.Path("/proc/self/status"), sys.modules.get("torch")
peak = int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024 if status.exists() else 0
print(json.dumps({"host_gb": peak / 1e9, "gpu_gb": torch.cuda.max_memory_reserved() / 1e9 if torch else 0.0}))
"""


def files(bench: Workbench) -> None:
    """One column of the FITS file."""
    host = torch.device("cpu")

    def load(path: Path) -> None:
        with bench.new_feed(path) as feed:
            feed.window(0)

    with tempfile.TemporaryDirectory() as folder:
        copy, store = Path(folder, "copy.fits"), Path(folder, "copy.zarr")
        cases = {
            "read: healpy": lambda: healpy.read_map(bench.path, nest=True),
            "read: fasthp": lambda: read_whole(open_map(bench.path)),
            "convert: healpy read and write": lambda: healpy.write_map(
                copy, healpy.read_map(bench.path, nest=True), nest=True, dtype="f4", overwrite=True
            ),
            "convert: fasthp": lambda: convert(bench.path, store, Choices(), overwrite=True),
            "to the device: FITS": lambda: load(bench.path),
            "to the device: Zarr": lambda: load(store),
        }
        for case, work in cases.items():
            bench.record("files", case, measure(work, host, rounds=3, warmups=1), bench.npix)


def fits(bench: Workbench) -> None:
    """`fit_field` from the Zarr store, from the first read to the last step. The two cases take turns."""
    store, runs = zarr_store(bench.path), defaultdict(list)
    for _ in range(8 if bench.on_gpu else 2):
        for case in "resident", "streamed":
            field = fit_field(store, nside_grid=bench.nside // 2, device=bench.device, stream=case == "streamed")
            assert field.summary is not None
            runs[case].append(field.summary)
    for case, (_, *summaries) in runs.items():
        middle = sorted(summaries, key=lambda summary: summary.train_seconds)[len(summaries) // 2]
        timing = spread([summary.read_seconds + summary.train_seconds for summary in summaries])
        (score,) = middle.fields.values()
        figures = {"train_seconds": middle.train_seconds, "samples": middle.samples, "rmse": score.rmse}
        bench.record("fit", case, timing, middle.samples, **figures)


def commands(bench: Workbench) -> None:
    """From the start of the process to its exit."""
    for name in COMMANDS:
        bench.record(
            "command", f"{name} --help", spread([run_command(f"fasthp.{name}", "--help")[0] for _ in range(3)])
        )
    with tempfile.TemporaryDirectory() as folder:
        model, summary, device = Path(folder, "model.safetensors"), Path(folder, "fit.json"), f"--device={bench.device}"
        fit = (
            "fit",
            bench.path,
            f"--nside-grid={bench.nside // 2}",
            "-o",
            model,
            "--json",
            summary,
            device,
            "--overwrite",
        )
        caches = ("TRITON_CACHE_DIR", "NUMBA_CACHE_DIR") if bench.nside > TOY_NSIDE else ()
        cold = {name: str(Path(folder, name)) for name in caches}
        cases = {
            "fit, cold kernel cache": (fit, 1),
            "fit": (fit, 3 if bench.on_gpu else 1),
            "render": (("render", model, "-o", Path(folder, "map.fits"), device, "--overwrite"), 2),
            "info": (("info", bench.path), 2),
            "convert": (("convert", bench.path, Path(folder, "map.zarr"), "--field=0", "--overwrite"), 2),
        }
        for case, (arguments, repeats) in cases.items():
            runs = [run_command(None, *arguments, environment=cold) for _ in range(repeats)]
            figures = json.loads(runs[-1][1].splitlines()[-1])
            if arguments is fit:
                figures["rmse"] = next(iter(json.loads(summary.read_text())["fields"].values()))["rmse"]
            bench.record("command", case, spread([seconds for seconds, _ in runs]), **figures)


def run_command(module: str | None, *arguments: object, environment: dict[str, str] | None = None) -> tuple[float, str]:
    command = [sys.executable, *(("-m", module) if module else ("-c", MEASURED_COMMAND)), *map(str, arguments)]
    began = time.perf_counter()
    done = subprocess.run(command, cwd=ROOT, env=os.environ | (environment or {}), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return time.perf_counter() - began, done.stdout
