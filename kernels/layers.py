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
        return {"targets": None, "sample_weights": None, "scale": 1.0, "GROUP": 1}
    return {"targets": loss.targets, "sample_weights": loss.weights, "scale": loss.scale, "GROUP": loss.group}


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
def load_samples(
    buffer: tl.tensor, sample: tl.tensor, n: tl.tensor, ROWS: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """Return [samples, LANES] from a feature-major buffer [ROWS, n], padded with zeros."""
    row = tl.arange(0, LANES)[None, :]
    inside = (sample < n)[:, None] & (row < ROWS)
    return tl.load(buffer + row.to(tl.int64) * n + sample[:, None], mask=inside, other=0.0)


@triton.jit
def store_samples(buffer: tl.tensor, sample: tl.tensor, n: tl.tensor, values: tl.tensor, ROWS: tl.constexpr) -> None:
    row = tl.arange(0, values.shape[1])[None, :]
    tl.store(buffer + row.to(tl.int64) * n + sample[:, None], values, mask=(sample < n)[:, None] & (row < ROWS))


@triton.jit
def relu(values: tl.tensor) -> tl.tensor:
    return tl.maximum(values, 0.0).to(tl.float16)


@triton.jit
def saturate(values: tl.tensor) -> tl.tensor:
    """Convert to float16 without making an infinity of an outlier."""
    return tl.minimum(tl.maximum(values, -30000.0), 30000.0).to(tl.float16)


@triton.jit
def group_mean(values: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    if GROUP > 1:
        groups = tl.reshape(values, (values.shape[0] // GROUP, GROUP, values.shape[1]))
        means = tl.sum(groups, 1, keep_dims=True) / GROUP
        values = tl.reshape(tl.broadcast_to(means, groups.shape), values.shape)
    return values


@triton.jit
def add_sums(outputs: tl.tensor, sums: tl.tensor, sample: tl.tensor, n: tl.tensor, OUTPUTS: tl.constexpr) -> tl.tensor:
    if sums is not None:
        outputs += load_samples(sums, sample, n, OUTPUTS, outputs.shape[1])
    return outputs


@triton.jit
def loss_gradient(
    outputs: tl.tensor,
    targets: tl.tensor,
    weights: tl.tensor,
    scale: tl.tensor,
    sample: tl.tensor,
    n: tl.tensor,
    OUTPUTS: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """Return the gradient of `operands.Loss` in the outputs: scale * mean weight * mean error, by group."""
    gradient = scale * group_mean(outputs - load_samples(targets, sample, n, OUTPUTS, outputs.shape[1]), GROUP)
    if weights is not None:
        gradient *= group_mean(load_samples(weights, sample, n, 1, 1), GROUP)
    return tl.where((gradient == gradient) & (sample < n)[:, None], gradient, 0.0)
