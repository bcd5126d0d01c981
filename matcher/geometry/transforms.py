"""Rigid transforms, as 4 x 4 matrices that act on 3 x n points."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import lapack

from rangegate.matcher.arrays import DoubleArray, FloatArray
from rangegate.matcher.jit import jit_kernel


def make_transform(rotation: ArrayLike, translation: ArrayLike) -> DoubleArray:
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = rotation, translation
    return matrix


def invert_transform(pose: DoubleArray) -> DoubleArray:
    return make_transform(pose[:3, :3].T, -pose[:3, :3].T @ pose[:3, 3])


def transform_points(pose: DoubleArray, points: FloatArray) -> FloatArray:
    matrix = pose.astype(np.float32)
    return matrix[:3, :3] @ points + matrix[:3, 3:]


def compute_nearest_rotation(matrix: DoubleArray) -> DoubleArray:
    """Project the 3 x 3 `matrix` onto the rotation group."""
    # Call LAPACK directly: numpy's checks cost five times as much as the decomposition.
    u, _, vt, _ = lapack.dgesvd(matrix)
    rotation = u @ vt
    (a, b, c), (d, e, f), (g, h, i) = rotation.tolist()
    determinant = a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g)
    if determinant < 0:
        rotation -= 2 * np.outer(u[:, 2], vt[2])
    return np.asarray(rotation, np.float64)


def solve_procrustes(source: FloatArray, target: FloatArray) -> DoubleArray:
    """Return the least-squares rigid transform from `source` to the corresponding `target`."""
    weights = np.full(source.shape[1], 1 / source.shape[1])
    source_centroid, target_centroid = source @ weights, target @ weights
    rotation = compute_nearest_rotation((target - target_centroid[:, None]) @ source.T)
    return make_transform(rotation, target_centroid - rotation @ source_centroid)


@jit_kernel
def apply_twist(pose: DoubleArray, twist: DoubleArray) -> None:
    """Left-multiply `pose` in place by the small rotation twist[:3] and translation twist[3:]."""
    # The Cayley transform gives an exact rotation without trigonometric functions.
    a, b, c = twist[0] / 2, twist[1] / 2, twist[2] / 2
    gain = 2 / (1 + a * a + b * b + c * c)
    for k in range(4):
        x, y, z = pose[0, k], pose[1, k], pose[2, k]
        u, v, w = b * z - c * y, c * x - a * z, a * y - b * x
        pose[0, k] = x + gain * (u + b * w - c * v)
        pose[1, k] = y + gain * (v + c * u - a * w)
        pose[2, k] = z + gain * (w + a * v - b * u)
    for k in range(3):
        pose[k, 3] += twist[3 + k]
