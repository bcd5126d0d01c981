"""Background work between frames: index refresh, retention, and store and clock checks."""

import time
from contextlib import suppress
from itertools import islice

import structlog

from rangegate.common.privileges import get_os_user
from rangegate.common.timestamps import format_timestamp
from rangegate.daemon.events.problems import HealthProblem, ProblemCode
from rangegate.daemon.pipeline.frame_history import FrameHistory
from rangegate.daemon.pipeline.recognition import RecognitionService
from rangegate.gallery.errors import StoreError
from rangegate.gallery.repositories.settings import DEFAULT_RETENTION, Retention
from rangegate.gallery.sqlite.database import BusyError
from rangegate.gallery.sqlite.store import Store

PURGE_INTERVAL_S = 5.0
STORE_PROBE_INTERVAL_S = 0.5  # between write probes of a database that has failed
REBUILD_PAUSE_S = 0.5
MAX_LISTED_NAMES = 10  # in a status message about corrupt templates or tampered rows
MAC_CHECK_BATCH_SIZE = 300  # rows per purge interval, in about 3 ms

log = structlog.get_logger()


class MaintenanceTask:
    def __init__(
        self, store: Store, recognition: RecognitionService, frame_history: FrameHistory | None
    ) -> None:
        """`frame_history` is None for a replay."""
        self._store = store
        self._recognition = recognition
        self._frame_history = frame_history
        self._is_live = frame_history is not None
        self._next_run_at = self._next_purge_at = self._next_probe_at = self._next_rebuild_at = 0.0
        self._was_clock_untrusted = False
        self._clock_warning: str | None = None
        self._last_checked_row_id = 0
        self.store_issue: str | None = None

    def run(self) -> None:
        if (now := time.monotonic()) < self._next_run_at:
            return
        if self.store_issue and now >= self._next_probe_at:
            self._next_probe_at = now + STORE_PROBE_INTERVAL_S
            with suppress(StoreError), self._store.database.use_lock_deadline(now):
                self._store.database.check_writable()
                self.store_issue = None
        try:
            # Refresh now, so that no attempt waits for it and removed templates leave memory.
            self._recognition.index.refresh()
            if now >= self._next_rebuild_at:
                self._recognition.index.rebuild_provisional_batch()
            if now >= self._next_purge_at and not self._purge_expired_batch():
                self._next_purge_at = now + PURGE_INTERVAL_S
                self._maintain_frame_history()
                self._recognition.index.retry_corrupt_templates()
                self._verify_row_macs()
                self._update_clock_warning()
        except Exception as error:  # maintenance must not stop the daemon
            log.warning("housekeeping failed", cause=str(error))
            self._next_run_at = now + PURGE_INTERVAL_S

    def postpone_rebuild(self) -> None:
        """Leave both cores to the next frames. Call this when a face is in view."""
        self._next_rebuild_at = time.monotonic() + REBUILD_PAUSE_S

    def record_store_failure(self, error: StoreError) -> None:
        log.error("decision dropped: it could not be recorded", cause=str(error))
        self.store_issue = f"store: {error}"
        self._next_probe_at = time.monotonic() + STORE_PROBE_INTERVAL_S

    def get_clock_issue(self) -> HealthProblem | None:
        try:
            distrust_reason = self._store.clock.read_time().doubt
        except StoreError:
            return None
        if distrust_reason and not self._was_clock_untrusted:
            log.warning("the clock is in doubt", cause=distrust_reason)
        self._was_clock_untrusted = bool(distrust_reason)
        if distrust_reason:
            message = f"clock: refusing people with dates or schedules, because {distrust_reason}"
            return HealthProblem(ProblemCode.CLOCK_UNTRUSTED, message)
        if self._clock_warning:
            return HealthProblem(ProblemCode.CLOCK_UNVERIFIED, self._clock_warning)
        return None

    def get_gallery_issues(self) -> list[HealthProblem]:
        corrupt_subjects = self._recognition.index.corrupt_subjects
        tampered_people = self._recognition.tampered_people
        problems = []
        if corrupt_subjects:
            message = f"gallery: the template of {_format_names(corrupt_subjects)} is damaged"
            problems.append(HealthProblem(ProblemCode.TEMPLATE_DAMAGED, message))
        if tampered_people:
            names = _format_names(tampered_people)
            message = f"altered: the database was changed without the key for {names}"
            problems.append(HealthProblem(ProblemCode.ROW_ALTERED, message))
        return problems

    def _purge_expired_batch(self) -> bool:
        """Store the configured retention, purge one batch, and return whether more may remain.

        A replay may run with other settings than the live daemon, so it never shortens a period.
        """
        settings = self._store.settings
        requested = self._recognition.config.retention
        if self._is_live:  # this also writes the defaults to an upgraded store
            periods = zip(
                requested, settings.read_settings().retention, DEFAULT_RETENTION, strict=True
            )
            requested = Retention(*(days or stored or default for days, stored, default in periods))
        with suppress(BusyError), self._store.database.use_lock_deadline(time.monotonic()):
            settings.set_retention(requested, get_os_user(), may_shorten=self._is_live)
            return self._store.purge_expired_batch()
        return False

    def _maintain_frame_history(self) -> None:
        if self._frame_history:
            with suppress(BusyError), self._store.database.use_lock_deadline(time.monotonic()):
                self._frame_history.commit_journal()
            self._frame_history.refresh_index()

    def _update_clock_warning(self) -> None:
        """Report an unverified clock only while it delays a person's start date or erasure."""
        reading = self._store.clock.read_time()
        is_delaying = reading.warning is not None and self._store.people.has_date_between(
            format_timestamp(reading.lower_bound), format_timestamp(reading.time)
        )
        self._clock_warning = (
            f"clock: {reading.warning}; see `rangegate clock`" if is_delaying else None
        )

    def _verify_row_macs(self) -> None:
        """Recheck the known tampered rows and the next batch. Tampering changes no revision."""
        people = self._store.people
        tampered_people = self._recognition.tampered_people
        batch = people.list_page(MAC_CHECK_BATCH_SIZE, after=self._last_checked_row_id)
        self._last_checked_row_id = batch[-1].row_id if len(batch) == MAC_CHECK_BATCH_SIZE else 0
        tampered_ids = islice(tampered_people, MAC_CHECK_BATCH_SIZE)
        people_by_row_id = {row_id: people.find_by_row_id(row_id) for row_id in tampered_ids}
        people_by_row_id |= {person.row_id: person for person in batch}
        for row_id, person in people_by_row_id.items():
            if person and person.is_tampered:
                tampered_people[row_id] = people.describe_person(person)
            else:
                tampered_people.pop(row_id, None)


def _format_names(people: dict[int, str]) -> str:
    names = ", ".join(islice(people.values(), MAX_LISTED_NAMES))
    omitted_count = len(people) - MAX_LISTED_NAMES
    return f"{names} and {omitted_count:,} more" if omitted_count > 0 else names
