"""The image detector finds faces and registers color, but never replaces the range data."""

from dataclasses import replace

import numpy as np
import pytest

from rangegate.matcher.detection.image_guidance import correct_faces
from rangegate.matcher.model import DEFAULT_MODEL
from rangegate.matcher.scan import Channel
from tests.support import image_conditions, presentation_attacks
from tests.support.recognizers import BASELINE_RECOGNIZER, load_embedding_recognizer


@pytest.fixture(scope="module")
def recognizer(models):
    return load_embedding_recognizer()


@pytest.fixture(scope="module")
def simulated(simulate_capture):
    return simulate_capture(0, "tof", distance=750, yaw=15, infrared=True)


def get_anchor_error_mm(face, simulated):
    anchors = list(face.anchors_in_camera_frame.values())
    return np.linalg.norm(anchors - simulated.anchors, axis=1).mean()


@pytest.mark.parametrize("removed_channel", ["color", "infrared"])
def test_either_image_seeds_the_fit(recognizer, simulated, removed_channel):
    scan = replace(simulated.scan, **{removed_channel: None})
    [face] = correct_faces(scan, [], DEFAULT_MODEL, recognizer.image_detector)
    assert get_anchor_error_mm(face, simulated) < 8


@pytest.mark.parametrize("slide_mm", [30, 110])
def test_slid_fit_is_replaced(recognizer, simulated, slide_mm):
    [face] = BASELINE_RECOGNIZER.locate_faces(simulated.scan)
    pose = face.camera_to_face.copy()
    pose[1, 3] += slide_mm
    slid = replace(face, camera_to_face=pose, occluded_fraction=0.3, is_confident=False)
    [corrected] = correct_faces(simulated.scan, [slid], DEFAULT_MODEL, recognizer.image_detector)
    assert get_anchor_error_mm(corrected, simulated) < 8 < get_anchor_error_mm(slid, simulated)


def test_shifted_color_is_registered(recognizer, simulated):
    def correlate_with_original(face):
        crops = (each_face.get_image(Channel.COLOR).pixels for each_face in (original, face))
        return np.corrcoef([crop[30:100, 25:87].ravel() for crop in crops])[0, 1]

    [original] = recognizer.locate_faces(simulated.scan)
    shifted_scan = image_conditions.shift_color(simulated.scan)
    [uncorrected], [corrected] = (
        variant.locate_faces(shifted_scan) for variant in (BASELINE_RECOGNIZER, recognizer)
    )
    assert corrected.is_color_realigned and not original.is_color_realigned
    assert correlate_with_original(corrected) > correlate_with_original(uncorrected) + 0.1
    assert get_anchor_error_mm(corrected, simulated) < 8


def test_photograph_is_no_face_although_the_image_shows_one(recognizer, simulated):
    [face] = recognizer.locate_faces(simulated.scan)
    for kind, scan in presentation_attacks.simulate_print_attacks(face, np.random.default_rng(0)):
        assert recognizer.image_detector.detect_faces(scan.color)
        assert recognizer.locate_faces(scan) == [], kind
