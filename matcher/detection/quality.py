"""Sample quality limits for a detected face, and capture hints for the subject."""

from rangegate.matcher.detection.face import Face
from rangegate.matcher.detection.face_image import ImageDefect
from rangegate.matcher.parameters import PARAMETERS
from rangegate.matcher.results import CaptureHint
from rangegate.matcher.scan import Channel

# The score calibration was trained within these limits and is not valid beyond them.
MIN_COVERAGE = 0.3
MAX_OCCLUDED_FRACTION = 0.4
MAX_SPACING_MM = 4.5
MAX_NOISE_MM = 4.0
# At long range (from 1.15 m in simulation), a stereo camera's matching window is as wide as a nose.
# It blurs both facial detail and the measurable noise, so only the fit RMSE reveals it.
MAX_BLURRED_SPACING_MM = 3.0
_BLURRED_NOISE_MM = 1.0
_BLURRED_NOISE_RATIO = 1.5  # effective noise over measured noise


def get_max_spacing_mm(face: Face) -> float:
    """Return the point spacing limit for `face`, which is lower for a blurred scan."""
    noise_mm = face.quality.noise_mm
    is_blurred = (
        noise_mm < _BLURRED_NOISE_MM and face.effective_noise_mm > _BLURRED_NOISE_RATIO * noise_mm
    )
    return MAX_BLURRED_SPACING_MM if is_blurred else MAX_SPACING_MM


def meets_quality_limits(face: Face) -> bool:
    coverage, spacing_mm, noise_mm = face.quality
    is_complete = coverage >= MIN_COVERAGE and face.occluded_fraction <= MAX_OCCLUDED_FRACTION
    return is_complete and spacing_mm <= get_max_spacing_mm(face) and noise_mm <= MAX_NOISE_MM


def get_capture_hint(face: Face) -> CaptureHint | None:
    """Return how the subject can improve the capture, or None.

    The hint depends only on `face`, so it reveals nothing about the gallery to an impostor.
    """
    defect = get_best_image_defect(face)
    if face.covered_region or defect is ImageDefect.EYES_COVERED:
        return CaptureHint.UNCOVER_FACE
    # Checked before the occluded fraction, because sparse sampling resembles occlusion.
    if face.quality.spacing_mm > MAX_BLURRED_SPACING_MM:
        return CaptureHint.CLOSER
    if face.occluded_fraction > 0.15:
        return CaptureHint.UNCOVER_FACE
    if defect is ImageDefect.BLANK and _is_black(face):
        return CaptureHint.TOO_DARK
    if face.off_axis_angle_deg > 30:
        return CaptureHint.FACE_THE_SCANNER
    if defect is ImageDefect.BLURRED:
        return CaptureHint.HOLD_STILL
    if defect is ImageDefect.DARK:
        return CaptureHint.TOO_DARK
    if face.quality.spacing_mm > 2.5 or face.quality.noise_mm > 1.8:
        return CaptureHint.CLOSER
    return None


def get_best_image_defect(face: Face) -> ImageDefect | None:
    """Return the defect of the best image of `face`, or None if it has a good image or none."""
    defects = []
    for image in filter(None, map(face.get_image, Channel)):
        if image.defect is None:
            return None
        defects.append(image.defect)
    return max(defects, key=list(ImageDefect).index, default=None)


def _is_black(face: Face) -> bool:
    images = filter(None, map(face.get_image, Channel))
    return all(image.pixels.mean() < PARAMETERS.dark_highlight_level for image in images)
