"""One hidden layer of a wide network."""

import triton
import triton.language as tl

from fasthp.kernels.layers import load_bias, load_inputs, load_weights, relu


@triton.jit(do_not_specialize=["blocks"])
def forward_kernel(
    rounded: tl.tensor,
    weights: tl.tensor,
    inputs: tl.tensor,
    hidden: tl.tensor,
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
    """Apply the layer at OFFSET in `weights`, whose float16 copy is `rounded`, to `inputs` [rows, INPUT_LANES].

    A program keeps the weights of UNITS outputs through all its blocks of samples. With FEATURES, `inputs` is
    [FEATURES, n] and passes through the first layer on the way.
    """
    unit, lane = tl.program_id(0) * UNITS + tl.arange(0, UNITS), tl.arange(0, INPUT_LANES)
    layer = tl.trans(load_weights(rounded + OFFSET, lane, unit, INPUTS, WIDTH))
    bias, row = tl.trans(load_bias(weights + OFFSET, unit, INPUTS, WIDTH)), tl.arange(0, BLOCK)[:, None]
    if FEATURES:
        first = tl.trans(load_weights(rounded, tl.arange(0, 32), lane, FEATURES + 1, INPUTS))
    for block in range(tl.program_id(1), blocks, tl.num_programs(1)):
        start = tl.cast(block, tl.int64) * BLOCK
        if FEATURES:
            given = relu(tl.dot(first, tl.trans(load_inputs(inputs, start + tl.arange(0, BLOCK), n, FEATURES, 32))))
        else:
            given = tl.trans(tl.load(inputs + start * INPUT_LANES + (row * INPUT_LANES + lane[None, :])))
        tl.store(hidden + start * LANES + (row * LANES + unit[None, :]), tl.trans(relu(tl.dot(layer, given) + bias)))
