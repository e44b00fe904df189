"""Arrays as maps, masks, and the map's description."""

import json

import healpy as hp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fasthp.errors import InputError
from fasthp.io.arrays import array_map
from fasthp.io.inputs import open_map
from fasthp.io.source import Column, MapInfo
from fasthp.sphere.grids import Healpix
from tests.helpers import to_array

pytestmark = pytest.mark.filterwarnings("error")


def kept(source, nest):
    return ~np.isnan(to_array(source, nest=nest)[0])


@pytest.mark.parametrize("nest", [True, False])
@pytest.mark.parametrize("dtype", ["f4", ">f8"])
def test_missing_entries_and_an_untouched_array(nest, dtype):
    values = np.arange(2 * 768).reshape(2, -1).astype(dtype)
    values[1, :3] = hp.UNSEEN, np.inf, np.nan
    before = values.copy()
    source = array_map(values, nest=nest, mask=np.arange(768) < 700)
    source.read(0, 3)[:] = 0
    expected = before.copy()
    expected[1, :3] = expected[:, 700:] = np.nan
    assert_array_equal(to_array(source, nest=nest), expected)
    assert_array_equal(to_array(source, nest=not nest), hp.reorder(expected, r2n=not nest, n2r=nest))
    assert_array_equal(values, before)


@pytest.mark.parametrize("dtype", ["f2", "f4", "i4", "u1"])
def test_masked_array(dtype):
    values = np.ma.masked_less(np.arange(48, dtype=dtype), 5)
    source = array_map(values, nest=True)
    assert source.info.columns[0].dtype == values.dtype.name
    assert_array_equal(to_array(source, nest=True)[0], [*[np.nan] * 5, *range(5, 48)])
    assert_array_equal(values.data, np.arange(48))


@pytest.mark.parametrize(
    "values",
    [np.ones(13), np.ones((48, 3)), np.ones((1, 1, 12)), [], 1.0, np.ones(12, complex), [[1], [1, 2]], np.ones(108)],
)
def test_arrays_that_are_no_nested_map(values):
    with pytest.raises(InputError):
        array_map(values, nest=True)


def test_mask_keeps_what_is_above_zero_and_not_missing():
    mask = np.resize([1, 0.01, 0, -1, np.nan, hp.UNSEEN], 48)
    assert_array_equal(kept(array_map(np.ones(48), nest=False, mask=mask), False), np.arange(48) % 6 < 2)


@pytest.mark.parametrize("mask_nside", [2, 8, 32])
@pytest.mark.parametrize(("nest", "mask_order"), [(True, "RING"), (False, "NESTED")])
def test_mask_at_another_nside_or_ordering(nest, mask_order, mask_nside):
    mask = (np.random.default_rng(0).random(12 * mask_nside**2) > 0.1).astype("f8")
    source = array_map(np.ones(768), nest=nest, mask=array_map(mask, nest=mask_order == "NESTED"))
    assert_array_equal(kept(source, True), hp.ud_grade(mask, 8, order_in=mask_order, order_out="NESTED") == 1)


@pytest.mark.parametrize(("nside", "mask_nside"), [(6, 16), (16, 6), (6, 6)])
def test_mask_where_nside_is_no_power_of_two(nside, mask_nside):
    def centres_in(own, other):
        return hp.vec2pix(other, *hp.pix2vec(own, np.arange(12 * own**2)))

    mask = np.random.default_rng(0).random(12 * mask_nside**2) > 0.1
    expected = mask[centres_in(nside, mask_nside)]
    expected[centres_in(mask_nside, nside)[~mask]] = False
    assert_array_equal(kept(array_map(np.ones(12 * nside**2), nest=False, mask=mask), False), expected)


def test_mask_from_a_column_or_a_file(tmp_path):
    path, mask = tmp_path / "map.fits", np.arange(3072) < 500
    hp.write_map(path, [np.ones(3072), mask], column_names=["I", "TMASK"], coord="G", dtype=["f4", "u1"])
    for name, frame in (("same.fits", "GALACTIC"), ("other.fits", "C")):
        values = np.where(mask, 1, hp.UNSEEN)
        hp.write_map(tmp_path / name, values, partial=True, extra_header=[("COORDSYS", frame)], dtype="f4")
    for choice in ("tmask", "1", tmp_path / "same.fits", str(tmp_path / "same.fits")):
        source = open_map(path, mask=choice)
        assert source.info == open_map(path).info
        assert_array_equal(kept(source, False), mask)
    with pytest.raises(InputError, match=r"Galactic.*equatorial"):
        open_map(path, mask=tmp_path / "other.fits")
    with pytest.raises(InputError, match=r"neither a file nor one of the columns I \(0\), TMASK"):
        open_map(path, mask="PMASK")


INFO = MapInfo(Healpix(8, True), (Column("I", "µK", "int16"),), True, {"COORDSYS": "G", "A": "1", "B": 1.5, "C": False})


def test_description_survives_json():
    assert MapInfo.from_json(json.loads(json.dumps(INFO.to_json()))) == INFO


@pytest.mark.parametrize(
    "change",
    [
        {"nside": "8"},
        {"nside": 6},
        {"nside": -1},
        {"nest": 1},
        {"columns": []},
        {"columns": None},
        {"columns": [{"name": 1}]},
        {"columns": [{"name": "I", "dtype": "object"}]},
        {"columns": [{"name": "I", "dtype": "nonsense"}]},
        {"cards": {"A": [1]}},
        {"cards": []},
        {"unknown": 1},
    ],
)
def test_malformed_description(change):
    with pytest.raises(InputError):
        MapInfo.from_json(INFO.to_json() | change)


@pytest.mark.parametrize("record", [{}, None, [], "map"])
def test_no_description(record):
    with pytest.raises(InputError):
        MapInfo.from_json(record)
