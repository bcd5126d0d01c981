"""The daemon's security guarantees, on a live driver."""

import json
import math
import socket

import msgspec

from rangegate.daemon.events.messages import Decision
from rangegate.daemon.pipeline.frame_history import JOURNAL_FILE
from rangegate.gallery.sqlite.store import Store
from tests.support.cli import run_cli
from tests.support.waiting import wait_until


def test_stale_and_repeated_frames_are_rejected_across_crash(start_daemon, accepted_probes):
    (first, person), (second, _), (third, _), *_ = accepted_probes
    daemon = start_daemon()
    accept = daemon.present_scan(first, age_s=1)
    assert (accept["person"], accept["source"]) == (person, "live")
    assert person not in accept["scan"] + json.dumps([line.get("scan") for line in daemon.log])

    def is_grant(checkpoint, **changes):
        return msgspec.convert(accept | changes, Decision).is_live_grant(checkpoint)

    assert is_grant("lobby")
    assert not is_grant("vault")
    assert not is_grant("lobby", source="replay")
    assert not is_grant("lobby", expires=accept["time"])

    stale_event = daemon.present_scan(second, age_s=11)
    assert (stale_event["reason"], stale_event["person"]) == ("stale", None)
    assert daemon.present_scan(third, age_s=math.nan)["reason"] == "stale"
    daemon.process.kill()
    daemon.process.wait()
    repeated_event = start_daemon().present_scan(first)
    assert (repeated_event["reason"], repeated_event["person"]) == ("repeated", None)
    assert (repeated_event["epoch"], repeated_event["seq"]) == (accept["epoch"], 4)


def test_streamed_frame_without_a_decision_is_rejected_across_crash(
    start_daemon, state_directory, frontal_scans, make_frames
):
    accepted_frame, later_frame = make_frames(frontal_scans[0], 2)
    daemon = start_daemon()
    daemon.send_scan(accepted_frame, part="stream")
    assert next(daemon.iter_decisions())["person"] == "p0000"
    daemon.send_scan(later_frame, part="stream")
    wait_until((state_directory / JOURNAL_FILE).exists)
    daemon.control.status()  # answered once that frame is processed
    daemon.process.kill()
    daemon.process.wait()
    assert start_daemon().present_scan(later_frame)["reason"] == "repeated"


def test_gallery_changes_apply_to_next_decision(
    start_daemon, dataset, state_directory, accepted_probes
):
    person = accepted_probes[0][1]
    first, second, third, *_ = [scan for scan, name in accepted_probes if name == person]
    daemon = start_daemon()
    run_cli("remove", person, "--state", state_directory)
    assert daemon.present_scan(first)["reason"] == "unknown"
    run_cli("enroll", "ada", dataset / "enroll" / person, "--state", state_directory)
    assert daemon.present_scan(second)["person"] == "ada"
    with Store(state_directory) as store:
        store.database.run("UPDATE people SET enabled = 0")
        reject = daemon.present_scan(third)
        assert (reject["reason"], reject["person"]) == ("not_authorized", None)
        assert store.database.run("SELECT person FROM audit WHERE seq = 3") == [("ada",)]


def test_faults_never_accept_and_service_resumes(start_daemon, state_directory, accepted_probes):
    def wait_for_problem(prefix):
        for event in daemon.iter_events():
            assert "decision" not in event
            if (event["problem"] or "").startswith(prefix):
                return

    with Store(state_directory) as store:
        templates = store.database.run("SELECT person, sealed FROM templates")
        store.database.run("UPDATE templates SET sealed = zeroblob(99)")
        daemon = start_daemon()
        assert daemon.present_scan(accepted_probes[0][0])["reason"] == "unknown"
        assert "p0000, p0001, p0002 is damaged" in daemon.control.status().problem
        for template in templates:
            store.database.run("REPLACE INTO templates VALUES (?, ?)", *template)
        daemon.wait_for_status(lambda problem: not problem and daemon.statuses[-1]["seq"] == 1)
        with store.database.transaction():  # the daemon cannot write its audit record
            daemon.send_scan(accepted_probes[1][0])
            wait_for_problem("store:")
        daemon.wait_for_status(lambda problem: not problem)  # recovers without a new decision
    daemon.send_scan(state_directory / "absent")  # the driver raises FileNotFoundError
    wait_for_problem("scanner:")
    resumed = daemon.present_scan(accepted_probes[2][0])
    assert (resumed["person"], resumed["seq"]) == (accepted_probes[2][1], 2)


def test_daemon_notifies_systemd_holds_lock_and_stops_with_blocked_driver(
    start_daemon, dataset, state_directory
):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
        notify_socket.bind(str(state_directory / "notify"))
        notify_socket.settimeout(5)
        daemon = start_daemon(NOTIFY_SOCKET=str(state_directory / "notify"))
        assert notify_socket.recv(99) == b"READY=1"
        second = run_cli("run", "--replay", dataset, "--state", state_directory, expected_status=2)
        assert "another daemon" in second.stderr
        daemon.process.terminate()
        assert notify_socket.recv(99) == b"STOPPING=1"
    assert daemon.process.wait(5) == 0
    assert list(daemon.iter_events())[-1]["state"] == "stopped"
