"""Detect faces and estimate their coarse poses from range data alone.

A multilayer perceptron classifies the patch around each protruding point, and regresses the offset
to the nose tip and the head rotation. The best candidates are refined iteratively.
"""

import numpy as np

from rangegate.matcher.arrays import DoubleArray, FloatArray
from rangegate.matcher.detection.range_patches import (
    compute_line_of_sight_frames,
    extract_patches,
    extrapolate_foreheads,
    find_protruding_points,
    is_forehead_cropped,
)
from rangegate.matcher.geometry.transforms import (
    compute_nearest_rotation,
    invert_transform,
    make_transform,
)
from rangegate.matcher.model import RangeDetector
from rangegate.matcher.scan import Scan
from rangegate.matcher.workers import parallel_map

# Layout of the perceptron's outputs, which are in the patch's frame.
LOGIT_INDEX, OFFSET_SLICE, ROTATION_SLICE = 0, slice(1, 4), slice(4, 13)
OUTPUT_COUNT = 13
OFFSET_UNIT_MM = 25.0

_MAX_SEEDS = 1500  # nose tip candidates, nearest first
_BATCH_SIZE = 192  # a furnished room yields enough seeds to occupy two cores
_MAX_REFINED_SEEDS = 24  # the highest-scoring seeds, which move by the regressed offset
_SUPPRESSION_RADIUS_MM = 30.0  # for non-maximum suppression


def compute_activations(
    detector: RangeDetector, patches: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return both hidden layers' activations and the outputs of `detector` for `patches`."""
    hidden1 = np.maximum(patches @ detector.layer1_weights[:-1] + detector.layer1_weights[-1], 0)
    hidden2 = np.maximum(hidden1 @ detector.layer2_weights[:-1] + detector.layer2_weights[-1], 0)
    return hidden1, hidden2, hidden2 @ detector.output_weights[:-1] + detector.output_weights[-1]


def detect_faces(
    scan: Scan, intrinsics: DoubleArray, detector: RangeDetector, cropped: bool = False
) -> list[tuple[float, DoubleArray]]:
    """Return the log-odds and camera-to-face transform of each detection, best first.

    With `cropped`, search for faces truncated at the brows, which the training data lacks.
    """

    def evaluate_batch(batch: tuple[FloatArray, FloatArray]) -> FloatArray:
        patches = extract_patches(scan.points, intrinsics, *batch)
        if cropped:
            patches = extrapolate_foreheads(patches)
        return compute_activations(detector, patches)[-1]

    noses = find_protruding_points(scan.points, scan.valid, intrinsics)
    if cropped:
        noses = noses[is_forehead_cropped(scan.points, intrinsics, noses)]
    noses = noses[np.argsort(noses[:, 2])[:_MAX_SEEDS]]
    for min_logit in (-5.0, -4.0, -3.0):
        frames = compute_line_of_sight_frames(noses)
        batches = [
            slice(start, start + _BATCH_SIZE) for start in range(0, len(noses) or 1, _BATCH_SIZE)
        ]
        outputs = np.concatenate(
            parallel_map(evaluate_batch, [(noses[rows], frames[rows]) for rows in batches])
        )
        top_indices = np.argsort(-outputs[:, LOGIT_INDEX])[:_MAX_REFINED_SEEDS]
        top_indices = top_indices[outputs[top_indices, LOGIT_INDEX] > min_logit]
        outputs, frames = outputs[top_indices], frames[top_indices]
        noses = (
            noses[top_indices] + (frames @ outputs[:, OFFSET_SLICE, None])[..., 0] * OFFSET_UNIT_MM
        )
    rotations = frames @ outputs[:, ROTATION_SLICE].reshape(-1, 3, 3)

    detections = []
    unsuppressed = np.ones(len(noses), bool)
    while unsuppressed.any():
        best_index = unsuppressed.argmax()
        distance = np.linalg.norm(noses - noses[best_index], axis=1)
        cluster_mask = unsuppressed & (distance < _SUPPRESSION_RADIUS_MM / 2.5)
        rotation = compute_nearest_rotation(rotations[cluster_mask].sum(0))
        pose = invert_transform(make_transform(rotation, noses[cluster_mask].mean(0)))
        detections.append((float(outputs[best_index, LOGIT_INDEX]), pose))
        unsuppressed &= distance > _SUPPRESSION_RADIUS_MM
    return detections
