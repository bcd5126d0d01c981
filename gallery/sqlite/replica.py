"""A door's replica of the server's people, with its pull position and audit push cursor."""

import math
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from rangegate.common.errors import SetupError
from rangegate.common.timestamps import format_timestamp
from rangegate.gallery.access.rules import Rules
from rangegate.gallery.crypto.keys import WRAPPED_KEY_BYTES, MasterKey
from rangegate.gallery.migration.audit_attribution import AuditChain, NameHistory, iter_attributions
from rangegate.gallery.person_ids import is_migrated_id
from rangegate.gallery.repositories.clock import TrustedClock
from rangegate.gallery.repositories.database import quote_columns
from rangegate.gallery.repositories.models import Tombstone
from rangegate.gallery.repositories.row_authentication import IDENTITIES_TABLE, PEOPLE_TABLE
from rangegate.gallery.sqlite.database import SqliteDatabase
from rangegate.gallery.sqlite.local_repositories import LocalAuditLog, LocalPeopleRepository

# Columns copied from the server's row, for both people and tombstones.
REPLICATED_PERSON_COLUMNS = (
    "name",
    "name_digest",
    "removed",
    "changed",
    "enrolled",
    "views",
    "consent",
    *Rules._fields,
    "retention_ended",
    "former_names",
    "search_key",
    "ending",
    "person_id",
    "history_key",
    "digests",
)
_CLOCK_STEP_TOLERANCE_S = 60  # tolerated backward clock step since the last sync
_RECENT_SYNC_S = 5

_UPSERT_PERSON = (
    f"INSERT INTO people (id, revision, {quote_columns(REPLICATED_PERSON_COLUMNS)})"
    f" VALUES (?, ?{', ?' * len(REPLICATED_PERSON_COLUMNS)})"
    " ON CONFLICT (id) DO UPDATE SET "
    + ", ".join(
        f'"{column}" = excluded."{column}"' for column in ("revision", *REPLICATED_PERSON_COLUMNS)
    )
)


class SyncPosition(NamedTuple):
    site_epoch: str
    revision: int  # the server's revision, independent of the local one
    audit_head: bytes  # of the server's audit chain at that time


class EncryptedTemplate(NamedTuple):
    """A template encrypted with the person's key, so it replicates without re-encryption."""

    template: bytes
    index_version: str | None
    index_features: bytes | None


class ServerRow(NamedTuple):
    row_id: int
    values: Mapping[str, Any]  # by name, for REPLICATED_PERSON_COLUMNS
    person_key: bytes | None  # None if the person was removed or the key is corrupt
    encrypted_template: EncryptedTemplate | None  # None if the local template is up to date
    has_valid_rules: bool  # the PEOPLE_TABLE MAC is valid
    has_valid_identity: bool  # the IDENTITIES_TABLE MAC is valid


class Replica:
    def __init__(
        self,
        database: SqliteDatabase,
        key: MasterKey,
        audit: LocalAuditLog,
        people: LocalPeopleRepository,
        clock: TrustedClock,
    ) -> None:
        self._database = database
        self._key = key
        self._audit = audit
        self._clock = clock
        self._people = people.with_operator("the server")
        self.synced_at = -math.inf  # monotonic time, used while the wall clock is untrusted

    def get_server_url(self) -> str | None:
        """Return the URL of the site's server, or None at a standalone checkpoint."""
        return next((url for (url,) in self._database.run("SELECT url FROM replica")), None)

    def is_stale(self, max_age_s: float) -> bool:
        """Return whether the last sync is older than `max_age_s`.

        A wrong clock never makes a stale replica appear fresh.
        """
        for (last_sync_time,) in self._database.run("SELECT synced FROM replica"):
            age_s = time.monotonic() - self.synced_at
            now = self._clock.read_time().trusted_time
            # The stored sync time lags, especially just after a clock correction.
            if now is None or age_s < _RECENT_SYNC_S:
                return age_s > max_age_s
            earliest = format_timestamp(now, -max_age_s)
            latest = format_timestamp(now, _CLOCK_STEP_TOLERANCE_S)
            return not earliest <= last_sync_time <= latest
        return False

    def has_unapplied_change(self, row_id: int) -> bool:
        """Return whether the server has a change to `row_id` that this door cannot apply."""
        return bool(self._database.run("SELECT 1 FROM withheld WHERE person = ?", row_id))

    def get_sync_position(self) -> SyncPosition:
        return SyncPosition(*self._database.run("SELECT site, revision, head FROM replica")[0])

    def get_envelope(self) -> bytes | None:
        """Return the latest site key that this door has seen, encrypted for this door."""
        return next((row[0] for row in self._database.run("SELECT envelope FROM replica")), None)

    def set_envelope(self, envelope: bytes) -> None:
        self._database.run("UPDATE replica SET envelope = ?", envelope)

    def is_role_revoked(self, role: str) -> bool:
        return bool(self._database.run("SELECT 1 FROM replica WHERE revoked_role = ?", role))

    def list_revocations(self) -> set[tuple[str, bool]]:
        """Return the revocation token of each removed door, and whether that door was stolen."""
        rows = self._database.run("SELECT token, is_stolen FROM revocations")
        return {(token, bool(is_stolen)) for token, is_stolen in rows}

    def add_revocations(self, revocations: Collection[tuple[str, bool]]) -> None:
        self._database.run_many(
            "INSERT INTO revocations VALUES (?, ?)"
            " ON CONFLICT DO UPDATE SET is_stolen = max(is_stolen, excluded.is_stolen)",
            list(revocations),
        )

    def get_last_pushed_id(self) -> int:
        return int(self._database.run("SELECT shipped FROM replica")[0][0])

    def set_last_pushed_id(self, record_id: int) -> None:
        self._database.run("UPDATE replica SET shipped = ?", record_id)

    def mark_synced(self, timestamp: str) -> None:
        self._database.run("UPDATE replica SET synced = ?", timestamp)

    def check_no_local_people(self) -> None:
        if not self.get_server_url() and self._people.list_page(1):
            raise SetupError("this checkpoint has people of its own; run `rangegate server move`")

    def join_site(self, url: str) -> None:
        with self._database.transaction():
            if self.get_server_url():
                self._database.run("UPDATE replica SET url = ?", url)
            else:
                self.check_no_local_people()
                self.reset_replica(url)

    def reset_replica(self, url: str) -> None:
        """Delete the local people, because the server has other row ids. Recordings stay."""
        with self._database.transaction():
            for table in "signatures", "templates", "person_keys", "people", "withheld", "replica":
                self._database.run(f"DELETE FROM {table}")
            self._database.run("INSERT INTO replica (url, needs_attribution) VALUES (?, 1)", url)
            self._audit.record_change("join", None, server=url)

    def erase_replica(self, revoked_role: str) -> None:
        """Erase the people and recordings of a revoked door. Its audit log is retained."""
        if (url := self.get_server_url()) is None or self.is_role_revoked(revoked_role):
            return
        with self._database.transaction():
            # Each erasure allocates a revision, so a running daemon drops that template.
            for person in self._people.list_people():
                self._people.erase_person(person, self._people.compute_change_time(person.changed))
            # These are not removals of people, so a resync must not pass them to the server.
            self._database.run("UPDATE people SET person_id = NULL, history_key = NULL")
            self._database.run("DELETE FROM recordings")
            self._database.run(
                "UPDATE replica SET revision = 0, synced = '', revoked_role = ?", revoked_role
            )
            self._audit.record_change("revoked", None, server=url)
        self._database.truncate_wal()

    def find_outdated_templates(self, person_keys: Mapping[int, bytes | None]) -> list[int]:
        """Return the row ids in `person_keys` whose local template is under a different key."""
        read_local_key = self._people.templates.read_person_key
        return [
            row_id for row_id, key in person_keys.items() if key and key != read_local_key(row_id)
        ]

    def list_prematurely_expired(self) -> list[int]:
        """Return the row ids that expired locally under a clock that has since been corrected."""
        now = format_timestamp(self._clock.read_time().time)
        rows = self._database.run("SELECT id FROM people WHERE retention_ended > ?", now)
        return [row_id for (row_id,) in rows]

    def apply_changes(
        self, rows: Sequence[ServerRow], old_position: SyncPosition, new_position: SyncPosition
    ) -> None:
        """Apply `rows`, read at `old_position`, and advance to `new_position`.

        Does nothing if another process has synced the replica in the meantime.
        """
        with self._database.transaction():
            if self.get_sync_position() != old_position:
                return
            tombstone_flags = [self._upsert_row(row) for row in rows]
            self._database.run("UPDATE replica SET site = ?, revision = ?, head = ?", *new_position)
            self._database.run("DELETE FROM withheld")
            if rows:
                self._audit.record_change(
                    "sync", None, revision=new_position.revision, people=len(rows)
                )
        if any(tombstone_flags):
            self._database.truncate_wal(timeout_s=0.1)  # otherwise the maintenance task retries

    def complete_attribution(self, site_key: MasterKey) -> None:
        """Assign person ids to the audit records that the migration deferred until a sync."""
        if not self._database.run("SELECT 1 FROM replica WHERE needs_attribution"):
            return
        history = NameHistory(self._people.list_people(), self._people.list_tombstones(), site_key)
        for attributions in iter_attributions(AuditChain(self._database), history):
            self._audit.write_person_ids(attributions)
        with self._database.transaction():
            for person_id in self._people.list_anonymised_ids():
                self._people.anonymise_records(person_id)
            self._database.run("UPDATE replica SET needs_attribution = 0")

    def apply_restrictions(
        self, tombstones: Collection[Tombstone], changed_row_ids: Collection[int]
    ) -> None:
        """Apply the server's `tombstones`, and withhold access from `changed_row_ids`."""
        with self._database.transaction():
            for tombstone in tombstones:
                if person := self._people.find_by_id(tombstone.id):
                    self._people.erase_person(
                        person, tombstone.changed, tombstone.kind, tombstone.retention_ended
                    )
                elif tombstone.kind == "anonymised":
                    self._people.anonymise_records(tombstone.id)
            self._database.run("DELETE FROM withheld")
            self._database.run_many(
                "INSERT INTO withheld VALUES (?)", [[row_id] for row_id in changed_row_ids]
            )
        if tombstones:
            self._database.truncate_wal(timeout_s=0.1)

    def _upsert_row(self, row: ServerRow) -> bool:
        """Store the server's `row`, and return whether it is a tombstone."""
        run = self._database.run
        values = row.values
        person_id = values["person_id"]
        is_tombstone = values["name"] is None
        local_person = self._people.find_by_row_id(row.row_id)
        if local_person and is_tombstone:
            self._people.erase_person(local_person, values["changed"])
        for (local_id,) in run("SELECT person_id FROM people WHERE id = ?", row.row_id):
            if row.has_valid_identity and local_id != person_id and is_migrated_id(local_id or ""):
                self._people.replace_person_id(local_id, person_id)
        # The card's previous holder may have changed again, and so arrive in a later batch.
        if values["card"] is not None and (holder := self._people.find_by_card(values["card"])):
            self._people.overwrite_rules(holder, holder.rules._replace(card=None))
        revision = self._database.allocate_revision()
        run(
            _UPSERT_PERSON,
            row.row_id,
            revision,
            *(values[column] for column in REPLICATED_PERSON_COLUMNS),
        )
        run("UPDATE people SET mac = NULL, identity_mac = NULL WHERE id = ?", row.row_id)
        # An old row replayed on the server has a valid MAC too, but an earlier change time.
        is_replayed = local_person is not None and local_person.changed > values["changed"]
        if row.has_valid_rules and not is_replayed:
            PEOPLE_TABLE.write_macs(self._database, self._key, "WHERE id = ?", row.row_id)
        if row.has_valid_identity:
            IDENTITIES_TABLE.write_macs(self._database, self._key, "WHERE id = ?", row.row_id)
        if is_tombstone and row.has_valid_identity and not self._people.find_by_id(person_id):
            self._people.erase_recordings(person_id)  # a resync has deleted the person's row
            if values["ending"] == "anonymised":
                self._people.anonymise_records(person_id)
        templates = self._people.templates
        if row.person_key is None or row.person_key != templates.read_person_key(row.row_id):
            run("UPDATE people SET template_revision = ? WHERE id = ?", revision, row.row_id)
            templates.erase_template(row.row_id)
            if row.person_key and row.encrypted_template:
                self._insert_template(row.row_id, row.person_key, row.encrypted_template)
        return is_tombstone

    def _insert_template(
        self, row_id: int, person_key: bytes, encrypted: EncryptedTemplate
    ) -> None:
        run = self._database.run
        # People arrive out of row id order, but person_keys rows may only be appended.
        [(last_row_id,)] = run("SELECT coalesce(max(person), 0) FROM person_keys")
        for slot in range(last_row_id + 1, row_id + 1):
            run("INSERT INTO person_keys VALUES (?, zeroblob(?))", slot, WRAPPED_KEY_BYTES)
        wrapped_key = self._key.wrap_person_key(row_id, person_key)
        run("UPDATE person_keys SET sealed_key = ? WHERE person = ?", wrapped_key, row_id)
        run("INSERT INTO templates VALUES (?, ?)", row_id, encrypted.template)
        if encrypted.index_features:
            run(
                "INSERT INTO signatures VALUES (?, ?, ?)",
                row_id,
                encrypted.index_version,
                encrypted.index_features,
            )
