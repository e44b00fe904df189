"""From points and times to values in a map's own units, through one model or one for each step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fasthp.kernels.operands import Directions
from fasthp.models.model import Model, Normalisation
from fasthp.models.pairs import Pair, project
from fasthp.ops.direct_grid import DirectGrid
from fasthp.ops.geometry import Points, directions, moved, select

Time = float | Tensor | None  # one for all points, or float64 [n]


class Keyframe(NamedTuple):
    model: Model
    normalisation: Normalisation

    def values(self, points: Points, time: Tensor | None = None, *, detail: bool = True) -> Tensor:
        return self.normalisation.undo(self.model.predict(points, time, detail=detail))


class Motion(NamedTuple):
    steps: Sequence[DirectGrid]  # how far things move from each keyframe to the next, as a vector in space
    background: DirectGrid  # what stands still, in units of `common_scales`


def common_scales(keyframes: Sequence[Keyframe]) -> list[float]:
    return [
        max(scales) or 1.0 for scales in zip(*(keyframe.normalisation.scales for keyframe in keyframes), strict=True)
    ]


@dataclass(frozen=True)
class Predictor:
    keyframes: Sequence[Keyframe]
    times: Sequence[float] = ()  # of the keyframes; for one timed model, the first and the last of its series
    motion: Motion | None = None  # with more than one keyframe
    pairs: Sequence[Pair] = ()
    still: Sequence[int] = ()  # the outputs that follow no motion, but a straight line in time

    def values(self, points: Points, time: Time = None, *, detail: bool = True) -> Tensor:
        """Return [columns, n] in float64. Outside its times, a series keeps its first or last values."""
        outputs = self._outputs(points, time, detail)
        return project(self.pairs, outputs, directions(points)) if self.pairs else outputs

    def _outputs(self, points: Points, time: Time, detail: bool) -> Tensor:
        first = self.keyframes[0]
        if time is None or len(self.times) < 2:
            return first.values(points, detail=detail)
        if len(self.keyframes) > 1 and not isinstance(time, Tensor) and time in self.times:
            return self.keyframes[self.times.index(time)].values(points, detail=detail)
        knots = torch.tensor(self.times, dtype=torch.float64, device=first.model.device)
        time = torch.as_tensor(time, dtype=knots.dtype, device=knots.device).expand(points.size).clamp(*knots[[0, -1]])
        if len(self.keyframes) == 1:
            return first.values(points, scale_times(time, self.times))
        interval = torch.searchsorted(knots[1:-1], time.contiguous(), right=True)
        share, points = (time - knots[interval]) / knots.diff()[interval], directions(points)
        outputs = knots.new_empty((first.model.outputs, points.size))
        for index in interval.unique().tolist():
            inside = interval == index
            outputs[:, inside] = self._between(index, select(points, inside), share[inside], detail)
        return outputs

    def _between(self, index: int, points: Directions, share: Tensor, detail: bool) -> Tensor:
        """Blend the two keyframes' values where each place came from and where it is going."""
        assert self.motion is not None
        shift, background = self.motion.steps[index](points).double(), self.motion.background
        scales = shift.new_tensor(common_scales(self.keyframes))[:, None]
        ends = []
        for keyframe, part in zip(self.keyframes[index : index + 2], (-share, 1 - share), strict=True):
            there = moved(points, part * shift)
            ends.append(keyframe.values(there, detail=detail) - scales * background(there))
        values = torch.lerp(ends[0], ends[1], share) + scales * background(points)
        if not self.still:
            return values
        before, after = (keyframe.values(points, detail=detail) for keyframe in self.keyframes[index : index + 2])
        straight = torch.lerp(before, after, share)
        return torch.stack([(straight if output in self.still else values)[output] for output in range(len(values))])


def scale_times(times: Tensor, span: Sequence[float]) -> Tensor:
    """Return times as a timed model reads them: from -1 to 1 over `span`."""
    return (2 * (times - span[0]) / (span[-1] - span[0]) - 1).float()
