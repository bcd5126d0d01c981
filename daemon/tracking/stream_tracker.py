"""Splits a camera's stream into tracks, one for each subject."""

import math
from collections.abc import Callable

from rangegate.daemon.config import CaptureZone
from rangegate.daemon.events.reasons import Reason
from rangegate.daemon.tracking.attempt import AttemptResult, Claim, DetectionResult, Outcome
from rangegate.daemon.tracking.attempt_state import AttemptState, Phase
from rangegate.daemon.tracking.recent_grants import RecentGrants
from rangegate.daemon.tracking.scene import SceneChangeDetector
from rangegate.daemon.tracking.tracks import StreamTrack
from rangegate.drivers.protocol import Frame
from rangegate.matcher.detection.face import Face
from rangegate.matcher.detection.quality import meets_quality_limits
from rangegate.matcher.multi_frame import MultiFrameAttempt
from rangegate.matcher.recognizer import Recognizer

TRACK_TIMEOUT_S = 2.0  # the zone must be observed empty for this long
_DETECTION_GRACE_S = 0.2  # a shorter absence may be a missed detection, so no frame is skipped
# Consecutive frames needed to confirm a new track. Otherwise one outlier frame would reset the
# false-accept allowance.
TRACK_CONFIRMATION_FRAMES = 3
# One impostor in eight reaches this score. Below it, a face does not continue an accepted track.
MIN_REIDENTIFICATION_SCORE = 2.0
# Consecutive frames of a subject who does not move add little. This skips one in two at 30 fps.
STATIONARY_FRAME_INTERVAL_S = 0.055

RecognizeCallback = Callable[[Frame, Face], Outcome]


class StreamTracker:
    """A track lasts from a face entering the zone until it leaves or another replaces it."""

    def __init__(self, recognizer: Recognizer, recognize_face: RecognizeCallback) -> None:
        self._recognizer = recognizer
        self._recognize_face = recognize_face
        self._scene_detector = SceneChangeDetector()
        self._motion_detector = SceneChangeDetector()  # compares with the last tracked frame
        self._last_tracked_at = -math.inf
        self._track: StreamTrack | None = None
        self._tentative_track: StreamTrack | None = None  # replaces `_track` once confirmed
        self._has_tentative_track_jumped = False
        self._bystander_frames: list[Frame] = []  # the last two with a face behind the subject
        self._empty_since: float | None = None
        self._recent_grants = RecentGrants()
        self._enrollment_ended_at = -math.inf

    def end_enrollment(self, timestamp: float) -> None:
        """Start no attempt for the subject whose enrollment ended at `timestamp`."""
        self._enrollment_ended_at = timestamp

    def is_scene_unchanged(self, frame: Frame, zone: CaptureZone) -> bool:
        """Return whether `frame` shows the same empty scene, so that detection can be skipped."""
        empty_duration_s = 0 if self._empty_since is None else frame.captured - self._empty_since
        # Detection always runs on the frame that would end a track.
        may_skip = self._track is None or _DETECTION_GRACE_S <= empty_duration_s < TRACK_TIMEOUT_S
        return may_skip and self._scene_detector.is_scene_unchanged(frame, zone.far_mm)

    def is_frame_redundant(self, frame: Frame, zone: CaptureZone) -> bool:
        """Return whether `frame` closely follows a tracked one, and nothing in it has moved."""
        return (
            self._track is not None
            and self._tentative_track is None
            and 0 <= frame.captured - self._last_tracked_at < STATIONARY_FRAME_INTERVAL_S
            and not self._motion_detector.has_scene_changed(frame, zone.far_mm)
        )

    def handle_empty_frame(
        self, frame: Frame, zone: CaptureZone, faces: list[Face]
    ) -> list[AttemptResult]:
        """Handle a `frame` with all `faces` outside `zone`. Return a timed-out track's results.

        The timeout runs on capture times, because a stalled camera has observed no departure.
        """
        self._scene_detector.set_reference_frame(frame, zone.far_mm, is_scene_empty=not faces)
        self._set_motion_reference(frame, zone)
        track = self._track
        if track and track.is_settled and faces and track.is_stationary(faces[0], frame.captured):
            track.update_position(faces[0], frame.captured)  # a step back may leave the zone
        if self._empty_since is None:
            self._empty_since = frame.captured
        if not frame.captured - self._empty_since >= TRACK_TIMEOUT_S:
            return []
        tailgating_results = []
        # A bystander behind an accepted subject who never came forward may have tailgated.
        if track and track.accepted_subject and len(self._bystander_frames) > 1:
            outcome = Outcome(Reason.SEVERAL_FACES, stage="locate")
            tailgating_results.append(AttemptResult(self._bystander_frames[-1], outcome))
        return self.end_tracks() or tailgating_results

    def update_track(
        self, frame: Frame, detection: DetectionResult, zone: CaptureZone, claim: Claim | None
    ) -> tuple[StreamTrack, list[AttemptResult]]:
        """Return the track of `frame`, and the final results of any track that it replaces."""
        self._empty_since = None
        self._set_motion_reference(frame, zone)
        final_results = []
        if claim:
            final_results = self._begin_claimed_attempt(claim, frame.captured)
        track = self._associate_track(frame, detection.primary_face)
        if isinstance(face := detection.primary_face, Face):
            track.update_position(face, frame.captured)
            if track.state.phase is Phase.RETURNED:
                track = self._begin_repeat_attempt(track, frame.captured)
                track.update_position(face, frame.captured)
        track.frame_count += 1
        if not track.is_confirmed and (
            self._track is None or track.frame_count >= TRACK_CONFIRMATION_FRAMES
        ):
            final_results += self._track.get_final_results() if self._track else []
            self._set_confirmed_track(track)
        if any(zone.contains_distance(face.distance_mm) for face in (detection.faces or [])[1:]):
            self._bystander_frames = [*self._bystander_frames[-1:], frame]
        return track, final_results

    def end_tracks(self) -> list[AttemptResult]:
        """End every track, as when the zone is empty, and return their final results."""
        final_results = self._collect_final_results()
        self._set_confirmed_track(None)
        self._recent_grants.clear()
        return final_results

    def _set_motion_reference(self, frame: Frame, zone: CaptureZone) -> None:
        self._last_tracked_at = frame.captured
        self._motion_detector.set_reference_frame(frame, zone.far_mm, is_scene_empty=False)

    def _collect_final_results(self) -> list[AttemptResult]:
        tracks = [self._track, self._tentative_track if self._has_tentative_track_jumped else None]
        return [result for track in tracks if track for result in track.get_final_results()]

    def _begin_claimed_attempt(self, claim: Claim, timestamp: float) -> list[AttemptResult]:
        """Replace the tracks with one for `claim`. Waiting for its card was no failure."""
        final_results = [
            result
            for result in self._collect_final_results()
            if result.outcome.reason is not Reason.CARD_REQUIRED
        ]
        failed_count = self._track.state.failed_claim_count if self._track else 0
        state = AttemptState(
            Phase.MATCHING, timestamp, has_claim=True, failed_claim_count=failed_count
        )
        self._set_confirmed_track(self._create_track(claim, state))
        return final_results

    def _begin_repeat_attempt(self, settled_track: StreamTrack, timestamp: float) -> StreamTrack:
        if settled_track.accepted_subject:
            self._recent_grants.forget_subject(settled_track.accepted_subject.row_id)
        track = self._create_track(None, AttemptState(Phase.MATCHING, timestamp))
        self._set_confirmed_track(track)
        return track

    def _create_track(
        self, claim: Claim | None, state: AttemptState, identity_switch_count: int = 0
    ) -> StreamTrack:
        attempt = MultiFrameAttempt(self._recognizer, identity_switch_count)
        return StreamTrack(claim, attempt, state, self._recent_grants)

    def _set_confirmed_track(self, track: StreamTrack | None) -> None:
        if track:
            track.is_confirmed = True
        self._track = track
        self._tentative_track = None
        self._bystander_frames = []

    def _associate_track(self, frame: Frame, face: Face | Outcome) -> StreamTrack:
        """Assign `face` to the confirmed track, the tentative track or a new one."""
        track = self._track
        tentative_track = self._tentative_track
        timestamp = frame.captured
        if track is None:
            was_enrolling = timestamp < self._enrollment_ended_at + TRACK_TIMEOUT_S
            phase = Phase.LINGERING if was_enrolling else Phase.MATCHING
            return self._create_track(None, AttemptState(phase, timestamp))
        if not isinstance(face, Face):
            return track
        # Gate on the tentative track's first frame, so that a slow confirmation cannot hide a jump.
        first_seen_at = tentative_track.started_at if tentative_track else timestamp
        if self._is_continuation(track, frame, face, first_seen_at):
            self._tentative_track = None
            return track
        if tentative_track and self._is_continuation(tentative_track, frame, face, timestamp):
            return tentative_track
        # An impostor who turns can look like a new subject, so the claim and the false-accept
        # allowance carry over.
        may_be_same_subject = not track.accepted_subject and track.is_within_motion_gate(
            face, first_seen_at
        )
        switch_count = track.attempt.identity_switch_count + 1 if may_be_same_subject else 0
        is_stationary = track.is_stationary(face, first_seen_at)
        claim = track.claim if may_be_same_subject else None
        state = AttemptState(Phase.MATCHING, timestamp, has_claim=claim is not None)
        self._tentative_track = self._create_track(claim, state, switch_count)
        self._tentative_track.is_failure_counted = (
            track.is_failure_counted and may_be_same_subject and is_stationary
        )
        self._has_tentative_track_jumped = not (may_be_same_subject or is_stationary)
        return self._tentative_track

    def _is_continuation(
        self, track: StreamTrack, frame: Frame, face: Face, timestamp: float
    ) -> bool:
        """Return whether `face`, seen at `timestamp`, belongs to the subject of `track`."""
        if track.accepted_subject is None:
            is_similar = not meets_quality_limits(face) or track.attempt.is_same_subject(face)
            return is_similar and track.is_within_motion_gate(face, timestamp)
        # Frames that continue an accepted track are not audited, so the test is stricter.
        if not track.is_stationary(face, timestamp):
            person = self._recognize_face(frame, face).accepted_subject
            return person is not None and person.id == track.accepted_subject.id
        if not meets_quality_limits(face):
            return True
        if not track.attempt.is_same_subject(face):
            return False
        top_candidates = self._recognize_face(frame, face).candidates[:1]
        return all(
            subject_id == track.accepted_subject.row_id and score >= MIN_REIDENTIFICATION_SCORE
            for subject_id, score in top_candidates
        )
