"""The method for scattered points: kriging sets the cells of one grid around them, and nothing is trained."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fasthp.errors import InputError
from fasthp.fitting.exact import ExactMethod
from fasthp.fitting.feed import NormalisedFeed
from fasthp.fitting.methods import FLOAT, ChosenPriors, Designs, MapFit, Method, chosen_levels, smoothing_bytes
from fasthp.fitting.observers import Monitor
from fasthp.fitting.settings import Settings, finest_level
from fasthp.io.meaning import accumulations, stated_meanings
from fasthp.io.source import Source, read_whole
from fasthp.kernels.operands import Directions
from fasthp.models.interpolant import Interpolant, InterpolantArchitecture
from fasthp.ops.geometry import Pixels, directions
from fasthp.priors.scattered import fit_to_points
from fasthp.sphere.grids import TILE, tile_count
from fasthp.sphere.levels import FINEST

A_POINT = 160  # bytes: its direction and its vector, and what merging it with close ones takes


class PointsMethod(Method[Interpolant]):
    architecture: InterpolantArchitecture

    shareable = True

    @classmethod
    def designs(cls, source: Source, settings: Settings, budget: int | None) -> Designs:
        finest, meanings = finest_level(source, settings), stated_meanings(source.info)
        return lambda coarseness: InterpolantArchitecture(
            level=chosen_levels(settings, finest, coarseness, None).only(FINEST),
            linear=tuple(accumulations(meanings)),
            outputs=len(meanings),
        )

    @classmethod
    def precisions(cls, settings: Settings) -> Sequence[str]:
        return ExactMethod.precisions(settings)

    def working_bytes(self, pixels: int) -> int:
        shape = self.architecture
        points = pixels * (A_POINT + 3 * FLOAT * shape.outputs)
        return FLOAT * shape.parameters + smoothing_bytes(shape.level, shape.outputs) + points

    def smooth(self, fit: MapFit[Interpolant], data: NormalisedFeed, priors: ChosenPriors, monitor: Monitor) -> None:
        monitor.advance(note="solving for the cells between the points")
        points, values = (
            directions(Pixels(self.grid, torch.arange(self.grid.size, device=self.device), 1)),
            self._all(data),
        )
        cells = [
            self.solve(fit, output, points, targets, weights, monitor)
            for output, (targets, weights) in enumerate(zip(values, self._weights(fit.step), strict=True))
        ]
        fit.model.grids["grid"].table.copy_(torch.stack(cells, 1))

    def solve(
        self, fit: MapFit, output: int, points: Directions, targets: Tensor, weights: Tensor | None, monitor: Monitor
    ) -> Tensor:
        """Return one output's cells."""
        return fit_to_points(self.architecture.level, points, targets, monitor.advance, weights)

    def _all(self, data: NormalisedFeed) -> Tensor:
        """Return [outputs, points], in the input's order."""
        values = torch.full((self.architecture.outputs, tile_count(self.grid.size), TILE), math.nan, device=self.device)
        for part in data.parts():
            values[:, part.ids] = part.values.float()
        return values.flatten(1)[:, : self.grid.size]

    def _weights(self, step: int) -> list[Tensor | None]:
        """An output with no variance of its own, such as a vector's third component, takes the mean one."""
        outputs, source = self.architecture.outputs, self.settings.variance
        if source is None:
            return [None] * outputs
        variances = torch.from_numpy(read_whole(source.at(step))).double()
        if (variances < 0).any():
            raise InputError("a variance is negative")
        rows = [*variances, *[variances.mean(0)] * (outputs - len(variances))]
        return [row.reciprocal().to(self.device) for row in rows]
