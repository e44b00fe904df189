"""Zarr stores, the converter's and others, as groups of stored variables."""

import base64
import re
import struct
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from fasthp.errors import InputError
from fasthp.io.cf.dataset_map import DatasetMap
from fasthp.io.cf.variables import Group, Variable
from fasthp.io.files import is_url
from fasthp.io.source import MapInfo, Source, ordering_name
from fasthp.io.table import Choices, Table, TableMap
from fasthp.io.zarr.shards import ShardReader, has_our_encoding

RECORD_KEY = "fasthp"  # the group attribute with what the conventions cannot say
FORMAT_VERSION = 1
_KIND = "Zarr store"


def open_zarr(path: str) -> DatasetMap:
    attributes, arrays = _open_store(path)
    original, first = _parse_record(attributes.pop(RECORD_KEY, None))
    names = [name for name in first if name in arrays] + sorted(arrays.keys() - first)
    group = Group({name: _variable(name, arrays[name]) for name in names}, attributes)
    # Another program may have made something else of a converted store, and kept its attributes.
    if original is None or any(array.ndim > 1 for array in arrays.values()):
        return DatasetMap(group, _KIND)
    ours = [name for name in names if arrays[name].ndim and has_our_encoding(arrays[name])]
    readers = {name: ShardReader(arrays[name], f"{path.rstrip('/')}/{name}") for name in ours}
    direct = {
        name: replace(group.variables[name], fetch=partial(_fetch_span, readers[name], arrays[name].shape[0]))
        for name in ours
    }
    return _ConvertedMap(Group(group.variables | direct, attributes), original, readers)


class _ConvertedMap(DatasetMap):
    """A store that fasthp wrote: it stands for the map that it was made from, and is read shard by shard."""

    _name_key = "original_name"
    first_is_default = True

    def __init__(self, group: Group, original: MapInfo, readers: dict[str, ShardReader]) -> None:
        super().__init__(group, f"HEALPix {_KIND}")
        self._original, self._readers = original, readers

    def open(self, choices: Choices) -> Source:
        if choices.ordering == ordering_name(self._original.nest).lower():
            choices = replace(choices, ordering=None)  # the flag that the converted file needed is no contradiction
        choices.require_no_selection()
        chosen = self._choose(choices)
        space = self._space(chosen[0], choices)
        grid, pixels = self._cells.locate(space, choices, is_sorted=True)
        info = replace(
            self._original,
            grid=replace(grid, nest=self._original.nest),
            columns=self._columns(chosen),
            partial=self._original.partial or space.size < grid.size,
        )
        spans = [self._readers.get(variable.name) or partial(_read_span, variable) for variable in chosen]
        codings = [variable.map_coding for variable in chosen]
        return TableMap(info, _ShardTable(space.size, spans), codings, nest=grid.nest, pixels=pixels)


def _read_span(variable: Variable, start: int, stop: int) -> np.ndarray:
    return variable.read({variable.dims[0]: slice(start, stop)})


def _fetch_span(reader: ShardReader, length: int, key: tuple[slice, ...]) -> np.ndarray:
    return reader(*key[0].indices(length)[:2])


class _ShardTable(Table):
    def __init__(self, length: int, readers: Sequence[Callable[[int, int], np.ndarray]]) -> None:
        super().__init__(length)
        self._readers = readers

    def span(self, start: int, stop: int) -> list[np.ndarray]:
        return [read(start, stop) for read in self._readers]

    def span_into(self, start: int, stop: int, outs: Sequence[np.ndarray]) -> None:
        for read, out in zip(self._readers, outs, strict=True):
            if not (isinstance(read, ShardReader) and read.fill(start, out)):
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


def _parse_record(record: Any) -> tuple[MapInfo | None, list[str]]:
    """Return what a converted store was made from, and its arrays in the order of that map's columns."""
    match record:
        case None:
            return None, []
        case {"version": version, "map": dict(original), "arrays": list(names)} if version == FORMAT_VERSION:
            return MapInfo.from_json(original), [str(name) for name in names]
    raise InputError(f"the store's {RECORD_KEY!r} attribute is damaged or from a newer fasthp: convert the map again")


def _variable(name: str, array: zarr.Array) -> Variable:
    attributes: dict[str, Any] = dict(array.attrs)
    named = attributes.pop("_ARRAY_DIMENSIONS", None) or getattr(array.metadata, "dimension_names", None)
    if not named or len(named) != array.ndim or not all(named):
        named = [f"dim_{axis}" for axis in range(array.ndim - 1)] + ["cell"] * (array.ndim > 0)
    dims, dtype = tuple(map(str, named)), np.dtype(array.dtype)
    declared = attributes.get("_FillValue")
    if isinstance(declared, str) and re.fullmatch(r"[A-Za-z0-9+/]{11}=", declared):  # xarray's form in Zarr v3
        (attributes["_FillValue"],) = struct.unpack("<d", base64.b64decode(declared))
    # Zero is zarr's default, and never means missing. In v3 the fill may be any value, unless it is like -999 or 1e20.
    fill = np.asarray(array.fill_value).item()
    if fill and (array.metadata.zarr_format == 2 or (dtype.kind == "f" and abs(fill) >= 999)):
        attributes.setdefault("_FillValue", fill)
    if dtype.kind == "M":
        attributes |= {"units": "seconds since 1970-01-01", "calendar": "proleptic_gregorian"}
        return Variable(name, dims, array.shape, np.dtype(float), attributes, lambda key: _seconds(array[key]))
    return Variable(
        name, dims, array.shape, dtype, attributes, array.__getitem__, dict(zip(dims, array.chunks, strict=True))
    )


def _seconds(dates: Any) -> np.ndarray:
    return (dates - np.datetime64(0, "s")) / np.timedelta64(1, "s")
