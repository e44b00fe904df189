"""The manual's Python examples run, and a reader who follows its format page gets the model's values."""

import json
import re

import healpy as hp
import numpy as np
from safetensors import safe_open

from fasthp import fit_field


def test_python_examples_run(pytestconfig, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in re.findall(r"```python\n(.*?)```", (pytestconfig.rootpath / "docs/python.md").read_text(), re.S):
        exec(example, names)
    assert names["finer"].shape == (12 * 128**2,) and names["grid"].out_features == 14
    assert names["weights"].shape == (4, 1) and np.isfinite(names["values"]).all()


def test_a_model_file_can_be_evaluated_without_fasthp(sky, tmp_path):
    field = fit_field(np.where(np.arange(len(sky)) < 100, np.nan, sky), nest=True, nside_grid=4, device="cpu", lr=0.1)
    field.save(tmp_path / "model")
    with safe_open(tmp_path / "model", "numpy") as file:
        record = json.loads(file.metadata()["fasthp"])
        grid, weights, valid = (file.get_tensor(name) for name in ("grid", "network", "valid.0"))
    assert record["format_version"] == 1 and valid.tolist() == [100, len(sky)]
    theta, phi = np.random.default_rng(0).uniform(0, np.pi, (2, 50))
    features = np.stack([hp.get_interp_val(m, theta, phi) for level in np.split(grid, [12, 60]) for m in level.T], 1)
    values = features
    for index, outputs in enumerate((64, 64, 1)):
        layer, weights = np.split(weights, [(values.shape[1] + 1) * outputs])
        layer = layer.reshape(-1, outputs)
        values = (np.maximum(values, 0) if index else values) @ layer[:-1] + layer[-1]
    (mean,), (scale,) = record["normalisation"]["means"], record["normalisation"]["scales"]
    expected = mean + scale * (values[:, 0] + features[:, ::2].sum(1))
    np.testing.assert_allclose(field.sample(theta=theta, phi=phi, fill_gaps=True), expected, atol=1e-3)
