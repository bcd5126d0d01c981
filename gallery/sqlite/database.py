"""The SQLite connection: format check, durability settings, locks and transactions."""

import fcntl
import math
import os
import sqlite3
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from importlib.resources import files
from pathlib import Path
from typing import Any

from rangegate.common.errors import ErrorCode
from rangegate.common.sleep import sleep
from rangegate.gallery.crypto.keys import MasterKey
from rangegate.gallery.errors import DataCorruptionError, StoreError
from rangegate.gallery.repositories.database import SqlDatabase
from rangegate.gallery.repositories.settings import (
    DEFAULT_RETENTION,
    UPSERT_SETTINGS,
    GallerySettings,
    encode_settings,
)

APPLICATION_ID = int.from_bytes(b"RGAT")
STORE_FORMAT = 4
BUSY_TIMEOUT_S = 3
_LOCK_RETRY_INTERVAL_S = 0.002  # short enough to get the lock between a roster import's batches


class BusyError(StoreError):
    """Another writer holds the lock."""

    code = ErrorCode.STORE_BUSY


class DiskError(StoreError):
    """The disk is full, read-only or failing. This does not imply that the database is corrupt."""

    code = ErrorCode.DISK_FAILED


_ERROR_TYPES = {
    sqlite3.SQLITE_CORRUPT: DataCorruptionError,
    sqlite3.SQLITE_NOTADB: DataCorruptionError,
    sqlite3.SQLITE_BUSY: BusyError,
    sqlite3.SQLITE_CANTOPEN: DiskError,
    sqlite3.SQLITE_FULL: DiskError,
    sqlite3.SQLITE_IOERR: DiskError,
    sqlite3.SQLITE_READONLY: DiskError,
}


class SqliteDatabase(SqlDatabase):
    """A connection to the database at `path`, which is migrated if its format is older."""

    def __init__(self, path: Path, key_fingerprints: Collection[str]) -> None:
        self._path = path
        self._wal_path = Path(f"{path}-wal")
        self._lock_descriptor: int | None = None
        self._lock_deadline = math.inf
        try:
            self._connection = self._connect()
        except sqlite3.Error as error:
            raise _translate_error(error) from error
        try:
            self._check_format_and_key(key_fingerprints)
            self._initialize_connection()
        except StoreError:
            self.close()
            raise

    @property
    def format_version(self) -> int:
        return int(self.run("PRAGMA user_version")[0][0])

    def run(self, statement: str, *values: object) -> list[Any]:
        """Execute `statement` with `values`. A write outside a transaction gets a new one."""
        if self._connection.in_transaction or statement.lstrip().startswith(("SELECT", "PRAGMA")):
            return self._execute(statement, values)
        with self.transaction():
            return self._execute(statement, values)

    def run_many(self, statement: str, rows: Sequence[Sequence[object]]) -> None:
        with self.transaction():
            try:
                self._connection.executemany(statement, rows)
            except sqlite3.Error as error:
                raise _translate_error(error) from error

    @contextmanager
    def transaction(self) -> Iterator[None]:
        if self._connection.in_transaction:
            with self.use_savepoint():
                yield
            return
        deadline = self._compute_deadline()
        with (
            self._acquire_write_lock(deadline),
            self._use_busy_timeout(deadline - time.monotonic()),
        ):
            self._execute("BEGIN IMMEDIATE")
            try:
                yield
                self._execute("COMMIT")
            finally:
                self._connection.rollback()  # does nothing after a commit

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        """Open a read transaction. The write-ahead log cannot be truncated until it ends."""
        if self._connection.in_transaction:
            yield
            return
        self._execute("BEGIN")
        try:
            yield
        finally:
            self._connection.rollback()

    @contextmanager
    def use_lock_deadline(self, deadline: float) -> Iterator[None]:
        """Within the block, raise BusyError if a lock is still held at the monotonic `deadline`."""
        previous_deadline = self._lock_deadline
        self._lock_deadline = min(deadline, self._lock_deadline)
        try:
            yield
        finally:
            self._lock_deadline = previous_deadline

    def truncate_wal(self, timeout_s: float = BUSY_TIMEOUT_S) -> bool:
        """Truncate the write-ahead log, which holds old pages.

        Returns False if the log is still in use after `timeout_s`.
        """
        deadline = self._compute_deadline(timeout_s)
        while True:
            try:
                # SQLite's busy handler would block decisions while it waits for readers.
                with self._acquire_write_lock(deadline), self._use_busy_timeout(0):
                    [(is_blocked, *_)] = self._execute("PRAGMA wal_checkpoint(TRUNCATE)")
            except BusyError:
                return False
            if not is_blocked or time.monotonic() >= deadline:
                return not is_blocked
            sleep(0.01)

    def check_writable(self) -> None:
        """Commit a no-op write, which raises StoreError if the database is not writable."""
        with self.transaction():
            self._execute(f"PRAGMA user_version = {self.format_version}")

    def close(self) -> None:
        self._connection.close()
        if self._lock_descriptor is not None:
            os.close(self._lock_descriptor)
            self._lock_descriptor = None

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(
            self._path, timeout=BUSY_TIMEOUT_S, isolation_level=None, check_same_thread=False
        )

    def _check_format_and_key(self, key_fingerprints: Collection[str]) -> None:
        """Verify the application id, the format, and that the key is one of `key_fingerprints`."""
        if self.run("PRAGMA application_id") != [(APPLICATION_ID,)]:
            raise DataCorruptionError("it is not a rangegate database")
        if not 0 < self.format_version <= STORE_FORMAT:
            raise StoreError(
                f"its format is {self.format_version} and the newest supported is {STORE_FORMAT};"
                " upgrade rangegate"
            )
        if not (meta_rows := self.run("SELECT key_fingerprint FROM meta")):
            raise DataCorruptionError("its meta table is empty")
        if (required_fingerprint := meta_rows[0][0]) not in key_fingerprints:
            raise StoreError(
                f"wrong key: it needs key {required_fingerprint}, not {min(key_fingerprints)}"
            )

    def _initialize_connection(self) -> None:
        """Set the durability pragmas, open the lock descriptor, and migrate an older schema."""
        self.run("PRAGMA journal_mode = WAL")
        self.run("PRAGMA synchronous = FULL")  # a published accept survives power loss
        self.run("PRAGMA secure_delete = ON")
        # This read also makes SQLite open the write-ahead log.
        is_outdated = self.format_version < STORE_FORMAT
        try:
            self._lock_descriptor = os.open(self._wal_path, os.O_RDONLY)
        except OSError as error:
            raise DiskError(f"cannot open {self._wal_path}: {error.strerror}") from error
        if is_outdated:
            with self.transaction():
                for statement in iter_schema_statements(from_version=self.format_version):
                    self.run(statement)
        self.run("PRAGMA foreign_keys = ON")  # after the migration, which may replace a table

    @contextmanager
    def _acquire_write_lock(self, deadline: float) -> Iterator[None]:
        """Hold the lock that excludes other commits and WAL checkpoints, waiting until `deadline`.

        SQLite before 3.51.3 can lose commits if one connection commits just as another starts a
        checkpoint (its "WAL-reset bug"), and its own locks allow both at once. The lock is on the
        WAL file, because closing a second descriptor of the database would drop SQLite's locks.
        """
        if self._lock_descriptor is None:
            raise DiskError("the database cannot be written")
        while True:
            try:
                fcntl.flock(self._lock_descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    raise BusyError("database is locked") from None
                sleep(_LOCK_RETRY_INTERVAL_S)
        try:
            yield
        finally:
            fcntl.flock(self._lock_descriptor, fcntl.LOCK_UN)

    @contextmanager
    def _use_busy_timeout(self, timeout_s: float) -> Iterator[None]:
        self._execute(f"PRAGMA busy_timeout = {max(round(1000 * timeout_s), 0)}")
        try:
            yield
        finally:
            self._execute(f"PRAGMA busy_timeout = {1000 * BUSY_TIMEOUT_S}")

    def _compute_deadline(self, timeout_s: float = BUSY_TIMEOUT_S) -> float:
        return min(time.monotonic() + timeout_s, self._lock_deadline)

    def _execute(self, statement: str, values: tuple[object, ...] = ()) -> list[Any]:
        try:
            return self._connection.execute(statement, values).fetchall()
        except sqlite3.Error as error:
            raise _translate_error(error) from error


class ReadOnlyDatabase(SqliteDatabase):
    """A connection for a full or read-only disk, where SQLite cannot create its lock file.

    It takes no lock and does not migrate. A snapshot raises StoreError if the file was modified.
    """

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        with super().snapshot():
            yield
        if self._path.stat().st_mtime_ns != self._initial_mtime_ns:
            raise StoreError("the database was written while it was being read; try again")

    def _connect(self) -> sqlite3.Connection:
        self._initial_mtime_ns = self._path.stat().st_mtime_ns
        # A leftover write-ahead log holds commits, which `immutable` would not read.
        uri_option = "vfs=unix-none" if self._wal_path.exists() else "immutable=1"
        uri = f"{self._path.absolute().as_uri()}?mode=ro&{uri_option}"
        connection = sqlite3.connect(uri, uri=True, isolation_level=None, check_same_thread=False)
        connection.execute("PRAGMA locking_mode = EXCLUSIVE")  # keeps the WAL index in memory
        return connection

    def _initialize_connection(self) -> None:
        pass


def build_empty_database(epoch: str, key: MasterKey) -> bytes:
    """Return a serialized empty database of the current format, for `epoch` and `key`."""
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as connection:
        for statement in iter_schema_statements(from_version=0):
            connection.execute(statement)
        connection.execute(
            "INSERT INTO meta (epoch, key_fingerprint) VALUES (?, ?)", (epoch, key.fingerprint)
        )
        settings = GallerySettings(retention=DEFAULT_RETENTION)
        connection.execute(UPSERT_SETTINGS, encode_settings(settings, key))
        return connection.serialize()


def iter_schema_statements(from_version: int, to_version: int = STORE_FORMAT) -> Iterator[str]:
    """Yield the statements that migrate the schema from `from_version` to `to_version`.

    They are yielded individually, because sqlite3 commits before it runs a whole script.
    """
    statement = ""
    for version in range(from_version + 1, to_version + 1):
        script = (files(__package__) / f"schema/{version}.sql").read_text()
        for line in script.splitlines(keepends=True):
            statement += line
            if sqlite3.complete_statement(statement):
                yield statement
                statement = ""


def _translate_error(error: sqlite3.Error) -> StoreError:
    primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return _ERROR_TYPES.get(primary_code, StoreError)(str(error))
