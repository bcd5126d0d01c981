"""Collects capture quality statistics for aiming the scanner. It affects no decision."""

import math
from collections import deque

import numpy as np

from rangegate.daemon.config import CaptureZone
from rangegate.daemon.events.capture_quality import FacesSeen
from rangegate.daemon.tracking.attempt import DetectionResult
from rangegate.daemon.tracking.scene import SceneChangeDetector
from rangegate.drivers.protocol import Frame
from rangegate.matcher.detection.diagnostics import estimate_scan_rotation
from rangegate.matcher.detection.face import Face
from rangegate.matcher.detection.quality import meets_quality_limits
from rangegate.matcher.model import Model
from rangegate.matcher.scan import Scan

FACE_WINDOW_SIZE = 50  # small, so that the statistics soon reflect a moved camera
SAMPLE_INTERVAL_S = 0.5  # between two samples of a stream
ROTATION_CHECK_INTERVAL_S = 3.0  # in a stream; one check may take 0.1 s
BLACK_LEVEL = 16  # of 255, in a pixel's brightest channel
WHITE_LEVEL = 250  # of 255, in a pixel's darkest channel


class CaptureQualityMonitor:
    def __init__(self, model: Model) -> None:
        self.statistics: FacesSeen | None = None
        # The image rotation that revealed a face, until an upright face is detected.
        self.rotation_deg: int | None = None
        self._model = model
        self._has_seen_upright_face = False
        self._last_rotation_check_at = -math.inf
        self._scene_detector = SceneChangeDetector()
        # Per face: distance, point spacing, depth noise and clipped fraction.
        self._samples: deque[tuple[float, float, float, float]] = deque(maxlen=FACE_WINDOW_SIZE)
        self._last_sample_at = -math.inf

    def update_from_frame(
        self, frame: Frame, detection: DetectionResult, zone: CaptureZone
    ) -> None:
        """Add the nearest face in `detection` to `statistics`."""
        face = detection.faces[0] if detection.faces else None
        if not self._has_seen_upright_face:
            self._detect_camera_rotation(frame, face, zone)
        if face is None:
            return
        if frame.part == "stream" and (
            frame.captured - self._last_sample_at < SAMPLE_INTERVAL_S
            or not zone.contains_distance(face.distance_mm)
        ):
            return
        self._last_sample_at = frame.captured
        clipped_fraction = _compute_clipped_fraction(face)
        self._samples.append(
            (face.distance_mm, face.quality.spacing_mm, face.effective_noise_mm, clipped_fraction)
        )
        self.statistics = self._compute_statistics()

    def _compute_statistics(self) -> FacesSeen:
        samples = np.array(self._samples)
        distance_mm, spacing_mm, noise_mm = np.median(samples[:, :3], axis=0).tolist()
        clipped_fractions = samples[np.isfinite(samples[:, 3]), 3]
        color_count = len(clipped_fractions)
        return FacesSeen(
            count=len(samples),
            distance_mm=round(distance_mm),
            spacing_mm=round(spacing_mm, 2),
            noise_mm=round(noise_mm, 2),
            colored=round(color_count / len(samples), 2),
            clipped=round(float(np.median(clipped_fractions)), 2) if color_count else 0.0,
        )

    def _detect_camera_rotation(self, frame: Frame, face: Face | None, zone: CaptureZone) -> None:
        """Set `rotation_deg` if `frame` shows a usable face only when it is rotated."""
        if face and meets_quality_limits(face):
            self._has_seen_upright_face = True
            self.rotation_deg = None
            return
        if self.rotation_deg or not isinstance(frame.scan, Scan):
            return
        if frame.part == "stream":
            is_due = frame.captured - self._last_rotation_check_at >= ROTATION_CHECK_INTERVAL_S
            if not (is_due and self._scene_detector.has_scene_changed(frame, zone.far_mm)):
                return
            self._scene_detector.set_reference_frame(frame, zone.far_mm, is_scene_empty=True)
        self.rotation_deg = estimate_scan_rotation(frame.scan, face, self._model)
        self._last_rotation_check_at = frame.captured


def _compute_clipped_fraction(face: Face) -> float:
    """Return the fraction of nearly black or white pixels in `face`, or NaN if it has no color."""
    if (colors := face.colors) is None:
        return math.nan
    pixels = colors[::8]
    return float(((pixels.max(axis=1) < BLACK_LEVEL) | (pixels.min(axis=1) > WHITE_LEVEL)).mean())
