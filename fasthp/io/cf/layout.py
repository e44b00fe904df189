"""A map as named arrays: its input's coordinates and attributes where they still fit, and plain CF ones elsewhere."""

import json
import math
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fasthp.errors import InputError
from fasthp.io.cf.cells import INDEX_NAMES
from fasthp.io.cf.output_axes import OutputAxes, output_axes
from fasthp.io.cf.record import CARDS_KEY, NAME_KEY, Coordinate
from fasthp.io.cf.variables import BOUNDS_KEYS, Attributes, Picks
from fasthp.io.files import with_history
from fasthp.io.ordering import nest_to_ring
from fasthp.io.source import Source, Variable
from fasthp.io.storage import Storage, listed_rows, plan_storage, stored_rows, unique_names
from fasthp.progress import Progress
from fasthp.sphere.grids import TILE, Healpix

_LONGEST_NAME = 200  # bytes: NetCDF and most disks stop near 255

Slices = tuple[slice, ...]


@dataclass(frozen=True)
class Output:
    name: str
    dims: tuple[str, ...]
    storage: Storage
    attributes: Attributes


class Layout:
    def __init__(self, source: Source, *, as_folders: bool = False, fills: Mapping[str, Any] | None = None) -> None:
        """`fills` are the numbers, by type, that the format takes for missing unless another is declared."""
        self._source, info = source, source.info
        self._frame: OutputAxes = output_axes(info, lambda: _listed_pixels(source))
        record = self._frame.record
        self.space = record.space
        self.sizes = dict.fromkeys(record.dims, 1) | self._frame.sizes
        self.sizes |= {axis.name: len(axis.values) for axis in info.axes}
        lengths = {d: n for c in record.coordinates.values() for d, n in zip(c.dims, c.values.shape, strict=True)}
        if any(lengths.get(dim, size) != size for dim, size in self._frame.sizes.items()):
            raise InputError("the map's coordinates are malformed (they do not fit its grid)")
        self.sizes |= lengths
        self.coordinates = {name: self._without_dead_links(c) for name, c in record.coordinates.items()}
        cards = {CARDS_KEY: json.dumps(info.cards)} if info.cards else {}
        self.attributes = with_history(record.attributes, "history") | cards
        names = _variable_names([v.name for v in info.variables], [*self.sizes, *self.coordinates], as_folders)
        self._storages = plan_storage(source, length=math.prod(self._frame.sizes.values()), fills=fills)
        self.outputs = [self._output(variable, name) for variable, name in zip(info.variables, names, strict=True)]
        self._homes = [  # of each column: its output, and its place there
            (output, {info.axes[axis].name: _one(info.columns[column].places[axis]) for axis in variable.axes})
            for output, variable in zip(self.outputs, info.variables, strict=True)
            for column in variable.columns
        ]

    def slabs(self, *, progress: bool) -> Iterator[tuple[Output, Slices, np.ndarray]]:
        """Yield every output's values in pieces of at most one step, each with its place."""
        source, time = self._source, self._frame.record.time
        with Progress("writing", source.info.steps * len(source.tiles) * TILE, shown=progress) as done:
            for step, place in enumerate(self._frame.step_places):
                for where, columns in self._pieces(source.at(step), done):
                    for (output, level), values in zip(self._homes, columns, strict=True):
                        picks = {**where, **level, time or "": _one(place)}
                        if time in output.dims or step == 0:
                            key = tuple(picks.get(dim, slice(None)) for dim in output.dims)
                            yield output, key, self._arranged(values, output.dims)

    def _pieces(self, step: Source, done: Progress) -> Iterator[tuple[Picks, list[np.ndarray]]]:
        info, frame = step.info, self._frame
        storages = self._storages
        rows = stored_rows(step, storages, _counted(step, done))
        reordered = isinstance(info.grid, Healpix) and info.nest != info.stored_nest
        if len(self.space) == 1 and not reordered and frame.cells is None:
            for pixels, columns in rows:
                yield {self.space[0]: slice(int(pixels[0]), int(pixels[-1]) + 1)}, columns
            return
        wholes = [np.full(tuple(frame.sizes[dim] for dim in self.space), s.gap, s.dtype) for s in storages]
        for pixels, columns in rows:
            places, present = frame.places(nest_to_ring(info.nside, pixels) if reordered else pixels)
            for whole, column in zip(wholes, columns, strict=True):
                whole.reshape(-1)[places] = column[present]
        yield {}, [whole[frame.order] for whole in wholes]

    def _arranged(self, values: np.ndarray, dims: Sequence[str]) -> np.ndarray:
        values = values.reshape((1,) * (len(dims) - values.ndim) + values.shape)
        return np.moveaxis(values, range(-len(self.space), 0), [dims.index(dim) for dim in self.space])

    def _output(self, variable: Variable, name: str) -> Output:
        info, record, first = self._source.info, self._frame.record, variable.columns[0]
        column, storage = info.columns[first], self._storages[first]
        described = column.name if column.name in record.variables else column.name.removesuffix("_STD")
        lacked = set(record.lacks.get(described, ())) - {*record.space, *(axis.name for axis in info.axes)}
        lacked |= {axis.name for number, axis in enumerate(info.axes) if number not in variable.axes}
        mapping = {key: value for key, value in record.variables.get(described, {}).items() if key == "grid_mapping"}
        dims = tuple(dim for dim in record.dims if dim not in lacked)
        beside = [n for n, c in self.coordinates.items() if n not in self.sizes and set(c.dims) <= set(dims)]
        attributes = {
            **record.variables.get(column.name, mapping),
            **self._frame.variable_attributes,
            **({"units": column.unit} if column.unit else {}),
            **({"coordinates": " ".join(beside)} if beside else {}),
            **({NAME_KEY: column.name} if name != column.name else {}),
        }
        return Output(name, dims, storage, attributes)

    def _without_dead_links(self, coordinate: Coordinate) -> Coordinate:
        def is_live(key: str, name: str) -> bool:
            if (bounds := self._frame.record.coordinates.get(name)) is None:
                return not name.strip()
            return key != "edges" or bounds.values.size == coordinate.values.size + 1

        kept = {k: v for k, v in coordinate.attributes.items() if k not in BOUNDS_KEYS or is_live(k, str(v))}
        return replace(coordinate, attributes=kept)


def _one(place: int | None) -> slice:
    assert place is not None
    return slice(place, place + 1)


def as_folder_name(name: str) -> str:
    name = name.encode(errors="replace")[:_LONGEST_NAME].decode(errors="ignore")
    return re.sub(r"[/\\\x00-\x1f\x7f]| $", "_", name)


def safe_name(name: str) -> str:
    """Return the nearest name that both a NetCDF variable and a folder can have."""
    name = unicodedata.normalize("NFC", as_folder_name(name))
    return name if re.match(r"(?!__)\w", name) else f"x{name}"


def _variable_names(names: Sequence[str], taken: Sequence[str], as_folders: bool) -> list[str]:
    if unusable := [name for name in taken if name != safe_name(name) or name == "zarr.json"]:
        raise InputError(f"a dimension or coordinate cannot be named {unusable[0]!r}: rename it in the input")
    return unique_names([safe_name(name) for name in names], [*taken, *INDEX_NAMES, "zarr.json"], any_case=as_folders)


def _counted(step: Source, done: Progress) -> Iterator[tuple[int, int]]:
    for start, stop in step.blocks():
        yield start, stop
        done.advance((stop - start) * TILE)


def _listed_pixels(source: Source) -> np.ndarray:
    """Return the pixels, in the output's ordering, that have a value at any step."""
    listed = np.empty(0, np.int64)
    for step in source.steps():
        listed = np.union1d(listed, np.concatenate([listed[:0], *(listed_rows(step, b)[0] for b in step.blocks())]))
    if not len(listed):
        raise InputError("every pixel of the map is missing, so there is nothing to write")
    info = source.info
    return listed if info.nest == info.stored_nest else np.sort(nest_to_ring(info.nside, listed))
