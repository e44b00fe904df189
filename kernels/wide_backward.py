"""The backward pass of one hidden layer of a wide network: both its products from one reading of its gradient."""

import triton
import triton.language as tl

from fasthp.kernels.layers import load_inputs, load_weights, relu, relu_gradient, store_samples, store_weights


@triton.jit(do_not_specialize=["blocks"])
def backward_kernel(
    rounded: tl.tensor,
    inputs: tl.tensor,
    deltas: tl.tensor,
    input_deltas: tl.tensor,
    partials: tl.tensor,
    n: tl.tensor,
    blocks: tl.tensor,
    OFFSET: tl.constexpr,
    FEATURES: tl.constexpr,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    INPUT_LANES: tl.constexpr,
    LANES: tl.constexpr,
    UNITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """From `deltas` [rows, LANES], the gradient before the ReLU of the layer at OFFSET, make that of the layer below.

    A program keeps the weights of UNITS inputs, and their gradients, through all its blocks of samples.
    Programs that read the same deltas are neighbours, so all but one find them in the cache.
    With FEATURES, `inputs` is [FEATURES, n]: the first layer is computed again from it, which is quicker than
    reading it, and is differentiated too. `input_deltas` then gets each part's share of the features' gradient.
    """
    part, split = tl.program_id(0), tl.program_id(1)
    unit, lane, row = part * UNITS + tl.arange(0, UNITS), tl.arange(0, LANES), tl.arange(0, BLOCK)[:, None]
    weights = load_weights(rounded + OFFSET, unit, lane, INPUTS, WIDTH)
    weight_gradient, bias_gradient = tl.zeros((UNITS, LANES), tl.float32), tl.zeros((LANES, 8), tl.float32)
    ones = tl.full((BLOCK, 8), 1.0, tl.float16)  # a bias's gradient is a sum over samples: a product does it best
    if FEATURES:
        first = load_weights(rounded, tl.arange(0, 32), unit, FEATURES + 1, INPUTS)
        first_gradient = tl.zeros((UNITS, 32), tl.float32)

    for block in range(split, blocks, tl.num_programs(1)):
        start = tl.cast(block, tl.int64) * BLOCK
        place = row * INPUT_LANES + unit[None, :]
        delta = tl.load(deltas + start * LANES + (row * LANES + lane[None, :]))
        if FEATURES:
            x = load_inputs(inputs, start + tl.arange(0, BLOCK), n, FEATURES, 32)
            given = relu(tl.dot(tl.trans(first), tl.trans(x)))
        else:
            given = tl.trans(tl.load(inputs + start * INPUT_LANES + place))
        below = tl.dot(weights, tl.trans(delta))
        below = relu_gradient(below, given) if OFFSET else below.to(tl.float16)
        weight_gradient = tl.dot(given, delta, weight_gradient)
        bias_gradient = tl.dot(tl.trans(delta), ones, bias_gradient)
        if FEATURES:
            first_gradient = tl.dot(below, x, first_gradient)
            share = tl.dot(tl.trans(below), tl.trans(first)).to(tl.float16)
            own_share = input_deltas + part * FEATURES * tl.cast(n, tl.int64)
            store_samples(own_share, start + tl.arange(0, BLOCK), n, share, FEATURES)
        else:
            tl.store(input_deltas + start * INPUT_LANES + place, tl.trans(below))

    FIRST_SIZE: tl.constexpr = OFFSET if FEATURES else 0
    own = partials + split * (FIRST_SIZE + (INPUTS + 1) * WIDTH)
    if FEATURES:
        store_weights(own, tl.arange(0, 32), unit, tl.trans(first_gradient), FEATURES + 1, INPUTS)
    store_weights(own + FIRST_SIZE, unit, lane, weight_gradient, INPUTS, WIDTH)
    if part == 0:
        tl.store(own + FIRST_SIZE + INPUTS * WIDTH + lane, tl.max(bias_gradient, 1), mask=lane < WIDTH)
