"""The equirectangular pyramid and the Laplacian, on both back ends, against SciPy, autograd and closed forms."""

import healpy as hp
import numpy as np
import pytest
import torch
from scipy.interpolate import RegularGridInterpolator

from fasthp.kernels.operands import ALONG_PHI, ALONG_THETA, COARSE_ROWS, PAGE_BITS, RingPixels
from fasthp.ops.geometry import Pixels, pyramid_of
from fasthp.ops.geometry import directions as centres_of
from fasthp.priors.smoothness import ring_graph
from fasthp.sphere.grids import TURN, Healpix, LatLon, Region, healpix_rings, healpix_window
from fasthp.sphere.levels import EquirectLevels, LongitudeSpan, shape_ladder
from tests.kernels.test_grid import directions, hard_directions, look_up
from tests.native_grids import octahedral, rotated

GAUSSIAN = np.degrees(np.arcsin(np.polynomial.legendre.leggauss(24)[0]))[::-1]
GRIDS = {
    "poles": LatLon(tuple(np.linspace(90, -90, 37)), 0.0, 5.0, 72),
    "cells, from -180": LatLon.cell_centred(30, 60, (-180, 180, -90, 90)),
    "Gaussian, wrap column": LatLon(tuple(GAUSSIAN), 20.0, 7.5, 49),
    "regional": LatLon(tuple(np.linspace(60, 35, 26)), -10.3, 0.11, 41),
}


def scipy_lookup(table, levels, theta, phi):
    """For levels that go round the sphere: [levels * features, n]."""
    found = []
    for rings, (_, columns), cells in zip(
        levels.rings, levels.shapes, np.split(table, np.cumsum([r.cells for r in levels.rings])[:-1]), strict=True
    ):
        image = np.concatenate([cells[[0] * columns], cells[1:-1], cells[[-1] * columns]]).reshape(
            len(rings.theta), columns, -1
        )
        axes = rings.theta, np.linspace(0, 2 * np.pi, columns + 1)
        interpolate = RegularGridInterpolator(axes, np.concatenate([image, image[:, :1]], 1).astype("f8"))
        found.append(interpolate((theta, (phi - np.radians(levels.frame.west)) % (2 * np.pi))).T)
    return np.concatenate(found)


def pyramid_for(grid):
    finest = EquirectLevels.matching(grid)
    return finest.with_shapes(shape_ladder(finest.shapes[0]))


@pytest.mark.parametrize("name", list(GRIDS)[:3])
@pytest.mark.parametrize("kind", ["directions", "own pixels", "HEALPix pixels"])
def test_lookup_is_scipys_and_scatter_its_transpose(each_backend, name, kind):
    backend, device = each_backend
    levels = pyramid_for(GRIDS[name])
    pyramid = pyramid_of(levels, device)
    where = {
        "directions": directions(*hard_directions(8, 37), device),
        "own pixels": Pixels(GRIDS[name], torch.tensor([0, 5, GRIDS[name].size // 64 - 1], device=device), 64),
        "HEALPix pixels": Pixels(Healpix(8), torch.tensor([0, 11], device=device), 64),
    }[kind]
    points, table = pyramid.samples(where), torch.randn(pyramid.rows, 2)
    assert kind != "own pixels" or isinstance(points, RingPixels)
    angles = [angle.cpu().numpy() for angle in centres_of(where)]
    found = look_up(backend, table.to(device), pyramid, points)
    np.testing.assert_allclose(found, scipy_lookup(table.numpy(), levels, *angles), atol=2e-5, rtol=0)

    cotangent, gradient = torch.randn(found.shape), torch.zeros_like(table, device=device)
    backend.scatter(gradient, pyramid.stencils, points, cotangent.to(device))
    for other in torch.randn(3, *table.shape):
        expected = (scipy_lookup(other.numpy(), levels, *angles) * cotangent.numpy()).sum()
        assert float((gradient.cpu() * other).sum()) == pytest.approx(expected, abs=2e-3)


def test_the_largest_level_marks_its_pages_and_keeps_its_precision(each_backend):
    backend, device = each_backend
    levels = EquirectLevels((90.0, -90.0), LongitudeSpan(), ((9, 65535),))
    pyramid, (theta, phi) = pyramid_of(levels, device), hard_directions(8, 37)
    table, points = torch.randn(pyramid.rows, 1), directions(theta, phi, device)
    found = look_up(backend, table.to(device), pyramid, points)
    np.testing.assert_allclose(found, scipy_lookup(table.numpy(), levels, theta, phi), atol=1e-5, rtol=0)
    gradient = torch.zeros_like(table, device=device)
    touched = torch.zeros((pyramid.rows >> PAGE_BITS) + 1, dtype=torch.int8, device=device)
    backend.scatter(gradient, pyramid.stencils, points, torch.ones(1, points.size, device=device), None, touched)
    assert touched[(gradient[COARSE_ROWS:, 0].nonzero() + COARSE_ROWS) >> PAGE_BITS].all()
    assert float(gradient.sum()) == pytest.approx(points.size)


@pytest.mark.parametrize("mode", [ALONG_THETA, ALONG_PHI])
def test_slopes_match_differences_of_scipy(each_backend, mode):
    backend, device = each_backend
    levels, rng = pyramid_for(GRIDS["poles"]), np.random.default_rng(0)
    theta, phi = rng.uniform(0.01, np.pi - 0.01, 201), rng.uniform(0, 2 * np.pi, 201)
    pyramid, step = pyramid_of(levels, device), np.eye(2)[mode - ALONG_THETA] * 1e-7
    table = torch.randn(pyramid.rows, 2)
    ahead, behind = (scipy_lookup(table.numpy(), levels, theta + s * step[0], phi + s * step[1]) for s in (1, -1))
    found = look_up(backend, table.to(device), pyramid, directions(theta, phi, device), mode=mode)
    np.testing.assert_allclose(found, (ahead - behind) / 2e-7, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("name", GRIDS)
def test_a_matching_grid_has_a_cell_at_each_pixel(each_backend, name):
    backend, device = each_backend
    grid = GRIDS[name]
    pyramid = pyramid_of(EquirectLevels.matching(grid), device)
    theta, phi = pyramid.centres(0, torch.arange(pyramid.rows, device=device))
    table = (theta.sin() * (3 * phi).sin() + theta).float()[:, None]
    places = Pixels(grid, torch.arange(grid.size, device=device), 1)
    theta, phi = grid.centres(np.arange(grid.size))
    for where in places, centres_of(places):
        found = look_up(backend, table, pyramid, pyramid.samples(where))[0]
        np.testing.assert_allclose(found, np.sin(theta) * np.sin(3 * phi) + theta, atol=2e-6)


def test_reduced_rings_are_read_as_numpy_interpolates_along_and_across_them(each_backend):
    backend, device = each_backend
    grid, rng = octahedral(4), np.random.default_rng(0)
    pyramid, values = pyramid_of(EquirectLevels.matching(grid), device), rng.standard_normal(grid.size)
    table = torch.tensor(np.pad(values, 1), dtype=torch.float32, device=device)[:, None]
    theta, phi = rng.uniform(*grid.theta[[0, -1]], 100), rng.uniform(-7, 7, 100)
    rings = np.split(values, np.cumsum(grid.counts)[:-1])
    along = [np.interp(phi / (2 * np.pi), np.arange(len(ring)) / len(ring), ring, period=1) for ring in rings]
    expected = [np.interp(at, grid.theta, column) for at, column in zip(theta, np.transpose(along), strict=True)]
    np.testing.assert_allclose(look_up(backend, table, pyramid, directions(theta, phi, device))[0], expected, atol=1e-5)


@pytest.mark.parametrize("grid", [octahedral(4), rotated(8, 12)], ids=str)
def test_each_pixel_of_a_native_grid_has_a_cell_of_its_own(each_backend, grid):
    backend, device = each_backend
    pyramid, values = pyramid_of(EquirectLevels.matching(grid), device), torch.randn(1, grid.size, device=device)
    samples = pyramid.samples(Pixels(grid, torch.arange(grid.size // 16, device=device), 16))
    table = torch.zeros((pyramid.rows, 1), device=device)
    backend.scatter(table, pyramid.stencils, samples, values)
    assert isinstance(samples, RingPixels) and torch.equal(table[table != 0], values[0])
    np.testing.assert_array_equal(look_up(backend, table, pyramid, samples), values.cpu())


@pytest.mark.parametrize(("nside", "nest"), [(1, True), (16, True), (16, False), (6, False)])
def test_pixel_centres_are_healpys(nside, nest):
    found = centres_of(Pixels(Healpix(nside), torch.arange(12 * nside**2), 1, ring_order=not nest))
    np.testing.assert_allclose(np.stack(found), hp.pix2ang(nside, np.arange(12 * nside**2), nest=nest), atol=1e-12)


def dense_laplacian(rings, weights):
    """From the definition: cells are joined by the longitudes that they share."""
    ring = np.repeat(np.arange(len(rings.count)), rings.stored)
    count = rings.count[ring]
    turns = (np.arange(rings.cells) - rings.start[ring] + rings.first[ring] + rings.shifted[ring] / 2) / count
    apart = (turns[:, None] - turns + 0.5) % 1 - 0.5
    reach, narrower = (1 / count[:, None] + 1 / count) / 2, np.minimum(1 / count[:, None], 1 / count)
    shared = np.where(reach > 0.5, narrower, (reach - np.abs(apart)).clip(0, narrower))
    joined = (ring[:, None] + 1 == ring) * shared * weights[ring, 1, None]
    joined += (ring[:, None] == ring) * np.isclose(apart, 1 / count) * weights[ring, 0, None]
    return np.diag((joined + joined.T).sum(1)) - joined - joined.T


@pytest.mark.parametrize(
    "rings",
    [
        healpix_rings(3),
        healpix_window(8, Region(8, 2, 6, TURN * 15 // 16, TURN // 8)),
        EquirectLevels.whole_sphere(7).rings[0],
        EquirectLevels((80.0, -90.0), LongitudeSpan(), ((8, 15),), centred=True, thinned=True).rings[0],
    ],
    ids=["HEALPix", "window", "equirectangular", "thinned"],
)
def test_the_laplacian_follows_its_definition(each_backend, rings):
    backend, device = each_backend
    graph, values = ring_graph(rings, device), torch.randn(rings.cells, device=device)
    found = torch.full_like(values, np.nan)
    backend.laplacian(graph, values, found, 0.25)
    matrix = dense_laplacian(rings, graph.weights[1:-1].cpu().numpy()) + 0.25 * np.eye(rings.cells)
    np.testing.assert_allclose(found.cpu(), matrix @ values.cpu().numpy(), atol=2e-5)
