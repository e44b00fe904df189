"""The main command, with every operation going through the Triton kernels: in the interpreter if there is no GPU."""

import json

import healpy as hp
import numpy as np
import pytest

from fasthp import load_field
from fasthp.__main__ import main
from fasthp.cli.demo import simulate_sky
from fasthp.ops import backend


def test_the_main_job_gives_the_cpu_paths_result(triton, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sky = simulate_sky(8, 0)
    hp.write_map("planck_smica.fits", sky, nest=True, dtype="f4")
    command = ["fit", "planck_smica.fits", "--nside-grid", "4", "--epochs", "2", "--json"]
    main([*command, "cpu.json", "--device=cpu", "-o", "cpu.safetensors"])
    with monkeypatch.context() as patch:
        patch.setattr(backend, "cpu_backend", lambda: triton[0])
        main([*command, "triton.json"])
    expected, found = (json.loads((tmp_path / f"{name}.json").read_text()) for name in ("cpu", "triton"))
    assert found["backend"] == "triton" and found["samples"] == expected["samples"] > 0
    error = np.std(load_field("planck_smica.safetensors", "cpu").render() - sky)
    assert error == pytest.approx(found["fields"]["T"]["rmse"], rel=0.01)
    assert error == pytest.approx(expected["fields"]["T"]["rmse"], rel=0.05)
