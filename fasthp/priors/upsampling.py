"""Upsampling. Means give the smoothest finer map that has them; points give kriging that follows the local grain.

Fronts and ridges are smoother along their length than across it. Each square of four points gets the filter
whose distances are stretched to suit the gradients around it.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fasthp.kernels.operands import Directions
from fasthp.ops.backend import add_at, backend_for
from fasthp.ops.geometry import pyramid_of
from fasthp.priors.smoothness import Prior, Smoother, Taming, Tick
from fasthp.sphere.grids import healpix_rings
from fasthp.sphere.levels import EquirectLevels, HealpixLevels, Levels
from fasthp.sphere.pixels import ang2pix

SIDE = 8  # points that a filter reads each way
ANGLES, STRENGTHS = 16, 8  # of the grain, for which filters are made
STRETCH = 0.7  # the share of the measured anisotropy that is believed
EXPONENTS = {1: 1.3, 2: 2.2, 3: 3.0, 4: 5.0}  # of the distance in the covariance, for each order of prior
VALUES_A_PIECE = 1 << 22
# From the order that suits the map's own pixels to that for the scales below them. A beam makes those smoother at
# first; a high order rings where a pixel has many children, and a membrane creases.
HALVING_ORDERS = {1: 1, 2: 3, 3: 3, 4: 3}
FINER_ORDERS = {1: 2, 2: 2, 3: 2, 4: 3}
STEPS = 150
TAMED_ROUNDS = 3
VALLEY = 0.5  # the share of its height above the usual by which a bright region may dip further
MOAT = 2.0  # the deepest that is allowed, in usual steps from one pixel to the next


def between_points(coarse: EquirectLevels, fine: EquirectLevels, cells: Tensor, prior: Prior) -> Tensor:
    """Return the values of the `fine` level.

    A level's cells are a pole, the rows between and a pole. A row that lies at a pole is that one cell.
    """
    (rows, columns), inner = coarse.shapes[0], cells[1:-1].view(-1, coarse.shapes[0][1])
    north, south = (bool(abs(lat) > 90 - 1e-8) for lat in (coarse.lats[0], coarse.lats[-1]))
    image = torch.cat([cells[:1].expand(int(north), columns), inner, cells[-1:].expand(int(south), columns)])
    assert len(image) == rows
    image = steered(image, fine.shapes[0][1] // columns, prior, poles=(north, south))
    return torch.cat([cells[:1], image[int(north) : len(image) - south].flatten(), cells[-1:]])


def steered(values: Tensor, factor: int, prior: Prior, *, poles: tuple[bool, bool]) -> Tensor:
    """Return [(rows - 1) * factor + 1, columns * factor] for `values` [rows, columns], which wrap in longitude.

    `poles` tells whether the first and the last row lie at a pole.
    """
    filters = torch.from_numpy(_filters(factor, EXPONENTS[prior.order])).to(values.device)
    padded = _padded(values, poles)
    kinds, patches = _grain(padded), padded.unfold(0, SIDE, 1).unfold(1, SIDE, 1)[1:-1, 1:-1]
    rows, columns = values.shape
    fine = values.new_empty((rows - 1, columns, factor * factor))
    step = max(VALUES_A_PIECE // (columns * filters[0].numel()), 1)
    for start in range(0, rows - 1, step):
        part = slice(start, min(start + step, rows - 1))
        centre = values[part, :, None]  # taken out, so that float32 keeps the differences
        around = patches[part, :columns].flatten(2) - centre
        fine[part] = centre + (filters[kinds[part]] * around[:, :, None]).sum(3)
    fine = fine.view(rows - 1, columns, factor, factor).permute(0, 2, 1, 3).reshape(-1, columns * factor)
    last = (filters[0, :factor] * patches[-1, :columns].flatten(1)[:, None]).sum(2)
    return torch.cat([fine, last.view(1, -1)])


def _padded(values: Tensor, poles: tuple[bool, bool]) -> Tensor:
    """Add SIDE / 2 points on the north and west, and one more on the south and east."""
    rows, columns = values.shape
    ends = []
    for inward, at_pole in zip((values, values.flip(0)), poles, strict=True):
        mirrored = inward[torch.arange(1, SIDE // 2 + 2).clamp(max=rows - 1)]
        across = at_pole and columns % 2 == 0
        ends.append(mirrored.roll(columns // 2, 1) if across else 2 * inward[0] - mirrored)
    tall = torch.cat([ends[0][:-1].flip(0), values, ends[1]])
    return tall[:, torch.arange(-SIDE // 2, columns + SIDE // 2 + 1) % columns]


def _grain(padded: Tensor) -> Tensor:
    """Return each square's filter, [rows, columns], from the structure tensor of the smallest scales."""
    small = padded - _blurred(padded)
    down, right = small.diff(dim=0), small.diff(dim=1)
    down, right = down[:, 1:] + down[:, :-1], right[1:] + right[:-1]
    inner = slice(SIDE // 2, -SIDE // 2)
    xx, yy, xy = (_blurred(product)[inner, inner] for product in (right * right, down * down, right * down))
    angle = (torch.atan2(2 * xy, xx - yy) * (ANGLES / 2 / torch.pi)).round().long() % ANGLES
    strength = torch.hypot(xx - yy, 2 * xy) / (xx + yy).clamp(min=1e-30)
    return angle * STRENGTHS + (strength * STRENGTHS).long().clamp(0, STRENGTHS - 1)


def _blurred(image: Tensor) -> Tensor:
    """By a binomial filter whose deviation is 1.6 points."""
    image = functional.pad(image[None], (5, 5, 5, 5), "replicate")[0]
    for _ in range(10):
        image = (image[1:] + image[:-1]) / 2
        image = (image[:, 1:] + image[:, :-1]) / 2
    return image


@lru_cache(maxsize=4)
def _filters(factor: int, exponent: float) -> np.ndarray:
    """Return [ANGLES * STRENGTHS, factor^2, SIDE^2]. Each passes through the data, and is exact for cubics."""
    points = np.array(list(itertools.product(range(1 - SIDE // 2, 1 + SIDE // 2), repeat=2)), np.float64)
    wanted = np.array(list(itertools.product(range(factor), repeat=2))) / factor
    both = np.concatenate([points, wanted])
    drift = np.stack([both[:, 0] ** a * both[:, 1] ** b for a in range(4) for b in range(4 - a)])
    filters = []
    for angle, strength in itertools.product(np.arange(ANGLES) * np.pi / ANGLES, np.arange(0.5, STRENGTHS) / STRENGTHS):
        ratio = ((1 + strength) / (1 - strength)) ** (STRETCH / 4)
        metric = np.array([[np.sin(angle), np.cos(angle)], [np.cos(angle), -np.sin(angle)]]) * [[ratio], [1 / ratio]]
        rows = np.concatenate([np.linalg.norm((points[:, None] - both) @ metric.T, axis=2) ** exponent, drift])
        system = np.concatenate([rows[:, : SIDE**2], np.pad(drift[:, : SIDE**2].T, ((0, len(drift)), (0, 0)))], 1)
        filters.append(np.linalg.solve(system, rows[:, SIDE**2 :])[: SIDE**2].T)
    return np.array(filters, np.float32)


class Subdivision:
    def __init__(self, coarse: Levels, fine: Levels, device: torch.device, tick: Tick) -> None:
        """Both have one grid. A fine cell that lies in no coarse one gets a parent of its own."""
        self._smoother, coarse_cells = Smoother(fine.rings[0], device, tick), coarse.rings[0].cells
        self._coarse, self._fine = pyramid_of(coarse, device), pyramid_of(fine, device)
        self._parents = torch.cat([_parents(coarse, *self._coarse.in_frame(centres)) for centres in self._centres()])
        orphans = (self._parents < 0).nonzero()[:, 0]
        self._parents[orphans] = coarse_cells + torch.arange(len(orphans), device=device, dtype=torch.int32)
        self._children = torch.bincount(self._parents, minlength=coarse_cells).clamp_(min=1).float()
        self._factor = float(self._children.max())

    def solve(
        self, start: Tensor, means: Tensor, prior: Prior, bounds: tuple[float, float], taming: Taming | None
    ) -> Tensor:
        """Return fine values within `bounds` that have the coarse `means`."""
        wanted = self._means(start)
        wanted[: len(means)] = means
        order = (HALVING_ORDERS if self._factor <= 4 else FINER_ORDERS)[prior.order]
        prior = Prior(order, 0.0, prior.tension / self._factor, prior.zonal)
        values = self._smoothest(start, wanted, prior) if taming is None else self._tamed(start, wanted, prior, taming)
        return self._bounded(values, wanted, bounds, taming)

    def means(self, values: Tensor) -> Tensor:
        """Return the mean of the fine `values` in each coarse cell."""
        return self._means(values)[: self._coarse.rows]

    def bounded(self, values: Tensor, means: Tensor, bounds: tuple[float, float]) -> Tensor:
        """Return fine `values` that are near the coarse `means`, with just those means and within `bounds`."""
        wanted = self._means(values).clamp_(*bounds)
        wanted[: len(means)] = means
        return self._bounded(self._centred(values) + self._spread(wanted), wanted, bounds, None)

    def _bounded(self, values: Tensor, wanted: Tensor, bounds: tuple[float, float], taming: Taming | None) -> Tensor:
        for sign, bound in (-1, bounds[1]), (1, bounds[0]):
            floors = torch.full_like(wanted, sign * bound)
            if taming is not None and taming.has_sources(sign):
                floors = torch.maximum(floors, self._local_floors(sign * wanted, sign * taming.centre))
            values = sign * self._not_below(sign * values, sign * wanted, floors)
        return values

    def _not_below(self, values: Tensor, means: Tensor, floors: Tensor) -> Tensor:
        """What is cut off comes from the rest of the same pixel."""
        above = values - self._spread(floors)
        if above.min() >= 0:
            return values
        cut = self._spread(self._means((above < 0).float()) > 0)
        shares = (means - floors).clamp(min=0) / self._means(above.clamp_(min=0)).clamp(min=1e-30)
        return torch.where(cut, self._spread(floors) + above * self._spread(shares), values)

    def _local_floors(self, means: Tensor, usual: Tensor) -> Tensor:
        """Return a little less than the lowest pixel around each: a smooth surface would dig a moat beside a source."""
        lowest, backend = means.clone(), backend_for(means.device)
        for parents, centres in zip(self._parents.split(backend.batch_size), self._centres(), strict=True):
            rows, _ = backend.corners(self._coarse.stencils, self._coarse.samples(centres))
            lowest.scatter_reduce_(0, parents.long(), means[rows].amin(0), "amin")
        return lowest - MOAT * (means - lowest).median() - VALLEY * (lowest - usual).clamp(min=0)

    def _centres(self) -> Iterator[Directions]:
        runs = torch.arange(self._fine.rows, device=self._fine.device).split(backend_for(self._fine.device).batch_size)
        return (self._fine.centres(0, cells) for cells in runs)

    def _smoothest(self, start: Tensor, means: Tensor, prior: Prior) -> Tensor:
        return self._smoother.constrained(self._centred(start) + self._spread(means), self._centred, prior, STEPS)

    def _tamed(self, start: Tensor, means: Tensor, prior: Prior, taming: Taming) -> Tensor:
        """The mean of tamed values is not the tamed mean, so each round moves the means by what the last one missed."""
        values, goal = taming.apply(start), taming.apply(means)
        aim = goal
        for _ in range(TAMED_ROUNDS):
            values = self._smoothest(values, aim, prior)
            missed = goal - taming.apply(self._means(taming.undo(values)))
            aim = aim + missed
        values = taming.undo(values + self._spread(missed))
        return self._centred(values) + self._spread(means)

    def _centred(self, values: Tensor) -> Tensor:
        return values - self._spread(self._means(values))

    def _means(self, values: Tensor) -> Tensor:
        return add_at(torch.zeros_like(self._children), self._parents, values).div_(self._children)

    def _spread(self, means: Tensor) -> Tensor:
        return means.index_select(0, self._parents)


def cell_means(read: Callable[[Directions], Tensor], level: Levels, parts: int, device: torch.device) -> Tensor:
    """Return [k, cells]: the means of what `read` gives at `parts` x `parts` places in each cell, NaN aside."""
    fine, cells = pyramid_of(level.finer(parts, means=True) if parts > 1 else level, device), level.rings[0].cells
    sums, size = None, backend_for(device).batch_size
    for start in range(0, fine.rows, size):
        run = torch.arange(start, min(start + size, fine.rows), device=device)
        centres = fine.centres(0, run)
        values, parents = read(centres).T, _parents(level, *fine.in_frame(centres)) if parts > 1 else run
        sums = values.new_zeros((cells + 1, 2, values.shape[1])) if sums is None else sums
        add_at(sums, parents.where(parents >= 0, cells), torch.stack([values.nan_to_num(), values == values], 1))
    assert sums is not None
    return (sums[:-1, 0] / sums[:-1, 1]).T.contiguous()


def _parents(coarse: Levels, theta: Tensor, phi: Tensor) -> Tensor:
    """Return the cells (int32) that hold directions in the levels' frame, or -1 where there is none."""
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
    ring = torch.searchsorted((rows[1:] + rows[:-1]) / 2, inside)
    counts = torch.tensor(coarse.rings[0].count, device=theta.device)
    return ring, (phi / (2 * math.pi) * counts[ring]).round().long()
