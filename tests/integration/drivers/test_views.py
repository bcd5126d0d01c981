"""Tests the inference of a file's units, orientation and viewpoint."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from rangegate.drivers.file_settings import FileSettings
from rangegate.drivers.formats import read_scan, read_view
from rangegate.drivers.protocol import UnreadableScanError
from rangegate.drivers.registry import create_driver
from rangegate.matcher.detection.diagnostics import diagnose_scan
from rangegate.matcher.model import DEFAULT_MODEL
from rangegate.matcher.scan import Scan
from tests.support.face_scans import (
    INTRINSICS,
    assert_same_face,
    build_face_mesh,
    locate_face,
    simulate_reference_scan,
)


@pytest.mark.parametrize("far_mm", [1700, 6000, 65535])
def test_far_outliers_do_not_affect_noise_or_units(far_mm, tmp_path):
    reference = simulate_reference_scan()
    outlier_mask = np.random.default_rng(0).random(reference.valid.shape) < 0.01
    scan_with_outliers = Scan.from_depth(
        np.where(outlier_mask, far_mm, reference.points[..., 2]), INTRINSICS
    )
    np.savetxt(
        tmp_path / "metres.xyz", scan_with_outliers.points[scan_with_outliers.valid] / 1000, "%.6f"
    )
    expected_noise_mm = locate_face(reference).quality.noise_mm
    for scan in scan_with_outliers, read_scan(tmp_path / "metres.xyz"):
        assert locate_face(scan).quality.noise_mm == pytest.approx(expected_noise_mm, rel=0.1)


@pytest.mark.parametrize("rotation_index", np.random.default_rng(0).permutation(24)[:4])
def test_model_is_oriented_without_reflection(rotation_index, tmp_path):
    mesh, rotation = build_face_mesh(), Rotation.create_group("O")[rotation_index].as_matrix()
    mesh.vertices = mesh.vertices @ rotation.T
    mesh.export(tmp_path / "head.stl")
    view = read_view(tmp_path / "head.stl")
    assert_same_face(view.scan)
    assert np.linalg.det(view.camera_to_file[:3, :3]) > 0


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_camera_rotation_is_diagnosed_and_corrected(degrees, tmp_path):
    reference = simulate_reference_scan()
    rotated_scan = reference.rotate_clockwise(360 - degrees)
    assert np.array_equal(rotated_scan.rotate_clockwise(degrees).points, reference.points)
    diagnosis = diagnose_scan(rotated_scan, locate_face(rotated_scan), DEFAULT_MODEL)
    assert f"--rotate {degrees}" in diagnosis.remedy
    path = tmp_path / "scan.xyz"
    np.savetxt(path, rotated_scan.points[rotated_scan.valid], "%.3f")
    assert_same_face(read_scan(path, FileSettings(rotate=degrees)))
    driver = create_driver("replay", {"folder": str(tmp_path), "delays": False}, degrees)
    assert_same_face(driver.capture().scan)


@pytest.mark.parametrize(
    ("factors", "expected_message"),
    [((4, 4, 4), "4 times too large"), ((0.1,) * 3, "10 times too small"), ((1.25,) * 3, "large")],
)
def test_wrong_scale_is_diagnosed(factors, expected_message):
    reference = Scan.from_points(simulate_reference_scan().points)
    scaled_scan = Scan.from_points(reference.points * factors)
    assert expected_message in str(
        diagnose_scan(scaled_scan, locate_face(scaled_scan), DEFAULT_MODEL)
    )
    assert diagnose_scan(reference, locate_face(reference), DEFAULT_MODEL) is None


def test_centimeters_require_units_setting(tmp_path):
    path = tmp_path / "head.stl"
    build_face_mesh().apply_scale(0.1).export(path)
    with pytest.raises(UnreadableScanError, match="cm"):
        read_scan(path)
    assert_same_face(read_scan(path, FileSettings(units="cm")))


@pytest.mark.parametrize("above_eyes_mm", [8, 20])
def test_face_cropped_at_brows_is_detected(above_eyes_mm, tmp_path):
    reference = simulate_reference_scan()
    uncropped_face = locate_face(reference)
    top = uncropped_face.anchors_in_camera_frame["left_eye_inner"][1] - above_eyes_mm
    cropped = Scan.from_points(reference.points, reference.points[..., 1] > top)
    nose = locate_face(cropped).anchors_in_camera_frame["nose_tip"]
    assert nose == pytest.approx(uncropped_face.anchors_in_camera_frame["nose_tip"], abs=3)
    mesh = build_face_mesh()
    mesh_top = np.median(reference.points[reference.valid, 1]) - top
    mesh.update_faces(mesh.triangles_center[:, 1] < mesh_top)
    mesh.export(tmp_path / "mask.stl")
    assert abs(locate_face(read_scan(tmp_path / "mask.stl")).pose.roll) < 10
