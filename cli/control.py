"""The `status`, `trigger` and `present` commands, which send requests to a running daemon."""

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from rangegate.cli.context import CommandContext
from rangegate.cli.options import context_options, json_option
from rangegate.cli.output import escape_unprintable, print_json, print_line
from rangegate.daemon.events.endpoints import get_control_endpoint

if TYPE_CHECKING:
    from rangegate.daemon.client import Control

key_option = click.option(
    "--key",
    "key_file",
    metavar="FILE",
    help="A key from `clients add`, for a daemon on another machine.",
)


control_option = click.option(
    "--control", "endpoint", metavar="ENDPOINT", help="The daemon's control socket."
)


def create_control_client(
    context: CommandContext, endpoint: str | None, key_file: str | None
) -> Control:
    from rangegate.daemon.client import ClientKey, Control

    return Control(
        endpoint or get_control_endpoint(context.socket_directory),
        ClientKey.read(key_file) if key_file else None,
    )


def control_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the daemon's connection options, and pass `command` a Control client."""

    @control_option
    @key_option
    @context_options
    @functools.wraps(command)
    def invoke_with_control(
        context: CommandContext, endpoint: str | None, key_file: str | None, **arguments: Any
    ) -> None:
        command(create_control_client(context, endpoint, key_file), **arguments)

    return invoke_with_control


@click.command("status")
@json_option
@control_options
def show_status(daemon: Control, as_json: bool) -> None:
    """Show the daemon's status. Exits 1 unless it is ready."""
    status = daemon.status()
    if as_json:
        print_json(status)
    else:
        state = f"{status.state}: {status.problem}" if status.problem else status.state
        print_line(escape_unprintable(f"{status.checkpoint} is {state}"))
        print_line(
            f"{status.source} scanner, {status.people} enrolled, latest decision #{status.seq}"
        )
    sys.exit(int(status.state != "ready"))


@click.command("trigger")
@control_options
def trigger_scan(daemon: Control) -> None:
    """Start a scan. The decision is published as usual."""
    daemon.trigger_scan()


@click.command("present")
@click.argument("person", required=False)
@click.option("--card", type=click.IntRange(0, 2**63 - 1), metavar="NUMBER", help="A card instead.")
@control_options
def present_claim(daemon: Control, person: str | None, card: int | None) -> None:
    """Claim an identity: the next face, within 10 s, is compared with that person alone."""
    if (person is None) == (card is None):
        raise click.UsageError("give either PERSON or --card NUMBER")
    daemon.present(card=card, person=person)


COMMANDS = (show_status, trigger_scan, present_claim)
