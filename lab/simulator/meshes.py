"""Triangle meshes with vertex attributes, and primitives for clothes, hair and occluders."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from rangegate.matcher.arrays import FloatArray, IndexArray
from rangegate.matcher.geometry.cylindrical_map import triangulate_grid

# Columns of `Mesh.vertex_attributes` after red, green and blue. All range from 0 to 1.
DROPOUT_CHANNEL = 3
SKIN_CHANNEL = 4


@dataclass(frozen=True, eq=False, repr=False)
class Mesh:
    """`vertex_attributes` holds RGB, the dropout probability, and 1 on the head's skin."""

    vertices: FloatArray
    triangles: IndexArray
    vertex_attributes: FloatArray


def merge_meshes(meshes: Sequence[Mesh]) -> Mesh:
    """Concatenate `meshes`. The vertex indices of the first are unchanged."""
    vertex_offsets = np.cumsum([0, *(len(mesh.vertices) for mesh in meshes)], dtype=np.int32)
    return Mesh(
        np.concatenate([mesh.vertices for mesh in meshes]),
        np.concatenate([mesh.triangles + vertex_offsets[i] for i, mesh in enumerate(meshes)]),
        np.concatenate([mesh.vertex_attributes for mesh in meshes]),
    )


def build_grid_mesh(grid: ArrayLike, color: ArrayLike, dropout: float = 0.0) -> Mesh:
    """Triangulate a rows x columns x 3 `grid`. `color` is uniform or per vertex."""
    points = np.asarray(grid, np.float32)
    rows, columns, _ = points.shape
    attributes = np.zeros((rows * columns, 5), np.float32)
    attributes[:, :3] = np.reshape(color, (-1, 3))
    attributes[:, DROPOUT_CHANNEL] = dropout
    return Mesh(points.reshape(-1, 3), triangulate_grid(rows, columns), attributes)


def build_capsule_mesh(
    start: ArrayLike, end: ArrayLike, width: float, depth: float, color: ArrayLike
) -> Mesh:
    """Build a capsule from `start` to `end`, with radii `width` laterally and `depth` near z."""
    start_point, end_point = np.asarray(start, float), np.asarray(end, float)
    axis = (end_point - start_point) / np.linalg.norm(end_point - start_point)
    lateral = np.array([axis[1], -axis[0], 0]) + 1e-6
    lateral /= np.linalg.norm(lateral)
    angles = np.linspace(0, 2 * np.pi, 11)[:, None]
    ring = width * np.cos(angles) * lateral + depth * np.sin(angles) * np.cross(axis, lateral)
    cap_angles = np.radians([-90, -60, -30, 0, 0, 30, 60, 90])[:, None]
    centers = (
        np.where(np.arange(8)[:, None] < 4, start_point, end_point)
        + depth * np.sin(cap_angles) * axis
    )
    return build_grid_mesh(centers[:, None] + np.cos(cap_angles)[:, None] * ring, color)
