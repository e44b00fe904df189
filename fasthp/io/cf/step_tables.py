"""The values of a variable, a time step at a time, in storage order."""

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fasthp.io.cf.axes import Space
from fasthp.io.cf.variables import Picks, Variable
from fasthp.io.table import Table

HELD_BYTES = 256 << 20  # of one variable. A larger step is read in bands of rows.


@dataclass(frozen=True)
class Arrangement:
    """How stored values come into storage order."""

    space: Space
    picks: Picks
    time: str | None
    axes: tuple[str, ...] = ()  # the dimensions that are kept whole
    flips: tuple[slice, ...] = ()  # one for each dimension of space, if any is turned
    kept: np.ndarray | None = None  # the scattered points that have coordinates


class StepReader:
    """Reads the steps of one variable. Steps that share a chunk are read together, and the last read is kept."""

    def __init__(self, variable: Variable, arrangement: Arrangement) -> None:
        self._variable, self._arrangement = variable, arrangement
        self._own = [dim for dim in arrangement.axes if dim in variable.dims]
        self._count = math.prod(variable.sizes[dim] for dim in self._own)
        self.step_bytes = self._count * arrangement.space.size * variable.dtype.itemsize
        self.holds_steps = self.step_bytes <= HELD_BYTES or arrangement.kept is not None
        self._together = max(1, min(variable.chunks.get(arrangement.time or "", 1), HELD_BYTES // self.step_bytes))
        self._last: tuple[int, np.ndarray] | None = None
        self._reading = threading.Lock()

    def whole(self, place: int) -> np.ndarray:
        """Return the step at this place along the time dimension."""
        run, within = divmod(place if self._arrangement.time in self._variable.dims else 0, self._together)
        with self._reading:
            if self._last is None or self._last[0] != run:
                self._last = run, self._read(slice(run * self._together, (run + 1) * self._together), {})
            values = self._last[1][within].reshape(self._count, -1).copy()
        return values if self._arrangement.kept is None else values[:, self._arrangement.kept]

    def band(self, place: int, start: int, stop: int) -> np.ndarray:
        """Return a span of a step, reading only the rows that it crosses."""
        (dim, rows), *others = self._arrangement.space.sizes.items()
        width = math.prod(size for _, size in others)
        first, end = start // width, -(-stop // width)
        turned = self._arrangement.flips and self._arrangement.flips[0].step == -1
        band = self._read(
            slice(place, place + 1), {dim: slice(rows - end, rows - first) if turned else slice(first, end)}
        )
        return band.reshape(self._count, -1)[:, start - first * width : stop - first * width]

    def _read(self, steps: slice, rows: Picks) -> np.ndarray:
        """Return [steps, columns, *space]."""
        arrangement, dims = self._arrangement, self._variable.dims
        stored = self._variable.read({**arrangement.picks, **rows, arrangement.time or "": steps})
        count = len(arrangement.space.sizes)
        last = [dims.index(dim) for dim in (*self._own, *arrangement.space.sizes)]
        stored = np.moveaxis(stored, last, range(-len(last), 0))
        stored = stored.reshape(-1, self._count, *stored.shape[-count:])
        return stored.astype(self._variable.coding.stored, copy=False)[:, :, *arrangement.flips]


class StepTable(Table):
    """One step of some variables, which is read when it is first needed."""

    def __init__(self, length: int, readers: Sequence[StepReader], place: int) -> None:
        super().__init__(length)
        self._readers, self._place = readers, place
        self._held: list[np.ndarray] = []
        self._holding = threading.Lock()
        if all(reader.holds_steps for reader in readers):
            self.held_bytes = 2 * sum(reader.step_bytes for reader in readers)  # the readers keep theirs too

    def span(self, start: int, stop: int) -> list[np.ndarray]:
        if not self.held_bytes:
            return [column for reader in self._readers for column in reader.band(self._place, start, stop)]
        with self._holding:
            self._held = self._held or [column for reader in self._readers for column in reader.whole(self._place)]
        return [column[start:stop] for column in self._held]
