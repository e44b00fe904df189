"""The model on a grid coarser than the data: a network reads the features of the four cells around a point.

`fasthp.kernels.operands.Corners` has the formula. The network's inputs and output are in units of the local
differences between cells, so it treats a faint region as it does a bright one.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fasthp.errors import require_choice, require_integer
from fasthp.kernels.operands import MAX_FEATURES, MAX_WIDTH, SMALLEST_SQUARE, Corners, Directions, Network, Samples
from fasthp.models.model import NetworkArchitecture, Shapes, common_settings
from fasthp.models.pyramid import TableModel
from fasthp.models.quantised import LocalScales
from fasthp.ops.backend import running_on
from fasthp.ops.geometry import Points, wants_gradient
from fasthp.sphere.levels import FINEST, EquirectLevels, Levels, levels_from_json, levels_to_json

FEATURES = 2  # a field, by default
PRETRAINED = Path(__file__).with_name("decoders.npz")  # tools/train_decoders.py made them from synthetic fields
NUDGE = 1e-11  # radians: more than float64 rounds a direction by
PRETRAINED_WIDTHS = (64, 32, 16, 8)


@dataclass(frozen=True, kw_only=True)
class DecoderArchitecture(NetworkArchitecture):
    levels: Levels  # the finest has the features; in a file of whole numbers, the others predict each field's first
    features: int  # a field

    kind: ClassVar[str] = "decoder"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integer("the number of features", self.features, 1, MAX_FEATURES)
        require_integer("the width", self.width, 1, MAX_WIDTH)
        require_choice("time input", self.timed, [False])

    @property
    def name(self) -> str:
        return self.levels.name

    @property
    def encoded(self) -> int:
        return 4 * self.features + 4

    @property
    def network(self) -> Network:
        """The fields share it."""
        return Network(self.encoded, self.width, self.depth, 1)

    @property
    def network_bytes(self) -> int:
        return 16 + self.outputs * (super().network_bytes + 12)

    @property
    def shapes(self) -> Shapes:
        return {
            "grid": (self.levels.rings[-1].cells, self.outputs * self.features),
            "network": (self.network.offsets[-1],),
        }

    @property
    def pyramids(self) -> dict[str, Levels]:
        return {"grid": self.levels.only(FINEST)}

    @property
    def family(self) -> str:
        """Grids of one family have cells of like shapes, and so need like networks."""
        return "thinned" if isinstance(self.levels, EquirectLevels) and self.levels.thinned else self.name

    def packing(self, name: str, bits: int) -> LocalScales:
        return LocalScales(self.levels, self.outputs, self.features, bits)

    def build(self, device: torch.device) -> "Decoder":
        return Decoder(self, device)

    def lines(self) -> list[str]:
        return [
            f"grids: {self.levels}, with {self.features} feature{'s' * (self.features > 1)} a field on the finest",
            f"network: {self.depth} hidden layers of {self.width}, on the four cells around a point",
        ]

    def to_json(self) -> dict[str, Any]:
        sizes = {name: getattr(self, name) for name in ("kind", "features", "width", "depth", "outputs")}
        return sizes | levels_to_json(self.levels)

    @staticmethod
    def from_json(record: dict[str, Any]) -> "DecoderArchitecture":
        return DecoderArchitecture(
            **common_settings(record), levels=levels_from_json(record), features=record["features"]
        )


class Decoder(TableModel):
    architecture: DecoderArchitecture

    def __init__(self, architecture: DecoderArchitecture, device: torch.device) -> None:
        super().__init__(architecture, architecture.pyramids["grid"], device)

    @property
    def values(self) -> Tensor:
        """Each field's first feature, [cells, outputs], which is about its value there."""
        return self.grid[:, :: self.architecture.features]

    def randomise(self, seed: int) -> Self:
        """Start from the largest pretrained network that fits in this one. The other units do not reach the output."""
        self.randomise_network(torch.Generator(self.device).manual_seed(seed))
        shape, layers = self.architecture, self.network.layers(self.weights)
        layers[-1].zero_()
        width = next((width for width in PRETRAINED_WIDTHS if width <= shape.width), 0)
        if not (width and shape.features >= FEATURES and shape.depth >= 2):
            return self
        with np.load(PRETRAINED) as stored:
            weights = torch.from_numpy(stored[f"{shape.family}{width}"]).to(self.device, torch.float32)
        first, second, head = Network(4 * FEATURES + 4, width, 2, 1).layers(weights)
        for layer in layers[:-1]:
            layer[:, :width] = 0
        # The scale is a mean over more features, which are zero at first.
        gain = math.sqrt(shape.features / FEATURES)
        corners = layers[0][: 4 * shape.features].unflatten(0, (4, -1))
        corners[:, :FEATURES, :width] = first[: 4 * FEATURES].unflatten(0, (4, -1)) / gain
        layers[0][-5:, :width] = first[-5:]
        layers[1][:width, :width], layers[1][-1, :width] = second[:-1], second[-1]
        for layer in layers[2:-1]:
            layer.diagonal()[:width].fill_(1)
        layers[-1][:width], layers[-1][-1] = gain * head[:-1], gain * head[-1]
        return self

    def corners(self, samples: Samples) -> Corners:
        return self.backend.gather_corners(self.table, self.pyramid.stencils, samples, self.outputs)

    def predict(self, points: Points, time: Tensor | None = None, *, detail: bool = True) -> Tensor:
        samples = self.pyramid.samples(points)
        if isinstance(samples, Directions):
            # The surface steps a little from cell to cell. So, as for pixels, a point on an edge belongs to the
            # cell south or east of it, and a pole has one longitude.
            theta, phi = samples
            samples = Directions(
                theta + NUDGE, (phi + NUDGE).where((theta - math.pi / 2).abs() < math.pi / 2 - NUDGE, NUDGE)
            )
        with running_on(self.device), torch.autocast(self.device.type, enabled=False):
            if isinstance(samples, Directions) and wants_gradient(samples, self.table, self.weights):
                return self._predict_differentiably(samples)
            inputs, sums, scales, _ = self.corners(samples)
            return sums.addcmul_(scales, self.backend.forward(self.network, self.weights, inputs, None).view_as(sums))

    def _predict_differentiably(self, samples: Directions) -> Tensor:
        from fasthp.ops.autograd import corner_weights
        from fasthp.ops.cpu.wide import apply_layers

        weights, rows = corner_weights(self.pyramid.stencils, samples)
        cells = self.table[rows].unflatten(2, (self.outputs, -1)).permute(2, 1, 0, 3)  # [fields, n, corners, features]
        sums = (cells[..., 0] * weights.T).sum(2)
        cells = (cells - functional.pad(sums[:, :, None, None], (0, self.architecture.features - 1))).flatten(2)
        scales = (cells.square().mean(2) + SMALLEST_SQUARE).sqrt()
        inputs = torch.cat([cells / scales[:, :, None], (4 * weights.T - 1).expand(self.outputs, -1, -1)], 2)
        return sums + scales * apply_layers(self.network.layers(self.weights), inputs.flatten(0, 1)).view_as(sums)
