"""Store the Secure Channel base key (SCBK) as 32 hex digits, the form that panels accept."""

import hashlib
import os
import re
from pathlib import Path

from rangegate.common.errors import SetupError
from rangegate.common.files import (
    atomic_write,
    get_systemd_credential_path,
    is_group_or_world_accessible,
    write_private_file,
)

CREDENTIAL_NAME = "scbk"
KEY_BYTES = 16
MAX_FILE_BYTES = 4096
DEFAULT_KEYS = (bytes(range(0x30, 0x40)), bytes(KEY_BYTES))  # SCBK-D is published in the standard
KEY_CREATION_HINT = "make one with `rangegate osdp-key FILE`"


class BaseKeyStore:
    """The configured base key, or the rotated key that the panel has set since."""

    def __init__(self, key_file: Path | None) -> None:
        credential = get_systemd_credential_path(CREDENTIAL_NAME)
        if key_file:
            configured_key, directory = _read_key(key_file), key_file.parent
        elif credential:  # read-only, so a rotated key goes in the unit's state directory
            configured_key = _read_key(credential)
            directory = Path(os.environ.get("STATE_DIRECTORY") or credential.parent)
        else:
            raise SetupError(f"Secure Channel is required: give --scbk-file; {KEY_CREATION_HINT}")
        # Named by the configured key's hash, so that configuring another key resets the rotation.
        self.rotated_key_path = (
            directory / f"{hashlib.sha256(configured_key).hexdigest()[:16]}.scbk"
        )
        self.current_key = (
            _read_key(self.rotated_key_path) if self.rotated_key_path.exists() else configured_key
        )
        self._pending_key_path = self.rotated_key_path.with_suffix(".proposed")
        self._pending_key = (
            _read_key(self._pending_key_path) if self._pending_key_path.exists() else None
        )

    @property
    def candidate_keys(self) -> list[bytes]:
        """The keys that the panel may hold, most likely first."""
        return [self._pending_key, self.current_key] if self._pending_key else [self.current_key]

    def save_pending_key(self, key: bytes) -> None:
        """Persist a `key` that the panel has sent but not yet used. Raises OSError."""
        if key not in DEFAULT_KEYS:
            with atomic_write(self._pending_key_path) as temporary_file:
                _write_key(temporary_file, key)
            self._pending_key = key

    def commit_key(self, key: bytes) -> None:
        """Durably store `key` as the current key. Raises OSError."""
        self._pending_key = None
        with atomic_write(self.rotated_key_path) as temporary_file:
            _write_key(temporary_file, key)
        self.current_key = key
        self._pending_key_path.unlink(missing_ok=True)

    def get_or_create_reader_key(self) -> bytes:
        """Return the card reader's key, which is separate because it is on the unsecured side."""
        if not (path := self.rotated_key_path.with_name("reader.scbk")).exists():
            create_base_key(path)
        return _read_key(path)


def create_base_key(path: Path) -> None:
    _write_key(path, os.urandom(KEY_BYTES))


def _write_key(path: Path, key: bytes) -> None:
    write_private_file(path, f"{key.hex()}\n".encode(), exclusive=True)


def _read_key(path: Path) -> bytes:
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            is_exposed = is_group_or_world_accessible(path)
            digits = re.sub(r"[\s:-]", "", file.read(MAX_FILE_BYTES))
    except OSError as error:
        # Omit `path`, which may be a key that was passed by mistake.
        raise SetupError(
            f"the Secure Channel key file: {error.strerror}; {KEY_CREATION_HINT}"
        ) from None
    if is_exposed:
        raise SetupError(f"other users can reach the key {path}; run chmod 600 on it")
    if not re.fullmatch(r"[0-9a-fA-F]{32}", digits):
        raise SetupError(f"the key {path} is not 32 hex digits in UTF-8; {KEY_CREATION_HINT}")
    if (key := bytes.fromhex(digits)) in DEFAULT_KEYS:
        raise SetupError(f"the key {path} is a default that everybody knows; {KEY_CREATION_HINT}")
    return key
