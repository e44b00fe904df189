"""A decoder's two kernels on both back ends, against healpy and autograd."""

import healpy as hp
import numpy as np
import pytest
import torch

from fasthp.kernels.operands import FIXED_POINT_UNIT, LATENT_GAIN, PAGE_BITS, STIFFEST, AdamState, Directions, Gradients
from fasthp.ops.geometry import Pyramid
from fasthp.sphere.grids import healpix_rings

NSIDE = 4


def setting(backend, device, fields, features):
    pyramid, table = Pyramid([healpix_rings(NSIDE)], device), torch.randn(12 * NSIDE**2, fields * features)
    angles = torch.rand(2, 300, dtype=torch.float64) * torch.tensor([[np.pi], [2 * np.pi]])
    rows, weights = hp.get_interp_weights(NSIDE, *angles.numpy())
    corners = backend.gather_corners(table.to(device), pyramid.stencils, Directions(*angles.to(device)), fields)
    cells = table[torch.tensor(rows)].unflatten(2, (fields, features)).permute(2, 1, 0, 3)
    return corners, cells, torch.tensor(weights.T).float(), rows


def formula(cells, weights):
    """From [fields, n, corners, features] to the inputs [fields, n, k], the sums and the scales."""
    sums = (cells[..., 0] * weights).sum(2)
    differences = torch.cat([cells[..., :1] - sums[..., None, None], cells[..., 1:]], 3).flatten(2)
    scales = differences.square().mean(2).sqrt()
    return torch.cat([differences / scales[..., None], (4 * weights - 1).expand(len(cells), -1, -1)], 2), sums, scales


@pytest.mark.parametrize(("fields", "features"), [(1, 2), (3, 1), (2, 3)])
def test_inputs_are_healpys_corners_in_local_units(each_backend, fields, features):
    corners, cells, weights, rows = setting(*each_backend, fields, features)
    inputs, sums, scales = formula(cells, weights)
    np.testing.assert_array_equal(corners.rows.cpu(), rows)
    torch.testing.assert_close(corners.inputs.cpu().float(), inputs.flatten(0, 1).T, atol=3e-3, rtol=0)
    torch.testing.assert_close((corners.sums.cpu(), corners.scales.cpu()), (sums, scales))


@pytest.mark.parametrize(("fields", "features", "ordered"), [(1, 2, False), (2, 3, False), (1, 2, True)])
def test_gradients_are_autograds_shortened_where_stiff(each_backend, fields, features, ordered):
    backend, device = each_backend
    corners, cells, weights, rows = setting(backend, device, fields, features)
    inputs, sums, scales = formula(cells.requires_grad_(), weights)
    outputs = (inputs @ torch.randn(inputs.shape[2], 5) / 3).tanh().sum(2) / 3
    errors = torch.randn_like(outputs) * (torch.arange(outputs.shape[1]) % 9 > 0)
    (input_gradients,) = torch.autograd.grad(outputs, inputs, errors, retain_graph=True)
    (slopes,) = torch.autograd.grad((sums + scales * outputs).sum(), cells)
    speeds = torch.tensor([1.0] + [LATENT_GAIN] * (features - 1))
    damping = (STIFFEST / (speeds * slopes.abs().sum(2).square()).sum(2)).clamp(max=1)
    assert 0 < (damping < 1).float().mean() < 1
    changes = (errors * scales * damping).detach()[..., None, None] * speeds * slopes
    gains = torch.rand(12 * NSIDE**2, fields * features)
    expected = torch.zeros_like(gains).index_add_(
        0, torch.tensor(rows).flatten(), changes.permute(2, 1, 0, 3).flatten(0, 1).flatten(1)
    )

    table = torch.zeros(gains.shape, dtype=backend.ordered_dtype if ordered else torch.float32, device=device)
    touched = torch.zeros(len(table) >> PAGE_BITS, dtype=torch.int8, device=device)
    features_gradients = input_gradients.flatten(0, 1).T.contiguous().to(device, backend.feature_dtype)
    gradients = Gradients(errors.view(1, -1).to(device), features_gradients, None)
    state = AdamState(None, table, None, None, touched)
    backend.scatter_corners(state, corners, outputs.detach().to(device), gradients, gains.to(device))
    found = table.cpu() * (1 if table.is_floating_point() else FIXED_POINT_UNIT)
    torch.testing.assert_close(found, expected * gains, atol=0.02, rtol=0)
    assert touched.cpu()[expected.any(1).nonzero()[:, 0] >> PAGE_BITS].all()
