"""The dimensions and coordinates of an output. The input's own stay on each axis that they still fit."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from fasthp.errors import InputError
from fasthp.io.cf.axes import Order, axis_values, degrees_per, latlon_grid, reduced_degrees, undone
from fasthp.io.cf.cells import INDEX_ATTRIBUTES, describes_healpix, grid_attributes
from fasthp.io.cf.record import Coordinate, Record, fingerprint
from fasthp.io.cf.variables import BOUNDS_KEYS, Attributes
from fasthp.io.source import Axis, MapInfo, Times
from fasthp.io.times import stated_times
from fasthp.sphere.grids import Curvilinear, Grid, Healpix, LatLon, Reduced, same_pixels

_LATITUDE = {"standard_name": "latitude", "units": "degrees_north"}
_LONGITUDE = {"standard_name": "longitude", "units": "degrees_east"}
_GRID_KEY = re.compile(
    r"grid|grid_mapping|grid_mapping_name|grid_name|grid_type|cell_measures|indexing_scheme|refinement_level"
    r"|(healpix|geospatial_l(at|on))_.*|GRIB_(N[xyij]?|pl|numberOfPoints|grid.*|[ij][A-Z].*|l(at|ong)itudeOf.*)"
)


@dataclass(frozen=True)
class OutputAxes:
    record: Record
    sizes: dict[str, int]  # of the dimensions of space
    order: Order | tuple[()] = ()  # from storage order to the output's
    cells: np.ndarray | None = None  # those that a partial HEALPix map lists
    step_places: tuple[int, ...] = (0,)  # along the time dimension
    variable_attributes: Attributes = field(default_factory=dict)

    def places(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray | slice]:
        """Return where pixels stand in the output, and which of them it has."""
        if self.cells is None:
            return pixels, slice(None)
        places = self._cell_order.take(np.searchsorted(self.cells, pixels, sorter=self._cell_order), mode="clip")
        present = self.cells[places] == pixels
        return places[present], present

    @cached_property
    def _cell_order(self) -> np.ndarray:
        assert self.cells is not None
        return np.argsort(self.cells)


def output_axes(info: MapInfo, listed_pixels: Callable[[], np.ndarray]) -> OutputAxes:
    record, places = _with_times(Record.from_json(info.dataset), info.times)
    grid = info.grid
    if isinstance(grid, Healpix):
        frame = _healpix_axes(record, grid, listed_pixels if info.partial else None)
    elif isinstance(grid, LatLon):
        frame = _latlon_axes(record, grid)
    elif isinstance(grid, Reduced | Curvilinear):
        frame = _native_axes(record, grid)
    else:
        lat, lon = (Coordinate(("point",), *pair) for pair in _degrees(grid.theta, grid.phi))
        frame = OutputAxes(_in_new_space(record, ("point",), {"lat": lat, "lon": lon}), {"point": grid.size})
    return replace(frame, record=_with_axes(frame.record, info.axes), step_places=places)


def in_user_order(info: MapInfo, values: np.ndarray) -> np.ndarray:
    """Return values [..., npix] on rows and columns as [..., rows, columns], with the input's axes and directions.

    On another grid than the input's, rows come first and run as the input's do, and columns run east. Values on a
    grid of another kind are returned as they are.
    """
    grid = info.grid
    if not isinstance(grid, LatLon | Curvilinear):
        return values
    values, record = values.reshape(*values.shape[:-1], *grid.shape), Record.from_json(info.dataset)
    if isinstance(grid, LatLon):
        values = values[..., *_output_order(record, grid)]
    swapped = _is_own(record, grid) and record.dims.index(record.space[0]) > record.dims.index(record.space[1])
    return np.ascontiguousarray(values.swapaxes(-1, -2) if swapped else values)


def _is_own(record: Record, grid: Grid) -> bool:
    """Whether `grid` is the input's latitudes and longitudes."""
    if isinstance(grid, Reduced | Curvilinear):
        if record.native is None or len(record.space) != len(grid.shape):
            return False
        outlined = isinstance(grid, Curvilinear) and grid.outline is not None  # a small model's copy of its input's
        return outlined or record.native[0] == fingerprint(grid)
    return "lat" in record.axes and same_pixels(_own_grid(record)[0], grid)


def _output_order(record: Record, grid: LatLon) -> Order:
    """Return what takes storage order to the input's. On another grid, only the rows run as the input's do."""
    rows, columns = undone(_own_grid(record)[1]) if "lat" in record.axes else (slice(None), slice(None))
    return rows, columns if _is_own(record, grid) else slice(None)


def _own_grid(record: Record) -> tuple[LatLon, Order]:
    axes = [record.coordinates[record.axes[axis]] for axis in ("lat", "lon")]
    lats, lons = (axis.values * np.float64(degrees_per(str(axis.attributes.get("units")))) for axis in axes)
    return latlon_grid(lats, lons)


def on_axes_of(info: MapInfo, like: MapInfo) -> MapInfo:
    """Return `info` so that a file gets the coordinates and the grid mapping of `like`, whose grid it has."""
    theirs, ours = Record.from_json(like.dataset), Record.from_json(info.dataset)
    if not _is_own(theirs, info.grid):
        return info
    mappings = {str(attributes.get("grid_mapping")) for attributes in theirs.variables.values()}
    mappings &= theirs.coordinates.keys()
    coordinates = {n: c for n, c in theirs.coordinates.items() if set(c.dims) & set(theirs.space) or n in mappings}
    coordinates = {name: c for name, c in coordinates.items() if not set(c.dims) & set(theirs.dims) - set(theirs.space)}
    record = _in_new_space(ours, tuple(dim for dim in theirs.dims if dim in theirs.space), coordinates)
    axes = record.axes | {axis: name for axis, name in theirs.axes.items() if axis != "time"}
    mapping = {"grid_mapping": min(mappings)} if mappings else {}
    variables = {own.name: record.variables.get(own.name, {}) | mapping for own in info.variables}
    record = replace(record, space=theirs.space, axes=axes, variables=variables, native=theirs.native)
    return replace(info, dataset=record.to_json())


def _degrees(theta: np.ndarray, phi: np.ndarray) -> list[tuple[np.ndarray, Attributes]]:
    return [(90 - np.degrees(theta), _LATITUDE), (np.degrees(phi), _LONGITUDE)]


def _latlon_axes(record: Record, grid: LatLon) -> OutputAxes:
    order = _output_order(record, grid)
    if not _is_own(record, grid):
        lat = Coordinate(("lat",), np.array(grid.lats)[order[0]], _LATITUDE | {"axis": "Y"})
        lon = Coordinate(("lon",), grid.west + grid.step * np.arange(grid.count), _LONGITUDE | {"axis": "X"})
        record = _in_new_space(record, ("lat", "lon"), {"lat": lat, "lon": lon})
    return OutputAxes(record, dict(zip(record.space, grid.shape, strict=True)), order)


def _native_axes(record: Record, grid: Reduced | Curvilinear) -> OutputAxes:
    lats, lons = reduced_degrees(grid) if isinstance(grid, Reduced) else (grid.lats, grid.lons)
    if not _is_own(record, grid):
        space = ("point",) if isinstance(grid, Reduced) else ("y", "x")
        plain = {"lat": Coordinate(space, lats, _LATITUDE), "lon": Coordinate(space, lons, _LONGITUDE)}
        return OutputAxes(_in_new_space(record, space, plain), dict(zip(space, grid.shape, strict=True)))
    if isinstance(grid, Reduced) and record.native and record.native[1] > 0:
        lons = np.where(lons > record.native[1] + grid.full.step / 4, lons - 360, lons)
    coordinates = dict(record.coordinates)
    for axis, values in ("lats", lats), ("lons", lons):
        if (name := record.axes.get(axis)) is not None:
            own = coordinates[name]
            values = values.transpose([record.space.index(dim) for dim in own.dims])
            coordinates[name] = replace(own, values=values.astype(np.result_type(np.float32, own.values.dtype)))
    return OutputAxes(replace(record, coordinates=coordinates), dict(zip(record.space, grid.shape, strict=True)))


def _healpix_axes(record: Record, grid: Healpix, listed_pixels: Callable[[], np.ndarray] | None) -> OutputAxes:
    if record.healpix != (grid.nside, grid.nest) or len(record.space) != 1:
        record = _in_new_space(record, ("cell",), {})
    cells = None
    if listed_pixels is not None:
        own = record.coordinates[record.axes["index"]].values if "index" in record.axes else ()
        cells = np.asarray(own) if len(own) else listed_pixels()
    count = grid.size if cells is None else len(cells)
    coordinates = dict(record.coordinates)
    crs, for_xdggs = grid_attributes(grid)
    holders = (record.attributes, *record.variables.values(), *(c.attributes for c in coordinates.values()))
    stated = any(describes_healpix(held) and held.keys() & {"indexing_scheme", "healpix_order"} for held in holders)
    unlisted = np.empty(0, np.int64)
    if not stated:
        coordinates["crs"] = Coordinate((), np.zeros((), np.int8), crs)
        coordinates |= {"cell_ids": Coordinate(record.space, unlisted, for_xdggs)} if for_xdggs else {}
    if "index" not in record.axes and (cells is not None or not stated):
        coordinates[record.space[0]] = Coordinate(record.space, unlisted, INDEX_ATTRIBUTES)
    for name, index in coordinates.items():
        if index.dims == record.space and len(index.values) != count:
            values = np.arange(count, dtype=index.values.dtype) if cells is None else cells.astype(index.values.dtype)
            coordinates[name] = replace(index, values=values)
    record = replace(record, coordinates=coordinates)
    return OutputAxes(
        record, {record.space[0]: count}, (), cells, variable_attributes={} if stated else {"grid_mapping": "crs"}
    )


def _in_new_space(record: Record, space: tuple[str, ...], coordinates: dict[str, Coordinate]) -> Record:
    """Replace all that describes the input's grid."""
    mappings = [
        n
        for n, c in record.coordinates.items()
        if describes_healpix(c.attributes) or c.attributes.keys() & {"grid_mapping_name", "crs_wkt"}
    ]
    record = _without(record, {*record.space, *space, *coordinates, *mappings})
    return replace(
        record,
        dims=(*record.dims, *space),
        space=space,
        healpix=None,
        native=None,
        coordinates=record.coordinates | coordinates,
        variables={name: _off_grid(attributes) for name, attributes in record.variables.items()},
        attributes=_off_grid(record.attributes),
    )


def _off_grid(attributes: Attributes) -> Attributes:
    return {key: value for key, value in attributes.items() if not _GRID_KEY.fullmatch(key)}


def _without(record: Record, names: Collection[str | None]) -> Record:
    """Drop these dimensions and coordinates, and the coordinates along them."""
    coordinates = {n: c for n, c in record.coordinates.items() if not {n, *c.dims} & set(names)}
    return replace(
        record,
        dims=tuple(dim for dim in record.dims if dim not in names),
        axes={axis: name for axis, name in record.axes.items() if name in coordinates},
        time=None if record.time in names else record.time,
        coordinates=coordinates,
    )


def _with_axes(record: Record, axes: Sequence[Axis]) -> Record:
    """Return the record on these axes, and without those of the input's that are gone."""
    sizes = {dim: n for c in record.coordinates.values() for dim, n in zip(c.dims, c.values.shape, strict=True)}
    kept = (*record.space, record.time, *(axis.name for axis in axes))
    record = _without(record, [dim for dim in record.dims if dim not in kept and sizes.get(dim, 1) > 1])
    for axis in axes:
        dim, own = axis.name, record.coordinates.get(axis.name)
        if dim in (*record.space, record.time):
            raise InputError(f"an axis cannot be named {dim!r}, as a dimension of the output is: give it another name")
        labels = own.values if own is not None and own.dims == (dim,) else np.arange(sizes.get(dim, len(axis.values)))
        place_of = {value: place for place, value in enumerate(axis_values(labels))}
        if dim in record.dims and place_of.keys() >= set(axis.values):
            record = _taken(record, dim, [place_of[value] for value in axis.values])
            continue
        stale = (*BOUNDS_KEYS, "actual_range", "formula_terms")
        attributes = {key: value for key, value in (own.attributes if own else {}).items() if key not in stale}
        values = np.array(axis.values, object if isinstance(axis.values[0], str) else np.float64)
        coordinate = Coordinate((dim,), values, attributes | ({"units": axis.unit} if axis.unit else {}))
        dims = list(record.dims)
        if dim not in dims:
            dims.insert(min(map(dims.index, record.space)), dim)
        record = _without(record, [dim])
        record = replace(record, dims=tuple(dims), coordinates=record.coordinates | {dim: coordinate})
    return record


def _taken(record: Record, dim: str, places: Sequence[int]) -> Record:
    coordinates = {
        name: replace(c, values=c.values.take(places, c.dims.index(dim))) if dim in c.dims else c
        for name, c in record.coordinates.items()
    }
    return replace(record, coordinates=coordinates)


def _with_times(record: Record, times: Times | None) -> tuple[Record, tuple[int, ...]]:
    """Return the record on these times, and the place of each along the time dimension."""
    if times is None:
        return _without(record, {record.time}), (0,)
    own = record.coordinates[record.axes["time"]] if "time" in record.axes else None
    if own is None or record.time is None:
        return _with_new_times(record, times), tuple(range(len(times.values)))
    values, units = own.values.astype(np.float64).ravel().tolist(), str(own.attributes.get("units", "")).strip()
    if units != times.units:
        stated = stated_times(values, units, str(own.attributes.get("calendar", "")))
        values, units = list(stated.values), stated.units
    place_of = {value: place for place, value in enumerate(values)}
    if units != times.units or not place_of.keys() >= set(times.values):
        return _with_new_times(record, times), tuple(range(len(times.values)))
    kept, places = np.unique([place_of[value] for value in times.values], return_inverse=True)
    return _taken(record, record.time, kept.tolist()), tuple(places.tolist())


def _with_new_times(record: Record, times: Times) -> Record:
    dim = record.time if record.time is not None and record.axes.get("time") == record.time else "time"
    own = record.coordinates[dim].attributes if dim == record.time and dim in record.coordinates else {}
    attributes = {
        key: value for key, value in own.items() if key not in (*BOUNDS_KEYS, "units", "calendar", "actual_range")
    }
    attributes |= {"units": times.units} if times.units else {}
    attributes |= {"standard_name": "time", "calendar": times.calendar} if " since " in times.units else {}
    rest = _without(record, {record.time, dim})
    dims = [dim if name == record.time else name for name in record.dims if name in (*rest.dims, record.time)]
    return replace(
        rest,
        dims=tuple(dims if dim in dims else (dim, *dims)),
        time=dim,
        coordinates=rest.coordinates | {dim: Coordinate((dim,), np.array(times.values, np.float64), attributes)},
    )
