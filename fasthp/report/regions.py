"""Each region's error against its own spread, which the bright parts of a map cannot hide."""

import numpy as np
from ducc0.healpix import Healpix_Base

_NSIDE = 4  # a region is one of its pixels, about 15 degrees wide
_COUNT = 12 * _NSIDE**2
_SAMPLED = 2048  # values a region, for its quartiles
_FULLY_SAMPLED, _LEAST_SAMPLED = 12, 64  # fields, and values a region
_FEWEST = 8  # values, below which quartiles mean little


def ring_pixels(nside: int, theta: np.ndarray, phi: np.ndarray) -> np.ndarray:
    return Healpix_Base(nside, "RING").ang2pix(np.stack([theta, phi], -1, dtype=float))


def regions_at(theta: np.ndarray, phi: np.ndarray) -> np.ndarray:
    return ring_pixels(_NSIDE, theta, phi)


def where_known(first: np.ndarray, *others: np.ndarray) -> list[np.ndarray]:
    """Return the arrays without the places at which the first is NaN."""
    known = ~np.isnan(first)
    return [first, *others] if known.all() else [array[known] for array in (first, *others)]


class Groups:
    """Sums and maxima by a key. Neighbouring pixels mostly share one, and whole runs add up far faster."""

    def __init__(self, keys: np.ndarray, count: int) -> None:
        self._starts = np.append(0, 1 + np.flatnonzero(keys[1:] != keys[:-1]))
        self._keys, self._lengths, self._count = keys[self._starts], np.diff(self._starts, append=len(keys)), count
        self.sizes = np.bincount(self._keys, self._lengths, count)

    def sums(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._keys, np.add.reduceat(values, self._starts, dtype=float), self._count)

    def maxima(self, values: np.ndarray, least: float) -> np.ndarray:
        largest = np.full(self._count, least)
        np.maximum.at(largest, self._keys, np.maximum.reduceat(values, self._starts))
        return largest

    def spread(self, each: np.ndarray) -> np.ndarray:
        """From a value for each key to one for each pixel."""
        return each[self._keys].repeat(self._lengths)


class Regions:
    """Adds up one field's pieces. Errors are squared in units of their region's largest, as maps span any range."""

    def __init__(self, fields: int = 1) -> None:
        """With many `fields`, each keeps a smaller sample."""
        self._sampled = min(max(_SAMPLED * _FULLY_SAMPLED // fields, _LEAST_SAMPLED), _SAMPLED)
        self._areas, self._norms, self._values, self._zeros = np.zeros((4, _COUNT))
        # Each nonzero value draws a key, its region plus a random fraction. A region keeps its lowest.
        self._random = np.random.default_rng(0)
        self._sample = [np.empty((2, 0))]  # keys and values
        self._cutoffs = np.arange(_COUNT) + 1.0
        self._held = 0

    def add(self, truth: np.ndarray, result: np.ndarray, areas: np.ndarray, regions: np.ndarray) -> None:
        errors = np.abs(np.subtract(result, truth, dtype=np.float64))
        errors, truth, areas, regions = where_known(errors, truth, areas, regions)
        if not len(errors):
            return
        groups = Groups(regions, _COUNT)
        largest = groups.maxima(errors, float(np.finfo(float).tiny))
        squares = groups.sums(areas * (errors / groups.spread(largest)) ** 2)
        self._norms = np.hypot(self._norms, largest * np.sqrt(squares))
        self._areas += groups.sums(areas)
        self._values += groups.sizes
        self._zeros += np.bincount(regions[truth == 0], minlength=_COUNT)
        # Of so many keys, the lowest are almost surely below twice their expected share.
        shares = 2 * self._sampled / (self._values - self._zeros).clip(min=1)
        self._cutoffs = np.minimum(self._cutoffs, np.arange(_COUNT) + shares)
        keys = regions + self._random.random(len(regions))
        drawn = (keys < groups.spread(self._cutoffs)) & (truth != 0)
        self._sample.append(np.stack([keys[drawn], truth[drawn]]))
        self._held += int(drawn.sum())
        if self._held > 2 * self._sampled * _COUNT:
            self._thin()

    def worst(self) -> dict[str, float] | None:
        """Return the region with the largest RMSE for its spread, or None if there is no error or no spread."""
        spreads = np.array([self._spread(region, values) for region, (_, values) in enumerate(self._thin())])
        if not (spreads.any() and self._norms.any()):
            return None
        spreads[spreads == 0] = np.median(spreads[spreads > 0])
        rmses = self._norms / np.sqrt(np.where(self._areas > 0, self._areas, 1))
        with np.errstate(over="ignore"):
            ratios = (rmses / spreads).clip(max=1e300)
        region = int(ratios.argmax())
        theta, phi = np.degrees(Healpix_Base(_NSIDE, "RING").pix2ang(np.array(region)))
        place = {"longitude": phi, "latitude": 90 - theta}
        return place | {"rmse": rmses[region], "spread": spreads[region], "relative_rmse": ratios[region]}

    def _thin(self) -> list[np.ndarray]:
        """Cut the sample down to size, and return each region's."""
        sample = np.concatenate(self._sample, 1)
        sample = sample[:, np.argsort(sample[0])]
        parts = np.split(sample, np.searchsorted(sample[0], np.arange(1, _COUNT)), 1)
        for region, part in enumerate(parts):
            if part.shape[1] > self._sampled:
                self._cutoffs[region] = min(self._cutoffs[region], part[0, self._sampled])
        self._sample = [part[:, : self._sampled].copy() for part in parts]
        self._held = sum(part.shape[1] for part in self._sample)
        return self._sample

    def _spread(self, region: int, sample: np.ndarray) -> float:
        """Return the interquartile range, of the nonzero values where most are zero, or 0 if there is none."""
        zeros, others = self._zeros[region], self._values[region] - self._zeros[region]
        if 0 < zeros <= others:
            sample = np.append(sample, np.zeros(round(len(sample) * zeros / others)))
        return float(np.ptp(np.quantile(sample, (0.25, 0.75)))) if len(sample) >= _FEWEST else 0.0
