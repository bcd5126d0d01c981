"""The daemon's health problems. Programs read the code, and never the message."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple


class ProblemCode(StrEnum):
    SCANNER_FAILED = "scanner_failed"
    COLOR_FAILED = "color_failed"
    STORE_FAILED = "store_failed"
    MATCHER_FAILED = "matcher_failed"
    REPLICA_STALE = "replica_stale"
    SYNC_FAILED = "sync_failed"
    ENROLLING = "enrolling"
    THROTTLED = "throttled"
    SUSPECTED_ATTACK = "suspected_attack"
    WALK_TEST = "walk_test"
    BRIDGE_STOPPED = "bridge_stopped"
    PANEL_LINK_DOWN = "panel_link_down"
    READER_LINK_DOWN = "reader_link_down"
    BRIDGE_PROBLEM = "bridge_problem"
    CONFIG_NOT_RELOADED = "config_not_reloaded"
    CLOCK_UNTRUSTED = "clock_untrusted"
    CLOCK_UNVERIFIED = "clock_unverified"
    TEMPLATE_DAMAGED = "template_damaged"
    ROW_ALTERED = "row_altered"


class HealthProblem(NamedTuple):
    code: ProblemCode
    message: str


def join_messages(problems: Sequence[HealthProblem]) -> str | None:
    """Return the value of `Status.problem`, which is None if `problems` is empty."""
    return " | ".join(problem.message for problem in problems) or None
