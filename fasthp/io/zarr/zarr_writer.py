"""Writing a map as a Zarr v3 group that xarray and xdggs understand.

zarr writes in a thread of its own, which an interrupted call leaves running: it would make the removed folder again.
So every call to it is `uninterrupted`.
"""

import json
import os
import shutil
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import zarr
from zarr.codecs import BloscCodec, Crc32cCodec

from fasthp.errors import InputError, uninterrupted
from fasthp.io.cf.cells import INDEX_ATTRIBUTES, grid_attributes
from fasthp.io.cf.layout import Layout, as_folder_name
from fasthp.io.cf.record import as_json
from fasthp.io.cf.variables import Attributes
from fasthp.io.files import with_history
from fasthp.io.ordering import blocks_with_progress
from fasthp.io.source import Column, MapInfo, Source
from fasthp.io.storage import plan_storage, stored_rows, unique_names
from fasthp.io.table import TableMap
from fasthp.io.zarr.shards import CHUNK_LENGTH, create_array, shard_length
from fasthp.io.zarr.zarr_map import FORMAT_VERSION, RECORD_KEY
from fasthp.sphere.grids import TILE, Healpix

_CHUNK_SIDE = 2048
_RESERVED_NAMES = ("crs", "cell", "cell_ids", "zarr.json", ".zarray", ".zattrs", ".zgroup", ".zmetadata", "", ".", "..")

Rows = Sequence[np.ndarray]  # equally long: the pixels, then each column's values
Piece = TypeVar("Piece")


def write_zarr(source: Source, path: Path, *, progress: bool) -> None:
    """Write a lone HEALPix map as the converter does, and any other with its input's dimensions and attributes."""
    info = source.info
    if info.dataset or info.axes or info.times is not None or not isinstance(info.grid, Healpix):
        _write_layout(Layout(source, as_folders=True), path, progress)
        return
    storages = plan_storage(source)
    columns = tuple(replace(c, dtype=storage.dtype.name) for c, storage in zip(info.columns, storages, strict=True))
    stored = stored_rows(source, storages, blocks_with_progress(source, "writing", shown=progress))
    sentinels = [() if storage.sentinel is None else (storage.sentinel,) for storage in storages]
    rows = ((pixels, *values) for pixels, values in stored)
    info = replace(info, columns=columns, cards=with_history(info.cards, "HISTORY"))
    _write_store(path, info, rows, len(source.tiles) * TILE, sentinels)


def write_exact_zarr(source: TableMap, path: Path, *, progress: bool) -> None:
    """Write a stored map with each column's own dtype and exact values."""
    if source.info.axes:
        write_zarr(source, path, progress=progress)
        return
    exact = (source.read_exact(*block) for block in blocks_with_progress(source, "converting", shown=progress))
    rows = ((pixels, *map(np.asarray, columns)) for pixels, columns in exact)
    _write_store(path, source.info, rows, source.listed_count, [coding.sentinels for coding in source.codings])


def _write_store(
    path: Path, info: MapInfo, rows: Iterable[Rows], most: int, sentinels: Sequence[tuple[int, ...]]
) -> None:
    """Write `rows`, which hold at most `most` pixels."""
    names, most = _array_names(info.columns), min(most, info.npix)
    with uninterrupted():
        arrays = [create_array(path / "cell", most, np.dtype(np.int64), INDEX_ATTRIBUTES)]
        for name, column, missing in zip(names, info.columns, sentinels, strict=True):
            attributes = _attributes(info, column, name, missing)
            arrays.append(create_array(path / name, most, np.dtype(column.dtype), attributes))
    length, empty = _fill(arrays, _in_runs(rows, shard_length(most)))
    if not length:
        raise InputError("every pixel of the map is missing, so there is nothing to write")
    if length < most:
        for array in arrays:
            with uninterrupted():
                array.resize((length,))
    _write_grid(path, info)
    # The group comes last, so that an interrupted store does not open.
    record: dict[str, Any] = {"version": FORMAT_VERSION, "map": info.to_json(), "arrays": names}
    record |= {"empty": {name: sorted(own) for name, own in zip(["cell", *names], empty, strict=True) if own}}
    _finish(path, with_history({RECORD_KEY: record}, "history"))


def _write_layout(layout: Layout, path: Path, progress: bool) -> None:
    side = CHUNK_LENGTH if len(layout.space) == 1 else _CHUNK_SIDE
    for name, coordinate in layout.coordinates.items():
        values = coordinate.values
        chunks = [min(size, CHUNK_LENGTH) for size in values.shape]
        dtype = str if values.dtype.kind == "O" else values.dtype
        with uninterrupted():
            _create(path / name, coordinate.dims, values.shape, chunks, dtype, coordinate.attributes)[...] = values
    arrays = {}
    for output in layout.outputs:
        shape, sentinel = [layout.sizes[dim] for dim in output.dims], output.storage.sentinel
        chunks = [min(layout.sizes[dim], side) if dim in layout.space else 1 for dim in output.dims]
        attributes = output.attributes | ({} if sentinel is None else {"_FillValue": sentinel})
        arrays[output.name] = _create(path / output.name, output.dims, shape, chunks, output.storage.dtype, attributes)
    for output, key, values in layout.slabs(progress=progress):
        with uninterrupted():
            arrays[output.name][key] = values
    _finish(path, layout.attributes)


@uninterrupted()
def _create(
    folder: Path, dims: Sequence[str], shape: Sequence[int], chunks: Sequence[int], dtype: Any, attributes: Attributes
) -> zarr.Array:
    return zarr.create_array(
        folder,
        shape=tuple(shape),
        chunks=tuple(chunks),
        dtype=dtype,
        compressors=[BloscCodec(cname="lz4", shuffle="shuffle"), Crc32cCodec()],
        fill_value=np.nan if np.dtype(dtype).kind == "f" else None,
        dimension_names=dims,
        attributes=_plain(attributes),
    )


def _plain(attributes: Attributes) -> Attributes:
    return json.loads(json.dumps(attributes, default=as_json))


@uninterrupted()
def _finish(path: Path, attributes: Attributes) -> None:
    zarr.open_group(path, mode="a", zarr_format=3, attributes=_plain(attributes))
    with warnings.catch_warnings(action="ignore"):  # zarr calls this unofficial, and xarray warns without it
        zarr.consolidate_metadata(path)


def _fill(arrays: Sequence[zarr.Array], shards: Iterable[tuple[int, Rows]]) -> tuple[int, list[list[int]]]:
    """Write each shard's rows at its offset. Return the number of rows, and each array's shards that hold only fill."""
    ends = [0]
    empty: list[list[int]] = [[] for _ in arrays]

    def write(shard: tuple[int, Rows]) -> None:
        start, columns = shard
        for array, column, own in zip(arrays, columns, empty, strict=True):
            array[start : start + len(column)] = column
            if np.isnan(column).all() if column.dtype.kind == "f" else not column.any():
                own.append(start // shard_length(array.shape[0]))
        ends.append(start + len(columns[0]))

    consume_in_threads(write, shards, most_threads=2)
    return max(ends), empty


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
    return unique_names([as_folder_name(column.name) for column in columns], _RESERVED_NAMES)


def _attributes(info: MapInfo, column: Column, name: str, sentinels: tuple[int, ...]) -> dict[str, Any]:
    attributes: dict[str, Any] = {"grid_mapping": "crs", "coordinates": "crs cell_ids" if info.stored_nest else "crs"}
    if column.unit:
        attributes["units"] = column.unit
    if name != column.name:
        attributes["original_name"] = column.name
    if sentinels:
        attributes["missing_value"] = sentinels[0] if len(sentinels) == 1 else list(sentinels)
    return attributes


@uninterrupted()
def _write_grid(path: Path, info: MapInfo) -> None:
    crs, for_xdggs = grid_attributes(Healpix(info.nside, info.stored_nest))
    if for_xdggs:
        zarr.open_array(shutil.copytree(path / "cell", path / "cell_ids"), mode="r+").attrs.put(for_xdggs)
    zarr.create_array(path / "crs", shape=(), dtype="int8", attributes=crs)


def consume_in_threads(consume: Callable[[Piece], None], pieces: Iterable[Piece], *, most_threads: int) -> None:
    """Call `consume` on each piece in other threads, while this one makes the next. Few pieces wait at a time."""
    threads = min(most_threads, os.cpu_count() or 1)
    running: deque[Future[None]] = deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for piece in pieces:
            if len(running) == threads:
                running.popleft().result()
            with uninterrupted():  # the pool waits only for a thread that it has finished starting
                running.append(pool.submit(consume, piece))
        for future in running:
            future.result()
    finally:
        with uninterrupted():
            pool.shutdown()
