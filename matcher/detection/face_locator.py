"""Locate faces in a scan: detect, fit the morphable model, classify and measure quality."""

from dataclasses import replace

import numpy as np
from scipy import ndimage

from rangegate.matcher.arrays import DoubleArray, FloatArray
from rangegate.matcher.detection.attack_detection import compute_relief_pad_score
from rangegate.matcher.detection.face import Face, FaceQuality, compute_point_precision
from rangegate.matcher.detection.model_fitting import ModelFit, compute_anchors, fit_shape_model
from rangegate.matcher.detection.preprocessing import crop_face_points, estimate_noise_mm
from rangegate.matcher.detection.range_detector import detect_faces
from rangegate.matcher.detection.range_patches import fit_pinhole_intrinsics
from rangegate.matcher.geometry.block_statistics import pool_by_block
from rangegate.matcher.geometry.cylindrical_map import BLOCK_COUNT, BLOCK_GRID_SHAPE
from rangegate.matcher.geometry.icp import align_points, compute_radial_residuals
from rangegate.matcher.geometry.transforms import invert_transform, transform_points
from rangegate.matcher.model import COARSE_MODE_COUNT, Model, MorphableModel
from rangegate.matcher.scan import Scan

_MAX_FITTED_DETECTIONS = 4  # in descending order of score
_MIN_POINTS = 250  # to start a fit, and as inliers to accept it
# Thresholds on the face classifier's output.
_CONFIDENT_LOG_ODDS = 3.0
_MIN_LOG_ODDS = -1.5
_MIN_NOSE_SEPARATION_MM = 110.0  # closer detections belong to the same head
# At more oblique incidence, points are flying pixels or belong to the background.
_MIN_INCIDENCE_COSINE = 0.08
_MIN_RELIEF_SCORE = 0.18  # the flattest faces score about 0.25, nearly all sheets under 0.1


def locate_nearest_face(scan: Scan, model: Model) -> Face | None:
    """Return the face in `scan` that is nearest to the sensor, or None."""
    return next(iter(locate_faces(scan, model)), None)


def locate_faces(scan: Scan, model: Model) -> list[Face]:
    """Return all faces in `scan`, nearest first."""
    if (intrinsics := estimate_intrinsics(scan)) is None:
        return []
    faces = _detect_and_fit(scan, intrinsics, model, cropped=False)
    return faces or _detect_and_fit(scan, intrinsics, model, cropped=True)


def estimate_intrinsics(scan: Scan) -> DoubleArray | None:
    """Return (fx, fy, cx, cy) of `scan`, or None if no pinhole camera could have captured it."""
    intrinsics = fit_pinhole_intrinsics(scan.points, scan.valid)
    is_valid = np.isfinite(intrinsics).all() and np.abs(intrinsics[:2]).min() > 10
    return intrinsics if is_valid else None


def has_facial_relief(face: Face, model: Model) -> bool:
    return compute_relief_pad_score(face, model.shape_model) >= _MIN_RELIEF_SCORE


def score_face_fit(face: Face, log_odds: float, model: Model) -> float:
    """Return the log-odds that `face` is no false detection, given the detector's `log_odds`."""
    return float(compute_face_classifier_features(face, log_odds) @ model.face_classifier.weights)


def _detect_and_fit(scan: Scan, intrinsics: DoubleArray, model: Model, cropped: bool) -> list[Face]:
    """Fit the best detections, apply non-maximum suppression and reject flat surfaces."""
    scored_faces: list[tuple[float, Face]] = []
    detections = detect_faces(scan, intrinsics, model.detector, cropped)
    for log_odds, pose in detections[:_MAX_FITTED_DETECTIONS]:
        nose = invert_transform(pose)[:, 3]
        overlapping = [
            pair
            for pair in scored_faces
            if np.linalg.norm(pair[1].camera_to_face @ nose) < _MIN_NOSE_SEPARATION_MM
        ]
        has_confident_face = any(score > _CONFIDENT_LOG_ODDS for score, _ in scored_faces)
        is_suppressed = any(score > _CONFIDENT_LOG_ODDS for score, _ in overlapping)
        if is_suppressed or (has_confident_face and log_odds < 0):
            continue
        face = fit_face(scan, intrinsics, pose, model.shape_model)
        if face is not None:
            score = score_face_fit(face, log_odds, model)
            if score > max((other_score for other_score, _ in overlapping), default=_MIN_LOG_ODDS):
                scored_faces = [pair for pair in scored_faces if pair not in overlapping]
                scored_faces.append((score, face))
    best_score = max((score for score, _ in scored_faces), default=0)
    # When a confident face is present, a low-scoring detection is a hand or a shoulder.
    faces = [
        replace(face, is_confident=score >= _CONFIDENT_LOG_ODDS)
        for score, face in scored_faces
        if score >= min(best_score, _CONFIDENT_LOG_ODDS)
    ]
    faces = [face for face in faces if has_facial_relief(face, model)]
    return sorted(faces, key=lambda face: face.distance_mm)


def compute_face_classifier_features(face: Face, log_odds: float) -> DoubleArray:
    """Return the features that separate `face` from a false detection such as an ear or a fist.

    `log_odds` is the range detector's score.
    """
    noise_mm = min(face.quality.noise_mm, 5.0)
    coarse_coefficients = face.shape_coefficients[6:COARSE_MODE_COUNT]
    fine_coefficients = face.shape_coefficients[COARSE_MODE_COUNT:]
    features = np.array(
        [
            1.0,
            log_odds,
            np.linalg.norm(coarse_coefficients),
            np.linalg.norm(fine_coefficients),
            face.occluded_fraction,
            face.quality.coverage,
            np.log(face.fit_rmse_mm + 0.1),
        ]
    )
    return np.concatenate([features, features * noise_mm / (noise_mm + 1)])


def fit_face(
    scan: Scan, intrinsics: DoubleArray, pose: DoubleArray, shape_model: MorphableModel
) -> Face | None:
    """Fit `shape_model` to the points of `scan` around the initial `pose`.

    `pose` is modified in place. Return None if there are too few points or the fit diverges.
    """
    points, pixel_indices, laplacian, spacing_mm = crop_face_points(scan, intrinsics, pose)
    if len(pixel_indices) < _MIN_POINTS:
        return None
    control_points = np.ascontiguousarray(points[:, :: len(pixel_indices) // 200])
    align_points(
        control_points,
        shape_model.tangent_planes,
        pose,
        iteration_count=4,
        max_distance_mm=12.0,
        hybrid=False,
    )

    cells, residuals, weight = compute_radial_residuals(points, shape_model.tangent_planes, pose)
    view_direction = (pose[:3, 3] / np.linalg.norm(pose[:3, 3])).astype(np.float32)
    incidence = shape_model.tangent_planes.take(cells, 0)[:, :3] @ view_direction
    noise_mm = estimate_noise_mm(
        laplacian[(incidence > 0.6) & (weight > 0) & (np.abs(residuals) < 10)]
    )
    # Keep points outside the map, because the fit may move them onto it.
    retained = np.flatnonzero((incidence > _MIN_INCIDENCE_COSINE) | (weight == 0))
    points, pixel_indices = points.take(retained, 1), pixel_indices[retained]

    precision = np.full(len(retained), compute_point_precision(noise_mm), np.float32)
    fit = fit_shape_model(points, precision, pose, shape_model)
    inliers = np.flatnonzero(fit.inlier_mask)
    if len(inliers) < _MIN_POINTS or not np.isfinite(fit.pose).all():
        return None
    inlier_counts = np.bincount(fit.block_indices[inliers], minlength=BLOCK_COUNT)
    sampled_mask = inlier_counts.reshape(BLOCK_GRID_SHAPE) > 0
    # Low-resolution sampling skips some blocks. Closing keeps them from counting as occluded.
    measured_mask = ndimage.grey_closing(sampled_mask, 2).ravel() & shape_model.face_block_mask
    visible_mask = shape_model.block_normals @ view_direction > 0.45
    coverage = float(measured_mask.sum() / shape_model.face_block_mask.sum())
    return Face(
        scan=scan,
        camera_to_face=fit.pose,
        points=transform_points(fit.pose, points.take(inliers, 1)),
        pixel_indices=pixel_indices[inliers],
        block_indices=fit.block_indices[inliers],
        shape_coefficients=fit.shape_coefficients,
        landmarks=compute_anchors(fit.shape_coefficients, shape_model),
        quality=FaceQuality(coverage, spacing_mm, noise_mm),
        occluded_fraction=float((visible_mask & ~measured_mask).sum() / max(visible_mask.sum(), 1)),
        fit_rmse_mm=fit.fit_rmse_mm,
        block_heights=_measure_block_heights(points, fit, shape_model),
    )


def _measure_block_heights(
    points: FloatArray, fit: ModelFit, shape_model: MorphableModel
) -> FloatArray:
    """Return each block's mean height of `points` above the mean face, or NaN if it has none."""
    _, heights, weights = compute_radial_residuals(points, shape_model.tangent_planes, fit.pose)
    block_heights, block_weights = pool_by_block(fit.block_indices, heights, weights)
    return np.where(block_weights > 0, block_heights, np.float32(np.nan))
