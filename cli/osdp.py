"""The `osdp` and `osdp-key` commands: the bridge to an access control panel."""

import signal
from pathlib import Path

import click

from rangegate.bridges.osdp.card_format import CardFormat
from rangegate.bridges.osdp.scbk import BaseKeyStore, create_base_key
from rangegate.cli.output import log_info
from rangegate.cli.service import STOP_SIGNALS
from rangegate.common.optional_dependencies import require_extra
from rangegate.daemon.events.endpoints import IPC_PREFIX, get_control_endpoint, get_event_endpoint
from rangegate.daemon.system.paths import Checkpoint

BAUD_RATES = (9600, 19200, 38400, 57600, 115200, 230400)


@click.command("osdp", context_settings={"show_default": True})
@click.option("--checkpoint", metavar="NAME", required=True, help="Whose accepts to deliver.")
@click.option("--port", metavar="DEVICE", required=True, help="The serial port.")
@click.option(
    "--baud", "baud_rate", type=click.Choice(BAUD_RATES), default=9600, help="The panel's speed."
)
@click.option("--address", type=click.IntRange(0, 126), default=0, help="This reader's address.")
@click.option(
    "--format", "format_name", default="H10301", help="A card format's name or .toml file."
)
@click.option("--facility", type=int, help="The facility code, if the format has one.")
@click.option(
    "--scbk-file",
    type=click.Path(readable=False, path_type=Path),
    metavar="FILE",
    help="The Secure Channel key.  [default: the systemd credential `scbk`]",
)
@click.option(
    "--reader", "reader_device", metavar="DEVICE", help="The serial port of an OSDP card reader."
)
@click.option(
    "--reader-baud",
    "reader_baud_rate",
    type=click.Choice(BAUD_RATES),
    default=9600,
    help="Its speed.",
)
@click.option("--reader-address", type=click.IntRange(0, 126), default=0, help="Its address.")
@click.option(
    "--keyboard",
    "keyboard_device",
    metavar="DEVICE",
    help="The input device of a keyboard-wedge reader.",
)
@click.option(
    "--pairing-s",
    "pairing_timeout_s",
    type=click.FloatRange(1, 3600),
    default=600,
    help="How long pairing stays open.",
)
@click.option(
    "--events",
    "events_endpoint",
    metavar="ENDPOINT",
    help="[default: the socket of rangegate@NAME]",
)
@click.option(
    "--control",
    "control_endpoint",
    metavar="ENDPOINT",
    help="[default: control.sock beside the events]",
)
@click.option("--accept-replay", is_flag=True, help="For tests: replayed scans open the door.")
def run_osdp_bridge(
    checkpoint: str,
    port: str,
    baud_rate: int,
    address: int,
    format_name: str,
    facility: int | None,
    scbk_file: Path | None,
    reader_device: str | None,
    reader_baud_rate: int,
    reader_address: int,
    keyboard_device: str | None,
    pairing_timeout_s: float,
    events_endpoint: str | None,
    control_endpoint: str | None,
    accept_replay: bool,
) -> None:
    """Act as a door panel's card reader: each live accept is one card read.

    SIGUSR1 lets a panel pair, and SIGUSR2 pairs the card reader.
    """
    require_extra("osdp", "osdp", "serial")

    from rangegate.bridges.osdp.bridge import OsdpBridge, install_library_log_handler
    from rangegate.bridges.osdp.card_reader import OsdpReader
    from rangegate.bridges.osdp.card_reads import GrantEncoder
    from rangegate.bridges.osdp.control_worker import ControlWorker
    from rangegate.bridges.osdp.event_listener import EventListener
    from rangegate.bridges.osdp.indicators import IndicatorState
    from rangegate.bridges.osdp.keyboard_reader import KeyboardReader
    from rangegate.bridges.osdp.peripheral import BusConfig
    from rangegate.bridges.osdp.port import SerialPort
    from rangegate.daemon.client import Control, Subscriber

    if reader_device and keyboard_device:
        raise click.UsageError("give either --reader or --keyboard")
    install_library_log_handler()
    card_format = CardFormat(format_name, facility)
    key_store = BaseKeyStore(scbk_file)
    indicators = IndicatorState()
    card_reader: OsdpReader | KeyboardReader | None = (
        KeyboardReader(keyboard_device) if keyboard_device else None
    )
    if reader_device:
        reader_port = SerialPort(reader_device, reader_baud_rate)
        card_reader = OsdpReader(
            reader_port,
            reader_address,
            key_store.get_or_create_reader_key(),
            card_format,
            indicators,
        )
    grant_encoder = GrantEncoder(
        checkpoint, card_format, accept_replay=accept_replay, card_required=bool(card_reader)
    )

    socket_directory = Checkpoint(checkpoint).socket_directory
    events_endpoint = events_endpoint or get_event_endpoint(socket_directory, is_live=True)
    if events_endpoint.startswith(IPC_PREFIX):
        socket_directory = Path(events_endpoint.removeprefix(IPC_PREFIX)).parent
    control_worker = ControlWorker(
        Control(control_endpoint or get_control_endpoint(socket_directory))
    )
    bus = BusConfig(SerialPort(port, baud_rate), address, key_store)
    listener = EventListener(Subscriber(events_endpoint), grant_encoder)
    bridge = OsdpBridge(listener, control_worker, bus, indicators, card_reader)
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, lambda *_: setattr(bridge, "is_stopping", True))
    signal.signal(signal.SIGUSR1, lambda *_: bridge.pairing_requests.append("panel"))
    signal.signal(signal.SIGUSR2, lambda *_: bridge.pairing_requests.append("reader"))
    log_info(
        "starting", events=events_endpoint, port=port, address=address, accept_replay=accept_replay
    )
    bridge.run(pairing_timeout_s)


@click.command("osdp-key")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
def create_osdp_key(file: Path) -> None:
    """Write a new Secure Channel key, which only you can read. Enter the same in the panel."""
    create_base_key(file)
    log_info("created a Secure Channel key", file=str(file))


COMMANDS = (run_osdp_bridge, create_osdp_key)
