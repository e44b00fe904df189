"""The bytes of one field's values in one piece, and how they decode."""

import math
import struct
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fasthp.codec.arithmetic import Array
from fasthp.codec.bits import decode_bits, decode_mask
from fasthp.codec.entropy import unpack
from fasthp.codec.placement import Piece, Placement
from fasthp.codec.planes import Scheme, code_pyramid
from fasthp.codec.pretrained import load_prior
from fasthp.codec.scan import ROUNDED, TRELLIS
from fasthp.errors import InputError

CONSTANT, DEFLATED, BITS = b"CDB"  # the first byte; or else it is a pyramid's quantiser
MOST_TIGHTENING, MOST_PACE = 8, 8
_HEAD = struct.Struct("<BBBbb??II")  # the scheme, whether no value is negative, the step, and the count of exceptions


class CodedLevels(NamedTuple):
    scheme: Scheme
    step: float  # as `storable` leaves it
    never_negative: bool
    stream: bytes
    places: Array  # of the exceptions, which are stored exactly
    exceptions: Array

    def to_bytes(self) -> bytes:
        step_bits = int(np.float64(self.step).view(np.uint64)) >> 32
        head = _HEAD.pack(*self.scheme, self.never_negative, step_bits, len(self.places))
        gaps = np.diff(self.places, prepend=0).astype(np.uint32)
        return head + (deflate([gaps, self.exceptions]) if len(gaps) else b"") + self.stream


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


def in_dtype(steps: Array, step: float, dtype: np.dtype, never_negative: bool) -> Array:
    """Return the nearest values that `dtype` and the field's sign allow."""
    if dtype.kind == "f":
        low, high = float(np.finfo(dtype).min), float(np.finfo(dtype).max)
    else:
        low, high = max(np.iinfo(dtype).min, -(2**62)), min(np.iinfo(dtype).max, 2**62)
    with np.errstate(over="ignore"):
        values = np.fmin(np.fmax(steps * step, 0 if never_negative else low), high)
    return (values if dtype.kind == "f" else np.rint(values)).astype(dtype)


def decode_piece(placement: Placement, dtype: np.dtype, mask: bytes, values: bytes) -> Piece:
    valid = decode_mask(placement, mask)
    return Piece(placement, decode_values(placement, valid, dtype, values), valid)


def decode_values(placement: Placement, valid: Array, dtype: np.dtype, data: bytes) -> Array:
    """Return the values [pixels]. Those that are not valid mean nothing."""
    try:
        if data[0] == CONSTANT:
            return np.full(len(valid), _from_bytes(data[1:], dtype).reshape(()))
        if data[0] == BITS:
            return decode_bits(placement, data[1:]).astype(dtype)
        if data[0] == DEFLATED:
            values = np.zeros(len(valid), dtype)
            (values[valid],), _ = _inflate(data[1:], int(valid.sum()), [dtype])
            return values
        return _decode_pyramid(placement, valid, dtype, _parse_pyramid(data, len(valid), dtype))
    except (IndexError, ValueError, struct.error, zlib.error) as error:
        raise InputError(f"a piece is malformed ({error})") from error


def _parse_pyramid(data: bytes, pixels: int, dtype: np.dtype) -> CodedLevels:
    *fields, never_negative, step_bits, count = _HEAD.unpack_from(data)
    scheme, step, rest = Scheme(*fields), float(np.uint64(step_bits << 32).view(np.float64)), data[_HEAD.size :]
    known = scheme.quantiser <= TRELLIS and scheme.tightening <= MOST_TIGHTENING and scheme.pace <= MOST_PACE
    known &= not scheme.snaps or scheme.quantiser == ROUNDED
    if not (known and 0 < step < math.inf and count <= pixels and dtype.kind != "b"):
        raise InputError("its settings are impossible")
    gaps, exceptions = np.zeros(0, np.int64), np.zeros(0, dtype)
    if count:
        (gaps, exceptions), rest = _inflate(rest, count, [np.dtype(np.uint32), dtype])
    return CodedLevels(scheme, step, never_negative, rest, np.cumsum(gaps, dtype=np.int64), exceptions)


def _decode_pyramid(placement: Placement, valid: Array, dtype: np.dtype, pyramid: CodedLevels) -> Array:
    prior = load_prior(pyramid.scheme.quantiser)
    tape = unpack(pyramid.stream, prior.tables, math.prod(placement.shape))
    planes = code_pyramid(pyramid.scheme, placement.spread(valid), prior.predictors(), tape, None)
    values = in_dtype(placement.gather(planes), pyramid.step, dtype, pyramid.never_negative)
    values[pyramid.places] = pyramid.exceptions
    return values
