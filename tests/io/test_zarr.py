"""Stores that other programs wrote. The converter's own are in test_convert.py."""

import healpy as hp
import numpy as np
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_array_equal

from fasthp.errors import InputError
from fasthp.io.arrays import array_map
from fasthp.io.inputs import describe, open_map
from fasthp.io.writers import write_map
from fasthp.io.zarr import shards
from tests.helpers import to_array

VALUES = np.arange(192, dtype="f4")
CF = {"grid_mapping_name": "healpix", "refinement_level": 2}


def save(path, variables=None, coords=None, **options):
    variables = variables or {"tas": ("cell", VALUES, {"units": "K"})}
    xr.Dataset(variables, coords).to_zarr(path / "map.zarr", consolidated=False, **options)
    return path / "map.zarr"


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    ("coords", "nest"),
    [
        ({"crs": ("crs", [np.nan], {"healpix_nside": 4, "healpix_order": "nest"})}, True),
        ({"crs": ((), 0, CF | {"indexing_scheme": "ring"})}, False),
        ({"cell_ids": ("cell", range(192), {"grid_name": "healpix", "level": 2, "indexing_scheme": "nested"})}, True),
    ],
)
def test_conventions(tmp_path, coords, nest, zarr_format):
    source = open_map(save(tmp_path, coords=coords, zarr_format=zarr_format))
    assert (source.info.nside, source.info.nest, source.info.partial) == (4, nest, False)
    assert (source.info.columns[0].name, source.info.columns[0].unit) == ("tas", "K")
    assert_array_equal(to_array(source, nest=True)[0], VALUES if nest else hp.reorder(VALUES, r2n=True))


def test_partial_store(tmp_path):
    coords = {"crs": ((), 0, CF | {"indexing_scheme": "ring"}), "cell": [100, 7]}
    source = open_map(save(tmp_path, {"tas": ("cell", [1.0, 2.0])}, coords))
    expected = np.full(192, np.nan)
    expected[[100, 7]] = 1, 2
    assert source.info.partial
    assert_array_equal(to_array(source, nest=False)[0], expected)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    "encoding", [{"_FillValue": 1e20}, {"dtype": "i2", "scale_factor": -0.5, "add_offset": 10, "_FillValue": 9999}]
)
def test_fill_values_and_packing(tmp_path, encoding, zarr_format):
    values = np.where(VALUES == 5, np.nan, VALUES)
    path = save(tmp_path, {"tas": ("cell", values)}, encoding={"tas": encoding}, zarr_format=zarr_format)
    assert_array_equal(to_array(open_map(path, ordering="nested"), nest=True)[0], values)


def test_bare_array_whose_zeros_are_values(tmp_path):
    zarr.create_array(tmp_path / "sky.zarr", data=VALUES, zarr_format=2)
    with pytest.raises(InputError, match="--ordering"):
        open_map(tmp_path / "sky.zarr")
    assert_array_equal(to_array(open_map(tmp_path / "sky.zarr", ordering="ring"), nest=False)[0], VALUES)


def test_several_variables_need_a_choice(tmp_path):
    path = save(tmp_path, {"u": ("cell", VALUES), "t": ("cell", -VALUES)}, {"time": np.arange(12.0)})
    with pytest.raises(InputError, match=r"--field from t \(0\), u \(1\)$"):
        open_map(path, ordering="nested")
    with pytest.raises(InputError, match="--hdu"):
        open_map(path, hdu=1)
    assert_array_equal(to_array(open_map(path, fields=["U"], ordering="nested"), nest=True)[0], VALUES)
    assert "Zarr store" in describe(path)[0]


def test_store_with_no_map(tmp_path):
    with pytest.raises(InputError, match="no HEALPix map"):
        open_map(save(tmp_path, {"t": (("lat", "lon"), np.ones((12, 48)))}))


@pytest.mark.filterwarnings("ignore:Consolidated")
def test_a_converted_store_may_lose_only_its_empty_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "CHUNK_LENGTH", 16)
    values = np.where(VALUES // 64 == 1, np.nan, VALUES)
    write_map(array_map(values, nest=True), tmp_path / "a.zarr")
    xr.load_dataset(tmp_path / "a.zarr").to_zarr(tmp_path / "b.zarr")
    (tmp_path / "a.zarr/MAP/c/1").unlink()
    for name in "a.zarr", "b.zarr":
        assert sorted(path.name for path in (tmp_path / name / "MAP/c").iterdir()) == ["0", "2"]
        assert_array_equal(to_array(open_map(tmp_path / name), nest=True)[0], values)
    (tmp_path / "a.zarr/MAP/c/2").unlink()
    with pytest.raises(InputError, match="c/2 is missing"):
        open_map(tmp_path / "a.zarr").read(0, 1)


def test_damaged_store(tmp_path):
    path = save(tmp_path)
    (path / "tas/c/0").write_bytes(b"damaged")
    with pytest.raises(InputError, match="tas is corrupt"):
        open_map(path, ordering="nested").read(0, 1)
    (path / "zarr.json").write_text("{")
    with pytest.raises(InputError, match="metadata is damaged"):
        open_map(path)
