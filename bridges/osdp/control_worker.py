"""Send control requests to the daemon on a separate thread, so that they never block the bus."""

import threading
import time

import structlog

from rangegate.daemon.client import Control, RefusedError
from rangegate.daemon.control.messages import PanelReport

REPORT_INTERVAL_S = 1.0
MAX_CARD_AGE_S = 2.0  # later, the card holder may no longer be the person at the scanner

log = structlog.get_logger()


class ControlWorker(threading.Thread):
    def __init__(self, control: Control) -> None:
        super().__init__(name="requests", daemon=True)
        self._control, self._condition = control, threading.Condition()
        self._pending_card: tuple[int, float] | None = None  # (card, read_at)
        self._report: PanelReport | None = None
        self._last_error: str | None = None

    def submit_card(self, card: int) -> None:
        with self._condition:
            self._pending_card = card, time.monotonic()
            self._condition.notify()

    def submit_report(self, report: PanelReport) -> None:
        with self._condition:
            if report != self._report:
                self._report = report
                self._condition.notify()

    def run(self) -> None:
        report: PanelReport | None = None
        while not (report and report.is_final):
            with self._condition:
                if not self._pending_card and self._report == report:
                    self._condition.wait(REPORT_INTERVAL_S)
                pending_card, self._pending_card = self._pending_card, None
                report = self._report
            try:
                if pending_card:
                    card, read_at = pending_card
                    if time.monotonic() - read_at < MAX_CARD_AGE_S:
                        self._control.present(card=card)
                if report:
                    self._control.send_panel_report(report)
                self._last_error = None
            except RefusedError as error:
                if pending_card or str(error) != self._last_error:
                    log.warning("the daemon did not take a request", why=str(error))
                self._last_error = str(error)
