"""A field as a map on some grid, which is worked out piece by piece as it is read."""

import math
import threading
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Protocol
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from fasthp.io.meaning import Meaning, accumulations
from fasthp.io.source import MapInfo, Source
from fasthp.models.axes import Choice, values_at
from fasthp.models.coverage import own_pixels
from fasthp.models.model import Time
from fasthp.ops.geometry import Pixels, Points
from fasthp.regridding import (
    Means,
    are_means,
    are_nested,
    covers,
    integrals,
    is_coarser,
    pixel_means,
    shares_of_room,
    solid_angles,
)
from fasthp.sphere.grids import TILE, Curvilinear, Grid, Scattered, same_pixels

_WHOLE_MAP = threading.RLock()  # so that of the threads that read a rendering, only one works out all of it
# For each field, the last grid that its accumulations were rendered on, and at each of its first steps there their
# means [2, accumulations, pixels], before and after they were made to keep their totals.
_ACCUMULATED: WeakKeyDictionary["Readable", tuple[tuple[Grid, bool], list[Tensor]]] = WeakKeyDictionary()


class Readable(Protocol):
    """What a rendering needs of a `Field`."""

    info: MapInfo
    meanings: Sequence[Meaning]
    device: torch.device
    dtype: torch.dtype
    batch_size: int

    def at(self, points: Points, time: Time, fill_gaps: bool) -> Tensor: ...

    def listed_tiles(self, grid: Grid) -> np.ndarray: ...


class Rendering(Source):
    """The field on one grid at one time, with the chosen values of its axes."""

    def __init__(
        self, field: Readable, info: MapInfo, time: float | None, choice: Choice, fill_gaps: bool, pixels: str | None
    ) -> None:
        self._choice = choice
        self.info, self._field, self._time, self._fill_gaps = info, field, time, fill_gaps
        self._own, kinds = field.info.grid, [meaning.kind for meaning in field.meanings]
        self._means = are_means(self._own, info.grid, pixels)
        regridded = not (isinstance(info.grid, Scattered) or same_pixels(self._own, info.grid))
        self._totals = [place for place, kind in enumerate(kinds) if kind == "total" and regridded]
        self._unblended = [place for place, kind in enumerate(kinds) if kind in ("class", "angle")]
        self._blended = [place for place, kind in enumerate(kinds) if kind not in ("class", "angle", "total")]
        self._placed = info.grid.mesh.placed.ravel() if regridded and isinstance(info.grid, Curvilinear) else None

    def read(self, start: int, stop: int) -> np.ndarray:
        tiles = torch.tensor(self.tiles[start:stop], device=self._field.device)
        pieces = (Pixels(self.info.grid, piece, TILE) for piece in tiles.split(self._field.batch_size // TILE))
        values = torch.cat([self.values(pixels) for pixels in pieces], 1).cpu().numpy()
        values = values.reshape(len(values), -1, TILE)
        values[:, -1, self.info.npix - self.tiles[stop - 1] * TILE :] = np.nan
        return values

    def values(self, pixels: Pixels) -> Tensor:
        if self._conserves:
            with _WHOLE_MAP:
                values = self._conserved[:, own_pixels(self.info.grid, pixels)]
        else:
            values = self._regridded(pixels, self._fill_gaps).values
        for column in self._totals:
            values[column] += values[column].abs() * self._shortfalls[column]
        return values_at(self._field.info, self._field.meanings, values, self._choice, extend=self._fill_gaps)

    def _regridded(self, pixels: Pixels, fill_gaps: bool) -> Means:
        field, count = self._field, len(self._field.info.columns)

        def read(points: Points) -> Tensor:
            """Totals are blended as densities. A missing part of a pixel adds nothing to its total."""
            values = field.at(points, self._time, fill_gaps)
            if not self._totals:
                return values
            values, areas = values.double(), solid_angles(self._own, points)
            densities = [values[column].nan_to_num(0.0) / areas for column in self._totals]
            return torch.cat([values, torch.stack(densities)])

        if self._means:
            values, room = pixel_means(read, self._own, pixels, field.batch_size)
        else:
            values = read(pixels)
            room = values.new_zeros(()).expand(values.shape)
        values, densities = values.split([count, len(self._totals)])
        for column, density in zip(self._totals, densities, strict=True):
            values[column] = (density * solid_angles(pixels.grid, pixels)).where(values[column].isfinite(), math.nan)
        if self._means and self._unblended:
            centres = field.at(pixels, self._time, fill_gaps)
            for column in self._unblended:
                values[column] = centres[column]
        if self._placed is not None:
            values = values.where(torch.from_numpy(self._placed).to(field.device)[pixels.numbers()], math.nan)
        return Means(values.to(field.dtype), room[:count].to(field.dtype))

    @cached_property
    def _conserves(self) -> bool:
        """Whether these are means that may miss the field's integral, and have one to keep."""
        grid, own = self.info.grid, self._own
        if not (self._means and self._blended and is_coarser(grid, own)) or are_nested(own, grid):
            return False
        return not (self._field.info.partial or isinstance(own, Curvilinear)) and covers(grid, own)

    @cached_property
    def _conserved(self) -> Tensor:
        """The whole map of means [columns, pixels], moved a little so that they keep their integrals."""
        field, grid, own = self._field, self.info.grid, self._own
        means = (self._regridded(pixels, self._fill_gaps) for pixels in self._pieces(grid))
        values, room = (torch.cat(parts, 1) for parts in zip(*means, strict=True))
        growing, (history, step) = accumulations(field.meanings), self._history()
        plain = values[growing]
        if growing and step:
            # It keeps what the last step was moved by, and moves by less than it has grown, so that it cannot fall.
            before, moved = history[step - 1].nan_to_num(0.0)
            values[growing] += (moved - before) * (plain / before).nan_to_num(0.0).clamp(0, 1)
            room[growing] = torch.minimum(room[growing], (plain - before).abs().nan_to_num(0.0))

        def total(on: Grid, read: Callable[[Pixels], Tensor]) -> Tensor:
            return torch.stack([integrals(read(pixels), pixels) for pixels in self._pieces(on)]).sum(0)

        shares = shares_of_room(
            total(own, lambda pixels: field.at(pixels, self._time, self._fill_gaps)),
            total(grid, lambda pixels: values[:, pixels.numbers()]),
            total(grid, lambda pixels: room[:, pixels.numbers()]),
        )
        for column in self._blended:
            values[column] += shares[column] * room[column]
        if growing and field.info.times and step == len(history) and self._time in field.info.times.values:
            history.append(torch.stack([plain, values[growing]]))
        return values

    def _history(self) -> tuple[list[Tensor], int]:
        """Return a series' entry in _ACCUMULATED, with all the steps before this time, and how many those are."""
        field, key = self._field, (self.info.grid, self._fill_gaps)
        if self._time is None or field.info.times is None or not accumulations(field.meanings):
            return [], 0
        if field not in _ACCUMULATED or _ACCUMULATED[field][0] != key:
            _ACCUMULATED[field] = key, []
        times, history = field.info.times.values, _ACCUMULATED[field][1]
        step = bisect_left(times, self._time)
        for time in times[len(history) : step]:
            _ = Rendering(field, self.info, time, {}, self._fill_gaps, "means")._conserved
        return history, step

    @cached_property
    def _shortfalls(self) -> Tensor:
        """For each column, what the regridded values lack of its sum, as a share of their sizes."""
        field = self._field
        if not covers(self.info.grid, self._own):
            return torch.zeros(len(field.info.columns), dtype=torch.float64, device=field.device)

        def sums(grid: Grid, read: Callable[[Pixels], Tensor]) -> Tensor:
            parts = (read(pixels).double().where(pixels.within(), 0.0) for pixels in self._pieces(grid))
            return torch.stack([torch.stack([values.nansum(1), values.abs().nansum(1)]) for values in parts]).sum(0)

        wanted, _ = sums(self._own, lambda pixels: field.at(pixels, self._time, False))
        found, size = sums(self.info.grid, lambda pixels: self._regridded(pixels, False).values)
        return ((wanted - found) / size).where(size > 0, 0.0)

    def _pieces(self, grid: Grid) -> Iterator[Pixels]:
        tiles = torch.from_numpy(self._field.listed_tiles(grid)).to(self._field.device)
        return (Pixels(grid, piece, TILE) for piece in tiles.split(self._field.batch_size // TILE))
