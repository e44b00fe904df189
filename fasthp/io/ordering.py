"""Storage order, RING, NESTED and an input's own axes. healpy is slow to import, so only reordering loads it."""

from collections.abc import Iterator

import numpy as np

from fasthp.io.map_info import MapInfo, check_nside
from fasthp.io.source import TILE, Source
from fasthp.io.threads import consume_in_threads
from fasthp.progress import Progress
from fasthp.sphere.grids import LatLon

Piece = tuple[np.ndarray, np.ndarray]  # pixels [n] and their values [columns, n]


def ordering_name(nest: bool) -> str:
    return "NESTED" if nest else "RING"


def nest_to_ring(nside: int, pixels: np.ndarray) -> np.ndarray:
    import healpy

    return healpy.nest2ring(nside, pixels)


def ring_to_nest(nside: int, pixels: np.ndarray) -> np.ndarray:
    import healpy

    return healpy.ring2nest(nside, pixels)


def blocks_with_progress(source: Source, task: str, *, shown: bool) -> Iterator[tuple[int, int]]:
    """Yield `source.blocks()`, counting each as done when the next is asked for."""
    with Progress(task, len(source.tiles) * TILE, shown=shown) as progress:
        for start, stop in source.blocks():
            yield start, stop
            progress.advance((stop - start) * TILE)


def pieces(source: Source, *, progress: bool = False) -> Iterator[Piece]:
    """Yield the whole map in storage order, reading in the caller's thread only."""
    return (source.read_pixels(*block) for block in blocks_with_progress(source, "writing", shown=progress))


def to_array(source: Source, *, nest: bool) -> np.ndarray:
    """Return the whole map as a full-sky array [columns, npix], NaN where missing."""
    info = source.info
    check_nside(info.nside, nest=nest)
    whole = np.full((len(info.columns), info.npix), np.nan, info.read_dtype)

    def place(piece: Piece) -> None:
        pixels, values = piece
        if nest != info.stored_nest:
            pixels = nest_to_ring(info.nside, pixels)
        for row, column in zip(whole, values, strict=True):
            row[pixels] = column

    consume_in_threads(place, pieces(source), most_threads=8)
    return whole


def in_user_order(info: MapInfo, values: np.ndarray) -> np.ndarray:
    """Return latitude-longitude values [..., npix] as [..., rows, columns], with the input's axes and directions.

    On another grid than the input's, rows come first and run as the input's do, and columns run east. Values on a
    grid of another kind are returned as they are.
    """
    from fasthp.io.frames import output_flips, own_flips
    from fasthp.io.record import Record

    if not isinstance(info.grid, LatLon):
        return values
    values, record = values.reshape(*values.shape[:-1], *info.grid.shape), Record.from_json(info.dataset)
    if (flips := own_flips(record, info.grid)) is None:
        return np.ascontiguousarray(values[..., *output_flips(record, info.grid)])
    lat, lon = map(record.dims.index, record.space)
    return np.ascontiguousarray(values[..., *flips] if lat < lon else values[..., *flips].swapaxes(-1, -2))
