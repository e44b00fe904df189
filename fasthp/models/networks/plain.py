"""A network on the bare coordinates, and the two that differ from it only in their activation."""

from dataclasses import dataclass

from torch import Tensor

from fasthp.errors import require_choice
from fasthp.models.networks.encoding import Encoding, coordinates


@dataclass(frozen=True)
class Plain(Encoding):
    coordinates: str = "xyz"

    name = "mlp"

    def __post_init__(self) -> None:
        require_choice("coordinates", self.coordinates, ("xyz", "lonlat"))

    @property
    def size(self) -> int:
        return 3 if self.coordinates == "xyz" else 2

    def __call__(self, theta: Tensor, phi: Tensor, learned: Tensor) -> Tensor:
        return coordinates(theta, phi, self.coordinates)


class Siren(Plain):
    """Sitzmann et al. (2020)."""

    name, activation, rate = "siren", "sine", 5e-4


class Wire(Plain):
    """Saragadam et al. (2023), with real Gabor wavelets."""

    name, activation, rate = "wire", "gabor", 1e-3
