"""Errors on data that a fit never saw, beside those of the classical methods.

The tasks are the HNeR-S paper's: 20% of the pixels hidden, and upsampling by 2 and by 4. A series has every other
step hidden instead. With --seconds, every other network is trained too, each for about that long.
Two further sections have their own tasks: guides, and uncertainty.
"""

import argparse
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fasthp.cli.demo import simulate_sky
from fasthp.evaluation import baselines
from fasthp.evaluation.metrics import measure_on
from fasthp.field import Field
from fasthp.fitting.fit import fit_source
from fasthp.fitting.plan import choose_design
from fasthp.fitting.settings import GRID_MODELS, MODELS, Settings
from fasthp.io.arrays import array_map
from fasthp.io.inputs import open_map
from fasthp.io.source import Column, HeldMap, Series, Source, read_whole
from fasthp.ops.backend import resolve_device
from fasthp.sphere.grids import TILE, Healpix, LatLon
from perf import guided, uncertainty
from perf.harness import Results

DATA = {
    "SMICA": ("healpix/planck_smica_nside128.fits", None),
    "dust": ("healpix/planck_857ghz_nside128.fits", None),
    "143 GHz patch": ("healpix/planck_143ghz_nside2048_partial.fits.gz", None),
    "t850": ("latlon/era5_t850_0p25.nc", None),
    "z500": ("latlon/ecmwf_z500_0p5.nc", None),
    "relief": ("latlon/etopo5_to_1080x2160.nc", None),
    "CO2": ("latlon/ecmwf_total_column_co2_31steps.nc", None),
    "pressure": ("latlon/era5_surface_24steps_1deg.zarr", "msl"),
}
SECTIONS: dict[str, Callable[[Results, Path | None, str | None], None]] = {
    "guides": guided.run,
    "uncertainty": lambda results, _, device: uncertainty.run(results, device),
}
HIDDEN_SHARE = 0.2
HARMONIC_LIMITS = (3, 3.25, 3.5)  # in Nside: healpy's own, then others of which the truth picks the best
RIVALS: dict[str, dict[str, Any]] = {"paper": {"preset": "paper"}} | {
    name: {"model": name} for name in MODELS if name not in GRID_MODELS
}


@dataclass(frozen=True)
class Trial:
    """`truth` [steps, pixels] lies on the grid of `target`, and is NaN where it is not scored."""

    given: Source
    target: Source
    truth: np.ndarray
    upsample: int = 1
    times: np.ndarray | None = None

    def fit(self, device: str | None = None, **settings: Any) -> Field:
        return fit_source(self.given, Settings(upsample=self.upsample, device=device, **settings))

    def score(self, field: Field) -> float:
        # Only a partial map's own tiles are rendered, and those only where gaps are not filled.
        rendering = field.on(self.target.info.grid, self.times, fill_gaps=True)
        steps = list(rendering.steps())
        for step in steps:
            step.tiles = self.target.tiles
        return self._rmse(np.concatenate([read_whole(step) for step in steps]))

    def classical(self) -> dict[str, float]:
        values, grid = np.concatenate([read_whole(step) for step in self.given.steps()]), self.given.info.grid
        if self.given.info.times and self.times is not None:
            return {
                "linear": self._rmse(
                    baselines.linear_in_time(np.array(self.given.info.times.values), values, self.times)
                )
            }
        if self.upsample == 1:
            return {"neighbour mean": self._rmse(baselines.neighbour_mean(grid, values, depth=4))}
        target = self.target.info.grid
        assert isinstance(grid, Healpix | LatLon)
        errors = {"bilinear": self._rmse(baselines.bilinear(grid, values, target))}
        if isinstance(grid, LatLon):
            return errors | {"cubic": self._rmse(baselines.cubic(grid, values, target))}
        assert isinstance(target, Healpix)
        limits = (round(share * grid.nside) - 1 for share in HARMONIC_LIMITS)
        harmonic = [self._rmse(baselines.harmonic(grid, values, target, lmax=lmax)) for lmax in limits]
        return errors | {"harmonic": harmonic[0], "harmonic, best limit": min(harmonic)}

    def _rmse(self, values: np.ndarray) -> float:
        return measure_on(self.target.info.grid, self.truth, values).rmse


@dataclass(frozen=True)
class Case:
    source: Source

    @property
    def tasks(self) -> list[str]:
        return ["time"] if self.source.info.steps > 1 else ["hidden", "x2", "x4"]

    def trial(self, task: str) -> Trial:
        source, info = self.source, self.source.info
        if task == "time":
            assert info.times is not None
            times = info.times.values[: info.steps - 1 + info.steps % 2]
            kept = replace(info, times=replace(info.times, values=times[::2]))
            truth = np.concatenate([read_whole(source.at(step)) for step in range(1, len(times), 2)])
            return Trial(
                Series(kept, source.tiles, lambda step: source.at(2 * step)), source, truth, 1, np.array(times[1::2])
            )
        truth = read_whole(source)
        if task == "hidden":
            hidden = np.random.default_rng(0).random(info.npix) < HIDDEN_SHARE
            return Trial(
                self._holding(info.grid, np.where(hidden, np.nan, truth)), source, np.where(hidden, truth, np.nan)
            )
        factor, grid = int(task[1:]), info.grid
        if isinstance(grid, LatLon):
            values = truth.reshape(grid.shape)[::factor, ::factor]
            coarse = LatLon(grid.lats[::factor], grid.west, grid.step * factor, values.shape[1])
            reached = ~np.isnan(baselines.bilinear(coarse, values.reshape(1, -1), grid))
            return Trial(self._holding(coarse, values.reshape(1, -1)), source, np.where(reached, truth, np.nan), factor)
        means = truth.reshape(1, -1, factor**2).mean(2)
        reached = ~np.isnan(means).repeat(factor**2, 1)
        return Trial(
            self._holding(Healpix(info.nside // factor), means), source, np.where(reached, truth, np.nan), factor
        )

    def _holding(self, grid: Any, values: np.ndarray) -> Source:
        return _Listed(HeldMap(replace(self.source.info, grid=grid), values))


class _Listed(Source):
    """A map without its empty tiles, as a partial map's file gives it."""

    def __init__(self, whole: Source) -> None:
        values = whole.read(0, len(whole.tiles))
        listed = ~np.isnan(values).all((0, 2)) | (not whole.info.partial)
        self.info, self.tiles, self._values = whole.info, whole.tiles[listed], values[:, listed]

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._values[:, start:stop].reshape(len(self._values), -1, TILE).copy()


def open_case(name: str, folder: Path | None) -> Case:
    if name == "simulation":
        return Case(array_map(simulate_sky(128, 0), nest=True))
    if name in DATA and folder is not None:
        return Case(open_map(folder / DATA[name][0], fields=DATA[name][1] and [DATA[name][1] or ""]))
    return Case(open_map(name))


def timed_fit(trial: Trial, device: str | None, seconds: float, settings: dict[str, Any]) -> Field:
    """Time one pass, then train for as many whole passes as fill `seconds`."""
    summary = trial.fit(device, epochs=1, **settings).summary
    assert summary is not None
    return trial.fit(device, epochs=max(round(seconds / summary.train_seconds), 1), **settings)


def polar_ratio(device: str | None) -> float:
    """Upsample Q and U of a pure-E sky, and return their error within 10 degrees of a pole over that elsewhere."""
    import healpy

    spectrum = healpy.gauss_beam(0.03, 128) ** 2 * (np.arange(129) > 1) / (np.arange(129) + 5.0) ** 2
    np.random.seed(0)
    e_modes = healpy.synalm(spectrum)
    coarse, truth = (healpy.alm2map([0 * e_modes, e_modes, 0 * e_modes], nside)[1:] for nside in (64, 256))
    source = array_map(coarse, nest=False)
    source.info = replace(source.info, columns=(Column("Q"), Column("U")))
    squares = (fit_source(source, Settings(device=device)).render(256) - truth) ** 2
    polar = np.abs(healpy.pix2vec(256, np.arange(truth.shape[1]))[2]) > np.cos(np.radians(10))
    return float(np.sqrt(squares[:, polar].mean() / squares[:, ~polar].mean()))


def paper_grids(case: Case, title: str, arguments: argparse.Namespace, results: Results) -> None:
    """The paper's model on HEALPix grids and on equirectangular ones with as many parameters, on hidden pixels.

    On the map's own grid each hidden pixel is a cell that gets no gradient, so only the coarser pair is fair.
    """
    trial, nside = case.trial("hidden"), case.source.info.nside

    def parameters(**grid: Any) -> int:
        settings = Settings(preset="paper", **grid).resolved(case.source.info.grid)
        return choose_design(case.source, settings, torch.device("cpu")).method.architecture.parameters

    for name, finest in ("own grid", nside), ("half as fine", nside // 2):
        wanted = parameters(nside_grid=finest)
        _, rows = min(
            (abs(parameters(grid_rows=rows, growth=2) - wanted), rows) for rows in range(2 * finest, 3 * finest + 4)
        )
        grids: dict[str, Any] = {"healpix": {"nside_grid": finest}, "equirect": {"grid_rows": rows, "growth": 2}}
        for family, grid in grids.items():
            field = trial.fit(arguments.device, preset="paper", epochs=arguments.paper, **grid)
            results.add(
                f"{title}, paper's grids", f"{family}, {name}", rmse=trial.score(field), parameters=field.parameters
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = ["simulation", *DATA, *SECTIONS]
    parser.add_argument("maps", nargs="*", help=f"files, or of: {', '.join(names)} (default: all these)")
    parser.add_argument("--seconds", type=float, help="of training for each other network")
    parser.add_argument("--paper", type=int, metavar="EPOCHS", help="only compare the paper's two kinds of grid")
    parser.add_argument("--device", help="default: the GPU if there is one")
    parser.add_argument("--output", type=Path, help="a JSON file for the results")
    arguments = parser.parse_args()
    folder = Path(os.environ["FASTHP_DATA"]) if "FASTHP_DATA" in os.environ else None
    results = Results(arguments.output, resolve_device(arguments.device))
    if arguments.paper:
        for name in arguments.maps:
            paper_grids(open_case(name, folder), Path(name).name, arguments, results)
        return
    warm = open_case("simulation", None).trial("x4")
    warm.fit(arguments.device)
    for settings in RIVALS.values() if arguments.seconds else ():
        warm.fit(arguments.device, epochs=1, **settings)
    for name in arguments.maps or (names if folder else ["simulation", "uncertainty"]):
        if name in SECTIONS:
            SECTIONS[name](results, folder, arguments.device)
            continue
        if name == "simulation":
            results.add("pure E", "fasthp", polar_ratio=round(polar_ratio(arguments.device), 3))
        case = open_case(name, folder)
        for task in case.tasks:
            _run_trial(case.trial(task), f"{Path(name).name}, {task}", arguments, results)


def _run_trial(trial: Trial, title: str, arguments: argparse.Namespace, results: Results) -> None:
    classical = trial.classical()

    def record(method: str, rmse: float, **figures: float) -> None:
        figures |= {"rmse": rmse, "ratio": rmse / min(classical.values())}
        results.add(title, method, **{name: float(f"{value:.4g}") for name, value in figures.items()})  # type: ignore[arg-type]

    for method, rmse in classical.items():
        record(method, rmse)
    began = time.perf_counter()
    field = trial.fit(arguments.device)
    seconds = time.perf_counter() - began
    record("fasthp", trial.score(field), seconds=seconds)
    if arguments.seconds:
        for name, settings in RIVALS.items():
            field = timed_fit(trial, arguments.device, arguments.seconds, settings)
            record(name, trial.score(field), seconds=field.training["train_seconds"])


if __name__ == "__main__":
    main()
