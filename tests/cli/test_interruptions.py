"""Commands that are killed, that run out of disk, or that meet a corrupt shard."""

import multiprocessing
import os
import resource
import signal
import sys
import time
from pathlib import Path

import healpy as hp
import numpy as np
import pytest

from fasthp import InputError, load_field
from fasthp.__main__ import main
from fasthp.cli.demo import simulate_sky
from fasthp.io.inputs import open_map
from tests.helpers import to_array

# Each command's output, and how to make an earlier version of it and a later one.
CASES = {
    "fit": ("out.model", "fit {}.fits -o out.model --nside-grid 32 --epochs 2 --checkpoint-every 0.05 --deterministic"),
    "render": ("out.fits", "render {}.model -o out.fits --nside 256"),
    "render to Zarr": ("out.zarr", "render {}.model -o out.zarr --nside 256"),
    "convert": ("out.zarr", "convert {}.fits out.zarr"),
}
PROCESSES = multiprocessing.get_context("forkserver")  # a fork with the imports done starts in milliseconds
PROCESSES.set_forkserver_preload(
    ["fasthp.fitting.fit", "fasthp.io.zarr.conversion", "fasthp.io.fits.fits_map", "healpy", "numba"]
)


def child(folder, command, ready, largest_file):
    os.chdir(folder)
    main(["render", "old.model", "-o", "warm.fits", "--nside", "1", "--overwrite"])  # loads the compiled kernels
    sys.stderr = Path("stderr").open("w", buffering=1)  # noqa: SIM115
    if largest_file:  # writes then fail as on a full disk
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
    ready.set()
    main(command.split())


def start(command, largest_file=None):
    ready = PROCESSES.Event()
    process = PROCESSES.Process(target=child, args=(Path.cwd(), command, ready, largest_file))
    process.start()
    assert ready.wait(120)
    return process


def finish(process):
    process.join(120)
    return process.exitcode


def contents(path):
    path = Path(path)
    return load_field(path).render() if path.suffix == ".model" else to_array(open_map(path), nest=True)


@pytest.fixture(autouse=True)
def two_maps(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(("old", "new")):
        hp.write_map(f"{name}.fits", simulate_sky(128, seed), dtype="f4")
        main(f"fit {name}.fits -o {name}.model --nside-grid 8 --epochs 1".split())


@pytest.mark.parametrize("case", CASES)
def test_a_kill_leaves_the_old_output_or_the_new(case):
    output, command = CASES[case]
    process, began = start(command.format("new")), time.monotonic()
    assert finish(process) == 0
    duration, new = time.monotonic() - began, contents(output)
    main(f"{command.format('old')} --overwrite".split())
    old, interrupted = contents(output), 0
    for delay in np.random.default_rng(0).uniform(0, duration, 6):
        process = start(f"{command.format('new')} --overwrite")
        time.sleep(delay)
        process.kill()
        interrupted += finish(process) == -signal.SIGKILL
        if np.array_equal(contents(output), new):
            main(f"{command.format('old')} --overwrite".split())
        np.testing.assert_array_equal(contents(output), old)
    assert interrupted
    main(f"{command.format('new')} --overwrite{' --resume' * (case == 'fit')}".split())
    np.testing.assert_array_equal(contents(output), new)


@pytest.mark.parametrize("case", CASES)
def test_a_full_disk_loses_nothing(case, tmp_path):
    output, command = CASES[case]
    main(command.format("old").split())
    old = contents(output)
    assert finish(start(f"{command.format('new')} --overwrite", largest_file=100_000)) == 2
    assert "too large" in (tmp_path / "stderr").read_text().splitlines()[-1]
    np.testing.assert_array_equal(contents(output), old)
    assert not list(tmp_path.glob(".*"))
    main(f"{command.format('new')} --overwrite".split())
    assert not np.array_equal(contents(output), old)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_stop_signal_leaves_a_checkpoint_to_resume(stop, tmp_path, capsys):
    command = "fit new.fits --nside-grid 64 --epochs 20 --deterministic -o"
    process = start(f"{command} out.model")
    while "pass 1" not in (tmp_path / "stderr").read_text() and process.is_alive():
        time.sleep(0.005)
    os.kill(process.pid, stop)
    assert finish(process) == 128 + stop and "--resume" in (tmp_path / "stderr").read_text()
    with pytest.raises(SystemExit, match="2"):
        main(f"{command} out.model".split())
    assert "unfinished fit" in capsys.readouterr().err
    main(f"{command} out.model --resume".split())
    main(f"{command} unbroken.model".split())
    assert (tmp_path / "out.model").read_bytes() == (tmp_path / "unbroken.model").read_bytes()
    assert not (tmp_path / "out.model.checkpoint").exists()


@pytest.mark.parametrize("flags", ["", "--stream"])
def test_a_corrupt_shard_is_named(flags, tmp_path, capsys):
    hp.write_map("large.fits", np.random.default_rng(0).standard_normal(12 * 512**2), nest=True, dtype="f4")
    main(["convert", "large.fits", "large.zarr"])
    (shard,) = tmp_path.glob("large.zarr/T*/c/2")
    shard.write_bytes(shard.read_bytes()[:5000] + b"damage" + shard.read_bytes()[5006:])
    with pytest.raises(SystemExit, match="2"):
        main(f"fit large.zarr {flags}".split())
    assert "/c/2 is corrupt" in capsys.readouterr().err
    with pytest.raises(InputError):
        load_field("large.safetensors")
