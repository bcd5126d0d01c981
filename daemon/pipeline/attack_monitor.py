"""Raises an alarm after repeated attempts whose image matches a person while the shape does not."""

import math
import time
from collections.abc import Callable

from rangegate.daemon.tracking.attempt import AttemptResult

ALARM_ATTEMPT_COUNT = 3  # against one person, within ALARM_WINDOW_S and without their accept
ALARM_WINDOW_S = 600.0  # also how long the alarm lasts
# One attempt in a stream publishes its rejects within this time, and counts once.
STREAM_ATTEMPT_DURATION_S = 6.0


class AttackMonitor:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._attempt_times: dict[int, list[float]] = {}  # by the impersonated person's row id
        self._alarm_ends_at = -math.inf

    @property
    def is_alarm_active(self) -> bool:
        return self._clock() < self._alarm_ends_at

    def record_attempt(self, result: AttemptResult) -> int | None:
        """Count `result`. If that raises the alarm, return the impersonated person's row id."""
        frame, outcome = result.frame, result.outcome
        if outcome.accepted_subject:
            self._attempt_times.pop(outcome.accepted_subject.row_id, None)
        if (row_id := outcome.impersonated_id) is None:
            return None
        now = self._clock()
        times = [
            past for past in self._attempt_times.get(row_id, []) if now - past < ALARM_WINDOW_S
        ]
        if frame.part == "stream" and times and now - times[-1] < STREAM_ATTEMPT_DURATION_S:
            return None
        self._attempt_times[row_id] = [*times, now]
        if len(times) + 1 < ALARM_ATTEMPT_COUNT:
            return None
        del self._attempt_times[row_id]
        self._alarm_ends_at = now + ALARM_WINDOW_S
        return row_id
