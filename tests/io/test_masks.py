"""Masks on latitude-longitude grids, points and series. Those between HEALPix maps are in test_io_arrays.py."""

import healpy as hp
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_array_equal

from fasthp.errors import InputError
from fasthp.io.arrays import array_map
from fasthp.io.cf.output_axes import in_user_order
from fasthp.io.inputs import open_data, open_map
from fasthp.io.source import read_whole


def cells(values, west=0):
    """Global cells, from the south."""
    rows, columns = np.shape(values)
    coords = {
        "lat": (np.arange(rows) + 0.5) * 180 / rows - 90,
        "lon": west + (np.arange(columns) + 0.5) * 360 / columns,
    }
    return xr.DataArray(values, coords, name="t")


def kept(source):
    return in_user_order(source.info, ~np.isnan(read_whole(source)[0]))


KEEP = np.random.default_rng(0).random((6, 12)) > 0.2
ONES = cells(np.ones((6, 12)))


def test_a_variable_masks_every_step(tmp_path):
    xr.Dataset({"t": ONES.expand_dims(time=[0, 1], level=[1, 2]), "sea": cells(KEEP)}).to_netcdf(tmp_path / "in.nc")
    source = open_map(tmp_path / "in.nc", fields="t", mask="SEA", select={"level": 2})
    assert_array_equal([kept(step) for step in source.steps()], [KEEP, KEEP])
    with pytest.raises(InputError, match="one variable, not t, sea"):
        open_data(ONES, mask=tmp_path / "in.nc")


def test_an_array_is_laid_out_as_the_map_is():
    assert_array_equal(kept(open_data(ONES.T, mask=KEEP.T)), KEEP.T)
    with pytest.raises(InputError, match=r"shape \[12, 6\]"):
        open_data(ONES.T, mask=KEEP)


def test_a_file_with_other_axes(tmp_path):
    cells(np.roll(KEEP, 6, 1), west=-180)[::-1].to_netcdf(tmp_path / "mask.nc")
    assert_array_equal(kept(open_data(ONES, mask=tmp_path / "mask.nc")), KEEP)


def test_finer_and_coarser_masks():
    assert_array_equal(kept(open_data(cells(np.ones((3, 6))), mask=cells(KEEP))), KEEP.reshape(3, 2, 6, 2).all((1, 3)))
    assert_array_equal(kept(open_data(cells(np.ones((12, 24))), mask=cells(KEEP))), KEEP.repeat(2, 0).repeat(2, 1))


def test_a_repeated_column_is_masked_like_the_first():
    wrapped = xr.concat([ONES, ONES[:, :1].assign_coords(lon=[375])], "lon")
    fine = np.ones((18, 36))
    fine[0, 0] = 0
    assert np.argwhere(~kept(open_data(wrapped, mask=cells(fine)))).tolist() == [[0, 0], [0, 12]]


def test_outside_a_regional_mask_nothing_is_used():
    assert np.argwhere(kept(open_data(ONES, mask=ONES[2:4, :2]))).tolist() == [[2, 0], [2, 1], [3, 0], [3, 1]]


def test_between_healpix_latitudes_and_points(tmp_path):
    north = hp.pix2ang(16, np.arange(3072), lonlat=True)[1] > -10
    assert_array_equal(kept(open_data(ONES, mask=array_map(north, nest=False))).all(1), [0, 0, 0, 1, 1, 1])
    lat = hp.pix2ang(16, np.arange(3072), nest=True, lonlat=True)[1]
    used = kept(open_data(np.ones(3072), nest=True, mask=ONES * (ONES.lat > 0)))
    assert used[lat > 0.1].all() and not used[lat < -0.1].any()
    (tmp_path / "points.csv").write_text("lon,lat,t,ok\n0,10,1,0\n0,-10,2,1\n")
    assert kept(open_data(tmp_path / "points.csv", field="t", mask=ONES * (ONES.lat > 0))).tolist() == [True, False]
    assert kept(open_data(tmp_path / "points.csv", field="t", mask="ok")).tolist() == [False, True]


def test_a_mask_with_times_is_matched_by_date():
    days = np.arange("2020-01-01", "2020-01-04", dtype="M8[D]").astype("M8[ns]")
    mask = xr.concat([cells(KEEP), cells(~KEEP), cells(KEEP)], "time").assign_coords(time=days)
    source = open_data(ONES.expand_dims(time=days[1:]), mask=mask)
    assert_array_equal([kept(step) for step in source.steps()], [~KEEP, KEEP])
    with pytest.raises(InputError, match="the mask: there is no step at 2020-01-03"):
        open_data(ONES.expand_dims(time=days), mask=mask[:2])
    with pytest.raises(InputError, match="--select time="):
        open_data(ONES, mask=mask)
