"""Presentation attacks, occlusions and multi-frame impostors, on simulated faces."""

from dataclasses import replace

import numpy as np
import pytest

from rangegate.lab.simulator import SENSORS, Shot, capture
from rangegate.matcher.detection.face_locator import locate_nearest_face
from rangegate.matcher.detection.surface_average import SurfaceAverage
from rangegate.matcher.model import DEFAULT_MODEL
from rangegate.matcher.multi_frame import MultiFrameAttempt
from rangegate.matcher.scan import Scan
from rangegate.matcher.scoring.calibration import calibrate_scores
from rangegate.matcher.scoring.score_table import Stage
from rangegate.matcher.scoring.thresholds import Budget
from tests.support.recognizers import BASELINE_RECOGNIZER

VIVID = SENSORS["vivid"]
WIDE_SENSOR = replace(VIVID, width=640, intrinsics=replace(VIVID.intrinsics, cx=319.5))
LOOSEST_BUDGET = Budget(1e-2, 1e-2)


@pytest.fixture(scope="module")
def frontal_scans(simulate_capture):
    return [simulate_capture(subject_id).scan for subject_id in range(10)]


@pytest.fixture
def accepted_scans(frontal_scans, gallery):
    """The control: scans that are accepted unmodified, so that a reject is due to the attack."""
    accepted = {
        subject_id: scan
        for subject_id, scan in enumerate(frontal_scans)
        if BASELINE_RECOGNIZER.recognize_scan(scan, gallery, Budget()).subject_id == subject_id
    }
    assert len(accepted) >= 6
    return accepted


@pytest.mark.parametrize(
    ("radius", "tilt", "noise_std"),
    [(np.inf, 0, 0.2), (150, 0, 0.2), (85, 0, 0.2), (np.inf, 0.3, 1.5)],
    ids=["flat photo", "bent photo", "rolled photo", "screen"],
)
def test_printed_or_displayed_image_is_rejected(accepted_scans, gallery, radius, tilt, noise_std):
    rng = np.random.default_rng(0)
    for subject_id, scan in accepted_scans.items():
        distance, camera = locate_nearest_face(scan, DEFAULT_MODEL).distance_mm, VIVID.intrinsics
        rows, columns = np.indices(scan.valid.shape)
        x = (columns - camera.cx) * distance / camera.fx
        y = (rows - camera.cy) * distance / camera.fy
        depth = distance + x**2 / (2 * radius) + tilt * y + rng.normal(0, noise_std, x.shape)
        attack_scan = Scan.from_depth(depth * (np.abs(x) < 105), camera, scan.color)
        for claimed_id in None, subject_id:
            decision = BASELINE_RECOGNIZER.recognize_scan(
                attack_scan, gallery, LOOSEST_BUDGET, claimed_id
            )
            assert decision.subject_id is None


@pytest.mark.parametrize("scale", [0.7, 0.85, 0.9, 1.1, 1.15, 1.3])
def test_scaled_replica_is_rejected(accepted_scans, gallery, scale):
    for scan in list(accepted_scans.values())[:5]:
        replica = Scan.from_points(scan.points * scale, scan.valid, scan.color)
        assert BASELINE_RECOGNIZER.recognize_scan(replica, gallery, Budget()).subject_id is None


@pytest.mark.parametrize("occluder", ["glasses", "fringe", "hand", "mask"])
def test_occluded_face_is_never_misidentified(simulate_capture, gallery, occluder):
    def identify_subject(subject_id, **shot):
        scan = simulate_capture(subject_id, yaw=subject_id % 3 * 15 - 15, **shot).scan
        return BASELINE_RECOGNIZER.recognize_scan(scan, gallery, Budget()).subject_id

    # The control: without the occluder, most of the enrolled subjects are accepted.
    assert sum(identify_subject(subject_id) == subject_id for subject_id in range(5, 10)) >= 4
    for subject_id in range(5, 15):
        assert identify_subject(subject_id, occluder=occluder) in (None, subject_id)


def capture_two_subjects(simulate_capture, distances):
    """Return one scan of subjects 0 and 1 side by side, at `distances`."""
    first, second = (
        simulate_capture(subject_id, WIDE_SENSOR, distance=distance, offset=(x_offset, 0)).scan
        for subject_id, distance, x_offset in zip((0, 1), distances, (-170, 170), strict=True)
    )
    in_front = first.valid & (~second.valid | (first.points[..., 2] < second.points[..., 2]))
    return Scan.from_points(
        np.where(in_front[..., None], first.points, second.points),
        color=np.where(in_front[..., None], first.color, second.color),
    )


@pytest.mark.parametrize("distances", [(1400, 1400), (1300, 1480), (1480, 1300)])
def test_two_faces_at_similar_range_are_rejected(simulate_capture, gallery, distances):
    decision = BASELINE_RECOGNIZER.recognize_scan(
        capture_two_subjects(simulate_capture, distances), gallery, Budget()
    )
    assert (decision.subject_id, decision.reason) == (None, "several_faces")


@pytest.mark.parametrize(("distances", "nearer_id"), [((1200, 1700), 0), ((1700, 1200), 1)])
def test_nearer_of_two_faces_is_matched(simulate_capture, gallery, distances, nearer_id):
    decision = BASELINE_RECOGNIZER.recognize_scan(
        capture_two_subjects(simulate_capture, distances), gallery, Budget()
    )
    assert decision.candidates[0].subject_id == nearer_id
    assert decision.subject_id in (None, nearer_id)


def test_impostor_frame_does_not_inherit_earlier_scores(simulate_capture, accepted_scans, gallery):
    impostor_faces = [
        locate_nearest_face(
            simulate_capture(subject_id, yaw=subject_id % 2 * 35).scan, DEFAULT_MODEL
        )
        for subject_id in range(10, 16)
    ]
    for subject_id, scan in list(accepted_scans.items())[:3]:
        face = locate_nearest_face(scan, DEFAULT_MODEL)
        for impostor_face in impostor_faces:
            attempt = MultiFrameAttempt(BASELINE_RECOGNIZER)
            for _ in range(2):
                assert attempt.add_frame(face, gallery, Budget()).subject_id in (None, subject_id)
            assert attempt.add_frame(impostor_face, gallery, Budget()).subject_id is None


def test_moving_impostor_is_rejected_for_300_frames(simulate_capture, gallery):
    """One minute at 5 frames per second, with varying pose and expression."""
    attempt = MultiFrameAttempt(BASELINE_RECOGNIZER)
    for frame_index in range(300):
        yaw, pitch = 55 * np.sin(frame_index / 9), 20 * np.sin(frame_index / 14)
        expression = ("neutral", "smile", "random")[frame_index // 7 % 3]
        scan = simulate_capture(
            12, seed=frame_index, yaw=yaw, pitch=pitch, expression=expression
        ).scan
        decision = attempt.add_frame(
            locate_nearest_face(scan, DEFAULT_MODEL), gallery, LOOSEST_BUDGET
        )
        assert decision.subject_id is None and decision.candidates


def test_surface_average_reduces_independent_noise_only(subjects):
    def measure_fit_rmse(noise_seeds):
        average = SurfaceAverage(DEFAULT_MODEL.shape_model)
        for seed in noise_seeds:
            session_rng, noise_rng = np.random.default_rng(0), np.random.default_rng(seed)
            scan = capture(
                subjects[0], Shot(distance=850), SENSORS["stereo"], session_rng, noise_rng=noise_rng
            )
            face = average.add_frame(locate_nearest_face(scan.scan, DEFAULT_MODEL))
        return face.fit_rmse_mm

    single_frame_rmse = measure_fit_rmse([7])
    assert measure_fit_rmse(range(8)) < 0.7 * single_frame_rmse
    assert measure_fit_rmse([7] * 8) > 0.95 * single_frame_rmse


def test_mean_face_passes_shape_check_within_attack_limit(subjects, gallery):
    mannequin = replace(subjects[0], vertices=subjects[0].head_model.mean)
    thresholds = Budget().compute_thresholds(10, is_verification=True)
    min_shape_score = thresholds.get_min_shape_score(is_strict=True)
    passes_shape_check = []
    for seed in range(20):
        scan = capture(mannequin, Shot(distance=1400), VIVID, np.random.default_rng(seed)).scan
        table = BASELINE_RECOGNIZER.create_score_table(
            locate_nearest_face(scan, DEFAULT_MODEL), gallery
        )
        shape_scores = (
            calibrate_scores(
                table.compare_subject(subject_id, Stage.LOCAL), Stage.LOCAL, DEFAULT_MODEL
            )
            for subject_id in range(10)
        )
        passes_shape_check += [score.shape_log_odds >= min_shape_score for score in shape_scores]
    assert np.mean(passes_shape_check) <= 0.01
