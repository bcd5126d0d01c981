"""Train the classifier of covered faces, on simulated scans with and without occluders."""

from dataclasses import replace

import numpy as np
from sklearn.neural_network import MLPClassifier

from rangegate.common.process_pool import map_in_processes
from rangegate.lab.simulator import SENSORS, Capture, Occluder, capture
from rangegate.lab.simulator.capture_parameters import make_rotation_matrix
from rangegate.lab.simulator.population import Population, sample_probe_shot
from rangegate.matcher.arrays import FloatArray, IndexArray
from rangegate.matcher.detection.face import CoveredRegion, Face
from rangegate.matcher.detection.face_locator import (
    estimate_intrinsics,
    fit_face,
    locate_nearest_face,
)
from rangegate.matcher.detection.occlusion import OCCLUSION_CLASSES, compute_occlusion_features
from rangegate.matcher.geometry.transforms import invert_transform, make_transform
from rangegate.matcher.model import Model, OcclusionClassifier

# Each subject is captured once with each of these.
_OCCLUDERS: tuple[tuple[Occluder | None, CoveredRegion | None], ...] = (
    (None, None),
    (None, None),
    ("glasses", None),
    ("cap", None),
    ("fringe", None),
    ("sunglasses", CoveredRegion.EYES),
    ("mask", CoveredRegion.MOUTH),
)
_SENSORS = ("vivid", "stereo", "tof", "tof", "tof")  # the noisiest needs the most examples
_WIDE_OPEN_PROBABILITY = 0.4
_HIDDEN_SIZE = 64
_EPOCH_COUNT = 25
_WEIGHT_DECAY = 0.03


def train_occlusion_classifier(
    population: Population, subject_count: int, model: Model
) -> OcclusionClassifier:
    results = map_in_processes(
        lambda subject_id: _generate_examples(population, subject_id, model),
        subject_count,
        "Occlusion",
    )
    features, labels = zip(*(example for examples in results for example in examples), strict=True)
    return fit_occlusion_classifier(np.array(features), np.array(labels))


def fit_occlusion_classifier(features: FloatArray, labels: IndexArray) -> OcclusionClassifier:
    perceptron = MLPClassifier((_HIDDEN_SIZE,), alpha=_WEIGHT_DECAY, random_state=0)
    for _ in range(_EPOCH_COUNT):
        perceptron.partial_fit(features, labels, classes=range(len(OCCLUSION_CLASSES)))
    layers = zip(perceptron.coefs_, perceptron.intercepts_, strict=True)
    return OcclusionClassifier(*(np.vstack(layer).astype(np.float32) for layer in layers))


def _generate_examples(
    population: Population, subject_id: int, model: Model
) -> list[tuple[FloatArray, int]]:
    """Return the features and the class index of each fit to the scans of one subject."""
    person, rng = population.sample_person(subject_id)
    # Real faces are flatter than the head models allow, and an open mouth can resemble a mask.
    stretch = rng.normal((1.02, 1, 0.93), (0.04, 0.04, 0.09)).astype(np.float32)
    person = replace(person, vertices=person.vertices * stretch)
    if rng.random() < _WIDE_OPEN_PROBABILITY:
        person = replace(
            person, smile_weights={"jawOpen": rng.uniform(0.8, 1.6), "mouthStretch": 0.5}
        )
    examples = []
    for occluder, region in _OCCLUDERS:
        sensor = str(rng.choice(_SENSORS))
        shot = replace(sample_probe_shot(sensor, rng), occluder=occluder)
        result = capture(person, shot, SENSORS[sensor], rng, color=False)
        # At a door, a fit starts from the range detector or from an image's landmarks.
        faces = locate_nearest_face(result.scan, model), _fit_near_truth(result, rng, model)
        label = OCCLUSION_CLASSES.index(region)
        examples += [(compute_occlusion_features(face), label) for face in faces if face]
    return examples


def _fit_near_truth(result: Capture, rng: np.random.Generator, model: Model) -> Face | None:
    """Fit from the true pose, perturbed by about the error of an image detector's landmarks."""
    if (intrinsics := estimate_intrinsics(result.scan)) is None:
        return None
    rotation = result.rotation @ make_rotation_matrix(*rng.normal(0, (5, 7, 2)))
    pose = invert_transform(make_transform(rotation, rng.normal(result.anchors[0], 4)))
    return fit_face(result.scan, intrinsics, pose, model.shape_model)
