"""Reading a map as the encoder's pieces, and what it must know of each field before it starts."""

import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from fasthp.codec.links import matching_column
from fasthp.codec.parts import is_binary, is_whole, without_outliers
from fasthp.codec.placement import Piece, Placement, cut, place_on_grid
from fasthp.codec.transforms import blur
from fasthp.errors import InputError
from fasthp.evaluation.metrics import Errors, measure
from fasthp.io.source import BLOCK_TILES, Source
from fasthp.progress import Progress
from fasthp.sphere.grids import TILE

SAMPLE, _CROPPED = 1 << 20, 1 << 19  # pixels to tune on: a whole piece, or a part of a larger one
_COMPARED = 1 << 14  # sites on which fields are compared


@dataclass
class FieldSurvey:
    truth: Errors = field(default_factory=Errors)  # of its valid values but for outliers, each counting once
    low: float = math.inf  # of all its valid values
    high: float = -math.inf
    binary: bool = True
    whole: bool = True
    busiest: tuple[float, int, int] = (-1, 0, 0)  # how much its most varied piece varies, its step and its number
    steady: bool = True  # the same at every step
    checksums: dict[int, int] = field(default_factory=dict)  # of the first step's pieces

    @property
    def deviation(self) -> float:
        return self.truth.std if math.isfinite(self.truth.std) else 0.0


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


def _all_pieces(source: Source, progress: Progress) -> Iterator[list[Piece]]:
    for step in source.steps():
        for start, stop in cut(source.tiles):
            yield read_piece(step, start, stop)
            progress.advance((stop - start) * TILE)


def survey(source: Source, progress: Progress) -> tuple[list[FieldSurvey], int]:
    """Return the fields, and the pixels of all steps: for a partial map, those that it lists."""
    fields, listed, per_step = [FieldSurvey() for _ in source.info.columns], 0, len(cut(source.tiles))
    for place, pieces in enumerate(_all_pieces(source, progress)):
        listed += int(np.any([piece.valid for piece in pieces], axis=0).sum())
        for known, piece in zip(fields, pieces, strict=True):
            values = piece.values[piece.valid]
            if len(values):
                known.low, known.high = min(known.low, float(values.min())), max(known.high, float(values.max()))
            if known.steady and source.info.steps > 1:
                checksum = zlib.crc32(values.data, zlib.crc32(piece.valid.data))
                known.steady = known.checksums.setdefault(place % per_step, checksum) == checksum
            known.binary &= is_binary(values)
            if not (usual := without_outliers(values, values != 0) | (values == 0)).all():
                values = values[usual]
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
        for place in fields:
            if fields[place].busiest[1:] == (step, number):
                yield place, _crop(pieces[place], pieces[place].valid)


def related_variables(source: Source, fields: list[FieldSurvey]) -> list[list[int]]:
    """Return for each variable the earlier ones whose fine detail is like its own, the likest first."""
    info = source.info
    columns = [matching_column(info, variable) for variable in info.variables]
    if len(columns) == 1:
        return [[]]
    _, step, number = fields[columns[0]].busiest
    pieces = read_piece(source.at(step), *cut(source.tiles)[number])
    details = np.stack([_fine_detail(_crop(pieces[column], pieces[columns[0]].valid)) for column in columns])
    likeness = _correlations(details) ** 2 + 0.25 * _correlations(np.abs(details)).clip(0) ** 2
    # Linking is slower, so it must be likely to pay, unless the planes are linked anyway.
    chance = 16 / details.shape[1]
    least = [chance + (0.05 if len(own.columns) * info.steps == 1 else 0.005) for own in info.variables]
    ranked = [np.argsort(-row[:number], kind="stable")[:8].tolist() for number, row in enumerate(likeness)]
    return [[other for other in ranks if likeness[own, other] > least[own]] for own, ranks in enumerate(ranked)]


def _fine_detail(piece: Piece) -> np.ndarray:
    """Return a sample of the differences from the neighbours, from -1 to 1 so that no bright source rules them."""
    planes = piece.placement.spread(piece.values.astype(np.float64))
    planes[~piece.placement.spread(piece.valid)] = np.nan
    with np.errstate(all="ignore"):
        details = piece.placement.gather(planes - blur(planes))[:: len(piece.values) // _COMPARED | 1]
        usable = np.isfinite(details) & (details != 0)
        large = np.quantile(np.abs(details[usable]), 0.8) if usable.any() else 1
        return np.where(usable, details / (np.abs(details) + large), 0).astype(np.float32)


def _correlations(rows: np.ndarray) -> np.ndarray:
    centred = rows - rows.mean(1, keepdims=True)
    centred /= np.linalg.norm(centred, axis=1, keepdims=True) + 1e-20
    return centred @ centred.T


def _crop(piece: Piece, valid: np.ndarray) -> Piece:
    """Keep of a large piece the rows around the middle of the `valid` pixels."""
    planes, rows, columns = piece.placement.shape
    if planes * rows * columns <= SAMPLE:
        return piece
    places, plane_size, size = piece.placement.places, rows * columns, min(rows, _CROPPED // columns) * columns
    plane, within = divmod(int(np.median(places[valid] if valid.any() else places)), plane_size)
    first = plane * plane_size + min(within // size * size, plane_size - size)
    kept = (first <= places) & (places < first + size)
    placement = Placement((1, size // columns, columns), places[kept] - first, patch=piece.placement.patch)
    return Piece(placement, piece.values[kept], piece.valid[kept])
