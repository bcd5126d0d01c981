"""The `key` commands: master key rotation."""

import click

from rangegate.cli.context import CommandContext
from rangegate.cli.options import admin_option, context_options
from rangegate.cli.output import escape_unprintable, print_line, print_warning
from rangegate.common.optional_dependencies import require_extra
from rangegate.common.privileges import get_os_user


@click.group("key")
def manage_key() -> None:
    """Replace the key that protects the gallery."""


@manage_key.command("rotate")
@click.option(
    "--server",
    "use_server",
    is_flag=True,
    help="At one of a site's doors: the site's key, not its own.",
)
@context_options
@admin_option
def rotate_master_key(context: CommandContext, use_server: bool) -> None:
    """Put the gallery under a new key. Nobody has to enrol again.

    A checkpoint's daemon must be stopped. A site's doors keep running. If this is interrupted,
    nothing is lost; run it again.
    """
    if use_server or (context.config.server and not context.has_local_store()):
        run_site_key_restore(context)
        run_site_key_rotation(context)
        return

    from rangegate.daemon.control.curve import derive_public_key
    from rangegate.gallery.sqlite.key_rotation import rotate_key

    with context.open_store() as store:
        clients = store.clients.list_clients()
        remote_clients = [client.name for client in clients if client.public_key]
        server_url = store.replica.get_server_url()
        new_key, retired_key_file, _ = rotate_key(store, get_os_user())
    print_line(
        escape_unprintable(
            f"{store.key_file} now holds key {new_key.fingerprint}; copy it, and take a backup"
        )
    )
    print_line(
        escape_unprintable(f"earlier backups need {retired_key_file}; delete it together with them")
    )
    if remote_clients:
        server_key = derive_public_key(new_key.curve_secret)
        print_warning(f"set server_key to {server_key} in the keys of {', '.join(remote_clients)}")
    if server_url:
        print_line("the site's key is unchanged; for that, give --server")


def run_site_key_restore(context: CommandContext) -> bool:
    """Undo a rollback of the site key caused by an older dump. Return whether there was one."""
    url = context.get_server_gallery_config().server_url
    if url is None or not context.admin_credential_file.exists():
        return False  # open_server reports the cause
    require_extra("postgres", "psycopg")
    from rangegate.gallery.postgres.key_rotation import restore_site_key

    if (
        unreachable_doors := restore_site_key(url, context.admin_credential_file, get_os_user())
    ) is None:
        return False
    print_line("the server held a dump with a retired key, and has the current key again")
    for door in unreachable_doors:
        print_warning(
            f"door {door} was not sent the key; if it was removed or stolen, remove it again, and"
            " if it cannot sync, run `rangegate server replace-door` for it"
        )
    return True


def run_site_key_rotation(context: CommandContext) -> None:
    with context.open_server() as site_server:
        from rangegate.gallery.postgres.key_rotation import rotate_site_key

        new_key, retired_key_file, unreachable_doors = rotate_site_key(
            site_server, context.admin_credential_file, get_os_user()
        )
    print_line(
        escape_unprintable(
            f"{context.admin_credential_file} now holds key {new_key.fingerprint}; "
            "replace every copy of that file"
        )
    )
    print_line(
        escape_unprintable(f"earlier dumps need {retired_key_file}; delete it together with them")
    )
    for door in unreachable_doors:
        print_warning(
            f"door {door} cannot get the new key; run `rangegate server replace-door` for it"
        )


COMMANDS = (manage_key,)
