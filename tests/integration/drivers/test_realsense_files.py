"""Reads a RealSense recording as a scan file."""

import numpy as np

from rangegate.drivers.formats import read_scan
from rangegate.matcher.scan import Scan
from tests.support.face_scans import INTRINSICS, assert_same_face, simulate_reference_scan


def test_recording_is_read_as_its_best_frame(realsense, tmp_path):
    empty_scan = Scan.from_depth(np.full((240, 320), 2000), INTRINSICS)
    path = realsense(INTRINSICS, (240, 320)).record(
        tmp_path / "door.db3", [empty_scan] * 3 + [simulate_reference_scan()] * 4
    )
    assert_same_face(read_scan(path))
