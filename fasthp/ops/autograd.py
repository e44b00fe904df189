"""The lookup as a torch operator, so that autograd, autocast and torch.compile can use it."""

from typing import Any

import torch
from torch import Tensor

from fasthp.kernels.operands import ALONG_PHI, ALONG_THETA, VALUE, Directions, Stencils
from fasthp.ops.backend import backend_for, large_zeros, running_on
from fasthp.ops.geometry import check_colatitude


def interpolate(table: Tensor, stencils: Stencils, theta: Tensor, phi: Tensor) -> Tensor:
    """Return [levels * features, n] in float32, differentiable in `table` [rows, features] and both angles [n]."""
    angles = theta.double().contiguous(), phi.double().contiguous()
    entries, edges, level_cells, windowed = stencils
    return _lookup(table.float().contiguous(), *angles, entries, edges, list(level_cells), windowed, VALUE)


def corner_weights(stencils: Stencils, samples: Directions) -> tuple[Tensor, Tensor]:
    """Return the first level's weights [4, n], which have their slopes in both angles, and their rows."""
    fixed, corners = Directions(*(angle.detach() for angle in samples)), backend_for(samples.theta.device).corners
    rows, weights = corners(stencils, fixed, VALUE)
    for mode, angle, place in zip((ALONG_THETA, ALONG_PHI), samples, fixed, strict=True):
        weights = weights + corners(stencils, fixed, mode)[1] * (angle - place).float()
    return weights, rows


@torch.library.custom_op("fasthp::lookup", mutates_args=())
def _lookup(
    table: Tensor,
    theta: Tensor,
    phi: Tensor,
    entries: Tensor,
    edges: Tensor,
    level_cells: list[int],
    windowed: bool,
    mode: int,
) -> Tensor:
    check_colatitude(theta)
    features = _empty_features(table, theta, phi, entries)
    stencils = Stencils(entries, edges, tuple(level_cells), windowed)
    with running_on(table.device):
        backend_for(table.device).lookup(table, stencils, Directions(theta, phi), features, mode=mode)
    return features


@torch.library.custom_op("fasthp::scatter", mutates_args=())
def _scatter(
    features: Tensor,
    rows: int,
    theta: Tensor,
    phi: Tensor,
    entries: Tensor,
    edges: Tensor,
    level_cells: list[int],
    windowed: bool,
) -> Tensor:
    table = large_zeros((rows, len(features) // len(entries)), features.dtype, features.device)
    stencils = Stencils(entries, edges, tuple(level_cells), windowed)
    with running_on(table.device):
        backend_for(table.device).scatter(table, stencils, Directions(theta, phi), features.contiguous())
    return table


def _empty_features(table: Tensor, theta: Tensor, phi: Tensor, entries: Tensor, *_: Any) -> Tensor:
    return table.new_empty((entries.shape[0] * table.shape[1], theta.shape[0]))


def _empty_table(features: Tensor, rows: int, theta: Tensor, phi: Tensor, entries: Tensor, *_: Any) -> Tensor:
    return features.new_empty((rows, features.shape[0] // entries.shape[0]))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.layout = inputs[5:7]


def _backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
    table, geometry = ctx.saved_tensors[0], [*ctx.saved_tensors[1:], *ctx.layout]
    table_gradient = _scatter(cotangent, table.shape[0], *geometry) if ctx.needs_input_grad[0] else None
    slopes = [
        (cotangent * _slope(table, geometry, mode)).sum(0).double() if needed else None
        for mode, needed in zip((ALONG_THETA, ALONG_PHI), ctx.needs_input_grad[1:3], strict=True)
    ]
    return table_gradient, *slopes, None, None, None, None, None


def _slope(table: Tensor, geometry: list[Any], mode: int) -> Tensor:
    if torch.is_grad_enabled():
        raise NotImplementedError("a HEALPix lookup has no second derivatives: leave out create_graph=True")
    return _lookup(table, *geometry, mode)


_lookup.register_fake(_empty_features)
_scatter.register_fake(_empty_table)
_lookup.register_autograd(_backward, setup_context=_remember)
