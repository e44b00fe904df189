"""The twin of kernels/spline.py."""

from typing import Any

import numpy as np
from numba import uint64
from torch import Tensor

from fasthp.kernels import operands
from fasthp.kernels.operands import BLURRED, FRACTION_BITS, LONGITUDE_BITS, MARGIN, PIXEL, Samples, SplineRings
from fasthp.ops.cpu.grid import FRACTION_MASK, FRACTION_UNIT, ONE, RUN, ZERO, Array, Located, locate, runs
from fasthp.ops.cpu.jit import inline, parallel, run, serial

EASING, TRUSTED, REJECTED = map(np.float32, (operands.EASING, operands.TRUSTED, operands.REJECTED))
SMALLEST_SQUARE = np.float32(operands.SMALLEST_SQUARE)
HALF, SIXTH, TWO_THIRDS, TWO, THREE = map(np.float32, (1 / 2, 1 / 6, 2 / 3, 2, 3))


def spline(table: Tensor, rings: SplineRings, samples: Samples, column: int | None = None) -> Tensor:
    out, places = table.new_empty((len(table), samples.size)), locate(rings.edges, samples)
    for cells, values in zip(table, out, strict=True):
        run(_spline, runs(samples), cells.view(-1), rings.rings, *places, values, -1 if column is None else column)
    return out


@parallel
def _spline(
    tasks: range, cells: Array, rings: Array, band: Array, position: Array, longitude: Array, out: Array, column: int
) -> None:
    for run_index in tasks:
        part = slice(run_index * RUN, (run_index + 1) * RUN)
        places = band[part], position[part], longitude[part]
        taps, fractions = np.empty((7, 4, RUN), np.float32), np.empty((4, RUN), np.float32)
        _gather(cells, rings, places, taps, fractions, column)
        _blend(places, len(rings) - 4, taps, fractions, out[part], column < 0)


@serial
def _gather(cells: Array, rings: Array, places: Located, taps: Array, fractions: Array, column: int) -> None:
    """Only loads, so that many are in flight. `taps` gets four rings of coefficients, then the corners' columns."""
    band, _, longitude = places
    for ring in range(4):
        for i in range(len(band)):
            entry = uint64(band[i] + ring)
            offset, count, stored, phase = rings[entry, 0], rings[entry, 1], rings[entry, 2], rings[entry, 3]
            along = ((longitude[i] * count) >> (LONGITUDE_BITS - FRACTION_BITS)) - (phase << (FRACTION_BITS - 1))
            fractions[ring, i] = np.float32(np.int32(along & FRACTION_MASK)) * FRACTION_UNIT
            cell = (along >> FRACTION_BITS) - 1
            inside = 0 <= cell < stored - 3
            for tap in range(4):
                at = uint64(4 * (offset + (cell + tap if inside else _wrapped(cell + tap, count, stored))))
                taps[ring, tap, i] = cells[at + uint64(max(column, 0))]
                if column < 0 and 0 < ring < 3 and 0 < tap < 3:
                    for other in PIXEL, BLURRED, MARGIN:
                        taps[3 + other, 2 * ring + tap - 3, i] = cells[at + uint64(other)]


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
