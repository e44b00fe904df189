"""A model's outputs as the priors of Gaussian fields want them: scalars, and pairs as vectors on the sphere."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fasthp.kernels.operands import Directions
from fasthp.models.model import Normalisation
from fasthp.models.pairs import RADIANS, Pair, embed, project
from fasthp.ops.geometry import pyramid_of
from fasthp.sphere.levels import Levels

PART = 1 << 20  # cells that are converted at once


class Quantity(NamedTuple):
    """A column, or a pair as one vector with a southward and an eastward component."""

    columns: tuple[int, ...]
    kind: str = ""  # of a pair
    third: int = 0  # which of the outputs that follow the columns is a pair's

    @staticmethod
    def all_of(columns: int, pairs: Sequence[Pair]) -> "list[Quantity]":
        vectors = [Quantity(pair[:2], pair.kind, z) for z, pair in enumerate(pairs) if pair.kind not in RADIANS]
        paired = {column for vector in vectors for column in vector.columns}
        return sorted(vectors + [Quantity((column,)) for column in range(columns) if column not in paired])

    @property
    def spin(self) -> int:
        return 0 if not self.kind else 1 if self.kind == "wind" else 2

    @property
    def order(self) -> list[int]:
        """The column of each component."""
        return list(self.columns[::-1] if self.kind == "wind" else self.columns)

    def signed(self, rows: Tensor) -> Tensor:
        """Turn the columns in `order` [components, n] into the components, or back."""
        signs = {"wind": [-1, 1], "iau": [1, -1]}.get(self.kind)
        return rows * rows.new_tensor(signs)[:, None] if signs else rows


class Components:
    """One quantity in a `table` [cells, outputs] of a level, in the map's unit."""

    def __init__(
        self, quantity: Quantity, columns: int, level: Levels, table: Tensor, normalisation: Normalisation
    ) -> None:
        self.quantity, self._table, self._pyramid = quantity, table, pyramid_of(level, table.device)
        self._pairs = [Pair(0, 1, quantity.kind)] if quantity.kind else []
        self._outputs = [*quantity.columns, *[columns + quantity.third] * len(self._pairs)]
        self._normalisation = Normalisation(
            tuple(normalisation.means[output] for output in self._outputs),
            tuple(normalisation.scales[output] for output in self._outputs),
        )
        self._order = -1 if quantity.kind == "wind" else 1

    def centres(self, cells: Tensor) -> Directions:
        return self._pyramid.centres(-1, cells)

    def read(self, cells: Tensor) -> Tensor:
        """Return [components, n] in float64."""
        return torch.cat([self._read(part) for part in cells.split(PART)], 1)

    def write(self, cells: Tensor, values: Tensor) -> None:
        for part, own in zip(cells.split(PART), values.split(PART, 1), strict=True):
            outputs = own.to(torch.float64, copy=True)
            if self._pairs:
                columns = torch.stack(list(self.quantity.signed(outputs))[:: self._order])
                outputs = embed(self._pairs, columns, self.centres(part))
            self._normalisation.apply(outputs)
            for output, row in zip(self._outputs, outputs, strict=True):
                self._table[part, output] = row.float()

    def _read(self, cells: Tensor) -> Tensor:
        values = self._normalisation.undo(torch.stack([self._table[cells, output] for output in self._outputs]))
        if self._pairs:
            values = torch.stack(list(project(self._pairs, values, self.centres(cells)))[:: self._order])
        return self.quantity.signed(values)
