"""Runs the daemon in a subprocess and subscribes to its events."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import zmq

from rangegate.daemon.client import Control
from rangegate.daemon.events.endpoints import get_control_endpoint
from tests.support.cli import CLI_COMMAND, TIMEOUT_S, parse_json_lines

# A third-party package that registers the `stdin` driver in the entry-point group.
STDIN_PLUGIN_DIRECTORY = Path(__file__).with_name("stdin_plugin")


class DaemonProcess:
    """A `rangegate run` process with a plain pyzmq subscriber. `exit_stack` kills it."""

    def __init__(self, exit_stack, state_directory, arguments, socket_name, environment):
        self.statuses = []
        self.control = Control(get_control_endpoint(state_directory), timeout_s=20)
        self._log_path = state_directory / "log"
        self._socket = exit_stack.enter_context(zmq.Context.instance().socket(zmq.SUB))
        self._socket.subscribe(b"")
        self._socket.connect(f"ipc://{state_directory / socket_name}")
        options = ["--state", state_directory, "--wait-for-subscriber", *arguments]
        with self._log_path.open("w") as log_file:
            self.process = subprocess.Popen(
                [*CLI_COMMAND, "run", *options],
                stdin=subprocess.PIPE,
                stderr=log_file,
                env=os.environ | environment,
            )
        exit_stack.enter_context(self.process)
        exit_stack.callback(self.process.kill)

    @classmethod
    def start_live(cls, exit_stack, state_directory, config_path, **environment):
        """Start a daemon on the scanner in `config_path`, which may use the `stdin` driver."""
        environment.setdefault(
            "PYTHONPATH", os.pathsep.join([str(STDIN_PLUGIN_DIRECTORY), *sys.path])
        )
        arguments = ["--config", config_path]
        return cls(exit_stack, state_directory, arguments, "events.sock", environment)

    @classmethod
    def start_replay(cls, exit_stack, state_directory, scan_directory, *extra_arguments):
        """Start a daemon that replays `scan_directory` without delays."""
        arguments = ["--replay", scan_directory, "--fast", *extra_arguments]
        return cls(exit_stack, state_directory, arguments, "replay.sock", {})

    @property
    def log(self):
        return parse_json_lines(self._log_path.read_text())

    def iter_events(self):
        """Yield status and decision events, up to the status `stopped`."""
        deadline = time.monotonic() + TIMEOUT_S
        while not self.statuses or self.statuses[-1]["state"] != "stopped":
            assert time.monotonic() < deadline, f"the event stream timed out after {TIMEOUT_S} s"
            if not self._socket.poll(1000):
                assert self.process.poll() is None, self._log_path.read_text()
                continue
            topic, body = self._socket.recv_multipart()
            event = json.loads(body)
            if topic == b"status":
                self.statuses.append(event)
            else:
                assert topic.decode() == f"decision.{event['decision']}"
            yield event

    def iter_decisions(self):
        return (event for event in self.iter_events() if "decision" in event)

    def wait_for_status(self, predicate):
        """Return the next status event whose `problem` ("" if none) satisfies `predicate`."""
        statuses = (event for event in self.iter_events() if "state" in event)
        return next(status for status in statuses if predicate(status["problem"] or ""))

    def send_scan(self, scan_path, age_s=0, part="alone"):
        """Make the `stdin` driver return `scan_path` as a frame captured `age_s` seconds ago."""
        line = json.dumps([str(scan_path), age_s, part]) + "\n"
        os.write(self.process.stdin.fileno(), line.encode())

    def present_scan(self, scan_path, age_s=0):
        """Send `scan_path` as a single frame, and return the next decision."""
        self.send_scan(scan_path, age_s)
        return next(self.iter_decisions())
