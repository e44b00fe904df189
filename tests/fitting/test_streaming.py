"""Streaming, determinism and resuming."""

import json
import re
import signal
from dataclasses import replace

import numpy as np
import pytest
import torch

from fasthp import InputError, fit_field
from fasthp.cli.demo import simulate_sky
from fasthp.errors import Interrupted, parse_size
from fasthp.fitting.feed import Feed
from fasthp.fitting.fit import Fit
from fasthp.fitting.observers import Checkpoint, Checkpoints
from fasthp.fitting.settings import Settings
from fasthp.fitting.step import Step
from fasthp.io.arrays import array_map
from fasthp.io.writers import write_map
from fasthp.ops.backend import resolve_device
from perf.bench_files import run_command
from perf.large_map import Patchwork


@pytest.fixture(scope="module")
def three_blocks():
    return simulate_sky(256, 1)


def test_each_round_delivers_every_tile_once(device):
    values = np.arange(12 * 512**2, dtype="f4")
    source, orders = array_map(np.stack([values, -values]), nest=True), []
    with Feed(source, resolve_device(device), windows=5, threads=3, seed=0) as feed:
        for index in range(10):
            tiles = feed.store.part(*feed.window(index))
            pixels = tiles.ids[:, None] * 256 + torch.arange(256, device=device)
            assert torch.equal(tiles.values, torch.stack([pixels, -pixels]).float())
            orders += tiles.ids.tolist()
    first, second = orders[: len(source.tiles)], orders[len(source.tiles) :]
    assert first != second and sorted(first) == sorted(second) == source.tiles.tolist()


@pytest.mark.parametrize("nside_grid", [128, 256])
def test_streaming_reaches_the_resident_error(three_blocks, device, nside_grid):
    resident, streamed = (
        fit_field(three_blocks, nest=True, nside_grid=nside_grid, stream=stream, device=device)
        for stream in (False, True)
    )
    assert streamed.summary.streamed and not resident.summary.streamed
    errors = [np.sqrt(np.mean((field.render() - three_blocks) ** 2)) for field in (resident, streamed)]
    assert errors[1] < max(1.02 * errors[0], 1e-4 * three_blocks.std())
    assert streamed.summary.fields["MAP"].rmse == pytest.approx(errors[1], rel=1e-3, abs=1e-3)


@pytest.mark.parametrize(
    ("preset", "stream", "stop_after"), [(None, False, 60), (None, True, 32), (None, True, 70), ("paper", False, 50)]
)
def test_a_resumed_run_equals_an_unbroken_one(
    three_blocks, sky, device, tmp_path, monkeypatch, preset, stream, stop_after
):
    source = array_map(three_blocks if stream else sky, nest=True)
    settings = Settings(preset=preset, nside_grid=source.info.nside // 2, epochs=2, width=32, deterministic=True)

    def fit(settings=settings, source=source, resume=False):
        settings = replace(settings, device=device, stream=stream and not resume)
        fit = Fit(source, settings, checkpoint=Checkpoint.read(tmp_path / "c") if resume else None)
        with Checkpoints(fit, tmp_path / "c") as checkpoints:
            return fit.run([checkpoints]).model

    unbroken, steps, step = fit(), [], Step.__call__

    def counted(*arguments):
        steps.append(step(*arguments))
        if len(steps) == stop_after:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Step, "__call__", counted)
    with pytest.raises(Interrupted):
        fit()
    assert len(steps) == stop_after
    with pytest.raises(InputError, match="differs in seed"):
        fit(Settings(**vars(settings) | {"seed": 1}), resume=True)
    with pytest.raises(InputError, match="differs in data"):
        fit(source=array_map((three_blocks if stream else sky)[::-1], nest=True), resume=True)
    resumed = fit(resume=True)
    assert torch.equal(resumed.table, unbroken.table) and torch.equal(resumed.weights, unbroken.weights)


def test_a_fit_stays_under_the_least_memory_that_it_asks_for(tmp_path):
    store, model = tmp_path / "map.zarr", tmp_path / "model"
    write_map(Patchwork(1024), store)
    flags = "fit", store, "-o", model, "--nside-grid=512", "--epochs=1", "--device=cpu", "--json", tmp_path / "json"
    with pytest.raises(RuntimeError, match="raise --max-memory") as refusal:
        run_command(None, *flags, "--max-memory=100MB")
    limit = parse_size(re.search(r"needs (.*?) of memory", str(refusal.value))[1]) + 10**7
    used = json.loads(run_command(None, *flags, f"--max-memory={limit}")[1].splitlines()[-1])
    assert used["host_gb"] * 1e9 < limit and json.loads((tmp_path / "json").read_text())["streamed"]


def test_sizes():
    sizes = [parse_size(size) for size in ("2GB", "1.5 GiB", "800m", 4096, 2e9)]
    assert sizes == [2 * 10**9, 3 << 29, 8 * 10**8, 4096, 2 * 10**9]
