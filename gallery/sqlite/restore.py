"""Restore of a backup that preserves every change known to have been made after it."""

import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from rangegate.common.errors import SetupError
from rangegate.common.files import fsync_path, write_private_file
from rangegate.common.privileges import get_os_user
from rangegate.common.timestamps import get_current_timestamp
from rangegate.gallery.crypto.keys import MasterKey
from rangegate.gallery.errors import DataCorruptionError, StoreError
from rangegate.gallery.merge.groups import merge_groups, update_members
from rangegate.gallery.merge.people import MergeResult, merge_people
from rangegate.gallery.repositories.settings import DEFAULT_RETENTION, GallerySettings, Retention
from rangegate.gallery.sqlite.backup import BackupReader, iter_row_batches
from rangegate.gallery.sqlite.database import SqliteDatabase
from rangegate.gallery.sqlite.store import (
    CORRUPT_DATABASE_PREFIX,
    DATABASE_FILE,
    KEY_FILE,
    RESTORE_DIRECTORY,
    TEMP_FILE,
    SqliteRepositories,
    acquire_file_lock,
)


class RestoreResult(NamedTuple):
    """The outcome of a restore. The field names are keys of the command's JSON output."""

    taken: str  # timestamp of the backup
    people: int
    epoch: str
    new_epoch: bool
    notes: list[str]


def restore_backup(
    path: Path, state_directory: Path, key_file: Path | None = None, given_key: Path | None = None
) -> RestoreResult:
    """Restore the backup at `path` into `state_directory`, merging it with any existing state.

    `key_file` is the location of the state's key, if it is not in `state_directory`. `given_key` is
    a copy of that key, which is installed if the key file is missing.
    """
    key_path = key_file or state_directory / KEY_FILE
    with path.open("rb") as file:
        backup = BackupReader(file)
        key = _load_backup_key(backup.header.key_fingerprint, key_path, given_key)
        backup.verify_chunks(key)
        state_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        with acquire_file_lock(state_directory, blocking=False), ExitStack() as cleanup:
            current, is_intact = _open_existing_database(state_directory / DATABASE_FILE, key)
            if current:
                cleanup.callback(current.close)
            temp_directory = cleanup.enter_context(_create_temp_directory(state_directory))
            temp_database = temp_directory / DATABASE_FILE
            backup.extract_database(key, temp_database)
            with closing(_open_repositories(temp_database, key)) as restored:
                target = current if current and is_intact else restored
                with target.database.transaction():
                    if target is restored:
                        notes = _start_new_epoch(restored, current, backup.header.time)
                    else:
                        notes = _merge_backup(restored, target, backup.header.time)
                    target.audit.record_change(
                        "restore", None, by=get_os_user(), taken=backup.header.time
                    )
                target.database.truncate_wal()
                person_count = len(target.people.list_people())
                epoch = target.database.read_counters().epoch
            if given_key and not key_path.exists():
                write_private_file(state_directory / TEMP_FILE, given_key.read_bytes())
                (state_directory / TEMP_FILE).rename(key_path)
            if not is_intact:
                if current:
                    current.close()
                notes += _install_database(temp_database, state_directory)
    return RestoreResult(
        taken=backup.header.time,
        people=person_count,
        epoch=epoch,
        new_epoch=not is_intact,
        notes=notes,
    )


def _load_backup_key(fingerprint: str, key_path: Path, key_copy: Path | None) -> MasterKey:
    """Return the key with `fingerprint`, which each of `key_path` and `key_copy` must hold.

    Either file may be absent, but not both.
    """
    key_paths = [key_path] if key_path.exists() else []
    if key_copy:
        key_paths.append(key_copy)
    if not key_paths:
        raise SetupError(
            f"the backup needs key {fingerprint}; pass your copy of it with --key FILE"
        )
    for path in key_paths:
        try:
            keys = MasterKey.read_key_file(path)
        except OSError as error:
            raise SetupError(str(error)) from error
        if fingerprint not in keys:
            advice = "; restore into an empty state directory" if path == key_path else ""
            raise SetupError(
                f"wrong key: the backup needs {fingerprint}, and {path} is {min(keys)}{advice}"
            )
    return keys[fingerprint]


def _open_repositories(path: Path, key: MasterKey) -> SqliteRepositories:
    return SqliteRepositories(SqliteDatabase(path, [key.fingerprint]), {key.fingerprint: key})


def _open_existing_database(path: Path, key: MasterKey) -> tuple[SqliteRepositories | None, bool]:
    """Return the database at `path` if it opens, and whether it passes the integrity check."""
    current = None
    try:
        if path.exists():
            current = _open_repositories(path, key)
            return current, current.database.run("PRAGMA integrity_check(1)") == [("ok",)]
    except DataCorruptionError:
        pass
    except StoreError as error:
        raise SetupError(f"cannot open the gallery in {path.parent}: {error}") from error
    return current, False


@contextmanager
def _create_temp_directory(state_directory: Path) -> Iterator[Path]:
    """Yield an empty temporary directory inside `state_directory`, and delete it afterwards."""
    directory = state_directory / RESTORE_DIRECTORY
    shutil.rmtree(directory, ignore_errors=True)  # left by an interrupted restore
    directory.mkdir(0o700)
    try:
        yield directory
    finally:
        shutil.rmtree(directory)


def _merge_backup(
    restored: SqliteRepositories, current: SqliteRepositories, backup_time: str
) -> list[str]:
    """Merge `restored` into `current`, and return notes for the operator.

    The current clients and operators are left unchanged, so revocations remain in effect.
    """
    backup_counters = restored.database.read_counters()
    current_counters = current.database.read_counters()
    settings = _select_settings(restored, current, backup_time)
    has_all_records = current.audit.extend_chain(restored.audit.iter_records())
    if backup_counters.epoch == current_counters.epoch:
        current.database.run(
            "UPDATE meta SET seq = ?", max(backup_counters.seq, current_counters.seq)
        )
    group_conflicts = merge_groups(restored, current)
    result = _merge_people(restored, current)
    result.notes += update_members(current, group_conflicts)
    if settings.retention != current.settings.read_settings().retention:
        result.notes.append("the retention is the backup's longer one; see `rangegate settings`")
    current.settings.write_settings(settings, get_os_user())
    for table in "frame_batches", "adjustment", "revocations":
        _merge_table(restored, current, table)
    newer_person_notes = [
        f"{person.name} was enrolled or changed after the backup, and is kept as they are now"
        for person in result.newer_in_target
    ]
    if not has_all_records:
        result.notes.append(
            "some audit records are only in the backup, because this log does not lead up to them;"
            " to read them, restore it into an empty state directory"
        )
    return newer_person_notes + result.notes


def _merge_people(source: SqliteRepositories, target: SqliteRepositories) -> MergeResult:
    if source.replica.get_server_url() or target.replica.get_server_url():
        return MergeResult(
            ["this door takes its people from the server, and will catch up from there"]
        )
    return merge_people(source, target, from_door=False)


def _select_settings(
    restored: SqliteRepositories, current: SqliteRepositories, backup_time: str
) -> GallerySettings:
    """Return the current settings if they were changed after `backup_time`.

    Otherwise the backup's settings replace default values. The current state may be an empty one
    that a daemon has just created, whose default retention would erase the restored records.
    """
    backup_settings = restored.settings.read_settings()
    current_settings = current.settings.read_settings()
    epoch = restored.database.read_counters().epoch
    if any(current.audit.iter_records(kind="settings", since=backup_time, epoch=epoch)):
        return current_settings

    def select_days(
        backup_days: float | None, current_days: float | None, default_days: float | None
    ) -> float | None:
        is_backup_longer = backup_days is None or backup_days > (default_days or 0)
        return backup_days if current_days == default_days and is_backup_longer else current_days

    retention = map(
        select_days,
        backup_settings.retention,
        current_settings.retention,
        DEFAULT_RETENTION,
        strict=True,
    )
    return GallerySettings(
        current_settings.time_zone or backup_settings.time_zone, Retention(*retention)
    )


def _merge_table(source: SqliteRepositories, target: SqliteRepositories, table: str) -> None:
    """Insert the rows of `table` in `source` whose primary keys `target` lacks."""
    for _, columns, rows in iter_row_batches(source.database, table):
        placeholders = ", ".join("?" * len(columns))
        target.database.run_many(f"INSERT OR IGNORE INTO {table} VALUES ({placeholders})", rows)


def _start_new_epoch(
    restored: SqliteRepositories, corrupt: SqliteRepositories | None, backup_time: str
) -> list[str]:
    """Prepare `restored` to replace a missing or `corrupt` database; return notes for the operator.

    Whatever `corrupt` can still read is carried over. The latest `seq` is uncertain, so a new epoch
    begins.
    """
    notes: list[str] = []
    group_conflicts: list[str] = []  # names of groups

    def try_recover(description: str, step: Callable[[SqliteRepositories], object]) -> bool:
        """Run `step` on the corrupt database. On failure, add a note and return False."""
        if corrupt:
            with suppress(StoreError, ValueError), restored.database.transaction():
                step(corrupt)
                return True
        notes.append(f"{description} after {backup_time} are not known here")
        return False

    def replace_table(table: str, source: SqliteRepositories) -> None:
        restored.database.run(f"DELETE FROM {table}")
        _merge_table(source, restored, table)

    def copy_people(source: SqliteRepositories) -> None:
        if (url := source.replica.get_server_url()) and not restored.replica.get_server_url():
            restored.replica.reset_replica(url)  # the backup predates the move to a server
        notes.extend(_merge_people(source, restored).notes)
        notes.extend(update_members(restored, group_conflicts))
        for clock_row in source.database.run("SELECT believed_time, boot_id, uptime_s FROM meta"):
            restored.database.run(
                "UPDATE meta SET believed_time = ?, boot_id = ?, uptime_s = ?", *clock_row
            )

    def copy_settings(source: SqliteRepositories) -> None:
        restored.settings.write_settings(
            _select_settings(restored, source, backup_time), get_os_user()
        )

    def copy_audit_records(source: SqliteRepositories) -> None:
        restored.audit.extend_chain(source.audit.iter_records())

    def copy_groups(source: SqliteRepositories) -> None:
        group_conflicts.extend(merge_groups(source, restored))

    try_recover("audit records", copy_audit_records)
    if corrupt:
        try_recover("changes to settings", copy_settings)
    restored.database.run("UPDATE meta SET epoch = ?, seq = 0", uuid.uuid4().hex)
    if corrupt:
        try_recover("changes to groups", copy_groups)
        try_recover(
            "removals of doors", lambda source: _merge_table(source, restored, "revocations")
        )
        try_recover("frames seen", lambda source: _merge_table(source, restored, "frame_batches"))
    if not try_recover("removals, rule changes and enrolments", copy_people):
        notes[-1] += "; repeat them before you start the daemon"
    if restored.replica.get_server_url():
        # The replica may hold people removed since, and audit record ids may be reused.
        restored.replica.mark_synced("")
        restored.replica.set_last_pushed_id(0)
        notes.append("nobody passes this door until it has synced with the server")
    if not try_recover("changes to clients", partial(replace_table, "clients")):
        for client in restored.clients.list_clients():
            if client.uid is None:
                notes.append(f"client {client.name} has access, as it had then")
            else:  # on another machine that uid may belong to a different user
                restored.clients.revoke_client(client.name)
                notes.append(f"client {client.name} was local user {client.uid}; add it again")
    operator_names = [name for (name,) in restored.database.run("SELECT name FROM operators")]
    copy_operators = partial(replace_table, "operators")
    if (corrupt or operator_names) and not try_recover("changes to operators", copy_operators):
        notes += [f"operator {name} can sign in, as they could then" for name in operator_names]
    return notes


def _install_database(temp_database: Path, state_directory: Path) -> list[str]:
    """Move `temp_database` into place, and retain a corrupt database under another name."""
    database = state_directory / DATABASE_FILE
    timestamp = get_current_timestamp().replace(":", "")
    corrupt_path = state_directory / f"{CORRUPT_DATABASE_PREFIX}{timestamp}"
    for suffix in "-wal", "-shm", "":
        with suppress(FileNotFoundError):
            os.rename(f"{database}{suffix}", f"{corrupt_path}{suffix}")
    fsync_path(temp_database)
    temp_database.rename(database)
    fsync_path(state_directory)
    if corrupt_path.exists():
        return [
            f"the damaged database is kept as {corrupt_path}; it holds templates, so delete it soon"
        ]
    return []
