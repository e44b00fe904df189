"""A pyramid's levels as surfaces with continuous second derivatives on the whole sphere, in torch's own operations.

A level is a cubic B-spline along each ring, and another across the rings, with a knot at each. Such a surface has a
crease at a pole, so there it gives way to the quadratic that fits it best.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fasthp.kernels.operands import Directions
from fasthp.ops.autograd import on_sphere, weighted_rows
from fasthp.ops.geometry import last_not_above
from fasthp.ops.spline import cubic_weights
from fasthp.sphere.grids import Rings

ACROSS = 3  # rings that are repeated beyond each pole
CAP_RINGS = 4  # the radius of a pole's cap. Its inner half is the quadratic alone
PROBE_RADII, PROBE_TURNS = (0.5, 0.75, 1.0), 8  # where the quadratic is fitted, in radii of the cap


class SmoothTables(NamedTuple):
    knots: Tensor  # [levels, rings] float64: colatitudes, which go on beyond the poles
    rings: Tensor  # [levels, rings, 3] int64: the first row; count; the first cell's longitude in half cells
    probes: Tensor  # [2, levels, probes] float64: distances from a pole, and longitudes. The last is at the cap's edge
    fits: Tensor  # [levels, 6, probes] float64: from the values there to a quadratic's coefficients


def smooth_tables(levels: Sequence[Rings]) -> SmoothTables:
    """The levels cover the whole sphere."""
    longest, tables = max(len(rings.theta) for rings in levels) + 2 * ACROSS, []
    for rings, offset in zip(levels, accumulate((rings.cells for rings in levels), initial=0), strict=False):
        # A great circle through the poles meets each ring on both sides, but a pole's own cell once.
        own, far = np.arange(len(rings.theta)), np.flatnonzero(rings.count > 1)[::-1]
        circle, theta = np.concatenate([own, far]), np.concatenate([rings.theta, 2 * math.pi - rings.theta[far]])
        turns, place = np.divmod(np.arange(longest) - ACROSS, len(circle))
        ring, knots = circle[place], theta[place] + 2 * math.pi * turns
        phase = rings.shifted[ring] + (place >= len(own)) * rings.count[ring]
        cap = min(CAP_RINGS * rings.theta[far[-1]], math.pi / 2)
        grid = np.meshgrid(cap * np.array(PROBE_RADII), np.arange(PROBE_TURNS) * (2 * math.pi / PROBE_TURNS))
        probes = torch.tensor(np.stack(grid).reshape(2, -1), device="cpu")
        fit = np.linalg.pinv(_quadratics(probes[0], probes[1], probes[0, -1]).T.numpy())
        tables.append((knots, np.stack([offset + rings.start[ring], rings.count[ring], phase], 1), probes.numpy(), fit))
    knots, entries, all_probes, fits = (torch.tensor(np.stack(table)) for table in zip(*tables, strict=True))
    return SmoothTables(knots, entries, all_probes.transpose(0, 1).contiguous(), fits)


def interpolate_smoothly(table: Tensor, tables: SmoothTables, points: Directions, sparse: bool) -> Tensor:
    """Return [levels * features, n], as `interpolate` does."""
    (theta, phi), known = on_sphere(points)
    (distance, longitude), levels = tables.probes, tables.knots.shape[0]
    all_theta = torch.cat([theta.expand(levels, -1), distance, math.pi - distance], 1)
    all_phi = torch.cat([phi.expand(levels, -1), longitude, longitude], 1)
    values = weighted_rows(table, *_stencils(tables, all_theta, all_phi), sparse)
    spline, probed = values[:, : theta.shape[0]], values[:, theta.shape[0] :].unflatten(1, (2, -1))
    coefficients = (tables.fits[:, None, :, :, None] * probed[:, :, None]).sum(3).to(values.dtype)

    southern, cap = theta > math.pi / 2, distance[:, -1:]
    from_pole = (math.pi - theta).where(southern, theta)
    terms = _quadratics(from_pole, phi, cap).to(values.dtype).permute(1, 2, 0)[..., None]  # [levels, n, 6, 1]
    quadratic = (terms * coefficients[:, 1:].where(southern[:, None, None], coefficients[:, :1])).sum(2)
    inside = (2 - 2 * from_pole / cap).clamp(0, 1).to(values.dtype)[..., None]
    features = spline + (quadratic - spline) * inside**3 * (10 - 15 * inside + 6 * inside**2)
    return features.transpose(1, 2).flatten(0, 1).where(known, math.nan)


def _quadratics(from_pole: Tensor, phi: Tensor, cap: Tensor) -> Tensor:
    """Return [6, ...]: the powers of the coordinates in a pole's stereographic plane, which is 1 at the cap's edge."""
    radius = (from_pole.minimum(cap) / 2).tan() / (cap / 2).tan()
    x, y = radius * phi.cos(), radius * phi.sin()
    return torch.stack([torch.ones_like(x), x, y, x * x, x * y, y * y])


def _stencils(tables: SmoothTables, theta: Tensor, phi: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rows and weights [16, levels, n] at angles [levels, n]."""
    steps = torch.arange(-2, 4, device=theta.device)[:, None, None]
    level = torch.arange(theta.shape[0], device=theta.device)[:, None]
    above = last_not_above(tables.knots, theta)
    across = _basis(theta - tables.knots[level, above + steps])
    offset, count, phase = tables.rings[level, above + steps[1:5]].unbind(-1)
    along = phi * (0.5 / math.pi) * count - phase.double() / 2
    west = along.detach().floor()
    rows = offset + (west.long() + steps[1:5, None]) % count
    return rows.flatten(0, 1), (cubic_weights(along - west) * across).flatten(0, 1)


def _basis(past: Tensor) -> Tensor:
    """Return the four cubic B-splines at a point, from how far it is past the six knots around it: de Boor's rule."""
    weights = [torch.ones_like(past[0])]
    for degree in 1, 2, 3:
        raised = [torch.zeros_like(past[0])]
        for weight, low, high in zip(weights, past[3 - degree : 3], past[3 : 3 + degree], strict=True):
            share = weight / (low - high).detach()
            raised[-1:] = raised[-1] - share * high, share * low
        weights = raised
    return torch.stack(weights)
