"""Measures preselection, the true accept rate and the FPIR with up to 100,000 enrolled people."""

import sys
from dataclasses import replace
from functools import cache

import numpy as np

from benchmarks.accuracy.false_accepts import format_rate_row
from benchmarks.galleries import FIRST_IMPOSTOR_INDEX, get_or_build_gallery, simulate_probe
from rangegate.cli.evaluation import print_tables
from rangegate.common.process_pool import map_in_processes
from rangegate.gallery.index import GalleryIndex
from rangegate.gallery.sqlite.store import Store
from rangegate.lab.simulator.population import sample_probe_shot
from rangegate.matcher.detection.face_locator import locate_nearest_face
from rangegate.matcher.model import DEFAULT_MODEL
from rangegate.matcher.scoring.thresholds import Budget
from rangegate.reporting.evaluation.metrics import estimate_rate
from rangegate.reporting.evaluation.tables import Table, format_fraction, format_percent
from tests.support.recognizers import BASELINE_RECOGNIZER

GALLERY_SIZES = (1000, 100_000)
MATED_TRIAL_COUNT = 1000
IMPOSTOR_TRIAL_COUNT = 12_000


@cache
def load_gallery(size):
    """Open the gallery once per worker, since processes cannot share a database connection."""
    people = Store(get_or_build_gallery(size)).people
    index = GalleryIndex(people, BASELINE_RECOGNIZER)
    index.refresh()
    return people, index.gallery


def sample_frontal_parameters(sensor, rng):
    return replace(
        sample_probe_shot(sensor, rng), yaw=rng.uniform(-10, 10), pitch=rng.uniform(-10, 10)
    )


def run_mated_trial(person_index):
    """Return (frontal scan preselected, accepted, misidentified) for each gallery size."""
    frontal_face, probe_face = (
        locate_nearest_face(
            simulate_probe(person_index, sample_parameters=sampler)[0], DEFAULT_MODEL
        )
        for sampler in (sample_frontal_parameters, sample_probe_shot)
    )
    results = []
    for people, gallery in map(load_gallery, GALLERY_SIZES):
        expected_id = people.find_person(str(person_index)).row_id
        accepted_id = None
        if probe_face is not None:
            accepted_id = BASELINE_RECOGNIZER.match_face(probe_face, gallery, Budget()).subject_id
        is_preselected = (
            frontal_face is not None
            and expected_id
            in BASELINE_RECOGNIZER.create_score_table(frontal_face, gallery).candidate_ids
        )
        results.append(
            (is_preselected, accepted_id == expected_id, accepted_id not in (expected_id, None))
        )
    return results


def run_impostor_trial(person_index):
    """Return whether the impostor is accepted, or None if no face is detected.

    Counting detection failures would bias the FPIR downward.
    """
    face = locate_nearest_face(
        simulate_probe(FIRST_IMPOSTOR_INDEX + person_index)[0], DEFAULT_MODEL
    )
    if face is None:
        return None
    _, gallery = load_gallery(GALLERY_SIZES[-1])
    return BASELINE_RECOGNIZER.match_face(face, gallery, Budget()).subject_id is not None


def run_mated_trials(scale=1.0):
    for size in GALLERY_SIZES:
        get_or_build_gallery(size)
    return np.array(
        map_in_processes(run_mated_trial, round(MATED_TRIAL_COUNT * scale), "Enrolled people")
    )


def main(scale=1.0):
    results = run_mated_trials(scale)
    rows = []
    for size_index, size in enumerate(GALLERY_SIZES):
        estimates = map(estimate_rate, results[:, size_index].T)
        cells = [
            f"{format_fraction(estimate)} ({format_percent(estimate.rate)})"
            for estimate in estimates
        ]
        rows.append((f"{size:,}", *cells))
    header = ("enrolled", "frontal scans preselected", "accepted", "misidentified")
    print_tables([Table("Large galleries, on simulated faces", header, rows)])
    outcomes = map_in_processes(
        run_impostor_trial, round(IMPOSTOR_TRIAL_COUNT * scale), "Impostors"
    )
    accepted = [outcome for outcome in outcomes if outcome is not None]
    header = ("impostors", "accepted", "95% bound", "budget", "")
    rows = [format_rate_row(f"gallery of {GALLERY_SIZES[-1]:,}", accepted, Budget().target_fpir)]
    print_tables([Table("False accepts, on simulated faces", header, rows)])


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
