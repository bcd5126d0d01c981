"""Runs the driver on a thread of its own, and replaces one that hangs or keeps crashing."""

import math
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

import structlog

from rangegate.common.sleep import sleep
from rangegate.drivers.protocol import Driver, Frame, NobodyThere, Position, ScannerError

INITIAL_RETRY_DELAY_S = 0.1
MAX_RETRY_DELAY_S = 10
CLOSE_TIMEOUT_S = 1
YIELD_INTERVAL_S = 0.002  # so that a driver which never blocks cannot starve the matcher
IDLE_SKIP_DURATION_S = 0.05  # at 30 frames a second, two frames in three
STREAM_STALL_S = 1.5  # without a frame, from which the display asks people to wait
STREAM_TIMEOUT_S = 10.0  # replaces a longer timeout, since a stream never waits for a subject
MAX_CONSECUTIVE_CRASHES = 3
MAX_HUNG_THREADS = 3  # a thread cannot be killed, so beyond this only a restart helps

log = structlog.get_logger()


class FrameGrabber:
    """Delivers frames without letting them age in a queue.

    A scanner captures only on request. A live streaming camera is read continuously, so that its
    buffers stay empty, and each frame replaces any that has not been polled.
    """

    def __init__(self, driver: Driver, create_driver: Callable[[], Driver]) -> None:
        self.health_issue: str | None = None
        self.is_finished = False
        self.skipped_frame_count = 0  # a stream's frames that a newer one replaced
        self.is_streaming = getattr(driver, "skip", None) is not None  # until a frame shows it
        # Readable when `poll_frame` has a result.
        self.ready_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._is_live = driver.live
        self._create_driver = create_driver
        self._worker: _DriverThread | None = _DriverThread(lambda: driver, self.ready_fd)
        self._abandoned_workers: list[_DriverThread] = []
        self._crash_count = 0
        self._retry_delay_s = INITIAL_RETRY_DELAY_S
        self._retry_at = 0.0

    @property
    def is_recoverable(self) -> bool:
        self._abandoned_workers = [
            worker for worker in self._abandoned_workers if worker.is_alive()
        ]
        return len(self._abandoned_workers) < MAX_HUNG_THREADS

    @property
    def is_restarting_driver(self) -> bool:
        return self._worker is None

    @property
    def is_stalled(self) -> bool:
        """Whether a live stream's next frame is overdue."""
        return self._is_live and self.is_streaming and self._get_capture_time_s() > STREAM_STALL_S

    def request_frame(self) -> None:
        """Start a capture, unless one is in progress or the retry delay has not elapsed."""
        if time.monotonic() < self._retry_at:
            return
        if self._worker is None and self.is_recoverable:
            self._worker = _DriverThread(self._create_driver, self.ready_fd)
        if self._worker:
            self._worker.request_frame()

    def set_idle(self, is_idle: bool) -> None:
        """Let the driver skip most frames of a live stream while `is_idle` is true."""
        if self._worker:
            self._worker.is_idle = is_idle and self._is_live

    def set_metering_target(self, position: Position | None) -> None:
        """Pass `position` to the driver before its next capture, if it has changed."""
        if self._worker:
            self._worker.metering_target = position

    def poll_frame(self, timeout_s: float) -> Frame | None:
        """Return the next frame, if one is ready. A capture longer than `timeout_s` is hung."""
        worker = self._worker
        _reset_eventfd(self.ready_fd)
        if worker is None:
            return None
        if not worker.results:
            timeout_s = min(timeout_s, STREAM_TIMEOUT_S) if self.is_streaming else timeout_s
            if self._is_live and self._get_capture_time_s() > timeout_s:
                error = ScannerError(f"the driver has hung for {timeout_s:g} s")
                self._handle_failure(error, should_replace_driver=True)
            return None
        result, skipped_count = worker.pop_result()
        self.skipped_frame_count += skipped_count
        if isinstance(result, Exception) and not isinstance(result, NobodyThere):
            self._crash_count += 0 if isinstance(result, ScannerError) else 1
            is_crash_loop = self._crash_count >= MAX_CONSECUTIVE_CRASHES
            # A new replay driver would start again from the first file.
            self._handle_failure(result, should_replace_driver=self._is_live and is_crash_loop)
            return None
        self.health_issue = None
        self._crash_count = 0
        self._retry_delay_s = INITIAL_RETRY_DELAY_S
        self.is_finished = result is None
        if not isinstance(result, Frame):
            return None
        self.is_streaming = result.part == "stream"
        return result

    def replace_driver(self) -> None:
        """Close the driver. The next request creates another, which opens the device again."""
        if self._worker:
            self._worker.stop()
            self._abandoned_workers.append(self._worker)
            self._worker = None
            self._crash_count = 0

    def close(self) -> None:
        if self._worker:
            self._worker.stop()
            self._worker.join(CLOSE_TIMEOUT_S)

    def _get_capture_time_s(self) -> float:
        """Return how long the capture in progress has taken, or -inf if there is none."""
        started_at = self._worker.capture_started_at if self._worker else None
        return time.monotonic() - (started_at or math.inf)

    def _handle_failure(self, error: Exception, *, should_replace_driver: bool) -> None:
        self.health_issue = f"scanner: {error}"
        crash = None if isinstance(error, ScannerError) else error
        log.warning("scanner failed", cause=str(error), retry_s=self._retry_delay_s, exc_info=crash)
        self._retry_at = time.monotonic() + self._retry_delay_s
        self._retry_delay_s = min(2 * self._retry_delay_s, MAX_RETRY_DELAY_S)
        if should_replace_driver:
            self.replace_driver()


class _DriverThread(threading.Thread):
    """Runs one driver, including its creation and `close`, since either may hang."""

    def __init__(self, create_driver: Callable[[], Driver], ready_fd: int) -> None:
        super().__init__(name="driver", daemon=True)
        self.capture_started_at: float | None = None  # None unless a capture is in progress
        self.is_idle = False
        self.metering_target: Position | None = None
        self._applied_metering_target: Position | None = None
        self.results: deque[Frame | Exception | None] = deque()
        self._create_driver = create_driver
        self._ready_fd = ready_fd
        self._commands: queue.SimpleQueue[Literal["capture", "stop"]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._skipped_count = 0
        self.start()

    def request_frame(self) -> None:
        if self.capture_started_at is None and not self.results:
            self.capture_started_at = time.monotonic()
            self._commands.put("capture")

    def pop_result(self) -> tuple[Frame | Exception | None, int]:
        """Return the oldest result, and the number of frames skipped since the last call."""
        with self._lock:
            if len(self.results) > 1:
                os.eventfd_write(self._ready_fd, 1)
            skipped_count, self._skipped_count = self._skipped_count, 0
            return self.results.popleft(), skipped_count

    def stop(self) -> None:
        self._commands.put("stop")

    def run(self) -> None:
        driver = None
        result: Frame | Exception | None
        while self._commands.get() == "capture":
            try:
                driver = driver or self._create_driver()
                self._apply_metering_target(driver)
                self._skip_while_idle(driver)
                result = driver.capture()
            except Exception as error:
                result = error
            is_streaming = driver is not None and driver.live and _is_stream_frame(result)
            self._deliver_result(result, is_streaming=is_streaming)
        try:
            if driver:
                driver.close()
        except Exception:
            log.exception("the driver failed to close")

    def _apply_metering_target(self, driver: Driver) -> None:
        set_target, target = getattr(driver, "set_metering_target", None), self.metering_target
        if set_target and target != self._applied_metering_target:
            self._applied_metering_target = target
            set_target(target)

    def _skip_while_idle(self, driver: Driver) -> None:
        skip_frame = getattr(driver, "skip", None)
        deadline = time.monotonic() + IDLE_SKIP_DURATION_S
        while skip_frame and self.is_idle and time.monotonic() < deadline:
            skip_frame()

    def _deliver_result(self, result: Frame | Exception | None, *, is_streaming: bool) -> None:
        with self._lock:
            if is_streaming and self.results and _is_stream_frame(self.results[-1]):
                self.results.pop()
                self._skipped_count += 1
            self.results.append(result)
        self.capture_started_at = time.monotonic() if is_streaming else None
        os.eventfd_write(self._ready_fd, 1)
        if is_streaming:
            sleep(YIELD_INTERVAL_S)
            self._commands.put("capture")


def _is_stream_frame(result: object) -> bool:
    return isinstance(result, Frame) and result.part == "stream"


def _reset_eventfd(descriptor: int) -> None:
    with suppress(BlockingIOError):
        os.eventfd_read(descriptor)
