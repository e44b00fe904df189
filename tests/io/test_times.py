import datetime

import cftime
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fasthp.errors import InputError
from fasthp.io.source import Times
from fasthp.io.times import convert_times, find_steps, format_time, parse_times

pytestmark = pytest.mark.filterwarnings("error")

HOURS = Times((0, 6, 30), "hours since 2020-01-01 00:00:0.0")
DAYS_360 = Times((15, 45), "days since 2001-1-1", "360_day")


@pytest.mark.parametrize(
    "value",
    [
        *("2020-01-02T06:30", " 2020-01-02 06:30:00.0Z", "2020/1/2 6:30", "2020-01-02T08:30+02:00", "30.5", 30.5),
        "2020/01/02 05:30-0100",
        "02.01.2020 06:30",
        np.datetime64("2020-01-02T06:30", "ns"),
        datetime.datetime(2020, 1, 2, 6, 30),
        datetime.datetime(2020, 1, 2, 7, 30, tzinfo=datetime.timezone(datetime.timedelta(hours=1))),
        cftime.datetime(2020, 1, 2, 6, 30),
    ],
)
def test_every_spelling_of_a_time(value):
    assert_array_equal(parse_times(value, HOURS), np.array(30.5), strict=True)
    assert_array_equal(parse_times([[value]] * 2, HOURS), [[30.5]] * 2)


def test_mixed_and_empty_cells():
    assert_array_equal(parse_times(["15", "", "2020-01-02", "2020-02"], HOURS), [15, np.nan, 24, 744])
    assert_array_equal(parse_times(["", "2020-01-02"], HOURS), [np.nan, 24])
    assert parse_times(np.array([], str), HOURS).shape == (0,)


@pytest.mark.parametrize("calendar", ["standard", "proleptic_gregorian", "noleap", "360_day", "julian"])
def test_dates_agree_with_cftime(calendar):
    times = Times((0,), "days since 1500-01-01", calendar)
    values = np.random.default_rng(0).integers(0, 8 * 200_000, 200) / 8
    texts = [date.isoformat() for date in cftime.num2date(values, times.units, calendar)]
    assert_allclose(parse_times(texts, times), values, rtol=0, atol=1e-9)
    assert_allclose([parse_times(format_time(value, times), times) for value in values[:20]], values[:20], atol=1e-9)


def test_calendars_of_models_and_climatologies():
    assert parse_times("2001-02-30", DAYS_360) == 59
    year_zero = Times((366,), "hour since 0000-01-01 00:00:00")
    assert (format_time(366, year_zero), parse_times("0000-01-16T06:00", year_zero)) == ("0000-01-16T06:00", 366)
    assert format_time(1.5, Times((0,), "months since 2000-01-01")) == "1.5"
    assert format_time(755880.0, Times((0,))) == "755880"


@pytest.mark.parametrize(
    ("value", "times", "message"),
    [
        ("01/02/2024", HOURS, "neither a number nor a date"),
        ("2001-01-31", DAYS_360, "no such date"),
        ("2020-02-30", HOURS, "no such date"),
        ("2020-01-01", Times((3, 4)), "plain numbers"),
    ],
)
def test_times_that_are_refused(value, times, message):
    with pytest.raises(InputError, match=message):
        parse_times(value, times)


def test_find_steps():
    assert find_steps(["2020-01-02T06", "0"], HOURS) == [2, 0]
    assert find_steps(5, Times((5,))) == [0]
    for value in ("2020-01-01T07", "nan", 31):
        with pytest.raises(InputError, match="no step at"):
            find_steps([value], HOURS)


def test_convert_times():
    assert_array_equal(convert_times(Times((1, 2.5), "days since 2019-12-31"), HOURS), [0, 36])
    assert_array_equal(convert_times(Times((59,), "days since 2001-01-01"), DAYS_360), [60])  # the first of March
    assert_array_equal(convert_times(Times((4, 5)), Times((0,))), [4, 5])
    with pytest.raises(InputError, match="bare numbers"):
        convert_times(Times((4, 5)), HOURS)
