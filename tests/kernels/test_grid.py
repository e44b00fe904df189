"""Lookup and scatter, on both back ends, against healpy and autograd."""

import healpy as hp
import numpy as np
import pytest
import torch

from fasthp.kernels.operands import ALONG_PHI, ALONG_THETA, COARSE_ROWS, FIXED_POINT_UNIT, PAGE_BITS, Directions
from fasthp.ops.geometry import Pixels, Pyramid
from fasthp.sphere.grids import TURN, Healpix, Region, healpix_rings, healpix_window

NSIDES = [2**order for order in range(14)]


def hard_directions(nside, count=300):
    """Random directions, and those at and near the poles, the seam, the caps' edges and other turns."""
    rng = np.random.default_rng(nside)
    near_pole = rng.uniform(0, 4 / nside, 60).clip(max=np.pi)
    edge = np.arccos(2 / 3) + rng.uniform(-0.5, 0.5, 20) / nside
    special = np.r_[0, np.pi, np.pi / 2, 1e-12, near_pole, np.pi - near_pole, edge, np.pi - edge]
    theta = np.r_[special, np.arccos(rng.uniform(-1, 1, count))]
    phi = rng.uniform(-6 * np.pi, 6 * np.pi, len(theta))
    phi[::7] = rng.choice([0, -1e-20, 1e-9, -1e-9, 2 * np.pi, 4 * np.pi, np.pi], len(phi[::7]))
    return theta, phi


def healpy_corners(nside, theta, phi):
    return hp.get_interp_weights(nside, theta, np.remainder(np.remainder(phi, 2 * np.pi), 2 * np.pi))


def sparse_map(nside, theta, phi, device):
    """Return a map that is random around the directions, and healpy's values. Untouched pages cost no memory."""
    pixels, weights = healpy_corners(nside, theta, phi)
    values = np.random.default_rng(1).standard_normal(4099).astype("f4")
    around = np.r_[pixels.ravel(), hp.get_all_neighbours(nside, pixels.ravel()).ravel()]
    table = torch.empty(12 * nside**2, 1, device=device)
    table[around] = torch.from_numpy(values[around % hp.nside2npix(nside) % len(values), None]).to(device)
    return table, (values[pixels % len(values)] * weights).sum(0)


def directions(theta, phi, device):
    return Directions(torch.tensor(theta, device=device), torch.tensor(phi, device=device))


def look_up(backend, table, pyramid, points, **options):
    features = table.new_full((pyramid.levels * table.shape[1], points.size), np.nan)
    backend.lookup(table, pyramid.stencils, points, features, **options)
    return features.cpu()


def reference_lookup(table, nsides, theta, phi):
    """Differentiable in `table`, from healpy's weights: [levels * features, n]."""
    levels = []
    for nside, grid in zip(nsides, table.split([12 * nside**2 for nside in nsides]), strict=True):
        pixels, weights = map(torch.from_numpy, healpy_corners(nside, theta, phi))
        levels.append((grid[pixels] * weights[..., None]).sum(0).T)
    return torch.cat(levels)


@pytest.mark.parametrize("nside", [*NSIDES, 3, 48])
def test_directions_give_healpys_values(each_backend, nside):
    backend, device = each_backend
    theta, phi = hard_directions(nside)
    table, expected = sparse_map(nside, theta, phi, device)
    found = look_up(backend, table, Pyramid([healpix_rings(nside)], device), directions(theta, phi, device))
    np.testing.assert_allclose(found[0], expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("nest", [False, True])
@pytest.mark.parametrize(
    ("grid", "nside"), [*((n, min(2 * n, 8192)) for n in NSIDES), (1, 1), (1, 8192), (4096, 64), (8192, 2048)]
)
def test_pixels_give_healpys_values(each_backend, grid, nside, nest):
    backend, device = each_backend
    pixels = hp.ang2pix(nside, *hard_directions(nside), nest=nest)
    table, expected = sparse_map(grid, *hp.pix2ang(nside, pixels, nest=nest), device)
    pyramid = Pyramid([healpix_rings(grid)], device)
    points = pyramid.samples(Pixels(Healpix(nside), torch.tensor(pixels, device=device), 1, ring_order=not nest))
    np.testing.assert_allclose(look_up(backend, table, pyramid, points)[0], expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("nest", [False, True])
def test_a_grid_read_at_its_own_pixels_is_exact(each_backend, nest):
    backend, device = each_backend
    pyramid, table = Pyramid([healpix_rings(8)], device), torch.randn(768, 1)
    found = look_up(
        backend,
        table.to(device),
        pyramid,
        pyramid.samples(Pixels(Healpix(8), torch.arange(3, device=device), 256, ring_order=not nest)),
    )
    np.testing.assert_array_equal(found[0], hp.reorder(table[:, 0].numpy(), r2n=True) if nest else table[:, 0])


def sample_points(kind, pyramid):
    """Return points of an odd count, or tiles, and their angles."""
    if kind == "directions":
        theta, phi = hard_directions(8, count=37)
        return directions(theta, phi, pyramid.device), theta, phi
    nside, size, tiles = {"tiles": (64, 256, [0, 15, 70, 176]), "rings": (24, 64, [0, 50, 107])}[kind]
    points = pyramid.samples(
        Pixels(Healpix(nside), torch.tensor(tiles, device=pyramid.device), size, ring_order=kind != "tiles")
    )
    return points, *hp.pix2ang(nside, (np.array(tiles)[:, None] * size + np.arange(size)).ravel(), nest=kind == "tiles")


@pytest.mark.parametrize(
    ("kind", "width"), [("tiles", 2), ("tiles", 3), ("rings", 1), ("directions", 2), ("directions", 19)]
)
def test_all_levels_and_their_transpose_agree_with_autograd(each_backend, kind, width):
    backend, device = each_backend
    nsides, summed = [1, 8, 32, 128] if kind != "directions" else [1, 8], min(width, 2)
    pyramid = Pyramid([healpix_rings(nside) for nside in nsides], device)
    points, theta, phi = sample_points(kind, pyramid)
    table = torch.randn(pyramid.rows, width, requires_grad=True)
    features = reference_lookup(table, nsides, theta, phi)
    sums = features.view(len(nsides), width, -1)[:, :summed].sum(0)

    found_sums = torch.full(sums.shape, np.nan, device=device)
    found = look_up(backend, table.detach().to(device), pyramid, points, sums=found_sums)
    torch.testing.assert_close(found, features.float(), atol=1e-5, rtol=0)
    torch.testing.assert_close(found_sums.cpu(), sums.float(), atol=1e-5, rtol=0)

    cotangents = torch.randn(features.shape), torch.randn(sums.shape)
    (expected,) = torch.autograd.grad((features, sums), table, [c.double() for c in cotangents])
    gradient = torch.zeros_like(table, device=device)
    touched = torch.zeros((pyramid.rows >> PAGE_BITS) + 1, dtype=torch.int8, device=device)
    backend.scatter(gradient, pyramid.stencils, points, *(c.to(device) for c in cotangents), touched)
    torch.testing.assert_close(gradient.cpu(), expected, atol=1e-4, rtol=1e-5)
    assert touched[(gradient[COARSE_ROWS:].any(1).nonzero() + COARSE_ROWS) >> PAGE_BITS].all()
    assert kind != "tiles" or touched.float().mean() < 0.3


def test_offsets_past_32_bits(each_backend):
    backend, device = each_backend
    nside, theta, phi = 8192, np.array([2.9, np.pi]), np.array([1.0, 0.0])
    try:
        table = torch.empty(12 * nside**2, 3, device=device)  # 9.7 GB of addresses, few of them touched
    except RuntimeError:
        pytest.skip("there is not enough memory")
    pixels, weights = healpy_corners(nside, theta, phi)
    assert 3 * pixels.min() > 2**31
    table[pixels] = 0
    pyramid, points = Pyramid([healpix_rings(nside)], device), directions(theta, phi, device)
    backend.scatter(table, pyramid.stencils, points, torch.ones(3, 2, device=device))
    np.testing.assert_allclose(table[pixels][..., 2].cpu(), weights, atol=1e-6)
    np.testing.assert_allclose(look_up(backend, table, pyramid, points)[2], (weights**2).sum(0), atol=1e-6)


def test_ordered_scatter_repeats_exactly(each_backend):
    backend, device = each_backend
    pyramid = Pyramid([healpix_rings(1), healpix_rings(16)], device)
    points, *_ = sample_points("tiles", pyramid)
    cotangent = torch.randn(4, points.size, device=device)
    dtypes = backend.ordered_dtype, backend.ordered_dtype, torch.float32
    first, second, plain = (torch.zeros(pyramid.rows, 2, dtype=dtype, device=device) for dtype in dtypes)
    for table in first, second, plain:
        backend.scatter(table, pyramid.stencils, points, cotangent)
    assert torch.equal(first, second)
    unit = 1 if first.is_floating_point() else FIXED_POINT_UNIT
    torch.testing.assert_close(first.float() * unit, plain, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("mode", [ALONG_THETA, ALONG_PHI])
def test_slopes_match_differences_of_healpy(each_backend, mode):
    backend, device = each_backend
    rng = np.random.default_rng(0)
    theta, phi = rng.uniform(0.01, np.pi - 0.01, 201), rng.uniform(0, 2 * np.pi, 201)
    pyramid, step = Pyramid([healpix_rings(1), healpix_rings(4)], device), np.eye(2)[mode - ALONG_THETA] * 1e-7
    table = torch.randn(pyramid.rows, 2)
    ahead, behind = (reference_lookup(table, [1, 4], theta + s * step[0], phi + s * step[1]) for s in (1, -1))
    found = look_up(backend, table.to(device), pyramid, directions(theta, phi, device), mode=mode)
    torch.testing.assert_close(found, ((ahead - behind) / 2e-7).float(), atol=1e-4, rtol=1e-4)


def test_a_direction_that_is_not_finite_affects_only_itself(each_backend):
    backend, device = each_backend
    pyramid = Pyramid([healpix_rings(1), healpix_rings(8)], device)
    points = directions([np.nan, 1.0, 1.0, np.float64(1.0)], [0.0, np.nan, np.inf, np.float64(2.0)], device)
    table = torch.randn(pyramid.rows, 2, device=device)
    assert look_up(backend, table, pyramid, points).isnan().tolist() == [[True, True, True, False]] * 4
    gradient = torch.zeros_like(table)
    backend.scatter(gradient, pyramid.stencils, points, torch.ones(4, 4, device=device))
    assert gradient.sum().item() == pytest.approx(4)


def test_a_window_holds_its_region_and_is_zero_far_away(each_backend):
    backend, device = each_backend
    region = Region(nside=32, north=20, south=50, west=TURN * 15 // 16, width=TURN // 8)  # across the seam
    full, window = healpix_rings(32), healpix_window(32, region)
    kept = np.concatenate(
        [
            s + (f + np.arange(n)) % c
            for s, f, n, c in zip(full.start, window.first, window.stored, full.count, strict=True)
        ]
    )
    assert len(kept) < full.cells / 8
    rng = np.random.default_rng(0)
    theta = np.r_[rng.uniform(full.theta[19], full.theta[49], 200), 0.0, 3.0, 1.0]
    phi = np.r_[rng.uniform(-np.pi / 8, np.pi / 8, 200), 0.0, 0.0, 3.0]
    table = torch.randn(full.cells, 2, requires_grad=True)
    expected = reference_lookup(table, [32], theta, phi) * (torch.arange(203) < 200)
    pyramid, points = Pyramid([window], device), directions(theta, phi, device)
    torch.testing.assert_close(look_up(backend, table.detach()[kept].to(device), pyramid, points), expected.float())

    cotangent, gradient = torch.randn(2, 203), torch.zeros(len(kept), 2, device=device)
    backend.scatter(gradient, pyramid.stencils, points, cotangent.to(device))
    torch.testing.assert_close(gradient.cpu(), torch.autograd.grad(expected, table, cotangent.double())[0][kept])


@pytest.mark.parametrize("nside", [1, 6, 8192])
def test_corners_are_healpys(each_backend, nside):
    backend, device = each_backend
    rng = np.random.default_rng(0)
    theta, phi = np.r_[1e-5, np.pi - 1e-5, rng.uniform(0, np.pi, 199)], rng.uniform(0, 2 * np.pi, 201)
    rows, weights = backend.corners(Pyramid([healpix_rings(nside)], device).stencils, directions(theta, phi, device))
    expected = hp.get_interp_weights(nside, theta, phi)
    np.testing.assert_array_equal(rows.cpu(), expected[0])
    np.testing.assert_allclose(weights.cpu(), expected[1], atol=1e-6)
