"""Fitting under torchrun, with two gloo ranks."""

import json
import os
import subprocess
import sys

import healpy as hp
import numpy as np
import pytest

from fasthp import fit_field, load_field
from fasthp.cli.demo import simulate_sky

# Runs `fasthp fit`, and notes what each rank writes and how many bytes it hands over in each step.
OBSERVED_FIT = """
import json, os, pathlib, signal, sys
import torch.distributed as dist
from fasthp import fit
from fasthp.fitting.step import Step
from fasthp.models import file as container

sent, steps, saved = [], [], []
reduce, step, save = dist.all_reduce, Step.__call__, container.atomic_output
dist.all_reduce = lambda tensor, *rest: (sent.append(tensor.nbytes), reduce(tensor, *rest))
Step.__call__ = lambda *arguments: (sent.clear(), step(*arguments), steps.append(sum(sent)))
container.atomic_output = lambda path: saved.append(path) or save(path)
if pathlib.Path("stop").exists() and os.environ["RANK"] == "1":
    Step.__call__ = lambda *arguments: (signal.raise_signal(signal.SIGTERM), step(*arguments))
try:
    fit.main()
finally:
    pathlib.Path(f"rank{os.environ['RANK']}.json").write_text(json.dumps({"bytes": steps, "saved": len(saved)}))
"""


@pytest.fixture
def torchrun(tmp_path, pytestconfig):
    (tmp_path / "observed.py").write_text(OBSERVED_FIT)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "observed.py", "--device=cpu"]
    environment = os.environ | {"PYTHONPATH": str(pytestconfig.rootpath)}
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"

    def run(arguments, succeeds=True):
        done = subprocess.run(
            launcher + arguments.split(), cwd=tmp_path, env=environment, capture_output=True, timeout=300
        )
        assert (done.returncode == 0) == succeeds, done.stderr.decode()
        return [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in (0, 1)]

    return run


@pytest.mark.parametrize(
    ("nside", "settings"),
    [(256, {"nside_grid": 128}), (64, {"nside_grid": 32, "preset": "paper", "width": 64, "depth": 2, "epochs": 10})],
    ids=["default", "paper"],
)
def test_two_ranks_reach_one_ranks_error(torchrun, tmp_path, nside, settings):
    sky = simulate_sky(nside, 2)
    hp.write_map(tmp_path / "sky.fits", sky, nest=True, dtype="f4")
    flags = " ".join(f"--{name.replace('_', '-')}={value}" for name, value in settings.items())
    first, second = torchrun(f"sky.fits {flags} --json run.json --checkpoint-every 0")
    assert first["saved"] > 1 and second["saved"] == 0
    alone = fit_field(sky, nest=True, device="cpu", **settings)
    # The same for every grid from Nside 32 up: 4096 rows of two features, and the network.
    assert set(first["bytes"]) == {4 * (4096 * 2 + len(alone.model.weights))}
    errors = [np.std(field.render() - sky) for field in (load_field(tmp_path / "sky.safetensors"), alone)]
    assert errors[0] < 1.02 * errors[1]
    (score,) = json.loads((tmp_path / "run.json").read_text())["fields"].values()
    assert score["rmse"] == pytest.approx(errors[0], rel=0.01)


def test_ranks_stop_together_and_resume_exactly(torchrun, tmp_path):
    hp.write_map(tmp_path / "sky.fits", simulate_sky(128, 2), nest=True, dtype="f4")
    command = "sky.fits --nside-grid 64 --epochs 3 --deterministic -o"
    torchrun(f"{command} unbroken")
    (tmp_path / "stop").touch()
    torchrun(f"{command} resumed", succeeds=False)
    (tmp_path / "stop").unlink()
    assert (tmp_path / "resumed.checkpoint").exists()
    torchrun(f"{command} resumed --resume")
    assert (tmp_path / "resumed").read_bytes() == (tmp_path / "unbroken").read_bytes()


def test_several_maps_are_dealt_out(torchrun, tmp_path, sky):
    for name, sign in ("a", 1), ("c", -1), ("d", 2):
        hp.write_map(tmp_path / f"{name}.fits", sign * sky, nest=True, dtype="f4")
    ranks = torchrun("a.fits absent.fits c.fits d.fits -o models", succeeds=False)
    assert [rank["saved"] for rank in ranks] == [2, 1]
    for name, sign in ("a", 1), ("c", -1), ("d", 2):
        np.testing.assert_allclose(load_field(tmp_path / f"models/{name}.safetensors").render(), sign * sky, atol=0.02)
