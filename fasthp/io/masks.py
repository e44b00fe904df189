"""Hiding the pixels of a map that a mask rejects.

One rule covers every Nside: a pixel is used when the mask keeps its centre, and no rejected pixel
of the mask has its centre inside it.
"""

from collections.abc import Iterator

import numpy as np

from fasthp.errors import InputError
from fasthp.io.cards import frame
from fasthp.io.map_info import MapInfo
from fasthp.io.ordering import pieces
from fasthp.io.source import BLOCK_TILES, TILE, Source, tile_pixels


class MaskedMap(Source):
    """`source` where the first column of `mask` is above zero and not missing."""

    def __init__(self, source: Source, mask: Source) -> None:
        check_same_frame(source.info, mask.info, "the mask")
        self.info, self.tiles, self.notes = source.info, source.tiles, source.notes
        self._source, self._mask, self.held_bytes = source, mask, source.held_bytes + mask.held_bytes
        aligned = mask.info.nside == self.info.nside and np.array_equal(mask.tiles, self.tiles)
        self._kept = None if aligned else _resample(mask, self.info)
        if mask.info.nside != self.info.nside:
            self.notes += (f"mask resampled from Nside {mask.info.nside}: a pixel that is partly masked is not used",)

    def read(self, start: int, stop: int) -> np.ndarray:
        values = self._source.read(start, stop)
        np.copyto(values, np.nan, where=~self._is_kept(start, stop))
        return values

    def _is_kept(self, start: int, stop: int) -> np.ndarray:
        if self._kept is None:
            return self._mask.read(start, stop)[0] > 0
        parents = tile_pixels(self.tiles[start:stop]) // (self.info.npix // len(self._kept))
        return self._kept.take(parents, mode="clip").reshape(-1, TILE)


def check_same_frame(info: MapInfo, other: MapInfo, name: str) -> None:
    ours, theirs = frame(info.cards), frame(other.cards)
    if ours and theirs and ours != theirs:
        raise InputError(f"the map is in {ours} coordinates and {name} in {theirs}: rotate {name} (healpy.Rotator)")


def _resample(mask: Source, info: MapInfo) -> np.ndarray:
    """Return which pixels are kept, in the map's storage order, at its Nside or that of a coarser NESTED mask."""
    kept = np.zeros(mask.info.npix, bool)
    for pixels, values in pieces(mask):
        kept[pixels] = values[0] > 0
    if mask.info.nside == info.nside or (mask.info.stored_nest and info.stored_nest):
        return np.logical_and.reduce(kept.reshape(min(info.npix, mask.info.npix), -1), axis=1)
    resampled = np.concatenate([kept[_containing(info, pixels, mask.info)] for pixels in _runs(info.npix)])
    for pixels in _runs(mask.info.npix):
        resampled[_containing(mask.info, pixels[~kept[pixels]], info)] = False
    return resampled


def _runs(npix: int) -> Iterator[np.ndarray]:
    step = BLOCK_TILES * TILE
    return (np.arange(start, min(start + step, npix)) for start in range(0, npix, step))


def _containing(grid: MapInfo, pixels: np.ndarray, other: MapInfo) -> np.ndarray:
    """Return the pixels of `other` that hold the centres of `pixels` of `grid`."""
    import healpy

    return healpy.vec2pix(other.nside, *healpy.pix2vec(grid.nside, pixels, grid.stored_nest), other.stored_nest)
