"""Runs one checkpoint under test, with a raw ZeroMQ subscriber."""

import json
import multiprocessing
import shutil
import time
from contextlib import ExitStack
from pathlib import Path

import msgspec
import zmq

from rangegate.daemon.client import Control
from rangegate.daemon.events.endpoints import get_control_endpoint, get_event_endpoint
from rangegate.gallery.sqlite.store import Store

TIMEOUT_S = 30
STOP_TIMEOUT_S = 5

_process_context = multiprocessing.get_context("forkserver")
_process_context.set_forkserver_preload(["benchmarks.soak.entry_point"])


class InvariantViolationError(Exception):
    """An invariant that a trial checks does not hold."""


def check_invariant(condition, description):
    if not condition:
        raise InvariantViolationError(description)


def is_accept(event):
    return event.get("decision") == "accept"


def make_degraded_predicate(cause):
    return lambda event: event.get("state") == "degraded" and cause in event["problem"]


def _run_in_child(*arguments):
    from benchmarks.soak.entry_point import run_command

    run_command(*arguments)


class SoakHarness(ExitStack):
    """Owns the files, processes and sockets of one checkpoint under test."""

    def __init__(self, directory: Path, scan_directory: Path):
        super().__init__()
        self.directory = directory
        self.scan_directory = scan_directory
        self.state_directory = directory / "state"
        self.log_path = directory / "log"
        self.endpoint = get_event_endpoint(self.state_directory, is_live=True)
        self.control = Control(get_control_endpoint(self.state_directory))
        self.decisions = []  # every decision that the subscriber has received
        self._socket = None
        self.state_directory.mkdir(parents=True)
        (directory / "soak-1.dist-info").mkdir()
        (directory / "soak-1.dist-info/METADATA").write_text("Name: soak\nVersion: 1\n")
        (directory / "soak-1.dist-info/entry_points.txt").write_text(
            "[rangegate.drivers]\nscene = benchmarks.soak.scene_driver:SceneDriver\n"
        )
        (directory / "config.toml").write_text(
            f"[scanner]\ndriver = 'scene'\noptions.directory = '{directory}'\ntimeout_s = 1"
        )

    def copy_gallery(self, source_directory):
        shutil.copytree(source_directory, self.state_directory, dirs_exist_ok=True)
        self.set_scene()

    def set_scene(self, **scene):
        """Set the `Scene` fields. By default, every frame shows one enrolled person."""
        scene["face"] = str(min((self.scan_directory / "probe/p0000").glob("neutral*.depth.png")))
        (self.directory / "scene.tmp").write_bytes(msgspec.json.encode(scene))
        (self.directory / "scene.tmp").rename(self.directory / "scene")

    def start_command(self, *arguments):
        command_line = [*map(str, arguments), "--state", str(self.state_directory)]
        process = _process_context.Process(
            target=_run_in_child, args=(command_line, self.log_path, str(self.directory))
        )
        process.start()
        self.callback(process.join)
        self.callback(process.kill)
        return process

    def wait_for_exit(self, process, expected_status=0):
        process.join(10 * TIMEOUT_S)
        check_invariant(
            process.exitcode == expected_status,
            f"exit status {expected_status}, not {process.exitcode}",
        )

    def start_daemon(self, *arguments):
        if self._socket is None:
            self._socket = self.connect_subscriber()
        config = self.directory / "config.toml"
        return self.start_command("run", "--config", config, "--wait-for-subscriber", *arguments)

    def stop_daemon(self, daemon):
        """Terminate `daemon`, and return its shutdown time in seconds."""
        started_at = time.monotonic()
        daemon.terminate()
        daemon.join(STOP_TIMEOUT_S)
        check_invariant(
            daemon.exitcode == 0,
            f"a clean stop within {STOP_TIMEOUT_S} s (status {daemon.exitcode})",
        )
        return time.monotonic() - started_at

    def connect_subscriber(self):
        socket = self.enter_context(zmq.Context.instance().socket(zmq.SUB))
        socket.linger, socket.reconnect_ivl = 0, 10
        socket.subscribe(b"")
        socket.connect(self.endpoint)
        return socket

    def receive_events(self, duration_s):
        deadline = time.monotonic() + duration_s
        while (remaining_s := deadline - time.monotonic()) > 0 and self._socket.poll(
            1000 * remaining_s
        ):
            event = json.loads(self._socket.recv_multipart()[1])
            if "decision" in event:
                self.decisions.append(event)
            yield event

    def wait_for_event(self, predicate, description):
        event = next(filter(predicate, self.receive_events(TIMEOUT_S)), None)
        check_invariant(event, description)
        return event

    def check_audit(self):
        """Check that the audit log has every received decision, and that `seq` only increased."""
        with Store(self.state_directory) as store:
            fault = store.audit.verify_chain().fault
            logged = [
                json.loads(record.detail) for record in store.audit.iter_records(kind="decision")
            ]
        check_invariant(fault is None, f"the audit log verifies ({fault})")
        check_invariant(
            [event["seq"] for event in logged] == [*range(1, len(logged) + 1)],
            "the log has each seq",
        )
        received_seqs = [event["seq"] for event in self.decisions]
        check_invariant(received_seqs == sorted(set(received_seqs)), "seq never repeats")
        for event in self.decisions:
            check_invariant(
                [event] == logged[event["seq"] - 1 : event["seq"]], f"{event} is in the log"
            )
