"""A map, and models and training steps on it, for the benchmarks to time."""

import argparse
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest.mock import Mock

import numpy as np
import torch

from fasthp.evaluation.holdout import Holdout
from fasthp.fitting.direct import DirectMethod
from fasthp.fitting.feed import Feed, NormalisedFeed, Survey, survey_map
from fasthp.fitting.methods import MapFit
from fasthp.fitting.observers import Monitor
from fasthp.fitting.plan import choose_design, reading_threads
from fasthp.fitting.settings import Settings
from fasthp.io.inputs import open_map
from fasthp.io.table import Choices
from fasthp.io.zarr.conversion import convert
from fasthp.kernels.operands import Directions
from fasthp.ops.backend import resolve_device
from perf.harness import ROOT, Results

MAPS = ROOT / "build" / "maps"
# "pyramid" is the direct method's model, which was the main job's in the recorded H100 results.
PRESETS = {"default": None, "pyramid": None, "paper": "paper"}


def add_common_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="default: the GPU if there is one")
    parser.add_argument("--map", type=Path, help="a FITS map to use at its own Nside, in place of a simulated one")
    parser.add_argument("--output", type=Path, help="a JSON file for the results")


def map_file(nside: int, given: Path | None) -> Path:
    """Return `given` if it has this Nside, or else a simulated sky in ten columns, like Planck's SMICA file."""
    if given is not None and open_map(given).info.nside == nside:
        return given
    path = MAPS / f"sky{nside}.fits"
    if not path.exists():
        import healpy

        from fasthp.cli.demo import simulate_sky
        from fasthp.io.files import atomic_output

        MAPS.mkdir(parents=True, exist_ok=True)
        with atomic_output(path) as temporary:
            columns = [simulate_sky(nside, 0)] * 10
            healpy.write_map(temporary, columns, nest=True, dtype=np.float32, fits_IDL=False, column_units="uK")
    return path


def zarr_store(path: Path) -> Path:
    """Return the first column of a FITS map as a Zarr store, converting it once."""
    store = MAPS / f"{path.name}-{path.stat().st_mtime_ns}.zarr"
    if not store.exists():
        MAPS.mkdir(parents=True, exist_ok=True)
        convert(path, store, Choices())
    return store


@dataclass
class Workbench:
    """The grid is half as fine as the map, as in the main job."""

    nside: int
    device: torch.device
    given_map: Path | None
    results: Results
    failed: bool = False

    @staticmethod
    def from_arguments(arguments: argparse.Namespace, nsides: list[int]) -> Iterator["Workbench"]:
        device = resolve_device(arguments.device)
        results = Results(arguments.output, device)
        return (Workbench(nside, device, arguments.map, results) for nside in nsides)

    def __post_init__(self) -> None:
        self.on_gpu, self.npix = self.device.type == "cuda", 12 * self.nside**2
        self.path = map_file(self.nside, self.given_map)
        self.source = open_map(self.path)

    @cached_property
    def loaded(self) -> tuple[NormalisedFeed, Survey]:
        """The normalised map on the device, and its survey."""
        with self.new_feed(self.path) as feed:
            surveyed, _ = survey_map(feed, Holdout(0, 0), 4, self.method().normalisation, lambda _: None)
            data = NormalisedFeed(feed, surveyed.normalisation, Holdout(0, 0))
            data.window(0)
        return data, surveyed

    @property
    def feed(self) -> Feed:
        return self.loaded[0].feed

    @property
    def survey(self) -> Survey:
        return self.loaded[1]

    def new_feed(self, path: Path) -> Feed:
        return Feed(open_map(path), self.device, windows=1, threads=reading_threads(), seed=0)

    def record(self, benchmark: str, case: str, *measured: Any, **figures: Any) -> None:
        self.results.add(benchmark, case, *measured, nside=self.nside, **figures)

    @contextmanager
    def attempt(self, benchmark: str, case: str) -> Iterator[None]:
        """Record a failure, and go on."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.record(benchmark, case, error=repr(error)[:200])
            self.failed = True

    def settings(self, preset: str = "default", **changes: Any) -> Settings:
        return Settings(preset=PRESETS[preset], nside_grid=self.nside // 2, **changes)

    def method(self, preset: str = "default", **changes: Any) -> Any:
        settings, grid = self.settings(preset, **changes).resolved(self.source.info.grid), self.source.info.grid
        if preset == "pyramid":
            return DirectMethod(DirectMethod.designs(self.source, settings, None)(1), settings, grid, self.device)
        return choose_design(self.source, settings, self.device).method

    def architecture(self, preset: str = "default") -> Any:
        return self.method(preset).architecture

    def model(self, preset: str = "default") -> Any:
        """Return a model with no zeros in it: they can run faster than real values do."""
        model = self.architecture(preset).build(self.device).randomise(0)
        model.table.uniform_(-0.1, 0.1)
        model.network.layers(model.weights)[-1].uniform_(-0.1, 0.1)
        return model

    @cached_property
    def aids(self) -> Any:
        """The default model's teacher and gains."""
        fit = MapFit(self.model(), self.survey, self.survey.bounds([None]))
        self.method().prepare(fit, self.loaded[0], [{}], Monitor([], Mock(), 1))
        return fit.aids

    def step(self, preset: str = "default", **changes: Any) -> Any:
        method, (data, survey) = self.method(preset, **changes), self.loaded
        fit = MapFit(self.model(preset), survey, [], aids=self.aids if preset == "default" else None)
        step = method.step(fit, data, method.recipe(self.npix), None)
        step.begin(data.window(0), [0], 0)
        return step

    def directions(self, count: int) -> Directions:
        z, turns = torch.rand(2, count, dtype=torch.float64, device=self.device)
        return Directions(torch.arccos(2 * z - 1), 2 * torch.pi * turns)
