"""The "fhz" codecs of numcodecs and Zarr."""

import os
import re
import subprocess
import sys
import tomllib

import healpy as hp
import numcodecs
import numpy as np
import pytest
import xarray as xr
import zarr

from fasthp import InputError
from fasthp.codec.zarr_codecs import FhzCodec, FhzCompressor

READER = """
import sys, numpy, xarray
for store in sys.argv[1:]:
    numpy.save(store + ".npy", xarray.open_zarr(store, consolidated=False).t.values)
assert "torch" not in sys.modules
"""


def waves(*shape):
    return np.sin(np.indices(shape).sum(0) / 9).astype("f4")


def test_xarray_reads_both_versions_through_the_entry_points(pytestconfig, tmp_path):
    values = waves(3, 50, 70)
    values[1, 5:20, 8:30] = np.nan
    data = xr.Dataset({"t": (("time", "y", "x"), values)})
    encodings = {2: {"compressors": [FhzCompressor(0.01)]}, 3: {"serializer": FhzCodec(0.01), "compressors": None}}
    for version, encoding in encodings.items():
        encoding |= {"chunks": (2, 40, 70), "_FillValue": -3.21}
        data.to_zarr(tmp_path / f"{version}.zarr", zarr_format=version, encoding={"t": encoding}, consolidated=False)
    # A bare checkout has no installed metadata, so this writes what pip would.
    groups = tomllib.loads((pytestconfig.rootpath / "pyproject.toml").read_text())["project"]["entry-points"]
    (folder := tmp_path / "fasthp-0.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: fasthp\nVersion: 0\n")
    (folder / "entry_points.txt").write_text("".join(f"[{group}]\nfhz = {to['fhz']}\n" for group, to in groups.items()))
    environment = os.environ | {"PYTHONPATH": str(pytestconfig.rootpath)}
    subprocess.run([sys.executable, "-c", READER, "2.zarr", "3.zarr"], cwd=tmp_path, env=environment, check=True)
    for version in encodings:
        np.testing.assert_allclose(np.load(tmp_path / f"{version}.zarr.npy"), values, rtol=0, atol=0.01)
        assert (
            sum(file.stat().st_size for file in (tmp_path / f"{version}.zarr").rglob("*[0-9]") if file.is_file()) < 4000
        )


@pytest.mark.parametrize("shape", [(), (0, 3), (1,), (1000,), (300, 2), (2, 1, 20, 30)])
@pytest.mark.parametrize("dtype", ["<f4", ">f8", "<i2", "bool"])
def test_numcodecs_returns_any_array(shape, dtype):
    values = np.asarray(100 * waves(*shape)).astype(dtype)
    codec = FhzCompressor.from_config({k: v for k, v in FhzCompressor(1.5).get_config().items() if k != "id"})
    decoded = codec.decode(codec.encode(values))
    assert isinstance(codec, numcodecs.abc.Codec) and (decoded.dtype, decoded.shape) == (dtype, shape)
    np.testing.assert_allclose(decoded.astype(float), values.astype(float), rtol=0, atol=1.5 * ("f" in dtype))
    if values.size > 1:
        columns = np.asfortranarray(values)
        out = np.empty_like(columns)
        codec.decode(codec.encode(columns), out)
        np.testing.assert_allclose(out.astype(float), values.astype(float), rtol=0, atol=1.5)


def test_marks_of_gaps_come_back_exactly_in_shards():
    values = waves(40, 64)
    values[5, 5:12] = marks = [np.nan, np.inf, -np.inf, hp.UNSEEN, -9999, 77, -5]
    options = {"chunks": (20, 32), "shards": (40, 64), "fill_value": -5, "compressors": None}
    array = zarr.create_array({}, shape=values.shape, dtype="f4", serializer=FhzCodec(0.1, exact=[77]), **options)
    array[:] = values
    np.testing.assert_array_equal(array[5, 5:12], np.float32(marks))
    np.testing.assert_allclose(array[:], values, rtol=0, atol=0.1)


def test_nested_pixels_take_fewer_bytes_as_such(sky):
    flat, nested = (FhzCompressor(0.05 * sky.std(), nested).encode(sky) for nested in (False, True))
    assert len(nested) < 0.9 * len(flat)
    np.testing.assert_allclose(FhzCompressor(1).decode(nested), sky, rtol=0, atol=0.05 * sky.std())


def test_bad_settings_and_types_are_refused():
    with pytest.raises(InputError, match="zero or more"):
        FhzCodec(-1)
    with pytest.raises(InputError, match="real numbers"):
        FhzCompressor(1).encode(np.zeros(3, complex))


def test_the_manuals_examples_run(pytestconfig, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    zarr.registry.register_codec("fhz", FhzCodec)  # as an installation's entry point does
    names = {}
    for example in re.findall(
        r"```python\n(.*?)```", (pytestconfig.rootpath / "docs/compression.md").read_text(), re.S
    ):
        exec(example, names)
    assert (
        np.abs(names["back"].t - names["field"]).max() <= 0.01
        and np.abs(names["stored"] - names["field"]).max() <= 0.01
    )
