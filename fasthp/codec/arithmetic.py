"""Arithmetic that gives the same bits on every machine.

Only IEEE 754's correctly rounded operations are used, in a fixed order: no fast-math, no fused multiply-add, no libm.
"""

from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fasthp.compiling import cached_jit, digest_of

Array = np.ndarray
_COMPILED = "arithmetic", "bits", "joint", "network", "phases", "scan"
_DIGEST = digest_of(Path(__file__).with_name(f"{name}.py") for name in _COMPILED)
# Kernels allocate nothing, so they can do without reference counts.
kernel = cached_jit(_DIGEST, nogil=True, _nrt=False)
inline = cached_jit(_DIGEST, _nrt=False, forceinline=True)

# The tile's shape changes the speed only: each sum is taken in the same order.
_WIDE = numba.config.CPU_NAME is None and binding.get_host_cpu_features().get("avx512f")
ROWS, COLUMNS = (8, 32) if _WIDE else (4, 16)
LANES = 16


def _in_all_lanes(builder: Any, vector: Any, value: Any) -> Any:
    lanes = builder.insert_element(vector(None), value, ir.IntType(64)(0))
    return builder.shuffle_vector(lanes, lanes, ir.VectorType(ir.IntType(32), vector.count)(None))


@intrinsic
def _add_tile(_: Any, out: Any, a: Any, b: Any, strides: Any, depth: Any) -> Any:
    """Add `a @ b` to [ROWS, COLUMNS] at `out`. Matrices are addresses, and strides are in bytes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        out, a, b, strides, depth = arguments
        out_row, a_row, a_column, b_row = cgutils.unpack_tuple(builder, strides)
        vector, index = ir.VectorType(ir.FloatType(), COLUMNS), ir.IntType(64)

        def past(address: Any, count: Any, stride: Any) -> Any:
            return builder.add(address, builder.mul(count, stride))

        places = [builder.inttoptr(past(out, index(row), out_row), vector.as_pointer()) for row in range(ROWS)]
        totals = [cgutils.alloca_once_value(builder, builder.load(place, align=4)) for place in places]
        with cgutils.for_range(builder, depth) as loop:
            right = builder.load(builder.inttoptr(past(b, loop.index, b_row), vector.as_pointer()), align=4)
            for row, total in enumerate(totals):
                address = past(past(a, index(row), a_row), loop.index, a_column)
                left = builder.load(builder.inttoptr(address, ir.FloatType().as_pointer()))
                lanes = _in_all_lanes(builder, vector, left)
                builder.store(builder.fadd(builder.load(total), builder.fmul(lanes, right)), total)
        for place, total in zip(places, totals, strict=True):
            builder.store(builder.load(total), place, align=4)

    return types.void(*[types.int64] * 3, types.UniTuple(types.int64, 4), types.int64), generate


@kernel
def add_product(out: Array, a: Array, b: Array, rows: int, depth: int) -> None:
    """Add `a[:rows, :depth] @ b[:depth]` to `out`, in float32. Heights are multiples of 8, and widths of 32."""
    strides = out.strides[0], a.strides[0], a.strides[1], b.strides[0]
    for row in range(0, rows, ROWS):
        for column in range(0, out.shape[1], COLUMNS):
            target = np.int64(out.ctypes.data) + row * strides[0] + 4 * column
            left, right = np.int64(a.ctypes.data) + row * strides[1], np.int64(b.ctypes.data) + 4 * column
            _add_tile(target, left, right, strides, depth)


@intrinsic
def _sum_rows(_: Any, out: Any, row: Any, offsets: Any, weights: Any, count: Any, squared: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        out, row, offsets, weights, count, squared = arguments
        vector, index = ir.VectorType(ir.FloatType(), LANES), ir.IntType(64)

        def entry(address: Any, kind: Any, place: Any) -> Any:
            return builder.load(builder.gep(builder.inttoptr(address, kind.as_pointer()), [place]), align=4)

        total = cgutils.alloca_once_value(builder, vector(None))
        with cgutils.for_range(builder, count) as loop:
            values = entry(row, vector, entry(offsets, index, loop.index))
            values = builder.select(squared, builder.fmul(values, values), values)
            term = builder.fmul(_in_all_lanes(builder, vector, entry(weights, ir.FloatType(), loop.index)), values)
            builder.store(builder.fadd(builder.load(total), term), total)
        builder.store(builder.load(total), builder.inttoptr(out, vector.as_pointer()), align=4)

    return types.void(*[types.uint64] * 4, types.int64, types.boolean), generate


@inline
def sum_rows(out: Array, row: Array, offsets: Array, weights: Array, count: int, squared: bool) -> None:
    """Set `out` [LANES] to the weighted sum of the float32 rows that lie `offsets` from `row`, or of their squares."""
    _sum_rows(out.ctypes.data, row.ctypes.data, offsets.ctypes.data, weights.ctypes.data, count, squared)


@inline
def clamp(value: float, low: float, high: float) -> float:
    """NaN becomes `low`, so that no stream, however made, leads to a wild index."""
    return (value if value < high else high) if value > low else low


@inline
def log2(value: float) -> float:
    """Within 0.01, for a positive value."""
    bits = np.float64(value).view(np.int64)
    fraction = (bits & ((1 << 52) - 1)) * (1.0 / (1 << 52))
    return (bits >> 52) - 1023 + fraction + 0.34375 * fraction * (1 - fraction)


@inline
def exp2(power: float) -> float:
    """Within 0.02%. Powers are held within 60 of zero."""
    power = clamp(power, -60.0, 60.0)
    whole = np.floor(power)
    part = power - whole
    return np.int64((np.int64(whole) + 1023) << 52).view(np.float64) * (
        1 + part * (0.695 + part * (0.227 + part * 0.078))
    )


@inline
def sigmoid(value: float) -> float:
    return 1 / (1 + exp2(-1.4427 * value))


@kernel
def solve(system: Array, solution: Array) -> None:
    """Solve a positive definite [n, n + 1] system, whose upper triangle is given and is overwritten."""
    count = len(system)
    for pivot in range(count):
        inverse = 1 / system[pivot, pivot] if system[pivot, pivot] > 1e-9 else 0.0
        for row in range(pivot + 1, count):
            factor = system[pivot, row] * inverse
            source, target = system[pivot, row & ~7 :], system[row, row & ~7 :]  # whole vectors are faster
            for column in range(len(source)):
                target[column] -= factor * source[column]
        system[pivot, pivot] = inverse
    for row in range(count - 1, -1, -1):
        total = system[row, count]
        for column in range(row + 1, count):
            total -= system[row, column] * solution[column]
        solution[row] = total * system[row, row]
