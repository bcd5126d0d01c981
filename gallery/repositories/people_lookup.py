"""Queries for enrolled people, and for the tombstones of erased ones."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import msgspec

from rangegate.gallery.access.rule_parser import MAX_CARD
from rangegate.gallery.access.rules import Rules
from rangegate.gallery.crypto.keys import MasterKey
from rangegate.gallery.errors import AmbiguousNameError, NotFoundError
from rangegate.gallery.names import build_history_key, list_name_spellings, parse_search_terms
from rangegate.gallery.person_ids import parse_person_id
from rangegate.gallery.repositories.database import SqlDatabase, quote_columns
from rangegate.gallery.repositories.models import (
    Consent,
    ErasedDigests,
    FormerName,
    Person,
    PersonChange,
    Tombstone,
)
from rangegate.gallery.repositories.row_authentication import IDENTITIES_TABLE, PEOPLE_TABLE

PeopleFilter = Literal["all", "unscanned", "disabled", "visitors"]

MAX_LISTED_CANDIDATES = 20

_FILTER_CONDITIONS: dict[PeopleFilter, str] = {
    "all": "",
    "unscanned": "AND views = 0",
    "disabled": "AND enabled = 0",
    "visitors": "AND valid_until IS NOT NULL",
}
_SELECT_PEOPLE = f"""
    SELECT person_id, identity_mac, revision, template_revision, enrolled, consent, former_names,
        mac, {quote_columns(PEOPLE_TABLE.columns)}
    FROM people WHERE name IS NOT NULL
"""
# A person who was erased under a wrong clock and then restored has a tombstone and a newer row.
_SELECT_TOMBSTONES = """
    SELECT id, identity_mac, person_id, changed, ending, name_digest, digests, history_key,
        retention_ended
    FROM people AS erased WHERE name IS NULL AND person_id IS NOT NULL AND NOT EXISTS
        (SELECT 1 FROM people WHERE person_id = erased.person_id AND id > erased.id)
"""


class SearchPage(NamedTuple):
    people: list[Person]  # one page of the matches
    total: int


class PeopleLookup:
    """A `reference` is a person's id or name, as an operator types it."""

    def __init__(self, database: SqlDatabase, key: MasterKey) -> None:
        self._database, self._key = database, key

    def list_people(self) -> list[Person]:
        return self._select_people("ORDER BY name, enrolled, person_id")

    def list_page(self, count: int, after: int = 0) -> list[Person]:
        return self._select_people("AND id > ? ORDER BY id LIMIT ?", after, count)

    def find_by_id(self, person_id: str) -> Person | None:
        return next(iter(self._select_people("AND person_id = ?", person_id)), None)

    def find_by_row_id(self, row_id: int) -> Person | None:
        return next(iter(self._select_people("AND id = ?", row_id)), None)

    def find_by_card(self, card: int) -> Person | None:
        return next(iter(self._select_people("AND card = ?", card)), None)

    def find_by_staff_number(self, number: str) -> Person | None:
        return next(iter(self._select_people("AND staff_number = ?", number)), None)

    def list_by_name(self, name: str) -> list[Person]:
        for spelling in list_name_spellings(name):
            if people := self._select_people("AND name = ? ORDER BY enrolled, id", spelling):
                return people
        return []

    def describe_person(self, person: Person) -> str:
        """Return the name of `person`, with the id if the name is not unique."""
        rows = self._database.run("SELECT 1 FROM people WHERE name = ? LIMIT 2", person.name)
        return person.label if len(rows) > 1 else person.name

    def list_group_members(self, group: str) -> list[Person]:
        return self._select_people('AND "group" = ?', group)

    def find_person(self, reference: str) -> Person | None:
        """Return the enrolled person, if any. Raises AmbiguousNameError for a shared name."""
        if (person_id := parse_person_id(reference)) and (person := self.find_by_id(person_id)):
            return person
        return _select_only_candidate(reference, self.list_by_name(reference))

    def get_person(self, reference: str) -> Person:
        """Like `find_person`, but raise NotFoundError instead of returning None."""
        if (person := self.find_person(reference)) is None:
            raise NotFoundError(f"{reference} is not enrolled")
        return person

    def find_audit_subject(self, reference: str) -> Person | Tombstone | None:
        """Like `find_person`. If there is no match, try erased people and former names."""
        if person := self.find_person(reference):
            return person
        if person_id := parse_person_id(reference):
            return self.find_tombstone(person_id)
        return _select_only_candidate(reference, self.list_past_holders(reference))

    def list_past_holders(self, name: str) -> list[Person | Tombstone]:
        """Return all enrolled or erased people who have had `name`, ignoring case and accents."""
        spellings, history_key = list_name_spellings(name), build_history_key([name])
        rows = self._database.run(
            "SELECT person_id FROM people WHERE history_key LIKE ?"
            " UNION SELECT person_id FROM people WHERE name_digest IN (?, ?) ORDER BY 1",
            f"%{history_key}%" if history_key else None,
            self._key.digest_name(spellings[0]),
            self._key.digest_name(spellings[-1]),
        )
        holders = (
            self.find_by_id(person_id) or self.find_tombstone(person_id)
            for (person_id,) in rows
            if person_id
        )
        return [holder for holder in holders if holder]

    def find_tombstone(self, person_id: str) -> Tombstone | None:
        return next(iter(self._select_tombstones("AND person_id = ?", person_id)), None)

    def list_tombstones(self) -> list[Tombstone]:
        return self._select_tombstones("ORDER BY id")

    def list_anonymised_ids(self, after_revision: int = 0) -> list[str]:
        """Return the ids of the people who were anonymised after `after_revision`."""
        tombstones = self._select_tombstones(
            "AND revision > ? AND ending = 'anonymised'", after_revision
        )
        return [tombstone.id for tombstone in tombstones if tombstone.kind == "anonymised"]

    def has_date_between(self, start: str, end: str) -> bool:
        """Return whether any `valid_from` or `retain_until` lies between `start` and `end`."""
        condition = "valid_from BETWEEN ? AND ? OR retain_until BETWEEN ? AND ?"
        return bool(
            self._database.run(
                f"SELECT 1 FROM people WHERE {condition} LIMIT 1", start, end, start, end
            )
        )

    def search(
        self,
        text: str = "",
        subset: PeopleFilter = "all",
        group: str | None = None,
        offset: int = 0,
        limit: int = 50,
    ) -> SearchPage:
        """Return a page of people whose name prefixes, id, staff number or card match `text`."""
        where, values = build_search_condition("search_key", text)
        if identifier := text.strip():
            is_card = (
                identifier.isdecimal() and len(identifier) < 20 and int(identifier) <= MAX_CARD
            )
            card = int(identifier) if is_card else -1
            # Unlike OR, a UNION lets each condition use its own index.
            conditions = where, "staff_number = ?", "card = ?", "person_id = ?"
            subquery = " UNION ALL ".join(
                f"SELECT id FROM people WHERE {condition}" for condition in conditions
            )
            where, values = f"id IN ({subquery})", [*values, identifier, card, identifier.lower()]
        where = f"{where} {_FILTER_CONDITIONS[subset]}"
        if group is not None:
            where, values = f'{where} AND "group" = ?', [*values, group]
        with self._database.snapshot():
            [(total_count,)] = self._database.run(
                f"SELECT count(*) FROM people WHERE name IS NOT NULL AND {where}", *values
            )
            page_condition = f"AND {where} ORDER BY search_key, name, id LIMIT ? OFFSET ?"
            return SearchPage(
                self._select_people(page_condition, *values, limit, offset) if total_count else [],
                total_count,
            )

    def list_changes(self, since: int, limit: int = 2**31) -> list[PersonChange]:
        """Return each person's latest change after the revision `since`, oldest first."""
        rows = self._database.run(
            "SELECT id, revision, views FROM people WHERE revision > ? ORDER BY revision LIMIT ?",
            since,
            limit,
        )
        return [
            PersonChange(row_id, revision, has_template=bool(views), is_erased=views is None)
            for row_id, revision, views in rows
        ]

    def _select_people(self, condition: str, *values: object) -> list[Person]:
        rows = self._database.run(_SELECT_PEOPLE + condition, *values)
        return [self._parse_person(row) for row in rows]

    def _parse_person(self, row: Sequence[Any]) -> Person:
        """Convert `row` to a Person, who is disabled if the row fails MAC verification."""
        person_id, identity_mac, revision, template_revision, enrolled, consent, *rest = row
        former_names, mac, *signed_values = rest
        row_id, name, changed, views, enabled, *limits = signed_values
        identity = row_id, person_id, None
        is_row_authentic = PEOPLE_TABLE.verify_mac(self._key, signed_values, mac)
        is_authentic = is_row_authentic and IDENTITIES_TABLE.verify_mac(
            self._key, identity, identity_mac
        )
        return Person(
            id=person_id,
            name=name,
            rules=Rules(bool(enabled) and is_authentic, *limits),
            row_id=row_id,
            revision=revision,
            template_revision=template_revision,
            enrolled=enrolled,
            changed=changed,
            views=views,
            consent=_decode_column(consent, Consent),
            former_names=_decode_column(former_names, tuple[FormerName, ...]) or (),
            is_tampered=not is_authentic,
        )

    def _select_tombstones(self, condition: str, *values: object) -> list[Tombstone]:
        rows = self._database.run(_SELECT_TOMBSTONES + condition, *values)
        return [self._parse_tombstone(row) for row in rows]

    def _parse_tombstone(self, row: Sequence[Any]) -> Tombstone:
        """`anonymised` needs a valid MAC, or a database writer could have history erased."""
        row_id, identity_mac, person_id, changed, kind, *rest = row
        name_digest, digests, history_key, retention_ended = rest
        is_anonymised = kind == "anonymised" and IDENTITIES_TABLE.verify_mac(
            self._key, (row_id, person_id, kind), identity_mac
        )
        return Tombstone(
            id=person_id,
            changed=changed,
            kind="anonymised" if is_anonymised else "removed",
            name_digest=name_digest,
            digests=_decode_column(digests, ErasedDigests) or ErasedDigests(),
            history_key=history_key,
            retention_ended=retention_ended,
        )


def build_search_condition(column: str, text: str) -> tuple[str, list[object]]:
    """Return SQL and its parameters that match the search key in `column` against `text`."""
    patterns: list[object] = [f"%{term}%" for term in parse_search_terms(text)]
    return " AND ".join([f"{column} LIKE ?"] * len(patterns)) or "TRUE", patterns


def describe_candidates(candidates: Sequence[Person | Tombstone]) -> str:
    """Return the ids of `candidates`, each with the details that tell it from the others."""
    descriptions = []
    for candidate in candidates[:MAX_LISTED_CANDIDATES]:
        if isinstance(candidate, Tombstone):
            erased_on = (candidate.retention_ended or candidate.changed)[:16]
            descriptions.append(f"{candidate.id} ({candidate.kind} {erased_on}Z)")
            continue
        details = [candidate.name, f"added {candidate.enrolled[:16]}Z"]
        if candidate.rules.staff_number:
            details.append(f"staff number {candidate.rules.staff_number}")
        descriptions.append(f"{candidate.id} ({', '.join(details)})")
    omitted_count = len(candidates) - len(descriptions)
    return ", ".join(descriptions) + (f" and {omitted_count:,} more" if omitted_count else "")


def _select_only_candidate[Candidate: Person | Tombstone](
    name: str, candidates: Sequence[Candidate]
) -> Candidate | None:
    if len(candidates) > 1:
        raise AmbiguousNameError(
            f"{len(candidates)} people match the name {name}; specify one of these ids instead:"
            f" {describe_candidates(candidates)}"
        )
    return next(iter(candidates), None)


def _decode_column[Value](text: str | None, value_type: type[Value]) -> Value | None:
    if text:
        with suppress(msgspec.DecodeError):  # one corrupt row must not hide the others
            return msgspec.json.decode(text, type=value_type)
    return None
