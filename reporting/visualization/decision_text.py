"""Describe the reason for a match decision, with advice for the installer."""

from collections.abc import Mapping
from typing import NamedTuple

from rangegate.matcher.detection.face import Face
from rangegate.matcher.detection.quality import get_capture_hint
from rangegate.matcher.explanation import MatchExplanation, list_quality_limits
from rangegate.matcher.scoring.calibration import MIN_LOG_ODDS
from rangegate.matcher.scoring.cascade import StageResult

_ADVICE_BY_HINT = {
    "uncover_face": "Have them clear hair, hands, sunglasses or a mask from the face.",
    "too_dark": "Light the face from the front, or use a camera with infrared.",
    "hold_still": "Have them hold still, or add light to shorten the exposure.",
    "face_the_scanner": "Have them face the scanner, or turn the scanner towards where they stand.",
    "closer": "Have them stand closer, or move the scanner nearer.",
}
_EXPRESSION_ADVICE = "The face seems to have an expression: try again with a relaxed one."
_REENROLL_ADVICE = "Enroll them again at this scanner, if this keeps happening."
_STATIC_DESCRIPTIONS = {
    "no_face": (
        "Nothing in the range image has the shape of a face.",
        "Check that a whole, upright head is in view and in range, and the file's units and scale.",
    ),
    "several_faces": (
        "A second face is almost as near as the first, so it is unclear who is asking.",
        "Mark a waiting line, or turn the scanner away from the queue.",
    ),
    "error": ("Matching failed.", "Read the cause on stderr, and run rangegate doctor."),
}


class DecisionDescription(NamedTuple):
    why: str
    advice: str


def describe_decision(
    explanation: MatchExplanation, reason: str | None, names: Mapping[int, str]
) -> DecisionDescription:
    """Describe `explanation`. `reason` is the daemon's, which includes the access rules."""
    description, advice = _build_description(explanation, reason, names)
    if reason in ("no_face", "low_quality", "unknown") and explanation.diagnosis:
        advice = f"{str(explanation.diagnosis).capitalize()}."
    return DecisionDescription(description, advice)


def _build_description(
    explanation: MatchExplanation, reason: str | None, names: Mapping[int, str]
) -> DecisionDescription:
    if reason in _STATIC_DESCRIPTIONS or explanation.face is None:
        return DecisionDescription(*_STATIC_DESCRIPTIONS[reason or "no_face"])
    advice = _ADVICE_BY_HINT.get(get_capture_hint(explanation.face) or "")
    if reason is None:
        return DecisionDescription("The face is good enough to be judged.", advice or "")
    if reason == "low_quality":
        return DecisionDescription(
            _format_quality_failures(explanation.face), advice or "Bring the whole face into view."
        )
    if explanation.score_table is None:
        return DecisionDescription(
            "There is nobody to compare the face with.", "Enroll them first."
        )
    # The stage that accepted, or else the one closest to its threshold.
    stage, best_result = max(
        explanation.stage_traces, key=lambda trace: _get_rank_key(trace.result)
    )
    name = names[best_result.best_id]
    if reason == "match":
        return DecisionDescription(
            f"This is {name}: {_format_fused_score(best_result)}, at the {stage} stage.", ""
        )
    if reason == "not_authorized":
        description = f"This is {name}, whose access rules do not allow a passage here and now."
        return DecisionDescription(description, "See and change them with rangegate rules.")
    if reason == "out_of_sync":
        description = f"This is {name}, but the door has not heard from the server for too long."
        return DecisionDescription(
            description, "Start the daemon, and see what rangegate status says."
        )
    if reason == "ambiguous":
        assert best_result.runner_up_id is not None
        return DecisionDescription(
            f"{name} fits, but leads {names[best_result.runner_up_id]} by only "
            f"{best_result.rank1_margin:.1f}, where {best_result.min_rank1_margin:.1f} is needed.",
            "Remove a double enrolment, or have look-alikes claim their identity with a card.",
        )
    if best_result.best_score.fused_log_odds >= best_result.accept_threshold:
        description = (
            f"The face looks like {name}, but its shape does not support that:"
            f" {_format_shape_score(best_result)}."
        )
        return DecisionDescription(
            description, f"Expected for a copied picture. For {name}: {advice or _REENROLL_ADVICE}"
        )
    if best_result.best_score.shape_log_odds < 0:
        description = f"The face does not have the shape of {name}, the best candidate"
        description += (
            f": {_format_fused_score(best_result)}."
            if best_result.best_score.shape_log_odds > MIN_LOG_ODDS
            else "."
        )
        return DecisionDescription(
            description,
            f"Expected for a stranger. For somebody enrolled: {advice or _REENROLL_ADVICE}",
        )
    description = f"The best candidate, {name}, falls short: {_format_fused_score(best_result)}."
    has_expression = (
        explanation.score_table.get_comparison(best_result.best_id)
        .score_global()
        .expression_probability
        > 0.5
    )
    return DecisionDescription(
        description,
        f"{advice or ''} {_EXPRESSION_ADVICE if has_expression else ''}".strip()
        or _REENROLL_ADVICE,
    )


def _get_rank_key(decision: StageResult) -> tuple[bool, bool, float]:
    reason = decision.reason
    return (
        reason == "match",
        reason == "ambiguous",
        decision.best_score.fused_log_odds - decision.accept_threshold,
    )


def _format_fused_score(decision: StageResult) -> str:
    return (
        f"evidence {decision.best_score.fused_log_odds:z.1f},"
        f" where {decision.accept_threshold:.1f} is needed"
    )


def _format_shape_score(decision: StageResult) -> str:
    return (
        f"evidence {decision.best_score.shape_log_odds:z.1f},"
        f" where {decision.min_shape_score:.1f} is needed"
    )


def _format_quality_failures(face: Face) -> str:
    failures = (
        f"{limit.name} is {limit.value:.1f} {limit.unit}, "
        f"{'under' if limit.is_minimum else 'over'} the limit of {limit.limit:g}"
        for limit in list_quality_limits(face)
        if not limit.is_met
    )
    return f"The scan is too poor to judge: {'; '.join(failures)}."
