"""Coding the columns of every step and piece, on threads, each after those that it is predicted from."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from operator import itemgetter
from typing import NamedTuple

from fasthp.codec import placement
from fasthp.codec.encoder import encode_piece, tune
from fasthp.codec.links import MAX_RUN_VALUES, Links, Run
from fasthp.codec.parts import Aim, Search, Tuning
from fasthp.codec.patches import worst_patch
from fasthp.codec.pieces import SAMPLE, FieldSurvey, read_piece, samples
from fasthp.codec.placement import Piece, cut, in_threads
from fasthp.codec.references import Earlier, Trace
from fasthp.io.source import Source
from fasthp.progress import Progress
from fasthp.sphere.grids import TILE

Blobs = tuple[bytes, bytes]  # the mask and the values of one column in one piece


class _Coded(NamedTuple):
    order: int  # in the file
    place: int  # of its column
    blobs: Blobs
    worst_patch: float
    pixels: int


Job = Callable[[], _Coded]


def tune_columns(
    source: Source, fields: list[FieldSurvey], links: Links, aims: dict[int, Aim], effort: int
) -> dict[int, Aim]:
    """A variable's most varied column is tuned for all. A sample that is coded alone tells nothing of a linked pace."""
    if effort != 2:
        return {
            place: aim._replace(tuning=Tuning() if effort == 1 else Search(exhaustive=True))
            for place, aim in aims.items()
        }
    bounded = all(aim.bound is not None for aim in aims.values())
    if bounded and not links.planes and source.info.steps == 1 and len(source.tiles) * TILE <= SAMPLE:
        # Each is its own sample, so its best trial is the result.
        return {place: aim._replace(tuning=Search(False) if aim.bound else Tuning()) for place, aim in aims.items()}

    def tuned(place: int, piece: Piece) -> tuple[int, Tuning]:
        return place, tune(piece, aims[place], paced=not links.of(place))

    lossy = [[p for p in variable.columns if p in aims and aims[p].bound != 0] for variable in source.info.variables]
    shared = {max(places, key=lambda place: fields[place].busiest): places for places in lossy if places}
    jobs = (partial(tuned, *sample) for sample in samples(source, {place: fields[place] for place in shared}))
    return aims | {p: aims[p]._replace(tuning=tuning) for place, tuning in in_threads(jobs) for p in shared[place]}


def encode_columns(
    source: Source, links: Links, aims: dict[int, Aim], progress: bool, worst: dict[int, float] | None = None
) -> Iterator[Blobs]:
    """Yield in the file's order the columns that have an aim. Each one's worst patch is noted in `worst`."""
    info, cuts, ranks = source.info, cut(source.tiles), {place: rank for rank, place in enumerate(aims)}

    def encode(order: int, place: int, piece: Piece, earlier: Earlier) -> tuple[_Coded, Trace]:
        mask, values, decoded, trace = encode_piece(piece, aims[place], earlier)
        ratio = worst_patch(piece, decoded) if decoded is not None and aims[place].bound else 0.0
        return _Coded(order, place, (mask, values), ratio, len(piece.values)), trace

    def jobs_of_runs() -> Iterator[list[tuple[int, Job]]]:
        """Yield the jobs of each piece of each run, with their depths."""
        for first in range(0, info.steps, links.steps):
            steps = [source.at(step) for step in range(first, min(first + links.steps, info.steps))]
            depths = links.depths(len(steps) * len(info.columns))
            for number, (start, stop) in enumerate(cuts):
                run, jobs = Run(links, len(depths)), []
                for within, step in enumerate(steps):
                    pieces, before = read_piece(step, start, stop), ((first + within) * len(cuts) + number) * len(aims)
                    for place, rank in ranks.items():
                        plane = within * len(pieces) + place
                        jobs.append(
                            (depths[plane], run.job(plane, partial(encode, before + rank, place, pieces[place])))
                        )
                yield jobs

    run_values = links.steps * len(info.columns) * max(stop - start for start, stop in cuts) * TILE
    abreast = min(max(2 * MAX_RUN_VALUES // run_values, 1), placement.THREADS) if links.planes else 1
    early, written = dict[int, Blobs](), 0
    with Progress(
        "compressing", info.steps * len(aims) * min(len(source.tiles) * TILE, info.npix), shown=progress
    ) as done:
        for coded in in_threads(_interleaved(jobs_of_runs(), abreast)):
            early[coded.order] = coded.blobs
            done.advance(coded.pixels)
            if worst is not None:
                worst[coded.place] = max(worst.get(coded.place, 0.0), coded.worst_patch)
            while written in early:
                yield early.pop(written)
                written += 1


def _interleaved(runs: Iterator[list[tuple[int, Job]]], abreast: int) -> Iterator[Job]:
    """Order the jobs of a few runs at a time by depth, so that those which follow each other can work side by side."""
    while jobs := deque(sorted(chain.from_iterable(islice(runs, abreast)), key=itemgetter(0))):
        while jobs:
            yield jobs.popleft()[1]
