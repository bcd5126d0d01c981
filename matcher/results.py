"""The matcher's result codes and capture hints, as events spell them."""

from enum import StrEnum
from typing import NamedTuple


class MatchResult(StrEnum):
    MATCH = "match"
    UNKNOWN = "unknown"  # no candidate reaches the thresholds
    AMBIGUOUS = "ambiguous"  # the rank-1 margin is too small
    LOW_QUALITY = "low_quality"
    NO_FACE = "no_face"
    SEVERAL_FACES = "several_faces"


class CaptureHint(StrEnum):
    """What the subject can do to improve the next capture."""

    CLOSER = "closer"
    FACE_THE_SCANNER = "face_the_scanner"
    UNCOVER_FACE = "uncover_face"
    TOO_DARK = "too_dark"
    HOLD_STILL = "hold_still"


class Diagnosis(NamedTuple):
    """A misconfiguration that a scan suggests, and how to correct it."""

    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.cause}; {self.remedy}"


def diagnose_rotation(degrees: int) -> Diagnosis:
    return Diagnosis(
        cause=f"a face shows when it is turned by {degrees} degrees",
        remedy=f"give --rotate {degrees}, or set scanner.rotate",
    )
