"""The equirectangular model: its speed beside HEALPix's, and its error beside a Fourier network's of equal size."""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fasthp import fit_field
from fasthp.fitting.direct import DirectMethod
from fasthp.fitting.feed import Slots, Tiles
from fasthp.fitting.settings import Settings
from fasthp.fitting.step import FusedStep, Sampler
from fasthp.io.source import all_tiles
from fasthp.models.pyramid import PyramidArchitecture, PyramidModel
from fasthp.ops.backend import resolve_device
from fasthp.sphere.grids import TILE, Healpix, LatLon
from fasthp.sphere.levels import EquirectLevels, HealpixLevels, Levels, nside_ladder, shape_ladder
from perf.harness import Results, measure


def training_rates(results: Results, device: torch.device, nside: int) -> None:
    """Maps of the same size, each with a grid half as fine and the same number of levels."""
    rows, healpix = round(nside * 6**0.5), HealpixLevels(nside_ladder(nside // 2))
    finest = EquirectLevels.whole_sphere(rows // 2 + 1)
    shapes = shape_ladder(finest.shapes[0], ((rows // 2) / 16) ** (1 / (len(healpix) - 1)))
    cases: list[tuple[Healpix | LatLon, Levels]] = [
        (Healpix(nside), healpix),
        (LatLon(tuple(np.linspace(90, -90, rows + 1)), 0.0, 180 / rows, 2 * rows), finest.with_shapes(shapes)),
    ]
    for grid, levels in cases:
        model = PyramidModel(
            PyramidArchitecture(levels=levels, features=2, width=64, depth=2, outputs=1, skip=True), device
        ).randomise(0)
        model.network.layers(model.weights)[-1].uniform_(-0.1, 0.1)
        ids = torch.tensor([*all_tiles(grid.size), 0], device=device)
        recipe = DirectMethod(model.architecture, Settings(), grid, device).recipe(grid.size)
        store = Tiles(ids, torch.randn(1, len(ids), TILE, device=device), grid)
        sampler = Sampler(store, len(ids) - 1, recipe.tile, recipe.batch_size)
        sampler.shuffle(Slots(0, len(ids) - 1), [0])
        timing = measure(partial(FusedStep(model, recipe, sampler), 1.0), device, rounds=15, warmups=3)
        results.add("training", str(grid), timing, sampler.batch_size, levels=len(levels))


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
