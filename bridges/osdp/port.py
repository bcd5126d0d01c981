"""Non-blocking devices that reopen automatically after a disconnection."""

import math
import os
import select
import termios
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress

import serial

REOPEN_INTERVAL_S = 0.5
MAX_BUFFERED_BYTES = 1 << 16  # exceeds the kernel's serial buffer


class NonBlockingDevice(ABC):
    def __init__(self, path: str) -> None:
        self.path = path
        self.descriptor: int | None = None
        self.error_message: str | None = None
        self._last_open_attempt_at = -math.inf

    def ensure_open(self) -> None:
        if (
            self.descriptor is None
            and time.monotonic() - self._last_open_attempt_at >= REOPEN_INTERVAL_S
        ):
            self._last_open_attempt_at = time.monotonic()
            try:
                self.descriptor, self.error_message = self._open(), None
            except (OSError, termios.error, ValueError) as error:
                self._close_after_error(error)

    def read(self, max_bytes: int) -> bytes:
        if self.descriptor is not None and select.select([self.descriptor], [], [], 0)[0]:
            try:
                if data := os.read(self.descriptor, max_bytes):
                    return data
                raise OSError("the device has gone")
            except OSError as error:
                self._close_after_error(error)
        return b""

    def drain(self) -> bytes:
        data = b""
        while len(data) < MAX_BUFFERED_BYTES and (chunk := self.read(MAX_BUFFERED_BYTES)):
            data += chunk
        return data

    def close(self) -> None:
        if self.descriptor is not None:
            with suppress(OSError):
                self._close(self.descriptor)
            self.descriptor = None

    @abstractmethod
    def _open(self) -> int: ...

    def _close(self, descriptor: int) -> None:
        os.close(descriptor)

    def _close_after_error(self, error: Exception) -> None:
        self.error_message = str(error)
        self.close()


class SerialPort(NonBlockingDevice):
    def __init__(self, path: str, baud_rate: int) -> None:
        super().__init__(path)
        self.baud_rate = baud_rate

    def write(self, frame: bytes) -> bool:
        """Write `frame` without blocking, and return whether all of it was written.

        pyserial's own write would wait for buffer space, past any deadline.
        """
        if self.descriptor is not None:
            try:
                if os.write(self.descriptor, frame) == len(frame):
                    return True
                raise OSError("the port is not sending")
            except OSError as error:
                self._close_after_error(error)
        return False

    def _open(self) -> int:
        self._serial = serial.Serial(self.path, self.baud_rate, timeout=0, exclusive=True)
        return int(self._serial.fileno())

    def _close(self, descriptor: int) -> None:
        with suppress(OSError, termios.error):
            if self._serial.out_waiting:  # unsent bytes would arrive late, and block close()
                self._serial.reset_output_buffer()
        self._serial.close()


def wait_until_readable(devices: Sequence[NonBlockingDevice], timeout_s: float) -> None:
    """Reopen any closed `devices`, then wait up to `timeout_s` for one to become readable."""
    for device in devices:
        device.ensure_open()
    select.select([device.descriptor for device in devices if device.descriptor], [], [], timeout_s)
