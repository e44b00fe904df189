"""Pyramids of planes [planes, rows, columns]. The coarser level lies at a level's even rows and columns."""

import numpy as np

from fasthp.codec.arithmetic import Array, kernel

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
    return [level.swapaxes(0, axis) for axis in (1, 2) if level.shape[axis] > 1]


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


@kernel
def _fill_between(finer: Array) -> None:
    planes, rows, columns = finer.shape
    last_row, last_column = (rows - 1) // 2 * 2, (columns - 1) // 2 * 2
    for plane in range(planes):
        lines = finer[plane]
        for row in range(0, rows, 2):
            line = lines[row]
            for at in range(1, columns, 2):
                near = line[at - 1] + line[min(at + 1, last_column)]
                line[at] = 0.5625 * near - 0.0625 * (line[max(at - 3, 0)] + line[min(at + 3, last_column)])
        for row in range(1, rows, 2):
            line, above, below = lines[row], lines[row - 1], lines[min(row + 1, last_row)]
            higher, lower = lines[max(row - 3, 0)], lines[min(row + 3, last_row)]
            for at in range(columns):
                line[at] = 0.5625 * (above[at] + below[at]) - 0.0625 * (higher[at] + lower[at])


def interpolate(coarse: Array, shape: Shape) -> Array:
    """Return the finer level of `shape` by cubic interpolation."""
    finer = np.empty(shape)
    finer[COARSE] = coarse
    _fill_between(finer)
    return finer


def blur(values: Array) -> Array:
    """Average with the weights 1, 2, 1 in each direction."""
    padded = np.concatenate([values[:, :1], values, values[:, -1:]], 1)
    rows = padded[:, :-2] + padded[:, 2:] + 2 * values
    padded = np.concatenate([rows[..., :1], rows, rows[..., -1:]], 2)
    return (padded[..., :-2] + padded[..., 2:] + 2 * rows) / 16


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
