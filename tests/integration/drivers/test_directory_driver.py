import os
import time

import numpy as np
import pytest
from PIL import Image

from rangegate.drivers import directory_driver, directory_watcher
from rangegate.drivers.directory_driver import DirectoryDriver
from rangegate.drivers.protocol import NobodyThere, ScannerError, UnreadableScanError


@pytest.fixture
def make_driver(tmp_path, monkeypatch):
    monkeypatch.setattr(directory_driver, "IDLE_TIMEOUT_S", 0.15)
    monkeypatch.setattr(directory_driver, "POLL_INTERVAL_S", 0.005)
    default_options = {"folder": str(tmp_path), "settle_s": 0.02, "color_wait_s": 0}
    return lambda **options: DirectoryDriver(default_options | options)


def capture_frame(driver, attempt_count=20):
    """Return the next frame, or None after `attempt_count` idle timeouts."""
    for _ in range(attempt_count):
        try:
            return driver.capture()
        except NobodyThere:
            continue
    return None


def write_color(path, red):
    Image.fromarray(np.full((3, 4, 3), (red, 0, 0), np.uint8)).save(path)


def test_new_scans_are_delivered_once_and_existing_files_ignored(
    make_driver, write_depth, tmp_path
):
    old_path = write_depth("old.depth.png")
    driver = make_driver()
    (tmp_path / "notes.txt").write_text("the door sticks")
    (tmp_path / "link.depth.png").symlink_to(old_path)
    assert capture_frame(driver, attempt_count=1) is None
    for depth in 900, 800:  # the scanner's software reuses one name
        write_depth("SCAN.DEPTH.PNG", depth)
        frame = capture_frame(driver)
        assert frame.scan.points[0, 0, 2] == depth
        assert 0 < time.monotonic() - frame.captured < 3
        assert capture_frame(driver, attempt_count=1) is None


def test_capture_time_follows_modification_time(make_driver, write_depth, tmp_path):
    old_path = write_depth("old.depth.png")
    os.utime(old_path, (0, time.time() - 60))
    driver = make_driver()
    old_path.rename(tmp_path / "new.depth.png")
    assert time.monotonic() - capture_frame(driver).captured > 59
    os.utime(write_depth("future.depth.png"), (0, time.time() + 60))
    assert capture_frame(driver).captured < time.monotonic()


def test_driver_waits_for_complete_scan_and_color_files(make_driver, write_depth, tmp_path):
    content = write_depth("elsewhere/a.depth.png").read_bytes()
    write_color(tmp_path / "a.color.png", 1)  # left over from the previous subject
    os.utime(tmp_path / "a.color.png", (0, time.time() - 60))
    driver = make_driver(color_wait_s=10)
    (tmp_path / "a.depth.png").write_bytes(content[:45])
    assert capture_frame(driver, attempt_count=1) is None
    (tmp_path / "a.depth.png").write_bytes(content)
    assert capture_frame(driver, attempt_count=1) is None
    (tmp_path / "a.color.png").write_bytes(b"\x89PNG")
    assert capture_frame(driver, attempt_count=1) is None
    write_color(tmp_path / "a.color.png", 200)
    assert capture_frame(driver).scan.color[0, 0, 0] == 200

    driver = make_driver(color_wait_s=0.1, delete=True)
    os.utime(tmp_path / "a.color.png", (0, time.time() - 60))
    write_depth("a.depth.png", 700)
    assert capture_frame(driver).scan.color is None
    assert sorted(os.listdir(tmp_path)) == ["camera.json", "elsewhere"]


def test_unreadable_file_is_reported_without_blocking_others(
    make_driver, write_depth, tmp_path, monkeypatch
):
    driver = make_driver()
    (tmp_path / "a.depth.png").write_bytes(b"\x89PNG")
    write_depth("b.depth.png")
    assert capture_frame(driver).label == "b.depth.png"
    monkeypatch.setattr(directory_driver, "INCOMPLETE_FILE_TIMEOUT_S", 0.05)
    assert isinstance(capture_frame(driver).scan, UnreadableScanError)
    write_depth("c.depth.png").chmod(0o666)
    assert "every user can write" in str(capture_frame(driver).scan)


def test_world_writable_directory_is_rejected(make_driver, tmp_path):
    driver = make_driver()
    (tmp_path / "in").mkdir()
    for mode, subdirectory in (0o1777, ""), (0o777, "in"):
        tmp_path.chmod(mode)
        with pytest.raises(ValueError, match="every user can write"):
            make_driver(folder=str(tmp_path / subdirectory))
    with pytest.raises(ScannerError, match="chmod"):
        driver.capture()


def test_scanner_error_omits_file_name(make_driver, write_depth, monkeypatch):
    driver = make_driver(delete=True)
    write_depth("ada.depth.png")
    monkeypatch.setattr(directory_driver.Path, "unlink", lambda path, **_: os.rmdir(path))
    with pytest.raises(ScannerError, match="Not a directory") as error_info:
        capture_frame(driver)
    assert "ada" not in str(error_info.value)


def test_late_mounted_directory_ignores_existing_files(make_driver, write_depth, tmp_path):
    driver = make_driver(folder=str(tmp_path / "share"))
    with pytest.raises(ScannerError, match="No such file"):
        driver.capture()
    write_depth("share/old.depth.png")
    assert capture_frame(driver, attempt_count=1) is None
    write_depth("share/new.depth.png")
    assert capture_frame(driver).label == "new.depth.png"


def test_processed_files_are_checked_in_batches(make_driver, write_depth, tmp_path, monkeypatch):
    for index in range(3000):
        (tmp_path / f"{index}.abs").touch()
    driver, checked_paths = make_driver(), []
    get_file_version = directory_watcher.get_file_version

    def record_check(path):
        checked_paths.append(path)
        return get_file_version(path)

    monkeypatch.setattr(directory_watcher, "get_file_version", record_check)
    write_depth("new.depth.png")
    assert [path.name for path in driver._scan_directory()] == ["new.depth.png"]
    assert len(checked_paths) == directory_watcher.STAT_BATCH_SIZE + 1


def test_native_vivid_file_error_explains_export(make_driver, tmp_path, monkeypatch):
    monkeypatch.setattr(directory_driver, "INCOMPLETE_FILE_TIMEOUT_S", 0.05)
    driver = make_driver()
    (tmp_path / "visitor.VVD").write_bytes(b"\0" * 64)
    assert "Polygon Editing Tool" in str(capture_frame(driver).scan)


@pytest.mark.parametrize("stale_name", ["a.color.png", "a.ir.png"])
def test_previous_subjects_image_is_dropped_in_either_channel(
    make_driver, write_depth, tmp_path, stale_name
):
    driver = make_driver(color_wait_s=0.3)
    write_depth("a.depth.png")
    write_color(tmp_path / "a.color.png", 200)
    write_color(tmp_path / "a.ir.png", 200)
    os.utime(tmp_path / stale_name, (0, time.time() - 60))
    scan = capture_frame(driver).scan
    assert (scan.color is None, scan.infrared is None) == (
        "color" in stale_name,
        "ir" in stale_name,
    )


def test_scan_with_only_infrared_does_not_wait_for_color(make_driver, write_depth, tmp_path):
    driver = make_driver(color_wait_s=10)
    write_color(tmp_path / "a.ir.png", 200)
    write_depth("a.depth.png")
    assert capture_frame(driver).scan.infrared is not None
