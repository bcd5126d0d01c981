"""The key hierarchy: a master key wraps one data key per person and one per recording."""

import hmac
import os
from collections.abc import Sequence
from copy import copy
from pathlib import Path
from typing import NamedTuple, Self

import msgspec
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from rangegate.gallery.crypto.cipher import NONCE_BYTES, RecordCipher
from rangegate.gallery.errors import DataCorruptionError

KEY_BYTES = 32
WRAPPED_KEY_BYTES = NONCE_BYTES + KEY_BYTES + 16  # the GCM tag has 16 bytes


class _RetiredAuditKey(msgspec.Struct, frozen=True):
    audit_key: bytes = msgspec.field(name="audit")
    # The id of the last audit record that this key may have authenticated.
    last_record_id: int = msgspec.field(name="last_record")


class _KeyHistory(msgspec.Struct, frozen=True):
    """The keys that survive a rotation. None of them decrypts biometric data.

    Names and frames are stored only as digests, which cannot be recomputed under a new key.
    """

    name_digest_key: bytes = msgspec.field(name="names")
    frame_digest_key: bytes = msgspec.field(name="frames")
    envelope_key: bytes = msgspec.field(name="envelopes")
    retired_audit_keys: tuple[_RetiredAuditKey, ...] = msgspec.field(name="retired", default=())


class MasterKey:
    """Derives a separate subkey from `secret` for each purpose, by HMAC-SHA256.

    `is_local` selects the labels of a checkpoint's store (format 3 and later) instead of those of a
    site's server. Changing a label makes stored data unreadable.
    """

    def __init__(self, secret: bytes, *, is_local: bool = False) -> None:
        def derive_key(label: str) -> bytes:
            return hmac.digest(secret, label.encode(), "sha256")

        self.secret = secret
        self.fingerprint = derive_key("name")[:8].hex()
        self.curve_secret = derive_key("curve")
        self._person_key_cipher = AESGCM(derive_key("signed people" if is_local else "people"))
        self._recording_key_cipher = AESGCM(derive_key("recordings"))
        self._history_cipher = AESGCM(derive_key("bequests"))
        self._audit_key = derive_key("audit")
        self._row_key = derive_key("rows")
        self._backup_key = derive_key("backups")
        self._history = _KeyHistory(
            name_digest_key=derive_key("removed names"),
            frame_digest_key=derive_key("frames"),
            envelope_key=derive_key("envelopes"),
        )

    @staticmethod
    def generate_secret() -> bytes:
        return os.urandom(KEY_BYTES)

    @classmethod
    def read_key_file(cls, path: Path) -> dict[str, Self]:
        """Return the keys in `path` by fingerprint. An interrupted rotation leaves two."""
        if not path.exists():
            raise FileNotFoundError(f"its key {path} is missing; put it back from your copy")
        if path.stat().st_size not in (KEY_BYTES, 2 * KEY_BYTES):
            raise OSError(f"wrong key: {path} is not {KEY_BYTES} bytes long")
        content = path.read_bytes()
        keys = (
            cls(secret, is_local=True) for secret in (content[:KEY_BYTES], content[-KEY_BYTES:])
        )
        return {key.fingerprint: key for key in keys}

    def export_key_history(self, successor: MasterKey, last_record_id: int) -> bytes:
        """Encrypt the digest keys and retired audit keys under `successor`.

        The result is stored in `meta.inheritance`. This key retires at `last_record_id`.
        """
        retired_keys = (
            *self._history.retired_audit_keys,
            _RetiredAuditKey(self._audit_key, last_record_id),
        )
        encoded_history = msgspec.msgpack.encode(
            msgspec.structs.replace(self._history, retired_audit_keys=retired_keys)
        )
        return RecordCipher(successor._history_cipher, 0).encrypt("inheritance", encoded_history)

    def with_key_history(self, encrypted_history: bytes | None) -> Self:
        """Return a copy that uses `encrypted_history`, the result of `export_key_history`."""
        key = copy(self)
        if encrypted_history:
            try:
                encoded_history = RecordCipher(self._history_cipher, 0).decrypt(
                    "inheritance", encrypted_history
                )
            except DataCorruptionError:
                raise DataCorruptionError("its key history is damaged") from None
            key._history = msgspec.msgpack.decode(encoded_history, type=_KeyHistory)
        return key

    def is_successor_of(self, other: MasterKey) -> bool:
        """Return whether `other` is this key, or one that was rotated into it."""
        retired_keys = [retired.audit_key for retired in self._history.retired_audit_keys]
        return other._audit_key in (self._audit_key, *retired_keys)

    def wrap_digest_key(self, other: MasterKey) -> bytes:
        """Encrypt the key of `other`'s name digests, under a key that survives rotation."""
        return self._create_digest_key_cipher().encrypt(
            "digest key", other._history.name_digest_key
        )

    def with_digest_key(self, wrapped_key: bytes) -> Self:
        """Return a copy whose name digests use the key from `wrap_digest_key`."""
        key = copy(self)
        digest_key = self._create_digest_key_cipher().decrypt("digest key", wrapped_key)
        key._history = msgspec.structs.replace(self._history, name_digest_key=digest_key)
        return key

    def _create_digest_key_cipher(self) -> RecordCipher:
        wrapping_key = hmac.digest(self._history.name_digest_key, b"\xffdigest keys", "sha256")
        return RecordCipher(AESGCM(wrapping_key), 0)

    @property
    def envelope_secret(self) -> bytes:
        return self._history.envelope_key

    def generate_wrapped_person_key(self, row_id: int) -> bytes:
        return self.wrap_person_key(row_id, self.generate_secret())

    def create_person_cipher(self, row_id: int, wrapped_key: bytes) -> RecordCipher:
        return RecordCipher(self._person_key_cipher, row_id).unwrap_cipher(wrapped_key)

    def unwrap_person_key(self, row_id: int, wrapped_key: bytes | None) -> bytes | None:
        """Return the data key in `wrapped_key`, or None if it is erased or corrupt."""
        try:
            return RecordCipher(self._person_key_cipher, row_id).decrypt("key", wrapped_key or b"")
        except DataCorruptionError:
            return None

    def wrap_person_key(self, row_id: int, key: bytes) -> bytes:
        return RecordCipher(self._person_key_cipher, row_id).encrypt("key", key)

    def generate_wrapped_recording_key(self, recording_id: int) -> bytes:
        return RecordCipher(self._recording_key_cipher, recording_id).encrypt(
            "key", self.generate_secret()
        )

    def rewrap_recording_key(
        self, recording_id: int, wrapped_key: bytes, successor: MasterKey
    ) -> bytes:
        key = RecordCipher(self._recording_key_cipher, recording_id).decrypt("key", wrapped_key)
        return RecordCipher(successor._recording_key_cipher, recording_id).encrypt("key", key)

    def create_recording_cipher(self, recording_id: int, wrapped_key: bytes) -> RecordCipher:
        return RecordCipher(self._recording_key_cipher, recording_id).unwrap_cipher(wrapped_key)

    def compute_audit_mac(self, message: bytes) -> bytes:
        return hmac.digest(self._audit_key, message, "sha256")

    def verify_audit_mac(self, message: bytes, mac: bytes, record_id: int | None) -> bool:
        """Verify `mac` under the current key, or a key that was not yet retired at `record_id`."""
        retired_keys = (
            retired.audit_key
            for retired in self._history.retired_audit_keys
            if record_id and record_id <= retired.last_record_id
        )
        return any(
            hmac.digest(key, message, "sha256") == mac for key in (*retired_keys, self._audit_key)
        )

    def compute_row_mac(self, table: str, values: Sequence[object]) -> bytes:
        return hmac.digest(self._row_key, msgspec.json.encode((table, *values)), "sha256")

    def create_backup_cipher(self, header: bytes) -> AESGCM:
        """Return the cipher of one backup file. Its key depends on every byte of `header`."""
        return AESGCM(hmac.digest(self._backup_key, header, "sha256"))

    def digest_name(self, name: str) -> bytes:
        return hmac.digest(self._history.name_digest_key, name.encode(), "sha256")[:16]

    def digest_frame(self, frame: memoryview) -> bytes:
        return hmac.digest(self._history.frame_digest_key, frame, "sha256")[:16]


class KeyRotationResult(NamedTuple):
    key: MasterKey
    retired_key_path: Path
    unreached_doors: Sequence[str] = ()  # a site's doors that cannot receive the new key
