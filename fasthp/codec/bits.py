"""Coding masks and other planes of bits, each under the statistics of its coded neighbours, or of an earlier mask's."""

from collections.abc import Sequence

import numpy as np

from fasthp.codec.arithmetic import Array, kernel
from fasthp.codec.entropy import blank_tape, pack, unpack
from fasthp.codec.placement import Placement
from fasthp.codec.scan import Tape, exchange
from fasthp.errors import InputError

_PRIORS = np.tile([2.0, 1.0], (64, 1))
_CHANGE_PRIORS = np.repeat([[4.0, 0.5], [2.0, 1.5]], 16, axis=0)  # by whether a neighbour has changed


@kernel
def _code_bits(bits: Array, present: Array, tape: Tape) -> None:
    """`bits` has two more rows and columns before those of `present`, and one more column after."""
    for plane in range(len(bits)):
        for row in range(present.shape[1]):
            far, above, own = bits[plane, row], bits[plane, row + 1], bits[plane, row + 2]
            for column in range(2, present.shape[2] + 2):
                if present[plane, row, column - 2]:
                    kind = own[column - 1] + 2 * above[column] + 4 * above[column - 1] + 8 * above[column + 1]
                    kind += 16 * own[column - 2] + 32 * far[column]
                    own[column] = exchange(tape, kind, np.int64(own[column] ^ above[column])) ^ above[column]


@kernel
def _code_changes(bits: Array, earlier: Array, present: Array, tape: Tape) -> None:
    """Code where `bits` differ from `earlier`. Both have the margins of `_code_bits`, and one more row after."""
    for plane in range(len(bits)):
        for row in range(present.shape[1]):
            above, own = bits[plane, row + 1], bits[plane, row + 2]
            over, old, under = earlier[plane, row + 1], earlier[plane, row + 2], earlier[plane, row + 3]
            for column in range(2, present.shape[2] + 2):
                if present[plane, row, column - 2]:
                    changed = own[column - 1] ^ old[column - 1]
                    for near in range(column - 1, column + 2):
                        changed |= above[near] ^ over[near]
                    kind = old[column] + 2 * own[column - 1] + 4 * above[column]
                    kind += 8 * (old[column + 1] & under[column]) + 16 * changed
                    own[column] = exchange(tape, kind, np.int64(own[column] ^ old[column])) ^ old[column]


def _padded(placement: Placement, bits: Array) -> Array:
    return np.pad(placement.spread(bits.astype(np.uint8)), ((0, 0), (2, 1), (2, 1)))


def _run(placement: Placement, bits: Array, tape: Tape, earlier: Array | None = None) -> Array:
    padded, present = _padded(placement, bits), placement.spread(np.ones(len(bits), bool))
    if earlier is None:
        _code_bits(padded, present, tape)
    else:
        _code_changes(padded, _padded(placement, earlier), present, tape)
    return placement.gather(padded[:, 2:-1, 2:-1]).astype(bool)


def encode_bits(placement: Placement, bits: Array) -> bytes:
    tape = blank_tape(len(bits))
    _run(placement, bits, tape)
    return pack(tape, _PRIORS)


def decode_bits(placement: Placement, data: bytes) -> Array:
    count = len(placement.places)
    return _run(placement, np.zeros(count), unpack(data, _PRIORS, count))


def encode_mask(placement: Placement, valid: Array, masks: Sequence[Array | None] = ()) -> bytes:
    """Code a mask by itself, or as the number of the likest of the earlier `masks` and the changes from that."""
    if valid.all():
        return b""
    changes = {number: np.count_nonzero(mask != valid) for number, mask in enumerate(masks) if mask is not None}
    if not changes:
        return encode_bits(placement, valid)
    likest, tape = min(changes, key=changes.__getitem__), blank_tape(len(valid))
    if not changes[likest]:
        return bytes([likest])
    _run(placement, valid, tape, masks[likest])
    return min(encode_bits(placement, valid), bytes([likest]) + pack(tape, _CHANGE_PRIORS), key=len)


def decode_mask(placement: Placement, data: bytes, masks: Sequence[Array | None] = ()) -> Array:
    count = len(placement.places)
    if len(data) % 4 != 1:  # a stream is whole words
        return decode_bits(placement, data) if data else np.ones(count, bool)
    if data[0] >= len(masks) or (earlier := masks[data[0]]) is None:
        raise InputError("a mask refers to one that is not there")
    return _run(placement, np.zeros(count), unpack(data[1:], _CHANGE_PRIORS, count), earlier) if data[1:] else earlier
