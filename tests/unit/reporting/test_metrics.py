import numpy as np
import pytest
from scipy.stats import binomtest, norm
from sklearn.metrics import roc_curve

from rangegate.reporting.evaluation import metrics


@pytest.mark.parametrize(("count", "total"), [(0, 10), (3, 10), (10, 10), (1, 3000)])
def test_bounds_are_exact_and_one_sided(count, total):
    rate = metrics.estimate_rate(np.arange(total) < count)
    assert rate.rate == count / total
    assert (rate.low, rate.high) == pytest.approx(binomtest(count, total).proportion_ci(0.9))


def test_no_trials_give_no_rate():
    assert metrics.estimate_rate([]) == metrics.RateEstimate(0, 0, None, 0.0, 1.0)
    assert metrics.compute_det_curve([], [1.0]) is None
    assert metrics.compute_cmc([], 5) == []


def test_cmc_counts_an_unranked_mate_as_missed():
    assert metrics.compute_cmc([1, 1, 3, np.inf], 4) == [0.5, 0.5, 0.75, 0.75]


def test_det_agrees_with_scikit_learn_on_tied_scores():
    rng = np.random.default_rng(0)
    mated, non_mated = rng.normal(2, 1, 300).round(1), rng.normal(0, 1, 500).round(1)
    truth = np.arange(800) < 300
    false_positive, true_positive, thresholds = roc_curve(
        truth, [*mated, *non_mated], drop_intermediate=False
    )
    np.testing.assert_allclose(
        metrics.compute_det_curve(mated, non_mated),
        [thresholds[::-1], false_positive[::-1], 1 - true_positive[::-1]],
        atol=1e-12,
    )


@pytest.mark.parametrize(
    ("mated", "non_mated", "expected"),
    [
        ([3, 4], [1, 2], 0),
        ([1, 2], [3, 4], 1),
        ([1, 1], [1, 1], 0.5),
        ([2, 4, 5, 6], [0, 1, 1.5, 3], 0.25),
        ([-np.inf, 4, 5, 6], [0, 1], 0.25),
        ([-np.inf, 4], [-np.inf], 0.5),
        (norm.ppf(np.arange(0.5, 2000) / 2000, 2), norm.ppf(np.arange(0.5, 999) / 999), norm.sf(1)),
    ],
)
def test_equal_error_rate(mated, non_mated, expected):
    assert metrics.compute_equal_error_rate(
        metrics.compute_det_curve(mated, non_mated)
    ) == pytest.approx(expected, abs=1e-3)


def test_pareto_front_drops_dominated_thresholds():
    pareto_front = metrics.compute_pareto_front(
        metrics.compute_det_curve([2, 4, 5, 6], [0, 1, 1.5, 3])
    )
    np.testing.assert_array_equal(pareto_front, [[2, 4], [0.25, 0], [0, 0.25]])


def test_nan_score_raises_value_error():
    with pytest.raises(ValueError, match="NaN"):
        metrics.compute_det_curve([np.nan], [1.0])
