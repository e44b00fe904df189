"""The PyTorch-facing pieces: HealpixGrid, get_interp_weights and pixel numbering."""

import copy

import healpy as hp
import numpy as np
import pytest
import torch

from fasthp import HealpixGrid, InputError, get_interp_weights
from fasthp.sphere.pixels import ang2pix


def angles(n, device="cpu"):
    z, turns = torch.rand(2, n, dtype=torch.float64)
    return torch.arccos(2 * z - 1).to(device), (20 * turns - 10).to(device)


@pytest.mark.parametrize(
    ("nside", "nest"), [(1, True), (1, False), (5, False), (64, True), (8192, True), (8192, False)]
)
def test_weights_and_pixel_numbers_are_healpys(device, nside, nest):
    theta, phi = angles(3000)
    theta[:40] = torch.cat([torch.rand(20) / nside, np.pi - torch.rand(20) / nside])
    pixels, weights = get_interp_weights(nside, theta.to(device), phi.to(device), nest=nest)
    expected = hp.get_interp_weights(nside, theta.numpy(), phi.numpy() % (2 * np.pi), nest=nest)
    np.testing.assert_array_equal(pixels.cpu(), expected[0])
    np.testing.assert_allclose(weights.cpu(), expected[1], atol=1e-6)
    found = ang2pix(nside, theta.to(device), phi.to(device), nest=nest)
    np.testing.assert_array_equal(found.cpu(), hp.ang2pix(nside, theta.numpy(), phi.numpy(), nest=nest))


def test_weights_take_numbers_and_refuse_nonsense():
    pixels, weights = get_interp_weights(4, 0.3, 1.0)
    assert pixels.tolist() == hp.get_interp_weights(4, 0.3, 1.0)[0].tolist() and weights.dtype == torch.float64
    for arguments in (0, 1.0, 1.0), (16384, 1.0, 1.0), (3, 1.0, 1.0, True), (4, 3.2, 0.0), (4, [1, 2], [1, 2, 3]):
        with pytest.raises(InputError):
            get_interp_weights(*arguments)


def test_values_and_gradients(device):
    grid, (theta, phi) = HealpixGrid(8, features=3, levels=2).to(device), angles(101)
    torch.nn.init.normal_(grid.table)
    table, levels = grid.table.detach().cpu().double().requires_grad_(), []
    for nside, level in zip((4, 8), table.split([192, 768]), strict=True):
        pixels, weights = hp.get_interp_weights(nside, theta.numpy(), phi.numpy() % (2 * np.pi))
        levels.append((level[pixels] * torch.from_numpy(weights)[..., None]).sum(0))
    expected, cotangent = torch.cat(levels, 1), torch.randn(101, 6)
    coordinates = [angle.to(device).requires_grad_() for angle in (theta, phi)]
    found = grid(*coordinates)
    torch.testing.assert_close(found.cpu(), expected.float())
    gradients = torch.autograd.grad(found, [grid.table, *coordinates], cotangent.to(device))
    torch.testing.assert_close(gradients[0].cpu(), torch.autograd.grad(expected, table, cotangent.double())[0].float())
    for axis, (dt, dp) in enumerate(np.eye(2) * 1e-3, 1):
        slope = ((grid(theta + dt, phi + dp) - grid(theta - dt, phi - dp)).cpu() * cotangent).sum(1) / 2e-3
        assert (slope - gradients[axis].cpu()).abs().median() < 2e-3  # a few steps cross into another cell


def test_shapes_poles_and_casts(device):
    grid = HealpixGrid(4).to(device)
    assert grid(torch.zeros(0), torch.zeros(0)).shape == (0, 6)
    at_poles = grid(torch.tensor([[0.0], [np.pi]]), torch.linspace(-7, 7, 5))
    assert at_poles.shape == (2, 5, 6) and (at_poles - at_poles[:, :1]).abs().max() < 1e-8
    theta, phi = angles(50)
    halved = copy.deepcopy(grid).half()
    torch.testing.assert_close(halved(theta, phi), grid(theta, phi).half())
    assert list(grid.state_dict()) == ["table"]
    with pytest.raises(InputError, match="beyond a pole"):
        grid(torch.tensor([3.2]), torch.tensor([0.0]))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_learns_inside_a_compiled_model_under_autocast(device):
    grid, head = HealpixGrid(8).to(device), torch.nn.Linear(8, 1).to(device)
    predict = torch.compile(lambda theta, phi: head(grid(theta, phi))[:, 0], fullgraph=True, backend="aot_eager")
    optimiser = torch.optim.Adam([grid.table, *head.parameters()], 0.03)
    for _ in range(100):
        theta, phi = angles(500, device)
        with torch.autocast(device, torch.bfloat16):
            loss = (predict(theta, phi) - theta.sin() * phi.cos()).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    assert loss < 0.01
