import numpy as np
import pytest
from scipy.linalg import eigh
from scipy.spatial.distance import directed_hausdorff

from rangegate.lab.baselines import he
from rangegate.lab.baselines.lu_jain import compute_subspace_cosines


def test_cosines_from_whitened_products_are_those_of_fishers_subspace():
    rng = np.random.default_rng(0)
    probe, means, residuals = (
        rng.normal(size=12),
        rng.normal(size=(5, 12)),
        rng.normal(size=(40, 12)),
    )
    vectors, within = np.vstack([probe, means]) - means.mean(0), residuals.T @ residuals
    projected = vectors @ eigh(vectors[1:].T @ vectors[1:], within)[1][:, -4:]
    projected /= np.linalg.norm(projected, axis=1, keepdims=True)
    cosines = compute_subspace_cosines(vectors @ np.linalg.solve(within, vectors.T))
    assert cosines == pytest.approx(projected[1:] @ projected[0])


def test_hausdorff_agrees_with_scipy():
    a, b = np.random.default_rng(0).normal(size=(2, 15, 3))
    expected = max(directed_hausdorff(a, b)[0], directed_hausdorff(b, a)[0])
    assert he.compute_hausdorff_distance(a, b) == pytest.approx(expected)


def test_modified_hausdorff_respects_neighbor_mask():
    a = np.array([[0.0, 0, 0], [10, 0, 0]])
    assert he.compute_modified_hausdorff_distance(a, a[::-1], np.ones((2, 2), bool)) == 0
    assert he.compute_modified_hausdorff_distance(a, a[::-1], np.eye(2, dtype=bool)) == 10


def test_structural_terms_are_invariant_to_translation_and_eigenvector_sign():
    a, other = np.random.default_rng(0).normal(size=(2, 50, 15, 3))
    neighbor_mask = np.eye(15, dtype=bool)
    perturbed_terms = he.compute_structural_terms(a, a + 1 + 1e-4 * other, neighbor_mask)
    assert perturbed_terms.max() < 1e-3 < he.compute_structural_terms(a, other, neighbor_mask).min()


def test_region_features_ignore_missing_depth():
    depth = np.array([[[1.0, 1, np.nan], [5, 5, np.nan]]])
    assert he.compute_region_features(depth, np.isfinite(depth))[0] == pytest.approx([2, 3, 2])
