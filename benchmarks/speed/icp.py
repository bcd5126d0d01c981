"""Compares ICP with small_gicp and Open3D on one core, at equal inputs and accuracy."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import chain, product

import numpy as np
import open3d as o3d
import small_gicp
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from benchmarks.speed.harness import record_target_result, time_call
from rangegate.lab.simulator import SENSORS, Shot, capture, draw_person, load_heads
from rangegate.lab.simulator.synthetic_templates import render_cylindrical_map
from rangegate.matcher.detection.face_locator import locate_nearest_face
from rangegate.matcher.geometry.cylindrical_map import compute_tangent_planes, radius_map_to_points
from rangegate.matcher.geometry.icp import align_points
from rangegate.matcher.geometry.transforms import make_transform, transform_points
from rangegate.matcher.model import DEFAULT_MODEL
from rangegate.matcher.templates.alignment import MAX_CORRESPONDENCE_DISTANCE_MM

CONTROL_POINT_COUNT = 100
MODEL_POINT_COUNT = 27_000
INITIAL_POSE_COUNT = 40
PERSON_COUNT = 5
ITERATION_COUNTS = (1, 2, 3, 4, 6, 8, 20)
# Every library must reach the best residual of the least accurate one, within this fraction.
RESIDUAL_TOLERANCE = 0.02


def simulate_problem(rng):
    """Return a model of about 27,000 points, and control points from a noisy scan of it."""
    person = draw_person(load_heads(), rng)
    [radius] = render_cylindrical_map(
        np.ascontiguousarray(person.vertices.T), person.head_model.triangles
    )
    radius[MODEL_POINT_COUNT // radius.shape[1] + 4 :] = 0
    planes = compute_tangent_planes(radius)
    is_surface = planes[:-1].any(1)
    sensor = replace(SENSORS["vivid"], motion_mm=0.0)
    result = capture(person, Shot(yaw=rng.uniform(-30, 30), distance=1400), sensor, rng)
    pixels = rng.choice(
        locate_nearest_face(result.scan, DEFAULT_MODEL).pixel_indices,
        2 * CONTROL_POINT_COUNT,
        replace=False,
    )
    points = (result.scan.points.reshape(-1, 3)[pixels] - result.translation) @ result.rotation
    points = points[points[:, 1] < 55][:CONTROL_POINT_COUNT]
    return (
        planes,
        radius_map_to_points(radius).T[is_surface].astype(float),
        planes[:-1, :3][is_surface],
        points,
    )


def iter_rangegate_configurations(planes, model, normals, points):
    source_points = np.ascontiguousarray(points.T)

    def register_points(iteration_count, initial_pose, *, is_hybrid):
        pose = initial_pose.copy()
        align_points(
            source_points, planes, pose, iteration_count, MAX_CORRESPONDENCE_DISTANCE_MM, is_hybrid
        )
        return pose

    for iteration_count in ITERATION_COUNTS:
        yield (
            "rangegate",
            f"point-to-plane, {iteration_count} steps",
            partial(register_points, iteration_count, is_hybrid=False),
        )
        yield (
            "rangegate, hybrid",
            f"{iteration_count} steps",
            partial(register_points, iteration_count, is_hybrid=True),
        )


def iter_small_gicp_configurations(planes, model, normals, points):
    """Prebuild the tree, normals and covariances, and allow early termination on convergence."""

    def register_points(target, source, tree, kind, iteration_count, epsilon, initial_pose):
        # Positional, as keywords are slower: distance, threads, iterations, epsilon (rad, mm).
        limits = MAX_CORRESPONDENCE_DISTANCE_MM, 1, iteration_count, epsilon / 50, epsilon
        return small_gicp.align(target, source, tree, initial_pose, kind, *limits).T_target_source

    for neighbor_count in 5, 9, 20:
        target, source = (small_gicp.PointCloud(cloud.astype(float)) for cloud in (model, points))
        tree = small_gicp.KdTree(target)
        small_gicp.estimate_normals_covariances(target, tree, num_neighbors=neighbor_count)
        small_gicp.estimate_normals_covariances(source, num_neighbors=neighbor_count)
        for kind, iteration_count, epsilon in product(
            ("ICP", "PLANE_ICP", "GICP"), ITERATION_COUNTS, (0.001, 0.1)
        ):
            setting = (
                f"{kind}, {iteration_count} steps at most, "
                f"{neighbor_count} neighbors, to {epsilon} mm"
            )
            yield (
                "small_gicp",
                setting,
                partial(register_points, target, source, tree, kind, iteration_count, epsilon),
            )


def iter_open3d_configurations(planes, model, normals, points):
    vectors, registration = o3d.utility.Vector3dVector, o3d.pipelines.registration
    target, source = (
        o3d.geometry.PointCloud(vectors(cloud.astype(float))) for cloud in (model, points)
    )
    target.normals = vectors(normals.astype(float))
    method = registration.TransformationEstimationPointToPlane()

    def register_points(criteria, initial_pose):
        return registration.registration_icp(
            source, target, MAX_CORRESPONDENCE_DISTANCE_MM, initial_pose, method, criteria
        ).transformation

    for iteration_count in ITERATION_COUNTS[:4]:
        criteria = registration.ICPConvergenceCriteria(max_iteration=iteration_count)
        yield (
            "Open3D",
            f"point-to-plane, {iteration_count} steps at most",
            partial(register_points, criteria),
        )


def main() -> None:
    rng = np.random.default_rng(0)
    durations, residuals = defaultdict(list), defaultdict(list)
    for _ in range(PERSON_COUNT):
        _, model, normals, points = problem = simulate_problem(rng)
        model_tree = KDTree(model)
        rotations = Rotation.from_rotvec(
            rng.normal(0, 1, (INITIAL_POSE_COUNT, 3)), degrees=True
        ).as_matrix()
        initial_poses = [make_transform(rotation, rng.normal(0, 1, 3)) for rotation in rotations]
        methods = (
            iter_rangegate_configurations,
            iter_small_gicp_configurations,
            iter_open3d_configurations,
        )
        for name, setting, register_points in chain(*(method(*problem) for method in methods)):
            register_points(initial_poses[0])
            durations[name, setting] += [
                time_call(register_points, initial_pose) for initial_pose in initial_poses
            ]
            for initial_pose in initial_poses:
                # One metric for all: distance to the exact nearest point's tangent plane.
                aligned = transform_points(register_points(initial_pose), points.T).T
                nearest = model_tree.query(aligned)[1]
                plane_distances = ((aligned - model[nearest]) * normals[nearest]).sum(1)
                residuals[name, setting].append(np.sqrt(np.mean(plane_distances**2)))
    results = defaultdict(list)
    for (name, setting), samples in durations.items():
        results[name].append((np.median(samples), np.median(residuals[name, setting]), setting))
    max_residual_mm = (1 + RESIDUAL_TOLERANCE) * max(
        min(residual_mm for _, residual_mm, _ in candidates) for candidates in results.values()
    )
    best = {
        name: min(candidate for candidate in candidates if candidate[1] <= max_residual_mm)
        for name, candidates in results.items()
    }
    print(
        f"ICP, {CONTROL_POINT_COUNT} points against {MODEL_POINT_COUNT:,}: "
        f"the fastest setting to reach {max_residual_mm:.3f} mm"
    )
    for name, (seconds, residual_mm, setting) in best.items():
        ratio = seconds / best["rangegate"][0]
        print(f"  {name:18} {seconds * 1e6:8.1f} µs {ratio:6.1f}x  {residual_mm:.3f} mm  {setting}")
    ratio = best["small_gicp"][0] / best["rangegate"][0]
    record_target_result(
        "ICP: small_gicp's time, at equal accuracy", f"{ratio:.1f}x", "2x", ratio >= 2
    )
