"""The accept rule: run the stages in order, cheapest first, until one accepts.

Three invariants keep pruning from turning a reject into an accept:

- A stage is skipped for all candidates or for none.
- A skipped stage never accepts.
- A candidate that one stage has scored is scored by every later stage that runs.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from rangegate.matcher.comparators.capture_conditions import QualityLevel
from rangegate.matcher.comparators.embedding import Pairing
from rangegate.matcher.detection.quality import get_capture_hint, meets_quality_limits
from rangegate.matcher.parameters import PARAMETERS
from rangegate.matcher.results import CaptureHint, MatchResult
from rangegate.matcher.scoring.calibration import (
    MIN_LOG_ODDS,
    CalibratedScore,
    calibrate_scores,
    compute_image_z,
    compute_tail_log_odds,
)
from rangegate.matcher.scoring.score_table import ScoreTable, Stage
from rangegate.matcher.scoring.thresholds import DecisionThresholds
from rangegate.matcher.workers import parallel_map

CandidateScores = dict[int, CalibratedScore]  # by subject id


class StageResult(NamedTuple):
    """One stage's two best candidates, and the limits that the best must meet, in log-odds."""

    best_id: int
    best_score: CalibratedScore
    runner_up_id: int | None
    rank1_margin: float
    accept_threshold: float
    min_shape_score: float
    min_rank1_margin: float

    @property
    def top_subject_ids(self) -> list[int]:
        return [self.best_id] if self.runner_up_id is None else [self.best_id, self.runner_up_id]

    @property
    def passes_shape_check(self) -> bool:
        """Whether the shape alone supports the match, which a copied image cannot achieve."""
        return self.best_score.shape_log_odds >= self.min_shape_score

    @property
    def is_unambiguous(self) -> bool:
        return self.rank1_margin >= self.min_rank1_margin

    @property
    def reason(self) -> MatchResult:
        reaches_threshold = self.best_score.fused_log_odds >= self.accept_threshold
        if not (reaches_threshold and self.passes_shape_check):
            return MatchResult.UNKNOWN
        return MatchResult.MATCH if self.is_unambiguous else MatchResult.AMBIGUOUS


class StageTrace(NamedTuple):
    stage: Stage
    result: StageResult


class Candidate(NamedTuple):
    subject_id: int
    score: float


@dataclass(frozen=True)
class MatchDecision:
    reason: MatchResult
    stage: str
    subject_id: int | None = None  # set on an accept, and only then
    hint: CaptureHint | None = None
    candidates: tuple[Candidate, ...] = ()
    # The highest threshold at which one of the stages that ran would have accepted.
    max_accept_threshold: float = MIN_LOG_ODDS
    # On a reject: a subject whose image matches while the shape contradicts it, as in an attack.
    impersonated_id: int | None = None


def run_cascade(
    table: ScoreTable,
    thresholds: DecisionThresholds,
    claimed_id: int | None = None,
    fuse_frames: Callable[[Stage, CandidateScores], CandidateScores] = lambda _, scores: scores,
    trace: Callable[[StageTrace], None] = lambda _: None,
) -> MatchDecision:
    """Identify the probe of `table` or, given `claimed_id`, verify it.

    `fuse_frames` may combine a stage's scores with those of earlier frames of the same attempt.
    `trace` receives the result of each stage.
    """
    is_usable = meets_quality_limits(table.face)
    reject_reason = MatchResult.UNKNOWN
    max_accept_threshold = MIN_LOG_ODDS
    peak_log_odds: dict[int, float] = {}
    frame_scores: CandidateScores = {}

    comparison_count = len(table.gallery) if claimed_id is None else 1

    for stage, stage_fraction in _iter_stages(table):
        rate_fraction = stage_fraction / get_tail_safety_factor(stage, comparison_count)

        # Score the candidates.
        is_skipped = _can_skip_stage(table, stage, rate_fraction, frame_scores, thresholds)
        if is_skipped:
            frame_scores = _carry_over_scores(stage, frame_scores)
        else:
            frame_scores = _score_candidates(table, stage, claimed_id, frame_scores)
        scores = fuse_frames(stage, frame_scores)

        # Test the best one against this stage's fraction of the target rate.
        result = apply_decision_rule(scores, thresholds.scale_for_stage(rate_fraction))
        trace(StageTrace(stage, result))
        log_odds = {subject_id: score.fused_log_odds for subject_id, score in scores.items()}

        # Accept it.
        if is_usable and not is_skipped and result.passes_shape_check and result.is_unambiguous:
            stage_threshold = result.best_score.fused_log_odds + math.log(rate_fraction)
            max_accept_threshold = max(max_accept_threshold, stage_threshold)
            if result.reason is MatchResult.MATCH:
                return MatchDecision(
                    reason=MatchResult.MATCH,
                    stage=stage.value,
                    subject_id=result.best_id,
                    candidates=_rank_candidates(table, log_odds, claimed_id),
                    max_accept_threshold=max_accept_threshold,
                )

        # Otherwise record what a reject reports, and continue.
        if result.reason is MatchResult.AMBIGUOUS:
            reject_reason = MatchResult.AMBIGUOUS
        for subject_id, value in log_odds.items():
            peak_log_odds[subject_id] = max(value, peak_log_odds.get(subject_id, MIN_LOG_ODDS))

    return MatchDecision(
        reason=reject_reason if is_usable else MatchResult.LOW_QUALITY,
        stage=stage.value,
        hint=get_capture_hint(table.face),
        candidates=_rank_candidates(table, peak_log_odds, claimed_id),
        max_accept_threshold=max_accept_threshold,
        impersonated_id=_find_impersonated_id(table, frame_scores, thresholds)
        if is_usable
        else None,
    )


def apply_decision_rule(
    scores: Mapping[int, CalibratedScore], thresholds: DecisionThresholds
) -> StageResult:
    """Rank `scores`, and derive from `thresholds` the limits for the rank-1 candidate."""
    best_id, *other_ids = sorted(scores, key=lambda subject_id: -scores[subject_id].fused_z)
    best_score = scores[best_id]
    runner_up_id = other_ids[0] if other_ids else None
    rank2_log_odds = MIN_LOG_ODDS if runner_up_id is None else scores[runner_up_id].fused_log_odds

    # Twins both score far above any impostor, and between them the usual margin is only noise.
    min_rank1_margin = PARAMETERS.min_rank1_margin
    if rank2_log_odds >= thresholds.twin_threshold:
        min_rank1_margin = max(min_rank1_margin, rank2_log_odds)

    return StageResult(
        best_id=best_id,
        best_score=best_score,
        runner_up_id=runner_up_id,
        rank1_margin=best_score.fused_log_odds - rank2_log_odds,
        accept_threshold=thresholds.accept_threshold,
        min_shape_score=thresholds.get_min_shape_score(best_score.has_strict_attack_limit),
        min_rank1_margin=min_rank1_margin,
    )


def get_tail_safety_factor(stage: Stage, comparison_count: int) -> float:
    """Return the divisor of the rate of `stage`, whose tail is extrapolated in a large gallery."""
    if stage in (Stage.EMBEDDING, Stage.MULTISPECTRAL):
        return 1.0
    size_ratio = max(comparison_count / PARAMETERS.max_calibrated_gallery_size, 1)
    return min(math.sqrt(size_ratio), PARAMETERS.max_large_gallery_safety_factor)


def _iter_stages(table: ScoreTable) -> Iterator[tuple[Stage, float]]:
    """Yield each available stage with its fraction of the target rate. The fractions sum to 1.

    It is lazy, so that an accept at the first stage does not run the embedding model.
    """
    minor = PARAMETERS.minor_stage_rate_fraction
    if table.uses_embedding(Stage.GLOBAL):
        minor = PARAMETERS.redundant_stage_rate_fraction
    yield Stage.GLOBAL, minor

    has_cohort = len(table.gallery) >= PARAMETERS.min_cohort_size
    has_appearance = has_cohort and table.face.has_usable_color()
    remainder = 1 - (3 if has_appearance else 2) * minor
    strongest_stage = Stage.LOCAL
    if table.check_embedding_usable():
        strongest_stage = Stage.EMBEDDING
    elif (
        has_appearance
        and table.quality_level >= QualityLevel.COARSE
        and len(table.gallery) >= PARAMETERS.min_reliable_cohort_size
    ):
        strongest_stage = Stage.APPEARANCE

    yield Stage.LOCAL, minor + remainder * (strongest_stage is Stage.LOCAL)
    if strongest_stage is Stage.EMBEDDING:
        second_fraction = PARAMETERS.multispectral_rate_fraction * table.check_second_image_usable()
        yield Stage.EMBEDDING, remainder * (1 - second_fraction)
        if second_fraction:
            yield Stage.MULTISPECTRAL, remainder * second_fraction
    if has_appearance:
        yield Stage.APPEARANCE, minor + remainder * (strongest_stage is Stage.APPEARANCE)


def _can_skip_stage(
    table: ScoreTable,
    stage: Stage,
    rate_fraction: float,
    previous_scores: CandidateScores,
    thresholds: DecisionThresholds,
) -> bool:
    """Return whether `previous_scores` show that no candidate can be accepted at `stage`."""
    if stage is Stage.LOCAL and table.is_fine_probe:
        return not _list_viable_ids(table, stage, previous_scores, thresholds)
    if stage is Stage.MULTISPECTRAL and thresholds.pruning_threshold > MIN_LOG_ODDS:
        # A second image cannot improve the shape, and costs another run of the embedding model.
        return not any(
            score.shape_log_odds >= thresholds.get_min_shape_score(score.has_strict_attack_limit)
            for score in previous_scores.values()
        )
    # A coarse probe without an embedding needs appearance to name a reject's probable subject.
    if stage is Stage.APPEARANCE and (table.is_fine_probe or table.check_embedding_usable()):
        viable_ids = _list_viable_ids(table, stage, previous_scores, thresholds)
        upper_bound = _compute_appearance_upper_bound(table, viable_ids)
        return upper_bound + math.log(rate_fraction) < thresholds.pruning_threshold
    return False


def _list_viable_ids(
    table: ScoreTable, stage: Stage, scores: CandidateScores, thresholds: DecisionThresholds
) -> list[int]:
    """Return the candidates whose shape `scores` still allow an accept at `stage`."""
    cutoff = MIN_LOG_ODDS
    if table.is_fine_probe and thresholds.pruning_threshold > MIN_LOG_ODDS:
        min_shape_score = thresholds.get_min_shape_score(is_strict=True)
        if stage is Stage.LOCAL:
            min_shape_score -= PARAMETERS.max_local_stage_gain
        pruning_cutoff = thresholds.pruning_threshold * PARAMETERS.pruning_threshold_fraction
        cutoff = max(pruning_cutoff, min_shape_score)
    return [subject_id for subject_id, score in scores.items() if score.shape_log_odds > cutoff]


def _compute_appearance_upper_bound(table: ScoreTable, subject_ids: list[int]) -> float:
    """Return the highest log-odds that the appearance stage could give any of `subject_ids`."""
    upper_bound = MIN_LOG_ODDS
    for subject_id in subject_ids:
        row = table.compare_subject(subject_id, Stage.LOCAL)
        best_case = row._replace(appearance_z=PARAMETERS.max_appearance_z)
        score = calibrate_scores(best_case, Stage.APPEARANCE, table.model)
        upper_bound = max(upper_bound, score.fused_log_odds)
    return upper_bound


def _carry_over_scores(stage: Stage, previous_scores: CandidateScores) -> CandidateScores:
    """Return the scores that stand in for those of the skipped `stage`."""
    if stage is not Stage.APPEARANCE:
        return previous_scores
    return {
        subject_id: score._replace(fused_z=score.shape_z)
        for subject_id, score in previous_scores.items()
    }


def _score_candidates(
    table: ScoreTable, stage: Stage, claimed_id: int | None, previous_scores: CandidateScores
) -> CandidateScores:
    """Score `claimed_id`, or else the candidates of `stage` and all those in `previous_scores`."""
    is_verification = claimed_id is not None
    if claimed_id is None:
        subject_ids = list(dict.fromkeys([*_select_candidates(table, stage), *previous_scores]))
    else:
        subject_ids = [claimed_id]

    def score_candidate(subject_id: int) -> CalibratedScore:
        reject_score = _get_early_reject_score(table, stage, subject_id, is_verification)
        if reject_score is not None:
            return reject_score
        return calibrate_scores(table.compare_subject(subject_id, stage), stage, table.model)

    return dict(zip(subject_ids, parallel_map(score_candidate, subject_ids), strict=True))


def _select_candidates(table: ScoreTable, stage: Stage) -> list[int]:
    """Return the best few subjects of each ranking that is available at `stage`."""
    margin = PARAMETERS.candidate_cosine_margin
    preselection_scores, shape_ranked_ids = table.preselection
    top_ids = table.candidate_ids[: PARAMETERS.top_k_preselection]
    min_score = preselection_scores[top_ids[0]] - margin
    selected_ids = [
        subject_id for subject_id in top_ids if preselection_scores[subject_id] > min_score
    ]

    # A twin must be compared whatever their color descriptor, or one could pass as the other.
    other_ids = [subject_id for subject_id in shape_ranked_ids if subject_id not in selected_ids]
    min_shape_cosine = table.get_shape_cosine(top_ids[0]) - margin / 2
    selected_ids += [
        subject_id
        for subject_id in other_ids[: PARAMETERS.top_k_shape]
        if table.get_shape_cosine(subject_id) > min_shape_cosine
    ]

    if stage is Stage.APPEARANCE:
        selected_ids += table.rank_by_appearance()[: PARAMETERS.top_k_appearance]

    if table.uses_embedding(stage):
        count = PARAMETERS.top_k_embedding
        selected_ids = _drop_dissimilar_images(
            table, table.search_by_embedding(count) + selected_ids
        )
        if stage is Stage.MULTISPECTRAL:
            selected_ids += table.search_by_embedding(count, image_rank=1)
    return selected_ids


def _drop_dissimilar_images(table: ScoreTable, subject_ids: list[int]) -> list[int]:
    """Return `subject_ids`, except those whose cosine is far below the best of the same pairing."""
    scores = {subject_id: table.compare_embedding(subject_id) for subject_id in subject_ids}
    best_cosines: dict[Pairing, float] = {}
    for pairing, cosine in filter(None, scores.values()):
        best_cosines[pairing] = max(cosine, best_cosines.get(pairing, cosine))
    return [
        subject_id
        for subject_id, score in scores.items()
        if score is None
        or score.cosine > best_cosines[score.pairing] - PARAMETERS.candidate_cosine_margin
    ]


def _get_early_reject_score(
    table: ScoreTable, stage: Stage, subject_id: int, is_verification: bool
) -> CalibratedScore | None:
    """Return a failing score if the index features rule out `subject_id` without ICP."""
    embedding_score = table.compare_embedding(subject_id) if table.uses_embedding(stage) else None
    if embedding_score:
        # Dissimilar images rule out a match, whatever the shapes.
        embedding_z = compute_image_z([embedding_score], table.model)
        if embedding_z < PARAMETERS.min_embedding_z:
            return CalibratedScore(fused_z=embedding_z, shape_z=-math.inf)
    elif is_verification:
        cosine_margin = table.get_shape_cosine(subject_id) - PARAMETERS.min_claim_cosine
        if cosine_margin < 0:
            return CalibratedScore(fused_z=10 * cosine_margin, shape_z=-math.inf)
    return None


def is_rejected_early(table: ScoreTable, claimed_id: int) -> bool:
    """Return whether every stage would reject `claimed_id` by its index features alone."""
    return all(
        _get_early_reject_score(table, stage, claimed_id, is_verification=True) is not None
        for stage in (Stage.GLOBAL, Stage.APPEARANCE)
    )


def _find_impersonated_id(
    table: ScoreTable, scores: CandidateScores, thresholds: DecisionThresholds
) -> int | None:
    """Return the subject whose image alone would be accepted, if their shape contradicts it."""
    subject_id = max(scores, key=lambda subject_id: scores[subject_id].image_z)
    is_suspected = (
        compute_tail_log_odds(scores[subject_id].image_z) >= thresholds.accept_threshold
        and scores[subject_id].shape_z < PARAMETERS.contradicting_shape_z
        and table.face.off_axis_angle_deg <= PARAMETERS.max_suspected_attack_angle_deg
    )
    return subject_id if is_suspected else None


def _rank_candidates(
    table: ScoreTable, log_odds: dict[int, float], claimed_id: int | None
) -> tuple[Candidate, ...]:
    """Return the subjects in `log_odds`, best first, followed by the rest of the preselection."""
    ranked_ids = sorted(log_odds, key=lambda subject_id: -log_odds[subject_id])
    if claimed_id is None:
        ranked_ids += [
            subject_id for subject_id in table.candidate_ids if subject_id not in log_odds
        ]
    return tuple(
        Candidate(subject_id, log_odds.get(subject_id, MIN_LOG_ODDS)) for subject_id in ranked_ids
    )
