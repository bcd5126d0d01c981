"""Reads the sample files in `RANGEGATE_DATA`."""

import json
import os
import subprocess
import sys

import numpy as np
import open3d
import pytest

from rangegate.drivers.file_settings import FileSettings
from rangegate.drivers.formats import (
    expand_scan_paths,
    find_scans,
    read_frame,
    read_scan,
    read_view,
)
from rangegate.matcher.detection.diagnostics import diagnose_scan
from rangegate.matcher.enrollment import enroll_scans
from rangegate.matcher.model import DEFAULT_MODEL
from rangegate.matcher.scoring.thresholds import Budget
from tests.support.face_scans import Y_UP, build_gallery, locate_face
from tests.support.recognizers import BASELINE_RECOGNIZER


@pytest.mark.parametrize("fraction", [1, 0.3])
def test_real_room_as_unorganized_cloud_has_no_face(tmp_path, data, fraction):
    room = read_scan(data / "samples/pcl/no-face-room.pcd")
    selected = room.valid & (np.random.default_rng(0).random(room.valid.shape) < fraction)
    cloud = open3d.utility.Vector3dVector(room.points[selected] * Y_UP / 1000)
    assert open3d.io.write_point_cloud(tmp_path / "a.ply", open3d.geometry.PointCloud(cloud))
    assert locate_face(read_scan(tmp_path / "a.ply")) is None


def test_inspect_detects_faces_only_in_face_samples(data):
    command = [sys.executable, "-m", "rangegate.cli", "inspect", "--json", data / "samples"]
    results = map(json.loads, subprocess.check_output(command).splitlines())
    results_by_name = {os.path.basename(result["scan"]): result for result in results}
    assert len(results_by_name) == 7
    for name, result in results_by_name.items():
        assert result["face"] != name.startswith("no-face"), name
    landmarks = np.loadtxt(data / "samples/meshmonk/DemoFaceLandmarks.csv", delimiter=",")
    assert (
        np.linalg.norm(results_by_name["DemoFace_10K.obj"]["anchors"]["nose_tip"] - landmarks[2])
        < 5
    )


def test_edge_case_dataset_gives_expected_results(data):
    directory = data / "awkward"
    names = ["p0000", "lee"]
    templates = []
    for source in data / "sets/vivid-sim/enroll/p0000", data / "samples/lee-perry-smith":
        views = map(read_view, find_scans(str(source)))
        scans = [scan for view in views for scan in view.render_all_views()]
        templates.append(enroll_scans(scans, BASELINE_RECOGNIZER))
    gallery = build_gallery(templates)
    settings_by_options = {
        "": FileSettings(),
        "--rotate 90": FileSettings(rotate=90),
        "--units cm": FileSettings(units="cm"),
    }
    for row in (directory / "expected.tsv").read_text().splitlines()[1:]:
        name, options, expected = row.split("\t")
        path = expand_scan_paths([str(directory / name)])[0]
        scan = read_frame(path, settings_by_options[options]).scan
        if expected.startswith("error"):
            assert "header" in str(scan)
            continue
        face = locate_face(scan)
        decision = BASELINE_RECOGNIZER.recognize_scan(scan, gallery, Budget())
        if expected.startswith("accept"):
            assert decision.subject_id == names.index(expected.split()[1]), name
        elif expected.startswith("reject"):
            expected_message = "depth scale" if "depth scale" in expected else "size seems off"
            assert decision.subject_id is None, name
            assert expected_message in str(diagnose_scan(scan, face, DEFAULT_MODEL)), name
        elif expected == "no face":
            assert face is None
        else:
            red, green, blue = scan.color[scan.valid].mean(0)
            assert red > 1.1 * green > blue, name
