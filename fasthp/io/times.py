"""Between dates and the numbers of a time axis, in any of CF's calendars."""

import datetime
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from fasthp.errors import InputError
from fasthp.io.source import Times

_DATE = re.compile(
    r"(-?\d{4,})[-/.](\d\d?)(?:[-/.](\d\d?)(?:[T ]+(\d\d?)(?::(\d\d?)(?::(\d\d?)(?:[.,](\d+))?)?)?)?)?"
    r" ?(?:Z|UTC|([+-])(\d\d):?(\d\d)?)?"
)
_DAY_FIRST = re.compile(r"^(\d\d?)\.(\d\d?)\.(\d{4})")  # with slashes, the month may be first
_NEAR = 1e-3  # of the shortest step: how near a time must be to count as a step


def has_dates(times: Times) -> bool:
    return " since " in times.units


def parse_times(values: Any, times: Times) -> np.ndarray:
    """Return ISO texts, dates of NumPy, Python or cftime, or plain numbers, as float64 in the axis's units.

    An empty text or NaT gives NaN.
    """
    array = np.asarray(values)
    if array.dtype.kind in "iuf":
        return array.astype(np.float64)
    flat = array.ravel()
    if array.dtype.kind == "M":
        return _from_datetime64(flat.astype("datetime64[us]"), times).reshape(array.shape)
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
        raise InputError(f"the times are plain numbers, not dates: give a number from {times.values[0]:.15g}")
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
    if ((np.strings.find(texts, "-") == 4) | (texts == "nan")).all():
        with suppress(ValueError), warnings.catch_warnings(action="ignore"):  # NumPy applies a time zone, and warns
            dates = np.where(texts == "nan", "NaT", texts).astype("datetime64[us]")
            return _from_datetime64(dates, times)
    return _one_by_one(texts, times)


def _from_datetime64(dates: np.ndarray, times: Times) -> np.ndarray:
    """Find each day in the calendar, which is slow, and add the time of day, which is not."""
    days = dates.astype("datetime64[D]")
    unique, places = np.unique(days, return_inverse=True)
    midnights = _one_by_one(np.where(np.isnat(unique), "nan", unique.astype(str)), times)[places]
    epoch, next_day = _one_by_one(np.array(["1970-01-01", "1970-01-02"]), times)
    return midnights + (dates - days) / np.timedelta64(1, "s") * (next_day - epoch) / 86400


def _one_by_one(texts: np.ndarray, times: Times) -> np.ndarray:
    import cftime

    unique, places = np.unique(texts, return_inverse=True)
    numbers, matches = np.empty(len(unique)), {}
    for place, text in enumerate(unique.tolist()):
        try:
            numbers[place] = float(text)
        except ValueError:
            if not (match := _DATE.fullmatch(_DAY_FIRST.sub(r"\3-\2-\1", text))):
                raise InputError(
                    f"the time {text!r} is neither a number nor a date, year first, like 2024-01-31T18:00"
                ) from None
            matches[place] = match
    if matches:
        with _calendar_options(times) as options:
            dates = [_date(match, options) for match in matches.values()]
            numbers[list(matches)] = cftime.date2num(dates, times.units, **options)
    return numbers[places]


def _date(match: re.Match[str], options: dict[str, Any]) -> Any:
    import cftime

    year, month, day, hour, minute, second, fraction, sign, zone_hours, zone_minutes = match.groups("0")
    clock = int(hour), int(minute), int(second), int(fraction.ljust(6, "0")[:6])
    zone = datetime.timedelta(hours=int(zone_hours), minutes=int(zone_minutes))
    date = cftime.datetime(int(year), int(month), int(day if match[3] else 1), *clock, **options)
    return date + zone if sign == "-" else date - zone
