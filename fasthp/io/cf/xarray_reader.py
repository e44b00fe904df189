"""NetCDF files, Zarr stores and the user's own objects, as xarray Datasets of stored numbers."""

import mmap
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from fasthp.errors import InputError
from fasthp.io.cf.dataset_map import DatasetMap
from fasthp.io.cf.record import NAME_KEY
from fasthp.io.cf.stored import LINK_KEYS, deferred, stored_dataset
from fasthp.io.cf.variables import VALID_KEYS, map_coding
from fasthp.io.source import MapInfo, Source, is_numeric
from fasthp.io.table import Choices, StoredMap, TableMap
from fasthp.sphere.grids import Healpix

# Without indexes, nothing is read before its size has been checked.
_AS_STORED: dict[str, Any] = dict.fromkeys(
    ("mask_and_scale", "decode_times", "decode_timedelta", "decode_coords", "cache", "create_default_indexes"), False
)


def open_netcdf(path: Path, *, classic: bool) -> DatasetMap:
    with warnings.catch_warnings(action="ignore"):  # real files break the conventions in many harmless ways
        try:
            dataset = _netcdf_dataset(path, classic)
        except InputError:
            raise
        except Exception as error:  # the library has many types for a damaged file
            raise InputError("the NetCDF file is truncated or damaged: get it again") from error
    return DatasetMap(dataset, "NetCDF file")


def _netcdf_dataset(path: Path, classic: bool) -> xr.Dataset:
    """The file is first opened as mapped memory, which avoids two faults of the library.

    From a disk, it reads zeros past the end of a truncated classic file. And HDF5 can crash a process that has a file
    with strings open twice, be it once through the user's own xarray.
    """
    import netCDF4
    from xarray.backends.netCDF4_ import NETCDF4_PYTHON_LOCK

    with path.open("rb") as handle:
        mapped: Any = mmap.mmap(handle.fileno(), 0, access=mmap.ACCESS_READ)
    with NETCDF4_PYTHON_LOCK:
        file = netCDF4.Dataset("in memory", memory=mapped)
        if file.groups and not file.variables:
            groups = ", ".join(file.groups)
            raise InputError(f"the variables are in groups ({groups}): save one alone, or pass it as an xarray Dataset")
        file.set_auto_maskandscale(False)
        for variable in file.variables.values():
            if classic and all(variable.shape):
                variable[tuple(size - 1 for size in variable.shape)]
        fills = {name: _default_fill(variable) for name, variable in file.variables.items()}
        if not (has_strings := any(variable.dtype is str for variable in file.variables.values())):
            file.close()

    def fetch(variable: xr.Variable, key: tuple[Any, ...]) -> np.ndarray:
        values = variable[key].to_numpy()
        mapped.madvise(mmap.MADV_DONTNEED)  # or else what was read would count as the process's memory
        return values

    store = xr.backends.NetCDF4DataStore(file) if has_strings else xr.backends.NetCDF4DataStore.open(path.absolute())
    dataset = xr.open_dataset(store, **_AS_STORED)
    variables = {}
    for name, opened in dataset.variables.items():
        data = deferred(opened.shape, opened.dtype, partial(fetch, opened))
        variables[name] = xr.Variable(opened.dims, data, opened.attrs | fills[str(name)], opened.encoding)
    return stored_dataset(variables, dataset.attrs)


def _default_fill(variable: Any) -> dict[str, Any]:
    """Return the integer that netCDF4 takes for missing where none is declared. Bytes have none."""
    import netCDF4

    wide = isinstance(variable.datatype, np.dtype) and variable.dtype.kind in "iu" and variable.dtype.itemsize > 1
    if not wide or {"_FillValue", "_Unsigned"} & set(variable.ncattrs()):
        return {}
    return {"_FillValue": netCDF4.default_fillvals[variable.dtype.str[1:]]}


def open_grib(path: Path) -> Sequence[StoredMap]:
    """Return one map for each of the file's grids."""
    try:
        from fasthp.io.cf.grib import find_maps
    except (ImportError, RuntimeError) as error:
        raise InputError(f"GRIB needs the extra `grib`: pip install 'fasthp[grib]' ({error})") from error
    return find_maps(path)


def open_object(data: xr.Dataset | xr.DataArray) -> DatasetMap:
    if isinstance(data, xr.DataArray):
        data = data.to_dataset(name="MAP" if data.name is None or data.name in data.coords else data.name)
    variables = {name: _as_stored(variable, is_map=name in data.data_vars) for name, variable in data.variables.items()}
    coordinates = " ".join([str(data.attrs.get("coordinates", "")), *map(str, data.coords)])
    return DatasetMap(stored_dataset(variables, data.attrs | {"coordinates": coordinates}), "xarray object")


def _as_stored(given: xr.Variable, *, is_map: bool = False) -> xr.Variable:
    """Return a copy that states in its attributes what xarray has decoded. Dates and durations become CF's numbers."""
    variable = given.to_base_variable().copy(deep=False)
    variable.dims = tuple(map(str, variable.dims))
    variable.attrs |= {key: given.encoding[key] for key in LINK_KEYS if given.encoding.get(key)}
    if variable._in_memory:
        variable.encoding.pop("preferred_chunks", None)
    if not isinstance(variable.dtype, np.dtype):
        return xr.Variable(variable.dims, np.asarray(variable, object), variable.attrs)
    if variable.dtype.kind in "MmO" and variable.ndim <= 2:
        with warnings.catch_warnings(action="ignore"):
            return xr.coders.CFTimedeltaCoder().encode(xr.coders.CFDatetimeCoder().encode(variable))
    if is_map and is_numeric(variable.dtype):
        variable.attrs = _with_decoded_range(variable)
    return variable


def _with_decoded_range(variable: xr.Variable) -> dict[Any, Any]:
    """Return the attributes. xarray unpacks the values, and leaves their valid range packed."""
    encoding = variable.encoding
    stated = {key: value for key, value in variable.attrs.items() if key in VALID_KEYS}
    others = {key: value for key, value in variable.attrs.items() if key not in stated}
    packing = {key: encoding[key] for key in ("scale_factor", "add_offset", "_Unsigned") if key in encoding}
    if stated and packing:
        valid = map_coding(np.dtype(encoding.get("dtype", variable.dtype)), stated | packing).valid
        limits = np.array(valid, variable.dtype if variable.dtype.kind == "f" else float)
        limits *= packing.get("scale_factor", 1)  # in place, to round as the values did
        limits += packing.get("add_offset", 0)
        low, high = np.sort(limits).tolist()
        return others | {"valid_min": low, "valid_max": high}
    # Arithmetic forgets the packing. Short integers that bound floats are what is left of it, in an unknown unit.
    stale = any(np.asarray(limit).dtype.kind in "iu" and np.asarray(limit).itemsize < 8 for limit in stated.values())
    return others if stale and variable.dtype.kind == "f" and "dtype" not in encoding else variable.attrs


def open_store(path: str, attributes: dict[str, Any], arrays: dict[str, Any], original: MapInfo | None) -> DatasetMap:
    """Open the Zarr store that has these `arrays`. `original` is the map that it was once converted from."""
    with warnings.catch_warnings(action="ignore"):
        try:
            if all(_dimensions(array) or not array.ndim for array in arrays.values()):
                opened = dict(xr.open_dataset(path, engine="zarr", **_AS_STORED).variables)
            else:
                opened = {name: _unnamed(array) for name, array in arrays.items()}
            variables = {name: _with_fill(_as_stored(opened[name]), array) for name, array in arrays.items()}
            dataset = stored_dataset(variables, attributes)
        except (AssertionError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"the store's metadata is damaged ({error})") from error
    return DatasetMap(dataset, "Zarr store") if original is None else _SavedAgain(dataset, original)


def _dimensions(array: Any) -> Sequence[str]:
    named = array.attrs.get("_ARRAY_DIMENSIONS") or getattr(array.metadata, "dimension_names", None)
    return named if named and len(named) == array.ndim and all(named) else ()


def _unnamed(array: Any) -> xr.Variable:
    """xarray opens no store in which an array has no names for its dimensions."""
    dims = _dimensions(array) or [f"dim_{axis}" for axis in range(array.ndim - 1)] + ["cell"] * (array.ndim > 0)
    encoding = {"preferred_chunks": dict(zip(dims, array.chunks, strict=True))}
    return xr.Variable(dims, deferred(array.shape, array.dtype, array.__getitem__), dict(array.attrs), encoding)


def _with_fill(variable: xr.Variable, array: Any) -> xr.Variable:
    """Zero is zarr's default, and never means missing. In v3 the fill may be any value, unless it is like -999."""
    if "_FillValue" not in array.attrs:
        variable.attrs.pop("_FillValue", None)
        fill = np.asarray(array.fill_value).item() if is_numeric(np.dtype(array.dtype)) else None
        if fill and (array.metadata.zarr_format == 2 or (variable.dtype.kind == "f" and abs(fill) >= 999)):
            variable.attrs["_FillValue"] = fill
    return variable


class _SavedAgain(DatasetMap):
    """A converted store that another program changed. While it is one HEALPix map, it stands for the original."""

    first_is_default = True

    def __init__(self, dataset: xr.Dataset, original: MapInfo) -> None:
        for variable in dataset.variables.values():
            variable.attrs |= {NAME_KEY: variable.attrs["original_name"]} if "original_name" in variable.attrs else {}
        super().__init__(dataset, "HEALPix Zarr store")
        self._original = original

    def open(self, choices: Choices) -> Source:
        source, original = super().open(choices.without_ordering(self._original.nest)), self._original
        if isinstance(source, TableMap) and isinstance(source.info.grid, Healpix):
            grid, listed = replace(source.info.grid, nest=original.nest), original.partial or source.info.partial
            source.info = replace(original, grid=grid, columns=source.info.columns, partial=listed)
        return source
