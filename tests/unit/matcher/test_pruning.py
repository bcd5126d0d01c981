"""Pruning never accepts a probe that the full cascade would not accept."""

from types import SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rangegate.matcher.scoring import cascade
from rangegate.matcher.scoring.calibration import CalibratedScore
from rangegate.matcher.scoring.score_table import Stage
from rangegate.matcher.scoring.thresholds import Budget

GALLERY_SIZE = 100
Z_SCORES = st.floats(0, 9).map(lambda z: round(z, 1))


class StubScoreTable:
    """The table of a fine probe without color. A row is just the subject's z-score."""

    is_fine_probe = True
    model = None
    gallery = range(GALLERY_SIZE)
    face = SimpleNamespace(has_usable_color=lambda: False)

    def __init__(self, z_scores):
        self.candidate_ids = list(range(len(z_scores)))
        self._z_scores = z_scores

    def check_embedding_usable(self):
        return False

    def check_second_image_usable(self):
        return False

    def uses_embedding(self, stage):
        return False

    def compare_subject(self, subject_id, stage):
        global_z, local_z = self._z_scores[subject_id]
        return global_z if stage is Stage.GLOBAL else local_z


def run_stubbed_cascade(z_scores, budget):
    """Return the decision for `z_scores`, which holds each subject's (global, local) z-score."""
    thresholds = budget.compute_thresholds(GALLERY_SIZE, is_verification=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cascade, "calibrate_scores", lambda z, *_: CalibratedScore(z, z))
        patch.setattr(cascade, "_select_candidates", lambda table, _: table.candidate_ids)
        patch.setattr(cascade, "meets_quality_limits", lambda _: True)
        patch.setattr(cascade, "get_capture_hint", lambda _: None)
        return cascade.run_cascade(StubScoreTable(z_scores), thresholds)


@settings(max_examples=300)
@given(st.lists(st.tuples(Z_SCORES, Z_SCORES), min_size=2, max_size=4))
@example([(4.0, 6.0), (1.0, 5.9)])  # the rank-2 candidate scores high only at the local stage
def test_pruned_accept_is_also_a_thorough_accept(z_scores):
    pruned = run_stubbed_cascade(z_scores, Budget())
    thorough = run_stubbed_cascade(z_scores, Budget(thorough=True))
    assert pruned.subject_id in (None, thorough.subject_id)


@pytest.mark.parametrize(("rank2_local_z", "expected"), [(1.0, "match"), (5.9, "ambiguous")])
def test_candidate_with_low_global_score_is_rescored_at_local_stage(rank2_local_z, expected):
    decision = run_stubbed_cascade([(4.0, 6.0), (1.0, rank2_local_z)], Budget())
    assert (decision.reason, decision.stage) == (expected, "local")
