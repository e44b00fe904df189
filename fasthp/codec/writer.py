"""Compressing a map into a .fhz file."""

import io
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from decimal import ROUND_DOWN, Context
from functools import partial
from itertools import count, cycle
from pathlib import Path
from typing import IO

import numpy as np

from fasthp.codec.encoder import Aim, Tuning, encode_piece, tune
from fasthp.codec.envelope import Writer, pack_json
from fasthp.codec.pieces import FieldSurvey, all_pieces, samples, survey
from fasthp.codec.placement import Piece, in_threads
from fasthp.codec.reader import Header, count_streams, describe_field
from fasthp.codec.request import Request
from fasthp.errors import InputError
from fasthp.io.files import atomic_output
from fasthp.io.source import Column, Source
from fasthp.progress import Progress
from fasthp.sphere.grids import TILE

DEFAULT_SHARE = 0.01  # of a field's standard deviation
_SLACKS = {1: 0.03, 2: 0.01, 3: 0.005}  # by effort: how far below its size a file may stay
Blobs = tuple[bytes, bytes]  # the mask and the values of one field in one piece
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


@dataclass(frozen=True)
class Compressed:
    """What was written."""

    size: int  # of the whole file, in bytes
    metadata_size: int  # of that, the input's coordinates, names and attributes
    bits_per_pixel: float  # for each field and step
    columns: tuple[Column, ...]
    bounds: tuple[float | None, ...]  # of each column: 0 if it is exact, and None if only the size was set

    def lines(self) -> list[str]:
        return list(map(describe_field, self.columns, self.bounds))


def compress_source(source: Source, path: str | Path, request: Request, *, progress: bool = False) -> Compressed:
    """Write `source` atomically. Under a bound, every piece is decoded and checked before it is written."""
    info = source.info
    count_streams(info, source.tiles)
    given = request.bounds(len(info.columns))
    with _progress(source, "reading", progress) as reading:
        fields, pixels = survey(source, reading)
    header = Header(info, source.tiles, list(map(partial(_bound, request), info.columns, fields, given)))
    with atomic_output(path) as temporary, temporary.open("wb") as stream:
        if request.bpp is None:
            aims = _tuned(source, fields, dict(enumerate(map(Aim, header.bounds))), request.effort)
            _write(stream, header, _encode(source, aims, progress))
        else:
            _write(stream, header, _fit_size(source, header, fields, request, pixels * len(fields), progress))
        size = stream.tell()
    metadata_size = len(pack_json(info.to_json()))
    return Compressed(size, metadata_size, 8 * size / (pixels * len(fields)), info.columns, tuple(header.bounds))


def _progress(source: Source, task: str, shown: bool) -> Progress:
    return Progress(task, source.info.steps * len(source.tiles) * TILE, shown=shown)


def _bound(request: Request, column: Column, known: FieldSurvey, given: float | None) -> float | None:
    kept_exact = known.binary or (np.dtype(column.dtype).kind != "f" and not request.lossy_integers)
    if kept_exact or not known.truth.low < known.truth.high:
        return 0.0
    if given is not None or request.bpp is not None:
        return given
    # Three digits, so that the bound that is printed is the bound.
    return float(Context(3, ROUND_DOWN).create_decimal(DEFAULT_SHARE * _deviation(known)))


def _deviation(known: FieldSurvey) -> float:
    return known.truth.std if math.isfinite(known.truth.std) else 0.0


def _tuned(source: Source, fields: list[FieldSurvey], aims: dict[int, Aim], effort: int) -> dict[int, Aim]:
    if effort != 2:
        return {place: aim._replace(tuning=Tuning() if effort == 1 else None) for place, aim in aims.items()}

    def tuned(place: int, piece: Piece) -> tuple[int, Aim]:
        return place, aims[place]._replace(tuning=tune(piece, aims[place]))

    lossy = {place: fields[place] for place, aim in aims.items() if aim.bound != 0}
    return aims | dict(in_threads(partial(tuned, *sample) for sample in samples(source, lossy)))


def _encode(source: Source, aims: dict[int, Aim], progress: bool) -> Iterator[Blobs]:
    """Yield, piece by piece, the fields that have an aim."""
    with _progress(source, "compressing", progress) as done:
        chosen: Iterator[tuple[Piece, Aim]] = (
            (p[place], aims[place]) for p in all_pieces(source, done) for place in aims
        )
        yield from in_threads(partial(encode_piece, *job) for job in chosen)


def _write(stream: IO[bytes], header: Header, pieces: Iterable[Blobs]) -> None:
    writer = Writer(stream)
    for mask, values in pieces:
        writer.add(mask)
        writer.add(values)
    writer.finish(*header.sections())


def _new_search(known: FieldSurvey, column: Column, request: Request) -> StepSearch:
    largest = max(abs(known.truth.low), abs(known.truth.high))
    finest = max(largest * (2**-26 if column.float_dtype == np.float32 else 2**-36), 1e-300)
    first = _deviation(known) * 0.3 / 2 ** (request.bpp or 0)
    return StepSearch(first, finest, max(min(largest * 2**14, 1e308), finest), _SLACKS[request.effort])


def _fit_size(
    source: Source, header: Header, fields: list[FieldSurvey], request: Request, values: int, progress: bool
) -> list[Blobs]:
    """Code the map until it fits. Its lossy fields share equally what the exact ones, masks and header leave."""
    budget = math.floor((request.bpp or 0) * values / 8)
    lossy = [place for place, bound in enumerate(header.bounds) if bound is None]
    searches = {place: _new_search(fields[place], header.info.columns[place], request) for place in lossy}
    aims = {place: Aim(bound) for place, bound in enumerate(header.bounds)}
    best: dict[int, list[Blobs]] = {}
    for attempt in count():
        aims = {
            place: aim._replace(step=searches[place].step) if place in lossy else aim for place, aim in aims.items()
        }
        if attempt == 1:  # the steps are about right by now
            aims = _tuned(source, fields, aims, request.effort)
            for place in aims:
                searches[place].forget()
        coded: dict[int, list[Blobs]] = {place: [] for place in aims}
        for place, blobs in zip(cycle(aims), _encode(source, aims, progress)):
            coded[place].append(blobs)
        tried = best | coded
        overhead = _file_size(header, tried) - sum(_values_size(tried[place]) for place in lossy)
        # A few bytes are kept back, as the index changes with the sizes in it.
        allowed = (budget - overhead - 4 - len(lossy) * len(tried[0]) / 8) / max(len(lossy), 1)
        for place, field_blobs in coded.items():
            best[place] = min(best.get(place, field_blobs), field_blobs, key=partial(_misfit, allowed))
            if place in lossy:
                searches[place].record(_values_size(field_blobs), allowed)
        aims = {place: aims[place] for place in aims if place in lossy and not searches[place].done}
        if not aims:
            break
    return _checked_size(header, best, budget, values)


def _misfit(allowed: float, blobs: list[Blobs]) -> tuple[bool, float]:
    return _values_size(blobs) > allowed, abs(_values_size(blobs) - allowed)


def _values_size(blobs: list[Blobs]) -> int:
    return sum(len(values) for values in {values for _, values in blobs})


def _in_file_order(fields: dict[int, list[Blobs]]) -> list[Blobs]:
    return [blobs for piece in zip(*(fields[place] for place in sorted(fields)), strict=True) for blobs in piece]


def _file_size(header: Header, fields: dict[int, list[Blobs]]) -> int:
    stream = io.BytesIO()
    _write(stream, header, _in_file_order(fields))
    return stream.tell()


def _checked_size(header: Header, fields: dict[int, list[Blobs]], budget: int, values: int) -> list[Blobs]:
    if (size := _file_size(header, fields)) > budget * 1.02:
        raise InputError(  # the advice is 5% over, as it is rounded
            f"the size allows {budget:,} bytes, too few for the metadata, masks, exact fields and a coarse map: ask for"
            f" {8.4 * size / values:.2g} bits a pixel or more, leave fields out with --field, or pass --lossy-integers"
        )
    return _in_file_order(fields)
