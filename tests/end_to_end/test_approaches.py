"""Tracking of streamed frames, replay of multi-frame attempts, and capture hints."""

import shutil
import time
from pathlib import Path

import numpy as np
import pytest

from rangegate.daemon.config import CaptureZone, Config, EventSettings, ThrottleSettings
from rangegate.daemon.pipeline.decision_pipeline import Pipeline
from rangegate.daemon.pipeline.recognition import RecognitionService
from rangegate.daemon.tracking import tracks
from rangegate.drivers.formats import read_scan
from rangegate.drivers.protocol import Frame
from rangegate.gallery.administration import Administration
from rangegate.gallery.errors import StoreError
from rangegate.gallery.sqlite.store import Store
from rangegate.lab.simulator import SENSORS, Shot, capture, draw_person, load_heads
from rangegate.matcher.multi_frame import MultiFrameAttempt
from rangegate.matcher.scan import Scan
from rangegate.matcher.scoring.cascade import run_cascade
from tests.support.cli import run_cli
from tests.support.recognizers import BASELINE_RECOGNIZER

IMPOSTOR_SCAN = "probe/p0003/neutral-front.depth.png"


@pytest.fixture
def simulate_scan(save_depth):
    person = draw_person(load_heads(), np.random.default_rng(5))

    def simulate_scan(**shot):
        simulated = capture(
            person, Shot(**shot), SENSORS["vivid"], np.random.default_rng(0), color=False
        )
        return save_depth(np.rint(simulated.depth * 10))

    return simulate_scan


def test_stream_emits_one_decision_per_track(
    exit_stack, state_directory, dataset, frontal_scans, empty_scan, make_frames, simulate_scan
):
    store = exit_stack.enter_context(Store(state_directory))
    pipeline = create_pipeline(store, "live")
    first_subject, second_subject = frontal_scans

    def process_scan(path, age_s, part="stream"):
        events = pipeline.process_frame(Frame("", read_scan(path), time.monotonic() - age_s, part))
        return [event.person or event.reason for event in events]

    def process_track(frames, duration_s=0.0):
        """Return the outcomes of `frames`, spread over `duration_s`, and then an empty zone."""
        ages = 9 - np.linspace(0, duration_s, len(frames))
        timed_frames = [*zip(frames, ages, strict=True), (empty_scan, 2.5), (empty_scan, 0)]
        return [outcome for frame, age_s in timed_frames for outcome in process_scan(frame, age_s)]

    assert process_track([empty_scan] * 3, 5) == []
    distant_scan = simulate_scan(distance=2000)
    assert process_track([distant_scan], 0) == []
    assert process_scan(distant_scan, 0, "alone") == ["unknown"]

    frames_with_dropout = [
        *make_frames(first_subject, 3),
        empty_scan,
        empty_scan,
        *make_frames(first_subject, 3),
    ]
    assert process_track(frames_with_dropout, 1) == ["p0000"]
    assert process_track(make_frames(first_subject, 1)) == ["p0000"]
    assert process_track([frames_with_dropout[0], frames_with_dropout[-1]]) == ["repeated"]

    assert process_track(make_frames(dataset / IMPOSTOR_SCAN, 1)) == ["unknown"]
    assert process_track(make_frames(dataset / IMPOSTOR_SCAN, 14), 6.4) == ["unknown"] * 3

    consecutive_subjects = [
        *make_frames(first_subject, 3),
        *make_frames(dataset / IMPOSTOR_SCAN, 3),
        *make_frames(second_subject, 4),
    ]
    assert process_track(consecutive_subjects) == ["p0000", "unknown", "p0002"]
    frames_with_outlier = [
        *make_frames(first_subject, 2),
        *make_frames(second_subject, 1),
        *make_frames(first_subject, 3),
    ]
    assert process_track(frames_with_outlier) == ["p0000"]
    frames_with_impostor = [
        *make_frames(second_subject, 1),
        *make_frames(dataset / IMPOSTOR_SCAN, 3),
        *make_frames(second_subject, 3),
    ]
    assert process_track(frames_with_impostor) == ["p0002", "unknown"]

    stale_frame, fresh_frame = make_frames(first_subject, 2)
    assert process_scan(stale_frame, 11) == []
    assert process_track([empty_scan]) == ["stale"]
    assert process_track([fresh_frame]) == ["p0000"]


def test_daemon_accepts_live_stream_once(start_daemon, frontal_scans, empty_scan, make_frames):
    daemon = start_daemon()
    for frame in empty_scan, *make_frames(frontal_scans[0], 9):
        daemon.send_scan(frame, part="stream")
    assert next(daemon.iter_decisions())["person"] == "p0000"
    assert daemon.present_scan(empty_scan)["reason"] == "no_face"


def test_static_scene_is_searched_at_2_hz_and_new_face_immediately(
    state_directory, frontal_scans, empty_scan, monkeypatch
):
    with Store(state_directory) as store:
        pipeline = create_pipeline(store)
        background = read_scan(empty_scan)
        searched_scans = []
        locate_faces = BASELINE_RECOGNIZER.locate_faces
        monkeypatch.setattr(
            BASELINE_RECOGNIZER,
            "locate_faces",
            lambda scan: searched_scans.append(scan) or locate_faces(scan),
        )
        face = read_scan(frontal_scans[0])
        background = Scan.from_points(background.points * 2)
        start = time.monotonic() - 2
        for frame_index in range(30):
            events = pipeline.process_frame(
                Frame("", background, start + frame_index / 29.5, "stream")
            )
            assert events == []
        assert len(searched_scans) == 2
        [event] = pipeline.process_frame(Frame("", face, start + 0.99, "stream"))
    assert event.person == "p0000"


def test_scene_after_subject_leaves_is_not_searched_every_frame(
    state_directory, frontal_scans, empty_scan, monkeypatch
):
    with Store(state_directory) as store:
        pipeline = create_pipeline(store)
        searched_scans = []
        locate_faces = BASELINE_RECOGNIZER.locate_faces
        monkeypatch.setattr(
            BASELINE_RECOGNIZER,
            "locate_faces",
            lambda scan: searched_scans.append(scan) or locate_faces(scan),
        )
        face, background = (
            read_scan(frontal_scans[0]),
            Scan.from_points(read_scan(empty_scan).points * 2),
        )
        returning_scans = [
            Scan.from_points(face.points + offset / 100, face.valid, face.color)
            for offset in (1, 2)
        ]
        # The subject is absent for just under 2 s, and then for just over 2 s.
        scans = [
            face,
            *[background] * 58,
            returning_scans[0],
            *[background] * 62,
            returning_scans[1],
        ]
        start = time.monotonic() - 5
        frames = (
            Frame("", scan, start + frame_index / 30, "stream")
            for frame_index, scan in enumerate(scans)
        )
        accepted = [
            frame_index for frame_index, frame in enumerate(frames) if pipeline.process_frame(frame)
        ]
    assert accepted == [0, len(scans) - 1]
    assert len(searched_scans) < 25


def create_pipeline(store, source="replay"):
    config = Config(
        zone=CaptureZone(far_mm=1800),
        events=EventSettings(expiry_s=10),
        throttle=ThrottleSettings(failures=1000),
    )
    return Pipeline(
        store, RecognitionService(store, BASELINE_RECOGNIZER, config), source, lambda _: None
    )


def process_stream(pipeline, scans, ages=None):
    """Return the outcomes of `scans` as stream frames, captured `ages` seconds ago."""
    now, outcomes = time.monotonic(), []
    default_ages = np.arange(len(scans))[::-1] / 15
    for scan, age_s in zip(scans, default_ages if ages is None else ages, strict=True):
        scan = scan if isinstance(scan, Scan) else read_scan(scan)
        events = pipeline.process_frame(Frame("", scan, now - age_s, "stream"))
        outcomes += [event.person or event.reason for event in events]
    return outcomes


def test_next_subject_is_matched_despite_same_subject_verdict(
    state_directory, frontal_scans, make_frames, monkeypatch
):
    monkeypatch.setattr(MultiFrameAttempt, "is_same_subject", lambda *_: True)
    monkeypatch.setattr(tracks, "MOTION_GATE_RADIUS_MM", np.inf)
    with Store(state_directory) as store:
        frames = [path for frontal_scan in frontal_scans for path in make_frames(frontal_scan, 3)]
        assert process_stream(create_pipeline(store), frames) == ["p0000", "p0002"]


def test_impostor_following_accept_is_recorded(
    state_directory, dataset, frontal_scans, empty_scan, make_frames, monkeypatch
):
    # A low-resolution sensor often fails to separate two subjects.
    monkeypatch.setattr(MultiFrameAttempt, "is_same_subject", lambda *_: True)
    first_subject, impostor = read_scan(frontal_scans[0]), read_scan(dataset / IMPOSTOR_SCAN)

    def move_to_distance(scan, distance_mm):
        """Translate `scan` along the optical axis so that its face is at `distance_mm`."""
        points = scan.points.copy()
        points[..., 2] += distance_mm - BASELINE_RECOGNIZER.locate_faces(scan)[0].distance_mm
        return Scan.from_points(points, scan.valid, scan.color)

    with Store(state_directory) as store:
        for name in "p0001", "p0002":  # so that p0000 is rank 1 for every probe
            store.people.remove_person(name)
        pipeline, exit_frames = create_pipeline(store), ([empty_scan] * 2, [2.5, 0])
        for count in 1, 4:
            frames = [
                *make_frames(frontal_scans[0], 1),
                *make_frames(dataset / IMPOSTOR_SCAN, count),
            ]
            assert process_stream(pipeline, frames, [9, *[8] * count]) == ["p0000"]
            assert process_stream(pipeline, *exit_frames) == ["unknown"]

        near_face = BASELINE_RECOGNIZER.locate_faces(first_subject)[0]
        far_face = BASELINE_RECOGNIZER.locate_faces(move_to_distance(impostor, 1750))[0]
        with monkeypatch.context() as patch:
            patch.setattr(BASELINE_RECOGNIZER, "locate_faces", lambda _: [near_face, far_face])
            assert process_stream(pipeline, make_frames(frontal_scans[0], 3), [9, 8.9, 8.8]) == [
                "p0000"
            ]
        assert process_stream(pipeline, *exit_frames) == ["several_faces"]


def test_accept_is_retried_after_failed_commit(
    state_directory, frontal_scans, make_frames, monkeypatch
):
    with Store(state_directory) as store:
        pipeline = create_pipeline(store, "live")
        with monkeypatch.context() as patch, pytest.raises(StoreError):
            patch.setattr(store.audit, "record_decision", lambda *_: store.database.run("jam"))
            process_stream(pipeline, make_frames(frontal_scans[0], 1))
        assert process_stream(pipeline, make_frames(frontal_scans[0], 2)) == ["p0000"]


def test_rule_change_during_track_does_not_block_accept(
    state_directory, frontal_scans, make_frames
):
    with Store(state_directory) as store:
        pipeline, admin = create_pipeline(store), Administration(store, "olga")
        admin.set_rules("p0000", enabled=False)
        assert process_stream(pipeline, make_frames(frontal_scans[0], 1)) == []
        admin.set_rules("p0000", enabled=True, card=7)
        assert process_stream(pipeline, make_frames(frontal_scans[0], 1)) == ["p0000"]


def test_identity_switch_raises_accept_threshold(
    state_directory, dataset, make_frames, monkeypatch
):
    thresholds = []

    def record_threshold(scores, decision_thresholds, *arguments):
        thresholds.append(decision_thresholds.accept_threshold)
        return run_cascade(scores, decision_thresholds, *arguments)

    with Store(state_directory) as store:
        pipeline = create_pipeline(store)
        monkeypatch.setattr("rangegate.matcher.multi_frame.run_cascade", record_threshold)
        first, second = make_frames(dataset / IMPOSTOR_SCAN, 2)
        process_stream(pipeline, [first])
        monkeypatch.setattr(MultiFrameAttempt, "is_same_subject", lambda *_: False)
        process_stream(pipeline, [second])
    assert thresholds[-1] > thresholds[0] + 1


def test_replay_emits_one_decision_per_attempt(
    start_replay, dataset, frontal_scans, empty_scan, make_frames, frame_directory
):
    groups = [
        [*make_frames(empty_scan, 1), *make_frames(frontal_scans[0], 2)],
        [*make_frames(dataset / IMPOSTOR_SCAN, 2), *make_frames(empty_scan, 1)],
        make_frames(empty_scan, 3),
        make_frames(frontal_scans[1], 2),
    ]
    shutil.copy(groups[1][0], groups[1][1])
    daemon = start_replay(frame_directory, "--approach", "3")
    assert [
        (event["person"] or event["reason"], Path(event["scan"]))
        for event in daemon.iter_decisions()
    ] == [
        ("p0000", groups[0][1]),
        ("unknown", groups[1][0]),  # its duplicate is never scored
        ("no_face", groups[2][2]),
        ("p0002", groups[3][0]),
    ]
    assert daemon.process.wait(5) == 0


def test_identify_and_events_report_capture_hints(
    start_replay, state_directory, simulate_scan, frame_directory
):
    simulate_scan(distance=1300)
    simulate_scan(distance=2450)
    simulate_scan(distance=1300, yaw=45)
    simulate_scan(distance=1300, occluder="hand")
    hints = [None, "closer", "face_the_scanner", "uncover_face"]
    results = run_cli("identify", frame_directory, "--state", state_directory, "--json").results
    assert [result["hint"] for result in results] == hints
    assert [event["hint"] for event in start_replay(frame_directory).iter_decisions()] == hints
