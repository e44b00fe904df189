"""Take whole files through every command with default settings, time each, and check what comes back."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from fasthp.cli.parser import Parser, map_choices
from fasthp.evaluation.metrics import measure_on
from fasthp.io.inputs import open_map
from fasthp.io.source import MapInfo, Source, read_whole
from fasthp.sphere.grids import same_pixels
from perf.harness import ROOT, Results

FLAGS = {"uxarray_psi_nside32_noattrs.nc": ["--ordering", "nested"]}  # it does not say
INVALID = {"planck_smica_R2.02_header_10rows.fits"}  # a truncated map
COMMANDS = ("info", "fit", "render", "report", "compress", "decompress")


def run(*arguments: object) -> float:
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", "fasthp", *map(str, arguments)], capture_output=True, text=True, cwd=ROOT
    )
    if done.returncode:
        raise RuntimeError(done.stderr.strip().splitlines()[-1])
    return round(time.perf_counter() - began, 1)


def relative_error(original: Source, path: Path) -> float:
    """Return the worst field's RMSE over its standard deviation, once all but the values is found unchanged."""
    result = open_map(path, all_fields=True)
    before, after = (_description(source.info) for source in (original, result))
    if changed := [name for name in before if before[name] != after[name]]:
        raise RuntimeError(f"{path.name} differs from its input in its {', '.join(changed)}")
    truth, found = (np.stack([read_whole(step) for step in source.steps()]) for source in (original, result))
    if not (same_pixels(original.info.grid, result.info.grid) and np.array_equal(np.isnan(truth), np.isnan(found))):
        raise RuntimeError(f"{path.name} differs from its input in its grid or mask")
    pairs = ((truth[:, own.columns], found[:, own.columns]) for own in original.info.variables)
    errors = [measure_on(original.info.grid, *(v.reshape(-1, v.shape[-1]) for v in pair)) for pair in pairs]
    return max(error.rmse / (error.std or 1) for error in errors)


def _description(info: MapInfo) -> dict[str, object]:
    fields = [(column.name, column.unit) for column in info.columns]
    return {"fields": fields, "times": info.times, "axes": info.axes, "cards": info.cards | {"HISTORY": ""}}


def take_through(path: Path, commands: list[str], folder: Path) -> dict[str, float]:
    flags, suffix = ["--field", "all", *FLAGS.get(path.name, [])], ".fits" if ".fits" in path.name else ".nc"
    model, packed = folder / "model", folder / "map.fhz"
    rendered, unpacked = folder / f"rendered{suffix}", folder / f"decompressed{suffix}"
    arguments: dict[str, list[object]] = {
        "info": [path],
        "fit": [path, "-o", model, *flags],
        "render": [model, "-o", rendered],
        "report": [path, model, "-o", folder / "report.html", *flags],
        "compress": [path, "-o", packed, *flags],
        "decompress": [packed, "-o", unpacked],
    }
    figures = {command: run(command, *arguments[command]) for command in commands}
    parser = Parser("", "")
    parser.add_map_choices("")
    original = open_map(path, **map_choices(parser.parse_args(flags)))
    outputs = {"fit_error": rendered, "compress_error": unpacked}
    return figures | {name: relative_error(original, output) for name, output in outputs.items() if output.exists()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("maps", nargs="*", type=Path, help="default: all in FASTHP_DATA's healpix and latlon")
    parser.add_argument("--only", nargs="+", choices=COMMANDS, default=COMMANDS)
    parser.add_argument("--output", type=Path, help="a JSON file for the results")
    arguments = parser.parse_args()
    results = Results(arguments.output, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    paths = arguments.maps or sorted(Path(os.environ["FASTHP_DATA"]).glob("*/*"))
    failed = set()
    for path in paths:
        with tempfile.TemporaryDirectory() as folder:
            try:
                figures = take_through(path.resolve(), arguments.only, Path(folder))
            except RuntimeError as error:
                failed.add(path.name)
                results.add(path.name, "stopped", error=str(error).replace(str(path.resolve().parent), "."))
            else:
                results.add(path.name, "seconds", None, 0, **figures)
    if wrong := failed ^ (INVALID & {path.name for path in paths}):
        sys.exit(f"wrong: {', '.join(sorted(wrong))}")


if __name__ == "__main__":
    main()
