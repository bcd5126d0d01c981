"""An explanation reproduces the cascade's decision, and its text names the deciding check."""

import time
from dataclasses import replace

import numpy as np
import pytest

from rangegate.matcher.detection.face import FaceQuality
from rangegate.matcher.detection.face_locator import locate_nearest_face
from rangegate.matcher.detection.quality import meets_quality_limits
from rangegate.matcher.explanation import (
    compute_residual_distances,
    explain_match,
    list_quality_limits,
)
from rangegate.matcher.model import DEFAULT_MODEL
from rangegate.matcher.scoring.calibration import CalibratedScore
from rangegate.matcher.scoring.thresholds import Budget
from rangegate.matcher.search.gallery import Gallery
from rangegate.reporting.visualization.decision_text import describe_decision
from rangegate.reporting.visualization.inspection_sheet import (
    render_inspection_sheet,
    sanitize_label,
)
from tests.support.recognizers import BASELINE_RECOGNIZER

NAMES = {subject_id: f"n{subject_id}" for subject_id in range(11)}


@pytest.mark.parametrize("claimed_id", [None, 0])
def test_tracing_preserves_decision_and_impostor_residual_is_larger(
    simulate_capture, gallery, claimed_id
):
    residuals = []
    for subject_id in 0, 12:
        scan = simulate_capture(subject_id).scan
        explanation = explain_match(
            scan, BASELINE_RECOGNIZER, time.perf_counter, gallery, Budget(), claimed_id
        )
        assert explanation.decision == BASELINE_RECOGNIZER.recognize_scan(
            scan, gallery, Budget(), claimed_id
        )
        last_result = explanation.stage_traces[-1].result
        assert (last_result.best_score.fused_log_odds >= last_result.accept_threshold) == (
            subject_id == 0
        )
        assert list(explanation.timings_ms) == [
            "locate",
            *(stage_trace.stage for stage_trace in explanation.stage_traces),
        ]
        residuals.append(
            np.nanmean(
                compute_residual_distances(
                    explanation.score_table, explanation.stage_traces
                ).region_rms_mm
            )
        )
    assert 1.5 * residuals[0] < residuals[1]


def test_listed_quality_limits_agree_with_quality_check(simulate_capture):
    face = locate_nearest_face(simulate_capture(0).scan, DEFAULT_MODEL)
    rng = np.random.default_rng(0)
    outcomes = set()
    for coverage, spacing, noise, occluded_fraction in rng.random((200, 4)) * [1, 6, 6, 0.6]:
        modified_face = replace(
            face, quality=FaceQuality(coverage, spacing, noise), occluded_fraction=occluded_fraction
        )
        assert all(
            limit.is_met for limit in list_quality_limits(modified_face)
        ) == meets_quality_limits(modified_face)
        outcomes.add(meets_quality_limits(modified_face))
    assert outcomes == {True, False}


def test_description_reports_rank1_margin_and_shape_check(simulate_capture, templates):
    twin_gallery = Gallery(lambda subject_id: templates[subject_id % 10])
    for subject_id in NAMES:
        twin_gallery.upsert_subject(
            subject_id, BASELINE_RECOGNIZER.build_index_features(templates[subject_id % 10])
        )
    explanation = explain_match(
        simulate_capture(0).scan, BASELINE_RECOGNIZER, time.perf_counter, twin_gallery
    )
    assert (
        "by only 0.0, where"
        in describe_decision(explanation, explanation.decision.reason, NAMES).why
    )
    stage_trace = explanation.stage_traces[-1]
    attack_trace = stage_trace._replace(
        result=stage_trace.result._replace(best_score=CalibratedScore(7.0, 0.0))
    )
    description = describe_decision(
        replace(explanation, stage_traces=[attack_trace]), "unknown", NAMES
    ).why
    assert "its shape does not support that: evidence 0.0, where 5.5 is needed" in description


@pytest.mark.filterwarnings("error")
def test_names_are_escaped_and_truncated(simulate_capture, gallery):
    assert sanitize_label("é$李\x1b", 30) == "é$\\u674e\\x1b"
    assert len(sanitize_label("W" * 256, 28)) == 28
    explanation = explain_match(
        simulate_capture(12).scan, BASELINE_RECOGNIZER, time.perf_counter, gallery
    )
    names = dict.fromkeys(NAMES, "$\\bad{$李" + "W" * 247)
    sheet = np.asarray(render_inspection_sheet(explanation, "$\\bad{$\n", "", "unknown", names))
    assert (sheet[:, -12:-2] == sheet[:, -2:-1]).all()  # no text reaches the right margin
