"""Levels, frequencies and members in a FITS table: a column for each, and cards that say which it is.

AXNAMa, AXUNIa and AXSPCa give the name, the unit and the spacing of axis a. Column n belongs to the variable TVARn,
and lies at the value TAXa_n.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from fasthp.errors import InputError
from fasthp.io.fits.hdus import FitsColumn
from fasthp.io.source import Axis, Cards, Column, MapInfo
from fasthp.io.table import Choices, find_column
from fasthp.sphere.grids import Healpix

MAX_AXES = 9  # a keyword has room for one digit


def column_titles(info: MapInfo) -> list[str]:
    """Return what a table calls each column, such as `t_level_850`."""
    return [
        label if column.title or label == column.name else re.sub(r"\W+", "_", label.replace("=-", "=m"))
        for column, label in zip(info.columns, info.labels, strict=True)
    ]


def axis_cards(info: MapInfo, first: int) -> Cards:
    """Return the cards of a table in which the map's columns are numbered from `first`."""
    cards: Cards = {}
    for number, axis in enumerate(info.axes, 1):
        cards |= {f"AXNAM{number}": axis.name, f"AXUNI{number}": axis.unit, f"AXSPC{number}": axis.spacing}
    for field, column in enumerate(info.columns, first):
        places = [(axis, place) for axis, place in enumerate(column.places) if place is not None]
        cards |= {f"TVAR{field}": column.name} if places else {}
        cards |= {f"TAX{axis + 1}_{field}": info.axes[axis].values[place] for axis, place in places}
    return cards


def read_axes(cards: Cards, columns: Sequence[FitsColumn]) -> MapInfo | None:
    """Return the axes and the columns along them, or None if the table no longer holds what its cards describe."""
    numbers = [number for number in range(1, MAX_AXES + 1) if f"AXNAM{number}" in cards]
    stated = [[cards.get(f"TAX{number}_{column.number}") for column in columns] for number in numbers]
    listed = [list(dict.fromkeys(value for value in values if value is not None)) for values in stated]
    axes = tuple(
        Axis(str(cards[f"AXNAM{n}"]), tuple(values), str(cards.get(f"AXUNI{n}", "")), str(cards.get(f"AXSPC{n}")))  # type: ignore[arg-type]
        for n, values in zip(numbers, listed, strict=True)
    )
    placed = []
    for column, *values in zip(columns, *stated, strict=True):
        places = tuple(None if value is None else own.index(value) for value, own in zip(values, listed, strict=True))
        name = cards.get(f"TVAR{column.number}")
        own = column.column if name is None else replace(column.column, name=str(name), title=column.column.name)
        placed.append(replace(own, places=places))
    with suppress(InputError, IndexError):
        # The record holds only whole variables, and only possible axes.
        info = MapInfo.from_json(MapInfo(Healpix(1), tuple(placed), axes=axes).to_json())
        if list(info.columns) == placed:
            return _without_made_titles(info)
    return None


def _without_made_titles(info: MapInfo) -> MapInfo:
    columns = list(info.columns)
    made = column_titles(replace(info, columns=tuple(replace(column, title="") for column in columns)))
    for variable in info.variables:
        if all(columns[place].title.rstrip("_") == made[place] for place in variable.columns):
            for place in variable.columns:
                columns[place] = replace(columns[place], title="")
    return replace(info, columns=tuple(columns))


def choose(info: MapInfo, choices: Choices) -> tuple[list[int], tuple[Column, ...], tuple[Axis, ...]]:
    """Return the places of the chosen variables' columns, those columns, and the axes that they still have."""
    variables, picks = info.variables, _picks(info.axes, choices)
    chosen = [variables[place] for place in choices.columns([variable.name for variable in variables])]
    kept = sorted({axis for variable in chosen for axis in variable.axes} - picks.keys())
    places = [
        place
        for variable in chosen
        for place in variable.columns
        if all(info.columns[place].places[axis] in (None, pick) for axis, pick in picks.items())
    ]
    columns = []
    for column in (info.columns[place] for place in places):
        own = tuple(column.places[axis] for axis in kept)
        columns.append(replace(column, places=own, title=column.title if set(own) - {None} else ""))
    return places, tuple(columns), tuple(info.axes[axis] for axis in kept)


def list_values(axis: Axis) -> str:
    return ", ".join(str(value).removesuffix(".0") for value in axis.values)


def _picks(axes: Sequence[Axis], choices: Choices) -> dict[int, int]:
    picks, names = dict.fromkeys(range(len(axes) * choices.first_of_each), 0), [axis.name for axis in axes]
    for name, value in choices.select.items():
        if (number := find_column(names, name)) is not None:
            picks[number] = _place(axes[number], str(value).strip())
        elif not choices.lenient:
            raise InputError(f"there is no dimension {name!r} to select from; the map has {', '.join(names)}")
    return picks


def _place(axis: Axis, text: str) -> int:
    try:
        return axis.values.index(text if isinstance(axis.values[0], str) else float(text))
    except ValueError:
        raise InputError(f"{axis.name} has no value {text}; its values are {list_values(axis)}") from None
