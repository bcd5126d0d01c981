"""Calibrate the accept thresholds on a site's dataset.

Any dataset can raise them; only a statistically sufficient one can lower them.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rangegate.matcher.arrays import DoubleArray
from rangegate.matcher.scoring.thresholds import (
    MAX_TARGET_RATE,
    Budget,
    SiteCalibration,
    ValidatedThreshold,
)
from rangegate.reporting.evaluation.dataset import DatasetError
from rangegate.reporting.evaluation.metrics import CONFIDENCE_LEVEL, compute_upper_confidence_bound
from rangegate.reporting.evaluation.runner import TrialResults

# Zero-effort impostors do not measure presentation attacks, so the reduction is capped.
_MAX_THRESHOLD_REDUCTION = 2.0
_THRESHOLD_MARGIN = 0.01


class NonMatedScores(NamedTuple):
    """The scores that one operating point must reject."""

    attempt_scores: DoubleArray  # every attempt that would be a false accept
    # The maximum per impostor, since one subject's scans are not independent.
    impostor_max_scores: DoubleArray
    misidentification_max_scores: DoubleArray  # the maximum non-mated score per enrolled subject


class SiteCalibrationResult(NamedTuple):
    calibration: SiteCalibration
    impostor_count: int


def fit_site_calibration(trials: TrialResults, budget: Budget) -> SiteCalibrationResult:
    """Fit a calibration to `trials`, which must have been run with the uncalibrated `budget`."""
    subject_names = np.array([attempt.person for attempt in trials.dataset.attempts])
    # Failures to acquire were never compared, so they are excluded.
    non_mated, mated = trials.is_acquired & ~trials.is_mated, trials.is_acquired & trials.is_mated
    if not (non_mated.any() or (mated.any() and len(trials.gallery_names) > 1)):
        raise DatasetError("no face in the set could be compared with somebody else's")

    def collect_non_mated_scores(
        attempt_scores: DoubleArray, max_scores: DoubleArray
    ) -> NonMatedScores:
        groups = (np.unique(subject_names[group]) for group in (non_mated, mated))
        subject_max_scores = (
            np.array([max_scores[subject_names == name].max() for name in group])
            for group in groups
        )
        return NonMatedScores(attempt_scores, *subject_max_scores)

    gallery_size = len(trials.gallery_names)
    false_match_scores = np.where(trials.is_rank1_correct, -np.inf, trials.scores)
    # An early stage can accept a non-mate although a later stage ranks the mate first.
    false_match_scores[trials.is_misidentified] = np.maximum(
        false_match_scores[trials.is_misidentified],
        budget.compute_accept_threshold(gallery_size, is_verification=False),
    )
    false_claim_scores = np.where(trials.mate_mask, -np.inf, trials.verification_scores)
    # A mated attempt can add an error, but a correct one must not dilute the rate.
    identification = collect_non_mated_scores(
        false_match_scores[
            non_mated | (mated & ~trials.is_rank1_correct) | trials.is_misidentified
        ],
        false_match_scores,
    )
    verification = collect_non_mated_scores(
        false_claim_scores[~trials.mate_mask & trials.is_acquired[:, None]],
        false_claim_scores.max(1),
    )
    return SiteCalibrationResult(
        compute_site_calibration(identification, verification, budget, gallery_size),
        len(identification.impostor_max_scores),
    )


def compute_site_calibration(
    identification: NonMatedScores, verification: NonMatedScores, budget: Budget, gallery_size: int
) -> SiteCalibration:
    uncalibrated = replace(budget, site_calibration=SiteCalibration())
    identification_threshold = uncalibrated.compute_accept_threshold(
        gallery_size, is_verification=False
    )
    verification_threshold = uncalibrated.compute_accept_threshold(
        gallery_size, is_verification=True
    )
    operating_points = [
        (
            identification,
            ValidatedThreshold(
                False, uncalibrated.target_fpir, gallery_size, identification_threshold
            ),
        ),
        (
            verification,
            ValidatedThreshold(True, uncalibrated.target_fmr, 1, verification_threshold),
        ),
    ]
    threshold_offset = max(
        _compute_threshold_offset(scores.attempt_scores, default)
        for scores, default in operating_points
    )
    if threshold_offset > 0:
        return SiteCalibration(threshold_offset)
    validations = (
        (_validate_threshold(scores, default), default) for scores, default in operating_points
    )
    return SiteCalibration(
        validated_thresholds=tuple(
            validated for validated, default in validations if validated != default
        )
    )


def compute_required_impostor_count(target_rate: float) -> int:
    """Return the impostor count that validates `target_rate` if none is accepted."""
    return math.ceil(math.log(1 - CONFIDENCE_LEVEL) / math.log1p(-target_rate))


def _compute_threshold_offset(attempt_scores: DoubleArray, default: ValidatedThreshold) -> float:
    accept_count, allowed_count = (
        np.count_nonzero(attempt_scores >= default.threshold),
        default.share * len(attempt_scores),
    )
    if accept_count <= allowed_count:
        return 0.0
    # Exceeding the observed scores does not generalize to unseen impostors. Each unit of log-odds
    # divides the rate by e, so the offset must also scale the observed rate down to the target.
    observed_offset = (
        _compute_threshold_above(attempt_scores, int(allowed_count)) - default.threshold
    )
    return max(observed_offset, math.log(accept_count / allowed_count))


def _validate_threshold(scores: NonMatedScores, default: ValidatedThreshold) -> ValidatedThreshold:
    impostor_count, allowed_count = len(scores.impostor_max_scores), -1
    while compute_upper_confidence_bound(allowed_count + 1, impostor_count) <= default.share:
        allowed_count += 1
    if allowed_count < 0:
        return default
    min_threshold = _compute_threshold_above(
        [*scores.impostor_max_scores, *scores.misidentification_max_scores], allowed_count
    )
    min_threshold = max(
        min_threshold, default.threshold - _MAX_THRESHOLD_REDUCTION, -math.log(MAX_TARGET_RATE)
    )
    return default._replace(threshold=min(min_threshold, default.threshold))


def _compute_threshold_above(scores: DoubleArray | Sequence[float], allowed_count: int) -> float:
    """Return a threshold that at most `allowed_count` of `scores` reach."""
    return float(np.sort(scores)[-1 - allowed_count]) + _THRESHOLD_MARGIN
