"""Runs the web console in a subprocess and calls its REST API."""

import os
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import requests

from rangegate.gallery.access.permissions import ROLES
from tests.support.cli import CLI_COMMAND, TIMEOUT_S
from tests.support.waiting import wait_until


class ConsoleProcess:
    """A `rangegate console` process. `tokens` maps each role to a token of that role."""

    def __init__(self, exit_stack, arguments, location):
        self.tokens = {}
        with location.administer("installer") as admin:
            for role in ROLES:
                door = "lobby" if role == "display" else None
                self.tokens[role] = admin.operators.add_operator(role, role, door=door)
        self.temp_directory = Path(exit_stack.enter_context(TemporaryDirectory()))
        self.process = subprocess.Popen(
            [*CLI_COMMAND, "console", *map(str, arguments)],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | {"TMPDIR": str(self.temp_directory)},
        )
        exit_stack.enter_context(self.process)
        exit_stack.callback(self.process.kill)
        self.address = self.process.stdout.readline().strip()
        assert self.address, self.process.stderr.read()
        self.base_url = "/".join(self.address.split("/")[:3])
        self.http = exit_stack.enter_context(requests.Session())
        self.http.trust_env = False

    def send_request(self, method, path, caller="administrator", headers=(), **options):
        """Return the response to a request by `caller`, which is a role, a token or None."""
        token = self.tokens.get(caller, caller)
        authorization = {"Authorization": f"Bearer {token}"} if token else {}
        return self.http.request(
            method,
            f"{self.base_url}/api/v1/{path}",
            headers=authorization | dict(headers),
            timeout=TIMEOUT_S,
            **options,
        )

    def call_api(
        self, method, path, body=None, caller="administrator", expected_status=None, **query
    ):
        """Return the JSON response. Its status must be `expected_status`, or else a success."""
        response = self.send_request(method, path, caller, json=body, params=query)
        if expected_status is None:
            assert response.ok, response.text
        else:
            assert response.status_code == expected_status, response.text
        return response.json() if response.content else None

    def wait_for_doors(self):
        """Wait until the console has received a status event from every linked door."""

        def has_all_statuses():
            doors = self.call_api("GET", "doors")["doors"]
            return all(door["people"] is not None for door in doors if door["linked"])

        wait_until(has_all_statuses)

    @contextmanager
    def suspend_worker(self):
        """Stop the worker process for the duration of the block. It must have run a job."""
        [worker_pid] = [
            int(pid)
            for children_path in Path(f"/proc/{self.process.pid}/task").glob("*/children")
            for pid in children_path.read_text().split()
            if b"spawn_main" in Path(f"/proc/{pid}/cmdline").read_bytes()
        ]
        os.kill(worker_pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(worker_pid, signal.SIGCONT)
