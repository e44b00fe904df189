"""Pyramids of planes [planes, rows, columns]. The coarser level lies at a level's even rows and columns."""

import numpy as np

from fasthp.codec.arithmetic import Array

# The Cohen-Daubechies-Feauveau 9/7 wavelet: its lifting steps, and the gain that makes it nearly orthonormal.
_LIFTS = (-1.586134342, -0.052980118, 0.882911076, 0.443506852)
_GAIN = 1.139764
COARSE = np.s_[:, ::2, ::2]
Shape = tuple[int, ...]


def level_shapes(shape: Shape) -> list[Shape]:
    """Return the levels' shapes, from the finest to the one of a single site a plane."""
    planes, rows, columns = shape
    return [shape] if rows == columns == 1 else [shape, *level_shapes((planes, (rows + 1) // 2, (columns + 1) // 2))]


def _add_neighbours(lines: Array, parity: int, factor: float) -> None:
    """Add the lines on both sides to those of one parity. The ends are mirrors."""
    target, source = lines[parity::2], lines[1 - parity :: 2]
    inner = target[1 - parity :][: len(source) - 1]
    inner += factor * (source[:-1] + source[1:])
    if parity == 0:
        target[0] += 2 * factor * source[0]
    if len(lines) % 2 != parity:
        target[-1] += 2 * factor * source[-1]


def _directions(level: Array) -> list[Array]:
    return [np.moveaxis(level, axis, 0) for axis in (1, 2) if level.shape[axis] > 1]


def analyse(values: Array) -> list[Array]:
    """Return the wavelet coefficients of each level, from the finest."""
    levels = [values.astype(np.float64)]
    for _ in level_shapes(values.shape)[1:]:
        for lines in _directions(levels[-1]):
            for number, factor in enumerate(_LIFTS):
                _add_neighbours(lines, 1 - number % 2, factor)
            lines[::2] *= _GAIN
            lines[1::2] /= _GAIN
        levels.append(levels[-1][COARSE].copy())
    return levels


def synthesise(level: Array) -> None:
    """Undo one level of `analyse` in place."""
    for lines in reversed(_directions(level)):
        lines[::2] /= _GAIN
        lines[1::2] *= _GAIN
        for number, factor in reversed(list(enumerate(_LIFTS))):
            _add_neighbours(lines, 1 - number % 2, -factor)


def interpolate(coarse: Array, shape: Shape) -> Array:
    """Return the finer level of `shape` by cubic interpolation."""
    for axis in (2, 1):
        lines = np.moveaxis(coarse, axis, 0)
        padded = np.concatenate([lines[:1], lines, lines[-1:], lines[-1:]])
        coarse = np.empty((*coarse.shape[:axis], shape[axis], *coarse.shape[axis + 1 :]))
        finer = np.moveaxis(coarse, axis, 0)
        finer[::2] = lines
        finer[1::2] = (0.5625 * (padded[1:-2] + padded[2:-1]) - 0.0625 * (padded[:-3] + padded[3:]))[: shape[axis] // 2]
    return coarse


def _bordered(values: Array) -> Array:
    return np.pad(values, ((0, 0), (1, 1), (1, 1)), "edge")


def blur(values: Array) -> Array:
    """Average with the weights 1, 2, 1 in each direction."""
    padded = _bordered(values)
    rows = padded[:, :-2] + padded[:, 2:] + 2 * padded[:, 1:-1]
    return (rows[:, :, :-2] + rows[:, :, 2:] + 2 * rows[:, :, 1:-1]) / 16


def coverage(valid: Array) -> list[Array]:
    """Return for each level, from the finest, the sites that are valid or next to such a site of the finer level."""
    levels = [valid]
    for shape in level_shapes(valid.shape)[1:]:
        levels.append(np.ones(shape, bool) if levels[-1].all() else blur(levels[-1].astype(np.float32))[COARSE] > 0)
    return levels


def fill_gaps(values: Array, valid: Array) -> Array:
    """Return float64 `values`, continued smoothly where they are not valid, so that gaps cost few bits."""
    filled = np.where(valid, values, 0).astype(np.float64)
    if valid.all() or values[0].size == 1:
        return filled
    share = blur(valid.astype(np.float64))[COARSE]
    guess = interpolate(fill_gaps(blur(filled)[COARSE] / np.maximum(share, 1e-9), share > 0), values.shape)
    for _ in range(4):
        guess = blur(np.where(valid, filled, guess))
    return np.where(valid, filled, guess)
