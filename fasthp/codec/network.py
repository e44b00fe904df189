"""The small network that learns as coding goes, in encoder and decoder alike, so that no weight is stored."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fasthp.codec.arithmetic import Array, add_product, inline, kernel

BATCH = 128  # the most sites that are predicted at once
INPUTS, FIRST, SECOND, OUTPUTS = 104, 64, 32, 32  # the last unit of a hidden layer is 1
WIDTHS = (INPUTS, FIRST, SECOND, OUTPUTS)
LATER_WEIGHTS = FIRST * SECOND + SECOND * OUTPUTS
USED = 4  # by a plane that is coded alone
ZERO, ONE = np.float32(0), np.float32(1)


class ContextNetwork(NamedTuple):
    weights: Array  # [weights], of which `matrices` are views
    gradients: Array
    squares: Array  # the running mean of the squared gradients
    updates: Array  # [1]
    matrices: tuple[Array, ...]  # [inputs, outputs] of each layer
    matrix_gradients: tuple[Array, ...]
    turned: tuple[Array, ...]  # the later matrices, transposed
    units: tuple[Array, ...]  # [BATCH, width], from the inputs to the outputs
    slopes: tuple[Array, ...]  # of the loss, by the units after the inputs


def aligned_zeros(*shape: int) -> Array:
    """Return float32 that starts on a cache line, as wide vectors are slow across two."""
    size = int(np.prod(shape))
    memory = np.zeros(size + 16, np.float32)
    return memory[-memory.ctypes.data % 64 // 4 :][:size].reshape(shape)


def new_network(start: Array, used: int = USED) -> ContextNetwork:
    """The count of weights tells that of the inputs."""
    weights, gradients, squares = aligned_zeros(3, len(start))
    weights[:] = start
    second_at = len(start) - LATER_WEIGHTS
    widths, cuts = (second_at // FIRST, *WIDTHS[1:]), [second_at, second_at + FIRST * SECOND]
    matrices, matrix_gradients = (
        tuple(map(np.reshape, np.split(flat, cuts), pairwise(widths))) for flat in (weights, gradients)
    )
    turned = aligned_zeros(SECOND, FIRST), aligned_zeros(used, SECOND)
    units, slopes = (tuple(aligned_zeros(BATCH, width) for width in some) for some in (widths, widths[1:]))
    network = ContextNetwork(
        weights, gradients, squares, np.zeros(1), matrices, matrix_gradients, turned, units, slopes
    )
    transpose(network)
    return network


@inline
def _clear(matrix: Array, count: int) -> None:
    for row in range(min(BATCH, (count + 7) & ~7)):
        for column in range(matrix.shape[1]):
            matrix[row, column] = ZERO


@kernel
def forward(network: ContextNetwork, count: int) -> None:
    """Compute the outputs of the first `count` inputs."""
    for layer in range(3):
        before, after = network.units[layer], network.units[layer + 1]
        _clear(after, count)
        add_product(after, before, network.matrices[layer], count, before.shape[1])
        if layer < 2:
            for row in range(count):
                for unit in range(after.shape[1]):
                    after[row, unit] = after[row, unit] if after[row, unit] > ZERO else ZERO
                after[row, -1] = ONE


@kernel
def backward(network: ContextNetwork, count: int) -> None:
    """Add to the gradients, given the slopes of the outputs."""
    for layer in range(2, -1, -1):
        units, slopes = network.units[layer], network.slopes[layer]
        add_product(network.matrix_gradients[layer], units.T, slopes, units.shape[1], count)
        if layer == 0:
            return
        below = network.slopes[layer - 1]
        _clear(below, count)
        add_product(below, slopes, network.turned[layer - 1], count, len(network.turned[layer - 1]))
        for row in range(count):
            for unit in range(below.shape[1]):
                below[row, unit] = below[row, unit] if units[row, unit] > ZERO else ZERO
            below[row, -1] = ZERO


@kernel
def update(network: ContextNetwork, rate: float) -> None:
    """Take a step of RMSprop, and clear the gradients."""
    network.updates[0] += 1
    share, step = np.float32(max(1 / network.updates[0], 0.002)), np.float32(rate)
    weights, gradients, squares = network.weights, network.gradients, network.squares
    for place in range(len(weights)):
        gradient = gradients[place]
        squares[place] += share * (gradient * gradient + np.float32(0.01) - squares[place])
        weights[place] -= step * gradient / np.sqrt(squares[place])
        gradients[place] = ZERO
    transpose(network)


@kernel
def transpose(network: ContextNetwork) -> None:
    for layer in range(2):
        matrix, turned = network.matrices[layer + 1], network.turned[layer]
        for row in range(len(turned)):
            for column in range(len(matrix)):
                turned[row, column] = matrix[column, row]
