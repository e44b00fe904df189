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

from fasthp.codec.encoder import encode_piece, tune
from fasthp.codec.envelope import Writer, pack_json
from fasthp.codec.parts import Aim, Lattice, Tuning
from fasthp.codec.patches import worst_patch
from fasthp.codec.pieces import FieldSurvey, all_pieces, samples, survey
from fasthp.codec.placement import Piece, in_threads
from fasthp.codec.reader import Header, count_streams, describe_field
from fasthp.codec.request import LOCAL, LOCAL_SHARE, Request
from fasthp.errors import InputError
from fasthp.io.files import atomic_output
from fasthp.io.meaning import Meaning, stated_meanings
from fasthp.io.source import Column, Source
from fasthp.progress import Progress
from fasthp.sphere.grids import TILE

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
    kind: str  # of those bounds: "absolute", "relative", or "local" where they are only the largest
    worst_patches: tuple[float | None, ...]  # under a bound, a patch's largest RMSE over its interquartile range

    def lines(self) -> list[str]:
        return [
            describe_field(column, bound, self.kind)
            + (f"; the worst patch's RMSE is {100 * worst:.3g}% of its interquartile range" if worst else "")
            for column, bound, worst in zip(self.columns, self.bounds, self.worst_patches, strict=True)
        ]


def compress_source(source: Source, path: str | Path, request: Request, *, progress: bool = False) -> Compressed:
    """Write `source` atomically. Under a bound, every piece is decoded and checked before it is written."""
    info = source.info
    count_streams(info, source.tiles)
    given = request.bounds(len(info.columns))
    with _progress(source, "reading", progress) as reading:
        fields, pixels = survey(source, reading)
    chosen = map(partial(_aim, request, info.steps), info.columns, stated_meanings(info), fields, given)
    aims = dict(enumerate(chosen))
    header = Header(info, source.tiles, [aim.bound for aim in aims.values()], request.kind)
    values, worst = pixels * len(fields), dict[int, float]()
    with atomic_output(path) as temporary, temporary.open("wb") as stream:
        if request.bpp is None:
            _write(stream, header, _encode(source, _tuned(source, fields, aims, request.effort), progress, worst))
        else:
            _write(stream, header, _fit_size(source, header, fields, aims, request, values, progress))
        size = stream.tell()
    sizes = size, len(pack_json(info.to_json())), 8 * size / values
    return Compressed(*sizes, info.columns, tuple(header.bounds), header.kind, tuple(map(worst.get, aims)))


def _progress(source: Source, task: str, shown: bool) -> Progress:
    return Progress(task, source.info.steps * len(source.tiles) * TILE, shown=shown)


def _aim(request: Request, steps: int, column: Column, stated: Meaning, known: FieldSurvey, given: float | None) -> Aim:
    meaning = stated.seen(known.low, known.high, binary=known.binary)
    ordered = meaning.kind == "accumulation" and steps > 1
    integers = known.whole if request.kind == LOCAL else np.dtype(column.dtype).kind != "f"
    constant = not known.truth.low < known.truth.high
    if meaning.kind == "class" or known.binary or constant or (integers and not request.lossy_integers):
        return Aim()
    if request.kind != LOCAL:
        return Aim(given, request.kind, lattice=Lattice(known.low, known.high, known.whole) if ordered else None)
    if ordered:  # local bounds differ from step to step, so a value could fall
        return Aim()
    # Three digits, so that the bound that is printed is the bound.
    return Aim(float(Context(3, ROUND_DOWN).create_decimal(LOCAL_SHARE * _deviation(known))), LOCAL)


def _deviation(known: FieldSurvey) -> float:
    return known.truth.std if math.isfinite(known.truth.std) else 0.0


def _tuned(source: Source, fields: list[FieldSurvey], aims: dict[int, Aim], effort: int) -> dict[int, Aim]:
    if effort != 2:
        return {place: aim._replace(tuning=Tuning() if effort == 1 else None) for place, aim in aims.items()}

    def tuned(place: int, piece: Piece) -> tuple[int, Aim]:
        return place, aims[place]._replace(tuning=tune(piece, aims[place]))

    lossy = {place: fields[place] for place, aim in aims.items() if aim.bound != 0}
    return aims | dict(in_threads(partial(tuned, *sample) for sample in samples(source, lossy)))


def _encode(
    source: Source, aims: dict[int, Aim], progress: bool, worst: dict[int, float] | None = None
) -> Iterator[Blobs]:
    """Yield, piece by piece, the fields that have an aim. Each one's worst patch is noted in `worst`."""

    def encode(place: int, piece: Piece) -> tuple[int, Blobs, float]:
        mask, values, decoded = encode_piece(piece, aims[place])
        return place, (mask, values), worst_patch(piece, decoded) if decoded is not None and aims[place].bound else 0.0

    with _progress(source, "compressing", progress) as done:
        jobs = (partial(encode, place, pieces[place]) for pieces in all_pieces(source, done) for place in aims)
        for place, blobs, ratio in in_threads(jobs):
            if worst is not None:
                worst[place] = max(worst.get(place, 0.0), ratio)
            yield blobs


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
    source: Source,
    header: Header,
    fields: list[FieldSurvey],
    aims: dict[int, Aim],
    request: Request,
    values: int,
    progress: bool,
) -> list[Blobs]:
    """Code the map until it fits. Its lossy fields share equally what the exact ones, masks and header leave."""
    budget = math.floor((request.bpp or 0) * values / 8)
    lossy = [place for place, bound in enumerate(header.bounds) if bound is None]
    searches = {place: _new_search(fields[place], header.info.columns[place], request) for place in lossy}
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
