"""One pass over a map, on the host, that learns all that must be known before a fit."""

import math
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from fasthp.errors import InputError
from fasthp.io.source import TILE, MapInfo, Source
from fasthp.models.architecture import Architecture
from fasthp.models.coverage import Coverage, find_toggles, join_toggles
from fasthp.models.normalisation import Normalisation
from fasthp.progress import Progress
from fasthp.training.holdout import Holdout
from fasthp.training.tiles import Tiles


@dataclass(frozen=True)
class Survey:
    coverage: Coverage  # of all valid pixels
    spans: tuple[float, ...]  # largest minus smallest valid value of each column, for the PSNR
    normalisation: Normalisation  # from the pixels that are trained on, as is all below
    counts: tuple[int, ...]
    checksum: int


class Overview(NamedTuple):
    """A map of the means of the trained pixels, in the map's unit."""

    source: Source
    values: np.ndarray  # [columns, tiles, TILE / factor]

    def normalised(self, normalisation: Normalisation, device: torch.device) -> Tiles:
        info, values = self.source.info, np.empty(self.values.shape, np.float32)
        for start, stop in self.source.blocks():
            normalisation.apply(self.values[:, start:stop], values[:, start:stop])
        nside = info.nside // math.isqrt(TILE // values.shape[2])
        ids = torch.tensor(self.source.tiles, device=device)
        return Tiles(ids, torch.from_numpy(values).to(device), nside, info.stored_nest)


class _Block(NamedTuple):
    """One column of one block."""

    toggles: np.ndarray
    low: float
    high: float
    trained: int
    mean: float
    deviation: float


def overview_factor(info: MapInfo, architecture: Architecture) -> int:
    """Return how many pixels make one of the overview, a map of means which is as fine as the grid."""
    if not architecture.skip:
        return TILE  # only the pyramid start reads the overview
    return min(max(info.nside // architecture.nside, 1) ** 2, TILE) if info.stored_nest else 1


def survey(source: Source, holdout: Holdout, factor: int, *, threads: int, progress: bool) -> tuple[Survey, Overview]:
    overview = np.empty((len(source.info.columns), len(source.tiles), TILE // factor), source.info.read_dtype)

    def visit(block: tuple[int, int]) -> tuple[list[_Block], int]:
        values, tiles = source.read(*block), source.tiles[slice(*block)]
        trained = holdout.keep(values, tiles, hidden=False)
        outs = overview[:, slice(*block)]
        return [_study(tiles, *columns) for columns in zip(values, trained, outs, strict=True)], zlib.crc32(values)

    blocks, checksums = [], []
    with ThreadPoolExecutor(threads) as pool, Progress("reading", len(source.tiles) * TILE, shown=progress) as bar:
        for (start, stop), (columns, checksum) in zip(source.blocks(), pool.map(visit, source.blocks()), strict=True):
            blocks.append(columns)
            checksums.append(checksum)
            bar.advance((stop - start) * TILE)
    checksum = zlib.crc32(np.r_[checksums, source.tiles])
    return _combine(source.info, list(zip(*blocks, strict=True)), checksum), Overview(source, overview)


def _study(tiles: np.ndarray, values: np.ndarray, trained: np.ndarray, overview: np.ndarray) -> _Block:
    low, high = float(np.fmin.reduce(values, None)), float(np.fmax.reduce(values, None))
    valid = ~np.isnan(trained)
    toggles = find_toggles(tiles, ~np.isnan(values))
    count = int(np.count_nonzero(valid))
    if not count:
        overview[:] = np.nan
        return _Block(toggles, low, high, 0, 0.0, 0.0)
    # From 0 to 1, so that squares neither overflow nor underflow in any unit.
    span = high - low or 1.0
    unit = np.subtract(trained, low, dtype=np.float64)
    unit /= span
    np.fmax(unit, 0, out=unit)  # NaN adds nothing
    sums, counts = (_sum_groups(array, overview.size) for array in (unit, valid.view(np.uint8).astype(np.uint16)))
    with np.errstate(invalid="ignore"):
        overview[:] = (sums / counts * span + low).reshape(overview.shape)
    mean, mean_square = sums.sum() / count, np.einsum("ij,ij->", unit, unit) / count
    return _Block(toggles, low, high, count, low + span * mean, span * np.sqrt(max(mean_square - mean**2, 0)))


def _sum_groups(values: np.ndarray, groups: int) -> np.ndarray:
    values = values.reshape(-1)
    while len(values) > groups:  # several times faster than summing along a short axis
        values = values[::2] + values[1::2]
    return values


def _combine(info: MapInfo, columns: list[tuple[_Block, ...]], checksum: int) -> Survey:
    spans, means, scales, counts = [], [], [], []
    for place, column in enumerate(info.columns):
        filled = [block for block in columns[place] if block.trained] if columns else []
        if not filled:
            raise InputError(f"every pixel of {column.name} is missing, masked or held out: there is nothing to fit")
        low, high, count, mean, deviation = np.array([block[1:] for block in filled]).T
        share, span = count / count.sum(), float(high.max() - low.min())
        if not np.isfinite(span):
            raise InputError(f"the values of {column.name} span more than float64 holds")
        centre = float(low.min() + share @ (mean - low.min()))
        spread = np.hypot(deviation, mean - centre) / (span or 1.0)
        spans.append(float(np.nanmax([b.high for b in columns[place]]) - np.nanmin([b.low for b in columns[place]])))
        means.append(centre)
        scales.append(span * float(np.sqrt(share @ spread**2)))
        counts.append(int(count.sum()))
    toggles = tuple(torch.from_numpy(join_toggles(block.toggles for block in blocks)) for blocks in columns)
    return Survey(
        Coverage(info, toggles), tuple(spans), Normalisation(tuple(means), tuple(scales)), tuple(counts), checksum
    )
