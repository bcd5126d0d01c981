"""A RealSense camera simulated with librealsense's software device."""

import time

import numpy as np
import pyrealsense2 as rs

DEPTH_UNIT_M = 0.0001  # deliberately not the default of 1 mm
BASELINE_MM = 20  # from the depth sensor to the color sensor


class SoftwareCamera:
    """A depth and a color stream. `fps` is their frame rates; `shape` is that of the depth.

    `color_scale` is the color resolution divided by the depth resolution.
    """

    def __init__(
        self,
        intrinsics,
        shape,
        serial="1234",
        fps=(30, 30),
        usb="3.2",
        infrared=False,
        color_scale=2,
    ):
        self._color_scale = color_scale
        self._intrinsics = intrinsics
        self._shape = shape
        self._frame_number = 0
        self.device = rs.software_device()
        self.device.register_info(rs.camera_info.serial_number, serial)
        self.device.register_info(rs.camera_info.usb_type_descriptor, usb)
        self.sensors = [self.device.add_sensor(name) for name in ("Depth", "Color")]
        depth_sensor, color_sensor = self.sensors
        depth_sensor.add_read_only_option(rs.option.depth_units, DEPTH_UNIT_M)
        depth_stream = self._make_stream(
            rs.stream.depth, rs.format.z16, bytes_per_pixel=2, scale=1, fps=fps[0]
        )
        color_stream = self._make_stream(
            rs.stream.color, rs.format.rgb8, bytes_per_pixel=3, scale=color_scale, fps=fps[1]
        )
        self.profiles = [
            depth_sensor.add_video_stream(depth_stream, True),
            color_sensor.add_video_stream(color_stream, True),
        ]
        extrinsics = rs.extrinsics()
        extrinsics.rotation = [1, 0, 0, 0, 1, 0, 0, 0, 1]
        extrinsics.translation = [BASELINE_MM / 1000, 0, 0]
        self.profiles[0].register_extrinsics_to(self.profiles[1], extrinsics)
        self._infrared_profile = None
        if infrared:
            stream = self._make_stream(
                rs.stream.infrared, rs.format.y8, bytes_per_pixel=1, scale=1, fps=fps[0]
            )
            stream.index, stream.uid = 1, 1010
            self._infrared_profile = depth_sensor.add_video_stream(stream, True)
        self.device.create_matcher(rs.matchers.default)

    def record(self, path, scans, fps=30, color_late_ms=0):
        """Record `scans` to `path`, with color timestamps `color_late_ms` after the depth's."""
        recorder = rs.recorder(str(path), self.device)
        frame_queue = rs.frame_queue(999)
        for sensor, profile in zip(self.sensors, self.profiles, strict=True):
            has_infrared = self._infrared_profile and sensor is self.sensors[0]
            sensor.open([profile, self._infrared_profile] if has_infrared else profile)
            sensor.start(frame_queue)
        for index, scan in enumerate(scans):
            self._emit_frames(scan, 1 + index / fps, color_late_ms)
            time.sleep(1 / 30)
        for sensor in self.sensors:
            sensor.stop()
            sensor.close()
        del recorder
        return path

    def _make_stream(self, stream_type, pixel_format, *, bytes_per_pixel, scale, fps):
        height, width = (scale * size for size in self._shape)
        intrinsics = rs.intrinsics()
        intrinsics.height, intrinsics.width = height, width
        intrinsics.fx = scale * self._intrinsics.fx
        intrinsics.fy = scale * self._intrinsics.fy
        intrinsics.ppx = scale * (self._intrinsics.cx + 0.5) - 0.5
        intrinsics.ppy = scale * (self._intrinsics.cy + 0.5) - 0.5
        stream = rs.video_stream()
        stream.height, stream.width = height, width
        stream.type = stream_type
        stream.fmt = pixel_format
        stream.bpp = bytes_per_pixel
        stream.fps = fps
        stream.uid = 1000 + int(stream_type)
        stream.intrinsics = intrinsics
        return stream

    def _emit_frames(self, scan, timestamp_s, color_late_ms):
        depth_mm = scan.points[..., 2]
        depth_image = np.rint(depth_mm / 1000 / DEPTH_UNIT_M).astype(np.uint16)
        scale = self._color_scale
        color_image = np.zeros((*(scale * size for size in depth_mm.shape), 3), np.uint8)
        if scan.color is not None:
            focal_length = scale * self._intrinsics.fx
            disparity = round(focal_length * BASELINE_MM / np.median(depth_mm[scan.valid]))
            upscaled = scan.color.repeat(scale, axis=0).repeat(scale, axis=1)
            color_image[:] = np.roll(upscaled, disparity, axis=1)
        self._frame_number += 1
        images, delays_ms = (depth_image, color_image), (0, color_late_ms)
        streams = list(zip(self.sensors, self.profiles, images, delays_ms, strict=True))
        if self._infrared_profile:
            infrared_image = scan.infrared.astype(np.uint8)
            streams.insert(0, (self.sensors[0], self._infrared_profile, infrared_image, 0))
        for sensor, profile, image, delay_ms in streams:
            frame = rs.software_video_frame()
            frame.bpp, frame.stride = image[0, 0].nbytes, image[0].nbytes
            frame.pixels = image
            frame.profile = profile.as_video_stream_profile()
            frame.timestamp = 1000 * timestamp_s + delay_ms
            frame.domain = rs.timestamp_domain.hardware_clock
            frame.frame_number = self._frame_number
            frame.depth_units = DEPTH_UNIT_M
            sensor.on_video_frame(frame)
