"""What `MapInfo.dataset` holds: an input's dimensions, coordinates and attributes, as compact JSON."""

import base64
import json
import math
import zlib
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from fasthp.errors import InputError
from fasthp.io.cf.variables import Attributes
from fasthp.io.source import is_numeric
from fasthp.sphere.grids import Curvilinear, Reduced

MAX_COORDINATE_SIZE = 1 << 22
CARDS_KEY = "fits_cards"  # the global attribute with a map's FITS cards, as JSON
NAME_KEY = "fasthp_name"  # the attribute with a column's name, where a variable cannot have that


@dataclass(frozen=True)
class Coordinate:
    dims: tuple[str, ...]
    values: np.ndarray
    attributes: Attributes = field(default_factory=dict)


@dataclass(frozen=True)
class Record:
    dims: tuple[str, ...] = ()  # of the maps, in the input's order
    space: tuple[str, ...] = ()  # those of latitude and longitude, or of cells or points
    # The coordinates that are "lat", "lon", "index" and "time", and the "lats" and "lons" whose values the grid holds.
    axes: dict[str, str] = field(default_factory=dict)
    time: str | None = None  # the dimension of a series
    healpix: tuple[int, bool] | None = None  # Nside, and whether it is NESTED
    coordinates: dict[str, Coordinate] = field(default_factory=dict)  # a full sky's cell index has no values
    variables: dict[str, Attributes] = field(default_factory=dict)  # by column
    lacks: dict[str, list[str]] = field(default_factory=dict)  # by column, the dimensions that only others have
    attributes: Attributes = field(default_factory=dict)
    ranges: dict[str, list[float | None]] = field(default_factory=dict)  # by column, the declared limits, unpacked
    native: tuple[int, float] | None = None  # a grid's `fingerprint`, and where a reduced one's longitudes end

    def to_json(self) -> dict[str, Any]:
        coordinates = {
            name: {"dims": list(c.dims), "values": _pack(c.values), "attributes": _pack_attributes(c.attributes)}
            for name, c in self.coordinates.items()
        }
        return {
            "dims": list(self.dims),
            "space": list(self.space),
            "axes": self.axes,
            "time": self.time,
            "healpix": self.healpix and list(self.healpix),
            "coordinates": coordinates,
            "variables": {name: _pack_attributes(attributes) for name, attributes in self.variables.items()},
            "lacks": self.lacks,
            "attributes": _pack_attributes(self.attributes),
        } | {key: value for key, value in (("ranges", self.ranges), ("native", list(self.native or ()))) if value}

    @classmethod
    def from_json(cls, dataset: dict[str, Any]) -> Self:
        if not dataset:
            return cls()
        try:
            record = cls(
                tuple(map(str, dataset["dims"])),
                tuple(map(str, dataset["space"])),
                {axis: str(name) for axis, name in dataset["axes"].items()},
                dataset["time"],
                dataset["healpix"] and (int(dataset["healpix"][0]), bool(dataset["healpix"][1])),
                {name: _unpack_coordinate(**entry) for name, entry in dataset["coordinates"].items()},
                {name: _unpack_attributes(attributes) for name, attributes in dataset["variables"].items()},
                {name: list(dims) for name, dims in dataset["lacks"].items()},
                _unpack_attributes(dataset["attributes"]),
                {name: _unpack_range(*limits) for name, limits in dataset.get("ranges", {}).items()},
                (int(dataset["native"][0]), float(dataset["native"][1])) if "native" in dataset else None,
            )
            record._check()
        except (ArithmeticError, AttributeError, LookupError, SyntaxError, TypeError, ValueError, zlib.error) as error:
            raise InputError(f"the map's coordinates are malformed ({type(error).__name__}: {error})") from error
        return record

    def _check(self) -> None:
        sizes: dict[str, int] = {}
        held = [self.axes.get(axis) for axis in ("lats", "lons")]
        for coordinate in (coordinate for name, coordinate in self.coordinates.items() if name not in held):
            for dim, size in zip(coordinate.dims, coordinate.values.shape, strict=True):
                if sizes.setdefault(dim, size) != size or not (size or (self.healpix and dim in self.space)):
                    raise ValueError(f"the length of {dim} is impossible")
        lists = (self.dims, self.space, *(coordinate.dims for coordinate in self.coordinates.values()))
        distinct = all(len(set(dims)) == len(dims) for dims in lists)
        named = {*self.space, self.time} - {None} <= set(self.dims) and self.time not in self.space
        paired = ("lat" in self.axes) == ("lon" in self.axes) and not (self.healpix and "lat" in self.axes)
        if not (distinct and named and paired and all(map(self._is_in_place, self.axes))):
            raise ValueError("its axes and dimensions disagree")

    def _is_in_place(self, axis: str) -> bool:
        coordinate = self.coordinates[self.axes[axis]]
        if axis in ("lats", "lons"):
            return is_numeric(coordinate.values.dtype) and set(coordinate.dims) == set(self.space)
        dims = tuple(dim for dim, size in zip(coordinate.dims, coordinate.values.shape, strict=True) if size != 1)
        expected = {"lat": self.space[:1], "lon": self.space[1:], "index": self.space, "time": (self.time,)}[axis]
        return is_numeric(coordinate.values.dtype) and expected == (dims if axis == "time" else coordinate.dims)


def fingerprint(grid: Reduced | Curvilinear) -> int:
    """Return a number that tells the input's own grid from any other that an output may be on."""
    arrays = (grid.lats, grid.lons) if isinstance(grid, Curvilinear) else (np.array(grid.counts, "<i8"),)
    return zlib.crc32(b"".join(array.tobytes() for array in arrays))


def _unpack_coordinate(dims: list[str], values: dict[str, Any], attributes: Attributes) -> Coordinate:
    array = _unpack(**values)
    if array.ndim != len(dims):
        raise ValueError("a coordinate has the wrong shape")
    return Coordinate(tuple(map(str, dims)), array, _unpack_attributes(attributes))


def _unpack_range(low: float | None, high: float | None) -> list[float | None]:
    return [None if limit is None else float(limit) for limit in (low, high)]


def _pack(values: np.ndarray) -> dict[str, Any]:
    """Store an array exactly. The second differences of an even axis's bits are near zero, and so deflate well."""
    if not is_numeric(values.dtype):
        return {"dtype": "str", "shape": list(values.shape), "data": values.ravel().tolist()}
    size = values.dtype.itemsize
    bits = values.astype(values.dtype.newbyteorder("<")).ravel(order="F").view(f"<u{size}")
    differences = np.diff(np.concatenate([np.zeros(2, bits.dtype), bits]), 2).astype(bits.dtype)
    data = zlib.compress(differences.view(np.uint8).reshape(-1, size).tobytes(order="F"))
    return {"dtype": values.dtype.name, "shape": list(values.shape), "data": base64.b64encode(data).decode()}


def _unpack(dtype: str, shape: list[int], data: Any) -> np.ndarray:
    if dtype == "str":
        return np.array([str(text) for text in data], object).reshape(shape)
    size, count = np.dtype(dtype).itemsize, math.prod(shape)
    if not (is_numeric(np.dtype(dtype)) and 0 <= count <= MAX_COORDINATE_SIZE):
        raise ValueError("an array has an impossible type or size")
    planes = np.frombuffer(zlib.decompressobj().decompress(base64.b64decode(data), size * count + 1), np.uint8)
    differences = np.ascontiguousarray(planes.reshape(size, count).T).view(f"<u{size}").ravel()
    bits = differences.cumsum(dtype=f"u{size}").cumsum(dtype=f"u{size}")
    return bits.view(dtype).reshape(shape, order="F")


def _pack_attributes(attributes: Attributes) -> Attributes:
    return {key: _pack_attribute(value) for key, value in attributes.items()}


def _pack_attribute(value: Any) -> Any:
    """Keep the types that JSON lacks: NetCDF's narrow numbers and arrays, NaN and infinities."""
    if isinstance(value, np.ndarray | np.number | float) and is_numeric(np.asarray(value).dtype):
        array = np.asarray(value)
        plain = not array.ndim and array.dtype in (np.int64, np.float64) and np.isfinite(array)
        return array.item() if plain else _pack(array)
    if isinstance(value, str | int):
        return value if isinstance(value, int) else str(value)
    return {"json": json.dumps(value, default=as_json, skipkeys=True)}


def _unpack_attributes(attributes: Attributes) -> Attributes:
    return {key: _unpack_attribute(value) for key, value in attributes.items()}


def _unpack_attribute(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return json.loads(value["json"]) if "json" in value else _unpack(**value)[()]


def as_json(value: Any) -> Any:
    """Return the nearest thing that JSON can hold, for `json.dumps(default=...)`."""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)
