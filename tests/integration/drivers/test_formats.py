"""Saves a simulated subject in every file format, and recognizes the subject from each file."""

import os

import numpy as np
import open3d
import pytest
from structlog.testing import capture_logs

from rangegate.drivers.file_settings import FileSettings
from rangegate.drivers.formats import (
    expand_scan_paths,
    find_image_files,
    read_frame,
    read_scan,
    read_view,
)
from rangegate.drivers.isolated_reader import IsolatedReader
from rangegate.drivers.protocol import UnreadableScanError
from rangegate.drivers.registry import create_driver
from rangegate.gallery.administration import Administration
from rangegate.gallery.sqlite.store import Store, create_store
from rangegate.lab.simulator import SENSORS, Shot, capture, draw_person, load_heads
from rangegate.lab.simulator.expressions import sample_expression_vertices
from rangegate.matcher.enrollment import enroll_scans
from rangegate.matcher.scoring.thresholds import Budget
from rangegate.matcher.templates.template import Template
from tests.support.face_scans import Y_UP, build_gallery, locate_face
from tests.support.recognizers import BASELINE_RECOGNIZER
from tests.support.scan_writers import GEOMETRY_WRITERS, PointGrid, write_csv, write_textured_obj

FRAME_FACTORS = {"mm y-down": 1, "m y-down": 0.001, "mm y-up": Y_UP, "m y-up": 0.001 * Y_UP}


def simulate_scan(person, seed, yaw=0):
    sensor = SENSORS["vivid"]
    parameters = Shot(yaw=yaw, distance=sensor.max_distance_mm)
    return capture(person, parameters, sensor, np.random.default_rng([seed, yaw + 360])).scan


def identify_face(face, gallery):
    return BASELINE_RECOGNIZER.match_face(face, gallery, Budget()).subject_id


def write_mesh(path, vertices, triangles):
    vectors = open3d.utility.Vector3dVector(vertices), open3d.utility.Vector3iVector(triangles)
    assert open3d.io.write_triangle_mesh(path, open3d.geometry.TriangleMesh(*vectors))
    return path


@pytest.fixture(scope="module")
def subjects():
    return [draw_person(load_heads(), np.random.default_rng([7, index])) for index in range(3)]


@pytest.fixture(scope="module")
def gallery(subjects):
    return build_gallery(
        [
            enroll_scans(
                [simulate_scan(subject, seed=1, yaw=yaw) for yaw in (0, -35, 35)],
                BASELINE_RECOGNIZER,
            )
            for subject in subjects[:2]
        ]
    )


@pytest.fixture(scope="module")
def probe(subjects):
    """Return the face, point grid and color image of subject 1.

    The face has 15 degrees of yaw, so that mirroring is detectable, and is cropped to keep text
    files small.
    """
    face = locate_face(simulate_scan(subjects[1], seed=2, yaw=15))
    rows, columns = np.unravel_index(face.pixel_indices, face.scan.valid.shape)
    crop = np.s_[rows.min() - 4 : rows.max() + 5, columns.min() - 4 : columns.max() + 5]
    grid = np.where(face.scan.valid[..., None], face.scan.points, np.nan).astype(float)
    return face, grid[crop], np.ascontiguousarray(face.scan.color[crop])


@pytest.fixture(scope="module")
def head(subjects):
    """Return the vertices, triangles and nose tip of subject 1, centered and in camera axes."""
    vertices = sample_expression_vertices(
        subjects[1], Shot().expression, np.random.default_rng(0)
    ).astype(float)
    vertices -= vertices.mean(axis=0)
    model = subjects[1].head_model
    return vertices, model.triangles, vertices[model.anchor_indices[0]]


@pytest.mark.parametrize("name", GEOMETRY_WRITERS)
def test_subject_matches_in_every_format_unit_and_axis_convention(tmp_path, probe, gallery, name):
    original_face, grid, color_image = probe
    for frame, factor in FRAME_FACTORS.items():
        GEOMETRY_WRITERS[name](tmp_path / name, PointGrid(grid * factor, color_image))
        view = read_view(tmp_path / name, sensor_only=True)
        face = locate_face(view.scan)
        assert identify_face(face, gallery) == 1, frame
        assert face.pose.yaw == pytest.approx(original_face.pose.yaw, abs=1), frame
        axis_signs = Y_UP if "y-up" in frame and "grid" not in name else 1
        nose = axis_signs * np.array(original_face.anchors_in_camera_frame["nose_tip"])
        file_nose = view.transform_to_file_frame(face.anchors_in_camera_frame["nose_tip"])
        assert file_nose == pytest.approx(nose, abs=1), frame
        assert (face.colors is None) == name.startswith("plain")
        if face.colors is not None:
            assert face.colors.mean(0) == pytest.approx(original_face.colors.mean(0), abs=2)


@pytest.mark.parametrize("name", GEOMETRY_WRITERS)
def test_truncated_file_is_rejected_without_output(tmp_path, probe, name, capfd):
    path = tmp_path / name
    GEOMETRY_WRITERS[name](path, PointGrid(*probe[1:]))
    content = path.read_bytes()
    capfd.readouterr()
    for fraction in 0.0001, 0.2, 0.5, 0.8:
        line_end = content.rfind(b"\n", 0, int(fraction * len(content))) + 1
        declares_count = not name.endswith(("xyz", "xyzrgb", "csv"))
        for length in [line_end + 5, line_end] if declares_count else [line_end + 5]:
            path.write_bytes(content[:length])
            assert isinstance(read_frame(str(path)).scan, UnreadableScanError), length
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize("frame", FRAME_FACTORS)
@pytest.mark.parametrize("offset_mm", [(0, 0, 0), (0, 0, 900), (300, -1600, -900)])
def test_head_model_matches_at_any_offset_but_fails_sensor_only(
    tmp_path, head, gallery, frame, offset_mm
):
    vertices, triangles, nose = head
    path = write_mesh(
        tmp_path / "head.ply", (vertices + offset_mm) * FRAME_FACTORS[frame], triangles
    )
    view = read_view(path)
    face = locate_face(view.scan)
    assert identify_face(face, gallery) == 1
    expected = (nose + offset_mm) * np.sign(FRAME_FACTORS[frame])
    file_nose = view.transform_to_file_frame(face.anchors_in_camera_frame["nose_tip"])
    assert file_nose == pytest.approx(expected, abs=4)
    with pytest.raises(UnreadableScanError, match="not one view"):
        read_scan(path, sensor_only=True)


def test_front_half_of_model_fails_sensor_only(tmp_path, head):
    vertices, _, _ = head
    np.savetxt(tmp_path / "mask.xyz", vertices[vertices[:, 2] < 0] + (0, 0, 900))
    with pytest.raises(UnreadableScanError, match="not one view"):
        read_scan(tmp_path / "mask.xyz", sensor_only=True)


@pytest.mark.parametrize("name", ["head.ply", "head.xyz"])
def test_head_model_enrolls_with_five_views(tmp_path, subjects, name):
    vertices = sample_expression_vertices(subjects[2], Shot().expression, np.random.default_rng(0))
    path = write_mesh(tmp_path / "head.ply", vertices * Y_UP, subjects[2].head_model.triangles)
    cloud = open3d.io.read_triangle_mesh(path).subdivide_midpoint().vertices
    np.savetxt(tmp_path / "head.xyz", cloud, "%.3f")
    create_store(tmp_path / "state", None)
    with Store(tmp_path / "state", None) as store:
        person = Administration(store, "olga").enrol("ada", [tmp_path / name], BASELINE_RECOGNIZER)
        gallery = build_gallery(
            [Template.from_bytes(store.people.templates.read_template(person.row_id))]
        )
    assert person.views == 5
    faces = [locate_face(simulate_scan(subject, seed=3, yaw=40)) for subject in subjects]
    assert [identify_face(face, gallery) for face in faces] == [None, None, 0]


@pytest.mark.parametrize("name", ["grid.bnt", "cloud.ply", "mesh.PLY"])
def test_scan_translated_to_origin_matches(tmp_path, probe, gallery, name):
    original_face, grid, color_image = probe
    GEOMETRY_WRITERS[name](
        tmp_path / name,
        PointGrid((grid - original_face.anchors_in_camera_frame["nose_tip"]) * Y_UP, color_image),
    )
    face = locate_face(read_scan(tmp_path / name))
    assert identify_face(face, gallery) == 1
    assert face.pose.yaw == pytest.approx(original_face.pose.yaw, abs=2)


@pytest.mark.parametrize("name", ["cloud.ply", "mesh.PLY"])
def test_distorted_scan_passes_sensor_only(tmp_path, probe, gallery, name):
    _, grid, color_image = probe
    skewed = grid @ np.array([[1, 0.02, 0], [-0.02, 1, 0], [0, 0, 1]])
    GEOMETRY_WRITERS[name](tmp_path / name, PointGrid(skewed, color_image))
    face = locate_face(read_scan(tmp_path / name, sensor_only=True))
    assert identify_face(face, gallery) == 1


def test_ambiguous_units_or_axes_error_names_setting(tmp_path, head):
    vertices, triangles, _ = head
    with pytest.raises(UnreadableScanError, match="--units"):
        read_scan(write_mesh(tmp_path / "cm.ply", vertices / 10, triangles))
    two_heads = np.vstack([vertices + np.array([300, 0, 0]), vertices * Y_UP])
    path = write_mesh(
        tmp_path / "two.ply", two_heads, np.vstack([triangles, triangles + len(vertices)])
    )
    with pytest.raises(UnreadableScanError, match="--axes"):
        read_scan(path)
    options = {"folder": str(path), "delays": False, "files": {"axes": "y-up"}}
    assert locate_face(create_driver("replay", options).capture().scan)


def test_texture_must_be_regular_file_in_mesh_directory(tmp_path, probe):
    (tmp_path / "scans").mkdir()
    path = tmp_path / "scans/a.obj"
    write_textured_obj(path, PointGrid(*probe[1:]))
    assert [file.name for file in find_image_files(path)] == ["a.mtl", "my skin.PNG"]
    path.with_name("my skin.PNG").rename(tmp_path / "outside.png")
    os.mkfifo(path.with_name("pipe.png"))
    for name in "pipe.png", "../outside.png", tmp_path / "outside.png":
        path.with_name("a.mtl").write_text(f"newmtl skin\nmap_Kd {name}\n")
        with capture_logs() as log_entries:
            assert read_scan(path).color is None
        assert "missing" in log_entries[0]["cause"]
    reader = IsolatedReader()
    reader.start()
    assert reader.read_scan(path, FileSettings()).color is None


def test_expand_scan_paths_skips_unrelated_files(tmp_path, probe):
    write_csv(tmp_path / "scan.txt", PointGrid(*probe[1:]))
    for name in "a.obj", "a.mtl", "a.jpg", "notes.txt", "marks.csv":
        (tmp_path / name).write_text("1 2 3\n")
    scans = [f"{tmp_path}/a.obj", f"{tmp_path}/scan.txt"]
    assert expand_scan_paths(sorted(map(str, tmp_path.iterdir()))) == scans
    (tmp_path / "native").mkdir()
    for name in "a.vvd", "native/b.cdm":
        (tmp_path / name).write_text("?")
    assert expand_scan_paths([str(tmp_path)]) == sorted([*scans, f"{tmp_path}/native/b.cdm"])
