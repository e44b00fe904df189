"""HealpixGrid and EquirectGrid under every kind of differentiation, and with `smooth` and `sparse`."""

import copy
import math

import pytest
import torch
from torch import func
from torch.autograd import forward_ad, grad, gradcheck, gradgradcheck

from fasthp import EquirectGrid, HealpixGrid, InputError
from fasthp.ops.geometry import pyramid_of
from tests.models.test_grid_modules import angles

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.jit.script|non-contiguous)")  # within torch
each_grid = pytest.mark.parametrize(("kind", "size"), [(HealpixGrid, 4), (EquirectGrid, 20)])
each_basis = pytest.mark.parametrize("smooth", [False, True])


def random_grid(kind, size, **options):
    grid = kind(size, **options)
    torch.nn.init.normal_(grid.table)
    return grid


def some_points(n=6, device="cpu"):
    theta, phi = angles(n)
    theta[0], theta[1] = 0.05, 3.1
    return theta.to(device).requires_grad_(), phi.to(device).requires_grad_()


def gradient_and_laplacian(values, theta, phi):
    south, east = grad(values.sum(), [theta, phi], create_graph=True)
    (across,) = grad((theta.sin() * south).sum(), theta, create_graph=True)
    (along,) = grad(east.sum(), phi, create_graph=True)
    return south, east / theta.sin(), (across + along / theta.sin()) / theta.sin()


@each_grid
@each_basis
def test_derivatives_agree_with_differences(kind, size, smooth):
    grid = random_grid(kind, size, smooth=smooth).double()

    def read(table, theta, phi):
        return func.functional_call(grid, {"table": table}, (theta, phi))

    inputs = grid.table, *some_points()
    assert gradcheck(read, inputs, fast_mode=True, check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(read, inputs, fast_mode=True, check_fwd_over_rev=True)


@each_grid
def test_the_kernels_path_has_the_same_derivatives_to_second_order(device, kind, size):
    grid, (theta, phi), results = random_grid(kind, size).to(device), some_points(300, device), []
    with torch.no_grad():
        theta[2:6], phi[2:6] = theta.new_tensor([0, math.pi, math.pi / 2, 1]), 0  # on the edges of cells
    for module in grid, copy.deepcopy(grid).double():
        inputs = module.table, theta, phi
        values = module(theta, phi + 1e-4 * module(theta, phi)[:, 0].square() * (phi != 0)).sin()
        first = grad(values.sum(), inputs, retain_graph=True)
        again = grad(values.sum(), inputs, create_graph=True)
        results.append([values, *first, *again, *grad(sum(part.square().sum() for part in again), inputs)])
    for found, expected in zip(*results, strict=True):
        assert (found - expected).abs().max() < 1e-4 * expected.abs().max()


@each_grid
@each_basis
def test_torch_func_agrees_with_autograd(device, kind, size, smooth):
    grid, (theta, phi) = random_grid(kind, size, smooth=smooth).to(device), some_points(device=device)
    points = torch.stack([theta, phi], 1).detach()

    def one(point, table=grid.table):
        return func.functional_call(grid, {"table": table}, tuple(point)).sin().sum()

    def close(found, expected):
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3, check_dtype=False)

    *slopes, to_table = grad(grid(theta, phi).sin().sum(), [theta, phi, grid.table], create_graph=True)
    hessians = torch.stack([torch.stack(grad(one.sum(), [theta, phi], retain_graph=True), 1) for one in slopes], 1)
    for transform in func.grad, func.jacrev, func.jacfwd:
        close(func.vmap(transform(one))(points), torch.stack(slopes, 1))
    close(func.vmap(func.hessian(one))(points), hessians)
    close(func.vmap(func.grad(one, 1), (0, None))(points, grid.table).sum(0), to_table)
    with forward_ad.dual_level():
        values = grid(forward_ad.make_dual(theta.detach(), torch.ones_like(theta)), phi).sin().sum(1)
        close(forward_ad.unpack_dual(values).tangent, slopes[0])
    members = grid, random_grid(kind, size, smooth=smooth).to(device)
    ensemble = func.vmap(lambda *state: func.functional_call(grid, state, (theta, phi)))
    close(ensemble(*func.stack_module_state(members)), torch.stack([member(theta, phi) for member in members]))
    with pytest.raises(InputError, match="beyond a pole"):
        func.vmap(one)(points + 1)


@pytest.mark.parametrize(("kind", "size"), [(HealpixGrid, 1), (HealpixGrid, 8), (EquirectGrid, 3), (EquirectGrid, 17)])
def test_a_smooth_grid_has_no_step_in_two_derivatives_on_rings_cells_or_poles(kind, size):
    grid = random_grid(kind, size, levels=1, features=1, smooth=True).double()
    rings = grid.levels.rings[0]
    theta = torch.tensor([*rings.theta[rings.count > 1], math.pi / 4, math.pi / 2]).repeat(16)
    phi = torch.arange(16.0, dtype=torch.float64).repeat_interleave(len(theta) // 16) * math.pi / 8
    poles = torch.tensor([[0, 0, 1.0], [0, 0, -1.0]])
    places = torch.cat([torch.stack([theta.sin() * phi.cos(), theta.sin() * phi.sin(), theta.cos()], 1), poles])

    def in_space(place):
        return grid(torch.atan2(place[:2].norm(), place[2]), torch.atan2(place[1], place[0]))[0]

    step = 1e-5 * torch.randn_like(places) / size
    for function in in_space, func.grad(in_space), func.jacrev(func.grad(in_space)):
        one, other = func.vmap(function)(torch.cat([places + step, places - step])).chunk(2)
        assert (one - other).abs().max() < 1e-3 * one.abs().max()


@pytest.mark.parametrize(("kind", "size"), [(HealpixGrid, 32), (EquirectGrid, 91)])
def test_a_smooth_grid_that_holds_a_harmonic_has_its_gradient_and_laplacian(kind, size):
    def harmonic(theta, phi):
        return theta.sin() * theta.cos() * phi.cos() + 1.5 * theta.cos() ** 2 - 0.5

    grid = kind(size, levels=1, features=1, smooth=True).double()
    cells = pyramid_of(grid.levels, torch.device("cpu")).centres(0, torch.arange(len(grid.table)))
    grid.table.data[:, 0] = harmonic(*cells)
    theta, phi = some_points(500)
    found = gradient_and_laplacian(grid(theta, phi), theta, phi)
    expected = *gradient_and_laplacian(harmonic(theta, phi), theta, phi)[:2], -6 * harmonic(theta, phi)
    for one, truth, share in zip(found, expected, (0.01, 0.01, 0.06), strict=True):
        assert (one - truth).norm() < share * truth.norm()


@each_basis
def test_sparse_gradients_are_the_dense_ones_and_move_only_their_rows(device, smooth):
    dense = random_grid(HealpixGrid, 16, levels=2, smooth=smooth).to(device)
    sparse = HealpixGrid(16, levels=2, smooth=smooth, sparse=True).to(device)
    sparse.load_state_dict(dense.state_dict())
    theta, phi = some_points(9, device)
    lost = torch.where(torch.arange(9, device=device) == 8, math.nan, phi.detach())
    for grid in dense, sparse:
        values = grid(theta, lost)
        assert values[8].isnan().all()
        (slope,) = grad(values[:8].sum(), theta, create_graph=True)
        (values[:8].square().sum() + slope.square().sum() / 100).backward()
    assert sparse.table.grad.is_sparse
    torch.testing.assert_close(sparse.table.grad.to_dense(), dense.table.grad)
    torch.optim.SparseAdam(sparse.parameters(), 0.1).step()
    moved = (sparse.table != dense.table).any(1)
    assert 0 < moved.sum() < len(moved) / 4 and (moved <= (dense.table.grad != 0).any(1)).all()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_smooth_grid_takes_any_shape_dtype_and_compilation(device):
    grid, (theta, phi) = HealpixGrid(2, smooth=True).to(device), angles(5, device)
    assert grid(theta[:0], phi[:0]).shape == (0, 4) and list(grid.state_dict()) == ["table"]
    at_poles = grid(torch.tensor([[0.0], [math.pi]]), phi)
    assert at_poles.shape == (2, 5, 4) and (at_poles - at_poles[:, :1]).abs().max() < 1e-8
    torch.testing.assert_close(copy.deepcopy(grid).half()(theta, phi), grid(theta, phi).half())
    torch.testing.assert_close(torch.compile(grid, fullgraph=True, backend="eager")(theta, phi), grid(theta, phi))
