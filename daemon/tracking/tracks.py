"""A track holds one subject's frames, and selects which of their outcomes become events."""

import math
from dataclasses import dataclass

from rangegate.daemon.events.reasons import THROTTLED_FAILURE_REASONS
from rangegate.daemon.tracking.attempt import AttemptResult, Claim
from rangegate.daemon.tracking.attempt_state import AttemptState, Phase
from rangegate.daemon.tracking.recent_grants import RecentGrants
from rangegate.gallery.repositories.models import Person
from rangegate.matcher.detection.face import Face
from rangegate.matcher.multi_frame import MultiFrameAttempt

# The nose tip's maximum displacement between two frames: a head movement, plus walking speed.
MOTION_GATE_RADIUS_MM = 150.0
MAX_SPEED_MM_S = 1000.0
MAX_DETECTION_GAP_S = 0.5  # in a longer gap, one person could replace another


@dataclass
class OpenRecording:
    """The recording that a track's frames are appended to."""

    identity_switch_count: int | None  # at the start of the attempt; None for a single scan
    id: int | None = None  # assigned with the first frame
    frame_count: int = 0


class Track:
    """The track of a single scan. With a `claim`, only the claimed subject is compared."""

    def __init__(
        self, claim: Claim | None = None, attempt: MultiFrameAttempt | None = None
    ) -> None:
        self.claim = claim
        self.attempt = attempt  # accumulates the scores of the track's frames
        self.accepted_subject: Person | None = None  # set only once the accept is committed
        self.is_accept_suppressed = False  # by a walk test, until the track ends
        self.gallery_revision: int | None = None  # when the first frame was compared
        self.recording = OpenRecording(attempt.identity_switch_count if attempt else None)

    @property
    def is_settled(self) -> bool:
        """Whether the track's frames are no longer matched."""
        return self.accepted_subject is not None

    def get_pending_result(self, frame_result: AttemptResult) -> AttemptResult | None:
        """Return the result to commit, if any. Changes no state, because the commit may fail."""
        return frame_result

    def mark_committed(
        self, frame_result: AttemptResult, committed_result: AttemptResult | None
    ) -> None:
        """Update the track once `committed_result`, from `get_pending_result`, is committed."""
        self.accepted_subject = (
            committed_result.outcome.accepted_subject if committed_result else None
        )

    def get_final_results(self) -> list[AttemptResult]:
        """Return any reject that the audit log would lack if the track ended now."""
        return []


class BurstTrack(Track):
    """Frames that the driver delimits as one attempt. They produce exactly one decision."""

    _best_result: AttemptResult | None = None

    def get_pending_result(self, frame_result: AttemptResult) -> AttemptResult | None:
        is_final = frame_result.outcome.accepted_subject or frame_result.frame.part == "last"
        return _select_result(self._best_result, frame_result) if is_final else None

    def mark_committed(
        self, frame_result: AttemptResult, committed_result: AttemptResult | None
    ) -> None:
        super().mark_committed(frame_result, committed_result)
        best_result = _select_result(self._best_result, frame_result)
        self._best_result = None if committed_result else best_result

    def get_final_results(self) -> list[AttemptResult]:
        return [self._best_result] if self._best_result else []


class StreamTrack(Track):
    """A subject in front of a streaming camera: the face's position, and the attempt's `state`."""

    attempt: MultiFrameAttempt

    def __init__(
        self,
        claim: Claim | None,
        attempt: MultiFrameAttempt,
        state: AttemptState,
        recent_grants: RecentGrants,
    ) -> None:
        super().__init__(claim, attempt)
        self.state = state
        self.started_at = state.entered_at
        self.frame_count = 0
        self.is_confirmed = False  # a tentative track may be an outlier frame, and emits nothing
        self.is_failure_counted = False  # by the throttle, which counts an attempt once
        self._recent_grants = recent_grants
        self._granted_at = math.nan
        self._nose_position: tuple[float, float, float] | None = None
        self._last_seen_at = self.started_at
        self._unreported_result: AttemptResult | None = None  # the most severe since the last event
        self._reported_severity = -1

    @property
    def is_settled(self) -> bool:
        return self.state.is_settled

    def update_position(self, face: Face, timestamp: float) -> None:
        self._nose_position = face.anchors_in_camera_frame["nose_tip"]
        self._last_seen_at = timestamp
        self.state = self.state.apply_distance(face.distance_mm, timestamp)
        self._record_presence()

    def is_within_motion_gate(self, face: Face, timestamp: float) -> bool:
        """Return whether this track's subject could have moved to `face` by `timestamp`."""
        radius_mm = MOTION_GATE_RADIUS_MM + MAX_SPEED_MM_S * abs(timestamp - self._last_seen_at)
        return self._compute_displacement_mm(face) <= radius_mm

    def is_stationary(self, face: Face, timestamp: float) -> bool:
        """Return whether `face` is at this track's last position, with no long detection gap."""
        return (
            self._compute_displacement_mm(face) <= MOTION_GATE_RADIUS_MM
            and abs(timestamp - self._last_seen_at) <= MAX_DETECTION_GAP_S
        )

    def get_pending_result(self, frame_result: AttemptResult) -> AttemptResult | None:
        frame, outcome = frame_result.frame, frame_result.outcome
        transition = self.state.apply_outcome(outcome.reason, frame.captured)
        if not (self.is_confirmed and transition.is_event_due):
            return None
        if person := outcome.accepted_subject:
            is_first_grant = self._get_earlier_grant_time(person, frame.captured) is None
            return frame_result._replace(should_publish=is_first_grant)
        return self._mark_if_counted(_select_result(self._unreported_result, frame_result))

    def mark_committed(
        self, frame_result: AttemptResult, committed_result: AttemptResult | None
    ) -> None:
        super().mark_committed(frame_result, committed_result)
        now, outcome = frame_result.frame.captured, frame_result.outcome
        transition = self.state.apply_outcome(outcome.reason, now)
        if committed_result or not transition.is_event_due:
            self.state = transition.state
        if committed_result or outcome.accepted_subject:
            self._unreported_result = None
        else:
            self._unreported_result = _select_result(self._unreported_result, frame_result)
        if self.accepted_subject:
            earlier_time = self._get_earlier_grant_time(self.accepted_subject, now)
            self._granted_at = now if earlier_time is None else earlier_time
            self.state = AttemptState(Phase.GRANTED, entered_at=self._granted_at)
            self._record_presence()
        elif committed_result:
            reject = committed_result.outcome
            self._reported_severity = max(self._reported_severity, reject.severity)
            self.is_failure_counted |= reject.reason in THROTTLED_FAILURE_REASONS

    def get_final_results(self) -> list[AttemptResult]:
        result = self._unreported_result
        if result and result.outcome.severity > self._reported_severity:
            return [self._mark_if_counted(result)]
        return []

    def _mark_if_counted(self, result: AttemptResult) -> AttemptResult:
        return result._replace(is_failure_counted=self.is_failure_counted)

    def _get_earlier_grant_time(self, person: Person, now: float) -> float | None:
        """Return when `person` had a grant, if they have stayed since. A claim asks for another."""
        return None if self.claim else self._recent_grants.get_grant_time(person.row_id, now)

    def _record_presence(self) -> None:
        if person := self.accepted_subject:
            self._recent_grants.record_presence(person.row_id, self._granted_at, self._last_seen_at)

    def _compute_displacement_mm(self, face: Face) -> float:
        if self._nose_position is None:
            return 0.0
        return math.dist(self._nose_position, face.anchors_in_camera_frame["nose_tip"])


def _select_result(earlier: AttemptResult | None, latest: AttemptResult) -> AttemptResult:
    """Return `latest`, unless it is a reject of lower severity than `earlier`."""
    if earlier is None or latest.outcome.accepted_subject:
        return latest
    return earlier if earlier.outcome.severity > latest.outcome.severity else latest
