"""Pieces that the network kernels share. Products take float16 and sum in float32."""

from typing import Any

import triton
import triton.language as tl

from fasthp.kernels import operands
from fasthp.kernels.operands import Loss

OUTPUT_LANES = tl.constexpr(operands.MAX_OUTPUTS)


def padded(size: int) -> int:
    """Return the size of the block that holds `size` values in a matrix product."""
    return max(16, triton.next_power_of_2(size))


def loss_arguments(loss: Loss | None) -> dict[str, Any]:
    """Return the arguments of a kernel that calls `loss_gradient` where it has targets."""
    if loss is None:
        return {"targets": None, "sample_weights": None, "scale": 1.0}
    return {"targets": loss.targets, "sample_weights": loss.weights, "scale": loss.scale}


@triton.jit
def load_weights(
    layer: tl.tensor, row: tl.tensor, column: tl.tensor, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr
) -> tl.tensor:
    inside = (row < INPUTS)[:, None] & (column < OUTPUTS)[None, :]
    return tl.load(layer + row[:, None] * OUTPUTS + column[None, :], mask=inside, other=0.0).to(tl.float16)


@triton.jit
def load_bias(layer: tl.tensor, column: tl.tensor, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr) -> tl.tensor:
    return tl.load(layer + INPUTS * OUTPUTS + column, mask=column < OUTPUTS, other=0.0)[None, :]


@triton.jit
def store_weights(
    layer: tl.tensor, row: tl.tensor, column: tl.tensor, values: tl.tensor, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr
) -> None:
    inside = (row < INPUTS)[:, None] & (column < OUTPUTS)[None, :]
    tl.store(layer + (row[:, None] * OUTPUTS + column[None, :]), values, mask=inside)


@triton.jit
def load_inputs(
    features: tl.tensor, sample: tl.tensor, n: tl.tensor, ROWS: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """Return [samples, LANES] from `features` [ROWS, n]. The next lane holds 1, which makes the bias a weight."""
    row = tl.arange(0, LANES)[None, :]
    inside = (sample < n)[:, None] & (row < ROWS)
    spare = tl.broadcast_to(tl.where(row == ROWS, 1.0, 0.0).to(tl.float16), inside.shape)
    return tl.load(features + row.to(tl.int64) * n + sample[:, None], mask=inside, other=spare)


@triton.jit
def load_outputs(buffer: tl.tensor, sample: tl.tensor, n: tl.tensor, OUTPUTS: tl.constexpr) -> tl.tensor:
    """Return [samples, OUTPUT_LANES] from [OUTPUTS, n], or zeros from None. Row by row, it avoids shared memory."""
    values = tl.zeros((sample.shape[0], OUTPUT_LANES), tl.float32)
    if buffer is not None:
        for output in tl.static_range(OUTPUTS):
            row = tl.load(buffer + output * tl.cast(n, tl.int64) + sample, mask=sample < n, other=0.0)
            values = tl.where(tl.arange(0, OUTPUT_LANES)[None, :] == output, row[:, None], values)
    return values


@triton.jit
def store_outputs(buffer: tl.tensor, sample: tl.tensor, n: tl.tensor, values: tl.tensor, OUTPUTS: tl.constexpr) -> None:
    for output in tl.static_range(OUTPUTS):
        row = tl.sum(tl.where(tl.arange(0, OUTPUT_LANES)[None, :] == output, values, 0.0), 1)
        tl.store(buffer + output * tl.cast(n, tl.int64) + sample, row, mask=sample < n)


@triton.jit
def store_samples(buffer: tl.tensor, sample: tl.tensor, n: tl.tensor, values: tl.tensor, ROWS: tl.constexpr) -> None:
    row = tl.arange(0, values.shape[1])[None, :]
    tl.store(buffer + row.to(tl.int64) * n + sample[:, None], values, mask=(sample < n)[:, None] & (row < ROWS))


@triton.jit
def relu(values: tl.tensor) -> tl.tensor:
    return tl.maximum(values.to(tl.float16), tl.zeros((), tl.float16))


@triton.jit
def relu_gradient(gradient: tl.tensor, activation: tl.tensor) -> tl.tensor:
    """Products, unlike choices, take two float16 values in one instruction. No positive float16 is below 2^-24."""
    on = tl.minimum(activation, tl.full((), 2.0**-24, tl.float16)) * 4096.0 * 4096.0
    return gradient.to(tl.float16) * on


@triton.jit
def saturate(values: tl.tensor) -> tl.tensor:
    """Convert to float16 without making an infinity of an outlier."""
    return tl.minimum(tl.maximum(values, -30000.0), 30000.0).to(tl.float16)


@triton.jit
def loss_gradient(
    errors: tl.tensor, weights: tl.tensor, scale: tl.tensor, sample: tl.tensor, n: tl.tensor
) -> tl.tensor:
    """Return the gradient of `operands.Loss` in the outputs: scale * weight * error."""
    gradient = scale * errors
    if weights is not None:
        gradient *= tl.load(weights + sample, mask=sample < n, other=0.0)[:, None]
    return tl.where((gradient == gradient) & (sample < n)[:, None], gradient, 0.0)
