"""The random split of a map's pixels into those that are trained on and those that are held out."""

from dataclasses import dataclass

import numpy as np

from fasthp.io.source import Source, tile_pixels


@dataclass(frozen=True)
class Holdout:
    share: float
    seed: int

    def hides(self, pixels: np.ndarray) -> np.ndarray:
        """A hash of the pixel's number decides, so the split does not depend on how the map is read."""
        state = (pixels.astype(np.uint64) + np.uint64((self.seed << 32) + 1)) * np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):  # SplitMix64's mixing
            state ^= state >> np.uint64(shift)
            state *= np.uint64(factor)
        return state < np.uint64(int(self.share * 2**64))

    def keep(self, values: np.ndarray, tiles: np.ndarray, *, hidden: bool) -> np.ndarray:
        """Return `values` [columns, tiles, TILE] with NaN for all but the hidden pixels, or all but the others."""
        if not self.share and not hidden:
            return values
        return np.where(self.hides(tile_pixels(tiles)).reshape(values.shape[1:]) == hidden, values, np.nan)


class Split(Source):
    """One side of a map's split."""

    def __init__(self, source: Source, holdout: Holdout, *, hidden: bool) -> None:
        self.info, self.tiles = source.info, source.tiles
        self._source, self._holdout, self._hidden = source, holdout, hidden

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._holdout.keep(self._source.read(start, stop), self.tiles[start:stop], hidden=self._hidden)
