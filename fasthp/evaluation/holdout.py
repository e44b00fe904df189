"""The random split of a map's pixels, and how well the mean of neighbours predicts those that are held out."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from fasthp.evaluation.neighbours import mean_around, mean_of_nearest
from fasthp.io.source import Source, read_whole, tile_pixels
from fasthp.models.model import Normalisation
from fasthp.sphere.grids import TILE, Gridded, Scattered


@dataclass(frozen=True)
class Holdout:
    share: float
    seed: int
    first: int = 0  # the number of the map's first pixel: the steps of a series hide different pixels

    def hides(self, pixels: Tensor) -> Tensor:
        """A hash of the pixel's number (int64) decides, so the split depends on neither the file nor the device."""
        state = (pixels + _signed((self.seed << 32) + 1 + self.first)).mul_(_signed(0x9E3779B97F4A7C15))
        for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):  # SplitMix64's mixing
            state ^= (state >> shift).bitwise_and_((1 << 64 - shift) - 1)
            state *= _signed(factor)
        return state < int(self.share * 2**64) - 2**63

    def keep(self, ids: Tensor, values: Tensor) -> None:
        """In the tiles `ids`, blank the hidden ones of `values` [columns, tiles, size]."""
        size = values.shape[2]
        pixels = ids[:, None] * size + torch.arange(size, device=ids.device)
        values.masked_fill_(self.hides(pixels), math.nan)


def _signed(bits: int) -> int:
    return bits - (bits >> 63 << 64)


def neighbour_mean_errors(source: Source, holdout: Holdout, normalisation: Normalisation, threads: int) -> np.ndarray:
    """Fill each held-out pixel of one map with the mean of its known neighbours, or with none, the map's mean.

    Return [2, columns]: the sum of area times squared error, in normalised units, and the sum of the areas.
    """
    grid = source.info.grid
    if isinstance(grid, Scattered):
        return _errors_at_points(source, grid, holdout, normalisation)
    return _errors_on_grid(source, grid, holdout, normalisation, threads)


def _errors_on_grid(
    source: Source, grid: Gridded, holdout: Holdout, normalisation: Normalisation, threads: int
) -> np.ndarray:
    blocks = source.blocks()
    starts = TILE * np.array([start for start, _ in blocks])

    @lru_cache(maxsize=4 * threads + 8)
    def normalised(index: int) -> np.ndarray:
        values = source.read(*blocks[index])
        normalisation.apply(torch.from_numpy(values))
        return values.reshape(len(values), -1)

    def known_values(pixels: np.ndarray) -> np.ndarray:
        tile = np.searchsorted(source.tiles, pixels // TILE).clip(max=len(source.tiles) - 1)
        known = (source.tiles[tile] == pixels // TILE) & ~holdout.hides(torch.from_numpy(pixels)).numpy()
        place = tile * TILE + pixels % TILE
        block = np.searchsorted(starts, place, "right") - 1
        values = np.full((len(source.info.columns), *pixels.shape), np.nan, np.float32)
        for index in np.flatnonzero(np.bincount(block[known])):
            inside = known & (block == index)
            values[:, inside] = normalised(index)[:, place[inside] - starts[index]]
        return values

    def score(index: int) -> np.ndarray:
        pixels, truth = tile_pixels(source.tiles[slice(*blocks[index])]), normalised(index)
        hidden = holdout.hides(torch.from_numpy(pixels)).numpy() & ~np.isnan(truth).all(0)
        return _totals(mean_around(grid, pixels[hidden], known_values), truth[:, hidden], grid.areas(pixels[hidden]))

    with ThreadPoolExecutor(threads) as pool:
        return np.sum(list(pool.map(score, range(len(blocks)))), axis=0)


def _errors_at_points(source: Source, grid: Scattered, holdout: Holdout, normalisation: Normalisation) -> np.ndarray:
    values = read_whole(source)
    normalisation.apply(torch.from_numpy(values))
    hidden = np.flatnonzero(holdout.hides(torch.arange(grid.size)).numpy())
    truth, values[:, hidden] = values[:, hidden], np.nan
    return _totals(np.stack([mean_of_nearest(grid, column, hidden) for column in values]), truth, grid.areas(hidden))


def _totals(estimates: np.ndarray, truth: np.ndarray, areas: np.ndarray) -> np.ndarray:
    errors = np.nan_to_num(estimates) - truth  # the map's mean is 0
    return np.stack([np.nansum(errors**2 * areas, 1), (~np.isnan(errors) * areas).sum(1)])
