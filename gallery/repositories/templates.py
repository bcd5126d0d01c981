"""Encrypted storage of each person's data key, template and cached index features, as bytes."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from rangegate.gallery.crypto.keys import WRAPPED_KEY_BYTES, MasterKey
from rangegate.gallery.errors import DataCorruptionError
from rangegate.gallery.repositories.database import SqlDatabase
from rangegate.gallery.repositories.models import Person, PersonChange


class IndexFeatures(NamedTuple):
    version: str
    data: bytes

    def has_version(self, version: str) -> bool:
        """Return whether these features have `version`, or an extension such as `version+more`."""
        return self.version == version or self.version.startswith(f"{version}+")


class TemplateRepository:
    """`PeopleRepository` writes and erases templates in the transaction that audits the change."""

    def __init__(self, database: SqlDatabase, key: MasterKey) -> None:
        self._database = database
        self._key = key

    def read_template(self, row_id: int) -> bytes:
        rows = self._database.run(
            "SELECT sealed_key, sealed FROM person_keys JOIN templates USING (person)"
            " WHERE person = ?",
            row_id,
        )
        if not rows:
            raise DataCorruptionError(f"person {row_id} has no template")
        [(wrapped_key, ciphertext)] = rows
        return self._key.create_person_cipher(row_id, wrapped_key).decrypt("template", ciphertext)

    def try_read_template(self, person: Person | None) -> bytes | None:
        with suppress(DataCorruptionError):
            return self.read_template(person.row_id) if person else None
        return None

    def read_person_key(self, row_id: int) -> bytes | None:
        """Return the data key of `row_id`, or None if it is erased or corrupt."""
        rows = self._database.run("SELECT sealed_key FROM person_keys WHERE person = ?", row_id)
        return self._key.unwrap_person_key(row_id, rows[0][0]) if rows else None

    def compute_fingerprint(self, person: Person | None) -> str:
        """Return a value that changes with each template write, and is equal in all replicas."""
        key = self.read_person_key(person.row_id) if person else None
        return hashlib.sha256(key).hexdigest()[:16] if key else ""

    def write_template(self, row_id: int, template: bytes) -> None:
        # A fresh key each time, so that stray copies of the old template stay unreadable.
        wrapped_key = self._key.generate_wrapped_person_key(row_id)
        self._write_person_key(row_id, wrapped_key)
        self._database.run("DELETE FROM signatures WHERE person = ?", row_id)
        cipher = self._key.create_person_cipher(row_id, wrapped_key)
        self._database.run(
            "INSERT INTO templates VALUES (?, ?)"
            " ON CONFLICT (person) DO UPDATE SET sealed = excluded.sealed",
            row_id,
            cipher.encrypt("template", template),
        )

    def erase_template(self, row_id: int) -> None:
        self._database.run("DELETE FROM templates WHERE person = ?", row_id)
        self._database.run("DELETE FROM signatures WHERE person = ?", row_id)
        self._database.run(
            "UPDATE person_keys SET sealed_key = ? WHERE person = ?",
            bytes(WRAPPED_KEY_BYTES),
            row_id,
        )

    def reencrypt_template(
        self, row_id: int, successor: TemplateRepository, *, keep_person_key: bool
    ) -> None:
        """Re-encrypt the data of `row_id` under the key of `successor`. Corrupt data is skipped."""
        if (key := self.read_person_key(row_id)) is None:
            return
        wrapped_key = successor._key.wrap_person_key(
            row_id, key if keep_person_key else MasterKey.generate_secret()
        )
        if not keep_person_key:
            old_cipher = self._key.create_person_cipher(
                row_id, self._key.wrap_person_key(row_id, key)
            )
            new_cipher = successor._key.create_person_cipher(row_id, wrapped_key)
            for table, purpose in ("templates", "template"), ("signatures", "signature"):
                rows = self._database.run(f"SELECT sealed FROM {table} WHERE person = ?", row_id)
                with suppress(DataCorruptionError):
                    for (ciphertext,) in rows:
                        self._database.run(
                            f"UPDATE {table} SET sealed = ? WHERE person = ?",
                            new_cipher.encrypt(purpose, old_cipher.decrypt(purpose, ciphertext)),
                            row_id,
                        )
        self._write_person_key(row_id, wrapped_key)

    def read_index_features(self, since: int, through: int) -> dict[int, IndexFeatures]:
        """Return the valid cached features by row id, for revisions in (`since`, `through`]."""
        features_by_row_id = {}
        with suppress(DataCorruptionError):  # the caller rebuilds any that are missing
            for row_id, wrapped_key, version, ciphertext in self._database.run(
                "SELECT id, sealed_key, version, sealed FROM people"
                " JOIN person_keys k ON k.person = id JOIN signatures s ON s.person = id"
                " WHERE revision > ? AND revision <= ?",
                since,
                through,
            ):
                with suppress(DataCorruptionError):
                    cipher = self._key.create_person_cipher(row_id, wrapped_key)
                    data = cipher.decrypt("signature", ciphertext)
                    features_by_row_id[row_id] = IndexFeatures(version, data)
        return features_by_row_id

    def find_index_features(self, person: Person) -> IndexFeatures | None:
        """Return the cached features of `person` in any version, or None if absent or corrupt."""
        return self.read_index_features(person.revision - 1, person.revision).get(person.row_id)

    def cache_index_features(
        self, features_by_change: Mapping[PersonChange, IndexFeatures]
    ) -> None:
        """Store rebuilt features, except for people with a newer revision than their change."""
        with self._database.transaction():
            for (row_id, revision, *_), (version, data) in features_by_change.items():
                for (wrapped_key,) in self._database.run(
                    "SELECT sealed_key FROM people JOIN person_keys ON person = id"
                    " WHERE revision = ?",
                    revision,
                ):
                    cipher = self._key.create_person_cipher(row_id, wrapped_key)
                    ciphertext = cipher.encrypt("signature", data)
                    self._database.run(
                        "INSERT INTO signatures VALUES (?, ?, ?) ON CONFLICT (person)"
                        " DO UPDATE SET version = excluded.version, sealed = excluded.sealed",
                        row_id,
                        version,
                        ciphertext,
                    )

    def _write_person_key(self, row_id: int, wrapped_key: bytes) -> None:
        self._database.run(
            "INSERT INTO person_keys VALUES (?, ?)"
            " ON CONFLICT (person) DO UPDATE SET sealed_key = excluded.sealed_key",
            row_id,
            wrapped_key,
        )
