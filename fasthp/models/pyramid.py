"""A pyramid of grids and a network, on the fused kernels."""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from fasthp.errors import require_integer
from fasthp.kernels.operands import MAX_FEATURES, MAX_OUTPUTS, MAX_WIDTH, PAGE_BITS, Directions, Samples
from fasthp.models import PRECISIONS
from fasthp.models.model import (
    NetworkArchitecture,
    NetworkModel,
    Packing,
    Shapes,
    Tensors,
    common_settings,
)
from fasthp.models.quantised import LevelScales
from fasthp.ops.backend import large_zeros, running_on
from fasthp.ops.direct_grid import DirectGrid
from fasthp.ops.geometry import Points, pyramid_of, wants_gradient
from fasthp.sphere.levels import Levels, count_cells, levels_from_json, levels_to_json

INITIAL_SPREAD = 1e-2  # of a grid's random features


@dataclass(frozen=True, kw_only=True)
class PyramidArchitecture(NetworkArchitecture):
    """A pyramid of grids whose features feed a ReLU network."""

    levels: Levels
    features: int  # a level
    skip: bool  # whether feature c of every level is also added straight to output c
    detail: Levels | None = None  # of an upsampled model in a file of version 2: it is added to the outputs

    precisions, most_outputs = PRECISIONS[:3], MAX_OUTPUTS

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integer("the number of features", self.features, self.outputs if self.skip else 1, MAX_FEATURES)
        require_integer("the width", self.width, 1, MAX_WIDTH)
        require_integer("levels times features", self.network.inputs, 1, MAX_WIDTH - 1)

    @property
    def name(self) -> str:
        return self.levels.name

    @property
    def encoded(self) -> int:
        return len(self.levels) * self.features

    @property
    def rows(self) -> int:
        return count_cells(self.levels)

    @property
    def shapes(self) -> Shapes:
        shapes: Shapes = {"grid": (self.rows, self.features), "network": (self.network.offsets[-1],)}
        return shapes | ({"detail": (count_cells(self.detail), self.outputs)} if self.detail else {})

    @property
    def pyramids(self) -> dict[str, Levels]:
        return {"grid": self.levels} | ({"detail": self.detail} if self.detail else {})

    def packing(self, name: str, bits: int) -> Packing:
        return LevelScales(self.pyramids[name], self.shapes[name][1])

    def build(self, device: torch.device) -> "PyramidModel":
        return PyramidModel(self, device)

    def lines(self) -> list[str]:
        features = f"{self.features} feature{'s' * (self.features > 1)}"
        return [
            f"grids: {self.levels}, {features} a level",
            *([f"upsampled on one more grid: {self.detail}"] if self.detail else []),
            f"network: {self.depth} hidden layers of {self.width}" + ", with the time as an input" * self.timed,
        ]

    def to_json(self) -> dict[str, Any]:
        record = levels_to_json(self.levels)
        record |= {name: getattr(self, name) for name in ("features", "width", "depth", "outputs", "skip")}
        detail = self.detail and levels_to_json(self.detail)
        optional = {"timed": self.timed, "time_waves": self.time_waves, "detail": detail}
        return record | {name: value for name, value in optional.items() if value}

    @staticmethod
    def from_json(record: dict[str, Any]) -> "PyramidArchitecture":
        return PyramidArchitecture(
            **common_settings(record),
            levels=levels_from_json(record),
            features=record["features"],
            skip=bool(record["skip"]),
            detail=levels_from_json(record["detail"]) if "detail" in record else None,
        )


class TableModel(NetworkModel):
    """What the fused step trains. `table` is [rows, features], with spare rows up to a whole page."""

    def __init__(self, architecture: NetworkArchitecture, levels: Levels, device: torch.device) -> None:
        super().__init__(architecture, device)
        self.pyramid = pyramid_of(levels, device)
        pages = -(-self.pyramid.rows >> PAGE_BITS)
        self.table = large_zeros((pages << PAGE_BITS, architecture.shapes["grid"][1]), torch.float32, device)
        self.weights = self.table.new_zeros(self.network.offsets[-1])

    @property
    def grid(self) -> Tensor:
        """The rows of `table` that are cells."""
        return self.table[: self.pyramid.rows]

    def tensors(self) -> Tensors:
        return {"grid": self.grid, "network": self.weights}

    def randomise_network(self, generator: torch.Generator) -> None:
        for layer in self.network.layers(self.weights):
            bound = math.sqrt(6 / len(layer))
            layer[:-1].uniform_(-bound, bound, generator=generator)


class PyramidModel(TableModel):
    architecture: PyramidArchitecture

    def __init__(self, architecture: PyramidArchitecture, device: torch.device) -> None:
        super().__init__(architecture, architecture.levels, device)
        self.detail = DirectGrid(architecture.detail, self.outputs, device) if architecture.detail else None

    @property
    def finest(self) -> Tensor:
        """The rows of the finest level."""
        return self.grid[self.pyramid.offsets[-2] :]

    def tensors(self) -> dict[str, Tensor]:
        return super().tensors() | ({"detail": self.detail.table} if self.detail else {})

    def randomise(self, seed: int) -> Self:
        """Draw starting values. With a skip, the outputs start at exactly zero."""
        generator = torch.Generator(self.device).manual_seed(seed)
        self.table.uniform_(-INITIAL_SPREAD, INITIAL_SPREAD, generator=generator)
        self.randomise_network(generator)
        if self.architecture.skip:
            self.table[:, : self.outputs] = 0
            self.network.layers(self.weights)[-1].zero_()
        return self

    def encode(self, samples: Samples, time: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Return the network's inputs, and with a skip the sums that are added to its outputs."""
        features = self.table.new_empty((self.network.inputs, samples.size), dtype=self.backend.feature_dtype)
        sums = self.table.new_empty((self.outputs, samples.size)) if self.architecture.skip else None
        self.backend.lookup(self.table, self.pyramid.stencils, samples, features, sums)
        if time is not None:
            features[self.architecture.encoded :] = self.architecture.encode_time(time)
        return features, sums

    def predict(self, points: Points, time: Tensor | None = None, *, detail: bool = True) -> Tensor:
        samples = self.pyramid.samples(points)
        with running_on(self.device), torch.autocast(self.device.type, enabled=False):
            if isinstance(samples, Directions) and wants_gradient(samples, self.table, self.weights):
                outputs = self._predict_differentiably(samples, time)
            else:
                outputs = self.backend.forward(self.network, self.weights, *self.encode(samples, time))
        return outputs + self.detail(points) if self.detail and detail else outputs

    def set_cell_values(self, values: Tensor, current: Tensor) -> None:
        """Change the finest level's direct features so that `cell_values` goes from `current` to `values`."""
        direct = self.finest[:, : self.outputs]
        direct += (values - current).T
        # The network reads those features too, so its share has moved a little.
        for cells in (values != current).any(0).nonzero()[:, 0].split(self.batch_size):
            direct[cells] += (values[:, cells] - self.predict(self.pyramid.centres(-1, cells), detail=False)).T

    def _predict_differentiably(self, points: Directions, time: Tensor | None) -> Tensor:
        from fasthp.ops.autograd import interpolate
        from fasthp.ops.cpu.wide import apply_layers

        features = interpolate(self.table, self.pyramid.stencils, *points)
        inputs = features if time is None else torch.cat([features, self.architecture.encode_time(time)])
        outputs = apply_layers(self.network.layers(self.weights), inputs.T).T
        if self.architecture.skip:
            outputs = outputs + features.unflatten(0, (self.pyramid.levels, -1))[:, : self.outputs].sum(0)
        return outputs
