"""Reduced and curvilinear grids beside a regular one with as many points: the time to fit, and to read anywhere."""

import argparse
import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fasthp.fitting.fit import fit_source
from fasthp.fitting.settings import Settings
from fasthp.io.source import Column, HeldMap, MapInfo
from fasthp.ops.backend import resolve_device
from fasthp.sphere.gaussian import gaussian_rings
from fasthp.sphere.grids import Curvilinear, Gridded, LatLon, Reduced
from perf.harness import Results, measure

SAMPLES = 200_000


def grids(rings: int) -> list[Gridded]:
    """A regular grid, an octahedral one with `rings` from pole to equator, and the first with its pole moved."""
    counts = [20 + 4 * ring for ring in range(rings)]
    reduced = Reduced(gaussian_rings(2 * rings)[0], (*counts, *counts[::-1]))
    rows = round(math.sqrt(reduced.size / 2))
    regular = LatLon.cell_centred(rows, 2 * rows)
    theta, phi = (angle.reshape(regular.shape) for angle in regular.centres(np.arange(regular.size)))
    x, y, z = np.cos(theta), np.sin(theta) * np.sin(phi), -np.sin(theta) * np.cos(phi)
    return [regular, reduced, Curvilinear(np.degrees(np.arcsin(z)), np.degrees(np.arctan2(y, x)))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rings", type=int, nargs="+", default=[224, 640], help="from a pole to the equator")
    parser.add_argument("--device", help="default: the GPU if there is one")
    parser.add_argument("--output", type=Path, help="a JSON file for the results")
    arguments = parser.parse_args()
    device, random = resolve_device(arguments.device), np.random.default_rng(0)
    results = Results(arguments.output, device)
    places = [{"theta": np.arccos(u), "phi": np.pi * v} for u, v in random.uniform(-1, 1, (2, 2, SAMPLES))]
    for rings in arguments.rings:
        regular: dict[str, float] = {}
        for grid in grids(rings):
            theta, phi = grid.centres(np.arange(grid.size))
            values = np.sin(9 * theta) * np.cos(7 * phi) * np.sin(theta) + random.normal(0, 0.01, grid.size)
            source = HeldMap(MapInfo(grid, (Column("T"),)), values[None].astype(np.float32))
            field = fit_source(source, Settings(device=device))
            jobs: dict[str, tuple[Any, int]] = {
                "fit": (partial(fit_source, source, Settings(device=device)), grid.size),
                # Two sets in turn, as a chart remembers the last.
                "sample": (lambda field=field: [field.sample(**some) for some in places], 2 * SAMPLES),
            }
            if rings == min(arguments.rings):
                small = Settings(device=device, max_size=grid.size // 4, epochs=2)
                jobs["fit in 2 bits a point"] = partial(fit_source, source, small), grid.size
            for name, (work, items) in jobs.items():
                timing = measure(work, device, rounds=3, warmups=1)
                each = timing.median / items
                results.add(name, str(grid), timing, items, times_regular=each / regular.setdefault(name, each))


if __name__ == "__main__":
    main()
