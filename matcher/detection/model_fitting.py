"""Register points to the face frame by fitting pose and shape jointly.

Rigid ICP against a mean face converges to a different pose for each view of one subject. Fitting
the shape too removes that bias, and identifies outlier blocks such as hair or a hand.
"""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from rangegate.matcher.arrays import BoolArray, DoubleArray, FloatArray, IndexArray
from rangegate.matcher.geometry.block_statistics import (
    build_normal_equations,
    pool_by_block,
    solve_posterior,
)
from rangegate.matcher.geometry.cylindrical_map import (
    BLOCK_COUNT,
    BLOCK_GRID_SHAPE,
    CELL_COUNT,
    CELL_TO_BLOCK,
)
from rangegate.matcher.geometry.icp import compute_radial_residuals
from rangegate.matcher.geometry.transforms import apply_twist
from rangegate.matcher.jit import jit_kernel
from rangegate.matcher.model import MorphableModel

FOREHEAD_BLOCK_ROWS = 8  # counted from the top of the map
# Scale of the six rigid coefficients: three rotations in radians, three translations in mm.
TWIST_UNITS = np.array([0.1, 0.1, 0.1, 8.0, 8.0, 8.0])

_MAX_MEAN_FACE_DISTANCE_MM = 28.0  # upper bound for skin


class ModelFit(NamedTuple):
    pose: DoubleArray  # from the points' frame to the face frame
    shape_coefficients: FloatArray
    block_indices: IndexArray  # of each point
    inlier_mask: BoolArray  # of each point
    fit_rmse_mm: float  # RMS residual of the inlier blocks


def fit_shape_model(
    points: FloatArray,
    precision: FloatArray,
    initial_pose: DoubleArray,
    shape_model: MorphableModel,
) -> ModelFit:
    """Fit the pose and the coefficients of `shape_model` to 3 x n `points`.

    `precision` is the inverse noise variance of each point. `initial_pose` is not modified.
    """
    solver = _IrlsSolver(points, precision, initial_pose.copy(), shape_model.tangent_planes)
    # The outlier tolerance decreases per iteration, because the initial shape is only the mean.
    for tolerance_mm in (6.0, 3.0, 1.5):
        solver.run_iteration(
            shape_model.coarse_modes, shape_model.coarse_residual_variance, tolerance_mm
        )
    solver.allowed_block_mask = _mask_out_hair(solver.residuals, solver.noise_variance)
    for tolerance_mm in (2.5, 0.8):
        solver.run_iteration(shape_model.modes, shape_model.residual_variance, tolerance_mm)
    rmse_mm = (
        float(np.sqrt(np.mean(solver.residuals[solver.inlier_block_mask] ** 2)))
        if solver.inlier_block_mask.any()
        else np.inf
    )
    return ModelFit(
        pose=solver.pose,
        shape_coefficients=solver.shape_coefficients,
        block_indices=solver.block_indices,
        inlier_mask=solver.inlier_block_mask[solver.block_indices] & solver.near_point_mask,
        fit_rmse_mm=rmse_mm,
    )


class _IrlsSolver:
    """Iteratively reweighted least squares for the pose and the shape coefficients."""

    def __init__(
        self,
        points: FloatArray,
        precision: FloatArray,
        pose: DoubleArray,
        tangent_planes: FloatArray,
    ) -> None:
        self._points, self._precision, self._tangent_planes = points, precision, tangent_planes
        self._shape_heights: FloatArray = np.zeros(BLOCK_COUNT, np.float32)
        self.pose = pose
        self.allowed_block_mask = np.ones(BLOCK_COUNT, bool)

    def run_iteration(self, modes: FloatArray, variance: FloatArray, tolerance_mm: float) -> None:
        cells, point_heights, weights = compute_radial_residuals(
            self._points, self._tangent_planes, self.pose
        )
        max_distance_mm = 9 + 3 * tolerance_mm
        self.block_indices, self.near_point_mask, heights, block_precision = _pool_inliers(
            cells, point_heights, weights, self._precision, self._shape_heights, max_distance_mm
        )
        self.noise_variance = 1 / np.maximum(block_precision, 1e-6)
        block_precision *= self.allowed_block_mask

        total_variance = tolerance_mm**2 + variance + self.noise_variance
        tukey_weights = (
            np.maximum(1 - (heights - self._shape_heights) ** 2 / (12 * total_variance), 0) ** 2
        )
        equations = build_normal_equations(
            modes, heights, tukey_weights * block_precision / (1 + block_precision * variance)
        )
        [self.shape_coefficients], _ = solve_posterior(
            equations, np.eye(modes.shape[1], dtype=np.float32)[None]
        )
        apply_twist(self.pose, -self.shape_coefficients[:6] * TWIST_UNITS)
        fitted_heights = modes @ self.shape_coefficients
        self.residuals = heights - fitted_heights
        self.inlier_block_mask = (block_precision > 0) & (self.residuals**2 < 6 * total_variance)
        self._shape_heights = fitted_heights - modes[:, :6] @ self.shape_coefficients[:6]


@jit_kernel
def _pool_inliers(
    cells: IndexArray,
    heights: FloatArray,
    weight: FloatArray,
    precision: FloatArray,
    shape_heights: FloatArray,
    max_distance_mm: float,
) -> tuple[IndexArray, BoolArray, FloatArray, FloatArray]:
    """Pool by block the points within `max_distance_mm` of `shape_heights`.

    Return each point's block and inlier flag, and each block's mean height and precision. `weight`
    is modified in place.
    """
    blocks, near_mask = np.empty_like(cells), np.empty(len(cells), np.bool_)
    for i in range(len(cells)):
        blocks[i] = block = CELL_TO_BLOCK[min(cells[i], CELL_COUNT - 1)]
        is_skin = (
            abs(heights[i]) < _MAX_MEAN_FACE_DISTANCE_MM
            and abs(heights[i] - shape_heights[block]) < max_distance_mm
        )
        near_mask[i] = weight[i] > 0 and is_skin
        weight[i] *= precision[i] * near_mask[i]
    means, totals = pool_by_block(blocks, heights, weight)
    return blocks, near_mask, means, totals


def _mask_out_hair(residuals: FloatArray, noise_variance: FloatArray) -> BoolArray:
    """Return a block mask that is False on hair, which gives positive forehead `residuals`.

    Hair is thin at the hairline, so the excluded area is dilated and extended upward.
    """
    raised_mask = (residuals > 1.8 + 1.5 * np.sqrt(noise_variance)).reshape(BLOCK_GRID_SHAPE)
    raised_mask[FOREHEAD_BLOCK_ROWS:] = False
    hair_mask = ndimage.maximum_filter(raised_mask, 3)
    return ~np.logical_or.accumulate(hair_mask[::-1])[::-1].ravel()


def compute_anchors(coefficients: FloatArray, shape_model: MorphableModel) -> FloatArray:
    """Regress the 3 x 5 anchors in the face frame, even occluded ones, from `coefficients`."""
    regressor = shape_model.anchor_regressor
    return (regressor[:, :-1] @ coefficients + regressor[:, -1]).reshape(3, 5)
