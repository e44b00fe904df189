"""The commands, as users run them."""

import functools
import http.server
import json
import shutil
import subprocess
import sys
import threading

import healpy as hp
import numpy as np
import pytest
import xarray as xr
from astropy.io import fits

from fasthp import load_field
from fasthp.__main__ import COMMANDS, main
from fasthp.io.inputs import open_map
from tests.helpers import to_array


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def sky_file(sky):
    """Write a RING file with a gap, a second column and a mask, and return its first column."""
    values = hp.reorder(sky, n2r=True)
    values[100:900] = hp.UNSEEN
    columns = {"column_names": ["I_STOKES", "Q_STOKES", "TMASK"], "column_units": ["uK", "uK", ""]}
    hp.write_map(
        "sky.fits", [values, values[::-1], 1.0 * (np.arange(len(sky)) < 9000)], dtype=np.float32, coord="G", **columns
    )
    return values


def run(command):
    main(command.split())


def refusal(command, capsys):
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        run(command)
    message = capsys.readouterr().err
    assert stop.value.code == 2 and message.count("\n") == 1
    return message


def test_fit_render_and_info(sky_file, capsys, tmp_path):
    run("fit sky.fits --json run.json --holdout 0.1 --nside-grid 16")
    said, summary = capsys.readouterr().out, json.loads((tmp_path / "run.json").read_text())
    score = summary["fields"]["I_STOKES"]
    assert f"RMSE {score['rmse']:.4g} uK" in said and f"{summary['backend']} back end" in said and "samples/s" in said
    assert summary["model_bytes"] == (tmp_path / "sky.safetensors").stat().st_size
    assert summary["parameters"] == 2 * 3072 + 13 * 64 + 65 * 64 + 65
    assert score["missing_pixels"] == 800 and score["rmse"] < score["holdout_rmse"] and score["baseline_rmse"] > 0

    run("render sky.safetensors -o out.fits")
    rendered, header = hp.read_map("out.fits", nest=None, h=True)
    assert {("ORDERING", "RING"), ("COORDSYS", "G"), ("TUNIT1", "uK"), ("TTYPE1", "I_STOKES")} <= set(header)
    np.testing.assert_array_equal(hp.mask_bad(rendered), hp.mask_bad(sky_file))
    assert np.std((rendered - sky_file)[hp.mask_good(sky_file)]) < 1.2 * score["rmse"]

    run("render sky.safetensors -o out.zarr --nside 64 --fill-gaps")
    expected = load_field("sky.safetensors").render(64, nest=True, fill_gaps=True)
    np.testing.assert_array_equal(xr.open_zarr("out.zarr")["I_STOKES"], expected)
    hp.write_map("nested.fits", np.zeros(768), nest=True, coord="G", dtype=np.float32)
    run("render sky.safetensors -o like.fits --like nested.fits")
    assert (fits.getval("like.fits", "ORDERING", 1), fits.getval("like.fits", "NSIDE", 1)) == ("NESTED", 8)
    run("render sky.safetensors -o out.png")
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")

    run("info sky.safetensors")
    assert "I_STOKES: 11,488 of 12,288 pixels, unit uK" in capsys.readouterr().out


def test_fields_masks_and_a_converted_store_give_the_same_model(sky_file, tmp_path):
    run("convert sky.fits sky.zarr")
    for name in "fits", "zarr":
        run(f"fit sky.{name} -o {name}.model --field q_stokes 0 --mask TMASK --deterministic")
    assert (tmp_path / "fits.model").read_bytes() == (tmp_path / "zarr.model").read_bytes()
    expected = np.stack([sky_file[::-1], sky_file])
    expected[hp.mask_bad(expected) | (np.arange(len(sky_file)) >= 9000)] = np.nan
    np.testing.assert_allclose(load_field("zarr.model").render(), expected, atol=0.01)


def test_demo(tmp_path):
    run("fit --demo --json demo.json")
    assert json.loads((tmp_path / "demo.json").read_text())["fields"]["temperature"]["rmse"] < 20
    assert (tmp_path / "fasthp_demo.png").stat().st_size > 100_000


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("fit", "give the maps"),
        ("fit absent.fits", "No such file"),
        ("fit short.fits", "truncated"),
        ("fit text.fits", "neither a FITS"),
        ("fit image.fits", "HEALPix"),
        ("fit sky.fits --field U", "Q_STOKES"),
        ("fit sky.fits --nside-grid 1000", "power of two"),
        ("fit sky.fits --nside-grid many", "invalid int"),
        ("fit sky.fits --nside-grid 8192 --max-memory 2GB", "--nside-grid"),
        ("fit sky.fits -o sky.fits --overwrite", "change the input"),
        ("fit sky.fits -o text.fits", "--overwrite"),
        ("fit sky.fits -o same --json same", "rename one"),
        ("fit sky.fits -o nowhere/model", "does not exist"),
        ("fit sky.fits ./sky.fits -o models", "rename one"),
        ("fit sky.fits --lr 1e30 --preset paper --width 16", "--lr"),
        ("render sky.fits -o out.fits", "not a fasthp model"),
        ("render absent -o out.fits", "no such model"),
        ("render absent -o out.txt", "which format"),
        ("info text.fits", "neither a FITS"),
    ],
)
def test_mistakes_get_one_line_and_leave_nothing(sky_file, tmp_path, capsys, command, cause):
    (tmp_path / "short.fits").write_bytes((tmp_path / "sky.fits").read_bytes()[:50_000])
    (tmp_path / "text.fits").write_text("not a map")
    fits.writeto("image.fits", np.ones((4, 4)))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        run(command)
    (message,) = [line for line in capsys.readouterr().err.splitlines() if not line.startswith("training:")]
    assert stop.value.code == 2 and cause in message
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_like_refuses_another_frame(sky_file, capsys):
    run("fit sky.fits --nside-grid 4")
    hp.write_map("other.fits", np.zeros(768), coord="C", dtype=np.float32)
    assert "coordinates" in refusal("render sky.safetensors -o out.fits --like other.fits", capsys)


def test_one_bad_file_does_not_lose_the_others(sky_file, tmp_path, capsys):
    shutil.copy("sky.fits", "last.fits")
    command = "fit sky.fits later.fits last.fits -o models --json all.json --nside-grid 8"
    with pytest.raises(SystemExit, match="2"):
        run(command)
    assert "1 of 3 maps were not fitted: later.fits" in capsys.readouterr().err
    assert sorted(path.name for path in (tmp_path / "models").iterdir()) == ["last.safetensors", "sky.safetensors"]
    assert "error" in json.loads((tmp_path / "all.json").read_text())["later.fits"]
    shutil.copy("sky.fits", "later.fits")
    assert "all.json exists" in refusal(f"{command} --resume", capsys)
    run(f"{command} --resume --json rest.json")
    assert capsys.readouterr().out.count("kept ") == 2 and (tmp_path / "models" / "later.safetensors").exists()


def test_a_store_is_read_by_url(sky_file, tmp_path, capsys):
    run("convert sky.fits sky.zarr")
    handler = type("Quiet", (http.server.SimpleHTTPRequestHandler,), {"log_message": lambda *_: None})
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/sky.zarr"
        run(f"info {url}")
        run(f"fit {url}")
        (tmp_path / "sky.zarr/I_STOKES/c/0").unlink()
        assert "I_STOKES/c/0 is missing" in refusal(f"fit {url} -o other", capsys)
        assert "no Zarr store" in refusal(f"fit {url}-absent", capsys)
        server.shutdown()
    expected = np.where(hp.mask_bad(sky_file), np.nan, sky_file)
    np.testing.assert_allclose(load_field("sky.safetensors").render(), expected, atol=0.01)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_imports_nothing_slow(command, pytestconfig):
    arguments = [sys.executable, "-X", "importtime", "-m", f"fasthp.{command}", "--help"]
    done = subprocess.run(arguments, cwd=pytestconfig.rootpath, capture_output=True, text=True, check=True)
    assert f"fasthp {command}" in done.stdout and "numpy" not in done.stderr


REAL_MAPS = [
    "gadf_hpx_ccube_explicit.fits",
    "gaiadr3_counts_nside64.fits",
    "gw_bayestar.fits.gz",
    "gw_bayestar.multiorder.fits",
    "planck_143ghz_nside2048_partial.fits.gz",
    "planck_857ghz_nside128.fits",
    "planck_smica_nside128.fits",
    "pysm_dust_353ghz_iqu_nside64.fits",
    "wmap_W_iqu_nside32_masked.fits",
]


@pytest.mark.parametrize("name", REAL_MAPS)
def test_real_maps_come_back(data_dir, name):
    path = data_dir / "healpix" / name
    main(["fit", str(path), "-o", "model"])
    run("render model -o out.fits")
    original, rendered = open_map(path), open_map("out.fits")
    assert (rendered.info.nest, rendered.info.partial) == (original.info.nest, original.info.partial)
    expected, found = (to_array(source, nest=True) for source in (original, rendered))
    np.testing.assert_array_equal(np.isnan(found), np.isnan(expected))
    assert np.nanmax(np.abs(found - expected)) < 0.01 * np.nanstd(expected, dtype=np.float64)
