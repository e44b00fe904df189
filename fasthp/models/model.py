"""A pyramid of grids and a network, in normalised units."""

import math
from typing import Self

import torch
from torch import Tensor

from fasthp.kernels.operands import PAGE_BITS, Points
from fasthp.models.architecture import Architecture
from fasthp.ops.backend import backend_for, large_zeros, running_on
from fasthp.ops.pyramid import Pyramid

INITIAL_SPREAD = 1e-2  # of a grid's random features


class Model:
    """`table` is [rows, features], with spare rows up to a whole page; `weights` is laid out as `Network` says."""

    def __init__(self, architecture: Architecture, device: torch.device) -> None:
        self.architecture, self.device = architecture, device
        self.backend = backend_for(device)
        self.network = architecture.network
        self.pyramid = Pyramid(architecture.grids(), device)
        pages = -(-self.pyramid.rows >> PAGE_BITS)
        self.table = large_zeros((pages << PAGE_BITS, architecture.features), torch.float32, device)
        self.weights = self.table.new_zeros(self.network.offsets[-1])

    @property
    def grid(self) -> Tensor:
        """The rows of `table` that are cells."""
        return self.table[: self.pyramid.rows]

    def load(self, grid: Tensor, weights: Tensor) -> Self:
        self.grid.copy_(grid)
        self.weights.copy_(weights)
        return self

    def randomise(self, seed: int) -> Self:
        """Draw starting values. With a skip, the outputs start at exactly zero."""
        generator = torch.Generator(self.device).manual_seed(seed)
        self.table.uniform_(-INITIAL_SPREAD, INITIAL_SPREAD, generator=generator)
        layers = self.network.layers(self.weights)
        for layer in layers:
            bound = math.sqrt(6 / len(layer))
            layer[:-1].uniform_(-bound, bound, generator=generator)
        if self.architecture.skip:
            self.table[:, : self.network.outputs] = 0
            layers[-1].zero_()
        return self

    def encode(self, points: Points) -> tuple[Tensor, Tensor | None]:
        """Return the network's inputs, and with a skip the sums that are added to its outputs."""
        features = self.table.new_empty((self.network.inputs, points.size), dtype=self.backend.feature_dtype)
        sums = self.table.new_empty((self.network.outputs, points.size)) if self.architecture.skip else None
        self.backend.lookup(self.table, self.pyramid.stencils, points, features, sums)
        return features, sums

    def predict(self, points: Points) -> Tensor:
        """Return [outputs, n] in float32."""
        with running_on(self.device), torch.autocast(self.device.type, enabled=False):
            return self.backend.forward(self.network, self.weights, *self.encode(points))

    def predict_differentiably(self, theta: Tensor, phi: Tensor) -> Tensor:
        """As `predict`, in operations that autograd follows back to the angles."""
        from fasthp.ops.autograd import interpolate
        from fasthp.ops.cpu.wide import apply_layers

        features = interpolate(self.table, self.pyramid.stencils, theta, phi)
        with torch.autocast(self.device.type, enabled=False):
            outputs = apply_layers(self.network.layers(self.weights), features.T).T
        if self.architecture.skip:
            outputs = outputs + features.unflatten(0, (self.pyramid.levels, -1))[:, : len(outputs)].sum(0)
        return outputs
