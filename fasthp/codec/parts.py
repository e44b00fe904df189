"""What is promised of a piece's values, and the parts that it is coded in so as to keep that promise."""

import math
from typing import NamedTuple

import numpy as np

from fasthp.codec.arithmetic import Array
from fasthp.codec.patches import cell_sides, local_spreads
from fasthp.codec.placement import Piece
from fasthp.codec.request import ABSOLUTE, LOCAL, LOCAL_SHARE, RELATIVE
from fasthp.codec.values import Cells, Restoration, storable
from fasthp.sphere.grids import TILE

_ROOM = 1 - 2**-10  # of a lattice's bound: the rest is for the rounding to the field's dtype
_WHOLE_FROM = 8  # a lattice with a step this large loses little by having a whole one


class Tuning(NamedTuple):
    tightening: int = 0
    pace: int = 5
    thinning: int = 4  # at most


class Search(NamedTuple):
    """A tuning that is found on the piece itself."""

    exhaustive: bool


class Lattice(NamedTuple):
    """Rounding to points that the bound alone fixes. It keeps values in order, and a second time changes nothing."""

    low: float
    high: float
    whole: bool


class Aim(NamedTuple):
    """A bound on every error, or else the step of a coding with the least squared error for its size."""

    bound: float | None = 0.0
    kind: str = ABSOLUTE
    step: float = 0.0  # with a bound of 0, that of a lattice which the values lie on
    tuning: Tuning | Search = Tuning()
    lattice: Lattice | None = None
    cells: Cells | None = None  # the local bounds, once they are known


Part = tuple[Piece, Aim]


def is_binary(values: Array) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def is_whole(values: Array) -> bool:
    """Floats too large to have a fraction do not count as whole numbers."""
    if values.dtype.kind != "f":
        return True
    if (values[:TILE] != np.rint(values[:TILE])).any():  # as most fields show at once
        return False
    small = np.abs(values[values != 0]) < 2.0 ** np.finfo(values.dtype).nmant
    return bool((values == np.rint(values)).all() and (small.any() or not len(small)))


def fades_to_zero(steps: Array) -> bool:
    """Whether values, in steps, are never negative and often next to nothing."""
    return len(steps) > 0 and bool(steps.min() >= 0 and (steps < 2**-10).mean() > 0.01)


def without_outliers(values: Array, among: Array, gap: float | None = None) -> Array:
    """Leave out an extreme that lies over `gap` from the rest, by default their range: it may mark missing values."""
    for highest in (True, False, True):  # each end may hide the other
        chosen = values if among.all() else values[among]
        if not len(chosen):
            break
        least, most = chosen.min(), chosen.max()
        extreme, opposite = (most, least) if highest else (least, most)
        following = (np.max if highest else np.min)(chosen, where=chosen != extreme, initial=opposite)
        distance, span = abs(float(extreme) - float(following)), abs(float(following) - float(opposite))
        if distance > (span if gap is None else gap):
            among = among & (values != extreme)
    return among


def allowed_errors(piece: Piece, aim: Aim) -> Array | float:
    if aim.cells is not None:
        return piece.placement.gather(aim.cells.planes(piece.placement.shape))
    if aim.bound and aim.kind == RELATIVE:
        return aim.bound * np.abs(piece.values.astype(np.float64))
    return math.inf if aim.bound is None else aim.bound


def beyond(piece: Piece, decoded: Array, aim: Aim) -> Array:
    """Return where the error is over the bound, or so near it that float32 might find it over. Zeros are exact."""
    high, low = np.maximum(decoded, piece.values), np.minimum(decoded, piece.values)
    bound = np.where(piece.values == 0, 0, allowed_errors(piece, aim))
    if piece.values.dtype.kind == "b":
        return piece.valid & (high != low)
    if piece.values.dtype.kind != "f":
        return piece.valid & (high.astype(np.uint64) - low.astype(np.uint64) > np.minimum(bound, 2.0**52))
    with np.errstate(over="ignore", invalid="ignore"):
        same = (high == low) | (np.isnan(decoded) & np.isnan(piece.values))
        return piece.valid & ~same & ~(high.astype(np.float64) - low < bound * (1 - 2**-23))


def in_steps(values: Array, step: float, logarithmic: bool) -> Array:
    """Return what a pyramid codes: the values, or under a relative bound the logarithms of their sizes."""
    with np.errstate(all="ignore"):
        wide = values.astype(np.float64)
        return (np.log2(np.abs(wide)) if logarithmic else wide) / step


def logarithmic_step(share: float) -> float:
    return 2 * math.log1p(share) / math.log(2)


def split(piece: Piece, aim: Aim) -> list[Part]:
    """Return parts that share out the valid pixels. Zeros and outliers are exact, and spill into no neighbour."""
    if aim.bound == 0 or not piece.valid.any():
        return [(piece, Aim(tuning=aim.tuning))]
    if aim.lattice is not None:
        piece, aim = _on_lattice(piece, aim, aim.lattice)
    values, zeros = piece.values, piece.valid & (piece.values == 0)
    ordinary = without_outliers(values, piece.valid & ~zeros)
    if zeros.any() and _drizzles(values[ordinary], aim):  # where that ends is noise, and costs more than the rain
        ordinary, zeros = ordinary | zeros, np.zeros_like(zeros)
    if aim.kind == LOCAL:
        bounds = np.minimum(LOCAL_SHARE * local_spreads(piece), aim.bound or 0)
        aim = aim._replace(cells=Cells(cell_sides(piece.placement), bounds))
    tight = ordinary & _has_no_room(piece._replace(valid=ordinary), aim)
    masks, ordinary = [zeros, piece.valid & ~zeros & ~ordinary, tight], ordinary & ~tight
    signs = [ordinary & (values < 0), ordinary & (values > 0)] if aim.kind == RELATIVE else [ordinary]
    parts = [*((mask, Aim()) for mask in masks), *((mask, aim) for mask in signs)]
    return [(piece._replace(valid=mask), own) for mask, own in parts if mask.any()]


def _drizzles(values: Array, aim: Aim) -> bool:
    """Whether values other than zero are positive, and often far below an absolute bound."""
    if not (aim.bound and aim.kind == ABSOLUTE and len(values)):
        return False
    steps = in_steps(values, 2 * aim.bound, False)
    return fades_to_zero(steps) or bool(steps.min() > 0 and (steps < 2**-4).mean() > 0.1)


def _has_no_room(piece: Piece, aim: Aim) -> Array | bool:
    """Return where a bound that varies allows hardly any value but the pixel's own."""
    if not aim.bound or aim.kind == ABSOLUTE:
        return False
    with np.errstate(over="ignore", invalid="ignore"):
        least = 1 if is_whole(piece.values[piece.valid]) else 2 * np.spacing(np.abs(piece.values))
    return allowed_errors(piece, aim) < least


def _on_lattice(piece: Piece, aim: Aim, lattice: Lattice) -> Part:
    """Return the rounded piece, which is then coded exactly."""
    values, relative = piece.values, aim.kind == RELATIVE
    bound = _ROOM * (aim.step / 2 if aim.bound is None else aim.bound)
    step = logarithmic_step(bound) if relative else min(2 * bound, 1e308)
    step = storable(float(math.floor(step)) if step >= _WHOLE_FROM else step)
    if not step or (lattice.whole and step < _WHOLE_FROM):
        return piece, Aim(tuning=aim.tuning)
    restoration = Restoration(step, lattice.low, lattice.high, logarithmic=relative)
    rounded = restoration.values(np.rint(in_steps(values, step, relative)), values.dtype, values < 0)
    rounded = np.where((values == 0) | beyond(piece, rounded, aim), values, rounded)
    return piece._replace(values=rounded), Aim(0.0, aim.kind, step, aim.tuning)
