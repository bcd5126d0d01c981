"""The `roster` commands: CSV import and export of access rules."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import click

from rangegate.cli.context import CommandContext
from rangegate.cli.options import admin_option, context_options, json_option
from rangegate.cli.output import (
    escape_unprintable,
    get_utf8_stdout,
    print_error,
    print_json,
    print_line,
    print_warning,
)

if TYPE_CHECKING:
    from rangegate.gallery.roster.csv_file import ColumnMapping
    from rangegate.gallery.roster.planner import ImportPlan, RowChange


@click.group("roster")
def manage_roster() -> None:
    """Import or export everyone's rules as CSV."""


@manage_roster.command("import")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--dry-run", is_flag=True, help="List every change and problem, and change nothing.")
@click.option("--add", is_flag=True, help="Add people who are not known, to be scanned later.")
@click.option("--enable", is_flag=True, help="Let `yes` under enabled lift a suspension.")
@click.option(
    "--skip", "skipped_rows", metavar="ROW", type=int, multiple=True, help="Leave out this row."
)
@click.option(
    "--match",
    "match_specs",
    metavar="ROW=ID",
    multiple=True,
    help="Confirm whom a row means: an id, or `new`.",
)
@click.option(
    "--column", "column_specs", metavar="HEADING=COLUMN", multiple=True, help="As in 'Badge=card'."
)
@click.option(
    "--value",
    "value_specs",
    metavar="COLUMN:CELL=VALUE",
    multiple=True,
    help="As in 'enabled:Left=no'.",
)
@click.option(
    "--ignore",
    "ignored_headings",
    metavar="HEADING",
    multiple=True,
    help="Skip a column that is no rule.",
)
@click.option(
    "--dates", "date_order", type=click.Choice(["dmy", "mdy"]), help="How to read 01/02/2027."
)
@click.option("--encoding", default="utf-8", show_default=True, help="The file's encoding.")
@json_option
@context_options
@admin_option
def import_roster_csv(
    context: CommandContext,
    file: Path,
    dry_run: bool,
    add: bool,
    enable: bool,
    skipped_rows: tuple[int, ...],
    match_specs: tuple[str, ...],
    column_specs: tuple[str, ...],
    value_specs: tuple[str, ...],
    ignored_headings: tuple[str, ...],
    date_order: Literal["dmy", "mdy"] | None,
    encoding: str,
    as_json: bool,
) -> None:
    """Set people's rules from a CSV file.

    The columns are person, person_id or staff_number, and any of enabled, leaver, card, group,
    valid_from, valid_until, schedule, time_zone, retain_until and checkpoints. An empty cell
    changes nothing, and `none` clears a rule.
    """
    from rangegate.gallery.roster.csv_file import read_roster
    from rangegate.gallery.roster.planner import ImportOptions

    column_mapping = _parse_column_mapping(column_specs, value_specs)
    options = ImportOptions(
        dates=date_order,
        add=add,
        enable=enable,
        skipped_rows=skipped_rows,
        matches=_parse_matches(match_specs),
    )
    if add and not dry_run and context.config.server is None:
        context.create_gallery()
    with (
        context.open_read_only() if dry_run else context.open_for_update() as admin,
        file.open("rb") as stream,
    ):
        roster = read_roster(stream, encoding, ignored_headings, column_mapping)
        plan = admin.plan_roster(roster if dry_run else roster.raise_for_header_errors(), options)
        if dry_run:
            _print_preview(plan, as_json)
            changed_count = len(plan.preview)
            unchanged_count = plan.unchanged_count
            error_messages = plan.error_messages
        else:
            changed_count, unchanged_count, error_messages = admin.apply_roster(plan)
    _print_warnings(plan)
    for message in error_messages:
        print_error(message)
    counts = {
        "changed": changed_count,
        "unchanged": unchanged_count,
        "refused": len(error_messages),
    }
    if as_json:
        print_json(counts)
    else:
        totals = ", ".join(f"{count} {label}" for label, count in counts.items())
        print_line(f"{totals} (a dry run: nothing was changed)" if dry_run else totals)
    sys.exit(int(bool(error_messages)))


@manage_roster.command("export")
@context_options
@admin_option
def export_roster_csv(context: CommandContext) -> None:
    """Print everyone's rules as CSV that `roster import` reads."""
    from rangegate.gallery.roster.csv_file import export_roster

    with context.open_read_only() as admin:
        export_roster(admin.people(), get_utf8_stdout())


def _parse_column_mapping(
    column_specs: tuple[str, ...], value_specs: tuple[str, ...]
) -> ColumnMapping:
    from rangegate.gallery.roster.csv_file import ColumnMapping

    if not all("=" in spec for spec in column_specs):
        raise click.UsageError("--column takes HEADING=COLUMN, as in 'Badge=card'")
    if not all("=" in spec.partition(":")[2] for spec in value_specs):
        raise click.UsageError("--value takes COLUMN:CELL=VALUE, as in 'enabled:Left=no'")
    columns = []
    for spec in column_specs:
        heading, _, column = spec.rpartition("=")
        columns.append((heading, column))
    values = []
    for spec in value_specs:
        source, _, value = spec.rpartition("=")
        column, _, cell = source.partition(":")
        values.append((column, cell, value))
    return ColumnMapping(columns, values)


def _parse_matches(match_specs: tuple[str, ...]) -> dict[int, str]:
    pairs = [spec.partition("=")[::2] for spec in match_specs]
    if not all(row.strip().isdecimal() and person for row, person in pairs):
        raise click.UsageError("--match takes ROW=ID or ROW=new, as in 7=new")
    return {int(row): person for row, person in pairs}


def _print_warnings(plan: ImportPlan) -> None:
    if any(error.candidates is not None for error in plan.row_errors):
        print_warning(
            "to confirm whom a row means, give --match ROW=ID or --match ROW=new; or --skip ROW"
        )
    if plan.unknown_leavers:
        print_warning(f"these leavers match nobody here: {', '.join(plan.unknown_leavers)}")
    if plan.kept_disabled:
        names = ", ".join(person.name for person in plan.kept_disabled)
        print_warning(f"these stay disabled unless you give --enable: {names}")
    if plan.summary_rows:
        print_warning(f"skipped as totals or footers: row {', '.join(map(str, plan.summary_rows))}")


def _print_preview(plan: ImportPlan, as_json: bool) -> None:
    """Print the changes that widen access last, under a heading of their own."""
    for change in plan.preview:
        if not change.widened_rules:
            _print_change(change, as_json)
    widening_changes = [change for change in plan.preview if change.widened_rules]
    if widening_changes and not as_json:
        print_line("these changes widen access:")
    for change in widening_changes:
        _print_change(change, as_json)


def _print_change(change: RowChange, as_json: bool) -> None:
    name, differences = change.person.name, change.differences
    if as_json:
        rules = {rule: {"from": old, "to": new} for rule, (old, new) in differences.items()}
        print_json(
            {
                "row": change.row_number,
                "person": name,
                "person_id": None if change.is_new else change.person.id,
                "new": change.is_new,
                "rules": rules,
                "widened": change.widened_rules,
            }
        )
        return
    parts = [
        f"{rule} {_format_rule_value(old)} -> {_format_rule_value(new)}"
        for rule, (old, new) in differences.items()
    ]
    verb = "add" if change.is_new else "change"
    name += f" (in the file: {change.name_in_file})" if change.name_in_file else ""
    print_line(
        escape_unprintable(f"row {change.row_number}: {verb} {name}  {'; '.join(parts)}".rstrip())
    )


def _format_rule_value(value: object) -> object:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "none" if value is None else value


COMMANDS = (manage_roster,)
