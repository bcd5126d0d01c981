"""Checks that a frame is recent and is not a repeat, so that it shows who is at the door now."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from rangegate.daemon.events.reasons import Reason
from rangegate.daemon.pipeline.frame_history import FrameHistory
from rangegate.daemon.tracking.attempt import DetectionResult
from rangegate.drivers.protocol import Frame
from rangegate.gallery.sqlite.store import Store
from rangegate.matcher.detection.face import Face
from rangegate.matcher.scan import Scan

_digest_executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="digest")


class ValidationResult(NamedTuple):
    detection: DetectionResult
    reject_reason: Reason | None  # REPEATED or STALE
    digest: bytes | None  # for `record_frame_digest`


def get_remaining_validity_s(frame: Frame, expiry_s: float) -> float:
    """Return the seconds until an accept of `frame` expires, `expiry_s` after its capture."""
    now = time.monotonic()
    # A capture time that is NaN or in the future counts as expired.
    return max(frame.captured + expiry_s - now, 0) if frame.captured <= now else 0


class FrameValidator:
    def __init__(
        self,
        store: Store,
        detect_faces: Callable[[Frame], DetectionResult],
        history: FrameHistory | None,
    ) -> None:
        """`history` is None for a replay."""
        self._store = store
        self._detect_faces = detect_faces
        self._history = history
        # A replay may repeat a frame, but not within one multi-frame attempt.
        self._replayed_digests: set[bytes] = set()
        self._skipped_digest: bytes | None = None

    def validate_frame(self, frame: Frame, expiry_s: float) -> ValidationResult:
        """Detect the faces in `frame`, and check that it is new and not older than `expiry_s`."""
        is_single_scan = frame.part == "alone"
        digest_future = None
        if self._history or not is_single_scan:
            # The digest is computed on the core that is idle during detection.
            digest_future = _digest_executor.submit(self._compute_digest, frame)
        detection = self._detect_faces(frame)
        has_face = isinstance(detection.primary_face, Face)
        if not isinstance(frame.scan, Scan) or not (is_single_scan or has_face):
            return ValidationResult(detection, reject_reason=None, digest=None)
        digest = digest_future.result() if digest_future else None
        known_digests = self._history or self._replayed_digests
        if digest and (digest in known_digests or digest == self._skipped_digest):
            return ValidationResult(detection, Reason.REPEATED, digest)
        if not get_remaining_validity_s(frame, expiry_s):
            return ValidationResult(detection, Reason.STALE, digest)
        return ValidationResult(detection, reject_reason=None, digest=digest)

    def record_frame_digest(self, frame: Frame, digest: bytes | None, *, is_decided: bool) -> None:
        """Store `digest`. Call this in a transaction if, and only if, `frame` `is_decided`."""
        if digest and self._history:
            (self._history.add_durably if is_decided else self._history.add_to_journal)(digest)
        elif digest:
            self._replayed_digests.add(digest)
        if frame.part == "last":
            self.end_attempt()

    def record_redundant_frame(self, frame: Frame) -> None:
        """Store the digest of a `frame` that may show a face but is not matched."""
        self.record_frame_digest(frame, self._compute_digest(frame), is_decided=False)

    def skip_frame(self, frame: Frame) -> None:
        """Keep the digest of an unrequested `frame`, in case the camera has frozen on a face."""
        if self._history:
            self._skipped_digest = self._compute_digest(frame) or self._skipped_digest

    def end_attempt(self) -> None:
        self._replayed_digests.clear()

    def _compute_digest(self, frame: Frame) -> bytes | None:
        """Hash only the depth, so that recoloring `frame` does not make it new. None if empty."""
        if not isinstance(frame.scan, Scan):
            return None
        depth = np.ascontiguousarray(frame.scan.points[..., 2])
        return self._store.key.digest_frame(depth.data) if depth.any() else None
