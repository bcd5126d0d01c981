"""Anonymisation removes a name from everything outside the audit log too."""

import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from rangegate.gallery.location import Location
from tests.support.cli import CLI_COMMAND, run_cli
from tests.support.console_process import ConsoleProcess
from tests.support.waiting import wait_until


@pytest.fixture
def webhook(state_directory, exit_stack):
    """A webhook receiver that fails while `is_down` is set. `arguments` starts a bridge to it."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            message = json.loads(self.rfile.read(int(self.headers["content-length"])))
            is_down = server.is_down
            if message["type"] == "record":
                (server.refused if is_down else server.records).append(message["data"])
            self.send_response(500 if is_down else 204)
            self.end_headers()

    server = exit_stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
    server.is_down, server.records, server.refused = False, [], []
    threading.Thread(target=server.serve_forever, daemon=True).start()
    exit_stack.callback(server.shutdown)
    run_cli("webhook-key", state_directory / "secret")
    server.arguments = [
        *(
            "webhook",
            f"http://127.0.0.1:{server.server_port}/",
            "--secret-file",
            state_directory / "secret",
        ),
        *(
            "--events",
            f"ipc://{state_directory}/events.sock",
            "--position",
            state_directory / "position",
        ),
    ]
    return server


def test_name_is_in_no_log_backlog_or_live_page(
    state_directory, start_daemon, webhook, exit_stack, frontal_scans, make_frames
):
    daemon = start_daemon()
    console = ConsoleProcess(exit_stack, ["--state", state_directory], Location(state_directory))
    command = [*CLI_COMMAND, *webhook.arguments, "--checkpoint", "lobby"]
    bridge = exit_stack.enter_context(subprocess.Popen(command))
    exit_stack.callback(bridge.kill)
    console.wait_for_doors()
    wait_until((state_directory / "position").exists)
    webhook.is_down = True
    accepts = [daemon.present_scan(*make_frames(frontal_scans[index], 1)) for index in (0, 1, 0)]
    person_id = console.call_api("GET", "people/p0000")["id"]
    assert [accept["person_id"] == person_id for accept in accepts] == [True, False, True]
    wait_until(lambda: webhook.refused and "p0000" in str(console.call_api("GET", "live")))
    daemon.process.terminate()
    assert daemon.process.wait(10) == 0
    assert person_id in str(daemon.log) and "p0000" not in str(daemon.log)

    run_cli("remove", person_id, "--anonymise", "--state", state_directory)
    wait_until(lambda: "p0000" not in str(console.call_api("GET", "live")))
    assert "p0002" in str(console.call_api("GET", "live"))
    webhook.is_down = False
    start_daemon()
    wait_until(lambda: len(webhook.records) == 3)
    assert [(record["id"], record["person"]) for record in webhook.records] == [
        (accept["id"], name) for accept, name in zip(accepts, [None, "p0002", None], strict=True)
    ]
    assert person_id not in str(webhook.records)


def test_bridge_for_another_checkpoint_stops_and_keeps_its_position(
    state_directory, start_daemon, webhook
):
    start_daemon()
    process = run_cli(*webhook.arguments, "--checkpoint", "loby", expected_status=2)
    assert "serves checkpoint lobby" in process.stderr
    assert not (state_directory / "position").exists()
