"""The motion from one step of a series to the next: optical flow on the sphere, from blurred pictures to sharp.

The motion v, a vector in space, makes the first picture at x - v / 2 match the second at x + v / 2, and is smooth.
The pictures hold only the small scales that do not stand still: seasons, tides and mountains would mislead it.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from fasthp.ops.direct_grid import DirectGrid
from fasthp.ops.geometry import moved, pyramid_of
from fasthp.priors.smoothness import Smoother, conjugate_gradients
from fasthp.sphere.levels import Levels, one_level_of

MOST_CELLS = 1 << 16  # of the pictures that are matched
MOST_FIELDS = 8  # that are matched, from all over the list: neighbouring levels say the same
KEPT_BYTES = 1 << 26  # of pictures; those of a longer series are made twice
COARSENESS = 3  # of the motion's grid, beside the pictures'
LARGE_SCALES = 24  # this and the next are variances of blurs, in squared cells
BLURS = (8, 2, 0)
ROUNDS, STEPS = 3, 30  # at each blur; of the solver
STIFFNESS = 0.2
# Motion lasts, so a step's estimate gains from those of the steps beside it and of the whole series.
OWN_SHARE, BESIDE_SHARE, SERIES_SHARE = 0.7, 0.2, 0.13
# Patterns that only grow and fade give motions with little in common. Over this range of correlation between
# successive motions, they go from being ignored to being applied in full.
TRUST_RANGE = (0.25, 0.5)

Pictures = list[list[DirectGrid]]  # for each blur and field, the value and its three slopes


def motion_level(levels: Levels, most_cells: float = math.inf) -> Levels:
    pictures = picture_level(levels)
    return one_level_of(pictures, max(COARSENESS, math.sqrt(pictures.rings[0].cells / most_cells)))


def estimate_motion(
    levels: Levels, pattern: Callable[[int], Tensor], mean: Tensor, times: Sequence[float], steps: Sequence[DirectGrid]
) -> Tensor:
    """Set the motions between `steps`, which all fields share, and return how much of each `mean` stands still.

    `pattern` gives a step's fields [fields, cells] about their own means, on `picture_level(levels)`, as `mean` is.
    """
    matcher = _Matcher(levels, steps[0].levels, mean.device)
    standing = matcher.small_scales(mean)
    small = lru_cache(KEPT_BYTES // mean.nbytes)(lambda step: matcher.small_scales(pattern(step)))
    share = _standing_share(map(small, range(len(times))), standing)
    leading = slice(None, None, -(-len(mean) // MOST_FIELDS))
    moving = ((small(step) - share[:, None] * standing)[leading] for step in range(len(times)))
    for step, (before, after) in zip(steps, pairwise(map(matcher.pictures, moving)), strict=True):
        step.table.copy_(matcher.match(before, after).table)
    _pool_in_time(steps, times)
    return share


def picture_level(levels: Levels) -> Levels:
    return one_level_of(levels, max(levels.rings[-1].cells / MOST_CELLS, 1) ** 0.5)


def _standing_share(pictures: Iterable[Tensor], mean: Tensor) -> Tensor:
    """Return how much of each field's mean stands still, rather than being what chance leaves of moving things."""
    spreads = torch.stack([(picture - mean).square().sum(1) for picture in pictures])
    count = len(spreads)
    chance = spreads.mean(0) / (count - 1)
    return (1 - chance / mean.square().sum(1).clamp(min=1e-30)).clamp(0, 1) * max(1 - 2 / count, 0)


def _pool_in_time(steps: Sequence[DirectGrid], times: Sequence[float]) -> None:
    lengths = np.diff(times) / np.diff(times).mean()
    speeds = [step.table / length for step, length in zip(steps, lengths, strict=True)]
    usual = sum(speeds[1:], speeds[0]) / len(speeds)
    trust = float(np.interp(_persistence(speeds), TRUST_RANGE, (0, 1)))
    for index, (step, length) in enumerate(zip(steps, lengths, strict=True)):
        beside = (speeds[max(index - 1, 0)] + speeds[min(index + 1, len(steps) - 1)]) / 2
        step.table.copy_((OWN_SHARE * speeds[index] + BESIDE_SHARE * beside + SERIES_SHARE * usual) * length * trust)


def _persistence(speeds: Sequence[Tensor]) -> float:
    if len(speeds) == 1:
        return 1.0
    shared = torch.stack([(one * other).sum() for one, other in pairwise(speeds)]).mean()
    own = torch.stack([speed.square().sum() for speed in speeds]).mean()
    return float(shared) / (float(own) or 1.0)


class _Matcher:
    def __init__(self, levels: Levels, motion_level: Levels, device: torch.device) -> None:
        self.level, self._motion_level, self._device = picture_level(levels), motion_level, device
        self.cells = pyramid_of(self.level, device).centres(0, torch.arange(self.level.rings[0].cells, device=device))
        self._blurring = Smoother(self.level.rings[0], device)
        self._smoother = Smoother(self._motion_level.rings[0], device)
        self._unit = self.level.spacing  # of the motion, while it is solved for
        axes = torch.eye(3, dtype=torch.float64, device=device)[:, :, None] * (self._unit / 2)
        self._probes = [(moved(self.cells, axis), moved(self.cells, -axis)) for axis in axes]

    def small_scales(self, fields: Tensor) -> Tensor:
        return fields - self._blurred(fields, LARGE_SCALES)

    def pictures(self, fields: Tensor) -> Pictures:
        return [[self._with_slopes(field) for field in self._blurred(fields, blur)] for blur in BLURS]

    def match(self, before: Pictures, after: Pictures) -> DirectGrid:
        motion = DirectGrid(self._motion_level, 3, self._device)
        for firsts, seconds in zip(before, after, strict=True):
            for _ in range(ROUNDS):
                self._improve(motion, firsts, seconds)
        motion.table *= self._unit
        return motion

    def _improve(self, motion: DirectGrid, firsts: list[DirectGrid], seconds: list[DirectGrid]) -> None:
        """Take one Gauss-Newton step. Each cell of the motion's grid pools the pixels around it."""
        half = motion(self.cells).double() * (self._unit / 2)
        origins, goals = moved(self.cells, -half), moved(self.cells, half)
        terms = half.new_zeros((12, self.cells.size), dtype=torch.float32)
        for first, second in zip(firsts, seconds, strict=True):
            one, other = first(origins), second(goals)
            mismatch, slope = other[0] - one[0], (one[1:] + other[1:]) / 2
            # A mismatch that no motion explains gets little weight.
            weight = 1 / (slope.square().sum(0).mean() + mismatch.square()).clamp(min=1e-12)
            terms += (weight * slope * torch.cat([slope, mismatch[None]])[:, None]).flatten(0, 1)
        pooled = motion.spread(self.cells, terms).view(4, 3, -1) / (len(firsts) * COARSENESS**2)

        def roughness(vectors: Tensor) -> Tensor:
            return STIFFNESS * torch.stack([self._smoother.laplacian(row, 1e-3) for row in vectors])

        def curvature(flat: Tensor) -> Tensor:
            return ((pooled[:3] * flat.view(3, -1)).sum(1) + roughness(flat.view(3, -1))).flatten()

        current = motion.table.T.contiguous()
        residual = -(pooled[3] + roughness(current)).flatten()
        motion.table.copy_(conjugate_gradients(curvature, current.flatten(), residual, None, STEPS).view(3, -1).T)

    def _blurred(self, fields: Tensor, variance: int) -> Tensor:
        rows = list(fields)
        for _ in range(4 * variance):
            rows = [torch.add(row, self._blurring.laplacian(row), alpha=-1 / 8) for row in rows]
        return torch.stack(rows)

    def _with_slopes(self, values: Tensor) -> DirectGrid:
        plain, picture = DirectGrid(self.level, 1, self._device), DirectGrid(self.level, 4, self._device)
        plain.table[:, 0] = picture.table[:, 0] = values
        for axis, (ahead, behind) in enumerate(self._probes, 1):
            picture.table[:, axis] = (plain(ahead) - plain(behind))[0]
        return picture
