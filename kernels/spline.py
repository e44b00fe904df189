"""Interpolation that passes through every pixel, has continuous slopes, and does not ring.

The value is the four corners' pixels, interpolated, plus a correction that is zero at the pixels: a cubic B-spline of
the coefficients on 4 x 4 cells, less its own values at the corners, interpolated. The correction fades out where it
would leave the range of the corners, widened by their margins. `fasthp.ops.spline` has the same in torch operations.
"""

import triton
import triton.language as tl
from torch import Tensor

from fasthp.kernels import operands, tuning
from fasthp.kernels.operands import Samples, SplineRings
from fasthp.kernels.stencil import (
    FRACTION_BITS,
    FRACTION_MASK,
    FRACTION_UNIT,
    LOCATE_UNSPECIALIZED,
    LONGITUDE_BITS,
    load_four,
    locate,
    locate_arguments,
)

EASING = tl.constexpr(operands.EASING)
TRUSTED = tl.constexpr(operands.TRUSTED)
REJECTED = tl.constexpr(operands.REJECTED)
SMALLEST_SQUARE = tl.constexpr(operands.SMALLEST_SQUARE)


@triton.jit
def cubic_weights(t: tl.tensor) -> tl.tuple:
    u = 1 - t
    return u * u * u / 6, 2 / 3 - t * t * (1 - t / 2), 2 / 3 - u * u * (1 - u / 2), t * t * t / 6


@triton.jit
def eased(t: tl.tensor) -> tl.tensor:
    start, end = tl.minimum(t, EASING), tl.maximum(t - (1 - EASING), 0.0)
    return (t - start + (start * start - end * end) / (2 * EASING)) / (1 - EASING)


@triton.jit
def ring_rows(entry_ptr: tl.tensor, longitude: tl.tensor) -> tl.tuple:
    """Return the rows of the four cells around a longitude, and its position between the middle two."""
    offset, count, stored, phase = load_four(entry_ptr)
    cells = ((longitude * count) >> (LONGITUDE_BITS - FRACTION_BITS)) - (phase.to(tl.int64) << (FRACTION_BITS - 1))
    cell = (cells >> FRACTION_BITS).to(tl.int32)
    cell = tl.where(cell < 0, cell + count, cell)
    cell = tl.where(cell == 0, count, cell) - 1
    rows = ()
    for _ in tl.static_range(4):
        # Beyond a window, the nearer of its ends stands in.
        rows += (offset + tl.where(2 * cell < stored + count, tl.minimum(cell, stored - 1), 0),)
        cell = tl.where(cell + 1 == count, 0, cell + 1)
    return rows, (cells.to(tl.int32) & FRACTION_MASK).to(tl.float32) * FRACTION_UNIT


@triton.jit(do_not_specialize=[*LOCATE_UNSPECIALIZED, "cells"])
def spline_kernel(
    table_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rings_ptr: tl.tensor,
    cells: tl.tensor,
    edges: tl.tensor,
    tiles_or_theta: tl.tensor,
    rings_or_phi: tl.tensor,
    n: tl.tensor,
    bands: tl.tensor,
    tile_bits: tl.tensor,
    ring_count: tl.tensor,
    nested_order: tl.tensor,
    KIND: tl.constexpr,
    COLUMN: tl.constexpr,
    LIMITED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sample, field = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1).to(tl.int64)
    band, position, longitude = locate(
        tl.minimum(sample, n - 1), tiles_or_theta, rings_or_phi, edges, bands, tile_bits, ring_count, nested_order, KIND
    )
    table_ptr += field * cells * 4
    across, south = cubic_weights(position), eased(position)
    value = tl.zeros((BLOCK,), tl.float32)
    linear, blurred = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    corners = ()
    for ring in tl.static_range(4):
        rows, fraction = ring_rows(rings_ptr + 4 * (band + ring), longitude)
        along, east = cubic_weights(fraction), eased(fraction)
        for tap in tl.static_range(4):
            cell_ptr = table_ptr + 4 * rows[tap].to(tl.int64)
            if LIMITED and (ring == 1 or ring == 2) and (tap == 1 or tap == 2):
                coefficient, pixel, own_blur, margin = load_four(cell_ptr)
                weight = (south if ring == 2 else 1 - south) * (east if tap == 2 else 1 - east)
                linear += weight * pixel
                blurred += weight * own_blur
                corners += ((weight, pixel, margin),)
            else:
                coefficient = tl.load(cell_ptr + COLUMN)
            value += across[ring] * along[tap] * coefficient
    if LIMITED:
        # A pole has one value.
        correction = (value - blurred) * tl.where(band == 0, south, 1.0) * tl.where(band == bands - 1, 1 - south, 1.0)
        side = tl.where(correction < 0, -1.0, 1.0)
        room = tl.full((BLOCK,), SMALLEST_SQUARE, tl.float32)
        for corner in tl.static_range(4):
            reach = tl.maximum(side * (corners[corner][1] - linear) + corners[corner][2], 0.0)
            room += corners[corner][0] * reach * reach
        doubt = tl.minimum(tl.maximum((correction * correction / room - TRUSTED) / (REJECTED - TRUSTED), 0.0), 1.0)
        value = linear + correction * (1 - doubt * doubt * (3 - 2 * doubt))
    tl.store(out_ptr + field * n + sample, value, mask=sample < n)


def spline(table: Tensor, rings: SplineRings, samples: Samples, column: int | None = None) -> Tensor:
    """Return the values [fields, n] of `table` [fields, cells, 4] or, given a `column`, the plain B-spline of that."""
    out, launch = table.new_empty((len(table), samples.size)), tuning.launches(table.device)["spline"]
    spline_kernel[(triton.cdiv(samples.size, launch.block), len(table))](
        table,
        out,
        rings.rings,
        table.shape[1],
        **locate_arguments(rings.edges, samples),
        COLUMN=column or operands.COEFFICIENT,
        LIMITED=column is None,
        **launch.options(),
    )
    return out
