"""The `settings` command, for the values that are stored in the gallery."""

import click

from rangegate.cli.context import CommandContext
from rangegate.cli.options import admin_option, context_options, json_option
from rangegate.cli.output import print_json, print_line
from rangegate.gallery.repositories.settings import MAX_RETENTION, Retention


@click.command("settings")
@click.option(
    "--time-zone", metavar="ZONE", help="Of dates without an offset, as in Europe/Berlin."
)
@click.option(
    "--audit-days",
    type=click.FloatRange(1, MAX_RETENTION.audit_days),
    metavar="DAYS",
    help="How long audit records are kept.",
)
@click.option(
    "--recording-days",
    type=click.FloatRange(0, MAX_RETENTION.recording_days, min_open=True),
    metavar="DAYS",
    help="How long recordings are kept.",
)
@json_option
@context_options
@admin_option
def edit_settings(
    context: CommandContext,
    time_zone: str | None,
    audit_days: float | None,
    recording_days: float | None,
    as_json: bool,
) -> None:
    """Show or change the gallery's time zone and retention.

    A `keep_days` in the configuration file of a running daemon replaces the stored period.
    """
    retention = Retention(audit_days, recording_days)
    is_change = time_zone is not None or retention != Retention()
    with context.open_for_update() if is_change else context.open_read_only() as admin:
        if time_zone is not None:
            admin.set_time_zone(time_zone)
        admin.set_retention(retention)
        stored_settings = admin.get_settings()
    if as_json:
        print_json({"time_zone": stored_settings.time_zone, **stored_settings.retention._asdict()})
        return
    print_line(f"{'time_zone':<15} {stored_settings.time_zone or 'that of each machine'}")
    for name, days in stored_settings.retention._asdict().items():
        print_line(f"{name:<15} {'unknown, so nothing expires' if days is None else f'{days:g}'}")


COMMANDS = (edit_settings,)
