"""Real spherical harmonics, each with a mean square of 1."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fasthp.errors import require_integer
from fasthp.models.networks.encoding import Encoding


@dataclass(frozen=True)
class Harmonics(Encoding):
    frequencies: int = 16  # degrees, from 0

    name = "harmonics"

    def __post_init__(self) -> None:
        require_integer("the number of frequencies", self.frequencies, 1, 64)

    @property
    def size(self) -> int:
        return self.frequencies**2

    def __call__(self, theta: Tensor, phi: Tensor, learned: Tensor) -> Tensor:
        """For each degree l in turn: the cosine terms of the orders 0 to l, then the sine terms of 1 to l."""
        order = torch.arange(self.frequencies, device=theta.device)[:, None]
        z, across, phases = theta.cos().float(), theta.sin().float(), order * phi.remainder(2 * math.pi).float()
        cosines, sines = phases.cos() * (1 + (order > 0)) ** 0.5, phases.sin() * 2**0.5
        before, legendre = torch.zeros_like(z)[None], torch.ones_like(z)[None]  # [orders, n] of two degrees
        terms = [legendre]
        for degree in range(1, self.frequencies):
            rising = ((4 * degree**2 - 1) / (degree**2 - order[:degree] ** 2)).sqrt()
            falling = (((degree - 1) ** 2 - order[:degree] ** 2) / abs(4 * (degree - 1) ** 2 - 1)).sqrt()
            diagonal = math.sqrt(1 + 0.5 / degree) * across * legendre[-1:]
            following = torch.cat([rising * (z * legendre - falling * before), diagonal])
            before, legendre = torch.cat([legendre, torch.zeros_like(diagonal)]), following
            terms += [legendre * cosines[: degree + 1], legendre[1:] * sines[1 : degree + 1]]
        return torch.cat(terms).T
