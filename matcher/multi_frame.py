"""Fuses the frames of one attempt, under one target rate however long the attempt lasts.

An impostor who waits would eventually get an outlier frame, so the mean score decides. Frames from
one direction have correlated errors, so only a new view of the face raises the fused score.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

import numpy as np

from rangegate.matcher.arrays import DoubleArray, FloatArray
from rangegate.matcher.comparators.capture_conditions import PoseBin, QualityLevel
from rangegate.matcher.detection.face import Face
from rangegate.matcher.detection.quality import get_capture_hint, meets_quality_limits
from rangegate.matcher.detection.surface_average import SurfaceAverage
from rangegate.matcher.parameters import PARAMETERS
from rangegate.matcher.recognizer import Recognizer, check_references_exist
from rangegate.matcher.results import MatchResult
from rangegate.matcher.scoring.calibration import CalibratedScore, calibrate_scores
from rangegate.matcher.scoring.cascade import CandidateScores, MatchDecision, run_cascade
from rangegate.matcher.scoring.score_table import Stage
from rangegate.matcher.scoring.thresholds import Budget, DecisionThresholds
from rangegate.matcher.search.gallery import Gallery
from rangegate.matcher.search.index_features import compute_unit_shape_vector

_MIN_SAME_VIEW_COSINE = np.cos(np.radians(PARAMETERS.min_view_separation_deg))


@dataclass
class _View:
    """The frames from one direction. Each stage sums over the frames for which it was available."""

    direction: FloatArray
    surface_average: SurfaceAverage
    frame_counts: Counter[Stage] = field(default_factory=Counter)
    weight_sums: dict[Stage, float] = field(default_factory=lambda: defaultdict(float))
    # By stage and subject id, the weighted sums of the fused and the shape z-score.
    # A negative z-score counts as zero, as does a frame in which the subject was not compared.
    z_score_sums: dict[tuple[Stage, int], DoubleArray] = field(default_factory=dict)

    def add_scores(self, stage: Stage, scores: CandidateScores, weight: float) -> None:
        self.frame_counts[stage] += 1
        self.weight_sums[stage] += weight
        for subject_id, (fused_z, shape_z, *_) in scores.items():
            previous_sum = self.z_score_sums.get((stage, subject_id), 0.0)
            z_scores = np.maximum([fused_z, shape_z], 0)
            self.z_score_sums[stage, subject_id] = previous_sum + weight * z_scores


def _compute_frame_weight(quality_level: QualityLevel, pose_bin: PoseBin) -> float:
    quality_weight = PARAMETERS.quality_level_weight_decay**quality_level
    return quality_weight * PARAMETERS.pose_bin_weight_decay**pose_bin


class MultiFrameAttempt:
    def __init__(self, recognizer: Recognizer, identity_switch_count: int = 0) -> None:
        self._recognizer = recognizer
        self._views: list[_View] = []
        self._shape_vector_sum: FloatArray | None = None
        self.identity_switch_count = identity_switch_count

    def is_same_subject(self, face: Face) -> bool:
        """Return whether `face` could be the subject of the previous frames."""
        if self._shape_vector_sum is None:
            return True
        shape_vector = compute_unit_shape_vector(face.shape_coefficients, self._recognizer.model)
        min_product = PARAMETERS.min_same_subject_cosine * np.linalg.norm(self._shape_vector_sum)
        return bool(self._shape_vector_sum @ shape_vector > min_product)

    def add_frame(
        self, face: Face, gallery: Gallery, budget: Budget, claimed_id: int | None = None
    ) -> MatchDecision:
        """Add `face` to the attempt, and return the decision on all its frames so far."""
        recognizer = self._recognizer
        if not meets_quality_limits(face) or check_references_exist(gallery, claimed_id):
            return recognizer.match_face(face, gallery, budget, claimed_id)

        # Assign the frame to a view, and average out a stereo camera's noise.
        view = self._assign_view(face)
        averaged_face = face
        if QualityLevel.from_noise(face.effective_noise_mm) is QualityLevel.MEDIUM:
            averaged_face = view.surface_average.add_frame(face)
        weight = _compute_frame_weight(
            QualityLevel.from_noise(averaged_face.effective_noise_mm), PoseBin.from_face(face)
        )

        def fuse_frames(stage: Stage, frame_scores: CandidateScores) -> CandidateScores:
            view.add_scores(stage, frame_scores, weight)
            return {
                subject_id: self._fuse_views(stage, subject_id, frame_score)
                for subject_id, frame_score in frame_scores.items()
            }

        # The rate falls with each identity switch, so that its sum over switches is bounded.
        rate_fraction = PARAMETERS.multi_frame_rate_fraction / (self.identity_switch_count + 1) ** 2
        is_verification = claimed_id is not None
        thresholds = budget.compute_thresholds(len(gallery), is_verification)
        thresholds = thresholds.scale_for_multi_frame(rate_fraction)

        # Decide. An accept of the averaged surface also needs this frame's own shape to pass.
        table = recognizer.create_score_table(averaged_face, gallery, embedded_face=face)
        decision = run_cascade(table, thresholds, claimed_id, fuse_frames)
        if decision.subject_id is None or averaged_face is face:
            return decision
        if self._passes_shape_check(face, gallery, decision.subject_id, thresholds):
            return decision
        return replace(
            decision, reason=MatchResult.UNKNOWN, subject_id=None, hint=get_capture_hint(face)
        )

    def _assign_view(self, face: Face) -> _View:
        """Return the view that `face` belongs to. An identity switch discards all earlier views."""
        if not self.is_same_subject(face):
            self._views, self._shape_vector_sum = [], None
            self.identity_switch_count += 1
        model = self._recognizer.model
        shape_vector = compute_unit_shape_vector(face.shape_coefficients, model)
        if self._shape_vector_sum is None:
            self._shape_vector_sum = shape_vector
        else:
            self._shape_vector_sum += shape_vector
        view = max(
            self._views, key=lambda view: float(view.direction @ face.view_direction), default=None
        )
        if view is None or view.direction @ face.view_direction < _MIN_SAME_VIEW_COSINE:
            view = _View(face.view_direction, SurfaceAverage(model.shape_model))
            self._views.append(view)
        return view

    def _fuse_views(
        self, stage: Stage, subject_id: int, frame_score: CalibratedScore
    ) -> CalibratedScore:
        """Return the views' weighted mean, rescaled to be a z-score among impostors again."""
        if not frame_score.fused_z > 0:
            return frame_score
        views = [view for view in self._views if view.frame_counts[stage]]
        means = [
            view.z_score_sums.get((stage, subject_id), np.zeros(2)) / view.weight_sums[stage]
            for view in views
        ]
        weights = np.array([view.weight_sums[stage] / view.frame_counts[stage] for view in views])
        weights /= weights.sum()
        correlation = self._recognizer.model.calibration.view_correlation
        impostor_std = np.sqrt(correlation + (1 - correlation) * weights @ weights)
        fused_z, shape_z = weights @ means / impostor_std
        # Cap shape_z at this frame's own, or earlier frames could get a mask accepted.
        return frame_score._replace(
            fused_z=float(fused_z), shape_z=min(float(shape_z), frame_score.shape_z)
        )

    def _passes_shape_check(
        self, face: Face, gallery: Gallery, subject_id: int, thresholds: DecisionThresholds
    ) -> bool:
        """Return whether `face` passes the shape check without averaging over earlier frames."""
        table = self._recognizer.create_score_table(face, gallery)
        row = table.compare_subject(subject_id, Stage.LOCAL)
        score = calibrate_scores(row, Stage.LOCAL, self._recognizer.model)
        return score.shape_log_odds >= thresholds.get_min_shape_score(score.has_strict_attack_limit)
