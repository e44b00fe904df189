"""The gradient of one layer's weights and bias: a product whose long side is the samples."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fasthp.kernels import tuning
from fasthp.kernels.layers import padded, saturate

ALIGNMENT = 256  # samples: every block size divides it
RUN = 16  # blocks in one pipelined loop


@triton.jit
def load_block(
    matrix: tl.tensor, strides: tl.tuple, sample: tl.tensor, n: tl.tensor, column: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    place = sample[:, None] * strides[0] + column.to(tl.int64)[None, :] * strides[1]
    values = tl.load(matrix + place, mask=(sample < n)[:, None] & (column < COLUMNS)[None, :], other=0.0)
    if values.dtype == tl.float32:
        values = saturate(values)
    return values


@triton.jit
def weight_gradient_kernel(
    partials: tl.tensor,
    inputs: tl.tensor,
    input_strides: tl.tuple,
    deltas: tl.tensor,
    delta_strides: tl.tuple,
    n: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUT_LANES: tl.constexpr,
    OUTPUT_LANES: tl.constexpr,
    BLOCK: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    # Programs that read the same inputs are neighbours, so the second finds them in the cache.
    column = tl.program_id(0) * OUTPUT_LANES + tl.arange(0, OUTPUT_LANES)
    row = tl.arange(0, INPUT_LANES)
    # Hopper's products need 64 rows, so a narrow layer goes on the right, where a plain sum gives its bias.
    NARROW: tl.constexpr = OUTPUT_LANES < 64
    total = tl.zeros((INPUT_LANES, OUTPUT_LANES) if NARROW else (OUTPUT_LANES, INPUT_LANES), tl.float32)
    bias = tl.zeros((OUTPUT_LANES, BLOCK if NARROW else 16), tl.float32)
    ones = tl.full((BLOCK, 16), 1.0, tl.float16)
    start = tl.program_id(1).to(tl.int64) * (RUN * BLOCK)
    while start < n:
        for block in range(RUN):
            sample = tl.multiple_of(start, BLOCK) + block * BLOCK + tl.arange(0, BLOCK)
            delta = load_block(deltas, delta_strides, sample, n, column, OUTPUTS)
            given = load_block(inputs, input_strides, sample, n, row, INPUTS)
            if NARROW:
                total, bias = tl.dot(tl.trans(given), delta, total), bias + tl.trans(delta)
            else:
                total, bias = tl.dot(tl.trans(delta), given, total), tl.dot(tl.trans(delta), ones, bias)
        start += tl.num_programs(1) * (RUN * BLOCK)
    total = tl.trans(total) if NARROW else total
    own = partials + tl.program_id(1) * ((INPUTS + 1) * OUTPUTS) + column
    tl.store(own[:, None] + row[None, :] * OUTPUTS, total, mask=(column < OUTPUTS)[:, None] & (row < INPUTS)[None, :])
    tl.store(own + INPUTS * OUTPUTS, tl.sum(bias, 1) if NARROW else tl.max(bias, 1), mask=column < OUTPUTS)


def weight_gradient(layer: Tensor, inputs: Tensor, deltas: Tensor, n: int) -> None:
    """Set `layer` [I + 1, O] from the first n rows of `inputs` [>= n, >= I] and `deltas` [>= n, >= O]."""
    launch = tuning.launches(layer.device)["wide_weights"]
    input_count, output_count = layer.shape[0] - 1, layer.shape[1]
    output_lanes = min(padded(output_count), 128)
    parts = triton.cdiv(output_count, output_lanes)
    programs = launch.waves * tuning.card(layer.device).multiprocessors
    splits = min(max(1, programs // parts), triton.cdiv(n, RUN * launch.block))
    partials = layer.new_empty((splits, *layer.shape))
    weight_gradient_kernel[(parts, splits)](
        partials,
        inputs,
        inputs.stride(),
        deltas,
        deltas.stride(),
        n,
        INPUTS=input_count,
        OUTPUTS=output_count,
        INPUT_LANES=padded(input_count),
        OUTPUT_LANES=output_lanes,
        RUN=RUN,
        **launch.options(),
    )
    torch.sum(partials, 0, out=layer)
