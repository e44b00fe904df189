"""The bytes of one field's values in one piece, and how they decode."""

import math
import struct
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fasthp.codec.arithmetic import Array
from fasthp.codec.bits import decode_bits, decode_mask
from fasthp.codec.entropy import unpack
from fasthp.codec.placement import Piece, Placement
from fasthp.codec.planes import THINNINGS, Scheme, code_pyramid
from fasthp.codec.references import ALONE, Earlier, Learner, Trace
from fasthp.codec.scan import ROUNDED, TRELLIS
from fasthp.errors import InputError

CONSTANT, DEFLATED, BITS, SPLIT = b"CDBS"  # the first byte; or else it is a pyramid's quantiser
MOST_TIGHTENING, MOST_PACE, MOST_HALVINGS = 8, 8, 800
_MOST_PARTS = 8
_HEAD = struct.Struct("<BBBbb?BII")  # the scheme, the flags, the step, and the count of exceptions
_NEVER_NEGATIVE, _LIMITED, _WHOLE, _LOGARITHMIC, _LOCAL = (1 << bit for bit in range(5))
_THINNING = 1 << 5  # the rest of the flags' byte
_PAIR = struct.Struct("<II")


class Cells(NamedTuple):
    """A number for each block of sites in a piece's planes."""

    sides: tuple[int, int]
    numbers: Array  # [planes, rows, columns]

    def planes(self, shape: tuple[int, int, int]) -> Array:
        rows, columns = (np.arange(sites) // side for sites, side in zip(shape[1:], self.sides, strict=True))
        return self.numbers[:, rows][:, :, columns]


class Restoration(NamedTuple):
    """How decoded planes, which are in steps, become a field's values."""

    step: float  # as `storable` leaves it
    low: float = -math.inf
    high: float = math.inf
    whole: bool = False
    logarithmic: bool = False

    def values(self, steps: Array, dtype: np.dtype, negative: Array | None = None) -> Array:
        """Return the nearest values that the limits and `dtype` allow. Logarithms take their sign from the limits."""
        if dtype.kind == "f":
            low, high = float(np.finfo(dtype).min), float(np.finfo(dtype).max)
        else:
            low, high = max(np.iinfo(dtype).min, -(2**62)), min(np.iinfo(dtype).max, 2**62)
        with np.errstate(over="ignore"):
            values = steps * self.step
            if self.logarithmic:
                values = power_of_two(values) * np.where(self.high < 0 if negative is None else negative, -1, 1)
        values = np.fmin(np.fmax(values, min(max(self.low, low), high)), max(min(self.high, high), low))
        return (np.rint(values) if self.whole or dtype.kind != "f" else values).astype(dtype)


class CodedLevels(NamedTuple):
    scheme: Scheme
    restoration: Restoration
    halvings: Cells | None  # of the fourth power of each cell's step
    stream: bytes
    places: Array  # of the exceptions, which are stored exactly
    exceptions: Array

    def to_bytes(self) -> bytes:
        step, low, high, whole, logarithmic = self.restoration
        flags = _LIMITED | _WHOLE * whole | _LOGARITHMIC * logarithmic | _LOCAL * (self.halvings is not None)
        *settings, thinning = self.scheme
        step_bits = int(np.float64(step).view(np.uint64)) >> 32
        data = _HEAD.pack(*settings, flags + _THINNING * thinning, step_bits, len(self.places))
        data += np.array([low, high], _limits_dtype(self.exceptions.dtype)).tobytes()
        if self.halvings is not None:
            data += _PAIR.pack(*self.halvings.sides) + deflate([self.halvings.numbers.ravel().astype(np.uint16)])
        gaps = np.diff(self.places, prepend=0).astype(np.uint32)
        return data + (deflate([gaps, self.exceptions]) if len(gaps) else b"") + self.stream


def _limits_dtype(dtype: np.dtype) -> np.dtype:
    return np.result_type(np.float32, dtype).newbyteorder("<")


def power_of_two(exponents: Array) -> Array:
    """Return 2^exponents by its series, which unlike libm gives the same bits everywhere."""
    exponents = np.fmin(np.fmax(exponents, -1100), 1100)
    whole = np.rint(exponents)
    rest, series = (exponents - whole) * 0.6931471805599453, np.ones(exponents.shape)
    for term in range(13, 0, -1):
        series = 1 + series * rest / term
    return np.ldexp(series, whole.astype(np.int32))


def step_scales(halvings: Cells | None, shape: tuple[int, int, int]) -> Array | None:
    return None if halvings is None else Cells(halvings.sides, power_of_two(halvings.numbers / -4)).planes(shape)


def join_parts(parts: Sequence[tuple[bytes, bytes]]) -> bytes:
    """Return the blob of parts, each a mask and values. The last needs no mask, as it has the pixels that are left."""
    *first, (_, last) = parts
    return b"".join(bytes([SPLIT]) + _PAIR.pack(*map(len, part)) + b"".join(part) for part in first) + last


def storable(step: float) -> float:
    """Round down to the 32 leading bits of a float64."""
    return float((np.float64(step).view(np.uint64) >> np.uint64(32) << np.uint64(32)).view(np.float64))


def deflate(arrays: Sequence[Array]) -> bytes:
    """Store each array's first bytes, then its second bytes, and so on: the high ones are much alike."""
    rows = (np.ascontiguousarray(a, a.dtype.newbyteorder("<")).view(np.uint8).reshape(len(a), -1) for a in arrays)
    return zlib.compress(b"".join(row.tobytes(order="F") for row in rows))


def _inflate(data: bytes, count: int, dtypes: Sequence[np.dtype]) -> tuple[list[Array], bytes]:
    """Undo `deflate`, and return what follows too."""
    inflater, sizes = zlib.decompressobj(), [dtype.itemsize for dtype in dtypes]
    plain = inflater.decompress(data, count * sum(sizes) + 1)
    if len(plain) != count * sum(sizes) or not inflater.eof:
        raise InputError("exact values have a wrong length")
    parts = np.split(np.frombuffer(plain, np.uint8).reshape(sum(sizes), count), np.cumsum(sizes)[:-1])
    arrays = [_from_bytes(part.tobytes(order="F"), dtype) for part, dtype in zip(parts, dtypes, strict=True)]
    return arrays, inflater.unused_data


def _from_bytes(data: bytes, dtype: np.dtype) -> Array:
    return np.frombuffer(data, dtype.newbyteorder("<")).astype(dtype)


def decode_piece(
    placement: Placement, dtype: np.dtype, mask: bytes, values: bytes, earlier: Earlier = ALONE
) -> tuple[Piece, Trace]:
    valid = decode_mask(placement, mask, earlier.masks)
    decoded, trace = decode_values(placement, valid, dtype, values, earlier)
    return Piece(placement, decoded, valid), trace


def decode_values(
    placement: Placement, valid: Array, dtype: np.dtype, data: bytes, earlier: Earlier = ALONE
) -> tuple[Array, Trace]:
    """Return the values [pixels]. Those that are not valid mean nothing. Only the last part draws on `earlier`."""
    try:
        values, left = np.zeros(len(valid), dtype), valid
        for _ in range(_MOST_PARTS):
            if data[0] != SPLIT:
                last, trace = _decode_part(placement, left, dtype, data, earlier)
                return np.where(left, last, values), replace(trace, valid=valid)
            start, (mask_size, size) = 1 + _PAIR.size, _PAIR.unpack_from(data, 1)
            mask, data = left & decode_bits(placement, data[start : start + mask_size]), data[start + mask_size :]
            np.copyto(values, _decode_part(placement, mask, dtype, data[:size], ALONE)[0], where=mask)
            left, data = left & ~mask, data[size:]
        raise InputError("it has too many parts")
    except (IndexError, ValueError, struct.error, zlib.error) as error:
        raise InputError(f"a piece is malformed ({error})") from error


def _decode_part(
    placement: Placement, valid: Array, dtype: np.dtype, data: bytes, earlier: Earlier
) -> tuple[Array, Trace]:
    if data[0] not in (CONSTANT, BITS, DEFLATED):
        return _decode_pyramid(placement, valid, dtype, _parse_pyramid(data, placement, dtype), earlier)
    return _decode_plain(placement, valid, dtype, data), Trace(
        valid, None, earlier.memory if earlier.continued else None
    )


def _decode_plain(placement: Placement, valid: Array, dtype: np.dtype, data: bytes) -> Array:
    if data[0] == CONSTANT:
        return np.full(len(valid), _from_bytes(data[1:], dtype).reshape(()))
    if data[0] == BITS:
        return decode_bits(placement, data[1:]).astype(dtype)
    values = np.zeros(len(valid), dtype)
    (values[valid],), _ = _inflate(data[1:], int(valid.sum()), [dtype])
    return values


def _parse_pyramid(data: bytes, placement: Placement, dtype: np.dtype) -> CodedLevels:
    *fields, flags, step_bits, count = _HEAD.unpack_from(data)
    scheme = Scheme._make((*fields, flags // _THINNING))
    step, rest = float(np.uint64(step_bits << 32).view(np.float64)), data[_HEAD.size :]
    low, high = 0.0 if flags & _NEVER_NEGATIVE else -math.inf, math.inf
    if flags & _LIMITED:
        limits = np.frombuffer(rest, _limits_dtype(dtype), 2)
        (low, high), rest = limits.tolist(), rest[limits.nbytes :]
    known = scheme.quantiser <= TRELLIS and scheme.tightening <= MOST_TIGHTENING and scheme.pace <= MOST_PACE
    known &= scheme.thinning < len(THINNINGS) and (not scheme.snaps or scheme.quantiser == ROUNDED)
    if not (known and 0 < step < math.inf and low <= high and count <= len(placement.places) and dtype.kind != "b"):
        raise InputError("its settings are impossible")
    halvings, rest = _parse_halvings(rest, placement.shape) if flags & _LOCAL else (None, rest)
    gaps, exceptions = np.zeros(0, np.int64), np.zeros(0, dtype)
    if count:
        (gaps, exceptions), rest = _inflate(rest, count, [np.dtype(np.uint32), dtype])
    restoration = Restoration(step, low, high, bool(flags & _WHOLE), bool(flags & _LOGARITHMIC))
    return CodedLevels(scheme, restoration, halvings, rest, np.cumsum(gaps, dtype=np.int64), exceptions)


def _parse_halvings(data: bytes, shape: tuple[int, int, int]) -> tuple[Cells, bytes]:
    rows, columns = _PAIR.unpack_from(data)
    if not (rows and columns):
        raise InputError("its cells are empty")
    cells = shape[0], math.ceil(shape[1] / rows), math.ceil(shape[2] / columns)
    (numbers,), rest = _inflate(data[_PAIR.size :], math.prod(cells), [np.dtype(np.uint16)])
    if numbers.max() > MOST_HALVINGS:
        raise InputError("its steps are impossible")
    return Cells((rows, columns), numbers.reshape(cells)), rest


def _decode_pyramid(
    placement: Placement, valid: Array, dtype: np.dtype, pyramid: CodedLevels, earlier: Earlier
) -> tuple[Array, Trace]:
    learner, scales = Learner(pyramid.scheme.quantiser, earlier), step_scales(pyramid.halvings, placement.shape)
    tape = unpack(pyramid.stream, learner.tables, math.prod(placement.shape))
    planes = code_pyramid(pyramid.scheme, placement.spread(valid), learner, tape, None, scales)
    values = pyramid.restoration.values(placement.gather(planes), dtype)
    values[pyramid.places] = pyramid.exceptions
    return values, Trace(valid, planes, learner.memory(planes, tape) if earlier.continued else None)
