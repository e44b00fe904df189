"""Coding one phase of one level. Encoder and decoder run the same loop, and differ only in where symbols come from."""

from typing import NamedTuple

import numpy as np

from fasthp.codec.arithmetic import Array, clamp, exp2, inline, kernel, sigmoid
from fasthp.codec.joint import Joint, add_references, describe_references, learn_references
from fasthp.codec.network import BATCH, backward, update
from fasthp.codec.phases import (
    DETAIL,
    MARGIN,
    RESIDUAL,
    SCALE,
    SURPRISE,
    TAPS,
    PhaseModel,
    describe,
    likelihood_slopes,
    observe,
    predict,
    refit,
    set_slopes,
)

SCALES = 36  # classes of the expected size of a residual; a symbol's class is 2 * scale + the trellis state's parity
CLASSES = 2 * SCALES
LARGEST = float(1 << 40)  # symbol
PRICED = 16  # magnitudes with a price of their own
# The next state, by the state and the symbol's parity. Odd states use the points between those of even states.
STATES, _FEEDBACK, _INPUT = 64, 0o103, 0o24  # Ungerboeck's code
NEXT_STATE = np.array([[(s ^ _FEEDBACK * (s & 1) ^ _INPUT * (p ^ s & 1)) >> 1 for p in (0, 1)] for s in range(STATES)])
ROUNDED, WHOLE, TRELLIS = range(3)  # quantisers; WHOLE rounds the prediction too, so that integers come back exactly
UPDATE_EVERY, REFIT_EVERY, REFIT_JOINT_EVERY = 32, 128, 256  # sites' worth of information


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


class Tape(NamedTuple):
    """An encoder appends symbols and their classes. A decoder takes each class's symbols in turn."""

    symbols: Array
    classes: Array
    cursors: Array  # the next symbol of each class; the encoder uses the first
    ends: Array  # where each class ends; empty for an encoder


class Level(NamedTuple):
    """Arrays [planes, rows, columns], in steps."""

    details: Array  # the encoder's targets, replaced by what is decoded
    active: Array  # the sites to code
    zeros: Array  # the details that would give a value of zero, where predictions snap to that; or else empty
    context: Array  # [padded sites, 4] float32
    number: int  # 0 is the finest
    quantiser: int
    rate: float  # of learning
    taught: bool  # learn the mean from the targets, which only the making of the prior may do


class Sites(NamedTuple):
    """Sites that do not depend on each other. Arrays are [BATCH]."""

    places: Array  # in the level
    sites: Array  # in its context
    scales: Array
    symbols: Array
    residuals: Array
    trellis: Trellis


def new_batch(trellis: Trellis) -> Sites:
    places, sites, scales, symbols = np.zeros((4, BATCH), np.int64)
    return Sites(places, sites, scales, symbols, np.zeros(BATCH), trellis)


@inline
def exchange(tape: Tape, kind: int, symbol: int) -> int:
    """Write `symbol` and return it, or return the next one of its class: zero when there are no more."""
    if len(tape.ends) == 0:
        tape.symbols[tape.cursors[0]], tape.classes[tape.cursors[0]] = symbol, kind
        tape.cursors[0] += 1
        return symbol
    if tape.cursors[kind] == tape.ends[kind]:
        return 0
    tape.cursors[kind] += 1
    return tape.symbols[tape.cursors[kind] - 1]


@inline
def _choose(level: Level, predictor: PhaseModel, batch: Sites, count: int, state: int) -> None:
    for row in range(count):
        batch.residuals[row] = level.details.flat[batch.places[row]] - predictor.mean[row]
        batch.symbols[row] = int(np.rint(clamp(batch.residuals[row], -LARGEST, LARGEST)))
    if level.quantiser == TRELLIS:
        search(batch.trellis, state, batch.residuals, batch.scales, batch.symbols[:count])


@inline
def _settle(level: Level, predictor: PhaseModel, joint: Joint, batch: Sites, row: int, symbol: int, odd: int) -> None:
    """Decode one site, and note what there is to learn from it."""
    magnitude, sign, log_scale = abs(symbol), -1.0 if symbol < 0 else 1.0, predictor.log_scale[row]
    size, scale, mean = point(magnitude, odd), exp2(log_scale), predictor.mean[row]
    dead = 0.15 if level.quantiser == TRELLIS else 0.0  # a trellis leans towards zero
    high = 0.5 * (size + point(magnitude + 1, odd)) + dead
    low = 0.5 * (size + point(magnitude - 1, odd)) + dead if magnitude else -high
    by_mean, by_scale = likelihood_slopes(low, high, log_scale)
    by_mean = by_mean / scale if magnitude else 0.0
    # The truth is likelier in the half of the interval that is nearer to the prediction.
    likely = size + (0.28 * by_mean / np.sqrt(36 + by_mean * by_mean) if level.quantiser == ROUNDED else 0.0)
    level.details.flat[batch.places[row]] = mean + sign * size
    context = level.context[batch.sites[row]]
    context[DETAIL], context[SURPRISE], context[SCALE] = mean + sign * likely, likely, scale
    context[RESIDUAL] = sign * likely
    by_mean *= sign
    if level.taught:
        by_mean = (1 - 2 * sigmoid(batch.residuals[row] / (scale + 0.05))) / (scale + 0.05)
    set_slopes(predictor, row, by_mean, by_scale)

    information = scale * scale / (scale * scale + 0.01)  # a zero that was certain tells nothing
    predictor.gathered[0] += information
    weight = np.sqrt(information / (scale * scale + 0.02 + 0.05 * likely * likely))
    inputs, weighted = predictor.network.units[0][row], predictor.regression.rows[row]
    factor = np.float32(weight * predictor.activity[row])
    for tap in range(TAPS + 1):
        weighted[tap] = factor * inputs[tap]
    weighted[TAPS] = weight * (mean + sign * likely)
    if joint.lanes.size:
        learn_references(joint, predictor, batch.sites[row], row, mean + sign * likely, by_mean, weight)


@kernel
def _code_batch(
    level: Level, predictor: PhaseModel, joint: Joint, batch: Sites, tape: Tape, offsets: Array, count: int, state: int
) -> int:
    describe(predictor, level.context, batch.sites[:count], offsets, level.number)
    if joint.lanes.size:
        describe_references(joint, predictor, level.context, batch.sites[:count], offsets)
    predict(predictor, count)
    if joint.lanes.size:
        add_references(joint, predictor, count)
    for row in range(count):
        batch.scales[row] = scale_class(predictor.log_scale[row])
        if level.quantiser == WHOLE:
            predictor.mean[row] = np.floor(predictor.mean[row] + 0.5)
        elif level.zeros.size:
            zero = level.zeros.flat[batch.places[row]]
            predictor.mean[row] = zero if predictor.mean[row] < zero + 0.5 else predictor.mean[row]
    if len(tape.ends) == 0:
        _choose(level, predictor, batch, count, state)
    before = predictor.gathered[0]
    for row in range(count):
        symbol = exchange(tape, 2 * batch.scales[row] + (state & 1), batch.symbols[row])
        _settle(level, predictor, joint, batch, row, symbol, state & 1)
        if level.quantiser == TRELLIS:
            state = NEXT_STATE[state, symbol & 1]
    backward(predictor.network, count)
    observe(predictor.regression, count)
    if int(predictor.gathered[0] / UPDATE_EVERY) != int(before / UPDATE_EVERY):
        update(predictor.network, level.rate)
    if int(predictor.gathered[0] / REFIT_EVERY) != int(before / REFIT_EVERY):
        refit(predictor.regression)
    if joint.lanes.size:
        observe(joint.regression, count)
        if int(predictor.gathered[0] / REFIT_JOINT_EVERY) != int(before / REFIT_JOINT_EVERY):
            refit(joint.regression)
    return state


@kernel
def code_phase(
    level: Level, predictor: PhaseModel, joint: Joint, batch: Sites, tape: Tape, offsets: Array, top: int, left: int
) -> None:
    """Go east along bands of the phase's rows, each row two sites behind the one above."""
    planes, rows, columns = level.details.shape
    # Low bands keep the learning local, but a trellis gains from a long run.
    state, band = 0, BATCH if level.quantiser == TRELLIS else 32
    for plane in range(planes):
        for first in range(top, rows, 2 * band):
            for front in range(left, columns + 4 * band, 2):
                count = 0
                for row in range(first, min(first + 2 * band, rows), 2):
                    column = front - 2 * (row - first)
                    if 0 <= column < columns and level.active[plane, row, column]:
                        batch.places[count] = (plane * rows + row) * columns + column
                        padded_row = plane * (rows + 2 * MARGIN) + row + MARGIN
                        batch.sites[count] = padded_row * (columns + 2 * MARGIN) + column + MARGIN
                        count += 1
                if count:
                    state = _code_batch(level, predictor, joint, batch, tape, offsets, count, state)
