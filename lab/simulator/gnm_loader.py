"""Converts Google's GNM head model to a `HeadModel`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from scipy.interpolate import RBFInterpolator
from scipy.spatial import KDTree

from rangegate.lab.simulator.head_model import TO_HEAD_AXES, HeadModel, HeadPart, build_head_model
from rangegate.matcher.arrays import FloatArray, IndexArray

GNM_LANDMARK_FILENAME = "head_sparse_68.txt"

_HEAD_MODE_COUNT = 170  # the other identity modes shape the eyeballs and teeth
# The five anchors and the left mouth corner, in the 68-landmark scheme.
_LANDMARK_NUMBERS = [30, 36, 39, 42, 45, 54]
_PARTS_BY_GROUP = {
    "mouth_sock": HeadPart.MOUTH,
    "tongue": HeadPart.MOUTH,
    "gums": HeadPart.MOUTH,
    "teeth": HeadPart.TEETH,
    "eyes": HeadPart.EYE,
}
_FIT_VERTEX_STRIDE = 3
# The ridge penalty on each expression coefficient, in square mm.
_EXPRESSION_PENALTY = 30.0


def build_gnm_model(
    archive: Mapping[str, Any], landmark_path: Path, expression_source: HeadModel
) -> HeadModel:
    """Build the model from GNM's `archive`, with the named actions of `expression_source`."""
    to_head_frame = 1000 * TO_HEAD_AXES
    mean = archive["template_vertex_positions"] * to_head_frame
    # Each row has three pairs of vertex index and barycentric weight.
    rows = np.loadtxt(landmark_path)[_LANDMARK_NUMBERS]
    landmarks = rows[np.arange(len(rows)), 2 * rows[:, 1::2].argmax(axis=1)].astype(np.int32)
    groups = dict(zip(archive["vertex_group_names"], archive["vertex_groups"] > 0.5, strict=True))
    part_labels = np.zeros(len(mean), np.int32)
    for name, part in _PARTS_BY_GROUP.items():
        part_labels[groups[name]] = part
    blend_shapes = _transfer_actions(
        expression_source,
        mean,
        landmarks,
        np.flatnonzero(groups["hockey_mask"])[::_FIT_VERTEX_STRIDE].astype(np.int32),
        archive["expression_basis"] * to_head_frame,
    )
    identity = archive["vertex_identity_basis"][:_HEAD_MODE_COUNT] * to_head_frame
    return build_head_model(
        mean, archive["triangles"], identity, blend_shapes, part_labels, landmarks
    )


def _transfer_actions(
    source: HeadModel,
    mean: FloatArray,
    landmarks: IndexArray,
    face_indices: IndexArray,
    expression_basis: FloatArray,
) -> dict[str, FloatArray]:
    """Express each action of `source` in `expression_basis`, whose modes have no names.

    The least-squares fit covers the vertices `face_indices`, each paired with its nearest vertex of
    `source` once the `landmarks` coincide.
    """
    source_landmarks = source.mean[[*source.anchor_indices, source.mouth_corner_index]]
    # Add the right mouth corner, by symmetry.
    own, other = (
        np.vstack([points, points[-1] * (-1, 1, 1)])
        for points in (mean[landmarks], source_landmarks)
    )
    warp = RBFInterpolator(own, other - own, kernel="linear")
    _, nearest = KDTree(source.mean).query(mean[face_indices] + warp(mean[face_indices]))
    design = expression_basis[:, face_indices].reshape(len(expression_basis), -1)
    targets = np.array([shape[nearest].ravel() for shape in source.blend_shapes.values()])
    normal_matrix = design @ design.T + _EXPRESSION_PENALTY * np.eye(len(design))
    coefficients = np.linalg.solve(normal_matrix, design @ targets.T).T.astype(np.float32)
    return dict(
        zip(source.blend_shapes, np.tensordot(coefficients, expression_basis, 1), strict=True)
    )
