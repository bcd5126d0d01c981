"""Recognition in infrared, the attack limits, and template updates, on simulated faces."""

from dataclasses import replace

import numpy as np
import pytest

from rangegate.matcher.comparators.capture_conditions import CaptureConditions
from rangegate.matcher.enrollment import enroll_scans
from rangegate.matcher.parameters import PARAMETERS
from rangegate.matcher.scan import Channel
from rangegate.matcher.scoring.thresholds import Budget
from rangegate.matcher.template_update import Enrollment, propose_template_update
from rangegate.matcher.templates.template import Template
from rangegate.reporting.evaluation.memory_gallery import EnrollmentRecord, build_gallery
from tests.support.look_alikes import run_drift_attack
from tests.support.presentation_attacks import simulate_printed_mask
from tests.support.recognizers import BASELINE_RECOGNIZER, load_embedding_recognizer

SUBJECT_COUNT = 4


@pytest.fixture(scope="module")
def recognizer(models):
    return load_embedding_recognizer()


@pytest.fixture(scope="module")
def capture_in_dark(simulate_capture, recognizer):
    def capture_face(subject_id, sensor="tof", **shot):
        shot.setdefault("distance", 750 if sensor == "tof" else 1300)
        scan = simulate_capture(subject_id, sensor, color=False, infrared=True, **shot).scan
        return recognizer.locate_faces(scan)[0]

    return capture_face


@pytest.fixture(scope="module")
def night_gallery(capture_in_dark, recognizer):
    scans = (capture_in_dark(subject_id, seed=99).scan for subject_id in range(SUBJECT_COUNT))
    templates = (enroll_scans([scan], recognizer) for scan in scans)
    return build_gallery(
        enumerate(EnrollmentRecord.from_template(template, recognizer) for template in templates)
    )


def test_infrared_admits_subjects_whom_shape_alone_rejects(
    recognizer, night_gallery, capture_in_dark
):
    faces = [capture_in_dark(subject_id) for subject_id in range(10)]
    with_infrared, shape_alone = (
        [variant.match_face(face, night_gallery, Budget()).subject_id for face in faces]
        for variant in (recognizer, BASELINE_RECOGNIZER)
    )
    assert with_infrared == [*range(SUBJECT_COUNT), *[None] * (10 - SUBJECT_COUNT)]
    assert shape_alone.count(None) > with_infrared.count(None)


def test_template_has_format_3_only_with_infrared(night_gallery, templates):
    template = night_gallery.get_template(0)
    assert (template.to_bytes()[0], templates[0].to_bytes()[0]) == (3, 2)
    assert Template.from_bytes(template.to_bytes()).infrared_crops == template.infrared_crops != ()


def test_copied_image_on_another_shape_is_a_suspected_attack(
    recognizer, night_gallery, capture_in_dark
):
    victim = capture_in_dark(0, seed=99)
    masks = (simulate_printed_mask(capture_in_dark(wearer), victim) for wearer in range(10, 16))
    decisions = [recognizer.recognize_scan(mask, night_gallery, Budget()) for mask in masks]
    assert {decision.subject_id for decision in decisions} == {None}
    assert [decision.impersonated_id for decision in decisions].count(0) >= 3
    assert (
        recognizer.match_face(capture_in_dark(10), night_gallery, Budget()).impersonated_id is None
    )


def test_attack_limit_is_strict_from_three_views(night_gallery, capture_in_dark, templates):
    face, coarse_template = capture_in_dark(0), night_gallery.get_template(0)

    def is_strict(template, view_count):
        template = replace(template, view_count=view_count)
        return CaptureConditions.from_pair(face, template).has_strict_attack_limit

    assert [is_strict(coarse_template, count) for count in (1, 2, 3)] == [False, False, True]
    assert is_strict(templates[0], 1)


class TestTemplateUpdate:
    @pytest.fixture(scope="class")
    @staticmethod
    def enrollment(capture_in_dark, recognizer):
        template = enroll_scans([capture_in_dark(0, "vivid", seed=99).scan], recognizer)
        return Enrollment(template, recognizer.build_index_features(template))

    def test_new_pose_is_added_once(self, enrollment, capture_in_dark, recognizer):
        face = capture_in_dark(0, "vivid", yaw=30)
        template, novelty = propose_template_update(
            face, enrollment, enrollment.template, recognizer
        )
        assert (novelty, template.view_count, len(template.infrared_crops)) == ("pose", 2, 2)
        same_pose = capture_in_dark(0, "vivid", yaw=30, seed=1)
        assert propose_template_update(same_pose, enrollment, template, recognizer) is None

    def test_view_count_is_bounded(self, enrollment, capture_in_dark, recognizer):
        full_template = replace(enrollment.template, view_count=1 + PARAMETERS.max_learned_views)
        face = capture_in_dark(0, "vivid", yaw=30)
        assert propose_template_update(face, enrollment, full_template, recognizer) is None

    def test_shape_and_image_must_each_match(self, enrollment, capture_in_dark, recognizer):
        own, other = (capture_in_dark(subject_id, "vivid", yaw=30) for subject_id in (0, 10))
        for wearer, pictured in (own, other), (other, own):
            [face] = recognizer.locate_faces(simulate_printed_mask(wearer, pictured))
            assert face.get_image(Channel.INFRARED).is_enrollable
            assert (
                propose_template_update(face, enrollment, enrollment.template, recognizer) is None
            )

    @pytest.mark.parametrize("victim_id", [0, 1])
    def test_look_alikes_cannot_move_a_template(self, subjects, recognizer, victim_id):
        rng = np.random.default_rng(victim_id)
        result = run_drift_attack(subjects[victim_id], subjects[10 + victim_id], recognizer, rng)
        assert 0 < max(result.learned_fractions) < 0.8
        assert result.accepts_after == 0
