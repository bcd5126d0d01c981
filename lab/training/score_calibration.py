"""Fit each cascade stage's fusion weights, and its impostor quantiles per capture condition."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import combinations
from typing import NamedTuple, Self

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from rangegate.lab.training.trials import Trial, get_paired_impostor_id
from rangegate.matcher.arrays import BoolArray, DoubleArray, IndexArray
from rangegate.matcher.comparators.capture_conditions import PoseBin, QualityLevel
from rangegate.matcher.model import ScoreCalibration
from rangegate.matcher.scoring.calibration import (
    CALIBRATION_FMRS,
    CALIBRATION_Z_SCORES,
    build_appearance_features,
    build_global_features,
    build_local_features,
    interpolate_z_score,
    is_comparable,
)
from rangegate.matcher.scoring.score_table import ComparisonScores

# By quality level: the prior log-odds that the weights are fitted for. A lower one fits the few
# highest impostors, and so accepts fewer smiling subjects.
_PRIOR_LOG_ODDS = (-7.0, -10.0, -7.0, -7.0)
_L2_PENALTY = 5e-4
# The appearance scores of real impostors spread wider by this factor. Synthetic subjects have no
# glasses, makeup or styled beards in common.
_REAL_APPEARANCE_SPREAD = 1.35
_MIN_TAIL_PAIRS = 10  # impostor pairs above a score that are needed to estimate its rate
_MIN_TRIALS = 30  # mated and non-mated, for a quality level to get its own weights
# Rates that have enough pairs only when all pose bins are pooled, and their z-scores.
_TAIL_FMRS, _TAIL_Z_SCORES = np.array([1e-4, 3e-5, 1e-5]), np.array([3.719, 4.013, 4.265])
# By quality level: the minimum slope of score against z in the tail, relative to the bulk.
# High-quality scans from another renderer have a heavier tail, so a light tail is never assumed.
_MIN_TAIL_SLOPE_RATIO = (1.0, 0.8, 0.8, 0.8)


class _TrialTable(NamedTuple):
    """One row per trial. `features` is NaN for a trial that can never be accepted."""

    features: DoubleArray
    is_mated: BoolArray
    pair_weights: DoubleArray
    quality_level: IndexArray
    pose_bin: IndexArray
    head_model_index: IndexArray

    @classmethod
    def from_trials(
        cls,
        trials_by_model: list[list[Trial]],
        build_features: Callable[[ComparisonScores], DoubleArray],
    ) -> Self:
        rows = (
            (
                build_features(trial.scores) * (1 if is_comparable(trial.scores) else np.nan),
                trial.is_mated,
                trial.pair_weight,
                trial.scores.conditions.quality_level,
                trial.scores.conditions.pose_bin,
                model_index,
            )
            for model_index, trials in enumerate(trials_by_model)
            for trial in trials
        )
        return cls(*map(np.array, zip(*rows, strict=True)))

    def compute_scores(self, weights: DoubleArray) -> DoubleArray:
        return np.asarray(
            np.nan_to_num((self.features * weights[self.quality_level]).sum(1), nan=-1e3)
        )

    def compute_max_impostor_quantiles(
        self, scores: DoubleArray, trial_mask: BoolArray, rates: DoubleArray
    ) -> DoubleArray:
        """Return the `scores` that impostors in `trial_mask` exceed at each of `rates`.

        Each is the maximum over the head models, or NaN if none of them has enough pairs.
        """
        max_quantiles = np.full(len(rates), np.nan)
        for model_index in np.unique(self.head_model_index):
            impostor_mask = trial_mask & ~self.is_mated & (self.head_model_index == model_index)
            is_estimable = rates * self.pair_weights[impostor_mask].sum() >= _MIN_TAIL_PAIRS
            if is_estimable.any():
                quantiles = np.quantile(
                    scores[impostor_mask],
                    1 - rates,
                    weights=self.pair_weights[impostor_mask],
                    method="inverted_cdf",
                )
                max_quantiles = np.fmax(max_quantiles, np.where(is_estimable, quantiles, np.nan))
        return max_quantiles


def fit_score_calibration(trials_by_model: list[list[Trial]]) -> ScoreCalibration:
    """Fit the calibration of all cascade stages to `trials_by_model`."""
    global_table = _TrialTable.from_trials(trials_by_model, build_global_features)
    local_table = _TrialTable.from_trials(trials_by_model, build_local_features)
    global_weights = _fit_fusion_weights(global_table)
    local_weights = _fit_fusion_weights(local_table)
    local_quantiles = _estimate_quantiles(local_table, local_table.compute_scores(local_weights))

    def build_features(comparison: ComparisonScores) -> DoubleArray:
        weights = local_weights[comparison.conditions.quality_level]
        shape_score = weights @ build_local_features(comparison)
        return build_appearance_features(
            shape_score, np.nan if comparison.appearance_z is None else comparison.appearance_z
        )

    def build_inflated_features(comparison: ComparisonScores) -> DoubleArray:
        """Scale the appearance score to the spread of real impostors.

        A small gallery preselects every subject, so a missing score is set to the mean.
        """
        appearance_z = (comparison.appearance_z or 0) * _REAL_APPEARANCE_SPREAD
        return build_features(comparison._replace(appearance_z=appearance_z))

    appearance_weights = _fit_fusion_weights(
        _TrialTable.from_trials(trials_by_model, build_features)
    )
    appearance_table = _TrialTable.from_trials(trials_by_model, build_inflated_features)
    return ScoreCalibration(
        global_weights=global_weights,
        global_quantiles=_estimate_quantiles(
            global_table, global_table.compute_scores(global_weights)
        ),
        local_weights=local_weights,
        local_quantiles=local_quantiles,
        appearance_weights=appearance_weights,
        appearance_quantiles=_estimate_quantiles(
            appearance_table, appearance_table.compute_scores(appearance_weights)
        ),
        view_correlation=_estimate_view_correlation(
            trials_by_model, local_weights, local_quantiles
        ),
    )


def _fit_fusion_weights(table: _TrialTable) -> DoubleArray:
    """Return, per quality level, weights that map the features to a log-likelihood ratio."""
    finite_mask = np.isfinite(table.features).all(1)

    def fit_weights(trial_mask: BoolArray, prior_log_odds: float) -> DoubleArray:
        features = table.features[trial_mask, 1:]
        is_mated, pair_weights = table.is_mated[trial_mask], table.pair_weights[trial_mask]
        sample_weights = np.where(
            is_mated,
            1 / is_mated.sum(),
            np.exp(-prior_log_odds) * pair_weights / pair_weights[~is_mated].sum(),
        )
        scaler = StandardScaler().fit(features)
        logistic = LogisticRegression(alpha=_L2_PENALTY, solver="newton-cholesky", tol=1e-8)
        logistic.fit(scaler.transform(features), is_mated, sample_weight=sample_weights)
        slopes = logistic.coef_[0] / scaler.scale_
        return np.array([logistic.intercept_[0] - slopes @ scaler.mean_ - prior_log_odds, *slopes])

    def has_enough_trials(trial_mask: BoolArray) -> bool:
        return bool(np.bincount(table.is_mated[trial_mask], minlength=2).min() >= _MIN_TRIALS)

    trial_masks = [
        finite_mask & (table.quality_level == quality_level) for quality_level in QualityLevel
    ]
    trial_masks = [
        trial_mask if has_enough_trials(trial_mask) else finite_mask for trial_mask in trial_masks
    ]
    return np.array([fit_weights(*pair) for pair in zip(trial_masks, _PRIOR_LOG_ODDS, strict=True)])


def _estimate_quantiles(table: _TrialTable, scores: DoubleArray) -> DoubleArray:
    """Return the impostor `scores` at each of CALIBRATION_FMRS, by quality level and pose bin."""
    quantiles = np.empty((len(QualityLevel), len(PoseBin), len(CALIBRATION_FMRS)))
    for quality_level in QualityLevel:
        quality_mask = table.quality_level == quality_level
        bulk_quantiles = np.array(
            [
                _estimate_bulk_quantiles(table, scores, quality_mask, pose_bin)
                for pose_bin in PoseBin
            ]
        )
        slope = (bulk_quantiles[:, -1] - bulk_quantiles[:, 0]) / (
            CALIBRATION_Z_SCORES[-2] - CALIBRATION_Z_SCORES[0]
        )
        # The distance of each score above the last bulk quantile, extrapolated linearly in z.
        excess_z = (scores - bulk_quantiles[table.pose_bin, -1]) / slope[table.pose_bin]
        measured = table.compute_max_impostor_quantiles(excess_z, quality_mask, _TAIL_FMRS)
        nominal = _TAIL_Z_SCORES - CALIBRATION_Z_SCORES[-2]
        is_estimable = np.isfinite(measured)
        slope_ratio = (
            measured[is_estimable].sum() / nominal[is_estimable].sum()
            if is_estimable.any()
            else 1.0
        )
        step = (
            slope
            * max(slope_ratio, _MIN_TAIL_SLOPE_RATIO[quality_level])
            * (CALIBRATION_Z_SCORES[-1] - CALIBRATION_Z_SCORES[-2])
        )
        quantiles[quality_level] = np.column_stack([bulk_quantiles, bulk_quantiles[:, -1] + step])
    return quantiles


def _estimate_bulk_quantiles(
    table: _TrialTable, scores: DoubleArray, quality_mask: BoolArray, pose_bin: PoseBin
) -> DoubleArray:
    """Return the quantiles at all but the last of CALIBRATION_FMRS.

    A condition with too few pairs falls back to its quality level, and then to all trials.
    """
    for trial_mask in (
        quality_mask & (table.pose_bin == pose_bin),
        quality_mask,
        np.ones_like(quality_mask),
    ):
        quantiles = table.compute_max_impostor_quantiles(
            scores, trial_mask, np.array(CALIBRATION_FMRS[:-1])
        )
        if (np.diff(quantiles) > 0).all():
            return quantiles
    raise ValueError(
        f"too few subjects to calibrate pose bin {pose_bin.name}: impostor quantiles must increase "
        f"strictly, and each needs at least {_MIN_TAIL_PAIRS} pairs above it"
    )


def _estimate_view_correlation(
    trials_by_model: list[list[Trial]], weights: DoubleArray, quantiles: DoubleArray
) -> DoubleArray:
    """Return the correlation between the z-scores of two probes against the same impostor."""

    def iter_subject_z_scores() -> Iterator[list[float]]:
        z_scores_by_subject = defaultdict(list)
        for site, probe_id, reference_id, _, comparison in (
            trial for trials in trials_by_model for trial in trials
        ):
            if reference_id == get_paired_impostor_id(probe_id) and is_comparable(comparison):
                quality_level, pose_bin, *_ = comparison.conditions
                z = interpolate_z_score(
                    weights[quality_level] @ build_local_features(comparison),
                    quantiles[quality_level, pose_bin],
                )
                z_scores_by_subject[site, probe_id].append(z)
        yield from z_scores_by_subject.values()

    pairs = np.array(
        [pair for z_scores in iter_subject_z_scores() for pair in combinations(z_scores, 2)]
    )
    return np.asarray(np.corrcoef(pairs.T)[0, 1])
