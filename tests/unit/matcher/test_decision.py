"""Score calibration and the decision rule, without scans."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rangegate.matcher.model import DEFAULT_MODEL
from rangegate.matcher.scoring.calibration import (
    CALIBRATION_FMRS,
    CalibratedScore,
    compute_tail_log_odds,
    interpolate_z_score,
)
from rangegate.matcher.scoring.cascade import apply_decision_rule
from rangegate.matcher.scoring.thresholds import Budget

THRESHOLDS = Budget().compute_thresholds(100, is_verification=False)
Z_SCORES = st.floats(-40, 40) | st.sampled_from([-math.inf, math.nan])


def test_each_quantile_maps_to_log_odds_of_its_fmr():
    calibration = DEFAULT_MODEL.calibration
    tables = (
        calibration.global_quantiles,
        calibration.local_quantiles,
        calibration.appearance_quantiles,
    )
    for quantiles in [
        *np.reshape(tables, (-1, len(CALIBRATION_FMRS))),
        *DEFAULT_MODEL.embedding_calibration.impostor_quantiles.reshape(-1, len(CALIBRATION_FMRS)),
    ]:
        assert (np.diff(quantiles) > 0).all()
        odds = [
            math.exp(-compute_tail_log_odds(interpolate_z_score(quantile, quantiles)))
            for quantile in quantiles
        ]
        assert odds == pytest.approx([rate / (1 - rate) for rate in CALIBRATION_FMRS])
        assert interpolate_z_score(math.nan, quantiles) == -math.inf


@given(
    st.lists(st.builds(CalibratedScore, Z_SCORES, Z_SCORES, st.booleans()), min_size=1, max_size=4)
)
def test_accept_requires_fused_score_shape_score_and_margin(candidates):
    result = apply_decision_rule(dict(enumerate(candidates)), THRESHOLDS)
    if result.reason == "match":
        best = candidates.pop(result.best_id)
        assert best.fused_z > 4.5
        assert best.shape_z > (2.65 if best.has_strict_attack_limit else 1.64)
        assert not any(other.fused_z > best.fused_z - 0.1 for other in candidates)


@pytest.mark.parametrize(
    ("shape_z", "has_strict_attack_limit", "attack_rate", "expected"),
    [
        (1.8, False, 0.05, "match"),
        (1.7, False, 0.05, "unknown"),
        (1.8, True, 0.05, "unknown"),
        (2.6, True, 0.05, "unknown"),
        (2.7, True, 0.05, "match"),
        (2.5, False, 0.001, "unknown"),
        (2.5, True, 0.001, "unknown"),
    ],
)
def test_high_fused_score_cannot_override_shape_check(
    shape_z, has_strict_attack_limit, attack_rate, expected
):
    thresholds = Budget(max_attack_accept_rate=attack_rate).compute_thresholds(
        100, is_verification=False
    )
    assert (
        apply_decision_rule(
            {0: CalibratedScore(30.0, shape_z, has_strict_attack_limit)}, thresholds
        ).reason
        == expected
    )


def test_twins_are_ambiguous_despite_usual_margin():
    best_score = CalibratedScore(8.0, 4.0)
    assert (
        apply_decision_rule({0: best_score, 1: CalibratedScore(7.0, 4.0)}, THRESHOLDS).reason
        == "ambiguous"
    )
    assert (
        apply_decision_rule({0: best_score, 1: CalibratedScore(4.0, 4.0)}, THRESHOLDS).reason
        == "match"
    )
