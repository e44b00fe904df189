"""Coding masks and other planes of bits, each under the statistics of its six coded neighbours."""

import numpy as np

from fasthp.codec.arithmetic import Array, kernel
from fasthp.codec.entropy import blank_tape, pack, unpack
from fasthp.codec.placement import Placement
from fasthp.codec.scan import Tape, exchange

_PRIORS = np.tile([2.0, 1.0], (64, 1))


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


def _run(placement: Placement, bits: Array, tape: Tape) -> Array:
    padded = np.pad(placement.spread(bits.astype(np.uint8)), ((0, 0), (2, 0), (2, 1)))
    _code_bits(padded, placement.spread(np.ones(len(bits), bool)), tape)
    return padded[:, 2:, 2:-1]


def encode_bits(placement: Placement, bits: Array) -> bytes:
    tape = blank_tape(len(bits))
    _run(placement, bits, tape)
    return pack(tape, _PRIORS)


def decode_bits(placement: Placement, data: bytes) -> Array:
    count = len(placement.places)
    return placement.gather(_run(placement, np.zeros(count), unpack(data, _PRIORS, count))).astype(bool)


def encode_mask(placement: Placement, valid: Array) -> bytes:
    return b"" if valid.all() else encode_bits(placement, valid)


def decode_mask(placement: Placement, data: bytes) -> Array:
    return decode_bits(placement, data) if data else np.ones(len(placement.places), bool)
