"""Between directions and the pixels of any grid, in torch operations so that they run on any device."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from fasthp.sphere.chart import chart_of
from fasthp.sphere.grids import SLACK, TILE, TILE_SIDE, Curvilinear, Gridded, Healpix, Reduced, even_bits, healpix_rings


def ang2pix(nside: int, theta: Tensor, phi: Tensor, *, nest: bool) -> Tensor:
    """Return the pixels that hold finite float64 directions, as `healpy.ang2pix`."""
    face, x, y = _face_coordinates(nside, theta, phi)
    if nest:
        return face * nside**2 + _spread_bits(x) + 2 * _spread_bits(y)
    rings = healpix_rings(nside)
    ring = (face // 4 + 2) * nside - x - y - 2
    start, count, shifted = (
        torch.from_numpy(column).to(theta.device)[ring] for column in (rings.start, rings.count, rings.shifted)
    )
    half_cells = (2 * (face % 4) + (face // 4 != 1)) * (count // 4) + x - y
    return start + (half_cells - shifted) // 2 % count


def ring2nest(nside: int, pixels: Tensor) -> Tensor:
    rings = healpix_rings(nside)
    start, theta, count, shifted = (
        torch.from_numpy(column).to(pixels.device) for column in (rings.start, rings.theta, rings.count, rings.shifted)
    )
    ring = torch.searchsorted(start, pixels, right=True) - 1
    half_cells = 2 * (pixels - start[ring]) + shifted[ring]
    return ang2pix(nside, theta[ring], half_cells.double() * math.pi / count[ring], nest=True)


def nested_to_ring(nside: int, pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Return each NESTED pixel's ring, from 0, and its longitude in half cells of that ring."""
    face, inside = pixels // nside**2, pixels % nside**2
    x, y = even_bits(inside), even_bits(inside >> 1)
    ring = (face // 4 + 2) * nside - x - y - 1
    quarter = torch.minimum(ring, 4 * nside - ring).clamp_(max=nside)
    return ring - 1, ((2 * (face % 4) + (face // 4 != 1)) * quarter + x - y) % (8 * quarter)


def tiles_to_ring(nside: int, tiles: Tensor) -> Tensor:
    """Return the RING numbers [tiles * TILE] of the pixels of NESTED tiles, in int32. Nside is at least TILE_SIDE.

    A tile is a square whose diagonals are runs along rings, so only their starts need working out.
    """
    face, inside = tiles // (nside**2 // TILE), tiles * TILE % nside**2
    x, y = even_bits(inside), even_bits(inside >> 1)
    starts, quarters, order = _ring_tables(nside, tiles.device)
    steps = torch.arange(2 * TILE_SIDE - 1, dtype=torch.int32, device=tiles.device)
    ring = ((face // 4 + 2) * nside - x - y - 2).int()[:, None] - steps
    start, quarter = (table.index_select(0, ring.flatten()).view_as(ring) for table in (starts, quarters))
    west = ((2 * (face % 4) + (face // 4 != 1)).int()[:, None] * quarter + (x - y).int()[:, None] - steps) >> 1
    cells = west.unfold(1, TILE_SIDE, 1).contiguous().add_(steps[:TILE_SIDE])  # [tiles, y, x]
    cells.bitwise_and_(4 * nside - 1).add_(start.unfold(1, TILE_SIDE, 1))  # only the longest rings wrap in a tile
    return cells.flatten(1).gather(1, order.expand(len(tiles), -1)).flatten()


@lru_cache(maxsize=4)
def _ring_tables(nside: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Return each ring's first pixel and a quarter of its length, and the place of each pixel in its tile's square."""
    rings, inside = healpix_rings(nside), torch.arange(TILE, device=device)
    start, quarter = (torch.from_numpy(column).to(device, torch.int32) for column in (rings.start, rings.count // 4))
    return start, quarter, even_bits(inside >> 1) * TILE_SIDE + even_bits(inside)


def within_pixels(nside: int, theta: Tensor, phi: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return the directions [n, ...] at the shares `x` and `y` of the sides of the HEALPix pixels around [n] others."""
    face, whole_x, whole_y = (part[:, None, None] for part in _face_coordinates(nside, theta, phi))
    x, y = (whole_x + x) / nside, (whole_y + y) / nside
    ring = face // 4 + 2 - x - y  # in Nsides from the north pole
    quarter = torch.minimum(ring, 4 - ring).clamp(max=1)
    in_cap = 2 * torch.asin(quarter / math.sqrt(6))
    theta = torch.where(
        ring < 1, in_cap, torch.where(ring > 3, math.pi - in_cap, ((2 - ring) * 2 / 3).clamp(-1, 1).acos())
    )
    return theta, math.pi / 4 * (2 * (face % 4) + (face // 4 != 1) + (x - y) / quarter)


def _face_coordinates(nside: int, theta: Tensor, phi: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the base pixel and the position in it, counted from its southern corner."""
    z = torch.cos(theta)
    quarters = torch.remainder(phi / (math.pi / 2), 4).clamp(max=math.nextafter(4, 0))
    north = z > 0

    # In the equatorial belt, pixel edges are straight lines in (longitude, z).
    rising = (nside * (0.5 + quarters - 0.75 * z)).long()
    falling = (nside * (0.5 + quarters + 0.75 * z)).long()
    east, west = rising // nside, falling // nside
    belt_face = torch.where(east == west, east % 4 + 4, torch.where(east < west, east, west + 8))

    # In a cap, they divide each quarter of a ring evenly.
    quarter = quarters.long()
    ring = nside * math.sqrt(6) * torch.sin(torch.minimum(theta, math.pi - theta) / 2)
    from_west = ((quarters - quarter) * ring).long().clamp(0, nside - 1)
    from_east = ((1 - (quarters - quarter)) * ring).long().clamp(0, nside - 1)

    in_belt = z.abs() <= 2 / 3
    return (
        torch.where(in_belt, belt_face, torch.where(north, quarter, quarter + 8)),
        torch.where(in_belt, falling % nside, torch.where(north, nside - 1 - from_east, from_west)),
        torch.where(in_belt, nside - 1 - rising % nside, torch.where(north, nside - 1 - from_west, from_east)),
    )


def _spread_bits(value: Tensor) -> Tensor:
    """Move bit i of a 16-bit number to bit 2i."""
    for shift, mask in ((8, 0x00FF00FF), (4, 0x0F0F0F0F), (2, 0x33333333), (1, 0x55555555)):
        value = (value | (value << shift)) & mask
    return value


def containing(grid: Gridded, theta: Tensor, phi: Tensor) -> Tensor:
    """Return the pixels that hold finite float64 directions, in storage order, and -1 outside the grid."""
    if isinstance(grid, Healpix):
        return ang2pix(grid.nside, theta, phi, nest=grid.stored_nest)
    if isinstance(grid, Curvilinear):
        return chart_of(grid, theta.device).locate(unit_vectors(theta, phi).reshape(-1, 3).T).pixels.view(theta.shape)
    edges = torch.from_numpy(grid.row_edges).to(theta.device)
    row = torch.searchsorted(edges[1:-1], theta.contiguous())
    # The slack keeps a point on the outer edge inside, whichever way it was rounded.
    margin = SLACK * float(grid.row_edges[1] - grid.row_edges[0])
    inside = (theta.clamp(0, math.pi) - theta.clamp(edges[0], edges[-1])).abs() <= margin
    if isinstance(grid, Reduced):
        starts = torch.from_numpy(grid.starts).to(theta.device)
        count = starts.diff()[row]
        return torch.where(inside, starts[row] + (phi / (2 * math.pi) * count + 0.5).floor().long() % count, -1)
    cells = torch.remainder((torch.rad2deg(phi) - grid.west) / grid.step + 0.5 + SLACK, 360 / grid.step) - SLACK
    inside &= cells <= grid.count + SLACK
    return torch.where(inside, row * grid.count + cells.long().clamp(0, grid.count - 1), -1)


def unit_vectors(theta: Tensor, phi: Tensor) -> Tensor:
    """Return [..., 3]."""
    across = theta.sin()
    return torch.stack([across * phi.cos(), across * phi.sin(), theta.cos()], -1)


def angles_of(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Return the colatitudes and longitudes of `vectors` [3, ...]."""
    x, y, z = vectors
    x = x.where((x != 0) | (y != 0), 1e-30)  # a pole has no slope in longitude
    return torch.atan2(torch.hypot(x, y), z), torch.atan2(y, x)
