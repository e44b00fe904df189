"""HEALPix maps in Zarr stores: the converter's, and others with easy.gems, CF or xdggs attributes."""

import base64
import struct
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from fasthp.errors import InputError
from fasthp.io.choices import Choices, list_columns, nside_of, whole_number
from fasthp.io.coding import Coding
from fasthp.io.locations import is_url
from fasthp.io.map_info import Column, MapInfo, check_nside, is_numeric
from fasthp.io.ordering import ordering_name
from fasthp.io.shards import ShardReader, has_our_encoding
from fasthp.io.table import StoredMap, Table, TableMap
from fasthp.sphere.grids import Healpix

RECORD_KEY = "fasthp"  # the group attribute with what the conventions cannot say
FORMAT_VERSION = 1
_INDEX_NAMES = ("cell", "cell_ids")

SpanReader = Callable[[int, int], np.ndarray]


class ZarrTable(Table):
    def __init__(self, length: int, readers: Sequence[SpanReader]) -> None:
        super().__init__(length)
        self._readers = readers

    def span(self, start: int, stop: int) -> list[np.ndarray]:
        return [read(start, stop) for read in self._readers]

    def span_into(self, start: int, stop: int, outs: Sequence[np.ndarray]) -> None:
        for read, out in zip(self._readers, outs, strict=True):
            if not (isinstance(read, ShardReader) and read.fill(start, out)):
                out[:] = read(start, stop)


class ZarrMap(StoredMap):
    """The map in a store, as far as its metadata tells."""

    def __init__(self, path: str) -> None:
        self._path = path
        attributes, self._arrays = _open_store(path)
        self._original, self._column_order = _parse_record(attributes.get(RECORD_KEY))
        self._grid: dict[str, Any] = {}
        for stated in (attributes, *(dict(array.attrs) for array in self._arrays.values())):
            if "healpix_nside" in stated or "healpix" in (stated.get("grid_mapping_name"), stated.get("grid_name")):
                self._grid |= stated
        ordering = self._grid.get("indexing_scheme", self._grid.get("healpix_order"))
        self.ordering = None if ordering is None else str(ordering)

    def names(self) -> list[str]:
        return [self._name(array) for array in self._map_arrays()]

    def open(self, choices: Choices) -> TableMap:
        if choices.multiorder_nside is not None:
            raise InputError("an Nside can be chosen only for a multi-order FITS file")
        chosen = self._choose(choices)
        length = chosen[0].shape[0]
        nside, nest = self._nside(length), self._nest(choices)
        check_nside(nside, nest=nest)
        codings = [_coding(array) for array in chosen]
        columns = tuple(
            Column(self._name(array), str(array.attrs.get("units", "")), coding.dtype.name)
            for array, coding in zip(chosen, codings, strict=True)
        )
        original = self._original or MapInfo(Healpix(nside, nest), columns)
        info = MapInfo(
            Healpix(nside, original.nest), columns, original.partial or length < 12 * nside**2, original.cards
        )
        table = ZarrTable(length, [self._reader(array) for array in chosen])
        return TableMap(info, table, codings, nest=nest, pixels=self._pixels(info, length))

    def _nest(self, choices: Choices) -> bool:
        """Return whether the entries are in NESTED order."""
        if self._original and choices.ordering == ordering_name(self._original.nest).lower():
            choices = Choices()  # the flag that the converted file needed is no contradiction
        return choices.nest(self.ordering)

    def _name(self, array: zarr.Array) -> str:
        return str(array.attrs.get("original_name", array.basename or Path(self._path).stem))

    def _choose(self, choices: Choices) -> list[zarr.Array]:
        arrays, names = self._map_arrays(), self.names()
        if len(names) > 1 and not (self._original or choices.fields or choices.all_fields):
            raise InputError(f"the store has several variables: choose with --field from {list_columns(names)}")
        chosen = [arrays[place] for place in choices.columns(names)]
        if len({array.shape for array in chosen}) > 1:
            raise InputError("the variables differ in length: choose those of one map with --field")
        return chosen

    def _map_arrays(self) -> list[zarr.Array]:
        names = sorted(self._arrays.keys() - self._column_order)
        arrays = [self._arrays[name] for name in (*self._column_order, *names) if name in self._arrays]
        index = self._index()
        lengths = [(array, array.shape[0]) for array in arrays if array.ndim == 1 and _is_variable(array)]
        maps = [array for array, length in lengths if (nside_of(length) if index is None else length == index.shape[0])]
        if not maps:
            raise InputError("the store has no HEALPix map: no variable has one dimension, with a value for each cell")
        return maps

    def _index(self) -> zarr.Array | None:
        # Beside a `cell_ids`, a `cell` may only count the entries.
        return max(filter(_is_index, self._arrays.values()), key=lambda array: array.basename != "cell", default=None)

    def _nside(self, length: int) -> int:
        for key in ("healpix_nside", "nside"):
            if key in self._grid:
                return whole_number(self._grid[key], key)
        for key in ("refinement_level", "level"):
            if key in self._grid:
                level = whole_number(self._grid[key], key)
                if not 0 <= level < 30:
                    raise InputError(f"{key} is {level}, which is no HEALPix level")
                return 1 << level
        if nside := nside_of(length):
            return nside
        raise InputError(f"the store states no Nside, and {length:,} cells are not a full sky: add healpix_nside")

    def _pixels(self, info: MapInfo, length: int) -> np.ndarray | None:
        """Return the pixel of each entry, or None for a full sky in order."""
        index = self._index()
        if length == info.npix and (index is None or self._original):
            return None
        if index is None:
            raise InputError(f"the store has {length:,} cells and no index, but Nside {info.nside} has {info.npix:,}")
        pixels = self._reader(index)(0, length)
        return None if length == info.npix and np.array_equal(pixels, np.arange(length)) else pixels

    def _reader(self, array: zarr.Array) -> SpanReader:
        folder = f"{self._path.rstrip('/')}/{array.path}"
        if self._original and has_our_encoding(array):
            return ShardReader(array, folder)
        return partial(_read_span, array, folder)


def _open_store(path: str) -> tuple[dict[str, Any], dict[str, zarr.Array]]:
    with warnings.catch_warnings(action="ignore"):  # stray files and unofficial types are common, and harmless
        try:
            root = zarr.open(store=path, mode="r")
            return dict(root.attrs), dict(root.arrays()) if isinstance(root, zarr.Group) else {"": root}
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


def _is_index(array: zarr.Array) -> bool:
    declared = array.attrs.get("standard_name") == "healpix_index" or array.attrs.get("grid_name") == "healpix"
    return array.ndim == 1 and (declared or (array.basename in _INDEX_NAMES and np.dtype(array.dtype).kind in "iu"))


def _is_variable(array: zarr.Array) -> bool:
    dimensions: Any = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS", ())
    is_coordinate = array.basename in dimensions or array.attrs.get("standard_name") in ("latitude", "longitude")
    return is_numeric(np.dtype(array.dtype)) and not is_coordinate and not _is_index(array)


def _coding(array: zarr.Array) -> Coding:
    attributes: dict[str, Any] = dict(array.attrs)
    declared = attributes.get("_FillValue")
    if isinstance(declared, str) and declared.endswith("="):  # xarray's form for floats in Zarr v3
        (declared,) = struct.unpack("<d", base64.b64decode(declared))
    missing = attributes.get("missing_value")
    fills = [declared, *(missing if isinstance(missing, list) else [missing])]
    if array.metadata.zarr_format == 2 and array.fill_value:  # zero is zarr's default, and never means missing
        fills.append(np.asarray(array.fill_value).item())
    return Coding(
        np.dtype(array.dtype),
        fills=tuple(fill for fill in fills if isinstance(fill, int | float)),
        scale=attributes.get("scale_factor", 1),
        offset=attributes.get("add_offset", 0),
    )


def _read_span(array: zarr.Array, folder: str, start: int, stop: int) -> np.ndarray:
    try:
        return np.asarray(array[start:stop])
    except Exception as error:  # each codec has its own types
        raise InputError(f"{folder} is corrupt between entries {start:,} and {stop:,} ({error})") from error
