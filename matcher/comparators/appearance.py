"""The appearance comparator: LDA among the preselected candidates, fitted for each probe.

Each candidate yields nine views at the probe's pose: one as aligned, four shifted and four relit.
They form the within-class scatter.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import cholesky, solve_triangular

from rangegate.matcher.arrays import DoubleArray, FloatArray, IndexArray
from rangegate.matcher.comparators.registration import Registration, RegistrationCache
from rangegate.matcher.comparators.view_synthesis import (
    TEXTURE_SHAPE,
    FaceTexture,
    ProbeTexture,
    synthesize_views,
    unwrap_probe_texture,
)
from rangegate.matcher.geometry.filters import apply_band_pass, make_gaussian_taps
from rangegate.matcher.jit import jit_kernel
from rangegate.matcher.parameters import PARAMETERS
from rangegate.matcher.workers import parallel_map

_BATCH_SIZE = 5  # candidates whose textures fit in one core's cache

# The narrow and the wide Gaussian of each band-pass filter.
_DETAIL_BAND = make_gaussian_taps(0.7, 2), make_gaussian_taps(3.0, 10)
_SHADING_BAND = make_gaussian_taps(1.0, 0), make_gaussian_taps(3.0, 10)
_HUE_BAND = make_gaussian_taps(0.6, 2), make_gaussian_taps(4.0, 13)

_CHECKERBOARD = np.indices(TEXTURE_SHAPE).sum(0) % 2  # 1 on every other texel
_TEXEL_WEIGHTS = np.ones(_CHECKERBOARD.size, np.float32)
_TEXEL_WEIGHTS.reshape(TEXTURE_SHAPE)[31:47, 17:43] = PARAMETERS.mouth_texel_weight


class AppearanceProducts(NamedTuple):
    """Inner products among the probe (index 0) and the candidates, centered on the latter."""

    detail: FloatArray  # of luminance, whitened by the within-class scatter
    hue: FloatArray

    def compute_z_scores(self) -> DoubleArray:
        """Return each candidate's similarity to the probe, normalized against the others.

        Cohort normalization cancels what the camera and the lighting add to every score.
        """
        return standardize_scores(
            standardize_scores(_compute_cosines(self.detail))
            + PARAMETERS.hue_weight * standardize_scores(_compute_cosines(self.hue))
        )


class _Features(NamedTuple):
    """Feature vectors with one row per candidate."""

    detail: FloatArray
    hue: FloatArray
    variation: FloatArray  # the nine views, minus their mean


class AppearanceComparator:
    """Scores texture similarity as a z-score within the cohort that `list_cohort_ids` returns."""

    def __init__(
        self, registrations: RegistrationCache, list_cohort_ids: Callable[[], list[int]]
    ) -> None:
        self._face = registrations.face
        self._get_registration = registrations.get_registration
        self._list_cohort_ids = list_cohort_ids
        self._z_scores: dict[int, float] | None = None

    def compare(self, subject_id: int) -> float | None:
        return self.compute_z_scores().get(subject_id)

    def compute_z_scores(self) -> dict[int, float]:
        """Return the z-scores of the whole cohort by subject id, computing them once."""
        if self._z_scores is None:
            self._z_scores = self._score_cohort()
        return self._z_scores

    def compute_products(self, subject_ids: Iterable[int]) -> AppearanceProducts | None:
        """Compare the probe with `subject_ids`. Return None if it has too few colored texels."""
        colors = self._face.colors
        if colors is None:
            return None
        probe = unwrap_probe_texture(self._face, colors)
        if np.count_nonzero(probe.texture.visible_mask) < PARAMETERS.min_texel_count:
            return None
        return _compare_textures(probe, list(map(self._get_registration, subject_ids)))

    def _score_cohort(self) -> dict[int, float]:
        if not self._face.has_usable_color():
            return {}
        cohort_ids = self._list_cohort_ids()
        if len(cohort_ids) < PARAMETERS.min_cohort_size:
            return {}
        registrations = parallel_map(self._get_registration, cohort_ids)
        textured_ids = [
            subject_id
            for subject_id, registration in zip(cohort_ids, registrations, strict=True)
            if registration.template.color is not None
        ]
        if len(textured_ids) < PARAMETERS.min_cohort_size:
            return {}
        products = self.compute_products(textured_ids)
        if products is None:
            return {}
        return dict(zip(textured_ids, products.compute_z_scores().tolist(), strict=True))


def _compare_textures(
    probe: ProbeTexture, registrations: Sequence[Registration]
) -> AppearanceProducts:
    # Adjacent texels are highly correlated, so a checkerboard subsample suffices.
    texel_indices = np.flatnonzero(probe.texture.visible_mask * _CHECKERBOARD).astype(np.int32)
    batches = [
        registrations[start : start + _BATCH_SIZE]
        for start in range(0, len(registrations), _BATCH_SIZE)
    ]
    batch_features = parallel_map(
        lambda batch: _extract_features(probe, batch, texel_indices), batches
    )
    details, hues, variations = zip(*batch_features, strict=True)
    probe_detail, probe_hue = _filter_textures(
        FaceTexture(*(array[None] for array in probe.texture))
    )
    detail = np.concatenate(
        [probe_detail.take(texel_indices, 1) * _TEXEL_WEIGHTS.take(texel_indices), *details]
    )
    hue = _subtract_cohort_mean(np.concatenate([probe_hue, *hues]))
    return AppearanceProducts(
        _compute_whitened_products(_subtract_cohort_mean(detail), np.concatenate(variations)),
        hue @ hue.T,
    )


def _extract_features(
    probe: ProbeTexture, registrations: Sequence[Registration], texel_indices: IndexArray
) -> _Features:
    textures, shading = synthesize_views(
        probe,
        [(registration.template, registration.align_global()) for registration in registrations],
    )
    detail, hue = _filter_textures(textures)
    log_shading = np.log(shading).reshape(1, -1, *TEXTURE_SHAPE)
    log_shading = apply_band_pass(log_shading, probe.texture.visible_mask[None], *_SHADING_BAND)
    aligned_detail, variation = _build_view_variations(
        detail, log_shading.reshape(len(registrations), 4, -1), texel_indices, _TEXEL_WEIGHTS
    )
    return _Features(aligned_detail, hue, variation)


def _filter_textures(textures: FaceTexture) -> tuple[FloatArray, FloatArray]:
    """Return the flattened luminance detail and hue of each of `textures`."""
    # In the log domain, lighting and white balance are additive.
    log_colors = np.log(textures.color + np.float32(10))
    visible_mask = np.ascontiguousarray(textures.visible_mask)
    luminance = (log_colors[:, :1] + log_colors[:, 1:2] + log_colors[:, 2:]) * np.float32(2 / 3)
    detail = np.tanh(apply_band_pass(luminance, visible_mask, *_DETAIL_BAND))
    red, green, blue = log_colors[..., ::2, ::2].transpose(1, 0, 2, 3)
    hue = np.stack([red - green, (red + green) / 2 - blue], 1)
    hue = apply_band_pass(hue, visible_mask[:, ::2, ::2].copy(), *_HUE_BAND)
    return detail.reshape(len(visible_mask), -1), hue.reshape(len(visible_mask), -1)


@jit_kernel
def _build_view_variations(
    detail: FloatArray,
    log_shading: FloatArray,
    texel_indices: IndexArray,
    texel_weights: FloatArray,
) -> tuple[FloatArray, FloatArray]:
    """Return each candidate's detail at `texel_indices`, and its nine centered views."""
    candidate_count, last_texel, row_stride = len(detail), detail.shape[1] - 1, TEXTURE_SHAPE[1]
    aligned_detail = np.empty((candidate_count, len(texel_indices)), np.float32)
    variation = np.empty((9 * candidate_count, len(texel_indices)), np.float32)
    for n in range(candidate_count):
        views = variation[9 * n : 9 * n + 9]
        for k, texel in enumerate(texel_indices):
            value, total = detail[n, texel], np.float32(0)
            for view, shift in enumerate((0, 1, -1, row_stride, -row_stride)):
                views[view, k] = detail[n, min(max(texel + shift, 0), last_texel)]
            for light in range(4):
                views[5 + light, k] = value + 2 * log_shading[n, light, texel]
            for view in range(9):
                total += views[view, k]
            for view in range(9):
                views[view, k] = (views[view, k] - total / 9) * texel_weights[texel]
            aligned_detail[n, k] = value * texel_weights[texel]
    return aligned_detail, variation


def standardize_scores(scores: DoubleArray) -> DoubleArray:
    """Return the leave-one-out z-score of each of `scores`."""
    other_count = len(scores) - 1
    mean = (scores.sum() - scores) / other_count
    variance = (scores @ scores - scores**2) / other_count - mean**2
    return np.asarray((scores - mean) / np.sqrt(np.maximum(variance, 0) + 1e-6), np.float64)


def _compute_cosines(products: FloatArray) -> DoubleArray:
    norms = np.sqrt(np.maximum(products.diagonal(), 1e-9), dtype=np.float64)
    return np.asarray(products[0, 1:] / (norms[0] * norms[1:]))


def _compute_whitened_products(vectors: FloatArray, scatter: FloatArray) -> FloatArray:
    """Return the inner products of `vectors` under the inverse within-class `scatter`.

    There are far fewer views than texels, so Woodbury's identity solves in the space of views.
    """
    half = len(scatter) // 2
    top, bottom = scatter[:half], scatter[half:]
    # Only the upper triangle is needed. These four products balance the load on two cores.
    gram = np.zeros((len(scatter), len(scatter)), np.float32)
    gram[:half, half:], projections, gram[:half, :half], gram[half:, half:] = parallel_map(
        lambda pair: pair[0] @ pair[1].T,
        [(top, bottom), (scatter, vectors), (top, top), (bottom, bottom)],
    )
    gram.flat[:: len(gram) + 1] += PARAMETERS.lda_ridge_fraction * gram.diagonal().mean() + 1e-6
    factor = cholesky(gram.T, lower=True, overwrite_a=True)
    projections = solve_triangular(factor, projections, lower=True, check_finite=False)
    return np.asarray(vectors @ vectors.T - projections.T @ projections)


def _subtract_cohort_mean(vectors: FloatArray) -> FloatArray:
    return np.asarray(vectors - vectors[1:].mean(0))
