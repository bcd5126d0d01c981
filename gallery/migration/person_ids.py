"""Migration to person ids: the part of store format 4 and server format 3 that needs the key."""

from collections.abc import Sequence

from rangegate.common.timestamps import get_current_timestamp
from rangegate.gallery.crypto.keys import MasterKey
from rangegate.gallery.errors import DataCorruptionError
from rangegate.gallery.migration.audit_attribution import (
    AuditChain,
    LocallyErasedPerson,
    NamedRecord,
    NameHistory,
    NameHolder,
    iter_attributions,
    list_erased_before_join,
)
from rangegate.gallery.names import build_history_key
from rangegate.gallery.person_ids import derive_person_id
from rangegate.gallery.repositories.audit import AuditLog
from rangegate.gallery.repositories.database import SqlDatabase, encode_json_column
from rangegate.gallery.repositories.history import parse_detail
from rangegate.gallery.repositories.models import ErasedDigests, Person, Tombstone
from rangegate.gallery.repositories.people import PeopleRepository
from rangegate.gallery.repositories.row_authentication import IDENTITIES_TABLE
from rangegate.gallery.repositories.tombstones import digest_name_words, list_name_digests


class PersonIdMigration:
    """Assignment of person ids. Run it inside one transaction, after the schema migration."""

    def __init__(
        self, database: SqlDatabase, key: MasterKey, people: PeopleRepository, audit: AuditLog
    ) -> None:
        self._database = database
        self._key = key
        self._people = people
        self._audit = audit

    def migrate_gallery(self, door_chains: Sequence[AuditChain] = ()) -> NameHistory:
        """Migrate a checkpoint's own people, or a server's with its doors' `door_chains`."""
        local_chain = AuditChain(self._database)
        people = self._assign_ids()
        history = NameHistory(people, self._people.list_tombstones(), self._key)
        erased_names: dict[str, list[str]] = {}  # by person id, the latest first
        former_names: dict[str, list[tuple[bytes, str]]] = {}
        for chain in local_chain, *door_chains:
            for person_id, name in self._recover_erased_names(chain, history).items():
                erased_names.setdefault(person_id, [name])
        for chain in local_chain, *door_chains:
            for record in reversed(chain.list_records("rename")):
                holder = history.find_holder(record, {})
                if holder and holder.person_id in erased_names and record.changed_at:
                    name = parse_detail(record.detail or "").get("former_name", "")
                    digest = self._key.digest_name(name)
                    history.add_holder(
                        digest, NameHolder(holder.person_id, None, record.changed_at)
                    )
                    erased_names[holder.person_id].append(name)
                    former_names.setdefault(holder.person_id, []).append(
                        (digest, record.changed_at)
                    )
        for person_id, names in erased_names.items():
            self._complete_tombstone(person_id, names, former_names.get(person_id, []))
        self._convert_orphaned_renames(people, history, former_names)
        self._backfill_group_times()
        IDENTITIES_TABLE.write_macs(self._database, self._key, "WHERE person_id IS NOT NULL")
        for attributions in iter_attributions(local_chain, history):
            self._audit.write_person_ids(attributions)
        return history

    def migrate_door(self) -> None:
        """Migrate a door's replica. Records of erased people wait for the server's tombstones."""
        history = NameHistory(self._assign_ids(), [], self._key)
        IDENTITIES_TABLE.write_macs(self._database, self._key, "WHERE person_id IS NOT NULL")
        chain = AuditChain(self._database)
        for person in list_erased_before_join(chain):
            self._audit.write_person_ids(person.attributions)
        for attributions in iter_attributions(chain, history, is_complete=False):
            self._audit.write_person_ids(attributions)

    def insert_local_tombstone(self, person: LocallyErasedPerson) -> None:
        """Add a tombstone without a name digest, so that it gets no namesake's records."""
        removal = person.records[-1]
        names = list(dict.fromkeys(record.name for record in person.records))
        digests = [digest for name in names for digest in list_name_digests(self._key, name)]
        tombstone = Tombstone(
            id=person.id,
            changed=removal.changed_at or removal.time,
            kind="removed",
            name_digest=None,
            digests=ErasedDigests(other_digests=tuple(digests)),
            history_key=build_history_key(names),
            retention_ended=None,
        )
        self._people.upsert_tombstone(tombstone, "move")

    def _assign_ids(self) -> list[Person]:
        """Assign a person id to every row, and return the enrolled people."""
        run = self._database.run
        # Otherwise an attacker with write access could have forged attributions authenticated.
        if run("SELECT 1 FROM audit WHERE detail LIKE ? LIMIT 1", '%"person_id":%'):
            raise DataCorruptionError(
                "it was altered to look like an older format; restore a backup"
            )
        run("UPDATE people SET ending = NULL WHERE name IS NOT NULL AND ending IS NOT NULL")
        run("UPDATE people SET ending = 'removed' WHERE name IS NULL AND ending IS NULL")
        rows = run(
            "SELECT id, coalesce(enrolled, changed) FROM people"
            " WHERE name IS NOT NULL OR ending != 'renamed'"
        )
        self._database.run_many(
            "UPDATE people SET person_id = ? WHERE id = ?",
            [(derive_person_id(row_id, time), row_id) for row_id, time in rows],
        )
        people = self._people.list_people()
        self._database.run_many(
            "UPDATE people SET history_key = ? WHERE id = ?",
            [(build_history_key(person.names), person.row_id) for person in people],
        )
        self._link_restored_people(people)
        return people

    def _link_restored_people(self, people: list[Person]) -> None:
        """Link the tombstone of each premature expiry to the restored person in `people`."""
        void_expiries = self._database.run(
            "SELECT name_digest, id, changed FROM people WHERE retention_ended > ?",
            get_current_timestamp(),
        )
        if not void_expiries:
            return
        people_by_digest = {
            self._key.digest_name(name): person for person in people for name in person.names
        }
        for digest, row_id, changed in void_expiries:
            person = people_by_digest.get(digest)
            if person and person.row_id > row_id and person.enrolled < changed:
                self._database.run(
                    "UPDATE people SET person_id = ? WHERE id = ?", person.id, row_id
                )

    def _recover_erased_names(self, chain: AuditChain, history: NameHistory) -> dict[str, str]:
        """Return, by person id, the names of the people whose removal `chain` has recorded."""
        removals = chain.list_records("remove")
        matches = history.match_removals(removals)
        names = {
            holder.person_id: record.name for holder, record in matches.items() if not holder.since
        }
        matched_macs = {record.mac for record in matches.values()}
        for record in removals:
            time = record.changed_at or record.time
            is_name_held = any(
                (holder.since or "") <= time <= (holder.until or time)
                for holder in history.list_holders(record.name)
                if holder.since or chain.table != "audit"
            )
            if record.mac not in matched_macs and not is_name_held:
                names[self._insert_tombstone(record, history)] = record.name
        return names

    def _insert_tombstone(self, removal: NamedRecord, history: NameHistory) -> str:
        """Insert a tombstone for `removal`, and return its person id.

        This is for a person of whom only that record remains, as under store format 1.
        """
        person_id = derive_person_id(removal.mac.hex())
        changed = removal.changed_at or removal.time
        digest = self._key.digest_name(removal.name)
        row_id = self._people.insert_tombstone_row(self._database.allocate_revision())
        self._database.run(
            "UPDATE people SET person_id = ?, changed = ?, removed = ?, name_digest = ?,"
            " ending = 'removed' WHERE id = ?",
            person_id,
            changed,
            removal.time,
            digest,
            row_id,
        )
        history.add_holder(digest, NameHolder(person_id, None, changed))
        return person_id

    def _complete_tombstone(
        self, person_id: str, names: list[str], former_names: list[tuple[bytes, str]]
    ) -> None:
        digests = ErasedDigests(
            name_words=digest_name_words(self._key, names[0]), former_names=tuple(former_names)
        )
        self._database.run(
            "UPDATE people SET digests = ?, history_key = ? WHERE person_id = ?",
            encode_json_column(digests),
            build_history_key(names),
            person_id,
        )

    def _convert_orphaned_renames(
        self,
        people: list[Person],
        history: NameHistory,
        former_names: dict[str, list[tuple[bytes, str]]],
    ) -> None:
        """Convert each former name with no known owner into a tombstone: its owner was erased."""
        attributed_renames = {rename for renames in former_names.values() for rename in renames}
        attributed_renames |= {
            (self._key.digest_name(name), until)
            for person in people
            for name, until in person.former_names
        }
        for row_id, digest, changed in self._database.run(
            "SELECT id, name_digest, changed FROM people WHERE ending = 'renamed'"
        ):
            if (digest, changed) not in attributed_renames:
                person_id = derive_person_id(row_id, changed)
                self._database.run(
                    "UPDATE people SET person_id = ?, ending = 'removed' WHERE id = ?",
                    person_id,
                    row_id,
                )
                history.add_holder(digest, NameHolder(person_id, None, changed))

    def _backfill_group_times(self) -> None:
        """Derive the groups' change times and removal times from the audit log."""
        run = self._database.run
        removal_times = {}
        for time, kind, detail in run(
            "SELECT time, kind, detail FROM audit WHERE kind IN ('group', 'group_remove')"
            " ORDER BY id"
        ):
            name = str(parse_detail(detail).get("name", ""))
            if kind == "group":
                run("UPDATE groups SET changed = ? WHERE name = ?", time, name)
            else:
                removal_times[name.casefold()] = time
        existing_names = {name.casefold() for (name,) in run("SELECT name FROM groups")}
        self._database.run_many(
            "INSERT INTO removed_groups VALUES (?, ?)",
            [removal for removal in removal_times.items() if removal[0] not in existing_names],
        )
