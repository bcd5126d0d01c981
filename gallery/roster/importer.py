"""Applies an import plan to the gallery."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from rangegate.gallery.access.rules import Rules
from rangegate.gallery.errors import RefusedError
from rangegate.gallery.repositories.database import SqlDatabase, run_in_batches
from rangegate.gallery.repositories.groups import GroupRepository
from rangegate.gallery.repositories.people import PeopleRepository
from rangegate.gallery.roster.planner import ImportPlan, RowChange, RowError, format_row_errors


class ImportResult(NamedTuple):
    changed: int  # includes added people
    unchanged: int
    problems: list[str]  # one for each row that was rejected


def apply_import_plan(
    database: SqlDatabase, people: PeopleRepository, groups: GroupRepository, plan: ImportPlan
) -> ImportResult:
    """Apply `plan`. A row is refused here if its person or group was changed since the plan."""
    changed_ids: set[str] = set()
    added_ids: set[str] = set()
    row_errors = list(plan.row_errors)

    def disable_leaver(person_id: str) -> None:
        if (person := people.find_by_id(person_id)) and person.rules.enabled:
            people.disable_person(person_id)
            changed_ids.add(person_id)

    def add_person(name: str, rules: Rules) -> None:
        for namesake in people.list_by_name(name):
            if namesake.id not in plan.known_ids and namesake.id not in added_ids:
                raise RefusedError(f"{namesake.label} was added meanwhile; import the file again")
        added_ids.add(people.add_person(name, rules).id)

    def apply_changes(changes: list[RowChange]) -> None:
        try:
            for change in changes:
                _check_group_is_current(change, groups)
            if changes[0].is_new:
                add_person(changes[0].person.name, changes[0].rules)
            else:
                people.set_rules({change.person: change.rules for change in changes})
                changed_ids.update(change.person.id for change in changes)
        except RefusedError as error:
            for change in changes:
                row_errors.append(RowError(change.row_number, str(error)))
                if not change.rules.enabled:
                    disable_leaver(change.person.id)

    run_in_batches(
        database,
        (partial(disable_leaver, change.person.id) for change in plan.disable_only_changes),
    )
    run_in_batches(
        database,
        (partial(apply_changes, changes) for changes in _group_card_transfers(plan.changes)),
    )
    return ImportResult(
        len(changed_ids) + len(added_ids), plan.unchanged_count, format_row_errors(row_errors)
    )


def _check_group_is_current(change: RowChange, groups: GroupRepository) -> None:
    """Refuse a `change` that joins a group whose rules are no longer those in the plan."""
    if (name := change.rules.group) not in (None, change.person.rules.group):
        group = groups.find_group(name or "")
        if group is None or group.apply_to_rules(change.rules) != change.rules:
            raise RefusedError(f"group {name} was changed meanwhile; import the file again")


def _group_card_transfers(changes: list[RowChange]) -> Iterator[list[RowChange]]:
    """Yield each change in a batch with the changes that free its card. New people come last."""
    pending = {change.person.id: change for change in changes if not change.is_new}
    card_holder_ids = {
        change.person.card: person_id
        for person_id, change in pending.items()
        if change.person.card is not None
    }
    for first_id in list(pending):
        batch: list[RowChange] = []
        person_id: str | None = first_id
        while person_id in pending:
            change = pending.pop(person_id)
            batch.append(change)
            new_card = change.rules.card
            person_id = None if new_card is None else card_holder_ids.get(new_card)
        if batch:
            yield batch
    yield from ([change] for change in changes if change.is_new)
