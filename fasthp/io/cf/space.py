"""Where a variable's values lie, by what its file states: its coordinates, their units and its grid mapping."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from cf_xarray.criteria import coordinate_criteria

from fasthp.errors import InputError
from fasthp.io.cf import axes
from fasthp.io.cf.variables import BOUNDS_KEYS, Array, Dataset, Picks, along, floats, sizes, text
from fasthp.io.source import check_points, check_sides, is_numeric
from fasthp.io.times import has_dates, stated_times
from fasthp.sphere.grids import MAX_NODES, Curvilinear, Grid

_UNITS = {"latitude": r"degrees?+[ _]?(n(orth)?|s(outh)?)", "longitude": r"degrees?[ _]?(e(ast)?|w(est)?)"}
_NAMES = {
    "latitude": r"(nav_|c|x)?lat(itude)?s?",
    "longitude": r"(nav_|c|x)?lon(g|gitude)?s?",
    "X": r"[xin]|n[xi]|[rn]?lon(gitude)?|west_east.*|xi_.*",
    "T": r".*time.*|t|date|step|hour|day|dayofyear|month|year",
}
_ROTATED = "rotated_latitude_longitude"
_METRES = {"m": 1.0, "metre": 1.0, "meter": 1.0, "km": 1e3, "kilometre": 1e3, "kilometer": 1e3}


@dataclass(frozen=True)
class Space:
    """The dimensions over which a variable is a map. With no coordinates, it is one of HEALPix cells."""

    sizes: dict[str, int]  # in storage order
    lat: str | None = None  # the names of its coordinates
    lon: str | None = None
    mapping: str | None = None  # where those are the y and x of this grid mapping
    crossed: bool = False  # whether each has a dimension of its own
    refusal: str = ""  # why the variable cannot be placed

    @property
    def size(self) -> int:
        return math.prod(self.sizes.values())


def states(variable: "Array | None", role: str) -> bool:
    """Whether a variable's attributes give it one of cf_xarray's roles, such as "latitude", "T" or "vertical"."""
    if role in _UNITS and re.fullmatch(_UNITS[role], text(variable, "units"), re.I):
        return True
    return any(text(variable, key) in values for key, values in coordinate_criteria[role].items())


def is_dated(variable: "Array | None") -> bool:
    return has_dates(stated_times((), text(variable, "units"), text(variable, "calendar")))


def is_axis(dataset: Dataset, dim: str, role: str) -> bool:
    """Whether a dimension is time ("T") or runs along a grid's "X", by its coordinate or by its name."""
    own = along(dataset, dim)
    return states(own, role) or (role == "T" and is_dated(own)) or re.fullmatch(_NAMES[role], dim, re.I) is not None


class Places:
    """A dataset's latitudes and longitudes."""

    def __init__(self, dataset: Dataset, variables: Sequence[Array]) -> None:
        self._dataset = dataset
        bounds = {text(variable, key) for variable in variables for key in BOUNDS_KEYS}
        usable = [variable for variable in variables if variable.ndim and variable.name not in bounds]
        self._of_role = {role: {str(v.name): v for v in usable if _has_role(v, role)} for role in _UNITS}
        if not any(self._of_role.values()) and _is_geographic(variables):  # as rioxarray leaves a raster
            ys, xs = ({str(v.name): v for v in usable if v.name == axis} for axis in "yx")
            self._of_role = {"latitude": ys, "longitude": xs}
        self._all = self._of_role["latitude"] | self._of_role["longitude"]
        self._sizes = {name: self._own_sizes(place) for name, place in self._all.items()}

    def __contains__(self, name: object) -> bool:
        return name in self._all

    def space(self, variable: Array) -> Space | None:
        """Return where a variable lies, if it does."""
        lats, lons = ([n for n, p in of.items() if set(p.dims) <= set(variable.dims)] for of in self._of_role.values())
        spaces = [space for lat, lon in product(lats, lons) if (space := self._space(lat, lon))]
        mapping = self._mapping(variable)
        if mapping is not None and text(mapping, "grid_mapping_name") == _ROTATED:
            spaces = [space for space in spaces if not space.crossed]
        if mapping is None and re.search("rot|pole", lost := text(variable, "grid_mapping"), re.I):
            spaces = [s for s in spaces if not s.crossed or states(self._all[str(s.lat)], "latitude")]
            if not spaces:
                return _refused(variable, f"is on a rotated grid, but its `grid_mapping` variable {lost} gives no pole")
        if not spaces:
            return self._projected(variable, mapping)
        listed = text(variable, "coordinates").split() or [str(name) for name in self._dataset.coords]
        ranks = [self._rank(space, listed, spaces) for space in spaces]
        best, *others = [space for space, rank in zip(spaces, ranks, strict=True) if rank == max(ranks)]
        if differing := [other for other in others if not self._agree(best, other)]:
            pairs = "; ".join(f"{space.lat}, {space.lon}" for space in (best, *differing))
            return _refused(variable, f"may lie at any of {pairs}: name one pair in its attribute `coordinates`")
        crossed = [s for s in spaces if s.crossed and s.sizes == best.sizes and s != best and self._agree(best, s)]
        return (crossed or [best])[0]

    def locate(self, space: Space, picks: Picks, *, means: bool) -> tuple[Grid, axes.Order | None, np.ndarray | None]:
        """Return the grid, the order of a latitude-longitude one, and which of scattered points have a place."""
        if space.crossed and space.mapping is None:
            check_sides(*space.sizes.values())
            lats, lons = (self._degrees(name, space, picks).ravel() for name in (space.lat, space.lon))
            return *axes.latlon_grid(lats, lons, means=means), None
        check_points(space.size)
        meshed = len(space.sizes) == 2 and min(space.sizes.values()) > 1
        if meshed and space.size > MAX_NODES:
            raise InputError(f"a curvilinear grid of {space.size:,} points is past the limit of {MAX_NODES:,}")
        if space.mapping is None:
            lats, lons = (self._degrees(name, space, picks) for name in (space.lat, space.lon))
        else:
            lats, lons = _unprojected(*(self._dataset[name] for name in (space.mapping, space.lat, space.lon)))
        if meshed:
            check_sides(*space.sizes.values())
            return Curvilinear(lats, lons, means), None, None
        if len(space.sizes) == 1 and (reduced := axes.reduced_grid(lats, lons, means=means)):
            return reduced, None, None
        points, kept = axes.scattered_grid(lats.ravel(), lons.ravel())
        return points, None, kept

    def _own_sizes(self, place: Array) -> dict[str, int]:
        """Return the dimensions of a latitude or longitude, less a time at which it is only repeated."""
        own = sizes(place)
        for dim, size in sizes(place).items():
            timed = len(own) > 1 and is_axis(self._dataset, dim, "T")
            if timed and len(own) == 2 and size > 1:  # stations, or else a swath
                check_points(place.size // size)
                first, second = (floats(place, {dim: slice(n, n + 1)}) for n in (0, 1))
                timed = np.array_equal(first, second, equal_nan=True)
            if timed or (size == 1 and len(own) > 2):
                del own[dim]
        return own

    def _space(self, lat: str, lon: str) -> Space | None:
        rows, columns = self._sizes[lat], self._sizes[lon]
        if rows != columns:
            return Space(rows | columns, lat, lon, crossed=True) if len(rows) == len(columns) == 1 else None
        dims = sorted(rows, key=lambda dim: is_axis(self._dataset, dim, "X")) if len(rows) == 2 else rows
        return Space({dim: rows[dim] for dim in dims}, lat, lon)

    def _rank(self, space: Space, listed: Sequence[str], spaces: Sequence[Space]) -> tuple[int, ...]:
        """Coordinates that the variable names come before those of its dimensions, which may be only nominal."""
        names = str(space.lat), str(space.lon)
        covers = all(other.sizes.keys() <= space.sizes.keys() for other in spaces if other.crossed)
        own = sum(1 if name in space.sizes else 2 * (name in listed) for name in names)
        return covers, own, sum(states(self._all[name], role) for name, role in zip(names, _UNITS, strict=True))

    def _agree(self, one: Space, other: Space) -> bool:
        if one.sizes != other.sizes or one.size > MAX_NODES:
            return False
        first = dict.fromkeys(set(map(str, self._dataset.dims)) - one.sizes.keys(), slice(0, 1))
        ours, theirs = ([self._degrees(name, one, first) for name in (s.lat, s.lon)] for s in (one, other))
        return all(np.allclose(a, b, equal_nan=True) for a, b in zip(ours, theirs, strict=True))

    def _degrees(self, name: str | None, space: Space, picks: Picks) -> np.ndarray:
        """Return a latitude or longitude, with all the dimensions of `space`."""
        place = self._all[str(name)]
        repeats = {dim: range(size) for dim, size in sizes(place).items() if dim not in (*space.sizes, *picks)}
        entries = ({d: slice(n, n + 1) for d, n in zip(repeats, at, strict=True)} for at in product(*repeats.values()))
        copies = (floats(place, {**picks, **entry}) for entry in entries)
        values = next(copies)
        if not all(np.array_equal(values, copy, equal_nan=True) for copy in copies):
            raise InputError(f"{name} changes with time: choose one step with --select {next(iter(repeats))}=VALUE")
        dims = [dim for dim in place.dims if dim in space.sizes]
        values = values.reshape([place.sizes[dim] for dim in dims] + [1] * (len(space.sizes) - len(dims)))
        values = np.moveaxis(values, range(len(dims)), [list(space.sizes).index(str(dim)) for dim in dims])
        scale = axes.degrees_per(text(place, "units"))
        return values * (scale if abs(scale) == 1 else np.float64(scale))

    def _mapping(self, variable: Array) -> "Array | None":
        """Return the variable's rotation or projection."""
        for name in text(variable, "grid_mapping").replace(":", " ").split():
            mapping = self._dataset[name] if name in self._dataset.variables else None
            kind, wkt = text(mapping, "grid_mapping_name"), text(mapping, "crs_wkt")
            if kind not in ("", "latitude_longitude", "healpix") or wkt.startswith("PROJ"):
                return mapping
        return None

    def _projected(self, variable: Array, mapping: "Array | None") -> Space | None:
        """Return the space of a variable that has only the x and y of a grid mapping."""
        owns = [own for dim in sizes(variable) if (own := along(self._dataset, dim)) is not None]
        xs = [own for own in owns if states(own, "X")] or [o for o in owns if is_axis(self._dataset, str(o.name), "X")]
        ys = [own for own in owns if states(own, "Y")]
        ys = ys or [own for own in owns if re.fullmatch(r"[yj]|r?lat(itude)?", str(own.name), re.I)]
        if mapping is None:
            if not any(_is_projected(own) for own in owns) or variable.ndim < 2:
                return None
            return _refused(variable, "is on a rotated or projected grid, with no `grid_mapping` variable to place it")
        kind = text(mapping, "grid_mapping_name") or "projected"
        if len(xs) != 1 or len(ys) != 1:
            return _refused(variable, f"is on a {kind} grid, with neither latitudes and longitudes nor x and y axes")
        if states(ys[0], "latitude") and not _is_projected(ys[0]):
            said = f"has the rotated pole {mapping.name}, but {ys[0].name} is said to be a true latitude"
            return _refused(variable, f"{said}: remove its grid_mapping, or give that the standard_name grid_latitude")
        return Space(sizes(ys[0]) | sizes(xs[0]), str(ys[0].name), str(xs[0].name), str(mapping.name), crossed=True)


def holds_means(variable: Array, space: Space) -> bool:
    """Whether CF's `cell_methods` says that a value is a mean over its cell's area."""
    spatial = {"area", "lat", "lon", "latitude", "longitude", *space.sizes}
    methods = re.findall(r"((?:\w+:\s*)+)(\w+)", re.sub(r"\(.*?\)", "", text(variable, "cell_methods")))
    return any(method == "mean" and spatial & set(re.findall(r"\w+", names)) for names, method in methods)


def _refused(variable: Array, why: str) -> Space:
    return Space(sizes(variable), refusal=f"{variable.name} {why}")


def _is_geographic(variables: Sequence[Array]) -> bool:
    return {text(variable, "grid_mapping_name") for variable in variables} - {""} == {"latitude_longitude"}


def _is_projected(coordinate: Array) -> bool:
    named = text(coordinate, "standard_name").startswith(("grid_", "projection_"))
    return named or "rotated" in text(coordinate, "long_name").lower()


def _has_role(variable: Array, role: str) -> bool:
    if not is_numeric(variable.dtype) or (variable.ndim == 1 and _is_projected(variable)):
        return False
    named = re.fullmatch(_NAMES[role], str(variable.name), re.I) and not text(variable, "grid_mapping")
    return states(variable, role) or (bool(named) and text(variable, "units").rstrip("s") not in _METRES)


def _unprojected(mapping: Array, y: Array, x: Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the latitudes and longitudes [y, x] of a grid mapping's axes. float32 places them to a metre."""
    import pyproj

    stated, unit = {str(key): value for key, value in mapping.attrs.items()}, text(x, "units").lower()
    kind = text(mapping, "grid_mapping_name") or "projected"
    try:
        if kind == _ROTATED:
            scale = axes.degrees_per(unit)
        elif kind == "geostationary" and unit.startswith("rad"):
            scale = float(stated["perspective_point_height"])
        else:
            scale = _METRES[unit.rstrip("s") or "m"]
            stated |= {key: stated[key] * scale for key in ("false_easting", "false_northing") if key in stated}
        crs = pyproj.CRS.from_cf(stated)
        scale /= crs.axis_info[0].unit_conversion_factor if crs.is_projected else 1
        transformer = pyproj.Transformer.from_crs(crs, crs.source_crs or crs.geodetic_crs, always_xy=True)
        degrees = transformer.transform(*np.meshgrid(*(floats(axis) * np.float64(scale) for axis in (x, y))))
    except (KeyError, TypeError, ValueError, pyproj.exceptions.ProjError) as error:
        cause = f"the {kind} grid of {mapping.name} cannot be placed ({type(error).__name__}: {error})"
        raise InputError(f"{cause}: add 2-D latitudes and longitudes to the file") from error
    lons, lats = (np.where(np.isfinite(each), each, np.nan).astype(np.float32) for each in degrees)
    return lats, lons
