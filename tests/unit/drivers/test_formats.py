"""Tests that apply to every file format: round trips, malformed files and file discovery."""

import os
import struct
import time

import numpy as np
import pytest
from scipy.spatial import KDTree

from rangegate.drivers.formats import (
    detect_format,
    expand_scan_paths,
    find_scans,
    read_frame,
    read_scan,
)
from rangegate.drivers.protocol import UnreadableScanError
from tests.support.scan_writers import (
    GEOMETRY_WRITERS,
    RANGE_WRITERS,
    format_pcd_header,
    make_random_point_grid,
)


@pytest.mark.parametrize("name", GEOMETRY_WRITERS)
def test_geometry_round_trip(tmp_path, name):
    for seed in range(8):
        written, path = make_random_point_grid(np.random.default_rng(seed)), tmp_path / name
        GEOMETRY_WRITERS[name](path, written)
        geometry = detect_format(path).reader(path)
        if geometry.triangles is None:
            used_indices = np.flatnonzero(np.abs(geometry.points).max(axis=1) < 1e6)
            expected_indices = np.arange(len(written.points))
        else:
            used_indices, expected_indices = (
                np.unique(geometry.triangles),
                np.unique(written.triangles),
            )
        distances, source_indices = KDTree(written.points).query(geometry.points[used_indices])
        assert distances.max() < 0.01 and np.array_equal(
            np.unique(source_indices), expected_indices
        )
        if geometry.triangles is not None:
            corners = source_indices[np.searchsorted(used_indices, geometry.triangles)]
            assert sorted(corners.tolist()) == sorted(written.triangles.tolist())
        if not name.startswith("plain"):
            colors = geometry.compute_point_colors()[used_indices]
            assert np.abs(colors - written.colors[source_indices].astype(int)).max() <= 1


@pytest.mark.parametrize("name", RANGE_WRITERS)
def test_range_image_round_trip(tmp_path, name):
    for seed in range(8):
        written = make_random_point_grid(np.random.default_rng(seed))
        RANGE_WRITERS[name](tmp_path / name, written)
        scan = read_scan(tmp_path / name)
        assert np.allclose(scan.points, np.nan_to_num(written.grid), atol=0.001)
        assert name.startswith("plain") or np.array_equal(scan.color, written.color_image)


def test_realsense_snapshot_is_one_scan_and_requires_metadata(tmp_path):
    path = tmp_path / "plain_Depth.raw"
    RANGE_WRITERS[path.name](path, make_random_point_grid(np.random.default_rng(0)))
    for name in "plain_Depth.png", "plain_Color.png", "plain_Color.raw":
        (tmp_path / name).write_bytes(b"not a scan")
    assert expand_scan_paths([str(tmp_path)]) == [str(path)]
    assert expand_scan_paths(list(map(str, tmp_path.iterdir()))) == [str(path)]
    (tmp_path / "plain_Depth_metadata.csv").unlink()
    with pytest.raises(UnreadableScanError, match="metadata"):
        read_scan(path)


@pytest.mark.parametrize(
    ("name", "content", "expected_message"),
    [
        ("a.pcd", format_pcd_header(1000, 10**6, "binary").encode(), "1,000,000,000 points"),
        (
            "a.pcd",
            format_pcd_header(2, 2, "binary_compressed").encode() + b"\xff" * 8,
            "header needs",
        ),
        ("a.ply", b"ply\nelement vertex 1000000000\nend_header\n", "1,000,000,000 points"),
        ("a.stl", struct.pack("<80xI", 10**9), "1,000,000,000 triangles"),
        ("a.bnt", struct.pack("<HHdHI", 40000, 25000, 0, 0, 0), "25000 x 40000 points"),
        ("a.obj", b"v 1 2 3\nf 1 2 9\n", "refers to a vertex"),
        ("a.xyz", b"1,5 2,5 900,0\n", "decimal commas"),
        ("a.csv", b"y,x,z\n1,2,900\n", "x, y and z, in that order"),
        ("a.xyz", b"n/a 2.5 900.0\n1 2 900\n", "neither a header nor a point"),
        ("a.VVD", b"?", "export it as VRML"),
        ("a.png", b"?", "camera.json"),
    ],
)
def test_malformed_file_fails_quickly_with_cause(tmp_path, name, content, expected_message):
    (tmp_path / name).write_bytes(content)
    start = time.process_time()
    with pytest.raises(UnreadableScanError, match=expected_message):
        read_scan(tmp_path / name)
    assert time.process_time() - start < 1


def test_oversized_file_is_rejected_before_reading(tmp_path):
    (tmp_path / "a.obj").touch()
    os.truncate(tmp_path / "a.obj", 1 << 34)
    with pytest.raises(UnreadableScanError, match="larger than 128 MB"):
        read_scan(tmp_path / "a.obj")


def test_find_scans_sorts_and_skips_hidden_files_and_link_loops(write_depth, tmp_path):
    names = ["a/1.depth.png", "a/2.DEPTH.PNG", "b.depth.png", "c/1.depth.png"]
    for name in [*reversed(names), "a/._1.depth.png", ".trash/1.depth.png", "a/1.color.png"]:
        write_depth(name)
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert find_scans(str(tmp_path)) == [f"{tmp_path}/{name}" for name in names]


def test_path_without_scans_yields_error(tmp_path):
    frames = map(read_frame, expand_scan_paths([str(tmp_path), f"{tmp_path}/absent"]))
    assert [str(frame.scan)[:12] for frame in frames] == ["no scans in ", "no such file"]


def test_expand_scan_paths_skips_companion_files():
    assert expand_scan_paths(["a.color.JPG", "a.depth.png", "camera.json"]) == ["a.depth.png"]
    assert expand_scan_paths(["a.color.jpg"]) == ["a.color.jpg"]


def test_label_escapes_non_utf8_file_name(write_depth):
    path = write_depth(os.fsdecode(b"caf\xe9.depth.png"))
    assert read_frame(str(path)).label.endswith(r"caf\xe9.depth.png")
