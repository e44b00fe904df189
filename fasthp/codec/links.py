"""Which planes a plane is predicted from: earlier levels, steps and members of its variable, and related fields.

A *run* is some consecutive steps. Its planes, one for each step and field, are numbered in that order, and each may
refer to earlier ones in the same run and piece. A plane's *links* are how far back those lie, or 0 for none: first its
*parent*, whose learning it goes on with, and then its references. A plane with no links is coded alone.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

import numpy as np

from fasthp.codec.envelope import whole_numbers
from fasthp.errors import InputError
from fasthp.io.source import MapInfo, Variable
from fasthp.sphere.grids import TILE

if TYPE_CHECKING:
    from fasthp.codec.references import Earlier, Trace

MAX_RUN_STEPS = 32
MAX_RUN_VALUES = 1 << 25  # a run is in memory at once
MAX_CHAINS = 512  # each holds what it has learnt
OWN_REFERENCES, OTHER_REFERENCES = 4, 2  # in a chain: to planes of its own variable, and of others
_LINKS = 1 + OWN_REFERENCES + OTHER_REFERENCES
# How far back each of a plane's own references lies along its variable's dimensions, by how many it has.
_PATTERNS: dict[int, list[tuple[int, ...]]] = {
    1: [(1,), (2,), (3,), (4,)],
    2: [(1, 0), (0, 1), (1, 1), (2, 0)],
    3: [(1, 0, 0), (0, 1, 0), (1, 1, 0), (0, 0, 1)],
}
Result = TypeVar("Result")


class Links(NamedTuple):
    steps: int = 1  # of a run
    planes: Sequence[Sequence[int]] = ()  # each one's links; empty if no plane has any

    def of(self, plane: int) -> Sequence[int]:
        return self.planes[plane] if self.planes else ()

    def depths(self, count: int) -> list[int]:
        """Return for each plane how many must be coded one after another before it."""
        depths: list[int] = []
        for plane in range(count):
            depths.append(max((depths[plane - back] + 1 for back in self.of(plane) if back), default=0))
        return depths

    def to_json(self) -> dict[str, Any]:
        return {"run": self.steps, "links": self.planes} if self.planes else {}

    @classmethod
    def from_json(cls, index: dict[str, Any], info: MapInfo, tiles: np.ndarray) -> Self:
        if "links" not in index:
            return cls()
        steps, planes = index.get("run"), index["links"]
        if not (type(steps) is int and 1 <= steps <= _most_steps(info, tiles) and isinstance(planes, list)):
            raise InputError("the index has an impossible run of steps")
        for plane, links in enumerate(planes):
            whole_numbers(links, plane + 1)
        whole = len(planes) == steps * len(info.columns) and all(len(links) <= _LINKS for links in planes)
        if not (whole and _has_few_chains(planes)):
            raise InputError("the index has impossible links between fields")
        return cls(steps, planes)


def _has_few_chains(planes: list[list[int]]) -> bool:
    """Whether each parent is linked and has one child, and few are waiting for theirs at once."""
    children = [plane for plane, links in enumerate(planes) if links and links[0]]
    parents = sorted(child - planes[child][0] for child in children)
    few = all(parent >= child for parent, child in zip(parents[MAX_CHAINS:], children, strict=False))
    return few and len(set(parents)) == len(parents) and all(planes[parent] for parent in parents)


def _most_steps(info: MapInfo, tiles: np.ndarray) -> int:
    return min(max(MAX_RUN_VALUES // (len(tiles) * TILE * len(info.columns)), 1), MAX_RUN_STEPS, info.steps)


def plan_links(info: MapInfo, tiles: np.ndarray, related: Sequence[Sequence[int]], steady: Collection[int]) -> Links:
    """`related` ranks for each variable the earlier ones that it may refer to.

    The `steady` variables are the same at every step. Each step codes them alike, so that they are stored once.
    """
    steps = math.ceil(info.steps / math.ceil(info.steps / _most_steps(info, tiles)))
    variables, columns = info.variables, len(info.columns)
    planes: list[list[int]] = [[] for _ in range(steps * columns)]
    for number, variable in enumerate(variables):
        timed = steps > 1 and number not in steady
        chained = number < MAX_CHAINS and (timed or len(variable.columns) > 1)
        others = [variables[other] for other in related[number] if number not in steady or other in steady]
        others = others[: OTHER_REFERENCES if chained else OWN_REFERENCES]
        for column in variable.columns:
            across = [column - matching_column(info, other, info.columns[column].places) for other in others]
            for step in range(steps):
                own = _own_links(info, variable, column, step if timed else None) if chained else [0] * bool(across)
                planes[step * columns + column] = [*own, *across]
    return Links(steps, planes) if any(planes) else Links()


def matching_column(info: MapInfo, variable: Variable, places: Sequence[int | None] = ()) -> int:
    """Return the variable's column at these places, and in the middle of any other axis."""
    within = 0
    for axis in variable.axes:
        length, place = len(info.axes[axis].values), places[axis] if places else None
        within = within * length + (length // 2 if place is None else place)
    return variable.columns[within]


def _own_links(info: MapInfo, variable: Variable, column: int, step: int | None) -> list[int]:
    # Each dimension's rank, its stride and the plane's place. Levels are more alike than steps, and those than members.
    dimensions, stride = [] if step is None else [(1, len(info.columns), step)], 1
    for axis in reversed(variable.axes):
        length = len(info.axes[axis].values)
        if length > 1:
            dimensions.append((2 * (info.axes[axis].spacing == "none"), stride, info.columns[column].places[axis] or 0))
        stride *= length
    nearest = np.array(sorted(dimensions)[: len(_PATTERNS)])
    strides, places = nearest[:, 1], nearest[:, 2]
    references = [int(strides @ back) if (places >= back).all() else 0 for back in _PATTERNS[len(places)]]
    from_last_step = len(info.columns) - len(variable.columns) + 1 if step else 0
    return [1 if column > variable.columns[0] else from_last_step, *references]


class Run:
    """Hands what each of the first `count` planes of a run leaves to those that refer to it, and then lets it go."""

    def __init__(self, links: Links, count: int) -> None:
        self._links = links
        self._users = Counter(plane - back for plane in range(count) for back in links.of(plane) if back)
        self._parents = {plane - back for plane in range(count) for back in links.of(plane)[:1] if back}
        self._traces: dict[int, Future[Trace]] = {}

    def job(self, plane: int, code: Callable[["Earlier"], tuple[Result, "Trace"]]) -> Callable[[], Result]:
        """Return a job that waits for the planes that it needs. Their jobs must be made, and started, before it."""
        from fasthp.codec.references import Earlier  # Numba is slow to import, and a header needs none

        awaited = [self._take(plane - back) if back else None for back in self._links.of(plane)]
        own: Future[Trace] = Future()
        if needed := self._users[plane] > 0:
            self._traces[plane] = own

        def run() -> Result:
            try:
                traces, memory = tuple(None if future is None else future.result() for future in awaited), None
                if traces and traces[0] is not None:
                    memory, traces[0].memory = traces[0].memory, None
                result, trace = code(Earlier(traces, memory, plane in self._parents, needed))
            except BaseException as error:
                own.set_exception(error)
                raise
            own.set_result(trace)
            return result

        return run

    def _take(self, plane: int) -> "Future[Trace]":
        self._users[plane] -= 1
        return self._traces[plane] if self._users[plane] else self._traces.pop(plane)
