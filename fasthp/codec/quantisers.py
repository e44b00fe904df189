"""Symbols' classes, and trellis-coded quantisation."""

from typing import NamedTuple

import numpy as np

from fasthp.codec.arithmetic import Array, clamp, inline, kernel
from fasthp.codec.network import BATCH

SCALES = 36  # classes of the expected size of a residual; a symbol's class is 2 * scale + the trellis state's parity
CLASSES = 2 * SCALES
LARGEST = float(1 << 40)  # symbol
PRICED = 16  # magnitudes with a price of their own
# The next state, by the state and the symbol's parity. Odd states use the points between those of even states.
STATES, _FEEDBACK, _INPUT = 64, 0o103, 0o24  # Ungerboeck's code
NEXT_STATE = np.array([[(s ^ _FEEDBACK * (s & 1) ^ _INPUT * (p ^ s & 1)) >> 1 for p in (0, 1)] for s in range(STATES)])


class Trellis(NamedTuple):
    prices: Array  # [CLASSES, PRICED]: the squared error that a magnitude's bits are worth
    costs: Array  # [BATCH + 1, STATES]
    origins: Array  # [BATCH, STATES]
    choices: Array  # [BATCH, 2, 2]: the best magnitude, by the parities of the state and of the magnitude


def new_trellis(prices: Array) -> Trellis:
    return Trellis(
        prices, np.zeros((BATCH + 1, STATES)), np.zeros((BATCH, STATES), np.int64), np.zeros((BATCH, 2, 2), np.int64)
    )


@inline
def scale_class(log_scale: float) -> int:
    """Classes are closest where the chance of a zero changes fastest."""
    place = min(5 * log_scale + 22, 3 * log_scale + 18, 1.5 * log_scale + 21)
    return int(clamp(place, 0.0, SCALES - 1.0))


@inline
def point(magnitude: int, odd: int) -> float:
    return magnitude - 0.5 if odd and magnitude else float(magnitude)


@inline
def _cheapest(prices: Array, size: float, odd: int, parity: int) -> tuple[int, float]:
    """Return the magnitude of this parity with the least cost, and that cost."""
    below = int(size + 0.5 * odd)
    near = below + ((below ^ parity) & 1)
    best, least = 0, np.inf
    for magnitude in range(near, max(near - 3, -1), -2):
        cost = (size - point(magnitude, odd)) ** 2 + prices[min(magnitude, PRICED - 1)]
        if cost < least:
            best, least = magnitude, cost
    return best, least


@kernel
def search(trellis: Trellis, state: int, residuals: Array, scales: Array, symbols: Array) -> None:
    """Fill `symbols` with the path from `state` that has the least error and price, by Viterbi's algorithm."""
    prices, costs, origins, choices = trellis
    count = len(symbols)
    costs[: count + 1] = np.inf
    costs[0, state] = 0
    for site in range(count):
        size = clamp(abs(residuals[site]), 0.0, LARGEST)
        for odd in range(2):
            for parity in range(2):
                choices[site, odd, parity], cost = _cheapest(prices[2 * scales[site] + odd], size, odd, parity)
                for origin in range(odd, STATES, 2):
                    after = NEXT_STATE[origin, parity]
                    if costs[site, origin] + cost < costs[site + 1, after]:
                        costs[site + 1, after], origins[site, after] = costs[site, origin] + cost, origin
    for other in range(STATES):
        if costs[count, other] < costs[count, state]:
            state = other
    for site in range(count - 1, -1, -1):
        origin = origins[site, state]
        magnitude = choices[site, origin & 1, int(NEXT_STATE[origin, 1] == state)]
        symbols[site], state = -magnitude if residuals[site] < 0 else magnitude, origin
