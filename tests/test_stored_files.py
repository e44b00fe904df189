"""Files in every released format open whole. Add to tests/stored for a new version, and never change what is there."""

from pathlib import Path

import numpy as np
import pytest

from fasthp import load_field
from fasthp.io.inputs import open_map
from fasthp.io.map_info import Column
from fasthp.io.ordering import to_array

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("name", ["model_v1.safetensors", "store_v1.zarr"])
def test_a_stored_file_gives_back_its_map(name):
    source = open_map(STORED / name) if name.endswith(".zarr") else load_field(STORED / name).as_source()
    expected, pixels = np.full(12 * 64**2, np.nan), np.arange(20_000, 20_200)
    expected[pixels] = np.sin(pixels / 7)
    np.testing.assert_allclose(to_array(source, nest=True)[0], expected, atol=1e-4)
    assert (source.info.nest, source.info.partial, source.info.cards["COORDSYS"]) == (False, True, "G")
    assert source.info.columns == (Column("T", "K"),)
