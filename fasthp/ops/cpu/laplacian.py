"""The graph Laplacian of one grid."""

import math

import numpy as np
from numba import uint64
from torch import Tensor

from fasthp.kernels.operands import RingGraph
from fasthp.ops.cpu.jit import inline, parallel, run, serial

Array = np.ndarray
LANES = 16  # runs of rings are dealt out to this many tasks in turn, because rings differ in cost
RINGS_A_TURN = 8


def laplacian(graph: RingGraph, values: Tensor, out: Tensor, tension: float) -> None:
    run(_all_rings, LANES, values, out, graph.rings, graph.weights, np.float32(tension))


@parallel
def _all_rings(tasks: range, values: Array, out: Array, rings: Array, weights: Array, tension: float) -> None:
    for lane in tasks:
        for first in range(1 + lane * RINGS_A_TURN, len(rings) - 1, LANES * RINGS_A_TURN):
            for ring in range(first, min(first + RINGS_A_TURN, len(rings) - 1)):
                _one_ring(values, out, rings, weights, ring, tension)


@serial
def _one_ring(values: Array, out: Array, rings: Array, weights: Array, ring: int, tension: float) -> None:
    start, count, stored, along = rings[ring, 0], rings[ring, 1], rings[ring, 4], weights[ring, 0]
    own, total = values[start : start + stored], out[start : start + stored]
    for i in range(stored):
        total[i] = tension * own[i]
    _add_differences(total[1:], own[1:], own, along)
    _add_differences(total[:-1], own, own[1:], along)
    if stored == count:
        total[0] += along * (own[0] - own[-1])
        total[-1] += along * (own[-1] - own[0])
    for side in range(2):
        other, between = rings[ring + 2 * side - 1], weights[ring + side - 1, 1]
        beside = values[other[0] : other[0] + other[4]]
        if count == stored == other[1] == other[4] and rings[ring, 3] == other[3]:
            _add_even_ring(total, own, beside, rings[ring, 2] - other[2], np.float32(between / count))
        elif len(beside):
            _add_any_ring(total, own, beside, rings[ring], other, between)


@inline
def _add_differences(total: Array, own: Array, beside: Array, weight: float) -> None:
    for i in range(len(total)):
        total[i] += weight * (own[i] - beside[i])


@inline
def _add_even_ring(total: Array, own: Array, beside: Array, half_cells: int, weight: float) -> None:
    """For two whole rings of one count, with this one `half_cells` to the east."""
    half = np.float32(0.5) * weight
    _add_differences(total, own, beside, half if half_cells else weight)
    if half_cells > 0:
        _add_differences(total[:-1], own, beside[1:], half)
        total[-1] += half * (own[-1] - beside[0])
    elif half_cells < 0:
        _add_differences(total[1:], own[1:], beside, half)
        total[0] += half * (own[0] - beside[-1])


@inline
def _add_any_ring(total: Array, own: Array, beside: Array, ring: Array, other: Array, between: float) -> None:
    """Walk east along both rings, in the units of the Triton kernel."""
    length, other_length, unit = 2 * other[1], 2 * ring[1], np.float32(between / (2 * ring[1] * other[1]))
    west = (2 * ring[3] + ring[2] - 1) * other[1] - (other[2] - 1) * ring[1]
    cell = math.floor(west / other_length)
    edge, place = (cell + 1) * other_length, (cell - other[3]) % other[1]
    for i in range(len(own)):
        east, excess = west + length, np.float32(0)
        while west < east:
            reach = min(edge, east)
            if place < len(beside):
                excess += np.float32(reach - west) * (own[i] - beside[uint64(place)])
            west = reach
            if reach == edge:
                edge, place = edge + other_length, 0 if place + 1 == other[1] else place + 1
        total[i] += unit * excess
