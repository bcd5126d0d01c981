"""Driver for Intel RealSense cameras and their recordings: depth, infrared and color."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
import structlog

from rangegate.common.sleep import sleep
from rangegate.drivers.protocol import Frame, Position, ScannerError
from rangegate.drivers.realsense_controls import ExposureMeter, configure_sensors, get_model_name
from rangegate.drivers.realsense_conversion import convert_color_frame, convert_depth_frame
from rangegate.drivers.realsense_infrared import InfraredFrame, InfraredSelector
from rangegate.matcher.arrays import PixelArray
from rangegate.matcher.color_camera import ColorFrame

FRAME_TIMEOUT_S = 5.0  # a camera takes 1 to 2 s to start
POLL_TIMEOUT_MS = 200
WARMUP_FRAME_COUNT = 30  # discarded while the exposure settles
MAX_CONSECUTIVE_FAILURES = 2  # then the camera is reset
MAX_PLAYBACK_GAP_S = 5.0
MAX_COLOR_SKEW_MS = 70  # or one frame interval of the slower stream, if that is longer
DROPPED_COLOR_WARNING_COUNT = 10  # consecutive color frames dropped before a warning
USB_DEVICES_DIRECTORY = Path("/sys/bus/usb/devices")
L515_USB_ID = "8086", "0b64"  # vendor id, product id

ModeParameter = Annotated[int, msgspec.Meta(ge=0, le=4096)]  # 0 lets the driver choose

log = structlog.get_logger()


class StreamMode(NamedTuple):
    width: int
    height: int
    fps: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height} at {self.fps} fps"


# Enough points across a face at 0.8 m, and few enough to process in real time.
PREFERRED_DEPTH_MODE = StreamMode(848, 480, 30)
D415_DEPTH_MODE = StreamMode(1280, 720, 30)  # its native one; the other has 1.5 times the noise
PREFERRED_COLOR_MODE = StreamMode(1280, 720, 30)
ANY_MODE = StreamMode(0, 0, 0)


def get_preferred_depth_mode(model_name: str) -> StreamMode:
    return D415_DEPTH_MODE if "D415" in model_name else PREFERRED_DEPTH_MODE


def select_stream_mode(
    supported_modes: list[StreamMode], requested: StreamMode, preferred: StreamMode
) -> StreamMode:
    """Return the supported mode that matches `requested` and is closest to `preferred`.

    A zero field in `requested` matches any value.
    """
    matching_modes = [
        mode
        for mode in supported_modes
        if all(value in (0, actual) for value, actual in zip(requested, mode, strict=True))
    ]
    if not matching_modes:
        choices = ", ".join(map(str, sorted(set(supported_modes)))) or "none; try `color = false`"
        raise RuntimeError(f"the camera has no such mode on this USB port; it offers {choices}")
    pixel_count = preferred.width * preferred.height
    # Resolution first: USB 2 reaches the full frame rate only at resolutions too low for a face.
    return min(
        matching_modes,
        key=lambda mode: (
            abs(mode.width * mode.height - pixel_count),
            abs(mode.fps - preferred.fps),
        ),
    )


def is_usb_device_connected(vendor_id: str, product_id: str) -> bool:
    """Check sysfs for a device that librealsense may not list. Each id is four hex digits."""
    for device in USB_DEVICES_DIRECTORY.glob("*"):
        with suppress(OSError):  # entries for interfaces have no id files
            ids = [(device / name).read_text().strip() for name in ("idVendor", "idProduct")]
            if ids == [vendor_id, product_id]:
                return True
    return False


class RealSenseOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    serial: str | None = None
    width: ModeParameter = 0
    height: ModeParameter = 0
    fps: ModeParameter = 0
    color: bool = True
    infrared: bool = True
    recording: str | None = None
    delays: bool = True


class RealSenseDriver:
    def __init__(self, options: Mapping[str, object], context: Any = None) -> None:
        self._options = msgspec.convert(options, RealSenseOptions)
        self.live = self._options.recording is None
        try:
            import pyrealsense2
        except ImportError as error:
            raise ValueError(f"{error}; install rangegate[realsense] and libusb-1.0-0") from error
        self._rs = pyrealsense2
        self._context = context
        self._pipeline: Any = None
        self._playback: Any = None
        self._camera: Any = None  # of the running pipeline
        self._exposure_meter: ExposureMeter | None = None
        self._failure_count = 0
        self._infrared_selector = InfraredSelector()
        self._infrared_image: PixelArray | None = None  # for the latest frameset
        self._dropped_color_count = 0
        self._last_depth_id: tuple[int, float] | None = None  # frame number, timestamp
        self._last_playback_times: tuple[float, float] | None = None  # recorded at, played at
        if not self.live:
            try:
                self._start_pipeline()
            except RuntimeError as error:
                raise ValueError(f"cannot play {self._options.recording}: {error}") from error

    def capture(self) -> Frame | None:
        with self._translate_errors():
            frames = self._wait_for_live_frames() if self.live else self._wait_for_recorded_frames()
            if frames is None:
                return None
            captured_at = time.monotonic()
            depth = frames.get_depth_frame()
            scan = convert_depth_frame(self._rs, depth, self._infrared_image)
            if color_frame := self._get_color_frame(frames):
                scan = scan.with_color_frame(color_frame)
        label = f"{self._options.recording or 'camera'}#{depth.get_frame_number()}"
        return Frame(label, scan, captured_at, part="stream")

    def skip(self) -> None:
        with self._translate_errors():
            self._wait_for_live_frames()

    def set_metering_target(self, position: Position | None) -> None:
        if self._exposure_meter:
            self._exposure_meter.set_target(position)

    def close(self) -> None:
        self._exposure_meter = None
        pipeline, self._pipeline = self._pipeline, None
        if pipeline is not None:
            with suppress(RuntimeError):  # the device may be gone
                pipeline.stop()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:  # the library raises nothing more specific
            if self.live:
                self.close()  # the next capture starts a new pipeline
                self._reset_if_wedged()
            raise ScannerError(str(error)) from error
        self._failure_count = 0

    def _reset_if_wedged(self) -> None:
        camera, self._camera = self._camera, None
        self._failure_count += camera is not None
        if camera is not None and self._failure_count % MAX_CONSECUTIVE_FAILURES == 0:
            log.warning("resetting the camera", failures=self._failure_count)
            with suppress(RuntimeError):  # the device may be gone
                camera.hardware_reset()

    def _start_pipeline(self) -> None:
        rs, options, config = self._rs, self._options, self._rs.config()
        context = self._context or rs.context()
        if options.recording:
            config.enable_device_from_file(options.recording, repeat_playback=False)
        else:
            self._camera = self._select_camera(context)
            self._enable_camera_streams(config, self._camera)
            configure_sensors(rs, self._camera, uses_infrared=options.infrared)
        pipeline = rs.pipeline(context)
        if options.recording:
            # Disable real time before the start, or the first frames would be dropped.
            profile = config.resolve(rs.pipeline_wrapper(pipeline))
            if all(stream.stream_type() != rs.stream.depth for stream in profile.get_streams()):
                raise RuntimeError("it has no depth stream")
            self._playback = profile.get_device().as_playback()
            self._playback.set_real_time(False)
        profile = pipeline.start(config)
        self._pipeline = pipeline
        self._log_mode(profile)

    def _enable_camera_streams(self, config: Any, camera: Any) -> None:
        """Enable `camera` in `config`, with the stream modes that best fit the options."""
        rs, options = self._rs, self._options
        config.enable_device(camera.get_info(rs.camera_info.serial_number))
        profiles = [profile for sensor in camera.query_sensors() for profile in sensor.profiles]
        requested = StreamMode(options.width, options.height, options.fps)
        depth_modes = self._list_modes(profiles, rs.format.z16)
        preferred = get_preferred_depth_mode(get_model_name(rs, camera))
        mode = select_stream_mode(depth_modes, requested, preferred)
        config.enable_stream(rs.stream.depth, mode.width, mode.height, rs.format.z16, mode.fps)
        if options.infrared and mode in self._list_modes(profiles, rs.format.y8):
            # The left imager, index 1, shares the depth's grid.
            config.enable_stream(
                rs.stream.infrared, 1, mode.width, mode.height, rs.format.y8, mode.fps
            )
        if options.color:
            color_modes = self._list_modes(profiles, rs.format.rgb8)
            mode = select_stream_mode(color_modes, ANY_MODE, PREFERRED_COLOR_MODE)
            config.enable_stream(rs.stream.color, mode.width, mode.height, rs.format.rgb8, mode.fps)

    def _select_camera(self, context: Any) -> Any:
        """Return the camera with the configured serial number, or the only one in `context`.

        Never guess between several: that could open one door for a face at another.
        """
        cameras = {
            camera.get_info(self._rs.camera_info.serial_number): camera
            for camera in context.devices
        }
        serial = self._options.serial
        if serial in cameras or (serial is None and len(cameras) == 1):
            return cameras[serial or next(iter(cameras))]
        if cameras:
            raise RuntimeError(f"set scanner.options.serial to one of {', '.join(cameras)}")
        if is_usb_device_connected(*L515_USB_ID):
            raise RuntimeError("this is an L515, which librealsense no longer supports; use a D415")
        raise RuntimeError("no RealSense camera is connected")

    def _list_modes(self, profiles: list[Any], pixel_format: Any) -> list[StreamMode]:
        stream_types = self._rs.stream.depth, self._rs.stream.color, self._rs.stream.infrared
        video_profiles = (
            profile.as_video_stream_profile()
            for profile in profiles
            if profile.format() == pixel_format and profile.stream_type() in stream_types
        )
        return [
            StreamMode(profile.width(), profile.height(), profile.fps())
            for profile in video_profiles
        ]

    def _log_mode(self, pipeline_profile: Any) -> None:
        rs = self._rs
        streams = pipeline_profile.get_streams()
        camera = pipeline_profile.get_device()
        usb_info_key = rs.camera_info.usb_type_descriptor
        usb_version = camera.get_info(usb_info_key) if camera.supports(usb_info_key) else None
        depth_mode, color_mode = (
            ", ".join(map(str, self._list_modes(streams, pixel_format)))
            for pixel_format in (rs.format.z16, rs.format.rgb8)
        )
        log.info("camera mode", depth=depth_mode, color=color_mode or None, usb=usb_version)
        if usb_version and usb_version.startswith("2"):
            log.warning("the camera fell back to USB 2; use a USB 3 port and cable")

    def _start_camera(self) -> None:
        self._start_pipeline()
        # A recording that is loaded as a camera has no exposure to settle.
        for _ in range(0 if self._camera.is_playback() else WARMUP_FRAME_COUNT):
            self._wait_for_live_frames()
        # A camera refuses a metering region until it streams.
        self._exposure_meter = ExposureMeter(self._rs, self._pipeline.get_active_profile())
        self._exposure_meter.set_target(None)

    def _wait_for_live_frames(self) -> Any:
        if self._pipeline is None:
            self._start_camera()
        deadline = time.monotonic() + FRAME_TIMEOUT_S
        while not (frames := self._poll_frames()):
            if time.monotonic() > deadline:
                raise RuntimeError("the camera has stopped sending depth")
        return frames

    def _wait_for_recorded_frames(self) -> Any:
        while not (frames := self._poll_frames()):
            # The end of the file looks like a timeout.
            if (
                frames is None
                and self._playback.current_status() == self._rs.playback_status.stopped
            ):
                return None
        self._throttle_playback(frames.get_depth_frame().get_timestamp() / 1000)
        return frames

    def _poll_frames(self) -> Any:
        """Return the next frameset, None on timeout, or False if it has no new, usable depth."""
        has_frames, frames = self._pipeline.try_wait_for_frames(POLL_TIMEOUT_MS)
        if not has_frames:
            return None
        depth = frames.get_depth_frame()
        if not depth:
            return False
        # When the streams are out of sync, each new color frame repeats the last depth frame.
        depth_id = depth.get_frame_number(), depth.get_timestamp()
        if depth_id == self._last_depth_id:
            return False
        self._last_depth_id = depth_id
        self._infrared_image = None
        if infrared := self._get_infrared_frame(frames):
            self._infrared_image = self._infrared_selector.select_image(infrared)
            if self._infrared_image is None:
                return False
        return frames

    def _get_infrared_frame(self, frames: Any) -> InfraredFrame | None:
        """Return the left infrared frame of `frames`, if it is that of their depth."""
        rs, depth = self._rs, frames.get_depth_frame()
        frame = frames.get_infrared_frame(1)
        if not (frame and self._options.infrared and frame.get_profile().format() == rs.format.y8):
            return None
        pixels = np.asarray(frame.get_data())
        is_same_grid = pixels.shape == (depth.get_height(), depth.get_width())
        if not is_same_grid or frame.get_frame_number() != depth.get_frame_number():
            return None
        key = rs.frame_metadata_value.frame_emitter_mode
        is_lit = bool(frame.get_frame_metadata(key)) if frame.supports_frame_metadata(key) else None
        return InfraredFrame(pixels, frame.get_timestamp(), is_emitter_on=is_lit)

    def _throttle_playback(self, recorded_at: float) -> None:
        """Sleep until the frame recorded at `recorded_at` is due, since attempts end by timeout."""
        if self._last_playback_times and self._options.delays:
            last_recorded_at, last_played_at = self._last_playback_times
            due_at = last_played_at + min(recorded_at - last_recorded_at, MAX_PLAYBACK_GAP_S)
            sleep(max(due_at - time.monotonic(), 0))
        self._last_playback_times = recorded_at, time.monotonic()

    def _get_color_frame(self, frames: Any) -> ColorFrame | None:
        """Return the color image of `frames`, or None if it is absent or out of sync."""
        color = frames.get_color_frame()
        if not (color and self._options.color):
            return None
        depth = frames.get_depth_frame()
        skew_ms = abs(color.get_timestamp() - depth.get_timestamp())
        min_fps = min(color.get_profile().fps(), depth.get_profile().fps())
        if skew_ms > max(MAX_COLOR_SKEW_MS, 1000 / max(min_fps, 1)):
            self._dropped_color_count += 1
            if self._dropped_color_count == DROPPED_COLOR_WARNING_COUNT:
                log.warning("colour is out of step with depth, and unused", ms=round(skew_ms))
            return None
        self._dropped_color_count = 0
        return convert_color_frame(self._rs, color, depth)
