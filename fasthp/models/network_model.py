"""A coordinate network, in plain torch operations."""

from typing import Self

import torch
from torch import Tensor

from fasthp.kernels.operands import Directions
from fasthp.models.architecture import Architecture
from fasthp.models.base import BaseModel
from fasthp.models.direct import DirectGrid
from fasthp.models.model import Model
from fasthp.models.network_architecture import AnyArchitecture, NetworkArchitecture
from fasthp.models.networks.activations import ACTIVATIONS
from fasthp.ops.cpu.wide import apply_layers
from fasthp.ops.places import Where, directions

LEARNED_SPREAD = 1e-4  # of an encoding's own starting values
VALUES_A_PIECE = {"cpu": 1 << 20, "cuda": 1 << 27}  # in the widest layer


class NetworkModel(BaseModel):
    architecture: NetworkArchitecture

    def __init__(self, architecture: NetworkArchitecture, device: torch.device) -> None:
        super().__init__(architecture, device)
        self.activation = ACTIVATIONS[architecture.activation]
        self.weights = torch.zeros(architecture.shapes["network"], dtype=torch.float32, device=device)
        self.context = DirectGrid(architecture.context, architecture.outputs, device) if architecture.context else None
        # Samples that pass through together. A large table's gradient is as costly as many samples.
        widest = max(self.network.inputs, self.network.width)
        self.piece_size = max(VALUES_A_PIECE[device.type] // widest, len(self.weights) // 128)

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

    def predict(self, where: Where, time: Tensor | None = None, *, detail: bool = True) -> Tensor:
        with torch.autocast(self.device.type, enabled=False):
            pieces = self.pieces(where, time)
            outputs = torch.cat([self.apply(self.weights, *piece, torch.float32) for piece in pieces], 1)
        return outputs + self.context(where) if self.context else outputs

    def pieces(self, where: Where, time: Tensor | None) -> list[tuple[Directions, Tensor | None]]:
        theta, phi = (angle.split(self.piece_size) for angle in directions(where))
        times = [None] * len(theta) if time is None else time.split(self.piece_size)
        return list(zip(map(Directions, theta, phi), times, strict=True))

    def apply(self, weights: Tensor, points: Directions, time: Tensor | None, dtype: torch.dtype) -> Tensor:
        """Return the network's own outputs [outputs, n], with its layers multiplied in `dtype`."""
        layers, learned = weights.split([self.network.offsets[-1], self.architecture.encoding.parameters])
        inputs = self.architecture.encoding(*points, learned)
        if time is not None:
            inputs = torch.cat([inputs, time[:, None].float()], 1)
        return apply_layers(self.network.layers(layers.to(dtype)), inputs.to(dtype), self.activation.apply).T.float()


def build_model(architecture: AnyArchitecture, device: torch.device) -> Model | NetworkModel:
    return Model(architecture, device) if isinstance(architecture, Architecture) else NetworkModel(architecture, device)
