"""A smooth surface through the cells of one grid. kernels/spline.py has the formula.

Its coefficients are a polynomial of the B-spline's own blur, applied to the values, so that it needs no solver and a
pixel is felt only a few cells away. The polynomial follows the local roughness: it undoes the blur where the field is
resolved, and pulls towards the local mean where neighbours have nothing in common.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fasthp.kernels.operands import (
    BLURRED,
    COEFFICIENT,
    EASING,
    MARGIN,
    PIXEL,
    REJECTED,
    SMALLEST_SQUARE,
    TRUSTED,
    Directions,
    Samples,
    SplineRings,
)
from fasthp.ops.backend import backend_for, large_zeros, running_on
from fasthp.ops.geometry import Bands, Points, Pyramid, last_not_above, outside_transforms, pyramid_of, wants_gradient
from fasthp.sphere.chart import chart_of
from fasthp.sphere.grids import Rings
from fasthp.sphere.levels import Levels, one_level_of

COARSENESS = 8  # of the grid on which roughness is averaged
# With H for the values less their blur, the coefficients are the values plus multiples of H, HH and HHH. These are
# least-squares fits for band-limited skies, weather and white noise, at the |HH| / |H| that each has.
ROUGHNESSES = (0.54, 0.60, 0.645, 0.69)
MULTIPLES = ((1.9, -5.0, 12.5), (1.2, 0.0, 0.0), (0.0, 0.0, 0.0), (-6.0, 0.0, 0.0))
MARGIN_SIZE = 4.0  # in typical values of |H|
FLAT = 1e-30  # stands in for an H of zero, in standard deviations


class Spline(Bands):
    """Its table has a cell at each pole, and four columns for each field."""

    @outside_transforms()
    def __init__(self, levels: Levels, values: Tensor, linear: Sequence[int] = ()) -> None:
        """`values` [cells, fields] lie on the one grid of `levels`. The `linear` fields get no correction."""
        own = levels.rings[0]
        self._rings, self.backend = _from_pole_to_pole(own), backend_for(values.device)
        super().__init__(self._rings.theta, values.device, levels.frame, levels.chart)
        entries = torch.from_numpy(_entries(self._rings)).to(self.device)
        self.geometry = SplineRings(entries, torch.from_numpy(self.edges).to(self.device))
        self.table = large_zeros((values.shape[1], self._rings.cells, 4), torch.float32, self.device)
        pixels = self.table[:, :, PIXEL]
        if self._rings.cells == own.cells:
            pixels.copy_(values.T)
            if levels.chart and levels.chart.mesh.period:
                self._join_fold(levels, values)
        else:
            counts = self._rings.stored.tolist()
            pixels[:, 1:-1] = values.T
            pixels[:, 0] = _at_pole(values[: counts[1]], values[counts[1] :][: counts[2]])
            pixels[:, -1] = _at_pole(values[-counts[-2] :], values[: -counts[-2]][-counts[-3] :])
        with running_on(self.device):
            for field, table in enumerate(self.table.split(1)):
                if field not in linear:
                    self._prepare(table, values[:, field], pyramid_of(one_level_of(levels, COARSENESS), self.device))

    def __call__(self, points: Points) -> Tensor:
        """Return [fields, n], differentiably if directions ask for it."""
        samples = self.samples(points)
        if isinstance(samples, Directions) and wants_gradient(samples):
            return self.in_torch(samples)
        return self.at(samples)

    def at(self, samples: Samples) -> Tensor:
        with running_on(self.device):
            return self.backend.spline(self.table, self.geometry, samples, None)

    def in_torch(self, samples: Directions) -> Tensor:
        """As `at`, in float64 operations that autograd can follow to any order."""
        entries, edges = self.geometry
        band = last_not_above(edges, samples.theta).clamp(0, len(edges) - 2)
        position = ((samples.theta - edges[band]) / edges.diff()[band]).clamp(0, 1)
        steps = torch.arange(4, device=self.device)[:, None]
        offset, count, stored, phase = entries[band + steps].long().permute(2, 0, 1)[:, :, None]  # [rings, 1, n]
        along = samples.phi / (2 * math.pi) * count - phase / 2
        west = along.detach().floor()
        cell = (west.long() - 1 + steps) % count
        cells = self.table[:, offset + torch.minimum(cell, stored - 1) * (2 * cell < stored + count)].double()
        fraction, south = (along - west)[:, 0], _eased(position)
        cubic = cubic_weights(position)[:, None] * cubic_weights(fraction).transpose(0, 1)
        east = _eased(fraction[1:3])
        weights = torch.stack([1 - south, south])[:, None] * torch.stack([1 - east, east], 1)
        _, pixels, blurs, margins = cells[:, 1:3, 1:3].unbind(-1)
        linear = (weights * pixels).sum((1, 2))
        fade = south.where(band == 0, 1.0) * (1 - south).where(band == len(edges) - 2, 1.0)
        correction = ((cubic * cells[..., COEFFICIENT]).sum((1, 2)) - (weights * blurs).sum((1, 2))) * fade
        side = correction.detach().sign()[:, None, None]
        reach = (side * (pixels - linear[:, None, None]) + margins).clamp(min=0)
        room = (weights * reach.square()).sum((1, 2)) + SMALLEST_SQUARE
        doubt = ((correction.square() / room - TRUSTED) / (REJECTED - TRUSTED)).clamp(0, 1)
        return (linear + correction * (1 - doubt.square() * (3 - 2 * doubt))).float()

    def _join_fold(self, levels: Levels, values: Tensor) -> None:
        """Give the rows in a chart's margin the values that lie there, where its edge meets itself."""
        assert levels.chart is not None
        chart, pyramid, rings = chart_of(levels.chart, self.device), pyramid_of(levels, self.device), self._rings
        north, south = levels.chart.lattice.theta[[0, -1]]
        beyond = np.repeat(
            (rings.count > 1) & ((rings.theta < north - 1e-9) | (rings.theta > south + 1e-9)), rings.count
        )
        cells = torch.from_numpy(np.flatnonzero(beyond)).to(self.device)
        indices, folded = chart.across_fold(chart.from_lattice(*pyramid.in_frame(pyramid.centres(0, cells))))
        there = values.new_empty((values.shape[1], len(cells)))
        with running_on(self.device):
            self.backend.lookup(values, pyramid.stencils, Directions(*chart.on_lattice(indices)), None, there)
        self.table[:, cells, PIXEL] = there.where(folded, values[cells].T)

    def _prepare(self, table: Tensor, pixels: Tensor, coarse: Pyramid) -> None:
        """Work out one field's other columns from its pixels. Two of them hold H and HH meanwhile."""
        size, once, twice = self.backend.batch_size, BLURRED, MARGIN
        runs = list(
            zip(table[0].split(size), self.cells(self._rings, size), coarse.cells(self._rings, size), strict=True)
        )

        def blurred(column: int, cells: Tensor, samples: Samples) -> Tensor:
            return self.backend.spline(table, self.geometry, samples, column)[0, : len(cells)]

        def local(grid: Tensor, cells: Tensor, samples: Samples) -> Tensor:
            values = table.new_empty((grid.shape[1], samples.size))
            self.backend.lookup(grid, coarse.stencils, samples, None, values)
            return values[:, : len(cells)]

        for cells, samples, _ in runs:
            cells[:, once] = cells[:, PIXEL] - blurred(PIXEL, cells, samples)
        sums = table.new_zeros((coarse.rows, 3), dtype=self.backend.ordered_dtype)
        for cells, samples, on_coarse in runs:
            cells[:, twice] = cells[:, once] - blurred(once, cells, samples)
            terms = table.new_zeros((3, samples.size))
            terms[:2, : len(cells)], terms[2, : len(cells)] = cells[:, once : twice + 1].T.abs().add_(FLAT).log_(), 1
            self.backend.scatter(sums, coarse.stencils, on_coarse, None, terms)
        typical, typical_twice = (sums[:, :2] / sums[:, 2:]).nan_to_num_(math.log(FLAT)).exp_().T
        multiples, margins = _multiples(typical_twice / typical), MARGIN_SIZE * typical[:, None]
        for cells, samples, on_coarse in runs:
            terms = torch.stack([cells[:, once], cells[:, twice], cells[:, twice] - blurred(twice, cells, samples)])
            cells[:, COEFFICIENT] = cells[:, PIXEL] + terms.mul_(local(multiples, cells, on_coarse)).sum(0)
        # With no margin beyond the extremes, the surface stays within the range of the data.
        low, high = pixels.aminmax()
        for cells, samples, on_coarse in runs:
            cells[:, BLURRED] = blurred(COEFFICIENT, cells, samples)
            inside = torch.minimum(cells[:, PIXEL] - low, high - cells[:, PIXEL])
            cells[:, MARGIN] = torch.minimum(local(margins, cells, on_coarse)[0], inside)


def _at_pole(first: Tensor, second: Tensor) -> Tensor:
    """From the two nearest rings: their means lie on a parabola. It may not leave their range."""
    both = torch.cat([first, second])
    return (first.mean(0) + (first.mean(0) - second.mean(0)) / 3).clamp(both.amin(0), both.amax(0))


def _multiples(roughness: Tensor) -> Tensor:
    """Return [cells, 3]: MULTIPLES, interpolated."""
    columns = [torch.full_like(roughness, multiple) for multiple in MULTIPLES[0]]
    for (low, high), changes in zip(pairwise(ROUGHNESSES), np.diff(MULTIPLES, axis=0), strict=True):
        share = ((roughness - low) / (high - low)).clamp_(0, 1)
        for column, change in zip(columns, changes, strict=True):
            column.add_(share, alpha=change)
    return torch.stack(columns, 1)


def cubic_weights(t: Tensor) -> Tensor:
    u = 1 - t
    return torch.stack([u**3 / 6, 2 / 3 - t**2 * (1 - t / 2), 2 / 3 - u**2 * (1 - u / 2), t**3 / 6])


def _eased(t: Tensor) -> Tensor:
    start, end = t.clamp(max=EASING), (t - (1 - EASING)).clamp(min=0)
    return (t - start + (start**2 - end**2) / (2 * EASING)) / (1 - EASING)


def _from_pole_to_pole(rings: Rings) -> Rings:
    """Return the rings that store any cell, with one cell at each pole."""
    if rings.theta[0] == 0:
        return rings
    kept = rings.stored > 0
    poles: dict[str, Any] = {"theta": (0, math.pi), "count": 1, "shifted": 0, "first": 0, "stored": 1}
    return Rings(**{name: np.pad(getattr(rings, name)[kept], 1, constant_values=pole) for name, pole in poles.items()})


def _entries(rings: Rings) -> np.ndarray:
    ring = np.concatenate([[1], np.arange(len(rings.count)), [-2]])
    count, across = rings.count[ring], np.pad(np.zeros_like(rings.count), 1, constant_values=1)
    phase = (2 * rings.first[ring] + rings.shifted[ring] + across * count) % (2 * count)
    return np.stack([rings.start[ring], count, rings.stored[ring], phase], 1).astype(np.int32)
