"""Fuse registered views into one surface, and fill its holes."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy import ndimage

from rangegate.matcher.arrays import BoolArray, DoubleArray, FloatArray, PixelArray
from rangegate.matcher.detection.face import Face
from rangegate.matcher.detection.model_fitting import ModelFit, compute_anchors, fit_shape_model
from rangegate.matcher.geometry.cylindrical_map import (
    BLOCK_SIZE,
    CELL_TO_BLOCK,
    MAP_COLUMNS,
    MAP_ROWS,
    compute_block_means,
    points_to_cylindrical,
    radius_map_to_points,
)
from rangegate.matcher.geometry.filters import blur_image, make_gaussian_taps
from rangegate.matcher.geometry.icp import compute_radial_residuals
from rangegate.matcher.geometry.transforms import invert_transform, transform_points
from rangegate.matcher.jit import jit_kernel
from rangegate.matcher.model import MorphableModel
from rangegate.matcher.templates.alignment import (
    ControlPoints,
    estimate_coarse_pose,
    refine_pose_icp,
)
from rangegate.matcher.templates.template import Template

# Coarse to fine: Gaussian sigma in cells, and the prior relief at that scale in mm. The small
# priors of the fine scales outweigh noisy data, which is therefore smoothed more.
_SMOOTHING_SCALES = ((8.0, 8.0), (3.5, 1.5), (2.0, 0.5), (1.2, 0.25))


class SurfaceSamples(NamedTuple):
    """One view's points, in the template's frame."""

    points: FloatArray
    precision: FloatArray
    colors: PixelArray
    color_weight: FloatArray
    view_count: int
    noise_mm: float
    effective_noise_mm: float

    @classmethod
    def from_face(cls, face: Face, pose: DoubleArray, shape_model: MorphableModel) -> Self:
        """Sample `face`, with its points transformed by `pose`."""
        cells, _, slope_weight = compute_radial_residuals(
            face.points, shape_model.tangent_planes, np.eye(4)
        )
        # Depth and color are most accurate at normal incidence.
        incidence = np.maximum(
            shape_model.tangent_planes.take(cells, 0)[:, :3] @ face.view_direction, 0.1
        )
        precision = face.point_precision * slope_weight * np.minimum(incidence / 0.6, 1) ** 2
        colors = face.colors
        if colors is None or not face.has_usable_color():
            colors = np.zeros((len(cells), 3), np.uint8)
        # Cameras write pure black where they could not register color to depth.
        color_weight = incidence**4 * colors.any(1)
        points = transform_points(pose, face.points)
        return cls(
            points=points,
            precision=precision,
            colors=colors,
            color_weight=color_weight,
            view_count=1,
            noise_mm=face.quality.noise_mm,
            effective_noise_mm=face.effective_noise_mm,
        )

    @classmethod
    def from_template(cls, template: Template, step: int = 1) -> Self:
        """Sample the measured cells of `template` at every `step`th row and column."""
        sample_mask = np.zeros((MAP_ROWS, MAP_COLUMNS), bool)
        sample_mask[::step, ::step] = template.radius_map[::step, ::step] > 0
        cells = np.flatnonzero(sample_mask.ravel() & (template.block_precision[CELL_TO_BLOCK] > 0))
        blocks, block_fraction = CELL_TO_BLOCK[cells], (step / BLOCK_SIZE) ** 2
        color = (
            np.zeros((MAP_ROWS, MAP_COLUMNS, 3), np.uint8)
            if template.color is None
            else template.color
        )
        return cls(
            points=radius_map_to_points(template.radius_map).take(cells, 1),
            precision=template.block_precision[blocks] * block_fraction,
            colors=color.reshape(-1, 3)[cells],
            color_weight=template.color_weight[blocks] * block_fraction,
            view_count=template.view_count,
            noise_mm=template.noise_mm,
            effective_noise_mm=template.effective_noise_mm,
        )


def fuse_views(
    views: Sequence[Face], existing: Template | None, shape_model: MorphableModel
) -> Template:
    """Register `views` to each other and to `existing`, and fuse them all into one surface."""
    existing_samples = [] if existing is None else [SurfaceSamples.from_template(existing)]
    frontal_view = min(views, key=lambda face: face.view_direction[2])
    template = existing or _fuse_samples(
        [SurfaceSamples.from_face(frontal_view, np.eye(4), shape_model)], shape_model
    )
    # The first pass registers to the frontal view only, the second to the fused surface.
    for _ in range(min(len(existing_samples) + len(views) - 1, 2)):
        registered_samples = []
        for face in views:
            initial_pose = estimate_coarse_pose(face, template)
            pose = refine_pose_icp(ControlPoints(face).global_points, template, initial_pose).pose
            registered_samples.append(SurfaceSamples.from_face(face, pose, shape_model))
        template = _fuse_samples(existing_samples + registered_samples, shape_model)
    return template


def _fuse_samples(views: Sequence[SurfaceSamples], shape_model: MorphableModel) -> Template:
    coordinates = points_to_cylindrical(np.concatenate([view.points for view in views], axis=1))
    precision = np.concatenate([view.precision for view in views])
    density = _splat_bilinear(coordinates, precision)

    # Only the residual from the mean face is smoothed, so holes fill with a face-like shape.
    radius_map = shape_model.extended_mean.copy()
    for sigma, relief in _SMOOTHING_SCALES:
        weighted_residuals = _splat_bilinear(
            coordinates, precision * (coordinates[2] - _sample_bilinear(radius_map, coordinates))
        )
        prior_precision = 1 / (relief**2 * 4 * np.pi * sigma**2)
        radius_map += _blur_map(weighted_residuals, sigma) / (
            _blur_map(density, sigma) + prior_precision
        )
    radius_map *= _compute_support_mask(density > 0) & (shape_model.mean_radius_map > 0)

    color_weight = np.concatenate([view.color_weight for view in views])
    colors = np.concatenate([view.colors for view in views])
    template = Template(
        radius_map=radius_map,
        block_precision=compute_block_means(density) * BLOCK_SIZE**2,
        color=_blend_colors(coordinates, colors, color_weight) if color_weight.any() else None,
        color_weight=compute_block_means(_splat_bilinear(coordinates, color_weight))
        * BLOCK_SIZE**2,
        landmarks=np.zeros((3, 5), np.float32),
        view_count=sum(view.view_count for view in views),
        noise_mm=min(view.noise_mm for view in views),
        effective_noise_mm=min(view.effective_noise_mm for view in views),
    )
    fit = fit_model_to_template(template, shape_model)
    template.landmarks[:] = transform_points(
        invert_transform(fit.pose), compute_anchors(fit.shape_coefficients, shape_model)
    )
    return template


def fit_model_to_template(template: Template, shape_model: MorphableModel) -> ModelFit:
    return fit_model_to_samples(SurfaceSamples.from_template(template, step=2), shape_model)


def fit_model_to_samples(samples: SurfaceSamples, shape_model: MorphableModel) -> ModelFit:
    return fit_shape_model(samples.points, samples.precision, np.eye(4), shape_model)


def _compute_support_mask(measured_mask: BoolArray) -> BoolArray:
    """Return `measured_mask` after morphological closing and hole filling."""
    closed = ndimage.minimum_filter(ndimage.maximum_filter(measured_mask, 7), 7)
    return np.asarray(ndimage.binary_fill_holes(closed))


def _blend_colors(coordinates: FloatArray, colors: PixelArray, weight: FloatArray) -> PixelArray:
    layers = [
        _splat_bilinear(coordinates, weight * channel) for channel in (*colors.T, np.float32(1))
    ]
    # The low-weight wide blur has an effect only in holes.
    sums = np.stack([_blur_map(layer, 0.8) + 1e-3 * _blur_map(layer, 3.0) for layer in layers])
    color = np.moveaxis(sums[:3] / np.maximum(sums[3], 1e-20), 0, -1)
    color[sums[3] == 0] = np.average(colors, 0, weight)
    return np.ascontiguousarray(np.rint(color), np.uint8)


def _blur_map(cells: FloatArray, sigma: float) -> FloatArray:
    return blur_image(cells, make_gaussian_taps(sigma, int(3 * sigma + 0.5)))


@jit_kernel
def _sample_bilinear(cells: FloatArray, coordinates: FloatArray) -> FloatArray:
    """Interpolate the map `cells` at `coordinates`; zero outside the map."""
    values = np.zeros(coordinates.shape[1], np.float32)
    for n in range(len(values)):
        row, column = coordinates[0, n] - 0.5, coordinates[1, n] - 0.5
        if 0 <= row < MAP_ROWS - 1 and 0 <= column < MAP_COLUMNS - 1:
            i, j = int(row), int(column)
            upper = cells[i, j] + (column - j) * (cells[i, j + 1] - cells[i, j])
            lower = cells[i + 1, j] + (column - j) * (cells[i + 1, j + 1] - cells[i + 1, j])
            values[n] = upper + (row - i) * (lower - upper)
    return values


@jit_kernel
def _splat_bilinear(coordinates: FloatArray, values: FloatArray) -> FloatArray:
    """Accumulate each of `values` into the four cells around its `coordinates`."""
    cells = np.zeros((MAP_ROWS, MAP_COLUMNS), np.float32)
    for n in range(len(values)):
        row, column = coordinates[0, n] - 0.5, coordinates[1, n] - 0.5
        if 0 <= row < MAP_ROWS - 1 and 0 <= column < MAP_COLUMNS - 1:
            i, j = int(row), int(column)
            lower, right_fraction = values[n] * (row - i), column - j
            upper = values[n] - lower
            cells[i, j] += upper * (1 - right_fraction)
            cells[i, j + 1] += upper * right_fraction
            cells[i + 1, j] += lower * (1 - right_fraction)
            cells[i + 1, j + 1] += lower * right_fraction
    return cells
