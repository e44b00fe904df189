"""The transpose of the lookup: adds each sample's gradient to the cells that it read."""

import triton
import triton.language as tl
from torch import Tensor

from fasthp.kernels import operands, tuning
from fasthp.kernels.operands import Pixels, Points, Stencils
from fasthp.kernels.stencil import UNSPECIALIZED, VALUE, geometry_arguments, locate, stencil

PAGE_BITS = tl.constexpr(operands.PAGE_BITS)
FIXED_POINT_UNIT = tl.constexpr(operands.FIXED_POINT_UNIT)
DONE = tl.constexpr(2**31 - 1)


@triton.jit
def accumulate(cells: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    if cells.dtype.element_ty == tl.int64:
        values = tl.floor(tl.where(tl.abs(values) < float("inf"), values, 0.0) / FIXED_POINT_UNIT + 0.5).to(tl.int64)
    tl.atomic_add(cells, values, mask=mask, sem="relaxed")


@triton.jit
def add_directly(
    table: tl.tensor, touched: tl.tensor, row: tl.tensor, weight: tl.tensor, values: tl.tensor, FEATURES: tl.constexpr
) -> None:
    feature = tl.arange(0, values.shape[1])[None, :]
    live = weight != 0
    cells = table + row.to(tl.int64)[:, None] * FEATURES + feature
    accumulate(cells, weight[:, None] * values, live[:, None] & (feature < FEATURES))
    if touched is not None:
        tl.store(touched + (row >> PAGE_BITS), 1, mask=live)


@triton.jit
def add_sum(
    table: tl.tensor, touched: tl.tensor, row: tl.tensor, weight: tl.tensor, values: tl.tensor, FEATURES: tl.constexpr
) -> None:
    feature = tl.arange(0, values.shape[1])
    accumulate(table + row.to(tl.int64) * FEATURES + feature, tl.sum(weight[:, None] * values, 0), feature < FEATURES)
    if touched is not None:
        tl.store(touched + (row >> PAGE_BITS), 1)


@triton.jit
def add_merged(
    table: tl.tensor,
    touched: tl.tensor,
    west: tl.tensor,
    east: tl.tensor,
    west_weight: tl.tensor,
    east_weight: tl.tensor,
    values: tl.tensor,
    FEATURES: tl.constexpr,
) -> None:
    """Issue one pair of atomics for each distinct pair of cells, taking the pairs in turn."""
    west = tl.where((west_weight != 0) | (east_weight != 0), west, DONE)
    row = tl.min(west)
    while row != DONE:
        member = west == row
        add_sum(table, touched, row, tl.where(member, west_weight, 0.0), values, FEATURES)
        add_sum(table, touched, tl.max(tl.where(member, east, 0)), tl.where(member, east_weight, 0.0), values, FEATURES)
        west = tl.where(member, DONE, west)
        row = tl.min(west)


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "merged_levels"])
def scatter_kernel(
    table: tl.tensor,
    touched: tl.tensor,
    features: tl.tensor,
    sums: tl.tensor,
    merged_levels: tl.tensor,
    entries: tl.tensor,
    edges: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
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
    BLOCK: tl.constexpr,
) -> None:
    sample = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    band, position, longitude = locate(
        tl.minimum(sample, n - 1), first, second, edges, bands, tile_bits, ring_count, nested_order, KIND
    )
    live = (sample < n) & (position == position)
    position = tl.where(live, position, 0.0)
    feature = tl.arange(0, PADDED)[None, :]
    place = feature.to(tl.int64) * n + sample[:, None]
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
        if level < merged_levels:
            add_merged(table, touched, rows[0], rows[1], weights[0] * counted, weights[1] * counted, values, FEATURES)
            add_merged(table, touched, rows[2], rows[3], weights[2] * counted, weights[3] * counted, values, FEATURES)
        else:
            for corner in tl.static_range(4):
                add_directly(table, touched, rows[corner], weights[corner] * counted, values, FEATURES)
        level += 1


def scatter(
    table: Tensor,
    stencils: Stencils,
    points: Points,
    features: Tensor | None,
    sums: Tensor | None = None,
    touched: Tensor | None = None,
) -> None:
    """Add to `table` the transpose of `lookup` applied to `features` and `sums`, and mark pages in `touched`.

    An int64 table sums in fixed point, and so gives the same bits in every run.
    """
    launch, limits = tuning.launches(table.device)["scatter"], tuning.MERGE_LIMITS
    padded = triton.next_power_of_2(table.shape[1])
    block = max(32, launch.block // max(1, padded // 4))
    covered = block * (points.coverage if isinstance(points, Pixels) else 1.0)
    scatter_kernel[(triton.cdiv(points.size, block),)](
        table,
        touched,
        features,
        sums,
        sum(cells <= limits["cells"] or cells * covered <= limits["spanned"] for cells in stencils.level_cells),
        **geometry_arguments(stencils, points),
        FEATURES=table.shape[1],
        PADDED=padded,
        SUMS=0 if sums is None else len(sums),
        **launch._replace(block=block).options(),
    )
