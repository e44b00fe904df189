"""What a plane takes from those that were decoded before it, and what it leaves for later ones."""

from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import NamedTuple

import numpy as np

from fasthp.codec.arithmetic import Array, aligned_zeros
from fasthp.codec.entropy import count_tokens
from fasthp.codec.joint import INNOVATIONS, JOINT_TAPS, JOINT_USED, MOMENTS, REFERENCES, USUAL, Joint
from fasthp.codec.lanes import LANES
from fasthp.codec.network import BATCH, PITCH
from fasthp.codec.phases import (
    INSIDE,
    MARGIN,
    TAPS,
    WINDOW,
    Phase,
    PhaseModel,
    Phases,
    Regression,
    neighbours,
    new_predictor,
    new_regression,
)
from fasthp.codec.pretrained import load_prior
from fasthp.codec.scan import LARGEST, TRELLIS, Tape
from fasthp.codec.transforms import COARSE, analyse, blur, interpolate

_AROUND = np.array([(0, 1), (0, -1), (1, 0), (-1, 0), (1, 1), (-1, -1), (1, -1), (-1, 1)])
# The lane, row and column of the details that the joint regression reads: all at the site, and most at some around it.
_TAPS = np.array([(lane, *at) for lane, count in enumerate((8, 4, 4, 3, 4, 4, 0)) for at in [(0, 0), *_AROUND[:count]]])
_COARSE_WEIGHT = 0.3  # a site of the coarser level has other statistics
_NEWEST_IN_MEAN, _NEWEST_IN_SURPRISES, _OLD_IN_TABLES = 0.125, 0.2, 0.7
_STACKED = 1 << 18  # sites: small references are transformed together


class Memory(NamedTuple):
    """What the planes of a chain have learnt, one after another. Its arrays never change."""

    learnt: list[Array]
    tables: Array
    mean: Array  # of the planes, most of all the latest
    surprises: dict[int, Array]  # of each level, averaged likewise
    length: int  # of the chain so far


@dataclass
class Trace:
    """What a decoded piece leaves."""

    valid: Array  # [pixels]
    planes: Array | None = None  # in steps, if it was coded as a pyramid
    memory: Memory | None = None


class Earlier(NamedTuple):
    """What a piece may draw on. With no traces it is coded alone."""

    traces: tuple[Trace | None, ...] = ()  # the one before it in its chain, then its references
    memory: Memory | None = None
    continued: bool = False  # whether its chain goes on
    needed: bool = False  # whether any later piece draws on it

    @property
    def masks(self) -> list[Array | None]:
        return [None if trace is None else trace.valid for trace in self.traces]


ALONE = Earlier()
_NO_JOINT = Joint(
    lanes=np.zeros((0, LANES), np.float32),
    regression=new_regression(),
    taps=np.zeros(0, np.int64),
    around=np.zeros(0, np.int64),
    weights=np.zeros((0, 0), np.float32),
    by_site=np.zeros((0, 0), np.float32),
    moments=np.zeros((0, 0), np.float32),
    inputs=np.zeros((0, 0), np.float32),
    solution=np.zeros(0, np.float32),
    linear=np.zeros(0),
)


class Learner:
    """The predictors of one pyramid, which start from the prior or from their chain's memory."""

    def __init__(self, quantiser: int, earlier: Earlier = ALONE) -> None:
        self._quantiser, self._memory, self._linked = quantiser, earlier.memory, bool(earlier.traces)
        self.prior = load_prior(quantiser, self._linked)
        self.tables = self.prior.tables if self._memory is None else self._memory.tables
        if not self._linked:
            self.predictors = [new_predictor(weights) for weights in self.prior.weights]
            return
        self.predictors = [new_predictor(weights, JOINT_USED) for weights in self.prior.weights]
        self._regressions = [new_regression(JOINT_TAPS) for _ in self.predictors]
        shapes = (BATCH, MOMENTS), (MOMENTS, PITCH), (JOINT_TAPS, PITCH), (TAPS,)
        self._workspace = *(aligned_zeros(*shape) for shape in shapes), np.zeros(BATCH)
        planes = {lane: trace.planes for lane, trace in enumerate(earlier.traces[1:]) if trace is not None}
        if self._memory is not None:
            planes[REFERENCES - 1] = self._memory.mean
            for array, learnt in zip(self._learnt(), self._memory.learnt, strict=True):
                array[:] = learnt
        self._references = {lane: known for lane, known in planes.items() if known is not None}
        self._wavelets = {lane: analyse(known) for lane, known in self._references.items() if quantiser == TRELLIS}
        self._surprises: dict[int, Array] = {}
        self._lanes = np.zeros((1, 1, 1, LANES), np.float32)

    def joints(self, number: int, shape: tuple[int, ...], steps: Array, phases: Phases) -> list[Joint]:
        """Return what the references tell each phase of a level. Levels come from coarse to fine."""
        if not self._linked:
            return [_NO_JOINT] * len(phases)
        width = shape[2] + 2 * MARGIN
        padded = aligned_zeros(shape[0], shape[1] + 2 * MARGIN, width, LANES)
        lanes, waiting = padded[INSIDE], iter(self._references)
        lanes[COARSE][..., INNOVATIONS:] = self._lanes[..., INNOVATIONS:]
        while some := list(islice(waiting, 1 + _STACKED // lanes[..., 0].size)):
            for lane, details in zip(some, self._details(some, number).reshape(-1, *shape), strict=True):
                lanes[..., lane] = (details / steps).clip(-LARGEST, LARGEST)
        if self._memory is not None:
            lanes[..., USUAL] = self._memory.surprises[number]
        self._lanes = lanes
        flat, taps, around = padded.reshape(-1, LANES), _TAPS @ [1, width * LANES, LANES], _AROUND @ [width, 1]
        return [
            Joint._make((flat, regression, taps, around, _weights(phases, phase), *self._workspace))
            for regression, phase in zip(self._regressions, phases, strict=True)
        ]

    def note(self, number: int, surprises: Array) -> None:
        """Take the sizes of the residuals of a level that has been coded."""
        if self._linked:
            self._lanes[COARSE] = 0
            self._surprises[number] = surprises.copy()

    def memory(self, planes: Array, tape: Tape) -> Memory:
        """Return what the chain knows after these decoded planes."""
        tables = _OLD_IN_TABLES * self.tables + (1 - _OLD_IN_TABLES) * self.prior.tables
        tables += count_tokens(tape, len(tables))
        if (old := self._memory) is None:
            return Memory(self._learnt(), tables, planes, self._surprises, 1)

        def blended(before: Array, newest: Array, share: float) -> Array:
            return before + max(share, 1 / (old.length + 1)) * (newest - before)

        surprises = {n: blended(old.surprises[n], new, _NEWEST_IN_SURPRISES) for n, new in self._surprises.items()}
        return Memory(self._learnt(), tables, blended(old.mean, planes, _NEWEST_IN_MEAN), surprises, old.length + 1)

    def _learnt(self) -> list[Array]:
        return [array for pair in zip(self.predictors, self._regressions, strict=True) for array in _learnt(*pair)]

    def _details(self, lanes: list[int], number: int) -> Array:
        """Return a level of some references, stacked, as that of the plane itself is in its context."""
        if self._quantiser == TRELLIS:
            details = np.concatenate([self._wavelets[lane][number] for lane in lanes])
            coarse = details[COARSE].copy()
        else:
            details = np.concatenate([self._references[lane][:, :: 1 << number, :: 1 << number] for lane in lanes])
            coarse = details[COARSE].copy()
            details -= interpolate(coarse, details.shape)
        details[COARSE] = coarse - blur(coarse)
        return details


def _learnt(predictor: PhaseModel, joint: Regression) -> list[Array]:
    sums = (array for each in (predictor.regression, joint) for array in (each.recent, each.lasting, each.solution))
    return [predictor.network.weights, predictor.network.squares, predictor.network.updates, *sums]


@cache
def _weights(phases: Phases, phase: Phase) -> Array:
    """Return those of the window, and of the sites right around."""
    weights = np.zeros((2, WINDOW), np.float32)
    for row, sites in zip(weights, (neighbours(phases, phase)[:WINDOW], _AROUND), strict=True):
        shares = np.where(((sites + phase) % 2).any(1), 1, _COARSE_WEIGHT) / (12 + (sites * sites).sum(1))
        row[: len(sites)] = shares / shares.cumsum()[-1]
    return weights
