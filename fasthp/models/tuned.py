"""A model that was solved for, plus a grid of trained changes.

An interpolant's surface adapts to the roughness of its pixels, so training those directly does not converge.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from fasthp.models.model import Architecture, Model, Packing, Shapes, StoredForms, Tensors
from fasthp.ops.direct_grid import DirectGrid
from fasthp.ops.geometry import Points
from fasthp.sphere.levels import Levels, count_cells

CHANGES = "changes"


@dataclass(frozen=True, kw_only=True)
class TunedArchitecture(Architecture):
    base: Architecture  # with a grid. Its precision is the model's, but the changes are always float32

    @staticmethod
    def of(base: Architecture) -> "TunedArchitecture":
        return TunedArchitecture(outputs=base.outputs, timed=base.timed, base=base)

    @property
    def level(self) -> Levels:
        return self.pyramids.get("detail") or self.pyramids["grid"]

    @property
    def name(self) -> str:
        return self.base.name

    @property
    def precisions(self) -> Sequence[str]:  # type: ignore[override]
        return self.base.precisions

    @property
    def shapes(self) -> Shapes:
        return self.base.shapes | {CHANGES: (count_cells(self.level), self.outputs)}

    @property
    def pyramids(self) -> dict[str, Levels]:
        return self.base.pyramids

    @property
    def bytes_a_point(self) -> int:
        return self.base.bytes_a_point

    def packing(self, name: str, bits: int) -> Packing:
        return self.base.packing(name, bits)

    def layout(self, precision: str) -> StoredForms:
        return self.base.layout(precision) | {CHANGES: (self.shapes[CHANGES], torch.float32)}

    def build(self, device: torch.device) -> "Tuned":
        return Tuned(self.base.build(device))

    def lines(self) -> list[str]:
        return [*self.base.lines(), "fine-tuned: one more grid holds the changes"]

    def to_json(self) -> dict[str, Any]:
        return self.base.to_json() | {CHANGES: True}


class Tuned(Model):
    def __init__(self, base: Model) -> None:
        """It starts with no changes."""
        architecture = TunedArchitecture.of(base.architecture)
        super().__init__(architecture, base.device)
        self.base, self.changes = base, DirectGrid(architecture.level, self.outputs, self.device)

    def tensors(self) -> Tensors:
        return self.base.tensors() | {CHANGES: self.changes.table}

    def predict(self, points: Points, time: Tensor | None = None, *, detail: bool = True) -> Tensor:
        return self.base.predict(points, time, detail=detail) + self.changes(points)

    def load(self, tensors: Mapping[str, Tensor]) -> Self:
        self.base.load(tensors)
        self.changes.table.copy_(tensors[CHANGES])
        return self

    def pack(self, precision: str) -> Tensors:
        return self.base.pack(precision) | {CHANGES: self.changes.table}

    def unpack(self, packed: Mapping[str, Tensor], precision: str) -> Self:
        self.base.unpack({name: part for name, part in packed.items() if name != CHANGES}, precision)
        self.changes.table.copy_(packed[CHANGES])
        return self
