"""Storage order, RING and NESTED. ducc0 reorders, as healpy is slow to import."""

from collections.abc import Iterator

import numpy as np
from ducc0.healpix import Healpix_Base

from fasthp.io.source import Source
from fasthp.progress import Progress
from fasthp.sphere.grids import TILE

Piece = tuple[np.ndarray, np.ndarray]  # pixels [n] and their values [columns, n]


def nest_to_ring(nside: int, pixels: np.ndarray) -> np.ndarray:
    return Healpix_Base(nside, "NEST").nest2ring(np.asarray(pixels, np.int64))


def ring_to_nest(nside: int, pixels: np.ndarray) -> np.ndarray:
    return Healpix_Base(nside, "NEST").ring2nest(np.asarray(pixels, np.int64))


def blocks_with_progress(source: Source, task: str, *, shown: bool) -> Iterator[tuple[int, int]]:
    """Yield `source.blocks()`, counting each as done when the next is asked for."""
    with Progress(task, len(source.tiles) * TILE, shown=shown) as progress:
        for start, stop in source.blocks():
            yield start, stop
            progress.advance((stop - start) * TILE)


def pieces(source: Source, *, progress: bool = False) -> Iterator[Piece]:
    """Yield the whole map in storage order, reading in the caller's thread only."""
    return (source.read_pixels(*block) for block in blocks_with_progress(source, "writing", shown=progress))
