"""Benchmarks of reading, converting and streaming, and of whole commands. Files are in the page cache."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import healpy
import psutil
import torch

from fasthp import fit_field
from fasthp.__main__ import COMMANDS, main
from fasthp.io.inputs import open_map
from fasthp.io.source import read_whole
from fasthp.io.table import Choices
from fasthp.io.zarr.conversion import convert
from perf.harness import ROOT, measure, spread
from perf.workbench import Workbench, zarr_store

BATCH, FLAT = 300, 1.1  # maps, and how many times its memory a longer batch may take
MICROKELVIN = {"K_CMB": 1e6, "uK": 1.0}
TOY_NSIDE = 16  # such a run only checks the benchmark, and need not wait for compilers
# A fresh process reads its own peak: a child's rusage would count the memory of the benchmark that forked it.
MEASURED_COMMAND = """
import json, pathlib, sys
from fasthp.__main__ import main
main()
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


def batch(bench: Workbench) -> None:
    """One command fits many maps. It must need no more memory than one that fits a tenth of them."""
    used, size = [], BATCH if bench.nside > TOY_NSIDE else 10
    with tempfile.TemporaryDirectory() as folder:
        maps = [shutil.copy(bench.path, f"{folder}/{index}.fits") for index in range(size)]
        flags = [f"--nside-grid={bench.nside // 2}", "--epochs=1", "--batch-size=512", f"--device={bench.device}"]
        for count in size // 10, size:
            main(["fit", *maps[:count], *flags, "-o", f"{folder}/first{count}/"])
            on_gpu = torch.cuda.max_memory_reserved() if bench.on_gpu else 0
            used.append({"host_gb": psutil.Process().memory_info().rss / 1e9, "gpu_gb": on_gpu / 1e9})
            bench.record("batch", f"{count} maps", **used[-1])
    if any(used[1][place] > FLAT * before for place, before in used[0].items()):
        raise RuntimeError(f"memory grew from {used[0]} to {used[1]}")


def _time_command(
    bench: Workbench,
    case: str,
    repeats: int,
    *arguments: object,
    caches: dict[str, str] | None = None,
    summary: Path | None = None,
) -> None:
    """From the start of the process to its exit."""
    runs = [run_command(None, *arguments, environment=caches) for _ in range(repeats)]
    figures = json.loads(runs[-1][1].splitlines()[-1])
    if summary:
        score = next(iter(json.loads(summary.read_text())["fields"].values()))
        figures["rmse"] = score["rmse"]
        if bench.path == bench.given_map and score["unit"] in MICROKELVIN:
            figures["given_map_uk"] = score["rmse"] * MICROKELVIN[score["unit"]]
    bench.record("command", case, spread([seconds for seconds, _ in runs]), **figures)


def main_command(bench: Workbench) -> None:
    """The fit, first with no compiled kernels, and then the rendering of its model."""
    with tempfile.TemporaryDirectory() as folder:
        model, summary = Path(folder, "model.safetensors"), Path(folder, "fit.json")
        flags = f"--device={bench.device}", "--overwrite"
        fit = "fit", bench.path, f"--nside-grid={bench.nside // 2}", "-o", model, "--json", summary, *flags
        names = ("TRITON_CACHE_DIR", "NUMBA_CACHE_DIR") if bench.nside > TOY_NSIDE else ()
        caches = {name: str(Path(folder, name)) for name in names}
        for case, repeats in {"fit, cold kernel cache": 1, "fit": 3 if bench.on_gpu and names else 1}.items():
            _time_command(bench, case, repeats, *fit, caches=caches, summary=summary)
        _time_command(bench, "render", 2, "render", model, "-o", Path(folder, "map.fits"), *flags, caches=caches)


def commands(bench: Workbench) -> None:
    for name in COMMANDS:
        seconds = [run_command(f"fasthp.{name}", "--help")[0] for _ in range(3 if bench.nside > TOY_NSIDE else 1)]
        bench.record("command", f"{name} --help", spread(seconds))
    _time_command(bench, "info", 2, "info", bench.path)
    with tempfile.TemporaryDirectory() as folder:
        _time_command(bench, "convert", 2, "convert", bench.path, Path(folder, "map.zarr"), "--field=0", "--overwrite")


def run_command(module: str | None, *arguments: object, environment: dict[str, str] | None = None) -> tuple[float, str]:
    command = [sys.executable, *(("-m", module) if module else ("-c", MEASURED_COMMAND)), *map(str, arguments)]
    began = time.perf_counter()
    done = subprocess.run(command, cwd=ROOT, env=os.environ | (environment or {}), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return time.perf_counter() - began, done.stdout
