"""Stored .fhz files decode to the same bits for ever. Never change one, or its digest: add a format version."""

import hashlib
import os
import subprocess
import sys
from pathlib import Path

import healpy as hp
import numpy as np
import pytest
import xarray as xr

from fasthp import decompress_map
from fasthp.codec.chunks import decode_chunk

STORED = Path(__file__).parents[1] / "stored"
DIGESTS = {
    "chunk_v1.fhz": "64a6b9c614930153",
    "series_v1.fhz": "3199a6cb8455fc6d",
    "sky_v1.fhz": "5c1d121bc0f63711",
    "rate_v1.fhz": "f587ae175d5eff64",
    "rings_v1.fhz": "44c46065849d8f26",
    "partial_v1.fhz": "21e2c469be26782a",
    "local_v2.fhz": "c7eb5421fb4254a9",
    "relative_v2.fhz": "02adcd01aaecb44f",
    "linked_v2.fhz": "d01899bf09695e9a",
    "linked_rate_v2.fhz": "8f92f62dc305fb66",
    "thinned_v2.fhz": "6cf387a64f721ce5",
}


def series():
    """What the latitude-longitude files were made from."""
    step, row, column = np.indices((2, 70, 45))
    wave = np.sin(row / 6 + step) * np.cos(column * row / 300) + 0.05 * np.sin(row * column**2)
    wave[np.hypot(row - 30, column - 20) < 8] = np.nan
    wave[1, 2, 3] = 1e30
    fields = {
        "wave": wave.astype("f4"),
        "rain": np.maximum(wave - 0.3, 0),
        "count": (row * column // 40 + (row * column) % 3).astype("i2"),
        "land": row > column,
        "level": np.full(row.shape, 7.5),
        "flags": np.where(row > 60, 2**62 + 1, -(2**61) - column),
    }
    coords = {"time": [0, 6], "lat": np.linspace(-90, 90, 70), "lon": np.arange(45) * 8}
    return xr.Dataset({name: (list(coords), values) for name, values in fields.items()}, coords)


def linked():
    """Two related fields at two steps and two levels, with gaps that grow."""
    step, level, row, column = np.indices((2, 2, 70, 24))
    wave = np.sin(row / 6 + step / 3) * np.cos(column / 5 - level / 4) + 0.1 * np.sin(row * column**2)
    wave[np.hypot(row - 30, column - 10) < 6 + level] = np.nan
    coords = {"time": [0, 6], "level": [850, 500], "lat": np.linspace(-90, 90, 70), "lon": np.arange(24) * 15}
    return xr.Dataset({"a": (list(coords), wave), "b": (list(coords), wave * (1 + row / 70))}, coords)


def sky(nside):
    x, y, z = hp.pix2vec(nside, np.arange(12 * nside**2), nest=nside == 16)
    return np.sin(9 * x * y + 4 * z).astype("f4")


def patch():
    """A compact run of pixels at Nside 4096, and some scattered ones in another piece."""
    return np.concatenate([np.arange(5_000_000, 5_002_000), np.arange(9_000_000, 12_000_000, 400_000)])


def decoded(name):
    if name.startswith("chunk"):
        return [decode_chunk((STORED / name).read_bytes())]
    return [field.values for field in decompress_map(STORED / name).data_vars.values()]


def digest(name):
    arrays = (np.nan_to_num(array, nan=-1).astype(array.dtype.newbyteorder("<")) for array in decoded(name))
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]


@pytest.mark.parametrize("name", DIGESTS)
def test_a_stored_file_gives_the_same_bits_and_its_map(name):
    expected, bound = {
        "chunk_v1.fhz": ([series().wave], 0.02),
        "series_v1.fhz": (series().data_vars.values(), 0.02),
        "sky_v1.fhz": ([sky(16)], 0.3),
        "rate_v1.fhz": ([series().wave[0]], 0.4),
        "rings_v1.fhz": ([sky(12)], 0.02),
        "partial_v1.fhz": ([np.sin(patch() / 70).astype("f4")], 0.02),
        "local_v2.fhz": ([np.maximum(sky(16), 0) ** 2], 0.003),
        "relative_v2.fhz": ([series().wave[0], np.float32(series()["count"][0])], 0),
        "linked_v2.fhz": (linked().data_vars.values(), 0.02),
        "linked_rate_v2.fhz": ([linked().a[:, 0]], 0.4),
        "thinned_v2.fhz": ([sky(64)] * 3, 0.02),
    }[name]
    for result, values in zip(decoded(name), expected, strict=True):
        np.testing.assert_allclose(result, values, rtol=0.1 * name.startswith("relative"), atol=bound)
    assert digest(name) == DIGESTS[name]


def test_a_generic_processor_gives_the_same_bits(pytestconfig, tmp_path):
    """The decoder is compiled again with no wide vectors and no fused multiply-add, and runs on other threads."""
    script = "import sys, tests.codec.test_stored as t; print(*map(t.digest, t.DIGESTS), 'torch' in sys.modules)"
    settings = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": str(tmp_path)}
    settings |= {
        "NUMBA_NUM_THREADS": "3",
        "PYTHONPATH": str(pytestconfig.rootpath),
    }
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | settings, capture_output=True, text=True)
    assert done.stdout.split() == [*DIGESTS.values(), "False"], done.stderr
