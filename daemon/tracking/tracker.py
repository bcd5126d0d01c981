"""Assigns each frame to a track: a single scan, a burst that the driver delimits, or a stream."""

from rangegate.daemon.config import CaptureZone
from rangegate.daemon.tracking.attempt import AttemptResult, DetectionResult, PendingClaim
from rangegate.daemon.tracking.stream_tracker import RecognizeCallback, StreamTracker
from rangegate.daemon.tracking.tracks import BurstTrack, Track
from rangegate.drivers.protocol import Frame
from rangegate.matcher.detection.face import Face
from rangegate.matcher.multi_frame import MultiFrameAttempt
from rangegate.matcher.recognizer import Recognizer


class Tracker:
    """Makes no decisions. `recognize_face` only checks that an accepted subject is still there."""

    def __init__(
        self, recognizer: Recognizer, pending_claim: PendingClaim, recognize_face: RecognizeCallback
    ) -> None:
        self._recognizer = recognizer
        self._pending_claim = pending_claim
        self._stream_tracker = StreamTracker(recognizer, recognize_face)
        self._burst: BurstTrack | None = None

    def is_scene_unchanged(self, frame: Frame, zone: CaptureZone) -> bool:
        return frame.part == "stream" and self._stream_tracker.is_scene_unchanged(frame, zone)

    def is_frame_redundant(self, frame: Frame, zone: CaptureZone) -> bool:
        may_skip = frame.part == "stream" and not self._pending_claim.is_pending
        return may_skip and self._stream_tracker.is_frame_redundant(frame, zone)

    def update_track(
        self, frame: Frame, detection: DetectionResult, zone: CaptureZone
    ) -> tuple[Track | None, list[AttemptResult]]:
        """Return the track of `frame`, if any, and the final results of the tracks that it ends."""
        has_face = isinstance(detection.primary_face, Face)
        if frame.part == "alone":
            return Track(self._pending_claim.consume_claim(frame) if has_face else None), []
        if frame.part != "stream":
            return self._update_burst_track(frame, has_face), []
        # A frame on which detection failed does not show that the zone is empty.
        faces = detection.faces
        if faces is not None and not (faces and zone.contains_distance(faces[0].distance_mm)):
            return None, self._stream_tracker.handle_empty_frame(frame, zone, faces)
        claim = self._pending_claim.consume_claim(frame) if has_face else None
        return self._stream_tracker.update_track(frame, detection, zone, claim)

    def end_stream(self) -> list[AttemptResult]:
        return self._stream_tracker.end_tracks()

    def end_enrollment(self, timestamp: float) -> None:
        self._stream_tracker.end_enrollment(timestamp)

    def end_burst(self) -> list[AttemptResult]:
        burst, self._burst = self._burst, None
        return burst.get_final_results() if burst else []

    def _update_burst_track(self, frame: Frame, has_face: bool) -> Track:
        burst = self._burst
        can_take_claim = has_face and not (burst and (burst.accepted_subject or burst.claim))
        claim = self._pending_claim.consume_claim(frame) if can_take_claim else None
        if burst is None or claim:
            burst = BurstTrack(claim, MultiFrameAttempt(self._recognizer))
        self._burst = None if frame.part == "last" else burst
        return burst
