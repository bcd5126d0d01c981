"""Format an evaluation summary as plain-text tables for the terminal and the HTML report."""

from typing import NamedTuple

from rangegate.reporting.evaluation.metrics import RateEstimate
from rangegate.reporting.evaluation.summary import EvaluationSummary, OperatingPointRates

_RATE_LABELS = {
    "fnir": "Your people turned away (FNIR)",
    "fpir": "Strangers let in (FPIR)",
    "misidentified": "Accepted as somebody else",
    "fnmr": "False non-match of a claim (FNMR)",
    "fmr": "False match of a claim (FMR)",
    "failure_to_acquire": "Failure to acquire",
    "located": "Face located",
    "rank_1": "Right person came first, let in or not (Rank-1)",
}


class Table(NamedTuple):
    title: str
    header: tuple[str, ...]
    rows: list[tuple[str, ...]]


def format_percent(fraction: float | None) -> str:
    if fraction is None:
        return "-"
    return f"{fraction:.1%}" if fraction >= 0.01 or not fraction else f"{fraction * 100:.2g}%"


def format_fraction(rate: RateEstimate) -> str:
    return f"{rate.count:,} of {rate.total:,}"


def format_dataset_description(summary: EvaluationSummary) -> str:
    settings = (
        f"{name.replace('_', ' ')}: {('no', 'yes')[value] if isinstance(value, bool) else value}"
        for name, value in summary.settings.items()
    )
    return f"{summary.set}, {summary.people} people enrolled ({', '.join(settings)})"


def build_summary_tables(summary: EvaluationSummary) -> list[Table]:
    tables = [_build_rate_table(summary), _build_curve_table(summary), _build_stage_table(summary)]
    reasons = summary.reasons.items()
    rows: list[tuple[str, ...]] = [
        (name, format_percent(estimate.rate), format_fraction(estimate))
        for name, estimate in reasons
    ]
    tables.append(Table("Outcomes", ("reason", "share", "count"), rows))
    tables += [
        _build_breakdown_table(column, groups) for column, groups in summary.breakdown.items()
    ]
    if summary.not_enrolled:
        tables.append(Table("Not enrolled", ("person", "cause"), [*summary.not_enrolled.items()]))
    return tables


def _build_rate_table(summary: EvaluationSummary) -> Table:
    rates_by_label = {name: getattr(summary.rates, field) for field, name in _RATE_LABELS.items()}
    rows: list[tuple[str, ...]] = [
        (
            name,
            format_percent(rate.rate),
            format_fraction(rate),
            format_percent(rate.low),
            format_percent(rate.high),
        )
        for name, rate in (rates_by_label | {"Failure to enrol": summary.failure_to_enrol}).items()
    ]
    title = f"Rates of {summary.method}, with one-sided 95% bounds"
    return Table(title, ("measure", "rate", "count", "at least", "at most"), rows)


def _build_curve_table(summary: EvaluationSummary) -> Table:
    ranks = (rank for rank in (1, 2, 5, 10, 30) if rank <= len(summary.cmc))
    rows: list[tuple[str, ...]] = [
        (f"Within rank {rank}", format_percent(summary.cmc[rank - 1])) for rank in ranks
    ]
    for name, curve in (
        ("identification", summary.identification),
        ("a claim", summary.verification),
    ):
        rows.append((f"Equal error rate of {name}", format_percent(curve.eer if curve else None)))
    return Table("At any threshold", ("measure", "rate"), rows)


def _build_stage_table(summary: EvaluationSummary) -> Table:
    accept_rates = {stage: estimate.rate for stage, estimate in summary.accepts.items()}
    rows: list[tuple[str, ...]] = [
        (stage, format_percent(estimate.rate), format_percent(accept_rates.get(stage)))
        for stage, estimate in summary.exits.items()
    ]
    return Table("Where attempts leave", ("stage", "of attempts", "of accepts"), rows)


def _build_breakdown_table(column: str, groups: dict[str, OperatingPointRates]) -> Table:
    rows: list[tuple[str, ...]] = [
        (
            label,
            f"{rates.fnir.total:,}",
            *(format_percent(rate.rate) for rate in (rates.rank_1, rates.fnir, rates.fnmr)),
            format_fraction(rates.fpir),
            str(rates.misidentified.count),
        )
        for label, rates in groups.items()
    ]
    header = (column, "mated", "rank-1", "FNIR", "FNMR", "FPIR", "mistaken")
    return Table(f"By {column}", header, rows)
