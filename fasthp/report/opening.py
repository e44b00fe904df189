"""Opening a result, and the part of an input that the result stands for."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fasthp.codec.reader import is_compressed, open_compressed
from fasthp.errors import InputError
from fasthp.field import Field, load_field
from fasthp.io.cf.record import Coordinate, Record
from fasthp.io.files import is_model, is_url
from fasthp.io.inputs import open_data
from fasthp.io.source import Column, MapInfo, Source, Times, is_numeric
from fasthp.io.table import UnknownOrderingError, list_columns
from fasthp.io.times import format_time, has_dates
from fasthp.sphere.grids import Healpix, same_pixels

Keywords = dict[str, Any]  # of `open_data`


@dataclass(frozen=True)
class Result:
    kind: str  # "model", "compressed file" or "map"
    held: Field | Source


def open_both(data: Any, result: Any, asked: Keywords, device: str | torch.device | None) -> tuple[Source, Result]:
    """Open the input as `asked`. What that leaves open is chosen to match the result."""
    asked = {key: value for key, value in asked.items() if not _is_unset(value)}
    if isinstance(result, np.ndarray | torch.Tensor | list | tuple):
        truth = open_data(data, **asked)
        return truth, Result("map", open_data(result, nest=truth.info.nest))
    opened = _open_result(result, asked, device)
    mask = asked.pop("mask", None)
    truth, keywords = _open_input(data, asked, opened)
    return truth if mask is None else open_data(data, **keywords, mask=mask), opened


def is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def shared_names(names: Sequence[str], others: Sequence[str]) -> list[str]:
    """Return those of `names` that `others` has too, in any letter case."""
    return [name for name in names if name.casefold() in {other.casefold() for other in others}]


def column_names(info: MapInfo) -> list[str]:
    """Return each column's name in its file, which the levels of a variable share."""
    return [column.title or column.name for column in info.columns]


def field_names(info: MapInfo) -> list[str]:
    """As `column_names`, with each variable once."""
    return [name for name, column in zip(column_names(info), info.columns, strict=True) if _is_first(column)]


def times_of(info: MapInfo) -> Times | None:
    """Return the times of a series, or the date of a single map that has one."""
    if info.times is not None:
        return info.times
    coordinates = Record.from_json(info.dataset).coordinates
    names = sorted(coordinates, key=lambda name: name != "valid_time")  # a forecast also has the time of its start
    return next(filter(None, (_date(coordinates[name]) for name in names)), None)


def single_values(info: MapInfo) -> dict[str, object]:
    """Return the coordinates that have one value, such as a selected level, as --select would give them."""
    coordinates = Record.from_json(info.dataset).coordinates
    return {name: _label(coordinate) for name, coordinate in coordinates.items() if coordinate.values.size == 1}


def _is_first(column: Column) -> bool:
    return bool(column.title) or not any(column.places)


def _is_unset(value: object) -> bool:
    return value is None or (isinstance(value, tuple | list | dict) and not value)


def _open_result(result: Any, asked: Keywords, device: str | torch.device | None) -> Result:
    if isinstance(result, Field):
        return Result("model", result if device is None else result.to(device))
    if is_path(result) and not is_url(result) and Path(result).is_file():
        if is_model(result):
            return Result("model", load_field(result, device))
        if is_compressed(result):
            return Result("compressed file", open_compressed(result))
    selections = [{}, {"select": asked["select"]}] if "select" in asked else [{}]
    fields = [{"all_fields": True}, {"field": asked["field"]}] if "field" in asked else [{"all_fields": True}]
    attempts = [chosen | selection for chosen in fields for selection in selections]
    try:
        return Result("map", next(_attempt(result, attempts))[0])
    except UnknownOrderingError:
        if "nest" not in asked:
            raise
        return Result("map", next(_attempt(result, [each | {"nest": asked["nest"]} for each in attempts]))[0])


def _open_input(data: Any, asked: Keywords, result: Result) -> tuple[Source, Keywords]:
    """Take the result's own fields; or else those of them that the input has; or else the input's default."""
    names, own = field_names(result.held.info), []
    best = _best_match(data, asked, result, names)
    if best is not None and ("axis" in asked or shared_names(field_names(best[0].info), names)):
        return best
    with suppress(InputError):
        own = shared_names(field_names(open_data(data, **asked | {"field": None}, all_fields=True).info), names)
    if best is not None and own:
        wanted = ", ".join(field_names(best[0].info))
        raise InputError(f"the result has no field {wanted}: it has {list_columns(names)}")
    attempts = [{"field": own or names} | asked, asked] if is_path(data) or own else [asked]
    return best or next(_attempt(data, attempts))


def _best_match(data: Any, asked: Keywords, result: Result, names: list[str]) -> tuple[Source, Keywords] | None:
    """Of the maps that open, prefer the one on the result's grid, then with no other levels, then with its header."""
    held, best, best_fits = result.held.info, None, (False, False, False)
    with suppress(InputError):
        for source, keywords in _attempt(data, _attempts(data, asked, result, names)):
            info = source.info
            same_header = info.cards == held.cards or not isinstance(info.grid, Healpix)
            fits = same_pixels(info.grid, held.grid), len(info.columns) <= len(held.columns), same_header
            if "nest" in keywords and "nest" not in asked and not fits[0]:
                continue  # the result's ordering says nothing of another map's
            if best is None or fits > best_fits:
                best, best_fits = (source, keywords), fits
            if all(fits[1:]) and (fits[0] or not isinstance(info.grid, Healpix)):  # only HEALPix has grids to try
                break
    return best


def _attempts(data: Any, asked: Keywords, result: Result, names: list[str]) -> Iterator[Keywords]:
    """Yield the choices that the result may have been made with, the likeliest first."""
    held = result.held.info
    others: list[Keywords] = [{}]
    if isinstance(held.grid, Healpix) and result.kind != "map":
        others.append({"nest": held.nest})
    for other in others:
        for selection in _selections(held, asked.get("select", {})):
            yield {"field": names} | other | asked | {"select": selection}
    for hdu in _fits_hdus(data):
        yield {"field": names, "hdu": hdu} | asked
    if isinstance(held.grid, Healpix):
        yield {"field": names, "multiorder_nside": held.nside} | asked


def _attempt(data: Any, attempts: Iterator[Keywords] | list[Keywords]) -> Iterator[tuple[Source, Keywords]]:
    """Yield each way in which `data` opens. If there is none, raise the first error."""
    errors, opened = [], False
    for keywords in attempts:
        try:
            source = open_data(data, **keywords)
        except InputError as error:
            errors.append(error)
        else:
            opened = True
            yield source, keywords
    if not opened:
        raise errors[0]


def _fits_hdus(data: Any) -> list[int | None]:
    """Return the HDUs with maps after the first, if `data` names a FITS file."""
    from fasthp.io.fits.fits_map import find_maps

    with suppress(InputError, OSError):
        if is_path(data) and not is_url(data):
            return [stored.number for stored in find_maps(Path(data))[1:]]
    return []


def _selections(held: MapInfo, asked: Mapping[str, object]) -> list[dict[str, object]]:
    """Return `asked` with the single values that `held` has of other dimensions, then with fewer, then alone."""
    record = Record.from_json(held.dataset)
    single = {name: c for name, c in record.coordinates.items() if c.values.size == 1}
    single = {name: c for name, c in single.items() if name.casefold() not in map(str.casefold, asked)}
    if "time" in map(str.casefold, asked):
        single = {name: c for name, c in single.items() if _date(c) is None}
    along = {name: _label(c) for name, c in single.items() if c.dims == (name,) and name != record.time}
    scalars = {name: _label(c) for name, c in single.items() if not c.dims}  # as xarray's `sel` leaves them
    undated = {name: label for name, label in along.items() if _date(single[name]) is None}
    selections: list[dict[str, object]] = []
    for inferred in along, along | scalars, undated, {}:
        if inferred | dict(asked) not in selections:
            selections.append(inferred | dict(asked))
    return selections


def _date(coordinate: Coordinate) -> Times | None:
    times = Times((), *(str(coordinate.attributes.get(*entry)) for entry in (("units", ""), ("calendar", "standard"))))
    if coordinate.values.size == 1 and is_numeric(coordinate.values.dtype) and has_dates(times):
        return replace(times, values=(float(coordinate.values.item()),))
    return None


def _label(coordinate: Coordinate) -> object:
    date = _date(coordinate)
    return coordinate.values.item() if date is None else format_time(date.values[0], date)
