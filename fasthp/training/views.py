"""A map as a model is trained on it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch

from fasthp.errors import InputError
from fasthp.io.map_info import Column
from fasthp.io.source import TILE, Series, Source, tile_count
from fasthp.kernels.operands import MAX_OUTPUTS
from fasthp.models.pairs import Pair, embed, find_pairs
from fasthp.ops.places import Places, directions
from fasthp.sphere.grids import LatLon


class Stacked(Source):
    """The steps of a series as one long map, each in whole tiles."""

    def __init__(self, series: Source) -> None:
        self.info, self._count, self._at = series.info, len(series.tiles), lru_cache(maxsize=16)(series.at)
        in_a_step = tile_count(self.info.npix)
        if in_a_step * TILE * self.info.steps >= 2**31:
            raise InputError("a model that takes the time as an input is limited to 2^31 values a field")
        self.tiles = (in_a_step * np.arange(self.info.steps)[:, None] + series.tiles).ravel()

    def read(self, start: int, stop: int) -> np.ndarray:
        firsts = range(start - start % self._count, stop, self._count)
        parts = [self._at(at // self._count).read(max(start - at, 0), min(stop - at, self._count)) for at in firsts]
        return np.concatenate(parts, 1)


def usable_pairs(source: Source) -> tuple[list[Pair], dict[int, float]]:
    """Return the pairs whose members have the same gaps, and the span of each member's values."""
    pairs = find_pairs(source.info)[: max(MAX_OUTPUTS - len(source.info.columns), 0)]
    low, high = np.full((2, len(source.info.columns)), np.nan)
    for step in source.steps() if pairs else ():
        for block in step.blocks():
            values = step.read(*block).reshape(len(low), -1)
            pairs = [p for p in pairs if np.array_equal(np.isnan(values[p.first]), np.isnan(values[p.second]))]
            low, high = np.fmin(low, np.fmin.reduce(values, 1)), np.fmax(high, np.fmax.reduce(values, 1))
    return pairs, {column: float(high[column] - low[column]) for pair in pairs for column in pair[:2]}


def embedded(source: Source, pairs: Sequence[Pair]) -> Source:
    """Return the map with each pair as a vector in space."""
    if not pairs:
        return source
    if source.info.times is None:
        return _Embedded(source, pairs)
    info = replace(_Embedded(source.at(0), pairs).info, times=source.info.times)
    return Series(info, source.tiles, lambda step: _Embedded(source.at(step), pairs))


class _Embedded(Source):
    def __init__(self, source: Source, pairs: Sequence[Pair]) -> None:
        columns, dtype = source.info.columns, source.info.read_dtype.name
        added = (Column(f"{columns[p.first].name} and {columns[p.second].name}", dtype=dtype) for p in pairs)
        self.info = replace(source.info, columns=(*columns, *added))
        self.tiles, self.held_bytes, self._source, self._pairs = source.tiles, source.held_bytes, source, pairs

    def read(self, start: int, stop: int) -> np.ndarray:
        places = Places(self.info.grid, torch.tensor(self.tiles[start:stop]), TILE)
        values = torch.from_numpy(self._source.read(start, stop)).flatten(1)
        outputs = embed(self._pairs, values.double(), directions(places))
        if isinstance(self.info.grid, LatLon):
            self._mend_poles(outputs, places, self.info.grid)
        return outputs.numpy().astype(self.info.read_dtype).reshape(len(outputs), -1, TILE)

    def _mend_poles(self, outputs: torch.Tensor, places: Places, grid: LatLon) -> None:
        """ERA5 repeats one u and v along a pole's row, which is no vector. The next row's mean stands in for it."""
        for row, beside in (0, 1), (len(grid.lats) - 1, len(grid.lats) - 2):
            on_row = places.pixels() // grid.count == row
            if abs(grid.lats[row]) < 90 or not on_row.any():
                continue
            around = Places(grid, beside * grid.count + torch.arange(grid.count), 1)
            pole, vectors = self._row(row, grid), embed(self._pairs, self._row(beside, grid), directions(around))
            for z, (first, second, _) in enumerate(self._pairs, len(pole)):
                if all((pole[member] == pole[member, 0]).all() for member in (first, second)):
                    for output in first, second, z:
                        outputs[output, on_row & ~outputs[output].isnan()] = vectors[output].nanmean().nan_to_num()

    def _row(self, row: int, grid: LatLon) -> torch.Tensor:
        first, skipped = divmod(row * grid.count, TILE)
        values = self._source.read(first, tile_count((row + 1) * grid.count))
        return torch.from_numpy(values).flatten(1)[:, skipped : skipped + grid.count].double()
