"""Parsing of the dates and times in access rules."""

from datetime import UTC, datetime

import pytest

from rangegate.gallery.access.rule_parser import parse_timestamp
from rangegate.gallery.access.rules import parse_time_zone


@pytest.mark.parametrize(
    ("text", "date_order", "expected"),
    [
        ("15/08/27", "dmy", "2027-08-15T23:59:59.999Z"),
        ("08/15/27", "mdy", "2027-08-15T23:59:59.999Z"),
        ("15-Aug-27", None, "2027-08-15T23:59:59.999Z"),
        ("15.08.27 09:00", "dmy", "2027-08-15T09:00:00.000Z"),
        ("2031-06-30 0900", None, "2031-06-30T09:00:00.000Z"),
        ("2031-06-30 09", None, "2031-06-30T09:00:00.000Z"),
        ("2031-06-30 18:00-05:00", None, "2031-06-30T23:00:00.000Z"),
        ("2031-06-30T03:00-05:00", None, "2031-06-30T08:00:00.000Z"),
        ("20310630", None, "2031-06-30T23:59:59.999Z"),
    ],
)
def test_end_date_is_parsed(text, date_order, expected):
    assert parse_timestamp(text, UTC, date_order, is_period_end=True) == expected


@pytest.mark.parametrize(
    "text", ["15/08/27", "2031-06-30-0900", "2031-06-30+02:00", "2031-06-30x09"]
)
def test_ambiguous_date_is_rejected(text):
    with pytest.raises(ValueError, match="write it"):
        parse_timestamp(text, UTC, is_period_end=True)


@pytest.mark.parametrize("hours", [" 09:00-17:00", "T09:00-17:00", " 08:00-12:00", " 09-17"])
def test_range_of_hours_is_not_read_as_offset(hours):
    with pytest.raises(ValueError, match="range of hours"):
        parse_timestamp(f"2031-06-30{hours}", UTC, is_period_end=True)


def test_relative_dates_use_given_time_zone():
    now, auckland = datetime(2027, 1, 4, 23, tzinfo=UTC), parse_time_zone("Pacific/Auckland")
    assert (
        parse_timestamp("Today", auckland, is_period_end=True, now=now)
        == "2027-01-05T10:59:59.999Z"
    )
    assert parse_timestamp("yesterday", auckland, now=now) == "2027-01-03T11:00:00.000Z"
