"""Reading a map as the encoder's pieces, and what it must know of each field before it starts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from fasthp.codec.parts import is_binary, is_whole, without_outliers
from fasthp.codec.placement import Piece, Placement, cut, place_on_grid
from fasthp.errors import InputError
from fasthp.evaluation.metrics import Errors, measure
from fasthp.io.source import BLOCK_TILES, Source
from fasthp.progress import Progress
from fasthp.sphere.grids import TILE

SAMPLE = 1 << 20  # pixels to tune on


@dataclass
class FieldSurvey:
    truth: Errors = field(default_factory=Errors)  # of its valid values but for outliers, each counting once
    low: float = math.inf  # of all its valid values
    high: float = -math.inf
    binary: bool = True
    whole: bool = True
    busiest: tuple[float, int, int] = (
        -1,
        0,
        0,
    )  # how much its most varied piece varies, and that one's step and number


def read_piece(source: Source, start: int, stop: int) -> list[Piece]:
    """Return the fields of one step in `tiles[start:stop]`."""
    tiles = source.tiles[start:stop]
    placement = place_on_grid(source.info.grid, tiles)
    count = len(placement.places)
    pieces = [Piece(placement, np.zeros(count, column.dtype), np.zeros(count, bool)) for column in source.info.columns]
    for first in range(start, stop, BLOCK_TILES):
        pixels, columns = source.read_exact(first, min(first + BLOCK_TILES, stop))
        at = (first - start) * TILE
        places = (
            np.searchsorted(tiles, pixels // TILE) * TILE + pixels % TILE
            if source.info.partial
            else slice(at, at + len(pixels))
        )
        for piece, column in zip(pieces, columns, strict=True):
            piece.values[places] = np.ma.getdata(column)
            piece.valid[places] = ~np.isnan(column) if column.dtype.kind == "f" else ~np.ma.getmaskarray(column)
    return pieces


def all_pieces(source: Source, progress: Progress) -> Iterator[list[Piece]]:
    """Yield the pieces in the file's order."""
    for step in source.steps():
        for start, stop in cut(source.tiles):
            yield read_piece(step, start, stop)
            progress.advance((stop - start) * TILE)


def survey(source: Source, progress: Progress) -> tuple[list[FieldSurvey], int]:
    """Return the fields, and the pixels of all steps: for a partial map, those that it lists."""
    fields, listed, per_step = [FieldSurvey() for _ in source.info.columns], 0, len(cut(source.tiles))
    for place, pieces in enumerate(all_pieces(source, progress)):
        listed += int(np.any([piece.valid for piece in pieces], axis=0).sum())
        for known, piece in zip(fields, pieces, strict=True):
            values = piece.values[piece.valid]
            if len(values):
                known.low, known.high = min(known.low, float(values.min())), max(known.high, float(values.max()))
            known.binary &= is_binary(values)
            values = values[without_outliers(values, values != 0) | (values == 0)]
            with np.errstate(all="ignore"):  # a range past the largest float64 leaves the deviation unknown
                truth = measure(values, values)
            known.truth += truth
            known.whole &= is_whole(values)
            if (variation := truth.std * math.sqrt(truth.pixels)) > known.busiest[0]:
                known.busiest = variation, *divmod(place, per_step)
    if not listed:
        raise InputError("every pixel of the map is missing or masked: check the column and the mask")
    return fields, listed if source.info.partial else source.info.npix * source.info.steps


def samples(source: Source, fields: dict[int, FieldSurvey]) -> Iterator[tuple[int, Piece]]:
    """Yield each field's place, and a part of its busiest piece."""
    for step, number in sorted({known.busiest[1:] for known in fields.values()}):
        pieces = read_piece(source.at(step), *cut(source.tiles)[number])
        yield from ((place, _crop(pieces[place])) for place in fields if fields[place].busiest[1:] == (step, number))


def _crop(piece: Piece) -> Piece:
    """Keep of a large piece the rows around its middle valid pixel."""
    planes, rows, columns = piece.placement.shape
    if planes * rows * columns <= SAMPLE:
        return piece
    places, plane_size, size = piece.placement.places, rows * columns, min(rows, SAMPLE // columns) * columns
    plane, within = divmod(int(np.median(places[piece.valid] if piece.valid.any() else places)), plane_size)
    first = plane * plane_size + min(within // size * size, plane_size - size)
    kept = (first <= places) & (places < first + size)
    placement = Placement((1, size // columns, columns), places[kept] - first, patch=piece.placement.patch)
    return Piece(placement, piece.values[kept], piece.valid[kept])
