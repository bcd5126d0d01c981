"""Noise-free cylindrical maps and templates computed directly from meshes, for large galleries."""

from dataclasses import replace

import numpy as np

from rangegate.drivers.rendering.rasterizer import interpolate_vertex_attributes, rasterize
from rangegate.lab.simulator import HeadModel, Person
from rangegate.lab.simulator.head_model import HeadPart
from rangegate.matcher.arrays import FloatArray, IndexArray
from rangegate.matcher.geometry.cylindrical_map import (
    AXIS_Z_MM,
    MAP_COLUMNS,
    MAP_ROWS,
    MAP_TOP_MM,
    compute_block_means,
    points_to_cylindrical,
)
from rangegate.matcher.model import MorphableModel
from rangegate.matcher.templates.template import Template

# Typical values for five views from a Vivid scanner.
_PRECISION, _COLOR_WEIGHT, _NOISE_MM, _VIEW_COUNT = 75.0, 15.0, 0.45, 5
_MARGIN_MM = 15


def render_cylindrical_map(
    vertices: FloatArray, triangles: IndexArray, *layers: FloatArray
) -> tuple[FloatArray, ...]:
    """Rasterize a mesh with 3 x n `vertices` in the face frame to a radius map.

    Return that map, followed by a map for each n x channels array in `layers`.
    """
    rows, columns, radii = points_to_cylindrical(vertices)
    # Triangles behind or near the axis would stretch across the whole map.
    front_mask = (vertices[2] < AXIS_Z_MM + 10) & (radii > 15)
    front_triangles = triangles[
        front_mask[triangles[:, 0]] & front_mask[triangles[:, 1]] & front_mask[triangles[:, 2]]
    ]
    coordinates = np.column_stack([columns, rows]) - np.float32(0.5)
    z_buffer, triangle_indices, barycentrics = rasterize(
        coordinates, -radii, front_triangles, MAP_ROWS, MAP_COLUMNS
    )
    return -z_buffer, *(
        interpolate_vertex_attributes(layer, front_triangles, triangle_indices, barycentrics)
        for layer in layers
    )


def crop_head_model_to_face(head_model: HeadModel) -> HeadModel:
    """Return only the face of `head_model`: faster to sample, but too incomplete to scan."""
    _, y, z = head_model.mean.T
    face_mask = (z < AXIS_Z_MM + _MARGIN_MM) & (
        np.abs(y - MAP_TOP_MM - MAP_ROWS / 2) < MAP_ROWS / 2 + _MARGIN_MM
    )
    face_mask &= np.isin(head_model.part_labels, (HeadPart.SKIN, HeadPart.EYE))
    retained, remapped = np.unique(
        head_model.triangles[face_mask[head_model.triangles].all(1)], return_inverse=True
    )
    return replace(
        head_model,
        mean=head_model.mean[retained],
        triangles=remapped.reshape(-1, 3).astype(np.int32),
        identity=np.ascontiguousarray(head_model.identity[:, retained]),
        part_labels=head_model.part_labels[retained],
        normals=head_model.normals[retained],
        anchor_indices=np.searchsorted(retained, head_model.anchor_indices).astype(np.int32),
        mouth_corner_index=int(np.searchsorted(retained, head_model.mouth_corner_index)),
    )


def build_template_from_shape(person: Person, shape_model: MorphableModel) -> Template:
    """Build a template of the hairless, frontally lit face of `person`, centered on the nose."""
    head_model = person.head_model
    vertices = np.ascontiguousarray(
        (person.vertices - person.vertices[head_model.anchor_indices[0]]).T
    )
    shaded_colors = person.appearance.vertex_attributes[:, :3] * (
        160 + 70 * np.maximum(-head_model.normals[:, 2:], 0)
    )
    radius_map, color = render_cylindrical_map(vertices, head_model.triangles, shaded_colors)
    radius_map *= shape_model.mean_radius_map > 0
    block_coverage = compute_block_means(np.sign(radius_map))
    return Template(
        radius_map=radius_map,
        block_precision=_PRECISION * block_coverage,
        color=np.clip(color, 0, 255).astype(np.uint8),
        color_weight=_COLOR_WEIGHT * block_coverage,
        landmarks=vertices[:, head_model.anchor_indices],
        view_count=_VIEW_COUNT,
        noise_mm=_NOISE_MM,
        effective_noise_mm=_NOISE_MM,
    )
