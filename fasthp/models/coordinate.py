"""A network that reads an encoding of the coordinates, in plain torch operations."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from fasthp.errors import require_choice, require_integer
from fasthp.kernels.operands import MAX_OUTPUTS, Directions
from fasthp.models import PRECISIONS
from fasthp.models.encodings import Encoding, Fourier, Harmonics, HashGrid, Plain, Positional, Siren, Wire
from fasthp.models.model import NetworkArchitecture, NetworkModel, Packing, Shapes, common_settings
from fasthp.models.quantised import LevelScales
from fasthp.ops.cpu.wide import apply_layers
from fasthp.ops.direct_grid import DirectGrid
from fasthp.ops.geometry import Points, directions
from fasthp.sphere.levels import Levels, count_cells, levels_from_json, levels_to_json

SINE_FREQUENCY = 30.0
GABOR_FREQUENCY, GABOR_SHARPNESS = 10.0, 5.0
MAX_COORDINATE_WIDTH = 1024
ENCODINGS: dict[str, type[Encoding]] = {
    kind.name: kind for kind in (HashGrid, Fourier, Positional, Harmonics, Siren, Wire, Plain)
}
LEARNED_SPREAD = 1e-4  # of an encoding's own starting values
VALUES_A_PIECE = {"cpu": 1 << 20, "cuda": 1 << 27}  # in the widest layer


class Activation(NamedTuple):
    apply: Callable[[Tensor], Tensor]
    first_bound: Callable[[int], float] = lambda inputs: math.sqrt(6 / inputs)  # of the first layer's weights
    bound: Callable[[int], float] = lambda inputs: math.sqrt(6 / inputs)
    periodic: bool = False  # then 16-bit products would scramble its phase


def _gabor(values: Tensor) -> Tensor:
    return (GABOR_FREQUENCY * values).cos() * (GABOR_SHARPNESS * values).square().clamp(max=50).neg().exp()


ACTIVATIONS = {
    "relu": Activation(torch.relu_),
    "gelu": Activation(functional.gelu),
    "silu": Activation(functional.silu),
    "tanh": Activation(torch.tanh),
    "sine": Activation(
        lambda values: (SINE_FREQUENCY * values).sin(),
        lambda inputs: 1 / inputs,
        lambda inputs: math.sqrt(6 / inputs) / SINE_FREQUENCY,
        periodic=True,
    ),
    "gabor": Activation(_gabor, lambda inputs: inputs**-0.5, lambda inputs: 0.5 * inputs**-0.5, periodic=True),
}


@dataclass(frozen=True, kw_only=True)
class CoordinateArchitecture(NetworkArchitecture):
    encoding: Encoding
    activation: str
    context: Levels | None = None  # one coarse grid, fitted first and added to the outputs

    precisions = PRECISIONS[:3]

    most_outputs = MAX_OUTPUTS

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integer("the width", self.width, 1, MAX_COORDINATE_WIDTH)
        require_choice("activation", self.activation, tuple(ACTIVATIONS))

    @property
    def name(self) -> str:
        return self.encoding.name

    @property
    def encoded(self) -> int:
        return self.encoding.size

    @property
    def widest(self) -> int:
        return max(self.network.inputs, self.width)

    @property
    def network_bytes(self) -> int:
        """Up to six float32 layers are alive while an activation is worked out, beside the hash grid's corners."""
        return 24 * self.widest + 512

    @property
    def shapes(self) -> Shapes:
        """The values that the encoding learns follow the layers, in `network`."""
        shapes: Shapes = {"network": (self.network.offsets[-1] + self.encoding.parameters,)}
        return shapes | ({"grid": (count_cells(self.context), self.outputs)} if self.context else {})

    @property
    def pyramids(self) -> dict[str, Levels]:
        return {"grid": self.context} if self.context else {}

    def packing(self, name: str, bits: int) -> Packing:
        return LevelScales(self.pyramids[name], self.outputs)

    def build(self, device: torch.device) -> "CoordinateModel":
        return CoordinateModel(self, device)

    def lines(self) -> list[str]:
        settings = ", ".join(f"{name} {value}" for name, value in asdict(self.encoding).items())
        layers = f"{self.depth} hidden layers of {self.width}, {self.activation}"
        return [
            f"encoding: {self.name}, {settings}",
            *([f"context grid: {self.context}"] if self.context else []),
            f"network: {layers}" + ", with the time as an input" * self.timed,
        ]

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"context": self.context and levels_to_json(self.context)}

    @staticmethod
    def from_json(name: str, record: dict[str, Any]) -> "CoordinateArchitecture":
        settings = {
            key: tuple(value) if isinstance(value, list) else value for key, value in record["encoding"].items()
        }
        context = None if record["context"] is None else levels_from_json(record["context"])
        encoding, activation = ENCODINGS[name](**settings), record["activation"]
        return CoordinateArchitecture(
            **common_settings(record), encoding=encoding, activation=activation, context=context
        )


class CoordinateModel(NetworkModel):
    architecture: CoordinateArchitecture

    def __init__(self, architecture: CoordinateArchitecture, device: torch.device) -> None:
        super().__init__(architecture, device)
        self.activation = ACTIVATIONS[architecture.activation]
        self.weights = torch.zeros(architecture.shapes["network"], dtype=torch.float32, device=device)
        self.context = DirectGrid(architecture.context, architecture.outputs, device) if architecture.context else None
        # Samples that pass through together. A large table's gradient is as costly as many samples.
        self.piece_size = max(VALUES_A_PIECE[device.type] // architecture.widest, len(self.weights) // 128)

    def tensors(self) -> dict[str, Tensor]:
        return {"network": self.weights} | ({"grid": self.context.table} if self.context else {})

    def randomise(self, seed: int) -> Self:
        generator = torch.Generator(self.device).manual_seed(seed)
        self.weights.uniform_(-LEARNED_SPREAD, LEARNED_SPREAD, generator=generator)
        first, *hidden, last = self.network.layers(self.weights)
        bounds = self.activation.first_bound(len(first) - 1), *[self.activation.bound(self.network.width)] * len(hidden)
        for layer, bound in zip([first, *hidden], bounds, strict=True):
            layer.uniform_(-bound, bound, generator=generator)
            if not self.activation.periodic:
                layer[-1] /= len(layer) ** 0.5
        last.zero_()
        return self

    def predict(self, points: Points, time: Tensor | None = None, *, detail: bool = True) -> Tensor:
        with torch.autocast(self.device.type, enabled=False):
            pieces = self.pieces(points, time)
            outputs = torch.cat([self.apply(self.weights, *piece, torch.float32) for piece in pieces], 1)
        return outputs + self.context(points) if self.context else outputs

    def pieces(self, points: Points, time: Tensor | None) -> list[tuple[Directions, Tensor | None]]:
        theta, phi = (angle.split(self.piece_size) for angle in directions(points))
        times = [None] * len(theta) if time is None else time.split(self.piece_size)
        return list(zip(map(Directions, theta, phi), times, strict=True))

    def apply(self, weights: Tensor, points: Directions, time: Tensor | None, dtype: torch.dtype) -> Tensor:
        """Return the network's own outputs [outputs, n], with its layers multiplied in `dtype`."""
        layers, learned = weights.split([self.network.offsets[-1], self.architecture.encoding.parameters])
        inputs = self.architecture.encoding(*points, learned)
        if time is not None:
            inputs = torch.cat([inputs, self.architecture.encode_time(time).T], 1)
        return apply_layers(self.network.layers(layers.to(dtype)), inputs.to(dtype), self.activation.apply).T.float()
