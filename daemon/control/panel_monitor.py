"""Keeps the latest report from the door panel's bridge, and detects when reports stop."""

import time
from collections.abc import Callable

from rangegate.daemon.control.messages import PanelReport
from rangegate.daemon.events.messages import PanelSignal
from rangegate.daemon.events.problems import HealthProblem, ProblemCode

PANEL_REPORT_TIMEOUT_S = 10.0  # the bridge reports every second
LINK_CODES = (ProblemCode.PANEL_LINK_DOWN, ProblemCode.READER_LINK_DOWN)


class PanelMonitor:
    def __init__(self, publish_signal: Callable[[PanelSignal], None]) -> None:
        self._publish_signal = publish_signal
        self.last_delivered_seq: int | None = None  # of the last accept that reached the panel
        self._problem: HealthProblem | None = None
        self._last_report_at: float | None = None

    def update_from_report(self, report: PanelReport) -> None:
        is_link_down = report.problem_code in LINK_CODES
        code = ProblemCode(str(report.problem_code)) if is_link_down else ProblemCode.BRIDGE_PROBLEM
        self._problem = HealthProblem(code, f"panel: {report.problem}") if report.problem else None
        self._last_report_at = None if report.is_final else time.monotonic()
        self.last_delivered_seq = None if report.is_final else report.last_delivered_seq or 0
        self._publish_signal(PanelSignal(light=report.light, buzzer=report.buzzer))

    @property
    def health_issue(self) -> HealthProblem | None:
        if (
            self._last_report_at is not None
            and time.monotonic() - self._last_report_at > PANEL_REPORT_TIMEOUT_S
        ):
            return HealthProblem(ProblemCode.BRIDGE_STOPPED, "panel: the bridge has stopped")
        return self._problem
