"""The mean and the scale of a detail, from the details around it that are already coded.

Sites are worked on in lanes: `at` is the first of 16 in a batch.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from fasthp.codec.arithmetic import (
    Array,
    add_product,
    aligned_zeros,
    clamp,
    exp2,
    inline,
    log2,
    routine,
    sigmoid,
    solve,
    transpose,
)
from fasthp.codec.lanes import LANES, Lanes, absolute, double, four_columns, load, row_starts, single, store, where
from fasthp.codec.network import BATCH, PITCH, USED, ContextNetwork, new_network

TAPS = 47
MARGIN = 8  # zeros around a level, as far as any neighbour lies
INSIDE = np.s_[:, MARGIN:-MARGIN, MARGIN:-MARGIN]
DETAIL, SURPRISE, SCALE, RESIDUAL = range(4)  # the planes of a level's context
NEAR, SURPRISES, SCALES, RESIDUALS, WINDOW = 12, 16, 8, 24, 32  # the nearest neighbours, of which each is used
_SURPRISES_AT, _SCALES_AT, _SUMMARY_AT, _RESIDUALS_AT = 48, 64, 72, 80  # among the network's inputs
_LEAST_LOG_SCALE = -4.6
Phase = tuple[int, int]  # the parities of a site's row and column
Phases = tuple[Phase, ...]  # in the order of coding


class Regression(NamedTuple):
    terms: Array  # [taps + 1, PITCH]: weighted taps, then the weighted target
    by_site: Array  # the same, transposed
    fresh: Array  # [taps + 1, taps + 1]: their products since the last fit
    recent: Array  # [taps, taps + 1]: the normal equations, with a short memory
    lasting: Array  # and with a long one
    system: Array
    solution: Array  # [taps]


def new_regression(taps: int = TAPS) -> Regression:
    """`taps` is one less than a multiple of 16."""
    recent, lasting, system = aligned_zeros(3, taps, taps + 1, dtype=np.float64)
    by_site, fresh = (aligned_zeros(height, taps + 1) for height in (BATCH, taps + 1))
    return Regression(aligned_zeros(taps + 1, PITCH), by_site, fresh, recent, lasting, system, np.zeros(taps))


@inline
def observe(regression: Regression, count: int) -> None:
    width = len(regression.terms)
    transpose(regression.by_site, regression.terms, width, count)
    add_product(regression.fresh, regression.terms, regression.by_site, (width, count, width), np.True_)


@routine
def refit(regression: Regression) -> None:
    _, _, fresh, recent, lasting, system, solution = regression
    for row in range(len(solution)):
        for column in range(row & -LANES, len(fresh), LANES):
            at = row, column
            product = load(fresh, at) + 1e-20  # the sums never fade into subnormal numbers
            store(recent, at, 0.85 * load(recent, at) + product)
            store(lasting, at, 0.997 * load(lasting, at) + product)
            store(system, at, load(recent, at) + 0.02 * load(lasting, at))
            store(fresh, at, 0.0)
        system[row, row] = system[row, row] * 1.000002 + 10
    solve(system, solution)


class PhaseModel(NamedTuple):
    """What is learnt of one phase, and its predictions [BATCH] for the present sites."""

    network: ContextNetwork
    regression: Regression
    nearby: Array  # [4, TAPS, PITCH]: the context at each site's neighbours
    activity: Array  # the size of the details nearby
    unit: Array  # the size of the residuals nearby
    linear: Array
    trust: Array  # in the linear prediction, from 0 to 1
    mean: Array
    log_scale: Array  # of a logistic distribution
    gathered: Array  # [2]: the information that the network and the regressions have learnt from


def new_predictor(weights: Array, used: int = USED) -> PhaseModel:
    learners, predictions = (new_network(weights, used), new_regression()), aligned_zeros(6, BATCH, dtype=np.float64)
    return PhaseModel._make((*learners, aligned_zeros(4, TAPS, PITCH), *predictions, np.zeros(2)))


@cache
def neighbours(phases: Phases, phase: Phase) -> Array:
    """Return the offsets [TAPS, 2] of the nearest sites that are coded before one of `phase`."""
    reach, earlier = range(-MARGIN, MARGIN + 1), ((0, 0), *phases[: phases.index(phase)])
    known = [
        (down * down + right * right, down, right)
        for down in reach
        for right in reach
        if ((phase[0] + down) % 2, (phase[1] + right) % 2) in earlier
        or (down % 2 == right % 2 == 0 and down <= 0 and 2 * down + right < 0)
    ]
    return np.array(sorted(known)[:TAPS])[:, 1:]


@inline
def gather(nearby: Array, context: Array, sites: Array, offsets: Array, at: int) -> None:
    """`sites` index a `context` [sites, 4]."""
    starts = row_starts(sites, at, 4)
    for tap in range(WINDOW):
        planes = four_columns(context, (offsets[tap], 0), starts)
        for plane in range(4):
            store(nearby, (plane, tap, at), planes[plane])
    for tap in range(WINDOW, TAPS):
        store(nearby, (DETAIL, tap, at), four_columns(context, (offsets[tap], 0), starts)[DETAIL])


@inline
def _total(rows: Array, taps: tuple[int, int], at: int) -> Lanes:
    total = double(0.0)
    for tap in range(taps[0], taps[1]):
        total += absolute(load(rows, (tap, at)))
    return total


@inline
def describe(predictor: PhaseModel, level: int, at: int) -> None:
    """Fill the network's inputs. All but four of them are free of the step's size."""
    inputs, nearby, linear = predictor.network.units[0], predictor.nearby, double(0.0)
    for tap in range(TAPS):
        linear += predictor.regression.solution[tap] * load(nearby, (DETAIL, tap, at))
    near, far = _total(nearby[DETAIL], (0, NEAR), at), _total(nearby[DETAIL], (NEAR, TAPS), at)
    close, wide = _total(nearby[SURPRISE], (0, SURPRISES), at), _total(nearby[SURPRISE], (SURPRISES, WINDOW), at)
    activity = near * (1 / 16) + far * (1 / 96) + 0.02
    unit = close * (1 / 48) + wide * (1 / 128) + _total(nearby[SCALE], (0, SCALES), at) * (1 / 24) + 0.02
    linear = clamp(linear, -16 * activity, 16 * activity)
    per_activity, typical, three = single(1 / activity), single(unit), np.float32(3)
    for tap in range(TAPS):
        store(inputs, (tap, at), load(nearby, (DETAIL, tap, at)) * per_activity)
    store(inputs, (TAPS, at), single(linear) * per_activity)
    for plane, first, count in ((SURPRISE, _SURPRISES_AT, SURPRISES), (SCALE, _SCALES_AT, SCALES)):
        for tap in range(count):
            size = load(nearby, (plane, tap, at))
            store(inputs, (first + tap, at), three * size / (size + typical) - np.float32(1))
    for tap in range(RESIDUALS):
        residual = load(nearby, (RESIDUAL, tap, at))
        store(inputs, (_RESIDUALS_AT + tap, at), three * residual / (absolute(residual) + three * typical))
    log_unit, summary = log2(unit), inputs[_SUMMARY_AT:]
    store(summary, (0, at), 0.5 * clamp(log_unit + 2, -np.inf, 4.0))
    store(summary, (1, at), 0.5 * (log2(activity) - log_unit))
    store(summary, (2, at), log2(wide * (1 / 16) + 0.5 * unit) - log_unit)
    store(summary, (3, at), near * (1 / 6) * per_activity - 2)
    store(summary, (4, at), absolute(linear) / (absolute(linear) + unit) * 2)
    store(summary, (5, at), level == 0)
    store(summary, (6, at), level == 1)
    store(summary, (7, at), 1.0)
    store(predictor.activity, at, activity)
    store(predictor.unit, at, unit)
    store(predictor.linear, at, linear)


@inline
def predict(predictor: PhaseModel, at: int) -> None:
    """Set the mean and the scale, from the network's outputs."""
    outputs, unit = predictor.network.units[3], load(predictor.unit, at)
    trust = sigmoid(double(load(outputs, (2, at))))
    mean = trust * load(predictor.linear, at) + (1 - trust) * load(predictor.activity, at) * load(outputs, (0, at))
    store(predictor.trust, at, trust)
    store(predictor.mean, at, clamp(mean + unit * load(outputs, (3, at)), -1e12, 1e12))
    store(predictor.log_scale, at, clamp(log2(unit) + load(outputs, (1, at)), _LEAST_LOG_SCALE, 40.0))


@inline
def likelihood_slopes(least: Lanes, most: Lanes, log_scale: Lanes) -> tuple[Lanes, Lanes]:
    """Return the slopes of -ln P(least < residual < most), by the mean in scales and by the scale's logarithm."""
    inverse = exp2(-1 * log_scale)
    low, high = least * inverse, most * inverse
    below, above, width = sigmoid(low), sigmoid(high), high - low
    narrowness = where(width > 0.25, width / (exp2(1.4427 * width) - 1), 1 - 0.48 * width)
    return 1 - below - above, clamp(high * (1 - above) - low * below + narrowness, -8.0, np.inf)


@inline
def set_slopes(predictor: PhaseModel, at: int, by_mean: Lanes, by_scale: Lanes) -> None:
    slopes, trust, activity = predictor.network.slopes[2], load(predictor.trust, at), load(predictor.activity, at)
    falling = where(by_scale < 0, by_scale, 0.0)
    disagreement = load(predictor.linear, at) - activity * load(predictor.network.units[3], (0, at))
    store(slopes, (0, at), clamp(by_mean * (1 - trust) * activity, -8.0, 8.0))
    store(slopes, (1, at), where(load(predictor.log_scale, at) > _LEAST_LOG_SCALE, by_scale, falling))
    store(slopes, (2, at), clamp(by_mean * trust * (1 - trust) * disagreement, -8.0, 8.0))
    store(slopes, (3, at), clamp(by_mean * load(predictor.unit, at), -8.0, 8.0))


@inline
def set_terms(regression: Regression, taps: Array, factor: Lanes, target: Lanes, at: int) -> None:
    for tap in range(len(regression.solution)):
        store(regression.terms, (tap, at), single(factor) * load(taps, (tap, at)))
    store(regression.terms, (len(regression.solution), at), target)
