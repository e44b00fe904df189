"""Fitting from Python."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fasthp.field import Field
from fasthp.fitting import fit_source
from fasthp.io.inputs import open_data
from fasthp.ops.backend import resolve_device
from fasthp.sizes import parse_size
from fasthp.training.options import RunOptions
from fasthp.training.settings import FitSettings


def fit_field(
    data: Any,
    *,
    nest: bool | None = None,
    field: str | int | Sequence[str | int] | None = None,
    hdu: int | None = None,
    select: Mapping[str, object] | None = None,
    multiorder_nside: int | None = None,
    mask: Any = None,
    device: str | torch.device | None = None,
    max_memory: str | int | None = None,
    stream: bool = False,
    progress: bool = False,
    **settings: Any,
) -> Field:
    """Fit a field to a file, an xarray DataArray or Dataset, or a HEALPix array [npix] or [columns, npix].

    `nest` gives the ordering of an array, or of a file that does not say. `mask` is a column's name, a
    file, or an array in the map's ordering. The other arguments are the flags of `fasthp fit`, which
    `FitSettings` lists: `nside_grid=1024` is `--nside-grid 1024`. The result's `summary` holds its errors.
    """
    chosen = FitSettings(**settings)
    limit = None if max_memory is None else parse_size(max_memory)
    options = RunOptions(resolve_device(device), limit, stream, progress)
    source = open_data(
        data, nest=nest, field=field, hdu=hdu, select=select, multiorder_nside=multiorder_nside, mask=mask
    )
    return fit_source(source, chosen, options)
