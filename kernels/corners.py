"""The four cells around each sample as a decoder's inputs (see `operands.Corners`), and the way back."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fasthp.kernels import operands, tuning
from fasthp.kernels.operands import AdamState, Corners, Gradients, Samples, Stencils
from fasthp.kernels.scatter import as_summed_in
from fasthp.kernels.stencil import UNSPECIALIZED, VALUE, geometry_arguments, locate, stencil

PAGE_BITS = tl.constexpr(operands.PAGE_BITS)
LATENT_GAIN = tl.constexpr(operands.LATENT_GAIN)
STIFFEST = tl.constexpr(operands.STIFFEST)
SMALLEST_SQUARE = tl.constexpr(operands.SMALLEST_SQUARE)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def gather_corners_kernel(
    table_ptr: tl.tensor,
    inputs_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    rows_ptr: tl.tensor,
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
    FIELDS: tl.constexpr,
    FEATURES: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sample, field = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
    band, position, longitude = locate(
        tl.minimum(sample, n - 1), tiles_or_theta, rings_or_phi, edges, bands, tile_bits, ring_count, nested_order, KIND
    )
    rows, weights = stencil(entries, edges, band, position, longitude, WINDOWED, VALUE)
    live, feature = sample < n, tl.arange(0, PADDED)[None, :]
    place, stride = field * n.to(tl.int64) + sample, FIELDS * n.to(tl.int64)
    cells, interpolated = (), tl.zeros((BLOCK, PADDED), tl.float32)
    for corner in tl.static_range(4):
        cell_ptr = table_ptr + (rows[corner].to(tl.int64)[:, None] * FIELDS + field) * FEATURES + feature
        cells += (tl.load(cell_ptr, mask=feature < FEATURES, other=0.0),)
        interpolated += weights[corner][:, None] * cells[corner]
    interpolated = tl.where(feature == 0, interpolated, 0.0)
    squares = tl.zeros((BLOCK, PADDED), tl.float32)
    for corner in tl.static_range(4):
        squares += (cells[corner] - interpolated) * (cells[corner] - interpolated)
    scale = tl.sqrt(tl.sum(squares, 1) / (4 * FEATURES) + SMALLEST_SQUARE)
    for corner in tl.static_range(4):
        own_ptr = inputs_ptr + (corner * FEATURES + feature) * stride + place[:, None]
        tl.store(own_ptr, (cells[corner] - interpolated) / scale[:, None], mask=live[:, None] & (feature < FEATURES))
        tl.store(inputs_ptr + (4 * FEATURES + corner) * stride + place, 4 * weights[corner] - 1, mask=live)
        if field == 0:
            tl.store(rows_ptr + corner * n.to(tl.int64) + sample, rows[corner], mask=live)
    tl.store(sums_ptr + place, tl.sum(interpolated, 1), mask=live)
    tl.store(scales_ptr + place, scale, mask=live)


def gather_corners(table: Tensor, stencils: Stencils, samples: Samples, fields: int) -> Corners:
    """`table` is [rows, fields * features], on the one level of `stencils`."""
    n, features = samples.size, table.shape[1] // fields
    inputs = table.new_empty((4 * features + 4, fields * n), dtype=torch.float16)
    sums, scales, rows = (
        table.new_empty((fields, n)),
        table.new_empty((fields, n)),
        table.new_empty((4, n), dtype=torch.int32),
    )
    launch = tuning.launches(table.device)["gather_corners"]
    gather_corners_kernel[(triton.cdiv(n, launch.block), fields)](
        table,
        inputs,
        sums,
        scales,
        rows,
        **geometry_arguments(stencils, samples),
        FIELDS=fields,
        FEATURES=features,
        PADDED=triton.next_power_of_2(features),
        **launch.options(),
    )
    return Corners(inputs, sums, scales, rows)


@triton.jit(do_not_specialize=["n"])
def scatter_corners_kernel(
    table_ptr: tl.tensor,
    touched_ptr: tl.tensor,
    gains_ptr: tl.tensor,
    inputs_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    outputs_ptr: tl.tensor,
    output_gradients_ptr: tl.tensor,
    input_gradients_ptr: tl.tensor,
    n: tl.tensor,
    FIELDS: tl.constexpr,
    FEATURES: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sample, field = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
    place, stride = field * n.to(tl.int64) + sample, FIELDS * n.to(tl.int64)
    error = tl.load(output_gradients_ptr + place, mask=sample < n, other=0.0)
    live, feature = error != 0, tl.arange(0, PADDED)[None, :]  # missing pixels and padding cost no atomic
    used = live[:, None] & (feature < FEATURES)
    inputs, gradients = (), ()
    through_scale = error * tl.load(outputs_ptr + place, mask=live, other=0.0)
    for corner in tl.static_range(4):
        own = (corner * FEATURES + feature) * stride + place[:, None]
        inputs += (tl.load(inputs_ptr + own, mask=used, other=0.0).to(tl.float32),)
        gradients += (tl.load(input_gradients_ptr + own, mask=used, other=0.0).to(tl.float32),)
        through_scale -= tl.sum(inputs[corner] * gradients[corner], 1)
    through_scale = through_scale[:, None] / (4 * FEATURES)
    through_sums = error[:, None] + tl.zeros((BLOCK, PADDED), tl.float32)
    for corner in tl.static_range(4):
        through_sums -= gradients[corner] + through_scale * inputs[corner]
    through_sums = tl.where(feature == 0, through_sums, 0.0)

    changes, reach = (), tl.zeros((BLOCK, PADDED), tl.float32)
    for corner in tl.static_range(4):
        coded = tl.load(inputs_ptr + (4 * FEATURES + corner) * stride + place, mask=live, other=0.0).to(tl.float32)
        changes += (gradients[corner] + through_scale * inputs[corner] + (coded[:, None] + 1) / 4 * through_sums,)
        reach += tl.abs(changes[corner])
    speed = tl.where(feature == 0, 1.0, LATENT_GAIN)
    stable = STIFFEST * error * error
    damping = stable / tl.maximum(tl.maximum(tl.sum(speed * reach * reach, 1), stable), SMALLEST_SQUARE)
    factor = (damping * tl.load(scales_ptr + place, mask=live, other=0.0))[:, None] * speed
    for corner in tl.static_range(4):
        row = tl.load(rows_ptr + corner * n.to(tl.int64) + sample, mask=live, other=0)
        cell = (row.to(tl.int64)[:, None] * FIELDS + field) * FEATURES + feature
        change = factor * tl.load(gains_ptr + cell, mask=used, other=0.0) * changes[corner]
        tl.atomic_add(table_ptr + cell, as_summed_in(table_ptr, change), mask=used, sem="relaxed")
        tl.store(touched_ptr + (row >> PAGE_BITS), 1, mask=live)


def scatter_corners(state: AdamState, corners: Corners, outputs: Tensor, gradients: Gradients, gains: Tensor) -> None:
    """Add to the table's gradients those of the fields' own squared errors, given the network's `outputs`.

    Each is multiplied by its value's gain, and by LATENT_GAIN unless that is a field's first. A sample's are all
    shortened if the sum, over the features, of that factor times the square of their summed slopes exceeds STIFFEST.
    """
    (fields, n), table = corners.scales.shape, state.gradients
    features, launch = table.shape[1] // fields, tuning.launches(table.device)["scatter_corners"]
    scatter_corners_kernel[(triton.cdiv(n, launch.block), fields)](
        table,
        state.touched,
        gains,
        corners.inputs,
        corners.scales,
        corners.rows,
        outputs,
        gradients.outputs,
        gradients.features,
        n,
        FIELDS=fields,
        FEATURES=features,
        PADDED=triton.next_power_of_2(features),
        **launch.options(),
    )
