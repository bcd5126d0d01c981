"""The walk test and the capture quality report, with a real daemon, bridge and panel."""

import json
import subprocess
import time

import pytest

from rangegate.common.timestamps import get_current_timestamp
from rangegate.daemon.client import Control
from rangegate.daemon.control.messages import WalkTestRequest
from rangegate.gallery.sqlite.store import Store
from tests.support.cli import CLI_COMMAND, run_cli


@pytest.mark.parametrize("browser", ["chromium"], indirect=True)
def test_walk_test_from_camera_to_panel(
    start_daemon, start_panel, state_directory, dataset, make_frames, exit_stack, page
):
    run_cli("rules", "p0000", "--card", 45678, "--state", state_directory)
    daemon, report = start_daemon(""), state_directory / "walk.html"
    panel = start_panel(f"ipc://{state_directory}/events.sock")
    arguments = ["p0000", "--stranger", "Sam", "--stranger", "Twin", "--tries", 1, "--seconds", 2]
    command = [*CLI_COMMAND, "walk-test", *arguments, "--report", report]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    walk_test = exit_stack.enter_context(
        subprocess.Popen([*map(str, command), "--state", state_directory], **pipes)
    )
    exit_stack.callback(walk_test.kill)

    def count_requests():
        with Store(state_directory) as store:
            return len(list(store.audit.iter_records(kind="request")))

    def run_attempt(scan):
        request_count, deadline = count_requests(), time.monotonic() + 20
        print(file=walk_test.stdin, flush=True)
        while count_requests() == request_count:
            assert time.monotonic() < deadline
        return daemon.present_scan(*make_frames(dataset / scan, 1)), walk_test.stdout.readline()

    event, output_line = run_attempt("enroll/p0000/view0.depth.png")
    assert event["person"] == "p0000" and "the card reached the panel" in output_line
    event, output_line = run_attempt("probe/p0003/neutral-front.depth.png")
    assert "Sam: rejected as unknown" in output_line
    # An enrolled face simulates an impostor who is falsely accepted.
    event, output_line = run_attempt("enroll/p0001/view0.depth.png")
    assert (event["decision"], event["reason"], event["person"]) == ("reject", "walk_test", None)
    assert "WRONGLY TAKEN FOR p0001" in output_line
    event_between_attempts = daemon.present_scan(
        *make_frames(dataset / "enroll/p0000/view0.depth.png", 1)
    )
    assert event_between_attempts["reason"] == "walk_test"
    output = walk_test.communicate("\n", timeout=120)[0]
    assert walk_test.returncode == 0 and "1 of 1" in output and "1 of 2" in output
    assert "1 of 2" in report.read_text() and len(panel.collect_card_reads(0.2)) == 1
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto(report.as_uri())
    assert "The test at lobby" in page.inner_text("body")
    assert page.evaluate("document.querySelector('.tables').scrollWidth") <= 360 - 32
    decision = daemon.present_scan(*make_frames(dataset / "enroll/p0000/view0.depth.png", 1))
    assert decision["person"] == "p0000"

    [calibration] = run_cli(
        "calibrate", "--walk-test", "--json", "--state", state_directory
    ).results
    assert calibration["strangers"] == 2 and calibration["identify"]["shift"] > 0
    assert not any(b"Twin" in file.read_bytes() for file in state_directory.glob("gallery.db*"))
    run_cli("remove", "p0001", "--state", state_directory)
    with Store(state_directory) as store:
        assert 1 <= len(store.recordings.list_recordings()) < 3
        store.recordings.purge_expired(get_current_timestamp(60), 999)
    process = run_cli("evaluate", "--walk-test", "--state", state_directory, expected_status=2)
    assert "expired" in process.stderr


def test_impostor_is_rejected_after_walk_test_attempt_ends(
    start_daemon, state_directory, dataset, make_frames
):
    daemon, control = start_daemon(), Control(f"ipc://{state_directory}/control.sock")
    control.send_walk_test_step(WalkTestRequest("hold"))
    control.send_walk_test_step(WalkTestRequest("begin", "Twin", is_impostor=True))
    frames = make_frames(dataset / "enroll/p0001/view0.depth.png", 16)
    for index, frame in enumerate(frames):
        if index == 8:
            assert control.send_walk_test_step(WalkTestRequest("end")).accepted_name == "p0001"
        daemon.send_scan(frame, part="stream")
        time.sleep(0.15)
    assert next(daemon.iter_decisions())["reason"] == "walk_test"
    with Store(state_directory) as store:
        assert '"accept"' not in json.dumps([item.detail for item in store.audit.iter_records()])


def test_doctor_rates_capture_quality(start_daemon, state_directory, dataset, make_frames):
    daemon = start_daemon()

    def get_capture_findings():
        findings = run_cli("doctor", "--json", "--state", state_directory).results
        return [(item["level"], item["found"]) for item in findings if item["check"] == "aim"]

    assert get_capture_findings() == [
        ("ok", "no face has been seen yet; stand before the scanner, and ask again")
    ]
    daemon.present_scan(*make_frames(dataset / "enroll/p0000/view0.depth.png", 1))  # without color
    ratings = [(level, message.split(":")[0]) for level, message in get_capture_findings()]
    assert ratings == [("ok", "distance"), ("ok", "noise"), ("ok", "size"), ("warning", "colour")]
