"""Rates a scanner's capture statistics, with a remedy for each that is out of limits."""

from typing import NamedTuple

import msgspec

FACE_WIDTH_MM = 140
# Real subjects at 0.8 m from a Kinect stayed within these limits, and nearly all were accepted.
# At 1.15 m most were outside them, and a quarter of their scans were rejected.
MAX_DISTANCE_MM = 1000
MAX_SPACING_MM = 2.6
MAX_NOISE_MM = 2.2
FINE_SPACING_MM = 2.0  # at this point spacing or finer, MAX_DISTANCE_MM does not apply
MIN_COLOR_FRACTION = 0.9
MAX_CLIPPED_FRACTION = 0.25


class FacesSeen(msgspec.Struct, frozen=True):
    """Capture statistics: medians over the most recent faces. They identify no person."""

    count: int
    distance_mm: int
    spacing_mm: float
    noise_mm: float
    colored: float  # the fraction of faces with color
    clipped: float  # the fraction of a face's pixels that were nearly black or white


class QualityRating(NamedTuple):
    what: str
    found: str
    remedy: str | None  # None if the measurement is within limits


def _build_rating(metric: str, measurement: str, *, is_ok: bool, remedy: str) -> QualityRating:
    return QualityRating(metric, measurement, None if is_ok else remedy)


def assess_capture_quality(statistics: FacesSeen) -> list[QualityRating]:
    """Rate the distance, noise, resolution and color in `statistics`."""
    is_near = statistics.distance_mm <= MAX_DISTANCE_MM
    has_color = statistics.colored >= MIN_COLOR_FRACTION
    if has_color:
        color_measurement = f"{statistics.clipped:.0%} too dark or bright"
        color_remedy = "light faces evenly from the front"
    else:
        color_measurement = f"in {statistics.colored:.0%} of frames"
        color_remedy = "switch colour on, over USB 3"
    return [
        _build_rating(
            "distance",
            f"{statistics.distance_mm / 1000:.2f} m",
            is_ok=is_near or statistics.spacing_mm <= FINE_SPACING_MM,
            remedy="have people stand at 0.6 to 0.8 m",
        ),
        _build_rating(
            "noise",
            f"{statistics.noise_mm:.1f} mm",
            is_ok=statistics.noise_mm <= MAX_NOISE_MM,
            remedy="have people stand closer, and keep sunlight off them",
        ),
        _build_rating(
            "size",
            f"{FACE_WIDTH_MM / statistics.spacing_mm:.0f} points across a face",
            is_ok=statistics.spacing_mm <= MAX_SPACING_MM,
            remedy="have people stand closer, or raise the depth resolution",
        ),
        _build_rating(
            "colour",
            color_measurement,
            is_ok=has_color and statistics.clipped <= MAX_CLIPPED_FRACTION,
            remedy=color_remedy,
        ),
    ]
