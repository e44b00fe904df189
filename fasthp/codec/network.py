"""The small network that learns as coding goes, in encoder and decoder alike, so that no weight is stored."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fasthp.codec.arithmetic import Array, add_product, aligned_zeros, inline, routine, transpose
from fasthp.codec.lanes import LANES, load, sqrt, store, where

BATCH = 128  # the most sites that are predicted at once
PITCH = BATCH + LANES  # of rows of sites: rows a power of two apart would crowd each other out of the cache
INPUTS, FIRST, SECOND, OUTPUTS = 104, 64, 32, 32  # the last unit of a hidden layer is 1
WIDTHS = (INPUTS, FIRST, SECOND, OUTPUTS)
LATER_WEIGHTS = FIRST * SECOND + SECOND * OUTPUTS
USED = 4  # outputs, by a plane that is coded alone
ZERO, ONE = np.float32(0), np.float32(1)


class ContextNetwork(NamedTuple):
    weights: Array  # [weights], of which `matrices` are views
    gradients: Array
    squares: Array  # the running mean of the squared gradients
    updates: Array  # [1]
    matrices: tuple[Array, ...]  # [inputs, outputs] of each layer
    matrix_gradients: tuple[Array, ...]
    units: tuple[Array, ...]  # [width, PITCH], from the inputs to the outputs
    slopes: tuple[Array, ...]  # of the loss, by the units after the inputs
    by_site: Array  # [BATCH, FIRST]: one layer's slopes
    widths: tuple[int, ...]  # that are used


def new_network(start: Array, used: int = USED) -> ContextNetwork:
    """The count of weights tells that of the inputs."""
    weights, gradients, squares = aligned_zeros(3, len(start))
    weights[:] = start
    second_at = len(start) - LATER_WEIGHTS
    widths, cuts = (second_at // FIRST, *WIDTHS[1:]), [second_at, second_at + FIRST * SECOND]
    matrices = (tuple(map(np.reshape, np.split(flat, cuts), pairwise(widths))) for flat in (weights, gradients))
    rows = (tuple(aligned_zeros(width, PITCH) for width in some) for some in (widths, widths[1:]))
    by_site = aligned_zeros(BATCH, FIRST)
    return ContextNetwork._make(
        (weights, gradients, squares, np.zeros(1), *matrices, *rows, by_site, (*widths[:3], used))
    )


@inline
def _set_product(out: Array, a: Array, b: Array, sizes: tuple[int, int, int]) -> None:
    for at in range(0, sizes[2], LANES):
        for row in range((sizes[0] + 7) & -8):
            store(out, (row, at), ZERO)
    add_product(out, a, b, sizes, np.False_)


@inline
def _where_active(values: Array, units: Array, count: int, last: np.float32) -> None:
    for at in range(0, count, LANES):
        for unit in range(len(units) - 1):
            store(values, (unit, at), where(load(units, (unit, at)) > ZERO, load(values, (unit, at)), ZERO))
        store(values, (len(units) - 1, at), last)


@inline
def forward(network: ContextNetwork, count: int) -> None:
    """Compute the outputs of the first `count` sites."""
    for layer in range(3):
        before, after = network.units[layer], network.units[layer + 1]
        _set_product(after, network.matrices[layer].T, before, (network.widths[layer + 1], len(before), count))
        if layer < 2:
            _where_active(after, after, count, ONE)


@inline
def backward(network: ContextNetwork, count: int) -> None:
    """Add to the gradients, given the slopes of the outputs."""
    for layer in range(2, -1, -1):
        units, slopes, width = network.units[layer], network.slopes[layer], network.widths[layer + 1]
        transpose(network.by_site, slopes, width, count)
        add_product(network.matrix_gradients[layer], units, network.by_site, (len(units), count, width), np.False_)
        if layer:
            _set_product(network.slopes[layer - 1], network.matrices[layer], slopes, (len(units), width, count))
            _where_active(network.slopes[layer - 1], units, count, ZERO)


@routine
def update(network: ContextNetwork, rate: float) -> None:
    """Take a step of RMSprop, and clear the gradients."""
    network.updates[0] += 1
    share, step = np.float32(max(1 / network.updates[0], 0.002)), np.float32(rate)
    weights, gradients, squares = network.weights, network.gradients, network.squares
    for at in range(0, len(weights), LANES):
        gradient, old = load(gradients, at), load(squares, at)
        square = old + share * (gradient * gradient + np.float32(0.01) - old)
        store(squares, at, square)
        store(weights, at, load(weights, at) - step * gradient / sqrt(square))
        store(gradients, at, ZERO)
