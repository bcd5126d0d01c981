"""Poll an OSDP card reader on a second port, where the bridge acts as the control panel."""

import math
import time
from typing import NamedTuple

import osdp
import structlog
from osdp import commands, events

from rangegate.bridges.osdp.card_format import CardFormat
from rangegate.bridges.osdp.indicators import IndicatorState
from rangegate.bridges.osdp.port import SerialPort
from rangegate.gallery.errors import RefusedError

RECONNECT_INTERVAL_S = 3.0  # by default, libosdp retries an offline reader after five minutes

log = structlog.get_logger()


class ReaderInput(NamedTuple):
    cards: list[int]
    key_presses: list[events.KeyPress]


class _SerialChannel(osdp.Channel):
    """Removes the echo of each command, which a two-wire RS-485 adapter may return."""

    def __init__(self, port: SerialPort) -> None:
        self._port = port
        self._expected_echo = self._buffer = b""

    def read(self, max_bytes: int) -> bytes:
        self._buffer += self._port.read(max_bytes)
        if self._expected_echo.startswith(self._buffer):  # a reply differs in its address byte
            return b""
        data, self._expected_echo = self._buffer.removeprefix(self._expected_echo), b""
        self._buffer = data[max_bytes:]
        return data[:max_bytes]

    def write(self, buf: bytes) -> int:
        self._expected_echo, self._buffer = bytes(buf), b""
        self._port.write(buf)
        return len(buf)

    def flush(self) -> None:
        self._port.drain()


class OsdpReader:
    def __init__(
        self,
        port: SerialPort,
        address: int,
        key: bytes,
        card_format: CardFormat,
        indicators: IndicatorState,
    ) -> None:
        self.port = port
        self._address = address
        self._key = key
        self._card_format = card_format
        self._indicators = indicators
        self._pairing_deadline = -math.inf
        self.is_tampered = False  # as the reader last reported
        self._start_session()

    @property
    def link_state(self) -> str:
        if self.port.error_message:
            return "no port"
        if self._is_pairing:
            return "pairing"
        return "ready" if self._is_secure else "not answering"

    def start_pairing(self, timeout_s: float) -> None:
        """Install the key on a reader that is in install mode, once, within `timeout_s`."""
        self._pairing_deadline = time.monotonic() + timeout_s
        self._restart_session()

    def poll_input(self) -> ReaderInput:
        """Poll the reader, and return the card numbers and key presses that it has read."""
        was_secure, now = self._is_secure, time.monotonic()
        self._control_panel.ctx.refresh()
        if self._is_secure and self._is_pairing:
            self._pairing_deadline = -math.inf
        if self._is_secure:
            self._retry_at = now + RECONNECT_INTERVAL_S
        if now >= self._retry_at or (self._is_pairing and now >= self._pairing_deadline):
            self._restart_session()
        if self._is_secure and not was_secure:
            status_query = commands.Status(type=osdp.StatusReportType.Local)
            self._control_panel.submit_command(self._address, status_query)
            for command in self._indicators.permanent_led_commands.values():
                self.send_indicator_command(command)
        reader_input = ReaderInput(cards=[], key_presses=[])
        while event := self._control_panel.get_event(self._address, timeout=-1):
            if self.link_state == "ready":
                self._handle_event(event, reader_input)
        return reader_input

    def send_indicator_command(self, command: commands.LED | commands.Buzzer) -> None:
        if self.link_state == "ready":
            self._control_panel.submit_command(self._address, command)

    @property
    def _is_secure(self) -> bool:
        """Whether a session is active. Unlike `is_sc_active`, this excludes the default key."""
        return bool(self._control_panel.ctx.sc_status()) and self._control_panel.is_online(
            self._address
        )

    def _handle_event(self, event: osdp.Event, reader_input: ReaderInput) -> None:
        match event:
            case events.CardRead():
                try:
                    reader_input.cards.append(self._card_format.decode(event.data, event.bits or 0))
                except RefusedError as error:
                    log.warning("a card was ignored", why=str(error))
            case events.KeyPress():
                reader_input.key_presses.append(event)
            case events.Status(type=osdp.StatusReportType.Local):
                self.is_tampered = any(event.report[:1])

    def _restart_session(self) -> None:
        # The object and its C context refer to each other, so neither would ever be freed. The
        # library's `teardown` refuses an object whose own thread was never started.
        self._control_panel._ctx = None
        self._start_session()

    def _start_session(self) -> None:
        self._is_pairing = time.monotonic() < self._pairing_deadline
        # Without EnforceSecure, libosdp installs the key on any device that accepts SCBK-D.
        flags = [] if self._is_pairing else [osdp.LibFlag.EnforceSecure]
        device_info = osdp.PDInfo(
            self._address,
            _SerialChannel(self.port),
            self._key,
            flags=flags,
            baud_rate=self.port.baud_rate,
        )
        self._control_panel = osdp.ControlPanel([device_info], osdp.LogLevel.Warning)
        self._retry_at = time.monotonic() + RECONNECT_INTERVAL_S
