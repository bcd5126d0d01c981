"""The bridge's main loop: cards and grants in, card reads and status reports out."""

import math
import time

import osdp
import structlog
from osdp import commands

from rangegate.bridges.osdp.card_reader import OsdpReader
from rangegate.bridges.osdp.control_worker import ControlWorker
from rangegate.bridges.osdp.event_listener import EventListener
from rangegate.bridges.osdp.indicators import IndicatorState
from rangegate.bridges.osdp.keyboard_reader import KeyboardReader
from rangegate.bridges.osdp.peripheral import BusConfig, Peripheral, build_device_id
from rangegate.bridges.osdp.port import wait_until_readable
from rangegate.daemon.control.messages import MAX_PANEL_ERROR_LENGTH, PanelReport
from rangegate.daemon.events.problems import ProblemCode
from rangegate.daemon.system.sd_notify import Watchdog, notify_systemd

LIBRARY_LOG_INTERVAL_S = 10.0  # on a noisy bus, libosdp logs a warning per packet
REFRESH_INTERVAL_S = 0.02  # OSDP requires at most 50 ms
SHUTDOWN_TIMEOUT_S = 0.5
LINK_PROBLEM_CODES = {"panel": ProblemCode.PANEL_LINK_DOWN, "reader": ProblemCode.READER_LINK_DOWN}

log = structlog.get_logger()


def install_library_log_handler() -> None:
    """Route libosdp's warnings to structlog, rate-limited.

    Call this before creating a device: an existing device keeps printing to stderr.
    """
    last_logged_at = -math.inf

    def log_library_message(_address: int, _level: int, message: str, *_: object) -> None:
        nonlocal last_logged_at
        if time.monotonic() - last_logged_at >= LIBRARY_LOG_INTERVAL_S:
            last_logged_at = time.monotonic()
            log.warning("trouble on the bus", cause=message)

    osdp.set_log_handler(log_library_message)


class OsdpBridge:
    """The main loop. Signal handlers set `is_stopping` and append to `pairing_requests`."""

    def __init__(
        self,
        listener: EventListener,
        control_worker: ControlWorker,
        bus: BusConfig,
        indicators: IndicatorState,
        reader: OsdpReader | KeyboardReader | None,
    ) -> None:
        self.is_stopping = False
        self.pairing_requests: list[str] = []
        self._listener = listener
        self._control_worker = control_worker
        self._indicators = indicators
        self._reader = reader
        self._panel = Peripheral(
            bus,
            build_device_id(listener.grant_encoder.checkpoint),
            listener.delivery_failures,
            self._handle_indicator_command,
        )
        self._ports = [bus.port, reader.port] if reader else [bus.port]
        self._last_logged_state: object = None

    def run(self, pairing_timeout_s: float) -> None:
        watchdog = Watchdog()
        self._listener.start()
        self._control_worker.start()
        notify_systemd("READY=1")
        try:
            while not self.is_stopping:
                if not (self._listener.is_alive() and self._control_worker.is_alive()):
                    raise RuntimeError("the event listener or control worker thread has exited")
                self._process_pairing_requests(pairing_timeout_s)
                wait_until_readable(self._ports, REFRESH_INTERVAL_S)
                self._panel.process_commands(self._listener.pending_card_reads)
                for card in self._poll_reader():
                    self._listener.grant_encoder.record_presented_card(card)
                    self._control_worker.submit_card(card)
                self._report_status()
                if not self._listener.is_stalled:
                    watchdog.send_keepalive()
            self._control_worker.submit_report(PanelReport(is_final=True))
            self._control_worker.join(SHUTDOWN_TIMEOUT_S)
        finally:
            notify_systemd("STOPPING=1")
            self._panel.close()
            osdp.set_log_handler(None)

    def _poll_reader(self) -> list[int]:
        """Return the cards that were read. Pass key presses and tampering on to the panel."""
        if not isinstance(self._reader, OsdpReader):
            return self._reader.poll_cards() if self._reader else []
        cards, key_presses = self._reader.poll_input()
        for key_press in key_presses:
            self._panel.forward_key_press(key_press)
        self._panel.set_tampered(self._reader.is_tampered)
        return cards

    def _process_pairing_requests(self, timeout_s: float) -> None:
        while self.pairing_requests:
            if self.pairing_requests.pop() == "panel":
                self._panel.start_pairing(timeout_s)
            elif isinstance(self._reader, OsdpReader):
                self._reader.start_pairing(timeout_s)

    def _handle_indicator_command(self, command: commands.LED | commands.Buzzer) -> None:
        self._indicators.apply_command(command)
        if isinstance(self._reader, OsdpReader):
            self._reader.send_indicator_command(command)

    def _report_status(self) -> None:
        """Log any change of link state, and submit the current PanelReport to the daemon."""
        link_states = {"panel": self._panel.link_state, "daemon": self._listener.daemon_state}
        link_states |= {"reader": self._reader.link_state} if self._reader else {}
        port_error = next((port.error_message for port in self._ports if port.error_message), None)
        failed_links = [
            name
            for name in LINK_PROBLEM_CODES
            if link_states.get(name, "ready") not in ("secure", "ready")
        ]
        link_errors = [f"the {name}'s link is {link_states[name]!r}" for name in failed_links]
        if (link_states, port_error) != self._last_logged_state:
            self._last_logged_state = link_states, port_error
            is_healthy = not link_errors and link_states["daemon"] == "ready"
            log_method = log.info if is_healthy else log.warning
            log_method("link", **link_states, problem=port_error)
            summary = "; ".join(f"{name}: {state}" for name, state in link_states.items())
            notify_systemd(f"STATUS={summary}")
        if self._panel.is_tampered:
            link_errors.append("the reader reports tampering")
        failures = self._listener.delivery_failures
        problem = "; ".join(link_errors + failures.error_messages)[:MAX_PANEL_ERROR_LENGTH]
        self._control_worker.submit_report(
            PanelReport(
                problem=problem or None,
                light=self._indicators.led_color,
                buzzer=self._indicators.is_buzzer_on,
                last_delivered_seq=failures.last_sent_seq,
                problem_code=LINK_PROBLEM_CODES[failed_links[0]] if failed_links else None,
            )
        )
