"""What every model offers, what describes its shape, and how models give values in a map's own units and times."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from fasthp.errors import require_choice, require_integer
from fasthp.io.source import MAX_COLUMNS
from fasthp.kernels.operands import Directions, Network
from fasthp.models import PRECISIONS
from fasthp.models.pairs import Pair, project
from fasthp.ops.backend import backend_for
from fasthp.ops.direct_grid import DirectGrid
from fasthp.ops.geometry import Points, directions, moved, runs_of_cells, select
from fasthp.sphere.levels import Levels

MAX_DEPTH = 16
TIME_WAVE_RATIO = 16  # between the frequencies of one wave of the time and the next
MAX_TIME_WAVES = 4
MOST_AVERAGED = 32  # keyframes, in a background that is not stored
STEPS_IN_16_BITS = 256  # the times from -1 to 1 that bfloat16 tells apart
BYTES_A_BATCH = 1_250_000_000  # of the buffers in which a model is read

Shapes = dict[str, tuple[int, ...]]  # of a model's tensors, by name
Tensors = dict[str, Tensor]
StoredForms = dict[str, tuple[tuple[int, ...], torch.dtype]]
Time = float | Tensor | None  # one for all points, or float64 [n]


class Packing(ABC):
    """How a file holds one tensor: in parts, whose names follow the tensor's own."""

    @property
    @abstractmethod
    def layout(self) -> StoredForms: ...

    @abstractmethod
    def pack(self, values: Tensor) -> Tensors: ...

    @abstractmethod
    def unpack(self, parts: Tensors, device: torch.device) -> Tensor: ...


@dataclass(frozen=True)
class Floats(Packing):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def layout(self) -> StoredForms:
        return {"": (self.shape, self.dtype)}

    def pack(self, values: Tensor) -> Tensors:
        return {"": values.to(self.dtype)}

    def unpack(self, parts: Tensors, device: torch.device) -> Tensor:
        return parts[""]


@dataclass(frozen=True, kw_only=True)
class Architecture(ABC):
    """The shape of a model."""

    outputs: int
    timed: bool = False  # whether the time is an input

    precisions: ClassVar[Sequence[str]] = PRECISIONS
    most_outputs: ClassVar[int] = 2 * MAX_COLUMNS  # an angle takes two
    stores_background: ClassVar[bool] = True  # of a series; otherwise it is worked out again from the keyframes

    def __post_init__(self) -> None:
        require_integer("the number of fields", self.outputs, 1, self.most_outputs)

    @property
    @abstractmethod
    def name(self) -> str:
        """As `--model` gives it."""

    @property
    @abstractmethod
    def shapes(self) -> Shapes: ...

    @property
    @abstractmethod
    def pyramids(self) -> dict[str, Levels]:
        """The levels of those tensors that are grids."""

    @abstractmethod
    def build(self, device: torch.device) -> "Model": ...

    @abstractmethod
    def lines(self) -> list[str]: ...

    @abstractmethod
    def to_json(self) -> dict[str, Any]: ...

    @abstractmethod
    def packing(self, name: str, bits: int) -> Packing:
        """Return how the grid of this name is stored as whole numbers."""

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def most_motion_cells(self) -> float:
        """Of the grid on which a series keeps the motion from one step to the next."""
        return math.inf

    @property
    def bytes_a_point(self) -> int:
        """While it is read on a GPU: the coordinates, and the outputs on their way to the map's unit."""
        return 48 + 32 * self.outputs

    def batch_size(self, device: torch.device) -> int:
        """Return how many points to read at a time: a power of two."""
        fitting = 1 << (BYTES_A_BATCH // self.bytes_a_point).bit_length() - 1
        return min(backend_for(device).batch_size, fitting)

    def packings(self, precision: str) -> dict[str, Packing]:
        """Return how each tensor is stored. Beside grids of whole numbers, a network is float16."""
        require_choice("precision for this model", precision, self.precisions)
        dtype = torch.float32 if precision == "float32" else torch.float16
        packings: dict[str, Packing] = {name: Floats(shape, dtype) for name, shape in self.shapes.items()}
        grids = self.pyramids if precision.startswith("int") else ()
        return packings | {name: self.packing(name, int(precision.removeprefix("int"))) for name in grids}

    def layout(self, precision: str) -> StoredForms:
        """Return the shape and the type of each tensor in a file."""
        return {
            name + part: form
            for name, packing in self.packings(precision).items()
            for part, form in packing.layout.items()
        }

    def stored_bytes(self, precision: str) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.layout(precision).values())


@dataclass(frozen=True, kw_only=True)
class NetworkArchitecture(Architecture):
    """An encoding of the place, and a network that decodes it."""

    width: int
    depth: int
    time_waves: int = 0  # pairs of sines and cosines of the time, which follow it

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integer("the depth", self.depth, 1, MAX_DEPTH)
        require_integer("the number of waves of the time", self.time_waves, 0, MAX_TIME_WAVES * self.timed)

    @property
    @abstractmethod
    def encoded(self) -> int:
        """How many of the network's inputs come from the place."""

    @property
    def network(self) -> Network:
        return Network(self.encoded + self.timed + 2 * self.time_waves, self.width, self.depth, self.outputs)

    @property
    def network_bytes(self) -> int:
        """For each point in the kernels, in float16. A wide network also holds one layer's input and output."""
        inputs, width = self.network.inputs, 1 << (self.width - 1).bit_length()
        return 2 * inputs if self.network.narrow else 2 * (3 * inputs + 2 * width)

    @property
    def bytes_a_point(self) -> int:
        return super().bytes_a_point + self.network_bytes

    def encode_time(self, time: Tensor) -> Tensor:
        """Return the network's last inputs [k, n], for `time` [n] from -1 to 1."""
        phases = [math.pi * TIME_WAVE_RATIO**wave * time.double() for wave in range(1, self.time_waves + 1)]
        return torch.stack([time, *(part.float() for phase in phases for part in (phase.sin(), phase.cos()))])


class Model(ABC):
    """Its tensors keep their shapes, and their place in memory, for as long as it lives."""

    def __init__(self, architecture: Architecture, device: torch.device) -> None:
        self.architecture, self.device, self.outputs = architecture, device, architecture.outputs
        self.backend, self.batch_size = backend_for(device), architecture.batch_size(device)
        self.packed: Tensors | None = None  # once it is rounded: as its file holds it

    @abstractmethod
    def tensors(self) -> Tensors:
        """Return the model's own tensors, with the names and shapes that its architecture gives."""

    @abstractmethod
    def predict(self, points: Points, time: Tensor | None = None, *, detail: bool = True) -> Tensor:
        """Return [outputs, n] in float32, differentiably if directions ask for it.

        A timed model takes `time` [n], from -1 to 1. Without `detail`, an upsampled model leaves out its finest grid.
        """

    def randomise(self, seed: int) -> Self:
        """Give it the values that a fit starts from."""
        return self

    def cell_values(self, levels: Levels | None = None) -> Tensor:
        """Return the outputs [outputs, cells] at the finest cells of `levels`, by default those of its own grid."""
        levels = self.architecture.pyramids["grid"] if levels is None else levels
        values = torch.empty((self.outputs, levels.rings[-1].cells), dtype=torch.float32, device=self.device)
        runs = runs_of_cells(levels, self.batch_size, self.device)
        for out, cells in zip(values.split(self.batch_size, 1), runs, strict=True):
            out.copy_(self.predict(cells, detail=False)[:, : out.shape[1]])
        return values

    def load(self, tensors: Mapping[str, Tensor]) -> Self:
        for name, tensor in self.tensors().items():
            tensor.copy_(tensors[name])
        self.packed = None
        return self

    def loaded(self) -> "Model":
        """Return it in memory, if it stands in for one in a file."""
        return self

    def copy(self) -> "Model":
        return self.architecture.build(self.device).load(self.tensors())

    def pack(self, precision: str) -> Tensors:
        """Return the tensors of its file."""
        if self.packed is not None:
            return dict(self.packed)
        tensors, packings = self.tensors(), self.architecture.packings(precision)
        return {name + part: stored for name in tensors for part, stored in packings[name].pack(tensors[name]).items()}

    def unpack(self, packed: Mapping[str, Tensor], precision: str) -> Self:
        """Take the values of a file's tensors."""
        packings = self.architecture.packings(precision).items()
        self.load(
            {
                name: packing.unpack({part: packed[name + part] for part in packing.layout}, self.device)
                for name, packing in packings
            }
        )
        self.packed = None if precision == "float32" else dict(packed)
        return self


class NetworkModel(Model):
    weights: Tensor  # laid out as `network` says

    def __init__(self, architecture: NetworkArchitecture, device: torch.device) -> None:
        super().__init__(architecture, device)
        self.network = architecture.network


@dataclass(frozen=True)
class Normalisation:
    """A value is `mean + scale * output`, for each column. A constant column has a scale of 0."""

    means: tuple[float, ...]
    scales: tuple[float, ...]

    def apply(self, values: Tensor) -> None:
        """Normalise `values` [columns, ...] in place, through float64, which holds any unit."""
        for column, mean, scale in zip(values, self.means, self.scales, strict=True):
            column.copy_(column.double().sub_(mean).div_(scale or 1.0))

    def undo(self, outputs: Tensor) -> Tensor:
        """Return `outputs` [columns, n] in the map's unit, as float64."""
        if (device := outputs.device) not in self._on_devices:
            both = torch.tensor([self.means, self.scales], dtype=torch.float64, device=device)
            self._on_devices[device] = both[:, :, None].unbind()
        means, scales = self._on_devices[device]
        return torch.addcmul(means, outputs.double(), scales)

    @cached_property
    def _on_devices(self) -> dict[torch.device, Sequence[Tensor]]:
        return {}


def time_waves_for(times: Sequence[float]) -> int:
    """Return how many waves let a network that multiplies in 16 bits tell each of these times from the next."""
    steps = (times[-1] - times[0]) / min(later - earlier for earlier, later in pairwise(times))
    return min(max(math.ceil(math.log(steps / STEPS_IN_16_BITS, TIME_WAVE_RATIO)), 0), MAX_TIME_WAVES)


def common_settings(record: dict[str, Any]) -> dict[str, Any]:
    """Return what every architecture takes from its record in a model file."""
    sizes = {name: record[name] for name in ("width", "depth", "outputs")}
    return sizes | {"timed": bool(record.get("timed")), "time_waves": record.get("time_waves", 0)}


class Keyframe(NamedTuple):
    model: Model
    normalisation: Normalisation

    def values(self, points: Points, time: Tensor | None = None, *, detail: bool = True) -> Tensor:
        return self.normalisation.undo(self.model.predict(points, time, detail=detail))

    def pattern(self, levels: Levels, scales: Sequence[float]) -> Tensor:
        """Return its values [outputs, cells], less their offset, in units of `scales`."""
        values = self.model.cell_values(levels)
        ratios = [own / scale for own, scale in zip(self.normalisation.scales, scales, strict=True)]
        return values * values.new_tensor(ratios)[:, None]


class Motion(NamedTuple):
    steps: Sequence[DirectGrid]  # how far things move from each keyframe to the next, as a vector in space
    background: DirectGrid  # what stands still, in units of `common_scales`
    standing: Tensor | None = None  # [outputs]: its share of the keyframes' mean


def add_mean_pattern(background: DirectGrid, keyframes: Sequence[Keyframe], tick: Callable[[], None]) -> None:
    shape, scales = keyframes[0].model.architecture, common_scales(keyframes)
    averaged = keyframes if shape.stores_background else keyframes[:: math.ceil(len(keyframes) / MOST_AVERAGED)]
    for keyframe in averaged:
        tick()
        background.table += keyframe.pattern(shape.pyramids["grid"], scales).T / len(averaged)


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

    @cached_property
    def _common_scales(self) -> list[float]:
        return common_scales(self.keyframes)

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
        scales = shift.new_tensor(self._common_scales)[:, None]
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
