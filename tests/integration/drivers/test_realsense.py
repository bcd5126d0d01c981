"""Tests the driver through librealsense, with a software device as the camera."""

import time
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
from structlog.testing import capture_logs

from rangegate.drivers import realsense as realsense_module
from rangegate.drivers.protocol import ScannerError
from rangegate.drivers.realsense import WARMUP_FRAME_COUNT, RealSenseDriver
from rangegate.drivers.realsense_controls import ExposureMeter, configure_sensors
from rangegate.matcher.color_camera import ColorFrame
from rangegate.matcher.scan import Intrinsics, Scan

INTRINSICS = Intrinsics(300, 310, 30.5, 25.0)
SHAPE = (48, 64)


def make_plane_scan(distance_mm):
    """Return a plane at `distance_mm`, with 4 invalid rows and a red stripe in columns 20 to 29."""
    depth = np.full(SHAPE, distance_mm, np.float32)
    depth[:4] = 0
    color = np.zeros((*SHAPE, 3), np.uint8)
    color[:, 20:30, 0] = 200
    return Scan.from_depth(depth, INTRINSICS, color)


def assert_scans_match(scan, expected):
    assert np.allclose(scan.points, expected.points, atol=0.06)
    assert (scan.valid == expected.valid).all()
    stripe = np.flatnonzero(scan.color[24, :, 0] > 100)
    assert abs(stripe.min() - 20) <= 1 and abs(stripe.max() - 29) <= 1
    assert not scan.color[..., 2].any()


def test_playback_delivers_every_frame_to_slow_consumer(realsense, tmp_path):
    scans = [make_plane_scan(800.3 + index) for index in range(10)]
    path = realsense(INTRINSICS, SHAPE).record(tmp_path / "door.db3", scans)
    with closing(RealSenseDriver({"recording": str(path)})) as driver:
        assert not driver.live
        time.sleep(0.5)
        frames = list(iter(driver.capture, None))
    assert len(frames) == len(scans)
    for frame, expected in zip(frames, scans, strict=True):
        assert_scans_match(frame.scan, expected)
    assert {frame.part for frame in frames} == {"stream"}
    assert frames[-1].captured - frames[0].captured > 0.29


def test_invalid_recording_fails_at_startup(realsense, tmp_path):
    realsense(INTRINSICS, SHAPE)
    (tmp_path / "notes.db3").write_text("notes")
    for name in "notes.db3", "absent.bag":
        with pytest.raises(ValueError, match=f"cannot play .*{name}"):
            RealSenseDriver({"recording": str(tmp_path / name)})


def test_live_camera_reconnects_after_timeout(realsense, tmp_path, monkeypatch):
    """librealsense cannot list a software device, so its recording is loaded as the camera."""

    def connect_camera(serial):
        path = realsense(INTRINSICS, SHAPE, serial).record(
            tmp_path / f"{serial}.db3", [make_plane_scan(700)] * 8
        )
        return context.load_device(str(path))

    context = pytest.importorskip("pyrealsense2").context()
    if len(context.devices):
        pytest.skip("a real camera is connected")
    with closing(RealSenseDriver({}, context)) as driver, capture_logs() as log_entries:
        assert driver.live
        with pytest.raises(ScannerError, match="no RealSense camera"):
            driver.capture()
        cameras = [connect_camera("1234")]
        for _ in range(2):
            monkeypatch.setattr(realsense_module, "FRAME_TIMEOUT_S", 10)
            assert_scans_match(driver.capture().scan, make_plane_scan(700))
            monkeypatch.setattr(realsense_module, "FRAME_TIMEOUT_S", 0.1)
            with pytest.raises(ScannerError, match="stopped sending"):
                list(iter(driver.capture, None))
        assert "resetting the camera" not in str(log_entries)  # it delivered frames in between
        cameras.append(connect_camera("5678"))
        with pytest.raises(ScannerError, match="serial to one of"):
            driver.capture()


def test_skip_discards_frames_and_detects_timeout(realsense, tmp_path, monkeypatch):
    context = pytest.importorskip("pyrealsense2").context()
    if len(context.devices):
        pytest.skip("a real camera is connected")
    path = realsense(INTRINSICS, SHAPE).record(
        tmp_path / "a.db3", [make_plane_scan(700 + index) for index in range(30)]
    )
    _camera = context.load_device(str(path))
    with closing(RealSenseDriver({}, context)) as driver:
        first_depth_mm = driver.capture().scan.points[24, 32, 2]
        for _ in range(3):
            driver.skip()
        assert driver.capture().scan.points[24, 32, 2] > first_depth_mm + 3.5
        monkeypatch.setattr(realsense_module, "FRAME_TIMEOUT_S", 0.1)
        with pytest.raises(ScannerError, match="stopped sending"):
            for _ in range(30):
                driver.skip()


def test_color_skew_limit_scales_with_frame_interval(realsense, tmp_path):
    camera = realsense(INTRINSICS, SHAPE, fps=(6, 6))
    path = camera.record(tmp_path / "slow.db3", [make_plane_scan(700)] * 6, fps=6, color_late_ms=80)
    with closing(RealSenseDriver({"recording": str(path), "delays": False})) as driver:
        frames = list(iter(driver.capture, None))
    assert sum(frame.scan.color is not None for frame in frames) >= 4


def test_fps_applies_to_depth_only_and_mode_is_logged(realsense, tmp_path):
    context = pytest.importorskip("pyrealsense2").context()
    camera = realsense(INTRINSICS, SHAPE, fps=(90, 30), usb="2.1")
    device = context.load_device(
        str(camera.record(tmp_path / "fast.db3", [make_plane_scan(700)] * 8))
    )
    with closing(RealSenseDriver({"fps": 90}, context)) as driver, capture_logs() as log_entries:
        assert driver.capture().scan.valid.any() and device
    assert (log_entries[0]["depth"], log_entries[0]["color"]) == (
        "64x48 at 90 fps",
        "128x96 at 30 fps",
    )
    assert "USB 2" in log_entries[1]["event"]
    with pytest.raises(ScannerError, match="it offers 64x48 at 90 fps"):
        RealSenseDriver({"fps": 15}, context).capture()


def test_l515_is_reported_as_unsupported(tmp_path, monkeypatch):
    pytest.importorskip("pyrealsense2")
    (tmp_path / "2-1").mkdir()
    for name, value in ("idVendor", "8086"), ("idProduct", "0b64"):
        (tmp_path / "2-1" / name).write_text(f"{value}\n")
    monkeypatch.setattr(realsense_module, "USB_DEVICES_DIRECTORY", tmp_path)
    with pytest.raises(ScannerError, match="L515"):
        RealSenseDriver({}).capture()


@pytest.mark.parametrize(("lamp_level", "expects_dots"), [(90, False), (2, True)])
def test_lit_depth_is_paired_with_unlit_infrared_if_there_is_a_lamp(
    realsense, tmp_path, lamp_level, expects_dots
):
    dots = 100 * (np.random.default_rng(0).random(SHAPE) < 0.1)
    scans = [
        replace(
            make_plane_scan(700 if is_lit else 900),
            infrared=np.asarray(lamp_level + dots * is_lit, np.uint16),
        )
        for is_lit in [True, False] * 6
    ]
    path = realsense(INTRINSICS, SHAPE, infrared=True).record(tmp_path / "night.db3", scans)
    with closing(RealSenseDriver({"recording": str(path), "delays": False})) as driver:
        _, *frames = iter(driver.capture, None)
    assert len(frames) == 5
    for frame in frames:
        assert frame.scan.points[..., 2].max() == pytest.approx(700, abs=0.1)
        assert np.array_equal(frame.scan.infrared, lamp_level + dots * expects_dots)


def test_controls_are_set_instead_of_inherited(realsense):
    rs = pytest.importorskip("pyrealsense2")
    camera = realsense(INTRINSICS, SHAPE)
    depth_sensor, color_sensor = camera.sensors
    expected_values = {
        (depth_sensor, rs.option.emitter_enabled): 1,
        (depth_sensor, rs.option.emitter_on_off): 1,
        (color_sensor, rs.option.enable_auto_exposure): 1,
        (color_sensor, rs.option.auto_exposure_priority): 0,
    }
    for (sensor, option), value in expected_values.items():
        option_range = rs.option_range()
        option_range.min, option_range.max, option_range.step = 0, 1, 1
        option_range.default = 1 - value
        sensor.add_option(option, option_range, True)
    configure_sensors(rs, camera.device, uses_infrared=True)
    values = {(sensor, option): sensor.get_option(option) for sensor, option in expected_values}
    assert values == expected_values


def test_color_keeps_its_own_resolution(realsense, tmp_path):
    path = realsense(INTRINSICS, SHAPE).record(tmp_path / "door.db3", [make_plane_scan(800)] * 3)
    with closing(RealSenseDriver({"recording": str(path)})) as driver:
        assert driver.capture().scan.color_frame.pixels.shape == (96, 128, 3)


def test_color_projection_matches_the_library():
    rs = pytest.importorskip("pyrealsense2")
    lens = rs.intrinsics()
    lens.fx, lens.fy, lens.ppx, lens.ppy = 640, 642, 645, 362
    lens.coeffs = [-0.056, 0.066, -0.0004, 0.0007, -0.021]  # of the size that a D455 has
    points = np.random.default_rng(0).uniform([-500, -300, 600], [500, 300, 900], (20, 3))
    intrinsics = np.array([lens.fx, lens.fy, lens.ppx, lens.ppy, *lens.coeffs])
    frame = ColorFrame(np.zeros((1, 1, 3), np.uint8), intrinsics, np.eye(3, 4))
    for lens.model in rs.distortion.brown_conrady, rs.distortion.inverse_brown_conrady:
        expected = [complex(*rs.rs2_project_point_to_pixel(lens, [*point])) for point in points]
        assert np.abs(frame.project_points(points.T.astype(np.float32)) - expected).max() < 0.1


def test_metering_region_covers_the_face_in_each_sensor(realsense):
    """A software sensor has no metering region, so only its stream profiles are real."""
    rs = pytest.importorskip("pyrealsense2")
    camera = realsense(Intrinsics(300, 300, 159.5, 119.5), (240, 320))
    sensors = [Mock(get_active_streams=Mock(return_value=[stream])) for stream in camera.profiles]
    device = SimpleNamespace(query_sensors=lambda: sensors)
    profile = SimpleNamespace(get_stream=lambda _: camera.profiles[0], get_device=lambda: device)
    meter = ExposureMeter(rs, profile)

    def get_regions(position):
        meter.set_target(position)
        regions = [
            sensor.as_roi_sensor().set_region_of_interest.call_args[0][0] for sensor in sensors
        ]
        return [(region.min_x, region.min_y, region.max_x, region.max_y) for region in regions]

    assert get_regions((100, 0, 600)) == [(179, 89, 239, 149), (379, 179, 499, 299)]
    assert get_regions((5000, 0, 600))[0] == (260, 89, 319, 149)
    assert get_regions(None)[0] == (40, 30, 280, 210)


def test_live_camera_discards_frames_while_the_exposure_settles(realsense, tmp_path, monkeypatch):
    rs = pytest.importorskip("pyrealsense2")
    monkeypatch.setattr(rs.device, "is_playback", lambda _: False)
    scans = [make_plane_scan(700 + index) for index in range(WARMUP_FRAME_COUNT + 10)]
    context = rs.context()
    _camera = context.load_device(
        str(realsense(INTRINSICS, SHAPE).record(tmp_path / "a.db3", scans))
    )
    with closing(RealSenseDriver({}, context)) as driver:
        assert driver.capture().scan.points[24, 32, 2] > 699.5 + WARMUP_FRAME_COUNT


def test_camera_that_stays_silent_is_reset(realsense, tmp_path, monkeypatch):
    rs = pytest.importorskip("pyrealsense2")
    monkeypatch.setattr(rs.device, "hardware_reset", reset_camera := Mock())
    monkeypatch.setattr(rs.pipeline, "try_wait_for_frames", lambda *_: (False, None))
    monkeypatch.setattr(realsense_module, "FRAME_TIMEOUT_S", 0)
    path = realsense(INTRINSICS, SHAPE).record(tmp_path / "a.db3", [make_plane_scan(700)] * 3)
    context = rs.context()
    _camera = context.load_device(str(path))
    with closing(RealSenseDriver({}, context)) as driver:
        for expected_count in 0, 1:
            with pytest.raises(ScannerError, match="stopped sending"):
                driver.capture()
            assert reset_camera.call_count == expected_count
