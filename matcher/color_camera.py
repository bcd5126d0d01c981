"""The image of a color camera that is mounted beside the range sensor, at its own resolution."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rangegate.matcher.arrays import ComplexPoints, DoubleArray, FloatArray, PixelArray
from rangegate.matcher.jit import jit_kernel

# No face is recognized beyond this, and most of a frame is further away.
MAX_REGISTERED_DEPTH_MM = 2000.0


@dataclass(frozen=True, eq=False, repr=False)
class ColorFrame:
    pixels: PixelArray  # RGB
    intrinsics: DoubleArray  # fx, fy, cx, cy, then the Brown-Conrady k1, k2, p1, p2, k3
    extrinsics: DoubleArray  # 3 x 4, from the scan's frame to this camera's, in mm

    def project_points(self, points: FloatArray) -> ComplexPoints:
        """Return the pixel positions of the 3 x n `points`, which are in the scan's frame."""
        camera = self.intrinsics, self.extrinsics
        return np.array([complex(*_project_point(x, y, z, *camera)) for x, y, z in points.T])

    def register_to_grid(self, grid: FloatArray) -> PixelArray:
        """Return the color of each near point in `grid`. Every other pixel is black."""
        return _sample_colors(grid, self.pixels, self.intrinsics, self.extrinsics)

    def apply_scan_rotation(self, rotation: DoubleArray) -> Self:
        """Return this frame for a scan whose points have been multiplied by `rotation`."""
        extrinsics = np.column_stack([self.extrinsics[:, :3] @ rotation.T, self.extrinsics[:, 3]])
        return replace(self, extrinsics=np.ascontiguousarray(extrinsics))


@jit_kernel
def _project_point(
    x: float, y: float, z: float, intrinsics: DoubleArray, extrinsics: DoubleArray
) -> tuple[float, float]:
    fx, fy, cx, cy = intrinsics[0], intrinsics[1], intrinsics[2], intrinsics[3]
    k1, k2, p1, p2, k3 = intrinsics[4], intrinsics[5], intrinsics[6], intrinsics[7], intrinsics[8]
    m = extrinsics
    inverse_z = 1 / max(m[2, 0] * x + m[2, 1] * y + m[2, 2] * z + m[2, 3], 1.0)
    u = (m[0, 0] * x + m[0, 1] * y + m[0, 2] * z + m[0, 3]) * inverse_z
    v = (m[1, 0] * x + m[1, 1] * y + m[1, 2] * z + m[1, 3]) * inverse_z
    r2 = u * u + v * v
    radial = 1 + r2 * (k1 + r2 * (k2 + r2 * k3))
    distorted_u = u * radial + 2 * p1 * u * v + p2 * (r2 + 2 * u * u)
    distorted_v = v * radial + 2 * p2 * u * v + p1 * (r2 + 2 * v * v)
    return fx * distorted_u + cx, fy * distorted_v + cy


@jit_kernel
def _sample_colors(
    grid: FloatArray, pixels: PixelArray, intrinsics: DoubleArray, extrinsics: DoubleArray
) -> PixelArray:
    colors = np.zeros(grid.shape, np.uint8)
    for i in range(grid.shape[0]):
        for j in range(grid.shape[1]):
            z = grid[i, j, 2]
            if 0 < z < MAX_REGISTERED_DEPTH_MM:
                u, v = _project_point(grid[i, j, 0], grid[i, j, 1], z, intrinsics, extrinsics)
                if -0.5 <= v < pixels.shape[0] - 0.5 and -0.5 <= u < pixels.shape[1] - 0.5:
                    row, column = int(v + 0.5), int(u + 0.5)
                    for channel in range(3):
                        colors[i, j, channel] = pixels[row, column, channel]
    return colors
