"""Making the fields, steps and pixels of a result correspond to those of an input."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Real
from typing import NamedTuple

import numpy as np

from fasthp.errors import InputError
from fasthp.field import Field
from fasthp.io.masks import check_same_frame
from fasthp.io.source import MapInfo, Source, Times, at_steps
from fasthp.io.table import find_column, list_columns
from fasthp.io.times import convert_times, describe_times, find_steps
from fasthp.report.opening import column_names, field_names, shared_names, single_values, times_of
from fasthp.sphere.grids import same_pixels


@dataclass(frozen=True)
class Pairing:
    """An input and a result on one grid, with as many steps. `columns` are the result's, for each of the input's."""

    truth: Source
    result: Source
    columns: Sequence[int]
    notes: Sequence[str] = ()


class Level(NamedTuple):
    """A column's coordinates, by name."""

    along: Mapping[str, object]  # the axes of its map
    stated: Mapping[str, object]  # those, and the coordinates that have a single value


def pair_up(truth: Source, held: Field | Source, *, fill_gaps: bool) -> Pairing:
    check_same_frame(truth.info, held.info, "the result")
    result = _evaluated(held, truth.info, fill_gaps) if isinstance(held, Field) else held
    named = truth.info
    if named.axes and result.info.axes and not result.info.columns[0].title:  # FITS columns, met by their levels
        named = replace(named, columns=tuple(replace(column, title="") for column in named.columns))
    columns = _columns(named, result.info)
    notes = [*truth.notes, *_column_notes(named, result.info, columns), *_coordinate_notes(truth.info, held.info)]
    if isinstance(held, Field):
        if not same_pixels(truth.info.grid, held.info.grid):
            notes.append(f"the model was fitted on {held.info.grid}, and is evaluated on {truth.info.grid}")
        return Pairing(truth, result, columns, notes)
    if fill_gaps:
        raise InputError("only a model can fill gaps: leave out --fill-gaps")
    if not same_pixels(truth.info.grid, held.info.grid):
        grids = f"the input is on {truth.info.grid}" + (
            " and the result has other coordinates"
            if str(truth.info.grid) == str(held.info.grid)
            else f" and the result on {held.info.grid}"
        )
        raise InputError(f"{grids}: give the model as the result, or render it with --like INPUT")
    wanted = _times_for(truth.info, held.info)
    if wanted is None or held.info.times is None:
        return Pairing(truth, held, columns, notes)
    steps = _shared_steps(wanted, held.info.times)
    if len(steps) < truth.info.steps:
        notes.append(
            f"the result has {len(steps):,} of the input's {truth.info.steps:,} steps: only those are compared"
        )
    return Pairing(at_steps(truth, list(steps)), at_steps(held, list(steps.values())), columns, notes)


def _evaluated(field: Field, truth: MapInfo, fill_gaps: bool) -> Source:
    """Return the model at the input's pixels, times and levels."""
    wanted: dict[str, Sequence[object]] = {name: (value,) for name, value in single_values(truth).items()}
    wanted |= {axis.name: axis.values for axis in truth.axes}
    select = {a.name: wanted[a.name] for a in field.info.axes if wanted.get(a.name, a.values) != a.values}
    return field.on(truth.grid, _times_for(truth, field.info), select=select, fill_gaps=fill_gaps)


def _columns(truth: MapInfo, held: MapInfo) -> list[int]:
    """Match fields by name, or in order if the two have no name in common; and then their levels by value."""
    wanted, names = field_names(truth), field_names(held)
    shared = shared_names(wanted, names)
    if shared == wanted:
        partners = {name: names[int(find_column([name.strip() for name in names], name) or 0)] for name in wanted}
    elif not shared and len(wanted) == len(names):
        partners = dict(zip(wanted, names, strict=True))
    else:
        lacking = ", ".join(name for name in wanted if name not in shared)
        raise InputError(f"the result has no field {lacking}: it has {list_columns(names)}; choose with --field")
    candidates: dict[str, list[int]] = {}
    for place, name in enumerate(column_names(held)):
        candidates.setdefault(name, []).append(place)
    ours, theirs = _coordinates(truth), _coordinates(held)
    columns = []
    for place, name in enumerate(column_names(truth)):
        found = (other for other in candidates[partners[name]] if _same_level(ours[place], theirs[other]))
        if (other := next(found, None)) is None:
            raise InputError(f"the result has no {truth.labels[place]}: choose a level that both have with --select")
        columns.append(other)
    return columns


def _coordinates(info: MapInfo) -> list[Level]:
    single = single_values(info)
    places = (() if column.title else enumerate(column.places) for column in info.columns)
    along = ({info.axes[a].name: info.axes[a].values[p] for a, p in own if p is not None} for own in places)
    return [Level(own, single | own) for own in along]


def _same_level(one: Level, other: Level) -> bool:
    """Single values that differ get a note, but a place on an axis must be met."""
    pairs = ((one.stated.get(name), other.stated.get(name)) for name in {*one.along, *other.along})
    return all(
        a == b or (isinstance(a, Real) and isinstance(b, Real) and math.isclose(a, b, rel_tol=1e-6)) for a, b in pairs
    )


def _column_notes(truth: MapInfo, held: MapInfo, columns: Sequence[int]) -> list[str]:
    notes = []
    for ours, theirs in zip(truth.columns, (held.columns[place] for place in columns), strict=True):
        if (ours.title or ours.name).casefold() != (theirs.title or theirs.name).casefold():
            notes.append(f"the input's {ours.name} is compared with the result's {theirs.name}")
        if ours.unit and theirs.unit and ours.unit != theirs.unit:
            notes.append(f"the input's {ours.name} is in {ours.unit} and the result's in {theirs.unit}, unconverted")
    return list(dict.fromkeys(notes))


def _coordinate_notes(truth: MapInfo, held: MapInfo) -> list[str]:
    ours, theirs = single_values(truth), single_values(held)
    differing = (name for name in ours if name in theirs and str(ours[name]) != str(theirs[name]))
    names = [name for name in differing if ours[name] != theirs[name]]  # NaN is no difference, and 850.0 is 850
    return [f"the input has {name}={ours[name]} and the result {name}={theirs[name]}" for name in names]


def _times_for(truth: MapInfo, held: MapInfo) -> np.ndarray | None:
    """Return the input's times in the result's units, or None if neither is a series."""
    if held.times is None:
        if truth.times is not None:
            raise InputError(
                f"the result is one map, and the input has {describe_times(truth.times)}:"
                " choose with --select time=VALUE"
            )
        return None
    times = times_of(truth)
    if times is None:
        raise InputError(f"the result has {describe_times(held.times)}, and the input is one map with no date")
    return convert_times(times, held.times)


def _shared_steps(wanted: np.ndarray, times: Times) -> dict[int, int]:
    """Return the step of `times` for each place in `wanted` that has one."""
    steps = {}
    for place, time in enumerate(wanted):
        with suppress(InputError):
            steps[place] = find_steps(time, times)[0]
    if not steps:
        raise InputError(f"the input has none of the result's times, which are {describe_times(times)}")
    return steps
