"""Maps among the variables of an xarray Dataset of stored numbers, be it from NetCDF, Zarr, GRIB or the user."""

import json
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

import numpy as np

from fasthp.errors import InputError
from fasthp.io.cf import winds
from fasthp.io.cf.axes import degrees_per
from fasthp.io.cf.cells import Cells, describes_healpix, is_index
from fasthp.io.cf.record import CARDS_KEY, MAX_COORDINATE_SIZE, NAME_KEY, Coordinate, Record, fingerprint
from fasthp.io.cf.selection import Selection, list_values, select
from fasthp.io.cf.space import Places, Space, holds_means, is_axis
from fasthp.io.cf.step_tables import Arrangement, StepReader, StepTable
from fasthp.io.cf.variables import (
    BOUNDS_KEYS,
    VALID_KEYS,
    Array,
    Attributes,
    Dataset,
    Picks,
    along,
    exact_values,
    floats,
    map_coding,
    sizes,
    text,
)
from fasthp.io.source import Axis, Cards, Column, MapInfo, Series, Source, along_axes, check_columns, is_numeric
from fasthp.io.table import Choices, StoredMap, TableMap, list_columns, nside_of
from fasthp.sphere.grids import Curvilinear, Grid, Healpix, LatLon, Reduced

_PACKING_KEYS = {"scale_factor", "add_offset", "missing_value", "dtype", "least_significant_digit"}
_RANGE_KEYS = {*VALID_KEYS, "actual_range", "unpacked_valid_range", "vmin", "vmax"}
_LINK_KEYS = {"coordinates", "ancillary_variables", CARDS_KEY, NAME_KEY}

OpenStep = Callable[[int], Source]


class DatasetMap(StoredMap):
    def __init__(self, dataset: Dataset, kind: str) -> None:
        self._dataset, self.kind = dataset, kind
        variables = [dataset[name] for name in dataset.variables]
        self._places = Places(dataset, variables)
        self._cells = cache(partial(Cells, dataset, variables))  # by the name of a grid mapping
        described = [v.name in dataset.coords or v.name in self._places or is_index(v) for v in variables]
        values = [v for v, is_place in zip(variables, described, strict=True) if not is_place and is_numeric(v.dtype)]
        spaces = {v.name: (self._cell_space(v), self._places.space(v), self._cells_of(v).stated) for v in values}
        # Beside maps on latitudes and longitudes, a list of 12 or 48 numbers is no sky.
        found = {name: (cells if stated else None) or located for name, (cells, located, stated) in spaces.items()}
        found = found if any(found.values()) else {name: cells for name, (cells, _, _) in spaces.items()}
        self._spaces = {name: space for name, space in found.items() if space}
        self._maps = [variable for variable in values if variable.name in self._spaces]
        if not self._maps:
            raise InputError(
                "there is no HEALPix map here, and no variable with latitudes and longitudes (known by their names,"
                f" or by the units degrees_north and degrees_east); found: {', '.join(map(str, dataset.variables))}"
            )

    def names(self) -> list[str]:
        return [_name(variable) for variable in self._maps]

    def parts(self) -> list[list[str]]:
        parts: dict[tuple[object, ...], list[str]] = {}
        for variable in sorted(self._maps, key=lambda v: (bool(self._spaces[v.name].refusal), -v.ndim)):
            parts.setdefault((variable.dims, self._spaces[variable.name].lat), []).append(_name(variable))
        return list(parts.values())

    def extra_dimensions(self, name: str) -> list[str]:
        variable = self._maps[self.names().index(name)]
        others = {dim: size for dim, size in sizes(variable).items() if dim not in self._spaces[variable.name].sizes}
        picks = select(self._dataset, others, Choices(first_of_each=True)).picks
        return [f"{dim}: {list_values(self._dataset, dim)}" for dim in picks]

    def open(self, choices: Choices) -> Source:
        chosen, space = self._choose(choices)
        dims = _all_sizes(chosen)
        selection = select(self._dataset, {dim: n for dim, n in dims.items() if dim not in space.sizes}, choices)
        time, axes = selection.time, selection.axes
        how = Arrangement(space.sizes, selection.picks, time.dim if time else None, tuple(a.name for a in axes))
        columns = _columns(chosen, axes)
        grid, how, pixels = self._locate(chosen, space, how, choices)
        vectors = self._vectors(chosen, space) if isinstance(grid, Curvilinear) else []
        turned = {variable.name: variable for vector in vectors for variable in vector}
        described = [winds.turned_attributes(v) if v.name in turned else v for v in chosen]
        record = self._record(described, tuple(dims), space, grid, selection)
        listed = isinstance(grid, Healpix) and space.size < grid.size
        info = MapInfo(grid, columns, listed, self._cards(), None, record.to_json(), axes)
        if vectors:
            info = winds.as_floats(info, [_name(variable) for variable in turned.values()])
            open_step = self._turned_steps(info, chosen, vectors, how)
        else:
            open_step = _steps(info, chosen, how, pixels)
        source = open_step(0)
        if time is not None:
            first = source
            source = Series(replace(info, times=time.times), first.tiles, lambda n: open_step(int(time.places[n])))
            source.held_bytes = first.held_bytes
        if names := [_name(v) for v in chosen if v.name in turned]:
            source.notes += (f"{', '.join(names)}: turned from the grid's axes to east and north",)
        if names := [_name(v) for v in described if isinstance(grid, Curvilinear) and winds.component(v) is not None]:
            source.notes += (f"{', '.join(names)}: along the grid's axes, as the other component is not on this grid",)
        return source

    def _cells_of(self, variable: Array) -> Cells:
        return self._cells(text(variable, "grid_mapping"))

    def _cell_space(self, variable: Array) -> Space | None:
        dims = [dim for dim in self._cells_of(variable).dimensions(variable) if not is_axis(self._dataset, dim, "T")]
        return Space({dims[-1]: variable.sizes[dims[-1]]}) if dims else None

    def _choose(self, choices: Choices) -> tuple[list[Array], Space]:
        if choices.multiorder_nside is not None:
            raise InputError("an Nside can be chosen only for a multi-order FITS file")
        names = self.names()
        if len(names) > 1 and not (self.first_is_default or choices.fields or choices.all_fields):
            raise InputError(f"there are several variables: choose with --field from {list_columns(names)}")
        chosen = [self._maps[place] for place in choices.columns(names)]
        space, *others = spaces = [self._spaces[variable.name] for variable in chosen]
        if refusals := [each.refusal for each in spaces if each.refusal]:
            raise InputError(refusals[0])
        if any(other != space for other in others):
            parts = "; ".join(", ".join(part) for part in self.parts())
            raise InputError(f"the variables differ in their grids: choose with --field from one of {parts}")
        # Points with no description are HEALPix cells if the user gives them an ordering.
        ordered = choices.ordering and len(space.sizes) == 1 and nside_of(space.size)
        return chosen, (ordered and self._cell_space(chosen[0])) or space

    def _locate(
        self, chosen: Sequence[Array], space: Space, how: Arrangement, choices: Choices
    ) -> tuple[Grid, Arrangement, np.ndarray | None]:
        """Return the grid, how values come into its order, and the pixels of a HEALPix map that lists them."""
        if space.lat is None:
            (dim,) = space.sizes
            located = [cells.locate(dim, choices) for cells in dict.fromkeys(map(self._cells_of, chosen))]
            if len({grid for grid, _ in located}) > 1:
                raise InputError("the variables differ in their HEALPix grids: choose those of one with --field")
            return located[0][0], how, located[0][1]
        if choices.ordering and not choices.lenient:
            raise InputError("only a HEALPix map has an ordering: leave out --ordering")
        for variable in chosen if space.crossed else ():
            if "1" in (text(variable, "GRIB_iScansNegatively"), text(variable, "GRIB_jPointsAreConsecutive")):
                raise InputError(f"cfgrib misplaces {variable.name}, for its scanning mode: give the GRIB file itself")
        grid, order, kept = self._places.locate(space, how.picks, means=all(holds_means(v, space) for v in chosen))
        return grid, replace(how, order=order, kept=kept), None

    def _vectors(self, chosen: Sequence[Array], space: Space) -> list[tuple[Array, Array]]:
        return winds.find_vectors(chosen, [v for v in self._maps if self._spaces[v.name] == space])

    def _turned_steps(
        self, info: MapInfo, chosen: Sequence[Array], vectors: Sequence[tuple[Array, Array]], how: Arrangement
    ) -> OpenStep:
        assert isinstance(info.grid, Curvilinear)
        variables = list({v.name: v for v in (*chosen, *(each for vector in vectors for each in vector))}.values())
        whole = replace(info, columns=_columns(variables, info.axes))
        places = {v.name: own.columns for v, own in zip(variables, whole.variables, strict=True)}
        pairs = [(places[x.name], places[y.name]) for x, y in vectors]
        x = along(self._dataset, list(how.space)[1])
        falls = text(vectors[0][0], "GRIB_iScansNegatively") == "1" or (x is not None and np.diff(floats(x))[0] < 0)
        bearings, open_step = winds.x_bearings(info.grid) + math.pi * falls, _steps(whole, variables, how, None)
        return lambda place: winds.Turned(open_step(place), info, pairs, bearings)

    def _cards(self) -> Cards:
        with suppress(AttributeError, ValueError):
            cards = json.loads(str(self._dataset.attrs.get(CARDS_KEY, "{}")))
            return {key: value for key, value in cards.items() if isinstance(value, str | int | float)}
        return {}

    def _record(
        self, chosen: Sequence[Array], dims: tuple[str, ...], space: Space, grid: Grid, selection: Selection
    ) -> Record:
        time, coordinates = selection.time, self._coordinates(chosen, dims, space, selection.picks)
        names = {} if time is None else {"time": time.coordinate}
        if time and not (time.coordinate in coordinates and is_numeric(coordinates[time.coordinate].values.dtype)):
            coordinates |= {f"{time.dim}_label": coordinates[time.dim]} if time.dim in coordinates else {}
            coordinates[time.dim] = Coordinate((time.dim,), np.arange(len(time.places)))
        native = None
        if isinstance(grid, Healpix):
            listed = slice(None) if space.size < grid.size and space.size <= MAX_COORDINATE_SIZE else slice(0)
            for index in self._cells_of(chosen[0]).indexes(*space.sizes):
                names.setdefault("index", str(index.name))
                coordinates[str(index.name)] = _coordinate(index, dict.fromkeys(space.sizes, listed))
        elif isinstance(grid, LatLon):
            names |= {"lat": str(space.lat), "lon": str(space.lon)}
            coordinates |= {
                name: _place(self._dataset[name], space, selection.picks) for name in (names["lat"], names["lon"])
            }
        elif isinstance(grid, Reduced | Curvilinear):
            first = dict.fromkeys(set(dims) - space.sizes.keys(), slice(0, 1))
            east = float(floats(self._dataset[space.lon], first).max()) if isinstance(grid, Reduced) else 0.0
            native = fingerprint(grid), east * degrees_per(text(self._dataset[space.lon], "units"))
            for axis, name, unit in ("lats", space.lat, "degrees_north"), ("lons", space.lon, "degrees_east"):
                if space.mapping is None:  # the grid holds its values
                    own = _place(self._dataset[name], space, dict.fromkeys(space.sizes, slice(0)))
                    converted = {"units": unit} if degrees_per(str(own.attributes.get("units"))) != 1 else {}
                    names[axis], coordinates[str(name)] = str(name), replace(own, attributes=own.attributes | converted)
        return Record(
            dims,
            tuple(space.sizes),
            names,
            time.dim if time else None,
            (grid.nside, grid.nest) if isinstance(grid, Healpix) else None,
            coordinates,
            {_name(v): _lasting(v, _PACKING_KEYS | _RANGE_KEYS | {"units"}) for v in chosen},
            {_name(v): lacked for v in chosen if (lacked := [dim for dim in dims if dim not in v.dims])},
            _lasting(self._dataset, set()),
            {_name(v): limits for v in chosen if (limits := _declared_range(v)) != [None, None]},
            native,
        )

    def _coordinates(
        self, chosen: Sequence[Array], dims: Sequence[str], space: Space, picks: Picks
    ) -> dict[str, Coordinate]:
        """Return the coordinates of the chosen variables, with their bounds, less those as large as a map."""
        dataset, variables = self._dataset, self._dataset.variables
        kept = {name for name in dataset.coords if set(variables[name].dims) <= set(dims)} | {space.lat, space.lon}
        kept |= {text(variable, "grid_mapping") for variable in chosen}
        kept |= {name for name, v in variables.items() if describes_healpix(v.attrs) and v.size == 1}
        kept |= {text(dataset[name], key) for name in kept & variables.keys() for key in BOUNDS_KEYS}
        return {
            str(name): _coordinate(dataset[name], picks, whole=set(variable.dims) <= space.sizes.keys())
            for name, variable in variables.items()
            if name in kept
            and not space.sizes.keys() <= set(variable.dims)
            and math.prod(n for dim, n in variable.sizes.items() if dim not in picks) <= MAX_COORDINATE_SIZE
        }


def _steps(info: MapInfo, variables: Sequence[Array], how: Arrangement, pixels: np.ndarray | None) -> OpenStep:
    readers = [StepReader(variable, how, len(variables)) for variable in variables]
    codings = [reader.coding for reader, own in zip(readers, info.variables, strict=True) for _ in own.columns]
    length = info.npix if pixels is None else len(pixels)
    nest = not isinstance(info.grid, Healpix) or info.nest
    return lambda place: TableMap(info, StepTable(length, readers, place), codings, nest=nest, pixels=pixels)


def _name(variable: Array) -> str:
    return str(variable.attrs.get(NAME_KEY, variable.name))


def _columns(variables: Sequence[Array], axes: Sequence[Axis]) -> tuple[Column, ...]:
    columns: list[Column] = []
    for variable in variables:
        dtype = map_coding(variable.dtype, variable.attrs).dtype
        column = Column(_name(variable), str(variable.attrs.get("units", "")), dtype.name)
        columns += along_axes(column, axes, [number for number, axis in enumerate(axes) if axis.name in variable.dims])
        check_columns(len(columns))
    return tuple(columns)


def _all_sizes(chosen: Sequence[Array]) -> dict[str, int]:
    """Return the dimensions of all the variables, each one before those that it precedes in its own."""
    dims: list[str] = []
    for variable in sorted(chosen, key=lambda variable: -variable.ndim):
        place = len(dims)
        for dim in reversed(sizes(variable)):
            if dim not in dims:
                dims.insert(place, dim)
            place = dims.index(dim)
    lengths = {dim: size for variable in chosen for dim, size in sizes(variable).items()}
    return {dim: lengths[dim] for dim in dims}


def _coordinate(variable: Array, picks: Picks, *, whole: bool = False) -> Coordinate:
    """`whole` says that no output has only a part of it."""
    stale = _PACKING_KEYS - {"dtype"} | (set() if whole else {"actual_range"})
    return Coordinate(tuple(sizes(variable)), exact_values(variable, picks), _lasting(variable, stale))


def _place(variable: Array, space: Space, picks: Picks) -> Coordinate:
    """Return a latitude or longitude without the dimensions along which it is only repeated."""
    first = {dim: picks.get(dim, slice(0, 1)).start or 0 for dim in sizes(variable) if dim not in space.sizes}
    return _coordinate(variable.isel(first), picks, whole=True)


def _declared_range(variable: Array) -> list[float | None]:
    limits = map_coding(variable.dtype, variable.attrs).valid_values
    return [limit if math.isfinite(limit) else None for limit in limits]


def _lasting(holder: "Array | Dataset", stale: set[str]) -> Attributes:
    """Return the attributes that stay true of an output. Names that start with `_` belong to the libraries."""
    dropped = stale | _LINK_KEYS
    return {
        str(key): value for key, value in holder.attrs.items() if key not in dropped and not str(key).startswith("_")
    }
