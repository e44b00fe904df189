"""Networks of any depth and of width up to 256.

A block of samples passes through all layers in registers, once forward and once backward. The weight
gradients do not fit there too, so they come from the stored activations, in a kernel of their own.
Each layer is made in two halves, so that the next half's weights load while this one is multiplied.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fasthp.kernels import tuning
from fasthp.kernels.layers import (
    OUTPUT_LANES,
    add_sums,
    load_bias,
    load_samples,
    load_weights,
    loss_arguments,
    loss_gradient,
    padded,
    relu,
    saturate,
    store_samples,
)
from fasthp.kernels.operands import Gradients, Loss, Network
from fasthp.kernels.weight_gradient import ALIGNMENT, weight_gradient


@triton.jit
def store_half(buffer: tl.tensor, half: tl.tensor, sample: tl.tensor, rows: tl.tensor, values: tl.tensor) -> None:
    """Store into [layers, rows, 2 * HALF]. Halves are numbered through the layers: 2 * layer + side."""
    HALF: tl.constexpr = values.shape[1]
    start = ((half >> 1) * rows.to(tl.int64) * 2 + (half & 1)) * HALF
    tl.store(buffer + start + sample[:, None] * (2 * HALF) + tl.arange(0, HALF)[None, :], values)


@triton.jit
def sign_words(signs: tl.tensor, half: tl.tensor, sample: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return signs + (half * rows.to(tl.int64) + sample[:, None]) * 8 + tl.arange(0, 8)[None, :]


@triton.jit
def activate(values: tl.tensor, saved: tl.tuple, half: tl.tensor, sample: tl.tensor) -> tl.tensor:
    """Apply ReLU. In training, save the result, and a bit for each unit that is on."""
    hidden = relu(values)
    if saved is not None:
        activations, signs, rows = saved
        store_half(activations, half, sample, rows, hidden)
        # A thread holds every eighth column of a product, so these words need no exchange between threads.
        on = tl.reshape(values > 0, (values.shape[0], values.shape[1] // 8, 8))
        bit = 1 << tl.arange(0, values.shape[1] // 8)[None, :, None]
        tl.store(sign_words(signs, half, sample, rows), tl.sum(tl.where(on, bit, 0), 1).to(tl.int16))
    return hidden


@triton.jit
def deactivate(values: tl.tensor, saved: tl.tuple, half: tl.tensor, sample: tl.tensor) -> tl.tensor:
    """Pass a gradient back through ReLU, and save it."""
    deltas, signs, rows = saved
    words = tl.load(sign_words(signs, half, sample, rows)).to(tl.int32)
    bit = 1 << tl.arange(0, values.shape[1] // 8)[None, :, None]
    delta = tl.where(tl.reshape((words[:, None, :] & bit) != 0, values.shape), values, 0.0).to(tl.float16)
    store_half(deltas, half, sample, rows, delta)
    return delta


@triton.jit
def forward_kernel(
    weights: tl.tensor,
    rounded: tl.tensor,
    features: tl.tensor,
    sums: tl.tensor,
    out: tl.tensor,
    saved: tl.tuple,
    n: tl.tensor,
    targets: tl.tensor,
    sample_weights: tl.tensor,
    scale: tl.tensor,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUT_LANES: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Write the outputs to `out` or, given targets, their gradients. `rounded` is `weights` in float16."""
    sample = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    low, high, lane = tl.arange(0, HALF), HALF + tl.arange(0, HALF), tl.arange(0, INPUT_LANES)
    x = load_samples(features, sample, n, INPUTS, INPUT_LANES)
    left = tl.dot(x, load_weights(rounded, lane, low, INPUTS, WIDTH)) + load_bias(weights, low, INPUTS, WIDTH)
    left = activate(left, saved, 0, sample)
    right = tl.dot(x, load_weights(rounded, lane, high, INPUTS, WIDTH)) + load_bias(weights, high, INPUTS, WIDTH)
    right = activate(right, saved, 1, sample)

    previous = right
    for half in range(2, 2 * DEPTH):
        layer = (INPUTS + 1 + (half // 2 - 1) * (WIDTH + 1)) * WIDTH
        column = (half & 1) * HALF + low
        total = tl.dot(left, load_weights(rounded + layer, low, column, WIDTH, WIDTH))
        total = tl.dot(right, load_weights(rounded + layer, high, column, WIDTH, WIDTH), total)
        made = activate(total + load_bias(weights + layer, column, WIDTH, WIDTH), saved, half, sample)
        if half & 1:
            left, right = previous, made
        previous = made

    LAST: tl.constexpr = (INPUTS + 1 + (DEPTH - 1) * (WIDTH + 1)) * WIDTH
    output = tl.arange(0, OUTPUT_LANES)
    y = tl.dot(left, load_weights(rounded + LAST, low, output, WIDTH, OUTPUTS))
    y = tl.dot(right, load_weights(rounded + LAST, high, output, WIDTH, OUTPUTS), y)
    y = add_sums(y + load_bias(weights + LAST, output, WIDTH, OUTPUTS), sums, sample, n, OUTPUTS)
    if targets is not None:
        y = loss_gradient(y, targets, sample_weights, scale, sample, n, OUTPUTS, GROUP)
    store_samples(out, sample, n, y, OUTPUTS)


@triton.jit
def backward_kernel(
    rounded: tl.tensor,
    output_gradients: tl.tensor,
    feature_gradients: tl.tensor,
    saved: tl.tuple,
    n: tl.tensor,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUT_LANES: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sample = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    low, high, output = tl.arange(0, HALF), HALF + tl.arange(0, HALF), tl.arange(0, OUTPUT_LANES)
    LAST: tl.constexpr = (INPUTS + 1 + (DEPTH - 1) * (WIDTH + 1)) * WIDTH
    dy = saturate(load_samples(output_gradients, sample, n, OUTPUTS, OUTPUT_LANES))
    left = tl.dot(dy, tl.trans(load_weights(rounded + LAST, low, output, WIDTH, OUTPUTS)))
    left = deactivate(left, saved, 2 * DEPTH - 2, sample)
    right = tl.dot(dy, tl.trans(load_weights(rounded + LAST, high, output, WIDTH, OUTPUTS)))
    right = deactivate(right, saved, 2 * DEPTH - 1, sample)

    previous = left
    for done in range(2 * DEPTH - 2):
        half = 2 * DEPTH - 3 - done
        layer = rounded + (INPUTS + 1 + (half // 2) * (WIDTH + 1)) * WIDTH
        row = (half & 1) * HALF + low
        total = tl.dot(left, tl.trans(load_weights(layer, row, low, WIDTH, WIDTH)))
        total = tl.dot(right, tl.trans(load_weights(layer, row, high, WIDTH, WIDTH)), total)
        made = deactivate(total, saved, half, sample)
        if done & 1:
            left, right = made, previous
        previous = made

    lane = tl.arange(0, INPUT_LANES)
    dx = tl.dot(left, tl.trans(load_weights(rounded, lane, low, INPUTS, WIDTH)))
    dx = tl.dot(right, tl.trans(load_weights(rounded, lane, high, INPUTS, WIDTH)), dx)
    store_samples(feature_gradients, sample, n, dx.to(tl.float16), INPUTS)


def _half(network: Network) -> int:
    return padded((network.width + 1) // 2)


def _settings(network: Network, launch: tuning.Launch) -> dict[str, Any]:
    return {
        "INPUTS": network.inputs,
        "WIDTH": network.width,
        "DEPTH": network.depth,
        "OUTPUTS": network.outputs,
        "INPUT_LANES": padded(network.inputs),
        "HALF": _half(network),
        **launch.options(),
    }


def forward(network: Network, weights: Tensor, features: Tensor, sums: Tensor | None) -> Tensor:
    n, launch = features.shape[1], tuning.launches(features.device)["wide_forward"]
    out = weights.new_empty((network.outputs, n))
    forward_kernel[(triton.cdiv(n, launch.block),)](
        weights, weights.half(), features, sums, out, None, n, **loss_arguments(None), **_settings(network, launch)
    )
    return out


def step(network: Network, weights: Tensor, features: Tensor, sums: Tensor | None, loss: Loss) -> Gradients:
    n, launches = features.shape[1], tuning.launches(features.device)
    rows = triton.cdiv(n, ALIGNMENT) * ALIGNMENT  # whole blocks, so that the saved tensors need no masks
    rounded = weights.half()
    activations, deltas = features.new_empty((2, network.depth, rows, 2 * _half(network)))
    signs = features.new_empty((2 * network.depth, rows, 8), dtype=torch.int16)
    gradients = Gradients(torch.empty_like(loss.targets), torch.empty_like(features), torch.empty_like(weights))

    launch = launches["wide_forward"]
    forward_kernel[(rows // launch.block,)](
        weights,
        rounded,
        features,
        sums,
        gradients.outputs,
        (activations, signs, rows),
        n,
        **loss_arguments(loss),
        **_settings(network, launch),
    )
    launch = launches["wide_backward"]
    backward_kernel[(rows // launch.block,)](
        rounded, gradients.outputs, gradients.features, (deltas, signs, rows), n, **_settings(network, launch)
    )
    inputs, outputs = [features.T, *activations], [*deltas, gradients.outputs.T]
    for layer, given, delta in zip(network.layers(gradients.weights), inputs, outputs, strict=True):
        weight_gradient(layer, given, delta, n)
    return gradients
