"""Reports the service's state to systemd (sd_notify)."""

import math
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress


def notify_systemd(message: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        # A failed notification must not stop the daemon.
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket, suppress(OSError):
            notify_socket.settimeout(1)
            notify_socket.sendto(
                message.encode(), "\0" + address[1:] if address[0] == "@" else address
            )


def notify_extend_timeout() -> None:
    """Extend the timeout by five minutes: indexing a large gallery exceeds systemd's default."""
    notify_systemd(f"WATCHDOG=1\nEXTEND_TIMEOUT_USEC={300 * 10**6}")


@contextmanager
def extend_start_timeout(interval_s: float = 30.0) -> Iterator[None]:
    """Extend systemd's start timeout every `interval_s`, until the block exits."""
    finished = threading.Event()

    def notify_periodically() -> None:
        while not finished.wait(interval_s):
            notify_extend_timeout()

    thread = threading.Thread(target=notify_periodically)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


def notify_reloading() -> None:
    notify_systemd(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")


class Watchdog:
    def __init__(self) -> None:
        is_for_this_process = os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        self._interval_s = (
            int(os.environ.get("WATCHDOG_USEC", 0)) / 2e6 if is_for_this_process else 0
        )
        self._next_keepalive_at = 0.0 if self._interval_s else math.inf

    def send_keepalive(self) -> None:
        if time.monotonic() >= self._next_keepalive_at:
            self._next_keepalive_at = time.monotonic() + self._interval_s
            notify_systemd("WATCHDOG=1")
