"""Formats measured rates beside their targets."""

from collections.abc import Iterator

from rangegate.cli.evaluation import print_tables
from rangegate.reporting.evaluation.metrics import RateEstimate
from rangegate.reporting.evaluation.tables import Table, format_fraction, format_percent

Row = tuple[str, ...]

HEADER = ("measure", "measured", "target", "")


def format_minimum_row(name: str, estimate: RateEstimate, target: float | None = None) -> Row:
    formatted = f"{format_percent(estimate.rate)} ({format_fraction(estimate)})"
    if target is None:
        return name, formatted, "", ""
    is_met = estimate.count >= target * estimate.total > 0
    return name, formatted, format_percent(target), "met" if is_met else "MISSED"


def format_maximum_row(name: str, estimate: RateEstimate, target: float = 0.0) -> Row:
    is_met = estimate.count <= target * estimate.total
    return name, format_fraction(estimate), f"{target:g}", "met" if is_met else "MISSED"


def print_table(title: str, rows: Iterator[Row], header: Row = HEADER) -> None:
    print_tables([Table(title, header, list(rows))])
