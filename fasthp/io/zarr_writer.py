"""Writing a map as a Zarr v3 group that xarray and xdggs understand."""

import shutil
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from fasthp.errors import InputError
from fasthp.io.map_info import Column, MapInfo
from fasthp.io.ordering import blocks_with_progress, ordering_name, pieces
from fasthp.io.shards import create_array, shard_length
from fasthp.io.source import TILE, Source
from fasthp.io.table import TableMap
from fasthp.io.threads import consume_in_threads
from fasthp.io.zarr_reader import FORMAT_VERSION, RECORD_KEY

_RESERVED_NAMES = ("crs", "cell", "cell_ids", "zarr.json", "", ".", "..")

Rows = Sequence[np.ndarray]  # equally long: the pixels, then each column's values


def write_zarr(source: Source, path: Path, *, progress: bool) -> None:
    """Write any map, as floats."""
    columns = tuple(replace(column, dtype=column.float_dtype.name) for column in source.info.columns)
    rows = ((pixels, *values) for pixels, values in pieces(source, progress=progress))
    most = len(source.tiles) * TILE
    _write_store(path, replace(source.info, columns=columns), rows, most, [()] * len(columns))


def write_exact_zarr(source: TableMap, path: Path, *, progress: bool) -> None:
    """Write a stored map with each column's own dtype and exact values."""
    exact = (source.read_exact(*block) for block in blocks_with_progress(source, "converting", shown=progress))
    rows = ((pixels, *columns) for pixels, columns in exact)
    _write_store(path, source.info, rows, source.listed_count, [coding.sentinels for coding in source.codings])


def _write_store(
    path: Path, info: MapInfo, rows: Iterable[Rows], most: int, sentinels: Sequence[tuple[int, ...]]
) -> None:
    """Write `rows`, which hold at most `most` pixels."""
    names, most = _array_names(info.columns), min(most, info.npix)
    arrays = [create_array(path / "cell", most, np.dtype(np.int64), {"standard_name": "healpix_index"})]
    for name, column, missing in zip(names, info.columns, sentinels, strict=True):
        arrays.append(create_array(path / name, most, np.dtype(column.dtype), _attributes(info, column, name, missing)))
    length = _fill(arrays, _in_runs(rows, shard_length(most)))
    if not length:
        raise InputError("every pixel of the map is missing, so there is nothing to write")
    if length < most:
        for array in arrays:
            array.resize((length,))
    _write_grid(path, info)
    # The group comes last, so that an interrupted store does not open.
    record: dict[str, Any] = {"version": FORMAT_VERSION, "map": info.to_json(), "arrays": names}
    zarr.open_group(path, mode="a", zarr_format=3, attributes={RECORD_KEY: record})
    with warnings.catch_warnings(action="ignore"):  # zarr calls this unofficial, and xarray warns without it
        zarr.consolidate_metadata(path)


def _fill(arrays: Sequence[zarr.Array], shards: Iterable[tuple[int, Rows]]) -> int:
    """Write each shard's worth of rows at its offset, and return the number of rows."""
    ends = [0]

    def write(shard: tuple[int, Rows]) -> None:
        start, columns = shard
        for array, column in zip(arrays, columns, strict=True):
            array[start : start + len(column)] = column
        ends.append(start + len(columns[0]))

    consume_in_threads(write, shards, most_threads=2)
    return max(ends)


def _in_runs(rows: Iterable[Rows], length: int) -> Iterator[tuple[int, Rows]]:
    """Regroup `rows` into runs of `length`, each with its offset, so that every shard is written once."""
    waiting: list[Rows] = []
    start = count = 0
    for part in rows:
        waiting.append(part)
        count += len(part[0])
        while count >= length:
            joined = _join(waiting)
            waiting = [[column[length:].copy() for column in joined]]
            yield start, [column[:length] for column in joined]
            start, count = start + length, count - length
    if count:
        yield start, _join(waiting)


def _join(parts: Sequence[Rows]) -> Rows:
    return [np.concatenate(column) for column in zip(*parts, strict=True)]


def _array_names(columns: Sequence[Column]) -> list[str]:
    """Return the columns' names, changed only where a folder cannot have the name or another has it."""
    names: list[str] = []
    for column in columns:
        name = column.name.replace("/", "_").replace("\\", "_")
        while name.casefold() in (*_RESERVED_NAMES, *map(str.casefold, names)):  # some disks ignore letter case
            name += "_"
        names.append(name)
    return names


def _attributes(info: MapInfo, column: Column, name: str, sentinels: tuple[int, ...]) -> dict[str, Any]:
    attributes: dict[str, Any] = {"grid_mapping": "crs", "coordinates": "crs cell_ids" if info.stored_nest else "crs"}
    if column.unit:
        attributes["units"] = column.unit
    if name != column.name:
        attributes["original_name"] = column.name
    if sentinels:
        attributes["missing_value"] = sentinels[0] if len(sentinels) == 1 else list(sentinels)
    return attributes


def _write_grid(path: Path, info: MapInfo) -> None:
    """Describe the grid for CF and easy.gems in `crs`, and for xdggs, which rejects their attributes, apart."""
    scheme, level = ordering_name(info.stored_nest).lower(), info.nside.bit_length() - 1
    crs: dict[str, Any] = {
        "grid_mapping_name": "healpix",
        "indexing_scheme": scheme,
        "healpix_nside": info.nside,
        "healpix_order": "nest" if info.stored_nest else "ring",
    }
    if info.stored_nest:  # other grids have no level
        crs["refinement_level"] = level
        cell_ids = zarr.open_array(shutil.copytree(path / "cell", path / "cell_ids"), mode="r+")
        cell_ids.attrs.put({"grid_name": "healpix", "level": level, "indexing_scheme": scheme})
    zarr.create_array(path / "crs", shape=(), dtype="int8", attributes=crs)
