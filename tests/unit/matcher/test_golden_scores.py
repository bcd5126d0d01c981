"""Scores change only together with SCORING_VERSION, on which sites' calibrations depend.

After an intended change, increment that version and run this file with RANGEGATE_WRITE_GOLDEN=1.
"""

import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from rangegate.matcher.model import DEFAULT_MODEL, Model
from rangegate.matcher.recognizer import SCORING_VERSION, Recognizer
from rangegate.matcher.scoring.cascade import run_cascade
from rangegate.matcher.scoring.thresholds import Budget
from rangegate.matcher.search.gallery import Gallery
from tests.support.recognizers import BASELINE_RECOGNIZER, load_embedding_recognizer

GOLDEN_DIRECTORY = Path(__file__).parents[2] / "fixtures/golden_scores"
# Subject id, sensor and pose. Subjects from 10 on are impostors.
PROBES = [
    (0, "vivid", {}),
    (1, "vivid", {"yaw": 45, "expression": "smile"}),
    (2, "stereo", {"yaw": 10}),
    (3, "tof", {"yaw": -30}),
    (10, "vivid", {"yaw": 20}),
    (11, "tof", {}),
]


def get_tolerance(score_name):
    """Return the z tolerance for kernel rounding, which the appearance comparator amplifies."""
    return 0.25 if "appearance fused" in score_name else 0.02


def create_unfiltered_recognizer():
    """The embedding model normally refuses simulated images, which would leave it untested."""
    model = Model(DEFAULT_MODEL.directory)
    discriminant = np.append(
        np.zeros_like(model.embedding_calibration.synthetic_discriminant[:-1]), -1
    )
    model.embedding_calibration = replace(
        model.embedding_calibration, synthetic_discriminant=discriminant, min_norm=0.0
    )
    return Recognizer(model, load_embedding_recognizer().embedding_model)


def compute_scores(recognizer, templates, simulate_capture):
    """Return each probe's rank-1 scores at every stage, and its decision."""
    gallery = Gallery(templates.__getitem__)
    gallery.add_subjects(
        range(len(templates)), [recognizer.build_index_features(template) for template in templates]
    )
    thresholds = Budget(thorough=True).compute_thresholds(len(gallery), is_verification=False)
    scores = {}
    for subject, sensor, pose in PROBES:
        [face] = recognizer.locate_faces(simulate_capture(subject, sensor, **pose).scan)
        stage_traces = []
        unreachable_thresholds = thresholds._replace(accept_threshold=float("inf"))
        run_cascade(
            recognizer.create_score_table(face, gallery),
            unreachable_thresholds,
            trace=stage_traces.append,
        )
        for stage, result in stage_traces:
            z_scores = {"fused": result.best_score.fused_z}
            # An impostor's candidates can be nearly tied, so rounding decides whose shape is first.
            if subject < len(templates):
                z_scores["shape"] = result.best_score.shape_z
            for name, z in z_scores.items():
                scores[f"{subject} {stage} {name}"] = round(max(z, -99.0), 4)
        decision = recognizer.match_face(face, gallery, Budget())
        scores[f"{subject} decision"] = f"{decision.reason} {decision.stage} {decision.subject_id}"
    return scores


@pytest.mark.parametrize("mode", ["shape", "embedding"])
def test_scores_match_golden_file(request, templates, simulate_capture, mode):
    if mode == "embedding":
        request.getfixturevalue("models")
    scores = compute_scores(
        create_unfiltered_recognizer() if mode == "embedding" else BASELINE_RECOGNIZER,
        templates,
        simulate_capture,
    )
    path = GOLDEN_DIRECTORY / f"version-{SCORING_VERSION}-{mode}.json"
    if os.environ.get("RANGEGATE_WRITE_GOLDEN") and not path.exists():
        path.write_text(json.dumps(scores, indent=1) + "\n")
    assert scores == {
        name: pytest.approx(expected, abs=get_tolerance(name))
        for name, expected in json.loads(path.read_text()).items()
    }
