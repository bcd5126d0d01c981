"""Covered faces and defective images: their hints, their refusal at enrollment, and repairs."""

from dataclasses import replace

import numpy as np
import pytest

from rangegate.matcher.detection.diagnostics import diagnose_scan
from rangegate.matcher.detection.face_image import ImageDefect
from rangegate.matcher.detection.quality import get_capture_hint
from rangegate.matcher.enrollment import EnrollmentError, enroll_scans
from rangegate.matcher.model import DEFAULT_MODEL
from rangegate.matcher.scan import Channel
from tests.support import image_conditions
from tests.support.recognizers import BASELINE_RECOGNIZER, load_embedding_recognizer


def locate_face(scan, recognizer=BASELINE_RECOGNIZER):
    [face] = recognizer.locate_faces(scan)
    return face


@pytest.fixture(scope="module")
def scan(simulate_capture):
    return simulate_capture(1, "tof", distance=700, infrared=True).scan


@pytest.mark.parametrize(
    ("degrade", "expected_hint", "expected_cause", "is_refused"),
    [
        (image_conditions.switch_off_light, "too_dark", "picture is blank", True),
        (image_conditions.add_backlight, "too_dark", "too dark", False),
        (image_conditions.blur_color, "hold_still", "blurred", True),
        (
            lambda scan: image_conditions.paint_sunglasses(locate_face(scan)),
            "uncover_face",
            "covered at the eyes",
            True,
        ),
    ],
)
def test_defective_color_is_named(scan, degrade, expected_hint, expected_cause, is_refused):
    degraded = image_conditions.remove_infrared(degrade(scan))
    face = locate_face(degraded)
    assert get_capture_hint(face) == expected_hint
    assert expected_cause in str(diagnose_scan(degraded, face, DEFAULT_MODEL))
    if is_refused:
        with pytest.raises(EnrollmentError, match=expected_cause):
            enroll_scans([degraded], BASELINE_RECOGNIZER)
    else:
        assert enroll_scans([degraded], BASELINE_RECOGNIZER).face_crops


def test_good_images_have_no_defect_and_color_comes_first(scan):
    face = locate_face(scan)
    assert [face.get_image(channel).defect for channel in Channel] == [None, None]
    assert list(face.iter_usable_channels()) == [Channel.COLOR, Channel.INFRARED]


def test_infrared_replaces_black_color(scan):
    dark_scan = image_conditions.switch_off_light(scan)
    face = locate_face(dark_scan)
    assert list(face.iter_usable_channels()) == [Channel.INFRARED]
    assert get_capture_hint(face) == get_capture_hint(locate_face(scan))
    template = enroll_scans([dark_scan], BASELINE_RECOGNIZER)
    assert (template.color, template.face_crops, len(template.infrared_crops)) == (None, (), 1)


def test_infrared_crop_does_not_depend_on_scale(scan):
    crops = [
        locate_face(replace(scan, infrared=scan.infrared // divisor))
        .get_image(Channel.INFRARED)
        .pixels
        for divisor in (1, 8)
    ]
    assert np.abs(np.subtract(*crops, dtype=int)).mean() < 1


def test_projector_dots_are_suppressed(scan):
    dots = np.random.default_rng(0).random(scan.valid.shape) < 0.1
    dotted = replace(scan, infrared=np.where(dots, scan.infrared, scan.infrared // 3))
    clean, filtered = (
        locate_face(each_scan).get_image(Channel.INFRARED) for each_scan in (scan, dotted)
    )
    assert filtered.defect is ImageDefect.PROJECTOR_DOTS
    inner = np.s_[35:100, 30:82]
    assert np.corrcoef(clean.pixels[inner].ravel(), filtered.pixels[inner].ravel())[0, 1] > 0.8


@pytest.mark.parametrize(
    ("occluder", "expected_region"),
    [("mask", "mouth"), ("sunglasses", "eyes"), ("glasses", None), ("cap", None), (None, None)],
)
def test_range_shows_covered_region(models, simulate_capture, occluder, expected_region):
    scans = [
        simulate_capture(subject_id, "tof", distance=750, occluder=occluder).scan
        for subject_id in range(10)
    ]
    faces = [face for scan in scans for face in load_embedding_recognizer().locate_faces(scan)]
    assert sum(face.covered_region == expected_region for face in faces) >= 9
    for face in faces:
        if face.covered_region:
            assert get_capture_hint(face) == "uncover_face"
            assert list(face.iter_usable_channels()) == []
            with pytest.raises(EnrollmentError, match="is covered"):
                enroll_scans([face.scan], load_embedding_recognizer())
