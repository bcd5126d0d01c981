"""The state of the live page: updated from events, backfilled from history, and anonymized."""

import threading
import time
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Self

from rangegate.daemon.client import ClientKey, Position, Received, Status, Subscriber
from rangegate.daemon.client.subscriber import HEARTBEAT_TIMEOUT_S, Delivery
from rangegate.daemon.control.messages import CATCH_UP_PAGE_SIZE
from rangegate.daemon.events.messages import Source, State
from rangegate.daemon.events.reasons import DEFAULT_HINT_BY_REASON
from rangegate.gallery.errors import StoreError
from rangegate.gallery.names import build_search_key, parse_search_terms
from rangegate.web.connection_pool import ConnectionPool
from rangegate.web.live.labels import HINT_LABELS, REASON_LABELS, get_outage_label
from rangegate.web.live.rolling_statistics import Figures, RollingStatistics, is_in_window

MAX_BUFFERED_ROWS = 2000  # decisions that can be searched
MAX_DISPLAYED_ROWS = 100
NON_GRANT_DURATION_S = 8.0  # how long the banner shows a decision that is not a grant
MAX_BACKFILL_BATCH_SIZE = 8 * CATCH_UP_PAGE_SIZE
MAX_BACKFILL_EVENTS = 100_000
ANONYMIZATION_POLL_INTERVAL_S = 0.25
# For older records, whose hint came from the scan alone.
_HINT_BY_REASON = {reason.value: hint for reason, hint in DEFAULT_HINT_BY_REASON.items()}


@dataclass(frozen=True)
class DecisionRow:
    id: str
    time: str
    accepted: bool
    person: str | None
    person_id: str | None
    card: str | None  # a string, since JavaScript integers have only 53 bits
    reason: str
    advice: str | None
    elapsed_ms: float
    delivery: Delivery

    @classmethod
    def from_event(cls, event: Received) -> Self:
        is_accepted = event.decision == "accept"
        return cls(
            id=event.id,
            time=event.time,
            accepted=is_accepted,
            person=event.person if is_accepted else None,
            person_id=event.person_id if is_accepted else None,
            card=str(event.card) if is_accepted and event.card is not None else None,
            reason=REASON_LABELS.get(event.reason, event.reason),
            advice=HINT_LABELS.get(event.hint or _HINT_BY_REASON.get(event.reason, "")),
            elapsed_ms=event.elapsed_ms,
            delivery=event.delivery if event.source == "live" else "replay",
        )

    def anonymize(self) -> Self:
        return replace(self, person=None, person_id=None, card=None)

    @property
    def search_text(self) -> str:
        decision = "accepted" if self.accepted else "rejected"
        parts = decision, self.person, self.card, self.reason, self.advice
        return build_search_key(" ".join(filter(None, parts)))


@dataclass(frozen=True)
class StatusView:
    checkpoint: str
    source: Source
    state: State
    problem: str | None
    people: int
    problem_codes: list[str]


@dataclass(frozen=True)
class BoardView:
    version: int
    status: StatusView | None
    silent: bool
    stoppage: str | None  # the outage label, if the daemon runs but can accept nobody
    latest: DecisionRow | None
    current_ms: float  # time left to show `latest`; relative, as the browser's clock may be wrong
    rows: list[DecisionRow]
    matches: int
    since: str | None  # the oldest decision that was searched, if there may be older ones
    hour: Figures
    minutes: list[Figures]
    incomplete: bool


class DashboardState:
    """Thread-safe state of one door's live page. `version` increases with each change."""

    def __init__(self) -> None:
        self.version = 0
        self._lock = threading.Lock()
        self.status: StatusView | None = None
        self._last_received_at = float("-inf")
        self._latest_expires_at = float("-inf")
        self._incomplete_until = float("-inf")
        # Each row with its search text, newest first.
        self._recent_rows: deque[tuple[DecisionRow, str]] = deque(maxlen=MAX_BUFFERED_ROWS)
        self._statistics = RollingStatistics()
        self._anonymized_ids: set[str] = set()

    @property
    def is_silent(self) -> bool:
        return time.monotonic() - self._last_received_at >= HEARTBEAT_TIMEOUT_S

    @property
    def latest_row(self) -> DecisionRow | None:
        return self._recent_rows[0][0] if self._recent_rows else None

    def handle_event(self, event: Received | Status, granted_until: float | None = None) -> None:
        with self._lock:
            self._last_received_at = time.monotonic()
            if isinstance(event, Status):
                self.status = StatusView(
                    checkpoint=event.checkpoint,
                    source=event.source,
                    state=event.state,
                    problem=event.problem,
                    people=event.people,
                    problem_codes=event.problem_codes,
                )
                if event.state == "stopped":
                    self._latest_expires_at = self._last_received_at
            else:
                self._statistics.add_decision(event)
                self._latest_expires_at = granted_until or (
                    self._last_received_at + _get_display_duration_s(event)
                )
                self._recent_rows.appendleft(self._index_row(DecisionRow.from_event(event)))
            self.version += 1

    def add_past_events(self, events: list[Received]) -> None:
        """Add `events`, which are sorted oldest first and precede every buffered row."""
        for event in reversed(events):
            with self._lock:
                if is_in_window(event):
                    self._statistics.add_decision(event)
                if len(self._recent_rows) < MAX_BUFFERED_ROWS:
                    self._recent_rows.append(self._index_row(DecisionRow.from_event(event)))
                self.version += 1

    def apply_redactions(self, events: list[Received]) -> None:
        """Anonymize the rows whose counterparts in `events` no longer name a person."""
        redacted_ids = {event.id for event in events if event.person is None}
        with self._lock:
            for index, (row, _) in enumerate(list(self._recent_rows)):
                if row.person and row.id in redacted_ids:
                    self._recent_rows[index] = self._index_row(row.anonymize())
            self.version += 1

    def anonymize_people(self, person_ids: Collection[str]) -> None:
        """Anonymize the rows of `person_ids`, including rows that arrive later."""
        if not person_ids:
            return
        with self._lock:
            self._anonymized_ids.update(person_ids)
            for index, (row, _) in enumerate(list(self._recent_rows)):
                if row.person_id in self._anonymized_ids:
                    self._recent_rows[index] = self._index_row(row)
            self.version += 1

    def record_gap(self) -> None:
        """Mark the statistics as incomplete for an hour, because events were lost."""
        with self._lock:
            self._incomplete_until = time.monotonic() + 3600
            self.version += 1

    def build_view(self, search: str, person: str | None = None) -> BoardView:
        """Build a snapshot of the rows that match `search` and `person` (an exact id or name)."""
        terms = parse_search_terms(search)
        with self._lock:
            recent_rows, now = list(self._recent_rows), time.monotonic()
            matching_rows = [
                row
                for row, text in recent_rows
                if person in (None, row.person, row.person_id)
                and all(term in text for term in terms)
            ]
            status = self.status
            source = status.source if status else "live"
            outage_label = (
                get_outage_label(status.problem, status.problem_codes) if status else None
            )
            return BoardView(
                version=self.version,
                status=status,
                silent=self.is_silent,
                stoppage=outage_label,
                latest=self.latest_row,
                current_ms=1000 * max(self._latest_expires_at - now, 0),
                rows=matching_rows[:MAX_DISPLAYED_ROWS],
                matches=len(matching_rows),
                since=recent_rows[-1][0].time if len(recent_rows) == MAX_BUFFERED_ROWS else None,
                hour=self._statistics.compute_totals(source),
                minutes=self._statistics.compute_per_minute(source),
                incomplete=now < self._incomplete_until,
            )

    def _index_row(self, row: DecisionRow) -> tuple[DecisionRow, str]:
        """Return `row` as it may be shown, with its search key."""
        row = row.anonymize() if row.person_id in self._anonymized_ids else row
        return row, row.search_text


def _get_display_duration_s(event: Received) -> float:
    """Return how long the banner shows `event`, which is not a grant.

    A late or repeated accept appears only in the list.
    """
    if event.delivery == "caught_up" or (event.decision, event.source) == ("accept", "live"):
        return 0
    age_s = (datetime.now(UTC) - datetime.fromisoformat(event.time)).total_seconds()
    return NON_GRANT_DURATION_S - max(age_s, 0)


def backfill_events(
    endpoint: str,
    client_key: ClientKey | None,
    last_position: Position,
    dashboard: DashboardState,
    *,
    is_refresh: bool,
) -> None:
    """Load the events up to `last_position` into `dashboard`, newest batch first.

    The batches grow until the row buffer is full and the statistics window is covered. With
    `is_refresh`, only redact the existing rows. Sequence numbers are contiguous.
    """
    through_seq, batch_size = last_position.seq, CATCH_UP_PAGE_SIZE
    while through_seq > 0:
        after_seq = max(through_seq - batch_size, 0)
        events = _fetch_events(
            endpoint, client_key, Position(last_position.epoch, after_seq), through_seq
        )
        if is_refresh:
            dashboard.apply_redactions(events)
        else:
            dashboard.add_past_events(events)
        is_covered = is_refresh or (bool(events) and not is_in_window(events[0]))
        scanned_count = last_position.seq - after_seq
        has_expired_events = len(events) < through_seq - after_seq
        if is_covered and (scanned_count >= MAX_BUFFERED_ROWS or has_expired_events):
            return
        if not events or events[-1].seq < through_seq or scanned_count > MAX_BACKFILL_EVENTS:
            dashboard.record_gap()
            return
        if has_expired_events:
            return
        through_seq, batch_size = after_seq, min(2 * batch_size, MAX_BACKFILL_BATCH_SIZE)


def _fetch_events(
    endpoint: str, client_key: ClientKey | None, after: Position, through_seq: int
) -> list[Received]:
    events = []
    with Subscriber(endpoint, client_key, after) as subscriber:
        while subscriber.position and subscriber.position.seq < through_seq:
            event = subscriber.receive(HEARTBEAT_TIMEOUT_S)
            if event and event.epoch != after.epoch:
                break
            if isinstance(event, Received) and event.seq <= through_seq:
                events.append(event)
    return events


class AnonymizationWatcher:
    """Removes anonymized people from the dashboards, by polling the gallery."""

    def __init__(
        self, connection_pool: ConnectionPool, dashboards: Sequence[DashboardState]
    ) -> None:
        self._connection_pool = connection_pool
        self._dashboards = dashboards
        self._revision = 0  # the last gallery revision applied to the dashboards

    def poll_forever(self) -> None:
        while True:
            self.update_dashboards()
            time.sleep(ANONYMIZATION_POLL_INTERVAL_S)

    def update_dashboards(self) -> None:
        """Apply new anonymizations. Thread-safe; does nothing while the gallery is unreadable."""
        with suppress(StoreError), self._connection_pool.open_admin_session() as admin:
            last_revision, revision = self._revision, admin.get_revision()
            if revision != last_revision:
                was_restored = revision < last_revision
                person_ids = admin.list_anonymised_ids(0 if was_restored else last_revision)
                for dashboard in self._dashboards:
                    dashboard.anonymize_people(person_ids)
                self._revision = revision
