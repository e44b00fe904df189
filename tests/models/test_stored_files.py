"""Files in every released format open whole. Add to tests/stored for a new version, and never change what is there."""

import json
from pathlib import Path

import numpy as np
import pytest

from fasthp import load_field
from fasthp.io.inputs import open_map
from fasthp.io.source import Column
from tests.helpers import to_array

STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize("name", ["model_v1.safetensors", "store_v1.zarr"])
def test_a_stored_file_gives_back_its_map(name):
    source = open_map(STORED / name) if name.endswith(".zarr") else load_field(STORED / name).as_source()
    expected, pixels = np.full(12 * 64**2, np.nan), np.arange(20_000, 20_200)
    expected[pixels] = np.sin(pixels / 7)
    np.testing.assert_allclose(to_array(source, nest=True)[0], expected, atol=1e-4)
    assert (source.info.nest, source.info.partial, source.info.cards["COORDSYS"]) == (False, True, "G")
    assert source.info.columns == (Column("T", "K"),)


KINDS = {
    2: ["series", "upsampled", "fourier", "hashgrid", "harmonics", "positional", "siren", "wire", "timed"],
    3: ["decoder", "series", "int4", "reduced", "curvilinear", "outline"],
}


@pytest.mark.parametrize(("version", "kind"), [(version, kind) for version in KINDS for kind in KINDS[version]])
def test_a_stored_model_gives_the_values_that_it_gave_when_it_was_written(version, kind):
    field = load_field(STORED / f"model_v{version}_{kind}.safetensors", "cpu")
    when = {"time": 2.5} if field.info.times else {}
    expected = np.array(json.loads((STORED / f"values_v{version}.json").read_text())[kind], float)
    np.testing.assert_allclose(field.sample(lon=[3, 100, -77], lat=[88, -20, 41], **when), expected, atol=2e-4)
