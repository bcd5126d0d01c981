"""The templates that a door has updated from its own views. They never leave this store."""

from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from rangegate.common.timestamps import get_current_timestamp
from rangegate.gallery.crypto.cipher import RecordCipher
from rangegate.gallery.crypto.keys import MasterKey
from rangegate.gallery.errors import DataCorruptionError
from rangegate.gallery.repositories.audit import AuditLog
from rangegate.gallery.repositories.models import Person
from rangegate.gallery.repositories.templates import IndexFeatures
from rangegate.gallery.sqlite.database import SqliteDatabase

_TEMPLATE_PURPOSE, _FEATURES_PURPOSE = "updated template", "updated index features"


class UpdateChange(NamedTuple):
    seq: int
    row_id: int


class TemplateUpdateRepository:
    """Updates are encrypted with the person's data key, and a change of their template erases them.

    A corrupt update counts as absent, so the enrolled template applies.
    """

    def __init__(self, database: SqliteDatabase, key: MasterKey, audit: AuditLog) -> None:
        self._database = database
        self._key = key
        self._audit = audit

    def save_update(
        self, person: Person, template: bytes, features: IndexFeatures, **detail: object
    ) -> bool:
        """Store and audit `template`, unless `person` was enrolled again or removed meanwhile."""
        with self._database.transaction():
            for (wrapped_key,) in self._database.run(
                "SELECT sealed_key FROM people JOIN person_keys ON person = id"
                " WHERE id = ? AND template_revision = ? AND name IS NOT NULL",
                person.row_id,
                person.template_revision,
            ):
                cipher = self._key.create_person_cipher(person.row_id, wrapped_key)
                self._database.run(
                    "INSERT OR REPLACE INTO template_updates VALUES (NULL, ?, ?, ?, ?, ?)",
                    person.row_id,
                    get_current_timestamp(),
                    features.version,
                    cipher.encrypt(_FEATURES_PURPOSE, features.data),
                    cipher.encrypt(_TEMPLATE_PURPOSE, template),
                )
                self._audit.record_change("template_update", person, **detail)
                return True
        return False

    def reset_update(self, person: Person, operator: str) -> bool:
        """Return `person` to their enrolled template. Return whether they had an update."""
        with self._database.transaction():
            if self.get_update_time(person.row_id) is None:
                return False
            # The empty row tells a running daemon of the reset.
            self._database.run(
                "INSERT OR REPLACE INTO template_updates (person) VALUES (?)", person.row_id
            )
            self._audit.record_change("template_reset", person, by=operator)
        return True

    def get_update_time(self, row_id: int) -> str | None:
        rows = self._database.run("SELECT time FROM template_updates WHERE person = ?", row_id)
        return rows[0][0] if rows else None

    def get_last_seq(self) -> int:
        return int(self._database.run("SELECT coalesce(max(seq), 0) FROM template_updates")[0][0])

    def list_changes(self, since: int) -> list[UpdateChange]:
        """Return the updates and resets after the sequence number `since`, oldest first."""
        statement = "SELECT seq, person FROM template_updates WHERE seq > ? ORDER BY seq"
        return [UpdateChange(*row) for row in self._database.run(statement, since)]

    def read_template(self, row_id: int) -> bytes | None:
        for _, cipher, _, ciphertext in self._select_rows("sealed", [row_id]):
            with suppress(DataCorruptionError):
                return cipher.decrypt(_TEMPLATE_PURPOSE, ciphertext)
        return None

    def read_index_features(self, row_ids: Collection[int]) -> dict[int, IndexFeatures]:
        """Return the features of those `row_ids` that have an update, in any version."""
        features = {}
        for row_id, cipher, version, ciphertext in self._select_rows("sealed_features", row_ids):
            with suppress(DataCorruptionError):
                features[row_id] = IndexFeatures(
                    version, cipher.decrypt(_FEATURES_PURPOSE, ciphertext)
                )
        return features

    def cache_index_features(self, row_id: int, features: IndexFeatures) -> None:
        with self._database.transaction():
            for _, cipher, *_ in self._select_rows("sealed_features", [row_id]):
                self._database.run(
                    "UPDATE template_updates SET version = ?, sealed_features = ? WHERE person = ?",
                    features.version,
                    cipher.encrypt(_FEATURES_PURPOSE, features.data),
                    row_id,
                )

    def _select_rows(
        self, column: str, row_ids: Collection[int]
    ) -> list[tuple[int, RecordCipher, str, bytes]]:
        """Return the row id, cipher, feature version and `column` of each update of `row_ids`."""
        rows = []
        with suppress(DataCorruptionError):
            for row_id, wrapped_key, version, ciphertext in self._database.run(
                f"SELECT person, sealed_key, version, {column}"
                " FROM template_updates JOIN person_keys USING (person)"
                f" WHERE time IS NOT NULL AND person IN ({', '.join('?' * len(row_ids))})",
                *row_ids,
            ):
                with suppress(DataCorruptionError):
                    cipher = self._key.create_person_cipher(row_id, wrapped_key)
                    rows.append((row_id, cipher, version, ciphertext))
        return rows
