"""Extract range patches of a fixed metric size, perpendicular to the line of sight.

A face yields the same patch at any distance and at any position in the frame.
"""

import numpy as np

from rangegate.matcher.arrays import BoolArray, DoubleArray, FloatArray
from rangegate.matcher.jit import jit_kernel

PATCH_SIZE = 17
PATCH_PITCH_MM = 10.0
# The working range, with a margin for the depth of a head.
MIN_RANGE_MM, MAX_RANGE_MM = 180.0, 2900.0

_SEED_SPACING_MM = 26.0  # between nose tip candidates
_HEAD_RADIUS_MM = 135.0  # distance at which a seed is compared with its surroundings
# Clipping range, relative to the depth of the patch center.
_MIN_PATCH_DEPTH_MM, _MAX_PATCH_DEPTH_MM = -60.0, 110.0
# Patch value for depths beyond the clipping range and for invalid pixels.
_BACKGROUND_VALUE = (_MAX_PATCH_DEPTH_MM - 30) / 60
_FOREHEAD_OFFSET_MM = 75.0  # above the nose tip


@jit_kernel
def fit_pinhole_intrinsics(points: FloatArray, valid: BoolArray) -> DoubleArray:
    """Fit (fx, fy, cx, cy) to the `valid` `points` by least squares; NaN if there are too few."""
    rows, columns = valid.shape
    step = max(1, int(np.sqrt(rows * columns / 4000)))
    count, sums = 0, np.zeros((2, 4))
    for i in range(0, rows, step):
        for j in range(0, columns, step):
            if valid[i, j]:
                count += 1
                for axis, pixel in ((0, j), (1, i)):
                    slope = np.float64(points[i, j, axis]) / points[i, j, 2]
                    sums[axis, 0] += slope
                    sums[axis, 1] += pixel
                    sums[axis, 2] += slope * slope
                    sums[axis, 3] += slope * pixel
    mean = sums / count
    focal = (mean[:, 3] - mean[:, 0] * mean[:, 1]) / (mean[:, 2] - mean[:, 0] ** 2)
    return np.concatenate((focal, mean[:, 1] - focal * mean[:, 0]))


@jit_kernel
def find_protruding_points(
    points: FloatArray, valid: BoolArray, intrinsics: DoubleArray
) -> FloatArray:
    """Return evenly spaced n x 3 seed points on every head-sized protrusion in `points`."""
    rows, columns = valid.shape
    focal = abs(intrinsics[0])
    seeds = []
    near = MIN_RANGE_MM
    while near < MAX_RANGE_MM:
        far = near * 1.42
        step = max(1, int(focal * _SEED_SPACING_MM * 2 / (near + far)))
        for i in range(min(step, rows) // 2, rows, step):
            for j in range(min(step, columns) // 2, columns, step):
                z = points[i, j, 2]
                if near <= z < far and _is_protruding(points, i, j, focal * _HEAD_RADIUS_MM / z):
                    seeds.append((points[i, j, 0], points[i, j, 1], z))
        near = far
    return np.array(seeds, np.float32) if seeds else np.empty((0, 3), np.float32)


@jit_kernel
def _is_protruding(points: FloatArray, i: int, j: int, radius_px: float) -> bool:
    """Return whether pixel (`i`, `j`) has background at `radius_px` on two opposite sides."""
    background_z = points[i, j, 2] + 25
    for down, right in ((0.0, 1.0), (0.7, 0.7), (0.7, -0.7), (1.0, 0.0)):
        di, dj = int(down * radius_px), int(right * radius_px)
        forward_z, backward_z = (
            _get_depth(points, i + di, j + dj),
            _get_depth(points, i - di, j - dj),
        )
        if not (0 < forward_z < background_z or 0 < backward_z < background_z):
            return True
    return False


@jit_kernel
def _get_depth(points: FloatArray, i: int, j: int) -> np.float32:
    inside = 0 <= i < points.shape[0] and 0 <= j < points.shape[1]
    return np.float32(points[i, j, 2] if inside else 0)


@jit_kernel
def compute_line_of_sight_frames(centers: FloatArray) -> FloatArray:
    """Return a rotation for each of `centers`, with columns right, down and line of sight."""
    frames = np.zeros((len(centers), 3, 3), np.float32)
    for n in range(len(centers)):
        x, y, z = centers[n] / np.sqrt(np.sum(centers[n] ** 2))
        xz_norm = np.sqrt(x * x + z * z)
        frames[n, 0] = z / xz_norm, -x * y / xz_norm, x
        frames[n, 1, 1:] = xz_norm, y
        frames[n, 2] = -x / xz_norm, -z * y / xz_norm, z
    return frames


@jit_kernel
def extract_patches(
    points: FloatArray, intrinsics: DoubleArray, centers: FloatArray, frames: FloatArray
) -> FloatArray:
    """Return the range around each of `centers`, relative to it and scaled to about [-1, 1].

    `frames` orient the patches. Invalid pixels get the background value.
    """
    fx, fy, cx, cy = intrinsics[0], intrinsics[1], intrinsics[2] + 0.5, intrinsics[3] + 0.5
    patches = np.empty((len(centers), PATCH_SIZE * PATCH_SIZE), np.float32)
    for n in range(len(centers)):
        center, frame = centers[n], frames[n]
        distance = np.sqrt(np.sum(center**2))
        fallback_px = max(1, int(abs(fx) * 3 / distance + 0.5))
        for k in range(PATCH_SIZE * PATCH_SIZE):
            down = (k // PATCH_SIZE - PATCH_SIZE // 2) * PATCH_PITCH_MM
            right = (k % PATCH_SIZE - PATCH_SIZE // 2) * PATCH_PITCH_MM
            x = center[0] + right * frame[0, 0] + down * frame[0, 1]
            y = center[1] + down * frame[1, 1]
            inverse_z = 1 / max(center[2] + right * frame[2, 0] + down * frame[2, 1], 1.0)
            i, j = int(np.floor(fy * y * inverse_z + cy)), int(np.floor(fx * x * inverse_z + cx))
            # Fall back to nearby pixels, to skip small dropouts in brows, eyes and hair.
            depth = _MAX_PATCH_DEPTH_MM
            for di, dj in (
                (0, 0),
                (fallback_px, 0),
                (-fallback_px, 0),
                (0, fallback_px),
                (0, -fallback_px),
            ):
                z = _get_depth(points, i + di, j + dj)
                if z > 0:
                    depth = distance * (z * inverse_z - 1)
                    break
            patches[n, k] = (min(max(depth, _MIN_PATCH_DEPTH_MM), _MAX_PATCH_DEPTH_MM) - 30) / 60
    return patches


def is_forehead_cropped(
    points: FloatArray, intrinsics: DoubleArray, centers: FloatArray
) -> BoolArray:
    """Return, for each nose tip in `centers`, whether `points` is invalid at the forehead."""
    x, y, z = centers.T
    rows = np.rint(intrinsics[1] * (y - _FOREHEAD_OFFSET_MM) / z + intrinsics[3]).astype(int)
    columns = np.rint(intrinsics[0] * x / z + intrinsics[2]).astype(int)
    inside = (rows >= 0) & (rows < points.shape[0]) & (columns >= 0) & (columns < points.shape[1])
    return np.asarray(~inside | (points[rows * inside, columns * inside, 2] == 0))


def extrapolate_foreheads(patches: FloatArray) -> FloatArray:
    """Replicate each column's topmost valid pixel upward, if it is at eye level or above."""
    images = patches.reshape(-1, PATCH_SIZE, PATCH_SIZE)
    top_rows = (images < _BACKGROUND_VALUE - 0.01).argmax(axis=1)[:, None]
    rows = np.maximum(np.arange(PATCH_SIZE)[:, None], top_rows * (top_rows < PATCH_SIZE // 2 - 1))
    return np.take_along_axis(images, rows, axis=1).reshape(patches.shape)
