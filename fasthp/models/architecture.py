"""The shape of a model."""

from dataclasses import dataclass

from fasthp.errors import InputError, require_integer
from fasthp.io.map_info import MAX_NSIDE
from fasthp.kernels.operands import MAX_FEATURES, MAX_OUTPUTS, MAX_WIDTH, Network
from fasthp.sphere.rings import TURN, Region, Rings, healpix_rings, healpix_window, is_power_of_two

MAX_DEPTH = 16


def level_nsides(nside: int, levels: int | None) -> list[int]:
    """Return the Nside of the finest `levels` levels up to `nside`, coarse to fine. None gives all, from 1."""
    require_integer("the grid's Nside", nside, 1, MAX_NSIDE)
    if not is_power_of_two(nside):
        raise InputError(f"the grid's Nside must be a power of two, not {nside}")
    nsides = [1 << order for order in range(int(nside).bit_length())]
    if levels is None:
        return nsides
    require_integer(f"the number of levels up to Nside {nside}", levels, 1, len(nsides))
    return nsides[-levels:]


@dataclass(frozen=True)
class Architecture:
    """A pyramid of HEALPix grids whose features feed a ReLU network."""

    nside: int  # of the finest level
    levels: int
    features: int  # a level
    width: int
    depth: int
    outputs: int
    skip: bool  # whether feature c of every level is also added straight to output c
    region: Region | None = None  # the grids store only this part of the sphere

    def __post_init__(self) -> None:
        level_nsides(self.nside, self.levels)
        require_integer("the number of features", self.features, self.outputs if self.skip else 1, MAX_FEATURES)
        require_integer("the width", self.width, 1, MAX_WIDTH)
        require_integer("the depth", self.depth, 1, MAX_DEPTH)
        require_integer("the number of fields", self.outputs, 1, MAX_OUTPUTS)
        for number in self.region or ():
            require_integer("a bound of the region", number, 0, TURN)

    @property
    def network(self) -> Network:
        return Network(self.levels * self.features, self.width, self.depth, self.outputs)

    @property
    def nsides(self) -> list[int]:
        return level_nsides(self.nside, self.levels)

    @property
    def rows(self) -> int:
        return sum(rings.cells for rings in self.grids())

    @property
    def parameters(self) -> int:
        return self.rows * self.features + self.network.offsets[-1]

    def grids(self) -> list[Rings]:
        return [healpix_window(nside, self.region) if self.region else healpix_rings(nside) for nside in self.nsides]
