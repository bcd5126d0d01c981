"""Converts a row of raw scores to a calibrated score.

Each stage combines its features linearly. The impostor quantiles for the same capture conditions
map that to a z-score, which is standard normal among impostors. The tail log-odds s of the z-score
is the scale of all thresholds: an impostor reaches s with probability below exp(-s).
"""

import math
from collections.abc import Iterable
from functools import lru_cache
from itertools import chain
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from rangegate.matcher.arrays import DoubleArray
from rangegate.matcher.comparators.capture_conditions import PoseBin, QualityLevel
from rangegate.matcher.comparators.embedding import EmbeddingScore
from rangegate.matcher.comparators.surface import SurfaceScores
from rangegate.matcher.model import Model, ScoreCalibration
from rangegate.matcher.parameters import PARAMETERS
from rangegate.matcher.scoring.score_table import ComparisonScores, Stage

# The FMRs at which the calibration stores impostor quantiles, and their z-scores.
CALIBRATION_FMRS = (0.05, 1e-2, 1e-3, 1e-4)
CALIBRATION_Z_SCORES = np.array([-NormalDist().inv_cdf(rate) for rate in CALIBRATION_FMRS])

MIN_LOG_ODDS = -99.0  # the score of a comparison that failed or was never made


class CalibratedScore(NamedTuple):
    fused_z: float  # of all comparators so far
    shape_z: float  # of the range data alone, which a copied image cannot improve
    has_strict_attack_limit: bool = True  # as in `CaptureConditions`
    image_z: float = -math.inf  # of the embeddings alone

    @property
    def fused_log_odds(self) -> float:
        return compute_tail_log_odds(self.fused_z)

    @property
    def shape_log_odds(self) -> float:
        return compute_tail_log_odds(self.shape_z)


def calibrate_scores(row: ComparisonScores, stage: Stage, model: Model) -> CalibratedScore:
    """Calibrate `row` for `stage`, never to NaN. Without the stage's own score, use the shape's."""
    image_z = compute_image_z([row.embedding_score, row.second_embedding_score], model)
    if not is_comparable(row):
        return CalibratedScore(fused_z=-math.inf, shape_z=-math.inf, image_z=image_z)
    calibration = model.calibration
    quality_level, pose_bin, _, is_strict = row.conditions
    if stage is Stage.GLOBAL:
        z = interpolate_z_score(
            compute_global_score(row, calibration),
            calibration.global_quantiles[quality_level, pose_bin],
        )
        return CalibratedScore(z, _penalize_mean_face(z, row), is_strict, image_z)
    shape_score = _apply_weights(
        calibration.local_weights[quality_level], build_local_features(row)
    )
    z = shape_z = interpolate_z_score(
        shape_score, calibration.local_quantiles[quality_level, pose_bin]
    )
    if stage in (Stage.EMBEDDING, Stage.MULTISPECTRAL) and row.embedding_score:
        z = _combine_z_scores(
            shape_z,
            image_z,
            weight=PARAMETERS.image_weight,
            correlation=PARAMETERS.image_shape_correlation,
        )
    elif stage is Stage.APPEARANCE and row.appearance_z is not None:
        features = build_appearance_features(shape_score, row.appearance_z)
        score = _apply_weights(calibration.appearance_weights[quality_level], features)
        z = interpolate_z_score(score, calibration.appearance_quantiles[quality_level, pose_bin])
        if quality_level < QualityLevel.COARSE or pose_bin is not PoseBin.FACING:
            z -= PARAMETERS.appearance_margin_z
    return CalibratedScore(z, _penalize_mean_face(shape_z, row), is_strict, image_z)


def compute_image_z(scores: Iterable[EmbeddingScore | None], model: Model) -> float:
    """Return the z-score of one or two embedding `scores` together, or -inf if all are None."""
    z_scores = [
        interpolate_z_score(cosine, model.embedding_calibration.impostor_quantiles[pairing])
        for pairing, cosine in filter(None, scores)
    ]
    if len(z_scores) < 2:
        return max(z_scores, default=-math.inf)
    return _combine_z_scores(*z_scores, weight=1.0, correlation=PARAMETERS.channel_correlation)


def is_comparable(row: ComparisonScores) -> bool:
    """Return whether `row` is finite, life-size, and based on enough overlap.

    The scale is checked here because a scaled replica still scores high in the comparators.
    """
    global_scores = row.global_scores
    alignments = [global_scores, *chain.from_iterable(row.surface_scores)]
    neutral_alignments = alignments[:3]
    max_scale_change = PARAMETERS.max_scale_changes[row.conditions.quality_level]
    return (
        math.isfinite(row.shape_cosine)
        and all(math.isfinite(sum(scores)) for scores in alignments)
        and abs(global_scores.scale_change) <= max_scale_change
        and all(scores.coverage >= PARAMETERS.min_overlap for scores in neutral_alignments)
        and global_scores.max_log_likelihood_ratio >= PARAMETERS.min_attainable_log_likelihood_ratio
    )


def compute_global_score(row: ComparisonScores, calibration: ScoreCalibration) -> float:
    return _apply_weights(
        calibration.global_weights[row.conditions.quality_level], build_global_features(row)
    )


def build_global_features(row: ComparisonScores) -> DoubleArray:
    return _build_shape_features(row.shape_cosine, row.global_scores)


def build_local_features(row: ComparisonScores) -> DoubleArray:
    """Return the features of the best-fitting surface, and the other surface's deficit, if any."""
    ratios = [
        _compress_llr(global_scores.log_likelihood_ratio)
        + _compress_llr(local_scores.log_likelihood_ratio)
        for global_scores, local_scores in row.surface_scores
    ]
    best_surface = row.surface_scores[int(np.argmax(ratios))]
    other_surface_features = len(ratios) - 1, min(ratios) - max(ratios)
    return np.concatenate(
        [_build_shape_features(row.shape_cosine, *best_surface), other_surface_features]
    )


def build_appearance_features(shape_score: float, appearance_z: float) -> DoubleArray:
    return np.array([1.0, shape_score, min(appearance_z, PARAMETERS.max_appearance_z)])


def interpolate_z_score(score: float, quantiles: DoubleArray) -> float:
    """Map `score` to a z-score, linearly between `quantiles` and extrapolating beyond them."""
    if math.isnan(score):
        return -math.inf
    start = min(max(int(np.searchsorted(quantiles, score)) - 1, 0), len(quantiles) - 2)
    low, high = quantiles[start : start + 2]
    z_low, z_high = CALIBRATION_Z_SCORES[start : start + 2]
    return float(z_low + (score - low) * (z_high - z_low) / (high - low))


@lru_cache(64)  # one decision converts the same few values repeatedly
def compute_tail_log_odds(z: float) -> float:
    scaled_z = min(max(z, -30), 30) / math.sqrt(2)  # beyond that the rates underflow
    return max(math.log(math.erfc(-scaled_z) / math.erfc(scaled_z)), MIN_LOG_ODDS)


def _apply_weights(weights: DoubleArray, features: DoubleArray) -> float:
    if len(weights) != len(features):
        raise ValueError(
            f"{ScoreCalibration.filename}: a stage has {len(weights)} weights, "
            f"expected {len(features)}; run `rangegate train`"
        )
    return float(weights @ features)


def _penalize_mean_face(shape_z: float, row: ComparisonScores) -> float:
    """Reduce `shape_z` near the mean face: a mannequin is nearer to everybody than an impostor."""
    min_distance = PARAMETERS.min_distances_from_mean[row.conditions.has_fine_scan]
    return shape_z - PARAMETERS.mean_face_penalty_z * max(
        1 - row.distance_from_mean / min_distance, 0
    )


def _combine_z_scores(first: float, second: float, *, weight: float, correlation: float) -> float:
    """Combine two z-scores by Stouffer's method, with `weight` on the `second`."""
    return (first + weight * second) / math.sqrt(1 + weight**2 + 2 * weight * correlation)


def _build_shape_features(shape_cosine: float, *alignments: SurfaceScores) -> DoubleArray:
    features = [shape_cosine, alignments[0].max_log_likelihood_ratio]
    for alignment in alignments:
        features += [
            _compress_llr(alignment.log_likelihood_ratio),
            alignment.regional_distance,
            alignment.log_rms_distance,
            alignment.log_unexplained_residual,
        ]
    # Interaction terms: an expression changes the meaning of every feature.
    expression_probability = sum(
        alignment.expression_probability for alignment in alignments
    ) / len(alignments)
    features += [expression_probability * feature for feature in features]
    features += [min(max(alignment.log_likelihood_ratio, -30), 60) for alignment in alignments]
    features += [alignment.coverage for alignment in alignments]
    return np.array(
        [1.0, expression_probability, shape_cosine**2, abs(alignments[0].scale_change), *features]
    )


def _compress_llr(ratio: float) -> float:
    """Compress the log-likelihood `ratio`, which is overconfident far from zero."""
    return math.copysign(math.sqrt(abs(ratio) + 4) - 2, ratio)
