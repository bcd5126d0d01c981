"""Keyed digests of past live frames, so that a replayed frame is never accepted.

An index by digest would cost a page write for each frame, so batches are only appended.
"""

from collections.abc import Iterator

from rangegate.common.timestamps import format_timestamp
from rangegate.gallery.repositories.clock import TrustedClock
from rangegate.gallery.sqlite.database import SqliteDatabase

# A camera adds 30 digests per second while a subject is in its zone, and a full disk would make the
# door reject everyone.
MAX_FRAME_DIGESTS = 2_000_000
DIGEST_BYTES = 16
_ROWS_PER_READ = 10_000


class FrameDigestRepository:
    def __init__(self, database: SqliteDatabase, clock: TrustedClock) -> None:
        self._database = database
        self._clock = clock
        self.purged_count = 0  # digests deleted through this instance
        # Queried once and then tracked in memory, since only the daemon inserts digests.
        self._digest_count: int | None = None

    def append_batch(self, digests: bytes) -> None:
        """Store the concatenated `digests` with the current time."""
        timestamp = format_timestamp(self._clock.read_time().time)
        batch_id = f"{timestamp} {digests[:DIGEST_BYTES].hex()}"
        self._database.run("INSERT OR REPLACE INTO frame_batches VALUES (?, ?)", batch_id, digests)
        if self._digest_count is not None:
            self._digest_count += len(digests) // DIGEST_BYTES

    def iter_chunks(self) -> Iterator[bytes]:
        """Yield all digests, oldest first, concatenated in chunks."""
        select_page = "SELECT id, digests FROM frame_batches WHERE id > ? ORDER BY id LIMIT ?"
        last_id = ""
        while rows := self._database.run(select_page, last_id, _ROWS_PER_READ):
            last_id = rows[-1][0]
            yield b"".join(digests for _, digests in rows)

    def purge_expired(self, before: str, limit: int) -> int:
        """Delete up to `limit` batches, oldest first, and return how many digests they held.

        A batch expires if it is older than `before`, or in excess of MAX_FRAME_DIGESTS.
        """
        run = self._database.run
        if self._digest_count is None:
            [(byte_count,)] = run("SELECT total(length(digests)) FROM frame_batches")
            self._digest_count = int(byte_count) // DIGEST_BYTES
        deleted_count, last_id = 0, None
        oldest = run("SELECT id, length(digests) FROM frame_batches ORDER BY id LIMIT ?", limit)
        for batch_id, byte_count in oldest:
            if batch_id >= before and self._digest_count - deleted_count <= MAX_FRAME_DIGESTS:
                break
            deleted_count, last_id = deleted_count + byte_count // DIGEST_BYTES, batch_id
        if last_id:
            run("DELETE FROM frame_batches WHERE id <= ?", last_id)
        self._digest_count -= deleted_count
        self.purged_count += deleted_count
        return deleted_count
