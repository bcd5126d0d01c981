"""The `webhook`, `webhook-key` and `mqtt` commands, which forward events to other software."""

import signal
import sys
import threading
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rangegate.cli.control import key_option
from rangegate.cli.output import log_info
from rangegate.cli.service import STOP_SIGNALS
from rangegate.common.optional_dependencies import require_extra
from rangegate.daemon.events.endpoints import get_event_endpoint
from rangegate.daemon.system.paths import NO_CREDENTIAL, Checkpoint

if TYPE_CHECKING:
    from rangegate.bridges.forwarder import EventSink

_FILE_PATH = click.Path(dir_okay=False, readable=False, path_type=Path)


def _forwarder_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option(
            "--authority",
            "ca_file",
            type=_FILE_PATH,
            help="Trust this certificate instead of the system's.",
        ),
        key_option,
        click.option(
            "--events",
            "events_endpoint",
            metavar="ENDPOINT",
            help="[default: the socket of rangegate@NAME]",
        ),
        click.option(
            "--position",
            "position_file",
            type=_FILE_PATH,
            required=True,
            help="Stores the position of the last delivered record.",
        ),
        click.option(
            "--checkpoint", metavar="NAME", required=True, help="Whose events to deliver."
        ),
    ):
        command = option(command)
    return command


@click.command("webhook")
@click.argument("url", envvar="RANGEGATE_URL")
@click.option("--secret-file", type=_FILE_PATH, required=True, help="From `webhook-key`.")
@_forwarder_options
def run_webhook_bridge(
    url: str, secret_file: Path, ca_file: Path | None, **forwarder_options: Any
) -> None:
    """Post a door's grants, records and health to a URL, signed."""
    from rangegate.bridges.webhook import WebhookSink

    _run_forwarder(WebhookSink(url, secret_file, ca_file), **forwarder_options)


@click.command("webhook-key")
@click.argument("file", type=_FILE_PATH)
def create_webhook_secret(file: Path) -> None:
    """Write a new secret for signing webhooks. Give the same to the receiver."""
    from rangegate.bridges.webhook import create_secret

    create_secret(file)
    log_info("created a webhook secret", file=str(file))


@click.command("mqtt", context_settings={"show_default": True})
@click.argument("url", envvar="RANGEGATE_URL")
@click.option("--password-file", type=_FILE_PATH, help="For the user in the URL.")
@click.option("--prefix", default="rangegate", help="Of the topics.")
@click.option("--discovery-prefix", default="homeassistant", help="Where Home Assistant looks.")
@click.option(
    "--unencrypted", "allow_unencrypted", is_flag=True, help="Allow mqtt:// to another machine."
)
@_forwarder_options
def run_mqtt_bridge(
    url: str,
    password_file: Path | None,
    prefix: str,
    discovery_prefix: str,
    allow_unencrypted: bool,
    ca_file: Path | None,
    **forwarder_options: Any,
) -> None:
    """Publish a door's grants, records and health to an MQTT broker, such as mqtts://USER@HOST."""
    require_extra("mqtt", "paho")

    from rangegate.bridges.forwarder import read_secret
    from rangegate.bridges.mqtt.home_assistant import MqttTopics
    from rangegate.bridges.mqtt.sink import MqttSink

    if set(prefix + discovery_prefix + forwarder_options["checkpoint"]) & set("+#"):
        raise click.UsageError("a prefix or checkpoint cannot hold + or #")
    password = read_secret(password_file) if password_file else None
    password = None if password == NO_CREDENTIAL.decode() else password
    topics = MqttTopics(forwarder_options["checkpoint"], prefix, discovery_prefix)
    log_info("connecting", topics=f"{prefix}/{topics.checkpoint}/#")
    sink = MqttSink(
        url, topics, password=password, ca_file=ca_file, allow_unencrypted=allow_unencrypted
    )
    with closing(sink):
        _run_forwarder(sink, **forwarder_options)


def _run_forwarder(
    sink: EventSink,
    checkpoint: str,
    position_file: Path,
    events_endpoint: str | None,
    key_file: str | None,
) -> None:
    """Forward the events of `checkpoint` to `sink` until a stop signal or a failure, then exit."""
    from rangegate.bridges.forwarder import EventForwarder
    from rangegate.daemon.client import ClientKey

    events_endpoint = events_endpoint or get_event_endpoint(
        Checkpoint(checkpoint).socket_directory, is_live=True
    )
    client_key = ClientKey.read(key_file) if key_file else None
    forwarder = EventForwarder(sink, checkpoint, events_endpoint, client_key, position_file)
    stop_event = threading.Event()
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, lambda *_: stop_event.set())
    log_info("starting", events=events_endpoint)
    sys.exit(int(not forwarder.run(stop_event)))


COMMANDS = (run_webhook_bridge, create_webhook_secret, run_mqtt_bridge)
