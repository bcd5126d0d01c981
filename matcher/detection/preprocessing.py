"""Crop the points of one face from a scan, remove spikes and estimate the depth noise."""

from typing import NamedTuple

import numpy as np

from rangegate.matcher.arrays import DoubleArray, FloatArray, IndexArray
from rangegate.matcher.geometry.transforms import invert_transform
from rangegate.matcher.jit import jit_kernel
from rangegate.matcher.scan import Scan

# A sphere in the face frame that contains any face.
_CROP_CENTER = np.array([0.0, -3.0, 60.0, 1.0])
_CROP_RADIUS_MM = 112.0
# Denser scans are subsampled, so that the cost per face is independent of the resolution.
_MIN_SPACING_MM = 1.15
# Span of the Laplacian stencil: wide enough to include a stereo camera's correlated noise.
_NOISE_SPAN_MM = 4.0
# A larger depth step is not noise but background, a flying pixel or an invalid-depth code.
_MAX_NEIGHBOR_STEP_MM = 60.0


class CroppedPoints(NamedTuple):
    points: FloatArray  # 3 x n, in the scan's frame
    pixel_indices: IndexArray  # flat indices in the scan's grid
    laplacian_residuals: FloatArray  # normalized to the noise level; NaN at an edge
    spacing_mm: float


def crop_face_points(scan: Scan, intrinsics: DoubleArray, pose: DoubleArray) -> CroppedPoints:
    """Return the points of `scan` inside the crop sphere of a face at `pose`."""
    center = (invert_transform(pose) @ _CROP_CENTER)[:3]
    pixel_pitch_mm = max(center[2] - 35, _CROP_RADIUS_MM) / np.abs(intrinsics[:2]).min()
    step = int(np.ceil(_MIN_SPACING_MM / pixel_pitch_mm))
    # The projection of a sphere is elongated off the optical axis.
    radius_px = (
        _CROP_RADIUS_MM / pixel_pitch_mm * np.linalg.norm(center) / max(center[2], _CROP_RADIUS_MM)
    )
    center_px = (intrinsics[:2] * center[:2] / max(center[2], _CROP_RADIUS_MM) + intrinsics[2:])[
        ::-1
    ]
    top, left = np.clip(center_px - radius_px, 0, scan.valid.shape).astype(int)
    bottom, right = np.clip(center_px + radius_px, 0, scan.valid.shape).astype(int)
    spacing_mm = float(pixel_pitch_mm * step)
    lag = step * max(1, round(_NOISE_SPAN_MM / spacing_mm))
    window = (top, bottom, left, right)
    points, pixel_indices, laplacian = _gather_points(
        scan.points, window, step, lag, center, spacing_mm
    )
    return CroppedPoints(points, pixel_indices, laplacian, spacing_mm)


def estimate_noise_mm(laplacian: FloatArray) -> float:
    """Estimate the standard deviation of the depth noise from `laplacian` residuals.

    Uses a clipped RMS, because the median can be zero for a coarsely quantized scan.
    """
    magnitudes = np.abs(laplacian[np.isfinite(laplacian)])
    if len(magnitudes) < 50:
        return np.inf
    return float(np.sqrt(np.mean(np.minimum(magnitudes, 2.5 * magnitudes.mean()) ** 2)))


@jit_kernel
def _gather_points(
    grid: FloatArray,
    window: tuple[int, int, int, int],
    step: int,
    lag: int,
    center: DoubleArray,
    spacing_mm: float,
) -> tuple[FloatArray, IndexArray, FloatArray]:
    """Collect every `step`th point of `window` that is in the crop sphere and is not a spike.

    Return the points, their pixel indices and their Laplacians at a distance of `lag` pixels.
    """
    top, bottom, left, right = window
    rows = range(max(top, lag), min(bottom, grid.shape[0] - lag), step)
    columns = range(max(left, lag), min(right, grid.shape[1] - lag), step)
    capacity = len(rows) * len(columns)
    points = np.empty((3, capacity), np.float32)
    pixel_indices, laplacian = np.empty(capacity, np.int32), np.empty(capacity, np.float32)
    count = 0
    for i in rows:
        for j in columns:
            x, y, z = grid[i, j, 0], grid[i, j, 1], grid[i, j, 2]
            squared_distance = (x - center[0]) ** 2 + (y - center[1]) ** 2 + (z - center[2]) ** 2
            if not (z > 0 and squared_distance < _CROP_RADIUS_MM**2):
                continue
            # A spike has a large second difference in all four directions.
            second_difference = np.inf
            for di, dj in ((0, step), (step, 0), (step, step), (step, -step)):
                second_difference = min(
                    second_difference,
                    abs(grid[i + di, j + dj, 2] + grid[i - di, j - dj, 2] - 2 * z),
                )
            if second_difference > 1.5 * spacing_mm * spacing_mm:
                continue
            # For independent noise, the Laplacian has 20 times its variance.
            z_above, z_below = grid[i - lag, j, 2], grid[i + lag, j, 2]
            z_left, z_right = grid[i, j - lag, 2], grid[i, j + lag, 2]
            low, high = (
                min(z_above, z_below, z_left, z_right),
                max(z_above, z_below, z_left, z_right),
            )
            is_interior = low > 0 and max(high - z, z - low) < _MAX_NEIGHBOR_STEP_MM
            laplacian[count] = (
                (z_above + z_below + z_left + z_right - 4 * z) / 20**0.5 if is_interior else np.nan
            )
            points[0, count], points[1, count], points[2, count] = x, y, z
            pixel_indices[count] = i * grid.shape[1] + j
            count += 1
    return points[:, :count].copy(), pixel_indices[:count], laplacian[:count]
