"""What other planes, which are already decoded, add to the mean and the scale of a detail.

A reference's *innovation* is its detail less what the plane's own linear predictor makes of the reference's neighbours.
"""

from typing import NamedTuple

import numpy as np

from fasthp.codec.arithmetic import Array, clamp, inline, transpose
from fasthp.codec.lanes import LANES, Lanes, absolute, double, load, single, sqrt, store
from fasthp.codec.network import INPUTS, USED
from fasthp.codec.phases import DETAIL, RESIDUAL, TAPS, WINDOW, PhaseModel, Regression

# A site's lanes: each reference's detail, the usual surprise, each reference's innovation, and the plane's own.
REFERENCES = USUAL = 7
INNOVATIONS, OWN = 8, 15
_FEATURES = 6  # of each reference, and of all together
JOINT_INPUTS, JOINT_USED = INPUTS + _FEATURES * (REFERENCES + 1), USED + 1 + REFERENCES
OWN_DETAILS, OWN_RESIDUALS = 6, 8
COMPUTED_TAPS = 1 + OWN_DETAILS + OWN_RESIDUALS + 2 * REFERENCES
JOINT_TAPS = 63
_FAINT = 4e-4  # a squared step
# Of each lane: its mean square in the window and right around, its mean products with the plane's residual and
# innovation, and what the linear predictor leaves of it.
_SQUARE, _AROUND, _BY_RESIDUAL, _BY_INNOVATION, _LEFT, MOMENTS = range(0, 6 * LANES, LANES)


class Joint(NamedTuple):
    lanes: Array  # [padded sites, LANES] float32; empty for a plane that is coded alone
    regression: Regression  # of the plane's own innovation
    taps: Array  # the offsets in the flat lanes of its inputs after the computed ones
    around: Array  # [8]: the offsets of the nearest sites, coded or not
    weights: Array  # [2, WINDOW] float32: of the window's sites, and of those
    by_site: Array  # [BATCH, MOMENTS] float32
    moments: Array  # [MOMENTS, PITCH]
    inputs: Array  # [JOINT_TAPS, PITCH] float32, of the regression
    solution: Array  # [TAPS] float32: the plane's own linear predictor
    linear: Array  # [BATCH]: the joint regression's predictions


@inline
def compare(joint: Joint, predictor: PhaseModel, sites: Array, offsets: Array, count: int) -> None:
    """Take the moments around each site, whose own context is gathered. Here the lanes are those of one site."""
    lanes, weights, by_site, residuals = joint.lanes, joint.weights, joint.by_site, predictor.nearby[RESIDUAL]
    for tap in range(TAPS):
        joint.solution[tap] = predictor.regression.solution[tap]
    for row in range(count):
        site = sites[row]
        square = around = by_residual = by_innovation = linear = single(0.0)
        for tap in range(WINDOW):
            near = site + offsets[tap]
            values = load(lanes, (near, 0))
            weighted = weights[0, tap] * values
            square += weighted * values
            by_residual += weighted * residuals[tap, row]
            by_innovation += weighted * lanes[np.uint64(near), OWN]
            linear += joint.solution[tap] * values
        for tap in range(WINDOW, TAPS):
            linear += joint.solution[tap] * load(lanes, (site + offsets[tap], 0))
        for tap in range(len(joint.around)):
            values = load(lanes, (site + joint.around[tap], 0))
            around += weights[1, tap] * values * values
        store(by_site, (row, _SQUARE), square)
        store(by_site, (row, _AROUND), around)
        store(by_site, (row, _BY_RESIDUAL), by_residual)
        store(by_site, (row, _BY_INNOVATION), by_innovation)
        store(by_site, (row, _LEFT), clamp(load(lanes, (site, 0)) - linear, np.float32(-1e12), np.float32(1e12)))
        by_site[row, _LEFT + USUAL] = lanes[site, USUAL]
        for lane in range(REFERENCES):
            lanes[site, INNOVATIONS + lane] = by_site[row, _LEFT + lane]
        for tap in range(JOINT_TAPS - COMPUTED_TAPS):
            joint.inputs[COMPUTED_TAPS + tap, row] = lanes.flat[np.uint64(site * LANES + joint.taps[tap])]
    transpose(joint.moments, by_site, count, len(joint.moments))


@inline
def _balance(one: Lanes, other: Lanes) -> Lanes:
    return (one - other) / (one + other + _FAINT)


@inline
def describe_references(joint: Joint, predictor: PhaseModel, at: int) -> None:
    """Fill the regression's inputs, and those of the network after the plane's own."""
    inputs, taps, moments, nearby = predictor.network.units[0], joint.inputs, joint.moments, predictor.nearby
    residuals, innovations = single(0.0), load(moments, (_SQUARE + OWN, at))
    for tap in range(WINDOW):
        residual = load(nearby, (RESIDUAL, tap, at))
        residuals += joint.weights[0, tap] * residual * residual
    per_residual, per_innovation = 1 / sqrt(residuals + _FAINT), 1 / sqrt(innovations + _FAINT)
    for lane in range(REFERENCES):
        other, first = INNOVATIONS + lane, INPUTS + _FEATURES * lane
        innovation, square = load(moments, (_LEFT + lane, at)), load(moments, (_SQUARE + other, at))
        per_size = 1 / sqrt(square + 0.1 * innovation * innovation + _FAINT)
        standard, shared = innovation * per_size, load(moments, (_BY_INNOVATION + other, at)) * per_size
        store(inputs, (first, at), 0.7 * standard)
        store(inputs, (first + 1, at), 0.7 * absolute(standard))
        store(inputs, (first + 2, at), 2 * load(moments, (_BY_RESIDUAL + other, at)) * per_size * per_residual)
        store(inputs, (first + 3, at), 2 * shared * per_innovation)
        store(inputs, (first + 4, at), _balance(load(moments, (_AROUND + lane, at)), load(moments, (lane, at))))
        store(inputs, (first + 5, at), square / (square + innovations + _FAINT))
        store(taps, (2 * lane, at), innovation)
        store(taps, (2 * lane + 1, at), shared * standard)
    store(taps, (2 * REFERENCES, at), load(predictor.linear, at))
    for tap in range(OWN_DETAILS):
        store(taps, (2 * REFERENCES + 1 + tap, at), load(nearby, (DETAIL, tap, at)))
    for tap in range(OWN_RESIDUALS):
        store(taps, (COMPUTED_TAPS - OWN_RESIDUALS + tap, at), load(nearby, (RESIDUAL, tap, at)))
    linear = double(0.0)
    for tap in range(len(taps)):
        linear += joint.regression.solution[tap] * load(taps, (tap, at))
    linear, unit, together = clamp(linear, -1e12, 1e12), load(predictor.unit, at), inputs[JOINT_INPUTS - _FEATURES :]
    usual, usual_square = load(moments, (_LEFT + USUAL, at)), load(moments, (_SQUARE + USUAL, at))
    squashed = 3 * linear / (absolute(linear) + 3 * unit)
    store(joint.linear, at, linear)
    store(together, (0, at), squashed)
    store(together, (1, at), absolute(squashed))
    store(together, (2, at), 2 * usual / (usual + unit))
    store(together, (3, at), 2 * _balance(usual * usual, usual_square))
    store(together, (4, at), 2 * _balance(load(moments, (_AROUND + USUAL, at)), usual_square))
    store(together, (5, at), 2 * _balance(innovations, residuals))


@inline
def _gate(linear: Lanes, unit: Lanes) -> Lanes:
    """A regression that explains many times the residual must be changed with as fine a hand."""
    return 4 * unit / (4 * unit + absolute(linear))


@inline
def add_references(joint: Joint, predictor: PhaseModel, at: int) -> None:
    """Add to the means the regression, and the innovations, as far as the network lets each through."""
    inputs, outputs, gated = predictor.network.units[0], predictor.network.units[3], single(0.0)
    for lane in range(REFERENCES):
        gated += load(outputs, (USED + 1 + lane, at)) * load(inputs, (INPUTS + _FEATURES * lane, at))
    linear, unit = load(joint.linear, at), load(predictor.unit, at)
    mean = load(predictor.mean, at) + (1 + load(outputs, (USED, at)) * _gate(linear, unit)) * linear
    store(predictor.mean, at, clamp(mean + 0.5 * unit * gated, -1e12, 1e12))


@inline
def set_reference_slopes(joint: Joint, predictor: PhaseModel, at: int, by_mean: Lanes) -> None:
    inputs, slopes = predictor.network.units[0], predictor.network.slopes[2]
    linear, unit = load(joint.linear, at), load(predictor.unit, at)
    store(slopes, (USED, at), clamp(by_mean * _gate(linear, unit) * linear, -8.0, 8.0))
    by_gate = clamp(0.5 * by_mean * unit, -4.0, 4.0)
    for lane in range(REFERENCES):
        store(slopes, (USED + 1 + lane, at), by_gate * load(inputs, (INPUTS + _FEATURES * lane, at)))
