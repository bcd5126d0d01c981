"""Consumers read the codes of health problems, and not their messages."""

import msgspec
import pytest

from rangegate.daemon.control.messages import PanelReport
from rangegate.daemon.control.panel_monitor import PanelMonitor
from rangegate.daemon.events.messages import Status
from rangegate.web.live.labels import get_outage_label, is_guidance_available


def test_status_without_codes_decodes_as_general_fault():
    event = {"epoch": "e", "seq": 0, "checkpoint": "lobby", "source": "live", "time": "t"}
    event |= {"state": "degraded", "problem": "scanner: unplugged", "people": 0}
    status = msgspec.convert(event, Status)
    assert status.problem_codes == []
    assert get_outage_label(status.problem, status.problem_codes) == "Fault"
    assert not is_guidance_available(status.problem, status.problem_codes)


@pytest.mark.parametrize(
    ("codes", "expected_label", "expected_guidance"),
    [
        (["enrolling", "scanner_failed"], "Scanner fault", False),
        (["throttled"], "Paused", True),
        (["sync_failed", "undefined_code"], None, True),
    ],
)
def test_outage_label_depends_only_on_codes(codes, expected_label, expected_guidance):
    assert get_outage_label("store: unrelated text", codes) == expected_label
    assert is_guidance_available("store: unrelated text", codes) == expected_guidance


@pytest.mark.parametrize(
    ("code", "expected_code"),
    [("reader_link_down", "reader_link_down"), (None, "bridge_problem"), ("x", "bridge_problem")],
)
def test_panel_problem_has_code_from_bridge(code, expected_code):
    monitor = PanelMonitor(lambda _: None)
    monitor.update_from_report(PanelReport("text", problem_code=code))
    assert monitor.health_issue == (expected_code, "panel: text")
