from contextlib import suppress
from dataclasses import replace
from unittest.mock import create_autospec

import numpy as np
import pytest

from rangegate.matcher.comparators.appearance import AppearanceComparator
from rangegate.matcher.detection.face_locator import locate_nearest_face
from rangegate.matcher.model import DEFAULT_MODEL
from rangegate.matcher.scan import Scan
from rangegate.matcher.scoring.cascade import get_tail_safety_factor
from rangegate.matcher.scoring.score_table import Stage
from rangegate.matcher.scoring.thresholds import Budget
from rangegate.matcher.search.color_descriptor import (
    compute_color_descriptor,
    compute_color_z_scores,
)
from rangegate.matcher.search.gallery import Gallery
from tests.support.recognizers import BASELINE_RECOGNIZER


def test_most_mated_probes_are_accepted_at_global_stage(simulate_capture, gallery):
    decisions = [
        BASELINE_RECOGNIZER.recognize_scan(
            simulate_capture(subject_id, yaw=10).scan, gallery, Budget()
        )
        for subject_id in range(10)
    ]
    assert [decision.candidates[0].subject_id for decision in decisions] == list(range(10))
    assert (
        sum(
            decision.subject_id == subject_id and decision.stage == "global"
            for subject_id, decision in enumerate(decisions)
        )
        >= 6
    )


@pytest.mark.parametrize("sensor", ["vivid", "tof", "stereo"])
def test_impostors_are_rejected(simulate_capture, gallery, sensor):
    for impostor_id in range(10, 16):
        for yaw in (0, 50):
            decision = BASELINE_RECOGNIZER.recognize_scan(
                simulate_capture(impostor_id, sensor, yaw=yaw).scan, gallery, Budget()
            )
            assert decision.subject_id is None and len(decision.candidates) == 10


def test_verification_accepts_only_the_claimed_subject(simulate_capture, gallery):
    scan = simulate_capture(3).scan
    decisions = [
        BASELINE_RECOGNIZER.recognize_scan(scan, gallery, Budget(), claimed_id)
        for claimed_id in (3, 4, 77)
    ]
    assert [decision.subject_id for decision in decisions] == [3, None, None]


def test_duplicate_templates_are_ambiguous(simulate_capture, templates):
    twin_gallery = Gallery(lambda subject_id: templates[subject_id % 10])
    for subject_id in range(11):
        twin_gallery.upsert_subject(
            subject_id, BASELINE_RECOGNIZER.build_index_features(templates[subject_id % 10])
        )
    decision = BASELINE_RECOGNIZER.recognize_scan(
        simulate_capture(0).scan, twin_gallery, Budget(1e-2)
    )
    assert (decision.subject_id, decision.reason) == (None, "ambiguous")


@pytest.mark.parametrize("field", ["radius_map", "block_precision", "landmarks"])
def test_corrupt_template_never_accepts(simulate_capture, templates, field):
    def identify_probe(template):
        gallery = Gallery(lambda _: template)
        gallery.upsert_subject(0, BASELINE_RECOGNIZER.build_index_features(templates[0]))
        return BASELINE_RECOGNIZER.recognize_scan(
            simulate_capture(0).scan, gallery, Budget()
        ).subject_id

    assert identify_probe(templates[0]) == 0  # the control
    corrupt = replace(templates[0], **{field: getattr(templates[0], field) * np.nan})
    with suppress(np.linalg.LinAlgError), np.errstate(all="ignore"):  # an exception also rejects
        assert identify_probe(corrupt) is None


def test_appearance_alone_ranks_most_mates_first(simulate_capture, gallery):
    def get_rank1_id(subject_id):
        face = locate_nearest_face(simulate_capture(subject_id, yaw=20).scan, DEFAULT_MODEL)
        return BASELINE_RECOGNIZER.create_score_table(face, gallery).rank_by_appearance()[0]

    assert sum(get_rank1_id(subject_id) == subject_id for subject_id in range(10)) >= 8


def test_only_identification_threshold_scales_with_gallery_size():
    identification = Budget().compute_accept_threshold(1000, is_verification=False)
    verification = Budget().compute_accept_threshold(1000, is_verification=True)
    assert np.exp(-identification) * 1000 == pytest.approx(1e-3 / 4)
    assert np.exp(-verification) == pytest.approx(1e-5 / 4)


@pytest.mark.parametrize("target_fpir", [0.011, 0, -1, float("nan")])
def test_target_fpir_out_of_range_is_refused(target_fpir):
    with pytest.raises(ValueError, match="identify"):
        Budget(target_fpir=target_fpir)


def test_degraded_impostor_scans_are_rejected(simulate_capture, gallery):
    """Cropping, downsampling or noise must not get an impostor accepted."""
    for impostor_id in range(10, 16):
        scan = simulate_capture(impostor_id).scan
        rows, columns = np.indices(scan.valid.shape)
        noise = np.random.default_rng(impostor_id).normal(0, 0.002, (*rows.shape, 1))
        brow_y = (
            locate_nearest_face(scan, DEFAULT_MODEL).anchors_in_camera_frame["left_eye_inner"][1]
            - 12
        )
        degraded_scans = [
            Scan.from_points(scan.points, rows < 130, scan.color),
            Scan.from_points(scan.points, scan.points[..., 1] > brow_y, scan.color),
            Scan.from_points(scan.points, columns < 168, scan.color),
            Scan.from_points(scan.points[::2, ::2], color=scan.color[::2, ::2]),
            Scan.from_points(scan.points * (1 + noise), color=scan.color),
        ]
        for degraded_scan in degraded_scans:
            assert (
                BASELINE_RECOGNIZER.recognize_scan(degraded_scan, gallery, Budget(1e-2)).subject_id
                is None
            )


def test_twin_without_color_is_still_compared(simulate_capture, templates):
    colorless = replace(templates[0], color=None, color_weight=0 * templates[0].color_weight)
    all_templates = [*templates, *templates[1:] * 4, colorless]
    twin_gallery = Gallery(all_templates.__getitem__)
    twin_gallery.add_subjects(
        range(len(all_templates)),
        [BASELINE_RECOGNIZER.build_index_features(template) for template in all_templates],
    )
    face = locate_nearest_face(simulate_capture(0).scan, DEFAULT_MODEL)
    preselection_scores = BASELINE_RECOGNIZER.create_score_table(
        face, twin_gallery
    ).preselection.preselection_scores
    assert preselection_scores[0] - preselection_scores[len(all_templates) - 1] > 0.2
    assert BASELINE_RECOGNIZER.match_face(face, twin_gallery, Budget()).reason == "ambiguous"


def test_color_descriptor_alone_ranks_most_mates_first(simulate_capture, gallery):
    def get_rank1_id(subject_id):
        face = locate_nearest_face(simulate_capture(subject_id, yaw=20).scan, DEFAULT_MODEL)
        return compute_color_z_scores(
            compute_color_descriptor(face.points, face.colors),
            gallery.get_color_descriptors(range(10)),
        ).argmax()

    assert sum(get_rank1_id(subject_id) == subject_id for subject_id in range(10)) >= 8


def test_pruning_skips_appearance_without_changing_decisions(
    simulate_capture, gallery, monkeypatch
):
    spy = create_autospec(
        AppearanceComparator.compute_products, side_effect=AppearanceComparator.compute_products
    )
    monkeypatch.setattr(AppearanceComparator, "compute_products", spy)
    pruned_impostor_count = 0
    for subject_id in range(16):
        face = locate_nearest_face(
            simulate_capture(subject_id, yaw=45, expression="smile").scan, DEFAULT_MODEL
        )
        spy.reset_mock()
        pruned = BASELINE_RECOGNIZER.match_face(face, gallery, Budget())
        pruned_call_count = spy.call_count
        thorough = BASELINE_RECOGNIZER.match_face(face, gallery, Budget(thorough=True))
        assert pruned.subject_id == thorough.subject_id
        if subject_id >= 10:
            assert spy.call_count == pruned_call_count + 1  # the control: thorough compares it
            pruned_impostor_count += pruned_call_count == 0
    assert pruned_impostor_count >= 4


def test_large_gallery_tightens_only_the_stages_without_the_embedding():
    sizes = 1, 100, 400, 1600, 100_000
    assert [get_tail_safety_factor(Stage.LOCAL, size) for size in sizes] == [1, 1, 2, 4, 4]
    assert get_tail_safety_factor(Stage.EMBEDDING, 100_000) == 1
