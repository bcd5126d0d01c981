"""Register a probe to a template with ICP, and compute the residuals between them."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from rangegate.matcher.arrays import DoubleArray, FloatArray, IndexArray
from rangegate.matcher.detection.face import Face
from rangegate.matcher.geometry.block_statistics import pool_by_block
from rangegate.matcher.geometry.cylindrical_map import BLOCK_COUNT, CELL_COUNT, CELL_TO_BLOCK
from rangegate.matcher.geometry.icp import align_points, compute_radial_residuals
from rangegate.matcher.geometry.transforms import solve_procrustes
from rangegate.matcher.jit import jit_kernel
from rangegate.matcher.templates.template import Template

ICP_ITERATIONS = 5  # few suffice, because the anchors give a close initial pose
MAX_CORRESPONDENCE_DISTANCE_MM = 6.0  # also the cap on each point's distance in the RMS

_GLOBAL_POINT_COUNT = 400  # control points on the whole face
_LOCAL_POINT_COUNT = 300  # control points on the brow, eyes and nose


class Alignment(NamedTuple):
    pose: DoubleArray  # from the probe's face frame to the template's
    rms_mm: float
    coverage: float


class BlockResiduals(NamedTuple):
    """The radial residual of the probe from the template, per block."""

    height: FloatArray
    precision: FloatArray  # combines the noise of both; zero where either has no surface


class ControlPoints:
    """The ICP control points of a probe, for the global and the local alignment."""

    def __init__(self, face: Face) -> None:
        self._face = face

    @cached_property
    def global_points(self) -> FloatArray:
        return _subsample_points(self._face.points, _GLOBAL_POINT_COUNT)

    @cached_property
    def local_points(self) -> FloatArray:
        x, y, _ = self._face.points
        nose, *eyes = self._face.landmarks.T
        right_x, left_x, eye_y = eyes[0][0], eyes[3][0], (eyes[1][1] + eyes[2][1]) / 2
        eye_band_mask = (x > right_x - 15) & (x < left_x + 15) & (y > eye_y - 42) & (y < eye_y + 8)
        nose_ridge_mask = (np.abs(x - nose[0]) < 15) & (y >= eye_y) & (y < nose[1] + 4)
        return _subsample_points(
            self._face.points.compress(eye_band_mask | nose_ridge_mask, 1), _LOCAL_POINT_COUNT
        )


def estimate_coarse_pose(face: Face, template: Template) -> DoubleArray:
    """Return the rigid transform that maps the anchors of `face` to those of `template`."""
    return solve_procrustes(face.landmarks, template.landmarks)


def refine_pose_icp(points: FloatArray, template: Template, initial_pose: DoubleArray) -> Alignment:
    """Register the control `points` to `template` with hybrid ICP, from `initial_pose`."""
    pose = initial_pose.copy()
    rms_mm, coverage = align_points(
        points,
        template.tangent_planes,
        pose,
        ICP_ITERATIONS,
        MAX_CORRESPONDENCE_DISTANCE_MM,
        hybrid=True,
    )
    return Alignment(pose, rms_mm, coverage)


def compute_block_residuals(face: Face, template: Template, pose: DoubleArray) -> BlockResiduals:
    """Return the residuals of `face` from `template` under `pose`, pooled by block."""
    cells, residuals, weights = compute_radial_residuals(face.points, template.tangent_planes, pose)
    height, precision = _pool_residuals(
        cells,
        residuals,
        weights,
        face.block_indices,
        face.point_precision,
        template.block_precision,
    )
    return BlockResiduals(height, precision)


@jit_kernel
def _pool_residuals(
    cells: IndexArray,
    height: FloatArray,
    weight: FloatArray,
    block_indices: IndexArray,
    point_precision: float,
    template_precision: FloatArray,
) -> tuple[FloatArray, FloatArray]:
    """Return each block's mean residual, clipped to 12 mm, and its combined precision."""
    cell_precision, overlap_weight = np.empty_like(weight), np.empty_like(weight)
    for i in range(len(cells)):
        cell_precision[i] = template_precision[CELL_TO_BLOCK[min(cells[i], CELL_COUNT - 1)]]
        overlap_weight[i] = weight[i] * (cell_precision[i] > 0)
    means, precision = pool_by_block(block_indices, height, overlap_weight)
    reference, _ = pool_by_block(block_indices, cell_precision, weight)
    for block in range(BLOCK_COUNT):
        means[block] = min(max(means[block], -12), 12)
        probe = precision[block] * point_precision
        precision[block] = probe * reference[block] / (probe + reference[block]) if probe > 0 else 0
    return means, precision


def _subsample_points(points: FloatArray, count: int) -> FloatArray:
    """Select `count` evenly spread `points`.

    Golden-ratio jitter prevents the aliasing of a fixed stride with the scan's rows.
    """
    point_count = points.shape[1]
    if point_count <= count:
        return np.ascontiguousarray(points)
    strata = np.arange(count)
    indices = (strata + strata * 0.618034 % 1) * (point_count / count)
    return np.asarray(points.take(indices.astype(int), 1))
