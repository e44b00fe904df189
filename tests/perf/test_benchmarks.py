"""The benchmarks run, and their baselines compute the same model."""

import json
import subprocess
import sys

import healpy as hp
import numpy as np
import pytest
import torch

from fasthp.fitting.feed import Tiles
from fasthp.fitting.step import Sampler
from fasthp.models.pyramid import PyramidArchitecture, PyramidModel
from fasthp.ops.geometry import Pixels
from fasthp.sphere.grids import Healpix
from fasthp.sphere.levels import HealpixLevels
from perf import accuracy, latlon
from perf.baselines import PaperRecipe, TunedTorch
from perf.trace import busy_time


def test_baselines_compute_fasthps_model(device):
    architecture, pixels = (
        PyramidArchitecture(levels=HealpixLevels((4, 8, 16)), features=2, width=32, depth=2, outputs=1, skip=False),
        torch.arange(4 * 1024, 8 * 1024, device=device),
    )
    model = PyramidModel(architecture, pixels.device).randomise(0)
    model.table.normal_()
    points = model.pyramid.samples(Pixels(Healpix(32), pixels, 1))  # away from the poles, which one baseline leaves out
    features = torch.empty(6, len(pixels), device=device)
    model.backend.lookup(model.table, model.pyramid.stencils, points, features)

    store = Tiles(pixels[:2], torch.zeros(1, 2, 256, device=device), Healpix(32))
    plain = TunedTorch(architecture, Sampler(store, 1, 256, 256))
    plain.table.data.copy_(model.grid)
    torch.testing.assert_close(plain.features(pixels).flatten(1), features.T, atol=1e-4, rtol=0)

    recipe = PaperRecipe(architecture, 32, store.values.flatten(), 16)
    for grid, level in zip(recipe.grids, model.grid.split([192, 768, 3072]), strict=True):
        grid.data.copy_(level)
    for linear, layer in zip(recipe.mlp[::2], model.network.layers(model.weights), strict=True):
        linear.weight.data, linear.bias.data = layer[:-1].T, layer[-1]
    torch.testing.assert_close(recipe(pixels), model.predict(Pixels(Healpix(32), pixels, 1))[0], atol=0.01, rtol=0)


def test_busy_time_counts_overlaps_once():
    assert busy_time([(8, 20), (0, 3), (2, 5), (2, 3)], 1, 10) == 6


def test_the_gpu_suite_runs_at_toy_size(tmp_path, pytestconfig):
    pytest.importorskip("triton")
    stages = "sweep", "benchmarks", "baselines", "trace"  # the others only start commands that are tested elsewhere
    command = [sys.executable, "-m", "perf.gpu_suite", "--toy", "--output", tmp_path, "--only", *stages]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, [log.read_text()[-2000:] for log in tmp_path.glob("*.log")]
    for stage in stages:
        results = json.loads((tmp_path / f"{stage}.json").read_text())
        assert results["environment"]["torch"] and results["rows"]
        assert all(np.isfinite(row.get("median", 0)) and "error" not in row for row in results["rows"])


def test_the_accuracy_and_latlon_benchmarks_run(tmp_path, monkeypatch, sky):
    hp.write_map(tmp_path / "sky.fits", hp.ud_grade(sky, 8), dtype="f4")
    runs = [
        (accuracy, [tmp_path / "sky.fits", "--seconds", 0.001]),
        (latlon, [tmp_path / "sky.fits", "--nside", 32, "--steps", 2]),
    ]
    found = []
    for module, flags in runs:
        monkeypatch.setattr(sys, "argv", ["", *map(str, flags), "--output", str(tmp_path / "rows.json")])
        module.main()
        found.append(json.loads((tmp_path / "rows.json").read_text())["rows"])
    assert {"fasthp", "siren", "harmonic", "neighbour mean"} < {row["case"] for row in found[0]}
    assert found[1][-1]["bytes"] <= found[1][-2]["bytes"] and found[1][-1]["rmse"] < found[1][-2]["rmse"]
