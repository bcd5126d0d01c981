"""Compute error rates from scores.

A higher score is a likelier match, and a score equal to the threshold is accepted. An attempt
without a score has minus infinity, which no threshold accepts.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv

from rangegate.matcher.arrays import DoubleArray

CONFIDENCE_LEVEL = 0.95


@dataclass(frozen=True)
class RateEstimate:
    """A rate with exact (Clopper-Pearson) one-sided bounds. `rate` is None if `total` is 0."""

    count: int
    total: int
    rate: float | None
    low: float
    high: float


class DetCurve(NamedTuple):
    """A detection error trade-off, from the lowest threshold to one that rejects all scores."""

    thresholds: DoubleArray
    false_positive: DoubleArray
    false_negative: DoubleArray


def compute_upper_confidence_bound(count: int, total: int) -> float:
    return 1.0 if count >= total else float(betaincinv(count + 1, total - count, CONFIDENCE_LEVEL))


def estimate_rate(outcomes: ArrayLike) -> RateEstimate:
    """Estimate the fraction of `outcomes` that are true."""
    count, total = int(np.count_nonzero(outcomes)), int(np.size(outcomes))
    low = 1 - compute_upper_confidence_bound(total - count, total)
    high = compute_upper_confidence_bound(count, total)
    return RateEstimate(count, total, count / total if total else None, low, high)


def compute_cmc(ranks: ArrayLike, length: int) -> list[float]:
    """Return the identification rate at ranks 1 to `length`. An unranked mate has rank inf."""
    return (
        _compute_fraction_below(ranks, np.arange(2, length + 2)).tolist() if np.size(ranks) else []
    )


def compute_det_curve(mated: ArrayLike, non_mated: ArrayLike) -> DetCurve | None:
    """Return the DET curve, or None if `mated` or `non_mated` is empty."""
    if not (np.size(mated) and np.size(non_mated)):
        return None
    scores = np.concatenate([mated, non_mated])
    if np.isnan(scores).any():
        raise ValueError("a score is NaN")
    thresholds = np.append(np.unique(scores[np.isfinite(scores)]), np.inf)
    false_positive = 1 - _compute_fraction_below(non_mated, thresholds)
    return DetCurve(thresholds, false_positive, _compute_fraction_below(mated, thresholds))


def compute_equal_error_rate(curve: DetCurve) -> float:
    """Interpolate the rate at which the two error rates of `curve` cross.

    If the failure rate alone exceeds every false positive rate, return the failure rate.
    """
    rate_difference = curve.false_negative - curve.false_positive
    crossing_index = int(np.argmax(rate_difference >= 0))
    bracket = slice(max(crossing_index - 1, 0), crossing_index + 1)
    return float(np.interp(0, rate_difference[bracket], curve.false_negative[bracket]))


def compute_pareto_front(curve: DetCurve) -> DetCurve:
    """Return the points of `curve` that no other point dominates on both error rates."""
    _, false_positive, false_negative = curve
    is_optimal = (np.diff(false_positive, prepend=2) < 0) & (np.diff(false_negative, append=2) > 0)
    return DetCurve(*(values[is_optimal] for values in curve))


def assign_terciles(values: DoubleArray, sample: DoubleArray) -> DoubleArray:
    """Return the tercile of `sample` (0 to 2) for each of `values`. Ties share a tercile."""
    terciles = np.searchsorted(np.quantile(sample, [1 / 3, 2 / 3]), values)
    return np.where(np.isfinite(values), terciles, np.nan)


def _compute_fraction_below(values: ArrayLike, limits: ArrayLike) -> DoubleArray:
    return np.asarray(np.searchsorted(np.sort(values), limits) / np.size(values), np.float64)
