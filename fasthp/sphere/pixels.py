"""Between directions and the pixels of any grid, in torch operations so that they run on any device."""

import math

import torch
from torch import Tensor

from fasthp.sphere.grids import SLACK, Healpix, LatLon
from fasthp.sphere.healpix import ang2pix


def containing(grid: Healpix | LatLon, theta: Tensor, phi: Tensor) -> Tensor:
    """Return the pixels that hold finite float64 directions, in storage order, and -1 outside the grid."""
    if isinstance(grid, Healpix):
        return ang2pix(grid.nside, theta, phi, nest=grid.stored_nest)
    edges = torch.from_numpy(grid.row_edges).to(theta.device)
    row = torch.searchsorted(edges[1:-1], theta.contiguous())
    # The slack keeps a point on the outer edge inside, whichever way it was rounded.
    cells = torch.remainder((torch.rad2deg(phi) - grid.west) / grid.step + 0.5 + SLACK, 360 / grid.step) - SLACK
    margin = SLACK * float(edges[1] - edges[0])
    inside = (theta.clamp(0, math.pi) - theta.clamp(edges[0], edges[-1])).abs() <= margin
    inside &= cells <= grid.count + SLACK
    return torch.where(inside, row * grid.count + cells.long().clamp(0, grid.count - 1), -1)


def unit_vectors(theta: Tensor, phi: Tensor) -> Tensor:
    """Return [..., 3]."""
    across = theta.sin()
    return torch.stack([across * phi.cos(), across * phi.sin(), theta.cos()], -1)
