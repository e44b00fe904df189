"""Named arrays with named dimensions, as stored: what NetCDF, Zarr, GRIB and xarray objects share."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from fasthp.errors import InputError
from fasthp.io.table import ANY_NUMBER, Coding

Attributes = dict[str, Any]
Picks = Mapping[str, slice]  # of dimensions; the others are taken whole

BOUNDS_KEYS = ("bounds", "climatology")
VALID_KEYS = ("valid_range", "valid_min", "valid_max")
_NETCDF_FILL = 9.969209968386869e36  # what NetCDF gives for floats that were never written


@dataclass(frozen=True)
class Variable:
    name: str
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: np.dtype
    attributes: Attributes
    fetch: Callable[[tuple[slice, ...]], Any]  # thread-safe
    chunks: Mapping[str, int] = field(default_factory=dict)

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.dims, self.shape, strict=True))

    def text(self, key: str) -> str:
        return str(self.attributes.get(key, "")).strip()

    def read(self, picks: Picks | None = None) -> np.ndarray:
        """Return the stored numbers, with every dimension."""
        try:
            return np.asarray(self.fetch(tuple((picks or {}).get(dim, slice(None)) for dim in self.dims)))
        except Exception as error:  # each format and codec has its own types
            raise InputError(f"the variable {self.name} is corrupt ({error}): get the file again") from error

    def floats(self, picks: Picks | None = None) -> np.ndarray:
        """Return the values as float64, NaN where missing."""
        stored = self.read(picks)
        return self.coding.floats(stored.ravel(), np.dtype(np.float64)).reshape(stored.shape)

    @cached_property
    def coding(self) -> Coding:
        stored = self.dtype
        fills = [*_numbers(self.attributes.get("_FillValue")), *_numbers(self.attributes.get("missing_value"))]
        if stored.kind == "i" and self.text("_Unsigned").lower() == "true":
            stored = np.dtype(f"u{stored.itemsize}")
            fills = [fill % (1 << 8 * stored.itemsize) for fill in fills]
        if stored.kind == "f":
            # A fill value is often stated in one precision and stored in the other.
            singles = [np.float32(fill) for fill in fills if 1e9 < abs(fill) < 1e38]
            fills += [*map(float, singles), *(float(str(single)) for single in singles)]
            fills += [_NETCDF_FILL] * ("_FillValue" not in self.attributes)
        scale, offset = (_numbers(self.attributes.get(key)) for key in ("scale_factor", "add_offset"))
        return Coding(stored, tuple(dict.fromkeys(fills)), scale[0] if scale else 1, offset[0] if offset else 0)

    @cached_property
    def map_coding(self) -> Coding:
        """`coding` with the valid range. Coordinates go without: longitudes often outlive theirs."""
        both, least, most = (self._limits(key) for key in VALID_KEYS)
        low, high = both if len(both) == 2 else (min(least, default=-math.inf), max(most, default=math.inf))
        return replace(self.coding, valid=(low, high) if low <= high else ANY_NUMBER)

    def _limits(self, key: str) -> list[float]:
        """Return an attribute as stored numbers. Like netCDF4, take none that the stored type would change."""
        stated = _numbers(self.attributes.get(key))
        with np.errstate(all="ignore"):
            cast = np.array(stated).astype(self.dtype)
        return cast.astype(self.coding.stored).tolist() if cast.tolist() == stated and self.dtype.kind != "b" else []


@dataclass(frozen=True)
class Group:
    """The variables of a file, and its global attributes."""

    variables: dict[str, Variable]
    attributes: Attributes

    @cached_property
    def coordinates(self) -> dict[str, Variable]:
        """The variables that describe others."""
        named = set(str(self.attributes.get("coordinates", "")).split())
        for variable in self.variables.values():
            named.update(variable.dims)
            for key in ("coordinates", "grid_mapping", *BOUNDS_KEYS):
                named.update(variable.text(key).replace(":", " ").split())
        return {name: variable for name, variable in self.variables.items() if name in named}


def _numbers(attribute: Any) -> list[Any]:
    """Return the numbers in an attribute, where they may be text."""
    numbers = []
    for value in np.array(attribute, object).flat:
        with suppress(OverflowError, TypeError, ValueError):
            numbers.append(
                int(value) if isinstance(value, int | np.integer) and int(value).bit_length() <= 64 else float(value)
            )
    return numbers
