"""From places and times to values in a map's own units, through one model or one for each key time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fasthp.kernels.operands import Directions
from fasthp.models.base import BaseModel
from fasthp.models.direct import DirectGrid
from fasthp.models.normalisation import Normalisation
from fasthp.models.pairs import Pair, project
from fasthp.ops.places import Where, directions, select
from fasthp.sphere.pixels import unit_vectors

Time = float | Tensor | None  # one for all places, or float64 [n]


class Key(NamedTuple):
    model: BaseModel
    normalisation: Normalisation

    def values(self, where: Where, time: Tensor | None = None, *, detail: bool = True) -> Tensor:
        return self.normalisation.undo(self.model.predict(where, time, detail=detail))


class Motion(NamedTuple):
    steps: Sequence[DirectGrid]  # how far things move from each key to the next, as a vector in space
    background: DirectGrid  # what stands still, in units of `common_scales`


def common_scales(keys: Sequence[Key]) -> list[float]:
    return [max(scales) or 1.0 for scales in zip(*(key.normalisation.scales for key in keys), strict=True)]


@dataclass(frozen=True)
class Predictor:
    keys: Sequence[Key]
    times: Sequence[float] = ()  # of the keys; for one timed model, the first and the last of its series
    motion: Motion | None = None  # with more than one key
    pairs: Sequence[Pair] = ()

    def values(self, where: Where, time: Time = None, *, detail: bool = True) -> Tensor:
        """Return [columns, n] in float64. Outside its times, a series keeps its first or last values."""
        outputs = self._outputs(where, time, detail)
        return project(self.pairs, outputs, directions(where)) if self.pairs else outputs

    def _outputs(self, where: Where, time: Time, detail: bool) -> Tensor:
        first = self.keys[0]
        if time is None or len(self.times) < 2:
            return first.values(where, detail=detail)
        if len(self.keys) > 1 and not isinstance(time, Tensor) and time in self.times:
            return self.keys[self.times.index(time)].values(where, detail=detail)
        knots = torch.tensor(self.times, dtype=torch.float64, device=first.model.device)
        time = torch.as_tensor(time, dtype=knots.dtype, device=knots.device).expand(where.size).clamp(*knots[[0, -1]])
        if len(self.keys) == 1:
            return first.values(where, scale_times(time, self.times))
        interval = torch.searchsorted(knots[1:-1], time.contiguous(), right=True)
        share, where = (time - knots[interval]) / knots.diff()[interval], directions(where)
        outputs = knots.new_empty((first.model.network.outputs, where.size))
        for index in interval.unique().tolist():
            inside = interval == index
            outputs[:, inside] = self._between(index, select(where, inside), share[inside], detail)
        return outputs

    def _between(self, index: int, points: Directions, share: Tensor, detail: bool) -> Tensor:
        """Blend the two keys' values where each place came from and where it is going."""
        assert self.motion is not None
        shift, background = self.motion.steps[index](points).double(), self.motion.background
        scales = shift.new_tensor(common_scales(self.keys))[:, None]
        ends = []
        for key, part in zip(self.keys[index : index + 2], (-share, 1 - share), strict=True):
            there = moved(points, part * shift)
            ends.append(key.values(there, detail=detail) - scales * background(there))
        return torch.lerp(ends[0], ends[1], share) + scales * background(points)


def scale_times(times: Tensor, span: Sequence[float]) -> Tensor:
    """Return times as a timed model reads them: from -1 to 1 over `span`."""
    return (2 * (times - span[0]) / (span[-1] - span[0]) - 1).float()


def moved(points: Directions, shift: Tensor) -> Directions:
    """Return the directions of the unit vectors plus `shift` [3, n]."""
    x, y, z = unit_vectors(*points).T + shift
    x = x.where((x != 0) | (y != 0), 1e-30)  # a pole has no slope in longitude
    return Directions(torch.atan2(torch.hypot(x, y), z), torch.atan2(y, x))
