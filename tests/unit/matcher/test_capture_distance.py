"""A stereo camera smooths away its noise at long range. Such a scan must still count as poor."""

import numpy as np
import pytest

from rangegate.daemon.capture.quality_monitor import CaptureQualityMonitor
from rangegate.daemon.config import CaptureZone
from rangegate.daemon.events.capture_quality import assess_capture_quality
from rangegate.daemon.tracking.attempt import DetectionResult
from rangegate.drivers.protocol import Frame
from rangegate.lab.simulator import SENSORS, Shot, capture, draw_person, load_heads
from rangegate.matcher.detection.quality import get_capture_hint, meets_quality_limits
from rangegate.matcher.model import DEFAULT_MODEL
from rangegate.matcher.scan import Scan
from tests.support.recognizers import BASELINE_RECOGNIZER


@pytest.mark.parametrize(("distance", "is_usable"), [(700, True), (1200, False), (1450, False)])
def test_distant_face_fails_quality_check_with_closer_hint(distance, is_usable):
    monitor = CaptureQualityMonitor(DEFAULT_MODEL)
    head_model = load_heads(None)
    camera = SENSORS["stereo"]
    for seed in range(3):
        rng = np.random.default_rng(seed)
        shot = Shot(distance=distance, is_hair_loose=False)
        simulated = capture(draw_person(head_model, rng), shot, camera, rng)
        scan = Scan.from_depth(
            simulated.depth, camera.intrinsics, simulated.scan.color // (1 if is_usable else 30)
        )
        for face in BASELINE_RECOGNIZER.locate_faces(scan)[:1]:
            assert meets_quality_limits(face) == is_usable
            assert get_capture_hint(face) == (None if is_usable else "closer")
            monitor.update_from_frame(Frame("", scan), DetectionResult(face, [face]), CaptureZone())
    failed_checks = {
        assessment.what
        for assessment in assess_capture_quality(monitor.statistics)
        if assessment.remedy
    }
    assert failed_checks == (set() if is_usable else {"distance", "size", "colour"})
