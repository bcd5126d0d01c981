"""A wall clock for subprocesses, implemented with libfaketime."""

import time
from pathlib import Path

SECONDS_PER_DAY = 86_400


class FakeClock:
    """The clock of processes started with `environment`. It can be set while they run."""

    def __init__(self, offset_path):
        self._offset_path = offset_path
        self.environment = {
            "LD_PRELOAD": str(next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"))),
            "FAKETIME_TIMESTAMP_FILE": str(offset_path),
            "FAKETIME_NO_CACHE": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            "NO_FAKE_STAT": "1",  # otherwise numba treats its cache as stale
        }
        self.set_time(days=0)

    def set_time(self, *, days=None, year=None):
        """Set the clock to `days` from now or to early in `year`, and return `environment`."""
        if year is not None:
            days = 365.25 * (year - 1970) + 9 - time.time() / SECONDS_PER_DAY
        temp_path = self._offset_path.with_suffix(".new")
        temp_path.write_text(f"{round(days * SECONDS_PER_DAY):+}")
        temp_path.replace(self._offset_path)
        return self.environment
