"""Grids and long lists of numbers as JSON, in short forms: a list can outweigh a model. See docs/formats.md."""

import base64
import math
import zlib
from collections.abc import Sequence
from functools import lru_cache
from itertools import product, takewhile
from typing import Any

import numpy as np

from fasthp.errors import require_choice, require_integer
from fasthp.sphere.gaussian import MAX_RINGS, gaussian_rings, is_gaussian
from fasthp.sphere.grids import MAX_NODES, MAX_SIDE, Curvilinear, LatLon, Reduced, same_pixels
from fasthp.sphere.mesh import PAD

MAX_LENGTH = 1_000_000
MOST_DIFFERENCES = 6  # along one axis
TRIAL_SIDE = 96  # of the patch on which their number is chosen


def evenly_spaced(first: float, last: float, count: int) -> np.ndarray:
    """As `linspace`, by a formula that stored files can rely on."""
    values = first + np.arange(count) * ((last - first) / (count - 1))
    values[-1] = last
    return values


def shortened(values: Sequence[float]) -> Any:
    """Return evenly spaced numbers as their ends and their count, and others as a list."""
    even = len(values) > 2 and np.array_equal(values, evenly_spaced(values[0], values[-1], len(values)))
    return {"first": values[0], "last": values[-1], "count": len(values)} if even else list(values)


def shortened_rings(lats: tuple[float, ...]) -> Any:
    """As `shortened`, with Gaussian latitudes as their count."""
    return {"gaussian": len(lats)} if is_gaussian(lats, 0) else shortened(lats)


def lengthened(values: Any) -> tuple[float, ...]:
    """Undo either."""
    if not isinstance(values, dict):
        return tuple(map(float, values))
    if "gaussian" in values:
        require_integer("the number of rings", values["gaussian"], 2, MAX_RINGS)
        return gaussian_rings(values["gaussian"])[0]
    require_integer("the length of an axis", values["count"], 2, MAX_LENGTH)
    with np.errstate(all="ignore"):
        return tuple(evenly_spaced(float(values["first"]), float(values["last"]), values["count"]).tolist())


def packed(array: np.ndarray) -> dict[str, Any]:
    """Return a smooth [rows, columns] of 4- or 8-byte numbers, bit for bit, as deflated differences."""
    bits = _in_order(np.ascontiguousarray(array).view(f"i{array.itemsize}"))
    patch = bits[*(slice(max(side - TRIAL_SIDE, 0) // 2, (side + TRIAL_SIDE) // 2) for side in bits.shape)]
    orders = min(product(range(MOST_DIFFERENCES + 1), repeat=2), key=lambda orders: _cost(patch, orders))
    planes = np.moveaxis(_differences(bits, orders)[..., None].view(np.uint8), -1, 0)
    data = base64.b64encode(zlib.compress(planes.tobytes())).decode()
    return {"dtype": array.dtype.name, "shape": list(array.shape), "orders": list(orders), "data": data}


def unpacked(dtype: str, shape: Sequence[int], orders: Sequence[int], data: str) -> np.ndarray:
    require_choice("type of coordinates", dtype, ("int32", "float32", "float64"))
    rows, columns = shape
    for side in rows, columns:
        require_integer("a side of the grid", side, 1, MAX_SIDE)
    require_integer("the size of the grid", rows * columns, 1, MAX_NODES)
    size = np.dtype(dtype).itemsize
    try:
        planes = zlib.decompressobj().decompress(base64.b64decode(data), size * math.prod(shape))
    except zlib.error as error:
        raise ValueError(error) from None
    folded = np.frombuffer(planes, np.uint8).reshape(size, -1).T.copy().view(f"u{size}").reshape(shape)
    bits = ((folded >> 1) ^ -(folded & 1)).view(f"i{size}")
    for axis, order in zip((0, 1), orders, strict=True):
        require_integer("the order of differences", order, 0, MOST_DIFFERENCES)
        for _ in range(order):
            bits = bits.cumsum(axis, dtype=bits.dtype)
    return _in_order(bits).view(dtype)


def packed_counts(counts: Sequence[int]) -> dict[str, Any]:
    return packed(np.array([counts], np.int32))


def unpacked_counts(record: dict[str, Any]) -> tuple[int, ...]:
    return tuple(map(int, unpacked(**record).ravel()))


def _in_order(bits: np.ndarray) -> np.ndarray:
    """Make the bits of negative floats rise as the floats do. It is its own inverse."""
    return np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _differences(bits: np.ndarray, orders: Sequence[int]) -> np.ndarray:
    """They wrap round, and have their sign in the lowest bit."""
    for axis, order in enumerate(orders):
        for _ in range(order):
            bits = np.diff(bits, axis=axis, prepend=bits.dtype.type(0))
    return ((bits << 1) ^ (bits >> 8 * bits.itemsize - 1)).view(f"u{bits.itemsize}")


def _cost(bits: np.ndarray, orders: Sequence[int]) -> float:
    settled = tuple(slice(min(MOST_DIFFERENCES, side // 2), None) for side in bits.shape)
    return float(np.log2(_differences(bits, orders)[settled] + 1.0).sum())


def grid_to_json(grid: LatLon | Reduced | Curvilinear) -> dict[str, Any]:
    """Return one entry, whose name is the grid's kind."""
    if isinstance(grid, LatLon):
        name, record = (
            "latlon",
            {"lats": shortened(grid.lats), "west": grid.west, "step": grid.step, "count": grid.count},
        )
    elif isinstance(grid, Reduced):
        name, record = "reduced", {"lats": shortened_rings(grid.lats), "counts": packed_counts(grid.counts)}
    else:
        name, record = ("outline", grid.outline) if grid.outline else ("curvilinear", _packed_nodes(grid))
    return {name: record | {"means": grid.means}}


@lru_cache(maxsize=2)
def _packed_nodes(grid: Curvilinear) -> dict[str, Any]:
    return {"lats": packed(grid.lats), "lons": packed(grid.lons)}


def _latlon(lats: Any, west: float, step: float, count: int, means: bool) -> LatLon:
    return LatLon(lengthened(lats), float(west), float(step), int(count), bool(means))


def _reduced(lats: Any, counts: dict[str, Any], means: bool) -> Reduced:
    return Reduced(lengthened(lats), unpacked_counts(counts), bool(means))


def _curvilinear(lats: dict[str, Any], lons: dict[str, Any], means: bool) -> Curvilinear:
    return Curvilinear(unpacked(**lats), unpacked(**lons), bool(means))


def outlined(grid: Curvilinear) -> Curvilinear:
    """Return a grid with the same pixels that a spline through a few of its nodes gives, or failing that `grid`."""
    nodes = grid.mesh.nodes[PAD:-PAD, PAD:-PAD]
    placed, west = packed(grid.mesh.placed.astype(np.int32)), -180 * bool((grid.lons < 0).any())
    for count in takewhile(lambda count: 8 * count**2 < grid.size, (6, 9, 13, 19, 28, 42, 64, 96, 144)):
        knots = nodes[np.ix_(*(_knots(side, min(side, count)) for side in grid.shape))].astype(np.float32)
        vectors = [packed(part) for part in np.moveaxis(knots, -1, 0)]
        if same_pixels(grid, short := _outline(vectors, grid.lats.dtype.name, placed, west, grid.means)):
            return short
    return grid


def _knots(side: int, count: int) -> np.ndarray:
    return np.arange(count) * (side - 1) // (count - 1)


def _outline(vectors: Any, dtype: Any, placed: Any, west: Any, means: bool) -> Curvilinear:
    from scipy.interpolate import make_interp_spline

    require_choice("type of coordinates", dtype, ("float32", "float64"))
    nodes, known = np.stack([unpacked(**part) for part in vectors]), unpacked(**placed) > 0
    for axis, side in enumerate(known.shape, 1):
        count = nodes.shape[axis]
        nodes = make_interp_spline(_knots(side, count), nodes, min(5, count - 1), axis=axis)(np.arange(side))
    x, y, z = np.where(known, nodes, np.nan)
    lats, lons = np.degrees(np.arctan2(z, np.hypot(x, y))), (np.degrees(np.arctan2(y, x)) - west) % 360 + west
    record = {"vectors": vectors, "dtype": dtype, "placed": placed, "west": west}
    return Curvilinear(lats.astype(dtype), lons.astype(dtype), bool(means), record)


def grid_from_json(record: dict[str, Any]) -> LatLon | Reduced | Curvilinear:
    """Return the grid of the entry that `grid_to_json` made."""
    parsers: dict[str, Any] = {"latlon": _latlon, "reduced": _reduced, "curvilinear": _curvilinear, "outline": _outline}
    (name,) = parsers.keys() & record.keys()
    return parsers[name](**record[name])
