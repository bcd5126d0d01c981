"""Sends malformed scans and control requests to a daemon with a limited address space."""

import json
import time

import zmq

from benchmarks.soak.harness import check_invariant, is_accept
from rangegate.daemon.events.endpoints import get_control_endpoint
from tests.support.malformed_scans import write_malformed_scans

RESPONSE_TIMEOUT_S = 1
# The message frames, and a substring of the expected error.
MALFORMED_REQUESTS = [
    ([b""], "truncated"),
    ([b'{"op": "stat'], "truncated"),
    ([b"\xff\xfe\x00"], "malformed"),
    ([b"[]"], "Expected `object`"),
    ([b'{"op": "open"}'], "'open'"),
    ([b'{"op": "status", "as": "root"}'], "unknown field `as`"),
    ([b'{"op": "present"}'], "either `card` or `person`"),
    ([b'{"op": "present", "card": NaN}'], "malformed"),
    ([b'{"op": "present", "card": 1' + b"0" * 100 + b"}"], "card"),
    ([b'{"a":' + b"[" * 8000], "malformed"),
    ([b" " * 3_000_000], "over 8,192 bytes"),
    ([b"{}"] * 1000, "1000 frames"),
]


def run_malformed_scan_trial(harness, *_):
    expected_causes = write_malformed_scans(harness.directory / "malformed")
    daemon = harness.start_daemon(
        "--replay", harness.directory / "malformed", "--fast", "--publish", harness.endpoint
    )
    harness.wait_for_event(lambda event: "state" in event, "the daemon starts")
    slowest_s = 0
    for path in sorted(expected_causes):
        started_at = time.monotonic()
        event = harness.wait_for_event(
            lambda event: "decision" in event, f"{path.name} is answered"
        )
        slowest_s = max(slowest_s, time.monotonic() - started_at)
        check_invariant(
            (event["scan"], event["reason"]) == (str(path), "unreadable"), f"{path} is refused"
        )
        check_invariant(
            slowest_s < RESPONSE_TIMEOUT_S, f"{path.name} is refused in time ({slowest_s:.2f} s)"
        )
    harness.wait_for_exit(daemon, expected_status=1)
    log_entries = map(json.loads, harness.log_path.read_text().splitlines())
    logged_causes = {entry["scan"]: entry["cause"] for entry in log_entries if "cause" in entry}
    for path, cause in expected_causes.items():
        check_invariant(
            cause in logged_causes[str(path)], f"the log gives the cause for {path.name}"
        )
    yield (
        f"{len(expected_causes)} files refused, each with its cause, "
        f"the slowest in {slowest_s:.2f} s"
    )


def run_malformed_request_trial(harness, *_):
    daemon = harness.start_daemon()
    harness.wait_for_event(is_accept, "the daemon starts")
    socket = harness.enter_context(zmq.Context.instance().socket(zmq.REQ))
    socket.linger = 0
    socket.connect(get_control_endpoint(harness.state_directory))
    slowest_s = 0
    for frames, cause in MALFORMED_REQUESTS:
        started_at = time.monotonic()
        socket.send_multipart(frames)
        check_invariant(
            socket.poll(1000 * RESPONSE_TIMEOUT_S), f"{frames[0][:40]} is answered in time"
        )
        slowest_s = max(slowest_s, time.monotonic() - started_at)
        reply = socket.recv_json()
        check_invariant(
            cause in reply.get("error", ""),
            f"{frames[0][:40]} is rejected with its cause ({reply})",
        )
    seq = harness.control.status().seq
    harness.wait_for_event(
        lambda event: is_accept(event) and event["seq"] > seq, "service continues"
    )
    harness.stop_daemon(daemon)
    yield (
        f"{len(MALFORMED_REQUESTS)} refused, each with its cause, the slowest in {slowest_s:.2f} s"
    )
