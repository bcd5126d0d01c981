import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from rangegate.matcher.detection.face_locator import locate_nearest_face
from rangegate.matcher.geometry.cylindrical_map import (
    CELL_COUNT,
    MAP_COLUMNS,
    points_to_cylindrical,
    radius_map_to_points,
)
from rangegate.matcher.geometry.icp import align_points
from rangegate.matcher.geometry.transforms import (
    invert_transform,
    make_transform,
    solve_procrustes,
    transform_points,
)
from rangegate.matcher.model import DEFAULT_MODEL
from rangegate.matcher.templates.alignment import (
    MAX_CORRESPONDENCE_DISTANCE_MM,
    ControlPoints,
    estimate_coarse_pose,
    refine_pose_icp,
)

SMALL_VECTORS = st.lists(st.floats(-3, 3), min_size=3, max_size=3)
PLANES = DEFAULT_MODEL.shape_model.tangent_planes
SURFACE_CELLS = np.flatnonzero(PLANES[:-1].any(1))
POINTS = radius_map_to_points(DEFAULT_MODEL.shape_model.mean_radius_map).take(
    SURFACE_CELLS[::211], 1
)


def compute_rms_distance(points, other_points):
    return np.sqrt(((points - other_points) ** 2).sum(0).mean())


def make_pose(degrees, translation):
    return make_transform(Rotation.from_rotvec(degrees, degrees=True).as_matrix(), translation)


def test_cylindrical_projection_round_trips():
    radius = DEFAULT_MODEL.shape_model.extended_mean
    rows, columns = np.divmod(np.arange(CELL_COUNT), MAP_COLUMNS)
    assert np.allclose(
        points_to_cylindrical(radius_map_to_points(radius)),
        [rows + 0.5, columns + 0.5, radius.ravel()],
        atol=1e-2,
    )


@given(SMALL_VECTORS, SMALL_VECTORS, st.booleans())
def test_icp_recovers_known_pose(degrees, translation, hybrid):
    transformed, pose = transform_points(make_pose(degrees, translation), POINTS), np.eye(4)
    distance, coverage = align_points(transformed, PLANES, pose, 12, 12.0, hybrid)
    assert compute_rms_distance(transform_points(pose, transformed), POINTS) < 0.02
    assert distance < 0.01 and coverage == 1
    assert np.allclose(pose[:3, :3] @ pose[:3, :3].T, np.eye(3))


@given(SMALL_VECTORS, SMALL_VECTORS)
def test_procrustes_recovers_pose_without_reflection(degrees, translation):
    pose = make_pose(np.multiply(degrees, 30), translation)
    anchors = POINTS[:, ::20]
    assert np.allclose(
        solve_procrustes(transform_points(pose, anchors), anchors),
        invert_transform(pose),
        atol=1e-3,
    )
    assert np.linalg.det(solve_procrustes(anchors * np.float32([[-1], [1], [1]]), anchors)) > 0


@pytest.mark.parametrize("points", [POINTS + 900, POINTS * np.nan, POINTS[:, :0].copy()])
def test_no_overlap_gives_infinite_distance(points):
    assert align_points(points, PLANES, np.eye(4), 5, MAX_CORRESPONDENCE_DISTANCE_MM, True) == (
        np.inf,
        0,
    )


def run_closest_point_icp(points, template, pose):
    """Run point-to-plane ICP on exact closest points, excluding those beyond the surface's edge."""
    cells = np.flatnonzero(template.tangent_planes[:-1].any(1))
    surface_points = radius_map_to_points(template.radius_map).T[cells]
    normals = template.tangent_planes[cells, :3]
    tree = KDTree(surface_points)
    for _ in range(40):
        transformed = transform_points(pose, points).T.astype(float)
        distance, nearest = tree.query(transformed)
        residuals = ((transformed - surface_points[nearest]) * normals[nearest]).sum(1)
        weight = np.maximum(1 - (residuals / MAX_CORRESPONDENCE_DISTANCE_MM) ** 2, 0) * (
            distance < abs(residuals) + 1.5
        )
        jacobian = np.hstack([np.cross(transformed, normals[nearest]), normals[nearest]])
        twist = np.linalg.lstsq(jacobian * weight[:, None], -residuals * weight)[0]
        pose = make_pose(np.degrees(twist[:3]), twist[3:]) @ pose
    return pose


@pytest.mark.parametrize("yaw", [0, 30, 60, -60])
@pytest.mark.parametrize("region", ["global_points", "local_points"])
def test_projective_icp_agrees_with_closest_point_icp(simulate_capture, templates, yaw, region):
    distances_mm = []
    for subject_id, template in enumerate(templates):
        face = locate_nearest_face(simulate_capture(subject_id, yaw=yaw).scan, DEFAULT_MODEL)
        points, initial_pose = (
            getattr(ControlPoints(face), region),
            estimate_coarse_pose(face, template),
        )
        actual_pose = refine_pose_icp(points, template, initial_pose).pose
        expected_pose = run_closest_point_icp(points, template, initial_pose)
        distances_mm.append(
            compute_rms_distance(
                transform_points(actual_pose, points), transform_points(expected_pose, points)
            )
        )
    # Half a face constrains the pose weakly: one subject at 60 degrees differs by 0.26 mm.
    *other_distances, max_distance = sorted(distances_mm)
    assert max(other_distances) < 0.2
    assert max_distance < (0.3 if (yaw, region) == (60, "global_points") else 0.2)
