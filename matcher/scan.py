"""The range scan that every reader and driver yields."""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from rangegate.matcher.arrays import BoolArray, DoubleArray, FloatArray, IntensityArray, PixelArray
from rangegate.matcher.color_camera import ColorFrame
from rangegate.matcher.jit import jit_kernel

_MAX_DEPTH_MM = 1e12  # a larger depth is invalid, so that x and y cannot overflow


class Channel(IntEnum):
    """The kinds of image that a scan may have."""

    COLOR = 0
    INFRARED = 1

    @property
    def other(self) -> Channel:
        return Channel(1 - self)


@dataclass(frozen=True)
class Intrinsics:
    """A pinhole camera, in pixels."""

    fx: float
    fy: float
    cx: float
    cy: float


@dataclass(frozen=True, eq=False, repr=False)
class Scan:
    """An organised grid of points in mm: x right, y down, z away from the sensor.

    Points outside `valid` are zero. `color` is RGB on the same grid. `infrared` is linear intensity
    on that grid, at any scale. `color_frame` is the image that `color` was sampled from, if known.
    """

    points: FloatArray
    valid: BoolArray
    color: PixelArray | None = None
    infrared: IntensityArray | None = None
    color_frame: ColorFrame | None = None

    def __post_init__(self) -> None:
        # The kernels index the arrays without bounds checks.
        expected_shape = (*self.valid.shape, 3)
        if self.valid.ndim != 2 or self.points.shape != expected_shape:
            raise ValueError(
                f"points has shape {self.points.shape}, expected {expected_shape} (2D mask)"
            )
        if self.color is not None and self.color.shape != expected_shape:
            raise ValueError(f"color has shape {self.color.shape}, expected {expected_shape}")
        if self.infrared is not None and self.infrared.shape != self.valid.shape:
            raise ValueError(
                f"infrared has shape {self.infrared.shape}, expected {self.valid.shape}"
            )

    @classmethod
    def from_points(
        cls,
        points: ArrayLike,
        valid: BoolArray | None = None,
        color: PixelArray | None = None,
        infrared: ArrayLike | None = None,
    ) -> Self:
        """Copy a rows x columns x 3 grid, dropping points not finite or behind the sensor."""
        grid = np.array(points, np.float32, order="C")
        if grid.ndim != 3 or grid.shape[2] != 3:
            raise ValueError(f"points must be rows x columns x 3, not {grid.shape}")
        valid_mask = np.ones(grid.shape[:2], bool)
        if valid is not None:
            valid_mask &= valid
        _clear_invalid_points(grid.reshape(-1, 3), valid_mask.ravel())
        return cls(grid, valid_mask, _copy_color(color), _copy_infrared(infrared))

    @classmethod
    def from_depth(
        cls,
        depth: ArrayLike,
        camera: Intrinsics,
        color: PixelArray | None = None,
        infrared: ArrayLike | None = None,
    ) -> Self:
        """Back-project `depth`, an image of Z in mm with 0 for no reading, through `camera`."""
        z = np.require(depth, np.float32, ["C_CONTIGUOUS", "WRITEABLE"])
        rows, columns = z.shape
        x = (np.arange(columns, dtype=np.float32) - camera.cx) / camera.fx
        y = (np.arange(rows, dtype=np.float32) - camera.cy) / camera.fy
        grid, valid = _back_project(z, x.astype(np.float32), y.astype(np.float32))
        return cls(grid, valid, _copy_color(color), _copy_infrared(infrared))

    def with_color_frame(self, frame: ColorFrame) -> Self:
        """Return a copy whose color comes from `frame`."""
        return replace(self, color=frame.register_to_grid(self.points), color_frame=frame)

    def with_color(self, color: PixelArray | None) -> Self:
        """Return a copy with the registered `color`, and so without any `color_frame`."""
        return replace(self, color=color, color_frame=None)

    def has_channel(self, channel: Channel) -> bool:
        return (self.color if channel is Channel.COLOR else self.infrared) is not None

    def rotate_clockwise(self, degrees: int) -> Self:
        """Rotate the scan clockwise in the image plane by `degrees`, a multiple of 90."""
        quarter_turns = -degrees // 90
        color = None if self.color is None else np.rot90(self.color, quarter_turns)
        infrared = None if self.infrared is None else np.rot90(self.infrared, quarter_turns)
        rotation = make_z_rotation(degrees)
        points = np.rot90(self.points, quarter_turns) @ rotation.T.astype(np.float32)
        scan = self.from_points(points, np.rot90(self.valid, quarter_turns), color, infrared)
        color_frame = self.color_frame and self.color_frame.apply_scan_rotation(rotation)
        return replace(scan, color_frame=color_frame)


def make_z_rotation(degrees: int) -> DoubleArray:
    """Return the matrix that `Scan.rotate_clockwise(degrees)` applies to each point."""
    return np.linalg.matrix_power(np.array([[0.0, -1, 0], [1, 0, 0], [0, 0, 1]]), degrees // 90 % 4)


def _copy_color(color: PixelArray | None) -> PixelArray | None:
    return None if color is None else np.array(color, np.uint8, order="C")


def _copy_infrared(infrared: ArrayLike | None) -> IntensityArray | None:
    if infrared is None:
        return None
    image = np.asarray(infrared)
    if not np.can_cast(image.dtype, np.uint16):
        raise ValueError(f"infrared has type {image.dtype}, expected uint8 or uint16")
    return np.array(image, np.uint16, order="C")


@jit_kernel
def _back_project(depth: FloatArray, x: FloatArray, y: FloatArray) -> tuple[FloatArray, BoolArray]:
    rows, columns = depth.shape
    grid, valid = np.empty((rows, columns, 3), np.float32), np.empty((rows, columns), np.bool_)
    for i in range(rows):
        depth_row, valid_row, point_row = depth[i], valid[i], grid[i].ravel()
        for j in range(columns):
            valid_row[j] = is_valid = (depth_row[j] > 0) & (depth_row[j] < _MAX_DEPTH_MM)
            z = depth_row[j] if is_valid else np.float32(0)
            point_row[3 * j], point_row[3 * j + 1], point_row[3 * j + 2] = z * x[j], z * y[i], z
    return grid, valid


@jit_kernel
def _clear_invalid_points(points: FloatArray, valid_mask: BoolArray) -> None:
    for n in range(len(points)):
        x, y, z = points[n, 0], points[n, 1], points[n, 2]
        if not (valid_mask[n] and np.isfinite(x + y + z) and z > 0):
            valid_mask[n] = False
            points[n, 0] = points[n, 1] = points[n, 2] = 0
