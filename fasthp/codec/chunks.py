"""Any array as one .fhz stream: what the numcodecs and Zarr codecs store for a chunk."""

import io
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from fasthp.codec.encoder import encode_piece, encode_values
from fasthp.codec.envelope import Container, Writer, whole_numbers
from fasthp.codec.parts import Aim, Lattice, is_whole, without_outliers
from fasthp.codec.placement import Piece, Placement, cut, place_in_rows, place_nested
from fasthp.codec.request import ABSOLUTE
from fasthp.codec.values import decode_piece, decode_values
from fasthp.errors import InputError
from fasthp.io.source import UNSEEN, all_tiles
from fasthp.sphere.grids import TILE

MAX_CHUNK = 1 << 28  # values
_DTYPES = {np.dtype(order + code).str for code in "?bBhHiIqQefd" for order in "<>"}


def _pieces(shape: tuple[int, ...], nested: bool) -> Iterator[tuple[slice, Placement]]:
    """Rows are as long as the last axis, but a very narrow or flat array is folded."""
    size, tiles = math.prod(shape), all_tiles(math.prod(shape))
    width = next((length for length in reversed(shape) if length > 1), 1)
    width = width if 8 <= width <= min(size // 8, 1 << 16) else TILE
    place = place_nested if nested else partial(place_in_rows, width=width)
    for start, stop in cut(tiles):
        yield slice(start * TILE, stop * TILE), place(tiles[start:stop], size)


def _ordinary(values: np.ndarray, gap: float | None, exact: tuple[float, ...]) -> np.ndarray:
    """Return which floats are no mark of a gap. A codec is not told xarray's fill value, but that lies apart."""
    with np.errstate(over="ignore"):
        ordinary = np.isfinite(values) & ~np.isin(values, np.array([UNSEEN, np.float32(UNSEEN), *exact], values.dtype))
    return without_outliers(values, ordinary, gap)


def _aim(values: np.ndarray, bound: float, kind: str, write_once: bool) -> Aim:
    """Zarr encodes a chunk's decoded values again when it writes a part of it, so they must lie on a lattice."""
    values = values[values != 0]  # zeros may stand for what is not yet written
    if values.dtype.kind != "f" or not len(values):
        return Aim()
    lattice = Lattice(float(values.min()), float(values.max()), is_whole(values))
    return Aim(bound, kind, lattice=None if write_once else lattice)


def encode_chunk(
    array: np.ndarray,
    bound: float,
    *,
    nested: bool,
    exact: tuple[float, ...] = (),
    kind: str = ABSOLUTE,
    write_once: bool = False,
) -> bytes:
    """Zeros, NaN, infinities, HEALPix's UNSEEN, the values in `exact`, lone extremes and integers are exact."""
    if array.dtype.str not in _DTYPES or array.size > MAX_CHUNK:
        raise InputError(f"a chunk holds at most {MAX_CHUNK:,} real numbers, not {array.size:,} of {array.dtype}")
    flat, stream = array.astype(array.dtype.newbyteorder("="), copy=False).ravel(), io.BytesIO()
    writer, gap = Writer(stream), bound if kind == ABSOLUTE else None
    for where, placement in _pieces(array.shape, nested):
        values = flat[where]
        plain = _ordinary(values, gap, exact) if values.dtype.kind == "f" else np.ones(len(values), bool)
        # The others are coded apart, so that no mark of a gap spills into the values around it.
        mask, coded, *_ = encode_piece(Piece(placement, values, plain), _aim(values[plain], bound, kind, write_once))
        for blob in (mask, coded, encode_values(Piece(placement, values, ~plain), Aim(0.0))):
            writer.add(blob)
    writer.finish({"dtype": array.dtype.str, "shape": array.shape, "nested": nested}, {"bounds": [bound], "kind": kind})
    return stream.getvalue()


def decode_chunk(data: bytes, expected: tuple[int, ...] | None = None) -> np.ndarray:
    container = Container(lambda offset, count: data[offset : offset + count], len(data))
    dtype, shape, nested = _parse(container.metadata)
    if expected not in (None, shape) or len(container) != 3 * len(cut(all_tiles(math.prod(shape)))):
        raise InputError(f"the chunk declares the shape {shape}, which is not what it should hold")
    container.verify(range(len(container)))
    flat, native = np.empty(math.prod(shape), dtype), dtype.newbyteorder("=")
    for number, (where, placement) in enumerate(_pieces(shape, nested)):
        mask, coded, others = map(container.blob, range(3 * number, 3 * number + 3))
        (_, values, plain), _ = decode_piece(placement, native, mask, coded)
        flat[where] = np.where(plain, values, decode_values(placement, ~plain, native, others)[0])
    return flat.reshape(shape)


def _parse(metadata: dict[str, Any]) -> tuple[np.dtype, tuple[int, ...], bool]:
    match metadata:
        case {"dtype": str(dtype), "shape": list(shape), "nested": bool(nested)} if (
            dtype in _DTYPES and len(shape) <= 32
        ):
            sides = tuple(whole_numbers(shape, MAX_CHUNK + 1).tolist())
            if math.prod(side or 1 for side in sides) <= MAX_CHUNK:
                return np.dtype(dtype), sides, nested
    raise InputError(f"this is no chunk of an array, or it is past the limit of {MAX_CHUNK:,} values")
