"""Hiding the pixels of a map that a mask rejects.

One rule covers every pair of grids: a pixel is used when the mask keeps its centre, and no rejected pixel
of the mask has its centre inside it.
"""

from collections.abc import Iterator
from copy import copy

import numpy as np

from fasthp.errors import InputError
from fasthp.io.files import naming
from fasthp.io.ordering import pieces
from fasthp.io.source import BLOCK_TILES, Cards, MapInfo, Series, Source, tile_pixels
from fasthp.io.times import convert_times, find_steps
from fasthp.sphere.grids import TILE, Curvilinear, Grid, Gridded, Healpix, LatLon, Scattered, same_pixels

_FRAMES = {
    "Galactic": ("G", "GAL", "GALACTIC"),
    "ecliptic": ("E", "ECL", "ECLIPTIC"),
    "equatorial": ("C", "Q", "CEL", "CELESTIAL", "EQ", "EQU", "EQUATORIAL", "ICRS", "FK5", "J2000"),
}


def apply_mask(source: Source, mask: Source) -> Source:
    """Mask a map or a series. A mask that has times must have a step at each of the series'."""
    times, mask_times = source.info.times, mask.info.times
    if times is None:
        if mask_times is not None:
            raise InputError("the mask has times, and the map has none: choose one with --select time=VALUE")
        return MaskedMap(source, mask)
    if mask_times is not None:
        with naming("the mask"):
            places = find_steps(convert_times(times, mask_times), mask_times)
    first = MaskedMap(source.at(0), mask if mask_times is None else mask.at(places[0]))

    def open_step(step: int) -> Source:
        return first.over(source.at(step)) if mask_times is None else MaskedMap(source.at(step), mask.at(places[step]))

    series = Series(source.info, source.tiles, open_step)
    series.notes, series.held_bytes = first.notes, first.held_bytes
    return series


class MaskedMap(Source):
    """One map, `source`, where the first column of `mask` is above zero and not missing."""

    def __init__(self, source: Source, mask: Source) -> None:
        check_same_frame(source.info, mask.info, "the mask")
        self.info, self.tiles, self.notes = source.info, source.tiles, source.notes
        self._source, self._mask, self.held_bytes = source, mask, source.held_bytes + mask.held_bytes
        same = same_pixels(mask.info.grid, self.info.grid)
        self._kept = None if same and np.array_equal(mask.tiles, self.tiles) else _resample(mask, self.info.grid)
        if not same:
            self.notes += (f"mask resampled from {mask.info.grid}: a pixel that is partly masked is not used",)

    def over(self, source: Source) -> "MaskedMap":
        """Return another map of the same pixels under this mask, which is not resampled again."""
        other = copy(self)
        other._source = source
        return other

    def read(self, start: int, stop: int) -> np.ndarray:
        values = self._source.read(start, stop)
        np.copyto(values, np.nan, where=~self._is_kept(start, stop))
        return values

    def read_exact(self, start: int, stop: int) -> tuple[np.ndarray, list[np.ndarray]]:
        pixels, columns = self._source.read_exact(start, stop)
        hidden = ~self._is_kept(start, stop)[np.searchsorted(self.tiles[start:stop], pixels // TILE), pixels % TILE]
        return pixels, [
            np.where(hidden, np.nan, c) if c.dtype.kind == "f" else np.ma.masked_where(hidden, c) for c in columns
        ]

    def _is_kept(self, start: int, stop: int) -> np.ndarray:
        if self._kept is None:
            return self._mask.read(start, stop)[0] > 0
        parents = tile_pixels(self.tiles[start:stop]) // (self.info.npix // len(self._kept))
        return self._kept.take(parents, mode="clip").reshape(-1, TILE)


def check_same_frame(info: MapInfo, other: MapInfo, name: str) -> None:
    ours, theirs = frame(info.cards), frame(other.cards)
    if ours and theirs and ours != theirs:
        raise InputError(f"the map is in {ours} coordinates and {name} in {theirs}: rotate {name} (healpy.Rotator)")


def _resample(mask: Source, grid: Grid) -> np.ndarray:
    """Return which pixels are kept, in the map's storage order, on its grid or that of a coarser NESTED mask."""
    theirs = mask.info.grid
    if isinstance(theirs, Scattered):
        raise InputError("the mask is a list of other points than the map's: use a mask on a grid")
    kept = np.zeros(theirs.size, bool)
    for pixels, values in pieces(mask):
        kept[pixels] = values[0] > 0
    nested = isinstance(grid, Healpix) and isinstance(theirs, Healpix) and grid.stored_nest and theirs.stored_nest
    if nested or same_pixels(grid, theirs):
        return np.logical_and.reduce(kept.reshape(min(grid.size, theirs.size), -1), axis=1)
    # One more entry on each side stands for "outside", which is pixel -1.
    or_outside = np.append(kept, False)
    resampled = np.concatenate([*(or_outside[pixels_under(grid, p, theirs)] for p in _runs(grid.size)), [False]])
    if isinstance(grid, Scattered):
        return resampled[:-1]
    rejected = ~kept & theirs.mesh.placed.ravel() if isinstance(theirs, Curvilinear) else ~kept
    for pixels in _runs(theirs.size):
        resampled[pixels_under(theirs, pixels[rejected[pixels]], grid)] = False
    lattice = grid.lattice if isinstance(grid, Curvilinear) else grid
    if isinstance(lattice, LatLon) and lattice.period:  # columns that repeat others share their fate
        rows, period = resampled[:-1].reshape(lattice.shape), lattice.period
        for column in range(period, lattice.count):
            rows[:, column % period :: period] = rows[:, column % period :: period].all(1, keepdims=True)
    return resampled[:-1]


def _runs(npix: int) -> Iterator[np.ndarray]:
    step = BLOCK_TILES * TILE
    return (np.arange(start, min(start + step, npix)) for start in range(0, npix, step))


def pixels_under(grid: Grid, pixels: np.ndarray, other: Gridded) -> np.ndarray:
    """Return the pixels of `other` that hold the centres of `pixels` of `grid`, and -1 outside it."""
    if isinstance(other, Healpix):
        import healpy

        return healpy.ang2pix(other.nside, *grid.centres(pixels), other.stored_nest)
    import torch

    from fasthp.sphere.pixels import containing

    return containing(other, *map(torch.from_numpy, grid.centres(pixels))).numpy()


def frame(cards: Cards) -> str | None:
    """Return one name for all the spellings of a frame, or None if the cards give none."""
    stated = str(cards.get("COORDSYS", "")).strip().upper()
    if stated in ("", "UNKNOWN"):
        return None
    return next((name for name, spellings in _FRAMES.items() if stated in spellings), stated)
