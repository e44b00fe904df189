"""Choosing how to code one field's values in one piece."""

import math
from bisect import bisect_left
from collections.abc import Callable
from functools import cache, partial
from itertools import product
from typing import NamedTuple

import numpy as np

from fasthp.codec.arithmetic import Array
from fasthp.codec.bits import encode_bits, encode_mask
from fasthp.codec.entropy import blank_tape, pack
from fasthp.codec.parts import (
    Aim,
    Search,
    Tuning,
    beyond,
    fades_to_zero,
    in_steps,
    is_binary,
    is_whole,
    logarithmic_step,
    split,
)
from fasthp.codec.placement import Piece, in_threads
from fasthp.codec.planes import Goal, Scheme, code_pyramid, targets_of
from fasthp.codec.references import ALONE, Earlier, Learner, Trace
from fasthp.codec.request import RELATIVE
from fasthp.codec.scan import ROUNDED, TRELLIS, WHOLE
from fasthp.codec.transforms import fill_gaps
from fasthp.codec.values import (
    BITS,
    CONSTANT,
    DEFLATED,
    MOST_HALVINGS,
    MOST_PACE,
    Cells,
    CodedLevels,
    Restoration,
    decode_piece,
    deflate,
    join_parts,
    step_scales,
    storable,
)

_FARTHEST = 2.0**38  # steps from zero: values beyond are stored exactly
_BYTE_WORTH = 0.96  # the squared error, in steps, that a smaller step would remove for one more byte
_TIGHTENINGS, _PACES = range(4), range(3, MOST_PACE + 1)
_THINNED_FROM = 0, 1 << 15, 1 << 17, 1 << 21  # past each count of pixels, learning may be thinned once more
_THINNING_LOSSES, _MOST_LOSS = {1: 0.0, 2: 0.6, 3: 1.0, 4: 1.5}, 0.019  # of size: their usual ratios, and the limit


class Trial(NamedTuple):
    cost: float  # in bytes, with the squared error counted in where there is no bound
    data: bytes
    thinning: int = 0


class Encoded(NamedTuple):
    mask: bytes
    values: bytes
    decoded: Array | None  # under a bound
    trace: Trace


def encode_piece(piece: Piece, aim: Aim, earlier: Earlier = ALONE) -> Encoded:
    """Under a bound, or if later pieces need it, it is decoded as any reader will. A bound is checked."""
    placement, parts = piece.placement, split(piece, aim)
    coded = [(encode_bits(placement, part.valid), encode_values(part, own)) for part, own in parts[:-1]]
    coded.append((b"", encode_values(*parts[-1], earlier)))
    blobs = encode_mask(placement, piece.valid, earlier.masks), join_parts(coded)
    if aim.bound is None and not earlier.needed:
        return Encoded(*blobs, None, Trace(piece.valid))
    (_, values, valid), trace = decode_piece(placement, piece.values.dtype, *blobs, earlier)
    if aim.bound is None:
        return Encoded(*blobs, None, trace)
    if (valid != piece.valid).any() or any(beyond(part, values, own).any() for part, own in [(piece, aim), *parts]):
        raise RuntimeError("the decoded values break the error bound: this is a bug in fasthp")
    return Encoded(*blobs, values, trace)


def encode_values(piece: Piece, aim: Aim, earlier: Earlier = ALONE) -> bytes:
    values = piece.values[piece.valid]
    if not len(values) or (values == values[0]).all() or np.isnan(values).all():
        value = values[:1] if len(values) else np.zeros(1, values.dtype)
        return bytes([CONSTANT]) + value.astype(value.dtype.newbyteorder("<")).tobytes()
    if aim.bound is not None and is_binary(values):
        return bytes([BITS]) + encode_bits(piece.placement, piece.valid & (piece.values == 1))
    trial = _trials(piece, aim, earlier)
    data = trial(aim.tuning if isinstance(aim.tuning, Tuning) else _search(trial, aim.tuning)).data
    if not data or (aim.bound is not None and 8 * len(data) > values.nbytes):
        data = min(filter(None, [data, bytes([DEFLATED]) + deflate([values])]), key=len)
    return data


def tune(piece: Piece, aim: Aim, *, paced: bool) -> Tuning:
    return _descend(_trials(*split(piece, aim)[-1]), paced=paced) if piece.valid.any() else Tuning()


def _search(trial: Callable[[Tuning], Trial], search: Search) -> Tuning:
    if search.exhaustive:
        return min(map(Tuning._make, product(_TIGHTENINGS, _PACES, [1])), key=trial)
    return _descend(trial, paced=True)


def _descend(trial: Callable[[Tuning], Trial], *, paced: bool) -> Tuning:
    """Change the pace, if it is to be `paced`, and then the tightening for as long as that lowers the cost.

    Learning is thinned as far as that costs little. It costs most where statistics change quickly across the map.
    """

    def along(best: Tuning, name: str, choices: range, change: int) -> Tuning:
        while (choice := getattr(best, name) + change) in choices:
            other = best._replace(**{name: choice})
            if trial(other).cost >= trial(best).cost:
                break
            best = other
        return best

    start = Tuning()
    paces = [Tuning(pace=start.pace + change) for change in (1, -1) if paced]
    first = [Tuning(thinning=1), start, Tuning(tightening=1), *paces]
    whole, thinned, *_ = in_threads(partial(trial, tuning) for tuning in first)  # `trial` remembers them
    best = along(start, "pace", _PACES, min(paces, key=trial).pace - start.pace) if paced else start
    best = along(best, "tightening", _TIGHTENINGS, 1)
    if thinned.thinning <= 1:
        return best
    loss = (thinned.cost / whole.cost - 1) / _THINNING_LOSSES[thinned.thinning]
    return best._replace(thinning=max(most for most, ratio in _THINNING_LOSSES.items() if ratio * loss <= _MOST_LOSS))


def _quantiser_and_steps(values: Array, aim: Aim, whole: bool) -> tuple[int, Array | float]:
    """Return one step, or one for each cell. Under a bound, it leaves room for the rounding to the field's dtype."""
    if aim.bound is None:
        return TRELLIS, aim.step
    if aim.bound == 0 and aim.step:
        return WHOLE, aim.step
    relative = aim.kind == RELATIVE
    if whole and aim.bound < 1 and not relative:
        return WHOLE, 1.0
    precision = max(float(np.finfo(values.dtype).eps) / 2, 2**-49) if values.dtype.kind == "f" else 0.0
    if relative:  # rounding to a whole number at most doubles an error
        return ROUNDED, logarithmic_step(max(aim.bound * (1 - 2**-20) - precision, 0) / (1 + whole))
    bounds = aim.bound if aim.cells is None else aim.cells.numbers
    if whole:
        return ROUNDED, 2 * np.floor(np.minimum(bounds, 2.0**52) * (1 - 2**-22 * bool(precision))) + 0.999
    sample = np.abs(values[:: 1 + len(values) // 100_003])
    rounding = precision * float(np.quantile(np.where(np.isfinite(sample), sample, 0), 0.999, method="lower"))
    return ROUNDED, 2 * np.minimum(np.maximum(bounds * (1 - 2**-22) - rounding, bounds / 2), 5e307)


def _halvings(cells: Cells, steps: Array, largest: float) -> Cells:
    """Round each cell's step down to a quarter of an octave. A cell with no step holds only exact values."""
    with np.errstate(divide="ignore"):
        halvings = np.ceil(4 * (np.log2(largest) - np.log2(steps))).clip(0, MOST_HALVINGS)
    return Cells(cells.sides, np.rint(fill_gaps(halvings, steps > 0)).clip(0, MOST_HALVINGS))


def _thinning(piece: Piece, aim: Aim, earlier: Earlier) -> int:
    """For a size, most time goes on the trellis. Linked planes have more to learn, so small ones are not thinned."""
    pixels, linked = np.count_nonzero(piece.valid), bool(earlier.traces)
    if aim.bound is None or (linked and pixels <= _THINNED_FROM[2]):
        return int(linked)
    return bisect_left(_THINNED_FROM, pixels)


def _trials(piece: Piece, aim: Aim, earlier: Earlier = ALONE) -> Callable[[Tuning], Trial]:
    """Return a function that codes the piece as a pyramid. Its bytes are empty where exact values are sure to win."""
    placement, values, valid = piece
    whole = is_whole(values[valid])
    quantiser, wanted = _quantiser_and_steps(values[valid], aim, whole)
    step = storable(min(float(np.max(wanted)), 1e308))
    local = aim.cells if quantiser == ROUNDED and step else None
    halvings = None if local is None else _halvings(local, np.asarray(wanted), step)
    scales, logarithmic = step_scales(halvings, placement.shape), aim.kind == RELATIVE
    steps = in_steps(values, step, logarithmic)
    near = valid & (np.abs(steps) < _FARTHEST * (1 if scales is None else placement.gather(scales)))
    if not near.any() or (aim.bound is not None and 2 * near.sum() < valid.sum()):
        return lambda _: Trial(math.inf, b"")
    filled = fill_gaps(placement.spread(steps), placement.spread(near))
    targets = targets_of(np.rint(filled) if quantiser == WHOLE else filled, quantiser)
    planes_valid = placement.spread(valid)
    # Within the values' own extremes is within any range that their meaning sets.
    restoration = Restoration(step, float(values[near].min()), float(values[near].max()), whole, logarithmic)
    latitudes = (placement.north, placement.south) if quantiser == TRELLIS else (0, 0)
    plain = quantiser == ROUNDED and scales is None and not logarithmic
    snaps, thinning = plain and fades_to_zero(steps[near]), _thinning(piece, aim, earlier)

    @cache
    def run(scheme: Scheme) -> Trial:
        tape, learner = blank_tape(filled.size), Learner(quantiser, earlier)
        planes = code_pyramid(scheme, planes_valid, learner, tape, Goal(targets, learner.prior.prices), scales)
        decoded = restoration.values(placement.gather(planes), values.dtype)
        places = np.flatnonzero(valid & ~near if aim.bound is None else beyond(piece, decoded, aim))
        data = CodedLevels(scheme, restoration, halvings, pack(tape, learner.tables), places, values[places]).to_bytes()
        if aim.bound is not None:
            return Trial(len(data), data, scheme.thinning)
        errors = (planes - filled) / scheme.steps(0, planes.shape[1])
        return Trial(len(data) + float(np.square(errors[planes_valid]).sum()) / _BYTE_WORTH, data)

    def trial(tuning: Tuning) -> Trial:
        tightening = tuning.tightening * (quantiser != WHOLE)
        return run(Scheme(quantiser, tightening, tuning.pace, *latitudes, snaps, min(thinning, tuning.thinning)))

    return trial
