"""A sleep function that works under libfaketime."""

import threading


def sleep(seconds: float) -> None:
    """Block for `seconds`. `time.sleep` fails under libfaketime, which simulates clock errors."""
    threading.Event().wait(seconds)
