"""Registry of the baseline methods, and tables that compare them with the published results."""

from collections.abc import Callable
from typing import NamedTuple

from rangegate.lab.baselines.he import match_he
from rangegate.lab.baselines.lu_jain import FUSION_WEIGHT_SWEEP, match_lu_jain
from rangegate.reporting.evaluation.breakdown import group_attempts
from rangegate.reporting.evaluation.methods import MatchFunction
from rangegate.reporting.evaluation.metrics import estimate_rate
from rangegate.reporting.evaluation.runner import TrialResults
from rangegate.reporting.evaluation.summary import compute_rates
from rangegate.reporting.evaluation.tables import Table, format_fraction, format_percent


class Paper(NamedTuple):
    match_function: MatchFunction
    # By method name: the rate on all probes, and on neutral probes.
    published_rank1_rates: dict[str, tuple[str, str]]
    build_extra_tables: Callable[[dict[str, TrialResults]], list[Table]] = lambda _: []

    def build_comparison_tables(self, trials: dict[str, TrialResults]) -> list[Table]:
        rows: list[tuple[str, ...]] = []
        for name, (published_all, published_neutral) in self.published_rank1_rates.items():
            neutral_attempts = group_attempts(trials[name].dataset, "expression").get("neutral")
            measured_neutral = (
                None
                if neutral_attempts is None
                else compute_rates(trials[name], neutral_attempts).rank_1.rate
            )
            measured_all = compute_rates(trials[name]).rank_1.rate
            rows.append(
                (
                    name,
                    format_percent(measured_all),
                    published_all,
                    format_percent(measured_neutral),
                    published_neutral,
                )
            )
        header = ("method", "all", "paper", "neutral", "paper")
        return [
            Table("Rank-1, here and on the paper's data", header, rows),
            *self.build_extra_tables(trials),
        ]


def _build_fixed_threshold_tables(trials: dict[str, TrialResults]) -> list[Table]:
    rows: list[tuple[str, ...]] = []
    for name in "icp-global", "icp":
        results = trials[name]
        estimates = (
            estimate_rate(results.is_true_accept[results.is_mated]),
            compute_rates(results).misidentified,
            compute_rates(results).fpir,
        )
        cells = [
            f"{format_percent(estimate.rate)} ({format_fraction(estimate)})"
            for estimate in estimates
        ]
        rows.append((name, *cells))
    header = ("method", "true accepts", "misidentified", "impostors")
    return [Table("Accepted by the rule that under 1 mm is a match", header, rows)]


_UNPUBLISHED = ("-", "-")

PAPERS = {
    "lu-jain": Paper(
        match_function=match_lu_jain,
        published_rank1_rates={
            "icp": ("87%", "97%"),
            "lda": ("77%", "84%"),
            "fused": ("91%", "98%"),
            "icp-hierarchy": ("88%", "-"),
            "lda-hierarchy": _UNPUBLISHED,
            "fused-hierarchy": ("92%", "-"),
            "icp-global": _UNPUBLISHED,
            **dict.fromkeys(FUSION_WEIGHT_SWEEP, _UNPUBLISHED),
        },
        build_extra_tables=_build_fixed_threshold_tables,
    ),
    "he": Paper(
        match_function=match_he,
        published_rank1_rates={
            "hd": ("-", "92.8%"),
            "m2hd": ("-", "92.8%"),
            "shd": ("-", "93.0%"),
            "wphd": ("-", "95.1%"),
        },
    ),
}
# A paper's name selects all of its methods.
PAPER_BY_METHOD = {
    name: paper for title, paper in PAPERS.items() for name in (title, *paper.published_rank1_rates)
}
