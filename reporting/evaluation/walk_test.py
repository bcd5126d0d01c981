"""Summarizes what a door decided during one walk test."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from rangegate.daemon.control.messages import WalkTestResult
from rangegate.reporting.evaluation.conclusions import Conclusion, format_attempt_count
from rangegate.reporting.evaluation.tables import Table


class WalkAttempt(NamedTuple):
    name: str
    person_id: str | None  # None for an impostor
    result: WalkTestResult

    @property
    def is_true_accept(self) -> bool:
        return self.person_id is not None and self.result.accepted_id == self.person_id

    @property
    def is_false_accept(self) -> bool:
        return self.result.accepted_id not in (None, self.person_id)


def build_walk_conclusions(attempts: Sequence[WalkAttempt]) -> list[Conclusion]:
    mated = [attempt for attempt in attempts if attempt.person_id]
    non_mated = [attempt for attempt in attempts if not attempt.person_id]
    accepts = [attempt for attempt in mated if attempt.is_true_accept]
    misidentified_count = sum(attempt.is_false_accept for attempt in mated)
    undelivered_count = sum(attempt.result.is_delivered_to_panel is False for attempt in accepts)
    detail = f"They were taken for somebody else on {format_attempt_count(misidentified_count)}."
    if undelivered_count:
        detail += f" No card reached the panel on {format_attempt_count(undelivered_count)}."
    headline = f"Your people got in on {len(accepts)} of {format_attempt_count(len(mated))}."
    impostor_conclusion = Conclusion("No stranger was tried.", "Name one with --stranger.")
    if non_mated:
        false_accept_count = sum(attempt.is_false_accept for attempt in non_mated)
        impostor_conclusion = Conclusion(
            f"Strangers would have got in on {false_accept_count}"
            f" of {format_attempt_count(len(non_mated))}.",
            "A walk test can reveal a fault, but is too small to confirm a false accept rate.",
        )
    return [Conclusion(headline, detail), impostor_conclusion]


def build_walk_table(attempts: Sequence[WalkAttempt]) -> Table:
    """Tabulate `attempts`, in which those of one subject are consecutive."""
    rows: list[tuple[str, ...]] = []
    for name, group in groupby(attempts, lambda attempt: attempt.name):
        own_attempts = list(group)
        reasons = Counter(
            attempt.result.reason for attempt in own_attempts if not attempt.result.accepted_id
        )
        rows.append(
            (
                name,
                str(len(own_attempts)),
                str(sum(attempt.is_true_accept for attempt in own_attempts)),
                str(sum(attempt.is_false_accept for attempt in own_attempts)),
                ", ".join(f"{count} {reason}" for reason, count in reasons.items()),
            )
        )
    return Table("What the door did", ("person", "tries", "accepted", "mistaken", "rejects"), rows)
