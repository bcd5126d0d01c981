"""Temporal averaging of face surfaces, to reduce a stereo camera's frame-to-frame noise."""

from dataclasses import replace

import numpy as np

from rangegate.matcher.detection.face import Face
from rangegate.matcher.detection.model_fitting import compute_anchors, fit_shape_model
from rangegate.matcher.geometry.block_statistics import pool_by_block
from rangegate.matcher.geometry.cylindrical_map import AXIS_Z_MM, BLOCK_COUNT
from rangegate.matcher.geometry.icp import compute_radial_residuals
from rangegate.matcher.geometry.transforms import transform_points
from rangegate.matcher.model import MorphableModel

# Weight decay per frame. A change of expression or subject settles in about a dozen frames.
_DECAY_FACTOR = 0.88


class SurfaceAverage:
    """An exponential moving average of block heights, over frames from one viewpoint."""

    def __init__(self, shape_model: MorphableModel) -> None:
        self._shape_model = shape_model
        self._weighted_sums, self._total_weights = np.zeros((2, BLOCK_COUNT), np.float32)

    def add_frame(self, face: Face) -> Face:
        """Add `face` to the average, and return it with its points moved onto the average.

        The fit RMSE is recomputed, so errors common to all frames still lower the quality.
        """
        is_first_frame, shape_model = not self._total_weights.any(), self._shape_model
        _, height, weight = compute_radial_residuals(
            face.points, shape_model.tangent_planes, np.eye(4)
        )
        block_heights, block_weights = pool_by_block(
            face.block_indices, height, weight / np.float32(face.effective_noise_mm**2)
        )
        self._weighted_sums = _DECAY_FACTOR * self._weighted_sums + block_heights * block_weights
        self._total_weights = _DECAY_FACTOR * self._total_weights + block_weights
        if is_first_frame:
            return face
        shift = np.where(
            block_weights > 0,
            self._weighted_sums / np.maximum(self._total_weights, 1e-9) - block_heights,
            0,
        )
        x, _, z = face.points
        radial_directions = np.stack([x, 0 * x, z - AXIS_Z_MM]) / np.hypot(x, z - AXIS_Z_MM)
        points = face.points + radial_directions * shift[face.block_indices]
        precision = np.full(len(x), face.point_precision, np.float32)
        fit = fit_shape_model(points, precision, np.eye(4), shape_model)
        if not (np.isfinite(fit.pose).all() and fit.fit_rmse_mm < face.fit_rmse_mm):
            return face
        return replace(
            face,
            camera_to_face=fit.pose @ face.camera_to_face,
            points=transform_points(fit.pose, points),
            block_indices=fit.block_indices,
            shape_coefficients=fit.shape_coefficients,
            landmarks=compute_anchors(fit.shape_coefficients, shape_model),
            fit_rmse_mm=fit.fit_rmse_mm,
        )
