"""Arithmetic that gives the same bits on every machine.

Only IEEE 754's correctly rounded operations are used, in a fixed order: no fast-math, no fused multiply-add, no libm.
"""

import math
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fasthp.codec.lanes import (
    LANES,
    Lanes,
    exponent_and_mantissa,
    floor,
    four_columns,
    in_all_lanes,
    load,
    row_starts,
    store,
    two_to_the,
    where,
)
from fasthp.compiling import cached_jit, digest_of

Array = np.ndarray
_COMPILED = "arithmetic", "bits", "joint", "lanes", "network", "phases", "scan", "transforms"
_DIGEST = digest_of(Path(__file__).with_name(f"{name}.py") for name in _COMPILED)
# Kernels allocate nothing, so they can do without reference counts.
kernel = cached_jit(_DIGEST, nogil=True, _nrt=False, forceinline=True)
routine = cached_jit(_DIGEST, inner=True, _nrt=False)
inline = cached_jit(_DIGEST, inner=True, _nrt=False, forceinline=True)

# A tile's shape changes the speed only: each sum is taken in the same order.
_WIDE = numba.config.CPU_NAME is None and binding.get_host_cpu_features().get("avx512f")
ROWS, COLUMNS = (8, 2 * LANES) if _WIDE else (4, LANES)
_IN_ORDER = np.arange(LANES)


def aligned_zeros(*shape: int, dtype: Any = np.float32) -> Array:
    """Return an array that starts on a cache line, as wide vectors are slow across two."""
    memory = np.zeros(np.dtype(dtype).itemsize * math.prod(shape) + 64, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % 64)


def _tile_adder(columns: int) -> Any:
    """Return what adds `a @ b` to [ROWS, columns] at `out`. Matrices are addresses, and strides are in bytes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        out, a, b, strides, depth = arguments
        out_row, a_row, a_column, b_row = cgutils.unpack_tuple(builder, strides)
        vector, index = ir.VectorType(ir.FloatType(), columns), ir.IntType(64)

        def past(address: Any, count: Any, stride: Any) -> Any:
            return builder.add(address, builder.mul(count, stride))

        places = [builder.inttoptr(past(out, index(row), out_row), vector.as_pointer()) for row in range(ROWS)]
        totals = [cgutils.alloca_once_value(builder, builder.load(place, align=4)) for place in places]
        with cgutils.for_range(builder, depth) as loop:
            right = builder.load(builder.inttoptr(past(b, loop.index, b_row), vector.as_pointer()), align=4)
            for row, total in enumerate(totals):
                address = past(past(a, index(row), a_row), loop.index, a_column)
                left = builder.load(builder.inttoptr(address, ir.FloatType().as_pointer()))
                product = builder.fmul(in_all_lanes(builder, left, columns), right)
                builder.store(builder.fadd(builder.load(total), product), total)
        for place, total in zip(places, totals, strict=True):
            builder.store(builder.load(total), place, align=4)

    def add_tile(_: Any, out: Any, a: Any, b: Any, strides: Any, depth: Any) -> Any:
        return types.void(*[types.int64] * 3, types.UniTuple(types.int64, 4), types.int64), generate

    return intrinsic(add_tile)


_add_tile, _add_narrow_tile = _tile_adder(COLUMNS), _tile_adder(LANES)


@routine
def add_product(out: Array, a: Array, b: Array, sizes: tuple[int, int, int], upper: np.bool_) -> None:
    """Add `a @ b` to `out` in float32, or only its `upper` triangle. `sizes` are the rows, depth and columns.

    Whole tiles are filled: up to a multiple of 8 rows and 16 columns.
    """
    rows, depth, columns = sizes
    strides = out.strides[0], a.strides[0], a.strides[1], b.strides[0]
    for row in range(0, rows, ROWS):
        for column in range(row & -LANES if upper else 0, columns, COLUMNS):
            target = np.int64(out.ctypes.data) + row * strides[0] + 4 * column
            left, right = np.int64(a.ctypes.data) + row * strides[1], np.int64(b.ctypes.data) + 4 * column
            if COLUMNS > LANES and columns - column > LANES:
                _add_tile(target, left, right, strides, depth)
            else:
                _add_narrow_tile(target, left, right, strides, depth)


@routine
def transpose(out: Array, matrix: Array, rows: int, columns: int) -> None:
    """Whole blocks are filled: up to a multiple of 16 rows and 4 columns of `matrix`."""
    starts = row_starts(_IN_ORDER, 0, matrix.shape[1])
    for row in range(0, rows, LANES):
        for column in range(0, columns, 4):
            four = four_columns(matrix, (row, column), starts)
            for place in range(4):
                store(out, (column + place, row), four[place])


@inline
def clamp(value: Lanes, low: Lanes, high: Lanes) -> Lanes:
    """NaN becomes `low`, so that no stream, however made, leads to a wild index."""
    return where(value > low, where(value < high, value, high), low)


@inline
def log2(value: Lanes) -> Lanes:
    """Within 0.01, for a positive value."""
    exponent, mantissa = exponent_and_mantissa(value)
    fraction = mantissa * (1.0 / (1 << 52))
    return exponent + fraction + 0.34375 * fraction * (1 - fraction)


@inline
def exp2(power: Lanes) -> Lanes:
    """Within 0.02%. Powers are held within 60 of zero."""
    held = clamp(power, -60.0, 60.0)
    whole = floor(held)
    part = held - whole
    return two_to_the(whole) * (1 + part * (0.695 + part * (0.227 + part * 0.078)))


@inline
def sigmoid(value: Lanes) -> Lanes:
    return 1 / (1 + exp2(-1.4427 * value))


@inline
def solve(system: Array, solution: Array) -> None:
    """Solve a positive definite [n, n + 1] system, whose upper triangle is given and is overwritten."""
    count = len(system)
    for pivot in range(count):
        inverse = 1 / system[pivot, pivot] if system[pivot, pivot] > 1e-9 else 0.0
        for column in range(pivot & -LANES, count + 1, LANES):
            source = load(system, (pivot, column))
            for row in range(pivot + 1, min(column + LANES, count)):
                store(system, (row, column), load(system, (row, column)) - system[pivot, row] * inverse * source)
        system[pivot, pivot] = inverse
    for row in range(count - 1, -1, -1):
        total = system[row, count]
        for column in range(row + 1, count):
            total -= system[row, column] * solution[column]
        solution[row] = total * system[row, row]
