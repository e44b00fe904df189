"""The network's step and the optimiser, on both back ends, against autograd and torch.optim."""

import numpy as np
import pytest
import torch

from fasthp.kernels.operands import COARSE_ROWS, FIXED_POINT_UNIT, PAGE_BITS, Adam, AdamState, Loss, Network
from fasthp.kernels.tuning import PORTABLE
from fasthp.ops.cpu import wide as cpu_wide

NETWORKS = [
    Network(22, 64, 2, 1),
    Network(33, 64, 2, 3),
    Network(1, 20, 2, 16),
    Network(22, 256, 4, 1),
    Network(7, 32, 1, 2),
    Network(22, 100, 3, 2),
    Network(224, 100, 3, 5),
]


def relative_error(found, expected):
    return ((found.cpu().double() - expected).norm() / expected.norm()).item()


def near_a_kink(network, weights, features):
    values, near = features.T, torch.tensor(False)
    for layer in network.layers(weights)[:-1]:
        values = values @ layer[:-1] + layer[-1]
        near, values = near | (values.abs() < 1e-3).any(1), values.relu()
    return near


def problem(network, n):
    """Weights and features that float16 holds exactly, sums, and targets with gaps."""
    weights = torch.cat([torch.randn(rows * columns) * (2 / rows) ** 0.5 for rows, columns in network.shapes])
    targets = torch.randn(network.outputs, n)
    targets[:, 5::17] = np.nan
    weights, features = weights.half().float(), torch.randn(network.inputs, n).half().float()
    # In a small batch, one unit that rounding puts on the other side of its ReLU would outweigh every other error.
    while n < 10_000 and (redraw := near_a_kink(network, weights, features)).any():
        features[:, redraw] = torch.randn(network.inputs, int(redraw.sum())).half().float()
    return weights, features, torch.randn_like(targets), targets


def reference(network, weights, features, sums, loss, rounding):
    """Return the outputs and the gradients by autograd, with activations rounded as the back end rounds them."""
    weights, features = weights.double().requires_grad_(), features.double().requires_grad_()
    values = features.T
    for index, layer in enumerate(network.layers(weights)):
        if index:
            values = values.relu()
            values = values + (values.to(rounding) - values).detach()
        values = values @ layer[:-1] + layer[-1]
    outputs = values.T if sums is None else values.T + sums
    errors = (outputs - loss.targets).nan_to_num(0.0)
    counted = 1 if loss.weights is None else loss.weights
    total = loss.scale / 2 * (counted * errors.square()).sum()
    return outputs.detach(), torch.autograd.grad(total, (outputs, features, weights))


def check_step(backend, device, network, weights, features, sums, loss, tolerance=None):
    def moved(tensor):
        return None if tensor is None else tensor.to(device)

    outputs, gradients = reference(network, weights, features, sums, loss, backend.feature_dtype)
    arguments = network, moved(weights), features.to(device, backend.feature_dtype), moved(sums)
    tolerance = tolerance or (1e-5 if backend.feature_dtype == torch.float32 else 5e-3)
    assert relative_error(backend.forward(*arguments), outputs) < min(tolerance, 1e-3)
    found = backend.step(*arguments, loss._replace(targets=moved(loss.targets), weights=moved(loss.weights)))
    assert relative_error(found.outputs, gradients[0]) < tolerance
    assert relative_error(found.features, gradients[1]) < tolerance
    for layer, expected in zip(network.layers(found.weights), network.layers(gradients[2]), strict=True):
        assert relative_error(layer[:-1], expected[:-1]) < tolerance
        assert (layer[-1].cpu() - expected[-1]).norm() < tolerance * expected.norm()


@pytest.fixture
def float32_training(monkeypatch):
    monkeypatch.setattr(cpu_wide, "TRAINING_DTYPE", torch.float32)


@pytest.mark.usefixtures("float32_training")
@pytest.mark.parametrize("n", [1, 333])
@pytest.mark.parametrize("network", NETWORKS, ids=lambda network: "x".join(map(str, network)))
def test_step_agrees_with_autograd(each_backend, network, n):
    weights, features, sums, targets = problem(network, n)
    check_step(*each_backend, network, weights, features, sums, Loss(targets, scale=3.0))


@pytest.mark.usefixtures("float32_training")
@pytest.mark.parametrize("network", [NETWORKS[0], NETWORKS[3]], ids=["narrow", "wide"])
def test_weights(each_backend, network):
    # Enough for several runs of blocks in each persistent program, which the CPU path does not have.
    n = 2_064 if each_backend[0].name != "triton" else 550_016 if torch.cuda.is_available() else 1_040
    weights, features, _, targets = problem(network, n)
    check_step(*each_backend, network, weights, features, None, Loss(targets, torch.rand(n)))


@pytest.mark.parametrize("network", [NETWORKS[1], NETWORKS[3]], ids=["narrow", "wide"])
def test_triton_launch_settings_of_other_cards(triton, monkeypatch, network):
    monkeypatch.setattr("fasthp.kernels.tuning.launches", lambda _: PORTABLE)
    weights, features, sums, targets = problem(network, 99)
    check_step(*triton, network, weights, features, sums, Loss(targets))


def test_bfloat16_training_on_the_cpu_is_close(monkeypatch):
    from fasthp.ops.backend import cpu_backend

    monkeypatch.setattr(cpu_wide, "TRAINING_DTYPE", torch.bfloat16)
    network = Network(22, 128, 2, 1)
    weights, features, sums, targets = problem(network, 20_001)
    check_step(cpu_backend(), "cpu", network, weights, features, sums, Loss(targets), tolerance=0.08)


@pytest.mark.parametrize("beta1", [0.0, 0.9])
@pytest.mark.parametrize("width", [None, 1, 2, 3, 16])
def test_adam_matches_torch_on_touched_rows_and_leaves_the_rest(each_backend, width, beta1):
    backend, device = each_backend
    start = torch.randn((1001,) if width is None else (600 << PAGE_BITS, width))
    rows = torch.rand(len(start)) < 0.05
    expected = start[rows].clone().requires_grad_()
    optimiser = torch.optim.AdamW([expected], 0.01, (beta1, 0.99), 1e-3, weight_decay=0.1)
    gradients, squares, means = torch.zeros(3, *start.shape, device=device)
    touched = None if width is None else torch.zeros(600, dtype=torch.int8, device=device)
    state = AdamState(start.clone().to(device), gradients, squares, means if beta1 else None, touched)
    for step in 1, 2, 3:
        expected.grad = torch.randn_like(expected)
        optimiser.step()
        gradients[rows] = expected.grad.to(device)
        if touched is not None:
            touched[rows.nonzero() >> PAGE_BITS] = 1
        backend.adam(state, Adam(0.02, beta1, 0.99, 1e-3, 0.1), torch.tensor([0.5, step], device=device))
        assert not gradients.any() and (touched is None or not touched.any())
    torch.testing.assert_close(state.values.cpu()[rows], expected.detach())
    assert torch.equal(state.values.cpu()[~rows], start[~rows])


def test_adam_skips_unmarked_pages_and_overflows(each_backend):
    backend, device = each_backend
    values, gradients = torch.zeros(2, COARSE_ROWS + 16, 1, device=device)
    gradients[-24:, 0] = torch.tensor([1] * 8 + [np.inf, np.nan] + [1] * 14)
    touched = torch.zeros(len(values) >> PAGE_BITS, dtype=torch.int8, device=device)
    touched[-2] = 1
    state = AdamState(values, gradients, torch.zeros_like(values), None, touched)
    backend.adam(state, Adam(1.0, 0.0), torch.ones(2, device=device))
    assert values[-24:, 0].tolist() == pytest.approx([-1] * 8 + [0] * 2 + [-1] * 6 + [0] * 8, abs=1e-3)


def test_adam_reads_fixed_point_gradients(triton):
    backend, device = triton
    values, touched = torch.zeros(8, 2, device=device), torch.ones(1, dtype=torch.int8, device=device)
    gradients = torch.full((8, 2), round(-3 / FIXED_POINT_UNIT), device=device)
    state = AdamState(values, gradients, torch.zeros_like(values), None, touched)
    backend.adam(state, Adam(1.0, 0.0, 0.9, 1.0), torch.ones(2, device=device))
    torch.testing.assert_close(values, torch.full_like(values, 0.75))
    assert not gradients.any()
