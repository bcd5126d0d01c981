"""Polling with a timeout."""

import time

POLL_INTERVAL_S = 0.02


def wait_until(condition, timeout_s=30):
    """Call `condition` until it returns a true value, and return that value."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{condition} is still false after {timeout_s} s"
        time.sleep(POLL_INTERVAL_S)
    return result
