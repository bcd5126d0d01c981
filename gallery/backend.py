"""The storage interface of `Administration`: a local state directory, or a site's server."""

from typing import Literal, NamedTuple, Protocol

from rangegate.gallery.crypto.keys import MasterKey
from rangegate.gallery.repositories.audit import AuditLog
from rangegate.gallery.repositories.clock import TrustedClock
from rangegate.gallery.repositories.database import SqlDatabase
from rangegate.gallery.repositories.history import HistoryRepository
from rangegate.gallery.repositories.people import PeopleRepository
from rangegate.gallery.repositories.settings import SettingsRepository

SyncState = Literal["in step", "syncing", "offline", "diverged"]


class DoorState(NamedTuple):
    """The replication state that a door last reported to the server."""

    name: str
    state: SyncState
    is_up_to_date: bool  # the door has applied every change to people
    error_message: str | None
    problem_codes: list[str]


class PurgeResult(NamedTuple):
    people: int
    audit_records: int


class RemovalResult(NamedTuple):
    """The outcome of a removal, with descriptions to show to the operator."""

    erased: str
    remains: list[str]  # copies of the person's data that the removal could not reach
    # The encrypted data remains in SQLite's write-ahead log, which another process is reading.
    in_journal: bool = False
    unanonymised_record_count: int = 0  # audit records that were too old to be anonymised


class Backend(Protocol):
    @property
    def database(self) -> SqlDatabase: ...
    @property
    def people(self) -> PeopleRepository: ...
    @property
    def audit(self) -> AuditLog: ...
    @property
    def clock(self) -> TrustedClock: ...
    @property
    def history(self) -> HistoryRepository: ...
    @property
    def key(self) -> MasterKey: ...
    @property
    def settings(self) -> SettingsRepository: ...

    def finish_removal(self, recording_count: int, anonymised_id: str | None) -> RemovalResult:
        """Purge residual data of a committed removal from the database files.

        `recording_count` is the number of erased recordings. `anonymised_id` is None unless the
        person was also anonymised.
        """

    def erase_expired(self) -> PurgeResult:
        """Apply the stored retention periods. Raises RefusedError if the clock is untrusted."""

    def list_door_states(self) -> list[DoorState] | None:
        """Return each door's replication state, or None for a standalone checkpoint."""

    def get_unsynced_doors(self) -> dict[str, str]:
        """Wait briefly for replication, and return the reason for each lagging door, by name."""

    def close(self) -> None: ...
