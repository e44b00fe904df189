"""Run on the stand-in GPU, by test_gpu_rules.py. Each new kind of fit or of output gets a case here."""

import gc
import json
import threading
from pathlib import Path

import healpy as hp
import numpy as np
import pytest
import torch
import xarray as xr

from fasthp import InputError, fit_field, load_field
from fasthp.__main__ import main
from fasthp.cli.demo import simulate_sky
from fasthp.fitting import plan
from fasthp.fitting.settings import Settings
from fasthp.io.arrays import array_map
from perf.large_map import Patchwork
from tests.fitting.test_pinned import CASES, healpix, latlon
from tests.standin.gpu import card


def winds():
    return xr.Dataset({"u10": latlon(), "v10": 2 - latlon()})


def showers():
    rain = np.maximum(healpix(16), 0)
    rain[100] = 1e9
    return rain


KINDS = CASES | {
    "zeros and an outlier": (showers, {"nside_grid": 8, "epochs": 1}),
    "totals": (lambda: healpix(16) ** 2, {"extensive": True}),
    "classes": (lambda: latlon().round().assign_attrs(flag_values=[0]), {}),
    "angles": (lambda: (latlon() * 30 % 360).assign_attrs(standard_name="wind_from_direction", units="degree"), {}),
    "sources": (lambda: np.exp(healpix(16)), {"upsample": 2}),
    "pair": (winds, {"field": ["u10", "v10"], "holdout": 0.1}),
    "shared features": (
        lambda: winds().assign(warm=latlon() ** 2, wet=latlon().where(latlon() > 0)),
        {"field": "all", "max_size": "12KB"},
    ),
    "float16": (lambda: healpix(16), {"precision": "float16"}),
    "healpix grid on a lattice": (latlon, {"model": "healpix", "epochs": 1}),
    "streamed, to the end": (
        lambda: simulate_sky(256, 0) / 50,
        {"nside_grid": 8, "stream": True, "deterministic": False},
    ),
    **{
        name: (lambda: healpix(4), {"model": name, "steps": 3})
        for name in ("fourier", "positional", "harmonics", "wire")
    },
}
SYNCS = 150  # at most, for each map of a fit, however many steps it trains or solves for
SMOOTHING_SYNCS = 150
READERS_SYNCS = 90  # a background thread waits for each block that it copies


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


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_fit(kind):
    make, settings = KINDS[kind]
    data, settings = make(), {"deterministic": True} | settings
    field = fit(data, **settings)
    smooths = "holdout" in settings or "upsample" in settings or kind in ("stations", "coarser grid")
    budget = SYNCS + SMOOTHING_SYNCS * smooths + READERS_SYNCS * ("stream" in settings)
    assert card.syncs.total() <= field.info.steps * budget, card.syncs.most_common(5)
    assert field.summary.backend == "triton" and not card.unordered and not card.pools

    field.save("model")
    on_cpu, when = load_field("model", "cpu"), {"time": 4.0} if field.info.times else {}
    lon, lat = np.random.default_rng(0).uniform((0, 20), (40, 50), (50, 2)).T
    card.clear_counts()
    sampled, rendered = field.sample(lon=lon, lat=lat, **when), field.render(nside=4, fill_gaps=True, **when)
    assert card.syncs.total() <= (60 if when else 25), card.syncs.most_common(5)
    np.testing.assert_allclose(sampled, on_cpu.sample(lon=lon, lat=lat, **when), atol=0.03)
    np.testing.assert_allclose(rendered, on_cpu.render(nside=4, fill_gaps=True, **when), atol=0.03)
    for found, expected in zip(
        field.summary.fields.values(), fit(data, device="cpu", **settings).summary.fields.values(), strict=True
    ):
        assert found.rmse == pytest.approx(expected.rmse, rel=0.3, abs=1e-4)


def test_observers_cost_no_sync_unless_they_take_a_snapshot():
    sky, counts, events = healpix(32, gap=True), [], []
    for callback in None, None, events.append:  # the first also fills the caches of tables
        card.clear_counts()
        thread = threading.Thread(target=fit, args=[sky], kwargs={"nside_grid": 16, "epochs": 2, "callback": callback})
        thread.start()
        thread.join()
        counts.append(card.syncs.total())
    assert counts[1] == counts[2] and len(events) > 2 * counts[2] and card.replays > 50
    snapshots = []
    fit(sky, nside_grid=16, callback=lambda event: event.stage == "training" and not snapshots.append(event.snapshot()))
    assert snapshots[0].device.type == "cuda" and np.nanstd(snapshots[0].render() - sky) < 1


def test_the_commands():
    latlon(3).to_netcdf("series.nc")
    hp.write_map("sky.fits", healpix(16, gap=True), nest=True, dtype="f4")
    Path("points.csv").write_text("lon,lat,time\n10,50,4\n")
    for name in "sky.fits", "series.nc":
        main(f"fit {name} -o model --overwrite --checkpoint-every 0.3".split())
        for command in (
            "render model -o out.nc --nside 8",
            "query model --points points.csv -o out.csv",
            f"report {name} model -o out.html",
        ):
            card.clear_counts()
            main([*command.split(), "--overwrite"])
            assert 0 < card.syncs.total() <= 60, (command, card.syncs.most_common(5))


def test_a_batch_runs_in_flat_memory_and_outlives_a_memory_error(monkeypatch, capsys):
    names = [f"{index}.fits" for index in range(5)]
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
    assert sorted(path.stem for path in Path("models").iterdir()) == ["0", "1", "3", "4"]
    gc.collect()
    assert card.live < held + 1e5 and not card.pools


@pytest.mark.parametrize(
    "settings",
    [
        {"holdout": 0.1},
        {"nside_grid": 64, "epochs": 1},
        {"upsample": 2},
        {"preset": "paper", "epochs": 1},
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
