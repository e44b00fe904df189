"""From the numbers that a file stores to a column's values."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fasthp.io.source import UNSEEN

# healpy's tolerance, which also catches a float32 UNSEEN that was widened to float64.
_UNSEEN_LOW, _UNSEEN_HIGH = UNSEEN * (1 + 1e-5), UNSEEN * (1 - 1e-5)


@dataclass(frozen=True)
class Coding:
    """A value is `stored * scale + offset`, and is missing where the stored number is one of `fills`."""

    stored: np.dtype
    fills: tuple[float, ...] = ()
    scale: float = 1
    offset: float = 0
    logical: bool = False  # FITS stores truth as the letters T and F

    @cached_property
    def dtype(self) -> np.dtype:
        """The type of the values."""
        if self.logical:
            return np.dtype(bool)
        if self._flips_sign:
            return np.dtype(f"{'u' if self.stored.kind == 'i' else 'i'}{self.stored.itemsize}")
        return np.dtype(np.float64) if self._packed else self.stored.newbyteorder("=")

    @cached_property
    def sentinels(self) -> tuple[int, ...]:
        """The integers that mean missing in the result of `exact`."""
        return tuple(int(fill) + int(self.offset) for fill in self._fills) if self.dtype.kind in "iu" else ()

    def is_plain(self, dtype: np.dtype) -> bool:
        """Whether the stored numbers are the values, of this float type, but for `blank_unusable`."""
        return self.dtype == dtype and not self._packed and not self._fills

    def exact(self, stored: np.ndarray) -> np.ndarray:
        """Return the values as a new array of `dtype`. Missing floats are NaN; integers keep their sentinels."""
        if self.logical:
            return stored == ord("T")
        values = stored.astype(self.dtype)
        if self._flips_sign:
            values ^= self.dtype.type(self.offset)
        elif self._packed:
            values = values * self.scale + self.offset
        if self.dtype.kind == "f":
            for fill in self._fills:
                values[stored == fill] = np.nan
            blank_unusable(values)
        return values

    def floats(self, stored: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """Return the values as a new array of `dtype`, NaN where missing."""
        exact = self.exact(stored)
        values = exact.astype(dtype, copy=False)
        for mark in self._marks:
            values[exact == mark] = np.nan
        return values

    def masked(self, stored: np.ndarray) -> np.ndarray:
        """As `exact`, but integers with gaps come as a masked array."""
        exact = self.exact(stored)
        if self._marks and (missing := np.isin(exact, np.array(self._marks, exact.dtype))).any():
            return np.ma.MaskedArray(exact, missing)
        return exact

    @cached_property
    def _marks(self) -> tuple[int, ...]:
        wide = self.dtype.kind == "i" and self.dtype.itemsize >= 4
        return self.sentinels + ((np.iinfo(self.dtype).min,) if wide else ())  # what a cast makes of UNSEEN

    @cached_property
    def _packed(self) -> bool:
        return (self.scale, self.offset) != (1, 0)

    @cached_property
    def _flips_sign(self) -> bool:
        """Whether the offset is FITS's way to store unsigned integers, or signed bytes."""
        half_range = 1 << (8 * self.stored.itemsize - 1)
        return (self.stored.kind, self.scale, self.offset) in (("i", 1, half_range), ("u", 1, -half_range))

    @cached_property
    def _fills(self) -> tuple[float, ...]:
        """The fills that the stored type can hold, less those which `blank_unusable` finds anyway."""
        if self.stored.kind in "iu":
            limits = np.iinfo(self.stored)
            return tuple(int(fill) for fill in self.fills if limits.min <= fill <= limits.max and fill == int(fill))
        largest = float(np.finfo(self.stored).max) if self.stored.kind == "f" else -1
        return tuple(fill for fill in self.fills if abs(fill) <= largest and (self._packed or fill != UNSEEN))


def blank_unusable(values: np.ndarray) -> None:
    """Turn UNSEEN and infinities into NaN, in place."""
    # Most blocks hold neither, and two reductions cost much less than the comparisons.
    if float(np.fmin.reduce(values)) > _UNSEEN_HIGH and float(np.fmax.reduce(values)) < np.inf:
        return
    unusable = np.isinf(values)
    if values.itemsize > 2:  # float16 cannot hold UNSEEN
        unusable |= (values >= _UNSEEN_LOW) & (values <= _UNSEEN_HIGH)
    values[unusable] = np.nan
