"""A daemon without a matcher, for tests of its sockets."""

import os
import socket
import threading
from queue import SimpleQueue
from types import SimpleNamespace

import msgspec
import pytest

from rangegate.common.timestamps import get_current_timestamp
from rangegate.daemon import config
from rangegate.daemon.client import (
    ClientKey,
    Received,
)
from rangegate.daemon.control.curve import derive_public_key
from rangegate.daemon.control.handler import RequestHandler
from rangegate.daemon.control.panel_monitor import PanelMonitor
from rangegate.daemon.control.sockets import DaemonSockets
from rangegate.daemon.events.endpoints import get_control_endpoint
from rangegate.daemon.events.messages import Decision, Status
from rangegate.daemon.pipeline.walk_testing import WalkTest
from rangegate.daemon.tracking.attempt import PendingClaim
from rangegate.gallery.sqlite.clients import Client
from rangegate.gallery.sqlite.store import Store, create_store


def get_free_endpoint():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"


class FakeDaemon(threading.Thread):
    """A daemon with real sockets and a real store, whose decisions come from the test."""

    def __init__(self, directory, network=None):
        super().__init__(daemon=True)
        self.directory = directory
        self.network = network
        self.event_endpoint = f"ipc://{directory}/e"
        self.control_endpoint = get_control_endpoint(directory)
        self._jobs = SimpleQueue()
        self._results = SimpleQueue()
        self._is_running = True
        create_store(directory)
        self.start()
        self.wait_for_loop()

    def run(self):
        with Store(self.directory) as self.store:
            self.sockets = DaemonSockets(
                self.store, self.event_endpoint, self.control_endpoint, self.network
            )
            handler = RequestHandler(
                self.store,
                recognition=SimpleNamespace(config=config.Config()),
                pending_claim=PendingClaim(),
                walk_test=WalkTest(),
                panel_monitor=PanelMonitor(print),
                get_status=self.build_status,
            )
            self.store.database.run("PRAGMA synchronous = OFF")
            never_ready_fd = os.eventfd(0)
            while self._is_running:
                self.sockets.wait_for_input(never_ready_fd, 0.001)
                for context in self.sockets.iter_requests():
                    handler.handle_request(context)
                if not self._jobs.empty():
                    job = self._jobs.get()
                    self._results.put(job())
            self.sockets.close()

    def close(self):
        self._is_running = False
        self.join()

    def submit_job(self, job):
        self._jobs.put(job)

    def run_job(self, job):
        """Call `job` on the daemon's thread, and return its result."""
        self.submit_job(job)
        return self._results.get(timeout=20)

    def wait_for_loop(self):
        self.run_job(lambda: None)

    def build_status(self):
        counters = self.store.database.read_counters()
        return Status(
            epoch=counters.epoch,
            seq=counters.seq,
            checkpoint="lobby",
            source="live",
            time=get_current_timestamp(),
            state="ready",
            problem=None,
            people=1,
            control=self.control_endpoint,
        )

    def publish_heartbeat(self):
        self.run_job(lambda: self.sockets.publish(self.build_status()))

    def commit_accept(self, should_publish=True, **overrides):
        """Audit an accept whose fields `overrides` replaces, and return its event."""

        def commit_event():
            status = self.build_status()
            event = Decision(
                id="i",
                epoch=status.epoch,
                seq=status.seq + 1,
                checkpoint="lobby",
                source="live",
                scan="s",
                time=status.time,
                expires=get_current_timestamp(60),
                decision="accept",
                person="ada",
                card=None,
                reason="match",
                stage=None,
                hint=None,
                elapsed_ms=1,
            )
            event = msgspec.structs.replace(event, **overrides)
            with self.store.database.transaction():
                self.store.audit.record_decision(event.time, event.seq, None, event)
            if should_publish:
                self.sockets.publish(event)
            return event

        return self.run_job(commit_event)

    def wait_for_subscriber(self, subscriber):
        """Publish heartbeats until `subscriber` receives one, and drain the rest."""
        for _ in range(200):
            self.publish_heartbeat()
            if subscriber.receive(0.05):
                while subscriber.receive(0.02):
                    pass
                return
        pytest.fail("the subscriber never connected")

    def create_client_key(self, name, *rights):
        """Generate a client key. Without `rights`, it is not listed in the store."""
        key = ClientKey.generate(derive_public_key(self.store.key.curve_secret))
        if rights:
            client = Client(name, frozenset(rights), key.public_key)
            self.run_job(lambda: self.store.clients.add_client(client))
        self.wait_for_loop()
        return key


def receive_decisions(subscriber, count):
    events = iter(lambda: subscriber.receive(5), None)
    received = (event for event in events if isinstance(event, Received))
    return [next(received) for _ in range(count)]
