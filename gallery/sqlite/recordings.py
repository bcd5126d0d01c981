"""Encrypted storage of recorded frames as opaque bytes, with one key per recording."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

from rangegate.common.timestamps import format_timestamp
from rangegate.gallery.crypto.cipher import RecordCipher
from rangegate.gallery.crypto.keys import MasterKey
from rangegate.gallery.errors import DataCorruptionError, NotFoundError, StoreError
from rangegate.gallery.repositories.clock import TrustedClock
from rangegate.gallery.sqlite.database import SqliteDatabase


class Recording(NamedTuple):
    id: int
    time: str
    bytes: int
    reason: str | None  # the outcome of its last frame; None if recorded under store format 2


class RecordingRepository:
    def __init__(self, database: SqliteDatabase, key: MasterKey, clock: TrustedClock) -> None:
        self._database = database
        self._key = key
        self._clock = clock

    def list_recordings(self) -> list[Recording]:
        rows = self._database.run("SELECT id, time, bytes, reason FROM recordings ORDER BY id")
        return [Recording(*row) for row in rows]

    def list_for_person(self, person_id: str) -> list[Recording]:
        """Return the recordings with `person_id` as claimed or rank-1 subject, newest first."""
        rows = self._database.run(
            "SELECT id, time, bytes, reason FROM recorded_people JOIN recordings ON id = recording"
            " WHERE person_id = ? ORDER BY id DESC",
            person_id,
        )
        return [Recording(*row) for row in rows]

    def get_person_ids(self, recording_id: int) -> dict[int, str]:
        """Return the person id for each row id that the frames of `recording_id` refer to."""
        statement = "SELECT person, person_id FROM recorded_people WHERE recording = ?"
        return dict(self._database.run(statement, recording_id))

    def replace_person_id(self, old_id: str, new_id: str) -> None:
        statement = "UPDATE recorded_people SET person_id = ? WHERE person_id = ?"
        self._database.run(statement, new_id, old_id)

    def read_last_frame(self, recording_id: int) -> bytes:
        [(last_frame_id,)] = self._database.run(
            "SELECT max(id) FROM recorded_frames WHERE recording = ?", recording_id
        )
        if last_frame_id:
            for frame in self.iter_frames(recording_id, after=last_frame_id - 1):
                return frame
        raise NotFoundError(f"there is no recording {recording_id}; it may have been erased")

    def iter_frames(self, recording_id: int, after: int = 0) -> Iterator[bytes]:
        """Yield the decrypted frames with ids above `after`. Stop if the recording is erased."""
        frame_id = after
        while cipher := self._load_cipher(recording_id):
            rows = self._database.run(
                "SELECT id, sealed FROM recorded_frames WHERE recording = ? AND id > ?"
                " ORDER BY id LIMIT 1",
                recording_id,
                frame_id,
            )
            if not rows:
                return
            [(frame_id, ciphertext)] = rows
            try:
                yield cipher.decrypt("frame", ciphertext)
            except StoreError:
                raise StoreError(f"recording {recording_id} is damaged") from None

    def append_frame(
        self,
        recording_id: int | None,
        frame: bytes,
        person_row_ids: Collection[int],
        reason: str | None = None,
    ) -> int:
        """Append `frame` to `recording_id`, or to a new recording if None, and return the id.

        `person_row_ids` are the subjects that the frame refers to. If one has been removed, the
        recording is erased. An erased recording is never recreated.
        """
        run = self._database.run
        with self._database.transaction():
            if recording_id is None:
                recording_id = self._create_recording()
            if any(
                run("SELECT 1 FROM people WHERE id = ? AND name IS NULL", row_id)
                for row_id in person_row_ids
            ):
                run("DELETE FROM recordings WHERE id = ?", recording_id)
            if cipher := self._load_cipher(recording_id):
                ciphertext = cipher.encrypt("frame", frame)
                run("INSERT INTO recorded_frames VALUES (NULL, ?, ?)", recording_id, ciphertext)
                run(
                    "UPDATE recordings SET bytes = bytes + ?, reason = ? WHERE id = ?",
                    len(ciphertext),
                    reason,
                    recording_id,
                )
                for row_id in person_row_ids:
                    run(
                        "INSERT OR IGNORE INTO recorded_people"
                        " SELECT ?, id, person_id FROM people WHERE id = ?",
                        recording_id,
                        row_id,
                    )
        return recording_id

    def rewrap_keys(self, new_key: MasterKey) -> None:
        """Wrap each recording's key with `new_key`, skipping corrupt keys."""
        for recording_id, slot, wrapped_key in self._database.run(
            "SELECT id, slot, sealed_key FROM recordings JOIN recording_keys USING (slot)"
        ):
            with suppress(DataCorruptionError):
                self._database.run(
                    "UPDATE recording_keys SET sealed_key = ? WHERE slot = ?",
                    self._key.rewrap_recording_key(recording_id, wrapped_key, new_key),
                    slot,
                )

    def erase_for_person(self, person_id: str) -> int:
        """Erase the recordings with `person_id` as claimed or rank-1 subject; return the count."""
        return self._erase_where(
            "id IN (SELECT recording FROM recorded_people WHERE person_id = ?)", person_id
        )

    def purge_expired(self, before: str, limit: int) -> int:
        """Erase up to `limit` recordings that started before `before`, and return the count."""
        return self._erase_where(
            "id IN (SELECT id FROM recordings WHERE time < ? LIMIT ?)", before, limit
        )

    def enforce_size_limit(self, max_bytes: int) -> int:
        """Erase the oldest recordings until the rest fit in `max_bytes`, and return the count."""
        return self._erase_where(
            "id IN (SELECT id FROM"
            " (SELECT id, sum(bytes) OVER (ORDER BY id DESC) AS since FROM recordings)"
            " WHERE since > ?)",
            max_bytes,
        )

    def _create_recording(self) -> int:
        """Insert a recording with a new key in the lowest free key slot, and return its id."""
        run = self._database.run
        [(slot,)] = run(
            "SELECT min(free) FROM (SELECT 1 AS free UNION ALL SELECT slot + 1 FROM recordings)"
            " WHERE free NOT IN (SELECT slot FROM recordings)"
        )
        [(recording_id,)] = run(
            "INSERT INTO recordings (time, slot) VALUES (?, ?) RETURNING id",
            format_timestamp(self._clock.read_time().time),
            slot,
        )
        run(
            "INSERT INTO recording_keys VALUES (?, ?)"
            " ON CONFLICT DO UPDATE SET sealed_key = excluded.sealed_key",
            slot,
            self._key.generate_wrapped_recording_key(recording_id),
        )
        return int(recording_id)

    def _erase_where(self, condition: str, *values: object) -> int:
        statement = f"DELETE FROM recordings WHERE {condition} RETURNING id"
        return len(self._database.run(statement, *values))

    def _load_cipher(self, recording_id: int) -> RecordCipher | None:
        """Return the cipher for `recording_id`, or None if the recording has been erased."""
        rows = self._database.run(
            "SELECT sealed_key FROM recordings JOIN recording_keys USING (slot) WHERE id = ?",
            recording_id,
        )
        return self._key.create_recording_cipher(recording_id, rows[0][0]) if rows else None
