"""The model of many channels under a size limit: a matrix and a network decode them from features on one grid.

Its file holds the features' wavelet coefficients, range-coded. They are unpacked once, and then read like any grid.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from fasthp.errors import require_choice, require_integer
from fasthp.kernels.operands import MAX_WIDTH, Directions
from fasthp.models.interpolant import InterpolantArchitecture
from fasthp.models.model import Model, NetworkArchitecture, Packing, Shapes, StoredForms, Tensors, common_settings
from fasthp.ops.geometry import Points, directions
from fasthp.sphere.levels import Levels, count_cells, levels_from_json, levels_to_json
from fasthp.sphere.pixels import unit_vectors

if TYPE_CHECKING:
    from fasthp.models.coded import Codes

CODED = "wavelets"  # the precision of a model whose file holds a stream
MOST_VALUES = 1 << 27  # of its grid, which is coded and unpacked whole
VALUES_A_WORD = 3200  # at most, for each 32 bits of the stream
SPINS = (1, 2)  # the turns that the axes of a wind, and of Stokes Q and U, make around a pole
WAVES = 4 * len(SPINS)  # a cosine and a sine at each pole
POLE_POWER = 16  # a wave fades over about 30 degrees
POLE_UNIT = 2.0**-10  # standard deviations
CODES_AN_OCTAVE = 4  # of gains and knees
HIGHEST_KNEE, KNEE_OCTAVES = 2.0**24, 36  # standard deviations: there, companding changes nothing
CODES_A_KNEE = 64  # of a centre and of a reach
WORDS_A_MOTION = 48  # of the stream, for each cell of a series' motion, which then takes a sixteenth as much
MOST_REACH = 30  # knees, once companded: no value overflows


@dataclass(frozen=True, kw_only=True)
class SharedArchitecture(NetworkArchitecture):
    level: Levels  # one, with as many features as there are outputs
    read: int  # how many of the first features the network reads, beside the place
    words: int  # of the stream, each of 32 bits

    kind: ClassVar[str] = "shared"
    precisions = ("float32", CODED)
    stores_background = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integer("the number of levels", len(self.level), 1, 1)
        require_integer("the width", self.width, 1, MAX_WIDTH)
        require_integer("the number of features that the network reads", self.read, 1, self.outputs)
        require_integer("the length of the stream", self.words, 1, MOST_VALUES)
        most = min(MOST_VALUES, VALUES_A_WORD * self.words)
        require_integer("cells times features", max(count_cells(self.level), self.outputs) * self.outputs, 1, most)
        require_choice("time input", self.timed, [False])

    @property
    def name(self) -> str:
        return self.level.name

    @property
    def encoded(self) -> int:
        return self.read + 3

    @property
    def network_bytes(self) -> int:
        """With the features, in float32."""
        return 4 * (self.outputs + self.encoded + 2 * self.width + 4 * WAVES)

    @property
    def most_motion_cells(self) -> float:
        return self.words / WORDS_A_MOTION

    @property
    def shapes(self) -> Shapes:
        rows = {"grid": count_cells(self.level), "basis": self.outputs, "poles": WAVES, "knees": 3}
        return {name: (count, self.outputs) for name, count in rows.items()} | {"network": (self.network.offsets[-1],)}

    @property
    def pyramids(self) -> dict[str, Levels]:
        return {"grid": self.level}

    def packing(self, name: str, bits: int) -> Packing:
        raise NotImplementedError("its tensors are stored together, in one stream")

    def layout(self, precision: str) -> StoredForms:
        if precision != CODED:
            return super().layout(precision)
        return {"stream": ((self.words,), torch.int32), "units": ((2 + self.depth,), torch.float32)}

    def build(self, device: torch.device) -> "SharedModel":
        return SharedModel(self, device)

    def lines(self) -> list[str]:
        return [
            f"grid: {self.level}, with features that all {self.outputs} fields share, stored as wavelets",
            f"network: a matrix, and where they are worth their bytes, {self.depth} hidden layers of {self.width}",
        ]

    def to_json(self) -> dict[str, Any]:
        sizes = {name: getattr(self, name) for name in ("kind", "read", "words", "width", "depth", "outputs")}
        return sizes | levels_to_json(self.level)

    @staticmethod
    def from_json(record: dict[str, Any]) -> "SharedArchitecture":
        return SharedArchitecture(
            **common_settings(record), level=levels_from_json(record), read=record["read"], words=record["words"]
        )


class SharedModel(Model):
    """Until it is rounded, each feature is one output, and the basis is the identity."""

    architecture: SharedArchitecture

    def __init__(self, architecture: SharedArchitecture, device: torch.device) -> None:
        super().__init__(architecture, device)
        self.features = InterpolantArchitecture(level=architecture.level, outputs=self.outputs).build(device)
        self.grid = self.features.grids["grid"]
        self.basis = torch.eye(self.outputs, dtype=torch.float32, device=device)
        self.poles = self.basis.new_zeros(architecture.shapes["poles"])
        self.knees = knees_of(np.zeros(architecture.shapes["knees"], np.int32)).to(device)
        self.weights = self.basis.new_zeros(architecture.shapes["network"])

    def tensors(self) -> Tensors:
        decoding = {"basis": self.basis, "poles": self.poles, "knees": self.knees, "network": self.weights}
        return {"grid": self.grid.table} | decoding

    def load(self, tensors: Mapping[str, Tensor]) -> Self:
        self.features.load(tensors)  # it forgets its spline
        return super().load(tensors)

    def unpack(self, packed: Mapping[str, Tensor], precision: str) -> Self:
        if precision != CODED:
            return super().unpack(packed, precision)
        from fasthp.models.coded import decode
        from fasthp.ops.wavelets import wavelets_of

        shape, stream = self.architecture, packed["stream"].cpu().numpy().view(np.uint32)
        codes = decode(stream, [*shape.shapes.values(), (self.outputs,)], wavelets_of(shape.level))
        self.load(values_of(codes, packed["units"].tolist(), shape))
        self.packed = dict(packed)
        return self

    def predict(self, points: Points, time: Tensor | None = None, *, detail: bool = True) -> Tensor:
        from fasthp.ops.cpu.wide import apply_layers

        shape, place = self.architecture, directions(points)
        with torch.autocast(self.device.type, enabled=False):
            features = self.features.predict(points)
            outputs = apply_layers(shape.network.layers(self.weights), network_inputs(features[: shape.read].T, place))
            values = expanded(torch.addmm(outputs.T, self.basis.T, features), self.knees)
            return torch.addmm(values, self.poles.T, pole_waves(place)).contiguous()


def companded(values: Tensor, knees: Tensor) -> Tensor:
    """Make `values` [outputs, n] logarithmic further than a knee from their centre."""
    knee, centre, _ = knees[:, :, None]
    return ((values - centre) / knee).asinh() * knee


def expanded(values: Tensor, knees: Tensor) -> Tensor:
    """Undo `companded`, as far as the data reached: beyond that, a small error would make a great peak."""
    knee, centre, reach = knees[:, :, None]
    return (values / knee).clamp(-reach, reach).sinh() * knee + centre


def knees_of(codes: np.ndarray) -> Tensor:
    """Return each output's knee, centre and reach, [3, outputs]. Codes of zero change no value."""
    knee = HIGHEST_KNEE / gains_of(codes[0].clip(0, CODES_AN_OCTAVE * KNEE_OCTAVES))
    reach = (1 + np.abs(codes[2].astype(np.float64))).clip(max=MOST_REACH * CODES_A_KNEE) / CODES_A_KNEE
    return torch.from_numpy(np.stack([knee, codes[1] * knee / CODES_A_KNEE, reach])).float()


def network_inputs(features: Tensor, place: Directions) -> Tensor:
    """From the `features` [n, read] that the network reads, to [n, inputs]."""
    return torch.cat([features, unit_vectors(*place).float()], 1)


def pole_waves(place: Directions) -> Tensor:
    """Return [WAVES, n], by pole, spin, and cosine or sine.

    A wind has no one value at a pole. What is left of it beside these waves has, so a grid can hold that.
    """
    height, phases = place.theta.cos().float(), torch.stack([spin * place.phi for spin in SPINS])
    fades = torch.stack([1 + height, 1 - height]).div(2).clamp(min=0.1).pow(POLE_POWER)  # so that none is subnormal
    return (fades[:, None, None] * torch.stack([phases.cos(), phases.sin()], 1).float()).flatten(0, 2)


def values_of(codes: "Codes", units: list[float], shape: SharedArchitecture) -> Tensors:
    """Return a model's tensors, on the host. `units` are the step of the coefficients, and that of each layer."""
    from fasthp.ops.wavelets import wavelets_of

    root, gains = math.sqrt(len(codes.features)), torch.from_numpy(gains_of(codes.gains))
    features = wavelets_of(shape.level).synthesise(codes.features.astype(np.float32) * (root / norms(codes.features)))
    weights = torch.from_numpy(codes.network).float()
    layers = shape.network.layers(weights)
    for layer, unit in zip(layers, units[1:], strict=True):
        layer *= unit
    layers[-1] /= gains
    basis, poles = torch.from_numpy(codes.basis) * (units[0] / root / gains), torch.from_numpy(codes.poles).float()
    decoding = {"basis": basis, "poles": poles * POLE_UNIT, "knees": knees_of(codes.knees), "network": weights}
    return {"grid": torch.from_numpy(features)} | decoding


def gains_of(codes: np.ndarray) -> np.ndarray:
    """Return the factor by which each output was multiplied before it was rounded."""
    return np.exp2(codes.astype(np.float32) / CODES_AN_OCTAVE)


def norms(features: np.ndarray) -> np.ndarray:
    """Return the length of each column of whole numbers, in float32, or 1 for one of zeros."""
    return np.sqrt(np.einsum("ck,ck->k", features, features, dtype=np.float64)).clip(min=1).astype(np.float32)
