"""Diagnose a wrong sensor setting, a covered face or a defective image from a scan.

The results are used only in messages: recognition never rescales a face.
"""

import numpy as np

from rangegate.matcher.detection.face import CoveredRegion, Face
from rangegate.matcher.detection.face_image import ImageDefect
from rangegate.matcher.detection.face_locator import locate_nearest_face
from rangegate.matcher.detection.quality import get_best_image_defect, meets_quality_limits
from rangegate.matcher.model import COARSE_MODE_COUNT, Model
from rangegate.matcher.results import Diagnosis, diagnose_rotation
from rangegate.matcher.scan import Channel, Scan

# Ratios between common depth scales and units: 1,000, 4,000, 5,000 or 10,000 per meter, centimeters
# and inches.
_UNIT_SCALE_FACTORS = (2, 2.5, 4, 5, 10, 25.4)
_SMALL_SCALE_FACTORS = (0.8, 1.25)
_FOCAL_SCALE_FACTORS = (0.85, 1.15)
# Limits on the Mahalanobis distance from the mean face, in standard deviations.
_MAX_TYPICAL_NORM = 4.5
_MAX_PLAUSIBLE_NORM = 8.0  # clutter may exceed it, as does about one real face in seven
_MAX_NORM_RATIO = 0.8  # a correction must reduce the distance to this fraction
_MAX_OFF_AXIS_DEG = 45  # a profile view does not constrain the face's width

_DIAGNOSES_BY_DEFECT = {
    ImageDefect.BLANK: Diagnosis(
        "the picture is blank", "light the face, and check the camera's exposure"
    ),
    ImageDefect.EYES_COVERED: Diagnosis(
        "the face is covered at the eyes", "have them remove any sunglasses, and light the eyes"
    ),
    ImageDefect.BLURRED: Diagnosis(
        "the face is blurred", "have them hold still, or add light to shorten the exposure"
    ),
    ImageDefect.DARK: Diagnosis(
        "the face is too dark", "light it from the front, and keep windows out of the picture"
    ),
    ImageDefect.PROJECTOR_DOTS: Diagnosis(
        "the picture shows the projector's dots", "capture infrared with the projector off"
    ),
}


def diagnose_scan(scan: Scan, face: Face | None, model: Model) -> Diagnosis | None:
    """Return the likely reason why `scan` has no usable face, or what is wrong with its `face`."""
    if face is not None and (face.covered_region or meets_quality_limits(face)):
        return diagnose_covering(face) or _diagnose_face_size(face, model) or diagnose_images(face)
    candidates = {
        diagnose_rotation(degrees): candidate
        for degrees, candidate in _locate_in_rotations(scan, model).items()
    }
    reciprocals = [1 / factor for factor in _UNIT_SCALE_FACTORS]
    for factor in (*_UNIT_SCALE_FACTORS, *reciprocals, *_SMALL_SCALE_FACTORS):
        scale_error = (
            f"{1 / factor:.3g} times too large" if factor < 1 else f"{factor:.3g} times too small"
        )
        diagnosis = Diagnosis(
            f"the scan seems {scale_error}", "check the depth scale (depth_scale) or the units"
        )
        candidates[diagnosis] = _locate_in_scaled_scan(scan, (factor,) * 3, model)
    return _select_best_hypothesis(candidates, face)


def diagnose_covering(face: Face) -> Diagnosis | None:
    """Return what covers `face`, according to its range data or any of its images."""
    if face.covered_region is CoveredRegion.MOUTH:
        return Diagnosis(
            "the face is covered at the nose or mouth", "have them remove any mask or scarf"
        )
    images = filter(None, map(face.get_image, Channel))
    if face.covered_region or any(image.defect is ImageDefect.EYES_COVERED for image in images):
        return _DIAGNOSES_BY_DEFECT[ImageDefect.EYES_COVERED]
    return None


def diagnose_images(face: Face) -> Diagnosis | None:
    """Return what is wrong with even the best image of `face`."""
    if defect := get_best_image_defect(face):
        return _DIAGNOSES_BY_DEFECT[defect]
    if face.is_color_realigned:
        return Diagnosis(
            "the colour is not registered to the depth", "align the two in the camera's software"
        )
    return None


def estimate_scan_rotation(scan: Scan, face: Face | None, model: Model) -> int | None:
    """Return the clockwise rotation in degrees that gives `scan` a usable face, if any."""
    return _select_best_hypothesis(_locate_in_rotations(scan, model), face)


def _locate_in_rotations(scan: Scan, model: Model) -> dict[int, Face | None]:
    return {
        degrees: locate_nearest_face(scan.rotate_clockwise(degrees), model)
        for degrees in (90, 180, 270)
    }


def _select_best_hypothesis[Hypothesis](
    candidates: dict[Hypothesis, Face | None], face: Face | None
) -> Hypothesis | None:
    """Return the key of the most typical of `candidates`, if it clearly improves on `face`."""
    norms = {
        hypothesis: _compute_mahalanobis_norm(candidate)
        for hypothesis, candidate in candidates.items()
        if candidate and meets_quality_limits(candidate)
    }
    best = min(norms, key=norms.__getitem__, default=None)
    max_norm = _MAX_PLAUSIBLE_NORM
    if face:
        max_norm = min(_MAX_NORM_RATIO * _compute_mahalanobis_norm(face), max_norm)
    return best if best and norms[best] < max_norm else None


def _diagnose_face_size(face: Face, model: Model) -> Diagnosis | None:
    original_norm = _compute_mahalanobis_norm(face)
    if original_norm < _MAX_TYPICAL_NORM or face.off_axis_angle_deg > _MAX_OFF_AXIS_DEG:
        return None
    axis_scales = [(scale,) * 3 for scale in _SMALL_SCALE_FACTORS]
    axis_scales += [(scale, scale, 1.0) for scale in _FOCAL_SCALE_FACTORS]
    norms = {
        factors: _compute_mahalanobis_norm(scaled_face)
        for factors in axis_scales
        if (scaled_face := _locate_in_scaled_scan(face.scan, factors, model))
    }
    best = min(norms, key=norms.__getitem__, default=None)
    if best is None or norms[best] >= _MAX_NORM_RATIO * original_norm:
        return None
    size = "large" if best[0] < 1 else "small"
    return Diagnosis(
        f"the face's size seems off, too {size}", "check the focal length, depth scale and units"
    )


def _locate_in_scaled_scan(scan: Scan, factors: tuple[float, ...], model: Model) -> Face | None:
    return locate_nearest_face(
        Scan.from_points(scan.points * np.array(factors, np.float32), scan.valid), model
    )


def _compute_mahalanobis_norm(face: Face) -> float:
    return float(np.linalg.norm(face.shape_coefficients[:COARSE_MODE_COUNT]))
