"""The people repository and audit log of a local store, aware of recordings and replication."""

from rangegate.gallery.crypto.keys import MasterKey
from rangegate.gallery.errors import RefusedError
from rangegate.gallery.repositories.audit import AuditLog, AuditRecord
from rangegate.gallery.repositories.clock import TrustedClock
from rangegate.gallery.repositories.models import ErasureKind, Person
from rangegate.gallery.repositories.people import PeopleRepository
from rangegate.gallery.sqlite.database import SqliteDatabase
from rangegate.gallery.sqlite.recordings import RecordingRepository


class LocalPeopleRepository(PeopleRepository):
    _database: SqliteDatabase

    def __init__(
        self,
        database: SqliteDatabase,
        key: MasterKey,
        audit: AuditLog,
        clock: TrustedClock,
        recordings: RecordingRepository,
    ) -> None:
        super().__init__(database, key, audit, clock)
        self._recordings = recordings

    def remove_person(self, reference: str, kind: ErasureKind = "removed") -> int:
        self._check_not_replica()
        return super().remove_person(reference, kind)

    def erase_person(
        self,
        person: Person,
        changed: str,
        kind: ErasureKind = "removed",
        retention_ended: str | None = None,
        **detail: object,
    ) -> int:
        """Erase `person` and their recordings, and return the number of recordings erased."""
        recording_count = self.erase_recordings(person.id)
        super().erase_person(
            person, changed, kind, retention_ended, recordings=recording_count, **detail
        )
        return recording_count

    def erase_recordings(self, person_id: str) -> int:
        return self._recordings.erase_for_person(person_id)

    def replace_person_id(self, old_id: str, new_id: str) -> None:
        super().replace_person_id(old_id, new_id)
        self._recordings.replace_person_id(old_id, new_id)

    def _record_change(
        self, kind: str, person: Person | None, changed: str, **detail: object
    ) -> int:
        if kind != "remove":  # a replica enforces retention dates too, even offline
            self._check_not_replica()
        return super()._record_change(kind, person, changed, **detail)

    def _check_not_replica(self) -> None:
        if self._database.run("SELECT 1 FROM replica"):
            raise RefusedError("this door's people are on the server; change them there")


class LocalAuditLog(AuditLog):
    def list_records_after(self, record_id: int, limit: int) -> list[AuditRecord]:
        """Return up to `limit` records whose id is greater than `record_id`."""
        return self._select_records("WHERE id > ? ORDER BY id LIMIT ?", record_id, limit)

    def _select_expired(self, before: str, limit: int) -> list[AuditRecord]:
        """Return up to `limit` expired records, excluding those not yet pushed to the server."""
        expired_records = super()._select_expired(before, limit)
        for (last_pushed_id,) in self._database.run("SELECT shipped FROM replica"):
            return [record for record in expired_records if record.id <= last_pushed_id]
        return expired_records
