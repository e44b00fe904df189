"""The short cuts by which a HEALPix field is rendered, against healpy."""

import healpy as hp
import numpy as np
import pytest
import torch

from fasthp import fit_field
from fasthp.io.writers import write_map
from fasthp.sphere.pixels import tiles_to_ring


@pytest.mark.parametrize("nside", [16, 64, 8192])
def test_tiles_are_numbered_along_rings_as_healpy_does(nside):
    in_a_face = nside**2 // 256
    tiles = np.unique(np.arange(12)[:, None] * in_a_face + np.r_[-20:20] % in_a_face)
    expected = hp.nest2ring(nside, (tiles[:, None] * 256 + np.arange(256)).ravel())
    np.testing.assert_array_equal(tiles_to_ring(nside, torch.from_numpy(tiles)), expected)


@pytest.fixture(scope="module")
def holed(sky):
    values = np.stack([sky, sky**2])
    values[0, 1000:1707] = np.nan
    return values, fit_field(values, nest=True, device="cpu")


@pytest.mark.parametrize("nest", [True, False])
@pytest.mark.parametrize("nside", [1, 4, 16, 32])
def test_a_coarser_map_holds_the_means_of_the_known_pixels(holed, nside, nest, tmp_path):
    values, field = holed
    unseen = np.nan_to_num(values.astype("f8"), nan=hp.UNSEEN)
    expected = hp.ud_grade(unseen, nside, order_in="NEST", order_out="NEST" if nest else "RING")
    write_map(field.as_source(nside, nest=nest), tmp_path / "map.fits")
    rendered = np.nan_to_num(field.render(nside, nest=nest), nan=hp.UNSEEN)
    for found in rendered, hp.read_map(tmp_path / "map.fits", field=None, nest=None):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)
