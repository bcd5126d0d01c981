"""Measures the FNIR after one second of frames from a simulated stereo camera."""

import sys
from dataclasses import replace

import numpy as np

from rangegate.cli.evaluation import print_tables
from rangegate.common.process_pool import map_in_processes
from rangegate.lab.simulator import SENSORS, capture, load_heads
from rangegate.lab.simulator.population import Population, SimulatedSite, sample_probe_shot
from rangegate.matcher.multi_frame import MultiFrameAttempt
from rangegate.matcher.scoring.thresholds import Budget
from rangegate.reporting.evaluation.metrics import estimate_rate
from rangegate.reporting.evaluation.tables import Table, format_fraction
from tests.support.recognizers import BASELINE_RECOGNIZER

PERSON_COUNT = 200
ATTEMPTS_PER_PERSON = 2
FRAMES_PER_SECOND = 15


def simulate_frames(person, sensor, rng, frame_count=FRAMES_PER_SECOND):
    """Yield one session's scans. Only the head pose and the sensor noise vary between them."""
    shot, session_seed = sample_probe_shot(sensor, rng), rng.integers(2**63)
    for yaw, pitch in np.cumsum(rng.normal(0, 1, (frame_count, 2)), 0):
        frame_shot = replace(shot, yaw=shot.yaw + yaw, pitch=shot.pitch + pitch)
        session_rng = np.random.default_rng(session_seed)
        yield capture(person, frame_shot, SENSORS[sensor], session_rng, noise_rng=rng).scan


def run_multi_frame_attempt(scans, gallery, budget, recognizer=BASELINE_RECOGNIZER):
    """Return the first subject ID accepted from `scans`, or None."""
    attempt = MultiFrameAttempt(recognizer)
    for scan in scans:
        for face in recognizer.locate_faces(scan)[:1]:
            if (subject_id := attempt.add_frame(face, gallery, budget).subject_id) is not None:
                return subject_id
    return None


def main(scale=1.0):
    population = Population([load_heads()], 8, "approaches")
    site = SimulatedSite(population, "stereo", {}).extend_enrollments(
        round(PERSON_COUNT * scale), BASELINE_RECOGNIZER, view_count=5
    )
    gallery, subject_ids = site.build_gallery(), list(site.enrollments)

    def run_attempts(index):
        person, rng = site.sample_probe_subject(subject_ids[index])
        sequences = (
            simulate_frames(person, "stereo", child_rng)
            for child_rng in rng.spawn(ATTEMPTS_PER_PERSON)
        )
        return [
            (run_multi_frame_attempt(scans, gallery, Budget()), subject_ids[index])
            for scans in sequences
        ]

    results = [
        pair
        for pairs in map_in_processes(run_attempts, len(subject_ids), "Attempts")
        for pair in pairs
    ]
    fnir = estimate_rate([subject_id != expected_id for subject_id, expected_id in results])
    misidentification_rate = estimate_rate(
        [subject_id not in (expected_id, None) for subject_id, expected_id in results]
    )
    header = ("enrolled", "not accepted within 1 s", "misidentified")
    rows = [(str(len(gallery)), format_fraction(fnir), format_fraction(misidentification_rate))]
    print_tables(
        [Table("Multi-frame attempts at a stereo camera, on simulated faces", header, rows)]
    )


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
