"""Train the morphable model on ear-to-ear maps of synthetic heads, and its anchor regressor."""

from dataclasses import replace
from typing import get_args

import numpy as np
from scipy import ndimage
from sklearn.linear_model import Ridge
from sklearn.utils.extmath import randomized_svd

from rangegate.common.process_pool import map_in_processes
from rangegate.lab.simulator import SENSORS, capture, sample_expression_vertices
from rangegate.lab.simulator.expressions import Expression
from rangegate.lab.simulator.population import Population, sample_probe_shot
from rangegate.lab.simulator.synthetic_templates import render_cylindrical_map
from rangegate.matcher.arrays import BoolArray, DoubleArray, FloatArray
from rangegate.matcher.detection.face_locator import fit_face
from rangegate.matcher.detection.model_fitting import FOREHEAD_BLOCK_ROWS, TWIST_UNITS
from rangegate.matcher.detection.range_patches import fit_pinhole_intrinsics
from rangegate.matcher.geometry.cylindrical_map import (
    AXIS_Z_MM,
    BLOCK_COUNT,
    BLOCK_GRID_SHAPE,
    CELL_COUNT,
    CELL_TO_BLOCK,
    MAP_COLUMNS,
    MAP_ROWS,
    compute_block_means,
    compute_tangent_planes,
    radius_map_to_points,
)
from rangegate.matcher.geometry.icp import align_points
from rangegate.matcher.geometry.transforms import invert_transform, make_transform, transform_points
from rangegate.matcher.model import COARSE_MODE_COUNT, MorphableModel

COEFFICIENT_COUNT = 160
_MID_FACE_MM = -16.0


def fit_anchor_regressor(
    population: Population, subject_count: int, shape_model: MorphableModel
) -> FloatArray:
    """Regress the true anchors on the coefficients of `shape_model` fitted to partial views."""

    def generate_examples(index: int) -> list[tuple[FloatArray, FloatArray]]:
        person, rng = population.sample_person(subject_count + index)
        pairs = []
        for sensor in ("vivid", str(rng.choice(["vivid", "tof", "stereo"]))):
            result = capture(
                person, sample_probe_shot(sensor, rng), SENSORS[sensor], rng, color=False
            )
            intrinsics = fit_pinhole_intrinsics(result.scan.points, result.scan.valid)
            pose = invert_transform(make_transform(result.rotation, result.anchors[0]))
            if face := fit_face(result.scan, intrinsics, pose, shape_model):
                anchors = transform_points(face.camera_to_face, result.anchors.T)
                pairs.append((face.shape_coefficients, anchors.ravel()))
        return pairs

    pairs = [
        pair
        for person in map_in_processes(generate_examples, subject_count, "Anchors")
        for pair in person
    ]
    coefficients, targets = map(np.array, zip(*pairs, strict=True))
    ridge = Ridge(alpha=30).fit(coefficients, targets)
    return np.column_stack([ridge.coef_, ridge.intercept_]).astype(np.float32)


def train_morphable_model(population: Population, subject_count: int) -> MorphableModel:
    """Train the model on `subject_count` subjects of `population`, in every expression."""
    mean_map: FloatArray = np.zeros((MAP_ROWS, MAP_COLUMNS), np.float32)
    planes = None
    # Alternate registration and averaging: each mean improves the next registration.
    for _ in range(3):
        maps = np.array(
            [
                _render_registered_map(population, index, "neutral", planes)
                for index in range(min(subject_count, 200))
            ]
        )
        mean_map = maps.sum(0) / np.maximum((maps > 0).sum(0), 1).astype(np.float32)
        mean_map = ndimage.gaussian_filter(mean_map, 0.8)
        face_mask = _compute_face_mask(mean_map)
        planes = compute_tangent_planes(
            mean_map * face_mask[CELL_TO_BLOCK].reshape(MAP_ROWS, MAP_COLUMNS)
        )

    def compute_block_heights(subject_id: int) -> list[FloatArray]:
        scans = (
            _render_registered_map(population, subject_id, expression, planes)
            for expression in get_args(Expression)
        )
        return [
            compute_block_means(np.clip(radius_map - mean_map, -25, 25) * (radius_map > 0))
            for radius_map in scans
        ]

    heights = (
        np.concatenate(map_in_processes(compute_block_heights, subject_count, "Morphable model"))
        * face_mask
    )
    shape_model = _fit_factor_analysis(
        heights, _compute_rigid_modes(mean_map) * face_mask[:, None], mean_map, face_mask
    )
    return replace(
        shape_model, anchor_regressor=fit_anchor_regressor(population, subject_count, shape_model)
    )


def _render_registered_map(
    population: Population, subject_id: int, expression: Expression, planes: FloatArray | None
) -> FloatArray:
    """Render a subject's radius map, registered to the tangent `planes` if they are given."""
    person, rng = population.sample_person(subject_id)
    vertices = np.ascontiguousarray(sample_expression_vertices(person, expression, rng).T)
    head_model = person.head_model
    [radius_map] = render_cylindrical_map(vertices, head_model.triangles)
    if planes is not None:
        pose = np.eye(4)
        control_points = radius_map_to_points(radius_map).take(np.flatnonzero(radius_map)[::23], 1)
        align_points(
            control_points, planes, pose, iteration_count=12, max_distance_mm=15.0, hybrid=False
        )
        # ICP shifts a short face vertically. The model fits best with the eyes and nose aligned.
        anchor_y = transform_points(pose, vertices[:, head_model.anchor_indices])[1]
        pose[1, 3] += _MID_FACE_MM - (anchor_y[0] + anchor_y[1:].mean()) / 2
        vertices = transform_points(pose, vertices)
        [radius_map] = render_cylindrical_map(vertices, head_model.triangles)
    return radius_map


def _compute_face_mask(mean_map: FloatArray) -> BoolArray:
    """Return the blocks from forehead to chin, bounded at the sides by the hairline and jaw."""
    x, y, z = compute_block_means(
        radius_map_to_points(mean_map).T.reshape(MAP_ROWS, MAP_COLUMNS, 3)
    ).T
    angle = np.abs(np.degrees(np.arctan2(x, AXIS_Z_MM - z)))
    below_hair = y > -78 + np.maximum(angle - 44, 0) * 1.3
    above_jaw = y < 76 - np.maximum(angle - 18, 0) * 0.62
    border_mask = np.ones(BLOCK_GRID_SHAPE, bool)
    border_mask[1:-1, 1:-1] = False
    return np.asarray(below_hair & above_jaw & ~border_mask.ravel())


def _compute_rigid_modes(mean_map: FloatArray) -> FloatArray:
    """Return the derivative of each block's radius with respect to the six twist parameters."""
    points = radius_map_to_points(mean_map).T
    normals = compute_tangent_planes(mean_map)[:CELL_COUNT, :3]
    radial = (points - [0, 0, AXIS_Z_MM]) * [1, 0, 1]
    slope_cosine = (normals * radial).sum(1) / np.linalg.norm(radial, axis=1)
    jacobian = np.hstack([np.cross(points, normals), normals]) * TWIST_UNITS
    # Weighted by the squared cosine of the slope, as the matcher pools residuals.
    pooled = compute_block_means(
        (jacobian * slope_cosine[:, None]).reshape(MAP_ROWS, MAP_COLUMNS, 6)
    )
    weight = compute_block_means((slope_cosine**2).reshape(MAP_ROWS, MAP_COLUMNS))
    return np.asarray(pooled / np.maximum(weight, 1e-3)[:, None], np.float32)


def _fit_factor_analysis(
    heights: FloatArray, rigid_modes: FloatArray, mean_map: FloatArray, face_mask: BoolArray
) -> MorphableModel:
    """Factorize `heights` by repeated PCA, with each block scaled by its residual variance."""
    variance: DoubleArray = np.ones(BLOCK_COUNT)
    for _ in range(3):
        scale = np.sqrt(variance)
        scores, singular_values, components = randomized_svd(
            heights / scale, COEFFICIENT_COUNT - 6, random_state=0
        )
        modes = components.T * singular_values * scale[:, None]
        variance = ((heights - scores @ modes.T) ** 2).mean(0) + 0.25**2
    coarse_count = COARSE_MODE_COUNT - 6
    coarse_fit = scores[:, :coarse_count] @ modes[:, :coarse_count].T
    coarse_variance = ((heights - coarse_fit) ** 2).mean(0) + 0.4**2
    # The coarse fit detects hair by its residuals, so it must not follow the upper forehead.
    coarse_variance.reshape(BLOCK_GRID_SHAPE)[:FOREHEAD_BLOCK_ROWS] += (
        np.linspace(7, 0, FOREHEAD_BLOCK_ROWS)[:, None] ** 2
    )
    return MorphableModel(
        extended_mean=mean_map,
        face_block_mask=face_mask,
        modes=np.ascontiguousarray(
            np.hstack([rigid_modes, modes / len(heights) ** 0.5]), np.float32
        ),
        coarse_residual_variance=coarse_variance.astype(np.float32),
        residual_variance=variance.astype(np.float32),
        anchor_regressor=np.zeros((15, COEFFICIENT_COUNT + 1), np.float32),
    )
