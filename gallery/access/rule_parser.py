"""Parses and formats access rules in the text syntax of the command line and of rosters."""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, time, timedelta, tzinfo
from typing import Any, Literal, TypedDict

import msgspec

from rangegate.common import timestamps
from rangegate.common.errors import ErrorCode, Fault
from rangegate.common.timestamps import format_timestamp
from rangegate.gallery.access.rules import (
    Rules,
    Schedule,
    parse_checkpoint_list,
    parse_time_ranges,
    parse_time_zone,
)
from rangegate.gallery.errors import ValidationError

RULE_FIELDS = (
    "enabled",
    "card",
    "valid_from",
    "valid_until",
    "schedule",
    "time_zone",
    "retain_until",
    "checkpoints",
    "staff_number",
    "group",
)
MAX_CARD = 2**63 - 1
MAX_VALUE_LENGTH = 1000
MAX_STAFF_NUMBER_LENGTH = 64

DateOrder = Literal["dmy", "mdy"]

_BOOLEAN_WORDS = dict.fromkeys(("yes", "y", "true", "1", "on", "enabled", "active"), True)
_BOOLEAN_WORDS |= dict.fromkeys(
    ("no", "n", "false", "0", "off", "disabled", "inactive", "leaver"), False
)
_RELATIVE_DAY_OFFSETS = {"yesterday": -1, "today": 0, "tomorrow": 1}
_ROUNDED_NUMBER_MESSAGE = "was rounded by a spreadsheet; format the column as text and retype it"
_DATE_FORMATS_BY_ORDER = {
    "dmy": ("%d %m %Y", "%d %m %y", "%d %b %y"),
    "mdy": ("%m %d %Y", "%m %d %y", "%d %b %y"),
}
# With a two-digit year and no stated order, the year could also come first.
_AMBIGUOUS_DATE_FORMATS = (
    *_DATE_FORMATS_BY_ORDER["dmy"],
    *_DATE_FORMATS_BY_ORDER["mdy"],
    "%y %m %d",
)
_UNAMBIGUOUS_DATE_FORMATS = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y")
# Stricter than `fromisoformat`, which takes any character before the time, even an offset's sign.
_ISO_DATE = re.compile(r"(\d{4}-\d\d-\d\d|\d{8})(?P<time>[Tt ]\d.*)?")
_TIME_RANGE = re.compile(r"[Tt ]\d\d(:?\d\d)?-\d\d(:?\d\d)?$")
_TIME_FORMATS = {  # by the number of colons, and whether AM or PM follows
    (1, False): " %H:%M",
    (2, False): " %H:%M:%S",
    (1, True): " %I:%M %p",
    (2, True): " %I:%M:%S %p",
}


class RuleChanges(TypedDict, total=False):
    """New values for RULE_FIELDS. A field that is None or absent is unchanged."""

    enabled: bool | None
    card: int | str | None
    valid_from: str | None
    valid_until: str | None
    schedule: str | None
    time_zone: str | None
    retain_until: str | None
    checkpoints: str | None
    staff_number: str | None
    group: str | None


def format_rules(rules: Rules) -> dict[str, Any]:
    """Return the RULE_FIELDS of `rules` as values that `apply_rule_changes` can parse."""
    try:
        schedule = rules.parse_schedule()
        hours, zone = (schedule.hours, schedule.zone) if schedule else (None, None)
    except ValueError, msgspec.DecodeError:
        hours, zone = rules.schedule, None
    values = rules._asdict() | {"schedule": hours, "time_zone": zone}
    with suppress(ValueError, msgspec.DecodeError):
        checkpoint_names = msgspec.json.decode(rules.checkpoints or '["all"]', type=list[str])
        values["checkpoints"] = ",".join(checkpoint_names) or "none"
    return {field: values[field] for field in RULE_FIELDS}


def format_rule_summary(rules: Rules) -> str:
    """Format the restrictions that are set in `rules` as one line."""
    formatted = format_rules(rules) | ({} if rules.checkpoints else {"checkpoints": None})
    restrictions = [
        f"{rule} {formatted[rule]}" for rule in RULE_FIELDS[1:] if formatted[rule] is not None
    ]
    return "; ".join(restrictions if rules.enabled else ["disabled", *restrictions])


class _AmbiguousDateError(ValueError):
    """A date is valid both as day-month-year and as month-day-year."""


def apply_rule_changes(
    rules: Rules,
    changes: Mapping[str, str],
    now: datetime,
    order: DateOrder | None = None,
    default_zone: str | None = None,
) -> Rules:
    """Return `rules` with `changes` applied. An empty value is ignored; `none` clears a field.

    Dates and schedules use the time zone in `changes`, else that of the current schedule, else
    `default_zone`. One ValidationError lists every invalid value.
    """
    changes = {field: text.strip() for field, text in changes.items() if text.strip()}
    cleared_fields = {field for field, text in changes.items() if text.lower() == "none"}
    formatted = format_rules(rules)
    zone_name = None if "time_zone" in cleared_fields else changes.get("time_zone")
    zone_name = zone_name or formatted["time_zone"] or default_zone
    hours = None if "schedule" in cleared_fields else changes.get("schedule", formatted["schedule"])
    zone, faults = None, list[Fault]()
    with _collect_fault("time_zone", zone_name or "", faults):
        zone = parse_time_zone(_validate_length(zone_name)) if zone_name else None
    parsed_values: dict[str, Any] = {}
    for field, text in changes.items():
        with _collect_fault(field, text, faults):
            _validate_length(text)
            if field not in RULE_FIELDS:
                raise ValueError("is for no rule that exists")
            if field == "enabled":
                parsed_values[field] = _parse_enabled(text)
            elif field == "checkpoints":  # here `none` is the empty list, which denies every door
                parsed_values[field] = parse_checkpoint_list(text)
            elif field in ("schedule", "time_zone"):
                parsed_values["schedule"] = (
                    _encode_schedule(hours, zone_name, field) if hours else None
                )
            elif field in cleared_fields:
                parsed_values[field] = None
            elif field == "card":
                parsed_values[field] = _parse_card(text)
            elif field == "group":
                parsed_values[field] = _parse_label(text)
            elif field == "staff_number":
                parsed_values[field] = parse_staff_number(text)
            else:
                parsed_values[field] = parse_timestamp(
                    text, zone, order, is_period_end=field != "valid_from", now=now
                )
    if faults:
        has_ambiguous_date = any(fault.code == ErrorCode.AMBIGUOUS_DATE for fault in faults)
        raise ValidationError(
            "; ".join(dict.fromkeys(fault.message for fault in faults)),
            code=ErrorCode.AMBIGUOUS_DATE if has_ambiguous_date else None,
        )
    updated_rules = rules._replace(**parsed_values)
    start, end = updated_rules.valid_from, updated_rules.valid_until
    if start and end and start > end:
        raise ValidationError(f"valid_from {start} is after valid_until {end}")
    # A mistyped date must not erase a person.
    retain_until = updated_rules.retain_until
    is_retention_changed = retain_until != rules.retain_until
    if is_retention_changed and retain_until is not None and retain_until <= format_timestamp(now):
        raise ValidationError(
            f"retain_until '{changes['retain_until']}' has passed",
            code=ErrorCode.RETENTION_DATE_PASSED,
            advice="; to erase the person now, use `rangegate remove`",
        )
    return updated_rules


def parse_boolean(text: str) -> bool | None:
    return _BOOLEAN_WORDS.get(text.strip().lower())


def parse_staff_number(text: str) -> str:
    """Validate a staff number. It stays a string, so leading zeros are preserved."""
    if len(text) > MAX_STAFF_NUMBER_LENGTH:
        raise ValueError(f"is longer than {MAX_STAFF_NUMBER_LENGTH} characters")
    if re.fullmatch(r"\d[.,]\d+e\+\d+", text, re.IGNORECASE):
        raise ValueError(_ROUNDED_NUMBER_MESSAGE)
    return _parse_label(text)


def parse_timestamp(
    text: str,
    zone: tzinfo | None = None,
    order: DateOrder | None = None,
    *,
    is_period_end: bool = False,
    now: datetime | None = None,
) -> str:
    """Parse `text` into a UTC timestamp.

    A date without a time means the start of that day, or its end if `is_period_end`. A time without
    an offset is in `zone`, or else in the system's time zone.
    """
    if (day_offset := _RELATIVE_DAY_OFFSETS.get(text.strip().lower())) is not None:
        today = (now or timestamps.get_current_time()).astimezone(zone).date()
        text = str(today + timedelta(days=day_offset))
    parsed, has_time = _parse_date(text.strip(), order)
    if is_period_end and not has_time:
        parsed = datetime.combine(parsed, time.max)
    try:
        parsed = parsed.replace(tzinfo=parsed.tzinfo or zone).astimezone(UTC)
    except OverflowError, ValueError:  # many HR systems use 9999-12-31 for "no end date"
        parsed = datetime.max if parsed.year > 1 else datetime.min
    return format_timestamp(parsed)


@contextmanager
def _collect_fault(field: str, text: str, faults: list[Fault]) -> Iterator[None]:
    """Append a ValueError from the block to `faults`, naming `field` and its value `text`."""
    try:
        yield
    except ValueError as error:
        is_ambiguous = isinstance(error, _AmbiguousDateError)
        code = ErrorCode.AMBIGUOUS_DATE if is_ambiguous else ErrorCode.BAD_VALUE
        faults.append(Fault(code, f"{field} '{text[:80]}' {error}"))


def _validate_length(text: str) -> str:
    if len(text) > MAX_VALUE_LENGTH:
        raise ValueError(f"is longer than {MAX_VALUE_LENGTH:,} characters")
    return text


def _parse_label(text: str) -> str:
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in text):
        raise ValueError("must be text without control characters")
    return unicodedata.normalize("NFC", text)


def _parse_enabled(text: str) -> bool:
    if (is_enabled := parse_boolean(text)) is None:
        raise ValueError("must be yes or no")
    return is_enabled


def _parse_card(text: str) -> int:
    if re.fullmatch(r"[\d.,]+e\+?\d+", text, re.IGNORECASE):
        raise ValueError(_ROUNDED_NUMBER_MESSAGE)
    text = text.removesuffix(".0")  # exports write integers as floats if a column has empty cells
    if not text.isdecimal() or int(text) > MAX_CARD:
        raise ValueError(f"must be digits only, and at most {MAX_CARD}")
    return int(text)


def _encode_schedule(hours: str, zone: str | None, field: str) -> str:
    if field == "schedule":
        parse_time_ranges(hours)
        if not zone:
            raise ValueError("needs a time zone, such as Europe/Berlin")
    return msgspec.json.encode(Schedule(" ".join(hours.split()), zone or "")).decode()


def _parse_date(text: str, order: DateOrder | None) -> tuple[datetime, bool]:
    """Return the date in `text`, and whether it includes a time of day."""
    if iso_match := _ISO_DATE.fullmatch(text):
        with suppress(ValueError):
            parsed = datetime.fromisoformat(text)
            if not _resembles_time_range(text, parsed):
                return parsed, iso_match["time"] is not None
        if _TIME_RANGE.search(text):
            raise ValueError("has a range of hours; give one time, as in 2027-01-31T18:00-05:00")
    if re.fullmatch(r"\d{4}-\d\d-\d\d[-+].*", text):
        raise ValueError("has an offset but no time; write it as in 2027-01-31T18:00+02:00")
    return _parse_spreadsheet_date(text, order), ":" in text


def _resembles_time_range(text: str, parsed: datetime) -> bool:
    """Return whether what was `parsed` as a UTC offset may be the end of a range, as in 09-17."""
    if not _TIME_RANGE.search(text):
        return False
    end_hour = -(parsed.utcoffset() or timedelta()) / timedelta(hours=1)
    return end_hour > 12 or (" " in text and end_hour > parsed.hour)  # no zone is beyond -12:00


def _parse_spreadsheet_date(text: str, order: DateOrder | None) -> datetime:
    normalized_text = " ".join(re.split(r"[\s/.,-]+", text))
    time_format = _TIME_FORMATS.get((text.count(":"), text.lower().endswith("m")), "")
    candidates = set()
    for date_format in (
        *_UNAMBIGUOUS_DATE_FORMATS,
        *(_DATE_FORMATS_BY_ORDER[order] if order else _AMBIGUOUS_DATE_FORMATS),
    ):
        with suppress(ValueError):
            candidates.add(datetime.strptime(normalized_text, date_format + time_format))
    if len(candidates) > 1:
        dates = " or ".join(str(candidate.date()) for candidate in sorted(candidates))
        raise _AmbiguousDateError(f"could be {dates}; write it that way")
    if not candidates:
        raise ValueError("is not a date; write it as in 2027-01-31 or 2027-01-31 18:00")
    return candidates.pop()
