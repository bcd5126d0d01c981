"""Compiles every kernel and loads the networks before the first probe."""

import numpy as np

from rangegate.matcher.color_camera import ColorFrame
from rangegate.matcher.detection.face_crop import FACE_CROP_SIZE
from rangegate.matcher.geometry.cylindrical_map import radius_map_to_points
from rangegate.matcher.model import Model
from rangegate.matcher.parameters import PARAMETERS
from rangegate.matcher.recognizer import Recognizer
from rangegate.matcher.scan import Intrinsics, Scan
from rangegate.matcher.scoring.thresholds import Budget
from rangegate.matcher.search.gallery import Gallery
from rangegate.matcher.templates.builder import assemble_template
from rangegate.matcher.templates.template import Template

_IMAGE_SIZE, _FOCAL_LENGTH, _DISTANCE_MM = 120, 500.0, 1000.0


def warm_up_recognizer(recognizer: Recognizer) -> None:
    """Run the mean face through every stage of `recognizer`.

    The gallery holds identical templates, so that no stage accepts.
    """
    # First, so that the memory peak of building the network is not on top of the kernels'.
    if recognizer.embedding_model:
        recognizer.embedding_model(np.zeros((FACE_CROP_SIZE, FACE_CROP_SIZE, 3), np.uint8))
    model = recognizer.model
    scan = render_mean_face_scan(model).rotate_clockwise(0)  # compiles Scan.from_points too
    color_frame = ColorFrame(np.zeros((1, 1, 3), np.uint8), np.ones(9), np.eye(3, 4))
    color_frame.register_to_grid(scan.points)
    color_frame.project_points(np.ones((3, 1), np.float32))
    faces = recognizer.locate_faces(scan)
    if not faces:
        raise ValueError(f"the model in {model.directory} cannot find its own mean face")
    template = Template.from_bytes(assemble_template(faces, None, model).to_bytes())
    gallery = Gallery(lambda _: template)
    index_features = recognizer.build_index_features(template)
    for subject_id in range(PARAMETERS.min_cohort_size):
        gallery.upsert_subject(subject_id, index_features)
    recognizer.match_face(faces[0], gallery, Budget(thorough=True))
    if recognizer.image_detector:
        recognizer.image_detector.detect_faces(np.zeros((32, 32, 3), np.uint8))


def render_mean_face_scan(model: Model) -> Scan:
    x, y, z = radius_map_to_points(model.shape_model.extended_mean)
    z = z + _DISTANCE_MM
    rows, columns = np.rint(np.stack([y, x]) / z * _FOCAL_LENGTH + _IMAGE_SIZE / 2).astype(int)
    depth_sums, point_counts = np.zeros((2, _IMAGE_SIZE, _IMAGE_SIZE))
    np.add.at(depth_sums, (rows, columns), z)
    np.add.at(point_counts, (rows, columns), 1)
    # A blank image would skip the stages that compare images.
    stripes = np.indices((_IMAGE_SIZE, _IMAGE_SIZE)).sum(0) // 8 % 2
    infrared = (100 + 50 * stripes).astype(np.uint8)
    camera = Intrinsics(_FOCAL_LENGTH, _FOCAL_LENGTH, _IMAGE_SIZE / 2, _IMAGE_SIZE / 2)
    return Scan.from_depth(
        depth_sums / np.maximum(point_counts, 1), camera, np.dstack([infrared] * 3), infrared
    )
