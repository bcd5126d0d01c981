"""He, Tang, Fang and Zhang, "Weightiness Image Partition in 3D Face Recognition".

A face is a set of three-dimensional feature vectors, one per region. The distance functions
broadcast over the leading axes of their arguments.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from rangegate.lab.baselines.nearest_neighbor import align_to_gallery, classify_nearest_neighbor
from rangegate.matcher.arrays import BoolArray, DoubleArray, FloatArray
from rangegate.matcher.detection.face import Face
from rangegate.matcher.geometry.block_statistics import REGION_COUNT, assign_regions
from rangegate.matcher.geometry.cylindrical_map import radius_map_to_points
from rangegate.matcher.geometry.transforms import transform_points
from rangegate.matcher.recognizer import Recognizer
from rangegate.matcher.search.gallery import Gallery
from rangegate.matcher.templates.alignment import ControlPoints
from rangegate.matcher.templates.template import Template
from rangegate.reporting.evaluation.methods import MethodResult

_PIXEL_MM = 4.0
_GRID_X_MM, _GRID_Y_MM = np.arange(-70, 71, _PIXEL_MM), np.arange(-82, 71, _PIXEL_MM)
_PIXEL_TO_REGION = assign_regions(np.stack(np.meshgrid(_GRID_X_MM, _GRID_Y_MM)))
_MIN_PIXELS = 20
_MIN_REGIONS = 3
_REGION_POSITIONS = np.stack(np.divmod(np.arange(REGION_COUNT), 5), 1)
_REGION_ADJACENCY = np.abs(_REGION_POSITIONS[:, None] - _REGION_POSITIONS).sum(2) <= 1


def match_he(
    faces: Sequence[Face], gallery: Gallery, recognizer: Recognizer
) -> dict[str, MethodResult]:
    """Match the one face in `faces` against `gallery` with each of the paper's four distances."""
    [face] = faces
    alignments = align_to_gallery(face, ControlPoints(face).global_points, gallery)
    probe_images = np.array(
        [
            _render_depth_image(transform_points(alignment.pose, face.points))
            for alignment in alignments
        ]
    )
    reference_images = np.array(
        [
            _render_template_depth(gallery.get_template(subject_id))
            for subject_id in range(len(gallery))
        ]
    )
    overlap_mask = np.isfinite(probe_images + reference_images)
    pixel_counts = [
        np.median(overlap_mask[:, region == _PIXEL_TO_REGION].sum(1))
        for region in range(REGION_COUNT)
    ]
    visible_regions = np.flatnonzero(np.array(pixel_counts) >= _MIN_PIXELS)
    if len(visible_regions) < _MIN_REGIONS:
        visible_regions = np.argsort(pixel_counts)[-_MIN_REGIONS:]
    probe, reference = (
        np.stack(
            [
                compute_region_features(*_crop_region(region, images, overlap_mask))
                for region in visible_regions.tolist()
            ],
            1,
        )
        for images in (probe_images, reference_images)
    )
    adjacency = _REGION_ADJACENCY[np.ix_(visible_regions, visible_regions)]
    terms = compute_structural_terms(probe, reference, adjacency)
    # Equation 8 drops terms above tau, so a total mismatch would score zero. Cap them instead.
    capped_terms = np.minimum(terms / max(float(np.median(terms)), 1e-12), 1)
    distances = {
        "hd": compute_hausdorff_distance(probe, reference),
        "m2hd": compute_modified_hausdorff_distance(probe, reference, adjacency),
        "shd": capped_terms.mean(1),
        "wphd": np.average(
            capped_terms, 1, 1 / recognizer.model.residual_model.region_variance[visible_regions]
        ),
    }
    return {
        name: classify_nearest_neighbor(values, "regions") for name, values in distances.items()
    }


def compute_region_features(depth: DoubleArray, valid: BoolArray) -> DoubleArray:
    """Return the largest PCA eigenvalue of the rows, the mean and the variance of each `depth`.

    Square roots put all three in mm, so that none dominates a distance.
    """
    count = np.maximum(valid.sum((1, 2)), 1)
    mean = np.where(valid, depth, 0).sum((1, 2)) / count
    centered = np.where(valid, depth - mean[:, None, None], 0)
    max_eigenvalue = np.linalg.eigvalsh(centered.mT @ centered)[:, -1].clip(0) / count
    return np.stack([np.sqrt(max_eigenvalue), mean, np.sqrt((centered**2).sum((1, 2)) / count)], 1)


def compute_hausdorff_distance(probe: DoubleArray, reference: DoubleArray) -> DoubleArray:
    """Return the Hausdorff distance between `probe` and `reference` (equations 6 and 7)."""
    distances = _compute_pairwise_distances(probe, reference)
    return np.asarray(np.maximum(distances.min(-1).max(-1), distances.min(-2).max(-1)))


def compute_modified_hausdorff_distance(
    probe: DoubleArray, reference: DoubleArray, adjacency: BoolArray
) -> DoubleArray:
    """Return M2HD: the mean instead of the maximum, over the region pairs in `adjacency`."""
    distances = np.where(adjacency, _compute_pairwise_distances(probe, reference), np.inf)
    return np.asarray(np.maximum(distances.min(-1).mean(-1), distances.min(-2).mean(-1)))


def compute_structural_terms(
    probe: DoubleArray, reference: DoubleArray, adjacency: BoolArray
) -> DoubleArray:
    """Return each region's term of equation 8, before the threshold tau."""
    probe_modes, reference_modes = _compute_modal_matrix(probe), _compute_modal_matrix(reference)
    # An eigenvector's sign is arbitrary, so align it with that of its counterpart.
    reference_modes = reference_modes * np.where(
        (probe_modes * reference_modes).sum(-2, keepdims=True) < 0, -1, 1
    )
    confidence = _compute_pairwise_distances(probe_modes, reference_modes) ** 2  # equation 4
    return np.asarray(
        np.where(adjacency, confidence * _compute_pairwise_distances(probe, reference), np.inf).min(
            -1
        )
    )


def _compute_modal_matrix(points: DoubleArray) -> DoubleArray:
    """Return a row for each of `points`, with modes scaled by eigenvalue (equations 5 and 3)."""
    distances, count = _compute_pairwise_distances(points, points), points.shape[-2]
    sigma = distances.sum((-2, -1), keepdims=True) / (count * (count - 1))
    eigenvalues, eigenvectors = np.linalg.eigh(1 / (1 + distances / np.maximum(sigma, 1e-9)))
    return np.asarray(eigenvectors * eigenvalues[..., None, :], np.float64)


def _compute_pairwise_distances(first: DoubleArray, second: DoubleArray) -> DoubleArray:
    return np.asarray(np.linalg.norm(first[..., :, None, :] - second[..., None, :, :], axis=-1))


def _crop_region(
    region: int, images: DoubleArray, valid: BoolArray
) -> tuple[DoubleArray, BoolArray]:
    rows, columns = np.nonzero(np.equal(_PIXEL_TO_REGION, region))
    box = np.s_[:, rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    return images[box], valid[box]


def _render_depth_image(points: FloatArray) -> DoubleArray:
    """Return the mean depth of `points` in each pixel of a frontal view; NaN in empty pixels."""
    column = np.rint((points[0] - _GRID_X_MM[0]) / _PIXEL_MM).astype(int)
    row = np.rint((points[1] - _GRID_Y_MM[0]) / _PIXEL_MM).astype(int)
    inside = (column >= 0) & (column < len(_GRID_X_MM)) & (row >= 0) & (row < len(_GRID_Y_MM))
    pixel, size = (row * len(_GRID_X_MM) + column)[inside], _PIXEL_TO_REGION.size
    total, count = np.bincount(pixel, points[2][inside], size), np.bincount(pixel, None, size)
    return np.where(count, total / np.maximum(count, 1), np.nan).reshape(_PIXEL_TO_REGION.shape)


@lru_cache(256)
def _render_template_depth(template: Template) -> DoubleArray:
    return _render_depth_image(
        radius_map_to_points(template.radius_map)[:, template.radius_map.ravel() > 0]
    )
