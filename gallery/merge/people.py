"""Merging of one copy of a gallery into another: a backup into a store, or a door into its server.

An erasure is final. Otherwise a person's later version wins. If it was made without knowledge of
the earlier one and widens access, the person is disabled until an operator has reviewed them.
"""

from dataclasses import dataclass, field
from typing import Protocol

from rangegate.common.privileges import get_os_user
from rangegate.common.timestamps import format_timestamp
from rangegate.gallery.access.rule_parser import format_rule_summary
from rangegate.gallery.access.rules import list_widened_rules
from rangegate.gallery.crypto.keys import MasterKey
from rangegate.gallery.merge.id_matching import load_entries, match_migrated_ids
from rangegate.gallery.repositories.audit import AuditLog
from rangegate.gallery.repositories.clock import TrustedClock
from rangegate.gallery.repositories.database import SqlDatabase
from rangegate.gallery.repositories.groups import GroupRepository
from rangegate.gallery.repositories.history import parse_detail
from rangegate.gallery.repositories.models import Person, Tombstone
from rangegate.gallery.repositories.people import PeopleRepository
from rangegate.gallery.repositories.tombstones import (
    TombstoneIndex,
    build_tombstone,
    combine_tombstones,
)

# Audit records of a version that came from another copy, together with its whole ancestry.
_IMPORTED_VERSION_KINDS = ("move", "recover", "restore_person")
_REVIEW_INSTRUCTION = "check their rules, then run `rules --enable`"


class GalleryCopy(Protocol):
    @property
    def database(self) -> SqlDatabase: ...
    @property
    def key(self) -> MasterKey: ...
    @property
    def clock(self) -> TrustedClock: ...
    @property
    def audit(self) -> AuditLog: ...
    @property
    def people(self) -> PeopleRepository: ...


@dataclass
class MergeResult:
    notes: list[str] = field(default_factory=list)  # messages for the operator
    imported_people: list[Person] = field(default_factory=list)  # copied without a note
    newer_in_target: list[Person] = field(default_factory=list)
    id_aliases: dict[str, str] = field(default_factory=dict)  # from `match_migrated_ids`


def merge_people(source: GalleryCopy, target: GalleryCopy, *, from_door: bool) -> MergeResult:
    """Merge the people of `source` into `target`, inside a transaction on `target`.

    `from_door` says that `source` is a door's copy, whose audit log has no record of edits.
    """
    return _PeopleMerge(source, target, from_door=from_door).merge()


class _PeopleMerge:
    def __init__(self, source: GalleryCopy, target: GalleryCopy, *, from_door: bool) -> None:
        self._source = source
        self._target = target
        self._from_door = from_door
        self._audit_kind = "recover" if from_door else "restore_person"
        self._now = format_timestamp(target.clock.read_time().lower_bound)
        self._groups = open_groups(target)
        self._result = MergeResult()
        self._people_with_new_names: list[Person] = []
        self._stored_people: list[Person] = []  # card and staff number not yet assigned

    def merge(self) -> MergeResult:
        source_entries = load_entries(self._source.people)
        target_entries = load_entries(self._target.people)
        keys = self._source.key, self._target.key
        aliases = self._result.id_aliases = match_migrated_ids(source_entries, target_entries, keys)
        for source_id, target_id in aliases.items():
            self._target.people.replace_person_id(source_id, target_id)
        source_entries = {
            aliases.get(person_id, person_id): entry for person_id, entry in source_entries.items()
        }
        for person_id, entry in source_entries.items():
            if isinstance(entry, Tombstone):
                self._merge_tombstone(entry._replace(id=person_id), target_entries.get(person_id))
        target_only = [
            entry for person_id, entry in target_entries.items() if person_id not in source_entries
        ]
        duplicates = _index_possible_duplicates(target_only, self._target.key)
        for person_id, entry in source_entries.items():
            if isinstance(entry, Person):
                if local := target_entries.get(person_id):
                    self._merge_person(entry, person_id, local)
                else:
                    self._import_missing_person(entry, duplicates)
        self._assign_unique_rules()
        for person in self._people_with_new_names:
            self._target.people.check_readable(person)
        self._result.newer_in_target += [
            entry for entry in target_only if isinstance(entry, Person)
        ]
        return self._result

    def _merge_tombstone(self, tombstone: Tombstone, local: Person | Tombstone | None) -> None:
        people = self._target.people
        notes = self._result.notes
        if not self._is_final(tombstone, local if isinstance(local, Person) else None):
            return
        if local is None:
            people.upsert_tombstone(tombstone, "restore_removal")
        elif isinstance(local, Tombstone):
            if _rank_finality(tombstone) > _rank_finality(local):
                people.upsert_tombstone(combine_tombstones(tombstone, local), "restore_removal")
            else:
                self._add_later_names(tombstone)
        elif self._may_be_clock_error(tombstone, local):
            people.disable_person(local.id)
            notes.append(
                f"{local.name} had been erased, perhaps by a wrong clock, and is disabled;"
                f" remove {local.id}, or {_REVIEW_INSTRUCTION}"
            )
        else:
            people.erase_person(
                local, tombstone.changed, tombstone.kind, tombstone.retention_ended, restored=True
            )
            self._add_later_names(tombstone)
            notes.append(f"{local.name} had been removed, and is removed again")

    def _add_later_names(self, tombstone: Tombstone) -> None:
        """Store the names and staff number that only the source's `tombstone` has."""
        local = self._target.people.find_tombstone(tombstone.id)
        if local and (combined := combine_tombstones(local, tombstone)).digests != local.digests:
            self._target.people.upsert_tombstone(combined, "restore_removal")

    def _is_final(self, tombstone: Tombstone, person: Person | None) -> bool:
        """Return whether `tombstone` is binding.

        An expiry is void if its retention date is in the future, or if `person` is a later version.
        """
        if tombstone.retention_ended is None:
            return True
        is_superseded = person is not None and person.changed > tombstone.changed
        return tombstone.retention_ended < self._now and not is_superseded

    def _may_be_clock_error(self, tombstone: Tombstone, person: Person) -> bool:
        """Return whether `tombstone` may be a premature expiry of `person`.

        A door's tombstone from store format 2 does not record whether it was an expiry.
        """
        retain_until = person.rules.retain_until
        if retain_until is None or tombstone.retention_ended or tombstone.kind == "anonymised":
            return False
        return self._now <= retain_until < tombstone.changed

    def _import_missing_person(self, remote: Person, duplicates: TombstoneIndex) -> None:
        """Add `remote`, but disabled if they may have been enrolled again under another id.

        Otherwise the restored entry would bypass a suspension or removal of the newer one.
        """
        duplicate = duplicates.find_match(remote.name, remote.rules.staff_number)
        if duplicate is None or not remote.rules.enabled:
            self._import_person(remote, remote.id, local=None)
            return
        note = (
            f"{remote.label} is back but disabled, because {duplicate.id} was added meanwhile with"
            f" their name or staff number; remove one of the two, or {_REVIEW_INSTRUCTION}"
        )
        changed = self._target.people.compute_change_time(remote.changed)
        self._import_person(
            _copy_as_disabled(remote)._replace(changed=changed), remote.id, local=None, note=note
        )

    def _merge_person(self, remote: Person, person_id: str, local: Person | Tombstone) -> None:
        """Merge `remote` from the source with `local`, which has `person_id` in the target."""
        if isinstance(local, Tombstone):
            if self._is_final(local, remote):
                self._result.notes.append(f"{remote.name} had been removed, and stays so")
            else:
                self._undo_expiry(remote, local)
        elif remote.is_tampered:
            return
        elif local.is_tampered:  # not even its change time can be trusted
            note = f"{remote.name} had been altered; {_REVIEW_INSTRUCTION} for {person_id}"
            self._import_person(_copy_as_disabled(remote), person_id, local, note)
        elif remote.changed > local.changed:
            is_based_on_local = self._is_known_to_source(remote.id, local)
            if is_based_on_local or not self._widens_access(remote, local, is_remote_later=True):
                self._import_person(remote, person_id, local)
            else:
                changed = self._target.people.compute_change_time(remote.changed)
                note = _describe_conflict(remote, local, person_id)
                self._import_person(
                    _copy_as_disabled(remote)._replace(changed=changed), person_id, local, note
                )
        else:
            self._retain_local_version(remote, local)

    def _is_known_to_source(self, source_id: str, version: Person) -> bool:
        """Return whether the source has seen the target's `version` of the person `source_id`.

        A door records no edits. It has seen the server's `version`, unless a resync created it.
        """
        if not self._from_door:
            return _has_version_in_history(self._source, source_id, version)
        return version.changed == version.enrolled or not any(
            parse_detail(record.detail).get("changed") == version.changed
            for record in self._target.audit.iter_records(person_id=version.id, kind="recover")
        )

    def _retain_local_version(self, remote: Person, local: Person) -> None:
        """Keep `local`, which is not older than `remote`, but repair its template."""
        people = self._target.people
        if local.changed > remote.changed:
            self._result.newer_in_target.append(local)
            is_based_on_remote = _has_version_in_history(self._target, local.id, remote)
            if not is_based_on_remote and self._widens_access(remote, local, is_remote_later=False):
                people.disable_person(local.id)
                self._target.audit.record_change(self._audit_kind, local, changed=remote.changed)
                self._result.notes.append(_describe_conflict(local, remote, local.id))
                local = people.get_person(local.id)
        if people.templates.try_read_template(local) is None:
            fallback = self._source.people.templates.try_read_template(remote)
            self._store_person(
                local, None, fallback, is_fallback_current=local.changed == remote.changed
            )

    def _widens_access(self, remote: Person, local: Person, *, is_remote_later: bool) -> bool:
        """Return whether the later version is enabled, with wider rules or a different template."""
        earlier, later = (local, remote) if is_remote_later else (remote, local)
        remote_template = self._source.people.templates.try_read_template(remote)
        local_template = self._target.people.templates.try_read_template(local)
        is_widened = bool(list_widened_rules(earlier.rules, later.rules))
        return later.rules.enabled and (is_widened or remote_template != local_template)

    def _undo_expiry(self, remote: Person, tombstone: Tombstone) -> None:
        """Undo a void expiry. Disable the person if a change since `remote` may have been lost."""
        if remote.changed > tombstone.changed:
            note = f"{remote.name} had expired, but has a later retention date, and is back"
            self._import_person(remote, tombstone.id, local=None, note=note)
            return
        audit_head = self._source.database.read_counters().audit_head
        [(fork_id,)] = self._target.database.run(
            "SELECT min(id) FROM audit WHERE previous = ?", audit_head
        )
        is_unchanged = fork_id is not None and all(
            record.kind == "remove" and "retain_until" in parse_detail(record.detail)
            for record in self._target.audit.iter_records(person_id=tombstone.id)
            if record.id >= fork_id and record.kind != "decision"
        )
        note = (
            f"{remote.name} was erased before their retention date, by a wrong clock, and is back"
        )
        if not is_unchanged:
            remote = _copy_as_disabled(remote)
            note = f"{note}, but disabled; {_REVIEW_INSTRUCTION}"
        changed = self._target.people.compute_change_time(tombstone.changed)
        self._import_person(remote._replace(changed=changed), tombstone.id, local=None, note=note)

    def _import_person(
        self, remote: Person, person_id: str, local: Person | None, note: str | None = None
    ) -> None:
        """Store `remote` in the target under `person_id`, in place of `local`."""
        template = self._source.people.templates.try_read_template(remote)
        fallback = self._target.people.templates.try_read_template(local)
        person = remote._replace(id=person_id)
        if person.rules.group and self._groups.find_group(person.rules.group) is None:
            person = person._replace(rules=person.rules._replace(group=None))
        if local is None or local.name != person.name:
            self._people_with_new_names.append(person)
        if note:
            self._result.notes.append(note)
        if self._store_person(person, template, fallback, is_fallback_current=False) and not note:
            self._result.imported_people.append(person)

    def _store_person(
        self,
        person: Person,
        template: bytes | None,
        fallback: bytes | None,
        *,
        is_fallback_current: bool,
    ) -> bool:
        """Store `person` with `template`, or with the other copy's `fallback` if it is corrupt.

        Returns False if a note about the template was added for the operator.
        """
        notes = self._result.notes
        note_count = len(notes)
        if not person.views:  # never scanned, so no template in another copy is theirs
            template = b""
        elif template is None and not fallback:
            notes.append(f"{person.label} has no valid template; enroll them again with --replace")
            person = person._replace(views=0)
            template = b""
        elif template is None and not is_fallback_current:
            notes.append(
                f"{person.label} has an earlier template in place of a damaged one, and is disabled"
                " until you confirm that the face is still theirs, with `rules --enable`"
            )
            person = _copy_as_disabled(person)
        # Cards and staff numbers are set last, in case people swapped them.
        rules = person.rules._replace(card=None, staff_number=None)
        stored_template = template if template is not None else fallback or b""
        self._target.people.upsert_person(
            person._replace(rules=rules), stored_template, self._audit_kind
        )
        self._stored_people.append(person)
        return len(notes) == note_count

    def _assign_unique_rules(self) -> None:
        """Assign cards and staff numbers to the stored people, unless another person holds them."""
        people = self._target.people
        notes = self._result.notes
        for person in self._stored_people:
            card = person.card
            staff_number = person.rules.staff_number
            if card is not None and (holder := people.find_by_card(card)):
                notes.append(f"{person.label} has no card: {card} now belongs to {holder.label}")
                card = None
            if staff_number and (holder := people.find_by_staff_number(staff_number)):
                notes.append(
                    f"{person.label} has no staff number: {staff_number} now belongs to"
                    f" {holder.label}"
                )
                staff_number = None
            if card is not None or staff_number:
                stored_person = people.get_person(person.id)
                people.overwrite_rules(
                    stored_person,
                    stored_person.rules._replace(card=card, staff_number=staff_number),
                )


def open_groups(copy: GalleryCopy) -> GroupRepository:
    return GroupRepository(copy.database, copy.key, copy.people, copy.audit, get_os_user())


def _has_version_in_history(copy: GalleryCopy, person_id: str, version: Person) -> bool:
    """Return whether the audit history of `person_id` in `copy` appears to include `version`."""
    changed = version.changed
    if changed == version.enrolled or changed <= copy.audit.get_expiry_horizon():
        return True
    for record in copy.audit.iter_records(person_id=person_id):
        if record.kind in (*_IMPORTED_VERSION_KINDS, "enroll", "update", "rules", "rename"):
            # Store format 2 did not record the change time.
            recorded_time = parse_detail(record.detail).get("changed")
            if recorded_time == changed or (recorded_time is None and record.time >= changed):
                return True
            if record.kind in _IMPORTED_VERSION_KINDS and (recorded_time or "") > changed:
                return True
    return False


def _index_possible_duplicates(entries: list[Person | Tombstone], key: MasterKey) -> TombstoneIndex:
    """Index enrolled and erased `entries` alike, by the digests of their names and numbers."""
    return TombstoneIndex(
        [
            entry if isinstance(entry, Tombstone) else build_tombstone(key, entry, entry.changed)
            for entry in entries
        ],
        key,
    )


def _rank_finality(tombstone: Tombstone) -> tuple[bool, bool]:
    return tombstone.kind == "anonymised", tombstone.retention_ended is None


def _copy_as_disabled(person: Person) -> Person:
    return person._replace(rules=person.rules._replace(enabled=False))


def _describe_conflict(retained: Person, discarded: Person, person_id: str) -> str:
    return (
        f"{retained.name} was changed both before and after a restore, and is disabled until you"
        f" check the rules and face of {person_id}; the other version had:"
        f" {format_rule_summary(discarded.rules) or 'no limits'}"
    )
