"""Test the simulator's geometry, ground truth and dataset output."""

import csv
import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.random import default_rng
from PIL import Image
from scipy.spatial import KDTree

from rangegate.lab.simulator import (
    SENSORS,
    HeadModel,
    Occluder,
    Person,
    Shot,
    capture,
    draw_person,
    load_heads,
    rasterize,
    sample_expression_vertices,
    sample_shot,
    write_dataset,
)
from rangegate.lab.simulator.head_model import ACTION_BLEND_SHAPES, HeadPart
from rangegate.matcher.scan import Intrinsics, Scan

VIVID = SENSORS["vivid"]


def get_ict_archive_path() -> Path:
    if not os.environ.get("RANGEGATE_DATA"):
        pytest.skip("RANGEGATE_DATA is not set")
    return Path(os.environ["RANGEGATE_DATA"]) / "ict-facekit" / "model.npz"


@pytest.fixture(scope="module", params=["makehuman", "ict", "gnm"])
def heads(request: pytest.FixtureRequest) -> HeadModel:
    if request.param == "gnm":
        return load_heads(request.getfixturevalue("data") / "gnm" / "gnm_head.npz")
    return load_heads(get_ict_archive_path() if request.param == "ict" else None)


@pytest.fixture(scope="module")
def person(heads: HeadModel) -> Person:
    return draw_person(heads, default_rng(1))


def compute_face_rms(heads: HeadModel, offsets: np.ndarray) -> float:
    face = (np.linalg.norm(heads.mean, axis=1) < 80) & (heads.part_labels == HeadPart.SKIN)
    return float(np.sqrt(np.mean(np.sum(offsets * heads.normals, axis=1)[face] ** 2)))


def test_rasterize_keeps_the_nearest_triangle_of_either_winding() -> None:
    xy = np.array([(0, 0), (8, 0), (0, 8), (-9, -9), (-9, 12), (12, -9)], np.float32)
    depth = np.array([10, 18, 10, -5, -5, -5], np.float32)
    z, index, weights = rasterize(xy, depth, np.array([(3, 4, 5), (0, 1, 2)], np.int32), 9, 9)
    assert (z[1, 1], index[1, 1]) == (pytest.approx(-5), 0)
    assert (z[2, 4], index[2, 4]) == (pytest.approx(14), 1)
    assert weights[2, 4] == pytest.approx((0.25, 0.5, 0.25))
    assert (z[8, 8], index[8, 8]) == (0, -1)


def test_the_mean_head_is_life_sized_in_the_head_frame(heads: HeadModel) -> None:
    expected = [(0, 0, 0), (-44, -31, 40), (-17, -30, 34), (17, -30, 34), (44, -31, 40)]
    assert np.abs(heads.mean[heads.anchor_indices] - expected).max() < 6
    assert set(heads.part_labels) == set(HeadPart)


def test_identity_variation_exceeds_expression_and_session_variation(person: Person) -> None:
    rng, heads = default_rng(2), person.head_model
    session_rms = compute_face_rms(
        heads, sample_expression_vertices(person, "neutral", rng) - person.vertices
    )
    smile_rms = compute_face_rms(
        heads, sample_expression_vertices(person, "smile", rng) - person.vertices
    )
    non_mated_rms = [
        compute_face_rms(heads, draw_person(heads, rng).vertices - person.vertices)
        for _ in range(9)
    ]
    assert 0.1 < session_rms < 0.8 < smile_rms < np.mean(non_mated_rms) < 7


def test_people_lie_outside_the_linear_model(person: Person) -> None:
    heads = person.head_model
    span = np.concatenate([heads.mean[None], heads.identity])[:, ::9]
    span, shape = span.reshape(len(span), -1).T, person.vertices[::9].ravel()
    assert np.std(span @ np.linalg.lstsq(span, shape)[0] - shape) > 0.2


@pytest.mark.parametrize("name", SENSORS)
def test_the_scan_lies_on_the_head_at_the_stated_pose(person: Person, name: str) -> None:
    sensor = SENSORS[name]
    shot = Shot(35, -15, 8, (sensor.min_distance_mm + sensor.max_distance_mm) / 2, (20, -10))
    simulated = capture(person, shot, sensor, default_rng(3))
    points = (simulated.scan.points[simulated.skin] - simulated.translation) @ simulated.rotation
    face = points[np.linalg.norm(points, axis=1) < 70]
    assert len(face) > 500
    assert np.median(KDTree(person.vertices).query(face)[0]) < 2.5
    anchors = (simulated.anchors - simulated.translation) @ simulated.rotation
    assert np.abs(anchors - person.vertices[person.head_model.anchor_indices]).max() < 5


def test_positive_yaw_turns_left_and_positive_pitch_lowers_the_chin(person: Person) -> None:
    forward = -capture(person, Shot(yaw=30, pitch=20), VIVID, default_rng(4)).rotation[:, 2]
    assert forward[0] > 0.4
    assert forward[1] > 0.3


def test_seed_determines_depth_with_or_without_color(person: Person) -> None:
    shot = sample_shot(VIVID, default_rng(5))
    depth_only = capture(person, shot, VIVID, default_rng(6), color=False)
    with_color = capture(person, shot, VIVID, default_rng(6))
    assert depth_only.scan.color is None
    assert with_color.scan.color is not None
    assert np.array_equal(depth_only.depth, with_color.depth)
    assert not np.array_equal(depth_only.depth, capture(person, shot, VIVID, default_rng(7)).depth)


@pytest.mark.parametrize("occluder", ["glasses", "fringe", "hand", "mask"])
def test_an_occluder_hides_skin(person: Person, occluder: Occluder) -> None:
    unoccluded, occluded = (
        capture(person, Shot(distance=1200, occluder=item), VIVID, default_rng(8))
        for item in (None, occluder)
    )
    hidden = (
        unoccluded.skin & occluded.scan.valid & ~occluded.skin & (occluded.depth < unoccluded.depth)
    )
    assert hidden.sum() > 150


def test_the_nose_is_not_always_the_nearest_point(person: Person) -> None:
    rng, shot = default_rng(9), Shot(distance=1200)
    captures = [capture(person, shot, SENSORS["tof"], rng, color=False) for _ in range(20)]
    nearest = [np.percentile(simulated.depth[simulated.scan.valid], 2) for simulated in captures]
    assert min(nearest) < 1180
    assert max(nearest) > 1200


def test_a_wall_fills_the_background(person: Person) -> None:
    simulated = capture(person, Shot(wall=True), SENSORS["tof"], default_rng(10))
    assert np.median(simulated.depth[:10]) > 1200
    assert not simulated.skin[:10].any()


def test_coarse_quantization_occurs_only_beyond_one_meter(person: Person) -> None:
    rng, sensor = default_rng(11), replace(SENSORS["tof"], quantization_steps_mm=(4.0, 8.0))

    def measure_quantization_steps(distance: float) -> set[int]:
        depths = (capture(person, Shot(distance=distance), sensor, rng).depth for _ in range(24))
        return {int(np.gcd.reduce(depth.astype(int).ravel())) for depth in depths}

    assert (measure_quantization_steps(800), measure_quantization_steps(1200)) == ({4}, {4, 8})


def test_written_dataset_matches_ground_truth(tmp_path: Path) -> None:
    heads, progress_calls = load_heads(), []
    write_dataset(
        tmp_path,
        heads,
        enrolled_count=1,
        impostor_count=1,
        on_progress=lambda: progress_calls.append(1),
    )
    assert len(progress_calls) == 2
    assert [directory.name for directory in (tmp_path / "enroll").iterdir()] == ["p0000"]
    rows = list(csv.DictReader((tmp_path / "truth.csv").read_text().splitlines()))
    assert [row["enrolled"] for row in rows] == ["1"] * 11 + ["0"] * 6
    assert len(list(tmp_path.rglob("*.color.jpg"))) == 17
    camera = json.loads((tmp_path / "camera.json").read_text())
    intrinsics = Intrinsics(*(camera["intrinsic_matrix"][i] for i in (0, 4, 6, 7)))
    for row in rows:
        with Image.open(tmp_path / row["scan"]) as image:
            scan = Scan.from_depth(np.array(image) / camera["depth_scale"] * 1000, intrinsics)
        nose = [float(row[f"nose_tip_{axis}"]) for axis in "xyz"]
        assert np.linalg.norm(scan.points - nose, axis=-1).min() < 4
    with pytest.raises(ValueError, match="not an empty directory"):
        write_dataset(tmp_path, heads, enrolled_count=1, impostor_count=0)


def test_invalid_head_model_error_names_path(tmp_path: Path) -> None:
    (tmp_path / "text.npz").write_text("not an archive")
    np.savez(tmp_path / "other.npz", mean=np.zeros(3))
    for path in (tmp_path, tmp_path / "missing", tmp_path / "text.npz", tmp_path / "other.npz"):
        with pytest.raises(ValueError, match=f"{path.name} is not an ICT-FaceKit"):
            load_heads(path)


def test_ict_directory_matches_archive(tmp_path: Path) -> None:
    with np.load(get_ict_archive_path()) as archive:
        model = dict(archive)

    def format_obj_vertices(vertices: np.ndarray) -> str:
        return "".join(f"v {x:.5f} {y:.5f} {z:.5f}\n" for x, y, z in (vertices / 10).tolist())

    neutral = format_obj_vertices(model["mean"])
    for material_index, material in enumerate(model["material_names"]):
        faces = model["triangles"][model["triangle_material"] == material_index] + 1
        neutral += f"usemtl {material}\n" + "".join(f"f {a}/1 {b}/1 {c}/1\n" for a, b, c in faces)
    (tmp_path / "generic_neutral_mesh.obj").write_text(neutral)
    other = tmp_path / "identity000.obj"
    other.write_text(format_obj_vertices(model["mean"] + model["identity"][0]))
    for name in {name for names in ACTION_BLEND_SHAPES.values() for name in names}:
        (tmp_path / f"{name}.obj").symlink_to(other)

    loaded, expected = load_heads(tmp_path), load_heads(get_ict_archive_path())
    assert np.array_equal(loaded.triangles, expected.triangles)
    assert np.abs(loaded.mean - expected.mean).max() < 0.01
    assert np.abs(loaded.identity[0] - expected.identity[0]).max() < 0.01
    assert np.abs(loaded.blend_shapes["jawOpen"] - expected.identity[0]).max() < 0.01
