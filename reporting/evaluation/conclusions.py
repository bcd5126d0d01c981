"""State the results of an evaluation as sentences for a non-specialist."""

from typing import NamedTuple

from rangegate.reporting.evaluation.site_calibration import compute_required_impostor_count
from rangegate.reporting.evaluation.summary import EvaluationSummary
from rangegate.reporting.evaluation.tables import format_fraction, format_percent


class Conclusion(NamedTuple):
    headline: str
    detail: str


def build_conclusions(summary: EvaluationSummary) -> list[Conclusion]:
    conclusions = [_describe_mated_attempts(summary), _describe_non_mated_attempts(summary)]
    if isinstance(target_fpir := summary.settings.get("budget"), float):
        conclusions.append(_describe_target_fpir(summary, target_fpir))
    return conclusions


def _describe_mated_attempts(summary: EvaluationSummary) -> Conclusion:
    fnir, misidentified = summary.rates.fnir, summary.rates.misidentified
    if fnir.rate is None:
        return Conclusion("None of your people tried.", "Give an enrolled person a probe folder.")
    subjects_text = (
        f"{summary.mated_people:,} {'person' if summary.mated_people == 1 else 'people'}"
    )
    return Conclusion(
        f"Your people got in on {fnir.total - fnir.count:,} of {format_attempt_count(fnir.total)}.",
        f"That is {format_percent(1 - fnir.rate)}, from {subjects_text}."
        " The true share is probably between"
        f" {format_percent(1 - fnir.high)} and {format_percent(1 - fnir.low)}."
        f" They got in under the wrong name on {format_attempt_count(misidentified.count)}.",
    )


def _describe_non_mated_attempts(summary: EvaluationSummary) -> Conclusion:
    fpir, impostor_rate = summary.rates.fpir, summary.strangers
    unacquired_count = summary.strangers_not_judged
    exclusion_note = (
        f" This leaves out {format_attempt_count(unacquired_count)} that could not be judged."
        if unacquired_count
        else ""
    )
    if fpir.rate is None:
        return Conclusion(
            "No stranger was tried.", f"Add probes of people who are not enrolled.{exclusion_note}"
        )
    return Conclusion(
        f"Strangers got in on {fpir.count:,} of {format_attempt_count(fpir.total)}.",
        f"Counting each stranger once, that is {format_fraction(impostor_rate)}."
        f" So the set shows only that the"
        f" true share is probably under {format_percent(impostor_rate.high)}.{exclusion_note}",
    )


def _describe_target_fpir(summary: EvaluationSummary, target_fpir: float) -> Conclusion:
    """Compare the FPIR with `target_fpir`.

    One impostor's attempts are correlated, so only distinct impostors can confirm the target.
    """
    target_text, impostor_rate = (
        f"the budget of 1 false accept in {1 / target_fpir:,.0f}",
        summary.strangers,
    )
    if summary.rates.fpir.low > target_fpir:
        return Conclusion(
            f"This set breaks {target_text}.",
            "Check that none of those strangers is enrolled under another name, and then run"
            " `rangegate calibrate` on the set.",
        )
    if impostor_rate.high <= target_fpir:
        return Conclusion(
            f"This set confirms {target_text}.",
            f"It has {impostor_rate.total:,} different strangers.",
        )
    return Conclusion(
        f"This set cannot confirm {target_text}.",
        f"That takes {compute_required_impostor_count(target_fpir):,} different strangers"
        f" with none let in, and the set"
        f" has {impostor_rate.total:,}.",
    )


def format_attempt_count(count: int) -> str:
    return f"{count:,} {'try' if count == 1 else 'tries'}"
