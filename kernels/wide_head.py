"""The last hidden layer of a wide network, fused with the head and the loss."""

import triton
import triton.language as tl

from fasthp.kernels.layers import (
    OUTPUT_LANES,
    load_bias,
    load_outputs,
    load_weights,
    loss_gradient,
    relu,
    relu_gradient,
    saturate,
    store_outputs,
    store_weights,
)


@triton.jit
def head_kernel(
    rounded: tl.tensor,
    weights: tl.tensor,
    inputs: tl.tensor,
    deltas: tl.tensor,
    sums: tl.tensor,
    out: tl.tensor,
    head_gradients: tl.tensor,
    n: tl.tensor,
    targets: tl.tensor,
    sample_weights: tl.tensor,
    scale: tl.tensor,
    OFFSET: tl.constexpr,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUT_LANES: tl.constexpr,
    LANES: tl.constexpr,
    CHUNK: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Apply the layer at OFFSET to `inputs` [rows, INPUT_LANES], then the head, and write the outputs to `out`.

    Given targets, write the outputs' gradients there instead, this block's gradient of the head's weights,
    and in `deltas` [rows, LANES] the gradient before the layer's ReLU.
    """
    HEAD: tl.constexpr = OFFSET + (INPUTS + 1) * WIDTH
    start = tl.program_id(0).to(tl.int64) * BLOCK
    sample, row = start + tl.arange(0, BLOCK), tl.arange(0, BLOCK)[:, None]
    unit, output = tl.arange(0, LANES), tl.arange(0, OUTPUT_LANES)
    # Loaded early, to hide the latency.
    head = load_weights(rounded + HEAD, unit, output, WIDTH, OUTPUTS)
    skipped = load_outputs(sums, sample, n, OUTPUTS) + load_bias(weights + HEAD, output, WIDTH, OUTPUTS)
    wanted = load_outputs(targets, sample, n, OUTPUTS)

    total = tl.zeros((BLOCK, LANES), tl.float32) + load_bias(weights + OFFSET, unit, INPUTS, WIDTH)
    for first in range(0, INPUT_LANES, CHUNK):
        lane = first + tl.arange(0, CHUNK)
        given = tl.load(inputs + start * INPUT_LANES + (row * INPUT_LANES + lane[None, :]))
        total = tl.dot(given, load_weights(rounded + OFFSET, lane, unit, INPUTS, WIDTH), total)
    hidden = relu(total)
    y = tl.dot(hidden, head) + skipped
    if targets is not None:
        y = loss_gradient(y - wanted, sample_weights, scale, sample, n, GROUP)
        dy, own = saturate(y), head_gradients + tl.program_id(0).to(tl.int64) * (WIDTH * OUTPUTS)
        delta = relu_gradient(tl.dot(dy, tl.trans(head)), hidden)
        tl.store(deltas + start * LANES + (row * LANES + unit[None, :]), delta)
        store_weights(own, unit, output, tl.dot(tl.trans(hidden), dy), WIDTH, OUTPUTS)
    store_outputs(out, sample, n, y, OUTPUTS)
