"""Converts the configured false-accept rates to decision thresholds, in log-odds."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from rangegate.matcher.parameters import PARAMETERS

MAX_TARGET_RATE = PARAMETERS.max_target_rate
LOG_SAFETY_FACTOR = PARAMETERS.log_safety_factor
MAX_ATTACK_ACCEPT_RATE = PARAMETERS.max_attack_accept_rate
STRICT_ATTACK_ACCEPT_RATE = PARAMETERS.strict_attack_accept_rate


class DecisionThresholds(NamedTuple):
    """The limits that an accept must meet."""

    accept_threshold: float  # on the fused score
    shape_fmr: float  # the fraction of simulated impostors who may pass the shape check
    strict_shape_fmr: float  # the same where `has_strict_attack_limit`
    twin_threshold: float = math.inf  # from this score, a rank-2 candidate is no chance match
    pruning_threshold: float = -math.inf  # a stage that cannot reach it may be skipped

    def get_min_shape_score(self, is_strict: bool) -> float:
        fmr = self.strict_shape_fmr if is_strict else self.shape_fmr
        return math.log((1 - fmr) / fmr)

    def scale_for_stage(self, rate_fraction: float) -> DecisionThresholds:
        """Return thresholds with the target rate multiplied by `rate_fraction`."""
        return self._replace(accept_threshold=self.accept_threshold - math.log(rate_fraction))

    def scale_for_multi_frame(self, rate_fraction: float) -> DecisionThresholds:
        """Return thresholds with the target rate and attack limits scaled by `rate_fraction`."""
        pruning_threshold = self.pruning_threshold - math.log(rate_fraction)
        return self.scale_for_stage(rate_fraction)._replace(
            shape_fmr=self.shape_fmr * rate_fraction,
            strict_shape_fmr=self.strict_shape_fmr * rate_fraction,
            # A frame that cannot be accepted alone may still contribute to the mean.
            pruning_threshold=PARAMETERS.multi_frame_pruning_fraction * pruning_threshold,
        )


class ValidatedThreshold(NamedTuple):
    """A threshold that met a target rate on a site's own impostor scores.

    The fields are stored by position, and their names are keys in the audit log.
    """

    claimed: bool  # True for verification, False for identification
    share: float  # the target FMR or FPIR
    gallery_size: int  # the largest for which the threshold is valid
    threshold: float


class SiteCalibration(NamedTuple):
    """The result of `calibrate`: an offset for every threshold, and validated lower thresholds."""

    threshold_offset: float = 0.0
    validated_thresholds: tuple[ValidatedThreshold, ...] = ()


@dataclass(frozen=True)
class Budget:
    """The operating point: the fractions of impostor attempts that may be accepted."""

    target_fpir: float = 1e-3  # against the whole gallery, whatever its size
    target_fmr: float = 1e-5  # against one claimed identity
    site_calibration: SiteCalibration = SiteCalibration()  # noqa: RUF009 (it is immutable)
    # Of impostors who wear an enrolled subject's image. Most templates get a stricter limit.
    max_attack_accept_rate: float = MAX_ATTACK_ACCEPT_RATE
    thorough: bool = False  # disables pruning, to measure every stage's scores

    def __post_init__(self) -> None:
        limits = {
            "identify": (self.target_fpir, MAX_TARGET_RATE),
            "claim": (self.target_fmr, MAX_TARGET_RATE),
            "copied_picture": (self.max_attack_accept_rate, MAX_ATTACK_ACCEPT_RATE),
        }
        for setting, (rate, max_rate) in limits.items():
            if not 0 < rate <= max_rate:
                raise ValueError(f"{setting} must be above 0 and at most {max_rate}, not {rate}")
        offset, validated_thresholds = self.site_calibration
        min_threshold = -math.log(MAX_TARGET_RATE)
        are_valid = all(entry.threshold >= min_threshold for entry in validated_thresholds)
        if not (offset >= 0 and are_valid):
            raise ValueError(
                f"{self.site_calibration} is too loose: threshold_offset must be at least 0, "
                f"and each threshold at least {min_threshold:.2f}"
            )

    def compute_thresholds(self, gallery_size: int, is_verification: bool) -> DecisionThresholds:
        accept_threshold = self.compute_accept_threshold(gallery_size, is_verification)
        strict_attack_rate = min(self.max_attack_accept_rate, STRICT_ATTACK_ACCEPT_RATE)
        return DecisionThresholds(
            accept_threshold=accept_threshold,
            shape_fmr=self.max_attack_accept_rate / PARAMETERS.shape_safety_factor,
            strict_shape_fmr=strict_attack_rate / PARAMETERS.strict_shape_safety_factor,
            twin_threshold=math.log(max(gallery_size, 1) / PARAMETERS.twin_probability),
            pruning_threshold=-math.inf if self.thorough else accept_threshold,
        )

    def compute_accept_threshold(self, gallery_size: int, is_verification: bool) -> float:
        """Return the minimum fused score. An impostor reaches s with probability below exp(-s)."""
        target_rate = self.target_fmr if is_verification else self.target_fpir
        comparison_count = 1 if is_verification else max(gallery_size, 1)
        threshold = LOG_SAFETY_FACTOR - math.log(target_rate / comparison_count)
        for entry in self.site_calibration.validated_thresholds:
            is_same_target = entry.claimed == is_verification and entry.share == target_rate
            if is_same_target and comparison_count <= entry.gallery_size:
                threshold = min(threshold, entry.threshold)
        return threshold + self.site_calibration.threshold_offset
