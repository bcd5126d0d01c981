"""Changes to enrolled people: enrollment, rules, renaming, erasure and anonymisation."""

from collections.abc import Mapping
from copy import copy
from datetime import datetime
from typing import Self

from rangegate.common.privileges import get_os_user
from rangegate.common.timestamps import format_timestamp, get_current_timestamp
from rangegate.gallery.access.rules import Rules
from rangegate.gallery.crypto.keys import MasterKey
from rangegate.gallery.errors import RefusedError
from rangegate.gallery.names import build_history_key, build_search_key
from rangegate.gallery.repositories.audit import AuditLog
from rangegate.gallery.repositories.clock import TrustedClock
from rangegate.gallery.repositories.database import SqlDatabase, encode_json_column
from rangegate.gallery.repositories.models import (
    Consent,
    ErasureKind,
    FormerName,
    Person,
    PersonChange,
    Tombstone,
    validate_consent_reference,
    validate_person_name,
)
from rangegate.gallery.repositories.people_lookup import PeopleLookup
from rangegate.gallery.repositories.row_authentication import IDENTITIES_TABLE, PEOPLE_TABLE
from rangegate.gallery.repositories.templates import IndexFeatures, TemplateRepository
from rangegate.gallery.repositories.tombstones import TombstoneIndex, build_tombstone

MAX_TEMPLATE_BYTES = 84 * 1024  # with its key, index features and audit record: under 96 KB

_CONCURRENT_UPDATE_MESSAGE = (
    "someone else changed or removed this person meanwhile; look, then try again"
)
_PERSONAL_COLUMNS = ("name", "search_key", "former_names", "enrolled", "views", "consent")


class PeopleRepository(PeopleLookup):
    """Each change is one transaction with the next revision number and an audit record."""

    def __init__(
        self, database: SqlDatabase, key: MasterKey, audit: AuditLog, clock: TrustedClock
    ) -> None:
        super().__init__(database, key)
        self.templates = TemplateRepository(database, key)
        self._audit, self._clock, self._operator = audit, clock, get_os_user()

    def with_operator(self, operator: str) -> Self:
        """Return a copy that attributes changes to `operator` instead of the process's user."""
        people = copy(self)
        people._operator = operator
        return people

    @property
    def initial_rules(self) -> Rules:
        return Rules()

    def check_checkpoints(self, checkpoints: str | None) -> None:
        """Reject unknown `checkpoints`. A standalone checkpoint has no list, so it accepts all."""

    def check_readable(self, person: Person, *, has_new_template: bool = False) -> None:
        """Refuse a new name or template of `person` that a door of the site could not read."""

    def check_template_readable(self, template: bytes) -> None:
        """Refuse a `template` whose format a door of the site could not read."""

    def check_anonymisable(self, subject: Person | Tombstone) -> None:
        """Refuse to anonymise `subject` if a door of the site would include a namesake."""

    def add_person(self, name: str, rules: Rules) -> Person:
        """Add a person who has not been scanned yet. Others may have the same `name`."""
        person = Person.create(name, Rules())
        with self._database.transaction():
            self._check_rules({person: rules})
            self.check_readable(person, has_new_template=True)
            now = self.compute_change_time()
            self.upsert_person(person._replace(rules=rules, enrolled=now, changed=now), b"", "add")
            return self.get_person(person.id)

    def save_enrollment(
        self,
        name: str,
        template: bytes,
        index_features: IndexFeatures,
        view_count: int,
        existing_person: Person | None,
        *,
        consent: str | None = None,
        rules: Rules | None = None,
    ) -> Person:
        """Store `template` for `existing_person`, or for a new person `name` if that is None.

        `existing_person` is the version that the caller last read. The stored consent reference and
        rules are retained unless `consent` or `rules` is set.
        """
        if len(template) > MAX_TEMPLATE_BYTES:
            raise RefusedError(
                f"the template is larger than {MAX_TEMPLATE_BYTES:,} bytes ({len(template):,})"
            )
        new_consent = Consent(
            time=get_current_timestamp(),
            by=self._operator,
            reference=validate_consent_reference(consent or "") or None,
        )
        with self._database.transaction():
            current = self.find_person(existing_person.id if existing_person else name)
            if _identify_template(current) != _identify_template(existing_person):
                raise RefusedError(_CONCURRENT_UPDATE_MESSAGE)
            person = current or Person.create(name, Rules())
            previous_consent, rules = person.consent, rules or person.rules
            self._check_rules({person: rules})
            self.check_readable(person, has_new_template=True)
            self.check_template_readable(template)
            changed = self.compute_change_time(person.changed)
            has_stored_reference = bool(previous_consent and previous_consent.reference)
            keeps_consent = has_stored_reference and not new_consent.reference
            updated = person._replace(
                rules=rules,
                enrolled=person.enrolled or changed,
                changed=changed,
                views=view_count,
                consent=previous_consent if keeps_consent else new_consent,
            )
            audit_kind = "update" if person.views else "enroll"
            change = self.upsert_person(updated, template, audit_kind, consent=new_consent)
            self.templates.cache_index_features({change: index_features})
            return self.get_person(person.id)

    def set_rules(self, changes: Mapping[Person, Rules]) -> None:
        """Apply `changes` atomically, so that people can swap cards.

        Each key is the version of the person that the caller last read.
        """
        changes = {person: rules for person, rules in changes.items() if rules != person.rules}
        with self._database.transaction():
            if any(self.find_by_id(person.id) != person for person in changes):
                raise RefusedError(_CONCURRENT_UPDATE_MESSAGE)
            self._check_rules(changes)
            for person in changes:
                self._update_row(person.row_id, {"card": None})
            for person, rules in changes.items():
                pairs = zip(Rules._fields, person.rules, rules, strict=True)
                diff = {field: {"from": old, "to": new} for field, old, new in pairs if old != new}
                changed = self.compute_change_time(person.changed)
                revision = self._record_change("rules", person, changed, **diff)
                self._write_person(person._replace(rules=rules, changed=changed), revision)

    def rename_person(self, reference: str, new_name: str) -> None:
        new_name = validate_person_name(new_name)
        with self._database.transaction():
            if (person := self.get_person(reference)).name == new_name:
                return
            changed = self.compute_change_time(person.changed)
            former_names = (*person.former_names, FormerName(person.name, changed))
            renamed = person._replace(name=new_name, changed=changed, former_names=former_names)
            self.check_readable(renamed)
            revision = self._record_change("rename", renamed, changed, former_name=person.name)
            self._write_person(renamed, revision)

    def overwrite_rules(self, person: Person, rules: Rules) -> None:
        """Complete a recorded change whose card or staff number had to be freed first."""
        self._write_person(person._replace(rules=rules), person.revision)

    def disable_person(self, reference: str) -> None:
        """Disable `reference`, keeping the other rules. Do nothing if it is not enrolled."""
        with self._database.transaction():
            if person := self.find_person(reference):
                self.set_rules({person: person.rules._replace(enabled=False)})

    def remove_person(self, reference: str, kind: ErasureKind = "removed") -> int:
        """Erase a person, and return the number of recordings that were erased too."""
        with self._database.transaction():
            person = self.get_person(reference)
            return self.erase_person(person, self.compute_change_time(person.changed), kind)

    def purge_expired(self, now: datetime, limit: int) -> int:
        """Erase up to `limit` people whose retention date has passed, and return the count."""
        expired_query = ("AND retain_until < ? LIMIT ?", format_timestamp(now), limit)
        if not self._select_people(*expired_query):  # the usual case takes no lock
            return 0
        with self._database.transaction():
            people = self._select_people(*expired_query)
            for person in people:
                # The erasure follows from this version's rules, so later versions supersede it.
                changed = _add_millisecond(person.changed)
                self.erase_person(person, changed, retention_ended=person.rules.retain_until)
        return len(people)

    def purge_history_keys(self, before: str) -> None:
        """Drop the search words of people erased `before`, whose audit records have expired."""
        condition = "WHERE name IS NULL AND history_key IS NOT NULL AND removed < ?"
        if self._database.run(f"SELECT 1 FROM people {condition} LIMIT 1", before):
            self._database.run(f"UPDATE people SET history_key = NULL {condition}", before)

    def upsert_person(
        self, person: Person, template: bytes, audit_kind: str, **detail: object
    ) -> PersonChange:
        """Store `person` as given with `template`, replacing any version with the same id."""
        with self._database.transaction():
            detail |= {"enrolled": person.enrolled, **person.rules._asdict()}
            revision = self._record_change(audit_kind, person, person.changed, **detail)
            [(row_id,)] = self._database.run(
                "INSERT INTO people (person_id, name, revision, template_revision)"
                " VALUES (?, ?, ?, ?) ON CONFLICT (person_id) WHERE name IS NOT NULL"
                " DO UPDATE SET template_revision = excluded.revision RETURNING id",
                person.id,
                person.name,
                revision,
                revision,
            )
            self.templates.write_template(row_id, template)
            self._write_person(person._replace(row_id=row_id), revision)
        return PersonChange(row_id, revision, has_template=bool(person.views))

    def erase_person(
        self,
        person: Person,
        changed: str,
        kind: ErasureKind = "removed",
        retention_ended: str | None = None,
        **detail: object,
    ) -> int:
        """Replace `person` with a tombstone, and return the number of recordings erased."""
        if retention_ended:
            detail["retain_until"] = retention_ended
        revision = self._record_change("remove", person, changed, **detail)
        tombstone = build_tombstone(self._key, person, changed)
        tombstone = tombstone._replace(kind=kind, retention_ended=retention_ended)
        self.templates.erase_template(person.row_id)
        self._write_tombstone(person.row_id, tombstone, revision)
        return 0

    def upsert_tombstone(self, tombstone: Tombstone, audit_kind: str) -> None:
        """Store the `tombstone` of a person who is not enrolled here, replacing any other."""
        with self._database.transaction():
            revision = self._record_change(audit_kind, None, tombstone.changed)
            [(row_id,)] = self._database.run(
                "SELECT max(id) FROM people WHERE person_id = ?", tombstone.id
            )
            self._write_tombstone(
                row_id or self.insert_tombstone_row(revision), tombstone, revision
            )

    def insert_tombstone_row(self, revision: int) -> int:
        """Insert an empty tombstone, and return its row id."""
        [(row_id,)] = self._database.run(
            "INSERT INTO people (revision, removed, enabled) VALUES (?, ?, 0) RETURNING id",
            revision,
            get_current_timestamp(),
        )
        return int(row_id)

    def anonymise_erased(self, tombstone: Tombstone) -> None:
        """Anonymise the audit records of a person who has already been erased."""
        changed = self.compute_change_time(tombstone.changed)
        # Without `retention_ended` the erasure is final, even if a wrong clock caused it.
        anonymised = tombstone._replace(kind="anonymised", changed=changed, retention_ended=None)
        self.upsert_tombstone(anonymised, "anonymise")

    def anonymise_records(self, person_id: str) -> None:
        """Remove the person's name, id and card from every audit record in this database."""
        self._database.run("UPDATE people SET history_key = NULL WHERE person_id = ?", person_id)
        self._audit.anonymise_person(person_id)

    def replace_person_id(self, old_id: str, new_id: str) -> None:
        """Attribute the records of `old_id` to `new_id`, which another copy gave that person."""
        self._audit.replace_person_id(old_id, new_id)

    def build_tombstone_index(self) -> TombstoneIndex:
        return TombstoneIndex(self.list_tombstones(), self._key)

    def compute_change_time(self, previous: str = "") -> str:
        """Return the current time, or a time just after `previous` if the clock is behind it."""
        now = format_timestamp(self._clock.read_time().time)
        return now if now > previous else _add_millisecond(previous)

    def _check_rules(self, changes: Mapping[Person, Rules]) -> None:
        for person, rules in changes.items():
            if rules.checkpoints != person.rules.checkpoints:
                self.check_checkpoints(rules.checkpoints)
            staff_number = rules.staff_number
            if (
                staff_number
                and staff_number != person.rules.staff_number
                and (holder := self.find_by_staff_number(staff_number))
            ):
                raise RefusedError(
                    f"staff number {staff_number} belongs to {holder.label}; clear it first"
                )
        cards = [rules.card for rules in changes.values() if rules.card is not None]
        if len(set(cards)) < len(cards):
            raise RefusedError("two people cannot have the same card")
        for card in cards:
            if (holder := self.find_by_card(card)) and holder not in changes:
                raise RefusedError(f"card {card} belongs to {holder.label}; clear it first")

    def _record_change(
        self, kind: str, person: Person | None, changed: str, **detail: object
    ) -> int:
        """Append an audit record, and return the revision that the change takes."""
        revision = self._database.allocate_revision()
        detail = {"revision": revision, "changed": changed, "by": self._operator} | detail
        self._audit.record_change(kind, person, **detail)
        return revision

    def _write_person(self, person: Person, revision: int) -> None:
        """Write `person` at `revision`. A tampered row gets no MAC until an operator enables it."""
        columns = _encode_rules(person.rules) | {
            "revision": revision,
            "changed": person.changed,
            "name": person.name,
            "search_key": build_search_key(person.name),
            "history_key": build_history_key(person.names),
            "former_names": encode_json_column(person.former_names),
            "enrolled": person.enrolled,
            "views": person.views,
            "consent": encode_json_column(person.consent),
            "ending": None,
        }
        identity = person.row_id, person.id, None
        signed_values = [person.row_id, *(columns[column] for column in PEOPLE_TABLE.columns[1:])]
        is_trusted = person.rules.enabled or not person.is_tampered
        columns["identity_mac"] = IDENTITIES_TABLE.compute_mac(self._key, identity)
        columns["mac"] = PEOPLE_TABLE.compute_mac(self._key, signed_values) if is_trusted else None
        self._update_row(person.row_id, columns)

    def _write_tombstone(self, row_id: int, tombstone: Tombstone, revision: int) -> None:
        identity = row_id, tombstone.id, tombstone.kind
        columns = _encode_rules(Rules(enabled=False)) | {
            **dict.fromkeys((*_PERSONAL_COLUMNS, "mac")),
            "revision": revision,
            "removed": get_current_timestamp(),
            "person_id": tombstone.id,
            "changed": tombstone.changed,
            "ending": tombstone.kind,
            "name_digest": tombstone.name_digest,
            "digests": encode_json_column(tombstone.digests),
            "history_key": tombstone.history_key,
            "retention_ended": tombstone.retention_ended,
            "identity_mac": IDENTITIES_TABLE.compute_mac(self._key, identity),
        }
        self._update_row(row_id, columns)
        if tombstone.kind == "anonymised":
            self.anonymise_records(tombstone.id)

    def _update_row(self, row_id: int, columns: Mapping[str, object]) -> None:
        assignments = ", ".join(f'"{column}" = ?' for column in columns)
        self._database.run(
            f"UPDATE people SET {assignments} WHERE id = ?", *columns.values(), row_id
        )


def _identify_template(person: Person | None) -> tuple[str, int] | None:
    return (person.id, person.template_revision) if person else None


def _encode_rules(rules: Rules) -> dict[str, object]:
    return rules._asdict() | {"enabled": int(rules.enabled)}


def _add_millisecond(time: str) -> str:
    return format_timestamp(datetime.fromisoformat(time), 0.001)
