"""How columns go into a file: each in its own type, with a mark for the integers that are missing."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fasthp.io.source import Source

_CANDIDATES = 256  # numbers at each end of a type's range, of which the first unused one marks a gap


@dataclass(frozen=True)
class Storage:
    dtype: np.dtype
    sentinel: int | None = None  # in a column of integers that has gaps

    @property
    def gap(self) -> Any:
        return np.nan if self.dtype.kind == "f" else self.sentinel or 0

    def encode(self, column: np.ndarray) -> np.ndarray:
        return np.ma.filled(column.astype(self.dtype, copy=False), self.gap)


def plan_storage(source: Source, *, length: int = 0, fills: Mapping[str, Any] | None = None) -> list[Storage]:
    """Choose each column's storage, which takes a pass over a map with integers.

    A step that lists fewer than `length` pixels has gaps for the rest. A column that uses one of `fills`, by a type's
    code such as "i2", gets a mark too, so that readers do not take that number for one.
    """
    dtypes = [np.dtype(column.dtype) for column in source.info.columns]
    surveys: dict[int, _Survey] = {}
    for _, own, _ in source.info.variables:  # the columns of one variable share a mark
        if dtypes[own[0]].kind != "f":
            surveys |= dict.fromkeys(own, _Survey(dtypes[own[0]], (fills or {}).get(dtypes[own[0]].str[1:])))
    for step in source.steps() if surveys else ():
        listed = 0
        for block in step.blocks():
            pixels, columns = listed_rows(step, block)
            listed += len(pixels)
            for place, survey in surveys.items():
                survey.add(columns[place])
        for survey in surveys.values():
            survey.has_gaps |= listed < length
    floats = [Storage(column.float_dtype) for column in source.info.columns]
    return [surveys[place].storage() if place in surveys else plain for place, plain in enumerate(floats)]


def listed_rows(source: Source, block: tuple[int, int]) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the pixels of a block that an output lists, and each column's values there, integers exactly."""
    if all(np.dtype(column.dtype).kind == "f" for column in source.info.columns):
        pixels, values = source.read_pixels(*block)
        return pixels, list(values)
    pixels, columns = source.read_exact(*block)
    if not source.info.partial:
        return pixels, columns
    listed = ~np.all([np.isnan(c) if c.dtype.kind == "f" else np.ma.getmaskarray(c) for c in columns], axis=0)
    return pixels[listed], [column[listed] for column in columns]


def stored_rows(
    source: Source, storages: Sequence[Storage], blocks: Iterator[tuple[int, int]]
) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
    for block in blocks:
        pixels, columns = listed_rows(source, block)
        yield pixels, [storage.encode(column) for storage, column in zip(storages, columns, strict=True)]


class _Survey:
    """Whether a column of integers or truth values has gaps, and which numbers are free to mark them."""

    def __init__(self, dtype: np.dtype, fill: int | None) -> None:
        self._dtype, self._fill, self.has_gaps = dtype, fill, False
        self._marked = np.dtype(np.uint8) if dtype.kind == "b" else dtype
        limits = np.iinfo(self._marked)
        self._inner = limits.min + _CANDIDATES - 1, limits.max - _CANDIDATES + 1
        self._free = {*range(limits.min, self._inner[0] + 1), *range(self._inner[1], limits.max + 1)} - {0}

    def add(self, column: np.ndarray) -> None:
        self.has_gaps |= bool(np.ma.is_masked(column))
        values = np.ma.compressed(column)
        self._free -= set(np.unique(values[(values <= self._inner[0]) | (values >= self._inner[1])]).tolist())

    def storage(self) -> Storage:
        if not self.has_gaps and (self._fill is None or self._fill in self._free):
            return Storage(self._dtype)
        if self._free:
            return Storage(self._marked, max(self._free, key=abs))
        wider = np.result_type(self._marked, np.int8 if self._marked.kind == "u" else f"u{self._marked.itemsize}")
        return Storage(wider, np.iinfo(wider).min if wider.kind == "i" else None)


def unique_names(names: Sequence[str], taken: Sequence[str], *, any_case: bool = True) -> list[str]:
    """Append `_` to the names that are taken. Some disks and programs ignore letter case."""
    key = str.casefold if any_case else str
    used, unique = set(map(key, taken)), []
    for name in names:
        while key(name) in used:
            name += "_"
        used.add(key(name))
        unique.append(name)
    return unique
