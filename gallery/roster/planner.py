"""Computes the changes and errors of a roster import, without modifying the gallery."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache
from typing import NamedTuple

from rangegate.common.errors import ErrorCode, Fault
from rangegate.gallery.access.rule_parser import DateOrder, apply_rule_changes, format_rules
from rangegate.gallery.access.rules import Rules, list_widened_rules
from rangegate.gallery.errors import RefusedError, ValidationError
from rangegate.gallery.names import normalize_name
from rangegate.gallery.repositories.groups import Group, resolve_group_rules
from rangegate.gallery.repositories.models import Person
from rangegate.gallery.repositories.people import PeopleRepository
from rangegate.gallery.roster.csv_file import IDENTIFYING_COLUMNS, Roster, RosterRow
from rangegate.gallery.roster.matching import RowMatch, RowMatcher

NEW_PERSON = "new"  # in `ImportOptions.matches`


@dataclass(frozen=True)
class ImportOptions:
    dates: DateOrder | None = None
    add: bool = False  # a row that has no match adds a person without a template
    enable: bool = False  # a row that says `yes` under `enabled` may lift a suspension
    skipped_rows: Collection[int] = ()
    # By row number, the id of the person whom the operator confirmed, or NEW_PERSON.
    matches: Mapping[int, str] = field(default_factory=dict)


class RowError(NamedTuple):
    row_number: int
    message: str  # why the row is rejected
    candidates: Sequence[Person] | None = None  # not None if confirming a match resolves it
    faults: Sequence[Fault] = ()  # the parts of `message`, if they have specific codes

    def list_faults(self) -> list[Fault]:
        """Return the faults whose messages, joined by "; ", are `message`."""
        return list(self.faults) or [Fault(ErrorCode.INVALID_ROW, self.message)]


class RowChange(NamedTuple):
    row_number: int
    person: Person  # before the change
    rules: Rules
    name_in_file: str | None = None  # if it is not the person's name

    @property
    def is_new(self) -> bool:
        return self.person.row_id == 0

    @property
    def differences(self) -> dict[str, tuple[object, object]]:
        """Each rule's old and new value."""
        old, new = format_rules(self.person.rules), format_rules(self.rules)
        return {rule: (old[rule], new[rule]) for rule in new if old[rule] != new[rule]}

    @property
    def widened_rules(self) -> list[str]:
        """The rules that give an existing person more access. A new person has no template."""
        return [] if self.is_new else list_widened_rules(self.person.rules, self.rules)


@dataclass
class ImportPlan:
    known_ids: Collection[str]  # of all people enrolled at planning time
    changes: list[RowChange] = field(default_factory=list)
    disable_only_changes: list[RowChange] = field(default_factory=list)  # from rejected rows
    unchanged_count: int = 0
    row_errors: list[RowError] = field(default_factory=list)
    unknown_leavers: list[str] = field(default_factory=list)  # never enrolled, or already erased
    kept_disabled: list[Person] = field(default_factory=list)  # `ImportOptions.enable` is off
    summary_rows: list[int] = field(default_factory=list)  # totals and footers, which are skipped

    @property
    def error_messages(self) -> list[str]:
        return format_row_errors(self.row_errors)

    @property
    def preview(self) -> list[RowChange]:
        return sorted(
            [*self.changes, *self.disable_only_changes], key=lambda change: change.row_number
        )


class _InvalidRowError(RefusedError):
    code = ErrorCode.INVALID_ROW

    def __init__(
        self, faults: str | Sequence[Fault], candidates: Sequence[Person] | None = None
    ) -> None:
        self.faults = [Fault(self.code, faults)] if isinstance(faults, str) else list(faults)
        super().__init__(_join_faults(self.faults))
        self.candidates = candidates


def _join_faults(faults: Sequence[Fault]) -> str:
    return "; ".join(fault.message for fault in faults)


class ImportPlanner:
    """Plans one import. Dates without an offset are read in the zone `zone_name`."""

    def __init__(
        self,
        people: PeopleRepository,
        groups: dict[str, Group],
        now: datetime,
        zone_name: str | None,
        options: ImportOptions,
    ) -> None:
        self._groups, self._now, self._zone_name, self._options = groups, now, zone_name, options
        self._initial_rules = people.initial_rules
        self._check_checkpoints = cache(people.check_checkpoints)
        self._matcher = RowMatcher(people)
        self._plan = ImportPlan(known_ids=self._matcher.people_by_id.keys())
        self._requested_changes: dict[str, RowChange] = {}  # by person id
        self._new_people: dict[object, Person] = {}  # so that a repeated row adds one person

    def build_plan(self, roster: Roster) -> ImportPlan:
        plan, options = self._plan, self._options
        row_numbers = {row.number for row in roster.rows}
        if unknown_rows := {*options.skipped_rows, *options.matches} - row_numbers:
            raise ValidationError(f"the file has no row {min(unknown_rows)} to skip or match")
        rows = self._match_rows(roster.rows)
        self._collect_changes(rows)
        leavers = {
            row.number: [match.person] if match.person else match.disable_candidates
            for row, match in rows
            if row.is_disable_request
        }
        self._drop_changes_that_keep_leavers(leavers)
        self._drop_card_conflicts()
        self._disable_leavers_of_refused_rows(leavers)
        plan.changes = [
            change
            for change in self._requested_changes.values()
            if change.is_new or change.rules != change.person.rules
        ]
        plan.unchanged_count = (
            len(self._requested_changes) - len(plan.changes) + len(plan.unknown_leavers)
        )
        plan.row_errors += [RowError(*header_error) for header_error in roster.header_errors]
        return plan

    def _match_rows(self, rows: list[RosterRow]) -> list[tuple[RosterRow, RowMatch]]:
        """Return the rows that are to be applied, each with its match."""
        matched_rows = []
        skipped_rows = set(self._options.skipped_rows)
        for row in (row for row in rows if row.number not in skipped_rows):
            if (confirmed := self._options.matches.get(row.number)) is not None:
                matched_rows.append((row, self._resolve_confirmed_match(row, confirmed)))
            elif self._matcher.is_summary_row(row):
                self._plan.summary_rows.append(row.number)
            elif (match := self._matcher.match_row(row)) == RowMatch() and (
                self._options.add and row.is_disable_request and not row.layout_error
            ):
                self._plan.unknown_leavers.append(row.name or row.staff_number or "")
            else:
                matched_rows.append((row, match))
        return matched_rows

    def _resolve_confirmed_match(self, row: RosterRow, confirmed: str) -> RowMatch:
        confirmed = confirmed.strip().lower()
        if confirmed == NEW_PERSON:
            return RowMatch()
        if (person := self._matcher.people_by_id.get(confirmed)) is None:
            raise ValidationError(
                f"the match for row {row.number} must be '{NEW_PERSON}' or the id of an enrolled"
                f" person, not '{confirmed[:80]}'"
            )
        return RowMatch(person)

    def _collect_changes(self, rows: list[tuple[RosterRow, RowMatch]]) -> None:
        """Collect the changes of `rows`. Drop conflicting rows, since either could be wrong."""
        conflicts: dict[str, str] = {}  # messages, by person id
        claimants: dict[tuple[str, object], Person] = {}  # by a unique rule and its value
        for row, match in rows:
            try:
                change = self._interpret_row(row, match)
            except _InvalidRowError as error:
                self._plan.row_errors.append(
                    RowError(row.number, str(error), error.candidates, error.faults)
                )
                continue
            person = change.person
            first_change = self._requested_changes.setdefault(person.id, change)
            if first_change.rules != change.rules:
                conflicts[person.id] = f"{person.name} has other rules in row {row.number}"
                message = f"{person.name} has other rules in row {first_change.row_number}"
                candidates = [] if change.is_new else [person]
                self._plan.row_errors.append(RowError(row.number, message, candidates))
                continue
            for rule in "card", "staff_number":
                if (value := getattr(change.rules, rule)) is None:
                    continue
                if (other := claimants.setdefault((rule, value), person)) != person:
                    for claimant, competitor in (person, other), (other, person):
                        if getattr(claimant.rules, rule) != value:
                            conflicts[claimant.id] = (
                                f"{rule} {value} is also given to {competitor.name}"
                            )
        for person_id, message in conflicts.items():
            self._drop_change(person_id, message)

    def _drop_changes_that_keep_leavers(self, leavers: Mapping[int, Sequence[Person]]) -> None:
        for row_number in sorted({row_error.row_number for row_error in self._plan.row_errors}):
            for person in leavers.get(row_number, ()):
                if (
                    person.id in self._requested_changes
                    and self._requested_changes[person.id].rules.enabled
                ):
                    self._drop_change(person.id, f"row {row_number} disables them")

    def _drop_card_conflicts(self) -> None:
        """Drop each change whose new card keeps its current holder, transitively."""
        changes_by_new_card = {
            change.rules.card: change
            for change in self._requested_changes.values()
            if change.rules.card != change.person.card
        }
        people = self._matcher.people_by_id.values()
        holders = [person for person in people if person.id not in self._requested_changes]
        while holders:
            holder = holders.pop()
            if holder.card is not None and (
                conflicting_change := changes_by_new_card.pop(holder.card, None)
            ):
                message = f"card {holder.card} belongs to {holder.label}; clear it first"
                self._drop_change(conflicting_change.person.id, message)
                holders.append(conflicting_change.person)

    def _disable_leavers_of_refused_rows(self, leavers: Mapping[int, Sequence[Person]]) -> None:
        disabled: dict[str, RowChange] = {}
        for index, row_error in enumerate(self._plan.row_errors):
            faults = row_error.list_faults()
            for person in leavers.get(row_error.row_number, ()):
                cause = f"{person.name} is disabled all the same"
                faults.append(Fault(ErrorCode.LEAVER_DISABLED, cause))
                if person.rules.enabled and person.id not in self._requested_changes:
                    rules = person.rules._replace(enabled=False)
                    disabled.setdefault(person.id, RowChange(row_error.row_number, person, rules))
            self._plan.row_errors[index] = row_error._replace(
                message=_join_faults(faults), faults=faults
            )
        self._plan.disable_only_changes = list(disabled.values())

    def _drop_change(self, person_id: str, message: str) -> None:
        self._plan.row_errors.append(
            RowError(self._requested_changes.pop(person_id).row_number, message)
        )

    def _interpret_row(self, row: RosterRow, match: RowMatch) -> RowChange:
        """Return the change that `row` requests, or raise an error that names each fault."""
        if row.layout_error:
            raise _InvalidRowError(row.layout_error)
        rule_cells = {
            column: cell for column, cell in row.cells.items() if column not in IDENTIFYING_COLUMNS
        }
        faults, person, candidates = list[Fault](), None, None
        if leaver_cell := rule_cells.pop("leaver", None):
            cause = f"leaver '{leaver_cell[:80]}' must be yes or no"
            faults.append(Fault(ErrorCode.BAD_VALUE, cause))
        try:
            person = self._select_person(row, match)
        except _InvalidRowError as error:
            faults += error.faults
            candidates = error.candidates
        if person and person.is_tampered:  # or `enabled` would sign the row again without review
            cause = f"{person.name} was altered in the database; check their rules first"
            faults.append(Fault(ErrorCode.INVALID_ROW, cause))
        if person and (holder := self._matcher.find_by_staff_number(row.staff_number)):
            if holder == person:
                del rule_cells["staff_number"]  # it keeps its leading zeros
            else:
                cause = f"staff number {row.staff_number} belongs to {holder.label}"
                faults.append(Fault(ErrorCode.INVALID_ROW, cause))
        current_rules = person.rules if person else self._initial_rules
        try:
            rules = apply_rule_changes(
                current_rules, rule_cells, self._now, self._options.dates, self._zone_name
            )
            rules = resolve_group_rules(current_rules, rules, self._groups)
            if rules.checkpoints != current_rules.checkpoints:
                self._check_checkpoints(rules.checkpoints)
        except RefusedError as error:
            if error.code == ErrorCode.AMBIGUOUS_DATE:
                advice = ", or give --dates dmy or --dates mdy"
                faults.append(Fault(ErrorCode.DATE_ORDER_REQUIRED, error.cause, advice))
            else:
                faults.append(error.fault)
        if faults or person is None:
            raise _InvalidRowError(faults, candidates)
        if rules.enabled and not current_rules.enabled and not self._options.enable:
            self._plan.kept_disabled.append(person)
            rules = rules._replace(enabled=False)
        has_other_name = normalize_name(row.name).casefold() not in ("", person.name.casefold())
        return RowChange(row.number, person, rules, row.name if has_other_name else None)

    def _select_person(self, row: RosterRow, match: RowMatch) -> Person:
        """Return the matched person, or a new one if `row` may add them."""
        if match.confirmation_reason:
            raise _InvalidRowError(match.confirmation_reason, match.candidates)
        if match.person:
            return match.person
        is_confirmed = row.number in self._options.matches
        if not is_confirmed:
            self._check_can_add(row)
        deduplication_key = row.number if is_confirmed else (row.staff_number, row.name.casefold())
        try:
            return self._new_people.setdefault(
                deduplication_key, Person.create(row.name, self._initial_rules)
            )
        except ValidationError as error:
            raise _InvalidRowError(str(error)) from error

    def _check_can_add(self, row: RosterRow) -> None:
        name, staff_number = row.name, row.staff_number
        if not name:
            prefix = f"nobody has staff number {staff_number}, and " if staff_number else ""
            raise _InvalidRowError(f"{prefix}the person is empty; fill it in, or delete the row")
        is_numeric = re.fullmatch(r"[\d.,]+(E\+?\d+)?", name, re.IGNORECASE)
        if is_numeric and not (self._options.add and name.isdecimal()):
            raise _InvalidRowError(
                f"'{name}' is not enrolled; if the spreadsheet rounded it or dropped its leading"
                " zeros, format the column as text and retype it"
            )
        if not self._options.add:
            subject = f"'{name[:300]}'" + (
                f" with staff number {staff_number}" if staff_number else ""
            )
            cause, advice = f"{subject} is not enrolled", "; to add them, give --add"
            raise _InvalidRowError([Fault(ErrorCode.NOT_ENROLLED, cause, advice)])
        if tombstone := self._matcher.find_erased(row):
            raise _InvalidRowError(
                f"'{name}' matches {tombstone.id}, who was erased, and is not added again", []
            )


def format_row_errors(row_errors: Sequence[RowError]) -> list[str]:
    ordered = sorted(row_errors, key=lambda row_error: (row_error.row_number, row_error.message))
    return [f"row {row_error.row_number}: {row_error.message}" for row_error in ordered]
