"""The detected and registered face, which is the input of every later stage."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rangegate.matcher.arrays import ComplexPoints, DoubleArray, FloatArray, IndexArray, PixelArray
from rangegate.matcher.detection.face_crop import compute_alignment_landmarks, project_points
from rangegate.matcher.detection.face_image import (
    FaceImage,
    ImageDefect,
    extract_color_frame_image,
    extract_face_image,
)
from rangegate.matcher.geometry.transforms import invert_transform, transform_points
from rangegate.matcher.scan import Channel, Scan

ANCHOR_NAMES = (
    "nose_tip",
    "right_eye_outer",
    "right_eye_inner",
    "left_eye_inner",
    "left_eye_outer",
)

_FIT_RMSE_PER_NOISE = 0.75  # ratio for independent per-pixel noise


class HeadPose(NamedTuple):
    """Head rotation in degrees.

    Positive yaw is to the subject's left, positive pitch lowers the chin, and positive roll is
    clockwise in the image.
    """

    yaw: float
    pitch: float
    roll: float


class FaceQuality(NamedTuple):
    coverage: float  # measured fraction of the whole face, ear to ear
    spacing_mm: float
    noise_mm: float


class CoveredRegion(StrEnum):
    EYES = "eyes"
    MOUTH = "mouth"


@dataclass(frozen=True, eq=False, repr=False)
class Face:
    scan: Scan
    camera_to_face: DoubleArray  # 4 x 4 rigid transform
    points: FloatArray  # 3 x n, in the face frame; skin only
    pixel_indices: IndexArray  # flat index of each point in the scan
    block_indices: IndexArray  # block of the cylindrical map that contains each point
    shape_coefficients: FloatArray  # of the morphable model
    landmarks: FloatArray  # 3 x 5 anchors, in the face frame
    quality: FaceQuality
    occluded_fraction: float  # of the sensor-facing surface: occluded or missing
    fit_rmse_mm: float
    block_heights: FloatArray  # above the mean face, outliers included; NaN where unmeasured
    is_confident: bool = False  # whether the range data alone leaves no doubt that it is a face
    covered_region: CoveredRegion | None = None  # as the range data shows
    is_color_realigned: bool = False  # whether `scan.color` was warped to register it

    @property
    def anchors_in_camera_frame(self) -> dict[str, tuple[float, float, float]]:
        """The position of each anchor in the camera frame, by name."""
        positions = transform_points(
            invert_transform(self.camera_to_face), self.landmarks
        ).T.tolist()
        return {name: (x, y, z) for name, (x, y, z) in zip(ANCHOR_NAMES, positions, strict=True)}

    @property
    def pose(self) -> HeadPose:
        x_axis, _, z_axis = self.camera_to_face[:3, :3]
        yaw, pitch = np.arctan2(-z_axis[0], z_axis[2]), -np.arcsin(np.clip(z_axis[1], -1, 1))
        roll = np.arctan2(x_axis[1], self.camera_to_face[1, 1])
        return HeadPose(*np.degrees([yaw, pitch, roll]).tolist())

    @cached_property
    def view_direction(self) -> FloatArray:
        """The unit vector towards the sensor, in the face frame."""
        return (self.camera_to_face[:3, 3] / self.distance_mm).astype(np.float32)

    @cached_property
    def off_axis_angle_deg(self) -> float:
        """The angle between the face's forward axis and the direction to the sensor."""
        return float(np.degrees(np.arccos(np.clip(-self.view_direction[2], -1, 1))))

    @property
    def effective_noise_mm(self) -> float:
        """The depth noise, including the correlated noise of a stereo camera.

        That noise is too smooth to measure locally, but it raises `fit_rmse_mm`.
        """
        return max(self.quality.noise_mm, self.fit_rmse_mm / _FIT_RMSE_PER_NOISE)

    @property
    def distance_mm(self) -> float:
        return float(np.linalg.norm(self.camera_to_face[:3, 3]))

    @cached_property
    def colors(self) -> PixelArray | None:
        """The RGB color of each point, or None for a scan without color."""
        if self.scan.color is None:
            return None
        return self.scan.color.reshape(-1, 3).take(self.pixel_indices, 0)

    @cached_property
    def image_landmarks(self) -> ComplexPoints:
        """The pixel positions of the eyes, the nose tip and the mouth corners."""
        return project_points(self.scan, self._compute_camera_frame_landmarks())

    def get_image(self, channel: Channel) -> FaceImage | None:
        """Return the aligned crop in `channel`, or None if the scan has no such image."""
        if channel not in self._images:
            nose_depth_mm = invert_transform(self.camera_to_face)[2, 3]
            if channel is Channel.COLOR and (color_frame := self.scan.color_frame):
                frame_landmarks = color_frame.project_points(self._compute_camera_frame_landmarks())
                self._images[channel] = extract_color_frame_image(
                    self.scan, frame_landmarks, self.image_landmarks, nose_depth_mm
                )
            else:
                self._images[channel] = extract_face_image(
                    self.scan, channel, self.image_landmarks, self.pixel_indices, nose_depth_mm
                )
        return self._images[channel]

    def iter_usable_channels(self) -> Iterator[Channel]:
        """Yield the channels whose image may be compared, best first. A covered face has none."""
        if self.covered_region:
            return
        defects = {}
        for channel in Channel:
            if (image := self.get_image(channel)) and image.is_usable:
                if image.defect:
                    defects[channel] = image.defect
                else:
                    yield channel
        yield from sorted(defects, key=lambda channel: -list(ImageDefect).index(defects[channel]))

    def has_usable_color(self) -> bool:
        image = self.get_image(Channel.COLOR)
        return image is not None and image.is_usable and not self.covered_region

    def _compute_camera_frame_landmarks(self) -> FloatArray:
        landmarks = compute_alignment_landmarks(self.landmarks)
        return transform_points(invert_transform(self.camera_to_face), landmarks)

    @cached_property
    def _images(self) -> dict[Channel, FaceImage | None]:
        return {}

    @property
    def point_precision(self) -> float:
        return compute_point_precision(self.quality.noise_mm)


def compute_point_precision(noise_mm: float) -> float:
    """Return the inverse variance of one point: `noise_mm` plus a noise floor of 0.2 mm."""
    return 1 / (noise_mm**2 + 0.2**2)
