"""Run on the stand-in GPU, by test_gpu_rules.py. Each new kind of fit or of use gets a job in perf/bench_paths.py."""

import gc
import json
import sys
import threading
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import healpy as hp
import numpy as np
import pytest
import torch

from fasthp import EquirectGrid, HealpixGrid, InputError, fit_field
from fasthp.__main__ import main
from fasthp.cli.demo import simulate_sky
from fasthp.fitting import plan
from fasthp.fitting.settings import Settings
from fasthp.io.arrays import array_map
from perf import bench_paths, gpu_suite, harness, trace, workbench
from perf.bench_paths import JOBS
from perf.large_map import Patchwork
from tests.fitting.test_pinned import healpix, latlon
from tests.standin.gpu import card

SYNCS = 150  # at most, for each map of a fit, however many steps it trains or solves for
# Times that. Priors and sizes are searched, a guide has a fit of its own, and readers wait for each block they copy.
MORE_SYNCS = {"gaps": 2, "guide": 3, "size": 2, "variance": 2, "streamed": 1.6}
USE_SYNCS = {bench_paths.after_a_step_as_a_module: 40, bench_paths.draw_and_errors: 2 * SYNCS}


@pytest.fixture(autouse=True)
def fresh_card(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gc.collect()
    card.capacity = 80e9
    card.clear_counts()


def fit(data, **settings):
    return fit_field(data, **({"nest": True} if isinstance(data, np.ndarray) else {}), **settings)


def test_the_standin_catches_mistakes():
    on_device = torch.ones(3, device="cuda")
    for mistake in on_device.numpy, lambda: on_device + torch.ones(3), lambda: torch.ones(3)[on_device.long()]:
        with pytest.raises((RuntimeError, TypeError), match="stand-in"):
            mistake()
    assert float(on_device.sum()) == 3 and card.syncs.total() == 1


@pytest.mark.parametrize("name", JOBS)
def test_every_kind_of_fit(name, monkeypatch):
    monkeypatch.setattr("fasthp.priors.relation.STEPS", 2)
    job = JOBS[name](8)
    field = job.fit("cuda")
    budget = SYNCS * field.info.steps * max(MORE_SYNCS.get(word, 1) for word in name.split())
    assert card.syncs.total() <= budget, card.syncs.most_common(5)
    assert field.summary.backend == "triton" and not card.unordered and not card.pools
    card.clear_counts()
    found = job.use(field)
    assert card.syncs.total() <= USE_SYNCS.get(job.use, 70 if field.info.times else 30), card.syncs.most_common(5)
    figures = job.compare(field, found)
    assert figures["agrees"], figures


@pytest.mark.parametrize("smooth", [False, True])
@pytest.mark.parametrize(
    "make", [partial(HealpixGrid, 4), partial(EquirectGrid, 17, sparse=True)], ids=["dense", "sparse"]
)
def test_grid_modules(make, smooth):
    on_cpu, on_gpu, angles = make(smooth=smooth), make(smooth=smooth).cuda(), 3 * torch.rand(2, 50)
    on_gpu.load_state_dict(on_cpu.state_dict())
    results = []
    for grid in on_cpu, on_gpu:
        theta, phi = angles.to(grid.table.device, copy=True).requires_grad_()
        card.clear_counts()
        features = grid(theta, phi)
        (slope,) = torch.autograd.grad(features.sum(), theta, create_graph=True)
        gradients = torch.autograd.grad(features.square().sum() + slope.square().sum(), (grid.table, theta, phi))
        assert card.syncs.total() <= 4, card.syncs.most_common(5)
        assert gradients[0].is_sparse == grid.sparse
        results.append([features, gradients[0].to_dense(), *gradients[1:]])
    assert all(tensor.is_cuda for tensor in results[1])
    torch.testing.assert_close([tensor.cpu() for tensor in results[1]], results[0], atol=1e-9, rtol=1e-4)


def test_observers_cost_no_sync_unless_they_take_a_snapshot():
    sky, counts, events = healpix(16), [], []
    for callback in None, None, events.append:  # the first also fills the caches of tables
        card.clear_counts()
        thread = threading.Thread(
            target=fit, args=[sky], kwargs={"nside_grid": 8, "epochs": 4, "batch_size": 64, "callback": callback}
        )
        thread.start()
        thread.join()
        counts.append(card.syncs.total())
    assert counts[1] == counts[2] and len(events) > 2 * counts[2] and card.replays > 50
    snapshots = []
    fit(sky, nside_grid=8, callback=lambda event: event.stage == "training" and not snapshots.append(event.snapshot()))
    assert snapshots[0].device.type == "cuda" and np.nanstd(snapshots[0].render() - sky) < 1


def test_the_commands():
    latlon(2).to_netcdf("series.nc")
    hp.write_map("sky.fits", healpix(8, gap=True), nest=True, dtype="f4")
    Path("points.csv").write_text("lon,lat,time\n10,50,4\n")
    for name, steps in ("sky.fits", 1), ("series.nc", 2):
        main(f"fit {name} -o model --overwrite --checkpoint-every 0.3".split())
        for command in (
            "render model -o out.nc --nside 8",
            "query model --points points.csv -o out.csv",
            f"report {name} model -o out.html",
        ):
            card.clear_counts()
            main([*command.split(), "--overwrite"])
            assert 0 < card.syncs.total() <= 60 * steps, (command, card.syncs.most_common(5))


def test_a_batch_runs_in_flat_memory_and_outlives_a_memory_error(monkeypatch, capsys):
    names = [f"{index}.fits" for index in range(4)]
    for index, name in enumerate(names):
        hp.write_map(name, healpix(128 if index == 2 else 8), nest=True, dtype="f4")
    main(["fit", names[0], "--nside-grid=4", "--epochs=1", "-o", "warm"])
    gc.collect()
    held = card.live
    card.capacity = held + 1.5e6
    monkeypatch.setattr(plan, "_free_gpu_memory", lambda _: 80e9)  # as when another process takes the memory
    with pytest.raises(SystemExit, match="2"):
        main(["fit", *names, "--nside-grid=4", "--epochs=1", "-o", "models"])
    assert "skipped 2.fits: ran out of memory" in capsys.readouterr().err
    assert sorted(path.stem for path in Path("models").iterdir()) == ["0", "1", "3"]
    gc.collect()
    assert card.live < held + 1e5 and not card.pools


@pytest.mark.parametrize(
    "settings",
    [
        {"holdout": 0.1},
        {"nside_grid": 64, "epochs": 1},
        {"upsample": 2},
        {"preset": "paper", "epochs": 1, "depth": 3},
        {"model": "siren", "steps": 1, "width": 32},
    ],
    ids=str,
)
def test_the_plan_asks_for_about_what_a_fit_takes(settings):
    sky, held = simulate_sky(128, 0), card.live
    fit(sky, **settings).render()
    used = card.peak - held
    card.capacity = card.live + used
    with pytest.raises(InputError, match="free GPU memory"):
        plan.make_plan(array_map(sky, nest=True), Settings(**settings))
    card.capacity = card.live + 5 * used
    assert plan.make_plan(array_map(sky, nest=True), Settings(**settings)).windows == 1


def test_small_cards_are_enough():
    card.capacity = 0.3e9
    assert plan.make_plan(array_map(healpix(32), nest=True), Settings(model="siren")).windows == 1
    card.capacity = 8e9
    paper = plan.make_plan(Patchwork(2048), Settings(preset="paper", nside_grid=1024, batch_size=1 << 19)).method
    activations = 2 * 2 * 256 * paper.architecture.batch_size(paper.device)
    assert activations < 1.2e9


def test_the_main_job(data_dir):
    main(["fit", str(data_dir / "healpix/planck_smica_nside128.fits"), "--nside-grid", "64", "--json", "run.json"])
    summary = json.loads(Path("run.json").read_text())
    (score,) = summary["fields"].values()
    assert summary["backend"] == "triton" and score["rmse"] < 13
    assert card.syncs.total() <= SYNCS, card.syncs.most_common(5)


def test_the_gpu_suites_stages(tmp_path, monkeypatch):
    """In this process, which has the kernels loaded. `python -m perf.gpu_suite --toy` also runs the commands."""
    monkeypatch.setattr(workbench, "MAPS", tmp_path)
    monkeypatch.setattr(harness, "SHORTEST_ROUND", 0)
    monkeypatch.setattr(bench_paths, "JOBS", {"totals": JOBS["totals"]})
    monkeypatch.setattr(bench_paths, "galactic_cut", lambda values: values)  # the jobs fill gaps
    monkeypatch.setitem(trace.CASES, "streamed", {"stream": True, "epochs": 1})
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setitem(sys.modules, "tinycudann", SimpleNamespace(NetworkWithInputEncoding=a_peers_network))
    stages = {name: gpu_suite.TIMED[name] for name in ("steps", "streaming", "sampling", "paths", "peer", "sweep")}
    for name, stage in stages.items():
        flags = ["--most=2", "--only", "spline", "laplacian", "scatter"] if name == "sweep" else stage.flags
        flags = [*flags, f"--traces={tmp_path}"] if stage.module == "trace" else flags
        monkeypatch.setattr(sys, "argv", ["", "--nside=16", f"--output={name}.json", *flags])
        with suppress(SystemExit):
            import_module(f"perf.{stage.module}").main()
    for name in stages:
        rows = json.loads(Path(f"{name}.json").read_text())["rows"]
        assert rows and [row for row in rows if "error" in row] == []
    said = gpu_suite.verdicts(Path().glob("*.json"))
    assert [line for line in said if "not measured" in line and not line.startswith("main command")] == []


def a_peers_network(inputs, outputs, encoding, network):
    return torch.nn.Linear(inputs, outputs, device="cuda")
