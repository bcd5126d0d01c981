"""The surface comparators, which score the residual that ICP leaves between probe and template.

The residual is evaluated under several hypotheses: one subject with a neutral face, one subject
with an expression, and two subjects. So a smile costs little and a different brow a lot. Noisy and
missing blocks have less weight under every hypothesis, which shrinks the likelihood ratio.
"""

from typing import NamedTuple

import numpy as np

from rangegate.matcher.arrays import FloatArray
from rangegate.matcher.comparators.capture_conditions import QualityLevel
from rangegate.matcher.comparators.registration import Registration, RegistrationCache
from rangegate.matcher.geometry.block_statistics import (
    NormalEquations,
    build_normal_equations,
    compute_regional_distance,
    solve_posterior,
)
from rangegate.matcher.geometry.cylindrical_map import BLOCK_GRID_SHAPE
from rangegate.matcher.jit import jit_kernel
from rangegate.matcher.model import Model
from rangegate.matcher.parameters import PARAMETERS
from rangegate.matcher.templates.alignment import BlockResiduals, compute_block_residuals
from rangegate.matcher.workers import parallel_map

# ResidualModel.precisions is indexed by alignment, quality level, expression and hypothesis (mated,
# non-mated). So each mated hypothesis has a non-mated one that is otherwise equal.
GLOBAL_ALIGNMENT_INDEX, LOCAL_ALIGNMENT_INDEX = 0, 1
_SMILE_INDEX = 1
_MATED_INDEX = 0


class SurfaceScores(NamedTuple):
    """The scores of one alignment's residual."""

    max_log_likelihood_ratio: float  # the value that a perfect match would reach
    log_likelihood_ratio: float  # mated against non-mated
    expression_probability: float  # whether mated or not
    log_unexplained_residual: float  # what no hypothesis explains, relative to the noise
    regional_distance: float  # variance-weighted log distance over the 15 regions
    log_rms_distance: float  # point-to-plane, relative to the noise
    coverage: float  # the fraction of the control points that overlap the template
    scale_change: float  # global only: the probe's relative excess size, allowing for a smile


# The global and local scores against the neutral surface and, for an expression, the smiling one.
SurfaceScorePairs = tuple[tuple[SurfaceScores, SurfaceScores], ...]


class SurfaceComparison:
    """The memoized surface scores of one registration."""

    def __init__(self, registration: Registration, model: Model) -> None:
        self.registration = registration
        self.conditions = registration.conditions
        self._model = model
        self._scores: dict[int, SurfaceScores] = {}
        self._smile_comparison: SurfaceComparison | None = None

    def score_global(self) -> SurfaceScores:
        return self._get_scores(GLOBAL_ALIGNMENT_INDEX)

    def score_local(self) -> SurfaceScores:
        return self._get_scores(LOCAL_ALIGNMENT_INDEX)

    def score_both_alignments(self) -> None:
        """Compute the local and global scores in parallel."""
        self.registration.align_global()  # both depend on it
        parallel_map(self._get_scores, [LOCAL_ALIGNMENT_INDEX, GLOBAL_ALIGNMENT_INDEX])

    def get_smile_comparison(self) -> SurfaceComparison | None:
        """Return the comparison with the template's smiling surface, if it has one."""
        neutral = self.registration
        if self._smile_comparison is None and (template := neutral.template.smile_template):
            registration = Registration(neutral.face, neutral.control_points, template)
            self._smile_comparison = SurfaceComparison(registration, self._model)
        return self._smile_comparison

    def _get_scores(self, alignment_index: int) -> SurfaceScores:
        if alignment_index not in self._scores:
            scores = _score_alignment(self.registration, alignment_index, self._model)
            self._scores[alignment_index] = scores
        return self._scores[alignment_index]


class SurfaceComparisonCache:
    """The surface comparisons of one probe, by subject id."""

    def __init__(self, registrations: RegistrationCache, model: Model) -> None:
        self._registrations = registrations
        self._model = model
        self._comparisons: dict[int, SurfaceComparison] = {}

    def get_comparison(self, subject_id: int) -> SurfaceComparison:
        if subject_id not in self._comparisons:
            registration = self._registrations.get_registration(subject_id)
            self._comparisons[subject_id] = SurfaceComparison(registration, self._model)
        return self._comparisons[subject_id]


class GlobalSurfaceComparator:
    """Scores the alignment of the whole face."""

    def __init__(self, comparisons: SurfaceComparisonCache) -> None:
        self._comparisons = comparisons

    def compare(self, subject_id: int) -> SurfaceScores:
        return self._comparisons.get_comparison(subject_id).score_global()


class LocalSurfaceComparator:
    """Adds the alignment of the brow, eyes and nose and, for an expression, the enrolled smile."""

    def __init__(self, comparisons: SurfaceComparisonCache) -> None:
        self._comparisons = comparisons

    def compare(self, subject_id: int) -> SurfaceScorePairs:
        neutral = self._comparisons.get_comparison(subject_id)
        surfaces = [neutral]
        expression_probability = neutral.score_global().expression_probability
        has_expression = expression_probability > PARAMETERS.smile_probability_threshold
        if has_expression and (smiling := neutral.get_smile_comparison()):
            surfaces.append(smiling)
        return tuple((surface.score_global(), surface.score_local()) for surface in surfaces)


def compute_block_weights(
    residuals: BlockResiduals,
    model_variance: FloatArray,
    view_cosines: FloatArray,
    quality_level: QualityLevel,
) -> FloatArray:
    """Return the inverse variance of the part of `residuals` that the modes cannot explain.

    `view_cosines` holds each block's cosine between its normal and the view direction.
    """
    return _weight_blocks(
        residuals.height,
        residuals.precision,
        model_variance,
        view_cosines,
        PARAMETERS.outlier_fractions[quality_level],
        PARAMETERS.grazing_cosine,
        PARAMETERS.points_per_independent_sample,
    )


def _score_alignment(
    registration: Registration, alignment_index: int, model: Model
) -> SurfaceScores:
    face, template = registration.face, registration.template
    residual_model, shape_model = model.residual_model, model.shape_model
    quality_level = registration.conditions.quality_level
    is_global = alignment_index == GLOBAL_ALIGNMENT_INDEX

    # Align, and weight the residual of each block.
    alignment = registration.align_global() if is_global else registration.align_local()
    residuals = compute_block_residuals(face, template, alignment.pose)
    view_cosines = shape_model.block_normals @ face.view_direction
    block_variance = residual_model.block_variance[alignment_index]
    weights = compute_block_weights(residuals, block_variance, view_cosines, quality_level)

    # Fit the modes to the residual under each hypothesis. The last mode is the scale.
    with_scale = build_normal_equations(shape_model.modes_with_scale, residuals.height, weights)
    equations = NormalEquations(with_scale.information_matrix[:-1, :-1].copy(), with_scale.rhs[:-1])
    priors = residual_model.precisions[alignment_index, quality_level]
    coefficients, log_likelihoods = solve_posterior(
        equations, priors.reshape(-1, *priors.shape[-2:])
    )
    log_likelihoods += residual_model.log_determinants[alignment_index, quality_level].ravel() / 2

    # Marginalize over the hypotheses.
    log_sum_exp = np.logaddexp.reduce
    mated, non_mated, neutral = log_likelihoods[::2], log_likelihoods[1::2], log_likelihoods[:2]
    explained = coefficients @ equations.rhs
    at_zero_residual = log_likelihoods - explained / 2
    unexplained = max(residuals.height @ (residuals.height * weights) - explained[-1], 0)
    noise_mm = np.hypot(face.quality.noise_mm, 0.4 * template.noise_mm + 0.4)
    smile_prior = priors[_SMILE_INDEX, _MATED_INDEX]
    return SurfaceScores(
        max_log_likelihood_ratio=at_zero_residual[0] - at_zero_residual[1],
        log_likelihood_ratio=log_sum_exp(mated) - log_sum_exp(non_mated),
        expression_probability=1 - np.exp(log_sum_exp(neutral) - log_sum_exp(log_likelihoods)),
        log_unexplained_residual=np.log((unexplained + 1) / (np.count_nonzero(weights) + 1)),
        regional_distance=compute_regional_distance(
            *residuals, shape_model.block_regions, residual_model.region_variance
        ),
        log_rms_distance=np.log((alignment.rms_mm + 0.05) / noise_mm),
        coverage=alignment.coverage,
        scale_change=_estimate_scale_change(with_scale, smile_prior) if is_global else 0.0,
    )


def _estimate_scale_change(equations: NormalEquations, smile_prior: FloatArray) -> float:
    prior = np.zeros_like(equations.information_matrix)
    prior[:-1, :-1] = smile_prior
    prior[-1, -1] = PARAMETERS.scale_prior_std**-2
    [coefficients], _ = solve_posterior(equations, prior[None])
    return float(coefficients[-1])


@jit_kernel
def _weight_blocks(
    height: FloatArray,
    precision: FloatArray,
    model_variance: FloatArray,
    view_cosines: FloatArray,
    outlier_fraction: float,
    grazing_cosine: float,
    points_per_sample: float,
) -> FloatArray:
    row_count, column_count = BLOCK_GRID_SHAPE
    weights = np.zeros_like(height)
    for block in range(len(height)):
        if precision[block] == 0:
            continue
        i, j = divmod(block, column_count)
        sum_of_squares = neighbor_count = 0.0
        for row in range(max(i - 1, 0), min(i + 2, row_count)):
            offset = row * column_count
            for neighbor in range(offset + max(j - 1, 0), offset + min(j + 2, column_count)):
                if precision[neighbor] != 0:
                    sum_of_squares += height[neighbor] ** 2
                    neighbor_count += 1
        visibility = min(max(view_cosines[block] / grazing_cosine, 0.05), 1.0)
        variance = (points_per_sample / precision[block] + model_variance[block]) / visibility**2
        weights[block] = 1 / (variance + outlier_fraction * sum_of_squares / neighbor_count)
    return weights
