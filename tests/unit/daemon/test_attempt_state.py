"""Properties of the attempt's state machine, from every state that a history can reach."""

from hypothesis import given, settings
from hypothesis import strategies as st

from rangegate.daemon.events.reasons import DoorHint, Reason
from rangegate.daemon.tracking.attempt_state import (
    PRESENCE_REJECT_INTERVAL_S,
    RETREAT_DISTANCE_MM,
    AttemptState,
    Phase,
)
from rangegate.matcher.results import CaptureHint

FRAME_INTERVAL_S = 0.25
histories = st.lists(
    st.tuples(st.sampled_from(Reason), st.floats(0.03, 6), st.integers(300, 1500)), max_size=12
)


class Visit:
    """Drives the state machine as the tracker does, and records the times of its events."""

    def __init__(self, history=(), phase=Phase.MATCHING, has_claim=False):
        self.now, self.distance_mm, self.event_times = 0.0, 800, []
        self.state = AttemptState(phase, self.now, has_claim)
        for reason, interval_s, self.distance_mm in history:
            self.add_frame(reason, interval_s)
        self.event_times.clear()

    def add_frame(self, reason, interval_s=FRAME_INTERVAL_S):
        self.now += interval_s
        self.state = self.state.apply_distance(self.distance_mm, self.now)
        if self.state.phase is Phase.RETURNED:
            self.state = AttemptState(Phase.MATCHING, self.now)
        if not self.state.is_settled:
            self.state, is_event_due = self.state.apply_outcome(reason, self.now)
            self.event_times += [self.now] * is_event_due

    def present_card(self):
        self.state = AttemptState(Phase.MATCHING, self.now, True, self.state.failed_claim_count)


@settings(derandomize=True, max_examples=400, deadline=None)
@given(
    history=histories,
    first_phase=st.sampled_from([Phase.MATCHING, Phase.LINGERING]),
    own_reason=st.sampled_from(
        [Reason.MATCH, Reason.UNKNOWN, Reason.AMBIGUOUS, Reason.NOT_AUTHORIZED, Reason.ERROR]
    ),
    is_card_required=st.booleans(),
)
def test_following_the_display_leads_to_a_grant_or_to_help(
    history, first_phase, own_reason, is_card_required
):
    visit = Visit(history, first_phase)
    deadline = visit.now + 30
    while visit.now < deadline:
        match visit.state.get_instruction(is_card_required=is_card_required):
            case DoorHint.PRESENT_CARD:
                visit.present_card()
            case DoorHint.STEP_BACK_TO_OPEN:
                visit.distance_mm += 80
            case CaptureHint.CLOSER:
                visit.distance_mm -= 80
        lacks_card = is_card_required and not visit.state.has_claim
        visit.add_frame(Reason.CARD_REQUIRED if lacks_card else own_reason)
        if visit.state.phase is Phase.GRANTED and visit.event_times:
            assert own_reason is Reason.MATCH
            return
        if visit.state.phase is Phase.REFUSED and own_reason is not Reason.MATCH:
            assert visit.state.get_instruction(is_card_required=False) is DoorHint.GET_HELP
            return
    raise AssertionError(f"stuck in {visit.state}")


@settings(derandomize=True, deadline=None)
@given(st.lists(st.floats(0, RETREAT_DISTANCE_MM - 1), min_size=30))
def test_swaying_gives_no_second_grant(offsets_mm):
    visit = Visit()
    for offset_mm in offsets_mm:
        visit.distance_mm = 700 + offset_mm
        visit.add_frame(Reason.MATCH, interval_s=1)
    assert len(visit.event_times) == 1


@settings(derandomize=True, deadline=None)
@given(st.sampled_from([reason for reason in Reason if reason is not Reason.MATCH]), st.booleans())
def test_long_stay_has_about_one_event_a_minute(reason, has_claim):
    visit = Visit(has_claim=has_claim)
    while visit.now < 15 * PRESENCE_REJECT_INTERVAL_S:
        visit.add_frame(reason)
    assert 15 <= len(visit.event_times) <= 17


def test_stepping_back_for_the_door_to_swing_starts_nothing():
    visit = Visit()
    for visit.distance_mm in 700, 1100, 700, *[500] * 9:
        visit.add_frame(Reason.MATCH, interval_s=1)
    assert len(visit.event_times) == 1
