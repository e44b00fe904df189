"""Coding planes from coarse to fine, as interpolated pixels or as wavelet coefficients."""

from typing import NamedTuple

import numpy as np

from fasthp.codec.arithmetic import Array
from fasthp.codec.phases import DETAIL, INSIDE, MARGIN, RESIDUAL, SCALE, SURPRISE, neighbours
from fasthp.codec.references import Learner
from fasthp.codec.scan import (
    CLASSES,
    LARGEST,
    ROUNDED,
    TRELLIS,
    WHOLE,
    Learning,
    Level,
    Tape,
    code_phase,
    exchange,
    new_batch,
    new_trellis,
)
from fasthp.codec.transforms import COARSE, analyse, blur, coverage, interpolate, level_shapes, synthesise

_PIXEL_PHASES, _WAVELET_PHASES = ((1, 1), (0, 1), (1, 0)), ((0, 1), (1, 0), (1, 1))
# For each thinning, the strides of the network and of the regressions, from the finest level.
# They are odd, as the sites of every other batch lie alike among the coarser ones.
THINNINGS: tuple[list[tuple[int, int]], ...] = [], [], [(3, 3)], [(5, 3), (3, 1)], [(11, 5), (5, 3)]


class Scheme(NamedTuple):
    """What the decoder must know of how planes were coded. Their values are in steps."""

    quantiser: int  # TRELLIS goes with wavelets, and the others with pixels
    tightening: int = 0  # each coarser level's step is 1 - tightening / 32 of the last, for four levels
    pace: int = 5  # of learning: each more doubles the rate
    north: int = 0  # the latitudes of the planes' top and bottom in degrees: steps grow towards the poles
    south: int = 0
    snaps: bool = False  # predictions under half a step become zero, so that a dry region gets no drizzle
    thinning: int = 0  # each more learns from fewer of the finest sites, which is faster; from 1, bands overlap

    def learning(self, number: int) -> Learning:
        """Return how one level is learnt from."""
        thinned = THINNINGS[self.thinning]
        strides = thinned[number] if number < len(thinned) else (1, 1)
        return Learning((1 << self.pace) / 65536, *strides)

    def steps(self, number: int, rows: int) -> Array:
        """Return the steps [rows, 1] of one level."""
        step = 1.0
        for _ in range(min(number, 4)):
            step *= 1 - self.tightening / 32
        latitude = (self.north + (self.south - self.north) * (np.arange(rows)[:, None] + 0.5) / rows) / 90
        square = latitude * latitude
        return step / np.sqrt(np.maximum((1 - square) * (1 - 0.22 * square), 0.02))  # a cosine, without libm


class Goal(NamedTuple):
    """What only the encoder knows."""

    targets: list[Array]  # of each level, from the finest
    prices: Array
    teaching_rate: float = 0  # for the making of the prior, which learns from the targets themselves


def targets_of(values: Array, quantiser: int) -> list[Array]:
    if quantiser == TRELLIS:
        return analyse(values)
    return [values[:, :: 1 << number, :: 1 << number] for number in range(len(level_shapes(values.shape)))]


def code_pyramid(
    scheme: Scheme,
    valid: Array,
    learner: Learner,
    tape: Tape,
    goal: Goal | None,
    scales: Array | None = None,
) -> Array:
    """Encode `goal` onto the tape, or without one decode the tape. Either way, return the decoded planes.

    `scales` multiply the step of each pixel.
    """

    def steps_of(number: int, rows: int) -> Array:
        return scheme.steps(number, rows) * (1.0 if scales is None else scales[:, :: 1 << number, :: 1 << number])

    teaching_rate, prices = (0, np.zeros((0, 0))) if goal is None else (goal.teaching_rate, goal.prices)
    batch = new_batch(new_trellis(prices))
    phases = _WAVELET_PHASES if scheme.quantiser == TRELLIS else _PIXEL_PHASES
    *finer, _ = coverage(valid)
    step = steps_of(len(finer), 1)
    symbols = np.zeros(len(valid)) if goal is None else np.rint(goal.targets[-1] / step).clip(-LARGEST, LARGEST)
    values = np.array([exchange(tape, CLASSES - 1, int(symbol)) for symbol in symbols.ravel()])[:, None, None] * step
    # Predictions start from the likeliest values, which for rounded pixels are not the decoded ones.
    likely, inside = values, np.zeros((*values.shape, 4), np.float32)
    for number, active in reversed(list(enumerate(finer))):
        steps = steps_of(number, active.shape[1])
        context = _new_context(active.shape, (likely - blur(likely)) / steps[..., ::2, ::2], inside)
        base = np.zeros(()) if scheme.quantiser == TRELLIS else interpolate(likely, active.shape)
        base = np.rint(base) if scheme.quantiser == WHOLE else base
        details = np.zeros(active.shape)
        if goal is not None:
            np.subtract(goal.targets[number], base, out=details, where=active)
            details /= steps
        zeros = -base / steps if scheme.snaps else np.zeros((0, 0, 0))
        arrays = details, np.ascontiguousarray(active), zeros, context.reshape(-1, 4)
        learning = Learning(teaching_rate, taught=True) if teaching_rate else scheme.learning(number)
        level = Level(*arrays, number, scheme.quantiser, scheme.thinning > 0, learning)
        joints = learner.joints(number, active.shape, steps, phases)
        for phase, predictor, joint in zip(phases, learner.predictors, joints, strict=True):
            code_phase(level, predictor, joint, batch, tape, neighbours(phases, phase) @ [context.shape[2], 1], *phase)
        details *= steps
        details += base
        details[COARSE] = values
        values, inside = details, context[INSIDE]
        inside[COARSE] = 0
        learner.note(number, inside[..., SURPRISE])
        if scheme.quantiser == TRELLIS:
            synthesise(values)
        likely = base + inside[..., DETAIL] * steps if scheme.quantiser == ROUNDED and number else values
    return np.where(values < 2**-20, 0, values) if scheme.snaps else values


def _new_context(shape: tuple[int, ...], roughness: Array, coarser: Array) -> Array:
    """Return a level's context, whose even sites tell of the coarser level."""
    planes, rows, columns = shape
    context = np.zeros((planes, rows + 2 * MARGIN, columns + 2 * MARGIN, 4), np.float32)
    known = context[INSIDE][COARSE]
    known[..., DETAIL], known[..., RESIDUAL] = roughness.clip(-LARGEST, LARGEST), coarser[..., RESIDUAL]
    known[..., SURPRISE], known[..., SCALE] = blur(coarser[..., SURPRISE]), blur(coarser[..., SCALE])
    return context
