"""A field as a map on some grid, which is worked out piece by piece as it is read."""

import math
import threading
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import cached_property
from typing import NamedTuple, Protocol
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
    conserve,
    covers,
    integrals,
    is_coarser,
    pixel_means,
    regional_means,
    solid_angles,
)
from fasthp.sphere.grids import TILE, Curvilinear, Grid, LatLon, Scattered, same_pixels

_WHOLE_MAP = threading.RLock()  # so that of the threads that read a rendering, only one works out all of it
REMEMBERED_STEPS = 8
FALLING = 1e-3  # the share of its sum by which a running sum may fall in places, through rounding


class Readable(Protocol):
    """What a rendering needs of a `Field`."""

    info: MapInfo
    meanings: Sequence[Meaning]
    device: torch.device
    dtype: torch.dtype
    batch_size: int

    def at(self, points: Points, time: Time, fill_gaps: bool) -> Tensor: ...

    def listed_tiles(self, grid: Grid) -> np.ndarray: ...


class _Growth(NamedTuple):
    """How a series' running sums were moved to keep their totals, on the last grid that they were rendered on."""

    grid: Grid
    fill_gaps: bool
    columns: list[int]
    steps: dict[int, Tensor]  # the last few: their means [2, columns, pixels], before and after


_GROWTHS: WeakKeyDictionary[Readable, _Growth] = WeakKeyDictionary()


class Rendering(Source):
    """The field on one grid at one time, with the chosen values of its axes."""

    def __init__(
        self, field: Readable, info: MapInfo, time: float | None, choice: Choice, fill_gaps: bool, pixels: str | None
    ) -> None:
        self._choice, self._ring_order = choice, False
        self.info, self._field, self._time, self._fill_gaps = info, field, time, fill_gaps
        self._own, kinds = field.info.grid, [meaning.kind for meaning in field.meanings]
        self._means = are_means(self._own, info.grid, pixels)
        regridded = not (isinstance(info.grid, Scattered) or same_pixels(self._own, info.grid))
        self._totals = [place for place, kind in enumerate(kinds) if kind == "total" and regridded]
        self._unblended = [place for place, kind in enumerate(kinds) if kind in ("class", "angle")]
        self._placed = info.grid.mesh.placed.ravel() if regridded and isinstance(info.grid, Curvilinear) else None

    def along_rings(self) -> Source | None:
        other = copy(self)
        other._ring_order = True
        return None if self.info.partial else other

    def read(self, start: int, stop: int) -> np.ndarray:
        tiles = torch.tensor(self.tiles[start:stop], device=self._field.device).split(self._field.batch_size // TILE)
        pieces = (Pixels(self.info.grid, piece, TILE, ring_order=self._ring_order) for piece in tiles)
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

        if self._means and not (fill_gaps or self._own.whole_sphere) and isinstance(self._own, LatLon | Curvilinear):
            values, room = regional_means(read, self._own, pixels, field.batch_size, count + len(self._totals))
        elif self._means:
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
        if not (self._means and is_coarser(grid, own)) or are_nested(own, grid):
            return False
        return not (self._field.info.partial or isinstance(own, Curvilinear)) and covers(grid, own)

    @cached_property
    def _conserved(self) -> Tensor:
        """The whole map of means [columns, pixels], moved a little so that they keep their integrals."""
        field, grid, own = self._field, self.info.grid, self._own
        means = (self._regridded(pixels, self._fill_gaps) for pixels in self._pieces(grid))
        values, room = (torch.cat(parts, 1) for parts in zip(*means, strict=True))
        times = field.info.times.values if field.info.times else ()
        step = 0 if self._time is None else bisect_left(times, self._time)
        _, _, growing, history = self._growth(times, step)
        plain = values[growing]
        if growing and step:
            # It keeps what the last step was moved by, and moves by less than it has grown, so that it cannot fall.
            before, moved = history[step - 1].nan_to_num(0.0)
            values[growing] += (moved - before) * (plain / before).nan_to_num(0.0).clamp(0, 1)
            room[growing] = torch.minimum(room[growing], (plain - before).abs().nan_to_num(0.0))

        def total(on: Grid, read: Callable[[Pixels], Tensor]) -> Tensor:
            return torch.stack([integrals(read(pixels), pixels) for pixels in self._pieces(on)]).sum(0)

        wanted = total(own, lambda pixels: field.at(pixels, self._time, self._fill_gaps))
        for column in self._totals + self._unblended:
            room[column] = 0
        conserve(Means(values, room), wanted, lambda whole: total(grid, lambda pixels: whole[:, pixels.numbers()]))
        if growing and self._time in times:
            history[step] = torch.stack([plain, values[growing]])
            if len(history) > REMEMBERED_STEPS:
                del history[next(iter(history))]
        return values

    def _growth(self, times: Sequence[float], step: int) -> _Growth:
        """Return the field's, with the step before `step` in it."""
        field, key = self._field, (self.info.grid, self._fill_gaps)
        if field not in _GROWTHS or _GROWTHS[field][:2] != key:
            _GROWTHS[field] = _Growth(*key, self._running_sums(times), {})
        growth = _GROWTHS[field]
        first = max((known + 1 for known in growth.steps if known < step), default=0)
        for time in times[first:step] if growth.columns else ():
            _ = Rendering(field, self.info, time, {}, self._fill_gaps, "means")._conserved
        return growth

    def _running_sums(self, times: Sequence[float]) -> list[int]:
        """Return the accumulations that go on from step to step, and do not start anew at each."""
        field = self._field
        if len(times) < 2 or not (columns := accumulations(field.meanings)):
            return []
        ends = ([field.at(pixels, time, False)[columns] for time in times[-2:]] for pixels in self._pieces(self._own))
        parts = [torch.stack([(before - last).clamp(min=0), last.abs()]).nansum(2) for before, last in ends]
        falls, sums = torch.stack(parts).sum(0)
        return [column for column, rises in zip(columns, (falls <= FALLING * sums).tolist(), strict=True) if rises]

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
