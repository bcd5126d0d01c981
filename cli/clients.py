"""The `clients` commands: access control for the daemon's sockets."""

import pwd
from pathlib import Path
from typing import get_args

import click

from rangegate.cli.context import CommandContext
from rangegate.cli.options import context_options, json_option
from rangegate.cli.output import escape_unprintable, print_json, print_line
from rangegate.gallery.access.permissions import Permission


@click.group("clients")
def manage_clients() -> None:
    """Give other machines a key, and local users a right. Changes hold at once."""


@manage_clients.command("add")
@click.argument("name")
@click.option(
    "--right",
    "rights",
    type=click.Choice(get_args(Permission)),
    multiple=True,
    default=["read"],
    show_default=True,
    help="May be repeated. `administer` includes the others.",
)
@click.option(
    "--key",
    "key_file",
    metavar="FILE",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Make a key for another machine, and write it to this new file.",
)
@click.option("--user", metavar="USER", help="Give the rights to this local user instead.")
@context_options
def add_client(
    context: CommandContext,
    name: str,
    rights: tuple[Permission, ...],
    key_file: Path | None,
    user: str | None,
) -> None:
    """Register a new client."""
    from rangegate.daemon.control.curve import ClientKey, derive_public_key
    from rangegate.gallery.sqlite.clients import Client

    if (key_file is None) == (user is None):
        raise click.UsageError("give either --key FILE or --user USER")
    with context.open_store() as store, store.database.transaction():
        if key_file:
            client_key = ClientKey.generate(derive_public_key(store.key.curve_secret))
            store.clients.add_client(
                Client(name, frozenset(rights), public_key=client_key.public_key)
            )
            client_key.write(key_file)
        elif user:
            store.clients.add_client(Client(name, frozenset(rights), uid=_resolve_uid(user)))
    print_line(f"{escape_unprintable(name)} may {', '.join(rights)}")


@manage_clients.command("list")
@json_option
@context_options
def list_clients(context: CommandContext, as_json: bool) -> None:
    """Show the clients and their rights."""
    with context.open_store(read_only=True) as store:
        clients = store.clients.list_clients()
    for client in clients:
        rights = sorted(client.rights)
        if as_json:
            print_json(client._asdict() | {"rights": rights})
        else:
            identity = f"key {client.public_key}" if client.public_key else f"uid {client.uid}"
            print_line(f"{escape_unprintable(client.name):<20} {','.join(rights):<24} {identity}")


@manage_clients.command("revoke")
@click.argument("name")
@context_options
def revoke_client(context: CommandContext, name: str) -> None:
    """Withdraw a client's rights, also on connections that are open."""
    with context.open_store() as store:
        store.clients.revoke_client(name)
    print_line(f"revoked {escape_unprintable(name)}")


def _resolve_uid(user: str) -> int:
    try:
        return pwd.getpwnam(user).pw_uid
    except KeyError:
        raise click.UsageError(f"--user: there is no user {escape_unprintable(user)}") from None


COMMANDS = (manage_clients,)
