"""Fitting from Python."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import ArrayLike

from fasthp.errors import InputError
from fasthp.field import Field
from fasthp.fitting import RunOptions, fit_source
from fasthp.io.inputs import array_map, open_map
from fasthp.io.masks import MaskedMap
from fasthp.io.source import Source
from fasthp.ops.backend import resolve_device
from fasthp.training.memory import parse_size
from fasthp.training.settings import FitSettings

Map = str | os.PathLike[str] | ArrayLike | torch.Tensor


def fit_field(
    data: Map,
    *,
    nest: bool | None = None,
    field: str | int | Sequence[str | int] | None = None,
    hdu: int | None = None,
    multiorder_nside: int | None = None,
    mask: Map | None = None,
    device: str | torch.device | None = None,
    max_memory: str | int | None = None,
    stream: bool = False,
    progress: bool = False,
    **settings: Any,
) -> Field:
    """Fit a field to a HEALPix map: a FITS file, a Zarr store, or an array [npix] or [columns, npix].

    `nest` gives the ordering of an array, or of a file that does not say. `mask` is a column's name, a
    file, or an array in the map's ordering. The other arguments are the flags of `fasthp fit`, which
    `FitSettings` lists: `nside_grid=1024` is `--nside-grid 1024`. The result's `summary` holds its errors.
    """
    chosen = FitSettings(**settings)
    limit = None if max_memory is None else parse_size(max_memory)
    options = RunOptions(resolve_device(device), limit, stream, progress)
    if not isinstance(data, str | os.PathLike):
        if nest is None:
            raise InputError("an array does not say how its pixels are ordered: pass nest=True or nest=False")
        if field is not None or hdu is not None:
            raise InputError("field and hdu choose from a file: for an array, pass only the rows to fit")
        return fit_source(array_map(_on_host(data), nest=nest, mask=_mask_map(mask, nest)), chosen, options)
    choices: dict[str, Any] = {
        "fields": field,
        "hdu": hdu,
        "multiorder_nside": multiorder_nside,
        "ordering": {True: "nested", False: "ring", None: None}[nest],
    }
    if mask is None or isinstance(mask, str | os.PathLike):
        choices["mask"] = mask
        return fit_source(open_map(os.fspath(data), **choices), chosen, options)
    source = open_map(os.fspath(data), **choices)
    return fit_source(MaskedMap(source, array_map(_on_host(mask), nest=source.info.nest)), chosen, options)


def _mask_map(mask: Map | None, nest: bool) -> Source | None:
    if mask is None:
        return None
    return open_map(os.fspath(mask)) if isinstance(mask, str | os.PathLike) else array_map(_on_host(mask), nest=nest)


def _on_host(values: Any) -> ArrayLike:
    return values.numpy(force=True) if isinstance(values, torch.Tensor) else values
