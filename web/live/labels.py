"""User interface labels for the reasons, hints and problem codes in events."""

from collections.abc import Collection

from rangegate.daemon.events.problems import ProblemCode
from rangegate.daemon.events.reasons import DoorHint, Reason
from rangegate.matcher.results import CaptureHint
from rangegate.web.live.display_texts import DEFAULT_LANGUAGE, load_catalog

REASON_LABELS: dict[str, str] = {
    Reason.MATCH: "Recognised",
    Reason.UNKNOWN: "Not recognised",
    Reason.AMBIGUOUS: "Could be either of two people",
    Reason.SEVERAL_FACES: "More than one face",
    Reason.NO_FACE: "No face found",
    Reason.LOW_QUALITY: "Face not seen well enough",
    Reason.NOT_AUTHORIZED: "Not allowed here now",
    Reason.CARD_REQUIRED: "No card presented",
    Reason.CLAIM_LAPSED: "Card presented too long ago",
    Reason.THROTTLED: "Paused after repeated failures",
    Reason.WALK_TEST: "Held back by a walk test",
    Reason.OUT_OF_SYNC: "Door is cut off from the server",
    Reason.STALE: "Scan arrived too late",
    Reason.REPEATED: "Same scan as an earlier one",
    Reason.UNREADABLE: "Scan could not be read",
    Reason.ERROR: "Matching failed",
}

HINT_LABELS = load_catalog(DEFAULT_LANGUAGE)

# A scan's quality issue, by hint. The other hints only repeat the reason.
QUALITY_ISSUE_LABELS: dict[str, str] = {
    CaptureHint.CLOSER: "too far away",
    CaptureHint.FACE_THE_SCANNER: "looking away",
    CaptureHint.UNCOVER_FACE: "face covered",
    CaptureHint.TOO_DARK: "too dark",
    CaptureHint.HOLD_STILL: "blurred",
    DoorHint.LEFT: "standing to one side",
    DoorHint.RIGHT: "standing to one side",
}

# The problems that prevent every accept, in order of precedence.
OUTAGE_LABELS: dict[str, str] = {
    ProblemCode.SCANNER_FAILED: "Scanner fault",
    ProblemCode.STORE_FAILED: "Database fault",
    ProblemCode.REPLICA_STALE: "Cut off from the server",
    ProblemCode.BRIDGE_STOPPED: "Cut off from the panel",
    ProblemCode.PANEL_LINK_DOWN: "Cut off from the panel",
    ProblemCode.READER_LINK_DOWN: "Card reader fault",
    ProblemCode.ENROLLING: "Enrolling",
    ProblemCode.THROTTLED: "Paused",
}
GENERAL_FAULT_LABEL = "Fault"
_OUTAGES_WITH_GUIDANCE = {ProblemCode.ENROLLING, ProblemCode.THROTTLED}


def get_outage_label(problem: str | None, codes: Collection[str]) -> str | None:
    """Return the label of the highest-precedence outage in `codes`, if any.

    A `problem` without `codes`, as from an older daemon, is a general fault.
    """
    if problem and not codes:
        return GENERAL_FAULT_LABEL
    return next((label for code, label in OUTAGE_LABELS.items() if code in codes), None)


def is_guidance_available(problem: str | None, codes: Collection[str]) -> bool:
    """Return whether the display keeps guiding visitors, rather than going out of service."""
    if problem and not codes:
        return False
    return all(code in _OUTAGES_WITH_GUIDANCE for code in codes if code in OUTAGE_LABELS)
