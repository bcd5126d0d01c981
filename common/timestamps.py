"""The system time, and the timestamp format of events and of the database."""

from datetime import UTC, datetime, timedelta
from time import time

SECONDS_PER_DAY = 86_400


def get_current_time() -> datetime:
    """Return the system time in UTC. `TrustedClock` decides whether it can be trusted."""
    return datetime.fromtimestamp(time(), UTC)


def get_current_timestamp(offset_s: float = 0) -> str:
    """Return the UTC time `offset_s` from now in ISO 8601 with milliseconds. It sorts as text."""
    return format_timestamp(get_current_time(), offset_s)


def format_timestamp(utc_time: datetime, offset_s: float = 0) -> str:
    shifted = utc_time.replace(tzinfo=None) + timedelta(seconds=offset_s)
    return shifted.isoformat(timespec="milliseconds") + "Z"
