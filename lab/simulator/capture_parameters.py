"""Parameters of one capture: the subject's pose, position, expression and occlusion."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from numpy.random import Generator

from rangegate.lab.simulator.expressions import Expression
from rangegate.lab.simulator.sensors import Sensor
from rangegate.matcher.arrays import FloatArray

Occluder = Literal["glasses", "fringe", "hand", "mask", "sunglasses", "cap"]


@dataclass(frozen=True)
class Shot:
    """Angles are in degrees; the head frame's origin is at (*offset, distance) mm in the scan.

    Positive yaw turns to the subject's left, pitch lowers the chin, roll is clockwise in the image.
    """

    yaw: float = 0.0
    pitch: float = 0.0
    roll: float = 0.0
    distance: float = 1000.0
    offset: tuple[float, float] = (0.0, 0.0)
    expression: Expression = "neutral"
    wall: bool = False
    hand: bool = False
    occluder: Occluder | None = None
    is_hair_loose: bool = True  # whether long hair may fall forward, and hide a turned face

    def __post_init__(self) -> None:
        if not np.isfinite([self.yaw, self.pitch, self.roll, self.distance, *self.offset]).all():
            raise ValueError(f"{self} has a non-finite angle, distance or offset")
        if self.occluder not in (None, *get_args(Occluder)):
            raise ValueError(f"occluder {self.occluder!r} is not one of {get_args(Occluder)}")


def sample_shot(sensor: Sensor, rng: Generator) -> Shot:
    """Sample an unoccluded shot from the full operating range of `sensor`."""
    distance = rng.uniform(sensor.min_distance_mm, sensor.max_distance_mm)
    intrinsics = sensor.intrinsics
    # Maximum offset of the nose from the optical axis that keeps the face in view.
    max_offset = np.maximum(
        distance * np.array([intrinsics.cx / intrinsics.fx, intrinsics.cy / intrinsics.fy]) - 100, 5
    )
    offset_x, offset_y = rng.uniform(-0.7, 0.7, 2) * max_offset
    # Half of the poses are near frontal, as at a door; the rest are uniform over the full range.
    yaw, pitch, roll = rng.uniform(-1, 1, 3) * (70, 40, 20)
    if rng.random() < 0.5:
        yaw, pitch, roll = rng.triangular(-1, 0, 1, 3) * (40, 25, 12)
    # The head rotates about the center of the face, which displaces the nose.
    offset_x, offset_y = np.add((offset_x, offset_y), 50 * np.sin(np.radians([yaw, pitch])))
    expressions: tuple[Expression, ...] = ("neutral", "smile", "random")
    return Shot(
        yaw=float(yaw),
        pitch=float(pitch),
        roll=float(roll),
        distance=distance,
        offset=(float(offset_x), float(offset_y)),
        expression=expressions[rng.choice(3, p=(0.45, 0.25, 0.3))],
        wall=rng.random() < 0.3,
        hand=rng.random() < 0.12,
    )


def make_rotation_matrix(yaw: float, pitch: float, roll: float) -> FloatArray:
    """Compose `roll`, then `pitch`, then `yaw`, in degrees with the signs of `Shot`."""
    angles = np.radians([yaw, pitch, roll])
    (cy, cp, cr), (sy, sp, sr) = np.cos(angles), np.sin(angles)
    yaw_matrix = np.array([[cy, 0, -sy], [0, 1, 0], [sy, 0, cy]])
    pitch_matrix = np.array([[1, 0, 0], [0, cp, -sp], [0, sp, cp]])
    roll_matrix = np.array([[cr, -sr, 0], [sr, cr, 0], [0, 0, 1]])
    return np.asarray(yaw_matrix @ pitch_matrix @ roll_matrix, np.float32)
