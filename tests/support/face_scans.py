"""A simulated reference face, and helpers to check scans read from files against it."""

from functools import cache

import numpy as np
import trimesh

from rangegate.lab.simulator import SENSORS, Shot, capture, draw_person, load_heads
from rangegate.matcher.detection.face_locator import locate_nearest_face
from rangegate.matcher.geometry.cylindrical_map import triangulate_grid
from rangegate.matcher.model import DEFAULT_MODEL
from rangegate.matcher.search.gallery import Gallery
from tests.support.recognizers import BASELINE_RECOGNIZER

INTRINSICS = SENSORS["vivid"].intrinsics
Y_UP = np.array([1, -1, -1])


def locate_face(scan):
    return locate_nearest_face(scan, DEFAULT_MODEL)


def build_gallery(templates):
    gallery = Gallery(templates.__getitem__)
    for subject_id, template in enumerate(templates):
        gallery.upsert_subject(subject_id, BASELINE_RECOGNIZER.build_index_features(template))
    return gallery


@cache
def simulate_reference_scan():
    rng = np.random.default_rng(1)
    person = draw_person(load_heads(None), rng)
    return capture(person, Shot(distance=1300), SENSORS["vivid"], rng).scan


def build_face_mesh():
    """Return the reference scan as a 3D model: y up, centered on the origin."""
    reference = simulate_reference_scan()
    points, valid = reference.points.reshape(-1, 3), reference.valid.ravel()
    faces = triangulate_grid(*reference.valid.shape)
    faces = faces[valid[faces].all(axis=1) & (np.ptp(points[faces, 2], axis=1) < 12)]
    mesh = trimesh.Trimesh((points - np.median(points[valid], axis=0)) * [1, -1, -1], faces)
    mesh.remove_unreferenced_vertices()
    return mesh


def assert_same_face(scan):
    """Check that `scan` has the shape coefficients of the reference face."""
    actual = locate_face(scan).shape_coefficients
    expected = locate_face(simulate_reference_scan()).shape_coefficients
    assert np.linalg.norm((actual - expected)[:10]) < 1.5
