"""Bins comparisons by quality and pose. Each bin has its own impostor score distribution."""

from bisect import bisect
from enum import IntEnum
from typing import NamedTuple, Self

from rangegate.matcher.detection.face import Face
from rangegate.matcher.parameters import PARAMETERS
from rangegate.matcher.templates.template import Template


class QualityLevel(IntEnum):
    """The quality of range data, measured on the face itself."""

    FINE = 0  # a laser scanner
    MEDIUM = 1  # a stereo camera at close range
    COARSE = 2  # a time-of-flight camera
    ROUGH = 3  # a time-of-flight camera at long range

    @classmethod
    def from_noise(cls, effective_noise_mm: float) -> Self:
        return cls(bisect(PARAMETERS.quality_level_edges_mm, effective_noise_mm))


class PoseBin(IntEnum):
    """The face's off-axis angle from the sensor, in any direction."""

    FACING = 0
    TURNED = 1
    PROFILE = 2

    @classmethod
    def from_face(cls, face: Face) -> Self:
        return cls(bisect(PARAMETERS.pose_bin_edges_deg, face.off_axis_angle_deg))


class CaptureConditions(NamedTuple):
    quality_level: QualityLevel  # of the noisier of the two scans
    pose_bin: PoseBin  # of the probe
    # Whether either scan is fine, so that adding noise to a mask cannot select the coarse limits.
    has_fine_scan: bool
    has_strict_attack_limit: bool

    @classmethod
    def from_pair(cls, face: Face, template: Template) -> Self:
        levels = (
            QualityLevel.from_noise(face.effective_noise_mm),
            QualityLevel.from_noise(template.effective_noise_mm),
        )
        has_fine_scan = QualityLevel.FINE in levels
        has_enough_views = template.total_view_count >= PARAMETERS.min_views_for_strict_attack_rate
        return cls(
            quality_level=max(levels),
            pose_bin=PoseBin.from_face(face),
            has_fine_scan=has_fine_scan,
            has_strict_attack_limit=has_fine_scan or has_enough_views,
        )
