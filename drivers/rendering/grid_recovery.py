"""Recovers a sensor's pixel grid from unorganized points in its camera frame."""

from typing import TYPE_CHECKING

import numpy as np

from rangegate.drivers.limits import MAX_PIXELS
from rangegate.matcher.arrays import BoolArray, FloatArray, IndexArray, PixelArray
from rangegate.matcher.scan import Scan

if TYPE_CHECKING:
    from scipy.spatial import cKDTree

_SAMPLE_COUNT = 4000
_MAX_CLUSTERED_FRACTION = 0.03
_JITTER = 1e-7  # in mm or radians, far below what any sensor resolves


def is_pinhole_grid(points: FloatArray, valid: BoolArray) -> bool:
    """Check whether `points` fit a pinhole camera at the origin, allowing for lens distortion."""
    step = max(1, int(valid.sum()) // _SAMPLE_COUNT)
    samples, pixels = points[valid][::step].astype(np.float64), np.argwhere(valid)[::step]
    if len(samples) < 3 or (samples[:, 2] <= 0).any():
        return False
    for axis, pixel in (0, pixels[:, 1]), (1, pixels[:, 0]):
        slopes = np.column_stack([samples[:, axis] / samples[:, 2], np.ones(len(samples))])
        residuals = slopes @ np.linalg.lstsq(slopes, pixel)[0] - pixel
        if residuals.std() > max(1.0, 0.006 * max(valid.shape)):
            return False
    return True


def build_kd_tree(points: FloatArray) -> cKDTree:
    """Build a k-d tree of `points`, jittered because duplicates make queries quadratic."""
    from scipy.spatial import cKDTree  # slow to import, and not needed for range images

    jitter = np.random.default_rng(0).uniform(0, _JITTER, points.shape)
    return cKDTree(points + jitter, balanced_tree=False, compact_nodes=False)


def estimate_ray_pitch(points: FloatArray) -> float | None:
    """Return the angle between adjacent rays, or None unless `points` are a single view.

    A sensor's rays from the origin are evenly spaced. A 3D model's points cluster in projection
    where its surface is oblique or self-occluding.
    """
    slopes = points[:, :2] / points[:, 2:]
    tree = build_kd_tree(slopes)
    neighbor_distances = tree.query(tree.data[:: max(1, len(slopes) // _SAMPLE_COUNT)], 2)[0][:, 1]
    pitch = float(np.median(neighbor_distances))
    is_uniform = (
        pitch > _JITTER and np.mean(neighbor_distances < 0.6 * pitch) < _MAX_CLUSTERED_FRACTION
    )
    return pitch if is_uniform else None


def recover_pixel_grid(points: FloatArray, colors: PixelArray | None, pitch: float) -> Scan | None:
    """Reconstruct the original scan from `points`, if their rays form a grid of spacing `pitch`."""
    columns, rows = (_assign_grid_indices(points[:, axis] / points[:, 2], pitch) for axis in (0, 1))
    if columns is None or rows is None:
        return None
    grid_shape = int(rows.max()) + 1, int(columns.max()) + 1
    if grid_shape[0] * grid_shape[1] > MAX_PIXELS:
        return None
    grid, color_image = np.zeros((*grid_shape, 3), np.float32), np.zeros((*grid_shape, 3), np.uint8)
    grid[rows, columns] = points
    if colors is not None:
        color_image[rows, columns] = colors
    return Scan.from_points(grid, color=None if colors is None else color_image)


def _assign_grid_indices(slopes: FloatArray, pitch: float) -> IndexArray | None:
    """Return the row or column index of each of `slopes`, or None if they form no grid."""
    sorted_slopes = np.sort(slopes)
    breaks = np.flatnonzero(np.diff(sorted_slopes) > 0.3 * pitch)
    cluster_minima, cluster_maxima = (
        sorted_slopes[np.append(0, breaks + 1)],
        sorted_slopes[np.append(breaks, -1)],
    )
    if len(breaks) == 0 or (cluster_maxima - cluster_minima).max() > 0.7 * pitch:
        return None
    steps = np.diff(cluster_minima + cluster_maxima)
    grid_indices = np.append(0, np.cumsum(np.rint(steps / np.median(steps))))
    if grid_indices[-1] > MAX_PIXELS:
        return None
    return np.asarray(grid_indices[np.searchsorted(cluster_minima, slopes, "right") - 1], np.int32)
