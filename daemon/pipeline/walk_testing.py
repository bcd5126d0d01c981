"""Walk tests: the installer names the subject of each attempt, and nobody else is accepted."""

import math
import time

from rangegate.daemon.events.reasons import Reason
from rangegate.daemon.tracking.attempt import AttemptResult, Outcome
from rangegate.daemon.tracking.tracks import Track
from rangegate.drivers.protocol import Frame

LEASE_DURATION_S = 60.0  # from the last request, so that a crashed client cannot block the door


class WalkTest:
    def __init__(self) -> None:
        self.best_result: AttemptResult | None = None  # this attempt's frame closest to an accept
        self.start_seq = 0  # of the last decision before this attempt
        self._test_subject: int | str | None = None  # a person's row id, or an impostor's name
        self._lease_expires_at = -math.inf

    @property
    def is_active(self) -> bool:
        return time.monotonic() < self._lease_expires_at

    @property
    def is_rejecting_all(self) -> bool:
        return self.is_active and not isinstance(self._test_subject, int)

    def renew_lease(self) -> None:
        if not self.is_active:
            self.finish_attempt()  # discard the attempt of an expired lease
        self._lease_expires_at = time.monotonic() + LEASE_DURATION_S

    def begin_attempt(self, test_subject: int | str, start_seq: int) -> None:
        self._test_subject = test_subject
        self.best_result = None
        self.start_seq = start_seq

    def finish_attempt(self) -> int | str | None:
        """End the current attempt, and return its test subject."""
        test_subject = self._test_subject
        self._test_subject = None
        self.best_result = None
        return test_subject

    def end_test(self) -> None:
        self.finish_attempt()
        self._lease_expires_at = -math.inf

    def filter_outcome(self, frame: Frame, track: Track, outcome: Outcome) -> Outcome:
        """Update `best_result`, and reject `outcome` unless it accepts the test subject."""
        subject = outcome.accepted_subject
        if self.is_active:
            self._update_best_result(frame, outcome)
            is_impostor_attempt = isinstance(self._test_subject, str)
            is_other_subject = subject is not None and subject.row_id != self._test_subject
            track.is_accept_suppressed |= is_impostor_attempt or is_other_subject
        if subject and track.is_accept_suppressed:
            return outcome.with_reject_reason(Reason.WALK_TEST)
        return outcome

    def _update_best_result(self, frame: Frame, outcome: Outcome) -> None:
        if self._test_subject is None:
            return
        if not self.best_result or _get_rank_key(outcome) > _get_rank_key(self.best_result.outcome):
            self.best_result = AttemptResult(frame, outcome)


def _get_rank_key(outcome: Outcome) -> tuple[bool, float]:
    """Order outcomes by acceptance, and then by rank-1 score."""
    top_score = outcome.candidates[0][1] if outcome.candidates else -math.inf
    return bool(outcome.accepted_subject), top_score
