"""Datasets of stored numbers, which are read only when a part is asked for."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from xarray.core import indexing

from fasthp.io.cf.variables import BOUNDS_KEYS

LINK_KEYS = ("coordinates", "grid_mapping", *BOUNDS_KEYS)


class _Deferred(xr.backends.BackendArray):
    def __init__(self, shape: Sequence[int], dtype: np.dtype, fetch: Callable[[tuple[Any, ...]], Any]) -> None:
        self.shape, self._dtype, self._fetch = tuple(shape), dtype, fetch

    @property
    def dtype(self) -> np.dtype:
        return self._dtype

    def __getitem__(self, key: Any) -> Any:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.BASIC, self._fetch)


def deferred(shape: Sequence[int], dtype: np.dtype, fetch: Callable[[tuple[Any, ...]], Any]) -> Any:
    """Return data for a variable, which calls `fetch` with slices and integers when a part is read."""
    return indexing.LazilyIndexedArray(_Deferred(shape, dtype, fetch))


def stored_dataset(variables: Mapping[Any, xr.Variable], attributes: Mapping[Any, Any]) -> xr.Dataset:
    """Return a dataset with no indexes, whose coordinates are the variables that describe others."""
    usable = {str(name): variable for name, variable in variables.items() if len(set(variable.dims)) == variable.ndim}
    named = set(str(attributes.get("coordinates", "")).split())
    for variable in usable.values():
        named.update(map(str, variable.dims))
        named.update(name for key in LINK_KEYS for name in str(variable.attrs.get(key, "")).replace(":", " ").split())
    coordinates = xr.Coordinates({name: variable for name, variable in usable.items() if name in named}, indexes={})
    return xr.Dataset({name: v for name, v in usable.items() if name not in named}, coordinates, attributes)
