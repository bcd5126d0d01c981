"""The `console` command, which serves the web pages, the door display and the REST API."""

from typing import TYPE_CHECKING

import click
from click.core import ParameterSource
from msgspec.structs import replace

from rangegate.cli.context import CommandContext
from rangegate.cli.control import key_option
from rangegate.cli.options import admin_option, context_options
from rangegate.cli.output import log_info, print_line
from rangegate.cli.service import map_transient_errors
from rangegate.common.errors import SetupError
from rangegate.common.optional_dependencies import require_extra
from rangegate.daemon.events.endpoints import get_event_endpoint
from rangegate.daemon.system.paths import Checkpoint
from rangegate.daemon.system.sd_notify import notify_systemd
from rangegate.gallery.errors import UnavailableError

if TYPE_CHECKING:
    from rangegate.gallery.index import GalleryIndex
    from rangegate.gallery.repositories.models import Person
    from rangegate.gallery.repositories.people import PeopleRepository
    from rangegate.matcher.scoring.thresholds import Budget
    from rangegate.web.connection_pool import ConnectionPool
    from rangegate.web.live.door_monitor import DoorMonitor

CONSOLE_DEPENDENCIES = ("fastapi", "httptools", "python_multipart", "uvicorn")


@click.command("console")
@click.argument("endpoint", required=False)
@click.option("--replay", is_flag=True, help="Listen on the socket that replay uses.")
@click.option(
    "--port", type=click.IntRange(0, 65535), help="[default: console.port, or a free one]"
)
@click.option("--host", metavar="ADDRESS", help="Any but loopback needs TLS.  [default: 127.0.0.1]")
@key_option
@context_options
@admin_option
@map_transient_errors()
def serve_console(
    context: CommandContext,
    endpoint: str | None,
    replay: bool,
    port: int | None,
    host: str | None,
    key_file: str | None,
) -> None:
    """Serve the console, for a browser: people, history, doors and the door display.

    It prints an address that gives a read-only view. To sign in, see `rangegate operators`.
    """
    require_extra("console", *CONSOLE_DEPENDENCIES)

    from rangegate.web.context import AppContext
    from rangegate.web.server import run_server

    settings = context.config.console
    settings = replace(
        settings, host=host or settings.host, port=settings.port if port is None else port
    )
    # `endpoint` may belong to any daemon, so it is never paired with the default gallery.
    get_parameter_source = click.get_current_context().get_parameter_source
    is_gallery_explicit = any(
        get_parameter_source(name) is not ParameterSource.DEFAULT
        for name in ("checkpoint", "state_directory", "config_file")
    )
    connections = _open_connection_pool(context) if is_gallery_explicit or not endpoint else None
    doors = _create_door_monitors(context, connections, endpoint, key_file, live=not replay)

    def announce_urls(sign_in_url: str, read_only_url: str) -> None:
        log_info(
            "listening",
            sign_in=sign_in_url if connections else None,
            doors=[door.name for door in doors],
        )
        print_line(read_only_url)
        notify_systemd("READY=1")

    run_server(
        AppContext(context.config, doors, connections, _render_comparison_sheet),
        settings,
        announce_urls,
    )


def _open_connection_pool(context: CommandContext) -> ConnectionPool | None:
    """Return a gallery connection pool, or None if this user cannot read the state directory."""
    from rangegate.web.connection_pool import ConnectionPool

    location = (
        context.get_server_gallery_config() if context.config.server else context.gallery_config
    )
    try:
        if location.server_url or location.has_store():
            return ConnectionPool(location)
        cause = f"there is no gallery that this user can read in {location.state}"
    except UnavailableError:
        raise
    except SetupError as error:
        cause = str(error)
    log_info("nobody can sign in, and only the read-only view is served", cause=cause)
    return None


def _create_door_monitors(
    context: CommandContext,
    connections: ConnectionPool | None,
    endpoint: str | None,
    key_file: str | None,
    *,
    live: bool,
) -> list[DoorMonitor]:
    """Create monitors for the selected door, the site's local doors and `console.doors`."""
    from rangegate.daemon.client import ClientKey
    from rangegate.web.live.door_monitor import DoorMonitor

    site_doors = None
    if connections:
        with connections.open_admin_session() as admin:
            site_doors = admin.list_door_states()
    subscriptions = {
        name: (door.events, door.key) for name, door in context.config.console.doors.items()
    }
    local_name = context.config.checkpoint
    site_door_names = {door.name for door in site_doors or []}
    if endpoint or site_doors is None or local_name in site_door_names:
        subscriptions = {
            local_name: (endpoint or context.get_events_endpoint(live=live), key_file)
        } | subscriptions
    for checkpoint in Checkpoint.list_installed():
        if checkpoint.name in site_door_names:
            subscriptions.setdefault(
                checkpoint.name,
                (get_event_endpoint(checkpoint.socket_directory, is_live=live), None),
            )
    return [
        DoorMonitor(
            name,
            events_endpoint,
            ClientKey.read(door_key_file) if door_key_file else None,
            is_name_provisional=name == local_name and name not in site_door_names,
        )
        for name, (events_endpoint, door_key_file) in subscriptions.items()
    ]


def _render_comparison_sheet(
    frame: bytes,
    claimed_person: Person | None,
    people: PeopleRepository,
    index: GalleryIndex,
    operating_point: Budget,
) -> tuple[bytes, Person | None]:
    """Render a recorded `frame` for the console, importing the renderer on first use."""
    from rangegate.reporting.visualization.comparison import render_recorded_frame

    return render_recorded_frame(frame, claimed_person, people, index, operating_point)


COMMANDS = (serve_console,)
