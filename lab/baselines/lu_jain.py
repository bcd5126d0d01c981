"""Lu and Jain, "Integrating Range and Texture Information for 3D Face Recognition"."""

from collections.abc import Sequence

import numpy as np

from rangegate.lab.baselines.nearest_neighbor import align_to_gallery, classify_nearest_neighbor
from rangegate.matcher.arrays import DoubleArray, FloatArray
from rangegate.matcher.detection.face import Face
from rangegate.matcher.recognizer import Recognizer
from rangegate.matcher.scoring.score_table import ScoreTable
from rangegate.matcher.search.gallery import Gallery
from rangegate.matcher.templates.alignment import ControlPoints
from rangegate.reporting.evaluation.methods import MethodResult

# The fusion weights of figure 15. The `fused` method uses a weight of 1.
FUSION_WEIGHT_SWEEP = {f"alpha-{alpha:g}": alpha for alpha in (0.25, 0.5, 2.0, 4.0, 8.0, 16.0)}

_CANDIDATE_COUNT = 30
_DELTA_MM = 1.0
_MIN_OVERLAP = 0.5


def match_lu_jain(
    faces: Sequence[Face], gallery: Gallery, recognizer: Recognizer
) -> dict[str, MethodResult]:
    """Match the one face in `faces` against `gallery` with each variant in the paper."""
    [face] = faces
    control_points = ControlPoints(face)
    global_distances, local_distances = (
        _compute_surface_distances(face, points, gallery)
        for points in (control_points.global_points, control_points.local_points)
    )
    lda_distances = _compute_lda_distances(
        recognizer.create_score_table(face, gallery),
        np.argsort(local_distances)[:_CANDIDATE_COUNT].tolist(),
    )
    global_result = classify_nearest_neighbor(global_distances, "global", _DELTA_MM)
    results = {
        "icp": classify_nearest_neighbor(local_distances, "local", _DELTA_MM),
        # The surface distance only ranks the subjects outside LDA's candidate list.
        "lda": classify_nearest_neighbor(
            np.where(lda_distances < 1, lda_distances, 1 + local_distances), "appearance"
        ),
        "fused": classify_nearest_neighbor(local_distances + lda_distances, "appearance"),
    }
    return {
        **results,
        "icp-global": global_result,
        **{
            f"{name}-hierarchy": results[name]
            if global_result.accepted_index is None
            else global_result
            for name in results
        },
        **{
            name: classify_nearest_neighbor(local_distances + alpha * lda_distances, "appearance")
            for name, alpha in FUSION_WEIGHT_SWEEP.items()
        },
    }


def compute_subspace_cosines(gram_matrix: FloatArray) -> DoubleArray:
    """Return the cosine of the probe with each class mean, within the span of the class means.

    The probe is row 0 of `gram_matrix`. After within-class whitening, that span is the LDA
    subspace.
    """
    probe_products = gram_matrix[0, 1:].astype(np.float64)
    class_products = gram_matrix[1:, 1:].astype(np.float64)
    squared_norm = (
        probe_products @ np.linalg.pinv(class_products, 1e-5, hermitian=True) @ probe_products
    )
    return np.asarray(
        probe_products / np.sqrt(np.maximum(squared_norm * class_products.diagonal(), 1e-18))
    )


def _compute_surface_distances(
    face: Face, control_points: FloatArray, gallery: Gallery
) -> DoubleArray:
    """Return the ICP distance (equation 1) from `face` to each template of `gallery`."""
    alignments = align_to_gallery(face, control_points, gallery)
    return np.array(
        [
            alignment.rms_mm if alignment.coverage >= _MIN_OVERLAP else np.inf
            for alignment in alignments
        ]
    )


def _compute_lda_distances(scores: ScoreTable, candidates: list[int]) -> DoubleArray:
    """Return MD_LDA (equation 2) for `candidates`, and 1 for subjects that are not compared."""
    gallery = scores.gallery
    distances = np.ones(len(gallery))
    subject_ids = [
        subject_id
        for subject_id in candidates
        if gallery.get_template(subject_id).color is not None
    ]
    products = scores.compute_appearance_products(subject_ids) if len(subject_ids) > 1 else None
    if products is not None:
        distances[subject_ids] = (1 - compute_subspace_cosines(products.detail)) / 2
    return distances
