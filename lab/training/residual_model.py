"""Train the residual model: mated and non-mated covariances, and the index's LDA projection."""

from collections import defaultdict
from typing import NamedTuple, Self, get_args

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import eigh, lapack
from sklearn.covariance import ShrunkCovariance
from sklearn.linear_model import Ridge

from rangegate.common.process_pool import map_in_processes
from rangegate.lab.simulator import Occluder
from rangegate.lab.simulator.expressions import Expression
from rangegate.lab.simulator.population import (
    SITE_SENSORS,
    Population,
    simulate_enrollment,
    simulate_probe,
)
from rangegate.matcher.arrays import DoubleArray, FloatArray
from rangegate.matcher.comparators.capture_conditions import QualityLevel
from rangegate.matcher.comparators.registration import Registration
from rangegate.matcher.comparators.surface import (
    GLOBAL_ALIGNMENT_INDEX,
    LOCAL_ALIGNMENT_INDEX,
    compute_block_weights,
)
from rangegate.matcher.geometry.block_statistics import (
    NormalEquations,
    build_normal_equations,
    compute_region_means,
    solve_posterior,
)
from rangegate.matcher.geometry.cylindrical_map import BLOCK_GRID_SHAPE
from rangegate.matcher.model import Model, MorphableModel, ResidualModel
from rangegate.matcher.templates.alignment import (
    BlockResiduals,
    ControlPoints,
    compute_block_residuals,
)
from rangegate.matcher.templates.surface_fusion import fit_model_to_template

INDEX_FEATURE_COUNT = 112

_GROUP_SIZE = 4  # subjects that serve as each other's impostors
_PROBES_PER_SUBJECT = 6
_OCCLUSION_PROBABILITY = 0.08
# A door refuses a face in sunglasses or a mask, so those need not be tolerated.
_PERMITTED_OCCLUDERS: tuple[Occluder, ...] = ("glasses", "fringe", "cap")
_EM_ITERATIONS = 5
_MOUTH_VARIANCE = (1.5, 6.0)  # in square mm, for each alignment
# By quality level: the shrinkage of each covariance toward its diagonal, to allow for variation
# that is not simulated. On noisy range data, the noise already covers most of that.
_SHRINKAGE = (0.08, 0.04, 0.02, 0.02)
_EXPRESSIONS = get_args(Expression)


class CovarianceIndex(NamedTuple):
    """An index into `ResidualModel.precisions`."""

    alignment: int
    quality_level: QualityLevel
    expression: int
    is_non_mated: int


class ResidualSample(NamedTuple):
    covariance_index: CovarianceIndex
    residual: BlockResiduals
    viewpoint: FloatArray

    def mirror_sides(self) -> Self:
        """Return the sample of the left-right mirrored faces, which are as likely."""
        height, precision = (
            blocks.reshape(BLOCK_GRID_SHAPE)[:, ::-1].ravel() for blocks in self.residual
        )
        viewpoint = self.viewpoint * np.array([-1, 1, 1], np.float32)
        return self._replace(residual=BlockResiduals(height, precision), viewpoint=viewpoint)


class MatedPair(NamedTuple):
    """The shape coefficients of a template and of a probe of the same subject."""

    template: FloatArray
    probe: FloatArray
    expression: Expression


class GroupSamples(NamedTuple):
    """The training samples from one group of subjects."""

    mated_pairs: list[MatedPair]
    residual_samples: list[ResidualSample]


def train_residual_model(population: Population, subject_count: int, model: Model) -> ResidualModel:
    group_samples = map_in_processes(
        lambda group_index: _collect_group_samples(population, group_index, model),
        subject_count // _GROUP_SIZE,
        "Residuals",
    )
    return fit_residual_model(group_samples, model.shape_model)


def fit_residual_model(
    group_samples: list[GroupSamples], shape_model: MorphableModel
) -> ResidualModel:
    """Estimate the residual model's parameters from `group_samples`."""
    samples_by_index = defaultdict(list)
    for samples in group_samples:
        for sample in samples.residual_samples:
            samples_by_index[sample.covariance_index].append(sample)

    def get_mated_residuals(alignment: int, expression: int) -> list[BlockResiduals]:
        index = CovarianceIndex(alignment, QualityLevel.FINE, expression, is_non_mated=0)
        return [sample.residual for sample in samples_by_index[index]]

    # The global alignment assumes a neutral expression, and the local one a smile.
    neutral_residuals = get_mated_residuals(GLOBAL_ALIGNMENT_INDEX, expression=0)
    smile_residuals = get_mated_residuals(LOCAL_ALIGNMENT_INDEX, expression=1)
    variance = np.array(
        [
            _estimate_unexplained_variance(neutral_residuals, shape_model),
            _estimate_unexplained_variance(smile_residuals, shape_model),
        ]
    )
    # Real lips, teeth and beards vary more than the blend shapes do.
    x, y, _ = shape_model.block_points
    variance += np.outer(_MOUTH_VARIANCE, (y > 8) & (np.abs(x) < 42))
    shape = (2, len(QualityLevel), len(_EXPRESSIONS), 2)
    covariance_indices = [
        CovarianceIndex(alignment_index, QualityLevel(quality_level), *rest)
        for alignment_index, quality_level, *rest in np.ndindex(shape)
    ]

    def estimate_covariance(index: int) -> DoubleArray:
        covariance_index = covariance_indices[index]
        samples = samples_by_index[covariance_index]
        equations = []
        for _, residual, viewpoint in [*samples, *(sample.mirror_sides() for sample in samples)]:
            incidence = shape_model.block_normals @ viewpoint
            weight = compute_block_weights(
                residual,
                variance[covariance_index.alignment],
                incidence,
                covariance_index.quality_level,
            )
            equations.append(build_normal_equations(shape_model.modes, residual.height, weight))
        covariance = _estimate_covariance_em(equations, shape_model.modes.shape[1])
        shrinkage = _SHRINKAGE[covariance_index.quality_level]
        return (1 - shrinkage) * covariance + np.diag(shrinkage * covariance.diagonal() + 1e-3)

    covariances = np.array(
        map_in_processes(estimate_covariance, len(covariance_indices), "Covariances")
    )
    for alignment in covariances.reshape(2, -1, 2, *covariances.shape[1:]):
        _tie_identity_covariance(alignment)
    factors = np.linalg.cholesky(np.linalg.inv(covariances))
    local_residuals = get_mated_residuals(LOCAL_ALIGNMENT_INDEX, expression=0) + smile_residuals
    sum_of_squares = np.sum(
        [residual.height**2 * (residual.precision > 0) for residual in local_residuals], 0
    )
    counts = np.array([residual.precision > 0 for residual in local_residuals], np.float32).sum(0)
    templates, probes, expressions = map(
        np.array,
        zip(*(pair for samples in group_samples for pair in samples.mated_pairs), strict=True),
    )
    is_labeled = expressions != "random"
    region_means, _ = compute_region_means(
        shape_model.block_regions, sum_of_squares / (counts + 1), counts
    )
    return ResidualModel(
        lda_projection=_fit_lda_projection(templates, probes),
        smile_weights=_fit_smile_weights((probes - templates)[is_labeled], expressions[is_labeled]),
        cholesky_factors=factors.reshape(*shape, *factors.shape[1:]).astype(np.float16),
        block_variance=variance,
        region_variance=region_means + 0.01,
    )


def _collect_group_samples(population: Population, group_index: int, model: Model) -> GroupSamples:
    """Compare subjects of one head model and one sensor, which are the hardest impostors."""
    samples = GroupSamples([], [])
    previous_template = None
    for subject_id in range(group_index * _GROUP_SIZE, (group_index + 1) * _GROUP_SIZE):
        person, rng = population.sample_person(subject_id, head_model_index=group_index)
        sensor = SITE_SENSORS[group_index % len(SITE_SENSORS)]
        template = simulate_enrollment(person, sensor, rng, model, include_smile=False)
        if template is None:
            continue
        template_fit = fit_model_to_template(template, model.shape_model)
        template_coefficients = template_fit.shape_coefficients
        for probe_index in range(_PROBES_PER_SUBJECT):
            # Some probes come from a different sensor than the enrollment.
            probe_sensor = sensor if probe_index else str(rng.choice(SITE_SENSORS))
            probe = simulate_probe(
                person,
                probe_sensor,
                rng,
                model,
                occlusion_probability=_OCCLUSION_PROBABILITY,
                occluders=_PERMITTED_OCCLUDERS,
            )
            if probe is None:
                continue
            face, expression = probe.face, _EXPRESSIONS.index(probe.shot.expression)
            samples.mated_pairs.append(
                MatedPair(template_coefficients, face.shape_coefficients, probe.shot.expression)
            )
            references = [template]
            if previous_template and probe_index % 2:
                references.append(previous_template)
            for is_non_mated, reference in enumerate(references):
                comparison = Registration(face, ControlPoints(face), reference)
                alignments = (comparison.align_global(), comparison.align_local())
                for alignment_index, alignment in enumerate(alignments):
                    covariance_index = CovarianceIndex(
                        alignment_index,
                        comparison.conditions.quality_level,
                        expression,
                        is_non_mated,
                    )
                    residual = compute_block_residuals(face, reference, alignment.pose)
                    samples.residual_samples.append(
                        ResidualSample(covariance_index, residual, face.view_direction)
                    )
        previous_template = template
    return samples


def _estimate_unexplained_variance(
    residuals: list[BlockResiduals], shape_model: MorphableModel
) -> FloatArray:
    """Return the per-block variance of `residuals` that `shape_model` does not explain."""
    prior = np.eye(shape_model.modes.shape[1], dtype=np.float32)[None]
    sum_of_squares = np.zeros_like(shape_model.residual_variance)
    counts = np.zeros_like(shape_model.residual_variance)
    for height, precision in residuals:
        weight = precision / (1 + precision * shape_model.residual_variance)
        [coefficients], _ = solve_posterior(
            build_normal_equations(shape_model.modes, height, weight), prior
        )
        sum_of_squares += (height - shape_model.modes @ coefficients) ** 2 * (precision > 0)
        counts += precision > 0
    return np.asarray((sum_of_squares + 1) / (counts + 1) + 0.15**2, np.float32)


def _estimate_covariance_em(
    equations: list[NormalEquations], coefficient_count: int
) -> DoubleArray:
    """Estimate the covariance of partially observed coefficients from `equations`, by EM."""
    covariance = np.eye(coefficient_count)
    for _ in range(_EM_ITERATIONS):
        # Start from one pseudo-observation, in case `equations` is empty.
        scatter = covariance.copy()
        prior = np.linalg.inv(covariance).astype(np.float32)
        for information, rhs in equations:
            factor, mean, _ = lapack.sposv(information + prior.T, rhs, lower=True)
            scatter += lapack.spotri(factor, lower=True)[0] + np.outer(mean, mean)
        covariance = (np.tril(scatter) + np.tril(scatter, -1).T) / (len(equations) + 1)
    return covariance


def _fit_smile_weights(differences: FloatArray, expressions: NDArray[np.str_]) -> FloatArray:
    ridge = Ridge(alpha=100, fit_intercept=False).fit(differences, expressions == "smile")
    return np.asarray(ridge.coef_, np.float32)


def _tie_identity_covariance(covariance_pairs: DoubleArray) -> None:
    """Set each non-mated covariance to its mated one plus a common identity term, in place.

    If `covariance_pairs` were estimated independently, sampling error would bias the likelihood
    ratio.
    """
    identity_covariance = (covariance_pairs[:, 1] - covariance_pairs[:, 0]).mean(0)
    for mated, non_mated in covariance_pairs:
        eigenvalues, eigenvectors = eigh(identity_covariance, mated)
        retained = eigenvalues * (eigenvalues > 0.3)
        non_mated[:] = mated + (mated @ eigenvectors * retained) @ (mated @ eigenvectors).T


def _fit_lda_projection(templates: FloatArray, probes: FloatArray) -> FloatArray:
    """Fit Fisher's LDA, with the within-subject scatter from `probes` minus `templates`."""
    center = templates[:, 6:].mean(0)
    templates, probes = templates[:, 6:] - center, probes[:, 6:] - center
    within_scatter = ShrunkCovariance(shrinkage=0.05, assume_centered=True).fit(probes - templates)
    between_scatter = (probes.T @ templates + templates.T @ probes) / (2 * len(probes))
    eigenvalues, axes = (
        part[..., -INDEX_FEATURE_COUNT:]
        for part in eigh(between_scatter, within_scatter.covariance_)
    )
    # Weak axes are mostly noise. Damping the strongest keeps them from dominating the cosine.
    eigenvalues = np.maximum(eigenvalues, 0)
    axes = axes * np.sqrt(eigenvalues) / (eigenvalues + 0.5) ** 0.6
    return np.vstack([np.zeros((6, INDEX_FEATURE_COUNT)), axes, -center @ axes]).astype(np.float32)
