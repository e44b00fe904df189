"""The values of a variable, a time step at a time, in storage order. A pass over them reads each chunk once."""

import math
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any

import numpy as np

from fasthp.io.cf.axes import Order
from fasthp.io.cf.variables import Array, Picks, map_coding, read, sizes
from fasthp.io.table import Table

HELD_BYTES = 256 << 20  # of one variable; all together may hold four times as much
BAND_BYTES = 4 << 20  # the least that is worth a read


@dataclass(frozen=True)
class Arrangement:
    """How stored values come into storage order."""

    space: dict[str, int]
    picks: Picks
    time: str | None
    axes: tuple[str, ...]  # the dimensions that are kept whole
    order: Order | None = None  # of a latitude-longitude grid
    kept: np.ndarray | None = None  # the scattered points that have coordinates


class StepReader:
    """Reads one variable in slabs of whole chunks: the steps that share a chunk, or a band of a large step's rows.

    A slab that is too large to hold is laid out in a temporary file.
    """

    def __init__(self, variable: Array, how: Arrangement, variables: int) -> None:
        self._variable, self._how = variable, how
        self.coding = map_coding(variable.dtype, variable.attrs)
        self._budget = min(HELD_BYTES, 4 * HELD_BYTES // variables)
        self._own = {dim: variable.sizes[dim] for dim in how.axes if dim in variable.dims} | how.space
        self._edges = {dim: _chunk_edges(variable, dim) for dim in sizes(variable)}
        self._runs = self._edges.get(how.time or "", np.array([0, np.iinfo(np.int64).max]))
        self._row_dim, self._height = next(iter(how.space.items()))
        self._width = math.prod(how.space.values()) // self._height
        step_bytes = math.prod(self._own.values()) * variable.dtype.itemsize
        together = int(np.diff(self._runs).max()) if how.time in variable.dims else 1
        rows, row_bytes = self._edges[self._row_dim], step_bytes / self._height
        chunk_bytes = np.diff(rows).max() * row_bytes
        self._banded = together == 1 and chunk_bytes <= self._budget / 4 < step_bytes / 4 and how.kept is None
        self._bands = np.union1d(rows[:: max(int(min(BAND_BYTES, self._budget) // chunk_bytes), 1)], rows[-1:])
        self.held_bytes = min(step_bytes * (together + 1), self._budget + step_bytes * (step_bytes <= self._budget))
        self._slabs: dict[tuple[int, int, int], np.ndarray] = {}  # the latest last
        self._reading = threading.Lock()

    def whole(self, place: int) -> np.ndarray | None:
        """Return the step [columns, *space] at this place along the time dimension, unless it is read in bands."""
        if self._banded:
            return None
        place *= self._how.time in self._variable.dims
        run = int(np.searchsorted(self._runs, place, "right")) - 1
        with self._reading:
            slab = self._slab(run, 0, self._height)
        step = slab[place - self._runs[run]]
        return step.copy() if len(slab) > 1 and step.nbytes <= self._budget else step  # a view would keep the slab

    def span(self, place: int, whole: np.ndarray | None, start: int, stop: int) -> np.ndarray:
        """Return the pixels [columns, stop - start] of a step."""
        order, kept = self._how.order, self._how.kept
        if kept is not None and whole is not None:
            places: tuple[Any, ...] = np.unravel_index(kept[start:stop], whole.shape[1:])
            values = whole[:, *places]
        else:
            first, end = start // self._width, -(-stop // self._width)
            rows = (self._height - end, self._height - first) if order and order[0].step == -1 else (first, end)
            values = self._rows(place, *rows) if whole is None else whole[:, slice(*rows)]
            values = values[:, *(order or ())].reshape(len(values), -1)[:, start - first * self._width :]
        return values[:, : stop - start].astype(self.coding.stored, copy=False)

    def _rows(self, place: int, first: int, end: int) -> np.ndarray:
        edges = self._bands[np.searchsorted(self._bands, first, "right") - 1 : np.searchsorted(self._bands, end) + 1]
        place *= self._how.time in self._variable.dims
        with self._reading:
            bands = [self._slab(place, a, b)[0, :, max(first - a, 0) : end - a] for a, b in pairwise(edges.tolist())]
        return bands[0] if len(bands) == 1 else np.concatenate(bands, 1)

    def _slab(self, run: int, first: int, end: int) -> np.ndarray:
        """As `_read`, remembering the last few. `lru_cache` would make a cycle, and so keep the file open."""
        key = run, first, end
        if key not in self._slabs and len(self._slabs) == (4 if self._banded else 1):
            del self._slabs[next(iter(self._slabs))]
        self._slabs[key] = self._slabs.pop(key) if key in self._slabs else self._read(*key)
        return self._slabs[key]

    def _read(self, run: int, first: int, end: int) -> np.ndarray:
        """Return some rows [steps, columns, *space] of a run of steps."""
        how, shape = self._how, sizes(self._variable)
        picks = {**how.picks, how.time or "": slice(*self._runs[run : run + 2]), self._row_dim: slice(first, end)}
        spans = {dim: range(size)[picks.get(dim, slice(None))] for dim, size in shape.items()}
        dims = [*(dim for dim in shape if dim not in self._own), *self._own]
        axes, lengths = [list(shape).index(dim) for dim in dims], [len(spans[dim]) for dim in dims]
        if math.prod(lengths) * self._variable.dtype.itemsize <= self._budget:
            slab = read(self._variable, picks).transpose(axes)
        else:
            slab = _on_disk(lengths, self._variable.dtype)
            for piece in self._pieces(spans):
                where = [slice(piece[d].start - spans[d].start, piece[d].stop - spans[d].start) for d in dims]
                slab[*where] = read(self._variable, piece).transpose(axes)
        steps = len(spans.get(how.time or "", range(1)))
        return slab.reshape(steps, -1, *lengths[-len(how.space) :])

    def _pieces(self, spans: dict[str, range]) -> list[dict[str, slice]]:
        """Cut a slab between its chunks, into pieces that can be held."""
        cuts = {dim: np.unique(self._edges[dim].clip(span.start, span.stop)) for dim, span in spans.items()}
        for dim in reversed(spans):
            size = math.prod(int(np.diff(edges).max()) for edges in cuts.values()) * self._variable.dtype.itemsize
            cuts[dim] = np.union1d(cuts[dim][:: max(self._budget // size, 1)], cuts[dim][-1:])
        slices = [[slice(*ends) for ends in pairwise(edges.tolist())] for edges in cuts.values()]
        return [dict(zip(spans, piece, strict=True)) for piece in product(*slices)]


def _chunk_edges(variable: Array, dim: str) -> np.ndarray:
    """Return where chunks begin, and lastly the dimension's end. Where there are none, any cut will do."""
    if variable.chunks is not None:
        return np.cumsum([0, *variable.variable.chunksizes[dim]])
    size = variable.sizes[dim]
    chunk = variable.encoding.get("preferred_chunks", {}).get(dim) or -(-size // (1 << 20))
    return np.append(np.arange(0, size, chunk), size)


def _on_disk(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    with tempfile.TemporaryFile() as file:
        # Writing makes a full disk an error here, where it would be a crash in the mapped memory.
        for _ in range(0, math.prod(shape) * dtype.itemsize, 1 << 20):
            file.write(bytes(1 << 20))
        file.flush()
        return np.asarray(np.memmap(file, dtype, shape=tuple(shape)))


class StepTable(Table):
    """One step of some variables, which is read when it is first needed."""

    def __init__(self, length: int, readers: Sequence[StepReader], place: int) -> None:
        super().__init__(length)
        self._readers, self._place = readers, place
        self._wholes: list[np.ndarray | None] = []
        self._holding = threading.Lock()
        self.held_bytes = sum(reader.held_bytes for reader in readers)

    def span(self, start: int, stop: int) -> list[np.ndarray]:
        with self._holding:
            self._wholes = self._wholes or [reader.whole(self._place) for reader in self._readers]
        steps = zip(self._readers, self._wholes, strict=True)
        return [column for reader, whole in steps for column in reader.span(self._place, whole, start, stop)]
