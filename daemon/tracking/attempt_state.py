"""The state machine of one subject's attempt at a streaming camera.

It decides when an event is due, and what the display instructs. It has no clock and sees no frame.
"""

import math
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple, Self

from rangegate.daemon.events.reasons import DoorHint, Reason
from rangegate.matcher.results import CaptureHint

# The first frames of a genuine attempt often fail, so the first reject is delayed.
FIRST_REJECT_DELAY_S = 1.0
REJECT_INTERVAL_S = 2.0
MAX_MATCHING_REJECTS = 3
WAITING_REJECT_DELAY_S = 10.0  # time to find a card, or for a pause to end
PRESENCE_REJECT_INTERVAL_S = 60.0  # so that the audit log shows how long a subject stayed
MAX_FAILED_CLAIMS = 2
GRANT_DURATION_S = 5.0  # a typical unlock time; stepping back for the door to swing starts nothing
# A step back and a step forward. Both are well above the sway of a standing subject.
RETREAT_DISTANCE_MM = 200.0
RETURN_DISTANCE_MM = 150.0


class Phase(Enum):
    # In these phases every frame is a candidate for an accept.
    MATCHING = auto()
    AWAITING_CARD = auto()
    PAUSED = auto()  # by the throttle
    REFUSED = auto()

    # In these the attempt is settled, and only the subject's distance matters.
    GRANTED = auto()
    LINGERING = auto()  # after a grant or an enrollment
    RETREATED = auto()
    RETURNED = auto()  # the subject's next attempt begins


_SETTLED_PHASES = frozenset({Phase.GRANTED, Phase.LINGERING, Phase.RETREATED, Phase.RETURNED})
_HINT_BY_PHASE: dict[Phase, CaptureHint | DoorHint] = {
    Phase.AWAITING_CARD: DoorHint.PRESENT_CARD,
    Phase.PAUSED: DoorHint.WAIT,
    Phase.REFUSED: DoorHint.GET_HELP,
    Phase.GRANTED: DoorHint.GO_THROUGH,
    Phase.LINGERING: DoorHint.STEP_BACK_TO_OPEN,
    Phase.RETREATED: CaptureHint.CLOSER,
}


class Transition(NamedTuple):
    state: AttemptState
    is_event_due: bool


@dataclass(frozen=True)
class AttemptState:
    """Immutable, so that a transition can be discarded if its event cannot be committed."""

    phase: Phase
    entered_at: float
    has_claim: bool = False
    failed_claim_count: int = 0  # including those of the subject's previous attempts
    reject_count: int = 0
    last_reject_at: float = -math.inf
    # While LINGERING, the subject's minimum distance. Once RETREATED, the maximum.
    extreme_distance_mm: float = math.inf

    @property
    def is_settled(self) -> bool:
        return self.phase in _SETTLED_PHASES

    def get_instruction(self, *, is_card_required: bool) -> CaptureHint | DoorHint | None:
        """Return what the subject must do next, or None while their frames are being matched."""
        if is_card_required and self.phase in (Phase.LINGERING, Phase.RETREATED):
            return DoorHint.PRESENT_CARD
        return _HINT_BY_PHASE.get(self.phase)

    def apply_outcome(self, reason: Reason, now: float) -> Transition:
        """Return the transition of an unsettled attempt for a frame that ended with `reason`."""
        if reason is Reason.MATCH:
            return Transition(self.enter_phase(Phase.GRANTED, now), is_event_due=True)
        state = self._apply_reject(reason, now)
        if now < state._get_next_reject_time():
            return Transition(state, is_event_due=False)
        state = replace(state, reject_count=state.reject_count + 1, last_reject_at=now)
        return Transition(state, is_event_due=True)

    def apply_distance(self, distance_mm: float, now: float) -> Self:
        """Return the state of a settled attempt whose subject is seen at `distance_mm`."""
        extreme_mm = self.extreme_distance_mm
        match self.phase:
            case Phase.GRANTED if now >= self.entered_at + GRANT_DURATION_S:
                state = self.enter_phase(Phase.LINGERING, now)
            case Phase.LINGERING if distance_mm >= extreme_mm + RETREAT_DISTANCE_MM:
                state = self.enter_phase(Phase.RETREATED, now)
            case Phase.RETREATED if distance_mm <= extreme_mm - RETURN_DISTANCE_MM:
                state = self.enter_phase(Phase.RETURNED, now)
            case Phase.LINGERING if distance_mm < extreme_mm:
                state = self
            case Phase.RETREATED if distance_mm > extreme_mm:
                state = self
            case _:
                return self
        return replace(state, extreme_distance_mm=distance_mm)

    def enter_phase(self, phase: Phase, now: float) -> Self:
        return self if phase is self.phase else replace(self, phase=phase, entered_at=now)

    def _apply_reject(self, reason: Reason, now: float) -> Self:
        match self.phase, reason:
            case _, Reason.CARD_REQUIRED:
                return self.enter_phase(Phase.AWAITING_CARD, now)
            case Phase.AWAITING_CARD | Phase.REFUSED, _:
                return self
            case _, Reason.THROTTLED:
                return self.enter_phase(Phase.PAUSED, now)
            case _, Reason.CLAIM_LAPSED:
                return self._fail_claim(now)
        has_timed_out = (
            self.reject_count >= MAX_MATCHING_REJECTS
            and now >= self.last_reject_at + REJECT_INTERVAL_S
        )
        if not has_timed_out:
            return self.enter_phase(Phase.MATCHING, now)
        if self.has_claim:
            return self._fail_claim(now)
        is_twin = reason is Reason.AMBIGUOUS
        return self.enter_phase(Phase.AWAITING_CARD if is_twin else Phase.REFUSED, now)

    def _fail_claim(self, now: float) -> Self:
        failed_count = self.failed_claim_count + 1
        phase = Phase.AWAITING_CARD if failed_count < MAX_FAILED_CLAIMS else Phase.REFUSED
        return replace(self.enter_phase(phase, now), failed_claim_count=failed_count)

    def _get_next_reject_time(self) -> float:
        if self.phase is Phase.MATCHING:
            delay_s, interval_s = FIRST_REJECT_DELAY_S, REJECT_INTERVAL_S
        else:
            delay_s, interval_s = WAITING_REJECT_DELAY_S, PRESENCE_REJECT_INTERVAL_S
        return max(self.entered_at + delay_s, self.last_reject_at + interval_s)
