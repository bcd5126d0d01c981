"""Converts a file's geometry to scans: infers its units and axes, and selects a viewpoint."""

from dataclasses import dataclass, replace
from itertools import permutations, product
from typing import NamedTuple

import numpy as np

from rangegate.drivers.file_settings import FileSettings
from rangegate.drivers.limits import check_element_count
from rangegate.drivers.protocol import UnreadableScanError
from rangegate.drivers.rendering.geometry import Geometry
from rangegate.drivers.rendering.grid_recovery import (
    estimate_ray_pitch,
    is_pinhole_grid,
    recover_pixel_grid,
)
from rangegate.drivers.rendering.renderer import ScanRenderer
from rangegate.matcher.arrays import BoolArray, DoubleArray, FloatArray, IndexArray
from rangegate.matcher.detection.face import Face
from rangegate.matcher.detection.face_locator import locate_nearest_face
from rangegate.matcher.detection.quality import meets_quality_limits
from rangegate.matcher.detection.range_detector import detect_faces
from rangegate.matcher.detection.range_patches import fit_pinhole_intrinsics
from rangegate.matcher.geometry.cylindrical_map import triangulate_grid
from rangegate.matcher.geometry.transforms import invert_transform, make_transform
from rangegate.matcher.model import DEFAULT_MODEL
from rangegate.matcher.scan import Scan, make_z_rotation

# Rotations, never reflections, so that no choice between them can mirror a face.
_TO_CAMERA = {"y-down": np.eye(4), "y-up": np.diag([1.0, -1, -1, 1])}
_AXIS_ROTATIONS = [
    make_transform(rotation, np.zeros(3))
    for rows, signs in product(permutations(np.eye(3)), product((1, -1), repeat=3))
    if np.linalg.det(rotation := np.array(rows) * signs) > 0
]
_NONSTANDARD_ROTATIONS = [
    rotation
    for rotation in _AXIS_ROTATIONS
    if not any((rotation == standard).all() for standard in _TO_CAMERA.values())
]
_MM_PER_UNIT = {"m": 1000.0, "cm": 10.0, "mm": 1.0}
# A point beyond this multiple of the median distance from the center is a wall or a no-data value.
_OUTLIER_DISTANCE_RATIO = 8
# A head or a room spans at most 15 units if they are meters, and at least 100 if they are mm.
_MAX_SPAN_M = 15.0
_MIN_SPAN_MM = 100.0
_MAX_COORDINATE_SUM = 1e6
_MIN_SENSOR_RANGE_MM = 150.0
_CAMERA_DISTANCE_MM = 1000.0
_ENROLLMENT_YAWS_DEG = (-30, 30, -60, 60)
_MAX_MODEL_EXTENT_MM = 2200.0  # anything larger is a room
_MIN_LOG_ODDS_MARGIN = 3.0
_CONFIDENT_LOG_ODDS = 6.0
_MAX_OCCLUDED_FRACTION = 0.15
_MAX_EDGE_MM = 12.0  # a larger depth step between grid neighbors is a discontinuity


@dataclass(frozen=True, eq=False, repr=False)
class ScanView:
    """A scan, with its relation to the geometry in the file."""

    scan: Scan
    camera_to_file: DoubleArray | None = None  # in mm; set for a mesh or unorganized cloud
    model: tuple[ScanRenderer, Face] | None = None  # set if other views can be rendered

    def transform_to_file_frame(self, point: tuple[float, float, float]) -> list[float]:
        file_point = (
            point if self.camera_to_file is None else (self.camera_to_file @ [*point, 1])[:3]
        )
        return [float(coordinate) for coordinate in file_point]

    def rotate_view(self, degrees: int) -> ScanView:
        """Rotate a sensor's view clockwise by `degrees`. A 3D model is already upright."""
        if self.model or not degrees:
            return self
        inverse_rotation = make_transform(make_z_rotation(-degrees), np.zeros(3))
        return ScanView(
            self.scan.rotate_clockwise(degrees),
            None if self.camera_to_file is None else self.camera_to_file @ inverse_rotation,
        )

    def render_all_views(self) -> list[Scan]:
        """Return this scan and, for a 3D model, the side views that pass the quality check."""
        if self.model is None or self.camera_to_file is None:
            return [self.scan]
        renderer, face = self.model
        file_to_face = face.camera_to_face @ invert_transform(self.camera_to_file)
        scans = [self.scan]
        for yaw in np.radians(_ENROLLMENT_YAWS_DEG):
            cos, sin = np.cos(yaw), np.sin(yaw)
            rotation = np.array([[cos, 0, sin], [0, 1, 0], [-sin, 0, cos]])
            face_to_camera = make_transform(rotation, np.array([0, 0, _CAMERA_DISTANCE_MM]))
            scan = renderer.render_scan(face_to_camera @ file_to_face)
            rendered_face = locate_nearest_face(scan, DEFAULT_MODEL)
            if (
                rendered_face
                and meets_quality_limits(rendered_face)
                and rendered_face.occluded_fraction < _MAX_OCCLUDED_FRACTION
            ):
                scans.append(scan)
        return scans


class _ViewCandidate(NamedTuple):
    view: ScanView
    log_odds: float  # that the view shows a face


def select_view(geometry: Geometry, settings: FileSettings, sensor_only: bool) -> ScanView:
    """Return the sensor's original view of `geometry`, or else a rendered view of its face.

    With `sensor_only`, raise UnreadableScanError instead of searching for a viewpoint.
    """
    x, y, z = np.abs(geometry.points.T)
    l1_norms = x + y + z
    valid = (l1_norms > 0) & (l1_norms < _MAX_COORDINATE_SUM) & (z != 999999)
    if geometry.grid_shape and not valid.any():
        return ScanView(Scan.from_points(np.zeros((*geometry.grid_shape, 3))))
    check_element_count(int(valid.sum()))
    samples = geometry.points[valid][:: max(1, int(valid.sum()) // 20000)]
    mm_per_unit = _infer_mm_per_unit(_remove_outliers(samples), settings)
    geometry = replace(geometry, points=geometry.points * np.float32(mm_per_unit))
    samples = samples * mm_per_unit

    # All points of a sensor at the origin have z of the same sign.
    axes = "y-down" if np.median(samples[:, 2]) > 0 else "y-up"
    axis_signs = np.diag(_TO_CAMERA[axes])[:3].astype(np.float32)
    is_one_sided = np.mean(samples[:, 2] * axis_signs[2] > _MIN_SENSOR_RANGE_MM) > 0.999
    if geometry.grid_shape:
        grid = (geometry.points * axis_signs).reshape(*geometry.grid_shape, 3)
        grid_valid = valid.reshape(geometry.grid_shape)
        if is_one_sided and is_pinhole_grid(grid, grid_valid):
            color = None if geometry.colors is None else geometry.colors.reshape(grid.shape)
            return ScanView(Scan.from_points(grid, grid_valid, color))
        triangles = _triangulate_valid_points(grid, grid_valid)
        geometry = replace(geometry, triangles=triangles, grid_shape=None)

    renderer = ScanRenderer(_remove_invalid_points(geometry, valid))
    may_be_in_sensor_frame = is_one_sided and settings.axes in ("auto", axes)
    if may_be_in_sensor_frame and (scan := _recover_sensor_scan(renderer, axes)):
        return ScanView(scan, _TO_CAMERA[axes])
    if sensor_only:
        raise UnreadableScanError(
            "this is a model, not one view from a sensor; "
            "export the scan in the scanner's coordinates, without merging or decimating it"
        )
    if may_be_in_sensor_frame and np.ptp(samples, axis=0).max() > _MAX_MODEL_EXTENT_MM:
        # Rendered from behind, a room yields many false detections.
        return _render_candidate(renderer, _TO_CAMERA[axes]).view

    best, *others = _rank_orientations(renderer, _remove_outliers(samples), settings)
    if may_be_in_sensor_frame:
        from_origin = _render_candidate(renderer, _TO_CAMERA[axes])
        if best.log_odds <= from_origin.log_odds + _MIN_LOG_ODDS_MARGIN:
            return from_origin.view
    if any(other.log_odds > best.log_odds - _MIN_LOG_ODDS_MARGIN for other in others):
        raise UnreadableScanError(
            "there is a face either way up; pass --axes y-up or --axes y-down, or set files.axes"
        )
    return best.view


def _rank_orientations(
    renderer: ScanRenderer, points: FloatArray, settings: FileSettings
) -> list[_ViewCandidate]:
    """Render `points` in each orientation that `settings.axes` allows, best face first.

    The back of a head can be detected as a face, but always scores far below the front.
    """

    def render_orientation(rotation: DoubleArray) -> _ViewCandidate:
        return _render_candidate(renderer, _compute_centered_pose(points, rotation))

    allowed_axes = [axes for axes in _TO_CAMERA if settings.axes in ("auto", axes)]
    candidates = [render_orientation(_TO_CAMERA[axes]) for axes in reversed(allowed_axes)]
    candidates.sort(key=lambda candidate: -candidate.log_odds)
    standard_log_odds = candidates[0].log_odds
    if settings.axes == "auto" and standard_log_odds < _CONFIDENT_LOG_ODDS:
        best_nonstandard = max(
            map(render_orientation, _NONSTANDARD_ROTATIONS),
            key=lambda candidate: candidate.log_odds,
        )
        if best_nonstandard.log_odds > max(standard_log_odds, 0) + _MIN_LOG_ODDS_MARGIN:
            return [best_nonstandard]
    return candidates


def _remove_outliers(points: FloatArray) -> FloatArray:
    distances = np.linalg.norm(points - np.median(points, axis=0), axis=1)
    return np.asarray(points[distances <= _OUTLIER_DISTANCE_RATIO * np.median(distances)])


def _infer_mm_per_unit(points: FloatArray, settings: FileSettings) -> float:
    if settings.units != "auto":
        return _MM_PER_UNIT[settings.units]
    span = float(np.ptp(np.quantile(points, [0.005, 0.995], axis=0), axis=0).max())
    if span >= _MIN_SPAN_MM:
        return 1.0
    if span <= _MAX_SPAN_M and np.median(np.abs(points[:, 2])) < _MIN_SPAN_MM:
        return 1000.0
    raise UnreadableScanError(
        f"the points span {span:.3g} units, which is neither clearly metres nor mm; pass "
        "--units m, cm or mm, or set files.units; a head that spans 15 to 100 is likely in cm"
    )


def _recover_sensor_scan(renderer: ScanRenderer, axes: str) -> Scan | None:
    """Return the scan, if the renderer's points are a single sensor view from the origin."""
    points = renderer.geometry.points * np.diag(_TO_CAMERA[axes])[:3].astype(np.float32)
    in_range = points[:, 2] > _MIN_SENSOR_RANGE_MM
    if in_range.sum() < 2 or (pitch := estimate_ray_pitch(points[in_range])) is None:
        return None
    colors = renderer.geometry.compute_point_colors()
    recovered_scan = recover_pixel_grid(
        points[in_range], None if colors is None else colors[in_range], pitch
    )
    return recovered_scan or renderer.render_scan(_TO_CAMERA[axes], pitch)


def _compute_centered_pose(points: FloatArray, rotation: DoubleArray) -> DoubleArray:
    """Return the file-to-camera transform that applies `rotation` and centers `points` in view."""
    to_camera = rotation.copy()
    low, high = np.quantile(points @ rotation[:3, :3].T, [0.002, 0.998], axis=0)
    to_camera[:2, 3] = -(low + high)[:2] / 2
    to_camera[2, 3] = _CAMERA_DISTANCE_MM - low[2]
    return to_camera


def _render_candidate(renderer: ScanRenderer, to_camera: DoubleArray) -> _ViewCandidate:
    """Render from the pose `to_camera`, and score the scan with the face detector."""
    scan, camera_to_file = renderer.render_scan(to_camera), invert_transform(to_camera)
    if (face := locate_nearest_face(scan, DEFAULT_MODEL)) is None:
        return _ViewCandidate(ScanView(scan, camera_to_file), -np.inf)
    camera = fit_pinhole_intrinsics(scan.points, scan.valid)
    log_odds = max(
        detection_log_odds
        for is_cropped in (False, True)
        for detection_log_odds, _ in detect_faces(scan, camera, DEFAULT_MODEL.detector, is_cropped)
    )
    return _ViewCandidate(ScanView(scan, camera_to_file, (renderer, face)), log_odds)


def _triangulate_valid_points(grid: FloatArray, valid: BoolArray) -> IndexArray | None:
    """Triangulate the `valid` points of `grid`, except across depth discontinuities."""
    triangles = triangulate_grid(*valid.shape)
    triangles = triangles[valid.ravel()[triangles].all(axis=1)]
    triangles = triangles[np.ptp(grid[..., 2].ravel()[triangles], axis=1) < _MAX_EDGE_MM]
    return triangles if len(triangles) else None


def _remove_invalid_points(geometry: Geometry, valid: BoolArray) -> Geometry:
    if valid.all():
        return geometry
    colors = None if geometry.colors is None else geometry.colors[valid]
    if geometry.triangles is None:
        return Geometry(geometry.points[valid], colors)
    valid_triangles, texture = valid[geometry.triangles].all(axis=1), geometry.texture
    if texture is not None:
        texture = replace(
            texture,
            uv=texture.uv[valid_triangles],
            image_indices=texture.image_indices[valid_triangles],
        )
    new_indices = np.cumsum(valid, dtype=np.int32) - 1
    return Geometry(
        geometry.points[valid], colors, new_indices[geometry.triangles[valid_triangles]], texture
    )
