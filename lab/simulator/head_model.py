"""A 3D morphable head model: a mean mesh with linear identity modes and blend shapes.

The head frame is in mm, with x to the subject's left, y down and z backward from the nose tip of
the mean mesh. It has the axes of a frontal scan.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from rangegate.drivers.rendering.rasterizer import compute_vertex_normals
from rangegate.lab.simulator.procedural_noise import smoothstep
from rangegate.matcher.arrays import FloatArray, IndexArray

# Both source models have x to the subject's left, y up and z out of the face.
TO_HEAD_AXES = np.array([1, -1, -1], np.float32)

_SYMMETRIC_ACTIONS = (
    "browDown",
    "browOuterUp",
    "cheekSquint",
    "cheekRaiser",
    "noseSneer",
    "eyeBlink",
    "eyeSquint",
    "eyeWide",
    "eyeLookUp",
    "eyeLookDown",
    "mouthSmile",
    "mouthFrown",
    "mouthDimple",
    "mouthStretch",
    "mouthPress",
    "mouthUpperUp",
    "mouthLowerDown",
)
# Each action is the sum of these ARKit-style blend shapes.
ACTION_BLEND_SHAPES: dict[str, tuple[str, ...]] = {
    **{name: (f"{name}_L", f"{name}_R") for name in _SYMMETRIC_ACTIONS},
    **{name: (name,) for name in ("jawOpen", "mouthPucker", "mouthFunnel", "mouthShrugLower")},
    "browInnerUp": ("browInnerUp_L", "browInnerUp_R"),
    "cheekPuff": ("cheekPuff_L", "cheekPuff_R"),
    "eyeLookLeft": ("eyeLookOut_L", "eyeLookIn_R"),
    "eyeLookRight": ("eyeLookIn_L", "eyeLookOut_R"),
}

COLLAR_VERTEX_COUNT = 40
_COLLAR_LEVEL_MM = 116.0


class HeadPart(IntEnum):
    """The anatomical label of a vertex."""

    SKIN = 0
    MOUTH = 1
    TEETH = 2
    EYE = 3


@dataclass(frozen=True, eq=False, repr=False)
class HeadModel:
    """A head is `mean` plus weighted `identity` modes and `blend_shapes`.

    Identity coefficients are standard normal, and blend shape weights range from 0 to 1.
    """

    mean: FloatArray
    triangles: IndexArray
    identity: FloatArray
    blend_shapes: Mapping[str, FloatArray]
    part_labels: IndexArray
    anchor_indices: IndexArray
    """Vertex indices, in the order of the matcher's `ANCHOR_NAMES`."""
    mouth_corner_index: int
    normals: FloatArray
    torso_weights: FloatArray
    """Skinning weight of each vertex: 0 follows the skull and 1 the torso."""
    soft_tissue_weights: FloatArray
    """Each vertex's variation between sessions, relative to the cheeks."""
    collar_indices: IndexArray
    """A ring of vertices around the base of the neck, from the back via the subject's right."""


def compute_neck_level(points: FloatArray) -> FloatArray:
    """Return the position of `points` down the neck in mm, in planes sloped like a collar."""
    return np.asarray(points[:, 1] + 0.45 * (points[:, 2] - 140), np.float32)


def build_head_model(
    mean: FloatArray,
    triangles: IndexArray,
    identity: FloatArray,
    blend_shapes: Mapping[str, FloatArray],
    part_labels: IndexArray,
    landmarks: IndexArray,
) -> HeadModel:
    """Center a model given in head axes, and remove what clothes or eyelids always occlude.

    `landmarks` holds the vertex indices of the five anchors, then of the left mouth corner.
    """
    mean = mean - mean[landmarks[0]]
    visible_mask = compute_neck_level(mean) < _COLLAR_LEVEL_MM + 6
    visible_mask &= (part_labels != HeadPart.TEETH) | (mean[:, 2] < 52)
    visible_mask &= (part_labels != HeadPart.EYE) | (mean[:, 2] < mean[landmarks[1], 2] + 12)
    retained, remapped = np.unique(
        triangles[visible_mask[triangles].all(axis=1)], return_inverse=True
    )
    triangles = remapped.reshape(-1, 3).astype(np.int32)
    landmarks = np.searchsorted(retained, landmarks).astype(np.int32)
    mean, part_labels = mean[retained], part_labels[retained]
    return HeadModel(
        mean=mean,
        triangles=triangles,
        identity=np.ascontiguousarray(identity[:, retained], np.float32),
        blend_shapes={
            name: np.ascontiguousarray(shape[retained]) for name, shape in blend_shapes.items()
        },
        part_labels=part_labels,
        anchor_indices=landmarks[:5],
        mouth_corner_index=int(landmarks[5]),
        normals=compute_vertex_normals(mean, triangles),
        torso_weights=smoothstep(compute_neck_level(mean), 52, _COLLAR_LEVEL_MM),
        soft_tissue_weights=_compute_soft_tissue_weights(mean, mean[landmarks[3:5]].mean(axis=0)),
        collar_indices=_find_collar_vertices(mean),
    )


def _compute_soft_tissue_weights(mean: FloatArray, eye_center: FloatArray) -> FloatArray:
    abs_x, y = np.abs(mean[:, 0]), mean[:, 1]
    cheeks = smoothstep(abs_x, 15, 35) * smoothstep(y, -25, 0)
    lids = smoothstep(np.hypot(abs_x - eye_center[0], y - eye_center[1]), 22, 10)
    return np.asarray(
        0.75 + 0.25 * np.maximum.reduce([cheeks, smoothstep(y, 10, 30), lids]), np.float32
    )


def _find_collar_vertices(mean: FloatArray) -> IndexArray:
    level_error = np.abs(compute_neck_level(mean) - _COLLAR_LEVEL_MM)
    band_z = mean[level_error < 5, 2]
    azimuth = np.arctan2(mean[:, 0], (band_z.min() + band_z.max()) / 2 - mean[:, 2])
    target_azimuths = np.linspace(-np.pi, np.pi, COLLAR_VERTEX_COUNT, endpoint=False)
    azimuth_error = np.arccos(np.cos(azimuth - target_azimuths[:, None]))
    return np.asarray(np.hypot(60 * azimuth_error, level_error).argmin(axis=1), np.int32)
