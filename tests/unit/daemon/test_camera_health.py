"""When a stream's images count as a fault, and what happens to its frames."""

import numpy as np
import pytest

from rangegate.daemon.capture.camera_health import CameraFault, CameraHealthMonitor
from rangegate.drivers.protocol import Frame
from rangegate.matcher.scan import Intrinsics, Scan

SHAPE = (16, 16)
rng = np.random.default_rng(0)


def make_frame(timestamp, color, infrared=None):
    scan = Scan.from_depth(rng.normal(900, 1, SHAPE), Intrinsics(9, 9, 8, 8), color, infrared)
    return Frame("", scan, timestamp, "stream")


def make_color(level=100, noise=4):
    return level + rng.integers(noise, size=(*SHAPE, 3))


@pytest.mark.parametrize(
    ("get_color", "infrared", "expected_fault"),
    [
        (lambda _: make_color(), None, None),
        (lambda _: None, None, None),
        (lambda _: make_color(0, 1), np.ones(SHAPE, np.uint8), None),
        (lambda _: make_color(0, 3), None, CameraFault.BLACK_COLOR),
        (lambda _: make_color(noise=1), None, CameraFault.STALLED_COLOR),
        (lambda index: None if index else make_color(), None, CameraFault.STALLED_COLOR),
    ],
    ids=["live", "depth only", "night door", "black", "repeated", "lost"],
)
def test_color_faults(get_color, infrared, expected_fault):
    monitor = CameraHealthMonitor()
    frames = [
        monitor.check_frame(make_frame(100 + index, get_color(index), infrared))
        for index in range(8)
    ]
    assert monitor.fault is expected_fault
    if expected_fault is CameraFault.STALLED_COLOR:
        assert frames[-1].scan.color is None
    assert monitor.check_frame(make_frame(107.1, make_color())).scan.color is not None
    assert monitor.fault is None


def test_lasting_fault_reopens_the_camera_at_doubling_intervals():
    monitor, reopen_times = CameraHealthMonitor(), []
    for timestamp in range(100, 200):
        monitor.check_frame(make_frame(timestamp, make_color(0, 1)))
        if monitor.consume_reopen_request():
            reopen_times.append(timestamp)
    assert reopen_times == [105, 115, 135, 175]
