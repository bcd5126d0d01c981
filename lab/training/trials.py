"""Mated and non-mated comparison trials on simulated sites, for the score calibration."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rangegate.common.process_pool import map_in_processes
from rangegate.lab.simulator.population import (
    SITE_SENSORS,
    Population,
    SimulatedSite,
    simulate_probe,
)
from rangegate.matcher.detection.quality import meets_quality_limits
from rangegate.matcher.recognizer import Recognizer
from rangegate.matcher.scoring.score_table import ComparisonScores, ScoreTable, Stage
from rangegate.matcher.search.gallery import Gallery
from rangegate.matcher.search.index_features import compute_unit_shape_vector

# The fraction of subjects enrolled with each sensor.
_SENSOR_FRACTIONS = (("vivid", 0.34), ("tof", 0.44), ("stereo", 0.22))
_PROBES_PER_SUBJECT = 4
# Stratified sampling of impostors by similarity rank: first rank, end rank and sample size. The
# rare high scores come from the top ranks, so those are all compared.
_IMPOSTOR_STRATA = ((0, 3, 3), (3, 9, 2), (9, 30, 2), (30, 90, 1), (90, None, 1))


class Trial(NamedTuple):
    site: str
    probe_subject_id: int
    reference_subject_id: int
    pair_weight: float  # the number of the site's pairs that this trial represents
    scores: ComparisonScores

    @property
    def is_mated(self) -> bool:
        return self.probe_subject_id == self.reference_subject_id


def get_paired_impostor_id(subject_id: int) -> int:
    """Return the impostor that every probe of `subject_id` is compared with.

    These repeated comparisons measure the correlation of scores between views.
    """
    return subject_id ^ 1


def run_trials(
    population: Population, subject_count: int, recognizer: Recognizer
) -> list[list[Trial]]:
    """Return one list of trials for each head model of `population`."""
    trials_by_model = []
    for model_index, head_model in enumerate(population.head_models):
        trials: list[Trial] = []
        for sensor, fraction in _SENSOR_FRACTIONS:
            site_population = replace(
                population, head_models=[head_model], purpose=f"trials {model_index} {sensor}"
            )
            site_size = round(subject_count * fraction / len(population.head_models))
            trials += _run_site_trials(
                SimulatedSite.enroll_population(site_population, sensor, site_size, recognizer),
                recognizer,
            )
        trials_by_model.append(trials)
    return trials_by_model


def _run_site_trials(site: SimulatedSite, recognizer: Recognizer) -> list[Trial]:
    gallery, subject_ids = site.build_gallery(), list(site.enrollments)
    trials = map_in_processes(
        lambda index: _run_subject_trials(site, gallery, subject_ids[index], recognizer),
        len(subject_ids),
        "Trials",
    )
    return [trial for subject_trials in trials for trial in subject_trials]


def _run_subject_trials(
    site: SimulatedSite, gallery: Gallery, subject_id: int, recognizer: Recognizer
) -> list[Trial]:
    person, rng = site.sample_probe_subject(subject_id)
    trials = []
    for probe_index in range(_PROBES_PER_SUBJECT):
        # Some probes come from a different sensor than the enrollment.
        sensor = site.sensor if probe_index or subject_id % 2 else str(rng.choice(SITE_SENSORS))
        probe = simulate_probe(
            person, sensor, rng, recognizer.model, color=True, occlusion_probability=0.07
        )
        if probe is None or not meets_quality_limits(probe.face):
            continue
        scores = recognizer.create_score_table(probe.face, gallery)
        pair_weights = {subject_id: 1.0} | _sample_impostors(scores, subject_id, rng)
        if get_paired_impostor_id(subject_id) in gallery:
            pair_weights.setdefault(get_paired_impostor_id(subject_id), 0.0)
        trials += [
            Trial(
                site=site.population.purpose,
                probe_subject_id=subject_id,
                reference_subject_id=reference_id,
                pair_weight=weight,
                scores=scores.compare_subject(reference_id, Stage.APPEARANCE),
            )
            for reference_id, weight in pair_weights.items()
        ]
    return trials


def _sample_impostors(
    scores: ScoreTable, mate_id: int, rng: np.random.Generator
) -> dict[int, float]:
    """Sample gallery subjects other than `mate_id`, with inverse-probability weights."""
    shape_index = scores.gallery.shape_index
    probe = compute_unit_shape_vector(scores.face.shape_coefficients, scores.model)
    ranked_ids = [
        reference_id
        for reference_id in shape_index.search_top_k(probe, len(shape_index))[0]
        if reference_id != mate_id
    ]
    pair_weights: dict[int, float] = {}
    for start, end, sample_size in _IMPOSTOR_STRATA:
        if stratum := ranked_ids[start:end]:
            sampled_ids = rng.choice(
                stratum, min(sample_size, len(stratum)), replace=False
            ).tolist()
            pair_weights |= dict.fromkeys(sampled_ids, len(stratum) / len(sampled_ids))
    return pair_weights
