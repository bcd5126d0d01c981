"""Evaluation of access rules, and detection of changes that widen them."""

from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rangegate.common.timestamps import get_current_time
from rangegate.gallery.access.rule_parser import apply_rule_changes
from rangegate.gallery.access.rules import Rules, list_widened_rules


def make_berlin_rules(**changes):
    return apply_rule_changes(
        Rules(), {"time_zone": "Europe/Berlin", **changes}, get_current_time()
    )


@pytest.mark.parametrize(
    ("changes", "timestamp", "is_allowed"),
    [
        ({"enabled": "No"}, "2027-01-04T12:00Z", False),
        ({"valid_from": "2027-01-05"}, "2027-01-04T22:59Z", False),
        ({"valid_from": "2027-01-05"}, "2027-01-04T23:00Z", True),
        ({"valid_until": "31-OCT-2027"}, "2027-10-31T22:59Z", True),
        ({"valid_until": "31.10.2027"}, "2027-10-31T23:00Z", False),
        ({"valid_until": "10/31/2027 6:00 PM"}, "2027-10-31T17:01Z", False),
        ({"valid_until": "9999-12-31", "time_zone": "America/Denver"}, "2999-01-01T00:00Z", True),
        ({"retain_until": "2998-01-01"}, "2999-01-01T00:00Z", False),
        ({"schedule": "Mon-Fri 8:00-18:00"}, "2027-03-26T06:30Z", False),  # winter time
        ({"schedule": "Mon-Fri 8:00-18:00"}, "2027-03-29T06:30Z", True),  # summer time
        ({"schedule": "mon-fri 08:00-18:00"}, "2027-03-29T16:00Z", False),
        ({"schedule": "tue, thu 09:00-10:00; sun 22:00-06:00"}, "2027-01-04T04:59Z", True),
        ({"schedule": "sun 22:00-06:00"}, "2027-01-03T04:59Z", False),
        ({"schedule": "daily 00:00-24:00"}, "2027-01-03T22:59Z", True),
    ],
)
def test_time_limits_apply_to_the_minute(changes, timestamp, is_allowed):
    assert (
        make_berlin_rules(**changes).allows_access("lobby", datetime.fromisoformat(timestamp))
        is is_allowed
    )


@pytest.mark.parametrize(
    "rule",
    [
        {"checkpoints": '["lab"]'},
        {"checkpoints": '"lobby"'},
        {"valid_from": "soon"},
        {"valid_until": "2999-01-01"},
        {"schedule": ""},
        {"schedule": '{"hours": "daily 00:00-24:00", "zone": "Mars"}'},
    ],
)
def test_other_checkpoint_or_invalid_rule_denies_access(rule):
    now = datetime.now().astimezone()
    assert Rules(checkpoints='["lobby"]').allows_access("lobby", now)
    assert not Rules(**rule).allows_access("lobby", now)


RULE_SETS = st.fixed_dictionaries(
    {
        "enabled": st.sampled_from(["yes", "no"]),
        "valid_from": st.sampled_from(["none", "2030-01-02", "2030-01-04"]),
        "valid_until": st.sampled_from(["none", "2030-01-08", "2030-01-10"]),
        "checkpoints": st.sampled_from(["all", "none", "a", "a,b"]),
        "schedule": st.sampled_from(["none", "daily 08:00-18:00", "sun 22:00-09:00"]),
        "time_zone": st.sampled_from(["UTC", "Asia/Tokyo"]),
    }
).map(lambda changes: apply_rule_changes(Rules(), changes, datetime.now(UTC)))


@given(RULE_SETS, RULE_SETS)
def test_every_change_that_allows_more_access_is_reported_as_widening(before, after):
    timestamps = [
        datetime(2030, 1, day, hour, tzinfo=UTC) for day in range(1, 13) for hour in range(24)
    ]
    allows_more = any(
        after.allows_access(checkpoint, timestamp)
        and not before.allows_access(checkpoint, timestamp)
        for checkpoint in "abc"
        for timestamp in timestamps
    )
    assert list_widened_rules(before, after) or not allows_more
    assert list_widened_rules(before, before) == []
