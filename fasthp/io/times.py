"""Between dates and the numbers of a time axis, in any of CF's calendars."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from fasthp.errors import InputError
from fasthp.io.source import Times

_DAY = re.compile(r"(-?\d{4,})[-/.](\d\d?)(?:[-/.](\d\d?))?(?:[T ]+(\d.*))?")
_DAY_FIRST = re.compile(r"^(\d\d?)\.(\d\d?)\.(\d{4})")  # with slashes, the month may be first
_SINCE = re.compile(r"([a-z_]+?)s?\s+(?:since|after|from|ref|@)\s+(-?\d+)(.*)", re.I)
_ABSOLUTE = re.compile(r"(day|month|year) as %Y(%m)?(%d)?(\.%f)?")  # CDO's dates
_CALENDARS = {"": "standard", "none": "standard", "360": "360_day", "365": "noleap", "366": "all_leap"}
_CALENDARS |= {"no_leap": "noleap", "365_days": "noleap", "360_days": "360_day"}
_UNITS = {  # the spellings of each unit, as a number of one that cftime knows or of months
    r"n(ano)?s?(ec|econd)?": (1e-9, "seconds"),
    r"us?|usec|microsec(ond)?": (1, "microseconds"),
    r"ms?|msec|millisec(ond)?": (1, "milliseconds"),
    r"s|sec(ond)?": (1, "seconds"),
    r"min(ute)?": (1, "minutes"),
    r"h|hr|hour": (1, "hours"),
    r"d|day": (1, "days"),
    r"week": (7, "days"),
    r"common_year": (365, "days"),
    r"julian_year": (365.25, "days"),
    r"mon(th)?": (1, "months"),
    r"a|yr|year": (12, "months"),
}
_NEAR = 1e-3  # of the shortest step: how near a time must be to count as a step


def has_dates(times: Times) -> bool:
    return " since " in times.units


def stated_times(values: Any, units: str, calendar: str) -> Times:
    """Return a coordinate's numbers, in their order, in units that cftime reads and that have a fixed length.

    Months, years and CDO's dates become days, so that steps are spaced by their real intervals.
    """
    values, calendar = np.asarray(values, np.float64), _CALENDARS.get(calendar.strip().lower(), calendar.strip())
    with suppress(InputError, OverflowError, ValueError):  # times that are not understood stay numbers
        if absolute := _ABSOLUTE.fullmatch(units):
            return _from_absolute(values, absolute[1], calendar)
        if since := _SINCE.fullmatch(units):
            known = [unit for spellings, unit in _UNITS.items() if re.fullmatch(spellings, since[1], re.I)]
            epoch = since[2].zfill(0 if since[3][1:4].isalpha() else 4) + since[3]  # year 1 is often just 1
            for factor, unit in known:
                start = _split_dates(np.array([epoch]))[0]
                return _from_epoch(values * factor, unit, start, Times((), units, calendar))
    return Times(tuple(values.tolist()), units, calendar)


def _from_epoch(values: np.ndarray, unit: str, epoch: np.ndarray, stated: Times) -> Times:
    year, month, day = epoch[:3].astype(int).tolist()
    midnight = replace(stated, units=f"days since {year:04}-{month:02}-{day:02}")
    start = _dates(epoch[3:] / 86400, midnight)[0]
    times = replace(stated, units=f"{'days' if unit == 'months' else unit} since {start.isoformat(' ')}")
    if unit == "months":
        first = 12 * year + month - 1.0
        values = _days_at(first + values, times) - _days_at(np.array([first]), times)
    with suppress(InputError):  # the file's own words stay where cftime reads them alike
        times = stated if all(_dates(np.arange(2.0), stated) == _dates(np.arange(2.0), times)) else times
    return replace(times, values=tuple(values.tolist()))


def _from_absolute(values: np.ndarray, unit: str, calendar: str) -> Times:
    times, whole = Times((0,), "days since 1900-01-01 00:00:00", calendar), np.floor(values)
    if unit == "day":
        seconds = (values % 1 * 86400).round()
        days = _numbers(np.stack([whole // 10000, whole // 100 % 100, whole % 100, seconds], 1), times)
    else:
        days = _days_at(12 * values if unit == "year" else 12 * (whole // 100) + values % 100 - 1, times)
    return replace(times, values=tuple(days.tolist()))


def _days_at(months: np.ndarray, times: Times) -> np.ndarray:
    """Return the times at these numbers of months from the start of year 0."""
    whole = np.floor(months)
    start, end = (_numbers(np.stack([n // 12, n % 12 + 1, n * 0 + 1, n * 0], 1), times) for n in (whole, whole + 1))
    return start + (months - whole) * (end - start)


def parse_times(values: Any, times: Times) -> np.ndarray:
    """Return ISO texts, dates of NumPy, Python or cftime, or plain numbers, as float64 in the axis's units.

    An empty text or NaT gives NaN.
    """
    array = np.asarray(values)
    if array.dtype.kind in "iuf":
        return array.astype(np.float64)
    flat = array.ravel()
    if array.dtype.kind == "M":
        return _numbers(_split_datetime64(flat), times).reshape(array.shape)
    if array.dtype.kind == "O":
        flat = np.array([value.isoformat() if hasattr(value, "isoformat") else str(value) for value in flat], str)
    return _from_texts(np.strings.strip(flat.astype(str)), times).reshape(array.shape)


def find_steps(values: Any, times: Times) -> list[int]:
    """Return the step at each of these times, or raise InputError."""
    wanted, steps = parse_times(values, times).ravel(), np.array(times.values, np.float64)
    nearest = np.searchsorted((steps[1:] + steps[:-1]) / 2, wanted)
    missed = ~(np.abs(steps[nearest] - wanted) <= _NEAR * (np.diff(steps).min() if len(steps) > 1 else 1e-2))
    if missed.any():
        asked, near = (format_time(numbers[missed][0], times) for numbers in (wanted, steps[nearest]))
        raise InputError(f"there is no step at {asked}; the nearest is {near}, of {describe_times(times)}")
    return nearest.tolist()


def convert_times(other: Times, times: Times) -> np.ndarray:
    """Return the steps of `other` in the units of `times`. Between calendars, a date keeps its year, month and day."""
    values = np.array(other.values, np.float64)
    if (other.units, _calendar(other)) == (times.units, _calendar(times)):
        return values
    if has_dates(other) and has_dates(times):
        return parse_times(_dates(values, other), times)
    if has_dates(other) or has_dates(times) or (other.units and times.units):
        theirs, ours = (axis.units or "bare numbers" for axis in (other, times))
        raise InputError(f"times in {theirs} cannot be turned into {ours}: give them with --time")
    return values


def format_time(value: float, times: Times) -> str:
    """Return an ISO date, or the number where the axis has no dates. `parse_times` reads either."""
    if has_dates(times) and np.isfinite(value):
        with suppress(InputError):
            date = _dates(np.array([value], np.float64), times)[0]
            return date.isoformat().removesuffix(":00")
    return f"{value:.15g}"


def describe_times(times: Times) -> str:
    first, last = (format_time(times.values[end], times) for end in (0, -1))
    return f"{len(times.values):,} steps from {first} to {last}" if len(times.values) > 1 else f"1 step, at {first}"


def _calendar(times: Times) -> str:
    return times.calendar.lower()


@contextmanager
def _calendar_options(times: Times) -> Iterator[dict[str, Any]]:
    """Yield cftime's options for an axis, and make its errors ours."""
    if not has_dates(times):
        raise InputError(
            f"the times are plain numbers, not dates: give a number from {min(times.values, default=0):.15g}"
        )
    year_zero = re.search(r" since +0+-", times.units)  # as climatologies have it, whatever their calendar
    with warnings.catch_warnings(action="ignore"):
        try:
            yield {"calendar": _calendar(times), "has_year_zero": True if year_zero else None}
        except (OverflowError, TypeError, ValueError) as error:
            raise InputError(f"no such date in {times.units}, calendar {times.calendar} ({error})") from error


def _dates(values: np.ndarray, times: Times) -> np.ndarray:
    import cftime

    with _calendar_options(times) as options:
        return cftime.num2date(values, times.units, **options)


def _from_texts(texts: np.ndarray, times: Times) -> np.ndarray:
    texts = np.where(np.isin(texts, ("", "NaT", "None")), "nan", texts)
    with suppress(ValueError):
        return texts.astype(np.float64)
    with suppress(ValueError, UserWarning), warnings.catch_warnings(action="error"):
        if (np.strings.find(texts, "-") == 4).all():  # NumPy reads plain ISO dates, and pandas is slow to import
            return parse_times(texts.astype("M8[us]"), times)
    import pandas as pd

    places, unique = pd.factorize(texts)
    numbers = np.array(pd.to_numeric(unique, errors="coerce"), np.float64)
    dated = np.isnan(numbers) & (unique != "nan")
    numbers[dated] = _numbers(_split_dates(unique[dated]), times)
    return numbers[places]


def _split_dates(texts: np.ndarray) -> np.ndarray:
    """Return the year, month, day and seconds [n, 4] of each text. The day need not be a Gregorian one."""
    fields = _split_datetime64(_iso(texts))
    for place in np.flatnonzero(np.isnan(fields[:, 0])):
        text = _DAY_FIRST.sub(r"\3-\2-\1", texts[place]).removesuffix("UTC").removesuffix("GMT").strip()
        if match := _DAY.fullmatch(text):
            clock = _iso([f"1970-01-01 {(match[4] or '00').replace(',', '.')}"])[0] - np.datetime64(0, "s")
            fields[place] = int(match[1]), int(match[2]), int(match[3] or 1), clock / np.timedelta64(1, "s")
        elif re.fullmatch(r"\d\d?[- ][a-z]{3}[- ]\d{4}.*", text, re.I):  # such as 1-JAN-1900
            fields[place] = _split_datetime64(_iso([text], "mixed"))[0]
        if np.isnan(fields[place]).any():
            asked = str(texts[place])
            raise InputError(f"the time {asked!r} is neither a number nor a date, year first, like 2024-01-31T18:00")
    return fields


def _iso(texts: Any, form: str = "ISO8601") -> np.ndarray:
    import pandas as pd

    return pd.to_datetime(texts, format=form, utc=True, errors="coerce").tz_localize(None).to_numpy()


def _split_datetime64(dates: np.ndarray) -> np.ndarray:
    months, days = dates.astype("M8[M]"), dates.astype("M8[D]")
    number = np.where(np.isnat(dates), np.nan, months.astype(np.int64))
    day, seconds = (days - months) / np.timedelta64(1, "D"), (dates - days) / np.timedelta64(1, "s")
    return np.stack([1970 + number // 12, number % 12 + 1, day + 1, seconds], 1)


def _numbers(fields: np.ndarray, times: Times) -> np.ndarray:
    """Find each day of `_split_dates` in the calendar, which is slow, and add the time of day, which is not."""
    import cftime

    known = np.isfinite(fields).all(axis=1)
    _, firsts, places = np.unique(fields[known, :3] @ [10000, 100, 1], return_index=True, return_inverse=True)
    numbers = np.full(len(fields), np.nan)
    with _calendar_options(times) as options:
        days = [(1970, 1, 1), (1970, 1, 2), *fields[known][firsts, :3].astype(int).tolist()]
        found = np.asarray(cftime.date2num([cftime.datetime(*day, **options) for day in days], times.units, **options))
    numbers[known] = found[2:][places] + fields[known, 3] * (found[1] - found[0]) / 86400
    return numbers
