"""Tests the depth image reader."""

import json

import numpy as np
import pytest
from PIL import Image

from rangegate.drivers.formats import expand_scan_paths, find_scans, read_frame, read_scan
from rangegate.drivers.protocol import UnreadableScanError
from tests.support.face_scans import INTRINSICS, simulate_reference_scan


def write_depth_image(path, depth_mm):
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(np.rint(depth_mm).astype(np.uint16)).save(path)


def write_open3d_intrinsics(path):
    matrix = [INTRINSICS.fx, 0, 0, 0, INTRINSICS.fy, 0, INTRINSICS.cx, INTRINSICS.cy, 1]
    path.write_text(json.dumps({"width": 320, "height": 240, "intrinsic_matrix": matrix}))


def test_depth_is_back_projected_with_ancestor_camera_file(write_depth):
    scan = read_scan(write_depth("ada/deep/a.depth.png", [0, 1000, 1000, 1000]))
    assert scan.points[0, 3].tolist() == pytest.approx([20, -10, 1000])
    assert scan.valid[0].tolist() == [False, True, True, True]
    assert scan.color is None


def test_windows_encoding_and_uppercase_names_are_accepted(write_depth, tmp_path):
    camera = tmp_path / "camera.json"
    camera.write_text(camera.read_text().replace(", ", ",\r\n"), encoding="utf-8-sig")
    Image.new("RGBA", (4, 3), (9, 8, 7)).save(tmp_path / "A.color.PNG")
    assert read_scan(write_depth("A.DEPTH.PNG")).color[0, 0].tolist() == [9, 8, 7]


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected_message"),
    [
        ("depth_scale", "scale", "missing required field `depth_scale`"),
        ("10000", "0.001", "depth_scale"),
        ("100, 0, 0, 0, 200, 0, 1, 2", "100, 0, 1, 0, 200, 2, 0, 0", "intrinsic_matrix must be"),
        ("200", "NaN", "intrinsic_matrix"),
        ('"width": 4', '"width": 5', "describes 5 x 3"),
        ("}", "", "camera.json: Expecting"),
    ],
)
def test_invalid_camera_file_error_states_cause(
    write_depth, tmp_path, old_text, new_text, expected_message
):
    camera = tmp_path / "camera.json"
    camera.write_text(camera.read_text().replace(old_text, new_text))
    with pytest.raises(UnreadableScanError, match=expected_message):
        read_scan(write_depth("a.depth.png"))


@pytest.mark.parametrize(
    ("name", "mode", "size", "expected_message"),
    [
        ("a.depth.png", "L", (4, 3), "16-bit"),
        ("a.depth.png", "1", (10000, 10000), "10000 x 10000 points"),
        ("a.color.jpg", "RGB", (8, 5), "a.color.jpg is 8 x 5"),
    ],
)
def test_invalid_image_error_states_cause(
    write_depth, tmp_path, name, mode, size, expected_message
):
    path = write_depth("a.depth.png")
    Image.new(mode, size).save(tmp_path / name)
    with pytest.raises(UnreadableScanError, match=expected_message):
        read_scan(path)


def test_truncated_image_never_yields_partial_scan(write_depth):
    path = write_depth("a.depth.png", [600, 700, 800, 900])
    content, expected = path.read_bytes(), read_scan(path).points
    for length in range(len(content)):
        path.write_bytes(content[:length])
        scan = read_frame(str(path)).scan
        assert isinstance(scan, UnreadableScanError) or (scan.points == expected).all()


def test_color_image_is_resized_to_depth_resolution(tmp_path, write_depth):
    Image.new("RGB", (8, 6), (9, 8, 7)).save(tmp_path / "a.color.png")
    assert read_scan(write_depth("a.depth.png")).color.tolist() == [[[9, 8, 7]] * 4] * 3


@pytest.mark.parametrize(
    ("depth_name", "color_name"),
    [("00000.png", "color/00000.jpg"), ("1305.160.png", "rgb/1305.175.png")],
)
def test_depth_and_color_in_separate_directories(tmp_path, depth_name, color_name):
    reference = simulate_reference_scan()
    write_depth_image(tmp_path / "depth" / depth_name, reference.points[..., 2])
    write_open3d_intrinsics(tmp_path / "camera_intrinsic.json")
    (tmp_path / color_name).parent.mkdir()
    Image.fromarray(reference.color).save(tmp_path / color_name)
    Image.new("RGB", (320, 240)).save((tmp_path / color_name).with_name("1305.125.png"))
    [path] = find_scans(str(tmp_path))
    assert np.abs(read_scan(path).color.astype(int) - reference.color).mean() < 5
    assert np.allclose(read_scan(path).points, reference.points, atol=0.51)


@pytest.mark.parametrize(
    ("name", "dtype", "level", "scale"),
    [("a.ir.png", np.uint8, 200, 1), ("a.IR.PNG", np.uint16, 40_000, 2)],
)
def test_infrared_image_keeps_its_levels(tmp_path, write_depth, name, dtype, level, scale):
    Image.fromarray(np.full((3 * scale, 4 * scale), level, dtype)).save(tmp_path / name)
    scan = read_scan(write_depth("a.depth.png"))
    assert scan.infrared.tolist() == [[level] * 4] * 3 and scan.color is None
    assert scan.rotate_clockwise(90).infrared.shape == (4, 3)
    assert expand_scan_paths([*map(str, tmp_path.iterdir())]) == [str(tmp_path / "a.depth.png")]


def test_unregistered_infrared_image_is_an_error(tmp_path, write_depth):
    Image.new("L", (4, 4)).save(tmp_path / "a.ir.png")
    with pytest.raises(UnreadableScanError, match="infrared must be registered"):
        read_scan(write_depth("a.depth.png"))
