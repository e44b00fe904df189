import shutil
import subprocess
import sys
from pathlib import Path

import healpy as hp
import numpy as np
import pytest
import xarray as xr
import xdggs
import zarr
from astropy.io import fits
from astropy.table import Table
from numpy.testing import assert_allclose, assert_array_equal

from fasthp.cli.convert import main
from fasthp.errors import InputError
from fasthp.io.files import size_on_disk
from fasthp.io.inputs import open_map
from fasthp.io.zarr import conversion
from fasthp.io.zarr.shards import has_our_encoding
from tests.helpers import to_array

pytestmark = pytest.mark.filterwarnings("error")


def save(path, columns, **cards):
    hdu = fits.table_to_hdu(Table(columns))
    hdu.header.update(cards)
    hdu.writeto(path / "in.fits")
    return path / "in.fits"


def convert(path, *flags):
    main([str(path), str(path.with_name("out.zarr")), *flags])
    return path.with_name("out.zarr")


def assert_same_map(path, store, **choices):
    original, copy = (open_map(place, all_fields=True, **choices) for place in (path, store))
    assert copy.info == original.info
    assert_array_equal(copy.tiles, original.tiles)
    for block in original.blocks():
        assert_array_equal(copy.read(*block), original.read(*block), strict=True)


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit) as exit_info:
        main([str(argument) for argument in arguments])
    (line,) = capsys.readouterr().err.splitlines()
    assert exit_info.value.code == 2
    return line


@pytest.fixture
def small(tmp_path):
    columns = {"I": np.arange(192, dtype="f4"), "Q": np.ones(192)}
    return save(tmp_path, columns, ORDERING="RING", NSIDE=4, TUNIT1="K_CMB", COORDSYS="G")


@pytest.mark.parametrize(("nside", "ordering"), [(4, "NESTED"), (4, "RING"), (6, "RING")])
def test_every_column_is_exact_in_its_own_dtype(tmp_path, nside, ordering):
    count = np.arange(12 * nside**2)
    columns = {
        "Z": np.where(count == 3, hp.UNSEEN, count * 1e-43).astype("f4"),
        "D": np.where(count == 4, np.inf, count / 3),
        "K": count + 2**60,
        "J": count.astype("i4") - 1,
        "U": count.astype("u2") + 60000,
        "B": count.astype("u1"),
        "L": count % 2 == 0,
    }
    path = save(tmp_path, columns, ORDERING=ordering, NSIDE=nside, TNULL4=-1)
    store = convert(path, "--verify")
    assert_same_map(path, store)

    group = zarr.open_group(store, mode="r")
    columns["Z"][3] = columns["D"][4] = np.nan
    order = hp.nest2ring(nside, count) if (nside, ordering) == (4, "RING") else count
    for name, values in columns.items():
        assert_array_equal(group[name][:], values[order], strict=True)
        assert group[name].shards
        assert has_our_encoding(group[name])
    assert (group.metadata.zarr_format, group["J"].attrs["missing_value"]) == (3, -1)
    assert int(xr.open_zarr(store)["J"].isnull().sum()) == 1


def test_xarray_and_xdggs_open_the_store(small):
    dataset = xr.open_zarr(convert(small))
    assert set(dataset.data_vars) == {"I", "Q"}
    assert dataset["I"].attrs["units"] == "K_CMB"
    assert dataset["cell"].attrs == {"standard_name": "healpix_index"}
    assert dataset["cell_ids"].attrs == {"grid_name": "healpix", "level": 2, "indexing_scheme": "nested"}
    assert dataset["crs"].attrs == {
        "grid_mapping_name": "healpix",
        "refinement_level": 2,
        "indexing_scheme": "nested",
        "healpix_nside": 4,
        "healpix_order": "nest",
    }
    centres = xdggs.decode(dataset).dggs.cell_centers()
    assert_allclose(centres["latitude"], hp.pix2ang(4, dataset["I"].values.astype(int), lonlat=True)[1], atol=1e-9)


def test_a_store_that_xarray_saved_again(small, tmp_path):
    subset = xr.open_zarr(convert(small))[["I"]].isel(cell=slice(10, 50)).drop_encoding()
    subset.to_zarr(tmp_path / "subset.zarr", consolidated=False)
    values = to_array(open_map(tmp_path / "subset.zarr"), nest=True)[0]
    assert_array_equal(np.flatnonzero(~np.isnan(values)), np.arange(10, 50))
    assert_array_equal(values[10:50], subset["I"])


@pytest.mark.parametrize("count", [100, 1_100_000])
def test_partial_map_stays_small(tmp_path, count):
    pixels = 10**6 + 3 * np.arange(count)
    path = save(tmp_path, {"PIXEL": pixels[::-1], "T": pixels[::-1].astype("f4")}, ORDERING="NESTED", NSIDE=8192)
    store = convert(path, "--verify")
    assert_same_map(path, store)
    assert size_on_disk(store) < path.stat().st_size + 10_000
    dataset = xdggs.decode(xr.open_zarr(store))
    assert_array_equal(dataset["cell_ids"], pixels)
    assert_array_equal(dataset["T"], pixels)


def test_field_and_ordering_flags(tmp_path):
    path = save(tmp_path, {"A": np.zeros(48), "B": np.arange(48.0)})
    store = convert(path, "--field", "b", "--ordering", "ring", "--hdu", "1")
    assert_same_map(path, store, fields=["B"], ordering="ring")
    assert len(open_map(store, all_fields=True).info.columns) == 1


def test_names_that_a_store_cannot_use(tmp_path):
    columns = {name: np.full(12, float(place)) for place, name in enumerate(["S/N", "cell", "DD", "s_n"])}
    path = save(tmp_path, columns, ORDERING="RING")
    path.write_bytes(path.read_bytes().replace(b"'DD ", b"'.. "))
    store = convert(path)
    assert_same_map(path, store)
    assert set(xr.open_zarr(store).data_vars) == {"S_N", "cell_", ".._", "s_n_"}


def test_columns_named_like_coordinates_are_columns(tmp_path):
    path = save(tmp_path, dict.fromkeys(["LAT", "LON", "cells", "time"], np.arange(12)), ORDERING="RING")
    assert_same_map(path, convert(path))


def flip_byte(path, place):
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)


@pytest.fixture(scope="module")
def three_shards(tmp_path_factory):
    """A store whose last shard has no valid pixel."""
    values = np.arange(12 * 512**2, dtype="f4")
    values[2 * 4**10 :] = np.nan
    return convert(save(tmp_path_factory.mktemp("shards"), {"T": values}, ORDERING="NESTED"))


def test_several_shards(three_shards):
    assert_same_map(three_shards.with_name("in.fits"), three_shards)
    assert_array_equal(open_map(three_shards).read(4000, 4200).ravel(), np.arange(4000 * 256, 4200 * 256))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (Path.unlink, "missing"),
        (lambda path: flip_byte(path, 100), "corrupt"),
        (lambda path: flip_byte(path, -20), "corrupt"),
        (lambda path: path.write_bytes(path.read_bytes()[:1000]), "corrupt"),
        (lambda path: path.write_bytes(b""), "corrupt"),
    ],
)
def test_a_damaged_shard_is_named(three_shards, tmp_path, damage, message):
    store = shutil.copytree(three_shards, tmp_path / "copy.zarr")
    damage(store / "T/c/1")
    with pytest.raises(InputError, match=f"copy.zarr/T/c/1 is {message}"):
        to_array(open_map(store), nest=True)


def test_overwrite_rules(small, capsys):
    store = convert(small)
    assert "--overwrite" in refusal(capsys, small, store)
    assert "no column" in refusal(capsys, small, store, "--overwrite", "--field", "absent")
    assert "the input" in refusal(capsys, small, small, "--overwrite")
    assert ".zarr" in refusal(capsys, small, small.with_name("out.fits"))
    assert_same_map(small, store)
    assert len(open_map(convert(small, "--overwrite", "--field", "Q"), all_fields=True).info.columns) == 1
    assert sorted(small.parent.iterdir()) == [small, store]


def test_a_map_with_no_values_is_refused(tmp_path, capsys):
    path = save(tmp_path, {"T": np.full(12, hp.UNSEEN)}, ORDERING="RING")
    assert "every pixel" in refusal(capsys, path, tmp_path / "out.zarr")


def test_verify_notices_a_wrong_value(small, capsys, monkeypatch):
    write = conversion.write_exact_zarr

    def write_wrongly(source, path, progress):
        write(source, path, progress=progress)
        zarr.open_array(path / "Q", mode="r+")[7] = 2

    monkeypatch.setattr(conversion, "write_exact_zarr", write_wrongly)
    assert "differs" in refusal(capsys, small, small.with_name("out.zarr"), "--verify")
    assert list(small.parent.iterdir()) == [small]


def test_tool_runs_quietly_from_any_folder(small):
    tool = Path(__file__).parents[2] / "tools" / "convert_fits_to_zarr.py"
    run = subprocess.run(
        [sys.executable, tool, "in.fits", "out.zarr"], cwd=small.parent, capture_output=True, text=True
    )
    assert (run.returncode, run.stderr) == (0, "")
    assert run.stdout.startswith("wrote out.zarr: Nside 4, I, Q")
