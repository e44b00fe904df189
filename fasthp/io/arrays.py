"""Maps and masks in NumPy arrays."""

import numpy as np
from numpy.typing import ArrayLike

from fasthp.errors import InputError
from fasthp.io.cf.output_axes import in_user_order
from fasthp.io.files import naming
from fasthp.io.masks import MaskedMap
from fasthp.io.source import Column, HeldMap, MapInfo, Source, check_columns, check_nside, is_numeric
from fasthp.io.table import ArrayTable, Coding, TableMap, nside_of
from fasthp.sphere.grids import Healpix


def array_map(values: ArrayLike, *, nest: bool, mask: ArrayLike | Source | None = None) -> Source:
    """Wrap an array [npix] or [columns, npix], which is never changed.

    Masked entries, UNSEEN, NaN and infinities are missing. An array `mask` has the same ordering, at any Nside.
    """
    rows = _as_rows(values)
    nside = nside_of(rows.shape[1])
    if nside is None:
        raise InputError(f"a map has the shape [12 Nside^2] or [columns, 12 Nside^2], not {list(np.shape(values))}")
    check_nside(nside, nest=nest)
    check_columns(len(rows))
    names = ["MAP"] if len(rows) == 1 else [f"MAP{place}" for place in range(len(rows))]
    info = MapInfo(Healpix(nside, bool(nest)), tuple(Column(name, dtype=rows.dtype.name) for name in names))
    plain = np.ma.filled(rows.astype(info.read_dtype), np.nan) if np.ma.is_masked(rows) else np.asarray(rows)
    source = TableMap(info, ArrayTable(list(plain)), [Coding(plain.dtype)] * len(rows), nest=nest)
    if mask is None:
        return source
    with naming("mask"):
        return MaskedMap(source, mask if isinstance(mask, Source) else array_map(mask, nest=nest))


def array_beside(values: ArrayLike, info: MapInfo) -> Source:
    """Wrap a mask or variances that are laid out as the user has a step of the map. For HEALPix, any Nside will do."""
    if isinstance(info.grid, Healpix):
        return array_map(values, nest=info.nest)
    pixels, count = in_user_order(info, np.arange(info.npix)), len(info.columns)
    if np.shape(values)[-pixels.ndim :] != pixels.shape or np.size(values) not in (info.npix, count * info.npix):
        raise InputError(f"an array must have the map's shape {list(pixels.shape)}, not {list(np.shape(values))}")
    rows = _as_rows(np.ma.asarray(values).reshape(-1, info.npix))
    stored = np.empty(rows.shape, np.result_type(np.float32, rows.dtype))
    stored[:, pixels.ravel()] = np.ma.filled(np.ma.masked_invalid(rows.astype(stored.dtype)), np.nan)
    return HeldMap(MapInfo(info.grid, (Column("MAP", dtype=stored.dtype.name),) * len(stored)), stored)


def _as_rows(values: ArrayLike) -> np.ma.MaskedArray:
    try:
        array: np.ma.MaskedArray = np.ma.asarray(values)
    except ValueError as error:
        raise InputError("the columns of a map must all have the same length") from error
    if not is_numeric(array.dtype):
        raise InputError(f"a map holds real numbers of at most 64 bits, not {array.dtype}")
    if array.ndim not in (1, 2) or not array.size:
        raise InputError(f"a map has the shape [npix] or [columns, npix], not {list(array.shape)}")
    return array if array.ndim == 2 else array[None]
