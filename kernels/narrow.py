"""Networks of two narrow hidden layers, whose whole training step stays in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fasthp.kernels import tuning
from fasthp.kernels.layers import (
    OUTPUT_LANES,
    load_bias,
    load_inputs,
    load_outputs,
    load_weights,
    loss_arguments,
    loss_gradient,
    padded,
    relu,
    relu_gradient,
    saturate,
    store_outputs,
    store_samples,
    store_weights,
)
from fasthp.kernels.operands import Gradients, Loss, Network


@triton.jit
def load_layer(
    layer: tl.tensor, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    column = tl.arange(0, COLUMNS)
    return load_weights(layer, tl.arange(0, ROWS), column, INPUTS, OUTPUTS), load_bias(layer, column, INPUTS, OUTPUTS)


@triton.jit
def store_layer(
    layer: tl.tensor, weights: tl.tensor, bias: tl.tensor, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr
) -> None:
    column = tl.arange(0, weights.shape[1])
    store_weights(layer, tl.arange(0, weights.shape[0]), column, weights, INPUTS, OUTPUTS)
    tl.store(layer + INPUTS * OUTPUTS + column, bias, mask=column < OUTPUTS)


@triton.jit
def through(values: tl.tensor, weights: tl.tensor, BY_UNITS: tl.constexpr) -> tl.tensor:
    """Return their product. The warps share out its rows, so transposed, each warp holds only some weights."""
    return tl.trans(tl.dot(tl.trans(weights), tl.trans(values))) if BY_UNITS else tl.dot(values, weights)


@triton.jit
def narrow_kernel(
    weights: tl.tensor,
    features: tl.tensor,
    sums: tl.tensor,
    out: tl.tensor,
    feature_gradients: tl.tensor,
    partial_gradients: tl.tensor,
    n: tl.tensor,
    targets: tl.tensor,
    sample_weights: tl.tensor,
    scale: tl.tensor,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUT_LANES: tl.constexpr,
    LANES: tl.constexpr,
    BY_UNITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write the outputs to `out` or, given targets, their gradients and all the others."""
    SECOND: tl.constexpr = (INPUTS + 1) * WIDTH
    THIRD: tl.constexpr = SECOND + (WIDTH + 1) * WIDTH
    lane = tl.arange(0, INPUT_LANES)
    w1 = load_weights(weights, lane, tl.arange(0, LANES), INPUTS + 1, WIDTH)
    w2, b2 = load_layer(weights + SECOND, WIDTH, WIDTH, LANES, LANES)
    w3, b3 = load_layer(weights + THIRD, WIDTH, OUTPUTS, LANES, OUTPUT_LANES)
    dw1 = tl.zeros((LANES, INPUT_LANES), tl.float32)
    dw2, db2 = tl.zeros((LANES, LANES), tl.float32), tl.zeros((LANES, 8), tl.float32)
    dw3, db3 = tl.zeros((LANES, OUTPUT_LANES), tl.float32), tl.zeros((BLOCK, OUTPUT_LANES), tl.float32)
    ones = tl.full((BLOCK, 8), 1.0, tl.float16)  # bias gradients are sums over samples: a product does them best

    start = tl.program_id(0).to(tl.int64) * BLOCK
    # Loads are issued well before their use, because few programs share a multiprocessor to hide their latency.
    upcoming = load_inputs(features, start + tl.arange(0, BLOCK), n, INPUTS, INPUT_LANES)
    while start < n:
        sample = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)
        x, upcoming = upcoming, load_inputs(features, sample + tl.num_programs(0) * BLOCK, n, INPUTS, INPUT_LANES)
        skipped, wanted = load_outputs(sums, sample, n, OUTPUTS), load_outputs(targets, sample, n, OUTPUTS)
        h1 = relu(through(x, w1, BY_UNITS))
        h2 = relu(through(h1, w2, BY_UNITS) + b2)
        y = through(h2, w3, BY_UNITS) + b3 + skipped
        if targets is None:
            store_outputs(out, sample, n, y, OUTPUTS)
        else:
            dy = loss_gradient(y - wanted, sample_weights, scale, sample, n)
            store_outputs(out, sample, n, dy, OUTPUTS)
            db3 += dy
            d3 = saturate(dy)
            dw3 = tl.dot(tl.trans(h2), d3, dw3)
            d2 = relu_gradient(through(d3, tl.trans(w3), BY_UNITS), h2)
            dw2, db2 = tl.dot(tl.trans(h1), d2, dw2), tl.dot(tl.trans(d2), ones, db2)
            d1 = relu_gradient(through(d2, tl.trans(w2), BY_UNITS), h1)
            dw1 = tl.dot(tl.trans(d1), x, dw1)
            store_samples(feature_gradients, sample, n, through(d1, tl.trans(w1), BY_UNITS).to(tl.float16), INPUTS)
        start += tl.num_programs(0) * BLOCK

    if targets is not None:
        own = partial_gradients + tl.program_id(0) * (THIRD + (WIDTH + 1) * OUTPUTS)
        store_weights(own, lane, tl.arange(0, LANES), tl.trans(dw1), INPUTS + 1, WIDTH)
        store_layer(own + SECOND, dw2, tl.max(db2, 1), WIDTH, WIDTH)
        store_layer(own + THIRD, dw3, tl.sum(db3, 0), WIDTH, OUTPUTS)


def _run(
    network: Network, weights: Tensor, features: Tensor, sums: Tensor | None, loss: Loss | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    n, device = features.shape[1], features.device
    launch = tuning.launches(device)["narrow_forward" if loss is None else "narrow_step"]
    programs = min(triton.cdiv(n, launch.block), launch.waves * tuning.card(device).multiprocessors)
    out = weights.new_empty((network.outputs, n))
    feature_gradients = None if loss is None else torch.empty_like(features)
    partial_gradients = None if loss is None else weights.new_empty((programs, len(weights)))
    narrow_kernel[(programs,)](
        weights,
        features,
        sums,
        out,
        feature_gradients,
        partial_gradients,
        n,
        **loss_arguments(loss),
        INPUTS=network.inputs,
        WIDTH=network.width,
        OUTPUTS=network.outputs,
        INPUT_LANES=padded(network.inputs + 1),
        LANES=padded(network.width),
        BY_UNITS=launch.by_units,
        **launch.options(),
    )
    return out, feature_gradients, partial_gradients


def forward(network: Network, weights: Tensor, features: Tensor, sums: Tensor | None) -> Tensor:
    return _run(network, weights, features, sums, None)[0]


def step(network: Network, weights: Tensor, features: Tensor, sums: Tensor | None, loss: Loss) -> Gradients:
    outputs, feature_gradients, partial_gradients = _run(network, weights, features, sums, loss)
    assert feature_gradients is not None and partial_gradients is not None
    return Gradients(outputs, feature_gradients, partial_gradients.sum(0))
