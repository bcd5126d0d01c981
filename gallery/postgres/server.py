"""The administrator's backend for a site's shared gallery."""

import uuid
from collections.abc import Callable
from contextlib import closing, suppress
from datetime import datetime, timedelta
from typing import Self

import msgspec
import tzlocal

from rangegate.common.errors import SetupError
from rangegate.common.timestamps import SECONDS_PER_DAY, format_timestamp
from rangegate.gallery.access.rules import Rules
from rangegate.gallery.backend import DoorState, PurgeResult, RemovalResult
from rangegate.gallery.crypto.keys import MasterKey
from rangegate.gallery.errors import RefusedError, StoreError
from rangegate.gallery.names import build_history_key
from rangegate.gallery.postgres.connection import (
    SERVER_FORMAT,
    PostgresConnection,
    ServerUnreachableError,
    WrongSiteKeyError,
)
from rangegate.gallery.postgres.credential import Credential
from rangegate.gallery.postgres.doors import DoorRepository, SaveCredential, SiteHistoryRepository
from rangegate.gallery.postgres.migration import migrate_server
from rangegate.gallery.postgres.revocation import revoke_privileges
from rangegate.gallery.postgres.sync import DivergedError, pull_changes, pull_restrictions
from rangegate.gallery.postgres.vacuum import (
    KEY_TABLES,
    MAX_INTERACTIVE_BYTES,
    NAME_TABLES,
    rewrite_tables,
)
from rangegate.gallery.repositories.audit import AUDIT_PAGE_SIZE, AuditLog
from rangegate.gallery.repositories.clock import ClockReading, TrustedClock
from rangegate.gallery.repositories.models import Person, Tombstone
from rangegate.gallery.repositories.people import PeopleRepository
from rangegate.gallery.repositories.settings import (
    DEFAULT_RETENTION,
    UPSERT_SETTINGS,
    GallerySettings,
    SettingsRepository,
    encode_settings,
)
from rangegate.gallery.sqlite.store import Store


class ServerPeopleRepository(PeopleRepository):
    def __init__(
        self,
        database: PostgresConnection,
        key: MasterKey,
        audit: AuditLog,
        clock: TrustedClock,
        doors: DoorRepository,
    ) -> None:
        super().__init__(database, key, audit, clock)
        self._doors = doors

    @property
    def initial_rules(self) -> Rules:
        """The rules of a new person, who at a site has access to no door by default."""
        return Rules(checkpoints="[]")

    def check_checkpoints(self, checkpoints: str | None) -> None:
        """Raise RefusedError if the JSON list `checkpoints` names an unknown door."""
        names = msgspec.json.decode(checkpoints or "null") or []
        door_names = [
            name for (name,) in self._database.run("SELECT DISTINCT name FROM doors ORDER BY name")
        ]
        if unknown_names := set(names) - set(door_names):
            raise RefusedError(
                f"there is no door {min(unknown_names)}; the site has: {', '.join(door_names)}"
            )

    def check_readable(self, person: Person, *, has_new_template: bool = False) -> None:
        """Raise RefusedError if an outdated door could not read this change to `person`."""
        for door, store_format in self._doors.get_outdated_formats().items():
            if store_format < 3:
                change = "a new person or template" if has_new_template else "a new name"
            elif self._has_namesake(person):
                change = f"a second person called {person.name}"
            else:
                continue
            raise RefusedError(
                f"door {door} runs an older release, which cannot read {change}; upgrade that door"
                " or remove it first"
            )

    def check_template_readable(self, template: bytes) -> None:
        """Raise RefusedError if `template` has infrared, which an outdated door cannot read."""
        template_format = template[:1]
        if template_format == b"\x03" and (outdated_doors := self._doors.get_outdated_formats()):
            raise RefusedError(
                f"door {min(outdated_doors)} runs an older release, which cannot read a template"
                " with infrared; upgrade that door or remove it first"
            )

    def check_anonymisable(self, subject: Person | Tombstone) -> None:
        """Raise RefusedError if an outdated door would also anonymise a namesake of `subject`."""
        if not (outdated_doors := self._doors.get_outdated_formats()):
            return
        history_key = (
            build_history_key(subject.names) if isinstance(subject, Person) else subject.history_key
        )
        names = (history_key or "").split("|")
        holders = {
            other.id for name in filter(None, names) for other in self.list_past_holders(name)
        }
        if other_ids := holders - {subject.id}:
            raise RefusedError(
                f"door {min(outdated_doors)} runs an older release, which would also anonymise the"
                f" namesake {min(other_ids)}; remove without anonymising, or upgrade that door"
            )

    def _has_namesake(self, person: Person) -> bool:
        """Return whether `person` takes a name that another person has, or has had."""
        stored_person = self.find_by_id(person.id)
        is_new_name = stored_person is None or stored_person.name != person.name
        list_holders = self.list_past_holders if is_new_name else self.list_by_name
        others = list_holders(person.name)
        return any(other.id != person.id for other in others)

    def anonymise_records(self, person_id: str) -> None:
        super().anonymise_records(person_id)
        self._doors.anonymise_records([person_id])
        # A door's problem text may hold the name. Each door reports it again.
        self._database.run("UPDATE doors SET problem = NULL, problem_codes = '{}'")
        self._database.run("UPDATE meta SET vacuum_pending = true")


class ServerClock(TrustedClock):
    """A trusted clock that also requires the administrator's time to agree with the server's.

    The agreement verifies the time only if the two are different machines.
    """

    _database: PostgresConnection

    def check_plausibility(self, time: datetime) -> ClockReading:
        server_reading = self.compare_with_server(time, self._database.read_server_time())
        if server_reading.doubt:
            return server_reading
        reading = super().check_plausibility(time)
        if reading.unverified_offset and self._database.is_remote:
            return reading._replace(unverified_offset=timedelta(0))
        return reading


class Server:
    """An administrator's session, which migrates an older schema when it is opened.

    `open_door` opens this machine's replica, if it has one.
    """

    def __init__(
        self, url: str, credential: Credential, open_door: Callable[[], Store] | None = None
    ) -> None:
        if credential.door is not None:
            raise SetupError(f"this is door {credential.door}'s credential; pass --admin FILE")
        self.url = url
        self.credential = credential
        self._open_door = open_door
        try:
            self.database = PostgresConnection(url, credential)
        except ServerUnreachableError as error:
            raise ServerUnreachableError(f"{error}; nothing was changed") from error
        try:
            self.database.load_site_key(credential)
        except WrongSiteKeyError:  # the dump may be from before a door was stolen
            with closing(self.database), suppress(StoreError):
                revoke_privileges(self.database, credential.stolen_roles)
            raise
        migrate_server(self.database)
        self.key = self.database.key
        self.clock = ServerClock(self.database)
        self.audit = AuditLog(self.database, self.key)
        self.doors = DoorRepository(self.database, self.audit)
        self.people = ServerPeopleRepository(
            self.database, self.key, self.audit, self.clock, self.doors
        )
        self.history = SiteHistoryRepository(self.database, self.people)
        self.settings = SettingsRepository(self.database, self.key, self.audit)
        self.doors.reapply_revocations(credential.stolen_roles)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.database.close()

    def finish_removal(self, recording_count: int, anonymised_id: str | None) -> RemovalResult:
        """Purge the dead rows of a committed removal, and report the copies that remain.

        A replica on this machine is synced immediately, because its daemon may be stopped.
        """
        remains = []
        in_journal = False
        if self._open_door:
            with self._open_door() as door:
                self._sync_local_replica(door)
                local_result = door.finish_removal(recording_count, anonymised_id)
            remains = local_result.remains
            in_journal = local_result.in_journal
        if anonymised_id is None:
            skipped_tables = rewrite_tables(self.database, KEY_TABLES, MAX_INTERACTIVE_BYTES)
        else:
            self.doors.wait_for_sync()  # a door may have been pushing records concurrently
            self._attribute_late_records()
            self.doors.anonymise_records([anonymised_id])
            skipped_tables = self._purge_dead_names(MAX_INTERACTIVE_BYTES)
            remains += [
                f"their name may stay in the log of door {door}, until it is upgraded"
                for door in self.doors.get_outdated_formats()
            ]
        remains.append(
            "their name, card and encrypted template in the server's write-ahead log until it is"
            " reused, and in any archive of it, dump or statement log"
        )
        if skipped_tables:
            tables = ", ".join(skipped_tables)
            remains.append(f"old rows in the files of {tables}, until `server tidy` rewrites them")
        return RemovalResult("each door erases its copy as it next syncs", remains, in_journal)

    def is_rotation_pending(self) -> bool:
        """Return whether a door that was reported stolen has the site's current key."""
        return bool(self.database.run("SELECT 1 FROM meta WHERE rotation_pending"))

    def list_door_states(self) -> list[DoorState] | None:
        return self.doors.list_states()

    def get_unsynced_doors(self) -> dict[str, str]:
        return self.doors.wait_for_sync()

    def erase_expired(self) -> PurgeResult:
        now = self.clock.require_trusted_time()
        person_count = 0
        record_count = 0
        while batch_count := self.people.purge_expired(now, AUDIT_PAGE_SIZE):
            person_count += batch_count
        if (audit_days := self.settings.read_settings().retention.audit_days) is not None:
            cutoff = format_timestamp(now, -audit_days * SECONDS_PER_DAY)
            while batch_count := self.audit.purge_expired(cutoff, AUDIT_PAGE_SIZE):
                record_count += batch_count
            record_count += self.doors.purge_expired_records(cutoff)
            self.people.purge_history_keys(cutoff)
        # A door that had diverged, or ran an older release, may have sent such records since.
        self._attribute_late_records()
        late_count = self.doors.anonymise_records(self.people.list_anonymised_ids())
        if late_count or self.database.run("SELECT 1 FROM meta WHERE vacuum_pending"):
            self._purge_dead_names(max_bytes=None)
        else:
            rewrite_tables(self.database, KEY_TABLES)
        return PurgeResult(person_count, record_count)

    def _attribute_late_records(self) -> None:
        """Assign ids to outdated doors' records that arrived after their person was anonymised."""
        unattributed = "person_id IS NULL AND person IS NOT NULL"
        if names := self.database.run(
            f"SELECT DISTINCT person FROM door_audit WHERE {unattributed}"
        ):
            tombstone_index = self.people.build_tombstone_index()
            self.database.run_many(
                f"UPDATE door_audit SET person_id = ? WHERE person = ? AND {unattributed}",
                [
                    (match.id, name)
                    for (name,) in names
                    if (match := tombstone_index.find_match(name, None))
                ],
            )

    def _purge_dead_names(self, max_bytes: int | None) -> list[str]:
        """Rewrite the tables that hold names, and return those that are left for `server tidy`."""
        revision = self.database.read_counters().revision
        skipped_tables = rewrite_tables(self.database, NAME_TABLES, max_bytes)
        self.database.run(
            "UPDATE meta SET vacuum_pending = ? WHERE revision = ?", bool(skipped_tables), revision
        )
        return skipped_tables

    def _sync_local_replica(self, door: Store) -> None:
        """Sync the replica in `door`, or apply only restrictions if it has diverged."""
        if door.replica.get_server_url():
            try:
                pull_changes(self.database, door)
            except DivergedError:
                pull_restrictions(self.database, door)


def initialize_server(url: str, credential: Credential, save_credential: SaveCredential) -> None:
    """Create the schema at `url` for the site key in `credential`.

    `save_credential` stores the only copy of that key. If it fails, nothing is created.
    """
    with closing(PostgresConnection(url, credential)) as database, database.ensure_transaction():
        if database.run("SELECT to_regnamespace('rangegate')") != [(None,)]:
            raise RefusedError("this database has a gallery already")
        # Otherwise one name outside the encoding would block a door's entire audit log.
        if database.run("SHOW server_encoding") != [("UTF8",)]:
            raise SetupError("create the database with --encoding UTF8 --template template0")
        database.apply_schema(from_version=0)
        database.run(
            "INSERT INTO meta (key_fingerprint, epoch) VALUES (?, ?)",
            credential.key.fingerprint,
            uuid.uuid4().hex,
        )
        settings = GallerySettings(tzlocal.get_localzone_name(), DEFAULT_RETENTION)
        database.run(UPSERT_SETTINGS, *encode_settings(settings, credential.key))
        ServerClock(database).save_last_trusted_time()
        AuditLog(database, credential.key).record_change("upgrade", None, format=SERVER_FORMAT)
        save_credential(credential)
