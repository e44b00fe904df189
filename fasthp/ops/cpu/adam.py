"""AdamW on the entries that have a gradient, clearing that gradient as it goes."""

import math

import numpy as np
import torch
from numba import prange
from torch import Tensor

from fasthp.kernels.operands import COARSE_ROWS, PAGE_BITS, Adam, AdamState
from fasthp.ops.cpu.jit import inline, parallel, run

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
    run(_update_pages, *(tensor.view(-1) for tensor in (*state[:3], means)), touched, page, numbers)


@inline
def _update(
    values: np.ndarray, gradients: np.ndarray, squares: np.ndarray, means: np.ndarray, i: np.uint64, numbers: tuple
) -> None:
    rate, beta1, beta2, epsilon, decay, mean_correction, square_correction = numbers
    gradient, gradients[i] = gradients[i], 0
    if gradient != 0 and math.isfinite(gradient):
        squares[i] = beta2 * squares[i] + (np.float32(1) - beta2) * gradient * gradient
        if len(means):
            means[i] = beta1 * means[i] + (np.float32(1) - beta1) * gradient
            gradient = means[i] * mean_correction
        values[i] -= rate * (gradient / (np.sqrt(squares[i] * square_correction) + epsilon) + decay * values[i])


@parallel
def _update_pages(
    values: np.ndarray,
    gradients: np.ndarray,
    squares: np.ndarray,
    means: np.ndarray,
    touched: np.ndarray,
    size: int,
    numbers: tuple,
) -> None:
    for lane in prange(LANES):
        for first in range(np.int64(lane) * PAGES_A_TURN, len(touched), LANES * PAGES_A_TURN):
            for page in range(np.uint64(first), np.uint64(min(first + PAGES_A_TURN, len(touched)))):
                if touched[page]:
                    touched[page] = 0
                    start = np.int64(page) * size
                    for i in range(np.uint64(start), np.uint64(min(start + size, len(values)))):
                        _update(values, gradients, squares, means, i, numbers)
