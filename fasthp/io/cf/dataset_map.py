"""Maps among the variables of a NetCDF file, a Zarr store, a GRIB file or an xarray object."""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from fasthp.errors import InputError
from fasthp.io.cf import axes
from fasthp.io.cf.axes import Space
from fasthp.io.cf.cells import Cells, describes_healpix
from fasthp.io.cf.record import CARDS_KEY, MAX_COORDINATE_SIZE, NAME_KEY, Coordinate, Record
from fasthp.io.cf.selection import TimeAxis, exact_values, list_values, select
from fasthp.io.cf.step_tables import Arrangement, StepReader, StepTable
from fasthp.io.cf.variables import BOUNDS_KEYS, VALID_KEYS, Attributes, Group, Picks, Variable
from fasthp.io.source import (
    Axis,
    Cards,
    Column,
    MapInfo,
    Series,
    Source,
    along_axes,
    check_columns,
    check_points,
    check_sides,
    is_numeric,
)
from fasthp.io.table import Choices, StoredMap, TableMap, list_columns, nside_of
from fasthp.sphere.grids import Grid, Healpix

_PACKING_KEYS = {"scale_factor", "add_offset", "missing_value", "dtype", "least_significant_digit"}
_RANGE_KEYS = {*VALID_KEYS, "actual_range", "unpacked_valid_range", "vmin", "vmax"}
_LINK_KEYS = {"coordinates", "ancillary_variables", CARDS_KEY, NAME_KEY}


class DatasetMap(StoredMap):
    _name_key = NAME_KEY

    def __init__(self, group: Group, kind: str, number: int | None = None) -> None:
        self._group, self._cells, self.kind, self.number = group, Cells(group), kind, number
        self.ordering = self._cells.ordering
        bounds = {variable.text(key) for variable in group.variables.values() for key in BOUNDS_KEYS}
        self._places = [v for v in group.variables.values() if axes.role(v) and v.name not in bounds]
        described = {*group.coordinates, *self._cells.indexes, *(place.name for place in self._places)}
        values = [v for v in group.variables.values() if v.name not in described and is_numeric(v.dtype)]
        # Beside maps on latitudes and longitudes, a list of 12 or 48 numbers is no sky.
        located = [] if self._cells.stated else [v for v in values if axes.find_space(v, self._places)]
        self._maps = located or [variable for variable in values if self._cells.space(variable)]
        if not self._maps:
            raise InputError(
                "there is no HEALPix map here, and no variable with latitudes and longitudes (known by their"
                f" names, or by the units degrees_north and degrees_east); found: {', '.join(group.variables)}"
            )

    def names(self) -> list[str]:
        return [self._name(variable) for variable in self._maps]

    def parts(self) -> list[list[str]]:
        shapes: dict[tuple[tuple[str, int], ...], list[str]] = {}
        for variable, name in zip(self._maps, self.names(), strict=True):
            shapes.setdefault(tuple(variable.sizes.items()), []).append(name)
        return [shapes[shape] for shape in sorted(shapes, key=len, reverse=True)]

    def extra_dimensions(self, name: str) -> list[str]:
        variable = self._maps[self.names().index(name)]
        space = self._space(variable, Choices())
        sizes = {dim: size for dim, size in variable.sizes.items() if dim not in space.sizes}
        time = select(self._group, sizes, Choices(first_of_each=True))[1]
        others = [dim for dim in sizes if time is None or dim != time.dim]
        return [f"{dim}: {list_values(self._group, dim, sizes[dim])}" for dim in others]

    def open(self, choices: Choices) -> Source:
        chosen = self._choose(choices)
        space, sizes = self._space(chosen[0], choices), _all_sizes(chosen)
        picks, axis, extra = select(self._group, {d: n for d, n in sizes.items() if d not in space.sizes}, choices)
        columns = self._columns(chosen, extra)
        arrangement = Arrangement(space, picks, axis.dim if axis else None, tuple(each.name for each in extra))
        grid, arrangement, pixels = self._locate(chosen, arrangement, choices)
        partial = isinstance(grid, Healpix) and space.size < grid.size
        record = self._record(chosen, tuple(sizes), grid, arrangement, axis)
        info = MapInfo(grid, columns, partial, self._cards(), None, record.to_json(), extra)
        readers = [StepReader(variable, arrangement) for variable in chosen]
        codings = [v.map_coding for v, own in zip(chosen, info.variables, strict=True) for _ in own.columns]
        nest = not isinstance(grid, Healpix) or grid.nest

        def open_step(step: int) -> Source:
            place = 0 if axis is None else int(axis.places[step])
            table = StepTable(space.size if partial else grid.size, readers, place)
            return TableMap(info, table, codings, nest=nest, pixels=pixels)

        first = open_step(0)
        if axis is None:
            return first
        series = Series(replace(info, times=axis.times), first.tiles, open_step)
        series.held_bytes = first.held_bytes
        return series

    def _name(self, variable: Variable) -> str:
        return str(variable.attributes.get(self._name_key, variable.name))

    def _columns(self, chosen: Sequence[Variable], extra: Sequence[Axis] = ()) -> tuple[Column, ...]:
        columns: list[Column] = []
        for variable in chosen:
            column = Column(self._name(variable), str(variable.attributes.get("units", "")), variable.coding.dtype.name)
            columns += along_axes(column, extra, [n for n, axis in enumerate(extra) if axis.name in variable.dims])
            check_columns(len(columns))
        return tuple(columns)

    def _space(self, variable: Variable, choices: Choices) -> Space:
        cells, located = self._cells.space(variable), axes.find_space(variable, self._places)
        # Points with no description are HEALPix cells if the user gives them an ordering.
        ordered = located is not None and not located.is_grid and choices.ordering and nside_of(located.size)
        space = cells if cells and (self._cells.stated or ordered) else located or cells
        assert space is not None
        return space

    def _choose(self, choices: Choices) -> list[Variable]:
        if choices.multiorder_nside is not None:
            raise InputError("an Nside can be chosen only for a multi-order FITS file")
        names = self.names()
        if len(names) > 1 and not (self.first_is_default or choices.fields or choices.all_fields):
            raise InputError(f"there are several variables: choose with --field from {list_columns(names)}")
        chosen = [self._maps[place] for place in choices.columns(names)]
        check_columns(len(chosen))
        widest = max(chosen, key=lambda variable: len(variable.dims))
        space = self._space(widest, choices)
        if not all(self._space(v, choices) == space for v in chosen):
            shapes = "; ".join(", ".join(part) for part in self.parts())
            raise InputError(f"the variables differ in their grids: choose with --field from one of {shapes}")
        return chosen

    def _locate(
        self, chosen: Sequence[Variable], arrangement: Arrangement, choices: Choices
    ) -> tuple[Grid, Arrangement, np.ndarray | None]:
        """Return the grid, how values come into its order, and the pixels of a HEALPix map that lists them."""
        space = arrangement.space
        if space.lat is None or space.lon is None:
            cells, pixels = self._cells.locate(space, choices)
            return cells, arrangement, pixels
        if choices.ordering and not choices.lenient:
            raise InputError("only a HEALPix map has an ordering: leave out --ordering")
        if space.is_grid:
            check_sides(*space.sizes.values())
            means = all(axes.holds_means(variable, space) for variable in chosen)
            grid, flips = axes.latlon_grid(axes.degrees(space.lat), axes.degrees(space.lon), means=means)
            return grid, replace(arrangement, flips=flips), None
        check_points(space.size)
        if len(space.sizes) > 2 and any(
            size > 1 and axes.is_time(dim, self._group) for dim, size in space.sizes.items()
        ):
            raise InputError(f"{space.lat.name} changes with time: keep one step, or regrid the file")
        points, kept = axes.scattered_grid(axes.degrees(space.lat).ravel(), axes.degrees(space.lon).ravel())
        return points, replace(arrangement, kept=kept), None

    def _cards(self) -> Cards:
        with suppress(AttributeError, ValueError):
            cards = json.loads(str(self._group.attributes.get(CARDS_KEY, "{}")))
            return {key: value for key, value in cards.items() if isinstance(value, str | int | float)}
        return {}

    def _record(
        self, chosen: Sequence[Variable], dims: tuple[str, ...], grid: Grid, how: Arrangement, axis: TimeAxis | None
    ) -> Record:
        space, coordinates = how.space, self._coordinates(chosen, dims, how)
        names = {} if axis is None else {"time": axis.coordinate}
        if axis is not None and not (
            axis.coordinate in coordinates and is_numeric(coordinates[axis.coordinate].values.dtype)
        ):
            coordinates |= {f"{axis.dim}_label": coordinates[axis.dim]} if axis.dim in coordinates else {}
            coordinates[axis.dim] = Coordinate((axis.dim,), np.arange(len(axis.places)))
        if space.is_grid and space.lat and space.lon:
            names |= {"lat": space.lat.name, "lon": space.lon.name}
        if isinstance(grid, Healpix) and self._cells.index is not None:
            names["index"] = self._cells.index.name
            listed = slice(None) if space.size < grid.size and space.size <= MAX_COORDINATE_SIZE else slice(0)
            for name, index in self._cells.indexes.items():
                coordinates[name] = _coordinate(index, dict.fromkeys(index.dims, listed))
        return Record(
            dims,
            tuple(space.sizes),
            names,
            how.time,
            (grid.nside, grid.nest) if isinstance(grid, Healpix) else None,
            coordinates,
            {self._name(v): _lasting(v.attributes, _PACKING_KEYS | _RANGE_KEYS | {"units"}) for v in chosen},
            {self._name(v): lacked for v in chosen if (lacked := [dim for dim in dims if dim not in v.dims])},
            _lasting(self._group.attributes, set()),
            {self._name(v): limits for v in chosen if (limits := _declared_range(v)) != [None, None]},
        )

    def _coordinates(self, chosen: Sequence[Variable], dims: Sequence[str], how: Arrangement) -> dict[str, Coordinate]:
        """Return the coordinates of the chosen variables, with their bounds, less those as large as a map."""
        space, variables = how.space, self._group.variables
        kept = {name for name, c in self._group.coordinates.items() if set(c.dims) <= set(dims)}
        kept |= {place.name for place in (space.lat, space.lon) if place is not None}
        kept |= {variable.text("grid_mapping") for variable in chosen}
        kept |= {name for name, v in variables.items() if describes_healpix(v.attributes) and math.prod(v.shape) == 1}
        kept |= {variables[name].text(key) for name in kept & variables.keys() for key in BOUNDS_KEYS}
        return {
            name: _coordinate(variable, how.picks, whole=set(variable.dims) <= space.sizes.keys())
            for name, variable in variables.items()
            if name in kept
            and not space.sizes.keys() <= set(variable.dims)
            and math.prod(n for dim, n in variable.sizes.items() if dim not in how.picks) <= MAX_COORDINATE_SIZE
        }


def _all_sizes(chosen: Sequence[Variable]) -> dict[str, int]:
    """Return the dimensions of all the variables, each one before those that it precedes in its own."""
    dims: list[str] = []
    for variable in sorted(chosen, key=lambda variable: -len(variable.dims)):
        place = len(dims)
        for dim in reversed(variable.dims):
            if dim not in dims:
                dims.insert(place, dim)
            place = dims.index(dim)
    sizes = {dim: size for variable in chosen for dim, size in variable.sizes.items()}
    return {dim: sizes[dim] for dim in dims}


def _coordinate(variable: Variable, picks: Picks, *, whole: bool = False) -> Coordinate:
    """`whole` says that no output has only a part of it."""
    stale = _PACKING_KEYS - {"dtype"} | (set() if whole else {"actual_range"})
    return Coordinate(variable.dims, exact_values(variable, picks), _lasting(variable.attributes, stale))


def _declared_range(variable: Variable) -> list[float | None]:
    return [limit if math.isfinite(limit) else None for limit in variable.map_coding.valid_values]


def _lasting(attributes: Attributes, stale: set[str]) -> Attributes:
    """Return the attributes that stay true of an output. Names that start with `_` belong to the libraries."""
    dropped = stale | _LINK_KEYS
    return {key: value for key, value in attributes.items() if key not in dropped and not key.startswith("_")}
