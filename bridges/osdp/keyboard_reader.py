"""Read a keyboard-wedge USB card reader, which types each card number followed by Enter."""

import errno
import fcntl
import os
import struct
import time

import structlog

from rangegate.bridges.osdp.port import NonBlockingDevice

# Linux's input_event: seconds, microseconds, type, code, value.
INPUT_EVENT = struct.Struct("llHHi")
EV_KEY, KEY_PRESSED = 1, 1
EVIOCGRAB = 0x40044590  # exclusive access, or card numbers would also reach the login prompt
TOP_ROW_DIGITS = dict(zip(range(2, 12), "1234567890", strict=True))
KEYPAD_DIGITS = dict(zip((82, 79, 80, 81, 75, 76, 77, 71, 72, 73), "0123456789", strict=True))
DIGIT_BY_KEY_CODE = TOP_ROW_DIGITS | KEYPAD_DIGITS
ENTER_KEY_CODES = (28, 96)
IGNORED_KEY_CODES = (42, 54, 58, 69)  # both shifts, caps lock and num lock
KEYSTROKE_TIMEOUT_S = 1.0  # far longer than a reader takes to type a number
MAX_DIGITS = 32

log = structlog.get_logger()


class InputDevice(NonBlockingDevice):
    def _open(self) -> int:
        descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            fcntl.ioctl(descriptor, EVIOCGRAB, 1)
        except OSError as error:
            if error.errno != errno.ENOTTY:  # a pipe has no other listeners
                os.close(descriptor)
                raise
        return descriptor


class KeyboardReader:
    def __init__(self, path: str) -> None:
        self.port = InputDevice(path)
        self._digit_buffer, self._last_keystroke_at = "", 0.0

    @property
    def link_state(self) -> str:
        return "no port" if self.port.error_message else "ready"

    def poll_cards(self) -> list[int]:
        cards = []
        data = self.port.read(256 * INPUT_EVENT.size)
        complete_events = data[: len(data) - len(data) % INPUT_EVENT.size]
        for *_, event_type, code, value in INPUT_EVENT.iter_unpack(complete_events):
            if (event_type, value) != (EV_KEY, KEY_PRESSED) or code in IGNORED_KEY_CODES:
                continue
            if time.monotonic() - self._last_keystroke_at > KEYSTROKE_TIMEOUT_S:
                self._digit_buffer = ""
            self._last_keystroke_at = time.monotonic()
            if code not in ENTER_KEY_CODES:
                # "?" invalidates the number. Dropping the key could yield another person's card.
                is_full = len(self._digit_buffer) >= MAX_DIGITS
                digit = "?" if is_full else DIGIT_BY_KEY_CODE.get(code, "?")
                self._digit_buffer = self._digit_buffer[:MAX_DIGITS] + digit
                continue
            digits, self._digit_buffer = self._digit_buffer, ""
            if digits.isdigit() and int(digits) < 1 << 63:
                cards.append(int(digits))
            elif digits:
                log.warning("a card was ignored", why="set the reader to type decimal digits")
        return cards
