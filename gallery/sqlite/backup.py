"""Backup file format: a header that identifies the key, then table rows in encrypted chunks.

Each chunk is a 4-byte length and AES-256-GCM ciphertext, with the chunk index as its nonce. An
empty chunk terminates the file, so a truncated, reordered or spliced file fails verification.
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from itertools import chain, count
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec
from cryptography.exceptions import InvalidTag

from rangegate.common.errors import SetupError
from rangegate.common.files import atomic_write, write_private_file
from rangegate.common.privileges import get_os_user
from rangegate.common.timestamps import get_current_timestamp
from rangegate.gallery.crypto.cipher import NONCE_BYTES
from rangegate.gallery.crypto.keys import MasterKey
from rangegate.gallery.errors import RefusedError, StoreError
from rangegate.gallery.repositories.database import quote_columns
from rangegate.gallery.sqlite.database import STORE_FORMAT, SqliteDatabase, iter_schema_statements
from rangegate.gallery.sqlite.store import DATABASE_FILE, Store

BACKUP_MAGIC = b"rangegate backup\n"
MAX_HEADER_BYTES = 1024
MAX_CHUNK_BYTES = 64 << 20
CHUNK_ROWS = 64

# Primary key by table. Recordings are excluded, so that no copy outlives their retention period.
# So are template updates, which a door learns again.
BACKUP_TABLES = {
    "meta": "id",
    "people": "id",
    "person_keys": "person",
    "templates": "person",
    "signatures": "person",
    "adjustment": "id",
    "audit": "id",
    "frames": "digest",  # before format 4
    "frame_batches": "id",
    "clients": "name",
    "groups": "name",
    "removed_groups": "name_key",
    "settings": "id",
    "revocations": "token",
    "operators": "name",
    "replica": "id",
    "withheld": "person",
}


class BackupHeader(msgspec.Struct, frozen=True):
    format_version: int = msgspec.field(name="format")  # of the store
    key_fingerprint: str = msgspec.field(name="key")
    time: str
    salt: str


class RowBatch(NamedTuple):
    table: str
    columns: list[str]
    values: list[Any]


class BackupResult(NamedTuple):
    header: BackupHeader
    audit_error: str | None  # why the backup could not be recorded in the audit log


def write_backup(store: Store, path: Path, *, overwrite: bool = False) -> BackupResult:
    """Write a consistent snapshot of `store` to `path`, atomically."""
    _check_output_path(store, path, overwrite=overwrite)
    database = store.database
    header = BackupHeader(
        format_version=database.format_version,
        key_fingerprint=store.key.fingerprint,
        time=get_current_timestamp(),
        salt=os.urandom(16).hex(),
    )
    header_line = msgspec.json.encode(header) + b"\n"
    cipher = store.key.create_backup_cipher(header_line)
    with atomic_write(path) as temp_path, temp_path.open("wb") as file:
        file.write(BACKUP_MAGIC + header_line)
        with database.snapshot():
            chunks = chain(map(msgspec.msgpack.encode, _iter_all_row_batches(database)), [b""])
            for chunk_index, chunk in enumerate(chunks):
                ciphertext = cipher.encrypt(chunk_index.to_bytes(NONCE_BYTES), chunk, None)
                file.write(len(ciphertext).to_bytes(4) + ciphertext)
        _check_output_path(store, path, overwrite=overwrite)
    try:
        with database.transaction():
            store.audit.record_change("backup", None, by=get_os_user(), taken=header.time)
        database.truncate_wal(timeout_s=0)  # drop old pages of people removed during the backup
    except StoreError as error:  # a backup must succeed even on a full or failing disk
        return BackupResult(header, audit_error=str(error))
    return BackupResult(header, audit_error=None)


class BackupReader:
    """Reader for an open backup file. An invalid or corrupt file raises SetupError."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        if file.read(len(BACKUP_MAGIC)) != BACKUP_MAGIC:
            raise SetupError(f"{file.name} is not a rangegate backup")
        self._header_line = file.readline(MAX_HEADER_BYTES)
        try:
            self.header = msgspec.json.decode(self._header_line, type=BackupHeader)
        except ValueError, msgspec.DecodeError:
            raise self._make_corruption_error() from None
        if self.header.format_version > STORE_FORMAT:
            raise SetupError(
                f"the backup's format is {self.header.format_version} and the newest supported"
                f" is {STORE_FORMAT}; upgrade rangegate"
            )

    def verify_chunks(self, key: MasterKey) -> None:
        """Authenticate every chunk with `key`."""
        for _ in self._iter_chunks(key):
            pass

    def extract_database(self, key: MasterKey, path: Path) -> None:
        """Create a database at `path` in the backup's format, to be migrated when it is opened."""
        version = self.header.format_version
        write_private_file(path, b"")
        try:
            with closing(sqlite3.connect(path)) as connection:
                connection.execute("PRAGMA journal_mode = OFF")
                connection.execute("PRAGMA secure_delete = ON")
                for statement in iter_schema_statements(from_version=0, to_version=version):
                    connection.execute(statement)
                for chunk in self._iter_chunks(key):
                    table, columns, values = msgspec.msgpack.decode(chunk, type=RowBatch)
                    placeholders = ", ".join("?" * len(columns))
                    connection.executemany(
                        f"INSERT INTO {table} ({quote_columns(columns)}) VALUES ({placeholders})",
                        values,
                    )
                connection.commit()
        except sqlite3.Error as error:
            raise StoreError(f"cannot unpack the backup: {error}") from error

    def _iter_chunks(self, key: MasterKey) -> Iterator[bytes]:
        cipher = key.create_backup_cipher(self._header_line)
        self._file.seek(len(BACKUP_MAGIC + self._header_line))
        for chunk_index in count():
            size = min(int.from_bytes(self._file.read(4)), MAX_CHUNK_BYTES)
            try:
                chunk = cipher.decrypt(
                    chunk_index.to_bytes(NONCE_BYTES), self._file.read(size), None
                )
            except InvalidTag:
                raise self._make_corruption_error() from None
            if not chunk:
                return
            yield chunk

    def _make_corruption_error(self) -> SetupError:
        return SetupError(f"{self._file.name} is truncated or damaged; nothing was changed")


def iter_row_batches(database: SqliteDatabase, table: str) -> Iterator[RowBatch]:
    """Yield all rows of `table` in primary key order, in batches of up to CHUNK_ROWS."""
    columns = [name for (name,) in database.run("SELECT name FROM pragma_table_info(?)", table)]
    primary_key = BACKUP_TABLES[table]
    select_clause = f"SELECT {quote_columns(columns)} FROM {table}"
    page_clause = f"ORDER BY {primary_key} LIMIT {CHUNK_ROWS}"
    rows = database.run(f"{select_clause} {page_clause}")
    while rows:
        yield RowBatch(table, columns, rows)
        rows = database.run(
            f"{select_clause} WHERE {primary_key} > ? {page_clause}",
            rows[-1][columns.index(primary_key)],
        )


def _iter_all_row_batches(database: SqliteDatabase) -> Iterator[RowBatch]:
    """Yield the rows of the backup tables. An unmigrated `database` lacks the newer tables."""
    existing_tables = {name for (name,) in database.run("SELECT name FROM sqlite_schema")}
    for table in BACKUP_TABLES:
        if table in existing_tables:
            yield from iter_row_batches(database, table)


def _check_output_path(store: Store, path: Path, *, overwrite: bool) -> None:
    """Raise RefusedError unless `path` is unused, or is a backup and `overwrite` is set."""
    if not path.parent.is_dir():
        raise RefusedError(f"there is no directory {path.parent}")
    is_in_state_directory = path.resolve().parent == store.state_directory.resolve()
    if is_in_state_directory and path.name.startswith(DATABASE_FILE):
        raise RefusedError(f"{path} is a name that the database uses; choose another")
    if not os.path.lexists(path):
        return
    if not overwrite:
        raise RefusedError(f"{path} exists; choose another name, or pass --overwrite")
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(BACKUP_MAGIC)) == BACKUP_MAGIC:
                return
    raise RefusedError(f"{path} is not a backup, so it will not be overwritten")
