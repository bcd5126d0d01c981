"""When repeated suspicious attempts raise the alarm, and when it ends."""

from types import SimpleNamespace

import pytest

from rangegate.daemon.events.reasons import Reason
from rangegate.daemon.pipeline.attack_monitor import ALARM_WINDOW_S, AttackMonitor
from rangegate.daemon.tracking.attempt import AttemptResult, Outcome
from rangegate.drivers.protocol import Frame

ATTACK = Outcome(Reason.UNKNOWN, impersonated_id=7)
OTHER_ATTACK = Outcome(Reason.UNKNOWN, impersonated_id=8)
ACCEPT = Outcome(Reason.MATCH, subject=SimpleNamespace(row_id=7))


def run_attempts(outcomes, interval_s, part):
    """Return the monitor, its clock, and the row id that each of `outcomes` raised an alarm for."""
    clock = SimpleNamespace(now=0.0)
    monitor, alarms = AttackMonitor(lambda: clock.now), []
    for outcome in outcomes:
        clock.now += interval_s
        alarms.append(monitor.record_attempt(AttemptResult(Frame("f", None, part=part), outcome)))
    return monitor, clock, alarms


@pytest.mark.parametrize(("interval_s", "part"), [(1, "alone"), (10, "stream")])
def test_third_attempt_raises_alarm_until_the_window_ends(interval_s, part):
    monitor, clock, alarms = run_attempts([ATTACK] * 3, interval_s, part)
    assert alarms == [None, None, 7] and monitor.is_alarm_active
    clock.now += ALARM_WINDOW_S
    assert not monitor.is_alarm_active


@pytest.mark.parametrize(
    ("outcomes", "interval_s", "part"),
    [
        ([ATTACK, ATTACK, ACCEPT, ATTACK], 1, "alone"),
        ([ATTACK, OTHER_ATTACK, ATTACK], 1, "alone"),
        ([ATTACK] * 5, ALARM_WINDOW_S / 2, "alone"),
        ([ATTACK] * 3, 2, "stream"),
    ],
    ids=["accepted meanwhile", "different people", "too slow", "one attempt"],
)
def test_no_alarm(outcomes, interval_s, part):
    monitor, _, alarms = run_attempts(outcomes, interval_s, part)
    assert not any(alarms) and not monitor.is_alarm_active
