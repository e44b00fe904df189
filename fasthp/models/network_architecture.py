"""The shape of a coordinate network, and its place in the model file's record."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from fasthp.errors import require_choice, require_integer
from fasthp.kernels.operands import MAX_OUTPUTS, Network
from fasthp.models.architecture import MAX_DEPTH, Architecture, Shapes, cells, levels_from_json, levels_to_json
from fasthp.models.networks.activations import ACTIVATIONS
from fasthp.models.networks.encoding import Encoding
from fasthp.models.networks.fourier import Fourier
from fasthp.models.networks.harmonics import Harmonics
from fasthp.models.networks.hashgrid import HashGrid
from fasthp.models.networks.plain import Plain, Siren, Wire
from fasthp.models.networks.positional import Positional
from fasthp.sphere.levels import Levels

MAX_WIDTH = 1024
ENCODINGS: dict[str, type[Encoding]] = {
    kind.name: kind for kind in (HashGrid, Fourier, Positional, Harmonics, Siren, Wire, Plain)
}


@dataclass(frozen=True)
class NetworkArchitecture:
    encoding: Encoding
    width: int
    depth: int
    activation: str
    outputs: int
    timed: bool = False  # whether the time is a last input of the network
    context: Levels | None = None  # one coarse grid, fitted first and added to the outputs

    skip = False

    def __post_init__(self) -> None:
        require_integer("the number of fields", self.outputs, 1, MAX_OUTPUTS)
        require_integer("the width", self.width, 1, MAX_WIDTH)
        require_integer("the depth", self.depth, 1, MAX_DEPTH)
        require_choice("activation", self.activation, tuple(ACTIVATIONS))

    @property
    def name(self) -> str:
        return self.encoding.name

    @property
    def network(self) -> Network:
        return Network(self.encoding.size + self.timed, self.width, self.depth, self.outputs)

    @property
    def shapes(self) -> Shapes:
        """The values that the encoding learns follow the layers, in `network`."""
        shapes: Shapes = {"network": (self.network.offsets[-1] + self.encoding.parameters,)}
        return shapes | ({"grid": (cells(self.context), self.outputs)} if self.context else {})

    @property
    def pyramids(self) -> dict[str, Levels]:
        return {"grid": self.context} if self.context else {}

    def lines(self) -> list[str]:
        settings = ", ".join(f"{name} {value}" for name, value in asdict(self.encoding).items())
        layers = f"{self.depth} hidden layers of {self.width}, {self.activation}"
        return [
            f"encoding: {self.name}, {settings}",
            *([f"context grid: {str(self.context).rpartition(' to ')[2]}"] if self.context else []),
            f"network: {layers}" + ", with the time as an input" * self.timed,
        ]

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"context": self.context and levels_to_json(self.context)}

    @staticmethod
    def from_json(name: str, record: dict[str, Any]) -> "NetworkArchitecture":
        settings = {
            key: tuple(value) if isinstance(value, list) else value for key, value in record["encoding"].items()
        }
        context = None if record["context"] is None else levels_from_json(record["context"])
        parsed: dict[str, Any] = {
            "encoding": ENCODINGS[name](**settings),
            "context": context,
            "timed": bool(record["timed"]),
        }
        return NetworkArchitecture(**record | parsed)


AnyArchitecture = Architecture | NetworkArchitecture


def count_parameters(architecture: AnyArchitecture) -> int:
    return sum(map(math.prod, architecture.shapes.values()))
