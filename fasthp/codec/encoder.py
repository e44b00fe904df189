"""Choosing how to code one field's values in one piece."""

import math
from collections.abc import Callable
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from fasthp.codec.arithmetic import Array
from fasthp.codec.bits import encode_bits, encode_mask
from fasthp.codec.entropy import blank_tape, pack
from fasthp.codec.pieces import is_binary
from fasthp.codec.placement import Piece
from fasthp.codec.planes import Goal, Scheme, code_pyramid, targets_of
from fasthp.codec.pretrained import load_prior
from fasthp.codec.scan import ROUNDED, TRELLIS, WHOLE
from fasthp.codec.transforms import fill_gaps
from fasthp.codec.values import (
    BITS,
    CONSTANT,
    DEFLATED,
    MOST_PACE,
    CodedLevels,
    decode_piece,
    deflate,
    in_dtype,
    storable,
)

_FARTHEST = 2.0**38  # steps from zero: values beyond are stored exactly
_BYTE_WORTH = 0.96  # the squared error, in steps, that a smaller step would remove for one more byte
_TIGHTENINGS, _PACES = range(4), range(3, MOST_PACE + 1)


class Tuning(NamedTuple):
    tightening: int = 0
    pace: int = 5


class Aim(NamedTuple):
    """A bound on every error, or else the step of a coding with the least squared error for its size."""

    bound: float | None = 0.0
    step: float = 0.0
    tuning: Tuning | None = Tuning()  # None tries them all


class Trial(NamedTuple):
    cost: float  # in bytes, with the squared error counted in where there is no bound
    data: bytes


def encode_piece(piece: Piece, aim: Aim) -> tuple[bytes, bytes]:
    """Return the mask and the values. Under a bound, they are decoded as any reader will, and checked."""
    blobs = encode_mask(piece.placement, piece.valid), encode_values(piece, aim)
    if aim.bound is not None:
        _, values, valid = decode_piece(piece.placement, piece.values.dtype, *blobs)
        if (valid != piece.valid).any() or _beyond(piece, values, aim.bound).any():
            raise RuntimeError("the decoded values break the error bound: this is a bug in fasthp")
    return blobs


def encode_values(piece: Piece, aim: Aim) -> bytes:
    values = piece.values[piece.valid]
    if not len(values) or (values == values[0]).all() or np.isnan(values).all():
        value = values[:1] if len(values) else np.zeros(1, values.dtype)
        return bytes([CONSTANT]) + value.astype(value.dtype.newbyteorder("<")).tobytes()
    if aim.bound is not None and is_binary(values):
        return bytes([BITS]) + encode_bits(piece.placement, piece.valid & (piece.values == 1))
    tunings = [aim.tuning] if aim.tuning else map(Tuning._make, product(_TIGHTENINGS, _PACES))
    _, data = min(map(_trials(piece, aim), tunings))
    if not data or (aim.bound is not None and 8 * len(data) > values.nbytes):
        data = min(filter(None, [data, bytes([DEFLATED]) + deflate([values])]), key=len)
    return data


def tune(piece: Piece, aim: Aim) -> Tuning:
    """Change the pace and then the tightening for as long as that lowers the cost."""
    if not piece.valid.any():
        return Tuning()
    best, trial = Tuning(), _trials(piece, aim)
    for name, choices, change in (("pace", _PACES, 1), ("pace", _PACES, -1), ("tightening", _TIGHTENINGS, 1)):
        while (choice := getattr(best, name) + change) in choices:
            other = best._replace(**{name: choice})
            if trial(other).cost >= trial(best).cost:
                break
            best = other
    return best


def _beyond(piece: Piece, decoded: Array, bound: float) -> Array:
    """Return where the error is over the bound, or so near it that float32 might find it over."""
    high, low = np.maximum(decoded, piece.values), np.minimum(decoded, piece.values)
    if piece.values.dtype.kind == "b":
        return piece.valid & (high != low)
    if piece.values.dtype.kind != "f":
        return piece.valid & (high.astype(np.uint64) - low.astype(np.uint64) > min(bound, 2.0**52))
    with np.errstate(over="ignore", invalid="ignore"):
        same = (high == low) | (np.isnan(decoded) & np.isnan(piece.values))
        return piece.valid & ~same & ~(high.astype(np.float64) - low <= bound * (1 - 2**-23))


def _quantiser_and_step(values: Array, aim: Aim) -> tuple[int, float]:
    """Under a bound, the step leaves room for the rounding to the field's dtype."""
    if aim.bound is None:
        return TRELLIS, aim.step
    if aim.bound < (0.5 if values.dtype.kind == "f" else 1) and (values == np.rint(values)).all():
        return WHOLE, 1.0
    if values.dtype.kind != "f":
        return ROUNDED, 2 * math.floor(aim.bound) + 0.999
    sample = np.abs(values[:: 1 + len(values) // 100_003])
    large = float(np.quantile(np.where(np.isfinite(sample), sample, 0), 0.999, method="lower"))
    rounding = large * max(float(np.finfo(values.dtype).eps) / 2, 2**-49)
    return ROUNDED, 2 * max(aim.bound * (1 - 2**-22) - rounding, aim.bound / 2)


def _trials(piece: Piece, aim: Aim) -> Callable[[Tuning], Trial]:
    """Return a function that codes the piece as a pyramid. Its bytes are empty where exact values are sure to win."""
    placement, values, valid = piece
    quantiser, step = _quantiser_and_step(values[valid], aim)
    step = storable(min(step, 1e308))
    with np.errstate(all="ignore"):
        steps = values.astype(np.float64) / step
    near = valid & (np.abs(steps) < _FARTHEST)
    if not near.any() or (aim.bound is not None and 2 * near.sum() < valid.sum()):
        return lambda _: Trial(math.inf, b"")
    filled = fill_gaps(placement.spread(steps), placement.spread(near))
    targets = targets_of(np.rint(filled) if quantiser == WHOLE else filled, quantiser)
    prior, planes_valid, never_negative = load_prior(quantiser), placement.spread(valid), not (values[valid] < 0).any()
    latitudes = (placement.north, placement.south) if quantiser == TRELLIS else (0, 0)
    snaps = quantiser == ROUNDED and never_negative and bool((steps[near] < 2**-10).mean() > 0.01)

    @cache
    def run(scheme: Scheme) -> Trial:
        tape = blank_tape(filled.size)
        planes = code_pyramid(scheme, planes_valid, prior.predictors(), tape, Goal(targets, prior.prices))
        decoded = in_dtype(placement.gather(planes), step, values.dtype, never_negative)
        places = np.flatnonzero(valid & ~near if aim.bound is None else _beyond(piece, decoded, aim.bound))
        data = CodedLevels(scheme, step, never_negative, pack(tape, prior.tables), places, values[places]).to_bytes()
        if aim.bound is not None:
            return Trial(len(data), data)
        errors = (planes - filled) / scheme.steps(0, planes.shape[1])
        return Trial(len(data) + float(np.square(errors[planes_valid]).sum()) / _BYTE_WORTH, data)

    return lambda tuning: run(
        Scheme(quantiser, tuning.tightening * (quantiser != WHOLE), tuning.pace, *latitudes, snaps)
    )
