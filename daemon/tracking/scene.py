"""Measures a face's position in the image, and detects changes in an empty scene."""

import numpy as np

from rangegate.daemon.events.messages import FacePosition
from rangegate.daemon.events.reasons import DoorHint
from rangegate.drivers.protocol import Frame
from rangegate.matcher.arrays import FloatArray
from rangegate.matcher.detection.face import Face
from rangegate.matcher.scan import Scan

GUIDANCE_MARGIN_MM = 600.0  # how far beyond the zone a subject is still asked to come closer
MAX_CENTER_OFFSET = 0.25  # as a fraction of the image width; further out, the face may be cropped

SAMPLES_PER_ROW = 80  # a face at the far end of the zone still covers several
DEPTH_CHANGE_THRESHOLD_MM = 40.0
# Detection runs again after this interval, in case it missed a subject who stands still. The
# interval doubles each time that detection finds the same empty scene.
MIN_REDETECTION_INTERVAL_S = 0.5
MAX_REDETECTION_INTERVAL_S = 4.0


def compute_face_position(face: Face) -> FacePosition:
    """Return the centroid of `face` in the mirrored image, and its distance."""
    height, width = face.scan.valid.shape
    rows, columns = divmod(face.pixel_indices[::16], width)
    return FacePosition(
        x=round(1 - float(columns.mean()) / width, 2),
        y=round(float(rows.mean()) / height, 2),
        distance_mm=10 * round(face.distance_mm / 10),
    )


def get_lateral_hint(position: FacePosition) -> DoorHint | None:
    """Return the direction in which to step, if `position` is too far off center."""
    if abs(position.x - 0.5) <= MAX_CENTER_OFFSET:
        return None
    return DoorHint.LEFT if position.x > 0.5 else DoorHint.RIGHT


class SceneChangeDetector:
    """Lets the pipeline skip face detection while an empty scene does not change."""

    def __init__(self) -> None:
        self._reference_depth: FloatArray | None = None
        self._reference_time = 0.0
        self._redetection_interval_s = MIN_REDETECTION_INTERVAL_S

    def set_reference_frame(self, frame: Frame, far_mm: float, is_scene_empty: bool) -> None:
        """Use `frame`, in which detection found no face inside the zone, as the reference.

        `is_scene_empty` means that there was no face outside the zone either.
        """
        has_interval_elapsed = frame.captured - self._reference_time >= self._redetection_interval_s
        if not is_scene_empty or self.has_scene_changed(frame, far_mm):
            self._redetection_interval_s = MIN_REDETECTION_INTERVAL_S
        elif has_interval_elapsed:
            self._redetection_interval_s = min(
                2 * self._redetection_interval_s, MAX_REDETECTION_INTERVAL_S
            )
        self._reference_depth = _subsample_depth(frame)
        self._reference_time = frame.captured

    def is_scene_unchanged(self, frame: Frame, far_mm: float) -> bool:
        is_reference_recent = (
            0 <= frame.captured - self._reference_time < self._redetection_interval_s
        )
        return is_reference_recent and not self.has_scene_changed(frame, far_mm)

    def has_scene_changed(self, frame: Frame, far_mm: float) -> bool:
        """Return whether depth near or within `far_mm` differs from the reference frame."""
        reference, depth = self._reference_depth, _subsample_depth(frame)
        if reference is None or depth is None or depth.shape != reference.shape:
            return True
        changed = (
            (depth > 0)
            & (depth < far_mm + GUIDANCE_MARGIN_MM)
            & (np.abs(depth - reference) > DEPTH_CHANGE_THRESHOLD_MM)
        )
        # Single samples flicker at every depth edge, so a whole 2x2 block must change.
        blocks = changed[1:, 1:] & changed[1:, :-1] & changed[:-1, 1:] & changed[:-1, :-1]
        return bool(blocks.any())


def _subsample_depth(frame: Frame) -> FloatArray | None:
    if not isinstance(frame.scan, Scan):
        return None
    step = max(1, frame.scan.valid.shape[1] // SAMPLES_PER_ROW)
    return frame.scan.points[::step, ::step, 2].copy()
