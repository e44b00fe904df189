"""Networks of any depth and of width up to 256, a hidden layer at a time.

One such layer's weights fill most of a multiprocessor's shared memory, and their gradients all its registers,
so activations pass between layers through memory, and that traffic sets the speed. To cut it, the first
layer's activations and the last's are never stored, and each gradient is read once.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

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

ALIGNMENT = 128  # samples: every block size divides it
FUSED_INPUTS = 31  # the most features whose layer is fused into the next


def forward(network: Network, weights: Tensor, features: Tensor, sums: Tensor | None) -> Tensor:
    return _Pass(network, weights, features).forward(sums, None)


def step(network: Network, weights: Tensor, features: Tensor, sums: Tensor | None, loss: Loss) -> Gradients:
    work = _Pass(network, weights, features)
    outputs = work.forward(sums, loss)
    return Gradients(outputs, work.backward(), work.weight_gradients)


class _Pass:
    def __init__(self, network: Network, weights: Tensor, features: Tensor) -> None:
        self.network, self.weights, self.rounded = network, weights, weights.half()
        self.n, self.launches = features.shape[1], tuning.launches(features.device)
        self.multiprocessors = tuning.card(features.device).multiprocessors
        self.rows = triton.cdiv(self.n, ALIGNMENT) * ALIGNMENT  # so that the stored activations need no masks
        self.fused = network.depth > 2 and network.inputs <= FUSED_INPUTS
        self.layers = range(self.fused, network.depth)
        if not self.fused:
            features = pad(features.T, (0, padded(network.inputs) - network.inputs, 0, self.rows - self.n)).contiguous()
        self.stored = [features]  # each layer's input, and lastly a gradient
        self.weight_gradients = torch.empty_like(weights)

    def forward(self, sums: Tensor | None, loss: Loss | None) -> Tensor:
        for layer in self.layers[:-1]:
            hidden = self.rounded.new_empty((self.rows, padded(self.network.width)))
            grid, arguments = self._persistent("wide_forward", layer, hidden.shape[1])
            inputs = self.stored[-1] if loss else self.stored.pop()
            forward_kernel[grid](self.rounded, self.weights, inputs, hidden, **arguments)
            self.stored.append(hidden)
        return self._head(sums, loss)

    def backward(self) -> Tensor:
        """Return the features' gradient."""
        offsets, deltas = self.network.offsets, self.stored.pop()
        for layer in reversed(self.layers):
            inputs, fused = self.stored.pop(), self.fused and layer == 1
            (parts, splits), arguments = self._persistent("wide_backward", layer, self._shape(layer)["INPUT_LANES"])
            below = inputs.new_empty((parts, *inputs.shape) if fused else inputs.shape)
            gradients = self.weight_gradients[0 if fused else offsets[layer] : offsets[layer + 1]]
            partials = gradients.new_empty((splits, len(gradients)))
            backward_kernel[parts, splits](self.rounded, inputs, deltas, below, partials, **arguments)
            torch.sum(partials, 0, out=gradients)
            deltas = below
        if self.fused:
            return sum(deltas[1:], deltas[0])
        return deltas[: self.n, : self.network.inputs].T.contiguous()

    def _head(self, sums: Tensor | None, loss: Loss | None) -> Tensor:
        network, launch, shape = self.network, self.launches["wide_head"], self._shape(self.layers[-1])
        blocks, out = self.rows // launch.block, self.weights.new_empty((network.outputs, self.n))
        deltas = self.rounded.new_empty((self.rows, shape["LANES"])) if loss else None
        partials = self.weights.new_empty((blocks, network.width, network.outputs)) if loss else None
        head_kernel[(blocks,)](
            self.rounded,
            self.weights,
            self.stored[-1],
            deltas,
            sums,
            out,
            partials,
            self.n,
            **loss_arguments(loss),
            **shape,
            OUTPUTS=network.outputs,
            CHUNK=min(launch.chunk, shape["INPUT_LANES"]),
            **launch.options(),
        )
        if deltas is not None and partials is not None:
            self.stored.append(deltas)
            gradients = network.layers(self.weight_gradients)[-1]
            torch.sum(partials, 0, out=gradients[:-1])
            torch.sum(out, 1, out=gradients[-1])
        return out

    def _persistent(self, name: str, layer: int, lanes: int) -> tuple[tuple[int, int], dict[str, Any]]:
        """Return the grid and arguments of a kernel whose programs share out `lanes` units and the samples."""
        fused = self.fused and layer == 1
        launch = self.launches[f"{name}_first" if fused else name]
        units, blocks = min(launch.chunk, lanes), self.rows // launch.block
        grid = lanes // units, min(blocks, max(1, launch.waves * self.multiprocessors * units // lanes))
        sizes = {"n": self.n, "blocks": blocks, "FEATURES": self.network.inputs * fused, "UNITS": units}
        return grid, sizes | self._shape(layer) | launch.options()

    def _shape(self, layer: int) -> dict[str, Any]:
        inputs, width = self.network.shapes[layer][0] - 1, self.network.width
        lanes = {"INPUT_LANES": padded(inputs), "LANES": padded(width)}
        return {"OFFSET": self.network.offsets[layer], "INPUTS": inputs, "WIDTH": width} | lanes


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
        y = loss_gradient(y - wanted, sample_weights, scale, sample, n)
        dy, own = saturate(y), head_gradients + tl.program_id(0).to(tl.int64) * (WIDTH * OUTPUTS)
        delta = relu_gradient(tl.dot(dy, tl.trans(head)), hidden)
        tl.store(deltas + start * LANES + (row * LANES + unit[None, :]), delta)
        store_weights(own, unit, output, tl.dot(tl.trans(hidden), dy), WIDTH, OUTPUTS)
    store_outputs(out, sample, n, y, OUTPUTS)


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
