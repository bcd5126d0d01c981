"""The webhook and MQTT bridges as processes, between a real daemon and a real receiver."""

import json
import signal
import subprocess
import threading
import time
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jinja2
import pytest
from paho.mqtt import client as paho
from standardwebhooks import Webhook

from rangegate.common.timestamps import get_current_timestamp
from rangegate.daemon.client import Received
from rangegate.daemon.client.grants import GrantValidator
from rangegate.gallery.errors import RefusedError
from tests.support.cli import CLI_COMMAND, run_cli
from tests.support.ports import find_free_port
from tests.support.waiting import wait_until


@pytest.fixture
def start_bridge(console, exit_stack, tmp_path):
    def start_process(*arguments):
        source = "--checkpoint", "lobby", "--events", f"ipc://{console.state_directory}/events.sock"
        command = [*CLI_COMMAND, *arguments, *source, "--position", tmp_path / "position"]
        process = exit_stack.enter_context(subprocess.Popen(command))
        exit_stack.callback(process.kill)
        wait_until((tmp_path / "position").exists)
        return process

    return start_process


@pytest.fixture
def trigger_accept(console, dataset, make_frames):
    def trigger_accept():
        event = console.daemon.present_scan(
            *make_frames(dataset / "enroll/p0000/view0.depth.png", 1)
        )
        assert event["person"] == "p0000"
        return event["id"]

    return trigger_accept


def test_webhooks_are_signed_and_only_records_are_retried(
    start_bridge, trigger_accept, exit_stack, tmp_path
):
    run_cli("webhook-key", secret := tmp_path / "secret")
    verifier, messages, is_failing = Webhook(secret.read_text().strip()), [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            message = verifier.verify(body, dict(self.headers))
            status = 500 if is_failing.is_set() else 204
            messages.append((message["type"], message["data"].get("id"), status))
            assert message["type"] == "grant" or "expires" not in message["data"]
            self.send_response(status)
            self.end_headers()

    server = exit_stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    exit_stack.callback(server.shutdown)
    arguments = (
        "webhook",
        f"http://127.0.0.1:{server.server_port}/hook?a=b",
        "--secret-file",
        secret,
    )
    process = start_bridge(*arguments)
    wait_until(lambda: ("health", None, 204) in messages)
    first_id = trigger_accept()
    wait_until(lambda: {("grant", first_id, 204), ("record", first_id, 204)} <= set(messages))
    is_failing.set()
    refused_id = trigger_accept()
    wait_until(lambda: messages.count(("record", refused_id, 500)) > 1)
    process.kill()
    process.wait()
    missed_id = trigger_accept()
    is_failing.clear()
    start_bridge(*arguments)  # while that accept has not expired yet
    wait_until(lambda: ("record", missed_id, 204) in messages)
    assert [item[1:] for item in messages if item[0] == "grant"] == [
        (first_id, 204),
        (refused_id, 500),
    ]
    assert [
        event_id for kind, event_id, status in messages if (kind, status) == ("record", 204)
    ] == [
        first_id,
        refused_id,
        missed_id,
    ]


def test_unencrypted_remote_urls_are_refused(tmp_path):
    run_cli("webhook-key", secret := tmp_path / "secret")
    options = "--checkpoint", "lobby", "--position", tmp_path / "position"
    webhook = "webhook", "http://hooks.invalid", "--secret-file", secret
    assert "https" in run_cli(*webhook, *options, expected_status=2).stderr
    assert "mqtts" in run_cli("mqtt", "mqtt://broker.invalid", *options, expected_status=2).stderr


class Broker:
    def __init__(self, exit_stack, directory):
        self.port = find_free_port()
        self._exit_stack, self._config_path = exit_stack, directory / "mosquitto.conf"
        self._config_path.write_text(f"listener {self.port} 127.0.0.1\nallow_anonymous true\n")
        self.start()

    def start(self):
        command = ["/usr/sbin/mosquitto", "-c", self._config_path]
        self.process = self._exit_stack.enter_context(
            subprocess.Popen(command, stderr=subprocess.PIPE)
        )
        self._exit_stack.callback(self.process.kill)
        next(line for line in self.process.stderr if b"running" in line)

    def collect_messages(self):
        """Subscribe to all topics. Return a list that receives (topic, payload, retained)."""
        messages, subscribed = [], threading.Event()
        client = paho.Client(paho.CallbackAPIVersion.VERSION2, reconnect_on_failure=False)
        client.on_message = lambda _, __, message: messages.append(
            (message.topic, message.payload.decode(), message.retain)
        )
        client.on_subscribe = lambda *_: subscribed.set()
        client.connect("127.0.0.1", self.port)
        client.subscribe("#", qos=1)
        client.loop_start()
        self._exit_stack.callback(client.disconnect)
        assert subscribed.wait(20)
        return messages


def get_payloads(messages, topic):
    return [payload for message_topic, payload, _ in messages if message_topic == topic]


def get_event_ids(messages, kind):
    return [
        json.loads(payload)["id"] for payload in get_payloads(messages, f"rangegate/lobby/{kind}")
    ]


def test_mqtt_discovery_and_broker_restart(
    console, start_bridge, trigger_accept, exit_stack, tmp_path
):
    broker = Broker(exit_stack, tmp_path)
    early_messages, process = (
        broker.collect_messages(),
        start_bridge("mqtt", f"mqtt://127.0.0.1:{broker.port}"),
    )
    wait_until(lambda: get_payloads(early_messages, "rangegate/lobby/health"))
    first_id = trigger_accept()
    wait_until(
        lambda: (
            get_event_ids(early_messages, "grant")
            == get_event_ids(early_messages, "record")
            == [first_id]
        )
    )
    late_messages = broker.collect_messages()
    wait_until(lambda: len(late_messages) == 5)
    assert {topic.rpartition("/")[2] for topic, *_ in late_messages} == {
        "config",
        "health",
        "availability",
    }

    # Like Home Assistant, render the entity's template with the last message on its topic.
    def render_entity(entity, now=None):
        [config] = map(
            json.loads,
            get_payloads(
                late_messages, f"homeassistant/{entity.replace('/', '/rangegate_lobby/')}/config"
            ),
        )
        message = json.loads(get_payloads(early_messages, config["state_topic"])[-1])
        return jinja2.Template(config["value_template"]).render(
            value_json=message,
            as_datetime=datetime.fromisoformat,
            utcnow=lambda: now or datetime.fromisoformat(message["time"]),
        )

    assert json.loads(render_entity("event/grant")) == {
        "event_type": "granted",
        "person": "p0000",
        "id": first_id,
        "person_id": console.call_api("GET", "people/p0000")["id"],
    }
    assert render_entity("event/grant", now=datetime.fromisoformat(get_current_timestamp(11))) == ""
    assert (render_entity("binary_sensor/problem"), render_entity("sensor/people")) == ("OFF", "3")

    broker.process.kill()
    broker.process.wait()
    process.send_signal(signal.SIGSTOP)  # so that the listener reconnects first
    missed_id = trigger_accept()
    broker.start()
    messages_after_restart = broker.collect_messages()
    process.send_signal(signal.SIGCONT)
    wait_until(
        lambda: (
            missed_id in get_event_ids(messages_after_restart, "record")
            and get_payloads(messages_after_restart, "rangegate/lobby/health")
        )
    )
    assert not get_event_ids(messages_after_restart, "grant")
    process.terminate()
    assert process.wait(10) == 0
    wait_until(
        lambda: (
            get_payloads(messages_after_restart, "rangegate/lobby/availability")[-1] == "offline"
        )
    )


@pytest.mark.parametrize(
    "overrides",
    [
        {"id": "seen"},
        {"source": "replay", "delivery": "replay"},
        {"delivery": "caught_up"},
        {"expires": get_current_timestamp(-1)},
        {"checkpoint": "vault"},
        {"decision": "reject"},
    ],
    ids=lambda overrides: next(iter(overrides)),
)
def test_only_fresh_live_accept_for_checkpoint_is_grant(overrides):
    accept = {
        "epoch": "e",
        "seq": 1,
        "scan": "s",
        "elapsed_ms": 1,
        "checkpoint": "lobby",
        "source": "live",
        "delivery": "live",
        "time": get_current_timestamp(-2),
        "expires": get_current_timestamp(60),
        "decision": "accept",
        "person": "ada",
        "reason": "match",
        "stage": None,
        "hint": None,
        "card": None,
    }
    validator = GrantValidator("lobby")
    assert validator.validate_grant(Received(**accept, id="seen")) > time.monotonic()
    with pytest.raises(RefusedError):
        validator.validate_grant(Received(**accept | {"id": "new"} | overrides))
