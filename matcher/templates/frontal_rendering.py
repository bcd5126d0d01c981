"""Renders a face crop from the textured surface of a template that stores none."""

import numpy as np
from scipy import ndimage

from rangegate.matcher.arrays import ComplexPoints, FloatArray, PixelArray
from rangegate.matcher.detection.face_crop import (
    FACE_CROP_SIZE,
    REFERENCE_LANDMARKS,
    compute_alignment_landmarks,
    fit_similarity_transform,
)
from rangegate.matcher.geometry.cylindrical_map import (
    CELL_TO_BLOCK,
    MAP_COLUMNS,
    MAP_ROWS,
    radius_map_to_points,
)
from rangegate.matcher.templates.template import Template

_DEPTH_TOLERANCE_MM = 8  # a point further behind its neighbors is occluded


def render_frontal_crop(template: Template) -> PixelArray | None:
    """Render the textured surface of `template` frontally, in place of a stored face crop."""
    if template.color is None:
        return None
    has_color = (template.color_weight > 0)[CELL_TO_BLOCK].reshape(MAP_ROWS, MAP_COLUMNS)
    has_color = ndimage.grey_closing(has_color, 9) & (template.radius_map > 0)
    # Fill areas without color from the mirrored side of the face.
    colors = np.where(has_color[..., None], template.color, template.color[:, ::-1]).reshape(-1, 3)
    render_mask = (has_color | has_color[:, ::-1]).ravel()
    radius_map = np.where(has_color, template.radius_map, template.radius_map[:, ::-1])
    x, y, z = radius_map_to_points(radius_map)[:, render_mask]
    landmark_x, landmark_y, _ = compute_alignment_landmarks(template.landmarks)
    transform = fit_similarity_transform(landmark_x + 1j * landmark_y, REFERENCE_LANDMARKS)
    return _splat_points(transform.apply(x + 1j * y), z, colors[render_mask])


def _splat_points(positions: ComplexPoints, depth: FloatArray, colors: PixelArray) -> PixelArray:
    """Render `colors` at the crop `positions`, with a z-buffer test on `depth`."""
    row, column = np.clip(np.rint([positions.imag, positions.real]), 0, FACE_CROP_SIZE - 1).astype(
        int
    )
    z_buffer = np.full((FACE_CROP_SIZE, FACE_CROP_SIZE), np.inf)
    np.minimum.at(z_buffer, (row, column), depth)
    visible = depth < ndimage.minimum_filter(z_buffer, 2)[row, column] + _DEPTH_TOLERANCE_MM
    pixel_indices, colors = (row * FACE_CROP_SIZE + column)[visible], colors[visible]
    layers = [
        np.bincount(pixel_indices, channel, FACE_CROP_SIZE**2)
        for channel in (*colors.T, np.ones(len(pixel_indices)))
    ]
    *sums, weight = ndimage.gaussian_filter(
        np.reshape(layers, (4, FACE_CROP_SIZE, FACE_CROP_SIZE)), (0, 0.5, 0.5)
    )
    # The constant fades the face's boundary to black.
    image = np.divide(sums, weight + 0.02)
    return np.ascontiguousarray(np.moveaxis(image, 0, -1).clip(0, 255), np.uint8)
