"""Subscribers and the documented examples, against a real event socket and store."""

import json
import random
import re
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import jsonschema
import msgspec
import pytest

from rangegate.common.timestamps import get_current_timestamp
from rangegate.daemon.client import (
    Gap,
    Position,
    Subscriber,
)
from rangegate.daemon.events.messages import Decision, Guidance, Status
from rangegate.daemon.events.publisher import EVENT_HIGH_WATER_MARK
from tests.integration.daemon.fake_daemon import FakeDaemon, receive_decisions

DOCS_DIRECTORY = Path(__file__).parents[3] / "docs"


def test_subscriber_fetches_missed_decisions_and_only_live_accept_is_grant(daemon, exit_stack):
    subscriber = exit_stack.enter_context(Subscriber(daemon.event_endpoint))
    daemon.wait_for_subscriber(subscriber)
    rng = random.Random(0)
    publish_flags = [rng.random() < 0.5 for _ in range(40)] + [False] * 250
    for should_publish in publish_flags:
        daemon.commit_accept(should_publish)
    daemon.publish_heartbeat()  # only a heartbeat reveals that the last decisions are missing
    received = receive_decisions(subscriber, len(publish_flags))
    assert [event.seq for event in received] == list(range(1, len(publish_flags) + 1))
    assert [event.is_live_grant("lobby") for event in received] == publish_flags
    assert {event.delivery for event in received} == {"live", "caught_up"}

    daemon.commit_accept(expires=get_current_timestamp())
    daemon.commit_accept(source="replay")
    non_grants = receive_decisions(subscriber, 2)
    assert [(event.delivery, event.is_live_grant("lobby")) for event in non_grants] == [
        ("expired", False),
        ("replay", False),
    ]
    assert subscriber.missed == 0


def test_subscriber_resumes_from_position_and_reports_gap(daemon, exit_stack):
    first, *_ = [daemon.commit_accept() for _ in range(5)]
    daemon.run_job(lambda: daemon.store.database.run("DELETE FROM audit WHERE seq < 4"))
    subscriber = exit_stack.enter_context(
        Subscriber(daemon.event_endpoint, after=Position(first.epoch, 1))
    )
    assert daemon.run_job(lambda: daemon.sockets.drain_subscriptions(5))
    daemon.publish_heartbeat()
    events = iter(subscriber)
    assert next(events) == Gap(2)
    assert [next(events).seq for _ in range(2)] == [4, 5]


def test_subscriber_catches_up_after_daemon_restart(exit_stack, tmp_path_factory):
    directory = tmp_path_factory.mktemp("d")
    subscriber = exit_stack.enter_context(Subscriber(f"ipc://{directory}/e"))
    with closing(FakeDaemon(directory)) as daemon:
        daemon.wait_for_subscriber(subscriber)
        daemon.commit_accept(should_publish=False)
        daemon.commit_accept()
    assert subscriber.receive(0.1) is None  # the second decision is held until the first is fetched
    with closing(FakeDaemon(directory)) as daemon:
        assert daemon.run_job(lambda: daemon.sockets.drain_subscriptions(5))
        daemon.publish_heartbeat()
        assert [event.seq for event in receive_decisions(subscriber, 2)] == [1, 2]


def test_documented_schema_matches_event_types(daemon):
    schema = json.loads((DOCS_DIRECTORY / "events.schema.json").read_text())
    assert schema["$defs"] == msgspec.json.schema_components([Decision, Status, Guidance])[1]
    for event in daemon.commit_accept(), daemon.run_job(daemon.build_status):
        jsonschema.validate(msgspec.to_builtins(event), schema)


@pytest.mark.parametrize("example_index", [0, 1])
def test_documented_subscriber_grants_only_live_accept(daemon, exit_stack, example_index):
    examples = re.findall(
        r"```python\n(.*?)```", (DOCS_DIRECTORY / "guides/integration.md").read_text(), re.DOTALL
    )
    script = examples[example_index].replace(
        "ipc:///run/rangegate/lobby/events.sock", daemon.event_endpoint
    )
    process = subprocess.Popen([sys.executable, "-uc", script], stdout=subprocess.PIPE, text=True)
    exit_stack.enter_context(process)
    exit_stack.callback(process.kill)
    assert daemon.run_job(lambda: daemon.sockets.drain_subscriptions(15))
    for overrides in (
        {"source": "replay"},
        {"checkpoint": "vault"},
        {"expires": get_current_timestamp()},
    ):
        daemon.commit_accept(person="eve", **overrides)
    daemon.commit_accept()
    assert process.stdout.readline() == "let in ada\n"


def test_stalled_subscriber_does_not_block_publisher(daemon, exit_stack):
    exit_stack.enter_context(Subscriber(daemon.event_endpoint))
    assert daemon.run_job(lambda: daemon.sockets.drain_subscriptions(5))
    status, start = daemon.run_job(daemon.build_status), time.monotonic()
    daemon.run_job(
        lambda: [daemon.sockets.publish(status) for _ in range(2 * EVENT_HIGH_WATER_MARK)]
    )
    assert time.monotonic() - start < 15
