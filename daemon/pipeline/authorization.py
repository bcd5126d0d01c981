"""Applies the current access rules to a recognized subject, and throttles repeated failures."""

import time
from collections import deque
from dataclasses import replace
from datetime import datetime

import structlog

from rangegate.daemon.config import Config, ThrottleSettings
from rangegate.daemon.events.reasons import THROTTLED_FAILURE_REASONS, Reason
from rangegate.daemon.tracking.attempt import Outcome
from rangegate.gallery.repositories.clock import ClockReading
from rangegate.gallery.sqlite.store import Store

log = structlog.get_logger()


def authorize_outcome(
    outcome: Outcome, store: Store, config: Config, decision_time: datetime | None = None
) -> Outcome:
    """Return `outcome`, as a reject if the access rules do not allow its subject.

    `decision_time` is for a recording. The default is the current time, if the clock is trusted.
    """
    if outcome.reason is not Reason.MATCH:
        return outcome
    person = store.people.find_by_id(outcome.subject.id) if outcome.subject else None
    has_unapplied_change = person is not None and store.replica.has_unapplied_change(person.row_id)
    if has_unapplied_change or store.replica.is_stale(config.max_staleness_s):
        return outcome.with_reject_reason(Reason.OUT_OF_SYNC)
    clock = ClockReading(decision_time) if decision_time else store.clock.read_time()
    if (
        person is None
        # The template was replaced after the comparison, so the match may no longer hold.
        or person.template_revision > (outcome.gallery_revision or 0)
        or (outcome.claim and outcome.claim.card not in (None, person.card))
        or not person.rules.allows_access(config.checkpoint, clock.trusted_time, clock.lower_bound)
    ):
        return outcome.with_reject_reason(Reason.NOT_AUTHORIZED)
    return replace(outcome, subject=person)  # with the current card number


class Throttle:
    """Pauses recognition after repeated failures.

    The pause never grows, so an attacker cannot lock others out for long.
    """

    def __init__(self) -> None:
        self._failure_times: deque[float] = deque()
        self._paused_until = 0.0

    @property
    def is_paused(self) -> bool:
        return time.monotonic() < self._paused_until

    def record_attempt(self, reason: Reason, limits: ThrottleSettings) -> None:
        """Count an attempt that ended with `reason`, and start a pause if `limits` is reached."""
        now = time.monotonic()
        if reason is Reason.MATCH:
            self._failure_times.clear()
        if reason not in THROTTLED_FAILURE_REASONS:
            return
        self._failure_times.append(now)
        while self._failure_times[0] < now - limits.within_s:
            self._failure_times.popleft()
        if len(self._failure_times) < limits.failures:
            return
        self._failure_times.clear()
        self._paused_until = now + limits.pause_s
        log.warning("throttled", failures=limits.failures, pause_s=limits.pause_s)
