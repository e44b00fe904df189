"""Coordinates that come as xarray DataArrays, and the DataArray that a field gives for them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from fasthp.errors import InputError
from fasthp.io.source import MapInfo

VARIABLE = "variable"  # the dimension of several fields


def broadcast_by_name(coordinates: Mapping[str, Any]) -> dict[str, xr.DataArray]:
    """Return those that are DataArrays, with the same dimensions in the same order."""
    labelled = {name: values for name, values in coordinates.items() if isinstance(values, xr.DataArray)}
    try:
        aligned = xr.align(*labelled.values(), join="exact")
    except ValueError:
        raise InputError(f"{', '.join(labelled)} differ in the length or the labels of a dimension") from None
    return dict(zip(labelled, xr.broadcast(*aligned), strict=True))


def label(values: np.ndarray, info: MapInfo, coordinates: Mapping[str, Any], chosen: set[str]) -> Any:
    """Name the dimensions of what `sample` gave. `chosen` holds the axes that its points have a place on."""
    points = next(iter(broadcast_by_name(coordinates).values()))
    names = [variable.name for variable in info.variables]
    leading: dict[str, Any] = {VARIABLE: names} if len(names) > 1 else {}
    whole = [axis for axis in info.axes if axis.name.casefold() not in chosen]
    leading |= {axis.name: (axis.name, list(axis.values), _units({axis.unit})) for axis in whole}
    if np.shape(values)[len(leading) :] != points.shape or set(leading) & set(points.dims):
        return values  # plain arrays brought dimensions that have no names

    labelled = {name: given for name, given in coordinates.items() if isinstance(given, xr.DataArray)}
    labels = {name: given.variable for name, given in labelled.items() if name not in points.dims}
    for given in labelled.values():
        labels |= {str(name): own.variable for name, own in given.coords.items() if name not in labelled}
    labels |= {str(name): points[name].variable for name in points.dims if name in points.coords}
    units = _units({column.unit for column in info.columns})
    name = names[0] if len(names) == 1 else None
    return xr.DataArray(values, labels | leading, (*leading, *points.dims), name, units)


def _units(units: set[str]) -> dict[str, str]:
    return {"units": min(units)} if len(units) == 1 and all(units) else {}
