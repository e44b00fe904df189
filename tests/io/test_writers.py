import sys
from dataclasses import replace

import healpy as hp
import numpy as np
import pytest
from astropy.io import fits
from matplotlib.image import imread
from numpy.testing import assert_allclose, assert_array_equal

from fasthp.errors import InputError
from fasthp.io.arrays import array_map
from fasthp.io.inputs import open_map
from fasthp.io.picture import MISSING_GREY, write_panels
from fasthp.io.source import Column
from fasthp.io.writers import check_format, write_map
from tests.helpers import to_array

pytestmark = pytest.mark.filterwarnings("error")

CARDS = {"COORDSYS": "G", "RELEASE": "007", "debug": "False", "long_keyword": 1.5, "NOTE": "it's " * 30 + "long"}
CARDS |= {"OBJECT": "M31", "HISTORY": "again\nagain"}


def example(nside, nest, partial=False):
    """Return a source and its values, with gaps in both columns and in one alone."""
    values = np.random.default_rng(0).standard_normal((2, 12 * nside**2), "f4").astype("f8")
    values[:, ::3] = values[0, 1] = np.nan
    source = array_map(values, nest=nest)
    columns = (Column("I-map", "K_CMB", "float32"), Column("Q", "", "float64"))
    source.info = replace(source.info, columns=columns, partial=partial, cards=CARDS)
    return source, values


@pytest.mark.parametrize("partial", [False, True])
@pytest.mark.parametrize(
    ("nside", "nest", "suffix"), [(2, True, ".fits.gz"), (256, False, ".fits"), (6, False, ".FITS")]
)
def test_healpy_reads_the_fits_file(tmp_path, nside, nest, suffix, partial):
    (source, values), path = example(nside, nest, partial), tmp_path / f"out{suffix}"
    write_map(source, path)
    read = hp.read_map(path, field=None, nest=None)
    assert_array_equal(np.where(hp.mask_bad(read), np.nan, read), values)
    assert not np.isnan(read).any()
    with fits.open(path) as opened:
        opened.verify("exception")
        header, data = opened[1].header, opened[1].data
        assert header["ORDERING"] == ("NESTED" if nest else "RING")
        assert {key: str(header[key]) if key == "HISTORY" else header[key] for key in CARDS} == CARDS
        assert data.names == ["PIXEL"] * partial + ["I-map", "Q"]
        assert not partial or np.array_equal(data["PIXEL"], np.flatnonzero(~np.isnan(values[1])))
    assert open_map(path, all_fields=True).info == source.info


@pytest.mark.parametrize("partial", [False, True])
@pytest.mark.parametrize(("nside", "nest"), [(2, True), (256, False), (6, False)])
def test_zarr_round_trip(tmp_path, nside, nest, partial):
    source, values = example(nside, nest, partial)
    write_map(source, tmp_path / "out.zarr")
    copy = open_map(tmp_path / "out.zarr", all_fields=True)
    assert copy.info == source.info
    assert_array_equal(to_array(copy, nest=nest), values)


def test_fits_header_invents_nothing_and_escapes_what_it_cannot_hold(tmp_path):
    source = array_map(np.ones(12), nest=True)
    write_map(source, tmp_path / "bare.fits")
    assert not {"COORDSYS", "TUNIT1", "POLCCONV"} & set(fits.getheader(tmp_path / "bare.fits", 1))
    source.info = replace(source.info, columns=(Column("T", "µK"),), cards={"NSIDE": 64, "NOTE": "a\nb"})
    write_map(source, tmp_path / "odd.fits")
    header = fits.getheader(tmp_path / "odd.fits", 1)
    assert (header["TUNIT1"], header["NSIDE"], header["NOTE"]) == (r"\xb5K", 1, r"a\nb")


@pytest.mark.parametrize("suffix", [".fits", ".fits.gz", ".zarr", ".png"])
def test_a_failed_write_leaves_nothing(tmp_path, suffix):
    def fail(start, stop):
        raise InputError("unreadable")

    source = array_map(np.ones(12), nest=True)
    source.read = fail
    with pytest.raises(InputError, match="unreadable"):
        write_map(source, tmp_path / f"out{suffix}")
    assert not list(tmp_path.iterdir())


def test_unknown_format():
    with pytest.raises(InputError, match=r"\.fits, \.fits\.gz, \.nc, \.zarr, \.png"):
        check_format("map.jpg")


def test_picture_has_north_up_east_left_and_grey_gaps(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)  # importing it would raise
    lon, lat = hp.pix2ang(16, np.arange(3072), lonlat=True)
    values = np.where(lat < 0, np.nan, np.where(lon < 180, 1e-5, -1e-5))
    values[1000] = 1e3  # must not stretch the colour scale
    write_map(array_map(values, nest=False), tmp_path / "sky.png")
    image = imread(tmp_path / "sky.png")[..., :3]

    def colour(down, across):
        return image[int(down * image.shape[0]), int(across * image.shape[1])]

    assert (colour(0.3, 0.3).argmax(), colour(0.3, 0.7).argmax()) == (0, 2)  # red, then blue
    assert_allclose(colour(0.6, 0.5), float(MISSING_GREY), atol=0.01)
    assert_array_equal(colour(0.15, 0.03), 1)


def test_panels_of_awkward_maps(tmp_path):
    maps = [np.full(12, 3.0), np.zeros(12), np.full(12, np.nan), np.arange(12, dtype="f4") * np.float32(1e-43)]
    write_panels([(r"$\nonsense$ 温度", array_map(values, nest=True)) for values in maps], tmp_path / "panels.png")
    assert imread(tmp_path / "panels.png").std() > 0


@pytest.mark.parametrize("key", ["k" * 70, "k" * 200, "END ", "x\nEND", "tform1", "HIERARCH", "it's"])
@pytest.mark.parametrize("value", ["long " * 30, 1.5])
def test_no_card_can_break_a_header(tmp_path, key, value):
    source = array_map(np.arange(12.0), nest=True)
    source.info = replace(source.info, cards={key: value, "AFTER": 1})
    write_map(source, tmp_path / "out.fits")
    assert_array_equal(hp.read_map(tmp_path / "out.fits", nest=True), range(12))
    assert fits.getval(tmp_path / "out.fits", "AFTER", 1) == 1
