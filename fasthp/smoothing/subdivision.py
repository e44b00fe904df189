"""Upsampling a map whose pixels are means: the smoothest finer map that has those means."""

import math

import torch
from torch import Tensor

from fasthp.ops.backend import backend_for
from fasthp.ops.pyramid import pyramid_of
from fasthp.smoothing.prior import Prior, Smoother
from fasthp.sphere.healpix import ang2pix
from fasthp.sphere.levels import EquirectLevels, HealpixLevels, Levels
from fasthp.sphere.rings import healpix_rings

# From the order that suits the map's own pixels to that for the scales below them. A beam makes those smoother at
# first; a high order rings where a pixel has many children, and a membrane creases.
HALVING_ORDERS = {1: 1, 2: 3, 3: 3, 4: 3}
FINER_ORDERS = {1: 2, 2: 2, 3: 2, 4: 3}
STEPS = 150


class Subdivision:
    def __init__(self, coarse: Levels, fine: Levels, device: torch.device) -> None:
        """Both have one grid. A fine cell that lies in no coarse one gets a parent of its own."""
        self._smoother, coarse_cells = Smoother(fine.rings[0], device), coarse.rings[0].cells
        runs = torch.arange(fine.rings[0].cells, device=device).split(backend_for(device).batch_size)
        self._parents = torch.cat([_parents(coarse, *pyramid_of(fine, device).centres(0, cells)) for cells in runs])
        orphans = (self._parents < 0).nonzero()[:, 0]
        self._parents[orphans] = coarse_cells + torch.arange(len(orphans), device=device, dtype=torch.int32)
        self._children = torch.bincount(self._parents, minlength=coarse_cells).clamp_(min=1).float()
        self._factor = float(self._children.max())

    def solve(self, start: Tensor, means: Tensor, prior: Prior, floor: float) -> Tensor:
        """Return fine values, none below `floor`, that have the coarse `means`."""
        wanted = self._means(start)
        wanted[: len(means)] = means
        order = (HALVING_ORDERS if self._factor <= 4 else FINER_ORDERS)[prior.order]
        prior = Prior(order, 0.0, prior.tension / self._factor, prior.zonal)
        values = self._smoother.constrained(self._centred(start) + self._spread(wanted), self._centred, prior, STEPS)
        if values.min() < floor:  # what is cut off comes from the rest of the same pixel
            above = values.sub_(floor).clamp_(min=0)
            values = floor + above * self._spread((wanted - floor).clamp(min=0) / self._means(above).clamp(min=1e-30))
        return values

    def _centred(self, values: Tensor) -> Tensor:
        return values - self._spread(self._means(values))

    def _means(self, values: Tensor) -> Tensor:
        sums = torch.zeros_like(self._children)
        if values.is_cuda:  # each device has one of the two that adds in a fixed order
            return sums.index_put_((self._parents,), values, accumulate=True).div_(self._children)
        return sums.index_add_(0, self._parents, values).div_(self._children)

    def _spread(self, means: Tensor) -> Tensor:
        return means.index_select(0, self._parents)


def _parents(coarse: Levels, theta: Tensor, phi: Tensor) -> Tensor:
    """Return the cells (int32) that hold the directions, or -1 where there is none."""
    rings = coarse.rings[0]
    if isinstance(coarse, HealpixLevels):
        pixels = ang2pix(coarse.nsides[0], theta, phi, nest=False)
        ring_start = torch.tensor(healpix_rings(coarse.nsides[0]).start, device=theta.device)
        ring = torch.searchsorted(ring_start, pixels, right=True) - 1
        cell = pixels - ring_start[ring]
    else:
        ring, cell = _nearest(coarse, theta, phi)
    columns = rings.start, rings.count, rings.first, rings.stored
    start, count, first, stored = (torch.tensor(column, device=theta.device)[ring] for column in columns)
    place = (cell - first) % count
    return torch.where((place < stored) & (theta > 0) & (theta < math.pi), start + place, -1).int()


def _nearest(coarse: EquirectLevels, theta: Tensor, phi: Tensor) -> tuple[Tensor, Tensor]:
    rows = torch.tensor(coarse.rings[0].theta, device=theta.device)
    inside = theta.clamp(math.radians(90 - coarse.lats[0]), math.radians(90 - coarse.lats[-1]))
    turns = pyramid_of(coarse, theta.device).turned(phi) / (2 * math.pi)
    return torch.searchsorted((rows[1:] + rows[:-1]) / 2, inside), (turns * coarse.shapes[0][1]).round().long()
