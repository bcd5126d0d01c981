"""What visitors at a streaming camera are told, and what their visits leave in the audit log."""

import time
from dataclasses import replace

import numpy as np
import pytest

from rangegate.daemon.capture.guidance import GuidanceGenerator
from rangegate.daemon.config import CaptureZone, Config
from rangegate.daemon.pipeline.decision_pipeline import Pipeline
from rangegate.daemon.pipeline.recognition import RecognitionService
from rangegate.daemon.tracking.attempt import Claim
from rangegate.drivers.formats import read_scan
from rangegate.drivers.protocol import Frame
from rangegate.gallery.administration import Administration
from rangegate.gallery.sqlite.store import Store
from rangegate.lab.simulator import SENSORS, Shot, capture, draw_person, load_heads
from rangegate.matcher.scan import Scan
from tests.support.recognizers import BASELINE_RECOGNIZER

NOBODY, IMPOSTOR = None, 3


class SimulatedDoor:
    """A live pipeline and its guidance, on a clock that advances with each frame."""

    def __init__(self, store, empty_scan, monkeypatch, **settings):
        self.store, self.now, self.hint = store, time.monotonic(), None
        self.matched_frame_count = 0
        monkeypatch.setattr(time, "monotonic", lambda: self.now)
        self._config = Config(zone=CaptureZone(far_mm=1800), **settings)
        recognition = RecognitionService(store, BASELINE_RECOGNIZER, self._config)
        self.pipeline = Pipeline(store, recognition, "live", lambda _: None)
        self._guidance = GuidanceGenerator(lambda _, hint: setattr(self, "hint", hint))
        self._scans = {(NOBODY, 1200): read_scan(empty_scan)}
        self._rng = np.random.default_rng(0)

    def show_subject(self, subject, duration_s, distance_mm=1200, interval_s=0.4):
        """Stream the simulated dataset's person number `subject`, and return the outcomes."""
        outcomes = []
        for _ in range(max(round(duration_s / interval_s), 1)):
            self.now += interval_s
            frame = Frame("", self._get_scan(subject, distance_mm), self.now, "stream")
            outcomes += [
                event.person or event.reason for event in self.pipeline.process_frame(frame)
            ]
            if detection := self.pipeline.last_detection:
                self.pipeline.last_detection = None
                self.matched_frame_count += 1
                self._guidance.update_from_frame(frame, *detection, self._config)
            self._guidance.publish_guidance(door_hint=None, idle_hint=None, pose=None)
        return outcomes

    def walk_subject(self, subject, distances_mm):
        return [
            outcome
            for distance_mm in distances_mm
            for outcome in self.show_subject(subject, 0, distance_mm)
        ]

    def present_card(self, name, card):
        Administration(self.store, "olga").set_rules(name, card=card)
        claim = Claim(self.store.people.find_person(name), card, self.now)
        self.pipeline.pending_claim.submit_claim(claim)

    def _get_scan(self, subject, distance_mm):
        if (subject, distance_mm) not in self._scans:
            person = draw_person(load_heads(), np.random.default_rng([0, subject]))
            shot, rng = Shot(distance=distance_mm), np.random.default_rng(1)
            simulated = capture(person, shot, SENSORS["vivid"], rng, color=False)
            self._scans[subject, distance_mm] = simulated.scan
        scan = self._scans[subject, distance_mm]
        noise_scale = np.float32(self._rng.normal(1, 1e-5))  # so that no frame is a repeat
        return Scan(scan.points * noise_scale, scan.valid)


@pytest.fixture
def create_door(exit_stack, state_directory, empty_scan, monkeypatch):
    store = exit_stack.enter_context(Store(state_directory))
    return lambda **settings: SimulatedDoor(store, empty_scan, monkeypatch, **settings)


def test_subject_who_stays_gets_a_second_grant_only_by_stepping_back(create_door):
    door = create_door()
    assert door.show_subject(0, 2) == ["p0000"] and door.hint == "go_through"
    assert door.show_subject(0, 6) == [] and door.hint == "step_back_to_open"
    assert door.walk_subject(0, [1300, 1420]) == [] and door.hint == "closer"
    assert door.walk_subject(0, [1300, 1200]) == ["p0000"]
    assert door.show_subject(0, 6) == []


def test_refused_subject_is_audited_and_does_not_delay_the_next(create_door):
    door = create_door()
    assert door.show_subject(IMPOSTOR, 8) == ["unknown"] * 3 and door.hint == "get_help"
    assert door.show_subject(IMPOSTOR, 130, interval_s=5) == ["unknown"] * 2
    assert not door.pipeline.throttle.is_paused
    assert door.show_subject(2, 1.2) == ["p0002"] and door.hint == "go_through"


def test_repeated_attempts_are_throttled(create_door):
    door = create_door()
    for _ in range(5):
        assert not door.pipeline.throttle.is_paused
        assert door.show_subject(IMPOSTOR, 0) + door.show_subject(NOBODY, 2.8) == ["unknown"]
        assert door.hint is None
    assert door.show_subject(0, 2) == [] and door.hint == "wait"
    assert door.show_subject(0, 4) == ["p0000"]


def test_subjects_who_swap_places_get_one_grant_each(create_door):
    door = create_door()
    outcomes = [outcome for subject in [0, 2] * 3 for outcome in door.show_subject(subject, 1.6)]
    assert outcomes == ["p0000", "p0002"] and door.hint == "step_back_to_open"


def test_card_is_awaited_without_a_reject_and_requested_again_after_a_wrong_face(create_door):
    door = create_door(require_card=True)
    assert door.show_subject(0, 4) == [] and door.hint == "present_card"
    for expected_hint in "present_card", "get_help":
        door.present_card("p0002", 72)
        assert door.show_subject(0, 8.4) == ["unknown"] * 3 and door.hint == expected_hint
    door.present_card("p0000", 70)
    assert door.show_subject(0, 6) == ["p0000"] and door.hint == "present_card"


def test_barred_subject_is_audited_although_later_frames_fail(create_door, monkeypatch):
    door = create_door()
    Administration(door.store, "olga").set_rules("p0000", enabled=False)
    assert door.show_subject(0, 0) == []
    recognition = door.pipeline._recognition
    monkeypatch.setattr(
        recognition, "operating_point", replace(recognition.operating_point, target_fpir=1e-300)
    )
    assert door.show_subject(0, 4) == ["not_authorized", "unknown"]


def test_subject_of_an_enrollment_gets_no_decision_until_they_step_back(create_door):
    door = create_door()
    door.pipeline.end_enrollment()
    assert door.show_subject(0, 4) == [] and door.hint == "step_back_to_open"
    assert door.walk_subject(0, [1300, 1420, 1300, 1200]) == ["p0000"]


def test_frames_are_skipped_only_while_nothing_moves(create_door):
    door = create_door()
    door.show_subject(IMPOSTOR, 0.5, interval_s=1 / 30)
    door.matched_frame_count = 0
    assert door.show_subject(IMPOSTOR, 1, interval_s=1 / 30) == ["unknown"]
    assert door.matched_frame_count == 15
    # Another subject steps in, and is accepted in the three frames that confirm their track.
    assert door.show_subject(0, 0.1, distance_mm=1100, interval_s=1 / 30)[-1:] == ["p0000"]
