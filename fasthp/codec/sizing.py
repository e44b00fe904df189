"""Coding a map to a given size: a search for each variable's step."""

import io
import math
from collections.abc import Callable
from itertools import count, cycle

import numpy as np

from fasthp.codec.columns import Blobs, encode_columns, tune_columns
from fasthp.codec.links import Links
from fasthp.codec.parts import Aim
from fasthp.codec.pieces import FieldSurvey
from fasthp.codec.request import Request
from fasthp.errors import InputError
from fasthp.io.source import Column, MapInfo, Source

_SLACKS = {1: 0.03, 2: 0.01, 3: 0.005}  # by effort: how far below its size a file may stay
_MOST_TRIES = 14


class StepSearch:
    """Size falls as the step grows, nearly as a power of it but not smoothly. `step` is the next one to try."""

    def __init__(self, step: float, finest: float, coarsest: float, slack: float) -> None:
        self._finest, self._coarsest, self._slack = finest, coarsest, slack
        self._tried: list[tuple[float, int]] = []
        self.step, self.done = min(max(step, finest), coarsest), False

    def forget(self) -> None:
        """Drop the sizes so far, which other settings gave."""
        self._tried.clear()

    def record(self, size: int, allowed: float) -> None:
        """Take the size that `step` gave."""
        self._tried.append((self.step, size))
        at_limit = self.step <= self._finest if size <= allowed else self.step >= self._coarsest
        late = len(self._tried) >= _MOST_TRIES
        fitted = any(size <= allowed for _, size in self._tried)
        self.done = allowed * (1 - self._slack) <= size <= allowed or at_limit or (late and fitted)
        wanted = self.step * 4 if late else self._aim(max(allowed, 1) * (1 - self._slack / 2))
        self.step = min(max(wanted, self._finest), self._coarsest)

    def _aim(self, wanted: float) -> float:
        """In logarithms, go between the latest tries on each side of `wanted`, or else on from the last two."""
        *earlier, (step, excess) = ((math.log(step), math.log(size / wanted)) for step, size in self._tried)
        across = [(at, other) for at, other in earlier if other * excess < 0]
        if across:
            at, other = across[-1]
            move = (at - step) * min(max(excess / (excess - other), 0.03), 0.97)
        else:
            slopes = ((other - excess) / (at - step) for at, other in reversed(earlier) if abs(at - step) > 0.05)
            move = min(max(-excess / min(next(slopes, -1), -0.02), -4), 4)
        return math.exp(min(step + move, 709))


def _step_range(known: FieldSurvey, column: Column) -> tuple[float, float]:
    """Return the finest and the coarsest step that is of use."""
    largest = max(abs(known.truth.low), abs(known.truth.high))
    finest = max(largest * (2**-26 if column.float_dtype == np.float32 else 2**-36), 1e-300)
    return finest, max(min(largest * 2**14, 1e308), finest)


class _VariableSize:
    """The search for the steps of a variable's lossy columns. They keep the ratios of their deviations."""

    def __init__(self, info: MapInfo, fields: list[FieldSurvey], places: list[int], request: Request) -> None:
        self.places, self._ranges = places, [_step_range(fields[place], info.columns[place]) for place in places]
        deviations = [fields[place].deviation for place in places]
        self._shares = [max(own / max(deviations), 1e-100) if own else 1.0 for own in deviations]
        with np.errstate(over="ignore"):
            finest, coarsest = np.minimum(np.transpose(self._ranges) / self._shares, 1e308)
        first = max(deviations) * 0.3 / 2 ** (request.bpp or 0)
        self.search = StepSearch(first, float(finest.min()), float(coarsest.max()), _SLACKS[request.effort])

    def steps(self) -> dict[int, float]:
        limited = zip(self.places, self._shares, self._ranges, strict=True)
        return {place: min(max(share * self.search.step, low), high) for place, share, (low, high) in limited}


def fit_size(
    source: Source,
    links: Links,
    write: Callable[..., int],
    fields: list[FieldSurvey],
    aims: dict[int, Aim],
    request: Request,
    values: int,
    progress: bool,
) -> list[Blobs]:
    """Code the map until it fits. Each lossy column brings its variable an equal share of what the rest leaves."""
    budget, variables = math.floor((request.bpp or 0) * values / 8), [own.columns for own in source.info.variables]
    lossy = {own: places for own in variables if (places := [place for place in own if aims[place].bound is None])}
    sizes = {own: _VariableSize(source.info, fields, places, request) for own, places in lossy.items()}
    sharing = [place for places in lossy.values() for place in places]
    best: dict[int, list[Blobs]] = {}
    for attempt in count():
        steps = {place: step for size in sizes.values() for place, step in size.steps().items()}
        aims = {place: aims[place]._replace(step=steps.get(place, 0.0)) for own in variables for place in own}
        if attempt == 1:  # the steps are about right by now
            aims = tune_columns(source, fields, links, aims, request.effort)
            for own in variables:
                sizes[own].search.forget()
        coded: dict[int, list[Blobs]] = {place: [] for place in aims}
        for place, blobs in zip(cycle(aims), encode_columns(source, links, aims, progress)):
            coded[place].append(blobs)
        tried = best | coded
        overhead = _file_size(write, tried) - sum(_values_size(tried, places) for places in lossy.values())
        # A few bytes are kept back, as the index changes with the sizes in it.
        each = (budget - overhead - 4 - len(sharing) * len(tried[0]) / 8) / max(len(sharing), 1)
        for own in variables:
            places = lossy.get(own, [])
            size, allowed = _values_size(coded, places), each * len(places)
            if own[0] not in best or _misfit(allowed, size) < _misfit(allowed, _values_size(best, places)):
                best |= {place: coded[place] for place in own}
            if places:
                sizes[own].search.record(size, allowed)
        variables = [own for own in variables if own in sizes and not sizes[own].search.done]
        if not variables:
            break
    if (size := _file_size(write, best)) > budget * 1.02:
        raise InputError(  # the advice is 5% over, as it is rounded
            f"the size allows {budget:,} bytes, too few for the metadata, masks, exact fields and a coarse map: ask for"
            f" {8.4 * size / values:.2g} bits a pixel or more, leave fields out with --field, or pass --lossy-integers"
        )
    return _in_file_order(best)


def _misfit(allowed: float, size: int) -> tuple[bool, float]:
    return size > allowed, abs(size - allowed)


def _values_size(fields: dict[int, list[Blobs]], places: list[int]) -> int:
    return sum(map(len, {values for place in places for _, values in fields[place]}))


def _in_file_order(fields: dict[int, list[Blobs]]) -> list[Blobs]:
    return [blobs for piece in zip(*(fields[place] for place in sorted(fields)), strict=True) for blobs in piece]


def _file_size(write: Callable[..., int], fields: dict[int, list[Blobs]]) -> int:
    stream = io.BytesIO()
    write(stream, pieces=_in_file_order(fields))
    return stream.tell()
