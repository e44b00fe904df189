"""Storage order, RING and NESTED. healpy is slow to import, so only reordering loads it."""

from collections.abc import Iterator

import numpy as np

from fasthp.io.source import Source
from fasthp.progress import Progress
from fasthp.sphere.grids import TILE

Piece = tuple[np.ndarray, np.ndarray]  # pixels [n] and their values [columns, n]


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
