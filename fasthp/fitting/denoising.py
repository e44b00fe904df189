"""A map with known noise, as the methods see it: each pixel replaced by the best estimate of the field there.

So every pixel counts by its inverse variance in all that follows, whatever the model.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from fasthp.errors import InputError
from fasthp.evaluation.holdout import Holdout
from fasthp.io.meaning import Meaning
from fasthp.io.source import Source, tile_pixels
from fasthp.models.noise import ColumnNoise, Noise, column_bytes, logarithm, sampled_spectrum
from fasthp.models.pairs import Pair
from fasthp.models.quantities import Quantity
from fasthp.models.uncertainty import FEWEST_VALUES, MOST_CELLS
from fasthp.priors.kriging import Data
from fasthp.priors.noise import Filtered, wiener_filter
from fasthp.priors.sites import Sites
from fasthp.priors.smoothness import Tick
from fasthp.priors.spectrum import check_spacing
from fasthp.sphere.grids import TILE, Scattered

PATCH, COMPACT_PATCH = 64, 1024  # pixels that share an amplitude, and in a compact model a variance
WORKING_BYTES = 230  # for each pixel of one field


class ChiSquare(NamedTuple):
    value: float  # of the data against the estimate
    pixels: int  # whose variance is positive
    expected: float  # fewer than those, by what the estimate took from them


class Denoised(Source):
    """A map or a series. `variance` is on its grid, with a column for each field or one for all."""

    def __init__(
        self,
        source: Source,
        variance: Source,
        meanings: Sequence[Meaning],
        pairs: Sequence[Pair],
        holdouts: Callable[[int], Holdout],
        device: torch.device,
        compact: bool,
    ) -> None:
        grid, pixels = source.info.grid, len(source.tiles) * TILE
        assert not isinstance(grid, Scattered)
        check_spacing(grid.spacing)
        if pixels > MOST_CELLS:
            raise InputError(f"--variance is limited to maps of {MOST_CELLS:,} pixels, such as Nside 2048")
        for label, meaning in zip(source.info.labels, meanings, strict=True):
            if meaning.kind in ("class", "angle"):
                raise InputError(f"--variance cannot weight {label}, which holds {meaning.kind} values")
        columns = tuple(replace(column, dtype=column.float_dtype.name) for column in source.info.columns)
        self.info, self.tiles = replace(source.info, columns=columns), source.tiles
        self._source, self._variance, self._holdouts, self._device = source, variance, holdouts, device
        self._meanings, self._spacing = meanings, grid.spacing
        self._quantities = Quantity.all_of(len(meanings), pairs)
        self._patch, self._kept_tiles = (COMPACT_PATCH, 0) if compact else (PATCH, len(self.tiles))
        self._held: dict[int, np.ndarray] = {}
        self._sums = np.zeros((len(columns), 3))
        self.noise: list[Noise] = []
        maps = self.info.steps * len(columns)
        self.stored_bytes = maps * column_bytes(-(-pixels // self._patch), self._kept_tiles)
        working = WORKING_BYTES + 20 * len(columns)
        self.held_bytes = (
            source.held_bytes + self.stored_bytes + pixels * (working + maps * self.info.read_dtype.itemsize)
        )

    @property
    def chi_squares(self) -> list[ChiSquare | None]:
        """For each column, over the steps so far."""
        return [ChiSquare(value, int(count), left) if count else None for value, count, left in self._sums.tolist()]

    def at(self, step: int) -> Source:
        return _Step(self, step)

    def read(self, start: int, stop: int) -> np.ndarray:
        return self.read_step(0, start, stop)

    def read_step(self, step: int, start: int, stop: int) -> np.ndarray:
        """Until it is prepared, a step is the noisy map, which has the same gaps but for infinite variances."""
        if step not in self._held:
            return self._source.at(step).read(start, stop)
        return self._held[step][:, start:stop].copy()

    def prepare(self, step: int, tick: Tick) -> None:
        """Filter the next step."""
        source, pixels = self._source.at(step), tile_pixels(self.tiles)
        values = np.concatenate([source.read(*block) for block in source.blocks()], 1).reshape(-1, len(pixels))
        variances = np.broadcast_to(self._variances(step), values.shape)
        if (negative := (variances < 0) & ~np.isnan(values)).any():
            column, place = np.argwhere(negative)[0]
            raise InputError(f"a variance of {self.info.labels[column]} is negative: {variances[column, place]:.6g}")
        holdout = self._holdouts(step)
        noise: Noise = {}
        shown = ~holdout.hides(torch.from_numpy(pixels)).numpy() if holdout.share else True
        for quantity in self._quantities:
            weighted = np.isfinite(variances[quantity.order]).all(0)
            values[np.ix_(np.array(quantity.order), ~weighted)] = np.nan
            heeded = np.flatnonzero(~np.isnan(values[quantity.order[0]]) & shown)
            if len(heeded) >= FEWEST_VALUES and variances[quantity.order][:, heeded].any():
                noise |= self._filter(quantity, values, variances, pixels, heeded, tick)
        self._held[step] = values.reshape(len(values), -1, TILE)
        self.noise.append(noise)

    def _variances(self, step: int) -> np.ndarray:
        """Return [columns or 1, pixels] at the map's own tiles."""
        variance = self._variance.at(step if self._variance.info.steps > 1 else 0)
        found = np.full((len(variance.info.columns), len(self.tiles), TILE), np.nan, variance.info.read_dtype)
        for start, stop in variance.blocks():
            _, own, its = np.intersect1d(self.tiles, variance.tiles[start:stop], True, return_indices=True)
            found[:, own] = variance.read(start, stop)[:, its]
        return found.reshape(len(found), -1)

    def _filter(
        self,
        quantity: Quantity,
        values: np.ndarray,
        variances: np.ndarray,
        pixels: np.ndarray,
        heeded: np.ndarray,
        tick: Tick,
    ) -> Noise:
        """Replace the quantity's `heeded` values by their estimates."""
        sites, places = Sites.at(*self.info.grid.centres(pixels[heeded]), self._spacing)
        chosen = np.ix_(quantity.order, heeded[places])
        given, noise = (torch.from_numpy(part[chosen]).to(self._device, torch.float64) for part in (values, variances))
        # Medians, which a few hopeless pixels do not move.
        centre = 0.0 if quantity.spin else float(given.median())
        unit = (
            float((given - centre).abs().median()) or float((given - centre).abs().max()) or float(noise.max().sqrt())
        )
        data = Data(sites, (quantity.signed(given - centre).T / unit)[..., None], noise.T / unit**2)
        filtered = wiener_filter(data, quantity.spin, self._spacing, tick)
        found = (quantity.signed(filtered.values.T) * unit + centre).where(noise > 0, given)
        for row, own, variance, freedom, column in zip(
            found, given, noise, filtered.freedom, quantity.order, strict=True
        ):
            if not quantity.spin:
                meaning = self._meanings[column].seen(*map(float, own.aminmax()))
                row.clamp_(meaning.low, meaning.high)
            count, squares = int((variance > 0).sum()), ((row - own).square() / variance).nan_to_num(0.0)
            self._sums[column] += float(squares.sum()), count, count - float(freedom)
        values[chosen] = found.cpu().numpy()
        return {
            column: self._record(filtered, place, unit, sites, noise[place].cpu().numpy(), variances[column])
            for place, column in enumerate(quantity.order)
        }

    def _record(
        self, filtered: Filtered, component: int, unit: float, sites: Sites, noise: np.ndarray, each: np.ndarray
    ) -> ColumnNoise:
        """`noise` is at the `sites`, and `each` at every pixel of the map's tiles."""
        starts = np.arange(0, len(sites), self._patch)
        counts = np.diff(starts, append=len(sites))
        centres = sites.vectors[starts + counts // 2]
        floor = 1e-2 * np.median(noise) + math.ulp(0) ** 0.5  # one exact pixel does not make its patch exact
        usual = counts / np.add.reduceat(1 / np.maximum(noise, floor), starts)
        sizes = np.ones(len(starts)) if filtered.amplitude is None else filtered.amplitude(centres) ** 2
        return ColumnNoise(
            sampled_spectrum(filtered.spectrum.powers[component] * unit**2),
            torch.stack([logarithm(filtered.spectrum.white * unit**2), torch.tensor(float(filtered.pooling))]),
            torch.cat([torch.from_numpy(centres).float(), logarithm(np.stack([usual, sizes], 1))], 1),
            torch.from_numpy(self.tiles[: self._kept_tiles].astype(np.int32)),
            logarithm(each.reshape(-1, TILE)[: self._kept_tiles].clip(min=0)).half(),
        )


class _Step(Source):
    def __init__(self, whole: Denoised, step: int) -> None:
        self.info, self.tiles, self.held_bytes = whole.info.without_times(), whole.tiles, whole.held_bytes
        self._whole, self._step = whole, step

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._whole.read_step(self._step, start, stop)
