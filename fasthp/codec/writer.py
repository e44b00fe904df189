"""Compressing a map into a .fhz file."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from decimal import ROUND_DOWN, Context
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO

import numpy as np

from fasthp.codec.columns import Blobs, encode_columns, tune_columns
from fasthp.codec.envelope import Writer, pack_json
from fasthp.codec.extensions import describe_extensions, extension_records, pack_extension
from fasthp.codec.links import Links, plan_links
from fasthp.codec.parts import Aim, Lattice
from fasthp.codec.pieces import FieldSurvey, related_variables, survey
from fasthp.codec.reader import Header, count_streams, describe_fields
from fasthp.codec.request import LOCAL, LOCAL_SHARE, Request
from fasthp.codec.sizing import fit_size
from fasthp.io.files import atomic_output
from fasthp.io.meaning import Meaning, stated_meanings
from fasthp.io.source import Column, Extension, MapInfo, Source
from fasthp.progress import Progress
from fasthp.sphere.grids import TILE


@dataclass(frozen=True)
class Compressed:
    """What was written."""

    size: int  # of the whole file, in bytes
    metadata_size: int  # of that, the input's coordinates, names, attributes and other extensions
    bits_per_pixel: float  # for each field, level and step
    info: MapInfo = field(repr=False)
    bounds: tuple[float | None, ...]  # of each column: 0 if it is exact, and None if only the size was set
    kind: str  # of those bounds: "absolute", "relative", or "local" where they are only the largest
    worst_patches: tuple[float | None, ...]  # under a bound, a patch's largest RMSE over its interquartile range
    extensions: str = ""  # the other HDUs of a FITS input that are kept

    @property
    def columns(self) -> tuple[Column, ...]:
        return self.info.columns

    def lines(self) -> list[str]:
        lines = describe_fields(self.info, self.bounds, self.kind)
        for number, variable in enumerate(self.info.variables):
            if worst := max(self.worst_patches[place] or 0 for place in variable.columns):
                lines[number] += f"; the worst patch's RMSE is {100 * worst:.3g}% of its interquartile range"
        return lines + [f"also kept, exactly: {self.extensions}"] * bool(self.extensions)


def compress_source(source: Source, path: str | Path, request: Request, *, progress: bool = False) -> Compressed:
    """Write `source` atomically. Under a bound, every piece is decoded and checked before it is written."""
    info = source.info
    count_streams(info, source.tiles)
    given = request.bounds(info)
    with Progress("reading", info.steps * len(source.tiles) * TILE, shown=progress) as reading:
        fields, pixels = survey(source, reading)
    chosen = map(partial(_aim, request, info.steps), info.columns, stated_meanings(info), fields, given)
    aims = dict(enumerate(chosen))
    links = _links(source, fields, request)
    header = Header(info, source.tiles, [aim.bound for aim in aims.values()], request.kind, links)
    values, worst = pixels * len(fields), dict[int, float]()
    extensions = [(extension, pack_extension(extension)) for extension in source.extensions]
    with atomic_output(path) as temporary, temporary.open("wb") as stream:
        if request.bpp is None:
            aims = tune_columns(source, fields, links, aims, request.effort)
            kept = _write(stream, header, extensions, encode_columns(source, links, aims, progress, worst))
        else:
            write = partial(_write, header=header, extensions=[(each, list(blobs)) for each, blobs in extensions])
            kept = write(stream, pieces=fit_size(source, links, write, fields, aims, request, values, progress))
        size = stream.tell()
    sizes = size, len(pack_json(info.to_json())) + kept, 8 * size / values
    promises = tuple(header.bounds), header.kind, tuple(map(worst.get, aims))
    return Compressed(*sizes, info, *promises, describe_extensions(source.extensions))


def _links(source: Source, fields: list[FieldSurvey], request: Request) -> Links:
    """For a size, each variable is coded again until it fits, so none may depend on another."""
    variables = source.info.variables
    related = related_variables(source, fields) if request.bpp is None else [[]] * len(variables)
    steady = {number for number, own in enumerate(variables) if all(fields[place].steady for place in own.columns)}
    return plan_links(source.info, source.tiles, related, steady)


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
    return Aim(float(Context(3, ROUND_DOWN).create_decimal(LOCAL_SHARE * known.deviation)), LOCAL)


def _write(
    stream: IO[bytes], header: Header, extensions: Sequence[tuple[Extension, Iterable[bytes]]], pieces: Iterable[Blobs]
) -> int:
    """Return the bytes that the extensions take."""
    writer = Writer(stream)
    for blob in chain.from_iterable(pieces):
        writer.add(blob)
    start, counts = stream.tell(), [0] * len(extensions)
    for number, (_, blobs) in enumerate(extensions):
        for blob in blobs:
            writer.add(blob)
            counts[number] += 1
    kept, (metadata, index) = stream.tell() - start, header.sections()
    writer.finish(metadata, index | extension_records([extension for extension, _ in extensions], counts))
    return kept
