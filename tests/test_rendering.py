"""The short cuts by which a field is rendered, against healpy and against the long way."""

import healpy as hp
import numpy as np
import pytest
import torch

from fasthp import fit_field
from fasthp.io.writers import write_map
from fasthp.ops.geometry import Pixels, directions
from fasthp.regridding import pixel_means, regional_means
from fasthp.sphere.grids import Healpix, LatLon
from fasthp.sphere.pixels import containing, tiles_to_ring
from tests.native_grids import octahedral, rotated, stereographic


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


@pytest.mark.parametrize("own", [rotated(9, 10, 4), stereographic(11), LatLon.cell_centred(9, 9, (-20, 15, -88, -50))])
@pytest.mark.parametrize("target", [Healpix(1), Healpix(8), LatLon.cell_centred(20, 5), octahedral(6)], ids=str)
def test_no_pixel_that_touches_a_region_is_left_out(own, target):
    def read(points):
        pixels = containing(own, *directions(points))
        return pixels.double().where(pixels >= 0, np.nan)[None]

    pixels = Pixels(target, torch.arange(target.size), 1)
    expected = pixel_means(read, own, pixels, 1 << 17).values
    np.testing.assert_allclose(regional_means(read, own, pixels, 1 << 17, 1).values, expected)
    assert expected.isfinite().any()
