"""NetCDF and GRIB files, and xarray's own objects, as groups of stored variables."""

import mmap
import tempfile
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from fasthp.errors import InputError
from fasthp.io.cf.dataset_map import DatasetMap
from fasthp.io.cf.variables import BOUNDS_KEYS, VALID_KEYS, Attributes, Group, Variable
from fasthp.io.source import is_numeric

# fasthp unpacks the values itself, and keeps times as the numbers that they are.
_AS_STORED: dict[str, Any] = dict.fromkeys(("mask_and_scale", "decode_times", "decode_timedelta", "cache"), False)


def open_netcdf(path: Path, *, classic: bool) -> DatasetMap:
    with warnings.catch_warnings(action="ignore"):  # real files break the conventions in many harmless ways
        try:
            if classic:
                _read_last_values(path)
            # Without indexes, nothing is read before its size has been checked.
            dataset = xr.open_dataset(
                path.absolute(), engine="netcdf4", decode_coords=False, create_default_indexes=False, **_AS_STORED
            )
        except Exception as error:  # the library has many types for a damaged file
            raise InputError("the NetCDF file is truncated or damaged: get it again") from error
    return DatasetMap(_group(dataset), "NetCDF file")


def open_grib(path: Path) -> list[DatasetMap]:
    """Return one part for each set of messages that share their levels and times."""
    try:
        import cfgrib
    except (ImportError, RuntimeError) as error:
        raise InputError(f"GRIB needs the extra `grib`: pip install 'fasthp[grib]' ({error})") from error
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        options = {"indexpath": f"{folder}/{{short_hash}}.idx", "errors": "raise"}
        try:
            try:
                datasets = [xr.open_dataset(path.absolute(), engine="cfgrib", backend_kwargs=options, **_AS_STORED)]
            except cfgrib.DatasetBuildError:
                datasets = cfgrib.open_datasets(str(path.absolute()), backend_kwargs=options, **_AS_STORED)
        except Exception as error:  # ecCodes has its own types
            raise InputError(f"the GRIB file is truncated or damaged ({error}): get it again") from error
    for dataset in datasets:
        dataset.attrs.pop("history", None)  # cfgrib's note of this very call
    several = len(datasets) > 1
    return [DatasetMap(_group(part), "GRIB file", n if several else None) for n, part in enumerate(datasets, 1)]


def open_object(data: xr.Dataset | xr.DataArray) -> DatasetMap:
    if isinstance(data, xr.DataArray):
        data = data.to_dataset(name="MAP" if data.name is None or data.name in data.coords else data.name)
    group = _group(data)
    variables = {str(name): _with_decoded_range(group.variables[str(name)], v.encoding) for name, v in data.items()}
    return DatasetMap(replace(group, variables=group.variables | variables), "xarray object")


def _with_decoded_range(variable: Variable, encoding: Attributes) -> Variable:
    """xarray unpacks the values, and leaves their valid range packed."""
    stated = {key: value for key, value in variable.attributes.items() if key in VALID_KEYS}
    others = {key: value for key, value in variable.attributes.items() if key not in stated}
    packing = {key: encoding[key] for key in ("scale_factor", "add_offset", "_Unsigned") if key in encoding}
    if stated and packing and is_numeric(variable.dtype):
        packed = replace(variable, dtype=np.dtype(encoding.get("dtype", variable.dtype)), attributes=stated | packing)
        limits = np.array(packed.map_coding.valid, variable.dtype if variable.dtype.kind == "f" else float)
        limits *= packing.get("scale_factor", 1)  # in place, to round as the values did
        limits += packing.get("add_offset", 0)
        low, high = np.sort(limits).tolist()
        return replace(variable, attributes=others | {"valid_min": low, "valid_max": high})
    # Arithmetic forgets the packing. Short integers that bound floats are what is left of it, in an unknown unit.
    stale = any(np.asarray(limit).dtype.kind in "iu" and np.asarray(limit).itemsize < 8 for limit in stated.values())
    if stale and variable.dtype.kind == "f" and "dtype" not in encoding:
        return replace(variable, attributes=others)
    return variable


def _group(data: xr.Dataset) -> Group:
    variables = {str(name): _variable(str(name), variable) for name, variable in data.variables.items()}
    coordinates = " ".join([str(data.attrs.get("coordinates", "")), *map(str, data.coords)])
    return Group(variables, {str(key): value for key, value in data.attrs.items()} | {"coordinates": coordinates})


def _variable(name: str, variable: xr.Variable) -> Variable:
    links = {key: variable.encoding[key] for key in ("grid_mapping", *BOUNDS_KEYS) if key in variable.encoding}
    chunks = variable.encoding.get("preferred_chunks", {})
    if variable.dtype.kind in "MmO" and variable.ndim <= 2:  # dates and durations become CF's numbers
        with warnings.catch_warnings(action="ignore"):
            variable = xr.coders.CFTimedeltaCoder().encode(xr.coders.CFDatetimeCoder().encode(variable))
    dtype = variable.dtype if isinstance(variable.dtype, np.dtype) else np.dtype(object)
    attributes = {str(key): value for key, value in variable.attrs.items()} | links
    dims = tuple(map(str, variable.dims))
    return Variable(name, dims, variable.shape, dtype, attributes, partial(_fetch, variable), chunks)


def _fetch(variable: xr.Variable, key: tuple[slice, ...]) -> np.ndarray:
    return variable[key].to_numpy()


def _read_last_values(path: Path) -> None:
    """Fail on a truncated classic file. From a disk, the library reads zeros past the end; from memory it refuses."""
    import netCDF4
    from xarray.backends.netCDF4_ import NETCDF4_PYTHON_LOCK

    with path.open("rb") as file:
        mapped: Any = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with NETCDF4_PYTHON_LOCK, netCDF4.Dataset("in memory", memory=mapped) as dataset:
        dataset.set_auto_maskandscale(False)
        for variable in dataset.variables.values():
            if all(variable.shape):
                variable[tuple(size - 1 for size in variable.shape)]
