"""Checks the false accept targets on simulated impostors that were not used in training."""

import math
import os
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.accuracy.multi_frame import run_multi_frame_attempt, simulate_frames
from rangegate.cli.evaluation import print_tables
from rangegate.common.process_pool import map_in_processes
from rangegate.lab.simulator import SENSORS, capture, load_heads
from rangegate.lab.simulator.population import (
    Population,
    SimulatedSite,
    sample_probe_shot,
    simulate_probe,
)
from rangegate.matcher.comparators.capture_conditions import CaptureConditions
from rangegate.matcher.scan import Channel
from rangegate.matcher.scoring.calibration import calibrate_scores
from rangegate.matcher.scoring.cascade import run_cascade
from rangegate.matcher.scoring.score_table import Stage
from rangegate.matcher.scoring.thresholds import (
    MAX_ATTACK_ACCEPT_RATE,
    MAX_TARGET_RATE,
    STRICT_ATTACK_ACCEPT_RATE,
    Budget,
)
from rangegate.reporting.evaluation.memory_gallery import build_gallery
from rangegate.reporting.evaluation.metrics import estimate_rate
from rangegate.reporting.evaluation.tables import Table, format_fraction
from tests.support.recognizers import BASELINE_RECOGNIZER, load_embedding_recognizer

HEAD_MODEL_FILES = ("ict-facekit/model.npz", "gnm/gnm_head.npz")
SEED = 2029
IMPOSTOR_COUNT = 12_600
LARGE_GALLERY_SIZE = 1800
SITE_GALLERY_SIZE = 100
MEAN_FACE_TRIAL_COUNT = 126
MULTI_FRAME_ATTEMPT_COUNT = 486
FRAMES_PER_ATTEMPT = 16
FIRST_IMPOSTOR_INDEX = 10**6  # person indices from this one are never enrolled
GALLERY_SIZES = (1, 10, SITE_GALLERY_SIZE)
# Verifications are also counted at this FMR, which gives enough matches per stage and condition.
CHECKED_FMR = 1e-3


class AttemptOutcomes(NamedTuple):
    identifications: list[bool]  # accepted or not, for each gallery
    verifications: list[bool]  # accepted or not, for each claimed identity


class ImpostorResult(NamedTuple):
    baseline: AttemptOutcomes
    with_embedding: AttemptOutcomes
    has_embedding: bool  # whether the embedding model classified the image as a photograph
    conditions: CaptureConditions
    stage_matches: dict[Stage, list[bool]]  # per claim: whether it matched at CHECKED_FMR
    shape_support: list[tuple[bool, bool]]


def load_head_models():
    """Return MakeHuman and, if RANGEGATE_DATA is set, ICT-FaceKit and GNM."""
    paths = [None]
    if data_directory := os.environ.get("RANGEGATE_DATA"):
        paths += [Path(data_directory, name) for name in HEAD_MODEL_FILES]
    return [load_heads(path) for path in paths]


def run_impostor_trial(site, site_gallery, large_gallery, index):
    """Identify one impostor scan in each gallery, and verify it against each enrolled subject."""
    person, rng = site.sample_probe_subject(FIRST_IMPOSTOR_INDEX + index)
    # Only scans with a face count, since detection failures would bias the rate downward.
    while not (
        probe := simulate_probe(
            person,
            site.sensor,
            rng,
            BASELINE_RECOGNIZER.model,
            color=True,
            occlusion_probability=0.1,
        )
    ):
        pass
    face = probe.face
    subject_ids = rng.permutation(list(site.enrollments)).tolist()
    small_galleries = [
        build_gallery(
            (subject_id, site.enrollments[subject_id]) for subject_id in subject_ids[:size]
        )
        for size in GALLERY_SIZES[:-1]
    ]
    galleries = (*small_galleries, site_gallery, large_gallery)
    baseline, score_table, stage_matches = run_attempts(
        BASELINE_RECOGNIZER, face, galleries, subject_ids
    )
    # Without an embedding of the probe, the embedding model does not affect the outcome.
    recognizer = load_embedding_recognizer()
    has_embedding = recognizer.get_embedding(face, Channel.COLOR) is not None
    with_embedding = (
        run_attempts(recognizer, face, galleries, subject_ids)[0] if has_embedding else baseline
    )
    return ImpostorResult(
        baseline=baseline,
        with_embedding=with_embedding,
        has_embedding=has_embedding,
        conditions=score_table.get_comparison(score_table.candidate_ids[0]).conditions,
        stage_matches=stage_matches,
        shape_support=check_shape_support(score_table, subject_ids[:2]),
    )


def run_attempts(recognizer, face, galleries, subject_ids):
    """Identify `face` in `galleries`, and verify it as each of `subject_ids` in the site's gallery.

    Return the outcomes, the site gallery's score table, and the matches at each stage.
    """
    tables = [recognizer.create_score_table(face, gallery) for gallery in galleries]
    identifications = []
    for table in tables:
        thresholds = Budget().compute_thresholds(len(table.gallery), is_verification=False)
        identifications.append(run_cascade(table, thresholds).subject_id is not None)
    site_table = tables[GALLERY_SIZES.index(SITE_GALLERY_SIZE)]
    thresholds = Budget(thorough=True).compute_thresholds(
        len(site_table.gallery), is_verification=True
    )
    verifications = []
    stage_matches = {stage: [False] * len(subject_ids) for stage in Stage}
    for index, subject_id in enumerate(subject_ids):
        trace = []
        decision = run_cascade(site_table, thresholds, subject_id, trace=trace.append)
        verifications.append(decision.subject_id is not None)
        for stage, stage_decision in trace:
            log_odds = stage_decision.best_score.fused_log_odds
            stage_matches[stage][index] = log_odds >= -math.log(CHECKED_FMR)
    return AttemptOutcomes(identifications, verifications), site_table, stage_matches


def check_shape_support(score_table, subject_ids):
    """Return (has the strict limit, shape passes) per subject, as for a copy of their image."""
    thresholds = Budget().compute_thresholds(SITE_GALLERY_SIZE, is_verification=True)
    rows = (score_table.compare_subject(subject_id, Stage.LOCAL) for subject_id in subject_ids)
    calibrated = (
        (
            row.conditions.has_strict_attack_limit,
            calibrate_scores(row, Stage.LOCAL, score_table.model),
        )
        for row in rows
    )
    return [
        (is_strict, score.shape_log_odds >= thresholds.get_min_shape_score(is_strict))
        for is_strict, score in calibrated
    ]


def run_mean_face_trial(site, site_gallery, index):
    person, rng = site.sample_probe_subject(FIRST_IMPOSTOR_INDEX + index)
    person = replace(person, vertices=person.head_model.mean)
    shot = replace(
        sample_probe_shot(site.sensor, rng), yaw=0, pitch=0, expression="neutral", hand=False
    )
    [face, *_] = BASELINE_RECOGNIZER.locate_faces(
        capture(person, shot, SENSORS[site.sensor], rng).scan
    )
    return check_shape_support(
        BASELINE_RECOGNIZER.create_score_table(face, site_gallery),
        list(site.enrollments)[index % 2 :: 2],
    )


def run_multi_frame_trial(site, gallery, index):
    """Attempt four frames at each of several poses and expressions, at the highest target rate."""
    person, rng = site.sample_probe_subject(2 * FIRST_IMPOSTOR_INDEX + index)
    scans = (
        scan
        for _ in range(FRAMES_PER_ATTEMPT // 4)
        for scan in simulate_frames(person, site.sensor, rng, 4)
    )
    return run_multi_frame_attempt(scans, gallery, Budget(MAX_TARGET_RATE)) is not None


def format_rate_row(name, outcomes, budget):
    estimate = estimate_rate(np.ravel(outcomes))
    verdict = "holds" if estimate.high <= budget else "NOT SHOWN"
    return name, format_fraction(estimate), f"{estimate.high:.1e}", f"{budget:.0e}", verdict


def iter_attempt_rows(outcomes, large_gallery_size):
    identifications = np.transpose([outcome.identifications for outcome in outcomes])
    for size, accepted in zip((*GALLERY_SIZES, large_gallery_size), identifications, strict=True):
        yield format_rate_row(f"gallery of {size:,}", accepted, Budget().target_fpir)
    verifications = np.concatenate([outcome.verifications for outcome in outcomes])
    yield format_rate_row("claimed identity", verifications, Budget().target_fmr)


def iter_shape_support_rows(name, results):
    for kind, is_strict, budget in (
        ("lenient", False, MAX_ATTACK_ACCEPT_RATE),
        ("strict", True, STRICT_ATTACK_ACCEPT_RATE),
    ):
        yield format_rate_row(
            f"{name}, {kind} limit",
            [passes for has_strict_limit, passes in results if has_strict_limit == is_strict],
            budget,
        )


def build_stage_table(impostors):
    stages, rows = (Stage.GLOBAL, Stage.LOCAL, Stage.APPEARANCE), []
    for quality_level, pose_bin in sorted({result.conditions[:2] for result in impostors}):
        group = [
            result.stage_matches
            for result in impostors
            if result.conditions[:2] == (quality_level, pose_bin)
        ]
        rates = (
            np.concatenate([stage_matches[stage] for stage_matches in group]).mean()
            for stage in stages
        )
        name = f"{quality_level.name}, {pose_bin.name}".lower()
        rows.append((name, str(len(group)), *(f"{rate:.1e}" for rate in rates)))
    title = f"False claims that match at an FMR of {CHECKED_FMR:.0e}, at each stage"
    return Table(title, ("conditions", "impostors", *stages), rows)


def run_site_trials(trial, total_count, site_count, *arguments):
    """Return `trial(*arguments, index)` for one site's fraction of `total_count` trials."""
    trial_count = max(round(total_count / site_count), 1)
    return map_in_processes(partial(trial, *arguments), trial_count, trial.__name__)


def main(scale=1.0):
    populations = [
        (Population([head_model], SEED, f"budget {model_index} {sensor}"), sensor)
        for model_index, head_model in enumerate(load_head_models())
        for sensor in ("vivid", "tof", "stereo")
    ]
    sites = [
        SimulatedSite.enroll_population(
            population, sensor, SITE_GALLERY_SIZE, load_embedding_recognizer()
        )
        for population, sensor in populations
    ]
    size = math.ceil(round(LARGE_GALLERY_SIZE * scale) / len(sites))
    extended_sites = (site.extend_enrollments(size, load_embedding_recognizer()) for site in sites)
    large_gallery = build_gallery(
        enumerate(subject for site in extended_sites for subject in site.enrollments.values())
    )

    impostors, mean_face_results, multi_frame_results = [], [], []
    for site in sites:
        site_gallery, small_gallery = site.build_gallery(), site.build_gallery(10)
        impostors += run_site_trials(
            run_impostor_trial,
            IMPOSTOR_COUNT * scale,
            len(sites),
            site,
            site_gallery,
            large_gallery,
        )
        mean_face_results += run_site_trials(
            run_mean_face_trial, MEAN_FACE_TRIAL_COUNT * scale, len(sites), site, site_gallery
        )
        multi_frame_results += run_site_trials(
            run_multi_frame_trial,
            MULTI_FRAME_ATTEMPT_COUNT * scale,
            len(sites),
            site,
            small_gallery,
        )

    header = ("impostors", "accepted", "95% bound", "budget", "")
    baseline_rows = [
        *iter_attempt_rows([result.baseline for result in impostors], len(large_gallery)),
        format_rate_row(
            f"attempts of {FRAMES_PER_ATTEMPT} frames", multi_frame_results, MAX_TARGET_RATE
        ),
        *iter_shape_support_rows(
            "a copied image", [pair for result in impostors for pair in result.shape_support]
        ),
        *iter_shape_support_rows(
            "on the mean face", [pair for pairs in mean_face_results for pair in pairs]
        ),
    ]
    embedding_rows = list(
        iter_attempt_rows([result.with_embedding for result in impostors], len(large_gallery))
    )
    embedded_fraction = format_fraction(
        estimate_rate([result.has_embedding for result in impostors])
    )
    print_tables(
        [
            Table("False accepts, on simulated faces", header, baseline_rows),
            Table(
                f"With the embedding model ({embedded_fraction} embedded)", header, embedding_rows
            ),
            build_stage_table(impostors),
        ]
    )


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
