"""Opening a Zarr store. The converter's own is read shard by shard, without xarray, which is slow to import."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from fasthp.errors import InputError
from fasthp.io.cf.cells import grid_attributes
from fasthp.io.cf.variables import map_coding
from fasthp.io.files import is_url
from fasthp.io.source import Column, MapInfo, Source
from fasthp.io.table import Choices, Coding, StoredMap, Table, TableMap
from fasthp.io.zarr.shards import ShardReader, has_our_encoding
from fasthp.sphere.grids import Healpix

RECORD_KEY = "fasthp"  # the group attribute with what the conventions cannot say
FORMAT_VERSION = 1


def open_zarr(path: str) -> StoredMap:
    attributes, arrays = _open_store(path)
    original, names, empty = _parse_record(attributes.pop(RECORD_KEY, None))
    if original is not None and _is_as_converted(original, names, arrays):
        readers = {n: ShardReader(arrays[n], f"{path.rstrip('/')}/{n}", empty.get(n, ())) for n in ("cell", *names)}
        return _ConvertedMap(original, {name: arrays[name] for name in names}, readers)
    from fasthp.io.cf.xarray_reader import open_store

    arrays = {name: arrays[name] for name in (*names, *sorted(arrays)) if name in arrays}
    return open_store(path, attributes, arrays, None if any(a.ndim > 1 for a in arrays.values()) else original)


def _is_as_converted(original: MapInfo, names: Sequence[str], arrays: dict[str, zarr.Array]) -> bool:
    """Another program may have made something else of the store, and kept its attributes. xarray adds a fill value."""
    if not isinstance(original.grid, Healpix) or arrays.keys() - {"cell_ids"} != {"cell", "crs", *names}:
        return False
    columns = [arrays[name] for name in ("cell", *names)]
    ours = all(has_our_encoding(a) and a.shape == columns[0].shape and "_FillValue" not in a.attrs for a in columns)
    crs, _ = grid_attributes(Healpix(original.nside, original.stored_nest))
    return ours and columns[0].ndim == 1 and crs.items() <= dict(arrays["crs"].attrs).items()


class _ConvertedMap(StoredMap):
    """A store that fasthp wrote, which stands for the map that it was made from."""

    kind = "HEALPix Zarr store"
    first_is_default = True

    def __init__(self, original: MapInfo, arrays: dict[str, zarr.Array], readers: dict[str, ShardReader]) -> None:
        self._original, self._arrays, self._readers = original, arrays, readers

    def names(self) -> list[str]:
        return [str(array.attrs.get("original_name", name)) for name, array in self._arrays.items()]

    def open(self, choices: Choices) -> Source:
        original, names, stored = self._original, self.names(), list(self._arrays.items())
        if choices.multiorder_nside is not None:
            raise InputError("an Nside can be chosen only for a multi-order FITS file")
        choices.require_no_selection()
        nest = choices.without_ordering(original.nest).nest("nested" if original.stored_nest else "ring")
        columns, codings, readers = [], [], []
        for place in choices.columns(names):
            name, array = stored[place]
            # Missing floats are NaN already, and with no fill to look for, chunks are decoded in place.
            plain = array.dtype.kind == "f" and array.attrs.keys() <= {"grid_mapping", "coordinates", "units"}
            codings.append(Coding(array.dtype) if plain else map_coding(array.dtype, array.attrs))
            columns.append(Column(names[place], str(array.attrs.get("units", "")), codings[-1].dtype.name))
            readers.append(self._readers[name])
        length = stored[0][1].shape[0]
        pixels = None if length == original.npix else self._readers["cell"](0, length)
        info = replace(original, columns=tuple(columns), partial=original.partial or pixels is not None)
        return TableMap(info, _ShardTable(length, readers), codings, nest=nest, pixels=pixels)


class _ShardTable(Table):
    def __init__(self, length: int, readers: Sequence[ShardReader]) -> None:
        super().__init__(length)
        self._readers = readers

    def span(self, start: int, stop: int) -> list[np.ndarray]:
        return [read(start, stop) for read in self._readers]

    def span_into(self, start: int, stop: int, outs: Sequence[np.ndarray]) -> None:
        for read, out in zip(self._readers, outs, strict=True):
            if not read.fill(start, out):
                out[:] = read(start, stop)


def _open_store(path: str) -> tuple[dict[str, Any], dict[str, zarr.Array]]:
    with warnings.catch_warnings(action="ignore"):  # stray files and unofficial types are common, and harmless
        try:
            root = zarr.open(store=path, mode="r")
            return dict(root.attrs), dict(root.arrays()) if isinstance(root, zarr.Group) else {Path(path).stem: root}
        except ImportError as error:
            raise InputError(f"this kind of URL needs another package ({error})") from error
        except Exception as error:  # zarr raises many types for damaged metadata
            cause = "no Zarr store could be read there" if is_url(path) else "the store's metadata is damaged"
            raise InputError(f"{cause} ({error})") from error


def _parse_record(record: Any) -> tuple[MapInfo | None, list[str], dict[str, Any]]:
    """Return what a converted store was made from, its arrays in that map's order, and their empty shards."""
    match record, isinstance(record, dict) and record.get("empty", {}):
        case None, _:
            return None, [], {}
        case {"version": version, "map": dict(original), "arrays": [_, *_] as names}, dict(empty):
            if version == FORMAT_VERSION and all(isinstance(shards, list) for shards in empty.values()):
                return MapInfo.from_json(original), [str(name) for name in names], empty
    raise InputError(f"the store's {RECORD_KEY!r} attribute is damaged or from a newer fasthp: convert the map again")
