"""A pyramid of grids and a network, on the fused kernels."""

import math
from typing import Self

import torch
from torch import Tensor

from fasthp.kernels.operands import PAGE_BITS, Directions, Points
from fasthp.models.architecture import Architecture
from fasthp.models.base import BaseModel
from fasthp.models.direct import DirectGrid, wants_gradient
from fasthp.ops.backend import large_zeros, running_on
from fasthp.ops.places import Where
from fasthp.ops.pyramid import pyramid_of

INITIAL_SPREAD = 1e-2  # of a grid's random features


class Model(BaseModel):
    """`table` is [rows, features], with spare rows up to a whole page."""

    architecture: Architecture

    def __init__(self, architecture: Architecture, device: torch.device) -> None:
        super().__init__(architecture, device)
        self.outputs, self.pyramid = architecture.outputs, pyramid_of(architecture.levels, device)
        pages = -(-self.pyramid.rows >> PAGE_BITS)
        self.table = large_zeros((pages << PAGE_BITS, architecture.features), torch.float32, device)
        self.weights = self.table.new_zeros(self.network.offsets[-1])
        self.detail = DirectGrid(architecture.detail, self.outputs, device) if architecture.detail else None

    @property
    def grid(self) -> Tensor:
        """The rows of `table` that are cells."""
        return self.table[: self.pyramid.rows]

    def tensors(self) -> dict[str, Tensor]:
        return {"grid": self.grid, "network": self.weights} | ({"detail": self.detail.table} if self.detail else {})

    def randomise(self, seed: int) -> Self:
        """Draw starting values. With a skip, the outputs start at exactly zero."""
        generator = torch.Generator(self.device).manual_seed(seed)
        self.table.uniform_(-INITIAL_SPREAD, INITIAL_SPREAD, generator=generator)
        layers = self.network.layers(self.weights)
        for layer in layers:
            bound = math.sqrt(6 / len(layer))
            layer[:-1].uniform_(-bound, bound, generator=generator)
        if self.architecture.skip:
            self.table[:, : self.outputs] = 0
            layers[-1].zero_()
        return self

    def encode(self, points: Points, time: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Return the network's inputs, and with a skip the sums that are added to its outputs."""
        features = self.table.new_empty((self.network.inputs, points.size), dtype=self.backend.feature_dtype)
        sums = self.table.new_empty((self.outputs, points.size)) if self.architecture.skip else None
        self.backend.lookup(self.table, self.pyramid.stencils, points, features, sums)
        if time is not None:
            features[-1] = time
        return features, sums

    def predict(self, where: Where, time: Tensor | None = None, *, detail: bool = True) -> Tensor:
        points = self.pyramid.points(where)
        with running_on(self.device), torch.autocast(self.device.type, enabled=False):
            if isinstance(points, Directions) and wants_gradient(points):
                outputs = self._predict_differentiably(points, time)
            else:
                outputs = self.backend.forward(self.network, self.weights, *self.encode(points, time))
        return outputs + self.detail(where) if self.detail and detail else outputs

    def _predict_differentiably(self, points: Directions, time: Tensor | None) -> Tensor:
        from fasthp.ops.autograd import interpolate
        from fasthp.ops.cpu.wide import apply_layers

        features = interpolate(self.table, self.pyramid.stencils, *points)
        inputs = features if time is None else torch.cat([features, time[None].float()])
        outputs = apply_layers(self.network.layers(self.weights), inputs.T).T
        if self.architecture.skip:
            outputs = outputs + features.unflatten(0, (self.pyramid.levels, -1))[:, : self.outputs].sum(0)
        return outputs
