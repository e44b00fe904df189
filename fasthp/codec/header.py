"""What the header of a map's .fhz file says, and the limits that it must keep."""

from typing import Any, NamedTuple, Self

import numpy as np

from fasthp.codec.container import Container, whole_numbers
from fasthp.codec.layout import cut
from fasthp.errors import InputError
from fasthp.io.map_info import Column, MapInfo
from fasthp.io.source import TILE, tile_count
from fasthp.sphere.grids import Scattered

MAX_VALUES = 1 << 36  # in all fields and steps
MAX_PIECE_VALUES = 1 << 28  # of all fields in one piece, which are in memory together
MAX_STREAMS = 1 << 20  # steps times pieces times fields


class Header(NamedTuple):
    info: MapInfo
    tiles: np.ndarray
    bounds: list[float | None]  # of each field: 0 if it is exact, and None if only its size was set

    def sections(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the metadata and the index."""
        breaks = np.flatnonzero(np.diff(self.tiles) > 1)
        edges = np.sort(np.concatenate([self.tiles[[0, *breaks + 1]], self.tiles[[*breaks, -1]] + 1]))
        return self.info.to_json(), {"bounds": self.bounds, "tiles": np.diff(edges, prepend=0).tolist()}

    @classmethod
    def of(cls, container: Container) -> Self:
        metadata, index = container.metadata, container.index
        info, bounds = MapInfo.from_json(metadata), index.get("bounds")
        tiles = _parse_tiles(index.get("tiles"), info)
        if not (isinstance(bounds, list) and all(bound is None or type(bound) is float for bound in bounds)):
            raise InputError("the index is malformed")
        if len(bounds) != len(info.columns) or len(container) != 2 * count_streams(info, tiles):
            raise InputError("the header declares more or less than the file holds")
        return cls(info, tiles, bounds)


def count_streams(info: MapInfo, tiles: np.ndarray) -> int:
    """Return how many pieces of fields there are, or raise InputError past the limits."""
    if isinstance(info.grid, Scattered):
        raise InputError("scattered points cannot be compressed: only HEALPix and latitude-longitude maps can")
    pieces, fields = cut(tiles), len(info.columns)
    widest = max(stop - start for start, stop in pieces) * TILE
    if fields * widest > MAX_PIECE_VALUES:
        raise InputError(f"{fields:,} fields are past the limit of {MAX_PIECE_VALUES // widest} for a map of this size")
    if (values := info.steps * fields * len(tiles) * TILE) > MAX_VALUES:
        raise InputError(f"{values:,} values are past the limit of {MAX_VALUES:,} in one file")
    if (streams := info.steps * fields * len(pieces)) > MAX_STREAMS:
        raise InputError(f"{streams:,} pieces of fields are past the limit of {MAX_STREAMS:,} in one file")
    return streams


def _parse_tiles(runs: Any, info: MapInfo) -> np.ndarray:
    count = tile_count(info.npix)
    lengths = whole_numbers(runs, count + 1)
    listed = lengths[1::2].sum()
    if lengths.sum() > count or not listed or not (info.partial or listed == count):
        raise InputError("the index lists pixels that are not the map's")
    return np.flatnonzero(np.repeat(np.arange(len(lengths)) % 2 == 1, lengths))


def describe_field(column: Column, bound: float | None) -> str:
    promise = "no bound on the error" if bound is None else f"within {bound:.10g} {column.unit}" if bound else "exact"
    return printable(f"{column.name} ({column.dtype}): {promise}".rstrip())


def printable(text: str) -> str:
    return text if text.isprintable() else repr(text)[1:-1]
