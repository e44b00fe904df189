"""What users would do instead of a fit."""

from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import numpy as np
import torch

from fasthp.io.source import BLOCK_TILES, TILE, Source, tile_pixels
from fasthp.models.normalisation import Normalisation
from fasthp.training.holdout import Holdout

NEIGHBOUR_WEIGHTS = np.array([1.0, 0.3] * 4)[:, None]  # healpy lists them across an edge and a corner in turn
BLOCK = BLOCK_TILES * TILE


def neighbour_mean_errors(source: Source, holdout: Holdout, normalisation: Normalisation, threads: int) -> np.ndarray:
    """Fill each held-out pixel with the weighted mean of its known neighbours, or with none, the map's mean.

    Return [2, columns]: the summed squared error in normalised units, and the number of pixels.
    """
    import healpy

    blocks = source.blocks()

    @lru_cache(maxsize=4 * threads + 8)
    def normalised(index: int) -> np.ndarray:
        values = source.read(*blocks[index])
        normalisation.apply(torch.from_numpy(values))
        return values.reshape(len(values), -1)

    def known_values(pixels: np.ndarray) -> np.ndarray:
        tile = np.searchsorted(source.tiles, pixels // TILE).clip(max=len(source.tiles) - 1)
        known = (source.tiles[tile] == pixels // TILE) & ~holdout.hides(torch.from_numpy(pixels)).numpy()
        block, place = np.divmod(tile * TILE + pixels % TILE, BLOCK)
        values = np.full((len(source.info.columns), *pixels.shape), np.nan, np.float32)
        for index in np.flatnonzero(np.bincount(block[known])):
            inside = known & (block == index)
            values[:, inside] = normalised(index)[:, place[inside]]
        return values

    def score(index: int) -> np.ndarray:
        pixels, truth = tile_pixels(source.tiles[slice(*blocks[index])]), normalised(index)
        hidden = holdout.hides(torch.from_numpy(pixels)).numpy() & ~np.isnan(truth).all(0)
        around = known_values(
            healpy.get_all_neighbours(source.info.nside, pixels[hidden], nest=source.info.stored_nest)
        )
        weights = (~np.isnan(around) * NEIGHBOUR_WEIGHTS).sum(1)
        errors = np.nansum(around * NEIGHBOUR_WEIGHTS, 1) / np.where(weights > 0, weights, 1) - truth[:, hidden]
        return np.stack([np.nansum(errors**2, 1), (~np.isnan(errors)).sum(1)])

    with ThreadPoolExecutor(threads) as pool:
        return np.sum(list(pool.map(score, range(len(blocks)))), axis=0)
