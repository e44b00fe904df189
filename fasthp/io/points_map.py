"""Scattered points with values, from a CSV file."""

from pathlib import Path

import numpy as np

from fasthp.errors import InputError
from fasthp.io.axes import scattered_grid
from fasthp.io.choices import Choices, find_column, list_columns
from fasthp.io.coding import Coding
from fasthp.io.map_info import Column, MapInfo
from fasthp.io.points import read_table
from fasthp.io.record import Record
from fasthp.io.source import Source
from fasthp.io.table import ArrayTable, StoredMap, TableMap


class PointsMap(StoredMap):
    kind, ordering = "CSV file", None

    def __init__(self, path: Path) -> None:
        self._table = table = read_table(path)
        self._header = [_as_unicode(name) for name in table.header]
        others = [place for place, name in enumerate(self._header) if name and place not in table.places.values()]
        self._values = [place for place in others if table.has_numbers(place)]
        if not self._values:
            raise InputError("the table has no column of numbers besides the coordinates")

    def names(self) -> list[str]:
        return [self._header[place] for place in self._values]

    def open(self, choices: Choices) -> Source:
        names = self.names()
        if len(names) > 1 and not (choices.fields or choices.all_fields):
            raise InputError(f"there are several columns of numbers: choose with --field from {list_columns(names)}")
        if (choices.ordering and not choices.lenient) or choices.multiorder_nside is not None:
            raise InputError("only a HEALPix map has an ordering or an Nside: leave that flag out")
        chosen, rows = choices.columns(names), self._rows(choices)
        grid, known = scattered_grid(self._table.lat[rows], self._table.lon[rows])
        values = [self._table.numbers(self._values[place])[rows[known]] for place in chosen]
        units = [_as_unicode(unit) for unit in self._table.units or [""] * len(self._header)]
        columns = tuple(Column(names[place], units[self._values[place]], "float64") for place in chosen)
        info = MapInfo(grid, columns, dataset=Record().to_json())
        return TableMap(info, ArrayTable(values), [Coding(np.dtype(np.float64))] * len(values), nest=True)

    def _rows(self, choices: Choices) -> np.ndarray:
        """Return the rows that have the selected texts. They must be of one time."""
        table, kept = self._table, np.ones(len(self._table.rows), bool)
        for name, value in choices.select.items():
            place = find_column(self._header, name)
            if name.casefold() == "time" and table.time is not None:
                cells = table.time
            elif place is not None:
                cells = np.array(table.cells(place), object)
            else:
                raise InputError(f"there is no column {name!r} to select by; the columns are {', '.join(self._header)}")
            kept &= cells == str(value).strip()
            if not kept.any():
                raise InputError(f"no row has {name}={value}; some have {', '.join(np.unique(cells)[:6])}")
        kept &= np.isfinite(table.lon + table.lat)
        if table.time is not None and len(times := np.unique(table.time[kept])) > 1 and not choices.first_of_each:
            raise InputError(
                f"the points have {len(times):,} times, and make one map: choose with --select time=VALUE, such as"
                f" {times[-1]!s}, or rename that column to use them all"
            )
        return np.flatnonzero(kept)


def _as_unicode(cell: str) -> str:
    return cell.strip().encode(errors="replace").decode()
