"""The `server` commands, which administer the PostgreSQL server that a site's doors share."""

import os
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec

from rangegate.cli.context import CommandContext
from rangegate.cli.keys import run_site_key_restore, run_site_key_rotation
from rangegate.cli.options import admin_option, context_options, json_option
from rangegate.cli.output import escape_unprintable, print_error, print_json, print_line
from rangegate.cli.retention import purge_expired_data
from rangegate.common.errors import SetupError
from rangegate.common.files import write_private_file
from rangegate.common.optional_dependencies import require_extra
from rangegate.daemon.config import Config
from rangegate.gallery.errors import RefusedError

if TYPE_CHECKING:
    from rangegate.gallery.postgres.credential import Credential

file_argument = click.argument("file", type=click.Path(dir_okay=False, path_type=Path))


@click.group("server")
def manage_server() -> None:
    """Share one gallery among several doors, through PostgreSQL."""


@manage_server.command("init")
@file_argument
@click.option("--user", required=True, help="Owns the database, and may create roles.")
@context_options
def initialize_site(context: CommandContext, file: Path, user: str) -> None:
    """Make the gallery on the server, and write the administrator's credential to FILE.

    The user's password comes from $PGPASSWORD, or is asked for on a terminal.
    """
    require_extra("postgres", "psycopg")
    from rangegate.gallery.crypto.keys import MasterKey
    from rangegate.gallery.postgres.credential import Credential
    from rangegate.gallery.postgres.server import initialize_server

    url, password = _get_server_url(context), os.environ.get("PGPASSWORD")
    if password is None and sys.stdin.isatty():
        password = click.prompt("Password", "", hide_input=True, show_default=False, err=True)
    initialize_server(
        url,
        Credential(user, password or None, MasterKey.generate_secret()),
        partial(_write_credential, file),
    )
    print_line(
        escape_unprintable(f"wrote {file}; it holds the site's key, so keep a copy somewhere safe")
    )


@manage_server.command("add-door")
@click.argument("name")
@file_argument
@context_options
@admin_option
def add_door(context: CommandContext, name: str, file: Path) -> None:
    """Make a role for checkpoint NAME, and write its credential to FILE."""
    try:
        msgspec.convert({"checkpoint": name}, Config)
        if name.lower() in ("all", "none") or name != name.strip():
            raise ValueError
    except ValueError:
        raise click.UsageError(
            f"'{escape_unprintable(name)}' cannot be a checkpoint's name"
        ) from None
    with context.open_server() as site_server:
        site_server.doors.add_door(name, partial(_write_credential, file))
    print_line(
        escape_unprintable(f"wrote {file}; move it to /etc/rangegate/{name}.door at that door")
    )


@manage_server.command("replace-door")
@click.argument("name")
@file_argument
@context_options
@admin_option
def replace_door(context: CommandContext, name: str, file: Path) -> None:
    """Shut out a dead door's machine, and write a credential for its successor to FILE."""
    with context.open_server() as site_server:
        site_server.doors.replace_door(name, partial(_write_credential, file))
    print_line(
        escape_unprintable(f"wrote {file}; give it to `rangegate setup {name}` on the new machine")
    )


@manage_server.command("remove-door")
@click.argument("name")
@click.option(
    "--stolen", "is_stolen", is_flag=True, help="Also replace the site's key, which that door has."
)
@context_options
@admin_option
def remove_door(context: CommandContext, name: str, is_stolen: bool) -> None:
    """Shut a door out of the server. It erases its copy if it connects again. Its records stay.

    If --stolen is interrupted, run it again.
    """
    if is_stolen:
        run_site_key_restore(context)
    with context.open_server() as site_server:
        site_server.doors.remove_door(name, is_stolen=is_stolen)
    print_line(
        escape_unprintable(f"removed {name}; offline, it decides from its copy until that is stale")
    )
    if is_stolen:
        run_site_key_rotation(context)


@manage_server.command("doors")
@json_option
@context_options
@admin_option
def list_doors(context: CommandContext, as_json: bool) -> None:
    """List the doors, whether each is in sync, and the audit records that it has sent.

    Exits 1 if a door is offline or diverged, or if a stolen door has the site's key.
    """
    with context.open_server() as site_server:
        all_doors, is_key_exposed = (
            site_server.doors.list_doors(),
            site_server.is_rotation_pending(),
        )
        for door in all_doors:
            if as_json:
                print_json(door._asdict())
            else:
                state = door.state if door.up_to_date else f"{door.state}, lacks changes"
                audit_summary = f"{door.records:>9,} records  {door.latest or ''}"
                print_line(f"{door.name:<20} {state:<24} {audit_summary}")
    if is_key_exposed:
        print_error("a stolen door has the site's key; run `rangegate key rotate --server`")
    has_failed_door = any(door.state in ("offline", "diverged") for door in all_doors)
    sys.exit(int(has_failed_door or is_key_exposed))


@manage_server.command("restore-key")
@context_options
@admin_option
def restore_key(context: CommandContext) -> None:
    """After restoring a dump from before `key rotate`, put it under the current key again.

    The retired key's file must be beside the administrator's credential.
    """
    if not run_site_key_restore(context):
        context.open_server().close()
        print_line("the server has the current key already")


@manage_server.command("move")
@context_options
@admin_option
def move_people(context: CommandContext) -> None:
    """Move this checkpoint's people to the server. They may pass this checkpoint only."""
    with context.open_server() as site_server, context.open_store() as store:
        from rangegate.gallery.replication import site_join

        result = site_join.move_to_server(store, site_server, context.config.checkpoint)
    print_line(f"moved {result.person_count} to the server, for {context.config.checkpoint} only")
    for note in result.notes:
        print_line(escape_unprintable(note))
    print_line("the audit log stays here and is sent too")


@manage_server.command("resync")
@context_options
@admin_option
def resync_people(context: CommandContext) -> None:
    """Give a restored server the changes that it lost, then copy this door's people anew."""
    run_site_key_restore(context)
    with context.open_server() as site_server, context.open_store() as store:
        from rangegate.gallery.replication import site_join

        for note in site_join.resync_door(store, site_server, context.config.checkpoint):
            print_line(escape_unprintable(note))
        print_line(f"copied {len(store.people.list_people())} from the server")
        is_key_exposed = site_server.is_rotation_pending()
    if is_key_exposed:
        print_line("a stolen door has the site's key, so it is replaced")
        run_site_key_rotation(context)


@manage_server.command("tidy")
@context_options
@admin_option
def purge_expired(context: CommandContext) -> None:
    """Erase people and audit records that have expired on the server. Run it daily."""
    purge_expired_data(context, on_server=True)
    with context.open_server() as site_server:
        for role in site_server.doors.drop_removed_roles():
            print_line(
                f"a removed door's role can read nothing, but a superuser must DROP ROLE {role}"
            )


def _get_server_url(context: CommandContext) -> str:
    if context.config.server is None:
        raise SetupError("there is no server; set server.url in --config")
    return context.config.server.url


def _write_credential(file: Path, credential: Credential) -> None:
    if os.path.lexists(file):
        raise RefusedError(f"{file} exists; choose another name")
    write_private_file(file, msgspec.json.format(msgspec.json.encode(credential)) + b"\n")


COMMANDS = (manage_server,)
