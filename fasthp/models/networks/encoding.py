"""What each kind of coordinate network provides."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fasthp.sphere.pixels import unit_vectors


@dataclass(frozen=True)
class Encoding(ABC):
    """Turns directions into a network's inputs. Its fields are its settings, which the model file stores."""

    name: ClassVar[str]
    activation: ClassVar[str] = "relu"  # these four are the defaults of a fit
    width: ClassVar[int] = 128
    depth: ClassVar[int] = 4
    rate: ClassVar[float] = 3e-3

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of inputs that it gives."""

    @property
    def parameters(self) -> int:
        """The number of values that it learns."""
        return 0

    @abstractmethod
    def __call__(self, theta: Tensor, phi: Tensor, learned: Tensor) -> Tensor:
        """Return [n, size] in float32, for float64 angles [n] and its `learned` values."""


def coordinates(theta: Tensor, phi: Tensor, kind: str) -> Tensor:
    """Return [n, 3] for "xyz", or for "lonlat" [n, 2] with each from -1 to 1."""
    if kind == "xyz":
        return unit_vectors(theta, phi).float()
    return torch.stack([torch.remainder(phi / math.pi + 1, 2) - 1, 1 - 2 * theta / math.pi], 1).float()


def waves(phases: Tensor) -> Tensor:
    return torch.cat([phases.sin(), phases.cos()], 1)
