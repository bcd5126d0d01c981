"""A checkpoint's state directory: the SQLite database, its repositories and its key file."""

import fcntl
import os
import time
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from rangegate.common.errors import SetupError
from rangegate.common.files import write_private_file
from rangegate.common.timestamps import SECONDS_PER_DAY, format_timestamp
from rangegate.gallery.backend import PurgeResult, RemovalResult
from rangegate.gallery.crypto.keys import MasterKey
from rangegate.gallery.errors import StoreError, UnavailableError
from rangegate.gallery.migration.person_ids import PersonIdMigration
from rangegate.gallery.repositories.clock import TrustedClock
from rangegate.gallery.repositories.history import HistoryRepository
from rangegate.gallery.repositories.settings import SettingsRepository
from rangegate.gallery.sqlite.clients import ClientRepository
from rangegate.gallery.sqlite.database import (
    BusyError,
    DiskError,
    ReadOnlyDatabase,
    SqliteDatabase,
    build_empty_database,
)
from rangegate.gallery.sqlite.frame_digests import FrameDigestRepository
from rangegate.gallery.sqlite.local_repositories import LocalAuditLog, LocalPeopleRepository
from rangegate.gallery.sqlite.migration import add_person_ids, add_row_macs
from rangegate.gallery.sqlite.recordings import RecordingRepository
from rangegate.gallery.sqlite.replica import Replica
from rangegate.gallery.sqlite.site_calibration import SiteCalibrationRepository
from rangegate.gallery.sqlite.template_updates import TemplateUpdateRepository

DATABASE_FILE = "gallery.db"
KEY_FILE = "key"
TEMP_FILE = ".rangegate-draft"
RESTORE_DIRECTORY = ".rangegate-restore"
CORRUPT_DATABASE_PREFIX = "damaged-gallery-"
PURGE_BATCH_SIZE = 100  # audit records or digest batches; people and recordings are purged singly


class SqliteRepositories:
    """The repositories of one SQLite database."""

    def __init__(self, database: SqliteDatabase, keys: Mapping[str, MasterKey]) -> None:
        """Select the key from `keys` and complete any migration. Close `database` on failure."""
        try:
            key = keys[database.read_counters().key_fingerprint]
            add_row_macs(database, key)
            key_history = None
            if database.format_version > 2:
                key_history = database.run("SELECT inheritance FROM meta")[0][0]
            key = key.with_key_history(key_history)
            self.database = database
            self.key = key
            self.clock = TrustedClock(database)
            self.audit = LocalAuditLog(database, key)
            self.recordings = RecordingRepository(database, key, self.clock)
            self.people = LocalPeopleRepository(
                database, key, self.audit, self.clock, self.recordings
            )
            add_person_ids(database, PersonIdMigration(database, key, self.people, self.audit))
        except BaseException:
            database.close()
            raise
        self.frame_digests = FrameDigestRepository(database, self.clock)
        self.history = HistoryRepository(database, self.people)
        self.settings = SettingsRepository(database, key, self.audit)
        self.site_calibration = SiteCalibrationRepository(database, key, self.audit)
        self.template_updates = TemplateUpdateRepository(database, key, self.audit)
        self.clients = ClientRepository(database, key, self.audit)
        self.replica = Replica(database, key, self.audit, self.people, self.clock)

    def close(self) -> None:
        self.database.close()


class Store(SqliteRepositories):
    """An existing state directory. A newer format or a wrong key is rejected before any write.

    With `read_only`, it also opens on a full or read-only disk.
    """

    def __init__(
        self, state_directory: Path, key_file: Path | None = None, *, read_only: bool = False
    ) -> None:
        self.state_directory = state_directory
        self.key_file = key_file or state_directory / KEY_FILE
        self._wal_truncated_revision: int | None = None  # revision at the last WAL truncation
        try:
            if not (state_directory / DATABASE_FILE).exists():
                raise SetupError(
                    f"no gallery in {state_directory}; enroll someone, or pass --state"
                )
            keys = MasterKey.read_key_file(self.key_file)
            super().__init__(
                _open_database(state_directory / DATABASE_FILE, keys, read_only=read_only), keys
            )
        except (OSError, StoreError) as error:
            is_key_unmounted = key_file is not None and not os.path.isdir(key_file.resolve().parent)
            is_transient = is_key_unmounted or isinstance(error, BusyError | DiskError)
            error_type = UnavailableError if is_transient else SetupError
            raise error_type(f"cannot open the gallery in {state_directory}: {error}") from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def reopen(self) -> Store:
        """Open a second connection to this store, for use by another thread."""
        return Store(self.state_directory, self.key_file)

    def list_leftover_databases(self) -> list[Path]:
        """Return corrupt or temporary databases left by `restore`. Removals do not erase them."""
        return [
            *self.state_directory.glob(f"{CORRUPT_DATABASE_PREFIX}*"),
            *self.state_directory.glob(RESTORE_DIRECTORY),
        ]

    def finish_removal(self, recording_count: int, anonymised_id: str | None) -> RemovalResult:
        leftovers = [f"{path}, until you delete it" for path in self.list_leftover_databases()]
        erased = f"template, rules and recordings ({recording_count})"
        return RemovalResult(erased, leftovers, in_journal=not self.database.truncate_wal())

    def list_door_states(self) -> None:
        return None

    def get_unsynced_doors(self) -> dict[str, str]:
        """Return no doors, because a standalone checkpoint's daemon reads this same database."""
        return {}

    def erase_expired(self) -> PurgeResult:
        self.clock.require_trusted_time()
        person_count = record_count = 0
        while batch := self._erase_next_batch():
            person_count += batch.people
            record_count += batch.audit_records
        return PurgeResult(person_count, record_count)

    def purge_expired_batch(self) -> bool:
        """Erase one batch of expired data, and return whether more may remain.

        It never waits for a lock: while another process writes, the work is left for a later call.
        """
        with suppress(BusyError), self.database.use_lock_deadline(time.monotonic()):
            return self._erase_next_batch() is not None
        return False

    @contextmanager
    def acquire_instance_lock(self) -> Iterator[None]:
        """Lock the state directory. Two daemons would split its `seq` and both drive the door."""
        with acquire_file_lock(self.state_directory, blocking=False):
            yield

    def _erase_next_batch(self) -> PurgeResult | None:
        """Erase one batch, or return None if nothing has expired.

        While the clock is untrusted, nothing expires by age.
        """
        self.clock.save_last_trusted_time()
        reading = self.clock.read_time()
        now = None if reading.doubt else reading.lower_bound
        audit_cutoff, recordings_cutoff = (
            format_timestamp(now, -days * SECONDS_PER_DAY) if now and days is not None else ""
            for days in self.settings.read_settings().retention
        )
        person_count = self.people.purge_expired(now, 1) if now else 0
        if person_count or self.recordings.purge_expired(recordings_cutoff, 1):
            self._wal_truncated_revision = None
            return PurgeResult(people=person_count, audit_records=0)
        # Comparing revisions also completes a removal by a command that failed to truncate the WAL.
        revision = self.database.read_counters().revision
        if revision != self._wal_truncated_revision and self.database.truncate_wal(timeout_s=0):
            self._wal_truncated_revision = revision
        self.people.purge_history_keys(audit_cutoff)
        record_count = self.audit.purge_expired(audit_cutoff, PURGE_BATCH_SIZE)
        digest_count = self.frame_digests.purge_expired(audit_cutoff, PURGE_BATCH_SIZE)
        if record_count or digest_count:
            return PurgeResult(people=0, audit_records=record_count)
        return None


def create_store(state_directory: Path, key_file: Path | None = None) -> bool:
    """Create an empty store in `state_directory` unless one exists; return whether it was created.

    An interrupted call leaves no partial store.
    """
    database_path = state_directory / DATABASE_FILE
    temp_path = state_directory / TEMP_FILE
    try:
        if database_path.exists():  # a daemon may hold the lock
            return False
        state_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with acquire_file_lock(state_directory, blocking=True) as directory_descriptor:
            if database_path.exists():
                return False
            if not (key_file or (state_directory / KEY_FILE).exists()):
                write_private_file(temp_path, MasterKey.generate_secret())
                temp_path.rename(state_directory / KEY_FILE)
            *_, key = MasterKey.read_key_file(key_file or state_directory / KEY_FILE).values()
            write_private_file(temp_path, build_empty_database(uuid.uuid4().hex, key))
            temp_path.rename(database_path)
            os.fsync(directory_descriptor)
    except OSError as error:
        # Without an errno it is a validation error: the key is missing or has the wrong length.
        error_type = UnavailableError if error.errno else SetupError
        raise error_type(f"cannot create a gallery in {state_directory}: {error}") from error
    return True


@contextmanager
def acquire_file_lock(path: Path, *, blocking: bool) -> Iterator[int]:
    """Hold an exclusive flock on `path`, and yield its descriptor.

    Without `blocking`, raises UnavailableError if another process holds the lock.
    """
    descriptor = os.open(path, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if blocking else fcntl.LOCK_NB))
        except BlockingIOError:
            raise UnavailableError(
                f"another daemon, a restore, a move or a rotation is using {path}; stop it first"
            ) from None
        yield descriptor
    finally:
        os.close(descriptor)


def _open_database(path: Path, keys: Collection[str], *, read_only: bool) -> SqliteDatabase:
    try:
        return SqliteDatabase(path, keys)
    except DiskError:
        if read_only:
            return ReadOnlyDatabase(path, keys)
        raise
