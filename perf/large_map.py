"""Fit an Nside 8192 store under a memory limit, beside an Nside 2048 one. The stores take 3.5 GB of disk."""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np

from fasthp.io.source import Column, MapInfo, Source, all_tiles
from fasthp.io.writers import write_map
from fasthp.ops.backend import resolve_device
from fasthp.sphere.grids import TILE, Healpix
from perf.bench_files import run_command
from perf.harness import Results, spread
from perf.workbench import MAPS


class Patchwork(Source):
    """Noise on a random level for each tile, made piece by piece."""

    def __init__(self, nside: int) -> None:
        self.info, self.tiles = MapInfo(Healpix(nside), (Column("T"),)), all_tiles(12 * nside**2)

    def read(self, start: int, stop: int) -> np.ndarray:
        rng = np.random.default_rng(start)
        return rng.standard_normal((1, stop - start, TILE), np.float32) + rng.random((stop - start, 1), np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="default: the GPU if there is one")
    parser.add_argument("--output", type=Path, help="a JSON file for the results")
    arguments = parser.parse_args()
    device = resolve_device(arguments.device)
    results = Results(arguments.output, device)
    for nside, limit in (2048, ()), (8192, ("--max-memory=2GB",)):
        store = MAPS / f"patchwork{nside}.zarr"
        if not store.exists():
            MAPS.mkdir(parents=True, exist_ok=True)
            write_map(Patchwork(nside), store)
        with tempfile.TemporaryDirectory() as folder:
            files = "-o", Path(folder, "model"), "--json", Path(folder, "fit.json"), f"--device={device}"
            seconds, said = run_command(None, "fit", store, "--nside-grid=1024", "--epochs=2", *limit, *files)
            summary = json.loads(Path(folder, "fit.json").read_text())
        figures = json.loads(said.splitlines()[-1]) | {"streamed": summary["streamed"], "whole_seconds": seconds}
        results.add("large map", f"Nside {nside}", spread([summary["train_seconds"]]), summary["samples"], **figures)


if __name__ == "__main__":
    main()
