"""Tables of points in CSV files, as spreadsheets save them, and in DataFrames."""

import codecs
import csv
import io
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np

from fasthp.errors import InputError
from fasthp.io.cf.axes import degrees_per, scattered_grid
from fasthp.io.cf.record import Record
from fasthp.io.files import atomic_output, naming
from fasthp.io.source import Cards, Column, MapInfo, Source, check_columns
from fasthp.io.storage import unique_names
from fasthp.io.table import ArrayTable, Choices, Coding, StoredMap, TableMap, find_column, list_columns

MAX_CSV_LINES = 10_000_000
MAX_CSV_BYTES = 2 << 30
_TITLE_LINES = 200
_HEAD_CHARACTERS = 1 << 20
_LONGEST_TIME = 48  # every text of an array takes the room of the longest
_DELIMITERS = ",;\t|"
_UNIT = r"([ _]*[(\[].*[)\]]|[ _]*(°.?|deg(rees?)?|dd))?"
_EPOCH = r"([ _]?(j?2000|icrs))?"
_POSITIONS = {  # by frame, in the order of preference. None is the map's own
    None: (r"(decimal)?(lon|long|lng|longitude)", r"(decimal)?(lat|latitude)"),
    "equatorial": (rf"(ra|right[ _]?ascension){_EPOCH}", rf"(dec?|decl|declination){_EPOCH}"),
    "Galactic": (r"g(al(actic)?)?[ _]?lon(gitude)?", r"g(al(actic)?)?[ _]?lat(itude)?"),
    "ecliptic": (r"e(cl(iptic)?)?[ _]?lon(gitude)?", r"e(cl(iptic)?)?[ _]?lat(itude)?"),
}
_NOT_DEGREES = r".*[(\[]\s*(h|hr|hours?|hourangle|hms|h:m:s)\s*[)\]]"
_TIMES = {
    "time": r"(time|date[ _/]?time|timestamp|valid[ _]time)( ?\(?utc\)?)?",
    "date": r"date",
}
_DEGREES = r"[(\[]?(°|deg)\D*"
_TOTAL = r"(grand )?(totals?|sum):?"
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "--"}
_PLAIN = str.maketrans("\u2212", "-", "°\u00a0\u202f'\u2019")  # a typeset minus; marks that group thousands
_GROUPED = {".": r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?", ",": r"[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"}


@dataclass(frozen=True)
class PointsTable:
    header: list[str]
    rows: list[tuple[str, ...]]  # each as long as the header
    lines: list[int]  # of the rows, in the file
    delimiter: str
    newline: str
    encoding: str

    @cached_property
    def places(self) -> dict[str, int]:
        """The columns that are "lon", "lat", "time" and "date"."""
        return _find_columns(self.header)

    @property
    def frame(self) -> str | None:
        """The celestial frame that the names of the coordinates give, if any."""
        return _find_frame(self.header)

    def column(self, name: str) -> int | None:
        """Return the column of this name, which a unit in brackets may follow."""
        return next(iter(_named(self.header, re.escape(name) + _UNIT)), None)

    @cached_property
    def lon(self) -> np.ndarray:
        return self._coordinate("lon")

    @cached_property
    def lat(self) -> np.ndarray:
        return self._coordinate("lat")

    @cached_property
    def time(self) -> np.ndarray | None:
        """The texts of the time column, joined to those of a date column."""
        columns = [self.cells(self.places[name]) for name in ("date", "time") if name in self.places]
        if len(columns) == 2 and not any(":" in cell[:3] for cell in columns[1]):
            del columns[0]  # the time is not a time of day alone
        if not columns:
            return None
        texts = (" ".join(cells).strip().replace(",", ".") for cells in zip(*columns, strict=True))
        return np.array([text[:_LONGEST_TIME] for text in texts], str)

    @cached_property
    def decimal(self) -> str | None:
        """The decimal mark, as far as the coordinates or the delimiter show it."""
        for row in self.rows:
            for mark in ",.":
                if mark in row[self.places["lon"]] or mark in row[self.places["lat"]]:
                    return mark
        return "." if self.delimiter == "," else None

    @cached_property
    def units(self) -> tuple[str, ...] | None:
        """The row of units, which some data servers put under the header."""
        stated = self.rows and re.fullmatch(_DEGREES, self.rows[0][self.places["lon"]].strip(), re.I)
        return self.rows[0] if stated else None

    def cells(self, place: int) -> list[str]:
        """Return a column's texts. A row of units or of totals is no point, so its cells count as empty."""
        cells = [row[place].strip() for row in self.rows]
        if self.units is not None:
            cells[0] = ""
        if cells and any(re.fullmatch(_TOTAL, cell.strip(), re.I) for cell in self.rows[-1]):
            cells[-1] = ""
        return cells

    def has_numbers(self, place: int) -> bool:
        cells = (row[place].strip() for row in self.rows)
        present = islice((cell for cell in cells if cell.lower() not in _MISSING), 100)
        return any(re.fullmatch(r"[-+\u2212]?[.,]?\d[\d.,' \u00a0\u202f]*([eE][-+]?\d+)?", cell) for cell in present)

    def numbers(self, place: int, *, grouped: bool = True) -> np.ndarray:
        """Return a column as float64, NaN where a cell is empty. `grouped` allows marks between thousands."""
        cells = self.cells(place)
        decimal = (self.decimal or _decimal_of(cells)) if grouped else None
        if decimal == "." or not grouped:
            try:
                return np.array(cells, np.float64)
            except ValueError:
                pass
        values = np.empty(len(cells))
        for row, cell in enumerate(cells):
            try:
                values[row] = _number(cell, decimal, grouped)
            except ValueError:
                raise InputError(
                    f"line {self.lines[row]}: {self.header[place].strip()} is {cell[:40]!r}, which is not a plain"
                    " number: write it like -1234.5"
                ) from None
        return values

    def _coordinate(self, name: str) -> np.ndarray:
        values = self.numbers(self.places[name], grouped=False)
        values[np.isinf(values)] = np.nan
        in_brackets = re.search(r"[(\[](.*)[)\]]", self.header[self.places[name]])
        in_own_row = self.units[self.places[name]] if self.units else ""
        return values * degrees_per(in_brackets[1] if in_brackets else in_own_row)


@dataclass(frozen=True)
class _FrameTable(PointsTable):
    """The columns of a pandas DataFrame, which has no rows of text."""

    data: Any = None

    def cells(self, place: int) -> list[str]:
        return [str(cell).strip() for cell in self.data.iloc[:, place].astype(str)]

    def has_numbers(self, place: int) -> bool:
        return self.data.dtypes.iloc[place].kind in "biuf"

    def numbers(self, place: int, *, grouped: bool = True) -> np.ndarray:
        if not self.has_numbers(place):
            raise InputError(f"the column {self.header[place]!r} holds {self.data.dtypes.iloc[place]}, not numbers")
        return self.data.iloc[:, place].to_numpy(np.float64, copy=True, na_value=np.nan)


def frame_table(data: Any) -> PointsTable:
    """Wrap a DataFrame or a Series. The levels of an index count as columns where they are coordinates."""
    data = data.to_frame("value" if data.name is None else data.name) if data.ndim == 1 else data
    if not {"lon", "lat"} <= _find_columns(list(map(str, data.columns))).keys():
        data = data.reset_index([name for name in data.index.names if name is not None and name not in data])
    table = _FrameTable(list(map(str, data.columns)), [], [], ",", "", "", data)
    if not {"lon", "lat"} <= table.places.keys():
        raise InputError("no columns are named lon and lat, ra and dec, or glon and glat")
    _check_coordinates(table, lambda row: f"row {row}")
    return table


def read_points(path: str | Path) -> PointsTable:
    """Read a table whose header names a longitude and a latitude, in degrees."""
    with naming(path):
        return read_table(Path(path))


def read_table(path: Path) -> PointsTable:
    encoding = _check_size(path)
    with _open(path, "r", encoding) as file:
        head = io.StringIO(file.read(_HEAD_CHARACTERS), newline="").readlines()[:_TITLE_LINES]
        skipped, delimiter = _find_header(head)
        file.seek(0)
        padded = f"{delimiter} " in head[skipped]  # elsewhere, a cell's first space is its own
        reader = csv.reader(islice(file, skipped, None), delimiter=delimiter, strict=True, skipinitialspace=padded)
        header, rows, lines = _read_rows(reader, skipped)
    table = PointsTable(header, rows, lines, delimiter, "\r\n" if head[skipped].endswith("\r\n") else "\n", encoding)
    _check_coordinates(table, lambda row: f"line {lines[row]}")
    return table


def _check_coordinates(table: PointsTable, place_of: Callable[[int], str]) -> None:
    lat, lon = table.lat, table.lon  # a bad cell is refused now, under the file's name
    for row in np.flatnonzero(np.abs(lat) > 90.0005)[:1].tolist():
        where = f"{place_of(row)}: the latitude {lat[row]:g}, at longitude {lon[row]:g}"
        raise InputError(f"{where}, is not between -90 and 90")
    for name in (table.header[table.places[role]] for role in ("lon", "lat")):
        if re.fullmatch(_NOT_DEGREES, name.strip(), re.I):
            raise InputError(f"the column {name!r} is not in degrees: convert it")


def write_points(table: PointsTable, columns: Mapping[str, np.ndarray], path: str | Path) -> None:
    """Write the table atomically, in its own dialect, with `columns` added. A NaN leaves its cell empty."""
    added = unique_names([_as_text(name) for name in columns], [name.strip() for name in table.header])
    decimal = table.decimal or "."
    cells = [["" if x == "nan" else x.replace(".", decimal) for x in map(str, values)] for values in columns.values()]
    with atomic_output(path) as temporary, _open(temporary, "w", table.encoding) as file:
        writer = csv.writer(file, delimiter=table.delimiter, lineterminator=table.newline)
        writer.writerow([*table.header, *added])
        writer.writerows([*row, *new] for row, *new in zip(table.rows, *cells, strict=True))


def _as_text(name: str) -> str:
    """Keep a spreadsheet from taking a name for a formula."""
    name = " ".join(name.split())
    return f"'{name}" if name.startswith(("=", "+", "-", "@")) else name


def _open(path: Path, mode: str, encoding: str) -> IO[str]:
    # Bytes of another encoding pass through unchanged.
    return path.open(mode, encoding=encoding, errors="surrogateescape", newline="")


def _check_size(path: Path) -> str:
    """Refuse too large a file before parsing it, and return the encoding that keeps its byte-order mark, or none."""
    if path.stat().st_size > MAX_CSV_BYTES:
        raise InputError(f"the file is past the limit of {MAX_CSV_BYTES >> 30} GiB for CSV: split it")
    with path.open("rb") as file:
        marked = file.read(3) == codecs.BOM_UTF8
        lines = sum(max(map(block.count, b"\r\n")) for block in iter(lambda: file.read(1 << 20), b""))
    if lines > MAX_CSV_LINES + _TITLE_LINES:
        raise InputError(f"{lines:,} lines are past the limit of {MAX_CSV_LINES:,} points for CSV: split the file")
    return "utf-8-sig" if marked else "utf-8"


def _named(header: Sequence[str], pattern: str) -> list[int]:
    return [place for place, name in enumerate(header) if re.fullmatch(pattern, name.strip("# \t\u00a0"), re.I)]


def _find_frame(header: Sequence[str]) -> str | None:
    found = (frame for frame, names in _POSITIONS.items() if all(_named(header, name + _UNIT) for name in names))
    return next(found, None)


def _find_columns(header: Sequence[str]) -> dict[str, int]:
    lon, lat = _POSITIONS[_find_frame(header)]
    places: dict[str, int] = {}
    for role, pattern in {"lon": lon + _UNIT, "lat": lat + _UNIT, **_TIMES}.items():
        found = _named(header, pattern)
        if len(found) > 1 and role in ("lon", "lat"):
            raise InputError(f"both {header[found[0]]!r} and {header[found[1]]!r} name a coordinate: rename one")
        places |= {role: found[0]} if found else {}
    return places


def _find_header(lines: Sequence[str]) -> tuple[int, str]:
    """Return how many lines stand above the header, and the delimiter."""
    for number, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True), [])
            if {"lon", "lat"} <= _find_columns(cells).keys():
                return number, delimiter
    raise InputError(
        "no header row names the columns lon and lat, ra and dec, or glon and glat:"
        " add one, and save the file as CSV in UTF-8"
    )


def _read_rows(reader: Any, skipped: int) -> tuple[list[str], list[tuple[str, ...]], list[int]]:
    rows, lines = [], []
    try:
        header = next(reader)
        check_columns(width := len(header))
        for row in reader:
            if len(row) != width:
                if "".join(row[width:]).strip():
                    raise csv.Error(f"it has {len(row)} cells, and the header has {width}")
                row = row[:width] + [""] * (width - len(row))
            if "".join(row).strip():
                rows.append(tuple(row))  # unlike a list, the garbage collector stops visiting it
                lines.append(skipped + reader.line_num)
    except csv.Error as error:
        raise InputError(f"line {skipped + reader.line_num} is not well-formed CSV: {error}") from None
    return header, rows, lines


def _decimal_of(cells: Sequence[str]) -> str | None:
    """Return the mark of the first number in which it cannot be grouping thousands."""
    for cell in cells:
        for mark, other in (".,", ",."):
            if mark in cell and not re.fullmatch(_GROUPED[other], cell):
                return mark
    return None


def _number(cell: str, decimal: str | None, grouped: bool) -> float:
    if cell.lower() in _MISSING:
        return np.nan
    cell = cell.translate(_PLAIN)
    if grouped and decimal is not None and re.fullmatch(_GROUPED[decimal], cell):
        cell = cell.replace("," if decimal == "." else ".", "")
    elif grouped and decimal is None and any(re.fullmatch(form, cell) for form in _GROUPED.values()):
        raise ValueError("1.234 is either of two numbers")
    return float(cell.replace(",", "."))


class PointsMap(StoredMap):
    kind, ordering = "CSV file", None

    def __init__(self, table: PointsTable) -> None:
        self._table = table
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
        cards: Cards = {"COORDSYS": self._table.frame.upper()} if self._table.frame else {}
        info = MapInfo(grid, columns, cards=cards, dataset=Record().to_json())
        return TableMap(info, ArrayTable(values), [Coding(np.dtype(np.float64))] * len(values), nest=True)

    def _rows(self, choices: Choices) -> np.ndarray:
        """Return the rows that have the selected texts. They must be of one time."""
        table, kept = self._table, np.ones(len(self._table.lon), bool)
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
