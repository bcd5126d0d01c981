"""Steps common to both papers: exhaustive alignment and nearest-neighbor classification."""

import numpy as np

from rangegate.matcher.arrays import DoubleArray, FloatArray
from rangegate.matcher.detection.face import Face
from rangegate.matcher.search.gallery import Gallery
from rangegate.matcher.templates.alignment import Alignment, estimate_coarse_pose, refine_pose_icp
from rangegate.reporting.evaluation.methods import MethodResult

_CONTROL_POINT_COUNT = 100


def align_to_gallery(face: Face, control_points: FloatArray, gallery: Gallery) -> list[Alignment]:
    """Align `face` to every template of `gallery`, by its anchors and then by hybrid ICP.

    `control_points` is subsampled to the count that Lu and Jain used.
    """
    indices = np.unique(
        np.linspace(0, control_points.shape[1], _CONTROL_POINT_COUNT, endpoint=False, dtype=int)
    )
    points = control_points.take(indices, 1) if control_points.size else control_points
    templates = map(gallery.get_template, range(len(gallery)))
    return [
        refine_pose_icp(points, template, estimate_coarse_pose(face, template))
        for template in templates
    ]


def classify_nearest_neighbor(
    distances: DoubleArray, stage: str, threshold: float = np.inf
) -> MethodResult:
    """Accept the subject with the smallest of `distances`, if it is below `threshold`.

    The default threshold gives closed-set identification.
    """
    distances = np.where(np.isnan(distances), np.inf, distances)
    ranking = np.argsort(distances, kind="stable").tolist()
    best_index, verified_mask = ranking[0], distances < threshold
    reason, accepted_index = (
        ("match", best_index) if verified_mask[best_index] else ("unknown", None)
    )
    return MethodResult(
        reason=reason,
        stage=stage,
        accepted_index=accepted_index,
        ranking=ranking,
        score=-distances[best_index],
        top_candidate_index=best_index,
        verification_scores=-distances,
        verified_mask=verified_mask,
    )
