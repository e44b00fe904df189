"""Narrow networks in float32, a few samples at a time, so that their activations stay in the first-level cache.

A library's matrix product costs more to call than these take, so the innermost tile is written as vector code.
Every buffer is padded with zeros to LANES columns. The head is kept transposed, so that its rows are long too.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from fasthp.kernels.operands import Gradients, Loss, Network
from fasthp.ops.cpu.jit import given, inline, parallel, reordering, run, serial

Array = np.ndarray
LANES = 64  # units, and also samples in a block
TASK = 64 * LANES  # samples whose weight gradients are summed together, however many threads there are
ROWS, COLUMNS = (8, 32) if binding.get_host_cpu_features().get("avx512f") else (4, 16)  # half the vector registers
FIRST, SECOND, HEAD, BIASES = range(4)  # the planes of padded weights, and of their gradients
ZERO = np.float32(0)


def forward(network: Network, weights: Tensor, features: Tensor, sums: Tensor | None) -> Tensor:
    outputs, unused = weights.new_empty((network.outputs, features.shape[1])), given(None)
    buffers = features, given(sums), unused, unused, outputs, unused
    no_partials = np.empty((0, 4, LANES, LANES), np.float32)
    run(_run_tasks, -(-features.shape[1] // TASK), *_padded(network, weights), *buffers, no_partials, 1.0)
    return outputs


def step(network: Network, weights: Tensor, features: Tensor, sums: Tensor | None, loss: Loss) -> Gradients:
    gradients = Gradients(torch.empty_like(loss.targets), torch.empty_like(features), torch.empty_like(weights))
    partials = np.zeros((-(-features.shape[1] // TASK), 4, LANES, LANES), np.float32)
    sample_weights = given(None if loss.weights is None else loss.weights[None])
    buffers = features, given(sums), loss.targets, sample_weights, gradients.outputs, gradients.features
    run(_run_tasks, len(partials), *_padded(network, weights), *buffers, partials, float(loss.scale))
    for plain, padded in _parts(network, gradients.weights, partials.sum(0)):
        plain[...] = padded
    return gradients


def _parts(network: Network, weights: Tensor, planes: Array) -> list[tuple[Array, Array]]:
    """Pair each matrix and bias in `weights` with its place in `planes`."""
    layers, matrices = (
        [layer.numpy() for layer in network.layers(weights)],
        (planes[FIRST], planes[SECOND], planes[HEAD].T),
    )
    return [
        pair
        for layer, matrix, bias in zip(layers, matrices, planes[BIASES], strict=False)
        for pair in ((layer[:-1], matrix[: len(layer) - 1, : layer.shape[1]]), (layer[-1], bias[: layer.shape[1]]))
    ]


def _padded(network: Network, weights: Tensor) -> tuple[Array, Array]:
    planes = np.zeros((4, LANES, LANES), np.float32)
    for plain, padded in _parts(network, weights, planes):
        padded[...] = plain
    return planes, np.ascontiguousarray(planes.transpose(0, 2, 1))


@intrinsic
def _tile(_: Any, out: Any, start: Any, start_stride: Any, a: Any, a_strides: Any, b: Any, depth: Any) -> Any:
    """Set [ROWS, COLUMNS] at `out` to `start + a @ b`. Matrices are addresses; rows are LANES apart by default."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        out, start, start_stride, a, a_strides, b, depth = arguments
        scalar, vector, index = ir.FloatType(), ir.VectorType(ir.FloatType(), COLUMNS), ir.IntType(64)
        row_stride, depth_stride = cgutils.unpack_tuple(builder, a_strides)

        def place(address: Any, kind: Any, count: Any, stride: Any) -> Any:
            element = builder.gep(builder.inttoptr(address, scalar.as_pointer()), [builder.mul(count, stride)])
            return builder.bitcast(element, kind.as_pointer())

        rows = [index(row) for row in range(ROWS)]
        sums = [builder.load(place(start, vector, row, start_stride), align=4) for row in rows]
        sums = [cgutils.alloca_once_value(builder, total) for total in sums]
        with cgutils.for_range(builder, depth) as loop:
            right = builder.load(place(b, vector, loop.index, index(LANES)), align=4)
            for row, total in zip(rows, sums, strict=True):
                left = builder.load(
                    builder.gep(place(a, scalar, row, row_stride), [builder.mul(loop.index, depth_stride)])
                )
                spread = builder.insert_element(vector(None), left, index(0))
                spread = builder.shuffle_vector(spread, spread, ir.VectorType(ir.IntType(32), COLUMNS)(None))
                product = builder.fmul(spread, right, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
        for row, total in zip(rows, sums, strict=True):
            builder.store(builder.load(total), place(out, vector, row, index(LANES)), align=4)

    return types.void(*[types.int64] * 4, types.UniTuple(types.int64, 2), types.int64, types.int64), generate


@inline
def _multiply(out: Array, start: Array, a: Array, b: Array, rows: int, depth: int) -> None:
    """Set the first `rows` of `out` to `start + a[:, :depth] @ b[:depth]`. `start` is one row, or a whole plane."""
    start_stride, a_strides = LANES * (start.ndim - 1), (a.strides[0] >> 2, a.strides[1] >> 2)
    for row in range(0, rows, ROWS):
        for column in range(0, LANES, COLUMNS):
            _tile(
                np.int64(out.ctypes.data) + 4 * (row * LANES + column),
                np.int64(start.ctypes.data) + 4 * (row * start_stride + column),
                start_stride,
                np.int64(a.ctypes.data) + row * a.strides[0],
                a_strides,
                np.int64(b.ctypes.data) + 4 * column,
                depth,
            )


@parallel
def _run_tasks(
    tasks: range,
    planes: Array,
    transposed: Array,
    features: Array,
    sums: Array,
    targets: Array,
    sample_weights: Array,
    outputs: Array,
    feature_gradients: Array,
    partials: Array,
    scale: float,
) -> None:
    n = features.shape[1]
    for task in tasks:
        # One array, cut so that its planes start on cache lines.
        spare = np.zeros(7 * LANES * LANES + 16, np.float32)
        scratch = spare[-np.int64(spare.ctypes.data) % 64 // 4 :][: 7 * LANES * LANES].reshape(7, LANES, LANES)
        x, hidden, last, y, zeros = scratch[0], scratch[1], scratch[2], scratch[3], scratch[6, 0]
        for start in range(task * TASK, min((task + 1) * TASK, n), LANES):
            _copy_rows(x, features, 0, start)
            _forward(planes, x, hidden, last, y, len(features), len(outputs))
            _finish_outputs(y, sums, targets, sample_weights, start, min(LANES, n - start), len(outputs), scale)
            _copy_rows(outputs, y, start, 0)
            if len(targets):
                _backward(planes, transposed, partials[task], scratch, zeros, len(features), len(outputs))
                _copy_rows(feature_gradients, x, start, 0)


@serial
def _copy_rows(target: Array, source: Array, target_start: int, source_start: int) -> None:
    for row in range(min(len(target), len(source))):
        into, values = target[row, target_start:], source[row, source_start:]
        for i in range(min(len(into), len(values))):
            into[i] = values[i]


@inline
def _relu(values: Array) -> None:
    for i in range(LANES):
        for j in range(LANES):
            values[i, j] = values[i, j] if values[i, j] > 0 else ZERO


@reordering
def _forward(planes: Array, x: Array, hidden: Array, last: Array, y: Array, inputs: int, outputs: int) -> None:
    """`x` and `y` are [units, samples]; `hidden` and `last` are [samples, units]."""
    _multiply(hidden, planes[BIASES, FIRST], x.T, planes[FIRST], LANES, inputs)
    _relu(hidden)
    _multiply(last, planes[BIASES, SECOND], hidden, planes[SECOND], LANES, LANES)
    _relu(last)
    for output in range(outputs):
        for sample in range(LANES):
            total = planes[BIASES, HEAD, output]
            for unit in range(LANES):
                total += last[sample, unit] * planes[HEAD, output, unit]
            y[output, sample] = total


@serial
def _finish_outputs(
    y: Array,
    sums: Array,
    targets: Array,
    weights: Array,
    start: int,
    count: int,
    outputs: int,
    scale: float,
) -> None:
    """Add the sums and, given targets, replace the outputs by the loss's gradients."""
    for output in range(outputs):
        row = y[output]
        for i in range(count if len(sums) else 0):
            row[i] += sums[output, start + i]
        for i in range(count if len(targets) else 0):
            error = row[i] - targets[output, start + i]
            weight = weights[0, start + i] if len(weights) else 1.0
            row[i] = 0.0 if np.isnan(error) else scale * error * weight
        for i in range(count, LANES):
            row[i] = 0


@inline
def _through_relu(delta: Array, activations: Array, bias_gradient: Array) -> None:
    for sample in range(LANES):
        for unit in range(LANES):
            delta[sample, unit] = delta[sample, unit] if activations[sample, unit] > 0 else ZERO
            bias_gradient[unit] += delta[sample, unit]


@reordering
def _backward(
    planes: Array, transposed: Array, gradients: Array, scratch: Array, zeros: Array, inputs: int, outputs: int
) -> None:
    """Add to `gradients`, and replace the features by their gradient."""
    x, hidden, last, dy, upper, lower = scratch[0], scratch[1], scratch[2], scratch[3], scratch[4], scratch[5]
    for output in range(outputs):
        for sample in range(LANES):
            gradients[BIASES, HEAD, output] += dy[output, sample]
    _multiply(gradients[HEAD], gradients[HEAD], dy, last, outputs, LANES)
    _multiply(upper, zeros, dy.T, planes[HEAD], LANES, outputs)
    _through_relu(upper, last, gradients[BIASES, SECOND])
    _multiply(gradients[SECOND], gradients[SECOND], hidden.T, upper, LANES, LANES)
    _multiply(lower, zeros, upper, transposed[SECOND], LANES, LANES)
    _through_relu(lower, hidden, gradients[BIASES, FIRST])
    _multiply(gradients[FIRST], gradients[FIRST], x, lower, inputs, LANES)
    for sample in range(LANES):
        for unit in range(LANES):
            upper[unit, sample] = lower[sample, unit]
    _multiply(x, zeros, planes[FIRST], upper, inputs, LANES)
