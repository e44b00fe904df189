"""Take maps through every command with default settings, time each from start to exit, and check what comes back."""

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
from fasthp.io.source import Source, read_whole
from fasthp.sphere.grids import same_pixels
from perf.harness import ROOT, Results

# What the ambiguous files under FASTHP_DATA need.
FLAGS = {
    "uxarray_psi_nside32_noattrs.nc": ["--ordering", "nested"],
    "era5_surface_24steps_1deg.zarr": ["--field", "tp"],
}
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
    """Return the first field's RMSE over its standard deviation, once its grid, mask and unit are found unchanged."""
    result, column = open_map(path, all_fields=True), original.info.columns[0]
    truth, found = (np.stack([read_whole(step)[0] for step in source.steps()]) for source in (original, result))
    same = same_pixels(original.info.grid, result.info.grid) and original.info.times == result.info.times
    same &= (column.name, column.unit) == (result.info.columns[0].name, result.info.columns[0].unit)
    same &= original.info.cards | {"HISTORY": ""} == result.info.cards | {"HISTORY": ""}
    if not (same and np.array_equal(np.isnan(truth), np.isnan(found))):
        raise RuntimeError(f"{path.name} differs from its input in grid, times, metadata or mask")
    errors = measure_on(original.info.grid, truth, found)
    return errors.rmse / errors.std


def take_through(path: Path, commands: list[str], folder: Path) -> dict[str, float]:
    flags, suffix = FLAGS.get(path.name, []), ".fits" if ".fits" in path.name else ".nc"
    model, packed, rendered, unpacked = (folder / name for name in ("model", "map.fhz", f"a{suffix}", f"b{suffix}"))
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
    for path in arguments.maps or sorted(Path(os.environ["FASTHP_DATA"]).glob("*/*")):
        with tempfile.TemporaryDirectory() as folder:
            try:
                figures = take_through(path.resolve(), arguments.only, Path(folder))
            except RuntimeError as error:
                results.add(path.name, "stopped", error=str(error).replace(str(path.resolve().parent), "."))
            else:
                results.add(path.name, "seconds", None, 0, **figures)


if __name__ == "__main__":
    main()
