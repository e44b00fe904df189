"""Callbacks, snapshots, and checkpoints in every stage."""

import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import numpy as np
import pytest
import torch

from fasthp import InputError, Stopped, fit_field
from fasthp.errors import Interrupted
from fasthp.fitting.fit import Fit
from fasthp.fitting.observers import Checkpoint, Checkpoints
from fasthp.fitting.settings import Settings
from fasthp.io.inputs import open_data
from fasthp.models.file import serialise
from tests.fitting.test_pinned import healpix, latlon


def gappy_series():
    data = latlon(3).copy()
    data[:, 10:16, 20:30] = np.nan
    return data


def test_a_callback_hears_of_every_stage_in_any_thread():
    events = []
    with ThreadPoolExecutor() as pool:
        pool.submit(fit_field, healpix(8, gap=True), nest=True, upsample=2, callback=events.append).result()
    stages = [stage for stage, _ in groupby(event.stage for event in events)]
    assert stages == ["reading", "starting", "smoothing", "upsampling", "scoring"]
    assert {event.error for event in events} == {None} and events[0].done == events[0].total == 768

    events.clear()
    field = fit_field(latlon(2), grid_rows=19, epochs=2, callback=events.append)
    training = [event for event in events if event.stage == "training" and event.step == 0]
    assert training[-1].done == training[-1].total and training[-1].error == field.summary.pass_errors[-1]
    assert all(0 < event.error < 1 for event in training) and "motion" in {event.stage for event in events}


@pytest.mark.parametrize(
    "settings", [{"nside_grid": 128, "stream": True}, {"nside_grid": 8, "precision": "int8"}], ids=str
)
def test_a_fit_that_is_stopped_while_training_is_usable(settings):
    sky, heard = healpix(256), []

    def from_training_on(event):
        heard.append(event.stage)
        return "training" in heard

    field = fit_field(sky, nest=True, callback=from_training_on, **settings)
    assert heard.count("training") == 1 and heard[-1] == "scoring"
    assert field.summary.fields["MAP"].rmse == pytest.approx(np.std(field.render() - sky), rel=0.02)
    assert field.summary.fields["MAP"].rmse < 0.2 * sky.std()


@pytest.mark.parametrize("stage", ["reading", "starting", "smoothing", "motion", "scoring"])
def test_any_other_stage_can_be_stopped(stage):
    with pytest.raises(Stopped, match=stage):
        fit_field(gappy_series(), callback=lambda event: event.stage == stage)


def test_a_snapshot_is_a_copy_that_leaves_the_fit_alone(sky, tmp_path):
    settings, snapshots = {"nest": True, "preset": "paper", "width": 16, "epochs": 2, "deterministic": True}, []

    def look(event):
        if event.stage == "reading":
            with pytest.raises(InputError, match="no model yet"):
                event.snapshot()
        elif event.stage == "training" and event.note:
            snapshots.append(event.snapshot())

    field = fit_field(sky, callback=look, **settings)
    np.testing.assert_array_equal(field.render(), fit_field(sky, **settings).render())
    np.testing.assert_array_equal(field.render(), snapshots[1].render())
    assert np.std(snapshots[0].render() - sky) > np.std(field.render() - sky)

    data, snapshots = latlon(3), []
    fit_field(
        data, callback=lambda event: event.stage == "reading" and event.step and snapshots.append(event.snapshot())
    )
    np.testing.assert_allclose(snapshots[1].render(), data[:2], atol=1e-4)
    snapshots[1].save(tmp_path / "model")


@pytest.mark.parametrize(
    ("stage", "step", "settings"),
    [
        ("smoothing", 0, {}),
        ("upsampling", 1, {"upsample": 2}),
        ("reading", 2, {}),
        ("training", 1, {"grid_rows": 19, "epochs": 2}),
        ("rounding", 1, {"grid_rows": 19, "epochs": 1, "precision": "int4", "holdout": 0.1}),
        ("scoring", 3, {"precision": "int8"}),
        ("motion", 3, {}),
    ],
)
def test_a_signal_in_any_stage_of_a_series_leaves_a_checkpoint_that_resumes_exactly(stage, step, settings, tmp_path):
    source, path, heard = open_data(gappy_series()), tmp_path / "checkpoint", []

    def fit(observer, checkpoint=None):
        fit = Fit(source, Settings(deterministic=True, **settings), checkpoint=checkpoint)
        with Checkpoints(fit, path) as checkpoints:
            return serialise(fit.run([observer, checkpoints]).contents)

    with pytest.raises(Interrupted, match="--resume"):
        fit(lambda event: (event.stage, event.step) == (stage, step) and signal.raise_signal(signal.SIGTERM))
    saved = path.read_bytes()
    with pytest.raises(Interrupted):  # before it has caught up, the checkpoint holds more than the fit
        fit(lambda event: signal.raise_signal(signal.SIGTERM), Checkpoint.read(path))
    assert path.read_bytes() == saved
    resumed, unbroken = fit(heard.append, Checkpoint.read(path)), fit(lambda event: None)
    assert resumed[1] == unbroken[1] and all(torch.equal(resumed[0][name], unbroken[0][name]) for name in unbroken[0])
    assert all(event.step >= step for event in heard if event.stage in ("starting", "training", "smoothing"))


@pytest.mark.parametrize(("data", "settings"), [(healpix(8), {"epochs": 3}), (np.ones(768), {"nside_grid": 2})])
def test_an_exact_start_is_not_trained(data, settings):
    summary = fit_field(data, nest=True, **settings).summary
    assert (summary.samples, summary.pass_errors) == (0, []) and summary.fields["MAP"].rmse < 1e-5
    assert "samples/s" not in "".join(summary.lines())
