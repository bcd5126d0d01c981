"""Authenticated encryption of one person's or recording's data."""

import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from rangegate.gallery.errors import DataCorruptionError

NONCE_BYTES = 12


class RecordCipher:
    """AES-256-GCM. Data copied to another `owner_id` or `purpose` fails authentication."""

    def __init__(self, cipher: AESGCM, owner_id: int) -> None:
        self._cipher = cipher
        self._owner_id = owner_id

    def encrypt(self, purpose: str, plaintext: bytes) -> bytes:
        nonce = os.urandom(NONCE_BYTES)
        return nonce + self._cipher.encrypt(nonce, plaintext, self._build_associated_data(purpose))

    def decrypt(self, purpose: str, encrypted: bytes) -> bytes:
        nonce, ciphertext = encrypted[:NONCE_BYTES], encrypted[NONCE_BYTES:]
        try:
            return self._cipher.decrypt(nonce, ciphertext, self._build_associated_data(purpose))
        except InvalidTag, ValueError:
            raise DataCorruptionError(
                f"the {purpose} of person {self._owner_id} is damaged; enroll again with --replace"
            ) from None

    def unwrap_cipher(self, wrapped_key: bytes) -> RecordCipher:
        """Return a cipher for the same owner that uses the data key in `wrapped_key`."""
        return RecordCipher(AESGCM(self.decrypt("key", wrapped_key)), self._owner_id)

    def _build_associated_data(self, purpose: str) -> bytes:
        return f"{purpose}:{self._owner_id}".encode()
