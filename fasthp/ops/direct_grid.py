"""Grids that are read with no network."""

from collections.abc import Iterable
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from fasthp.kernels.operands import FIXED_POINT_UNIT, Directions, Samples
from fasthp.ops.backend import backend_for, large_zeros, running_on
from fasthp.ops.geometry import Pixels, Points, pyramid_of, wants_gradient
from fasthp.sphere.grids import TILE, Healpix, Rings
from fasthp.sphere.levels import HealpixLevels, Levels
from fasthp.sphere.pixels import tiles_to_ring


class DirectGrid:
    """The sum of a pyramid's levels. `table` is [cells, outputs]."""

    def __init__(self, levels: Levels, outputs: int, device: torch.device) -> None:
        self.levels, self.outputs, self.device = levels, outputs, device
        self.backend, self.pyramid = backend_for(device), pyramid_of(levels, device)
        self.table = large_zeros((self.pyramid.rows, outputs), torch.float32, device)

    def __call__(self, points: Points) -> Tensor:
        """Return [outputs, n]."""
        if isinstance(points, Pixels) and (cells := self.cells_of(points)) is not None:
            return self.table.squeeze(1).index_select(0, cells).view(-1, self.outputs).T.contiguous()
        samples = self.pyramid.samples(points)
        if isinstance(samples, Directions) and wants_gradient(samples, self.table):
            from fasthp.ops.autograd import interpolate

            return interpolate(self.table, self.pyramid.stencils, *samples).unflatten(0, (-1, self.outputs)).sum(0)
        return self.at(samples)

    def cells_of(self, pixels: Pixels) -> Tensor | None:
        """Return the rows of the table, if it is a whole HEALPix map and these are its pixels."""
        grid = pixels.grid
        if not (isinstance(grid, Healpix) and self.levels == HealpixLevels((grid.nside,))):
            return None
        if not pixels.nested:
            return pixels.numbers()
        return tiles_to_ring(grid.nside, pixels.tiles) if pixels.tile_size == TILE <= grid.nside**2 else None

    def at(self, samples: Samples) -> Tensor:
        sums = self.table.new_empty((self.outputs, samples.size))
        with running_on(self.device):
            self.backend.lookup(self.table, self.pyramid.stencils, samples, None, sums)
        return sums

    def stores(self, points: Points) -> bool:
        """Whether a grid that covers only a region has cells at all these points."""
        if not self.pyramid.stencils.windowed:
            return True
        weights = self.table.new_empty((1, points.size))
        with running_on(self.device):
            self.backend.lookup(self._ones, self.pyramid.stencils, self.pyramid.samples(points), None, weights)
        return bool((weights > 0.5).all())

    @cached_property
    def _ones(self) -> Tensor:
        return self.table.new_ones((len(self.table), 1))

    def at_cells(self, rings: Rings) -> Tensor:
        """Return [outputs, cells] at the cells of another grid in the same frame."""
        values, size = self.table.new_empty((self.outputs, rings.cells)), self.backend.batch_size
        for out, samples in zip(values.split(size, 1), self.pyramid.cells(rings, size), strict=True):
            out.copy_(self.at(samples)[:, : out.shape[1]])
        return values

    def spread_cells(self, rings: Rings, values: Tensor) -> Tensor:
        """Return the transpose of `at_cells`, as `spread` does."""
        size = self.backend.batch_size
        runs = zip(self.pyramid.cells(rings, size), values.split(size, 1), strict=True)
        return self._spread(
            ((samples, functional.pad(run, (0, samples.size - run.shape[1]))) for samples, run in runs), values
        )

    def spread(self, points: Points, values: Tensor) -> Tensor:
        """Return the lookup's transpose [k, cells] of `values` [k, n], with the same bits in every run."""
        return self._spread([(self.pyramid.samples(points), values)], values)

    def _spread(self, runs: Iterable[tuple[Samples, Tensor]], values: Tensor) -> Tensor:
        cells = values.new_zeros((self.pyramid.rows, len(values)), dtype=self.backend.ordered_dtype)
        scale = 1.0 if cells.is_floating_point() else values.abs().max().clamp(min=1e-30)  # to suit fixed point
        for samples, run in runs:
            self.backend.scatter(cells, self.pyramid.stencils, samples, None, run.contiguous() / scale)
        return (cells if cells.is_floating_point() else cells * (scale * FIXED_POINT_UNIT)).T.contiguous()
