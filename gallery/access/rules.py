"""A person's access rules, and their evaluation for a checkpoint and a time."""

import re
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple
from zoneinfo import ZoneInfo

import msgspec

WEEKDAY_NAMES = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
MINUTES_PER_DAY = 24 * 60
MINUTES_PER_WEEK = 7 * MINUTES_PER_DAY

_WEEKLY_TIME_RANGE = re.compile(r"([a-z][a-z,-]*)(\d\d?):([0-5]\d)-(\d\d?):([0-5]\d)[,;]?")


class Schedule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Weekly hours in the local time of `zone`, including its daylight saving changes."""

    hours: str  # as in "mon-fri 08:00-18:00, sat 22:00-06:00"
    zone: str

    def includes_time(self, time: datetime) -> bool:
        local_time = time.astimezone(parse_time_zone(self.zone))
        minute = local_time.weekday() * MINUTES_PER_DAY + local_time.hour * 60 + local_time.minute
        return any(
            (minute - start) % MINUTES_PER_WEEK < length
            for start, length in parse_time_ranges(self.hours)
        )


class Rules(NamedTuple):
    """Access rules in their stored form. None means no restriction."""

    enabled: bool = True
    card: int | None = None
    valid_from: str | None = None
    valid_until: str | None = None
    schedule: str | None = None  # a Schedule, as JSON
    checkpoints: str | None = None  # a JSON list of names
    retain_until: str | None = None
    staff_number: str | None = None  # unique, like `card`
    group: str | None = None  # from which `checkpoints` and `schedule` were copied

    def allows_access(
        self, checkpoint: str, time: datetime | None, lower_bound: datetime | None = None
    ) -> bool:
        """Return whether the rules allow access at `checkpoint` at `time`.

        `time` is None if the clock is untrusted. A rule that cannot be parsed or evaluated denies
        access. If `lower_bound` (the earliest possible true time) is set, `valid_from` must
        have been reached by then.
        """
        try:
            return (
                self.enabled
                and self.includes_checkpoint(checkpoint)
                and self._allows_time(time, lower_bound)
            )
        except ValueError, TypeError, msgspec.DecodeError:
            return False

    def includes_checkpoint(self, checkpoint: str) -> bool:
        checkpoints_json = self.checkpoints
        return checkpoints_json is None or checkpoint in msgspec.json.decode(
            checkpoints_json, type=list[str]
        )

    def parse_schedule(self) -> Schedule | None:
        return None if self.schedule is None else msgspec.json.decode(self.schedule, type=Schedule)

    def _allows_time(self, time: datetime | None, lower_bound: datetime | None) -> bool:
        ends = [end for end in (self.valid_until, self.retain_until) if end is not None]
        if time is None:
            return not ends and self.valid_from is None and self.schedule is None
        start = self.valid_from
        return (
            (start is None or datetime.fromisoformat(start) <= (lower_bound or time))
            and all(time <= datetime.fromisoformat(end) for end in ends)
            and ((schedule := self.parse_schedule()) is None or schedule.includes_time(time))
        )


def list_widened_rules(before: Rules, after: Rules) -> list[str]:
    """Return the names of the rules by which `after` allows something that `before` does not."""

    def extends_end_date(old_end: str | None, new_end: str | None) -> bool:
        return old_end is not None and (new_end is None or new_end > old_end)

    is_widened = {
        "enabled": after.enabled and not before.enabled,
        "card": after.card not in (None, before.card),
        "valid_from": (after.valid_from or "") < (before.valid_from or ""),
        "valid_until": extends_end_date(before.valid_until, after.valid_until),
        "schedule": _adds_access(before.schedule, after.schedule, _list_scheduled_minutes),
        "retain_until": extends_end_date(before.retain_until, after.retain_until),
        "checkpoints": _adds_access(before.checkpoints, after.checkpoints, _list_checkpoints),
    }
    return [rule for rule, widened in is_widened.items() if widened]


def _adds_access(
    old_limit: str | None, new_limit: str | None, expand: Callable[[str], frozenset[object]]
) -> bool:
    """Return whether `new_limit` allows more than `old_limit`.

    `expand` returns the set that a stored limit allows. A limit of None allows everything.
    """
    if old_limit is None or old_limit == new_limit:
        return False
    try:
        return new_limit is None or not expand(new_limit) <= expand(old_limit)
    except ValueError, msgspec.DecodeError:  # an unreadable limit allowed nothing
        return True


def _list_checkpoints(checkpoints: str) -> frozenset[object]:
    return frozenset(msgspec.json.decode(checkpoints, type=list[str]))


@lru_cache(maxsize=32)
def _list_scheduled_minutes(schedule_json: str) -> frozenset[object]:
    schedule = msgspec.json.decode(schedule_json, type=Schedule)
    return frozenset(
        (schedule.zone, minute % MINUTES_PER_WEEK)
        for start, length in parse_time_ranges(schedule.hours)
        for minute in range(start, start + length)
    )


def parse_checkpoint_list(text: str) -> str | None:
    """Convert `all`, `none` or comma-separated names to the stored `Rules.checkpoints`."""
    names = sorted({name.strip() for name in re.split("[,;]", text)} - {""})
    keywords = {name.lower() for name in names} & {"all", "none"}
    if not names or (keywords and len(names) > 1):
        raise ValueError("must be all, none, or names with commas between")
    return None if "all" in keywords else msgspec.json.encode([] if keywords else names).decode()


def parse_time_zone(name: str) -> ZoneInfo:
    try:
        return ZoneInfo(name)
    except KeyError, ValueError, OSError:
        raise ValueError("is not a known time zone; write it as in Europe/Berlin") from None


def parse_time_ranges(hours: str) -> list[tuple[int, int]]:
    """Return the ranges in `hours` as (start minute of the week, length in minutes).

    A range that crosses midnight belongs to the day on which it starts.
    """
    text = "".join(hours.lower().replace("\N{EN DASH}", "-").split())
    time_ranges: list[tuple[int, int]] = []
    position = 0
    while not time_ranges or position < len(text):
        if not (match := _WEEKLY_TIME_RANGE.match(text, position)):
            raise ValueError("is not a schedule; write it as in mon-fri 08:00-18:00")
        start, end = int(match[2]) * 60 + int(match[3]), int(match[4]) * 60 + int(match[5])
        if start >= MINUTES_PER_DAY or end > MINUTES_PER_DAY or start == end:
            raise ValueError("has an impossible or empty span; a whole day is 00:00-24:00")
        length = (end - start) % MINUTES_PER_DAY or MINUTES_PER_DAY
        time_ranges += [
            (day * MINUTES_PER_DAY + start, length) for day in _parse_weekdays(match[1])
        ]
        position = match.end()
    return time_ranges


def _parse_weekdays(text: str) -> list[int]:
    days: list[int] = []
    for part in text.replace("daily", "mon-sun").split(","):
        first, dash, last = part.partition("-")
        start, end = _parse_weekday(first), _parse_weekday(last if dash else first)
        days += [(start + offset) % 7 for offset in range((end - start) % 7 + 1)]
    return days


def _parse_weekday(name: str) -> int:
    for index, day in enumerate(WEEKDAY_NAMES):
        if len(name) >= 3 and day.startswith(name):
            return index
    raise ValueError(f"has an unknown day, '{name}'; use mon to sun, or daily")
