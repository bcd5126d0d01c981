"""Checks the state directory, the gallery, the models and the server connection."""

import os
import shlex
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Literal

import msgspec

from rangegate.common.errors import SetupError
from rangegate.common.files import is_group_or_world_accessible
from rangegate.common.optional_dependencies import require_extra
from rangegate.daemon.config import Config
from rangegate.daemon.loading import is_low_resolution_sensor
from rangegate.daemon.system.model_files import (
    FETCH_COMMAND,
    MISSING_DETECTOR_WARNING,
    MISSING_MODEL_WARNING,
)
from rangegate.daemon.system.paths import DOOR_CREDENTIAL_FILE
from rangegate.gallery.errors import DataCorruptionError, StoreError, UnavailableError
from rangegate.gallery.location import Location
from rangegate.gallery.sqlite.store import DATABASE_FILE, KEY_FILE, Store
from rangegate.matcher.jit import can_cache_kernels
from rangegate.matcher.recognizer import Recognizer

MIN_FREE_MB = 200

CheckName = Literal[
    "config", "key", "clock", "permissions", "disk", "cache", "server", "network", "scanner", "aim"
]


class CheckResult(msgspec.Struct, frozen=True):
    check: CheckName
    level: Literal["ok", "warning", "problem"]
    found: str
    remedy: str | None = None


def check_gallery(state_directory: Path, key_file: Path | None) -> list[CheckResult]:
    """Check that the key decrypts the gallery and every template, and the clock is trusted."""
    key_path = key_file or state_directory / KEY_FILE
    if os.path.exists(state_directory) and not os.access(state_directory, os.R_OK | os.X_OK):
        return [
            CheckResult("key", "problem", f"cannot access {state_directory}", "run this with sudo")
        ]
    if not (state_directory / DATABASE_FILE).exists():
        return [
            CheckResult(
                "key", "warning", f"no gallery in {state_directory}", "enroll someone, or restore"
            )
        ]
    try:
        with Location(state_directory, key_file).open_store(read_only=True) as store:
            return [_check_templates(store, key_path), _check_clock(store)]
    except UnavailableError as error:
        return [CheckResult("key", "problem", str(error), "check the disk, and run doctor again")]
    except SetupError as error:
        remedy = f"put the gallery's own key at {key_path}; if it is there, restore a backup"
        return [CheckResult("key", "problem", str(error), remedy)]
    except DataCorruptionError as error:
        return [
            CheckResult("key", "problem", f"the gallery is damaged: {error}", "restore a backup")
        ]
    except StoreError as error:
        message = f"the gallery cannot be read now: {error}"
        return [CheckResult("key", "problem", message, "check the disk, and run doctor again")]


def check_cache() -> CheckResult:
    if can_cache_kernels():
        return CheckResult("cache", "ok", "compiled code is kept for the next start")
    message = "there is no kernel cache directory, so every start compiles for up to a minute"
    remedy = "set NUMBA_CACHE_DIR to a private, writable directory"
    return CheckResult("cache", "warning", message, remedy)


def check_permissions(
    state_directory: Path, key_file: Path | None, config_file: Path | None
) -> list[CheckResult]:
    problems = [
        CheckResult("permissions", "problem", message, f"{command} {shlex.quote(str(path))}")
        for message, command, path in _iter_permission_problems(
            state_directory, key_file, config_file
        )
    ]
    return problems or [CheckResult("permissions", "ok", "nothing is open to other users")]


def check_disk(state_directory: Path, config: Config) -> CheckResult:
    candidates = (state_directory, *state_directory.absolute().parents)
    directory = next(path for path in candidates if os.path.exists(path))
    free_mb = shutil.disk_usage(directory).free // 10**6
    message = f"{free_mb:,} MB free in {directory}"
    if os.statvfs(directory).f_flag & os.ST_RDONLY:
        remedy = "take a backup, then check the disk: no attempt can be accepted"
        return CheckResult("disk", "problem", f"{directory} is on a read-only disk", remedy)
    if free_mb < MIN_FREE_MB:
        return CheckResult(
            "disk", "problem", message, "free some space: a full disk blocks accepts"
        )
    if config.recording.enabled and free_mb < MIN_FREE_MB + config.recording.max_mb:
        return CheckResult("disk", "warning", message, "free some space, or lower recording.max_mb")
    return CheckResult("disk", "ok", message)


def check_networks(recognizer: Recognizer, config: Config, location: Location) -> CheckResult:
    if recognizer.embedding_model and recognizer.image_detector:
        return CheckResult("network", "ok", "the face network and the image detector are in place")
    if recognizer.embedding_model:
        return CheckResult("network", "warning", MISSING_DETECTOR_WARNING, f"run `{FETCH_COMMAND}`")
    try:
        with location.open_store(read_only=True) as store:
            is_low_resolution = is_low_resolution_sensor(config, store.people)
    except SetupError, StoreError:  # `check_gallery` reports this
        is_low_resolution = is_low_resolution_sensor(config, None)
    if is_low_resolution:
        return CheckResult("network", "warning", MISSING_MODEL_WARNING, f"run `{FETCH_COMMAND}`")
    return CheckResult(
        "network", "ok", f"no face network; a depth camera would need `{FETCH_COMMAND}`"
    )


def check_server(
    url: str, checkpoint: str, credential_file: Path, location: Location
) -> CheckResult:
    try:
        require_extra("postgres", "psycopg")
        from rangegate.gallery.postgres.connection import PostgresConnection
        from rangegate.gallery.postgres.credential import Credential
        from rangegate.gallery.postgres.key_envelopes import authenticate_door

        credential = Credential.read_file(credential_file)
        credential.check_door(checkpoint)
        with ExitStack() as stack:
            store = None
            with suppress(SetupError):  # `check_gallery` reports this
                store = stack.enter_context(location.open_store(read_only=True))
            connection = stack.enter_context(closing(PostgresConnection(url, credential)))
            authenticate_door(connection, credential, store)
    except (SetupError, StoreError) as error:
        remedy = "check server.url, the network, and the file from `rangegate server add-door`"
        return CheckResult("server", "problem", str(error), remedy)
    return CheckResult("server", "ok", f"it admits door {credential.door}")


def _check_templates(store: Store, key_path: Path) -> CheckResult:
    if (integrity_result := store.database.run("PRAGMA quick_check(1)")[0][0]) != "ok":
        raise DataCorruptionError(integrity_result)
    people = store.people.list_people()
    describe_person = store.people.describe_person
    if tampered_names := [describe_person(person) for person in people if person.is_tampered]:
        message = f"these were altered by somebody without the key: {', '.join(tampered_names)}"
        return CheckResult(
            "key", "problem", message, "check each one's name and rules, then enable them"
        )
    corrupt_names = [
        describe_person(person)
        for person in people
        if store.people.templates.try_read_template(person) is None
    ]
    if not corrupt_names:
        return CheckResult("key", "ok", f"{key_path} opens the gallery (people: {len(people)})")
    remedy = "restore a backup, or enroll them again with --replace"
    if store.replica.get_server_url():
        remedy = "run `rangegate server resync`; if that does not help, enroll them with --replace"
    return CheckResult(
        "key", "problem", f"these have a damaged template: {', '.join(corrupt_names)}", remedy
    )


def _check_clock(store: Store) -> CheckResult:
    reading = store.clock.read_time()
    remedy = "set the clock; if it is right, run `rangegate clock --confirm`"
    if reading.doubt:
        message = f"people with dates or schedules are refused, because {reading.doubt}"
        return CheckResult("clock", "problem", message, remedy)
    if reading.warning:
        return CheckResult("clock", "warning", reading.warning, remedy)
    return CheckResult("clock", "ok", "there is no reason to doubt it")


def _iter_permission_problems(
    state_directory: Path, key_file: Path | None, config_file: Path | None
) -> Iterator[tuple[str, str, Path]]:
    """Yield the message, the repair command and the path of each permission problem."""
    for path in config_file, state_directory:
        if path and os.path.exists(path) and path.stat().st_mode & 0o022:
            yield f"other users can change {path}", "chmod go-w", path
    state_files = [
        state_directory / KEY_FILE,
        state_directory / DOOR_CREDENTIAL_FILE,
        *sorted(state_directory.glob(f"{DATABASE_FILE}*")),
    ]
    for path in filter(os.path.exists, [*state_files, key_file] if key_file else state_files):
        if is_group_or_world_accessible(path):
            yield f"other users can open {path}", "chmod 600", path
        if path not in state_files:
            continue
        owner_uid = state_directory.stat().st_uid
        if owner_uid not in (0, path.stat().st_uid):
            yield f"the service cannot open {path}", f"chown {owner_uid}", path
