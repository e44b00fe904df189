"""Each method's deterministic results. A change that means to move one rewrites its entry in pinned.json."""

import json
from pathlib import Path

import healpy as hp
import numpy as np
import pytest
import torch
import xarray as xr

from fasthp import fit_field
from fasthp.ops.cpu import wide


def waves(theta, phi, hours=0):
    phi = phi - 0.01 * hours
    return 10 * np.cos(theta) + np.sin(theta) ** 2 * (
        3 * np.sin(9 * phi + 4 * theta) + 2 * np.cos(13 * phi - 7 * theta)
    )


def healpix(nside, gap=False):
    theta, phi = hp.pix2ang(nside, np.arange(12 * nside**2), nest=True)
    return np.where(gap & (np.abs(theta - 1.5) < 0.2), np.nan, waves(theta, phi)).astype("f4")


def latlon(steps=None):
    axes = {"lat": np.linspace(90, -90, 37), "lon": np.arange(0, 360, 5.0), "time": 6.0 * np.arange(steps or 1)}
    lat, lon, hours = (xr.DataArray(values, {name: values}) for name, values in axes.items())
    data = waves(np.radians(90 - lat), np.radians(lon), hours).rename("t").transpose("time", ...)
    return data if steps else data.isel(time=0, drop=True)


def stations():
    lon, lat = np.random.default_rng(0).uniform((0, 20), (40, 50), (400, 2)).T
    return xr.DataArray(waves(np.radians(90 - lat), np.radians(lon)), {"lon": ("n", lon), "lat": ("n", lat)}, "n", "t")


PAPER = {"preset": "paper", "width": 32, "depth": 3, "epochs": 2}
CASES = {
    "own grid": (lambda: healpix(16), {}),
    "gaps": (lambda: healpix(16, gap=True), {"holdout": 0.1}),
    "upsampled means": (lambda: healpix(16), {"upsample": 2}),
    "upsampled points": (latlon, {"upsample": 2}),
    "coarser grid": (lambda: healpix(32, gap=True), {"nside_grid": 16, "epochs": 2}),
    "streamed": (lambda: healpix(256), {"nside_grid": 8, "epochs": 1, "stream": True}),
    "size": (latlon, {"max_size": "6KB"}),
    "series": (lambda: latlon(3), {}),
    "coarser series": (lambda: latlon(3), {"grid_rows": 25, "epochs": 2}),
    "stations": (stations, {}),
    "finer grid": (lambda: healpix(8), {"nside_grid": 16, "epochs": 2}),
    "paper": (lambda: healpix(16), PAPER),
    "paper in time": (lambda: latlon(3), PAPER),
    "siren": (lambda: healpix(8), {"model": "siren", "width": 16, "steps": 20}),
    "hashgrid in time": (lambda: latlon(3), {"model": "hashgrid", "steps": 30}),
    "context": (latlon, {"model": "mlp", "context": 9, "width": 16, "steps": 20}),
}


def results(case):
    make, settings = CASES[case]
    data = make()
    ordering = {"nest": True} if isinstance(data, np.ndarray) else {}
    field = fit_field(data, device="cpu", deterministic=True, **ordering, **settings)
    when = {"time": 4.0} if field.info.times else {}
    values = field.sample(lon=[3, 17, 31, 100, 283], lat=[25, 44, 33, 2, -71], fill_gaps=True, **when)
    (score,) = field.summary.fields.values()
    return [*values.tolist(), score.rmse]


@pytest.mark.parametrize("case", CASES)
def test_results_are_the_pinned_ones(case, monkeypatch):
    monkeypatch.setattr(wide, "TRAINING_DTYPE", torch.float32)  # only some processors have bfloat16
    pinned = json.loads(Path(__file__).with_name("pinned.json").read_text())
    np.testing.assert_allclose(results(case), pinned[case], atol=0.02)
