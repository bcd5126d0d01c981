"""The `run` and `watch` commands: the publisher and a subscriber of the event socket."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click
from msgspec.structs import replace

from rangegate.cli.context import CommandContext
from rangegate.cli.control import key_option
from rangegate.cli.options import context_options, json_option, scan_context_options
from rangegate.cli.output import log_info, print_decision, print_json, start_logging
from rangegate.common.errors import SetupError
from rangegate.common.optional_dependencies import require_extra
from rangegate.common.privileges import run_as_owner
from rangegate.daemon.config import Config, ScannerSettings
from rangegate.daemon.events.endpoints import IPC_PREFIX, get_control_endpoint, is_listening
from rangegate.gallery.errors import RefusedError, UnavailableError

if TYPE_CHECKING:
    from rangegate.daemon.client import Received
    from rangegate.gallery.replication.worker import ReplicationWorker
    from rangegate.gallery.sqlite.store import Store

REALSENSE_SUFFIXES = (".bag", ".db3")
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


@contextmanager
def map_transient_errors() -> Iterator[None]:
    """Convert UnavailableError to RefusedError: systemd restarts after exit status 1, not 2."""
    try:
        yield
    except UnavailableError as error:
        raise RefusedError(str(error)) from error


@click.command("run")
@click.option(
    "--replay",
    "replay_path",
    metavar="DIR",
    type=click.Path(exists=True),
    help="Play these scans, or a RealSense recording, instead of using the scanner, then exit.",
)
@click.option("--fast", is_flag=True, help="Replay without the scanner's delays.")
@click.option(
    "--approach",
    "frames_per_attempt",
    metavar="N",
    type=click.IntRange(min=1),
    help="Replay each N consecutive scans as one attempt, with one decision.",
)
@click.option(
    "--publish", "publish_endpoint", metavar="ENDPOINT", help="ipc://PATH or tcp://127.0.0.1:PORT."
)
@click.option("--wait-for-subscriber", is_flag=True, help="Scan only once a subscriber connects.")
@scan_context_options
@map_transient_errors()
def run_daemon(
    context: CommandContext,
    replay_path: str | None,
    fast: bool,
    frames_per_attempt: int | None,
    publish_endpoint: str | None,
    wait_for_subscriber: bool,
) -> None:
    """Run the checkpoint: scans in, decisions out over ZeroMQ."""

    def apply_scanner_options(config: Config) -> Config:
        scanner = _resolve_scanner_settings(config.scanner, replay_path, fast, frames_per_attempt)
        if scanner.driver in ("replay", "folder"):
            if scanner.rotate and config.files.rotate:
                raise SetupError("set either scanner.rotate or files.rotate, or scans turn twice")
            scanner = replace(scanner, options={"files": config.files} | scanner.options)
        return replace(config, scanner=scanner)

    config = apply_scanner_options(context.config)
    # JIT compilation can take a minute and needs no cleanup, so a stop signal exits at once.
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, lambda *_: sys.exit(0))
    pending_reloads: list[object] = []
    signal.signal(signal.SIGHUP, lambda *_: pending_reloads.append(True))
    start_logging()

    from rangegate.daemon.control.sockets import DaemonSockets
    from rangegate.daemon.service import Service, create_configured_driver
    from rangegate.daemon.system.sd_notify import extend_start_timeout

    assert config.scanner
    driver = create_configured_driver(config.scanner)
    endpoint = publish_endpoint or context.get_events_endpoint(live=driver.live)
    control_endpoint = get_control_endpoint(context.socket_directory)
    if is_listening(Path(control_endpoint.removeprefix(IPC_PREFIX))):
        raise SetupError(f"another daemon is running on {context.state_directory}; stop it first")
    with extend_start_timeout():  # migrating a long audit log takes minutes
        context.create_gallery()
        store = context.open_store()
    with store, store.acquire_instance_lock():
        with run_as_owner(context.state_directory):
            network_settings = config.network if driver.live else None
            sockets = DaemonSockets(
                store, endpoint, control_endpoint, network_settings, config.metrics
            )
        with sockets:
            replication_worker = _create_replication_worker(context, store)
            if replication_worker:
                sockets.callback(replication_worker.close)
            log_info("starting", state=str(context.state_directory), endpoint=endpoint)
            service = Service(store, config, driver, sockets, replication_worker)
            for signal_number in STOP_SIGNALS:
                signal.signal(signal_number, lambda *_: setattr(service, "is_stop_requested", True))
            signal.signal(signal.SIGHUP, lambda *_: setattr(service, "is_reload_requested", True))
            service.is_reload_requested |= bool(pending_reloads)
            service.run(
                lambda: apply_scanner_options(context.read_config()),
                wait_for_subscriber=wait_for_subscriber,
            )
    sys.exit(int(service.failure_count > 0 and not service.is_stop_requested))


@click.command("watch")
@click.argument("endpoint", required=False)
@click.option("--replay", is_flag=True, help="Listen on the socket that replay uses.")
@click.option(
    "--count",
    "max_decision_count",
    type=click.IntRange(min=1),
    help="Exit after this many decisions.",
)
@key_option
@json_option
@context_options
def watch_decisions(
    context: CommandContext,
    endpoint: str | None,
    replay: bool,
    max_decision_count: int | None,
    key_file: str | None,
    as_json: bool,
) -> None:
    """Print a daemon's decisions as they come. Changes in its health go to stderr."""
    from rangegate.daemon.client import ClientKey, Gap, Received, Silence, Subscriber

    endpoint = endpoint or context.get_events_endpoint(live=not replay)
    decision_count = 0
    previous_health: object = ()
    with (
        Subscriber(endpoint, ClientKey.read(key_file) if key_file else None) as subscriber,
        suppress(KeyboardInterrupt),
    ):
        for event in subscriber:
            if isinstance(event, Received):
                (print_json if as_json else print_event)(event)
                if (decision_count := decision_count + 1) == max_decision_count:
                    return
            elif isinstance(event, Gap):
                log_info("decisions were missed and could not be fetched", missed=event.missed)
            else:
                state: str
                if isinstance(event, Silence):
                    state = "refusing us" if event.refusal else "silent"
                    problem = event.refusal
                else:
                    state, problem = event.state, event.problem
                if (state, problem) != previous_health:
                    previous_health = state, problem
                    log_info(f"daemon is {state}", problem=problem, endpoint=endpoint)


def print_event(event: Received) -> None:
    label = f"#{event.seq} {event.delivery} {event.scan}"
    is_historical = event.delivery in ("caught_up", "expired")
    print_decision(
        label, event.person, event.reason, event.hint, event.elapsed_ms, is_historical=is_historical
    )


def _create_replication_worker(context: CommandContext, store: Store) -> ReplicationWorker | None:
    """Create the worker that replicates `store`, or return None for a standalone checkpoint."""
    config = context.config
    if config.server is None:
        if url := store.replica.get_server_url():
            raise SetupError(f'this is one of a site\'s doors; set server.url = "{url}"')
        return None
    require_extra("postgres", "psycopg")
    from rangegate.gallery.postgres.credential import Credential
    from rangegate.gallery.replication.worker import ReplicationWorker

    credential = Credential.read_file(context.door_credential_file)
    credential.check_door(config.checkpoint)
    return ReplicationWorker(store, config.server.url, credential, config.max_staleness_s)


def _resolve_scanner_settings(
    configured: ScannerSettings | None,
    replay_path: str | None,
    fast: bool,
    frames_per_attempt: int | None,
) -> ScannerSettings:
    """Override `configured` with the command-line options, keeping its other replay options."""
    if replay_path is not None and replay_path.lower().endswith(REALSENSE_SUFFIXES):
        if frames_per_attempt:
            raise SetupError("--approach does not apply to a RealSense recording, which streams")
        return ScannerSettings("realsense", {"recording": replay_path, "delays": not fast})
    if configured and configured.driver == "replay":
        scanner = configured
    elif replay_path is not None:
        scanner = ScannerSettings("replay")
    elif configured is None:
        raise SetupError("no scanner: give --replay DIR, or set scanner.driver in --config")
    elif fast or frames_per_attempt:
        raise SetupError(f"{'--fast' if fast else '--approach'} applies only to replay")
    else:
        return configured
    options = dict(scanner.options)
    if replay_path is not None:
        options["folder"] = replay_path
    if fast:
        options["delays"] = False
    if frames_per_attempt:
        options["approach"] = frames_per_attempt
    return replace(scanner, options=options)


COMMANDS = (run_daemon, watch_decisions)
