"""Coding one phase of one level. Encoder and decoder run the same loop, and differ only in where symbols come from."""

from typing import NamedTuple

import numpy as np

from fasthp.codec.arithmetic import Array, aligned_zeros, clamp, exp2, inline, kernel, routine, sigmoid
from fasthp.codec.joint import OWN, Joint, add_references, compare, describe_references, set_reference_slopes
from fasthp.codec.lanes import LANES, Lanes, absolute, floor, load, sqrt, store, where
from fasthp.codec.network import BATCH, backward, forward, update
from fasthp.codec.phases import (
    DETAIL,
    MARGIN,
    RESIDUAL,
    SCALE,
    SURPRISE,
    PhaseModel,
    describe,
    gather,
    likelihood_slopes,
    observe,
    predict,
    refit,
    set_slopes,
    set_terms,
)

SCALES = 36  # classes of the expected size of a residual; a symbol's class is 2 * scale + the trellis state's parity
CLASSES = 2 * SCALES
LARGEST = float(1 << 40)  # symbol
PRICED = 16  # magnitudes with a price of their own
# The next state, by the state and the symbol's parity. Odd states use the points between those of even states.
STATES, _FEEDBACK, _INPUT = 64, 0o103, 0o24  # Ungerboeck's code
NEXT_STATE = np.array([[(s ^ _FEEDBACK * (s & 1) ^ _INPUT * (p ^ s & 1)) >> 1 for p in (0, 1)] for s in range(STATES)])
ROUNDED, WHOLE, TRELLIS = range(3)  # quantisers; WHOLE rounds the prediction too, so that integers come back exactly
UPDATE_EVERY, REFIT_EVERY, REFIT_JOINT_EVERY = 32.0, 128.0, 256.0  # sites' worth of information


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
def _cheapest(prices: Array, size: float, odd: int, parity: int) -> tuple[int, float]:
    """Return the magnitude of this parity with the least cost, and that cost."""
    below = int(size + 0.5 * odd)
    near = below + ((below ^ parity) & 1)
    best, least = 0, np.inf
    for magnitude in range(near, max(near - 3, -1), -2):
        point = magnitude - 0.5 * odd if magnitude else 0.0
        cost = (size - point) ** 2 + prices[min(magnitude, PRICED - 1)]
        if cost < least:
            best, least = magnitude, cost
    return best, least


@routine
def search(trellis: Trellis, state: int, residuals: Array, scales: Array, symbols: Array) -> None:
    """Fill `symbols` with the path from `state` that has the least error and price, by Viterbi's algorithm."""
    prices, costs, origins, choices = trellis
    count = len(symbols)
    costs[: count + 1] = np.inf
    costs[0, state] = 0
    for site in range(count):
        size = abs(residuals[site])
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


class Learning(NamedTuple):
    rate: float
    network_stride: int = 1  # it learns from one batch in so many
    regression_stride: int = 1
    taught: bool = False  # learn the mean from the targets, which only the making of the prior may do


class Level(NamedTuple):
    """Arrays [planes, rows, columns], in steps."""

    details: Array  # the encoder's targets, replaced by what is decoded
    active: Array  # the sites to code
    zeros: Array  # the details that would give a value of zero, where predictions snap to that; or else empty
    context: Array  # [padded sites, 4] float32
    number: int  # 0 is the finest
    quantiser: int
    overlaps: bool  # each row of a band starts as soon as that of the last band ends, so that batches stay full
    learning: Learning


class Sites(NamedTuple):
    """Sites that do not depend on each other. Arrays are [BATCH]."""

    places: Array  # in the level
    sites: Array  # in its context
    scales: Array
    symbols: Array
    ranks: Array  # the scales' classes before they are rounded down; this and the rest are float64
    residuals: Array
    signed: Array  # the symbols
    odd: Array  # 1 in the trellis's odd states
    decoded: Array
    information: Array
    context: Array  # [4, BATCH]
    trellis: Trellis


def new_batch(trellis: Trellis) -> Sites:
    floats = aligned_zeros(10, BATCH, dtype=np.float64)
    return Sites._make((*np.zeros((4, BATCH), np.int64), *floats[:6], floats[6:], trellis))


@kernel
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
def _scale_rank(log_scale: Lanes) -> Lanes:
    """Classes are closest where the chance of a zero changes fastest."""
    rank = clamp(clamp(5 * log_scale + 22, 0.0, SCALES - 1.0), -np.inf, 3 * log_scale + 18)
    return clamp(rank, 0.0, 1.5 * log_scale + 21)


@inline
def _predict(level: Level, predictor: PhaseModel, joint: Joint, batch: Sites, offsets: Array, count: int) -> None:
    for row in range(count, (count + LANES - 1) & -LANES):  # idle lanes read somewhere safe
        batch.sites[row] = batch.sites[0]
    for at in range(0, count, LANES):
        gather(predictor.nearby, level.context, batch.sites, offsets, at)
        describe(predictor, level.number, at)
    if joint.lanes.size:
        compare(joint, predictor, batch.sites, offsets, count)
        for at in range(0, count, LANES):
            describe_references(joint, predictor, at)
    forward(predictor.network, count)
    for at in range(0, count, LANES):
        predict(predictor, at)
        if joint.lanes.size:
            add_references(joint, predictor, at)
        if level.quantiser == WHOLE:
            store(predictor.mean, at, floor(load(predictor.mean, at) + 0.5))
        store(batch.ranks, at, _scale_rank(load(predictor.log_scale, at)))
    for row in range(count):
        batch.scales[row] = int(batch.ranks[row])
        if level.zeros.size:
            zero = level.zeros.flat[batch.places[row]]
            predictor.mean[row] = zero if predictor.mean[row] < zero + 0.5 else predictor.mean[row]


@inline
def _choose(level: Level, mean: Array, batch: Sites, count: int, state: int) -> None:
    for row in range(count):
        batch.residuals[row] = level.details.flat[batch.places[row]] - mean[row]
    for at in range(0, count, LANES):
        store(batch.residuals, at, clamp(load(batch.residuals, at), -LARGEST, LARGEST))
    for row in range(count):
        batch.symbols[row] = int(np.rint(batch.residuals[row]))
    if level.quantiser == TRELLIS:
        search(batch.trellis, state, batch.residuals, batch.scales, batch.symbols[:count])


@inline
def _point(magnitude: Lanes, odd: Lanes) -> Lanes:
    return where(magnitude > 0, magnitude - 0.5 * odd, 0.0)


@inline
def _settle(
    level: Level, predictor: PhaseModel, joint: Joint, batch: Sites, at: int, learn: bool, regress: bool
) -> None:
    """Decode some sites, and note what there is to learn from them."""
    symbol, odd, log_scale = load(batch.signed, at), load(batch.odd, at), load(predictor.log_scale, at)
    magnitude, sign = absolute(symbol), where(symbol < 0, -1.0, 1.0)
    size, scale, mean = _point(magnitude, odd), exp2(log_scale), load(predictor.mean, at)
    dead = 0.15 if level.quantiser == TRELLIS else 0.0  # a trellis leans towards zero
    high = 0.5 * (size + _point(magnitude + 1, odd)) + dead
    low = where(magnitude > 0, 0.5 * (size + _point(magnitude - 1, odd)) + dead, -1 * high)
    in_scales, by_scale = likelihood_slopes(low, high, log_scale)
    inwards, likely = where(magnitude > 0, in_scales / scale, 0.0), size
    if level.quantiser == ROUNDED:  # the truth is likelier in the half of the interval that is nearer to the prediction
        likely = size + 0.28 * inwards / sqrt(36 + inwards * inwards)
    detail, by_mean = mean + sign * likely, inwards * sign
    store(batch.decoded, at, mean + sign * size)
    store(batch.context, (DETAIL, at), detail)
    store(batch.context, (SURPRISE, at), likely)
    store(batch.context, (SCALE, at), scale)
    store(batch.context, (RESIDUAL, at), sign * likely)
    if level.learning.taught:
        by_mean = (1 - 2 * sigmoid(load(batch.residuals, at) / (scale + 0.05))) / (scale + 0.05)
    if learn:
        set_slopes(predictor, at, by_mean, by_scale)
        if joint.lanes.size:
            set_reference_slopes(joint, predictor, at, by_mean)

    information = scale * scale / (scale * scale + 0.01)  # a zero that was certain tells nothing
    store(batch.information, at, information)
    if regress:
        weight = sqrt(information / (scale * scale + 0.02 + 0.05 * likely * likely))
        factor = weight * load(predictor.activity, at)
        set_terms(predictor.regression, predictor.network.units[0], factor, weight * detail, at)
        if joint.lanes.size:
            set_terms(joint.regression, joint.inputs, weight, weight * (detail - load(predictor.linear, at)), at)


@inline
def _gather_information(gathered: Array, information: Array) -> tuple[float, float]:
    """Add to `gathered[0]`, and return it as it was and as it is."""
    before = after = gathered[0]
    for row in range(len(information)):
        after += information[row]
    gathered[0] = after
    return before, after


@inline
def _passes(gathered: tuple[float, float], every: float) -> bool:
    return int(gathered[0] / every) != int(gathered[1] / every)


@kernel
def code_phase(
    level: Level, predictor: PhaseModel, joint: Joint, batch: Sites, tape: Tape, offsets: Array, top: int, left: int
) -> None:
    """Go east along bands of the phase's rows, each row two sites behind the one above."""
    (planes, rows, columns), learning = level.details.shape, level.learning
    # Low bands keep the learning local, but a trellis gains from a long run.
    state, batches, height = np.int64(0), np.int64(0), 2 * BATCH if level.quantiser == TRELLIS else 64
    lag = 2 * min(height, rows + rows % 2)  # in columns, of a band's last row
    width = columns + columns % 2
    period = max(width, lag) if level.overlaps else width + lag
    bands = (rows - top + height - 1) // height
    for band in range(planes * bands + 1 if bands else 0):
        own = band // bands, top + band % bands * height, height
        previous = (band - 1) // bands, top + (band - 1) % bands * height, height
        for front in range(left, period, 2):
            count = _list_sites(level, batch, own, front, np.int64(0))
            count = _list_sites(level, batch, previous, front + period, count)
            if not count:
                continue
            _predict(level, predictor, joint, batch, offsets, count)
            state = _exchange_symbols(level, predictor.mean, batch, tape, count, state)
            learn, regress = batches % learning.network_stride == 0, batches % learning.regression_stride == 0
            for at in range(0, count, LANES):
                _settle(level, predictor, joint, batch, at, learn, regress)
            _record(level, predictor.linear, joint.lanes, batch, count)
            if learn:
                backward(predictor.network, count)
                if _passes(_gather_information(predictor.gathered, batch.information[:count]), UPDATE_EVERY):
                    update(predictor.network, learning.rate)
            if regress:
                _regress(predictor, joint, batch.information[:count])
            batches += 1


@inline
def _list_sites(level: Level, batch: Sites, band: tuple[int, int, int], front: int, count: int) -> int:
    """Add the sites of a band (its plane, first row and height) whose first row has reached the column `front`."""
    (planes, rows, columns), (plane, first, height) = level.details.shape, band
    if 0 <= plane < planes:
        finished = max(front - columns + 4, 0) // 4
        for row in range(first + 2 * finished, min(first + min(height, front // 2 + 1), rows), 2):
            column = front - 2 * (row - first)
            place = (plane * rows + row) * columns + column
            if level.active.flat[place]:
                padded_row = plane * (rows + 2 * MARGIN) + row + MARGIN
                batch.places[count], batch.sites[count] = place, padded_row * (columns + 2 * MARGIN) + column + MARGIN
                count += 1
    return count


@inline
def _exchange_symbols(level: Level, mean: Array, batch: Sites, tape: Tape, count: int, state: int) -> int:
    """Return the trellis's state after them."""
    if len(tape.ends) == 0:
        _choose(level, mean, batch, count, state)
    for row in range(count):
        symbol = exchange(tape, 2 * batch.scales[row] + (state & 1), batch.symbols[row])
        batch.signed[row], batch.odd[row] = symbol, state & 1
        if level.quantiser == TRELLIS:
            state = NEXT_STATE[state, symbol & 1]
    return state


@inline
def _record(level: Level, linear: Array, lanes: Array, batch: Sites, count: int) -> None:
    for row in range(count):
        site = np.uint64(batch.sites[row])
        level.details.flat[batch.places[row]] = batch.decoded[row]
        for plane in range(4):
            level.context[site, plane] = batch.context[plane, row]
        if lanes.size:
            lanes[site, OWN] = batch.context[DETAIL, row] - linear[row]


@inline
def _regress(predictor: PhaseModel, joint: Joint, information: Array) -> None:
    gathered = _gather_information(predictor.gathered[1:], information)
    observe(predictor.regression, len(information))
    if _passes(gathered, REFIT_EVERY):
        refit(predictor.regression)
    if joint.lanes.size:
        observe(joint.regression, len(information))
        if _passes(gathered, REFIT_JOINT_EVERY):
            refit(joint.regression)
