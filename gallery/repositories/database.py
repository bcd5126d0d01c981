"""The SQL interface that the repositories use, and batching of long write jobs."""

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, NamedTuple

import msgspec

from rangegate.common.sleep import sleep
from rangegate.gallery.errors import StoreError

BATCH_DURATION_S = 0.02  # how long a batch holds the write lock, and the pause after it


class GalleryCounters(NamedTuple):
    epoch: str
    seq: int
    revision: int
    audit_head: bytes
    key_fingerprint: str


def quote_columns(columns: Iterable[str]) -> str:
    """Return `columns` as a quoted SQL list. The column `group` is a reserved word."""
    return ", ".join(f'"{column}"' for column in columns)


def encode_json_column(value: object) -> str | None:
    """Return `value` as JSON text, or None if it is empty."""
    return msgspec.json.encode(value).decode() if value else None


class SqlDatabase(ABC):
    """Every failure surfaces as StoreError."""

    @abstractmethod
    def run(self, statement: str, *values: object) -> list[Any]: ...

    @abstractmethod
    def run_many(self, statement: str, rows: Sequence[Sequence[object]]) -> None:
        """Run `statement` with each of `rows` as its parameters, atomically."""

    @abstractmethod
    def transaction(self) -> AbstractContextManager[None]:
        """Open an atomic, exclusive write transaction. A nested one is a savepoint."""

    @abstractmethod
    def snapshot(self) -> AbstractContextManager[None]:
        """Open a consistent read transaction that does not block writers."""

    @contextmanager
    def use_savepoint(self) -> Iterator[None]:
        """Inside a transaction, undo the block's writes if it raises an exception."""
        self.run("SAVEPOINT nested")
        try:
            yield
        except BaseException:
            with suppress(StoreError):  # the failure may have ended the whole transaction
                self.run("ROLLBACK TO nested")
                self.run("RELEASE nested")
            raise
        self.run("RELEASE nested")

    def allocate_revision(self) -> int:
        """Return the next revision of the gallery. Call it inside a transaction."""
        return int(self.run("UPDATE meta SET revision = revision + 1 RETURNING revision")[0][0])

    def read_counters(self) -> GalleryCounters:
        return GalleryCounters(
            *self.run(f"SELECT {quote_columns(GalleryCounters._fields)} FROM meta")[0]
        )


def run_in_batches(database: SqlDatabase, jobs: Iterable[Callable[[], object]]) -> None:
    """Run `jobs` in short transactions, so that a daemon can take the write lock between them."""
    pending_jobs = deque(jobs)
    while pending_jobs:
        with database.transaction():
            deadline = time.monotonic() + BATCH_DURATION_S
            while pending_jobs and time.monotonic() < deadline:
                job = pending_jobs.popleft()
                job()
        sleep(BATCH_DURATION_S if pending_jobs else 0)
