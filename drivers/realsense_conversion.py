"""Converts librealsense's frames to scans. `rs` is always the pyrealsense2 module."""

from typing import Any

import numpy as np

from rangegate.matcher.color_camera import ColorFrame
from rangegate.matcher.scan import Intrinsics, Scan


def convert_depth_frame(rs: Any, depth: Any, infrared: Any) -> Scan:
    """Return the points of the `depth` frame, with the `infrared` array if it is not None."""
    lens = depth.get_profile().as_video_stream_profile().get_intrinsics()
    if any(lens.coeffs):  # a D400's depth is rectified, so only other cameras need this slow path
        points_m = np.asarray(rs.pointcloud().calculate(depth).get_vertices()).view(np.float32)
        points = points_m.reshape(lens.height, lens.width, 3) * np.float32(1000)
        return Scan.from_points(points, infrared=infrared)
    depth_mm = np.asarray(depth.get_data()) * np.float32(1000 * depth.get_units())
    camera = Intrinsics(lens.fx, lens.fy, lens.ppx, lens.ppy)
    return Scan.from_depth(depth_mm, camera, infrared=infrared)


def convert_color_frame(rs: Any, color: Any, depth: Any) -> ColorFrame | None:
    """Copy the `color` frame with its pose relative to `depth`. None if its format is not RGB."""
    profile = color.get_profile()
    channels = {
        rs.format.rgb8: slice(3),
        rs.format.rgba8: slice(3),
        rs.format.bgr8: slice(2, None, -1),
        rs.format.bgra8: slice(2, None, -1),
    }.get(profile.format())
    if channels is None:
        return None
    lens = profile.as_video_stream_profile().get_intrinsics()
    pose = depth.get_profile().get_extrinsics_to(profile)
    rotation = np.reshape(pose.rotation, (3, 3), order="F")
    extrinsics = np.column_stack([rotation, 1000 * np.array(pose.translation)])
    return ColorFrame(
        pixels=np.asarray(color.get_data())[..., channels].copy(),
        intrinsics=np.array([lens.fx, lens.fy, lens.ppx, lens.ppy, *lens.coeffs]),
        extrinsics=np.ascontiguousarray(extrinsics),
    )
