"""Uses the landmarks in a scan's images to find faces, correct fits and register color.

An image only proposes where a face is. The range data must still show a face's relief there.
"""

from dataclasses import replace

import numpy as np

from rangegate.matcher.arrays import ComplexPoints, DoubleArray, FloatArray, IndexArray, PixelArray
from rangegate.matcher.detection.face import Face
from rangegate.matcher.detection.face_crop import (
    REFERENCE_LANDMARKS,
    Similarity,
    Window,
    compute_alignment_landmarks,
    compute_source_window,
    fit_similarity_transform,
    warp_image,
)
from rangegate.matcher.detection.face_image import (
    correct_dark_image,
    render_window,
    sample_pixel_indices,
)
from rangegate.matcher.detection.face_locator import (
    estimate_intrinsics,
    fit_face,
    has_facial_relief,
    score_face_fit,
)
from rangegate.matcher.detection.image_detector import ImageDetector
from rangegate.matcher.detection.model_fitting import compute_anchors
from rangegate.matcher.detection.range_patches import find_protruding_points
from rangegate.matcher.geometry.transforms import invert_transform, solve_procrustes
from rangegate.matcher.model import Model
from rangegate.matcher.parameters import PARAMETERS
from rangegate.matcher.scan import Channel, Scan

_MAX_SEARCH_DEPTH_MM = 1600.0
_SEARCH_FOCAL_LENGTH_PX = 300.0  # a face at that depth is then 26 pixels wide
_SEARCH_MARGIN_MM = 100.0
_MAX_SEARCH_SIZE_PX = 640

# A known face is checked in a square of about 30 cm, in which it has half a face crop's scale.
_CHECK_SIZE_PX = 96
_CHECK_LANDMARKS = 0.55 * (REFERENCE_LANDMARKS - REFERENCE_LANDMARKS.mean()) + _CHECK_SIZE_PX * (
    0.5 + 0.55j
)
_LANDMARK_SPREAD_MM = 40.0  # RMS distance of an average face's five landmarks from their centroid
_MAX_SAME_HEAD_DISTANCE_MM = 160.0  # between two nose tips, of which one may be on hair or an ear
_MAX_LANDMARK_DEPTH_MM = 70.0  # from the face's median depth; beyond it is background


def correct_faces(
    scan: Scan, faces: list[Face], model: Model, detector: ImageDetector
) -> list[Face]:
    """Check the range detector's `faces` against the images of `scan`. Return them nearest first.

    Unless the images confirm them all, they are searched for faces that it missed or misplaced.
    """
    results = {face: _reconcile_with_images(face, model, detector) for face in faces}
    corrected = [result for result in results.values() if result]
    unconfirmed = [face for face, result in results.items() if not result]
    if unconfirmed or not faces:
        for face in _locate_faces_from_images(scan, model, detector):
            if not any(_is_same_head(face, other) for other in corrected):
                corrected.append(face)
                unconfirmed = [other for other in unconfirmed if not _is_same_head(face, other)]
    if corrected:  # beside a confirmed face, a doubtful detection is hair or a shoulder
        unconfirmed = [face for face in unconfirmed if face.is_confident]
    return sorted(corrected + unconfirmed, key=lambda face: face.distance_mm)


def _locate_faces_from_images(scan: Scan, model: Model, detector: ImageDetector) -> list[Face]:
    """Return the faces that an image of `scan` shows and its range confirms."""
    channels = [channel for channel in reversed(Channel) if scan.has_channel(channel)]
    if not channels or (intrinsics := estimate_intrinsics(scan)) is None:
        return []
    if (window := _find_search_window(scan, intrinsics)) is None:
        return []
    window_shape = np.array(scan.valid[window].shape)
    reduction = max(
        abs(intrinsics[0]) / _SEARCH_FOCAL_LENGTH_PX, window_shape.max() / _MAX_SEARCH_SIZE_PX, 1
    )
    to_scan = Similarity(reduction, complex(window[1].start, window[0].start))
    search_shape = tuple(np.ceil(window_shape / reduction).astype(int).tolist())
    near_mask = scan.valid & (scan.points[..., 2] < _MAX_SEARCH_DEPTH_MM)
    metered_indices = np.flatnonzero(near_mask).astype(np.int32)

    # Infrared comes first, since it is always registered and does not depend on the room's light.
    for channel in channels:
        pixels = _render_for_detector(scan, channel, window, metered_indices)
        image = warp_image(pixels, to_scan.relative_to(window), search_shape)
        faces: list[Face] = []
        for _, landmarks in detector.detect_faces(image):
            face = _fit_face_to_landmarks(scan, intrinsics, to_scan.apply(landmarks), model)
            if face and not any(_is_same_head(face, other) for other in faces):
                faces.append(face)
        if faces:
            return faces
    return []


def _reconcile_with_images(face: Face, model: Model, detector: ImageDetector) -> Face | None:
    """Return `face`, corrected if need be, or None if no image confirms it.

    If an image's landmarks disagree with the anchors, either the fit has slid off the features, or
    the color image is not registered to the depth.
    """
    if face.effective_noise_mm < PARAMETERS.quality_level_edges_mm[0]:
        return face  # on a fine scan the fit is reliable, and the shape decides almost alone
    for channel in filter(face.scan.has_channel, Channel):
        landmarks = _detect_landmarks_near(face, channel, detector)
        if landmarks is None:
            continue
        if _is_registered(face, landmarks):
            return face
        if refitted := _refit_face(face, landmarks, model):
            return refitted
        if channel is Channel.COLOR:
            return _register_color(face, landmarks)
    return None


def _find_search_window(scan: Scan, intrinsics: DoubleArray) -> Window | None:
    """Return the pixels around all head-sized protrusions in range, or None if there are none."""
    seeds = find_protruding_points(scan.points, scan.valid, intrinsics)
    x, y, z = seeds[seeds[:, 2] < _MAX_SEARCH_DEPTH_MM].T
    if not len(z):
        return None
    fx, fy, cx, cy = intrinsics
    margins = np.array([[-_SEARCH_MARGIN_MM], [_SEARCH_MARGIN_MM]])
    rows, columns = (
        np.clip([pixels.min(), pixels.max()], (0, 1), (length - 1, length)).astype(int).tolist()
        for pixels, length in zip(
            (fy * (y + margins) / z + cy, fx * (x + margins) / z + cx),
            scan.valid.shape,
            strict=True,
        )
    )
    return slice(*rows), slice(*columns)


def _detect_landmarks_near(
    face: Face, channel: Channel, detector: ImageDetector
) -> ComplexPoints | None:
    """Return the landmarks that `detector` finds at `face` in `channel`, in the scan's pixels."""
    scan = face.scan
    to_scan = fit_similarity_transform(face.image_landmarks, _CHECK_LANDMARKS).invert()
    window = compute_source_window(to_scan, _CHECK_SIZE_PX, scan.valid.shape)
    pixels = _render_for_detector(scan, channel, window, face.pixel_indices)
    image = warp_image(pixels, to_scan.relative_to(window), (_CHECK_SIZE_PX, _CHECK_SIZE_PX))
    for _, check_landmarks in detector.detect_faces(image):
        landmarks = to_scan.apply(check_landmarks)
        offset_mm, scale_ratio = _measure_disagreement(face, landmarks)
        # Anything further away is a neighbor, or a photograph held beside the head.
        if (
            offset_mm <= PARAMETERS.max_image_offset_mm
            and scale_ratio <= PARAMETERS.max_image_scale
        ):
            return landmarks
    return None


def _measure_disagreement(face: Face, landmarks: ComplexPoints) -> tuple[float, float]:
    """Return the offset of `landmarks` from `face` in mm, and their size ratio, at least 1."""
    expected = face.image_landmarks
    offset_mm = abs((landmarks - expected).mean()) * _LANDMARK_SPREAD_MM / expected.std()
    size_ratio = float(landmarks.std() / expected.std())
    return float(offset_mm), max(size_ratio, 1 / size_ratio)


def _is_registered(face: Face, landmarks: ComplexPoints) -> bool:
    offset_mm, scale_ratio = _measure_disagreement(face, landmarks)
    profile_fraction = np.sin(np.radians(face.off_axis_angle_deg)) ** 2
    max_offset_mm = (
        PARAMETERS.registered_offset_mm + PARAMETERS.profile_offset_mm * profile_fraction
    )
    return bool(offset_mm <= max_offset_mm) and scale_ratio <= PARAMETERS.registered_scale


def _refit_face(face: Face, landmarks: ComplexPoints, model: Model) -> Face | None:
    """Return a fit that starts at `landmarks`, if it stays there and fits the range better."""
    intrinsics = estimate_intrinsics(face.scan)
    assert intrinsics is not None
    refitted = _fit_face_to_landmarks(face.scan, intrinsics, landmarks, model)
    if refitted is None or not _is_registered(refitted, landmarks):
        return None
    is_better = score_face_fit(refitted, 0, model) > score_face_fit(face, 0, model)
    return refitted if is_better else None


def _register_color(face: Face, landmarks: ComplexPoints) -> Face:
    """Warp the color image of `face`, so that its `landmarks` lie on those of the range data."""
    scan = face.scan
    assert scan.color is not None
    scale, _ = fit_similarity_transform(face.image_landmarks, landmarks)
    # Two cameras on one mount differ in position and field of view, but hardly in roll. A size
    # ratio within the landmarks' own error is not corrected.
    _, scale_ratio = _measure_disagreement(face, landmarks)
    scale = abs(scale) if scale_ratio > PARAMETERS.registered_scale else 1.0
    to_color = Similarity(scale, complex(landmarks.mean() - scale * face.image_landmarks.mean()))
    color = warp_image(scan.color, to_color, scan.valid.shape)
    return replace(face, scan=scan.with_color(color), is_color_realigned=True)


def _fit_face_to_landmarks(
    scan: Scan, intrinsics: DoubleArray, landmarks: ComplexPoints, model: Model
) -> Face | None:
    """Fit the shape model from the pose of `landmarks`. Return None unless it shows relief."""
    points = _back_project_landmarks(scan, intrinsics, landmarks)
    if points is None:
        return None
    shape_model = model.shape_model
    mean_anchors = compute_anchors(np.zeros(shape_model.modes.shape[1], np.float32), shape_model)
    pose = solve_procrustes(points, compute_alignment_landmarks(mean_anchors))
    face = fit_face(scan, intrinsics, pose, shape_model)
    return face if face and has_facial_relief(face, model) else None


def _back_project_landmarks(
    scan: Scan, intrinsics: DoubleArray, landmarks: ComplexPoints
) -> FloatArray | None:
    """Return the 3 x 5 points at `landmarks`, or None if `scan` has no depth around them."""

    def get_depths(center: complex, radius_px: float) -> FloatArray:
        corners = np.array([center - radius_px * (1 + 1j), center + (radius_px + 1) * (1 + 1j)])
        (top, bottom), (left, right) = np.rint([corners.imag, corners.real]).clip(0).astype(int)
        depths = scan.points[top:bottom, left:right, 2]
        return np.asarray(depths[depths > 0])

    spread_px = float(landmarks.std())
    face_depths = get_depths(complex(landmarks.mean()), spread_px / 2)
    if not len(face_depths):
        return None
    face_depth = np.median(face_depths)
    z = np.full(len(landmarks), face_depth)
    for index, landmark in enumerate(landmarks):
        depths = get_depths(landmark, spread_px / 8)
        if len(depths := depths[np.abs(depths - face_depth) < _MAX_LANDMARK_DEPTH_MM]):
            z[index] = np.median(depths)
    fx, fy, cx, cy = intrinsics
    return np.stack([(landmarks.real - cx) * z / fx, (landmarks.imag - cy) * z / fy, z])


def _is_same_head(face: Face, other: Face) -> bool:
    nose = invert_transform(face.camera_to_face)[:, 3]
    return bool(np.linalg.norm(other.camera_to_face @ nose) < _MAX_SAME_HEAD_DISTANCE_MM)


def _render_for_detector(
    scan: Scan, channel: Channel, window: Window, subject_pixel_indices: IndexArray
) -> PixelArray:
    """Return `window` in `channel`, brightened if it is dark at `subject_pixel_indices`."""
    pixels, _ = render_window(scan, channel, window, subject_pixel_indices)
    if channel is Channel.INFRARED:
        return pixels
    assert scan.color is not None
    levels = np.sort(scan.color.reshape(-1, 3)[sample_pixel_indices(subject_pixel_indices), 1])
    return correct_dark_image(pixels, levels[len(levels) // 10], levels[3 * len(levels) // 4])
