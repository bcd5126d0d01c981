"""The embedding model: its input crops, and its lack of effect on out-of-domain images."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from rangegate.matcher.comparators.embedding_model import EmbeddingModel
from rangegate.matcher.detection.range_patches import fit_pinhole_intrinsics
from rangegate.matcher.scan import Channel, Scan
from rangegate.matcher.scoring.thresholds import Budget
from rangegate.matcher.search.gallery import Gallery
from rangegate.matcher.search.index_features import unpack_index_features
from rangegate.matcher.templates.frontal_rendering import render_frontal_crop
from tests.support.recognizers import BASELINE_RECOGNIZER, load_embedding_recognizer


def align_face_crop(face):
    return face.get_image(Channel.COLOR).pixels


@pytest.fixture(scope="module")
def recognizer(models):
    return load_embedding_recognizer()


def test_optimized_graph_matches_reference_evaluator(models, simulate_capture):
    from onnx.reference import ReferenceEvaluator

    face_crop = align_face_crop(BASELINE_RECOGNIZER.locate_faces(simulate_capture(0).scan)[0])
    input_tensor = face_crop.transpose(2, 0, 1)[None].astype(np.float32)
    [[expected]] = ReferenceEvaluator(str(models / EmbeddingModel.filename)).run(
        None, {"data": input_tensor}
    )
    embedding_model = EmbeddingModel((models / EmbeddingModel.filename).read_bytes())
    assert embedding_model(face_crop) == pytest.approx(expected, abs=0.02)


def test_runtime_writes_no_telemetry_files(models, tmp_path):
    script = (
        "import numpy; from tests.support.recognizers import load_embedding_recognizer;"
        "load_embedding_recognizer().embedding_model(numpy.zeros((112, 112, 3)))"
    )
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("ORT_", "XDG_", "CI"))
    }
    subprocess.run([sys.executable, "-c", script], env=environment | {"HOME": tmp_path}, check=True)
    assert list(tmp_path.rglob("*onnxruntime*")) == []


@pytest.mark.parametrize(
    ("sensor", "shot"),
    [("vivid", {}), ("vivid-fine", {"roll": 18}), ("tof", {"offset": (60, 0)}), ("stereo", {})],
)
def test_face_crop_places_anchors_at_reference_positions(simulate_capture, sensor, shot):
    simulated = simulate_capture(0, sensor, **shot)
    fx, fy, cx, cy = fit_pinhole_intrinsics(simulated.scan.points, simulated.scan.valid)
    nose, *corners = simulated.anchors
    landmarks = np.mean(corners[:2], 0), np.mean(corners[2:], 0), nose
    rows, columns = np.indices(simulated.scan.valid.shape)
    distances_mm = [
        np.hypot(columns - cx - fx * x / z, rows - cy - fy * y / z) * z / fx
        for x, y, z in landmarks
    ]
    color = np.where(np.stack(distances_mm, -1) < 6, 255, 1).astype(np.uint8)
    face_crop = align_face_crop(
        BASELINE_RECOGNIZER.locate_faces(replace(simulated.scan, color=color))[0]
    )
    centroids = [
        np.argwhere(channel > 128).mean(0)[::-1] for channel in face_crop.transpose(2, 0, 1)
    ]
    assert np.abs(np.subtract(centroids, [(38.3, 51.7), (73.5, 51.5), (56, 71.7)])).max() < 5


def test_face_crop_excludes_background(simulate_capture):
    scan = simulate_capture(0, yaw=30, wall=True).scan
    [face] = BASELINE_RECOGNIZER.locate_faces(scan)
    wall_mask = scan.points[..., 2] > face.anchors_in_camera_frame["nose_tip"][2] + 301
    green_background = np.where(wall_mask[..., None], np.uint8([0, 255, 0]), scan.color)
    original_crop = align_face_crop(face)
    assert (original_crop == 0).all(-1).mean() > 0.02
    assert np.array_equal(
        original_crop, align_face_crop(replace(face, scan=replace(scan, color=green_background)))
    )


def test_rendered_crop_is_aligned_with_scan_crop(simulate_capture, templates):
    scan_crop = align_face_crop(
        BASELINE_RECOGNIZER.locate_faces(simulate_capture(0, seed=99).scan)[0]
    )[35:100, 30:82].mean(-1)
    rendered_crop = render_frontal_crop(templates[0]).mean(-1)

    def compute_correlation(row_shift, column_shift):
        window = rendered_crop[
            35 + row_shift : 100 + row_shift, 30 + column_shift : 82 + column_shift
        ]
        return np.corrcoef(scan_crop.ravel(), window.ravel())[0, 1]

    assert compute_correlation(0, 0) > max(
        0.5,
        compute_correlation(4, 0),
        compute_correlation(-4, 0),
        compute_correlation(0, 4),
        compute_correlation(0, -4),
    )


@pytest.mark.parametrize(
    "transform_image",
    [
        lambda image: image,
        lambda image: image // 40,
        lambda image: np.full_like(image, 128),
        np.zeros_like,
    ],
    ids=["simulated", "dark", "grey", "black"],
)
def test_out_of_domain_image_does_not_change_decision(
    recognizer, simulate_capture, templates, transform_image
):
    gallery = Gallery(templates.__getitem__)
    for subject_id in range(2):
        # Bypass the domain filter, as if enrollment had embedded such an image.
        [face] = BASELINE_RECOGNIZER.locate_faces(simulate_capture(subject_id).scan)
        vector = recognizer.embedding_model(transform_image(align_face_crop(face)))
        record = unpack_index_features(
            [BASELINE_RECOGNIZER.build_index_features(templates[subject_id])]
        ).copy()
        record["embeddings"][:, Channel.COLOR] = vector / np.linalg.norm(vector)
        gallery.upsert_subject(subject_id, record.tobytes())
    for subject_id in 0, *range(10, 16):
        scan = simulate_capture(subject_id, "tof").scan
        scan = Scan(scan.points, scan.valid, transform_image(scan.color))
        [face] = BASELINE_RECOGNIZER.locate_faces(scan)
        decisions = [
            variant.match_face(face, gallery, Budget(1e-2))
            for variant in (BASELINE_RECOGNIZER, recognizer)
        ]
        assert decisions[0] == decisions[1]


def test_simulated_face_crops_are_stored_without_embedding(recognizer, templates):
    assert all(len(template.face_crops) >= 3 for template in templates)
    for template in templates:
        expected = BASELINE_RECOGNIZER.build_index_features(template)
        assert recognizer.build_index_features(template) == expected


def test_versions_depend_on_embedding_model(recognizer):
    assert recognizer.version != BASELINE_RECOGNIZER.version
    assert recognizer.index_features_version.startswith(
        f"{BASELINE_RECOGNIZER.index_features_version}+"
    )
