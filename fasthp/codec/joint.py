"""What other planes, which are already decoded, add to the mean and the scale of a detail.

A reference's *innovation* is its detail less what the plane's own linear predictor makes of the reference's neighbours.
"""

from typing import NamedTuple

import numpy as np

from fasthp.codec.arithmetic import LANES, Array, clamp, inline, kernel, sum_rows
from fasthp.codec.network import INPUTS, USED
from fasthp.codec.phases import DETAIL, RESIDUAL, TAPS, PhaseModel, Regression

# A site's lanes: each reference's detail, the usual surprise, each reference's innovation, and the plane's own.
REFERENCES = USUAL = 7
INNOVATIONS, OWN = 8, 15
WINDOW = 32  # the nearest coded sites, over which planes are compared
_FEATURES = 6  # of each reference, and of all together
JOINT_INPUTS, JOINT_USED = INPUTS + _FEATURES * (REFERENCES + 1), USED + 1 + REFERENCES
OWN_DETAILS, OWN_RESIDUALS = 6, 8
COMPUTED_TAPS = 1 + OWN_DETAILS + OWN_RESIDUALS + 2 * REFERENCES
JOINT_TAPS = 63
_FAINT = 4e-4  # a squared step


class Joint(NamedTuple):
    lanes: Array  # [padded sites, LANES] float32; empty for a plane that is coded alone
    regression: Regression  # of the plane's own innovation
    taps: Array  # the offsets in the flat lanes of its inputs after the computed ones
    around: Array  # [8]: the offsets of the nearest sites, coded or not
    weights: Array  # [5, TAPS] float32: for the window, for those sites, and three rows to work in
    sums: Array  # [5, LANES] float32
    inputs: Array  # [BATCH, JOINT_TAPS] float32, of the regression
    linear: Array  # [BATCH]: its predictions


@inline
def _balance(one: float, other: float) -> float:
    return (one - other) / (one + other + _FAINT)


@inline
def _describe(joint: Joint, predictor: PhaseModel, context: Array, site: int, offsets: Array, row: int) -> None:
    lanes, weights, sums = joint.lanes, joint.weights, joint.sums
    inputs, taps, own = predictor.network.units[0][row], joint.inputs[row], lanes[site]
    residuals = 0.0
    for tap in range(WINDOW):
        near = np.uint64(site + offsets[tap])
        weights[3, tap] = weights[0, tap] * context[near, RESIDUAL]
        weights[4, tap] = weights[0, tap] * lanes[near, OWN]
        residuals += weights[3, tap] * context[near, RESIDUAL]
    sum_rows(sums[0], own, offsets, weights[0], WINDOW, True)
    sum_rows(sums[1], own, joint.around, weights[1], len(joint.around), True)
    sum_rows(sums[2], own, offsets, weights[2], TAPS, False)
    sum_rows(sums[3], own, offsets, weights[3], WINDOW, False)
    sum_rows(sums[4], own, offsets, weights[4], WINDOW, False)
    unit, innovations = predictor.unit[row], sums[0, OWN]
    per_residual, per_innovation = 1 / np.sqrt(residuals + _FAINT), 1 / np.sqrt(innovations + _FAINT)
    for lane in range(REFERENCES):
        other = INNOVATIONS + lane
        innovation = own[other] = clamp(own[lane] - sums[2, lane], -1e12, 1e12)
        per_size = 1 / np.sqrt(sums[0, other] + 0.1 * innovation * innovation + _FAINT)
        at, standard = INPUTS + _FEATURES * lane, innovation * per_size
        inputs[at], inputs[at + 1] = 0.7 * standard, 0.7 * abs(standard)
        inputs[at + 2] = 2 * sums[3, other] * per_size * per_residual
        inputs[at + 3] = 2 * sums[4, other] * per_size * per_innovation
        inputs[at + 4] = _balance(sums[1, lane], sums[0, lane])
        inputs[at + 5] = sums[0, other] / (sums[0, other] + innovations + _FAINT)
        taps[2 * lane], taps[2 * lane + 1] = innovation, sums[4, other] * per_size * standard
    taps[2 * REFERENCES] = predictor.linear[row]
    for tap in range(OWN_DETAILS):
        taps[2 * REFERENCES + 1 + tap] = context[np.uint64(site + offsets[tap]), DETAIL]
    for tap in range(OWN_RESIDUALS):
        taps[COMPUTED_TAPS - OWN_RESIDUALS + tap] = context[np.uint64(site + offsets[tap]), RESIDUAL]
    for tap in range(len(joint.taps)):
        taps[COMPUTED_TAPS + tap] = lanes.flat[np.uint64(site * LANES + joint.taps[tap])]
    linear = 0.0
    for tap in range(len(joint.regression.solution)):
        linear += joint.regression.solution[tap] * taps[tap]
    linear = joint.linear[row] = clamp(linear, -1e12, 1e12)
    at, usual = INPUTS + _FEATURES * REFERENCES, own[USUAL] * own[USUAL]
    inputs[at] = 3 * linear / (abs(linear) + 3 * unit)
    inputs[at + 1] = abs(inputs[at])
    inputs[at + 2] = 2 * own[USUAL] / (own[USUAL] + unit)
    inputs[at + 3] = 2 * _balance(usual, sums[0, USUAL])
    inputs[at + 4] = 2 * _balance(sums[1, USUAL], sums[0, USUAL])
    inputs[at + 5] = 2 * _balance(innovations, residuals)


@kernel
def describe_references(joint: Joint, predictor: PhaseModel, context: Array, sites: Array, offsets: Array) -> None:
    """Fill the network's inputs after those of the plane itself."""
    for tap in range(TAPS):
        joint.weights[2, tap] = predictor.regression.solution[tap]
    for row in range(len(sites)):
        _describe(joint, predictor, context, sites[row], offsets, row)


@kernel
def add_references(joint: Joint, predictor: PhaseModel, count: int) -> None:
    """Add to the means the regression, and the innovations, as far as the network lets each through."""
    inputs, outputs = predictor.network.units[0], predictor.network.units[3]
    for row in range(count):
        gated = 0.0
        for lane in range(REFERENCES):
            gated += outputs[row, USED + 1 + lane] * inputs[row, INPUTS + _FEATURES * lane]
        mean = predictor.mean[row] + (1 + outputs[row, USED] * _gate(joint, predictor, row)) * joint.linear[row]
        predictor.mean[row] = clamp(mean + 0.5 * predictor.unit[row] * gated, -1e12, 1e12)


@inline
def _gate(joint: Joint, predictor: PhaseModel, row: int) -> float:
    """A regression that explains many times the residual must be changed with as fine a hand."""
    return 4 * predictor.unit[row] / (4 * predictor.unit[row] + abs(joint.linear[row]))


@inline
def learn_references(
    joint: Joint, predictor: PhaseModel, site: int, row: int, detail: float, by_mean: float, weight: float
) -> None:
    inputs, slopes = predictor.network.units[0][row], predictor.network.slopes[2][row]
    slopes[USED] = clamp(by_mean * _gate(joint, predictor, row) * joint.linear[row], -8.0, 8.0)
    by_gate = clamp(0.5 * by_mean * predictor.unit[row], -4.0, 4.0)
    for lane in range(REFERENCES):
        slopes[USED + 1 + lane] = by_gate * inputs[INPUTS + _FEATURES * lane]
    innovation = joint.lanes[site, OWN] = detail - predictor.linear[row]
    taps, weighted, factor = joint.inputs[row], joint.regression.rows[row], np.float32(weight)
    for tap in range(len(taps)):
        weighted[tap] = factor * taps[tap]
    weighted[len(taps)] = weight * innovation
