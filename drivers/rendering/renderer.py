"""Renders a mesh or unorganized point cloud to a scan, with a virtual pinhole camera."""

from functools import cached_property

import numpy as np

from rangegate.drivers.rendering.geometry import Geometry
from rangegate.drivers.rendering.grid_recovery import build_kd_tree
from rangegate.drivers.rendering.rasterizer import interpolate_vertex_attributes, rasterize
from rangegate.matcher.arrays import DoubleArray, FloatArray, IndexArray, PixelArray
from rangegate.matcher.jit import jit_kernel
from rangegate.matcher.scan import Intrinsics, Scan

_MIN_SPACING_MM = 1.2  # the matcher subsamples anything finer
_NEAR_PLANE_MM = 100.0
_MAX_SLOPE = 2.0
_MAX_PIXELS = 1280 * 960
_MAX_OVERDRAW = 100
_MAX_SPLAT_RADIUS_PX = 12.0
_NEIGHBOR_COUNT = 6

DepthColorImages = tuple[FloatArray, PixelArray | None]


class ScanRenderer:
    """Renders `geometry`, which must be in mm and have no missing points."""

    def __init__(self, geometry: Geometry) -> None:
        self.geometry = geometry

    @cached_property
    def spacing_mm(self) -> float:
        """The lower quartile of the point spacing: a head model is densest on its face."""
        points, triangles = self.geometry.points, self.geometry.triangles
        if triangles is None:
            return max(float(np.quantile(self._splat_radii_mm, 0.25)) / 1.5, _MIN_SPACING_MM)
        sampled_triangles = triangles[:: max(1, len(triangles) // 5000)]
        edge_lengths = np.linalg.norm(
            points[sampled_triangles] - points[np.roll(sampled_triangles, 1, axis=1)], axis=2
        )
        return max(float(np.quantile(edge_lengths, 0.25)), _MIN_SPACING_MM)

    @cached_property
    def _splat_radii_mm(self) -> FloatArray:
        """The radius that each point of a cloud must cover to leave no holes in the surface."""
        tree = build_kd_tree(self.geometry.points)
        neighbor_rank = min(_NEIGHBOR_COUNT + 1, tree.n)
        return np.asarray(tree.query(tree.data, [neighbor_rank], workers=-1)[0][:, 0], np.float32)

    def render_scan(self, to_camera: DoubleArray, pitch: float | None = None) -> Scan:
        """Render from the pose `to_camera`, with pixels `pitch` radians apart.

        `pitch` defaults to the point spacing, so that a coarse mesh yields a coarse scan.
        """
        transform = to_camera.astype(np.float32)
        points = self.geometry.points @ transform[:3, :3].T + transform[:3, 3]
        depth = np.maximum(points[:, 2], _NEAR_PLANE_MM)
        slopes = points[:, :2] / depth[:, None]
        in_frustum = (depth > _NEAR_PLANE_MM) & (np.abs(slopes).max(axis=1) < _MAX_SLOPE)
        if not in_frustum.any():
            return Scan.from_points(np.zeros((1, 1, 3)))
        min_slopes, slope_range = slopes[in_frustum].min(axis=0), np.ptp(slopes[in_frustum], axis=0)
        pitch = pitch or self.spacing_mm / float(np.quantile(depth[in_frustum], 0.1))
        pitch = max(
            pitch, float(np.sqrt(slope_range.prod() / _MAX_PIXELS)), float(slope_range.max()) / 4096
        )
        columns, rows = (int(extent / pitch) + 2 for extent in slope_range)
        xy = (slopes - min_slopes) / np.float32(pitch)
        if (triangles := self.geometry.triangles) is None:
            radii_px = self._splat_radii_mm / (depth * np.float32(pitch))
            z, color = self._render_cloud(xy, depth, radii_px * in_frustum, pitch, rows, columns)
        else:
            triangle_indices = np.flatnonzero(in_frustum[triangles].all(axis=1)).astype(np.int32)
            z, color = self._render_mesh(
                xy, depth, triangles[triangle_indices], triangle_indices, rows, columns
            )
        cx, cy = (-min_slopes / pitch).tolist()
        return Scan.from_depth(z, Intrinsics(1 / pitch, 1 / pitch, cx, cy), color)

    def _render_mesh(
        self,
        xy: FloatArray,
        depth: FloatArray,
        triangles: IndexArray,
        triangle_indices: IndexArray,
        rows: int,
        columns: int,
    ) -> DepthColorImages:
        a, b, c = xy[triangles.T]
        box_sizes = np.maximum(np.maximum(a, b), c) - np.minimum(np.minimum(a, b), c)
        if (box_sizes[:, 0] * box_sizes[:, 1]).sum() > _MAX_OVERDRAW * _MAX_PIXELS:
            raise ValueError("the triangles cross one another too much to be a surface")
        # Inverse depth, unlike depth, is linear in screen space.
        negated_inverse_depth, index, weights = rasterize(xy, -1 / depth, triangles, rows, columns)
        covered = index >= 0
        z = np.divide(
            -1, negated_inverse_depth, out=np.zeros_like(negated_inverse_depth), where=covered
        )
        if (texture := self.geometry.texture) is not None:
            color, pixel_triangles = (
                np.zeros((rows, columns, 3), np.uint8),
                triangle_indices[index[covered]],
            )
            color[covered] = texture.sample_colors(
                pixel_triangles,
                np.einsum("nc,ncd->nd", weights[covered], texture.uv[pixel_triangles]),
            )
            return z, color
        if self.geometry.colors is None:
            return z, None
        interpolated = interpolate_vertex_attributes(
            self.geometry.colors.astype(np.float32), triangles, index, weights
        )
        return z, np.clip(interpolated + 0.5, 0, 255).astype(np.uint8)

    def _render_cloud(
        self,
        xy: FloatArray,
        depth: FloatArray,
        radii_px: FloatArray,
        pitch: float,
        rows: int,
        columns: int,
    ) -> DepthColorImages:
        """Render a cloud by fitting a plane to the frontmost points around each pixel."""
        selected = (radii_px > 0) & (radii_px < _MAX_SPLAT_RADIUS_PX)
        colors = self.geometry.colors
        values: FloatArray = depth[:, None] if colors is None else np.column_stack([depth, colors])
        radii = np.maximum(1.15 * radii_px[selected], np.float32(1.2))
        image = _fit_planes(xy[selected], values[selected], radii, pitch, rows, columns)
        return image[..., 0], None if colors is None else (image[..., 1:] + 0.5).astype(np.uint8)


@jit_kernel
def _fit_planes(
    xy: FloatArray, values: FloatArray, radii: FloatArray, pitch: float, rows: int, columns: int
) -> FloatArray:
    """Splat `values` at `xy` into an image. Channel 0 is depth, and the others are averaged.

    The first pass finds the front depth of each pixel. The second accumulates the weighted moments
    of the points near that depth, from which a least-squares plane gives the pixel's depth.
    """
    front_depth = np.full((rows, columns), np.inf, np.float32)
    moments = np.zeros((rows, columns, 10))
    image = np.zeros((rows, columns, values.shape[1]), np.float32)
    for is_second_pass in (False, True):
        for point in range(len(xy)):
            x, y = np.float64(xy[point, 0]), np.float64(xy[point, 1])
            z, radius = np.float64(values[point, 0]), np.float64(radii[point])
            for i in range(max(int(y - radius) + 1, 0), min(int(y + radius) + 1, rows)):
                for j in range(max(int(x - radius) + 1, 0), min(int(x + radius) + 1, columns)):
                    u, v = (x - j) / radius, (y - i) / radius
                    w = max(1 - u * u - v * v, 0.0) ** 3
                    if w > 0 and not is_second_pass:
                        front_depth[i, j] = min(front_depth[i, j], z)
                    elif w > 0 and z < front_depth[i, j] + 4 * radius * pitch * z + 4:
                        u, v, d, pixel_moments = x - j, y - i, z - front_depth[i, j], moments[i, j]
                        point_moments = (1.0, u, v, d, u * u, u * v, v * v, u * d, v * d, radius)
                        for k in range(10):
                            pixel_moments[k] += w * point_moments[k]
                        for k in range(1, values.shape[1]):
                            image[i, j, k] += w * values[point, k]
    for i, j in np.ndindex(rows, columns):
        weight_sum, u, v, d, uu, uv, vv, ud, vd, radius = moments[i, j]
        if weight_sum < 1e-3:
            image[i, j] = 0
            continue
        u, v, d, radius = u / weight_sum, v / weight_sum, d / weight_sum, radius / weight_sum
        for k in range(1, values.shape[1]):
            image[i, j, k] /= weight_sum
        # An off-center centroid means that the pixel is outside the surface's boundary.
        if u * u + v * v < (0.4 * radius) ** 2:
            ridge = 1e-3 * radius**2
            uu, uv, vv = (
                uu / weight_sum - u * u + ridge,
                uv / weight_sum - u * v,
                vv / weight_sum - v * v + ridge,
            )
            ud, vd = ud / weight_sum - u * d, vd / weight_sum - v * d
            slope_correction = ((ud * vv - vd * uv) * u + (vd * uu - ud * uv) * v) / (
                uu * vv - uv * uv
            )
            image[i, j, 0] = front_depth[i, j] + d - slope_correction
    return image
