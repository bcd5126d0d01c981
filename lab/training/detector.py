"""Train the range detector's perceptron with Adam, and the face classifier on its detections.

The detector's loss is partly masked (a shoulder patch has no pose), which scikit-learn cannot
express. PyTorch or JAX could, but would be the project's largest dependency for thirty lines.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import pairwise

import numpy as np
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from rangegate.common.process_pool import map_in_processes
from rangegate.lab.simulator.population import Population
from rangegate.lab.training.scenes import Scene, generate_scenes
from rangegate.matcher.arrays import DoubleArray, FloatArray
from rangegate.matcher.detection.face_locator import compute_face_classifier_features, fit_face
from rangegate.matcher.detection.range_detector import (
    LOGIT_INDEX,
    OFFSET_SLICE,
    OFFSET_UNIT_MM,
    OUTPUT_COUNT,
    ROTATION_SLICE,
    compute_activations,
    detect_faces,
)
from rangegate.matcher.detection.range_patches import (
    PATCH_SIZE,
    compute_line_of_sight_frames,
    extract_patches,
    find_protruding_points,
)
from rangegate.matcher.geometry.transforms import invert_transform
from rangegate.matcher.model import FaceClassifier, Model, RangeDetector

_LAYER_SIZES = (PATCH_SIZE * PATCH_SIZE, 256, 160, OUTPUT_COUNT)
_BATCH_SIZE = 512  # patches per step
_PEAK_LEARNING_RATE = 2e-3

# Patches, target outputs, and the weight of each output in the loss.
Batch = tuple[FloatArray, FloatArray, FloatArray]

_SEED_PATCH_COUNT = 20  # per scene, at the detector's seed points
_POSITIVE_PATCH_COUNT = 12  # per scene, scattered around the true nose tip
_HARD_NEGATIVE_COUNT = 5  # around each false detection of the first round

# The sign change of each output when a patch is flipped horizontally.
_MIRROR_SIGNS = np.array([1, -1, 1, 1, 1, -1, -1, -1, 1, 1, -1, 1, 1], np.float32)

# Fits with a mean anchor error between these limits are ambiguous and are excluded.
_MAX_POSITIVE_ERROR_MM, _MIN_NEGATIVE_ERROR_MM = 12.0, 18.0


def initialize_detector(rng: np.random.Generator) -> RangeDetector:
    shapes = ((fan_in + 1, fan_out) for fan_in, fan_out in pairwise(_LAYER_SIZES))
    return RangeDetector(
        *(rng.standard_normal(shape, np.float32) / shape[0] ** 0.5 for shape in shapes)
    )


def train_adam(
    detector: RangeDetector, sample_batch: Callable[[int], Batch], step_count: int
) -> None:
    """Update `detector` in place for `step_count` steps, on batches from `sample_batch`."""
    layers = (detector.output_weights, detector.layer2_weights, detector.layer1_weights)
    first_moments, second_moments = ([np.zeros_like(layer) for layer in layers] for _ in range(2))
    for step in range(1, step_count + 1):
        learning_rate = _PEAK_LEARNING_RATE * min(step / 200, 1) * (1 - step / step_count)
        gradients = list(_backpropagate(detector, *sample_batch(_BATCH_SIZE)))
        for layer, gradient, first_moment, second_moment in zip(
            layers, gradients, first_moments, second_moments, strict=True
        ):
            # The constant keeps a dead unit's moments from becoming denormal, which is slow.
            gradient += 2e-5 * layer + 1e-9
            first_moment += 0.1 * (gradient - first_moment)
            second_moment += 0.01 * (gradient * gradient - second_moment)
            layer -= learning_rate * first_moment / (np.sqrt(second_moment) + 1e-6)


def _backpropagate(
    detector: RangeDetector, patches: FloatArray, targets: FloatArray, loss_weights: FloatArray
) -> Iterator[FloatArray]:
    """Yield the gradient of each layer, last layer first.

    The loss is cross-entropy on the logit and the Huber loss on the other outputs.
    """
    hidden1, hidden2, outputs = compute_activations(detector, patches)
    error = np.clip((outputs - targets) * 5, -1, 1)
    error[:, LOGIT_INDEX] = (
        expit(np.clip(outputs[:, LOGIT_INDEX], -20, 20)) - targets[:, LOGIT_INDEX]
    )
    error *= loss_weights / len(patches)
    for inputs, layer in (
        (hidden2, detector.output_weights),
        (hidden1, detector.layer2_weights),
        (patches, None),
    ):
        yield np.vstack([inputs.T @ error, error.sum(0)])
        if layer is not None:
            error = error @ layer[:-1].T * (inputs > 0)


def train_detector(population: Population, subject_count: int) -> RangeDetector:
    """Train on `subject_count` subjects in two rounds; the second adds hard negatives."""
    rng = population.create_rng(subject_count)
    detector = initialize_detector(rng)
    examples: list[Batch] = []
    for round_size, previous_detector in (
        (subject_count // 4, None),
        (subject_count - subject_count // 4, detector),
    ):
        job = partial(_generate_examples, population, previous_detector, len(examples))
        examples += map_in_processes(job, round_size, "Detector")
        train_adam(
            detector,
            partial(_sample_batch, _concatenate_batches(examples), rng),
            step_count=6 * round_size,
        )
    return detector


def _concatenate_batches(batches: Iterable[Batch]) -> Batch:
    patches, targets, loss_weights = (np.concatenate(part) for part in zip(*batches, strict=True))
    return patches, targets, loss_weights


def _sample_batch(examples: Batch, rng: np.random.Generator, batch_size: int) -> Batch:
    """Sample `batch_size` of `examples`, with every second one flipped horizontally."""
    rows = rng.integers(len(examples[0]), size=batch_size)
    patches, targets, loss_weights = (part[rows] for part in examples)
    images = patches.astype(np.float32).reshape(-1, PATCH_SIZE, PATCH_SIZE)
    images[::2], targets[::2] = images[::2, :, ::-1], targets[::2] * _MIRROR_SIGNS
    return images.reshape(batch_size, -1), targets, loss_weights


def _generate_examples(
    population: Population, previous_detector: RangeDetector | None, first_id: int, index: int
) -> Batch:
    person, rng = population.sample_person(first_id + index)
    return _concatenate_batches(
        _extract_labeled_patches(scene, previous_detector, rng)
        for scene in generate_scenes(person, rng)
    )


def _extract_labeled_patches(
    scene: Scene, previous_detector: RangeDetector | None, rng: np.random.Generator
) -> Batch:
    scan, intrinsics, (nose, *_), rotation = scene
    seeds = find_protruding_points(scan.points, scan.valid, intrinsics)
    # Sample mostly near the head, where ears, chin and hair cause false detections.
    distance = np.linalg.norm(seeds - nose, axis=1)
    positions = [
        seeds[np.argsort(rng.exponential(size=len(seeds)) * (distance + 20))[:_SEED_PATCH_COUNT]]
    ]
    if len(seeds) and distance.min() < 50:
        positions.append(rng.normal(nose, rng.uniform(2, 14, (_POSITIVE_PATCH_COUNT, 1))))
    detections = detect_faces(scan, intrinsics, previous_detector) if previous_detector else []
    for _, pose in detections[:3]:
        detected_nose = invert_transform(pose)[:3, 3]
        if np.linalg.norm(detected_nose - nose) > 12:
            positions.append(rng.normal(detected_nose, 6, (_HARD_NEGATIVE_COUNT, 3)))
    centers = np.concatenate(positions, dtype=np.float32)
    frames = compute_line_of_sight_frames(centers)

    distance = np.linalg.norm(centers - nose, axis=1)
    targets, loss_weights = (np.zeros((len(centers), OUTPUT_COUNT), np.float32) for _ in range(2))
    targets[:, LOGIT_INDEX] = distance < 40
    loss_weights[:, LOGIT_INDEX] = np.abs(distance - 40) > 8
    targets[:, OFFSET_SLICE] = ((nose - centers)[:, None] @ frames)[:, 0] / OFFSET_UNIT_MM
    targets[:, ROTATION_SLICE] = (frames.transpose(0, 2, 1) @ rotation).reshape(-1, 9)
    loss_weights[:, OFFSET_SLICE] = 0.25 * (distance < 70)[:, None]
    loss_weights[:, ROTATION_SLICE] = 0.25 * (distance < 40)[:, None]
    patches = extract_patches(scan.points, intrinsics, centers, frames)
    return patches.astype(np.float16), targets, loss_weights


def train_face_classifier(
    population: Population, subject_count: int, model: Model
) -> FaceClassifier:
    """Train a logistic regression that separates true from false detections of `model`."""

    def label_detections(index: int) -> list[tuple[DoubleArray, bool]]:
        labeled = []
        for scan, intrinsics, anchors, _ in generate_scenes(*population.sample_person(index)):
            for log_odds, pose in detect_faces(scan, intrinsics, model.detector)[:4]:
                if face := fit_face(scan, intrinsics, pose, model.shape_model):
                    fitted_anchors = list(face.anchors_in_camera_frame.values())
                    error = np.linalg.norm(fitted_anchors - anchors, axis=1).mean()
                    if not _MAX_POSITIVE_ERROR_MM < error < _MIN_NEGATIVE_ERROR_MM:
                        features = compute_face_classifier_features(face, log_odds)
                        labeled.append((features, bool(error < _MIN_NEGATIVE_ERROR_MM)))
        return labeled

    results = map_in_processes(label_detections, subject_count, "Face classifier")
    examples = [example for subject_examples in results for example in subject_examples]
    classifier = LogisticRegression(
        fit_intercept=False, solver="newton-cholesky", class_weight="balanced"
    )
    feature_rows, labels = zip(*examples, strict=True)
    return FaceClassifier(classifier.fit(feature_rows, labels).coef_[0])
