"""Encodings, which turn a place into the inputs of a coordinate network."""

import hashlib
import math
import struct
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar

import torch
from torch import Tensor

from fasthp.errors import require_choice, require_integer, require_positive
from fasthp.sphere.pixels import unit_vectors

PRIMES = (1, 2654435761, 805459861)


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


@dataclass(frozen=True)
class Fourier(Plain):
    """Random Fourier features: sines and cosines of 2 pi b . x, with b drawn from a seed."""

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


@dataclass(frozen=True)
class Positional(Plain):
    """NeRF's: each coordinate, and its sine and cosine at frequencies that double."""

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


@dataclass(frozen=True)
class Harmonics(Encoding):
    """Real spherical harmonics, each with a mean square of 1."""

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


@dataclass(frozen=True)
class HashGrid(Encoding):
    """Instant NGP's (Müller et al. 2022): cubic grids around the sphere, whose corners share hashed rows."""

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
    rows = rows.flatten() % len(table)
    # Each device has one of the two whose backward pass adds in a fixed order.
    corners = (table[rows] if table.is_cuda else table.index_select(0, rows)).view(8, -1, table.shape[1])
    return (corners * weights[:, :, None]).sum(0)
