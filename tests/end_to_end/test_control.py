"""Claims, live enrolment, reloading, throttling and recording, on the real process."""

import signal
import socket
import time
from types import SimpleNamespace

import msgspec
import pytest

from rangegate.daemon.capture.frame_grabber import MAX_CONSECUTIVE_CRASHES
from rangegate.daemon.config import CaptureZone, Config
from rangegate.daemon.control import enrollment
from rangegate.daemon.control.messages import EnrollmentResult, EnrollRequest
from rangegate.daemon.control.server import RequestContext
from rangegate.daemon.pipeline.decision_pipeline import Pipeline
from rangegate.daemon.pipeline.recognition import RecognitionService
from rangegate.daemon.tracking.attempt import CLAIM_TIMEOUT_S, Claim
from rangegate.drivers.formats import read_frame, read_scan
from rangegate.drivers.protocol import Frame
from rangegate.gallery.errors import RefusedError
from rangegate.gallery.sqlite.store import Store
from tests.support.cli import run_cli
from tests.support.recognizers import BASELINE_RECOGNIZER

IMPOSTOR_SCAN = "probe/p0003/neutral-front.depth.png"


def get_outcome(event):
    return event["person"] or event["reason"]


def assign_card(store, name, card):
    person = store.people.find_person(name)
    store.people.set_rules({person: person.rules._replace(card=card)})


@pytest.fixture
def notify_socket(state_directory, exit_stack):
    listener = exit_stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    listener.bind(str(state_directory / "notify"))
    listener.settimeout(10)
    return listener


def test_claims_config_reload_and_recordings(
    start_daemon, state_directory, dataset, frontal_scans, empty_scan, make_frames, notify_socket
):
    first_frames, second_frames = (
        iter(make_frames(frontal_scan, 12)) for frontal_scan in frontal_scans
    )
    with Store(state_directory) as store:
        assign_card(store, "p0000", 7)
    daemon = start_daemon(
        "recording.enabled = true\nthrottle.failures = 99",
        NOTIFY_SOCKET=notify_socket.getsockname(),
    )

    def present_with_claim(scan, **claim_fields):
        daemon.control.present(**claim_fields)
        return daemon.present_scan(scan)

    assert get_outcome(present_with_claim(empty_scan, card=7)) == "no_face"
    accept = daemon.present_scan(next(first_frames))
    assert (accept["person"], accept["card"]) == ("p0000", 7)
    assert get_outcome(present_with_claim(next(second_frames), card=7)) == "unknown"
    assert get_outcome(present_with_claim(next(first_frames), card=8)) == "unknown"
    assert get_outcome(present_with_claim(next(first_frames), person="nobody")) == "unknown"
    # Each claim was used once.
    assert get_outcome(daemon.present_scan(next(second_frames))) == "p0002"

    daemon.control.present(card=7)  # applies to the whole attempt, which skips the 1:N search
    time.sleep(1.3)
    for frame_age_s in 1.25, 0:
        daemon.send_scan(next(second_frames), frame_age_s, "stream")
        time.sleep(0.5 * bool(frame_age_s))  # otherwise the second frame would replace the first
    assert get_outcome(next(daemon.iter_decisions())) == "unknown"
    daemon.control.present(person="p0002")
    daemon.send_scan(next(second_frames), part="stream")
    assert get_outcome(next(daemon.iter_decisions())) == "p0002"

    def reload_config(setting):
        config = state_directory / "lobby.toml"
        config.write_text(f"{setting}\n{valid_settings}")
        daemon.process.send_signal(signal.SIGHUP)
        assert notify_socket.recv(99).startswith(b"RELOADING=1\nMONOTONIC_USEC=")
        assert notify_socket.recv(99) == b"READY=1"
        return daemon.control.status().problem

    valid_settings = (state_directory / "lobby.toml").read_text()
    assert notify_socket.recv(99) == b"READY=1"
    assert reload_config("require_card = true") is None
    assert "require_crad" in reload_config("require_crad = false")
    assert "needs a restart" in reload_config("events.publish = 'tcp://127.0.0.1:1'")
    assert get_outcome(daemon.present_scan(next(first_frames))) == "card_required"
    with pytest.raises(RefusedError, match="requires a card"):
        daemon.control.present(person="p0000")
    assert get_outcome(present_with_claim(next(first_frames), card=7)) == "p0000"
    assert get_outcome(present_with_claim(dataset / IMPOSTOR_SCAN, card=8)) == "unknown"

    replayed = run_cli("recordings", "--replay", "--state", state_directory, "--json").results
    assert all(frame["same"] for frame in replayed)
    assert accept["scan"] in {frame["scan"] for frame in replayed if frame["person"] == "p0000"}
    assert len(replayed) > len({frame["id"] for frame in replayed})  # one recording per attempt
    with Store(state_directory) as store:
        on_disk = b"".join(path.read_bytes() for path in state_directory.glob("gallery.db*"))
        assert read_scan(dataset / IMPOSTOR_SCAN).color[120].tobytes() not in on_disk
        recording_count = len(store.recordings.list_recordings())
        daemon.control.remove_person("p0000")
        # Two accepts and two failed claims are erased.
        assert recording_count - len(store.recordings.list_recordings()) == 4

    daemon.control.present(card=7)
    assert get_outcome(daemon.present_scan(next(first_frames))) == "unknown"


def test_claim_expires_and_withdrawn_card_is_rejected(state_directory, frontal_scans, make_frames):
    frames = iter(make_frames(frontal_scans[0], 4))
    with Store(state_directory) as store:
        assign_card(store, "p0000", 7)
        pipeline = Pipeline(
            store,
            RecognitionService(store, BASELINE_RECOGNIZER, Config(require_card=True)),
            "live",
            print,
        )

        def get_reason(claim_age_s, frame_age_s=0):
            pipeline.pending_claim.submit_claim(
                Claim(store.people.find_person("p0000"), 7, time.monotonic() - claim_age_s)
            )
            frame = read_frame(str(next(frames)))
            [event] = pipeline.process_frame(Frame("", frame.scan, frame.captured - frame_age_s))
            return event.reason

        assert get_reason(CLAIM_TIMEOUT_S - 1) == "match"
        assert get_reason(CLAIM_TIMEOUT_S) == "card_required"
        assert get_reason(0, frame_age_s=1) == "card_required"
        assign_card(store, "p0000", 8)
        assert get_reason(0) == "not_authorized"
        assert store.recordings.list_recordings() == []


def test_trigger_throttle_live_enrollment_and_watchdog(
    list_enrollment_scans,
    start_daemon,
    state_directory,
    dataset,
    empty_scan,
    make_frames,
    notify_socket,
):
    daemon = start_daemon(
        "scanner.trigger = 'request'\nthrottle = {failures = 2, pause_s = 1}",
        NOTIFY_SOCKET=notify_socket.getsockname(),
        WATCHDOG_USEC="20000000",
    )
    assert [notify_socket.recv(99) for _ in range(2)] == [b"READY=1", b"WATCHDOG=1"]
    views = list_enrollment_scans("p0001")
    mated_frames, impostor_frames = (
        iter(make_frames(views[0], 3)),
        iter(make_frames(dataset / IMPOSTOR_SCAN, 2)),
    )

    def trigger_and_present(scan):
        daemon.control.trigger_scan()
        return get_outcome(daemon.present_scan(scan))

    daemon.send_scan(empty_scan)
    time.sleep(0.2)
    assert run_cli("status", "--state", state_directory, "--json").results[0]["seq"] == 0
    run_cli("trigger", "--state", state_directory)
    assert get_outcome(next(daemon.iter_decisions())) == "no_face"

    assert [trigger_and_present(next(impostor_frames)) for _ in range(2)] == ["unknown"] * 2
    daemon.wait_for_status(lambda problem: problem.startswith("throttled"))
    assert trigger_and_present(next(mated_frames)) == "throttled"
    daemon.wait_for_status(lambda problem: not problem)
    assert trigger_and_present(next(mated_frames)) == "p0001"

    daemon.control.remove_person("p0001")
    prompt = daemon.control.begin_enrollment(EnrollRequest("Zoë"))
    with pytest.raises(RefusedError, match="being enrolled"):
        daemon.control.trigger_scan()
    daemon.control.cancel_enrollment(prompt)
    with pytest.raises(RefusedError, match="is over"):
        daemon.control.capture_view(prompt)
    for scan in empty_scan, *views:
        daemon.send_scan(scan)
    process = run_cli("enroll-live", "Zoë", "--pause", 0, "--state", state_directory, "--json")
    assert "[1/6] Again, because no face was found" in process.stderr
    [person] = run_cli("rules", "Zoë", "--state", state_directory, "--json").results
    assert msgspec.convert(process.results[0], EnrollmentResult) == EnrollmentResult(
        "Zoë", 6, person["id"]
    )
    assert trigger_and_present(next(mated_frames)) == "Zoë"


def test_live_enrollment_rejects_repeated_pose(
    start_daemon, state_directory, dataset, list_enrollment_scans, make_frames
):
    daemon = start_daemon("scanner.trigger = 'request'")
    frontal_scan, *off_axis_scans, _ = list_enrollment_scans("p0001")
    static_frames = iter(make_frames(frontal_scan, 12))
    for _ in range(7):
        daemon.send_scan(next(static_frames))
    enroll_arguments = "enroll-live", "p0001", "--replace", "--pause", 0, "--state", state_directory
    cli_process = run_cli(*enroll_arguments, expected_status=1)
    assert "turned as it was in an earlier view" in cli_process.stderr

    # A subject who does not smile is enrolled without the smiling view.
    for scan in next(static_frames), *off_axis_scans, next(static_frames), next(static_frames):
        daemon.send_scan(scan)
    process = run_cli(*enroll_arguments)
    assert "[6/6] Again, because no smile was seen" in process.stderr
    assert "(views: 5)" in process.stdout


def test_trigger_applies_only_to_later_frames(start_daemon, frontal_scans, empty_scan, make_frames):
    daemon = start_daemon("scanner.trigger = 'request'")
    early_frame, frozen_frame, later_frame = make_frames(frontal_scans[0], 3)

    daemon.control.present(person="p0002")
    daemon.send_scan(early_frame, age_s=2)  # must not be searched for in the whole gallery
    assert get_outcome(daemon.present_scan(later_frame)) == "unknown"

    daemon.control.trigger_scan()
    daemon.send_scan(frozen_frame, age_s=2)
    assert get_outcome(daemon.present_scan(frozen_frame)) == "repeated"


def test_truncated_burst_ends_attempt(
    start_daemon, dataset, frontal_scans, empty_scan, make_frames
):
    daemon = start_daemon("scanner.trigger = 'request'")
    daemon.control.trigger_scan()
    daemon.send_scan(*make_frames(frontal_scans[0], 1), part="more")
    assert get_outcome(next(daemon.iter_decisions())) == "p0000"
    for _ in range(MAX_CONSECUTIVE_CRASHES):
        daemon.send_scan("no such scan")
    daemon.wait_for_status(lambda problem: problem.startswith("scanner"))
    time.sleep(1)

    daemon.control.trigger_scan()
    daemon.send_scan(*make_frames(frontal_scans[1], 1), part="last")
    time.sleep(0.5)
    daemon.control.trigger_scan()
    assert get_outcome(daemon.present_scan(empty_scan)) == "p0002"


def test_matcher_exception_ends_only_the_enrollment(frontal_scans, monkeypatch):
    monkeypatch.setattr(enrollment, "locate_view_face", lambda *_: 1 / 0)
    request, replies = EnrollRequest("ada"), []
    live_enrollment = enrollment.LiveEnrollment(
        None, SimpleNamespace(recognizer=BASELINE_RECOGNIZER), None, CaptureZone()
    )
    live_enrollment.request_view(RequestContext(request, "root", replies.append))
    live_enrollment.process_frame(read_frame(str(frontal_scans[0])))
    assert live_enrollment.is_finished
    assert "see the daemon's log" in replies[0].error
