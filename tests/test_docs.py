"""The manual's examples run, and a reader who follows its format page gets the model's values."""

import json
import re
import shlex
import zlib
from pathlib import Path

import healpy as hp
import numpy as np
import pytest
import xarray as xr
from safetensors import safe_open

from fasthp import fit_field
from fasthp.__main__ import main


def run_examples(page):
    names = {}
    for language, example in re.findall(r"```(python|sh)\n(.*?)```", page.read_text(), re.S):
        if language == "python":
            exec(example, names)
        else:
            for line in example.splitlines():
                main(shlex.split(line)[1:])
    return names


@pytest.fixture
def docs(pytestconfig, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return pytestconfig.rootpath / "docs"


def test_the_python_reference(docs):
    names = run_examples(docs / "python.md")
    assert names["finer"].shape == (12 * 128**2,) and names["features"].shape == (2, 14)
    assert names["weights"].shape == (4, 1) and np.isfinite(names["values"]).all()


def test_the_cosmologists_page(docs):
    names = run_examples(docs / "cosmology.md")
    sky, mask = names["maps"][0], names["mask"]
    np.testing.assert_allclose(hp.read_map("filled.fits")[mask], sky[mask], atol=1e-9)
    np.testing.assert_allclose(hp.ud_grade(hp.read_map("fine.fits"), 64), sky, atol=1e-8)
    assert np.abs(hp.read_map("back.fits") - sky).max() < 1.0001e-6 and np.isfinite(names["inpainted"]).all()


def test_the_climate_scientists_page(docs):
    names = run_examples(docs / "climate.md")
    assert names["hourly"].t.shape == (13, 46, 90) and np.isfinite(names["track"]).all()
    with xr.open_dataset("morning.nc") as morning:
        expected = names["data"][:2].mean("time").values
        np.testing.assert_allclose(morning.t.squeeze()[::2, ::2], expected, atol=0.6)


def test_the_researchers_page(docs):
    names = run_examples(docs / "research.md")
    places = names["theta"], names["phi"]
    assert names["loss"] < 0.01
    assert (names["solution"](*places).sum(1) - places[0].sin() * places[1].cos()).abs().max() < 0.1
    assert (names["module"](*places) - names["measured"]).abs().max() < 0.05
    score = json.loads(Path("default.json").read_text())["fields"]["T"]
    assert score["holdout_rmse"] < score["baseline_rmse"]


def test_links_lead_somewhere(pytestconfig):
    for page in [pytestconfig.rootpath / "README.md", *pytestconfig.rootpath.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], (
                page.name,
                anchor,
            )


def test_a_model_file_can_be_evaluated_without_fasthp(sky, tmp_path):
    values = np.where(np.arange(len(sky)) < 100, np.nan, sky)
    field = fit_field(values, nest=True, nside_grid=4, precision="int6", epochs=2, device="cpu")
    field.save(tmp_path / "model")
    with safe_open(tmp_path / "model", "numpy") as file:
        record = json.loads(file.metadata()["fasthp"])
        tensors = {name: file.get_tensor(name) for name in sorted(file.keys())}
    stated, crc = record.pop("checksum"), zlib.crc32(json.dumps(record).encode())
    assert zlib.crc32(b"".join(tensor.tobytes() for tensor in tensors.values()), crc) == stated
    assert record["format_version"] == 3 and tensors["valid.0"].tolist() == [100, len(sky)]

    codes, steps, coarser = tensors["grid.codes"], tensors["grid.steps"], None
    for nside, columns, bits in (1, 1, 8), (4, 2, 6):
        runs = -(-12 * nside**2 // 32)
        (own, codes), (sizes, steps) = np.split(codes, [runs * columns * 4 * bits]), np.split(steps, [runs * columns])
        whole = np.unpackbits(own, bitorder="little").reshape(-1, bits) @ 2 ** np.arange(bits)
        cells = (whole.reshape(runs, 32, columns) - 2 ** (bits - 1)) * 2 ** (sizes.reshape(runs, 1, columns) / 4 - 49)
        cells = cells.reshape(-1, columns)[: 12 * nside**2]
        cells[:, 0] += 0 if coarser is None else hp.get_interp_val(coarser, *hp.pix2ang(nside, np.arange(len(cells))))
        coarser = cells[:, 0]

    theta, phi = np.random.default_rng(0).uniform(0, np.pi, (2, 50))
    rows, shares = hp.get_interp_weights(4, theta, phi)
    sums = (cells[rows, 0] * shares).sum(0)
    differences = (cells[rows.T] - sums[:, None, None] * [1, 0]).reshape(50, 8)
    scales = np.sqrt((differences**2).mean(1))
    units, weights = np.c_[differences / scales[:, None], 4 * shares.T - 1], tensors["network"].astype("f8")
    for index, outputs in enumerate((64, 64, 1)):
        layer, weights = np.split(weights, [(units.shape[1] + 1) * outputs])
        layer = layer.reshape(-1, outputs)
        units = (np.maximum(units, 0) if index else units) @ layer[:-1] + layer[-1]
    (mean,), (scale,) = record["normalisation"]["means"], record["normalisation"]["scales"]
    expected = mean + scale * (sums + scales * units[:, 0])
    np.testing.assert_allclose(field.sample(theta=theta, phi=phi, fill_gaps=True), expected, atol=1e-3)
