"""Permissions, keys and request validation, against the daemon's real sockets and store."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import closing

import msgspec
import pytest
import structlog
import zmq

from rangegate.common.errors import SetupError
from rangegate.daemon.client import (
    ClientKey,
    Control,
    NoAnswerError,
    Received,
    Subscriber,
)
from rangegate.daemon.control.sockets import DaemonSockets
from rangegate.daemon.events.endpoints import get_control_endpoint
from rangegate.gallery.errors import RefusedError
from rangegate.gallery.repositories.templates import IndexFeatures
from rangegate.gallery.sqlite.clients import Client
from rangegate.gallery.sqlite.store import Store, create_store
from tests.integration.daemon.fake_daemon import get_free_endpoint, receive_decisions


def test_tcp_key_has_its_permissions_until_revoked(daemon, exit_stack):
    event_endpoint = daemon.network.events
    control_endpoint = daemon.network.control
    guard_key = daemon.create_client_key("guard", "read")
    other_key = daemon.create_client_key("other", "read")
    card_reader_key = daemon.create_client_key("reader", "present")
    unlisted_key = daemon.create_client_key("unlisted")
    retained_subscriber = exit_stack.enter_context(Subscriber(event_endpoint, other_key))
    revoked_subscriber = exit_stack.enter_context(Subscriber(event_endpoint, guard_key))
    unauthorized_subscribers = [
        exit_stack.enter_context(Subscriber(event_endpoint, key))
        for key in (card_reader_key, unlisted_key, None)
    ]
    daemon.wait_for_subscriber(retained_subscriber)
    daemon.wait_for_subscriber(revoked_subscriber)
    daemon.commit_accept()
    assert receive_decisions(revoked_subscriber, 1)[0].is_live_grant("lobby")
    assert not any(subscriber.receive(0.05) for subscriber in unauthorized_subscribers)
    for key in unlisted_key, None:
        with pytest.raises(NoAnswerError):
            Control(control_endpoint, key, timeout_s=0.2).status()

    Control(control_endpoint, card_reader_key).present(card=1)
    for send_request, right in [
        (Control(control_endpoint, card_reader_key).status, "read"),
        (Control(control_endpoint, guard_key).trigger_scan, "present"),
        (lambda: Control(control_endpoint, card_reader_key).remove_person("ada"), "administer"),
    ]:
        with pytest.raises(RefusedError, match=f"lacks the right to {right}"):
            send_request()

    with zmq.Context.instance().socket(zmq.REQ) as connection:
        guard_key.configure_socket(connection)
        connection.rcvtimeo = 5000
        connection.connect(control_endpoint)
        connection.send_json({"op": "status"})
        assert connection.recv_json()["result"]["seq"] == 1
        with Store(daemon.directory) as store:
            store.clients.revoke_client("guard")
        daemon.commit_accept()
        connection.send_json({"op": "status"})
        assert "revoked" in connection.recv_json()["error"]
    seqs = []
    for _ in range(200):
        daemon.publish_heartbeat()
        if isinstance(event := retained_subscriber.receive(0.05), Received):
            seqs.append(event.seq)
        if seqs == [1, 2]:
            break
    assert seqs == [1, 2]
    assert not any(
        isinstance(event, Received) for event in iter(lambda: revoked_subscriber.receive(0.2), None)
    )


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_ipc_group_may_read_and_listed_uid_may_present(daemon):
    def send_as_other_user(message, gid):
        script = (
            "import os, sys, zmq, encodings.idna; os.chdir(sys.argv[1]); os.setgroups([]);"
            f"os.setgid({gid}); os.setuid(4242); s = zmq.Context().socket(zmq.REQ);"
            "s.linger = 0; s.connect('ipc://control.sock'); s.send(sys.argv[2].encode());"
            "print(s.recv().decode() if s.poll(500) else 'silence')"
        )
        command = [sys.executable, "-c", script, daemon.directory, json.dumps(message)]
        return subprocess.check_output(command, text=True)

    daemon.directory.chmod(0o755)
    assert send_as_other_user({"op": "status"}, 4242) == "silence\n"
    assert "lobby" in send_as_other_user({"op": "status"}, os.getegid())
    assert "lacks the right to present" in send_as_other_user({"op": "trigger"}, os.getegid())
    daemon.run_job(
        lambda: daemon.store.clients.add_client(Client("reader", frozenset({"present"}), uid=4242))
    )
    assert "error" not in send_as_other_user({"op": "trigger"}, os.getegid())
    assert "administer" in send_as_other_user({"op": "remove", "person": "ada"}, os.getegid())


@pytest.mark.parametrize(
    ("frames", "expected_error"),
    [
        ([b"\xff"], "malformed"),
        ([b'{"op": "open"}'], "Invalid value 'open'"),
        ([b'{"op": "present"}'], "either `card` or `person`"),
        ([b'{"op": "present", "card": 9223372036854775808}'], "card"),
        ([b'{"op": "enroll", "person": "a", "retain_until": "soon"}'], "retain_until"),
        ([b"[" * 9000], "over 8,192 bytes"),
        ([b"{}"] * 50, "50 frames"),
    ],
)
def test_malformed_request_gets_specific_error(daemon, frames, expected_error):
    with zmq.Context.instance().socket(zmq.REQ) as connection:
        connection.rcvtimeo = 5000
        connection.connect(daemon.control_endpoint)
        connection.send_multipart(frames)
        assert expected_error in connection.recv_json()["error"]


def test_raw_json_on_control_socket_does_not_crash_daemon(daemon):
    with socket.socket(socket.AF_UNIX) as raw_socket:
        raw_socket.connect(daemon.control_endpoint.removeprefix("ipc://"))
        raw_socket.sendall(b'{"op": "status"}\n' * 40)
        time.sleep(0.1)
        assert Control(daemon.control_endpoint).status().state == "ready"


@pytest.mark.parametrize("message", [{"op": "present", "card": 7}, {"op": "trigger"}])
def test_request_without_deadline_is_refused_after_stall(daemon, monkeypatch, message):
    monkeypatch.setattr("rangegate.daemon.control.server.STALL_THRESHOLD_S", 0.2)
    with zmq.Context.instance().socket(zmq.REQ) as connection:
        connection.connect(daemon.control_endpoint)
        daemon.submit_job(lambda: time.sleep(0.5))
        for is_refusal_expected in True, False:
            time.sleep(0.05)
            connection.send_json(message)
            assert ("ask again" in connection.recv_json().get("error", "")) == is_refusal_expected


def test_expired_request_has_no_effect(daemon):
    with Store(daemon.directory) as store, zmq.Context.instance().socket(zmq.REQ) as connection:
        store.people.save_enrollment("ada", b"face", IndexFeatures("v", b"s"), 1, None)
        connection.connect(daemon.control_endpoint)
        connection.send_json({"op": "now"})
        now = connection.recv_json()["result"]
        for message in (
            {"op": "trigger"},
            {"op": "present", "card": 7},
            {"op": "remove", "person": "ada"},
        ):
            connection.send_json(message | {"deadline": now})
            assert "did nothing" in connection.recv_json()["error"]
        with store.database.transaction(), pytest.raises(RefusedError, match="locked"):
            Control(daemon.control_endpoint, timeout_s=0.4).remove_person("ada")
        daemon.wait_for_loop()
        assert store.people.find_person("ada")


def test_handshake_failure_is_logged_and_distinguished_from_no_answer(daemon, exit_stack, tmp_path):
    listed_key = daemon.create_client_key("guard", "read")
    unlisted_key = daemon.create_client_key("unlisted")
    wrong_server_key = msgspec.structs.replace(listed_key, server_key=unlisted_key.public_key)
    with structlog.testing.capture_logs() as log:
        for key, expected_error in (
            (unlisted_key, "not listed"),
            (wrong_server_key, "another"),
            (None, "missing"),
        ):
            with pytest.raises(NoAnswerError, match=f"refused the connection: .*{expected_error}"):
                Control(daemon.network.control, key, timeout_s=0.3).status()
    assert len([line for line in log if line["event"] == "a connection was refused"]) >= 2
    with pytest.raises(NoAnswerError, match="is the daemon running"):
        Control(get_free_endpoint(), listed_key, timeout_s=0.1).status()
    events = exit_stack.enter_context(Subscriber(daemon.network.events, unlisted_key))
    assert "not listed" in next(iter(events)).refusal
    mismatched_key = msgspec.structs.replace(listed_key, secret_key=unlisted_key.secret_key)
    mismatched_key.write(tmp_path / "mixed")
    with pytest.raises(SetupError, match="does not belong"):
        ClientKey.read(tmp_path / "mixed")


def test_sockets_deny_other_users_and_cannot_be_rebound(daemon):
    for name in "e", "control.sock":
        assert (daemon.directory / name).stat().st_mode & 0o777 == 0o660
    (daemon.directory / "notes").write_text("notes")
    for name, expected_error in ("e", "another process"), ("notes", "not a socket"):
        with pytest.raises(SetupError, match=expected_error):
            DaemonSockets(daemon.store, f"ipc://{daemon.directory / name}", daemon.control_endpoint)
    assert (daemon.directory / "notes").read_text() == "notes"


def test_control_socket_works_with_long_path(exit_stack, tmp_path):
    (directory := tmp_path / ("deep" * 30)).mkdir()
    create_store(directory)
    store = exit_stack.enter_context(Store(directory))
    sockets = exit_stack.enter_context(
        closing(DaemonSockets(store, get_free_endpoint(), get_control_endpoint(directory)))
    )
    with pytest.raises(NoAnswerError):
        Control(get_control_endpoint(directory), timeout_s=0.2).status()
    request_types = [type(context.request).__name__ for context in sockets.iter_requests()]
    assert request_types == ["StatusRequest"]
