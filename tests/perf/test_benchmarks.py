"""The benchmarks run, and their baselines compute the same model."""

import json
import sys
import time
from contextlib import suppress

import healpy as hp
import psutil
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
from perf.gpu_suite import Suite, verdicts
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


def test_the_gpu_suite_keeps_to_its_time_and_goes_on_past_a_failure(tmp_path):
    """Its stages run on the stand-in GPU, in tests/standin."""
    suite = Suite(tmp_path, 600)
    suite.run("fails", 0.1, "false")
    suite.run("hangs", 0.0005, "sh", "-c", "sleep 500 & echo $!; wait")
    suite.run("works", 0.1, "true")
    suite.end = 0
    suite.run("late", 0.1, "true")
    expected = [f"FAILED: see {tmp_path / 'fails.log'}", "FAILED: out of time", "done", "FAILED: no time was left"]
    assert list(suite.outcomes.values()) == expected
    with suppress(psutil.NoSuchProcess, ValueError):
        child = psutil.Process(int((tmp_path / "hangs.log").read_text()))
        assert any(child.status() == psutil.STATUS_ZOMBIE or time.sleep(0.05) for _ in range(100))


def test_the_gpu_suite_judges_the_recorded_h100_run(pytestconfig):
    said = list(
        verdicts([pytestconfig.rootpath / "perf/results/h100" / name for name in ("commands.json", "trace.json")])
    )
    assert {
        "main command, s (at most 6): 6.65, MISSED",
        "main command, GB on the GPU (at most 4): 1.39, met",
        "streaming, GPU busy in training (at least 0.9): 0.878, MISSED",
        "filling the Galactic cut, s (at most 2): not measured",
    } < set(said)


def test_counts_of_the_default_step(triton):
    from perf.counts import count

    if triton[1].type == "cuda":
        pytest.skip("only Triton's interpreter counts")
    counts = count("default", 8, tiles=1)
    assert counts["scatter_corners_kernel"]["atomics"] == pytest.approx(4 * 256, abs=8)
    # Four cells of two features, their rows, 12 inputs in float16, a sum and a scale; and the tables of rings.
    assert counts["gather_corners_kernel"]["asked"] == 256 * (32 + 16 + 24 + 8 + 8 + 3 * 8 + 2 * 16)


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
