"""Blending small radial-basis fits on the cells of a grid. It runs on the host, beside the k-d tree that it needs."""

from bisect import bisect
from operator import neg

import numpy as np

from fasthp.ops.cpu.grid import Array
from fasthp.ops.cpu.jit import inline, parallel, reordering, run

RUN = 16  # cells that are tested against a patch together


def blend(cells: Array, centres: Array, radii: Array, terms: Array, limits: Array, core: float, sums: Array) -> None:
    """Add each patch's weighted value, and its weight, to the `sums` [2, cells] of the cells within its radius.

    `cells` [n, 3] and `centres` [patches, 3] are unit vectors from north to south. `terms` [patches, 4, neighbours]
    holds each neighbour's vector and coefficient, and `limits` [patches, 3] a constant, a floor and a ceiling.
    """
    southwards, reach = -centres[:, 2], radii.max()
    first, last = (bisect(cells[:, 2], end, key=neg) for end in (southwards[0] - reach, southwards[-1] + reach))
    runs = (last - first + RUN - 1) // RUN
    run(_blend, runs, cells, centres, southwards, radii, terms, limits, core * core, reach, first, last, sums)


@reordering
def _multiquadrics(terms: Array, patch: int, x: float, y: float, z: float, core_square: float) -> float:
    total = 0.0
    for index in range(terms.shape[2]):
        square = (terms[patch, 0, index] - x) ** 2 + (terms[patch, 1, index] - y) ** 2
        square += (terms[patch, 2, index] - z) ** 2
        total += terms[patch, 3, index] * np.sqrt(square + core_square)
    return total


@inline
def _square(vectors: Array, index: int, others: Array, other: int) -> float:
    total = 0.0
    for axis in range(3):
        total += (vectors[index, axis] - others[other, axis]) ** 2
    return total


@parallel
def _blend(
    tasks: range,
    cells: Array,
    centres: Array,
    southwards: Array,
    radii: Array,
    terms: Array,
    limits: Array,
    core_square: float,
    reach: float,
    first: int,
    last: int,
    sums: Array,
) -> None:
    for index in tasks:
        start = first + index * RUN
        stop, extent = min(start + RUN, last), 0.0
        middle = (start + stop) // 2
        for cell in range(start, stop):
            extent = max(extent, _square(cells, cell, cells, middle))
        extent = np.sqrt(extent)
        for patch in range(np.searchsorted(southwards, -cells[start, 2] - reach), len(radii)):
            if southwards[patch] > reach - cells[stop - 1, 2]:
                break
            if _square(cells, middle, centres, patch) > (radii[patch] + extent) ** 2:
                continue
            for cell in range(start, stop):
                inside = 1 - _square(cells, cell, centres, patch) / radii[patch] ** 2
                if inside > 0:
                    x, y, z = cells[cell, 0], cells[cell, 1], cells[cell, 2]
                    value = limits[patch, 0] + _multiquadrics(terms, patch, x, y, z, core_square)
                    sums[0, cell] += inside * inside * min(max(value, limits[patch, 1]), limits[patch, 2])
                    sums[1, cell] += inside * inside
