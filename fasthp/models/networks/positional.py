"""NeRF's encoding: each coordinate, and its sine and cosine at frequencies that double."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fasthp.errors import require_integer
from fasthp.models.networks.encoding import waves
from fasthp.models.networks.plain import Plain


@dataclass(frozen=True)
class Positional(Plain):
    frequencies: int = 8

    name = "positional"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integer("the number of frequencies", self.frequencies, 1, 16)

    @property
    def size(self) -> int:
        return super().size * (1 + 2 * self.frequencies)

    def __call__(self, theta: Tensor, phi: Tensor, learned: Tensor) -> Tensor:
        place = super().__call__(theta, phi, learned)
        octaves = math.pi * 2.0 ** torch.arange(self.frequencies, device=place.device)
        return torch.cat([place, waves((place[:, :, None] * octaves).flatten(1))], 1)
