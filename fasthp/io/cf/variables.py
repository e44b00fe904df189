"""What the attributes of a dataset's variables say of their numbers.

Datasets here hold numbers as they are stored. `Coding` unpacks them, because xarray would turn integers with gaps into
floats and knows no valid range. A FITS file and a converted store are read through this file without importing xarray.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from fasthp.errors import InputError
from fasthp.io.source import is_numeric
from fasthp.io.table import ANY_NUMBER, Coding

if TYPE_CHECKING:
    import xarray

Array: TypeAlias = "xarray.DataArray"
Dataset: TypeAlias = "xarray.Dataset"
Attributes = dict[str, Any]
Picks = Mapping[str, slice]  # of dimensions; the others are taken whole

BOUNDS_KEYS = ("bounds", "climatology", "edges")  # the last is Ferret's
VALID_KEYS = ("valid_range", "valid_min", "valid_max")
_NETCDF_FILL = 9.969209968386869e36  # what NetCDF gives for floats that were never written


def text(variable: "Array | None", key: str) -> str:
    return "" if variable is None else str(variable.attrs.get(key, "")).strip()


def sizes(variable: Array) -> dict[str, int]:
    return {str(dim): size for dim, size in variable.sizes.items()}


def along(dataset: Dataset, dim: str) -> "Array | None":
    """Return a dimension's own coordinate."""
    return dataset[dim] if dim in dataset.variables and dataset.variables[dim].dims == (dim,) else None


def read(variable: Array, picks: Picks | None = None) -> np.ndarray:
    """Return the stored numbers, with every dimension."""
    try:
        return variable.variable.isel(picks, missing_dims="ignore").to_numpy()
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each format and codec has its own types
        raise InputError(f"the variable {variable.name} is corrupt ({error}): get the file again") from error


def floats(variable: Array, picks: Picks | None = None) -> np.ndarray:
    """Return a coordinate's values, NaN where missing, in float32 if that holds them."""
    stored, coding = read(variable, picks), _coordinate_coding(variable.dtype, variable.attrs)
    return coding.floats(stored.ravel(), np.result_type(np.float32, coding.dtype)).reshape(stored.shape)


def exact_values(variable: Array, picks: Picks | None = None) -> np.ndarray:
    """Return a coordinate's unpacked numbers in their own type, or else its texts."""
    stored = read(variable, picks)
    if is_numeric(stored.dtype):
        coding = _coordinate_coding(variable.dtype, variable.attrs)
        return coding.exact(stored.ravel()).reshape(stored.shape) if stored.size else stored
    texts = [value.decode(errors="replace") if isinstance(value, bytes) else str(value) for value in stored.flat]
    return np.array(texts, str).reshape(stored.shape)


def map_coding(dtype: np.dtype, attributes: Mapping[Any, Any]) -> Coding:
    """Return how a map's values are stored."""
    coding = _coordinate_coding(dtype, attributes)
    both, least, most = (_limits(attributes.get(key), dtype, coding.stored) for key in VALID_KEYS)
    low, high = both if len(both) == 2 else (min(least, default=-math.inf), max(most, default=math.inf))
    return replace(coding, valid=(low, high) if low <= high else ANY_NUMBER)


def _coordinate_coding(stored: np.dtype, attributes: Mapping[Any, Any]) -> Coding:
    """It has no valid range: longitudes often outlive theirs."""
    fills = [*_numbers(attributes.get("_FillValue")), *_numbers(attributes.get("missing_value"))]
    if stored.kind == "i" and str(attributes.get("_Unsigned")).lower() == "true":
        stored = np.dtype(f"u{stored.itemsize}")
        fills = [fill % (1 << 8 * stored.itemsize) for fill in fills]
    if stored.kind == "f":
        # A fill value is often stated in one precision and stored in the other.
        singles = [np.float32(fill) for fill in [*fills, _NETCDF_FILL] if 1e9 < abs(fill) < 1e38]
        fills += [*map(float, singles), *(float(str(single)) for single in singles if stored.itemsize == 8)]
    scale, offset = (_numbers(attributes.get(key)) for key in ("scale_factor", "add_offset"))
    return Coding(stored, tuple(dict.fromkeys(fills)), scale[0] if scale else 1, offset[0] if offset else 0)


def _limits(attribute: Any, dtype: np.dtype, stored: np.dtype) -> list[float]:
    """Return an attribute as stored numbers. Like netCDF4, take none that the variable's type would change."""
    stated = _numbers(attribute)
    with np.errstate(all="ignore"):
        cast = np.array(stated).astype(dtype)
    return cast.astype(stored).tolist() if cast.tolist() == stated and dtype.kind != "b" else []


def _numbers(attribute: Any) -> list[Any]:
    """Return the numbers in an attribute, where they may be text."""
    numbers = []
    for value in np.array(attribute, object).flat:
        with suppress(OverflowError, TypeError, ValueError):
            numbers.append(
                int(value) if isinstance(value, int | np.integer) and int(value).bit_length() <= 64 else float(value)
            )
    return numbers
