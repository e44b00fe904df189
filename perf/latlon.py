"""The equirectangular model: its speed beside HEALPix's, and its error beside a Fourier network's of equal size."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fasthp import fit_field
from fasthp.fitting.fit import fit_source
from fasthp.fitting.observers import Event
from fasthp.fitting.settings import Settings
from fasthp.io.source import Column, HeldMap, MapInfo
from fasthp.ops.backend import resolve_device
from fasthp.sphere.grids import TILE, Healpix, LatLon
from perf.harness import Results, clock, spread

TIMED_STEPS = 20


def training_rates(results: Results, device: torch.device, nside: int) -> None:
    """Maps of the same size, each with a grid half as fine."""
    rows = 2 * round(nside * 6**0.5 / 2)
    lattice = LatLon(tuple(np.linspace(90, -90, rows + 1)), 0.0, 180 / rows, 2 * rows)
    for grid, finest in (Healpix(nside), {"nside_grid": nside // 2}), (lattice, {"grid_rows": rows // 2 + 1}):
        times: list[float] = []

        def note_steps(event: Event, times: list[float] = times) -> bool:
            if event.stage == "training":
                times.append(clock(device))
            return len(times) > TIMED_STEPS

        values = np.random.default_rng(0).standard_normal((1, grid.size), np.float32)
        chosen: dict[str, Any] = finest | {"batch_size": min(grid.size // TILE, 512) * TILE, "device": device}
        fit_source(HeldMap(MapInfo(grid, (Column("T"),)), values), Settings(**chosen), callback=note_steps)
        results.add("training", str(grid), spread(np.diff(times)[2:].tolist()), chosen["batch_size"])


def equal_size(results: Results, device: torch.device, path: Path, steps: int | None) -> None:
    def fit(case: str, **settings: Any) -> int:
        field = fit_field(path, device=device, **settings)
        assert field.summary is not None
        with tempfile.TemporaryDirectory() as folder:
            field.save(Path(folder, "model"))
            size = Path(folder, "model").stat().st_size
        (score,) = field.summary.fields.values()
        results.add("equal size", case, rmse=score.rmse, bytes=size, train_seconds=field.summary.train_seconds)
        return size

    fit_field(path, device=device, max_size="20KB")  # compiles the kernels
    fit("grid", max_size=fit("fourier", preset="fourier", steps=steps))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("map", nargs="?", type=Path, help="a map for the comparison at equal size, such as a relief")
    parser.add_argument("--steps", type=int, help="of the Fourier network (default: the published 4000)")
    parser.add_argument("--nside", type=int, nargs="+", default=[256, 2048], help="of the maps whose rates are timed")
    parser.add_argument("--device", help="default: the GPU if there is one")
    parser.add_argument("--output", type=Path, help="a JSON file for the results")
    arguments = parser.parse_args()
    device = resolve_device(arguments.device)
    results = Results(arguments.output, device)
    for nside in arguments.nside:
        training_rates(results, device, nside)
    if arguments.map:
        equal_size(results, device, arguments.map, arguments.steps)


if __name__ == "__main__":
    main()
