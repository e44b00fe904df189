"""A field as a map on some grid, which is worked out piece by piece as it is read."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from fasthp.io.meaning import Meaning
from fasthp.io.source import MapInfo, Source
from fasthp.models.axes import Choice, values_at
from fasthp.models.model import Time
from fasthp.ops.geometry import Pixels, Points
from fasthp.regridding import are_means, covers, pixel_means, solid_angles
from fasthp.sphere.grids import TILE, Grid, Scattered, same_pixels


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

    def read(self, start: int, stop: int) -> np.ndarray:
        tiles = torch.tensor(self.tiles[start:stop], device=self._field.device)
        pieces = (Pixels(self.info.grid, piece, TILE) for piece in tiles.split(self._field.batch_size // TILE))
        values = torch.cat([self.values(pixels) for pixels in pieces], 1).cpu().numpy()
        values = values.reshape(len(values), -1, TILE)
        values[:, -1, self.info.npix - self.tiles[stop - 1] * TILE :] = np.nan
        return values

    def values(self, pixels: Pixels) -> Tensor:
        values = self._regridded(pixels, self._fill_gaps)
        for column in self._totals:
            values[column] += values[column].abs() * self._shortfalls[column]
        return values_at(self._field.info, self._field.meanings, values, self._choice, extend=self._fill_gaps)

    def _regridded(self, pixels: Pixels, fill_gaps: bool) -> Tensor:
        field = self._field

        def read(points: Points) -> Tensor:
            """Totals are blended as densities. A missing part of a pixel adds nothing to its total."""
            values = field.at(points, self._time, fill_gaps)
            if not self._totals:
                return values
            values, areas = values.double(), solid_angles(self._own, points)
            densities = [values[column].nan_to_num(0.0) / areas for column in self._totals]
            return torch.cat([values, torch.stack(densities)])

        values = pixel_means(read, self._own, pixels, field.batch_size) if self._means else read(pixels)
        values, densities = values.split([len(field.info.columns), len(self._totals)])
        for column, density in zip(self._totals, densities, strict=True):
            values[column] = (density * solid_angles(pixels.grid, pixels)).where(values[column].isfinite(), math.nan)
        if self._means and self._unblended:
            centres = field.at(pixels, self._time, fill_gaps)
            for column in self._unblended:
                values[column] = centres[column]
        return values.to(field.dtype)

    @cached_property
    def _shortfalls(self) -> Tensor:
        """For each column, what the regridded values lack of its sum, as a share of their sizes."""
        field = self._field
        if not covers(self.info.grid, self._own):
            return torch.zeros(len(field.info.columns), dtype=torch.float64, device=field.device)

        def sums(grid: Grid, read: Callable[[Pixels], Tensor]) -> Tensor:
            parts = []
            for tiles in torch.from_numpy(field.listed_tiles(grid)).to(field.device).split(field.batch_size // TILE):
                inside = (tiles[:, None] * TILE + torch.arange(TILE, device=field.device)).flatten() < grid.size
                values = read(Pixels(grid, tiles, TILE)).double().where(inside, 0.0)
                parts.append(torch.stack([values.nansum(1), values.abs().nansum(1)]))
            return torch.stack(parts).sum(0)

        wanted, _ = sums(self._own, lambda pixels: field.at(pixels, self._time, False))
        found, size = sums(self.info.grid, lambda pixels: self._regridded(pixels, False))
        return ((wanted - found) / size).where(size > 0, 0.0)
