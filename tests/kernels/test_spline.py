"""The spline kernel on both back ends, against SciPy and against the same formula in torch operations."""

import numpy as np
import pytest
import torch
from scipy.ndimage import map_coordinates

from fasthp.kernels.operands import PIXEL, Directions
from fasthp.ops.geometry import Pixels, directions
from fasthp.ops.spline import Spline
from fasthp.sphere.grids import TURN, Healpix, LatLon, Region
from fasthp.sphere.levels import EquirectLevels, HealpixLevels
from tests.kernels.test_grid import hard_directions
from tests.native_grids import octahedral

LEVELS = {
    "Nside 1": HealpixLevels((1,)),
    "Nside 6": HealpixLevels((6,)),
    "window": HealpixLevels((16,), (Region(4, 2, 6, TURN * 9 // 10, TURN // 5), Region(4, 11, 12, 0, TURN // 9))),
    "cells": EquirectLevels.matching(LatLon.cell_centred(9, 15, (-180, 180, -90, 90))),
    "reduced": EquirectLevels.matching(octahedral(4)),
    "regional": EquirectLevels.matching(LatLon(tuple(np.linspace(60, 35, 6)), -10.0, 4.0, 7)),
}


def spline_on(backend, device, level, values):
    spline = Spline(level, values.to(device))
    spline.backend = backend
    return spline


@pytest.mark.parametrize("name", LEVELS)
def test_values_are_those_of_the_formula(each_backend, name):
    backend, device = each_backend
    values = torch.randn(LEVELS[name].rings[0].cells, 2).cumsum(0) / 5
    values[::17, 1] += 30  # so that the limit comes into play
    spline = spline_on(backend, device, LEVELS[name], values)
    angles = Directions(*(torch.tensor(angle, device=device) for angle in hard_directions(6, 100)))
    for points in angles, Pixels(Healpix(8), torch.tensor([0, 3, 11], device=device), 64):
        expected = spline.in_torch(spline.samples(directions(points)))
        torch.testing.assert_close(spline(points), expected, atol=2e-4, rtol=0)


def test_a_columns_blur_is_scipys_cubic_b_spline(each_backend):
    backend, device = each_backend
    image = np.random.default_rng(0).standard_normal((19, 36))
    cells = torch.tensor(np.r_[0, image[1:-1].ravel(), 0], dtype=torch.float32)[:, None]
    spline = spline_on(backend, device, EquirectLevels.whole_sphere(19), cells)
    row, column = np.random.default_rng(1).uniform((2, -36), (16, 72), (200, 2)).T
    samples = Directions(*(torch.tensor(np.radians(10 * steps), device=device) for steps in (row, column)))
    found = backend.spline(spline.table, spline.geometry, samples, PIXEL)[0].cpu()
    np.testing.assert_allclose(
        found, map_coordinates(image, [row, column], prefilter=False, mode="grid-wrap"), atol=1e-5
    )


def test_a_direction_that_is_not_finite_affects_only_itself(each_backend):
    spline = spline_on(*each_backend, LEVELS["Nside 6"], torch.ones(432, 1))
    theta, phi = torch.tensor([[1, np.nan, 1, 1], [1, 1, np.inf, 1e300]], dtype=torch.float64, device=spline.device)
    np.testing.assert_allclose(spline(Directions(theta, phi))[0].cpu(), [1, np.nan, np.nan, 1], atol=1e-6)
