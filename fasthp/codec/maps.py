"""Compressing and decompressing from Python."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import psutil

from fasthp.codec.reader import open_compressed
from fasthp.codec.request import Bounds, Request
from fasthp.errors import InputError
from fasthp.io.files import check_output, format_size
from fasthp.io.inputs import AxisValues, Fields, open_data
from fasthp.io.source import Source, at_steps
from fasthp.io.times import find_steps
from fasthp.io.writers import check_format, write_map
from fasthp.sphere.grids import TILE

if TYPE_CHECKING:
    import xarray

    from fasthp.codec.writer import Compressed


def compress_map(
    data: Any,
    output: str | Path,
    *,
    max_error: Bounds = None,
    max_relative_error: Bounds = None,
    bpp: float | None = None,
    effort: int = Request.effort,
    lossy_integers: bool = False,
    nest: bool | None = None,
    field: Fields = None,
    select: Mapping[str, object] | None = None,
    axis: AxisValues | None = None,
    hdu: int | None = None,
    multiorder_nside: int | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> "Compressed":
    """Write a file, an xarray DataArray or Dataset, or a HEALPix array [npix] or [columns, npix] as a .fhz file.

    `nest` gives the ordering of an array, or of a file that does not say. The other arguments are the flags of
    `fasthp compress`. The result holds the file's size and each field's bound.
    """
    request = Request(max_error, bpp, effort, lossy_integers, max_relative_error)
    check_output(output, overwrite=overwrite, inputs=[os.fspath(data)] if isinstance(data, str | os.PathLike) else [])
    choices: dict[str, Any] = {"field": field, "select": select, "hdu": hdu, "multiorder_nside": multiorder_nside}
    source = open_data(data, nest=nest, all_fields=True, axis=axis, **choices)

    from fasthp.codec.writer import compress_source

    return compress_source(source, output, request, progress=progress)


def decompress_map(path: str | Path, *, time: Any = None) -> "xarray.Dataset":
    """Return a .fhz file's map, or only its steps at `time`, with a variable for each field.

    It has the input's own coordinates and ordering, and NaN where a value is missing.
    """
    from fasthp.io.cf.xarray_writer import to_dataset

    source = _open_steps(path, time)
    info = source.info
    needed = info.steps * len(source.tiles) * TILE * sum(np.dtype(column.dtype).itemsize for column in info.columns)
    if needed > psutil.virtual_memory().available:
        raise InputError(f"{path} holds {format_size(needed)}, more than the free memory: run `fasthp decompress`")
    return to_dataset(source)


def decompress_file(
    path: str | Path, output: str | Path, *, time: Any = None, overwrite: bool = False, progress: bool = False
) -> Source:
    """Write a .fhz file's map in the format that `output`'s suffix names."""
    check_format(output)
    check_output(output, overwrite=overwrite, inputs=[path])
    source = _open_steps(path, time)
    write_map(source, output, progress=progress)
    return source


def _open_steps(path: str | Path, time: Any) -> Source:
    whole = open_compressed(path)
    times = whole.info.times
    if times is None:
        if time is not None:
            raise InputError(f"{path} holds one map and no series in time: leave out --time")
        return whole
    steps = range(len(times.values)) if time is None else sorted(set(find_steps(time, times)))
    if not steps:
        raise InputError("no time is given: leave it out to get every step")
    for step in steps:
        whole.at(step)  # verifies its checksums, so that damage shows before the work starts
    return at_steps(whole, steps)
