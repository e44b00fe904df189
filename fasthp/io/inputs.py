"""Opening a map, whatever holds it. Each format's libraries are imported only when it is met."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from fasthp.errors import InputError
from fasthp.io.arrays import array_beside
from fasthp.io.arrays import array_map as array_map
from fasthp.io.cf.output_axes import in_user_order
from fasthp.io.files import format_size, is_url, is_zarr_store, naming, refuse_compressed, size_on_disk
from fasthp.io.masks import apply_mask, check_same_frame
from fasthp.io.source import Axis, Column, MapInfo, Source, along_axes, ordering_name
from fasthp.io.table import Choices, StoredMap, TableMap, UnknownOrderingError, find_column, list_columns, spacing_of
from fasthp.io.times import describe_times
from fasthp.sphere.grids import Healpix, LatLon, same_pixels

Fields = str | int | Sequence[str | int] | None
AxisValues = Mapping[str, Sequence[Any]]

ALL = "all"  # as a field: every one

_CLASSIC_NETCDF = (b"CDF\x01", b"CDF\x02", b"CDF\x05")
_TEXT_SUFFIXES = (".csv", ".tsv", ".txt")


def open_map(
    path: str | Path,
    *,
    fields: Fields = None,
    all_fields: bool = False,
    hdu: int | None = None,
    ordering: str | None = None,
    select: Mapping[str, object] | None = None,
    mask: str | Path | Source | None = None,
    multiorder_nside: int | None = None,
    axis: AxisValues | None = None,
) -> Source:
    """Open a map or a series in a FITS, NetCDF, GRIB or CSV file, or a Zarr store.

    `fields` are names in any letter case or indices from 0; the default is the first column of a FITS file,
    the only variable elsewhere, or all with `all_fields` or "all". `ordering` is "ring" or "nested", for an input that
    does not say. `select` takes one value of each extra dimension. `mask` is a column of the input, the path
    of another map, or a Source. `multiorder_nside` is the Nside at which a multi-order map is read.
    `axis`, such as `{"frequency": [23, 33, 41]}`, says that the chosen columns lie along one.
    """
    choices = Choices(_as_fields(fields), all_fields, hdu, ordering, multiorder_nside, select or {})
    return _open(path, replace(choices, axis=axis or {}), mask)


def open_data(
    data: Any,
    *,
    nest: bool | None = None,
    field: Fields = None,
    hdu: int | None = None,
    select: Mapping[str, object] | None = None,
    multiorder_nside: int | None = None,
    mask: Any = None,
    all_fields: bool = False,
    axis: AxisValues | None = None,
) -> Source:
    """Open a path, an xarray object, a DataFrame of points, or a HEALPix array or tensor [npix] or [columns, npix].

    `mask` is any of those, or a column's name. An array as the mask is laid out as one step of the map is.
    """
    if isinstance(data, str | os.PathLike) or _is_xarray(data) or _is_pandas(data):
        ordering = None if nest is None else "nested" if nest else "ring"
        choices = Choices(_as_fields(field), all_fields, hdu, ordering, multiorder_nside, select or {})
        return _open(data, replace(choices, axis=axis or {}), mask)
    if nest is None:
        raise InputError(
            "an array does not say how its pixels are ordered: pass nest=True or nest=False,"
            " or for latitudes and longitudes, an xarray.DataArray"
        )
    if field not in (None, ALL) or hdu is not None or select:
        raise InputError("field, hdu and select choose from a file: for an array, pass only the rows to use")
    source = array_map(_on_host(data), nest=nest)
    return _masked(_along_axis(source, axis) if axis else source, mask, None, Choices())


def open_variance(given: Any, source: Source, data: Any, **choices: Any) -> Source:
    """Open the noise variances of `source`, which `open_data(data, **choices)` gave: one column for each, or for all.

    They are names of the input's other fields, "FILE" or "FILE:NAMES", a DataArray, an array or one number.
    """
    info = source.info
    with naming("the variance"):
        if isinstance(given, Real):
            given = np.full(in_user_order(info, np.empty(info.npix, bool)).shape, float(given))
        if isinstance(given, str | os.PathLike):
            path, fields = split_field(given)
            if is_url(path) or Path(path).exists():
                variance = open_data(path, field=fields or ALL, select=choices.get("select"))
            else:
                variance = open_data(data, field=os.fspath(given).split(","), **choices)
        elif _is_xarray(given):
            variance = open_data(given, field=ALL, nest=choices.get("nest"))
        else:
            variance = given if isinstance(given, Source) else array_beside(_on_host(given), info)
        if not same_pixels(variance.info.grid, info.grid):
            raise InputError(f"it lies on {variance.info.grid}, and must be on the map's own grid, {info.grid}")
        if (count := len(variance.info.columns)) not in (1, len(info.columns)):
            raise InputError(f"it has {count} columns for the map's {len(info.columns)}: choose with FILE:NAME,NAME")
        if variance.info.steps > 1 and variance.info.times != info.times:
            raise InputError("it has other times than the map: give one map for all steps, or one for each")
    check_same_frame(info, variance.info, "the variance")
    return variance


def split_field(text: str | os.PathLike[str]) -> tuple[str, list[str]]:
    """Return the parts of FILE or FILE:NAME,NAME. A file's own name may hold a colon."""
    whole = os.fspath(text)
    path, colon, names = whole.rpartition(":")
    if not colon or Path(whole).exists() or not (Path(path).exists() or (is_url(path) and "/" not in names)):
        return whole, []
    return path, names.split(",")


def open_unmasked(path: str | Path, choices: Choices) -> Source:
    return _open(path, choices, None)


def open_grid(data: Any) -> MapInfo:
    """Return the grid and times of a file or an xarray object, with no choice of variable or of other dimensions."""
    with naming(_name_of(data)):
        stored = find_stored_maps(data)[0]
        source, ordered = open_anyhow(stored, [stored.names().index(stored.parts()[0][0])])
        if not ordered:
            raise UnknownOrderingError("the map does not state its ordering: run `fasthp convert --ordering` on it")
    return source.info


def describe(path: str | Path) -> list[str]:
    """Return the lines that tell what a map file holds."""
    with naming(path):
        first, *others = find_stored_maps(path)
        lines = describe_map(first)
    for other in others:
        try:
            lines += describe_map(other)
        except InputError as error:  # the first map is still of use
            lines.append(f"{other.number_name} {other.number}: not readable as a map: {error}")
    size = "" if is_url(path) else f", {format_size(size_on_disk(path))}"
    return [f"{path}: {first.kind}{size}", *lines]


def _open(data: Any, choices: Choices, mask: Any) -> Source:
    with naming(_name_of(data)):
        maps = find_stored_maps(data)
        named_all = any(find_column(stored.names(), ALL) is not None for stored in maps)
        if (list(choices.fields) == [ALL] and not named_all) or (choices.axis and not choices.fields):
            choices = replace(choices, fields=(), all_fields=True)
        stored = _choose_map(maps, choices)
        source = stored.open(choices)
        unused = {name for name in stored.names() if "mask" in name.lower()} - {c.name for c in source.info.columns}
        source = _along_axis(source, choices.axis) if choices.axis else source
    if mask is None and unused:
        source.notes += (f"not used: {', '.join(sorted(unused))}; --mask NAME leaves out the pixels where it is 0",)
    return _masked(source, mask, stored, choices)


def _along_axis(source: Source, given: AxisValues) -> Source:
    """Return the map with its columns as the levels of one variable."""
    info, columns = source.info, source.info.columns
    if not isinstance(given, Mapping) or len(given) != 1 or info.axes:
        raise InputError("--axis gives one axis, such as frequency=23,33,41, to a map that has none")
    ((name, texts),) = given.items()
    try:
        values = tuple(map(float, texts))
    except (TypeError, ValueError):
        raise InputError(f"the values of the axis {name} must be numbers, such as {name}=23,33,41") from None
    names = [column.name for column in columns]
    if len(values) != len(columns):
        raise InputError(f"--axis has {len(values)} values for the {len(columns)} columns {list_columns(names)}")
    if len(set(values)) < len(values) or not np.isfinite(values).all():
        raise InputError(f"the values of the axis {name} must be finite and distinct")
    if len(units := {column.unit for column in columns}) > 1:
        raise InputError(f"columns along an axis need one unit, not {', '.join(sorted(map(repr, units)))}")
    spacing = spacing_of(name) or "linear"
    axis = Axis(name, values, spacing="linear" if spacing != "none" and min(values) <= 0 else spacing)
    shared = os.path.commonprefix(names).rstrip("0123456789_- ") or "value"  # noqa: RUF071 (these are no paths)
    dtype = np.result_type(*(column.dtype for column in columns)).name
    levels = along_axes(Column(shared, columns[0].unit, dtype), [axis], [0])
    return _Described(source, tuple(replace(c, title=title) for c, title in zip(levels, names, strict=True)), (axis,))


class _Described(Source):
    """The same values, as other columns."""

    def __init__(self, source: Source, columns: tuple[Column, ...], axes: tuple[Axis, ...]) -> None:
        self.tiles, self.held_bytes = source.tiles, source.held_bytes
        self.notes, self.extensions = source.notes, source.extensions
        self.info, self._source = replace(source.info, columns=columns, axes=axes), source

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._source.read(start, stop).astype(self.info.read_dtype, copy=False)

    def at(self, step: int) -> Source:
        return _Described(self._source.at(step), self.info.columns, self.info.axes)


def find_stored_maps(data: Any) -> Sequence[StoredMap]:
    if _is_xarray(data):
        from fasthp.io.cf.xarray_reader import open_object

        return [open_object(data)]
    if _is_pandas(data):
        from fasthp.io.points import PointsMap, frame_table

        return [PointsMap(frame_table(data))]
    path = Path(data)
    if not is_url(data) and not path.is_dir():
        return _find_in_file(path)
    if not is_url(data) and not is_zarr_store(path):
        raise InputError("this folder is not a Zarr store, or its conversion did not finish")
    from fasthp.io.zarr.zarr_map import open_zarr

    return [open_zarr(os.fspath(data))]


def _find_in_file(path: Path) -> Sequence[StoredMap]:
    with path.open("rb") as file:
        start = file.read(1024)
    if start.startswith((b"SIMPLE", b"\x1f\x8b")):
        from fasthp.io.fits.fits_map import find_maps

        return find_maps(path)
    if start.startswith((b"\x89HDF", *_CLASSIC_NETCDF)):
        from fasthp.io.cf.xarray_reader import open_netcdf

        return [open_netcdf(path, classic=start.startswith(_CLASSIC_NETCDF))]
    if path.suffix.lower() in _TEXT_SUFFIXES:
        from fasthp.io.points import PointsMap, read_table

        return [PointsMap(read_table(path))]
    refuse_compressed(path)
    if b"GRIB" in start:  # a bulletin's heading may come first
        from fasthp.io.cf.xarray_reader import open_grib

        return open_grib(path)
    raise InputError("this is neither a FITS file nor NetCDF, GRIB, a Zarr store or a table whose name ends in .csv")


def _choose_map(maps: Sequence[StoredMap], choices: Choices) -> StoredMap:
    first = maps[0]
    if choices.hdu is None and first.number_name == "HDU":
        return first
    if choices.hdu is None:  # a GRIB file's parts are an accident of reading it, so a name is sought in all
        found = [m for m in maps if all(find_column(m.names(), field) is not None for field in choices.fields)]
        if len(found) == 1 or len(maps) == 1:
            return (found or maps)[0]
        listed = "; ".join(f"{stored.number} has {', '.join(stored.names())}" for stored in maps)
        raise InputError(f"the file has several parts: choose with --field or --hdu, where {listed}")
    for stored in maps:
        if stored.number == choices.hdu:
            return stored
    if first.number is None:
        raise InputError(f"this {first.kind} has no HDUs: leave out --hdu")
    numbers = ", ".join(str(stored.number) for stored in maps)
    raise InputError(f"HDU {choices.hdu} is not a HEALPix map; the HDUs with maps are: {numbers}")


def _masked(source: Source, mask: Any, stored: StoredMap | None, choices: Choices) -> Source:
    if mask is None:
        return source
    if isinstance(mask, str | os.PathLike) or _is_xarray(mask):
        mask = _open_mask(mask, stored, choices)
    elif not isinstance(mask, Source):
        with naming("mask"):
            mask = array_beside(_on_host(mask), source.info)
    return apply_mask(source, mask)


def _open_mask(mask: Any, stored: StoredMap | None, choices: Choices) -> Source:
    names = [] if stored is None else stored.names()
    if stored is not None and isinstance(mask, str) and find_column(names, mask) is not None:
        return stored.open(replace(choices, fields=[mask], lenient=True))
    if not (_is_xarray(mask) or is_url(mask) or Path(mask).exists()):
        raise InputError(f"the mask {str(mask)!r} is neither a file nor one of the columns {list_columns(names)}")
    with naming("the mask" if _is_xarray(mask) else os.fspath(mask)):
        other = find_stored_maps(mask)[0]
        if len(other.names()) > 1 and not other.first_is_default:
            raise InputError(f"a mask has one variable, not {', '.join(other.names())}: save the mask alone")
        try:
            return other.open(Choices(select=choices.select, lenient=True))
        except UnknownOrderingError:
            if _is_xarray(mask) and choices.ordering:
                return other.open(Choices(ordering=choices.ordering, select=choices.select, lenient=True))
            raise InputError("the mask does not state its ordering: run `fasthp convert --ordering` on it") from None


def _as_fields(fields: Fields) -> tuple[str | int, ...]:
    return (fields,) if isinstance(fields, str | int | np.integer) else tuple(() if fields is None else fields)


def _name_of(data: Any) -> str:
    return os.fspath(data) if isinstance(data, str | os.PathLike) else f"the {type(data).__name__}"


def _is_pandas(data: Any) -> bool:
    """A Series that is indexed by position alone is an array like any other."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and (
        isinstance(data, pandas.DataFrame) or (isinstance(data, pandas.Series) and data.index.nlevels > 1)
    )


def _is_xarray(data: Any) -> bool:
    xarray = sys.modules.get("xarray")
    return xarray is not None and isinstance(data, xarray.DataArray | xarray.Dataset)


def _on_host(values: Any) -> Any:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(values, torch.Tensor):
        return values
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)


def describe_map(stored: StoredMap) -> list[str]:
    names, lines = stored.names(), []
    for part in stored.parts():
        # Names may repeat in a FITS table, which is all one part.
        places = list(range(len(names))) if part == names else [names.index(name) for name in part]
        source, ordered = open_anyhow(stored, places)
        info, width = source.info, max(map(len, part))
        title = "map" if stored.number is None else f"{stored.number_name} {stored.number}"
        lines.append(f"{title}: {', '.join(_facts(source, ordered))}")
        lines += [f"  {note}" for note in (*source.notes, *_time_facts(info), *stored.extra_dimensions(part[0]))]
        for place, column in zip(places, info.columns, strict=True):
            lines.append(f"  {place:>2}  {column.name:<{width}}  {column.dtype:<7}  {column.unit}".rstrip())
    return ["".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in line) for line in lines]


def open_anyhow(stored: StoredMap, places: list[int]) -> tuple[Source, bool]:
    """Open columns with no choice from the user, and say whether the ordering is the file's own."""
    try:
        return stored.open(Choices(places, first_of_each=True)), True
    except UnknownOrderingError:  # any ordering will do to learn the rest
        return stored.open(Choices(places, ordering="ring", first_of_each=True)), False


def _facts(source: Source, ordered: bool) -> list[str]:
    info, grid = source.info, source.info.grid
    if isinstance(grid, Healpix):
        first = source.at(0)
        listed = f"{first.listed_count:,} of " if info.partial and isinstance(first, TableMap) else ""
        ordering = ordering_name(grid.nest) if ordered else "ordering not stated"
        return [
            str(grid),
            ordering,
            f"frame {info.cards.get('COORDSYS', 'not stated')}",
            f"{listed}{grid.size:,} pixels",
        ]
    if isinstance(grid, LatLon):
        east = grid.west + grid.step * (grid.count - 1)
        return [
            str(grid),
            f"latitude {grid.lats[-1]:g} to {grid.lats[0]:g}",
            f"longitude {grid.west:g} to {east:g}{'' if grid.period else ' (regional)'}",
            *["cell means"] * grid.means,
        ]
    return [str(grid)]


def _time_facts(info: MapInfo) -> list[str]:
    if info.times is None:
        return []
    calendar = "" if info.times.calendar == "standard" else f", {info.times.calendar} calendar"
    return [f"time: {describe_times(info.times)} ({info.times.units or 'no unit'}{calendar})"]
