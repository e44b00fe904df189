"""The shape of a curvilinear grid: its nodes as unit vectors, continued a little past its edges and into its holes."""

import math
from functools import cached_property

import numpy as np

from fasthp.errors import InputError

PAD = 2  # nodes beyond each edge, as a cubic needs
SAME_PLACE = 1e-10  # radians
MOST_REPEATED = 6  # columns at the end of a row that go round a second time
_SIDES = np.array([[0, 1], [1, 0], [0, -1], [-1, 0]])


class Mesh:
    """Arrays are [rows, columns], and `nodes` is [rows + 2 PAD, columns + 2 PAD, 3], finite everywhere."""

    def __init__(self, lats: np.ndarray, lons: np.ndarray) -> None:
        from scipy.ndimage import binary_erosion

        lat, lon = (np.radians(degrees, dtype=np.float64) for degrees in (lats, lons))
        vectors = np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], -1)
        down, across = (_repeats(vectors, axis) for axis in (0, 1))
        # Ocean models give one made-up place to the whole of a block that they leave out.
        self.placed = np.isfinite(lat + lon) & ~(down & across)
        vectors[~self.placed] = np.nan
        self.period = _period(vectors)
        count = lats.shape[1]
        self.first = (count - self.period) // 2 if self.period else 0  # the first column that is no repeat
        columns = np.arange(-PAD, count + PAD)
        if self.period:
            vectors = vectors[:, self.first + (columns - self.first) % self.period]
        padding = (PAD, PAD), (0, 0) if self.period else (PAD, PAD), (0, 0)
        nodes = np.pad(vectors, padding, constant_values=np.nan)
        self.rim = self.placed & ~binary_erosion(~np.isnan(nodes[..., 0]))[PAD:-PAD, PAD:-PAD]
        self.longest_step = max(np.nan_to_num(_steps(nodes, axis)).max() for axis in (0, 1))
        self.nodes = _continued(nodes)
        once = (columns[PAD:-PAD] >= self.first) & (columns[PAD:-PAD] < self.first + (self.period or count))
        self.distinct = self.placed & once & ~(down | across)  # a row at a pole has no such node
        if not (self.distinct.any() and self.areas[self.placed].any()):
            raise InputError("the grid's latitudes and longitudes span no area: check its coordinates")

    def agrees_with(self, other: "Mesh", slack: float) -> bool:
        """Whether a mesh of the same shape has each node within `slack` radians."""
        apart = np.abs(self.nodes - other.nodes)[PAD:-PAD, PAD:-PAD][self.placed]
        return np.array_equal(self.placed, other.placed) and bool(apart.max() < slack)

    @cached_property
    def window(self) -> tuple[float, float, float, float]:
        """West, east, south and north in degrees, around the corners of all cells."""
        around = self.nodes[PAD - 1 : 1 - PAD, PAD - 1 : 1 - PAD]
        corners = around[1:, 1:] + around[1:, :-1] + around[:-1, 1:] + around[:-1, :-1]
        sides = slice(1, None), slice(-1)
        x, y, z = np.stack([corners[rows, columns][self.placed] for rows in sides for columns in sides]).T
        lats, phi = np.degrees(np.arctan2(z, np.hypot(x, y))), np.arctan2(y, x)
        # A cell at a pole spans about half a turn or more, or a quarter if a corner of it is the pole.
        spans = np.ptp((phi - phi[:, :1] + math.pi) % (2 * math.pi), axis=1)
        polar = lats[spans > 1.5, 0]
        south, north = -90 if (polar < -45).any() else lats.min(), 90 if (polar > 45).any() else lats.max()
        west, width = longitude_span(phi.ravel())
        if self.period or 2 * math.pi * (1 - width) <= spans.max():
            west, width = 0, 1
        west -= west + width > 1 or west >= 0.5
        return 360 * west, 360 * (west + width), float(south), float(north)

    @cached_property
    def areas(self) -> np.ndarray:
        """In steradians."""
        around = self.nodes[PAD - 1 : 1 - PAD, PAD - 1 : 1 - PAD]
        down, across = around[2:, 1:-1] - around[:-2, 1:-1], around[1:-1, 2:] - around[1:-1, :-2]
        return np.linalg.norm(np.cross(down, across), axis=-1) / 4


def longitude_span(phi: np.ndarray) -> tuple[float, float]:
    """Return the start and the length, in turns, of the shortest arc that holds all the longitudes."""
    turns = np.unique(phi / (2 * math.pi) % 1)
    gaps = np.diff(turns, append=turns[0] + 1)
    return float(turns[(gaps.argmax() + 1) % len(turns)]), float(1 - gaps.max())


def _steps(vectors: np.ndarray, axis: int) -> np.ndarray:
    return np.linalg.norm(np.diff(vectors, axis=axis), axis=-1)


def _repeats(vectors: np.ndarray, axis: int) -> np.ndarray:
    """Return which nodes lie where a neighbour along this axis does."""
    same = np.moveaxis(_steps(vectors, axis) < SAME_PLACE, axis, 0)
    return np.moveaxis(np.pad(same, ((1, 0), (0, 0))) | np.pad(same, ((0, 1), (0, 0))), 0, axis)


def _period(vectors: np.ndarray) -> int | None:
    """Return the columns after which the rows close on themselves, if they do."""
    count = vectors.shape[1]
    step = np.linalg.norm(vectors[:, 1] - vectors[:, 0], axis=-1)
    for period in range(count, max(count - MOST_REPEATED, 4) - 1, -1):
        # The step that closes a row is about as long as the next, and goes the same way.
        closing = vectors[:, 0] - vectors[:, period - 1]
        turn = np.linalg.norm(closing - (vectors[:, 1] - vectors[:, 0]), axis=-1)
        counted = np.isfinite(turn) & (step > SAME_PLACE)
        usual = np.abs(np.linalg.norm(closing, axis=-1) - step) < 0.3 * step
        if counted.any() and (usual & (turn < 1.5 * step))[counted].mean() > 0.8:
            return period
    return None


def _continued(nodes: np.ndarray) -> np.ndarray:
    """Extrapolate along rows and columns. Farther out, a node takes the place of the nearest that has one."""
    from scipy.ndimage import binary_dilation, distance_transform_edt

    for _ in range(2 * PAD):
        known = ~np.isnan(nodes[..., 0])
        front = np.argwhere(binary_dilation(known) & ~known)
        lines = front[:, None] + np.arange(1, 4)[:, None, None, None] * _SIDES  # [distance, front, side, 2]
        inside = ((lines >= 0) & (lines < known.shape)).all(-1, keepdims=True)
        first, second, third = np.where(inside, nodes[*np.moveaxis(lines * inside, -1, 0)], np.nan)
        for guesses in first, 2 * first - second, 3 * (first - second) + third:
            sums = np.nansum(guesses, 1)
            lengths = np.linalg.norm(sums, axis=-1, keepdims=True)
            some = lengths[:, 0] > 0
            nodes[*front[some].T] = sums[some] / lengths[some]
    if (unknown := np.isnan(nodes[..., 0])).any():
        return nodes[*distance_transform_edt(unknown, return_distances=False, return_indices=True)]
    return nodes
