"""Sets a RealSense camera's controls, which otherwise keep what another program last set."""

from typing import Any

import numpy as np
import structlog

from rangegate.drivers.protocol import Position

_METERING_RADIUS_MM = 60.0  # around the nose tip, which is all skin
_DEFAULT_METERING_FRACTION = 0.75  # of the image's width and height

log = structlog.get_logger()


def get_model_name(rs: Any, camera: Any) -> str:
    return str(camera.get_info(rs.camera_info.name)) if camera.supports(rs.camera_info.name) else ""


def configure_sensors(rs: Any, camera: Any, *, uses_infrared: bool) -> None:
    """Apply each control to those sensors of `camera` that have it. `rs` is pyrealsense2."""
    presets = rs.rs400_visual_preset
    # A D415 cannot alternate its emitter, and has a preset against the dots instead.
    removes_pattern = uses_infrared and "D415" in get_model_name(rs, camera)
    controls = {  # the preset comes first, because it overwrites other controls
        rs.option.visual_preset: presets.remove_ir_pattern if removes_pattern else presets.default,
        rs.option.emitter_enabled: True,
        rs.option.emitter_on_off: uses_infrared,
        rs.option.enable_auto_exposure: True,
        rs.option.enable_auto_white_balance: True,
        rs.option.auto_exposure_priority: False,  # or the color frame rate falls in dim light
    }
    for sensor in camera.query_sensors():
        for option, value in controls.items():
            if sensor.supports(option) and not sensor.is_option_read_only(option):
                try:
                    sensor.set_option(option, int(value))
                except RuntimeError as error:
                    log.warning("a camera control was refused", name=option.name, cause=str(error))


class ExposureMeter:
    """Points each sensor's automatic exposure at a face, so that a backlight cannot darken it."""

    def __init__(self, rs: Any, pipeline_profile: Any) -> None:
        self._rs = rs
        self._depth_stream = pipeline_profile.get_stream(rs.stream.depth)
        self._streams_by_sensor = [
            (sensor.as_roi_sensor(), stream)
            for sensor in pipeline_profile.get_device().query_sensors()
            if sensor.is_roi_sensor()
            for stream in sensor.get_active_streams()[:1]
        ]

    def set_target(self, position_mm: Position | None) -> None:
        """Meter on a face at `position_mm` or, given None, on the center of the image."""
        for sensor, stream in self._streams_by_sensor:
            region = self._rs.region_of_interest()
            region.min_x, region.min_y, region.max_x, region.max_y = _compute_metering_region(
                self._rs, self._depth_stream, stream, position_mm
            )
            try:
                sensor.set_region_of_interest(region)
            except RuntimeError as error:
                log.warning("a camera control was refused", name="metering", cause=str(error))


def _compute_metering_region(
    rs: Any, depth_stream: Any, stream: Any, position_mm: Position | None
) -> tuple[int, int, int, int]:
    """Return the left, top, right and bottom pixels in `stream` of a face at `position_mm`."""
    lens = stream.as_video_stream_profile().get_intrinsics()
    size = np.array([lens.width, lens.height])
    center, half_size = size / 2, size * _DEFAULT_METERING_FRACTION / 2
    if position_mm:
        extrinsics = depth_stream.get_extrinsics_to(stream)
        point_m = rs.rs2_transform_point_to_point(extrinsics, np.divide(position_mm, 1000).tolist())
        half_size = np.minimum(lens.fx * _METERING_RADIUS_MM / position_mm[2], half_size)
        center = np.clip(rs.rs2_project_point_to_pixel(lens, point_m), half_size, size - half_size)
    corners = np.clip([center - half_size, center + half_size], 0, size - 1)
    left, top, right, bottom = corners.astype(int).ravel().tolist()
    return left, top, right, bottom
