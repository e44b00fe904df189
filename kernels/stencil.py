"""From a pixel number or a direction to the four cells and weights of each level."""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fasthp.kernels import operands
from fasthp.kernels.operands import Directions, Samples, Stencils

LONGITUDE_BITS = tl.constexpr(operands.LONGITUDE_BITS)
TURN = tl.constexpr(2**operands.LONGITUDE_BITS)
SPARE_BITS = tl.constexpr(62 - operands.LONGITUDE_BITS)  # of a half cell in `RingPixels.rings`
FRACTION_BITS = tl.constexpr(operands.FRACTION_BITS)
FRACTION_MASK = tl.constexpr(2**operands.FRACTION_BITS - 1)
FRACTION_UNIT = tl.constexpr(2.0**-operands.FRACTION_BITS)
VALUE = tl.constexpr(operands.VALUE)
ALONG_THETA = tl.constexpr(operands.ALONG_THETA)
ALONG_PHI = tl.constexpr(operands.ALONG_PHI)
TURNS_PER_RADIAN = tl.constexpr(0.5 / math.pi)
DIRECTIONS, NESTED, RING = (tl.constexpr(kind) for kind in range(3))

# Left as plain integers, so that one compiled kernel serves every map, level range and batch size.
LOCATE_UNSPECIALIZED = ["n", "bands", "tile_bits", "ring_count", "nested_order"]
UNSPECIALIZED = [*LOCATE_UNSPECIALIZED, "levels"]


def geometry_arguments(stencils: Stencils, samples: Samples) -> dict[str, Any]:
    """Return the arguments that every kernel which calls `locate` and `stencil` has."""
    own = {"entries": stencils.entries, "levels": len(stencils.entries), "WINDOWED": stencils.windowed}
    return own | locate_arguments(stencils.edges, samples)


def locate_arguments(edges: Tensor, samples: Samples) -> dict[str, Any]:
    """Return the arguments that every kernel which calls `locate` has."""
    shared = {"edges": edges, "bands": len(edges) - 1, "n": samples.size}
    if isinstance(samples, Directions):
        unused = {"tile_bits": 0, "ring_count": 0, "nested_order": 0}
        return (
            shared | unused | {"tiles_or_theta": samples.theta, "rings_or_phi": samples.phi, "KIND": DIRECTIONS.value}
        )
    return shared | {
        "tiles_or_theta": samples.tiles,
        "rings_or_phi": samples.rings,
        "tile_bits": samples.tile_size.bit_length() - 1,
        "ring_count": samples.rings.shape[1],
        "nested_order": samples.nested_order,
        "KIND": (NESTED if samples.nested_order >= 0 else RING).value,
    }


@triton.jit
def last_not_above(ascending: tl.tensor, count: tl.tensor, value: tl.tensor) -> tl.tensor:
    """Binary search. Gives 0 for a value that is NaN or below them all."""
    low = tl.zeros(value.shape, tl.int32)
    while count > 1:
        half = count >> 1
        low = tl.where(tl.load(ascending + low + half) <= value, low + half, low)
        count -= half
    return low


@triton.jit
def even_bits(value: tl.tensor) -> tl.tensor:
    value &= 0x55555555
    value = (value | (value >> 1)) & 0x33333333
    value = (value | (value >> 2)) & 0x0F0F0F0F
    value = (value | (value >> 4)) & 0x00FF00FF
    return (value | (value >> 8)) & 0xFFFF


@triton.jit
def nested_to_ring(pixel: tl.tensor, order: tl.tensor) -> tl.tuple:
    """Return a NESTED pixel's ring, from 0, and its longitude in half cells of that ring."""
    nside = 1 << order
    face = pixel >> (2 * order)
    inside = pixel - (face << (2 * order))
    x, y = even_bits(inside), even_bits(inside >> 1)
    ring = ((face >> 2) + 2) * nside - x - y - 1
    quarter = tl.minimum(tl.minimum(ring, 4 * nside - ring), nside)
    half_cells = (2 * (face & 3) + ((face >> 2) != 1).to(tl.int32)) * quarter + x - y
    return ring - 1, tl.where(half_cells < 0, half_cells + 8 * quarter, half_cells)


@triton.jit
def locate(
    sample: tl.tensor,
    tiles_or_theta: tl.tensor,
    rings_or_phi: tl.tensor,
    edges: tl.tensor,
    bands: tl.tensor,
    tile_bits: tl.tensor,
    ring_count: tl.tensor,
    nested_order: tl.tensor,
    KIND: tl.constexpr,
) -> tl.tuple:
    """Return the band, the position in it (NaN for a direction that is not finite) and the longitude."""
    if KIND == DIRECTIONS:
        theta, phi = tl.load(tiles_or_theta + sample), tl.load(rings_or_phi + sample)
        band = last_not_above(edges, bands, theta)
        north = tl.load(edges + band)
        position = (theta - north).to(tl.float32) / (tl.load(edges + band + 1) - north).to(tl.float32)
        position = tl.where(position < 0, 0.0, tl.where(position > 1, 1.0, position))
        turns = phi * tl.full((), TURNS_PER_RADIAN, tl.float64)
        turns -= tl.floor(turns)
        position = tl.where(turns == turns, position, float("nan"))
        longitude = (tl.where(turns == turns, turns, 0.0) * TURN).to(tl.int64)
    else:
        tile = sample >> tile_bits
        pixel = ((tl.load(tiles_or_theta + tile) - tile) << tile_bits) + sample
        if KIND == NESTED:
            ring, half_cells = nested_to_ring(pixel.to(tl.int32), nested_order)
        else:
            ring = last_not_above(rings_or_phi, ring_count, 2 * pixel)
            half_cells = 2 * pixel - tl.load(rings_or_phi + ring)
        ring = tl.minimum(tl.maximum(ring, 0), ring_count - 1)  # a tile may reach past the end of a map
        latitude = tl.load(rings_or_phi + ring_count + ring)
        band = (latitude >> FRACTION_BITS).to(tl.int32)
        position = (latitude & FRACTION_MASK).to(tl.int32).to(tl.float32) * FRACTION_UNIT
        longitude = ((half_cells * tl.load(rings_or_phi + 2 * ring_count + ring)) >> SPARE_BITS) + 1
        longitude += tl.load(rings_or_phi + 3 * ring_count + ring)
    return band, position, longitude & (TURN - 1)


@triton.jit
def load_four(row_ptr: tl.tensor) -> tl.tuple:
    """Return the four words of each row, from one 16-byte load."""
    words = tl.load(row_ptr[:, None] + tl.arange(0, 4)[None, :])
    even, odd = tl.split(tl.reshape(words, (words.shape[0], 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def ring_cells(entry: tl.tensor, longitude: tl.tensor, WINDOWED: tl.constexpr, MODE: tl.constexpr) -> tl.tuple:
    """Return one ring's rows and shares to the west and east, whether it is a pole, whether it is stored, a or b."""
    offset, sizes, phase, line = load_four(entry)
    count = sizes & 0xFFFF

    along = longitude * count
    cells = (along >> (LONGITUDE_BITS - FRACTION_BITS)) - (tl.abs(phase).to(tl.int64) << (FRACTION_BITS - 1))
    west = (cells >> FRACTION_BITS).to(tl.int32)
    west = tl.where(west < 0, west + count, west)
    east = tl.where(west + 1 == count, 0, west + 1)
    if MODE == ALONG_PHI:
        east_share = count.to(tl.float32) * TURNS_PER_RADIAN
        west_share = -east_share
    else:
        east_share = (cells.to(tl.int32) & FRACTION_MASK).to(tl.float32) * FRACTION_UNIT
        west_share = 1 - east_share
    west_row, east_row = offset + west, offset + east
    stored = tl.maximum(west, east) < ((sizes >> 16) & 0xFFFF)
    if WINDOWED:
        west_row, east_row = tl.where(stored, west_row, 0), tl.where(stored, east_row, 0)
    return west_row, east_row, west_share, east_share, phase < 0, stored, line.to(tl.float32, bitcast=True)


@triton.jit
def stencil(
    level_entries: tl.tensor,
    edges: tl.tensor,
    band: tl.tensor,
    position: tl.tensor,
    longitude: tl.tensor,
    WINDOWED: tl.constexpr,
    MODE: tl.constexpr,
) -> tl.tuple:
    """Return one level's four rows and four weights in healpy's order: north before south, west before east."""
    entry = level_entries + band * 8
    row0, row1, share0, share1, north_pole, north_stored, a = ring_cells(entry, longitude, WINDOWED, MODE)
    row2, row3, share2, share3, south_pole, south_stored, b = ring_cells(entry + 4, longitude, WINDOWED, MODE)
    if MODE == ALONG_THETA:
        south = b / (tl.load(edges + band + 1) - tl.load(edges + band)).to(tl.float32) + 0 * position
        north = -south
    else:
        south = a + b * position
        north = 1 - south
    if WINDOWED:
        north, south = north * north_stored.to(tl.float32), south * south_stored.to(tl.float32)
    # A pole's weight goes evenly to the four cells around it, whatever the longitude.
    even = tl.where(north_pole, north, tl.where(south_pole, south, 0.0)) * (0.0 if MODE == ALONG_PHI else 0.25)
    north, south = tl.where(north_pole, 0.0, north), tl.where(south_pole, 0.0, south)
    weights = (north * share0 + even, north * share1 + even, south * share2 + even, south * share3 + even)
    return (row0, row1, row2, row3), weights
