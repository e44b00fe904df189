"""Random Fourier features: sines and cosines of 2 pi b . x, with b drawn from a seed."""

import hashlib
import math
import struct
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from fasthp.errors import require_integer, require_positive
from fasthp.models.networks.encoding import waves
from fasthp.models.networks.plain import Plain


@dataclass(frozen=True)
class Fourier(Plain):
    frequencies: int = 128
    sigma: float = 6.0
    seed: int = 0

    name = "fourier"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_integer("the number of frequencies", self.frequencies, 1, 2048)
        require_integer("the seed", self.seed, 0, 2**32 - 1)
        require_positive("sigma", self.sigma, 1e6)

    @property
    def size(self) -> int:
        return 2 * self.frequencies

    def __call__(self, theta: Tensor, phi: Tensor, learned: Tensor) -> Tensor:
        place = super().__call__(theta, phi, learned)
        return waves(place @ _wave_vectors(self, place.device)[: place.shape[1]])


def standard_normals(seed: int, count: int) -> list[float]:
    """Each is a sum of twelve uniform integers from SHAKE-128, which no library or processor can change."""
    words = struct.unpack(f"<{12 * count}H", hashlib.shake_128(struct.pack("<I", seed)).digest(24 * count))
    return [(sum(words[start : start + 12]) + 6) / 65536 - 6 for start in range(0, len(words), 12)]


@lru_cache(maxsize=8)
def _wave_vectors(encoding: Fourier, device: torch.device) -> Tensor:
    normals = standard_normals(encoding.seed, 3 * encoding.frequencies)
    scaled = [2 * math.pi * encoding.sigma * normal for normal in normals]
    return torch.tensor(scaled, dtype=torch.float32, device=device).view(-1, 3).T
