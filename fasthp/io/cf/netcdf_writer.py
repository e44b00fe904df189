"""Writing any map or series as a NetCDF-4 file."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import netCDF4
import numpy as np

from fasthp.io.cf.layout import Layout, safe_name
from fasthp.io.cf.variables import Attributes
from fasthp.io.source import Source, is_numeric

_LONG_COORDINATE = 1 << 16  # such as a cell index, which deflates to almost nothing
_HDF5_KEYS = ("CLASS", "NAME", "DIMENSION_LIST", "REFERENCE_LIST")


def write_netcdf(source: Source, path: Path, *, progress: bool) -> None:
    # Readers assume no default fill for bytes.
    layout = Layout(source, fills={code: fill for code, fill in netCDF4.default_fillvals.items() if code[1] != "1"})
    try:
        with netCDF4.Dataset(path, "w") as file:
            _define(file, layout)
            for output, key, values in layout.slabs(progress=progress):
                file[output.name][key] = values
    except RuntimeError as error:
        if not str(error).startswith("NetCDF"):
            raise
        raise OSError(f"the NetCDF file could not be written ({error}): is the disk full?") from error


def _define(file: netCDF4.Dataset, layout: Layout) -> None:
    file.setncatts(_attributes(layout.attributes))
    for dim, size in layout.sizes.items():
        file.createDimension(dim, size)
    for name, coordinate in layout.coordinates.items():
        values = coordinate.values
        options = {"compression": "zlib", "complevel": 1} if values.size > _LONG_COORDINATE else {}
        _create(file, name, coordinate.dims, values.dtype, coordinate.attributes, **options)[...] = values
    for output in layout.outputs:
        dtype, sentinel = output.storage.dtype, output.storage.sentinel
        fill = np.nan if dtype.kind == "f" else False if sentinel is None else sentinel
        _create(file, output.name, output.dims, dtype, output.attributes, fill_value=fill)


def _create(
    file: netCDF4.Dataset, name: str, dims: tuple[str, ...], dtype: np.dtype, attributes: Attributes, **options: Any
) -> Any:
    stored: Any = {"b": np.int8, "O": str}.get(dtype.kind, np.float32 if dtype == np.float16 else dtype)
    variable = file.createVariable(name, stored, dims, **options)
    variable.set_auto_maskandscale(False)
    variable.setncatts(_attributes(attributes) | ({"dtype": "bool"} if dtype.kind == "b" else {}))  # as xarray does
    return variable


def _attributes(attributes: Attributes) -> Attributes:
    return {safe_name(key) + "_" * (key in _HDF5_KEYS): _attribute(value) for key, value in attributes.items()}


def _attribute(value: Any) -> Any:
    """Return text or a list of numbers, which is all that NetCDF's attributes hold."""
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    with suppress(ValueError):
        array = np.asarray(value)
        if array.ndim <= 1 and array.size and array.dtype.kind == "U":
            return value
        if array.ndim <= 1 and is_numeric(array.dtype) and array.dtype.kind != "b":
            return array.astype(np.float32) if array.dtype == np.float16 else array
    return json.dumps(np.asarray(value).tolist() if isinstance(value, np.ndarray | np.generic) else value)
