"""The `people`, `add`, `rules`, `remove`, `export` and `reset-views` commands."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rangegate.cli.context import CommandContext
from rangegate.cli.options import admin_option, context_options, json_option
from rangegate.cli.output import escape_unprintable, print_json, print_line, print_warning
from rangegate.common.privileges import get_os_user
from rangegate.gallery.errors import StoreError

if TYPE_CHECKING:
    from rangegate.gallery.administration import Administration
    from rangegate.gallery.repositories.models import Person

EXPORT_WARNING = "it is an unencrypted face that can be printed, and `remove` does not reach it"


@click.command("people")
@json_option
@context_options
@admin_option
def list_people(context: CommandContext, as_json: bool) -> None:
    """List who is enrolled, with their rules."""
    from rangegate.gallery.access.rule_parser import format_rule_summary

    with context.open_read_only() as admin:
        people = admin.people()
    if not as_json:
        print_line(f"{'ENROLLED':<10}  VIEWS  {'ID':<22}  {'PERSON':<20}  RULES")
    for person in people:
        if as_json:
            print_json(_serialize_person(person))
        else:
            line = f"{person.enrolled[:10]}  {person.views:>5}  {person.id}  {person.name:<20}"
            print_line(escape_unprintable(f"{line}  {format_rule_summary(person.rules)}").rstrip())


def rule_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the access rule options below `context_options`. `command` gets only those specified."""

    @click.option("--enable/--disable", "enabled", default=None, help="Let them pass, or not.")
    @click.option("--card", metavar="NUMBER", help="Their card, which nobody else may have.")
    @click.option("--staff-number", metavar="TEXT", help="Their number in the personnel system.")
    @click.option("--group", metavar="NAME", help="Take doors and schedule from this group.")
    @click.option("--valid-from", metavar="DATE", help="The first day or moment of access.")
    @click.option("--valid-until", metavar="DATE", help="The last day or moment of access.")
    @click.option(
        "--schedule", metavar="HOURS", help="As in 'mon-fri 08:00-18:00, sat 22:00-06:00'."
    )
    @click.option(
        "--time-zone", metavar="ZONE", help="Of the schedule and dates, as in Europe/Berlin."
    )
    @click.option("--checkpoints", metavar="NAMES", help="Where they may pass: lobby,vault or all.")
    @click.option("--retain-until", metavar="DATE", help="Erase the person after this date.")
    @functools.wraps(command)
    def invoke_with_rules(context: CommandContext, **arguments: Any) -> None:
        changes = {name: value for name, value in arguments.items() if value is not None}
        if empty_options := [
            name for name, value in changes.items() if isinstance(value, str) and not value.strip()
        ]:
            # Most likely an unset shell variable.
            raise click.UsageError(
                f"--{empty_options[0].replace('_', '-')} is empty; to clear it, give none"
            )
        command(context, **changes)

    return invoke_with_rules


@click.command("add")
@click.argument("person")
@json_option
@context_options
@admin_option
@rule_options
def add_person(context: CommandContext, person: str, as_json: bool, **changes: Any) -> None:
    """Add a person who will be scanned later. Two people may have the same name."""
    if context.config.server is None:
        context.create_gallery()
    with context.open_for_update() as admin:
        added_person = admin.add(person, **changes)
        _warn_of_duplicate_name(admin, added_person)
        _print_person(added_person, as_json)


@click.command("rules")
@click.argument("person")
@click.option("--rename", metavar="NAME", help="Their new name.")
@click.option("--if-match", metavar="ETAG", help="Refuse if their `etag` is no longer this.")
@json_option
@context_options
@admin_option
@rule_options
def edit_rules(context: CommandContext, person: str, as_json: bool, **changes: Any) -> None:
    """Show or change when a person may pass. The value `none` clears a rule.

    PERSON is a name or an id. A change holds from the next decision on.
    """
    with context.open_for_update() if changes else context.open_read_only() as admin:
        stored_person = admin.set_rules(person, **changes) if changes else admin.person(person)
        if "rename" in changes:
            _warn_of_duplicate_name(admin, stored_person)
    _print_person(stored_person, as_json)


def _warn_of_duplicate_name(admin: Administration, person: Person) -> None:
    if other_ids := [other.id for other in admin.list_by_name(person.name) if other != person]:
        print_warning(
            f"{', '.join(other_ids)} has this name too; refer to this person as {person.id}"
        )


def _print_person(person: Person, as_json: bool) -> None:
    fields = _serialize_person(person)
    if person.is_tampered:
        print_warning(
            "this was changed without the key, so it counts as disabled; --enable vouches for it"
        )
    if as_json:
        print_json(fields)
        return
    fields["enabled"] = "yes" if person.rules.enabled else "no"
    if consent := person.consent:
        consent_prefix = (
            f"{consent.reference}, recorded" if consent.reference else "none given; enrolled"
        )
        fields["consent"] = f"{consent_prefix} {consent.time} by {consent.by}"
    for name, value in fields.items():
        print_line(escape_unprintable(f"{name:<13} {'none' if value is None else value}"))


@click.command("remove")
@click.argument("person")
@click.option(
    "--anonymise",
    "anonymize",
    is_flag=True,
    help="Take their name and card out of the audit log too.",
)
@context_options
@admin_option
def remove_person(context: CommandContext, person: str, anonymize: bool) -> None:
    """Erase a person. A running daemon rejects them from its next decision on.

    PERSON is a name or an id. With --anonymise, it may be somebody who was erased earlier.
    """
    with context.open_for_update() as admin:
        removal = admin.remove(person, anonymise=anonymize)
    print_line(escape_unprintable(f"removed {person}: {removal.erased}"))
    if not anonymize:
        print_line("the audit log keeps the name until its records expire, or you give --anonymise")
    elif removal.unanonymised_record_count:
        print_line(
            "audit records from before the upgrade keep the name: "
            f"{removal.unanonymised_record_count}"
        )
    else:
        print_line("the audit log no longer holds their name or card")
    print_line("beyond reach: earlier backups, scan files, snapshots and blocks the disk has moved")
    for remaining_copy in removal.remains:
        print_line(escape_unprintable(f"also beyond reach: {remaining_copy}"))
    if removal.in_journal:
        raise StoreError(
            f"{person} is removed, but another program, such as a backup, is reading the "
            "database, so their encrypted data stays on disk until it has finished"
        )


def _serialize_person(person: Person) -> dict[str, Any]:
    from rangegate.gallery.access.rule_parser import format_rules

    identity = {
        "person": person.name,
        "id": person.id,
        "views": person.views,
        "enrolled": person.enrolled,
    }
    return identity | format_rules(person.rules) | {"consent": person.consent, "etag": person.etag}


@click.command("export")
@click.argument("person")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--overwrite", is_flag=True, help="Replace a file of that name.")
@json_option
@context_options
def export_face(
    context: CommandContext, person: str, file: Path, overwrite: bool, as_json: bool
) -> None:
    """Write a person's enrolled face as an unencrypted .ply mesh. This is audited."""
    if file.suffix.lower() != ".ply":
        raise click.UsageError("FILE must end in .ply")

    from rangegate.drivers.formats import make_scan_label
    from rangegate.gallery.export import export_model

    with context.open_store() as store:
        exported_person = export_model(store, person, file, overwrite=overwrite)
    if as_json:
        print_json(
            {
                "person": exported_person.name,
                "person_id": exported_person.id,
                "file": make_scan_label(str(file)),
                "warning": EXPORT_WARNING,
            }
        )
    else:
        print_line(escape_unprintable(f"wrote {file}"))
        print_line(EXPORT_WARNING)


@click.command("reset-views")
@click.argument("person", required=False)
@click.option("--all", "is_everyone", is_flag=True, help="Discard everyone's added views.")
@json_option
@context_options
def reset_views(
    context: CommandContext, person: str | None, is_everyone: bool, as_json: bool
) -> None:
    """Discard the views that this door has added to a person's template. This is audited."""
    if (person is not None) == is_everyone:
        raise click.UsageError("give either PERSON or --all")
    with context.open_store() as store:
        people = store.people.list_people() if person is None else [store.people.get_person(person)]
        reset_count = sum(
            store.template_updates.reset_update(subject, get_os_user()) for subject in people
        )
        store.database.truncate_wal()
    if as_json:
        print_json({"reset": reset_count})
    else:
        print_line(f"templates reset to their enrolment: {reset_count}")


COMMANDS = (list_people, add_person, edit_rules, remove_person, export_face, reset_views)
