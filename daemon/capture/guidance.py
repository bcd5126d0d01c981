"""Computes the user guidance for a display beside the scanner. It affects no decision."""

import math
import time
from collections.abc import Callable

from rangegate.daemon.config import CaptureZone, Config
from rangegate.daemon.events.messages import FacePosition
from rangegate.daemon.events.reasons import DoorHint
from rangegate.daemon.tracking.attempt import DetectionResult
from rangegate.daemon.tracking.scene import (
    GUIDANCE_MARGIN_MM,
    compute_face_position,
    get_lateral_hint,
)
from rangegate.daemon.tracking.tracks import MAX_DETECTION_GAP_S, StreamTrack, Track
from rangegate.drivers.protocol import Frame
from rangegate.matcher.detection.face import Face
from rangegate.matcher.detection.quality import get_capture_hint
from rangegate.matcher.results import CaptureHint

GUIDANCE_TTL_S = 1.2  # since the last detection; a stationary face is redetected twice a second
REPUBLISH_INTERVAL_S = 0.5  # so that a display which has just connected need not wait for a change
NOTICE_DURATION_S = 4.0

Hint = CaptureHint | DoorHint
GuidanceCallback = Callable[[FacePosition | None, Hint | None], None]

# A subject can follow these while they hold an enrollment pose.
_ENROLLMENT_CORRECTIONS = (CaptureHint.UNCOVER_FACE, CaptureHint.TOO_DARK)


class GuidanceGenerator:
    def __init__(self, send_guidance: GuidanceCallback) -> None:
        self._send_guidance = send_guidance
        self._face_position: FacePosition | None = None
        self._subject_hint: Hint | None = None  # for the subject in view; None means "hold still"
        self._subject_expires_at = -math.inf
        self._notice: DoorHint | None = None
        self._notice_expires_at = self._last_sent_at = -math.inf
        self._last_guidance: tuple[FacePosition | None, Hint | None] | None = None

    def update_from_frame(
        self, frame: Frame, detection: DetectionResult, track: Track | None, config: Config
    ) -> None:
        """Derive the hint for the nearest face in `detection`, which belongs to `track`."""
        if (face := self._update_subject(frame, detection, config.zone)) is None:
            return
        instruction = None
        if isinstance(track, StreamTrack):
            instruction = track.state.get_instruction(is_card_required=config.require_card)
        elif config.require_card and not (track and track.claim):
            instruction = DoorHint.PRESENT_CARD
        position_hint = _get_position_hint(frame, detection, config.zone)
        is_decided = instruction is DoorHint.GET_HELP or (track is not None and track.is_settled)
        if is_decided and position_hint is not DoorHint.ONE_AT_A_TIME:
            self._subject_hint = instruction
        else:
            self._subject_hint = position_hint or instruction or get_capture_hint(face)

    def update_from_enrollment_frame(
        self, frame: Frame, detection: DetectionResult, zone: CaptureZone
    ) -> None:
        """Derive the correction, if any, that the subject must make before a view is usable."""
        if face := self._update_subject(frame, detection, zone):
            capture_hint = get_capture_hint(face)
            correction = capture_hint if capture_hint in _ENROLLMENT_CORRECTIONS else None
            self._subject_hint = _get_position_hint(frame, detection, zone) or correction

    def show_notice(self, notice: DoorHint) -> None:
        """Send `notice` in place of any other hint, for NOTICE_DURATION_S."""
        self._notice = notice
        self._notice_expires_at = time.monotonic() + NOTICE_DURATION_S

    def reset_subject(self) -> None:
        self._subject_expires_at = self._notice_expires_at = -math.inf

    def publish_guidance(
        self, *, door_hint: DoorHint | None, idle_hint: DoorHint | None, pose: DoorHint | None
    ) -> None:
        """Send the guidance if it has changed or REPUBLISH_INTERVAL_S has elapsed.

        `door_hint` says why the door ignores faces, and replaces the subject's hint. `idle_hint`
        applies with nobody in view. The `pose` of an enrollment yields only to a correction.
        """
        now = time.monotonic()
        has_subject = now < self._subject_expires_at
        if not has_subject:
            self._face_position = self._subject_hint = None
        if pose:
            hint: Hint | None = self._subject_hint or pose
        elif now < self._notice_expires_at:
            hint = self._notice
        else:
            hint = door_hint or (self._subject_hint if has_subject else idle_hint)
        guidance = self._face_position, hint
        if guidance != self._last_guidance or now - self._last_sent_at >= REPUBLISH_INTERVAL_S:
            self._last_guidance = guidance
            self._last_sent_at = now
            self._send_guidance(*guidance)

    def _update_subject(
        self, frame: Frame, detection: DetectionResult, zone: CaptureZone
    ) -> Face | None:
        """Return the face to guide, if any. A hint outlasts a missed detection, to not flicker."""
        face = detection.faces[0] if detection.faces else None
        max_distance_mm = zone.far_mm + GUIDANCE_MARGIN_MM if frame.part == "stream" else math.inf
        now = time.monotonic()
        if face is None or face.distance_mm > max_distance_mm:
            self._face_position = None
            self._subject_expires_at = min(self._subject_expires_at, now + MAX_DETECTION_GAP_S)
            return None
        self._face_position = compute_face_position(face)
        self._subject_expires_at = now + GUIDANCE_TTL_S
        return face


def _get_position_hint(frame: Frame, detection: DetectionResult, zone: CaptureZone) -> Hint | None:
    """Return where the nearest face in `detection` must move. `zone` applies only to streams."""
    assert detection.faces
    face = detection.faces[0]
    if frame.part == "stream" and not zone.contains_distance(face.distance_mm):
        return CaptureHint.CLOSER if face.distance_mm > zone.far_mm else DoorHint.BACK
    if not isinstance(detection.primary_face, Face):
        return DoorHint.ONE_AT_A_TIME
    return get_lateral_hint(compute_face_position(face))
