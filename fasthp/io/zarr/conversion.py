"""Lossless conversion of a map to a Zarr store."""

from pathlib import Path

import numpy as np

from fasthp.errors import InputError
from fasthp.io.files import atomic_output, check_output
from fasthp.io.inputs import open_unmasked
from fasthp.io.ordering import blocks_with_progress
from fasthp.io.source import Source, require_values
from fasthp.io.table import Choices, TableMap
from fasthp.io.zarr.zarr_writer import write_exact_zarr
from fasthp.sphere.grids import Healpix


def convert(
    source_path: str | Path,
    store_path: str | Path,
    choices: Choices,
    *,
    verify: bool = False,
    overwrite: bool = False,
    progress: bool = False,
) -> TableMap:
    """Write the chosen columns to a store, and return the map that was read."""
    check_output(store_path, overwrite=overwrite, inputs=[source_path])
    if Path(store_path).suffix.lower() not in ("", ".zarr"):
        raise InputError(f"the output is a Zarr store, so {store_path} should end in .zarr")
    source = open_unmasked(source_path, choices)
    if not (isinstance(source, TableMap) and isinstance(source.info.grid, Healpix)):
        held = source.info.grid if source.info.times is None else "a series: choose one step with --select time=VALUE"
        raise InputError(f"only one HEALPix map can be converted, and {source_path} is {held}")
    require_values(source)
    names = [v.name for v in source.info.variables] if source.info.axes else range(len(source.info.columns))
    with atomic_output(store_path) as temporary:
        write_exact_zarr(source, temporary, progress=progress)
        if verify and not _is_same(source, open_unmasked(temporary, Choices(names)), progress):
            raise InputError(f"the store differs from {source_path} when read back, and was not kept: check the disk")
    return source


def _is_same(source: TableMap, copy: Source, progress: bool) -> bool:
    if not isinstance(copy, TableMap) or not np.array_equal(source.tiles, copy.tiles):
        return False
    if source.info.axes:  # such a store has its variables in another order, and its own marks for gaps
        return all(np.array_equal(source.read(*block), copy.read(*block), equal_nan=True) for block in source.blocks())
    if source.info != copy.info or [c.sentinels for c in source.codings] != [c.sentinels for c in copy.codings]:
        return False
    blocks = blocks_with_progress(source, "verifying", shown=progress)
    return all(_bits(source, block) == _bits(copy, block) for block in blocks)


def _bits(source: TableMap, block: tuple[int, int]) -> list[bytes]:
    pixels, columns = source.read_exact(*block)
    return [np.asarray(array).tobytes() for array in (pixels, *columns)]
