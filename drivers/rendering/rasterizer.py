"""A z-buffer rasterizer, attribute interpolation and vertex normals."""

import numpy as np

from rangegate.matcher.arrays import FloatArray, IndexArray
from rangegate.matcher.jit import jit_finite_kernel


@jit_finite_kernel
def rasterize(
    xy: FloatArray, depth: FloatArray, triangles: IndexArray, height: int, width: int
) -> tuple[FloatArray, IndexArray, FloatArray]:
    """Return the minimum depth, triangle index and three barycentric weights of each pixel.

    `xy` is (column, row), with pixel centers at integers. `depth` may have either sign and is
    interpolated linearly in screen space. Both windings are drawn. An empty pixel has triangle -1
    and depth 0.
    """
    depth_buffer = np.zeros((height, width), np.float32)
    index = np.full((height, width), -1, np.int32)
    weights = np.zeros((height, width, 3), np.float32)
    for triangle in range(len(triangles)):
        a, b, c = triangles[triangle, 0], triangles[triangle, 1], triangles[triangle, 2]
        ax, bx, cx = xy[a, 0], xy[b, 0], xy[c, 0]
        left = max(int(np.ceil(min(ax, bx, cx))), 0)
        right = min(int(np.floor(max(ax, bx, cx))), width - 1)
        if left > right:
            continue
        ay, by, cy = xy[a, 1], xy[b, 1], xy[c, 1]
        top = max(int(np.ceil(min(ay, by, cy))), 0)
        bottom = min(int(np.floor(max(ay, by, cy))), height - 1)
        area = (bx - ax) * (cy - ay) - (cx - ax) * (by - ay)
        if top > bottom or abs(area) < 1e-9:
            continue
        scale = 1.0 / area
        for row in range(top, bottom + 1):
            for column in range(left, right + 1):
                wb = ((column - ax) * (cy - ay) - (cx - ax) * (row - ay)) * scale
                wc = ((bx - ax) * (row - ay) - (column - ax) * (by - ay)) * scale
                wa = 1.0 - wb - wc
                # The tolerance keeps rounding from opening cracks along shared edges.
                if min(wa, wb, wc) < -1e-5:
                    continue
                z = wa * depth[a] + wb * depth[b] + wc * depth[c]
                if index[row, column] < 0 or z < depth_buffer[row, column]:
                    depth_buffer[row, column] = z
                    index[row, column] = triangle
                    weights[row, column, 0] = wa
                    weights[row, column, 1] = wb
                    weights[row, column, 2] = wc
    return depth_buffer, index, weights


@jit_finite_kernel
def interpolate_vertex_attributes(
    values: FloatArray, triangles: IndexArray, index: IndexArray, weights: FloatArray
) -> FloatArray:
    """Interpolate n x channels vertex `values`, with `index` and `weights` from `rasterize`."""
    image = np.zeros((*index.shape, values.shape[1]), np.float32)
    for row, column in np.ndindex(index.shape):
        if index[row, column] >= 0:
            for corner in range(3):
                vertex, weight = triangles[index[row, column], corner], weights[row, column, corner]
                for channel in range(values.shape[1]):
                    image[row, column, channel] += weight * values[vertex, channel]
    return image


@jit_finite_kernel
def compute_vertex_normals(vertices: FloatArray, triangles: IndexArray) -> FloatArray:
    """Return the unit normals of `vertices`, weighting each of `triangles` by its area."""
    normals = np.zeros_like(vertices)
    for triangle in range(len(triangles)):
        a, b, c = triangles[triangle, 0], triangles[triangle, 1], triangles[triangle, 2]
        ux, vx = vertices[b, 0] - vertices[a, 0], vertices[c, 0] - vertices[a, 0]
        uy, vy = vertices[b, 1] - vertices[a, 1], vertices[c, 1] - vertices[a, 1]
        uz, vz = vertices[b, 2] - vertices[a, 2], vertices[c, 2] - vertices[a, 2]
        x, y, z = uy * vz - uz * vy, uz * vx - ux * vz, ux * vy - uy * vx
        for corner in (a, b, c):
            normals[corner, 0] += x
            normals[corner, 1] += y
            normals[corner, 2] += z
    for vertex in range(len(normals)):
        length = (
            np.sqrt(normals[vertex, 0] ** 2 + normals[vertex, 1] ** 2 + normals[vertex, 2] ** 2)
            + 1e-12
        )
        for axis in range(3):
            normals[vertex, axis] /= length
    return normals
