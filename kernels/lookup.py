"""Interpolation in every level of a pyramid, with no indices or weights in memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fasthp.kernels import operands, tuning
from fasthp.kernels.operands import Directions, Samples, Stencils
from fasthp.kernels.stencil import DIRECTIONS, UNSPECIALIZED, geometry_arguments, locate, stencil


def features_a_program(table: Tensor) -> int:
    """More would not fit in registers, so the programs along the launch's second axis share a wider table."""
    return min(triton.next_power_of_2(table.shape[1]), operands.MAX_FEATURES)


@triton.jit
def own_features(FEATURES: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    feature = tl.arange(0, PADDED)[None, :]
    if FEATURES > PADDED:
        feature += tl.program_id(1) * PADDED
    return feature


@triton.jit(do_not_specialize=UNSPECIALIZED)
def lookup_kernel(
    table: tl.tensor,
    features: tl.tensor,
    sums: tl.tensor,
    entries: tl.tensor,
    edges: tl.tensor,
    tiles_or_theta: tl.tensor,
    rings_or_phi: tl.tensor,
    n: tl.tensor,
    levels: tl.tensor,
    bands: tl.tensor,
    tile_bits: tl.tensor,
    ring_count: tl.tensor,
    nested_order: tl.tensor,
    KIND: tl.constexpr,
    WINDOWED: tl.constexpr,
    MODE: tl.constexpr,
    FEATURES: tl.constexpr,
    PADDED: tl.constexpr,
    SUMS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sample = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    band, position, longitude = locate(
        tl.minimum(sample, n - 1), tiles_or_theta, rings_or_phi, edges, bands, tile_bits, ring_count, nested_order, KIND
    )
    feature = own_features(FEATURES, PADDED)
    live = (sample < n)[:, None]
    place = feature.to(tl.int64) * n + sample[:, None]
    total = tl.zeros((BLOCK, PADDED), tl.float32)
    level = 0
    while level < levels:
        rows, weights = stencil(entries + level * bands * 8, edges, band, position, longitude, WINDOWED, MODE)
        value = tl.zeros((BLOCK, PADDED), tl.float32)
        for corner in tl.static_range(4):
            cells = table + rows[corner].to(tl.int64)[:, None] * FEATURES + feature
            value += weights[corner][:, None] * tl.load(cells, mask=feature < FEATURES, other=0.0)
        if features is not None:
            tl.store(features + level * FEATURES * n.to(tl.int64) + place, value, mask=live & (feature < FEATURES))
        total += value
        level += 1
    if sums is not None:
        tl.store(sums + place, total, mask=live & (feature < SUMS))


def lookup(
    table: Tensor,
    stencils: Stencils,
    samples: Samples,
    features: Tensor | None,
    sums: Tensor | None = None,
    mode: int = operands.VALUE,
) -> None:
    """Interpolate `table` [rows, F] into `features` [levels * F, n].

    `sums` [C, n] gets each of the first C features, summed over the levels in float32.
    """
    launch, padded = tuning.launches(table.device)["lookup"], features_a_program(table)
    lookup_kernel[(triton.cdiv(samples.size, launch.block), triton.cdiv(table.shape[1], padded))](
        table,
        features,
        sums,
        **geometry_arguments(stencils, samples),
        MODE=mode,
        FEATURES=table.shape[1],
        PADDED=padded,
        SUMS=0 if sums is None else len(sums),
        **launch.options(),
    )


@triton.jit(do_not_specialize=["n", "bands"])
def corners_kernel(
    out_rows: tl.tensor,
    out_weights: tl.tensor,
    entries: tl.tensor,
    edges: tl.tensor,
    theta: tl.tensor,
    phi: tl.tensor,
    n: tl.tensor,
    bands: tl.tensor,
    WINDOWED: tl.constexpr,
    MODE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sample = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    band, position, longitude = locate(tl.minimum(sample, n - 1), theta, phi, edges, bands, 0, 0, 0, DIRECTIONS)
    rows, weights = stencil(entries, edges, band, position, longitude, WINDOWED, MODE)
    for corner in tl.static_range(4):
        tl.store(out_rows + corner * n.to(tl.int64) + sample, rows[corner], mask=sample < n)
        tl.store(out_weights + corner * n.to(tl.int64) + sample, weights[corner], mask=sample < n)


def corners(stencils: Stencils, samples: Directions, mode: int = operands.VALUE) -> tuple[Tensor, Tensor]:
    """Return the rows (int64) and weights (float32) of the first level, each [4, n]."""
    n, launch = samples.size, tuning.launches(samples.theta.device)["lookup"]
    rows = samples.theta.new_empty((4, n), dtype=torch.int64)
    weights = samples.theta.new_empty((4, n), dtype=torch.float32)
    corners_kernel[(triton.cdiv(n, launch.block),)](
        rows,
        weights,
        stencils.entries,
        stencils.edges,
        *samples,
        n,
        stencils.entries.shape[1],
        stencils.windowed,
        mode,
        **launch.options(),
    )
    return rows, weights
