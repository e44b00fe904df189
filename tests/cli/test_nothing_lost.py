"""Commands that race for an output, are stopped, lose their streams or run out of memory; and what outputs record."""

import errno
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import healpy as hp
import numpy as np
import psutil
import pytest
import xarray as xr
from astropy.io import fits
from zarr.storage import LocalStore

from fasthp import InputError, __version__, compress_map, fit_field, load_field
from fasthp.__main__ import main
from fasthp.errors import explaining_memory_errors
from fasthp.io import files
from fasthp.report import writing

SKY = np.sin(np.arange(768.0))


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    hp.write_map(folder / "a.fits", SKY, nest=True, dtype="f4", extra_header=[("HISTORY", "observed")])
    axes = {"lat": [-30.0, 0, 30], "lon": [0.0, 90, 180, 270]}
    grid = xr.Dataset({"t": xr.DataArray(SKY[:12].reshape(3, 4), axes)}, attrs={"history": "2001: 100% {µ}\n"})
    fit_field(folder / "a.fits", device="cpu").save(folder / "a.model")
    compress_map(folder / "a.fits", folder / "a.fhz")
    compress_map(grid, folder / "grid.fhz")
    (folder / "a.csv").write_text("lon,lat\n1,2\n")
    return folder


@pytest.fixture(autouse=True)
def among_inputs(inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").symlink_to(inputs)
    monkeypatch.setattr(writing, "render_page", lambda *_: "a page")


def rival_writes(monkeypatch, name):
    """Let another run finish `name` while this one is at work."""
    choose = files._unused_sibling
    mark = Path(name, "zarr.json") if name.endswith(".zarr") else Path(name)

    def choose_late(target):
        if target.name == Path(name).name:
            mark.parent.mkdir(exist_ok=True)
            mark.write_text("theirs")
        return choose(target)

    monkeypatch.setattr(files, "_unused_sibling", choose_late)
    return mark


@pytest.mark.parametrize(
    "command",
    [
        "fit in/a.fits -o out.model",
        "fit in/a.fits --json out.json",
        "render in/a.model -o out.fits.gz",
        "render in/a.model -o out.zarr",
        "query in/a.model --points in/a.csv -o out.csv",
        "compress in/a.fits -o out.fhz",
        "decompress in/a.fhz -o out.nc",
        "convert in/a.fits out.zarr",
        "report in/a.fits in/a.fhz -o out.html",
        "report in/a.fits in/a.fhz -o page.html --json out.json",
    ],
)
def test_the_loser_of_a_race_replaces_nothing_and_keeps_its_result(command, monkeypatch, capsys):
    name = command.split()[-1]
    theirs = rival_writes(monkeypatch, name)
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    (kept,) = Path().glob(f"kept-*-{name}")
    assert kept.name in capsys.readouterr().err.splitlines()[-1]
    assert theirs.read_text() == "theirs" and files.size_on_disk(kept) and not list(Path().glob(".*"))
    main([*command.split(), "--overwrite"])
    assert theirs.read_bytes() != b"theirs"


def test_a_race_in_a_folder_that_the_fit_makes(monkeypatch):
    Path("b.fits").symlink_to("in/a.fits")
    theirs = rival_writes(monkeypatch, "new/a.safetensors")
    with pytest.raises(SystemExit, match="2"):
        main(["fit", "in/a.fits", "b.fits", "-o", "new"])
    assert theirs.read_text() == "theirs" and load_field("new/b.safetensors").info.nside == 8


@pytest.mark.parametrize("links", [True, False])
def test_python_calls_keep_their_word_in_a_race(links, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "no links on this disk")

    if not links:
        monkeypatch.setattr(Path, "hardlink_to", refuse)
    compress_map("in/a.fits", "first.fhz")
    theirs = rival_writes(monkeypatch, "out")
    with pytest.raises(InputError, match="not replaced"):
        compress_map("in/a.fits", "out")
    assert next(Path().glob("kept-*")).read_bytes() == Path("first.fhz").read_bytes() and theirs.read_text() == "theirs"
    load_field("in/a.model").save("out")
    assert load_field("out").info.nside == 8


@pytest.mark.parametrize(
    "url", ["file://{}/a.zarr", "local://{}/a.zarr/", "simplecache::file://a.zarr", "file://~/a.zarr"]
)
def test_an_input_given_as_a_url_is_not_replaced(url, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    main(["convert", "in/a.fits", "a.zarr"])
    with pytest.raises(SystemExit, match="2"):
        main(["convert", url.format(tmp_path), "a.zarr", "--overwrite"])
    assert "would change the input" in capsys.readouterr().err


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("command", ["convert in/a.fits out.zarr", "decompress in/grid.fhz -o out.zarr"])
def test_a_signal_during_any_write_leaves_no_store(command, stop, monkeypatch):
    write, countdown, written = LocalStore.set, [0], threading.Event()

    async def write_late(*arguments):
        countdown[0] -= 1
        if countdown[0]:
            return await write(*arguments)
        signal.pthread_kill(threading.main_thread().ident, stop)
        time.sleep(0.03)  # long enough for a clean-up that does not wait
        await write(*arguments)
        written.set()

    monkeypatch.setattr(LocalStore, "set", write_late)
    main(command.replace("out", "in_full").split())
    for number in range(1, 1 - countdown[0]):
        countdown[0] = number
        written.clear()
        with pytest.raises(SystemExit, match=str(128 + stop)):
            main(command.split())
        assert written.wait(10) and sorted(path.name for path in Path().iterdir()) == ["in", "in_full.zarr"]
    assert number > 5


@pytest.mark.parametrize("closed", ["from the start", "by the reader"])
def test_closed_streams_do_not_fail_a_command(closed):
    reader, writer = os.pipe()
    os.close(reader)
    shell = f'"$0" -m fasthp convert in/a.fits a.zarr {">&- 2>&-" * (closed == "from the start")}'
    status = subprocess.call(["sh", "-c", shell, sys.executable], stdout=writer, stderr=writer)
    os.close(writer)
    assert status == 0
    np.testing.assert_array_equal(xr.load_dataset("a.zarr")["T"], SKY.astype("f4"))


def test_a_fit_past_the_limit_of_address_space_is_refused_before_it_allocates(capsys):
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 10**9, before[1]))
    try:
        with pytest.raises(SystemExit, match="2"):
            main(["fit", "in/a.fits", "--nside-grid", "2048", "--device", "cpu"])
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    assert "this fit needs" in capsys.readouterr().err


@pytest.mark.parametrize(
    "failure",
    [
        MemoryError(),
        RuntimeError("can't start new thread"),
        ImportError("x.so: failed to map segment from shared object"),
    ],
)
def test_a_lack_of_memory_is_not_blamed_on_the_file(failure):
    with pytest.raises(InputError, match="ran out of memory"), explaining_memory_errors():
        raise InputError("the file is damaged") from failure
    with pytest.raises(ImportError), explaining_memory_errors():
        raise ImportError("no module named x")


@pytest.mark.parametrize("command", ["render in/a.model", "decompress in/a.fhz"])
def test_outputs_name_the_command_and_repeat(command):
    line = f"fasthp {__version__} {command.split()[0]}"
    for name in "a.fits", "again.fits", "a.nc", "a.zarr":
        main([*command.split(), "-o", name])
    assert list(fits.getheader("a.fits", 1)["HISTORY"]) == ["observed", line]
    assert Path("a.fits").read_bytes() == Path("again.fits").read_bytes()
    assert xr.load_dataset("a.nc").history == xr.load_dataset("a.zarr").history == line


@pytest.mark.parametrize("name", ["a.nc", "a.zarr"])
def test_history_follows_the_users_own(name):
    main(["decompress", "in/grid.fhz", "-o", name])
    assert xr.load_dataset(name).history == f"2001: 100% {{µ}}\nfasthp {__version__} decompress"


def test_a_converted_store_has_a_history_and_still_verifies():
    main(["convert", "in/a.fits", "a.zarr", "--verify"])
    assert xr.load_dataset("a.zarr").history == f"fasthp {__version__} convert"
