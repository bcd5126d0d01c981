from dataclasses import replace

import numpy as np
import pytest

from rangegate.matcher.detection.face_locator import locate_nearest_face
from rangegate.matcher.enrollment import (
    EnrollmentError,
    SubjectMismatchError,
    build_template,
    enroll_scans,
    locate_view_faces,
)
from rangegate.matcher.geometry.cylindrical_map import (
    CELL_TO_BLOCK,
    get_cell_index,
    points_to_cylindrical,
)
from rangegate.matcher.model import DEFAULT_MODEL
from rangegate.matcher.scan import Intrinsics, Scan
from rangegate.matcher.scoring.thresholds import Budget
from rangegate.matcher.search.gallery import Gallery
from rangegate.matcher.templates.template import Template
from tests.support.recognizers import BASELINE_RECOGNIZER


def test_template_serialization_round_trips(templates):
    for template in templates:
        stored = template.to_bytes()
        restored = Template.from_bytes(stored)
        assert len(stored) < 56_000
        assert np.abs(restored.radius_map - template.radius_map).max() < 0.021
        assert np.allclose(restored.block_precision, template.block_precision, rtol=0.01, atol=1e-4)
        assert np.abs(restored.color.astype(int) - template.color).mean() < 2
        assert restored.view_count == 5


def test_newer_template_format_is_refused(templates):
    with pytest.raises(ValueError, match="format 4"):
        Template.from_bytes(b"\4" + templates[0].to_bytes()[1:])


def test_hole_is_interpolated_with_zero_precision(simulate_capture):
    scan = simulate_capture(0).scan
    face = locate_nearest_face(scan, DEFAULT_MODEL)
    cheek_index = np.linalg.norm(face.points.T - [35, 0, 35], axis=1).argmin()
    row, column = divmod(face.pixel_indices[cheek_index], scan.valid.shape[1])
    valid = scan.valid.copy()
    valid[row - 6 : row + 7, column - 6 : column + 7] = False
    intact = enroll_scans([scan], BASELINE_RECOGNIZER)
    with_hole = enroll_scans([Scan.from_points(scan.points, valid)], BASELINE_RECOGNIZER)
    cell = get_cell_index(*points_to_cylindrical(face.points)[:2, cheek_index])
    assert with_hole.radius_map.flat[cell] == pytest.approx(intact.radius_map.flat[cell], abs=1.5)
    assert (
        with_hole.block_precision[CELL_TO_BLOCK[cell]]
        == 0
        < intact.block_precision[CELL_TO_BLOCK[cell]]
    )
    assert with_hole.color is None


def test_enrollment_error_reports_view_index(simulate_capture):
    views = (0, -30), (1, 30), (0, 0)
    scans = [simulate_capture(subject_id, yaw=yaw).scan for subject_id, yaw in views]
    with pytest.raises(EnrollmentError, match="same person") as error_info:
        enroll_scans(scans, BASELINE_RECOGNIZER)
    assert error_info.value.view_index == 1


def test_undetected_views_are_excluded_unless_they_are_most(simulate_capture):
    wall = Scan.from_depth(np.full((99, 99), 900), Intrinsics(300, 300, 50, 50))
    scan = simulate_capture(0).scan
    faces, excluded_views = locate_view_faces([wall, scan], BASELINE_RECOGNIZER)
    assert (list(faces), excluded_views) == ([1], {0: "no face was found"})
    with pytest.raises(EnrollmentError, match="no face") as error_info:
        enroll_scans([scan, wall, wall], BASELINE_RECOGNIZER)
    assert error_info.value.view_index == 1


def test_enrollment_requires_frontal_view(simulate_capture):
    with pytest.raises(EnrollmentError, match="from the front"):
        enroll_scans([simulate_capture(0, yaw=62).scan], BASELINE_RECOGNIZER)


def test_only_mated_view_extends_template(simulate_capture, templates):
    extended = enroll_scans([simulate_capture(0).scan], BASELINE_RECOGNIZER, templates[0])
    assert (
        extended.view_count == 6
        and extended.block_precision.sum() > templates[0].block_precision.sum()
    )
    for impostor_id in range(1, 8):
        with pytest.raises(SubjectMismatchError):
            enroll_scans([simulate_capture(impostor_id).scan], BASELINE_RECOGNIZER, templates[0])


def test_each_added_view_must_match_original_template(simulate_capture, templates):
    for impostor_ids in [1], [1, 1], [2, 1]:
        scans = [
            simulate_capture(0).scan,
            *(
                simulate_capture(impostor_id, seed=seed).scan
                for seed, impostor_id in enumerate(impostor_ids)
            ),
        ]
        with pytest.raises(SubjectMismatchError):
            enroll_scans(scans, BASELINE_RECOGNIZER, templates[0])


def test_duplicate_scan_is_excluded(simulate_capture):
    scan, off_axis_scan = simulate_capture(0).scan, simulate_capture(0, yaw=30).scan
    faces = [
        locate_nearest_face(view, DEFAULT_MODEL)
        for view in (scan, off_axis_scan, replace(scan, color=None))
    ]
    template, excluded_views = build_template(faces, BASELINE_RECOGNIZER)
    assert (template.view_count, list(excluded_views)) == (2, [2])
    stored = Template.from_bytes(template.to_bytes())
    assert enroll_scans([off_axis_scan], BASELINE_RECOGNIZER, stored).view_count == 2
    assert (
        enroll_scans(
            [off_axis_scan, simulate_capture(0, seed=1).scan], BASELINE_RECOGNIZER, stored
        ).view_count
        == 3
    )


def test_enrolled_smile_is_stored_separately_and_raises_smiling_scores(simulate_capture, templates):
    gains = []
    for subject_id, neutral in enumerate(templates[:6]):
        smiling_scan = simulate_capture(subject_id, seed=5, expression="smile").scan
        with_smile = Template.from_bytes(
            enroll_scans([smiling_scan], BASELINE_RECOGNIZER, neutral).to_bytes()
        )
        assert (with_smile.view_count, with_smile.total_view_count) == (5, 6)
        assert np.abs(with_smile.radius_map - neutral.radius_map).max() < 0.021
        probe, scores = simulate_capture(subject_id, seed=6, yaw=35, expression="smile").scan, []
        for template in neutral, with_smile:
            gallery = Gallery(lambda _, template=template: template)
            gallery.upsert_subject(0, BASELINE_RECOGNIZER.build_index_features(template))
            scores.append(
                BASELINE_RECOGNIZER.recognize_scan(
                    probe, gallery, Budget(1e-300)
                ).max_accept_threshold
            )
        gains.append(scores[1] - scores[0])
    assert np.mean(gains) > 1


def test_template_size_is_bounded_as_views_are_added(simulate_capture, templates):
    template = templates[0]
    for seed in range(8):
        expression = ("neutral", "smile")[seed % 2]
        template = enroll_scans(
            [simulate_capture(0, "vivid-fine", seed, expression=expression).scan],
            BASELINE_RECOGNIZER,
            template,
        )
    assert template.total_view_count == 13 and template.smile_template
    assert len(template.face_crops) == 6 and template.face_crops[0] == templates[0].face_crops[0]
    assert len(template.to_bytes()) < 72_000
