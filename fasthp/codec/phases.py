"""The mean and the scale of a detail, from the details around it that are already coded."""

from typing import NamedTuple

import numpy as np

from fasthp.codec.arithmetic import Array, add_product, clamp, exp2, inline, kernel, log2, sigmoid, solve
from fasthp.codec.network import BATCH, USED, ContextNetwork, aligned_zeros, forward, new_network

TAPS = 47
MARGIN = 8  # zeros around a level, as far as any neighbour lies
INSIDE = np.s_[:, MARGIN:-MARGIN, MARGIN:-MARGIN]
DETAIL, SURPRISE, SCALE, RESIDUAL = range(4)  # the planes of a level's context
NEAR, SURPRISES, SCALES = 12, 16, 8  # the nearest neighbours, of which each is used
Phase = tuple[int, int]  # the parities of a site's row and column


class Regression(NamedTuple):
    rows: Array  # [BATCH, width]: weighted taps, then the weighted target
    fresh: Array  # [taps + 1, width]: their products since the last fit
    recent: Array  # [taps, taps + 1]: the normal equations, with a short memory
    lasting: Array  # and with a long one
    system: Array
    solution: Array  # [taps]


def new_regression(taps: int = TAPS) -> Regression:
    """`taps` is one less than a multiple of 8."""
    recent, lasting, system = np.zeros((3, taps, taps + 1))
    rows, fresh = (aligned_zeros(height, taps // 32 * 32 + 32) for height in (BATCH, taps + 1))
    return Regression(rows, fresh, recent, lasting, system, np.zeros(taps))


@kernel
def observe(regression: Regression, count: int) -> None:
    add_product(regression.fresh, regression.rows.T, regression.rows, len(regression.fresh), count)


@kernel
def refit(regression: Regression) -> None:
    _, fresh, recent, lasting, system, solution = regression
    for row in range(len(solution)):
        for column in range(len(solution) + 1):
            product = np.float64(fresh[row, column]) + 1e-20  # the sums never fade into subnormal numbers
            recent[row, column] = 0.85 * recent[row, column] + product
            lasting[row, column] = 0.997 * lasting[row, column] + product
            system[row, column] = recent[row, column] + 0.02 * lasting[row, column]
            fresh[row, column] = 0
        system[row, row] = system[row, row] * 1.000002 + 10
    solve(system, solution)


class PhaseModel(NamedTuple):
    """What is learnt of one phase, and its predictions [BATCH] for the present sites."""

    network: ContextNetwork
    regression: Regression
    activity: Array  # the size of the details nearby
    unit: Array  # the size of the residuals nearby
    linear: Array
    trust: Array  # in the linear prediction, from 0 to 1
    mean: Array
    log_scale: Array  # of a logistic distribution
    gathered: Array  # [1]: the information since the last update


def new_predictor(weights: Array, used: int = USED) -> PhaseModel:
    activity, unit, linear, trust, mean, log_scale = np.zeros((6, BATCH))
    return PhaseModel(
        new_network(weights, used), new_regression(), activity, unit, linear, trust, mean, log_scale, np.zeros(1)
    )


def neighbours(phase: Phase, earlier: tuple[Phase, ...]) -> Array:
    """Return the offsets [TAPS, 2] of the nearest sites that are coded before one of `phase`."""
    reach = range(-MARGIN, MARGIN + 1)
    known = [
        (down * down + right * right, down, right)
        for down in reach
        for right in reach
        if ((phase[0] + down) % 2, (phase[1] + right) % 2) in earlier
        or (down % 2 == right % 2 == 0 and down <= 0 and 2 * down + right < 0)
    ]
    return np.array(sorted(known)[:TAPS])[:, 1:]


@inline
def _describe(predictor: PhaseModel, context: Array, site: int, offsets: Array, row: int, level: int) -> None:
    """Fill one row of the network's inputs. All but four of them are free of the step's size."""
    inputs, solution = predictor.network.units[0][row], predictor.regression.solution
    near = far = linear = close = wide = expected = 0.0
    for tap in range(TAPS):
        detail = inputs[tap] = context[np.uint64(site + offsets[tap]), DETAIL]
        linear += solution[tap] * detail
        if tap < NEAR:
            near += abs(detail)
        else:
            far += abs(detail)
    for tap in range(SURPRISES):
        surprise = inputs[48 + tap] = context[np.uint64(site + offsets[tap]), SURPRISE]
        close += surprise
    for tap in range(SURPRISES, 2 * SURPRISES):
        wide += context[np.uint64(site + offsets[tap]), SURPRISE]
    for tap in range(SCALES):
        scale = inputs[64 + tap] = context[np.uint64(site + offsets[tap]), SCALE]
        expected += scale
    for tap in range(24):
        inputs[80 + tap] = context[np.uint64(site + offsets[tap]), RESIDUAL]
    activity = near * (1 / 16) + far * (1 / 96) + 0.02
    unit = close * (1 / 48) + wide * (1 / 128) + expected * (1 / 24) + 0.02
    linear = clamp(linear, -16 * activity, 16 * activity)
    inputs[TAPS] = linear
    per_activity, typical = np.float32(1 / activity), np.float32(unit)
    for place in range(48):
        inputs[place] *= per_activity
    for place in range(48, 72):
        inputs[place] = np.float32(3) * inputs[place] / (inputs[place] + typical) - np.float32(1)
    for place in range(80, 104):
        inputs[place] = np.float32(3) * inputs[place] / (abs(inputs[place]) + np.float32(3) * typical)
    log_unit = log2(unit)
    inputs[72] = 0.5 * min(log_unit + 2, 4.0)
    inputs[73] = 0.5 * (log2(activity) - log_unit)
    inputs[74] = log2(wide * (1 / 16) + 0.5 * unit) - log_unit
    inputs[75] = near * (1 / 6) * per_activity - 2
    inputs[76] = abs(linear) / (abs(linear) + unit) * 2
    inputs[77], inputs[78], inputs[79] = level == 0, level == 1, 1
    predictor.activity[row], predictor.unit[row], predictor.linear[row] = activity, unit, linear


@kernel
def describe(predictor: PhaseModel, context: Array, sites: Array, offsets: Array, level: int) -> None:
    """Fill the network's inputs for `sites`, which index a `context` [sites, 4]."""
    for row in range(len(sites)):
        _describe(predictor, context, sites[row], offsets, row, level)


@kernel
def predict(predictor: PhaseModel, count: int) -> None:
    """Set the mean and the scale of the sites that are described."""
    forward(predictor.network, count)
    outputs = predictor.network.units[3]
    for row in range(count):
        trust = predictor.trust[row] = sigmoid(outputs[row, 2])
        mean = trust * predictor.linear[row] + (1 - trust) * predictor.activity[row] * outputs[row, 0]
        predictor.mean[row] = clamp(mean + predictor.unit[row] * outputs[row, 3], -1e12, 1e12)
        predictor.log_scale[row] = clamp(log2(predictor.unit[row]) + outputs[row, 1], -4.6, 40.0)


@inline
def likelihood_slopes(low: float, high: float, log_scale: float) -> tuple[float, float]:
    """Return the slopes of -ln P(low < residual < high), by the mean in scales and by the scale's logarithm."""
    inverse = exp2(-log_scale)
    low, high = low * inverse, high * inverse
    below, above, width = sigmoid(low), sigmoid(high), high - low
    narrowness = width / (exp2(1.4427 * width) - 1) if width > 0.25 else 1 - 0.48 * width
    return 1 - below - above, max(high * (1 - above) - low * below + narrowness, -8.0)


@inline
def set_slopes(predictor: PhaseModel, row: int, by_mean: float, by_scale: float) -> None:
    outputs, slopes, trust = predictor.network.units[3], predictor.network.slopes[2], predictor.trust[row]
    activity = predictor.activity[row]
    slopes[row, 0] = clamp(by_mean * (1 - trust) * activity, -8.0, 8.0)
    slopes[row, 1] = by_scale if by_scale < 0 or predictor.log_scale[row] > -4.6 else 0.0
    slopes[row, 2] = clamp(
        by_mean * trust * (1 - trust) * (predictor.linear[row] - activity * outputs[row, 0]), -8.0, 8.0
    )
    slopes[row, 3] = clamp(by_mean * predictor.unit[row], -8.0, 8.0)
