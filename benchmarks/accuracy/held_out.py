"""Trains without GNM, and checks each stage's impostor tail on heads from GNM.

The shipped detector and occlusion classifier are reused, since they affect no score.
"""

import math
import shutil
from collections import defaultdict
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.accuracy.false_accepts import (
    FIRST_IMPOSTOR_INDEX,
    format_rate_row,
    load_head_models,
)
from rangegate.cli.evaluation import print_tables
from rangegate.common.process_pool import map_in_processes
from rangegate.lab.simulator.population import Population, SimulatedSite, simulate_probe
from rangegate.lab.training.pipeline import train_recognition_components
from rangegate.matcher.comparators.capture_conditions import PoseBin
from rangegate.matcher.model import DEFAULT_MODEL, Model
from rangegate.matcher.recognizer import Recognizer
from rangegate.matcher.scoring.cascade import run_cascade
from rangegate.matcher.scoring.thresholds import LOG_SAFETY_FACTOR, Budget
from rangegate.reporting.evaluation.memory_gallery import build_gallery
from rangegate.reporting.evaluation.tables import Table

SEED = 2027
SENSORS = ("vivid", "tof", "stereo")
TRAINING_SCALE = 0.25
IMPOSTORS_PER_SENSOR = 2600
ENROLLED_COUNT = 100
GALLERY_SIZE = 30  # drawn anew for each impostor; the appearance cohort is then everyone
# Each stage's score is counted at this FPIR, which gives enough matches to bound its rate.
CHECKED_FPIR = 1e-2


def run_impostor_trial(recognizer, site, index):
    """Return whether one impostor is accepted, and whether they match at each stage and pose."""
    person, rng = site.sample_probe_subject(FIRST_IMPOSTOR_INDEX + index)
    while not (probe := simulate_probe(person, site.sensor, rng, recognizer.model, color=True)):
        pass
    subject_ids = rng.permutation(list(site.enrollments))[:GALLERY_SIZE].tolist()
    gallery = build_gallery(
        (subject_id, site.enrollments[subject_id]) for subject_id in subject_ids
    )
    table = recognizer.create_score_table(probe.face, gallery)
    thresholds = Budget(thorough=True).compute_thresholds(GALLERY_SIZE, is_verification=False)
    traces = []
    run_cascade(table, thresholds._replace(accept_threshold=math.inf), trace=traces.append)
    pose = "frontal" if PoseBin.from_face(probe.face) is PoseBin.FACING else "off-axis"
    min_log_odds = math.log(GALLERY_SIZE / CHECKED_FPIR)
    matches = {
        f"{stage}, {pose}": result.best_score.fused_log_odds >= min_log_odds
        for stage, result in traces
    }
    return run_cascade(table, thresholds).subject_id is not None, matches


def run_impostor_trials(head_model, recognizer):
    results = []
    for sensor in SENSORS:
        population = Population([head_model], SEED, f"held out {sensor}")
        site = SimulatedSite.enroll_population(population, sensor, ENROLLED_COUNT, recognizer)
        run_trial = partial(run_impostor_trial, recognizer, site)
        results += map_in_processes(run_trial, IMPOSTORS_PER_SENSOR, sensor)
    return results


def main():
    *training_models, held_out_model = load_head_models()
    if not training_models:
        print("RANGEGATE_DATA is not set, so there is no head model to hold out.")
        return
    with TemporaryDirectory() as temporary:
        directory = Path(shutil.copytree(DEFAULT_MODEL.directory, temporary, dirs_exist_ok=True))
        train_recognition_components(directory, training_models, SEED, TRAINING_SCALE)
        results = run_impostor_trials(held_out_model, Recognizer(Model(directory)))
    matches_by_stage = defaultdict(list)
    for _, matches in results:
        for name, is_match in matches.items():
            matches_by_stage[name].append(is_match)
    stage_limit = CHECKED_FPIR * math.exp(LOG_SAFETY_FACTOR)
    rows = [
        format_rate_row("accepted", [accepted for accepted, _ in results], Budget().target_fpir),
        *(format_rate_row(*item, stage_limit) for item in sorted(matches_by_stage.items())),
    ]
    header = ("impostors", "count", "95% bound", "limit", "")
    print_tables([Table("Impostors from GNM, on simulated faces", header, rows)])
