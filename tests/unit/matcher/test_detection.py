from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rangegate.lab.simulator import SENSORS
from rangegate.lab.training.scenes import generate_clutter_scan
from rangegate.matcher.detection.face_locator import locate_nearest_face
from rangegate.matcher.model import DEFAULT_MODEL
from rangegate.matcher.scan import Intrinsics, Scan

CAMERA = Intrinsics(300, 300, 40, 40)
WIDE_SENSOR = replace(
    SENSORS["vivid"], width=640, height=480, intrinsics=Intrinsics(500, 500, 320, 240)
)


@pytest.mark.parametrize(
    "shot",
    [
        {},
        {"yaw": 65},
        {"yaw": -65, "wall": True},
        {"pitch": 30, "hand": True},
        {"pitch": -30, "roll": 15, "expression": "smile"},
        {"distance": 2500, "wall": True},
        {"distance": 250, "sensor": "stereo"},
        {"distance": 800, "sensor": WIDE_SENSOR, "offset": (380, -150), "wall": True},
        {"sensor": "vivid-fine", "yaw": 20},
    ],
)
def test_anchors_and_pose_match_ground_truth(simulate_capture, shot):
    for subject_id in range(5):
        simulated = simulate_capture(subject_id, color=False, **shot)
        face = locate_nearest_face(simulated.scan, DEFAULT_MODEL)
        error = np.linalg.norm(
            list(face.anchors_in_camera_frame.values()) - simulated.anchors, axis=1
        )
        assert error[0] < 5 and error.max() < 8
        assert face.pose[:2] == pytest.approx((shot.get("yaw", 0), shot.get("pitch", 0)), abs=9)


def test_face_is_located_between_loose_long_hair(simulate_capture, subjects):
    assert subjects[0].appearance.hair_style == "long"
    for seed in range(12):
        simulated = simulate_capture(0, "tof", seed, color=False, is_hair_loose=True)
        face = locate_nearest_face(simulated.scan, DEFAULT_MODEL)
        assert np.linalg.norm(face.anchors_in_camera_frame["nose_tip"] - simulated.anchors[0]) < 12


def test_face_points_exclude_hair(simulate_capture):
    skin_fractions = [
        simulated.skin.ravel()[
            locate_nearest_face(simulated.scan, DEFAULT_MODEL).pixel_indices
        ].mean()
        for simulated in (simulate_capture(subject_id) for subject_id in range(16))
    ]
    assert np.mean(skin_fractions) > 0.97


def test_estimated_noise_increases_with_sensor_noise(simulate_capture):
    def estimate_noise(noise_mm):
        return locate_nearest_face(
            simulate_capture(
                0, replace(SENSORS["vivid"], noise_range_mm=(noise_mm, noise_mm))
            ).scan,
            DEFAULT_MODEL,
        ).quality.noise_mm

    assert estimate_noise(0.1) < estimate_noise(0.4) < estimate_noise(1.0) < 1.6


def test_clutter_false_detection_rate_is_low():
    assert (
        sum(
            locate_nearest_face(generate_clutter_scan(np.random.default_rng(seed)), DEFAULT_MODEL)
            is not None
            for seed in range(200)
        )
        <= 6
    )


@given(
    st.integers(1, 90), st.integers(1, 90), st.sampled_from([0, np.nan, np.inf, 1e-9, 700, 1e30])
)
def test_constant_depth_has_no_face(rows, columns, depth):
    with np.errstate(all="ignore"):
        assert (
            locate_nearest_face(
                Scan.from_depth(np.full((rows, columns), depth), CAMERA), DEFAULT_MODEL
            )
            is None
        )


@given(st.integers(0, 2**32), st.floats(1, 4000))
def test_random_points_have_no_face(seed, std_mm):
    points = np.random.default_rng(seed).normal((0, 0, 800), std_mm, (60, 60, 3))
    assert locate_nearest_face(Scan.from_points(points), DEFAULT_MODEL) is None
