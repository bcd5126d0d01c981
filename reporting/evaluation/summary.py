"""Compute the metrics that `evaluate` reports. The dataclass fields are its JSON keys."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from rangegate.matcher.arrays import BoolArray, DoubleArray
from rangegate.matcher.scoring.thresholds import Budget
from rangegate.matcher.search.gallery import PRESELECTION_SIZE
from rangegate.reporting.evaluation import metrics
from rangegate.reporting.evaluation.breakdown import group_attempts
from rangegate.reporting.evaluation.metrics import RateEstimate, estimate_rate
from rangegate.reporting.evaluation.runner import TrialResults

_MIN_BIN_COUNT, _MAX_BIN_COUNT = 12, 60


@dataclass(frozen=True)
class OperatingPointRates:
    """Rates at the operating point. A failure to enroll or acquire is a mated error."""

    rank_1: RateEstimate
    fnir: RateEstimate  # mated attempts not accepted as themselves
    fpir: RateEstimate  # non-mated attempts accepted, out of those that were compared
    misidentified: RateEstimate  # mated attempts accepted as a different subject
    fnmr: RateEstimate  # true claims rejected
    fmr: RateEstimate  # false claims accepted, out of those that were compared
    failure_to_acquire: RateEstimate
    located: RateEstimate


@dataclass(frozen=True)
class DetSummary:
    """The DET curve's Pareto front, and histograms of the mated and non-mated scores."""

    eer: float
    operating_threshold: float | None  # None for a method that has no single one
    thresholds: list[float]
    false_positive: list[float]
    false_negative: list[float]
    bin_edges: list[float]
    mated: list[int]
    non_mated: list[int]
    mated_unscored: int  # these two are in no bin, because no threshold would accept them
    non_mated_unscored: int


@dataclass(frozen=True)
class ProbeResult:
    scans: list[str]
    truth: str
    mated: bool
    person: str | None  # the accepted identity
    reason: str
    stage: str
    rank: int | None
    score: float | None


@dataclass(frozen=True)
class EvaluationSummary:
    set: str
    method: str
    settings: dict[str, object]
    people: int
    mated_people: int  # distinct subjects with mated attempts
    strangers: RateEstimate  # distinct impostors who were accepted at least once
    strangers_not_judged: int  # non-mated attempts that failed to acquire
    failure_to_enrol: RateEstimate
    not_enrolled: dict[str, str]
    rates: OperatingPointRates
    cmc: list[float]
    identification: DetSummary | None  # None without both mated and non-mated scores
    verification: DetSummary | None
    exits: dict[str, RateEstimate]  # of all attempts, by the stage that was their last
    accepts: dict[str, RateEstimate]  # of the accepts, by stage
    reasons: dict[str, RateEstimate]
    breakdown: dict[str, dict[str, OperatingPointRates]]
    decisions: list[ProbeResult]


def summarize_trials(
    method: str,
    trials: TrialResults,
    columns: Sequence[str],
    settings: dict[str, object],
    budget: Budget | None = None,
) -> EvaluationSummary:
    gallery_size, non_mated = len(trials.gallery_names), ~trials.is_mated & trials.is_acquired
    subject_names = np.array([attempt.person for attempt in trials.dataset.attempts])
    identification_threshold, verification_threshold = (
        budget.compute_accept_threshold(gallery_size, is_verification) if budget else None
        for is_verification in (False, True)
    )
    dataset, mated, results = trials.dataset, trials.is_mated, trials.results
    mated_verification_scores = np.where(trials.mate_mask, trials.verification_scores, -np.inf).max(
        1
    )
    mated_scores = np.where(trials.is_rank1_correct, trials.scores, -np.inf)
    return EvaluationSummary(
        set=_decode_path(dataset.name),
        method=method,
        settings=settings,
        people=gallery_size,
        mated_people=len(set(subject_names[mated])),
        strangers=estimate_rate(
            np.isin(
                np.unique(subject_names[non_mated]),
                subject_names[non_mated & trials.is_misidentified],
            )
        ),
        strangers_not_judged=int(np.count_nonzero(~mated & ~non_mated)),
        failure_to_enrol=estimate_rate(
            [name in trials.enrollment_failures for name in dataset.enrollment_paths]
        ),
        not_enrolled={
            name: _decode_path(message) for name, message in trials.enrollment_failures.items()
        },
        rates=compute_rates(trials),
        cmc=metrics.compute_cmc(
            trials.ranks[mated], min(len(trials.gallery_names), PRESELECTION_SIZE)
        ),
        identification=_summarize_det(
            mated_scores[mated], trials.scores[non_mated], identification_threshold
        ),
        verification=_summarize_det(
            mated_verification_scores[mated],
            trials.verification_scores[_get_non_mated_comparison_mask(trials)],
            verification_threshold,
        ),
        exits=_estimate_value_rates(result.stage for result in results),
        accepts=_estimate_value_rates(
            result.stage for result in results if result.accepted_index is not None
        ),
        reasons=_estimate_value_rates(result.reason for result in results),
        breakdown={
            column: {
                label: compute_rates(trials, mask)
                for label, mask in group_attempts(dataset, column).items()
            }
            for column in columns
        },
        decisions=[_build_probe_result(trials, row) for row in range(len(results))],
    )


def compute_rates(
    trials: TrialResults, attempt_mask: BoolArray | None = None
) -> OperatingPointRates:
    attempt_mask = np.ones_like(trials.is_mated) if attempt_mask is None else attempt_mask
    # Counting scans that were never compared would understate FPIR and FMR.
    mated, non_mated = (
        attempt_mask & trials.is_mated,
        attempt_mask & ~trials.is_mated & trials.is_acquired,
    )
    return OperatingPointRates(
        rank_1=estimate_rate(trials.ranks[mated] == 1),
        fnir=estimate_rate(~trials.is_true_accept[mated]),
        fpir=estimate_rate(trials.is_misidentified[non_mated]),
        misidentified=estimate_rate(trials.is_misidentified[mated]),
        fnmr=estimate_rate(~(trials.verified_mask & trials.mate_mask)[mated].any(1)),
        fmr=estimate_rate(
            trials.verified_mask[_get_non_mated_comparison_mask(trials) & attempt_mask[:, None]]
        ),
        failure_to_acquire=estimate_rate(~trials.is_acquired[attempt_mask]),
        located=estimate_rate(trials.is_detected[attempt_mask]),
    )


def _get_non_mated_comparison_mask(trials: TrialResults) -> BoolArray:
    return ~trials.mate_mask & trials.is_acquired[:, None]


def _summarize_det(
    mated: DoubleArray, non_mated: DoubleArray, operating_threshold: float | None
) -> DetSummary | None:
    curve = metrics.compute_det_curve(mated, non_mated)
    if curve is None:
        return None
    thresholds, positive, negative = (
        values.tolist() for values in metrics.compute_pareto_front(curve)
    )
    bin_count = int(
        np.clip(2 * np.sqrt(min(len(mated), len(non_mated))), _MIN_BIN_COUNT, _MAX_BIN_COUNT)
    )
    edges = np.histogram_bin_edges(
        [*curve.thresholds[:-1], *filter(None, [operating_threshold])], bin_count
    )
    if operating_threshold:  # so that no bin straddles the threshold
        width = edges[1] - edges[0]
        edges = np.append(edges, edges[-1] + width) - (edges[0] - operating_threshold) % width
    mated_counts, non_mated_counts = (
        np.histogram(scores, edges)[0].tolist() for scores in (mated, non_mated)
    )
    eer = metrics.compute_equal_error_rate(curve)
    return DetSummary(
        eer=eer,
        operating_threshold=operating_threshold,
        thresholds=thresholds,
        false_positive=positive,
        false_negative=negative,
        bin_edges=edges.tolist(),
        mated=mated_counts,
        non_mated=non_mated_counts,
        mated_unscored=len(mated) - sum(mated_counts),
        non_mated_unscored=len(non_mated) - sum(non_mated_counts),
    )


def _estimate_value_rates(values: Iterable[str]) -> dict[str, RateEstimate]:
    observations = list(values)
    value_counts = Counter(observations).most_common()
    return {
        value: estimate_rate([observation == value for observation in observations])
        for value, _ in value_counts
    }


def _build_probe_result(trials: TrialResults, row: int) -> ProbeResult:
    attempt, result, rank = trials.dataset.attempts[row], trials.results[row], trials.ranks[row]
    return ProbeResult(
        scans=[_decode_path(scan) for scan in attempt.scan_paths],
        truth=attempt.person,
        mated=bool(trials.is_mated[row]),
        person=None
        if result.accepted_index is None
        else trials.gallery_names[result.accepted_index],
        reason=result.reason,
        stage=result.stage,
        rank=int(rank) if np.isfinite(rank) else None,
        score=round(float(result.score), 3) if np.isfinite(result.score) else None,
    )


def _decode_path(path: str) -> str:
    """Escape the bytes of `path` that are not valid UTF-8."""
    return os.fsencode(path).decode(errors="backslashreplace")
