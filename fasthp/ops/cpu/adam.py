"""AdamW on the entries that have a gradient, clearing that gradient as it goes."""

import numpy as np
import torch
from torch import Tensor

from fasthp.kernels.operands import COARSE_ROWS, PAGE_BITS, Adam, AdamState
from fasthp.ops.cpu.jit import parallel, run, serial

Array = np.ndarray
DENSE_PAGE = 256
LANES = 64  # pages are dealt out to this many tasks in turn, because the coarse levels are touched most
PAGES_A_TURN = 256


def adam(state: AdamState, settings: Adam, clock: Tensor) -> None:
    factor, step = clock.tolist()
    if state.touched is None:
        page, touched = DENSE_PAGE, torch.ones(-(-state.values.numel() // DENSE_PAGE), dtype=torch.int8)
    else:
        page, touched = state.values.shape[1] << PAGE_BITS, state.touched
        touched[: COARSE_ROWS >> PAGE_BITS] = 1
    means = state.values[:0] if state.means is None else state.means
    corrections = 1 / (1 - settings.beta1**step), 1 / (1 - settings.beta2**step)
    numbers = tuple(np.float32(number) for number in (settings.rate * factor, *settings[1:], *corrections))
    run(_update_pages, LANES, *(tensor.view(-1) for tensor in (*state[:3], means)), touched, page, numbers)


@serial
def _update(values: Array, gradients: Array, squares: Array, means: Array, numbers: tuple) -> None:
    """Written with choices instead of branches, so that it becomes SIMD code."""
    rate, beta1, beta2, epsilon, decay, mean_correction, square_correction = numbers
    for i in range(len(values)):
        gradient, gradients[i] = gradients[i], 0
        moved = (gradient != 0) & (abs(gradient) < np.inf)
        square = beta2 * squares[i] + (np.float32(1) - beta2) * gradient * gradient
        if len(means):
            mean = beta1 * means[i] + (np.float32(1) - beta1) * gradient
            means[i], gradient = mean if moved else means[i], mean * mean_correction
        value = values[i] - rate * (gradient / (np.sqrt(square * square_correction) + epsilon) + decay * values[i])
        values[i], squares[i] = value if moved else values[i], square if moved else squares[i]


@parallel
def _update_pages(
    tasks: range,
    values: Array,
    gradients: Array,
    squares: Array,
    means: Array,
    touched: Array,
    size: int,
    numbers: tuple,
) -> None:
    for lane in tasks:
        for first in range(lane * PAGES_A_TURN, len(touched), LANES * PAGES_A_TURN):
            _update_marked(
                (values, gradients, squares, means), touched[first : first + PAGES_A_TURN], first, size, numbers
            )


@serial
def _update_marked(state: tuple, marks: Array, first: int, size: int, numbers: tuple) -> None:
    values, gradients, squares, means = state
    marked = 0
    for page in range(len(marks)):
        marked |= marks[page]
    for page in range(len(marks) if marked else 0):
        if marks[page]:
            marks[page] = 0
            span = slice((first + page) * size, (first + page + 1) * size)
            _update(values[span], gradients[span], squares[span], means[span], numbers)
