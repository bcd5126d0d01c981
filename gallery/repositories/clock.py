"""Decides whether the system clock can be trusted.

The gallery stores a lower bound on the true time. Only a time service, a site's server, an
operator or the kernel's uptime advances it, so setting the clock forward does not.
"""

import ctypes
from collections.abc import Callable
from datetime import datetime, timedelta
from functools import cache
from pathlib import Path
from typing import NamedTuple

from rangegate.common.timestamps import format_timestamp, get_current_time
from rangegate.gallery.errors import RefusedError
from rangegate.gallery.repositories.database import SqlDatabase

# Two correct clocks can differ by this much: a quartz clock drifts up to ten minutes a year.
CLOCK_SKEW_TOLERANCE = timedelta(minutes=15)
# The longest plausible power-off period. A mistyped year exceeds it.
MAX_OFFLINE_DURATION = timedelta(days=62)
# The range that a new gallery trusts. Clocks without a battery reset to 1970, 2000 or 2099.
MIN_PLAUSIBLE_TIME = "2020-01-01T00:00:00.000Z"
MAX_PLAUSIBLE_TIME = "2060-01-01T00:00:00.000Z"

_SAVE_INTERVAL = timedelta(minutes=5)  # limits wear on an SD card
_TIME_ERROR = 5  # adjtimex(2): no time service has synchronised the kernel's clock
_TIMEX_SECONDS_INDEX = 9  # the offset of `time.tv_sec` in struct timex, in 64-bit words
_adjtimex = ctypes.CDLL(None).adjtimex


class ClockReading(NamedTuple):
    time: datetime  # the last trusted time if `doubt` is set
    doubt: str | None = None  # why the clock is untrusted
    # How far `time` is ahead of the lower bound: time spent switched off, or a forward jump.
    unverified_offset: timedelta = timedelta(0)

    @property
    def trusted_time(self) -> datetime | None:
        return None if self.doubt else self.time

    @property
    def lower_bound(self) -> datetime:
        """The earliest possible true time, which governs erasure and `valid_from`."""
        return self.time - self.unverified_offset

    @property
    def warning(self) -> str | None:
        if not self.unverified_offset:
            return None
        return (
            f"the clock says {_format_minute(self.time)},"
            f" but only {_format_minute(self.lower_bound)} is verified,"
            " so later start dates and expiries wait"
        )


class TrustedClock:
    def __init__(self, database: SqlDatabase) -> None:
        self._database = database
        # At a site's door: the server's time, if the server's clock is trusted.
        self.get_server_time: Callable[[], datetime | None] = lambda: None

    def read_time(self) -> ClockReading:
        system_time = get_current_time()
        if _is_synchronized(system_time):
            return ClockReading(system_time)
        if server_time := self.get_server_time():
            return self.compare_with_server(system_time, server_time)
        return self.check_plausibility(system_time)

    def check_plausibility(self, time: datetime) -> ClockReading:
        """Check `time` against the stored lower bound plus the uptime since it was stored."""
        stored_bound, stored_uptime_s = self._read_stored_time()
        if stored_bound is None:
            is_plausible = MIN_PLAUSIBLE_TIME <= format_timestamp(time) < MAX_PLAUSIBLE_TIME
            return (
                ClockReading(time)
                if is_plausible
                else self._make_untrusted_reading(time, "which is unlikely")
            )
        if time < stored_bound - CLOCK_SKEW_TOLERANCE:
            return self._make_untrusted_reading(
                time, f"but it has already been {_format_minute(stored_bound)}"
            )
        lower_bound = stored_bound
        if time > stored_bound + CLOCK_SKEW_TOLERANCE and stored_uptime_s is not None:
            lower_bound += timedelta(seconds=max(read_uptime_s() - stored_uptime_s, 0))
        if time > lower_bound + MAX_OFFLINE_DURATION:
            return self._make_untrusted_reading(
                time, f"but the gallery was last used on {_format_minute(stored_bound)}"
            )
        if time > lower_bound + CLOCK_SKEW_TOLERANCE:
            return ClockReading(time, unverified_offset=time - lower_bound)
        return ClockReading(max(time, stored_bound))

    def compare_with_server(self, time: datetime, server_time: datetime) -> ClockReading:
        if abs(time - server_time) <= CLOCK_SKEW_TOLERANCE:
            return ClockReading(time)
        return self._make_untrusted_reading(
            time, f"but the server's says {_format_minute(server_time)}"
        )

    def require_trusted_time(self) -> datetime:
        """Return the lower bound on the time, for erasures. Raises RefusedError if untrusted."""
        if (reading := self.read_time()).doubt:
            raise RefusedError(
                f"nothing was erased, because {reading.doubt}; see `rangegate clock`"
            )
        return reading.lower_bound

    def save_last_trusted_time(self) -> None:
        """Store the lower bound if the clock is trusted, at most once per _SAVE_INTERVAL."""
        reading, (stored_bound, stored_uptime_s) = self.read_time(), self._read_stored_time()
        if reading.doubt:
            return
        is_recent = (
            stored_bound is not None and abs(reading.lower_bound - stored_bound) <= _SAVE_INTERVAL
        )
        if not is_recent or stored_uptime_s is None:
            self._store_lower_bound(reading.lower_bound)

    def confirm_system_time(self) -> None:
        """Store the system time as the lower bound, on an operator's confirmation."""
        self._store_lower_bound(get_current_time())

    def _store_lower_bound(self, time: datetime) -> None:
        self._database.run(
            "UPDATE meta SET believed_time = ?, boot_id = ?, uptime_s = ?",
            format_timestamp(time),
            _read_boot_id(),
            read_uptime_s(),
        )

    def _read_stored_time(self) -> tuple[datetime | None, float | None]:
        """Return the lower bound, and the uptime at which it was stored if that was this boot."""
        [(stored_bound, boot_id, uptime_s)] = self._database.run(
            "SELECT believed_time, boot_id, uptime_s FROM meta"
        )
        stored_time = datetime.fromisoformat(stored_bound) if stored_bound else None
        return stored_time, uptime_s if boot_id == _read_boot_id() else None

    def _make_untrusted_reading(self, time: datetime, reason: str) -> ClockReading:
        stored_bound = self._read_stored_time()[0] or datetime.fromisoformat(MIN_PLAUSIBLE_TIME)
        return ClockReading(stored_bound, f"the clock says {_format_minute(time)}, {reason}")


def read_uptime_s() -> float:
    """Return the time since boot, suspends included. Setting the clock does not change it."""
    return float(Path("/proc/uptime").read_text().split()[0])


@cache
def _read_boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _is_synchronized(time: datetime) -> bool:
    """Return whether a time service disciplines the kernel's clock, and `time` agrees with it."""
    timex = (ctypes.c_int64 * 26)()
    is_disciplined = 0 <= _adjtimex(timex) < _TIME_ERROR
    return bool(is_disciplined and abs(timex[_TIMEX_SECONDS_INDEX] - time.timestamp()) < 5)


def _format_minute(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M} UTC"
