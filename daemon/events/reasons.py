"""Decision reasons and user hints. Events carry them as strings, so that more can be added."""

from enum import StrEnum

from rangegate.matcher.results import CaptureHint


class Reason(StrEnum):
    MATCH = "match"  # the only reason for an accept

    # The frame failed validation.
    UNREADABLE = "unreadable"
    REPEATED = "repeated"
    STALE = "stale"

    # The face was not compared with the gallery.
    THROTTLED = "throttled"
    CARD_REQUIRED = "card_required"
    CLAIM_LAPSED = "claim_lapsed"

    # The matcher's other results.
    NO_FACE = "no_face"
    SEVERAL_FACES = "several_faces"
    LOW_QUALITY = "low_quality"
    UNKNOWN = "unknown"
    AMBIGUOUS = "ambiguous"
    ERROR = "error"

    # Recognized, but not authorized.
    NOT_AUTHORIZED = "not_authorized"
    OUT_OF_SYNC = "out_of_sync"
    WALK_TEST = "walk_test"


# The rejects of attempts that could have been a false accept.
THROTTLED_FAILURE_REASONS = frozenset({Reason.UNKNOWN, Reason.AMBIGUOUS, Reason.NOT_AUTHORIZED})


class DoorHint(StrEnum):
    """Instructions for the subject, in addition to the matcher's `CaptureHint`."""

    BACK = "back"
    LEFT = "left"  # LEFT and RIGHT are sideways steps, from the subject's point of view
    RIGHT = "right"
    ONE_AT_A_TIME = "one_at_a_time"
    PRESENT_CARD = "present_card"
    WAIT = "wait"
    TRY_AGAIN = "try_again"

    # Only in guidance, for the state of the attempt or of the door.
    GET_HELP = "get_help"
    GO_THROUGH = "go_through"
    STEP_BACK_TO_OPEN = "step_back_to_open"
    PRESS_BUTTON = "press_button"
    ENROLLED = "enrolled"
    CANCELLED = "cancelled"

    # The poses of an enrollment.
    LOOK_STRAIGHT = "look_straight"
    TURN_LEFT = "turn_left"
    TURN_FURTHER_LEFT = "turn_further_left"
    TURN_RIGHT = "turn_right"
    TURN_FURTHER_RIGHT = "turn_further_right"
    SMILE = "smile"


# For a reject with no capture hint. Each depends only on the reason, so it leaks no information.
DEFAULT_HINT_BY_REASON: dict[Reason, CaptureHint | DoorHint] = {
    Reason.NO_FACE: CaptureHint.FACE_THE_SCANNER,
    Reason.LOW_QUALITY: CaptureHint.FACE_THE_SCANNER,
    Reason.SEVERAL_FACES: DoorHint.ONE_AT_A_TIME,
    Reason.AMBIGUOUS: DoorHint.PRESENT_CARD,
    Reason.CARD_REQUIRED: DoorHint.PRESENT_CARD,
    Reason.CLAIM_LAPSED: DoorHint.PRESENT_CARD,
    Reason.THROTTLED: DoorHint.WAIT,
    Reason.STALE: DoorHint.TRY_AGAIN,
    Reason.REPEATED: DoorHint.TRY_AGAIN,
    Reason.UNREADABLE: DoorHint.TRY_AGAIN,
    Reason.ERROR: DoorHint.TRY_AGAIN,
}
