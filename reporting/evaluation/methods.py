"""Define the result of a matching method, and adapt the production cascade to it.

Methods receive no subject names.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rangegate.matcher.arrays import BoolArray, DoubleArray
from rangegate.matcher.detection.face import Face
from rangegate.matcher.multi_frame import MultiFrameAttempt
from rangegate.matcher.recognizer import Recognizer
from rangegate.matcher.scoring.calibration import MIN_LOG_ODDS
from rangegate.matcher.scoring.cascade import MatchDecision, is_rejected_early, run_cascade
from rangegate.matcher.scoring.thresholds import MAX_TARGET_RATE, Budget
from rangegate.matcher.search.gallery import Gallery

DEFAULT_METHOD = "cascade"

# No score meets this target, so every stage of every frame is run.
_UNREACHABLE_TARGET_RATE = 1e-300
_SCORE_EPSILON = 1e-9
# No operating point accepts below this threshold, so lower scores need not be exact.
_MIN_ACCEPT_THRESHOLD = -math.log(MAX_TARGET_RATE)


class MethodResult(NamedTuple):
    """One method's result for one attempt. Subjects are zero-based gallery indices."""

    reason: str
    stage: str
    accepted_index: int | None  # at the operating point
    ranking: list[int]
    score: float  # the highest threshold that would accept a candidate
    top_candidate_index: int | None  # the candidate accepted at that threshold
    verification_scores: DoubleArray  # the score against each claimed identity
    verified_mask: BoolArray  # the claims that pass at the operating point


# Maps one attempt's faces to results by method name, so that methods can share computation.
MatchFunction = Callable[[Sequence[Face], Gallery, Recognizer], dict[str, MethodResult]]


def make_failure_result(reason: str, stage: str, gallery_size: int) -> MethodResult:
    """Return the result of an attempt that produced no face to compare."""
    verification_scores, verified_mask = (
        np.full(gallery_size, -np.inf),
        np.zeros(gallery_size, np.bool_),
    )
    return MethodResult(reason, stage, None, [], -np.inf, None, verification_scores, verified_mask)


def create_single_frame_method(budget: Budget) -> MatchFunction:
    """Return a method that runs the cascade on one frame, as `identify` does."""

    def match_faces(
        faces: Sequence[Face], gallery: Gallery, recognizer: Recognizer
    ) -> dict[str, MethodResult]:
        [face], gallery_size = faces, len(gallery)
        score_table = recognizer.create_score_table(face, gallery)
        thresholds = budget.compute_thresholds(gallery_size, is_verification=False)

        def run_at_threshold(threshold: float, claimed_id: int | None = None) -> MatchDecision:
            return run_cascade(
                score_table,
                thresholds._replace(
                    accept_threshold=threshold, pruning_threshold=_MIN_ACCEPT_THRESHOLD
                ),
                claimed_id,
            )

        decision, exhaustive = run_cascade(score_table, thresholds), run_at_threshold(math.inf)
        if decision.subject_id is None:
            decision = replace(decision, candidates=exhaustive.candidates)
        score = exhaustive.max_accept_threshold
        top_candidate_index = (
            run_at_threshold(score - _SCORE_EPSILON).subject_id if score > MIN_LOG_ODDS else None
        )
        verification_scores = np.array(
            [
                MIN_LOG_ODDS
                if is_rejected_early(score_table, subject_id)
                else run_at_threshold(math.inf, subject_id).max_accept_threshold
                for subject_id in range(gallery_size)
            ]
        )
        verified_mask = verification_scores >= budget.compute_accept_threshold(
            gallery_size, is_verification=True
        )
        return {
            DEFAULT_METHOD: _build_result(
                decision, score, top_candidate_index, verification_scores, verified_mask
            )
        }

    return match_faces


def create_multi_frame_method(budget: Budget) -> MatchFunction:
    """Return a method that accumulates scores over frames until the first accept."""
    unreachable_budget = replace(
        budget,
        target_fpir=_UNREACHABLE_TARGET_RATE,
        target_fmr=_UNREACHABLE_TARGET_RATE,
        thorough=True,
    )

    def match_faces(
        faces: Sequence[Face], gallery: Gallery, recognizer: Recognizer
    ) -> dict[str, MethodResult]:
        def run_attempt(attempt_budget: Budget, claimed_id: int | None = None) -> MatchDecision:
            attempt, decisions = MultiFrameAttempt(recognizer), []
            for face in faces:
                decisions.append(attempt.add_frame(face, gallery, attempt_budget, claimed_id))
                if decisions[-1].subject_id is not None:
                    return decisions[-1]
            return max(reversed(decisions), key=lambda decision: decision.max_accept_threshold)

        gallery_size, exhaustive = len(gallery), run_attempt(unreachable_budget)
        verification_scores = np.array(
            [
                run_attempt(unreachable_budget, subject_id).max_accept_threshold
                for subject_id in range(gallery_size)
            ]
        )
        # The multi-frame threshold is at least the single-frame one, so few claims are rerun.
        verified_mask = verification_scores >= budget.compute_accept_threshold(
            gallery_size, is_verification=True
        )
        for subject_id in np.flatnonzero(verified_mask).tolist():
            verified_mask[subject_id] = run_attempt(budget, subject_id).subject_id is not None
        top_candidate_index = exhaustive.candidates[0].subject_id
        return {
            DEFAULT_METHOD: _build_result(
                run_attempt(budget),
                exhaustive.max_accept_threshold,
                top_candidate_index,
                verification_scores,
                verified_mask,
            )
        }

    return match_faces


def _build_result(
    decision: MatchDecision,
    score: float,
    top_candidate_index: int | None,
    verification_scores: DoubleArray,
    verified_mask: BoolArray,
) -> MethodResult:
    ranking = [candidate.subject_id for candidate in decision.candidates]
    return MethodResult(
        reason=decision.reason,
        stage=decision.stage,
        accepted_index=decision.subject_id,
        ranking=ranking,
        score=score if score > MIN_LOG_ODDS else -np.inf,
        top_candidate_index=top_candidate_index,
        verification_scores=np.where(
            verification_scores > MIN_LOG_ODDS, verification_scores, -np.inf
        ),
        verified_mask=verified_mask,
    )
