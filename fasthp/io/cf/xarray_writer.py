"""Any map or series as an xarray Dataset in memory."""

import warnings
from contextlib import suppress

import numpy as np
import xarray as xr

from fasthp.io.cf.layout import Layout
from fasthp.io.source import Source


def to_dataset(source: Source) -> xr.Dataset:
    """Return what `xarray.open_dataset` gives for the map's NetCDF file. Times that it cannot decode stay numbers."""
    layout = Layout(source)
    variables = {name: xr.Variable(c.dims, c.values, c.attributes) for name, c in layout.coordinates.items()}
    for output in layout.outputs:
        values = np.empty([layout.sizes[dim] for dim in output.dims], output.storage.dtype)
        gaps = {} if output.storage.sentinel is None else {"_FillValue": output.storage.sentinel}
        variables[output.name] = xr.Variable(output.dims, values, output.attributes | gaps)
    for output, key, values in layout.slabs(progress=False):
        variables[output.name].data[key] = values
    stored = xr.Dataset(variables, attrs=layout.attributes)
    with warnings.catch_warnings(action="ignore"):
        with suppress(OverflowError, ValueError):
            return xr.decode_cf(stored).load()
        return xr.decode_cf(stored, decode_times=False).load()
