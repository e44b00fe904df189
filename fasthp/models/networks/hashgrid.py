"""Instant NGP's encoding (Müller et al. 2022): cubic grids around the sphere, whose corners share hashed rows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fasthp.errors import require_integer
from fasthp.models.networks.encoding import Encoding, coordinates

PRIMES = (1, 2654435761, 805459861)


@dataclass(frozen=True)
class HashGrid(Encoding):
    resolutions: tuple[int, ...] = (16,)  # cells along the cube's side, for each level
    features: int = 2
    rows: int = 1 << 16  # a level

    name, width, depth, rate = "hashgrid", 64, 2, 1e-2

    def __post_init__(self) -> None:
        require_integer("the number of levels", len(self.resolutions), 1, 40)
        for resolution in self.resolutions:
            require_integer("a level's resolution", resolution, 1, 1 << 16)
        require_integer("the number of features", self.features, 1, 16)
        require_integer("the rows of a level", self.rows, 1, 1 << 24)

    @property
    def size(self) -> int:
        return len(self.resolutions) * self.features

    @property
    def parameters(self) -> int:
        return self.size * self.rows

    def __call__(self, theta: Tensor, phi: Tensor, learned: Tensor) -> Tensor:
        place = (coordinates(theta, phi, "xyz").T + 1) / 2
        tables = learned.view(len(self.resolutions), self.rows, self.features).unbind()
        return torch.cat([_read(table, place * side) for table, side in zip(tables, self.resolutions, strict=True)], 1)


def _read(table: Tensor, place: Tensor) -> Tensor:
    """Interpolate between the eight corners around each of `place` [3, n]."""
    low = place.detach().floor()
    rows, weights = torch.zeros_like(low[:1], dtype=torch.int64), torch.ones_like(low[:1])
    for corner, share, prime in zip(low.long(), place - low, PRIMES, strict=True):
        rows = torch.cat([rows ^ (corner * prime), rows ^ ((corner + 1) * prime)])
        weights = torch.cat([weights * (1 - share), weights * share])
    corners = table.index_select(0, rows.flatten() % len(table)).view(8, -1, table.shape[1])
    return (corners * weights[:, :, None]).sum(0)
