"""The lookup for autograd, autocast, torch.compile and torch.func.

Values and first derivatives in reverse mode come from the kernels. All else comes from the same formula in torch's own
operations, which it can batch and differentiate to any order.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional

from fasthp.kernels.operands import ALONG_PHI, ALONG_THETA, LONGITUDE_BITS, VALUE, Directions, Stencils
from fasthp.ops.backend import backend_for, large_zeros, running_on
from fasthp.ops.geometry import check_colatitude, last_not_above, transforming


def interpolate(table: Tensor, stencils: Stencils, theta: Tensor, phi: Tensor, *, sparse: bool = False) -> Tensor:
    """Return [levels * features, n], differentiable in `table` [rows, features] and both angles [n].

    The result is float64 for such a table, and otherwise float32.
    """
    angles = theta.double().contiguous(), phi.double().contiguous()
    if transforming() or table.dtype == torch.float64:
        return _in_torch(table, stencils, Directions(*angles), sparse)
    entries, edges, level_cells, windowed = stencils
    return _lookup(table.float().contiguous(), *angles, entries, edges, list(level_cells), windowed, sparse, VALUE)


def on_sphere(points: Directions) -> tuple[Directions, Tensor]:
    """Return points that can all be looked up, and which of them were numbers."""
    if not torch.compiler.is_compiling():  # a compiled graph cannot wait for the answer
        check_colatitude(points.theta)
    known = points.theta.isfinite() & points.phi.isfinite()
    theta, phi = (angle.where(known, 0.0) for angle in points)
    return Directions(theta + (theta.clamp(0, math.pi) - theta).detach(), phi), known


def weighted_rows(table: Tensor, rows: Tensor, weights: Tensor, sparse: bool) -> Tensor:
    """Return [..., features]: the sum over the first axis of `weights` times those `rows` of the table."""
    dtype = torch.promote_types(table.dtype, torch.float32)
    sparse = sparse and not torch._C._are_functorch_transforms_active()  # torch.func has no sparse tensors
    return (functional.embedding(rows, table, sparse=sparse).to(dtype) * weights.to(dtype)[..., None]).sum(0)


def corner_weights(stencils: Stencils, samples: Directions) -> tuple[Tensor, Tensor]:
    """Return the first level's weights [4, n] in float32, which are differentiable in both angles, and their rows."""
    rows, weights = _stencils_in_torch(stencils.levels(0, 1), samples)
    return weights[:, 0].float(), rows[:, 0]


def _stencils_in_torch(stencils: Stencils, points: Directions) -> tuple[Tensor, Tensor]:
    """Return the kernels' rows and weights, [4, levels, n]."""
    entries, edges, (theta, phi) = stencils.entries, stencils.edges, points
    band = last_not_above(edges, theta).clamp(0, len(edges) - 2)
    position = (theta - edges[band]) / (edges[band + 1] - edges[band])
    offset, sizes, phase = entries[:, band, :, :3].long().permute(3, 2, 0, 1)  # [rings, levels, n]
    start, slope = entries.view(torch.float32)[:, band, :, 3].permute(2, 0, 1)
    count, stored, is_pole = sizes & 0xFFFF, (sizes >> 16) & 0xFFFF, phase < 0
    turns = phi * (0.5 / math.pi)
    turns = turns - turns.detach().floor()
    # In the kernels' integers, so that a point between two cells gets the slope of the same one.
    west = (((turns.detach() * 2**LONGITUDE_BITS).long() * count >> LONGITUDE_BITS - 1) - phase.abs()) >> 1
    fraction = turns * count - (west + phase.abs().double() / 2)
    cells = torch.stack([west, west + 1], 1) % count[:, None]
    is_stored = cells.amax(1) < stored
    south = start + slope * position
    shares = torch.stack([1 - south, south]) * is_stored
    # A pole's weight goes evenly to the four cells around it, whatever the longitude.
    even = (shares * is_pole).sum(0) / 4
    weights = (shares * ~is_pole)[:, None] * torch.stack([1 - fraction, fraction], 1) + even
    return ((offset[:, None] + cells) * is_stored[:, None]).flatten(0, 1), weights.flatten(0, 1)


def _in_torch(table: Tensor, stencils: Stencils, points: Directions, sparse: bool) -> Tensor:
    points, known = on_sphere(points)
    features = weighted_rows(table, *_stencils_in_torch(stencils, points), sparse)
    return features.transpose(1, 2).flatten(0, 1).where(known, math.nan)


@torch.library.custom_op("fasthp::lookup", mutates_args=())
def _lookup(
    table: Tensor,
    theta: Tensor,
    phi: Tensor,
    entries: Tensor,
    edges: Tensor,
    level_cells: list[int],
    windowed: bool,
    sparse: bool,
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


def _sparse_scatter(features: Tensor, table: Tensor, stencils: Stencils, points: Directions) -> Tensor:
    """As for an embedding, a row is listed once for each use."""
    levels, corners = len(stencils.entries), backend_for(table.device).corners
    with running_on(table.device):
        found = [corners(stencils.levels(level, level + 1), points) for level in range(levels)]
    rows, weights = map(torch.stack, zip(*found, strict=True))
    values = weights[..., None] * features.unflatten(0, (levels, -1)).transpose(1, 2)[:, None]
    values = values.masked_fill_(weights.isnan()[..., None], 0).flatten(0, 2)
    return torch.sparse_coo_tensor(rows.view(1, -1), values, table.shape, check_invariants=False)


def _empty_features(table: Tensor, theta: Tensor, phi: Tensor, entries: Tensor, *_: Any) -> Tensor:
    return table.new_empty((entries.shape[0] * table.shape[1], theta.shape[0]))


def _empty_table(features: Tensor, rows: int, theta: Tensor, phi: Tensor, entries: Tensor, *_: Any) -> Tensor:
    return features.new_empty((rows, features.shape[0] // entries.shape[0]))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.level_cells, ctx.windowed, ctx.sparse = inputs[5:8]


def _backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
    table, theta, phi, entries, edges = ctx.saved_tensors
    stencils, needed = Stencils(entries, edges, ctx.level_cells, ctx.windowed), ctx.needs_input_grad[:3]
    if torch.is_grad_enabled() or forward_ad.unpack_dual(cotangent).tangent is not None:
        gradients = _differentiable_gradients([table, theta, phi], needed, stencils, cotangent, ctx.sparse)
        return *gradients, *[None] * 6
    gradients = [None] * 3
    if needed[0] and ctx.sparse:
        gradients[0] = _sparse_scatter(cotangent, table, stencils, Directions(theta, phi))
    elif needed[0]:
        gradients[0] = _scatter(cotangent, table.shape[0], theta, phi, *stencils)
    for place, mode in enumerate((ALONG_THETA, ALONG_PHI), 1):
        if needed[place]:
            gradients[place] = (cotangent * _lookup(table, theta, phi, *stencils, False, mode)).sum(0).double()
    return *gradients, *[None] * 6


def _differentiable_gradients(
    inputs: list[Tensor], needed: tuple[bool, ...], stencils: Stencils, cotangent: Tensor, sparse: bool
) -> list[Tensor | None]:
    with torch.enable_grad():
        # Aliases keep the derivatives partial where one input was worked out from another.
        table, theta, phi = aliases = [torch.ops.aten.alias(tensor) for tensor in inputs]
        features = _in_torch(table, stencils, Directions(theta, phi), sparse)
    wanted = [alias for alias, is_needed in zip(aliases, needed, strict=True) if is_needed]
    gradients = iter(torch.autograd.grad(features, wanted, cotangent, create_graph=torch.is_grad_enabled()))
    return [next(gradients) if is_needed else None for is_needed in needed]


_lookup.register_fake(_empty_features)
_scatter.register_fake(_empty_table)
_lookup.register_autograd(_backward, setup_context=_remember)
