"""Renders a probe, and templates in the probe's pose, on one grid of texels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rangegate.matcher.arrays import FloatArray, IndexArray, PixelArray
from rangegate.matcher.detection.face import Face
from rangegate.matcher.geometry.cylindrical_map import (
    CELL_COUNT,
    CELL_TO_BLOCK,
    MAP_COLUMNS,
    MAP_ROWS,
    get_cell_index,
    project_to_cylinder,
)
from rangegate.matcher.geometry.transforms import transform_points
from rangegate.matcher.jit import jit_kernel
from rangegate.matcher.templates.alignment import Alignment
from rangegate.matcher.templates.template import Template

TEXEL_SIZE = 3
TEXTURE_SHAPE = (MAP_ROWS // TEXEL_SIZE, MAP_COLUMNS // TEXEL_SIZE)

_float32 = np.float32
_TEXEL_COUNT = TEXTURE_SHAPE[0] * TEXTURE_SHAPE[1]
_LIGHT_DIRECTIONS = np.array(
    [(-0.7, 0, -0.7), (0.7, 0, -0.7), (0, -0.7, -0.7), (0, 0.7, -0.7)], np.float32
)


class FaceTexture(NamedTuple):
    """Images in channel-first layout."""

    color: FloatArray  # RGB
    visible_mask: FloatArray  # 1 where the colour is known


class ProbeTexture(NamedTuple):
    """The probe's texture, and the surface point under each visible texel."""

    texture: FaceTexture
    points: FloatArray
    view_direction: FloatArray


def unwrap_probe_texture(face: Face, colors: PixelArray) -> ProbeTexture:
    sums = _accumulate_texels(face.points, colors)
    visible_mask = sums[6] > 0
    means = sums[:6] / np.maximum(sums[6], 1)
    texture = FaceTexture(
        means[:3].reshape(3, *TEXTURE_SHAPE), visible_mask.reshape(TEXTURE_SHAPE) * np.float32(1)
    )
    return ProbeTexture(texture, means[3:].compress(visible_mask, 1), face.view_direction)


def synthesize_views(
    probe: ProbeTexture, aligned_templates: Sequence[tuple[Template, Alignment]]
) -> tuple[FaceTexture, FloatArray]:
    """Return each template's texture as seen by `probe`, and its shading under four lights."""
    texel_indices = np.flatnonzero(probe.texture.visible_mask).astype(np.int32)
    layers = np.zeros((len(aligned_templates), 8, _TEXEL_COUNT), np.float32)
    layers[:, 4:] = 1
    for layer, (template, alignment) in zip(layers, aligned_templates, strict=True):
        if template.color is not None:
            colors, color_weights = template.color.reshape(-1, 3), template.color_weight
            points = transform_points(alignment.pose, probe.points)
            _render_view(
                points,
                texel_indices,
                probe.view_direction,
                colors,
                color_weights,
                template.tangent_planes,
                layer,
            )
    images = layers.reshape(-1, 8, *TEXTURE_SHAPE)
    return FaceTexture(images[:, :3], images[:, 3]), images[:, 4:]


@jit_kernel
def _accumulate_texels(points: FloatArray, colors: PixelArray) -> FloatArray:
    """Return each texel's sums of RGB (rows 0-2) and XYZ (3-5), and its point count (6)."""
    sums = np.zeros((7, _TEXEL_COUNT), np.float32)
    for n in range(len(colors)):
        row, column, _ = project_to_cylinder(points[0, n], points[1, n], points[2, n])
        # Cameras write pure black where they could not map colour onto depth.
        if (
            get_cell_index(row, column) < CELL_COUNT
            and max(colors[n, 0], colors[n, 1], colors[n, 2]) > 0
        ):
            texel = int(row) // TEXEL_SIZE * TEXTURE_SHAPE[1] + int(column) // TEXEL_SIZE
            for k in range(3):
                sums[k, texel] += colors[n, k]
                sums[3 + k, texel] += points[k, n]
            sums[6, texel] += 1
    return sums


@jit_kernel
def _render_view(
    points: FloatArray,
    texel_indices: IndexArray,
    view_direction: FloatArray,
    colors: PixelArray,
    color_weights: FloatArray,
    tangent_planes: FloatArray,
    layer: FloatArray,
) -> None:
    """Write RGB (rows 0-2), visibility (3) and four Phong shadings (4-7) to `layer`."""
    point_count = len(texel_indices)
    cells, normals = np.empty(point_count, np.int32), np.empty((3, point_count), np.float32)
    for n in range(point_count):
        row, column, _ = project_to_cylinder(points[0, n], points[1, n], points[2, n])
        cells[n] = get_cell_index(row, column)
    for n in range(point_count):
        cell = cells[n]
        for k in range(3):
            normals[k, n] = tangent_planes[cell, k]
        # Where the template has no colour, use the mirrored cell.
        if cell < CELL_COUNT and color_weights[CELL_TO_BLOCK[cell]] == 0:
            cell += MAP_COLUMNS - 1 - 2 * (cell % MAP_COLUMNS)
        if cell < CELL_COUNT and color_weights[CELL_TO_BLOCK[cell]] > 0:
            layer[3, texel_indices[n]] = 1
            for k in range(3):
                layer[k, texel_indices[n]] = colors[cell, k]
    shading = np.empty(point_count, np.float32)
    u, v, w = view_direction[0], view_direction[1], view_direction[2]
    for k in range(len(_LIGHT_DIRECTIONS)):
        a, b, c = _LIGHT_DIRECTIONS[k, 0], _LIGHT_DIRECTIONS[k, 1], _LIGHT_DIRECTIONS[k, 2]
        light_dot_view = a * u + b * v + c * w
        for n in range(point_count):
            x, y, z = normals[0, n], normals[1, n], normals[2, n]
            diffuse, normal_dot_view = x * a + y * b + z * c, x * u + y * v + z * w
            specular = max(_float32(2) * diffuse * normal_dot_view - light_dot_view, _float32(0))
            specular *= specular
            shading[n] = (
                _float32(0.6)
                + _float32(0.55) * max(diffuse, _float32(0))
                + _float32(0.15) * specular * specular
            )
        for n in range(point_count):
            layer[4 + k, np.uint32(texel_indices[n])] = shading[n]
