import numpy as np

from rangegate.daemon.tracking.scene import SceneChangeDetector
from rangegate.drivers.protocol import Frame
from rangegate.matcher.scan import Intrinsics, Scan

FAR_MM = 1500


def get_detection_times(get_depth_mm, is_scene_empty=True):
    """Return the seconds at which face detection runs, in a stream of 8 frames a second."""
    detector = SceneChangeDetector()
    detection_times = []
    for timestamp in np.arange(100, 120, 0.125):
        scan = Scan.from_depth(np.full((8, 8), get_depth_mm(timestamp)), Intrinsics(8, 8, 4, 4))
        frame = Frame("", scan, timestamp, "stream")
        if not detector.is_scene_unchanged(frame, FAR_MM):
            detector.set_reference_frame(frame, FAR_MM, is_scene_empty)
            detection_times.append(timestamp - 100)
    return detection_times


def test_redetection_interval_doubles_until_empty_scene_changes():
    detection_times = get_detection_times(lambda timestamp: 1400 if timestamp < 115 else 900)
    assert detection_times == [0, 0.5, 1.5, 3.5, 7.5, 11.5, 15, 15.5, 16.5, 18.5]


def test_face_outside_zone_keeps_minimum_redetection_interval():
    assert set(np.diff(get_detection_times(lambda _: 1600, is_scene_empty=False))) == {0.5}
