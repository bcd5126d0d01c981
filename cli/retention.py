"""The `tidy` and `clock` commands: purging expired data, and the clock that expiry depends on."""

import sys

import click

from rangegate.cli.context import CommandContext
from rangegate.cli.options import admin_option, context_options, json_option
from rangegate.cli.output import print_json, print_line, print_warning
from rangegate.common.privileges import get_os_user
from rangegate.common.timestamps import get_current_timestamp


@click.command("tidy")
@context_options
@admin_option
def purge_expired(context: CommandContext) -> None:
    """Erase people and records that have expired.

    A running daemon does this for its own checkpoint. At a site, this is `server tidy`.
    """
    purge_expired_data(context, on_server=False)


def purge_expired_data(context: CommandContext, *, on_server: bool) -> None:
    with context.open_for_update(on_server=on_server) as admin:
        erased = admin.erase_expired(context.config.retention)
        if warning := admin.clock().warning:
            print_warning(f"{warning}; see `rangegate clock`")
        if admin.get_settings().retention.audit_days is None:
            print_warning(
                "the gallery's retention is unknown, so no audit record has expired; set it with"
                " `rangegate settings --audit-days DAYS`"
            )
    print_line(f"people erased: {erased.people}")
    print_line(f"audit records erased: {erased.audit_records}")


@click.command("clock")
@click.option("--confirm", is_flag=True, help="Confirm that this machine's clock is right.")
@click.option(
    "--server",
    "use_server",
    is_flag=True,
    help="For the site's server, instead of this checkpoint.",
)
@json_option
@context_options
@admin_option
def check_clock(context: CommandContext, confirm: bool, use_server: bool, as_json: bool) -> None:
    """Show whether the gallery trusts this machine's clock. Exits 1 if it does not."""
    from rangegate.gallery.administration import Administration

    backend = context.open_server() if use_server else context.open_store(read_only=not confirm)
    with Administration(backend, get_os_user()) as admin:
        if confirm:
            admin.confirm_clock()
        clock_status = admin.clock()
    distrust_reason = clock_status.doubt or clock_status.warning
    if as_json:
        print_json({"time": get_current_timestamp(), "doubt": distrust_reason})
    elif distrust_reason:
        print_line(f"{distrust_reason}; set it or, if it is right, give --confirm")
    else:
        print_line(f"the clock says {get_current_timestamp()}, and there is no reason to doubt it")
    sys.exit(int(bool(distrust_reason)))


COMMANDS = (purge_expired, check_clock)
