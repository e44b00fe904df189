"""Runs of the input's pixels: those that had a value, and those whose value a field keeps as it is."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fasthp.io.source import MapInfo, Source, all_tiles
from fasthp.ops.geometry import Pixels, Points, directions, select
from fasthp.sphere.grids import TILE, Grid, Healpix, Scattered, is_power_of_two, same_pixels, tile_count
from fasthp.sphere.pixels import containing


def find_runs(tiles: Tensor, valid: Tensor) -> Tensor:
    """Return the pixels at which runs of `valid` [tiles, TILE] start and stop. The tiles are in increasing order."""
    padded = torch.nn.functional.pad(valid, (1, 1))
    tile, place = (padded[:, 1:] != padded[:, :-1]).nonzero().unbind(1)
    return _without_pairs((tiles[tile] * TILE + place).int())


def join_runs(pieces: Sequence[Tensor]) -> Tensor:
    """Join the runs of separate parts of a map."""
    return _without_pairs(torch.cat(list(pieces)).sort().values)


def _without_pairs(runs: Tensor) -> Tensor:
    """A run that starts where the last one stops is one with it."""
    pixels, counts = runs.unique_consecutive(return_counts=True)
    return pixels[counts % 2 == 1]


@dataclass(frozen=True)
class Coverage:
    """For each column, the increasing pixel numbers (int32, storage order) at which runs of values start and stop."""

    info: MapInfo
    runs: tuple[Tensor, ...]

    @property
    def counts(self) -> list[int]:
        """The number of valid pixels in each column."""
        return [int((runs[1::2] - runs[::2]).sum()) for runs in self.runs]

    @property
    def complete(self) -> bool:
        """Whether there are values all over the sphere."""
        return self.info.grid.whole_sphere and all(count == self.info.npix for count in self.counts)

    @staticmethod
    def whole(info: MapInfo) -> "Coverage":
        return Coverage(info, tuple(torch.tensor([0, info.npix], dtype=torch.int32) for _ in info.columns))

    def to(self, device: torch.device) -> "Coverage":
        return Coverage(self.info, tuple(runs.to(device) for runs in self.runs))

    def steps(self, columns: int) -> list["Coverage"]:
        """Split the first `columns` into the steps of a series that was read as one long map, each in whole tiles."""
        info, size = (
            replace(self.info, columns=self.info.columns[:columns], times=None),
            tile_count(self.info.npix) * TILE,
        )
        bounds = range(0, self.info.steps * size, size)
        parts = ((_without_pairs((runs - first).clamp(0, size)) for runs in self.runs[:columns]) for first in bounds)
        return [Coverage(info, tuple(part)) for part in parts]

    def at(self, points: Points) -> Tensor:
        """Return whether the pixel around each finite place had a value, [columns, n]."""
        pixels = own_pixels(self.info.grid, points).int()
        return torch.stack([torch.searchsorted(runs, pixels, right=True) % 2 == 1 for runs in self.runs])

    def tiles(self, nside: int) -> np.ndarray:
        """Return the tiles of a map at `nside`, in storage order, outside which every pixel is missing."""
        every = all_tiles(12 * nside**2)
        if nside != self.info.nside and not (self.info.stored_nest and is_power_of_two(nside)):
            return every
        scaled = torch.cat(self.runs).cpu().numpy().astype(np.int64) * nside**2
        step = self.info.nside**2 * TILE
        starts, stops = scaled[::2] // step, -(-scaled[1::2] // step)
        open_runs = np.bincount(starts, minlength=len(every) + 1) - np.bincount(stops, minlength=len(every) + 1)
        return every[np.cumsum(open_runs)[:-1] > 0]


def own_pixels(own: Grid, points: Points) -> Tensor:
    """Return the pixels of the grid that hold the points, or -1."""
    assert not isinstance(own, Scattered)
    if isinstance(points, Pixels) and isinstance(own, Healpix) and isinstance(points.grid, Healpix):
        if points.nested == own.stored_nest and points.grid.nside == own.nside:
            return points.numbers()
        if points.nested and own.stored_nest and points.grid.nside > own.nside:
            return points.numbers() // (points.grid.nside // own.nside) ** 2
    elif isinstance(points, Pixels) and same_pixels(points.grid, own):
        return points.numbers()
    return containing(own, *(angle.detach() for angle in directions(points)))


def known_between(
    coverages: Sequence[Coverage], times: Sequence[float], points: Points, time: float | Tensor
) -> Tensor:
    """As `Coverage.at`, in a series. Between two steps both must have had a value. Other times have none."""
    first = coverages[0].runs[0]
    knots = torch.tensor(times, dtype=torch.float64, device=first.device)
    time = torch.as_tensor(time, dtype=torch.float64, device=first.device).reshape(-1)
    before, after = torch.searchsorted(knots, time, right=True) - 1, torch.searchsorted(knots, time)
    known = ((before >= 0) & (after < len(times))).expand(len(coverages[0].runs), points.size).clone()
    for step in torch.cat([before, after]).clamp(0, len(times) - 1).unique().tolist():
        if coverages[step].complete:
            continue
        if len(time) == 1:
            known &= coverages[step].at(points)
        else:
            uses = (before == step) | (after == step)
            known[:, uses] &= coverages[step].at(select(points, uses))
    return known


def count_run_ends(source: Source) -> int:
    """Return at least as many starts and stops as one map's coverage has."""
    valid = (~np.isnan(source.read(*block)).reshape(len(source.info.columns), -1) for block in source.blocks())
    breaks = 2 * len(source.info.columns) * int((np.diff(source.tiles) > 1).sum())
    return breaks + sum(int(np.diff(block, prepend=False, append=False).sum()) for block in valid)


def are_runs(runs: Tensor, npix: int) -> bool:
    if runs.dtype != torch.int32 or runs.ndim != 1 or len(runs) % 2:
        return False
    return bool(((runs >= 0) & (runs <= npix)).all() and (runs[1:] > runs[:-1]).all())


class Verbatim(NamedTuple):
    """Runs of one column's pixels that have one value each. The pixels of a series are counted on through its steps."""

    starts: Tensor  # [runs] int64, increasing
    stops: Tensor
    values: Tensor  # [runs] float64
    everywhere: bool = True  # whether a value fills its pixel, or holds only on the input's own grid

    @staticmethod
    def of(pixels: np.ndarray, values: np.ndarray, *, everywhere: bool = True) -> "Verbatim":
        """`pixels` increase."""
        first = (np.diff(pixels, prepend=-2) != 1) | (np.diff(values, prepend=np.nan) != 0)
        starts, stops = (torch.from_numpy(pixels[ends].astype(np.int64)) for ends in (first, np.roll(first, -1)))
        return Verbatim(starts, stops + 1, torch.from_numpy(values[first].astype(np.float64)), everywhere)

    @staticmethod
    def joined(parts: Sequence["Verbatim"]) -> "Verbatim":
        starts, stops, values = (torch.cat(column) for column in list(zip(*parts, strict=True))[:3])
        order = starts.argsort()
        return Verbatim(starts[order], stops[order], values[order], parts[0].everywhere)

    def to(self, device: torch.device) -> "Verbatim":
        return Verbatim(self.starts.to(device), self.stops.to(device), self.values.to(device), self.everywhere)

    def at(self, pixels: Tensor, otherwise: Tensor | float) -> Tensor:
        run = (torch.searchsorted(self.starts, pixels, right=True) - 1).clamp(min=0)
        return self.values[run].where((self.starts[run] <= pixels) & (pixels < self.stops[run]), otherwise)
