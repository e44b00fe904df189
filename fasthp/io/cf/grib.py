"""The messages of a GRIB file, through ecCodes. Those on one grid are one dataset, named as cfgrib names it."""

import datetime
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import eccodes
import numpy as np
import pandas as pd
import xarray as xr

from fasthp.errors import InputError
from fasthp.io.cf.cells import grid_attributes
from fasthp.io.cf.dataset_map import DatasetMap
from fasthp.io.cf.stored import deferred, stored_dataset
from fasthp.io.cf.winds import partner_names
from fasthp.io.source import MAX_POINTS, Source
from fasthp.io.table import Choices, StoredMap, list_columns
from fasthp.sphere.grids import Healpix

_PLACES = ["time", "step", "number", "directionNumber", "frequencyNumber", "level"]  # of a message in its variable
_TIMES = ("time", "step", "valid_time")
_KINDS = ["parameter", "typeOfLevel", "stepType"]  # messages of one name that differ in these are other variables
_TIEBREAKS = ["bottomLevel", "percentileValue", "constituentType", "aerosolType", "dataType", "range"]
_PARAMETER = ("discipline", "parameterCategory", "parameterNumber", "table2Version", "indicatorOfParameter")
_DESCRIPTION = (
    *("paramId", "shortName", "cfVarName", "name", "cfName", "units", "dataType", "totalNumber"),
    *("typeOfLevel", "stepType", "gridType", "uvRelativeToGrid"),
)
_CF_KEYS = {"long_name": "GRIB_name", "standard_name": "GRIB_cfName", "units": "GRIB_units"}
_ALONG_GRID = {"eastward_wind": {"standard_name": "x_wind"}, "northward_wind": {"standard_name": "y_wind"}}
_SCANNING = ("iScansNegatively", "jScansPositively", "jPointsAreConsecutive", "alternativeRowScanning")
_DATES = {"units": "seconds since 1970-01-01", "calendar": "proleptic_gregorian"}
_DEPTH = {"standard_name": "depth", "units": "m", "positive": "down"}
_COORDINATES: dict[str, dict[str, str]] = {
    "latitude": {"standard_name": "latitude", "units": "degrees_north"},
    "longitude": {"standard_name": "longitude", "units": "degrees_east"},
    "time": {"standard_name": "forecast_reference_time"} | _DATES,
    "valid_time": {"standard_name": "time"} | _DATES,
    "step": {"standard_name": "forecast_period", "units": "hours", "dtype": "timedelta64[ns]"},
    "number": {"standard_name": "realization", "units": "1"},
    "isobaricInhPa": {"standard_name": "air_pressure", "units": "hPa", "positive": "down"},
    "isobaricInPa": {"standard_name": "air_pressure", "units": "Pa", "positive": "down"},
    "hybrid": {"standard_name": "model_level_number", "units": "1", "positive": "down"},
    "heightAboveGround": {"standard_name": "height", "units": "m", "positive": "up"},
    "heightAboveSea": {"standard_name": "height_above_mean_sea_level", "units": "m", "positive": "up"},
    "depthBelowSea": _DEPTH,
}
_UNSTATED = ("unknown", "undef", "~", eccodes.CODES_MISSING_LONG, eccodes.CODES_MISSING_DOUBLE)
_MISSING = float(np.finfo(np.float32).max)
_library = threading.RLock()  # whether ecCodes splits a message into its fields is one setting for the process


@dataclass(frozen=True)
class _Geometry:
    """Where the values of the messages with one grid section lie."""

    sizes: dict[str, int]
    coordinates: dict[str, xr.Variable]
    entries: np.ndarray | None = None  # for each point, its place in a message
    refusal: str = ""


def find_maps(path: Path) -> list[StoredMap]:
    """Return one map for each grid."""
    path = path.absolute()
    rows: list[dict[str, Any]] = []
    sections: dict[str, _Geometry] = {}
    with _fields(path, 0) as fields:
        for handle in fields:
            row = _header(handle)
            row["field"] = rows[-1]["field"] + 1 if rows and rows[-1]["offset"] == row["offset"] else 0
            if row["section"] not in sections:
                sections[row["section"]] = _geometry(handle)
            rows.append(row)
    if not rows:
        raise InputError("the GRIB file is truncated or damaged (it has no message): get it again")
    grids: dict[str, str] = {}  # a section also holds flags, so several may describe one grid
    for name in sorted(sections, key=lambda name: bool(sections[name].refusal)):
        same = {first: own for first in set(grids.values()) if (own := _as_on(sections[name], sections[first]))}
        grids[name] = min(same, default=name)
        sections[name] = same.get(grids[name], sections[name])
    table, firsts = pd.DataFrame(rows), list(dict.fromkeys(grids.values()))
    return [
        GribMap(path, table[table["section"].map(grids) == first], sections, first, n if len(firsts) > 1 else None)
        for n, first in enumerate(firsts, 1)
    ]


class GribMap(StoredMap):
    """The messages on one grid. A dataset has only the levels and times of the variables that are chosen."""

    kind = "GRIB file"

    def __init__(
        self, path: Path, table: pd.DataFrame, sections: dict[str, _Geometry], grid: str, number: int | None
    ) -> None:
        self._path, self._sections, self._geometry, self.number = path, sections, sections[grid], number
        self._variables: dict[str, pd.DataFrame] = {}
        for name, rows in table.groupby("name", sort=False):
            self._variables |= _told_apart(str(name), rows, [*_KINDS, *_TIEBREAKS])

    def names(self) -> list[str]:
        return list(self._variables)

    def parts(self) -> list[list[str]]:
        parts: dict[object, list[str]] = {}
        for name, rows in sorted(self._variables.items(), key=lambda entry: -len(entry[1])):
            varying = [(key, *sorted(set(rows[key]))) for key in _PLACES if rows[key].nunique() > 1]
            parts.setdefault((*varying, rows["level"].nunique() > 1 and rows["typeOfLevel"].iloc[0]), []).append(name)
        return list(parts.values())

    def extra_dimensions(self, name: str) -> list[str]:
        return self._map([name], Choices()).extra_dimensions(name)

    def open(self, choices: Choices) -> Source:
        names = self.names()
        if len(names) > 1 and not (choices.fields or choices.all_fields):
            raise InputError(f"there are several variables: choose with --field from {list_columns(names)}")
        chosen = [names[place] for place in choices.columns(names)]
        partners = [name for name in names if "y" in self._geometry.sizes and partner_names(name) & set(chosen)]
        return self._map(list(dict.fromkeys(chosen + partners)), choices).open(replace(choices, fields=chosen))

    def _map(self, names: Sequence[str], choices: Choices) -> DatasetMap:
        if self._geometry.refusal:
            raise InputError(self._geometry.refusal)
        tables = {name: _by_level_type(self._variables[name]) for name in names}
        dims, coordinates = _dimensions(tables, by_step="step" in map(str.casefold, choices.select))
        variables = {name: self._variable(rows, dims, coordinates) for name, rows in tables.items()}
        coordinates |= self._geometry.coordinates
        with self._field(next(tables[names[0]].itertuples())) as handle:
            attributes = _described(handle, ("edition", "centre", "centreDescription", "subCentre"))
        attributes |= {"Conventions": "CF-1.7", "institution": attributes.get("GRIB_centreDescription", "")}
        dataset = stored_dataset(variables | coordinates, attributes | {"coordinates": " ".join(coordinates)})
        return DatasetMap(dataset, self.kind)

    def _variable(self, rows: pd.DataFrame, dims: Sequence[str], coordinates: dict[str, xr.Variable]) -> xr.Variable:
        # One message at a time is missing at the others. One level or member stands beside those of the rest.
        own = [dim for dim in dims if dim in rows and (dim in _TIMES or rows[dim].nunique() > 1)]
        messages = list(rows[["offset", "field", "section"]].itertuples())
        places = [pd.Index(coordinates[dim].values).get_indexer(rows[dim]) for dim in own]
        numbers = np.full([coordinates[dim].size for dim in own], -1)  # of the message at each place
        numbers[*places, ...] = range(len(rows)) if own else 0
        with self._field(messages[0]) as handle:
            attributes = _described(handle, _DESCRIPTION)
        attributes |= {cf: attributes[key] for cf, key in _CF_KEYS.items() if key in attributes}
        if "y" in self._geometry.sizes and attributes.get("GRIB_uvRelativeToGrid") == 1:
            attributes |= _ALONG_GRID.get(attributes.get("standard_name", ""), {})
        attributes |= {"grid_mapping": "crs"} if "crs" in self._geometry.coordinates else {}
        for key in rows.columns.intersection([*_PLACES[:-1], rows["typeOfLevel"].iloc[0]]):
            if key not in (*own, *(name for name, c in coordinates.items() if not c.ndim or name not in dims)):
                attributes[f"GRIB_{key}"] = rows[key].iloc[0]
        sizes = self._geometry.sizes
        data = deferred((*numbers.shape, *sizes.values()), np.dtype("f4"), partial(self._fetch, numbers, messages))
        return xr.Variable((*own, *sizes), data, attributes, {"preferred_chunks": sizes})

    def _fetch(self, numbers: np.ndarray, messages: Sequence[Any], key: tuple[Any, ...]) -> np.ndarray:
        wanted, shape = np.asarray(numbers[key[: numbers.ndim]]), tuple(self._geometry.sizes.values())
        values = np.full((*wanted.shape, *shape), np.nan, np.float32)
        for place in filter(lambda place: wanted[place] >= 0, np.ndindex(wanted.shape)):
            message = messages[int(wanted[place])]
            with self._field(message) as handle:
                eccodes.codes_set(handle, "missingValue", _MISSING)
                stored = eccodes.codes_get_values(handle)
            entries = self._sections[message.section].entries
            values[place] = stored.reshape(shape) if entries is None else stored[entries]
        values[values == _MISSING] = np.nan
        return values[..., *key[numbers.ndim :]]

    @contextmanager
    def _field(self, message: Any) -> Iterator[Any]:
        with _fields(self._path, message.offset) as fields:
            yield next(islice(fields, message.field, None))


@contextmanager
def _fields(path: Path, offset: int) -> Iterator[Iterator[Any]]:
    """Yield the handles of a file's fields from an offset on. Each is valid until the next is taken."""
    held: list[Any] = []

    def handles() -> Iterator[Any]:
        while (handle := eccodes.codes_grib_new_from_file(file)) is not None:
            held.append(handle)
            yield handle
            eccodes.codes_release(held.pop())

    with _library, path.open("rb") as file:
        file.seek(offset)
        eccodes.codes_grib_multi_support_on()
        try:
            yield handles()
        except (eccodes.CodesInternalError, StopIteration) as error:
            raise InputError(f"the GRIB file is truncated or damaged ({error}): get it again") from error
        finally:
            for handle in held:
                eccodes.codes_release(handle)
            eccodes.codes_grib_multi_support_reset_file(file)
            eccodes.codes_grib_multi_support_off()


def _get(handle: Any, key: str, kind: Callable[..., Any] | None = None) -> Any:
    value = eccodes.codes_get(handle, key, kind) if eccodes.codes_is_defined(handle, key) else None
    return None if value in _UNSTATED else value


def _described(handle: Any, keys: Sequence[str]) -> dict[str, Any]:
    return {f"GRIB_{key}": value for key in keys if (value := _get(handle, key)) is not None}


def _header(handle: Any) -> dict[str, Any]:
    get = partial(_get, handle)
    time, valid_time = (_seconds(get(f"{kind}Date", int), get(f"{kind}Time", int)) for kind in ("data", "validity"))
    numbers = [str(number) for key in _PARAMETER if (number := get(key, int)) is not None]
    return {
        "offset": int(get("offset", float)),
        "section": get("md5GridSection", str),
        "name": get("cfVarName", str) or get("shortName", str) or "unknown",
        "parameter": str(get("paramId", int) or "_".join(numbers)),
        "typeOfLevel": get("typeOfLevel", str) or "unknownLevel",
        "stepType": get("stepType", str),
        "time": time,
        "valid_time": valid_time,
        "step": (valid_time - time) / 3600,
        "level": get("level", float) or 0.0,
        "range": "part" if get("startStep", int) else "",  # of the forecast so far
        **{key: get(key, int) for key in _PLACES[2:-1]},
        **{key: get(key, str) for key in _TIEBREAKS[:-1]},
    }


def _seconds(date: int, time: int) -> int:
    try:
        moment = datetime.datetime(max(date // 10000, 1), date // 100 % 100, date % 100, time // 100, time % 100)
    except (TypeError, ValueError) as error:
        raise InputError(f"the GRIB file is damaged (a message has the date {date}): get it again") from error
    return (moment - datetime.datetime(1970, 1, 1)) // datetime.timedelta(seconds=1)


def _told_apart(name: str, rows: pd.DataFrame, keys: Sequence[str]) -> dict[str, pd.DataFrame]:
    """Return variables in which no two messages have one place. Each has in its name what sets it apart."""
    repeats = rows.groupby(_PLACES, dropna=False).cumcount()
    for place, key in enumerate(keys):
        needed = key in _KINDS or rows.duplicated([*_PLACES, key]).sum() < (repeats > 0).sum()
        if needed and rows[key].nunique(dropna=False) > 1:
            parts = rows.groupby(rows[key].fillna(""), sort=False)
            named = [_told_apart(f"{name}_{value}".rstrip("_"), part, keys[place + 1 :]) for value, part in parts]
            return {own: part for variables in named for own, part in variables.items()}
    return {f"{name}_{copy + 1}" if copy else name: part for copy, part in rows.groupby(repeats.to_numpy())}


def _by_level_type(rows: pd.DataFrame) -> pd.DataFrame:
    """Return a variable's messages with the keys that they have, and the level under the name of its type."""
    own = rows.rename(columns={"level": rows["typeOfLevel"].iloc[0]}).dropna(axis="columns", how="all")
    return own.assign(**{key: own[key].fillna(-1).astype(int) for key in _PLACES[2:-1] if key in own})


def _dimensions(tables: dict[str, pd.DataFrame], *, by_step: bool) -> tuple[list[str], dict[str, xr.Variable]]:
    """Return the dimensions beside space that the variables share, and their coordinates."""
    keys = [*_PLACES[:-1], *dict.fromkeys(rows["typeOfLevel"].iloc[0] for rows in tables.values())]
    columns = {key: [rows[key] for rows in tables.values() if key in rows] for key in (*keys, "valid_time")}
    values = {key: np.unique(np.concatenate(own)) for key, own in columns.items() if own}
    dims = [key for key in keys if any(own.nunique() > 1 for own in columns[key])]
    if {"time", "step"} & set(dims):
        dims = [key for key in keys[:2] if len(values[key]) > 1] + [key for key in dims if key not in keys[:2]]
    # Forecasts that follow each other without overlap are one series.
    moments = [rows[["time", "valid_time"]].drop_duplicates() for rows in tables.values()]
    if dims[:2] == keys[:2] and not by_step and all(own["valid_time"].is_unique for own in moments):
        dims = ["valid_time", *dims[2:]]
    coordinates = {}
    for key, own in values.items():
        if key in dims or len(own) == 1:
            own = own[::-1] if key.startswith("isobaric") else own
            coordinates[key] = xr.Variable([key] * (key in dims), own if key in dims else own[0], _COORDINATES.get(key))
    if {"time", "step"} <= coordinates.keys():
        valid = coordinates["time"] + np.rint(coordinates["step"] * 3600).astype(np.int64)
        coordinates["valid_time"] = xr.Variable(valid.dims, valid.values, _COORDINATES["valid_time"])
    return dims, coordinates


def _geometry(handle: Any) -> _Geometry:
    kind, count = _get(handle, "gridType", str), _get(handle, "numberOfDataPoints", int)
    if kind == "healpix" and _get(handle, "longitudeOfFirstGridPointInDegrees", float) == 45:
        crs, _ = grid_attributes(Healpix(_get(handle, "Nside", int), _get(handle, "orderingConvention") == "nested"))
        return _Geometry({"values": count}, {"crs": xr.Variable((), np.int8(0), crs)})
    if count > MAX_POINTS:
        return _Geometry({}, {}, refusal=f"a GRIB grid of {count:,} points is past the limit of {MAX_POINTS:,}")
    if not eccodes.codes_is_defined(handle, "latitudes") or kind in ("sh", "unstructured_grid"):
        named = "spherical harmonics" if kind == "sh" else f"a grid of the type {kind}"
        return _Geometry({}, {}, refusal=f"the GRIB messages hold {named}, with no places: put them on a grid first")
    lats, lons = (eccodes.codes_get_array(handle, key) for key in ("latitudes", "longitudes"))
    rows, columns = (_get(handle, key, int) or 0 for key in ("Ny", "Nx"))
    if rows * columns != count:
        return _with_places(("values",), lats, lons, np.arange(count))
    backwards, _, by_column, alternating = (_get(handle, key, int) for key in _SCANNING)
    regular = kind in ("regular_ll", "regular_gg")
    entries = np.arange(count) if regular else _iterated_entries(handle, count)
    if np.array_equal(entries, np.arange(count)):  # the places come in the order of the values
        places = np.arange(count).reshape((columns, rows) if by_column else (rows, columns))
        entries = places.copy()
        entries[1::2] = places[1::2, :: -1 if alternating else 1]
        places, entries = ((a.T if by_column else a)[:, :: -1 if backwards else 1] for a in (places, entries))
    else:
        places, entries = np.arange(count).reshape(rows, columns), entries.reshape(rows, columns)
    if not regular:  # float32 places them to a metre or two, in a third of the bytes
        return _with_places(("y", "x"), lats[places].astype("f4"), lons[places].astype("f4"), entries)
    lons = np.unwrap(lons[places[0]], period=360)
    return _with_places(("latitude", "longitude"), lats[places[:, 0]], lons - 360 * (lons[-1] > 360), entries)


def _with_places(dims: tuple[str, ...], lats: np.ndarray, lons: np.ndarray, entries: np.ndarray) -> _Geometry:
    places = {"latitude": lats, "longitude": lons}
    coordinates = {n: xr.Variable(n if n in dims else dims, own, _COORDINATES[n]) for n, own in places.items()}
    in_order = np.array_equal(entries.ravel(), np.arange(entries.size))
    return _Geometry(dict(zip(dims, entries.shape, strict=True)), coordinates, None if in_order else entries)


def _iterated_entries(handle: Any, count: int) -> np.ndarray:
    """Return which value ecCodes puts at each of its places. For a projection, it reorders values and not places."""
    if [bool(_get(handle, key, int)) for key in _SCANNING] == [False, True, False, False]:
        return np.arange(count)
    numbered = eccodes.codes_clone(handle)
    try:
        for key, value in (("packingType", "grid_simple"), ("bitmapPresent", 0), ("bitsPerValue", 32)):
            eccodes.codes_set(numbered, key, value)
        eccodes.codes_set_values(numbered, np.arange(count, dtype=np.float64))
        return np.rint(eccodes.codes_get_array(numbered, "latLonValues")[2::3]).astype(np.int64)
    finally:
        eccodes.codes_release(numbered)


def _as_on(one: _Geometry, other: _Geometry) -> _Geometry | None:
    """Return `one` with its points in the order of `other`, if they are the same ones."""
    if one.refusal or (one.sizes, one.coordinates.keys()) != (other.sizes, other.coordinates.keys()):
        return None
    if "crs" in one.coordinates:
        return one if one.coordinates["crs"].identical(other.coordinates["crs"]) else None
    for rows in (slice(None), slice(None, None, -1)):
        flipped = {next(iter(one.sizes)): rows}
        moved = [c.isel(flipped, missing_dims="ignore") - other.coordinates[n] for n, c in one.coordinates.items()]
        if all(np.abs((each.values + 180) % 360 - 180).max() < 1e-3 for each in moved):
            shape = tuple(one.sizes.values())
            entries = np.arange(np.prod(shape)).reshape(shape) if one.entries is None else one.entries
            return one if rows.step is None else replace(one, entries=entries[rows])
    return None
