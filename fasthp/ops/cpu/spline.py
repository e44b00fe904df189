"""The twin of kernels/spline.py."""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types, uint64
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from fasthp.kernels import operands
from fasthp.kernels.operands import (
    BLURRED,
    FRACTION_BITS,
    LONGITUDE_BITS,
    MARGIN,
    PIXEL,
    Directions,
    Samples,
    SplineRings,
)
from fasthp.ops.cpu.grid import (
    FRACTION_MASK,
    FRACTION_UNIT,
    ONE,
    RUN,
    ZERO,
    Array,
    Located,
    locate,
    locate_run,
    unset_places,
)
from fasthp.ops.cpu.jit import inline, parallel, run, serial

EASING, TRUSTED, REJECTED = map(np.float32, (operands.EASING, operands.TRUSTED, operands.REJECTED))
SMALLEST_SQUARE = np.float32(operands.SMALLEST_SQUARE)
HALF, SIXTH, TWO_THIRDS, TWO, THREE = map(np.float32, (1 / 2, 1 / 6, 2 / 3, 2, 3))
AHEAD = 16  # points whose cells are on their way from memory
PADDED_RUN = RUN + 16  # rows a power of two apart would compete for the same lines of the cache
_NO_ANGLES = np.empty(0)


def spline(table: Tensor, rings: SplineRings, samples: Samples, column: int | None = None) -> Tensor:
    """Directions are located in the same launch. With NumPy's arrays, a call for one point takes a few microseconds."""
    if isinstance(samples, Directions):
        theta, phi = samples.theta.numpy(force=True), samples.phi.numpy(force=True)
        places = unset_places(len(theta))
    else:
        theta, phi, places = _NO_ANGLES, _NO_ANGLES, locate(rings.edges, samples)
    cells, count = table.numpy(force=True), len(places[0])
    out = np.empty((len(cells), count), np.float32)
    tables = cells.reshape(len(cells), -1), rings.rings.numpy(), rings.edges.numpy()
    run(_spline, -(-count // RUN), *tables, theta, phi, *places, out, -1 if column is None else column)
    return torch.from_numpy(out)


@parallel
def _spline(
    tasks: range,
    cells: Array,
    rings: Array,
    edges: Array,
    theta: Array,
    phi: Array,
    band: Array,
    position: Array,
    longitude: Array,
    out: Array,
    column: int,
) -> None:
    taps, fractions = np.empty((7, 4, PADDED_RUN), np.float32), np.empty((4, PADDED_RUN), np.float32)
    firsts = np.empty((4, PADDED_RUN), np.int64)
    for run_index in tasks:
        part = slice(run_index * RUN, (run_index + 1) * RUN)
        places = band[part], position[part], longitude[part]
        if len(theta):
            locate_run(places, edges, theta[part], phi[part])
        _find_cells(rings, places, firsts, fractions)
        for field in range(len(cells)):
            _gather(cells[field], rings, places, firsts, taps, column)
            _blend(places, len(rings) - 4, taps, fractions, out[field][part], column < 0)


@intrinsic
def _prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Start to load an element into the cache. An index past the end does no harm."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        element = builder.gep(context.make_array(array)(context, builder, values[0]).data, [values[1]])
        reading, kept, data = map(cgutils.int32_t, (0, 3, 1))
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.bitcast(element, cgutils.voidptr_t), reading, kept, data])

    return types.void(array, types.int64), generate


@inline
def _along(rings: Array, entry: np.uint64, longitude: int) -> int:
    """Return a longitude in cells of one ring, in fixed point."""
    count, phase = rings[entry, 1], rings[entry, 3]
    return ((longitude * count) >> (LONGITUDE_BITS - FRACTION_BITS)) - (phase << (FRACTION_BITS - 1))


@serial
def _find_cells(rings: Array, places: Located, firsts: Array, fractions: Array) -> None:
    """`firsts` gets where each ring's four cells start in the table, or -1 if they do not follow each other."""
    band, _, longitude = places
    for ring in range(4):
        for i in range(len(band)):
            entry = uint64(band[i] + ring)
            along = _along(rings, entry, longitude[i])
            fractions[ring, i] = np.float32(np.int32(along & FRACTION_MASK)) * FRACTION_UNIT
            cell = (along >> FRACTION_BITS) - 1
            firsts[ring, i] = 4 * (rings[entry, 0] + cell) if (cell >= 0) & (cell < rings[entry, 2] - 3) else -1


@serial
def _gather(cells: Array, rings: Array, places: Located, firsts: Array, taps: Array, column: int) -> None:
    """`taps` gets four rings of coefficients, then the corners' columns."""
    band, _, longitude = places
    for i in range(-AHEAD, len(band)):
        for ring in range(4 if column < 0 and i + AHEAD < len(band) else 0):
            _prefetch(cells, firsts[ring, uint64(i + AHEAD)])
            _prefetch(cells, firsts[ring, uint64(i + AHEAD)] + 12)
        if i < 0:
            continue
        at = uint64(i)
        if (firsts[0, at] | firsts[1, at] | firsts[2, at] | firsts[3, at]) >= 0:
            for ring in range(4):
                for tap in range(4):
                    _take(cells, firsts[ring, at] + 4 * tap, taps, ring, tap, at, column)
            continue
        for ring in range(4):
            entry = uint64(band[at] + ring)
            offset, count, stored = rings[entry, 0], rings[entry, 1], rings[entry, 2]
            cell = (_along(rings, entry, longitude[at]) >> FRACTION_BITS) - 1
            for tap in range(4):
                _take(cells, 4 * (offset + _wrapped(cell + tap, count, stored)), taps, ring, tap, at, column)


@inline
def _take(cells: Array, cell: int, taps: Array, ring: int, tap: int, i: np.uint64, column: int) -> None:
    taps[ring, tap, i] = cells[uint64(cell + max(column, 0))]
    if column < 0 and 0 < ring < 3 and 0 < tap < 3:
        for other in PIXEL, BLURRED, MARGIN:
            taps[3 + other, 2 * ring + tap - 3, i] = cells[uint64(cell + other)]


@inline
def _wrapped(cell: int, count: int, stored: int) -> int:
    cell %= count
    return min(cell, stored - 1) if 2 * cell < stored + count else 0


@inline
def _cubic(t: float, first: float, second: float, third: float, fourth: float) -> Any:
    u = ONE - t
    outer = (u * u * u * first + t * t * t * fourth) * SIXTH
    return outer + (TWO_THIRDS - t * t * (ONE - HALF * t)) * second + (TWO_THIRDS - u * u * (ONE - HALF * u)) * third


@inline
def _eased(t: Any) -> float:
    start, end = min(t, EASING), max(t - (ONE - EASING), ZERO)
    return (t - start + (start * start - end * end) * (HALF / EASING)) / (ONE - EASING)


@serial
def _blend(places: Located, last_band: int, taps: Array, fractions: Array, out: Array, limited: bool) -> None:
    """Has no branch within its loops, so that they become SIMD code."""
    band, position, _ = places
    for ring in range(4):
        row = taps[ring]
        for i in range(len(out)):
            row[0, i] = _cubic(fractions[ring, i], row[0, i], row[1, i], row[2, i], row[3, i])
    for i in range(len(out)):
        out[i] = _cubic(position[i], taps[0, 0, i], taps[1, 0, i], taps[2, 0, i], taps[3, 0, i])
    pixels, blurs, margins = taps[3 + PIXEL], taps[3 + BLURRED], taps[3 + MARGIN]
    for i in range(len(out) if limited else 0):
        south, upper, lower = _eased(position[i]), _eased(fractions[1, i]), _eased(fractions[2, i])
        weights = (ONE - south) * (ONE - upper), (ONE - south) * upper, south * (ONE - lower), south * lower
        linear = blurred = ZERO
        for corner in range(4):
            linear += weights[corner] * pixels[corner, i]
            blurred += weights[corner] * blurs[corner, i]
        fade = (south if band[i] == 0 else ONE) * (ONE - south if band[i] == last_band else ONE)
        correction = (out[i] - blurred) * fade
        side, room = -ONE if correction < 0 else ONE, SMALLEST_SQUARE
        for corner in range(4):
            reach = max(side * (pixels[corner, i] - linear) + margins[corner, i], ZERO)
            room += weights[corner] * reach * reach
        doubt = min(max((correction * correction / room - TRUSTED) / (REJECTED - TRUSTED), ZERO), ONE)
        out[i] = linear + correction * (ONE - doubt * doubt * (THREE - TWO * doubt))
