"""The `audit`, `backup` and `restore` commands."""

import heapq
import sys
from collections.abc import Iterator
from datetime import tzinfo
from pathlib import Path
from typing import TYPE_CHECKING, Any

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
from rangegate.common.privileges import run_as_owner
from rangegate.gallery.repositories.history import parse_detail

if TYPE_CHECKING:
    from rangegate.gallery.repositories.audit import AuditLog, AuditVerificationResult
    from rangegate.gallery.repositories.people_lookup import PeopleLookup

AUDIT_RECORD_KINDS = (
    "decision",
    "enroll",
    "update",
    "template_update",
    "template_reset",
    "suspected_attack",
    "rules",
    "remove",
    "calibrate",
    "client_add",
    "client_revoke",
    "backup",
    "restore",
    "restore_person",
    "restore_removal",
    "audit_fault",
    "reload",
    "request",
    "export",
    "inspect",
    "join",
    "sync",
    "move",
    "door_add",
    "door_remove",
    "recover",
    "clock",
    "add",
    "rename",
    "group",
    "group_remove",
    "operator_add",
    "operator_password",
    "operator_revoke",
    "download",
    "key_rotate",
    "upgrade",
    "revoked",
    "anonymise",
    "settings",
)
AUDIT_COLUMNS = (
    "id",
    "time",
    "kind",
    "epoch",
    "seq",
    "person",
    "decision",
    "reason",
    "detail",
    "mac",
    "person_id",
)


@click.command("audit")
@click.option("--person", help="Only records about this person, by name or id.")
@click.option(
    "--kind",
    type=click.Choice(AUDIT_RECORD_KINDS),
    metavar="KIND",
    help=f"Only one kind: {', '.join(AUDIT_RECORD_KINDS)}.",
)
@click.option("--decision", type=click.Choice(["accept", "reject"]), help="Only such decisions.")
@click.option("--since", metavar="DATE", help="From this date or time.")
@click.option("--until", metavar="DATE", help="Up to and including this date or time.")
@click.option(
    "--verify", "should_verify", is_flag=True, help="Check the whole chain; exit 1 if it is broken."
)
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV that is safe in a spreadsheet.")
@click.option(
    "--server", "use_server", is_flag=True, help="The administrators' log on the site's server."
)
@click.option(
    "--door",
    "doors",
    metavar="NAME",
    multiple=True,
    help="That door's log, from the server. May be repeated.",
)
@json_option
@context_options
@admin_option
def show_audit_log(
    context: CommandContext,
    should_verify: bool,
    as_csv: bool,
    as_json: bool,
    use_server: bool,
    doors: tuple[str, ...],
    **filters: str | None,
) -> None:
    """Show or verify the record of decisions and changes, oldest first."""
    from rangegate.common.spreadsheet import write_csv

    if as_csv and as_json:
        raise click.UsageError("give either --csv or --json")
    if should_verify and (as_csv or any(filters.values())):
        raise click.UsageError("--verify checks the whole log; it takes no filter and no --csv")
    if should_verify and doors:
        raise click.UsageError("only the door has the key to its log; run --verify there")
    site_server = context.open_server() if use_server or doors else None
    with site_server or context.open_store(read_only=True) as backend:
        if should_verify:
            sys.exit(_print_verification_result(backend.audit.verify_chain(), as_json))
        time_zone = (
            backend.settings.read_settings().zone if filters["since"] or filters["until"] else None
        )
        query = {
            "person_id": _resolve_person_id(backend.people, filters["person"]),
            "kind": filters["kind"],
            "since": _parse_time_option("since", filters["since"], time_zone),
            "until": _parse_time_option("until", filters["until"], time_zone),
        }
        logs: dict[str | None, AuditLog] = {None: backend.audit} if use_server or not doors else {}
        logs |= (
            {door: site_server.doors.open_audit_log(door) for door in doors} if site_server else {}
        )
        has_multiple_logs = len(logs) > 1
        rows_per_log = (
            _iter_rows(log, query, {"door": door} if has_multiple_logs else {})
            for door, log in logs.items()
        )
        merged_rows = heapq.merge(*rows_per_log, key=lambda row: row["time"])
        rows = (row for row in merged_rows if filters["decision"] in (None, row["decision"]))
        if as_csv:
            header = (*AUDIT_COLUMNS, "door") if has_multiple_logs else AUDIT_COLUMNS
            write_csv(get_utf8_stdout(), header, (row.values() for row in rows))
            return
        for row in rows:
            if as_json:
                print_json(row | {"detail": parse_detail(row["detail"])})
            else:
                origin = f"{row['door'] or 'server'}  " if has_multiple_logs else ""
                label = row["decision"] or row["kind"]
                detail = row["reason"] or row["detail"]
                line = f"{row['time']}  {origin}{label:<8}  {row['person'] or '-'}  {detail}"
                print_line(escape_unprintable(line))


@click.command("backup")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--overwrite", is_flag=True, help="Replace an earlier backup of that name.")
@json_option
@context_options
def create_backup(context: CommandContext, file: Path, overwrite: bool, as_json: bool) -> None:
    """Write an encrypted copy of the state, without the key. The daemon may be running."""
    from rangegate.gallery.sqlite.backup import write_backup
    from rangegate.gallery.sqlite.store import KEY_FILE

    with context.open_store(read_only=True) as store:
        header, audit_error = write_backup(store, file, overwrite=overwrite)
    if audit_error:
        print_warning(f"the backup is whole, but the audit log could not record it: {audit_error}")
    if as_json:
        print_json({"file": str(file), "time": header.time, "key": header.key_fingerprint})
    else:
        key_file = context.key_file or context.state_directory / KEY_FILE
        print_line(escape_unprintable(f"wrote {file}"))
        print_line(
            escape_unprintable(
                f"it opens only with key {header.key_fingerprint}; keep a copy of {key_file} apart"
            )
        )


@click.command("restore")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "--key",
    "key_file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Your copy of the key, on a machine that does not have it.",
)
@json_option
@context_options
def restore_state(
    context: CommandContext, file: Path, key_file: Path | None, as_json: bool
) -> None:
    """Bring back the state from a backup. Later changes that are still known here stand."""
    from rangegate.gallery.sqlite import restore

    context.create_directories()
    with run_as_owner(context.state_directory):
        result = restore.restore_backup(file, context.state_directory, context.key_file, key_file)
    if as_json:
        print_json(result._asdict() | {"state": str(context.state_directory.absolute())})
        return
    print_line(
        escape_unprintable(
            f"restored the backup of {result.taken} into {context.state_directory.absolute()}"
        )
    )
    epoch = "a new epoch begins" if result.new_epoch else "seq continues"
    print_line(f"people: {result.people}; {epoch}")
    for note in result.notes:
        print_line(escape_unprintable(note))


def _resolve_person_id(people: PeopleLookup, reference: str | None) -> str | None:
    """Return the person id for `reference`, or `reference` itself if no person matches."""
    if reference is None:
        return None
    subject = people.find_audit_subject(reference)
    return subject.id if subject else reference


def _parse_time_option(option: str, text: str | None, time_zone: tzinfo | None) -> str | None:
    from rangegate.gallery.access.rule_parser import parse_timestamp

    if text is None:
        return None
    try:
        return parse_timestamp(text, time_zone, is_period_end=option == "until")
    except ValueError as error:
        raise click.UsageError(f"--{option} '{escape_unprintable(text)}' {error}") from None


def _iter_rows(
    log: AuditLog, query: dict[str, str | None], extra_columns: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    """Yield each record of `log` that matches `query`, as AUDIT_COLUMNS plus `extra_columns`."""
    for record in log.iter_records(**query):
        event = parse_detail(record.detail) if record.kind == "decision" else {}
        values = event | record._asdict() | {"mac": record.mac.hex()}
        yield {column: values.get(column) for column in AUDIT_COLUMNS} | extra_columns


def _print_verification_result(result: AuditVerificationResult, as_json: bool) -> int:
    """Print `result` and return the exit status."""
    head = result.head.hex()
    if as_json:
        print_json(result._asdict() | {"head": head, "intact": not result.fault})
    elif result.fault:
        print_error(f"the audit log is broken: {result.fault}")
    else:
        print_line(f"the audit log is intact (records: {result.records}, latest mac: {head})")
    return int(bool(result.fault))


COMMANDS = (show_audit_log, create_backup, restore_state)
