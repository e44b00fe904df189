"""Vectors of 16 numbers for Numba, so that sites are worked on side by side on any processor.

Each operation is IEEE 754's in every lane. Operands mix as in Numba: the result is float32 only if all of them are.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16
Lanes = Any  # only compiled code holds one
_WORD, _PLACE = ir.IntType(64), ir.IntType(32)


class _LanesType(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _LanesType) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), LANES))


_SINGLE, _DOUBLE, _MASK = map(_LanesType, (types.float32, types.float64, types.boolean))


def in_all_lanes(builder: Any, value: Any, count: int = LANES) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, count)(None), value, _WORD(0))
    return _shuffle(builder, first, first, [0] * count)


def _shuffle(builder: Any, one: Any, other: Any, places: Any) -> Any:
    return builder.shuffle_vector(one, other, ir.VectorType(_PLACE, len(places))(list(places)))


def _common(*kinds: Any) -> _LanesType:
    return _SINGLE if all(kind in (_SINGLE, types.float32) for kind in kinds) else _DOUBLE


def _cast(context: Any, builder: Any, value: Any, kind: Any, wanted: _LanesType) -> Any:
    if not isinstance(kind, _LanesType):
        return in_all_lanes(builder, context.cast(builder, value, kind, wanted.dtype))
    convert = builder.fpext if wanted == _DOUBLE else builder.fptrunc
    return convert(value, context.get_value_type(wanted))


def _operands(context: Any, builder: Any, kinds: Any, values: Any) -> list[Any]:
    return [_cast(context, builder, *operand, _common(*kinds)) for operand in zip(values, kinds, strict=True)]


def _define(symbol: Any, instruction: Callable[..., Any], result: Callable[..., Any] = _common) -> None:
    def typer(one: Any, other: Any) -> Any:
        return result(one, other) if isinstance(one, _LanesType) or isinstance(other, _LanesType) else None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return instruction(builder, *_operands(context, builder, signature.args, arguments))

    type_callable(symbol)(lambda _: typer)
    for kinds in ((_LanesType, _LanesType), (_LanesType, types.Number), (types.Number, _LanesType)):
        lower_builtin(symbol, *kinds)(generate)


_define(operator.add, ir.IRBuilder.fadd)
_define(operator.iadd, ir.IRBuilder.fadd)
_define(operator.sub, ir.IRBuilder.fsub)
_define(operator.mul, ir.IRBuilder.fmul)
_define(operator.truediv, ir.IRBuilder.fdiv)
_define(operator.lt, lambda builder, *operands: builder.fcmp_ordered("<", *operands), lambda *_: _MASK)
_define(operator.gt, lambda builder, *operands: builder.fcmp_ordered(">", *operands), lambda *_: _MASK)


def _function(name: str) -> Any:
    def define(_: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            vector, full_name = arguments[0].type, f"llvm.{name}.v{LANES}f{value.dtype.bitwidth}"
            function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(vector, [vector]), full_name)
            return builder.call(function, arguments)

        return value(value), generate

    return intrinsic(define)


def _conversion(wanted: _LanesType) -> Any:
    def define(_: Any, value: Any) -> Any:
        return wanted(value), lambda context, builder, _, values: _cast(context, builder, values[0], value, wanted)

    return intrinsic(define)


absolute, floor, sqrt = map(_function, ("fabs", "floor", "sqrt"))
single, double = _conversion(_SINGLE), _conversion(_DOUBLE)  # of lanes, or of one number for all


@intrinsic
def where(_: Any, mask: Any, chosen: Any, other: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(arguments[0], *_operands(context, builder, signature.args[1:], arguments[1:]))

    return _common(chosen, other)(mask, chosen, other), generate


def _words(number: int) -> Any:
    return ir.VectorType(_WORD, LANES)([number] * LANES)


@intrinsic
def two_to_the(_: Any, whole: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        exponent = builder.add(builder.fptosi(arguments[0], _words(0).type), _words(1023))
        return builder.bitcast(builder.shl(exponent, _words(52)), arguments[0].type)

    return _DOUBLE(_DOUBLE), generate


@intrinsic
def exponent_and_mantissa(_: Any, positive: Any) -> Any:
    """The mantissa is a whole number below 2^52."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = builder.bitcast(arguments[0], _words(0).type)
        parts = builder.sub(builder.ashr(bits, _words(52)), _words(1023)), builder.and_(bits, _words((1 << 52) - 1))
        return cgutils.pack_array(builder, [builder.sitofp(part, arguments[0].type) for part in parts])

    return types.UniTuple(_DOUBLE, 2)(_DOUBLE), generate


def _element(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Return the address of the first argument, an array, at the second. No index counts from the end."""
    kind, index = signature.args[0], arguments[1]
    indices = cgutils.unpack_tuple(builder, index) if kind.ndim > 1 else [index]
    return cgutils.get_item_pointer(
        context, builder, kind, context.make_array(kind)(context, builder, arguments[0]), indices
    )


def _index(array: Any) -> Any:
    return types.UniTuple(types.int64, array.ndim) if array.ndim > 1 else types.int64


def _as_vector(builder: Any, address: Any, element: Any, count: int = LANES) -> Any:
    return builder.bitcast(address, ir.VectorType(element, count).as_pointer())


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """Return the numbers from `array[index]` on."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = _element(context, builder, signature, arguments)
        return builder.load(_as_vector(builder, address, context.get_value_type(array.dtype)), align=4)

    return _LanesType(array.dtype)(array, _index(array)), generate


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        lanes = _cast(context, builder, arguments[2], value, _LanesType(array.dtype))
        address = _element(context, builder, signature, arguments)
        builder.store(lanes, _as_vector(builder, address, lanes.type.element), align=4)

    return types.void(array, _index(array), value), generate


@intrinsic
def row_starts(_: Any, rows: Any, first: Any, width: Any) -> Any:
    """Return `rows[first : first + LANES] * width` as a tuple, which can stay in registers."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        listed = _element(context, builder, signature, arguments)
        numbers = (builder.load(builder.gep(listed, [_WORD(lane)])) for lane in range(LANES))
        return cgutils.pack_array(builder, [builder.mul(number, arguments[2]) for number in numbers])

    return types.UniTuple(types.int64, LANES)(rows, types.int64, types.int64), generate


@intrinsic
def four_columns(_: Any, matrix: Any, index: Any, starts: Any) -> Any:
    """Return four float32 columns. Lane k has the numbers that lie `starts[k]` after `matrix[index]`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = _element(context, builder, signature, arguments)

        def row(lane: int) -> Any:
            address = builder.gep(first, [builder.extract_value(arguments[2], lane)])
            return builder.load(_as_vector(builder, address, ir.FloatType(), 4), align=4)

        def joined(one: Any, other: Any) -> Any:
            return _shuffle(builder, one, other, range(2 * one.type.count))

        def woven(one: Any, other: Any, half: int) -> Any:
            places = [side + four + half + at for four in range(0, LANES, 4) for at in (0, 1) for side in (0, LANES)]
            return _shuffle(builder, one, other, places)

        vectors = [joined(joined(row(k), row(k + 4)), joined(row(k + 8), row(k + 12))) for k in range(4)]
        for _ in range(2):  # which transposes each block of 4 x 4
            vectors = [woven(vectors[k], vectors[k + 2], half) for k in (0, 1) for half in (0, 2)]
        return cgutils.pack_array(builder, vectors)

    return types.UniTuple(_SINGLE, 4)(matrix, _index(matrix), starts), generate
