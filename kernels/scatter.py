"""The transpose of the lookup: adds each sample's gradient to the cells that it read.

Atomics set the speed, so samples that share cells are summed in registers first: a whole program's on
coarse levels, a few neighbours' on finer ones. Any order of samples gives the right result.
"""

import triton
import triton.language as tl
from torch import Tensor

from fasthp.kernels import operands, tuning
from fasthp.kernels.lookup import features_a_program, own_features
from fasthp.kernels.operands import RingPixels, Samples, Stencils
from fasthp.kernels.stencil import UNSPECIALIZED, VALUE, geometry_arguments, locate, stencil

PAGE_BITS = tl.constexpr(operands.PAGE_BITS)
COARSE_ROWS = tl.constexpr(operands.COARSE_ROWS)
FIXED_POINT_UNIT = tl.constexpr(operands.FIXED_POINT_UNIT)
DONE = tl.constexpr(2**31 - 1)
# Every program adds to the first rows, and atomics on one address wait for each other, so those rows have copies.
COPIED_ROWS = tl.constexpr(1024)
COPIES = tl.constexpr(64)


@triton.jit
def as_summed_in(table: tl.tensor, values: tl.tensor) -> tl.tensor:
    if table.dtype.element_ty == tl.int64:
        values = tl.floor(tl.where(tl.abs(values) < float("inf"), values, 0.0) / FIXED_POINT_UNIT + 0.5).to(tl.int64)
    return values


@triton.jit
def add_rows(
    table: tl.tensor,
    copy: tl.tensor,
    touched: tl.tensor,
    row: tl.tensor,
    values: tl.tensor,
    live: tl.tensor,
    FEATURES: tl.constexpr,
) -> None:
    feature = own_features(FEATURES, values.shape[1])
    values = as_summed_in(table, values)
    target = tl.multiple_of(tl.where(row < COPIED_ROWS, copy, table), 16)  # which keeps the atomics wide
    cells = (target + row.to(tl.int64) * FEATURES)[:, None] + feature
    tl.atomic_add(cells, values, mask=live[:, None] & (feature < FEATURES), sem="relaxed")
    if touched is not None:
        tl.store(touched + (row >> PAGE_BITS), 1, mask=live & (row >= COARSE_ROWS))


@triton.jit
def add_merged(
    table: tl.tensor,
    copy: tl.tensor,
    touched: tl.tensor,
    west: tl.tensor,
    east: tl.tensor,
    west_weight: tl.tensor,
    east_weight: tl.tensor,
    values: tl.tensor,
    FEATURES: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """Each group of threads issues one pair of atomics for each distinct pair of cells, taking the pairs in turn."""
    EACH: tl.constexpr = west.shape[0] // 32  # samples in a thread
    west = tl.where((west_weight != 0) | (east_weight != 0), west, DONE)
    west, east = tl.reshape(west, (EACH, GROUPS, 32 // GROUPS)), tl.reshape(east, (EACH, GROUPS, 32 // GROUPS))
    to_west = tl.reshape(west_weight[:, None] * values, (EACH, GROUPS, 32 // GROUPS, values.shape[1]))
    to_east = tl.reshape(east_weight[:, None] * values, (EACH, GROUPS, 32 // GROUPS, values.shape[1]))
    row = tl.min(tl.min(west, 0), 1)
    while tl.min(row) != DONE:
        member = west == row[None, :, None]
        total = tl.sum(tl.sum(tl.where(member[:, :, :, None], to_west, 0.0), 0), 1)
        add_rows(table, copy, touched, row, total, row != DONE, FEATURES)
        total = tl.sum(tl.sum(tl.where(member[:, :, :, None], to_east, 0.0), 0), 1)
        add_rows(table, copy, touched, tl.max(tl.max(tl.where(member, east, 0), 0), 1), total, row != DONE, FEATURES)
        west = tl.where(member, DONE, west)
        row = tl.min(tl.min(west, 0), 1)


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "merged_levels", "grouped_levels"])
def scatter_kernel(
    table: tl.tensor,
    copies: tl.tensor,
    touched: tl.tensor,
    features: tl.tensor,
    sums: tl.tensor,
    merged_levels: tl.tensor,
    grouped_levels: tl.tensor,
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
    FEATURES: tl.constexpr,
    PADDED: tl.constexpr,
    SUMS: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # A program is one warp, and each of its threads takes neighbouring samples.
    slot = tl.arange(0, BLOCK)
    sample = tl.program_id(0).to(tl.int64) * BLOCK + (slot % 32 * (BLOCK // 32) + slot // 32)
    band, position, longitude = locate(
        tl.minimum(sample, n - 1), tiles_or_theta, rings_or_phi, edges, bands, tile_bits, ring_count, nested_order, KIND
    )
    live = (sample < n) & (position == position)
    position = tl.where(live, position, 0.0)
    feature = own_features(FEATURES, PADDED)
    place = feature.to(tl.int64) * n + sample[:, None]
    copy = copies + tl.program_id(0) % COPIES * (COPIED_ROWS * FEATURES)
    shared = tl.zeros((BLOCK, PADDED), tl.float32)
    if sums is not None:
        shared = tl.load(sums + place, mask=live[:, None] & (feature < SUMS), other=0.0)
    level = 0
    while level < levels:
        values = shared
        if features is not None:
            own = features + level * FEATURES * n.to(tl.int64) + place
            values += tl.load(own, mask=live[:, None] & (feature < FEATURES), other=0.0).to(tl.float32)
        rows, weights = stencil(entries + level * bands * 8, edges, band, position, longitude, WINDOWED, VALUE)
        # Missing pixels and padding have no gradient, and cost no atomic.
        counted = (tl.max((values != 0).to(tl.int32), 1)).to(tl.float32)
        for side in tl.static_range(0, 4, 2):
            west, east = rows[side], rows[side + 1]
            west_weight, east_weight = weights[side] * counted, weights[side + 1] * counted
            if level < merged_levels:
                add_merged(table, copy, touched, west, east, west_weight, east_weight, values, FEATURES, 1)
            elif level < grouped_levels:
                add_merged(table, copy, touched, west, east, west_weight, east_weight, values, FEATURES, GROUPS)
            else:
                add_rows(table, copy, touched, west, west_weight[:, None] * values, west_weight != 0, FEATURES)
                add_rows(table, copy, touched, east, east_weight[:, None] * values, east_weight != 0, FEATURES)
        level += 1


def scatter(
    table: Tensor,
    stencils: Stencils,
    samples: Samples,
    features: Tensor | None,
    sums: Tensor | None = None,
    touched: Tensor | None = None,
) -> None:
    """Add to `table` the transpose of `lookup` applied to `features` and `sums`, and mark pages in `touched`.

    An int64 table sums in fixed point, and so gives the same bits in every run.
    """
    launch, width = tuning.launches(table.device)["scatter"], table.shape[1]
    padded = features_a_program(table)
    block = max(32, launch.block // triton.cdiv(padded, 4))
    groups, coverage = min(block // launch.chunk, 32), samples.coverage if isinstance(samples, RingPixels) else 1.0
    spans = [cells * coverage for cells in stencils.level_cells]  # cells a sample
    copies = table.new_zeros((COPIES.value, COPIED_ROWS.value, width))
    scatter_kernel[(triton.cdiv(samples.size, block), triton.cdiv(width, padded))](
        table,
        copies,
        touched,
        features,
        sums,
        sum(span * block <= tuning.MERGE_LIMITS["merged"] for span in spans),
        sum(span * launch.chunk <= tuning.MERGE_LIMITS["grouped"] for span in spans),
        **geometry_arguments(stencils, samples),
        FEATURES=width,
        PADDED=padded,
        SUMS=0 if sums is None else len(sums),
        GROUPS=groups,
        **launch._replace(block=block).options(),
    )
    table[: COPIED_ROWS.value] += copies.sum(0)[: len(table)]
