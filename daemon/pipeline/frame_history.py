"""The set of all live frames' digests: indexed in memory, and stored with few writes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from rangegate.gallery.sqlite.database import DiskError
from rangegate.gallery.sqlite.frame_digests import DIGEST_BYTES
from rangegate.gallery.sqlite.store import Store

JOURNAL_FILE = "frame-digests"
JOURNAL_CAPACITY = 48  # digests; a larger batch would need an overflow page in the database
MAX_UNINDEXED_CHANGES = 100_000  # digests added or purged, after which the index is rebuilt


class FrameHistory:
    """A frame with a decision is stored in that decision's transaction.

    Any other goes to a journal file without a sync, which survives a crash of the process. It
    survives a power cut once `commit_journal` has moved it to the database.
    """

    def __init__(self, store: Store) -> None:
        self._repository = store.frame_digests
        self._journal_path = store.state_directory / JOURNAL_FILE
        journal = self._journal_path.read_bytes() if self._journal_path.exists() else b""
        self._journal = journal[: len(journal) - len(journal) % DIGEST_BYTES]
        self._rebuild_index()

    def __contains__(self, digest: bytes) -> bool:
        prefix = np.frombuffer(digest, np.uint64)[0]
        index = self._sorted_prefixes.searchsorted(prefix)
        return digest in self._recent_digests or prefix in self._sorted_prefixes[index : index + 1]

    def add_durably(self, digest: bytes) -> None:
        """Store `digest` in the caller's transaction."""
        if digest not in self:
            self._recent_digests.add(digest)
            self._repository.append_batch(digest)

    def add_to_journal(self, digest: bytes) -> None:
        """Store `digest` without a sync. Call this outside any transaction."""
        if digest in self:
            return
        self._recent_digests.add(digest)
        self._journal += digest
        with self._open_journal() as descriptor:
            os.pwrite(descriptor, digest, len(self._journal) - DIGEST_BYTES)
        if len(self._journal) >= JOURNAL_CAPACITY * DIGEST_BYTES:
            self.commit_journal()

    def commit_journal(self) -> None:
        """Move the journal's digests to the database. Call this outside any transaction."""
        if self._journal:
            self._repository.append_batch(self._journal)
            self._journal = b""
            with self._open_journal() as descriptor:
                os.ftruncate(descriptor, 0)

    def refresh_index(self) -> None:
        """Drop the purged digests from memory, and compact the recent ones, if there are many."""
        purged_count = self._repository.purged_count - self._indexed_purged_count
        is_mostly_purged = 2 * purged_count > len(self._sorted_prefixes) + len(self._recent_digests)
        if is_mostly_purged or purged_count + len(self._recent_digests) > MAX_UNINDEXED_CHANGES:
            self._rebuild_index()

    def _rebuild_index(self) -> None:
        """Index the first half of each digest. A collision would only reject one frame."""
        chunks = [*self._repository.iter_chunks(), self._journal]
        prefixes = np.concatenate([np.frombuffer(chunk, np.uint64)[::2] for chunk in chunks])
        self._sorted_prefixes = np.sort(prefixes)
        self._recent_digests: set[bytes] = set()
        self._indexed_purged_count = self._repository.purged_count

    @contextmanager
    def _open_journal(self) -> Iterator[int]:
        try:
            descriptor = os.open(self._journal_path, os.O_WRONLY | os.O_CREAT, 0o600)
            try:
                yield descriptor
            finally:
                os.close(descriptor)
        except OSError as error:
            raise DiskError(f"cannot write {self._journal_path}: {error.strerror}") from error
