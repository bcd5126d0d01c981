"""Classifies a face as covered by sunglasses or a mask, from its range data alone."""

import numpy as np

from rangegate.matcher.arrays import FloatArray
from rangegate.matcher.detection.face import CoveredRegion, Face
from rangegate.matcher.geometry.cylindrical_map import BLOCK_COUNT, BLOCK_GRID_SHAPE
from rangegate.matcher.model import OcclusionClassifier
from rangegate.matcher.parameters import PARAMETERS

# The classifier's outputs, in order.
OCCLUSION_CLASSES = (None, CoveredRegion.EYES, CoveredRegion.MOUTH)

_PATCH_SIZE = 3  # blocks per side
_HEIGHT_SCALE_MM = 10.0


def find_covered_region(face: Face, classifier: OcclusionClassifier) -> CoveredRegion | None:
    """Return the part of `face` that is covered. Clear glasses, hair and caps do not count."""
    features = compute_occlusion_features(face)
    hidden = np.maximum(
        features @ classifier.hidden_weights[:-1] + classifier.hidden_weights[-1], 0
    )
    logits = hidden @ classifier.output_weights[:-1] + classifier.output_weights[-1]
    margins = logits[1:] - logits[0] - PARAMETERS.min_covered_log_odds
    # A mask also hides part of the eye sockets, so the likelier region is named.
    return OCCLUSION_CLASSES[1 + int(logits[1:].argmax())] if margins.max() > 0 else None


def compute_occlusion_features(face: Face) -> FloatArray:
    """Return three coarse maps of `face`, followed by its capture conditions.

    The maps hold the height above the mean face, the measured fraction and the outlier fraction.
    """
    is_measured = np.isfinite(face.block_heights)
    is_outlier = is_measured & (np.bincount(face.block_indices, minlength=BLOCK_COUNT) == 0)
    heights = np.tanh(np.where(is_measured, face.block_heights, 0) / _HEIGHT_SCALE_MM)
    rows, columns = np.array(BLOCK_GRID_SHAPE) // _PATCH_SIZE
    maps = np.array([heights, is_measured, is_outlier], np.float32)
    height_sums, measured_counts, outlier_counts = (
        maps.reshape(3, rows, _PATCH_SIZE, columns, _PATCH_SIZE).sum(4).sum(2).reshape(3, -1)
    )
    divisor = np.maximum(measured_counts, 1)
    conditions = [
        *face.view_direction[:2],
        min(face.quality.noise_mm, 5) / 2,
        min(face.fit_rmse_mm, 5) / 2,
        face.quality.spacing_mm / 3,
    ]
    return np.concatenate(
        [2 * height_sums / divisor, measured_counts > 1, outlier_counts / divisor, conditions],
        dtype=np.float32,
    )
