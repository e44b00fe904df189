"""The model on a map's own grid: its pixels, and a smooth surface through them. It needs no network."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from fasthp.errors import require_integer
from fasthp.models.model import Architecture, Model, Packing, Shapes, Tensors
from fasthp.models.quantised import LocalScales
from fasthp.ops.direct_grid import DirectGrid
from fasthp.ops.geometry import Pixels, Points
from fasthp.ops.spline import Spline
from fasthp.sphere.levels import Levels, count_cells, levels_from_json, levels_to_json, matches, pyramid_above

BASE_GROWTH = 4  # of the coarser levels that predict a grid which is stored as whole numbers


@dataclass(frozen=True, kw_only=True)
class InterpolantArchitecture(Architecture):
    level: Levels  # one, whose cells are the map's pixels
    detail: Levels | None = None  # one finer level, which answers everywhere but on the map's own grid
    linear: tuple[int, ...] = ()  # the fields that must be nowhere smaller if none of their pixels is

    kind: ClassVar[str] = "interpolant"

    def __post_init__(self) -> None:
        super().__post_init__()
        for levels in self.pyramids.values():
            require_integer("the number of levels", len(levels), 1, 1)

    @property
    def name(self) -> str:
        return self.level.name

    @property
    def shapes(self) -> Shapes:
        return {name: (count_cells(level), self.outputs) for name, level in self.pyramids.items()}

    @property
    def pyramids(self) -> dict[str, Levels]:
        return {"grid": self.level} | ({"detail": self.detail} if self.detail else {})

    def packing(self, name: str, bits: int) -> Packing:
        return LocalScales(pyramid_above(self.pyramids[name], BASE_GROWTH), self.outputs, 1, bits)

    def build(self, device: torch.device) -> "Interpolant":
        return Interpolant(self, device)

    def lines(self) -> list[str]:
        return [
            f"grid: {self.level}, with smooth interpolation and no network",
            *([f"upsampled on one more grid: {self.detail}"] if self.detail else []),
        ]

    def to_json(self) -> dict[str, Any]:
        record = {"kind": self.kind, "outputs": self.outputs, "linear": self.linear} | levels_to_json(self.level)
        return record | ({"detail": levels_to_json(self.detail)} if self.detail else {})

    @staticmethod
    def from_json(record: dict[str, Any]) -> "InterpolantArchitecture":
        detail = levels_from_json(record["detail"]) if "detail" in record else None
        level, linear = levels_from_json(record), tuple(record["linear"])
        return InterpolantArchitecture(outputs=record["outputs"], level=level, detail=detail, linear=linear)


class Interpolant(Model):
    architecture: InterpolantArchitecture

    def __init__(self, architecture: InterpolantArchitecture, device: torch.device) -> None:
        super().__init__(architecture, device)
        self.grids = {name: DirectGrid(level, self.outputs, device) for name, level in architecture.pyramids.items()}
        self._splines: dict[str, Spline] = {}

    def tensors(self) -> Tensors:
        return {name: grid.table for name, grid in self.grids.items()}

    def load(self, tensors: Mapping[str, Tensor]) -> Self:
        self._splines.clear()
        return super().load(tensors)

    def predict(self, points: Points, time: Tensor | None = None, *, detail: bool = True) -> Tensor:
        name = "detail" if detail and "detail" in self.grids else "grid"
        grid = self.grids[name]
        if isinstance(points, Pixels) and matches(grid.levels, points.grid) and grid.stores(points):
            return grid(points)
        if name not in self._splines:  # it takes four times the grid's memory, and many uses never need it
            self._splines[name] = Spline(grid.levels, grid.table, self.architecture.linear)
        return self._splines[name](points)

    def cell_values(self, levels: Levels | None = None) -> Tensor:
        """On another grid they are only linear interpolations, which is enough for a start or a picture."""
        grid = self.grids["grid"]
        return grid.table.T.clone() if levels in (None, grid.levels) else grid.at_cells(levels.rings[-1])
