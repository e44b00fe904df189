"""A linear predictor, refitted by least squares to what has just been coded."""

from typing import NamedTuple

import numpy as np

from fasthp.codec.arithmetic import Array, add_product, kernel, solve
from fasthp.codec.network import BATCH, aligned_zeros

TAPS = 47


class Regression(NamedTuple):
    rows: Array  # [BATCH, 64]: weighted taps, then the weighted target
    fresh: Array  # [TAPS + 1, 64]: their products since the last fit
    recent: Array  # [TAPS, TAPS + 1]: the normal equations, with a short memory
    lasting: Array  # and with a long one
    system: Array
    solution: Array  # [TAPS]


def new_regression() -> Regression:
    recent, lasting, system = np.zeros((3, TAPS, TAPS + 1))
    return Regression(aligned_zeros(BATCH, 64), aligned_zeros(TAPS + 1, 64), recent, lasting, system, np.zeros(TAPS))


@kernel
def observe(regression: Regression, count: int) -> None:
    add_product(regression.fresh, regression.rows.T, regression.rows, TAPS + 1, count)


@kernel
def refit(regression: Regression) -> None:
    _, fresh, recent, lasting, system, solution = regression
    for row in range(TAPS):
        for column in range(TAPS + 1):
            product = np.float64(fresh[row, column]) + 1e-20  # the sums never fade into subnormal numbers
            recent[row, column] = 0.85 * recent[row, column] + product
            lasting[row, column] = 0.997 * lasting[row, column] + product
            system[row, column] = recent[row, column] + 0.02 * lasting[row, column]
            fresh[row, column] = 0
        system[row, row] = system[row, row] * 1.000002 + 10
    solve(system, solution)
