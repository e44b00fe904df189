"""What the app refuses, and that it loses nothing by it."""

import os
import signal
import socket
import webbrowser

import healpy as hp
import pytest

from fasthp.cli import app as command
from tests.app.conftest import Client, write_small_sky

ROUTES = ("/", None), ("/assets/app.js", None), ("/state", None), ("/saved", None), ("/frame", ""), ("/do/stop", "{}")


def test_every_route_wants_the_token_and_the_apps_own_host_and_origin(app):
    port = app.address.port
    assert app.address.hostname == "127.0.0.1"
    assert app.request("/", Host=f"localhost:{port}", Origin=f"http://localhost:{port}").status == 200
    for path, body in ROUTES:
        for wrong in (
            {"query": ""},
            {"query": app.address.query[:-1]},
            {"query": "token=%ff%00"},
            {"Host": f"elsewhere.invalid:{port}"},
            {"Origin": "http://elsewhere.invalid"},
            {"Origin": "http://127.0.0.1"},
            {"Origin": "null"},
        ):
            assert app.request(path, body, **wrong).status == 403, (path, wrong)
    for path, body in ("/assets/server.py", None), ("/assets/..%2Fserver.py", None), ("/do/_demo", "{}"):
        assert app.request(path, body).status == 404


def test_nothing_outside_the_folder_is_read_or_written(app, folder):
    outside = folder.parent / "outside.fits"
    for path in outside, folder / "inside.fits":
        write_small_sky(path)
    (folder / "link.fits").symlink_to(outside)
    (folder / "up").symlink_to(folder.parent)
    (folder / "store.zarr").mkdir()
    (folder / "store.zarr/zarr.json").symlink_to(outside)
    for name in "../outside.fits", str(outside), "link.fits", "up/outside.fits", "store.zarr":
        assert "outside the folder" in app.ask("open", file=name)["error"]
        assert "outside the folder" in app.ask("open", mask_file=name)["error"]
    assert "no column" in app.ask("open", mask=str(outside))["error"]
    assert "no file" in app.ask("open", file=app.url)["error"]
    assert "no setting" in app.ask("start", form={"variance": str(outside)})["error"]
    assert "outside the folder" in app.ask("browse", name="..")["error"]
    assert [entry["name"] for entry in app.ask("browse", name="")["reply"]["entries"]] == ["inside.fits", "store.zarr"]
    for name in "../new.fits", "up/new.fits", "link.fits":
        assert "outside the folder" in app.ask("export", kind="demo", name=name, replace=True)["error"]
    assert not (folder.parent / "new.fits").exists()
    assert app.request("/saved", query=f"{app.address.query}&name=inside.fits").status == 404


def test_a_file_is_replaced_only_when_asked_and_an_input_never(app, folder):
    (folder / "sky.fits").write_text("mine")
    assert app.ask("export", kind="demo", name="sky.fits")["exists"] and (folder / "sky.fits").read_text() == "mine"
    app.do("export", kind="demo", name="sky.fits", replace=True)
    app.do("open", file="sky.fits")
    assert "input" in app.ask("export", kind="demo", name="sky.fits", replace=True)["error"]
    assert "must end in .fits" in app.ask("export", kind="demo", name=".profile")["error"]


def test_a_bad_file_or_setting_gets_a_message_and_loses_no_run(app, folder):
    app.do("start", form={})
    before = app.finished()
    for name in "text.fits", "text.nc", "text.safetensors", "text.fhz":
        (folder / name).write_text("no map")
    bad = [("open", {"file": path.name}) for path in folder.iterdir()]
    bad += [("start", {"form": form}) for form in ({"epochs": "many"}, {"holdout": 2}, {"model": "none"})]
    bad += [("plan", {"form": {"max_size": "1B"}}), ("show", {"run": 9}), ("open", {"field": 9})]
    for action, parts in bad:
        answer = app.ask(action, **parts)
        assert "fasthp failed" not in answer["error"] and str(folder) not in answer["error"]
        assert answer["state"] == before
    assert app.frame([0], [0], "Result", step=3) == "the map has no such time or level"


def test_an_unstated_ordering_is_asked_for(app, folder, sky):
    from astropy.io import fits

    hp.write_map("plain.fits", sky, nest=True)
    fits.delval("plain.fits", "ORDERING", ext=1)
    choice = app.do("open", file="plain.fits")["unordered"]
    assert app.do("open", **choice | {"nest": True})["unordered"] is None
    assert app.frame([10], [20], "Original") == sky[hp.ang2pix(32, 10, 20, nest=True, lonlat=True)]


def test_the_command_prints_its_url_first_and_ends_at_ctrl_c(folder, monkeypatch, capsys):
    pytest.importorskip("aiohttp")
    opened = []

    def visit(url):
        try:
            opened.append((url, Client(url).request("/").status))
        finally:
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(webbrowser, "open", visit)
    write_small_sky("sky.fits")
    command.main(["sky.fits"])
    said = capsys.readouterr()
    assert opened == [(said.out.splitlines()[0], 200)] and not said.err
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments in ["absent.fits"], ["sky.fits", "--port", str(taken.getsockname()[1])]:
            with pytest.raises(SystemExit, match="2"):
                command.main(arguments)
            assert len(capsys.readouterr().err.splitlines()) == 1
